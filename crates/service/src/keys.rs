//! A service's identity, in the files that tor writes.
//!
//! The key is the address. So a new one is made only in a directory that shows no sign of an old
//! one, and a key that does not match its public half or its `hostname` is never used.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rand::RngExt;
use safelog::DisplayRedacted;
use tearless_dir::file;
use tor_hscrypto::pk::{HsId, HsIdKey, HsIdKeypair};
use tor_llcrypto::d::Sha512;
use tor_llcrypto::pk::ed25519::ExpandedKeypair;
use zeroize::Zeroizing;

const SECRET: &str = "hs_ed25519_secret_key";
const PUBLIC: &str = "hs_ed25519_public_key";
const HOSTNAME: &str = "hostname";
const SECRET_HEADER: &[u8; 32] = b"== ed25519v1-secret: type0 ==\0\0\0";
const PUBLIC_HEADER: &[u8; 32] = b"== ed25519v1-public: type0 ==\0\0\0";

/// Why a service's keys cannot be used. No file has been replaced.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// A file exists and cannot be read.
    #[error("Cannot read {0:?}: {1}. Check its owner and mode.")]
    Read(PathBuf, io::Error),
    /// A file cannot be written.
    #[error("Cannot write {0:?}: {1}. Check the directory's owner and the free space.")]
    Write(PathBuf, io::Error),
    /// The secret key file is not one.
    #[error("{0:?} is damaged: it is not tor's 96-byte secret key file. Restore it from a backup.")]
    Damaged(PathBuf),
    /// The first file is missing, though the second shows that it existed.
    #[error(
        "{0:?} is missing, but {1:?} shows that this service had a key. Restore the key from a \
         backup, or use an empty directory to get a new address."
    )]
    Missing(PathBuf, PathBuf),
    /// The second file does not belong to the secret key in the first.
    #[error(
        "{0:?} does not match {1:?}, so one of them is damaged or from another service. Restore \
         both from a backup; if you are sure of the secret key, delete the other file."
    )]
    Mismatch(PathBuf, PathBuf),
}

pub(crate) struct Identity {
    pub(crate) keypair: HsIdKeypair,
    pub(crate) address: HsId,
}

impl Identity {
    pub(crate) fn load_or_create(directory: &Path, group_readable: bool) -> Result<Self, KeyError> {
        let [secret_path, public_path, hostname_path] =
            [SECRET, PUBLIC, HOSTNAME].map(|name| directory.join(name));
        let (public, hostname) = (read(&public_path)?, read(&hostname_path)?);
        let secret = match read(&secret_path)? {
            Some(secret) => secret,
            None if public.is_some() => return Err(KeyError::Missing(secret_path, public_path)),
            None if hostname.is_some() => {
                return Err(KeyError::Missing(secret_path, hostname_path));
            }
            None => {
                let secret = generate();
                write(&secret_path, &secret, file::PRIVATE)?;
                secret
            }
        };
        let keypair = parse(&secret).ok_or_else(|| KeyError::Damaged(secret_path.clone()))?;
        let public_file = [&PUBLIC_HEADER[..], keypair.public().as_bytes()].concat();
        let keypair = HsIdKeypair::from(keypair);
        let address = HsIdKey::from(&keypair).id();
        let name = address.display_unredacted().to_string();

        if public.as_ref().is_some_and(|public| **public != public_file) {
            return Err(KeyError::Mismatch(secret_path, public_path));
        }
        let hostname_is_right = hostname.as_ref().map(|text| text.trim_ascii() == name.as_bytes());
        // With two keys that agree, a stale `hostname` is only what tor would rewrite.
        if hostname_is_right == Some(false) && public.is_none() {
            return Err(KeyError::Mismatch(secret_path, hostname_path));
        }
        if public.is_none() {
            write(&public_path, &public_file, file::PRIVATE)?;
        }
        let mode = if group_readable { 0o640 } else { file::PRIVATE };
        let has_mode = |meta: fs::Metadata| meta.permissions().mode() & 0o777 == mode;
        if hostname_is_right != Some(true) || !fs::metadata(&hostname_path).is_ok_and(has_mode) {
            write(&hostname_path, format!("{name}\n").as_bytes(), mode)?;
        }
        let clients = directory.join("authorized_clients");
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&clients);
        created.map_err(|error| KeyError::Write(clients, error))?;
        Ok(Self { keypair, address })
    }
}

