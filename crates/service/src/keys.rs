//! A service's identity, in the files that tor writes
//! (<https://spec.torproject.org/rend-spec/encoding-onion-addresses.html>).
//!
//! The key is the address. So a new one is made only in a directory that shows no sign of an old
//! one, and a key that does not match its public half or its `hostname` is never used.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use safelog::DisplayRedacted;
use tearless_dir::key_file::{self, KeyError, read, write};
use tearless_host::file;
use tor_hscrypto::pk::{HsId, HsIdKey, HsIdKeypair};

const SECRET: &str = "hs_ed25519_secret_key";
const PUBLIC: &str = "hs_ed25519_public_key";
const HOSTNAME: &str = "hostname";

pub(crate) struct Identity {
    pub(crate) keypair: HsIdKeypair,
    pub(crate) address: HsId,
}

impl Identity {
    pub(crate) fn from_secret(key: &[u8; 64]) -> Option<Self> {
        let keypair = HsIdKeypair::from(key_file::expanded_ed25519(key)?);
        Some(Self { address: HsIdKey::from(&keypair).id(), keypair })
    }

    pub(crate) fn load_or_create(directory: &Path, group_readable: bool) -> Result<Self, KeyError> {
        let secret_path = directory.join(SECRET);
        let public_path = directory.join(PUBLIC);
        let hostname_path = directory.join(HOSTNAME);
        let hostname = read(&hostname_path)?;
        let generate = || key_file::generate_ed25519(&mut tearless_host::key_rng());
        let secret =
            key_file::read_or_create(&secret_path, &[&public_path, &hostname_path], generate)?;
        let keypair = key_file::parse_ed25519(&secret)
            .ok_or_else(|| KeyError::Damaged(secret_path.clone()))?;
        let public_file = key_file::public_ed25519(&keypair);
        let keypair = HsIdKeypair::from(keypair);
        let address = HsIdKey::from(&keypair).id();
        let name = address.display_unredacted().to_string();

        let hostname = hostname.as_ref().map(|text| text.trim_ascii());
        // With two keys that agree, a stale `hostname` is only what tor would rewrite.
        if !key_file::is_intact(&public_path, &public_file, &secret_path)? {
            if hostname.is_some_and(|found| !name.as_bytes().starts_with(found)) {
                return Err(KeyError::Mismatch(secret_path, hostname_path));
            }
            write(&public_path, &public_file, file::PRIVATE)?;
        }
        let mode = if group_readable { 0o640 } else { file::PRIVATE };
        let has_mode = |meta: fs::Metadata| meta.permissions().mode() & 0o777 == mode;
        if hostname != Some(name.as_bytes()) || !fs::metadata(&hostname_path).is_ok_and(has_mode) {
            write(&hostname_path, format!("{name}\n").as_bytes(), mode)?;
        }
        let clients = directory.join("authorized_clients");
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&clients);
        created.map_err(|error| KeyError::Write(clients, error))?;
        Ok(Self { keypair, address })
    }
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
    fn what_follows_from_the_key_is_written_again_if_it_is_cut_short() {
        let (directory, address) = created();
        let whole = contents(directory.path());
        for length in [0, 10, 40, 61] {
            for name in [PUBLIC, HOSTNAME] {
                let file = fs::File::options().write(true).open(directory.path().join(name));
                file.unwrap().set_len(length).unwrap();
            }
            assert_eq!(Identity::load_or_create(directory.path(), false).unwrap().address, address);
            assert_eq!(contents(directory.path()), whole);
        }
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
                let directory = directory.path();
                let path = directory.join(SECRET);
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
