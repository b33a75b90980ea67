//! A relay's long-term keys, the classical ones in tor's files. As for a service, a missing or
//! damaged one is never replaced: authorities remember which identities go together.

use std::path::Path;

use data_encoding::{BASE64_NOPAD, HEXUPPER};
use rsa::RsaPrivateKey;
use rsa::pkcs1::{DecodeRsaPrivateKey, EncodeRsaPrivateKey, LineEnding};
use tearless_dir::key_file::{self, KeyError, Writer, read_or_create};
use tearless_host::file::PRIVATE;
use tearless_host::key_rng;
use tearless_proto::RelayIdentity;
use tearless_proto::certified::MlDsaSecret;
use tor_llcrypto::pk::ed25519::ExpandedKeypair;
use tor_llcrypto::pk::rsa::KeyPair;
use zeroize::Zeroizing;

use super::post_quantum;

pub(crate) struct Identity {
    pub(crate) public: RelayIdentity,
    pub(crate) rsa: KeyPair,
    pub(crate) ed25519: ExpandedKeypair,
    pub(crate) ml_dsa: MlDsaSecret,
    /// The onion key of TAP, a handshake that no longer exists. Authorities still demand it in
    /// descriptors.
    pub(crate) tap: KeyPair,
}

impl Identity {
    pub(super) fn open(
        data_directory: &Path,
        keys: &Path,
        nickname: &str,
        write: Writer,
    ) -> Result<Self, KeyError> {
        let rsa_fingerprint_path = data_directory.join("fingerprint");
        let ed25519_fingerprint_path = data_directory.join("fingerprint-ed25519");
        let secret_path = keys.join("ed25519_master_id_secret_key");
        let public_path = keys.join("ed25519_master_id_public_key");

        let rsa = rsa_key(
            &keys.join("secret_id_key"),
            &[&rsa_fingerprint_path, &secret_path, &public_path],
            write,
        )?;
        let generate = || key_file::generate_ed25519(&mut key_rng());
        let secret = read_or_create(
            &secret_path,
            &[&public_path, &ed25519_fingerprint_path],
            write,
            generate,
        )?;
        let ed25519 = key_file::parse_ed25519(&secret)
            .ok_or_else(|| KeyError::Damaged(secret_path.clone()))?;
        let public_file = key_file::public_ed25519(&ed25519);
        if !key_file::is_intact(&public_path, &public_file, &secret_path)? {
            write(&public_path, &public_file, PRIVATE)?;
        }

        let fingerprint = rsa.to_public_key().to_rsa_identity().to_bytes();
        let key = ed25519.public().to_bytes();
        for (path, text) in [
            (&rsa_fingerprint_path, HEXUPPER.encode(&fingerprint)),
            (&ed25519_fingerprint_path, BASE64_NOPAD.encode(&key)),
        ] {
            write(path, format!("{nickname} {text}\n").as_bytes(), PRIVATE)?;
        }
        let tap = rsa_key(&keys.join("secret_onion_key"), &[], write)?;
        Ok(Self {
            public: RelayIdentity { rsa: fingerprint, ed25519: Some(key) },
            rsa,
            ed25519,
            ml_dsa: post_quantum::open_identity(keys, write)?,
            tap,
        })
    }
}

/// Reads the key at `path`. It is made anew only if none of `witnesses` exists, since each of those
/// files shows that there was a key before.
fn rsa_key(path: &Path, witnesses: &[&Path], write: Writer) -> Result<KeyPair, KeyError> {
    let file = read_or_create(path, witnesses, write, || {
        let key = KeyPair::generate(&mut key_rng()).expect("the size and exponent are fixed");
        let pem = key.as_key().to_pkcs1_pem(LineEnding::LF).expect("a new key can be encoded");
        Zeroizing::new(pem.as_bytes().to_vec())
    })?;
    let key = str::from_utf8(&file).ok().and_then(|pem| RsaPrivateKey::from_pkcs1_pem(pem).ok());
    let key = key.map(KeyPair::from).filter(|key| key.to_public_key().bits() == 1024);
    key.ok_or_else(|| KeyError::Damaged(path.to_owned()))
}
