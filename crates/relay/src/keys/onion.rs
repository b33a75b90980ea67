//! A relay's ntor keys. They rotate, so that one seized later opens no old handshake to a forger,
//! and the last one stays valid for a while, because clients learn of the new one slowly.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rand::RngExt;
use tearless_dir::file::PRIVATE;
use tearless_dir::key_file::{KeyError, read, write};
use tearless_net::key_rng;
use tearless_proto::{Params, X25519Secret};
use tor_llcrypto::pk::curve25519::StaticSecret;
use tor_llcrypto::pk::ed25519::ExpandedKeypair;
use tor_llcrypto::pk::keymanip::convert_curve25519_to_ed25519_private;
use zeroize::Zeroizing;

const CURRENT: &str = "secret_onion_key_ntor";
const PREVIOUS: &str = "secret_onion_key_ntor.old";
const HEADER: &[u8; 32] = b"== c25519v1: onion ==\0\0\0\0\0\0\0\0\0\0\0";
const DAY: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct OnionKeys {
    /// The current key, and then perhaps the previous one.
    keys: Vec<X25519Secret>,
    /// The current key as a signing key, with the sign of its point, to certify the identity.
    pub(crate) signer: (ExpandedKeypair, u8),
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
        let signer = convert_curve25519_to_ed25519_private(&StaticSecret::from(*secret))
            .ok_or(KeyError::Damaged(path))?;
        let secrets = [Some(secret), load(&directory.join(PREVIOUS))?].into_iter().flatten();
        Ok(Self {
            keys: secrets.map(|secret| X25519Secret::from_bytes(&secret)).collect(),
            signer,
            since,
        })
    }

    pub(crate) fn current(&self) -> &X25519Secret {
        &self.keys[0]
    }

    pub(crate) fn all(&self) -> &[X25519Secret] {
        &self.keys
    }

    /// Rotates the key, or deletes the previous one, if that is due. Returns the keys if they changed.
    pub(super) fn renew(
        &self,
        directory: &Path,
        params: &Params,
        now: SystemTime,
    ) -> Result<Option<Self>, KeyError> {
        let rotation = params.get("onion-key-rotation-days", 28, 1..=90);
        let grace = params.get("onion-key-grace-period-days", 7, 1..=rotation);
        let (current, previous) = (directory.join(CURRENT), directory.join(PREVIOUS));
        if now >= self.since + DAY * rotation {
            // A copy, so that a failure at any step leaves the published key on disk.
            if let Some(file) = read(&current)? {
                write(&previous, &file, PRIVATE)?;
            }
            create(&current, now)?;
        } else if now >= self.since + DAY * grace && self.keys.len() > 1 {
            fs::remove_file(&previous).map_err(|error| KeyError::Write(previous, error))?;
        } else {
            return Ok(None);
        }
        Self::open(directory, now).map(Some)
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
        let (directory, start) = (tempfile::tempdir().unwrap(), SystemTime::now());
        let keys_on = |day: u32| -> Vec<[u8; 32]> {
            let (directory, now) = (directory.path(), start + DAY * day);
            let keys = OnionKeys::open(directory, now).unwrap();
            let keys = keys.renew(directory, &Params::default(), now).unwrap().unwrap_or(keys);
            keys.all().iter().map(|key| *key.public()).collect()
        };
        let first = keys_on(0);
        assert_eq!((first.len(), &keys_on(27)), (1, &first));
        let both = keys_on(28);
        assert!(both[0] != first[0] && both[1..] == first && keys_on(34) == both);
        assert!(keys_on(35) == both[..1] && !directory.path().join(PREVIOUS).exists());
    }
}
