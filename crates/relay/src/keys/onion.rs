//! A relay's ntor and ML-KEM onion keys. They rotate together, so that one seized later opens no
//! old handshake to a forger, and the last ones stay valid for a while, because clients learn of
//! the new ones slowly.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rand::RngExt;
use tearless_dir::key_file::{KeyError, read, write};
use tearless_host::file::PRIVATE;
use tearless_host::key_rng;
use tearless_proto::{KemKey, KemSecret, Params, X25519Secret};
use tor_llcrypto::pk::curve25519::StaticSecret;
use tor_llcrypto::pk::ed25519::ExpandedKeypair;
use tor_llcrypto::pk::keymanip::convert_curve25519_to_ed25519_private;
use zeroize::Zeroizing;

use super::post_quantum::{CURRENT_KEM, PREVIOUS_KEM, create_kem, load_kem};

const CURRENT: &str = "secret_onion_key_ntor";
const PREVIOUS: &str = "secret_onion_key_ntor.old";
const HEADER: &[u8; 32] = b"== c25519v1: onion ==\0\0\0\0\0\0\0\0\0\0\0";
const DAY: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct OnionKeys {
    /// The current ntor key, and then perhaps the previous one.
    ntor: Vec<X25519Secret>,
    /// The current ML-KEM key, and then perhaps the previous one.
    kem: Vec<Arc<KemSecret>>,
    /// The current ntor key as a signing key, with which it certifies the identity.
    pub(crate) signer: ExpandedKeypair,
    /// The sign of that signing key's point, which the ntor key alone does not give.
    pub(crate) sign_bit: u8,
    /// When the current key was made, which its file's time records.
    since: SystemTime,
}

impl OnionKeys {
    pub(super) fn open(directory: &Path, now: SystemTime) -> Result<Self, KeyError> {
        let path = directory.join(CURRENT);
        let secret = match load(&path)? {
            Some(secret) => secret,
            None => create(&path, now)?,
        };
        let since = fs::metadata(&path).and_then(|meta| meta.modified()).unwrap_or(now).min(now);
        let (signer, sign_bit) =
            convert_curve25519_to_ed25519_private(&StaticSecret::from(*secret))
                .ok_or(KeyError::Damaged(path))?;
        let secrets = [Some(secret), load(&directory.join(PREVIOUS))?].into_iter().flatten();
        let ntor: Vec<_> = secrets.map(|secret| X25519Secret::from_bytes(&secret)).collect();

        let path = directory.join(CURRENT_KEM);
        let previous = load_kem(&directory.join(PREVIOUS_KEM))?;
        // A rotation copies both keys and replaces the ntor key. Its last step is here, so that
        // one that was cut short is finished.
        let ntor_rotated = matches!(&ntor[..], [new, old] if new.public() != old.public());
        let is_retired = |key: &KemSecret| {
            ntor_rotated && previous.as_ref().is_some_and(|old| old.public() == key.public())
        };
        let current = match load_kem(&path)? {
            Some(key) if !is_retired(&key) => key,
            _ => create_kem(&path)?,
        };
        let kem = [current].into_iter().chain(previous).map(Arc::new).collect();
        Ok(Self { ntor, kem, signer, sign_bit, since })
    }

    /// Fails if [`Self::open`] could not use a key in `directory`, and changes nothing.
    pub(super) fn check(directory: &Path) -> Result<(), KeyError> {
        for (ntor, kem) in [(CURRENT, CURRENT_KEM), (PREVIOUS, PREVIOUS_KEM)] {
            load(&directory.join(ntor))?;
            load_kem(&directory.join(kem))?;
        }
        Ok(())
    }

    pub(crate) fn current_ntor(&self) -> &X25519Secret {
        &self.ntor[0]
    }

    pub(crate) fn all_ntor(&self) -> &[X25519Secret] {
        &self.ntor
    }

    pub(crate) fn current_kem(&self) -> &KemKey {
        self.kem[0].public()
    }

    pub(crate) fn all_kem(&self) -> &[Arc<KemSecret>] {
        &self.kem
    }

