//! Key files in tor's formats, for services and relays alike.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rand::{CryptoRng, RngExt};
use tearless_host::file;
use tor_llcrypto::d::Sha512;
use tor_llcrypto::pk::ed25519::ExpandedKeypair;
use zeroize::Zeroizing;

/// How a file with an Ed25519 secret key begins.
pub const SECRET_HEADER: &[u8; 32] = b"== ed25519v1-secret: type0 ==\0\0\0";
/// How a file with an Ed25519 public key begins.
pub const PUBLIC_HEADER: &[u8; 32] = b"== ed25519v1-public: type0 ==\0\0\0";
/// Several times the longest key file, which is a relay's ML-KEM key.
const MAX_BYTES: usize = 16 * 1024;

/// Why keys cannot be used. No file has been replaced.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// A file exists and cannot be read.
    #[error("Cannot read {0:?}: {1}. Check the file, its owner and its mode.")]
    Read(PathBuf, io::Error),
    /// A file cannot be written.
    #[error("Cannot write {0:?}: {1}. Check the directory's owner and the free space.")]
    Write(PathBuf, io::Error),
    /// The secret key file is not one.
    #[error("{0:?} is damaged: it is not a key file of tor's. Restore it from a backup.")]
    Damaged(PathBuf),
    /// A key file in a format of our own is not one that this version reads.
    #[error(
        "{0:?} is damaged, or from a later version of Tearless. Restore it from a backup, or \
         run that version."
    )]
    Unrecognised(PathBuf),
    /// The first file is missing, though the second shows that it existed.
    #[error(
        "{0:?} is missing, but {1:?} shows that there was a key. Restore the key from a \
         backup, or use an empty directory to get a new identity."
    )]
    Missing(PathBuf, PathBuf),
    /// This directory has no key, and is on a read-only mount.
    #[error(
        "{0:?} has no key, and is on a read-only mount. Make one with `tearless key new DIR`, and \
         mount DIR there."
    )]
    NoneMounted(PathBuf),
    /// Something else has the name of this directory.
    #[error("{0:?} is not a directory. Put one in its place.")]
    NoDirectory(PathBuf),
    /// The second file does not belong to the secret key in the first.
    #[error(
        "{0:?} does not match {1:?}, so one of them is damaged or from elsewhere. Restore \
         both from a backup; if you are sure of the secret key, delete the other file."
    )]
    Mismatch(PathBuf, PathBuf),
}

/// The file's contents, or `None` if nothing has its name. A link to nowhere is an error: its
/// target may be on a volume that is not mounted yet.
pub fn read(path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, KeyError> {
    match file::read(path, MAX_BYTES) {
        Ok(bytes) => Ok(Some(Zeroizing::new(bytes))),
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(error) => Err(KeyError::Read(path.to_owned(), error)),
    }
}

/// Whether the file at `path` has `contents`, which follow from the secret key at `secret`. One
/// that is missing or cut short has not, and may be written again. Any other is an error.
pub fn is_intact(path: &Path, contents: &[u8], secret: &Path) -> Result<bool, KeyError> {
    match read(path)? {
        Some(found) if contents.starts_with(&found) => Ok(found.len() == contents.len()),
        Some(_) => Err(KeyError::Mismatch(secret.to_owned(), path.to_owned())),
        None => Ok(false),
    }
}

/// Replaces a file in one step.
pub fn write(path: &Path, contents: &[u8], mode: u32) -> Result<(), KeyError> {
    file::replace(path, contents, mode).map_err(|error| KeyError::Write(path.to_owned(), error))
}

/// A new Ed25519 secret key file. tor stores the scalar clamped and unreduced (RFC 8032, section
/// 5.1.5).
pub fn generate_ed25519(rng: &mut impl CryptoRng) -> Zeroizing<Vec<u8>> {
    let seed = Zeroizing::new(rng.random::<[u8; 32]>());
    let mut key = Zeroizing::new(<[u8; 64]>::from(<Sha512 as digest::Digest>::digest(&seed[..])));
    key[0] &= 0b1111_1000;
    key[31] = key[31] & 0b0011_1111 | 0b0100_0000;
    Zeroizing::new([&SECRET_HEADER[..], &key[..]].concat())
}

/// The key in a secret key file.
pub fn parse_ed25519(file: &[u8]) -> Option<ExpandedKeypair> {
    expanded_ed25519(file.strip_prefix(SECRET_HEADER)?.try_into().ok()?)
}

/// The key with this scalar and hash prefix.
pub fn expanded_ed25519(key: &[u8; 64]) -> Option<ExpandedKeypair> {
    let keypair = ExpandedKeypair::from_secret_key_bytes(*key)?;
    // A block of zeros, which a crash can leave, is the key that everyone knows.
    (key[..32] != [0; 32]).then_some(keypair)
}

/// The public key file that belongs to `keypair`.
pub fn public_ed25519(keypair: &ExpandedKeypair) -> Vec<u8> {
    [&PUBLIC_HEADER[..], keypair.public().as_bytes()].concat()
}

/// The secret key file at `path`. It is made with `generate` only if none of `witnesses`, which
/// would show that it once existed, is there.
pub fn read_or_create(
    path: &Path,
    witnesses: &[&Path],
    write: Writer,
    generate: impl FnOnce() -> Zeroizing<Vec<u8>>,
) -> Result<Zeroizing<Vec<u8>>, KeyError> {
    if let Some(secret) = read(path)? {
        return Ok(secret);
    }
    if let Some(witness) = witnesses.iter().find(|witness| witness.symlink_metadata().is_ok()) {
        return Err(KeyError::Missing(path.to_owned(), witness.to_path_buf()));
    }
    let secret = generate();
    write(path, &secret, file::PRIVATE)?;
    Ok(secret)
}

/// [`write()`], or something that stands in for it while keys are only checked.
pub type Writer = fn(&Path, &[u8], u32) -> Result<(), KeyError>;