/// The file's contents, or `None` if nothing has its name. A link to nowhere is an error: its
/// target may be on a volume that is not mounted yet.
fn read(path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, KeyError> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(Zeroizing::new(bytes))),
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(error) => Err(KeyError::Read(path.to_owned(), error)),
    }
}

fn write(path: &Path, contents: &[u8], mode: u32) -> Result<(), KeyError> {
    file::replace(path, contents, mode).map_err(|error| KeyError::Write(path.to_owned(), error))
}

/// A new secret key file. tor stores the scalar clamped and unreduced (RFC 8032, section 5.1.5).
fn generate() -> Zeroizing<Vec<u8>> {
    let seed = Zeroizing::new(tearless_net::key_rng().random::<[u8; 32]>());
    let mut key = Zeroizing::new(<[u8; 64]>::from(<Sha512 as digest::Digest>::digest(&seed[..])));
    key[0] &= 0b1111_1000;
    key[31] = key[31] & 0b0011_1111 | 0b0100_0000;
    Zeroizing::new([&SECRET_HEADER[..], &key[..]].concat())
}

fn parse(file: &[u8]) -> Option<ExpandedKeypair> {
    let key = Zeroizing::new(<[u8; 64]>::try_from(file.strip_prefix(SECRET_HEADER)?).ok()?);
    let keypair = ExpandedKeypair::from_secret_key_bytes(*key)?;
    // A block of zeros, which a crash can leave, is the key that everyone knows.
    (key[..32] != [0; 32]).then_some(keypair)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn created() -> (tempfile::TempDir, HsId) {
        let directory = tempfile::tempdir().unwrap();
        let address = Identity::load_or_create(directory.path(), false).unwrap().address;
        (directory, address)
    }

    fn contents(directory: &Path) -> [Option<Vec<u8>>; 3] {
        [SECRET, PUBLIC, HOSTNAME].map(|name| fs::read(directory.join(name)).ok())
    }

    #[test]
    fn new_files_have_tors_sizes_and_modes() {
        let (directory, _) = created();
        let describe = |name| {
            let meta = fs::metadata(directory.path().join(name)).unwrap();
            (meta.len(), meta.permissions().mode() & 0o777)
        };
        assert_eq!(
            [SECRET, PUBLIC, HOSTNAME].map(describe),
            [(96, 0o600), (64, 0o600), (63, 0o600)]
        );
        Identity::load_or_create(directory.path(), true).unwrap();
        assert_eq!([SECRET, HOSTNAME].map(describe), [(96, 0o600), (63, 0o640)]);
    }

    #[test]
    fn the_secret_key_alone_restores_the_address() {
        let (directory, address) = created();
        let before = contents(directory.path());
        for name in [PUBLIC, HOSTNAME] {
            fs::remove_file(directory.path().join(name)).unwrap();
        }
        assert!(Identity::load_or_create(directory.path(), false).unwrap().address == address);
        assert_eq!(contents(directory.path()), before);
    }

    #[test]
    fn a_damaged_or_missing_key_is_an_error_and_changes_nothing() {
        let damages: [fn(&Path, Vec<u8>); 7] = [
            |path, _| fs::write(path, b"").unwrap(),
            |path, key| fs::write(path, &key[..95]).unwrap(),
            |path, key| fs::write(path, [&key[..32], &[0; 64]].concat()).unwrap(),
            |path, key| fs::write(path, [&key[..40], &[!key[40]], &key[41..]].concat()).unwrap(),
            |_, _| {},
            |path, _| fs::create_dir(path).unwrap(),
            |path, _| std::os::unix::fs::symlink("unmounted", path).unwrap(),
        ];
        for (index, damage) in damages.into_iter().enumerate() {
            for witness in [PUBLIC, HOSTNAME] {
                let (directory, _) = created();
                let (directory, path) = (directory.path(), directory.path().join(SECRET));
                let key = fs::read(&path).unwrap();
                fs::remove_file(&path).unwrap();
                fs::remove_file(directory.join(witness)).unwrap();
                damage(&path, key);
                let before = contents(directory);
                let error = Identity::load_or_create(directory, false).err();
                assert!(error.is_some_and(|error| error.to_string().contains(SECRET)), "{index}");
                assert_eq!(contents(directory), before, "{index}");
            }
        }
    }
}
