//! The files of a relay's ML-DSA identity and ML-KEM onion keys (`docs/spec/post-quantum-keys.md`).
//! Each starts with a line that gives its kind and version.

use std::path::Path;

use rand::Rng;
use tearless_dir::key_file::{KeyError, Writer, is_intact, read, read_or_create, write};
use tearless_host::file::PRIVATE;
use tearless_host::key_rng;
use tearless_proto::KemSecret;
use tearless_proto::certified::MlDsaSecret;
use zeroize::Zeroizing;

const SECRET: &str = "mldsa65_id_secret_key";
const PUBLIC: &str = "mldsa65_id_public_key";
pub(super) const CURRENT_KEM: &str = "secret_onion_key_mlkem768";
pub(super) const PREVIOUS_KEM: &str = "secret_onion_key_mlkem768.old";

const SECRET_HEADER: &[u8] = b"tearless-mldsa65-seed 1\n";
const PUBLIC_HEADER: &[u8] = b"tearless-mldsa65-public 1\n";
const KEM_HEADER: &[u8] = b"tearless-mlkem768-secret 1\n";

/// Reads the ML-DSA identity. A new one is made only if no file shows that there was one, because
/// an authority that has pinned the old identity refuses any other.
pub(super) fn open_identity(keys: &Path, write: Writer) -> Result<MlDsaSecret, KeyError> {
    let secret_path = keys.join(SECRET);
    let public_path = keys.join(PUBLIC);
    let kem_path = keys.join(CURRENT_KEM);
    let file = read_or_create(&secret_path, &[&public_path, &kem_path], write, || {
        let mut file = Zeroizing::new([SECRET_HEADER, &[0; 32]].concat());
        key_rng().fill_bytes(&mut file[SECRET_HEADER.len()..]);
        file
    })?;
    let seed = file.strip_prefix(SECRET_HEADER).and_then(|seed| <&[u8; 32]>::try_from(seed).ok());
    // A block of zeros, which a crash can leave, is the key that everyone knows.
    let Some(key) = seed.filter(|seed| **seed != [0; 32]).map(MlDsaSecret::from_seed) else {
        return Err(KeyError::Unrecognised(secret_path));
    };
    let public_file = [PUBLIC_HEADER, key.public()].concat();
    if !is_intact(&public_path, &public_file, &secret_path)? {
        write(&public_path, &public_file, PRIVATE)?;
    }
    Ok(key)
}

pub(super) fn load_kem(path: &Path) -> Result<Option<KemSecret>, KeyError> {
    let Some(file) = read(path)? else { return Ok(None) };
    let key = file.strip_prefix(KEM_HEADER).and_then(KemSecret::from_bytes);
    key.map(Some).ok_or_else(|| KeyError::Unrecognised(path.to_owned()))
}

pub(super) fn create_kem(path: &Path) -> Result<KemSecret, KeyError> {
    let key = KemSecret::generate();
    write(path, &Zeroizing::new([KEM_HEADER, &key.to_bytes()].concat()), PRIVATE)?;
    Ok(key)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_identity_is_kept_and_never_silently_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(SECRET);
        let open = || open_identity(directory.path(), write);
        let first = open().unwrap().id();
        fs::write(directory.path().join(PUBLIC), PUBLIC_HEADER).unwrap();
        assert_eq!(open().unwrap().id(), first);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, PRIVATE);

        let zeros = [SECRET_HEADER, &[0; 32]].concat();
        let later = [&b"tearless-mldsa65-seed 2\n"[..], &[1; 32]].concat();
        for damaged in [SECRET_HEADER, &zeros, &later] {
            fs::write(&path, damaged).unwrap();
            assert!(matches!(open(), Err(KeyError::Unrecognised(_))));
            assert_eq!(fs::read(&path).unwrap(), damaged);
        }
        fs::write(&path, [SECRET_HEADER, &[1; 32]].concat()).unwrap();
        assert!(matches!(open(), Err(KeyError::Mismatch(..))));
        fs::remove_file(&path).unwrap();
        assert!(matches!(open(), Err(KeyError::Missing(..))) && !path.exists());
    }
}
