//! The envelope of a stored key ring or wallet: a line with the format's name and version, the
//! contents, and the SHA-256 hash of both.

use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

const HASH_LEN: usize = 32;

/// Why stored bytes cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    /// They are not what was written.
    #[error("it is damaged")]
    Damaged,
    /// They have this later format, and should be left alone.
    #[error("it has format {0}, from a later version")]
    Later(u32),
}

pub(crate) struct Format {
    pub(crate) name: &'static str,
    pub(crate) version: u32,
}

impl Format {
    fn line(&self) -> String {
        format!("{} {}\n", self.name, self.version)
    }

    /// `write` adds at most `len` bytes, so the buffer never moves and leaves no secrets behind.
    pub(crate) fn seal(&self, len: usize, write: impl FnOnce(&mut Vec<u8>)) -> Zeroizing<Vec<u8>> {
        let line = self.line();
        let mut out = Zeroizing::new(Vec::with_capacity(line.len() + len + HASH_LEN));
        out.extend(line.as_bytes());
        write(&mut out);
        debug_assert!(out.len() <= line.len() + len);
        let hash = Sha256::digest(&*out);
        out.extend(hash);
        out
    }

    pub(crate) fn open<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], Unreadable> {
        let line = self.line();
        let rest = bytes.get(line.len()..).and_then(<[u8]>::split_last_chunk::<HASH_LEN>);
        let intact = rest.filter(|(contents, hash)| {
            Sha256::new_with_prefix(&line).chain_update(contents).finalize()[..] == hash[..]
        });
        match (intact, self.version_of(bytes)) {
            (Some((contents, _)), _) if bytes.starts_with(line.as_bytes()) => Ok(contents),
            // If the hash fits our own first line, a higher number there is only a flipped bit.
            (None, Some(version)) if version > self.version => Err(Unreadable::Later(version)),
            _ => Err(Unreadable::Damaged),
        }
    }

    fn version_of(&self, bytes: &[u8]) -> Option<u32> {
        let line = str::from_utf8(bytes.split(|&byte| byte == b'\n').next()?).ok()?;
        line.strip_prefix(self.name)?.strip_prefix(' ')?.parse().ok()
    }
}
