//! What the encodings share: a reader of untrusted bytes, and the envelope of what is stored.
//!
//! A stored key ring or wallet is a line with the format's name and version, the contents, and the
//! SHA-256 hash of both.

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

/// The name and version on the first line of an envelope.
pub(crate) struct Format {
    pub(crate) name: &'static str,
    pub(crate) version: u32,
}

impl Format {
    fn line(&self) -> String {
        format!("{} {}\n", self.name, self.version)
    }

    /// Puts an envelope around what `write` adds. That must be at most `len` bytes, so that the
    /// buffer never moves and leaves no copy of a secret behind.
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

    /// The contents of an envelope of this format, if it is intact.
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

/// Takes fields off the front of untrusted bytes. Integers are big-endian.
pub(crate) struct Reader<'a>(&'a [u8]);

/// Runs `read`, which must use up all of `bytes`.
pub(crate) fn read_all<'a, T>(
    bytes: &'a [u8],
    read: impl FnOnce(&mut Reader<'a>) -> Option<T>,
) -> Option<T> {
    let mut reader = Reader(bytes);
    read(&mut reader).filter(|_| reader.0.is_empty())
}

impl<'a> Reader<'a> {
    pub(crate) fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    pub(crate) fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub(crate) fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// A one-byte count, which may not exceed `max`, and that many items.
    pub(crate) fn list<T>(
        &mut self,
        max: usize,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let count = self.u8().filter(|&count| usize::from(count) <= max)?;
        (0..count).map(|_| item(self)).collect()
    }
}