    /// Rotates the keys, or deletes the previous ones, if that is due. Returns them if they changed.
    pub(super) fn renew(
        &self,
        directory: &Path,
        params: &Params,
        now: SystemTime,
    ) -> Result<Option<Self>, KeyError> {
        let rotation = params.get("onion-key-rotation-days", 28, 1..=90);
        let grace = params.get("onion-key-grace-period-days", 7, 1..=rotation);
        if now >= self.since + DAY * rotation {
            self.retire(directory, now)?;
        } else if now >= self.since + DAY * grace && (self.ntor.len() > 1 || self.kem.len() > 1) {
            for path in [PREVIOUS_KEM, PREVIOUS].map(|name| directory.join(name)) {
                if let Err(error) = fs::remove_file(&path)
                    && error.kind() != ErrorKind::NotFound
                {
                    return Err(KeyError::Write(path, error));
                }
            }
        } else {
            return Ok(None);
        }
        Self::open(directory, now).map(Some)
    }

    fn retire(&self, directory: &Path, now: SystemTime) -> Result<(), KeyError> {
        let on_disk = load(&directory.join(CURRENT))?.map(|key| X25519Secret::from_bytes(&key));
        // An earlier attempt got this far, and a second would overwrite the published keys.
        if on_disk.is_some_and(|key| key.public() != self.current_ntor().public()) {
            return Ok(());
        }
        // The keys are copied and not moved, so that a failure at any step leaves them on disk.
        for (current, previous) in [(CURRENT, PREVIOUS), (CURRENT_KEM, PREVIOUS_KEM)] {
            if let Some(file) = read(&directory.join(current))? {
                write(&directory.join(previous), &file, PRIVATE)?;
            }
        }
        create(&directory.join(CURRENT), now).map(drop)
    }
}

fn load(path: &Path) -> Result<Option<Zeroizing<[u8; 32]>>, KeyError> {
    let Some(file) = read(path)? else { return Ok(None) };
    let halves = file.strip_prefix(HEADER).and_then(<[u8]>::split_first_chunk);
    match halves {
        Some((secret, public)) if X25519Secret::from_bytes(secret).public() == public => {
            Ok(Some(Zeroizing::new(*secret)))
        }
        _ => Err(KeyError::Damaged(path.to_owned())),
    }
}

fn create(path: &Path, now: SystemTime) -> Result<Zeroizing<[u8; 32]>, KeyError> {
    let mut secret = Zeroizing::new(key_rng().random::<[u8; 32]>());
    // tor stores the key clamped (RFC 7748, section 5).
    secret[0] &= 0b1111_1000;
    secret[31] = secret[31] & 0b0111_1111 | 0b0100_0000;
    let file = Zeroizing::new(
        [HEADER, &*secret, X25519Secret::from_bytes(&secret).public()]
            .map(|part| &part[..])
            .concat(),
    );
    write(path, &file, PRIVATE)?;
    File::open(path)
        .and_then(|file| file.set_modified(now))
        .map_err(|error| KeyError::Write(path.to_owned(), error))?;
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_rotates_after_four_weeks_and_lingers_for_one_across_restarts() {
        let directory = tempfile::tempdir().unwrap();
        let start = SystemTime::now();
        let keys_on = |day: u32| -> Vec<([u8; 32], KemKey)> {
            let directory = directory.path();
            let now = start + DAY * day;
            let keys = OnionKeys::open(directory, now).unwrap();
            let keys = keys.renew(directory, &Params::default(), now).unwrap().unwrap_or(keys);
            assert_eq!(keys.all_ntor().len(), keys.all_kem().len());
            let both = keys.all_ntor().iter().zip(keys.all_kem());
            both.map(|(ntor, kem)| (*ntor.public(), kem.public().clone())).collect()
        };
        let first = keys_on(0);
        assert_eq!((first.len(), &keys_on(27)), (1, &first));
        let both = keys_on(28);
        assert!(both[0].0 != first[0].0 && both[0].1 != first[0].1);
        assert!(both[1..] == first && keys_on(34) == both);
        assert!(keys_on(35) == both[..1] && !directory.path().join(PREVIOUS).exists());
        assert!(!directory.path().join(PREVIOUS_KEM).exists());
    }

    #[test]
    fn a_rotation_that_was_cut_short_is_finished_and_keeps_the_published_keys() {
        let directory = tempfile::tempdir().unwrap();
        let start = SystemTime::now();
        let directory = directory.path();
        let due = start + DAY * 28;
        let old = OnionKeys::open(directory, start).unwrap();
        old.retire(directory, due).unwrap();
        let new = old.renew(directory, &Params::default(), due).unwrap().unwrap();
        assert_ne!(new.current_kem(), old.current_kem());
        assert_eq!(new.all_kem()[1].public(), old.current_kem());
        assert_eq!(new.all_ntor()[1].public(), old.current_ntor().public());
    }
}
