//! Turns a file as an editor saved it into bytes with `\n` line ends.
//!
//! The result need not be UTF-8: a comment in Latin-1 is harmless, and a path is any bytes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Far above any real torrc; stops `-f /dev/zero` from using all memory.
pub const MAX_BYTES: usize = 4 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const DOS_END_OF_FILE: u8 = 0x1a;

pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    read_all(tearless_host::file::open(path, File::options().read(true))?)
}

/// Waits for the pipe's writer, so it is only for a path that the command line names, at the start.
pub fn read_pipe(path: &Path) -> io::Result<Vec<u8>> {
    read_all(File::open(path)?)
}

pub fn read_all(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        let cause = format!("it is over {} MB, too large for a torrc", MAX_BYTES >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

pub fn normalise(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let decoded = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => from_utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => from_utf16(bytes, u16::from_be_bytes)?,
        _ => bytes.to_vec(),
    };
    if let Some(at) = decoded.iter().position(|&byte| byte == 0) {
        let line = decoded[..at].split(|&byte| byte == b'\n').count();
        return Err(format!("holds a NUL byte in line {line}; save it as plain UTF-8 text"));
    }
    if decoded.starts_with(b"{\\rtf") {
        return Err("is a Rich Text document; save it as plain text".into());
    }
    let text = decoded.strip_suffix(&[DOS_END_OF_FILE]).unwrap_or(&decoded);
    let lines = text.split(|&byte| byte == b'\n').flat_map(|mut line| {
        while let Some(shorter) = line.strip_suffix(b"\r") {
            line = shorter;
        }
        // Editors show a lone CR as a line break, so a comment must not run on past it.
        line.split(|&byte| byte == b'\r')
    });
    // Joining files with `cat` leaves marks at the start of later lines too.
    let lines = lines.map(|line| line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line));
    Ok(lines.collect::<Vec<_>>().join(&b'\n'))
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Vec<u8>, &'static str> {
    const DAMAGED: &str = "starts as UTF-16 but is not valid UTF-16; save it as UTF-8 text";
    let (pairs, []) = bytes.as_chunks::<2>() else { return Err(DAMAGED) };
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    String::from_utf16(&units).map(String::into_bytes).map_err(|_| DAMAGED)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "# caf\u{e9}\nSocksPort 9050 \\\n IsolateDestAddr\n";

    #[test]
    fn every_way_of_saving_reads_as_the_clean_file() {
        let marked = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
        let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| -> Vec<u8> {
            text.encode_utf16().flat_map(order).collect()
        };
        for saved in [
            marked.clone().into_bytes(),
            CLEAN.replace('\n', "\r").into_bytes(),
            CLEAN.replace('\n', "\r\r\n").into_bytes(),
            format!("{CLEAN}\x1a").into_bytes(),
            utf16(&marked, u16::to_le_bytes),
            utf16(&marked, u16::to_be_bytes),
            utf16(CLEAN, u16::to_le_bytes),
            utf16(CLEAN, u16::to_be_bytes),
        ] {
            assert_eq!(
                normalise(&saved).unwrap().trim_ascii_end(),
                CLEAN.trim_end().as_bytes(),
                "{saved:?}"
            );
        }
    }

    #[test]
    fn what_is_not_text_is_named() {
        assert!(
            normalise(b"SocksPort 0\n\0UseBridges 1").unwrap_err().contains("NUL byte in line 2")
        );
        assert!(normalise(b"\xff\xfeS\0o").unwrap_err().contains("UTF-16"));
        assert!(normalise(b"{\\rtf1\\ansi").unwrap_err().contains("Rich Text"));
    }

    #[test]
    fn endless_input_is_cut_off() {
        assert!(read_all(io::repeat(b'#')).unwrap_err().to_string().contains("too large"));
    }
}
