//! Reads the files that people write, and turns their bytes into lines of text.
//!
//! `encoding_rs` does the decoding, by the rule of the Encoding Standard: a byte order mark selects
//! UTF-8 or UTF-16, and a file without one is UTF-8 (<https://encoding.spec.whatwg.org/#decode>).

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// This is far above any real torrc, and keeps an endless pipe from using all memory.
pub(crate) const MAX_BYTES: usize = 4 << 20;
/// Stands in the decoded text for bytes that are not valid in the file's encoding. In a comment it is
/// harmless. Anywhere else it is refused, or a Latin-1 path would lead to a new directory and new keys.
pub(crate) const UNDECODABLE: char = char::REPLACEMENT_CHARACTER;
const BYTE_ORDER_MARK: char = '\u{feff}';
const DOS_END_OF_FILE: char = '\x1a';

/// The text holds a NUL in this line. tor would silently stop reading there.
#[derive(Debug, PartialEq)]
pub(crate) struct NulInLine(pub usize);

pub(crate) fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    read_all(tearless_host::file::open(path, File::options().read(true))?)
}

/// Waits for the pipe's writer, so it is only for a path that the command line names, at the start.
pub(crate) fn read_pipe(path: &Path) -> io::Result<Vec<u8>> {
    read_all(File::open(path)?)
}

pub(crate) fn read_all(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        let cause = format!("it is over {} MB, too large for a torrc", MAX_BYTES >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NulInLine> {
    let (text, _encoding, _has_undecodable_bytes) = encoding_rs::UTF_8.decode(bytes);
    let with_nul = lines(&text).position(|line| line.contains('\0'));
    with_nul.map_or(Ok(text), |index| Err(NulInLine(index + 1)))
}

/// The lines that an editor would show.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = &str> {
    let text = text.strip_suffix(DOS_END_OF_FILE).unwrap_or(text);
    text.split('\n')
        // Editors show a lone CR as a line break, so a comment must not run on past one.
        .flat_map(|line| line.trim_end_matches('\r').split('\r'))
        // Joining files with `cat` leaves their marks at the start of later lines.
        .map(|line| line.trim_start_matches(BYTE_ORDER_MARK))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "# caf\u{e9}\nSocksPort 9050 \\\n IsolateDestAddr\n";

    fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    }

    #[test]
    fn every_way_of_saving_reads_as_the_clean_file() {
        let marked = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
        for saved in [
            marked.clone().into_bytes(),
            CLEAN.replace('\n', "\r").into_bytes(),
            CLEAN.replace('\n', "\r\r\n").into_bytes(),
            CLEAN.replace("\nSocks", "\n\u{feff}Socks").into_bytes(),
            format!("{CLEAN}\x1a").into_bytes(),
            utf16(&marked, u16::to_le_bytes),
            utf16(&marked, u16::to_be_bytes),
        ] {
            let text = decode(&saved).unwrap();
            let read = Vec::from_iter(lines(&text)).join("\n");
            assert_eq!(read.trim_end(), CLEAN.trim_end(), "{saved:?}");
        }
    }

    #[test]
    fn a_nul_is_refused_with_its_line() {
        assert_eq!(decode(b"SocksPort 0\n\0UseBridges 1"), Err(NulInLine(2)));
        assert_eq!(decode(&utf16(CLEAN, u16::to_le_bytes)), Err(NulInLine(1)));
    }

    #[test]
    fn endless_input_is_cut_off() {
        assert!(read_all(io::repeat(b'#')).unwrap_err().to_string().contains("too large"));
    }
}
