//! The forms in which a service's key is written: tor's two files, and the text of ADD_ONION.

use data_encoding::{BASE64, BASE64_NOPAD};
use tearless_daemon::key_text;
use tearless_dir::key_file;
use tor_hscrypto::pk::HsId;
use zeroize::Zeroizing;

pub const ADD_ONION_PREFIX: &str = "ED25519-V3:";
const HEADER_BYTES: usize = 32;
const SECRET_HEADER: &[u8] = b"== ed25519v1-secret: type0 ==\0\0\0";
const PUBLIC_HEADER: &[u8] = b"== ed25519v1-public: type0 ==\0\0\0";
const DAMAGED: &str = "holds a damaged key; restore it from a backup";

pub enum Key {
    Secret(SecretKey),
    Public(HsId),
}

pub struct SecretKey {
    file: Zeroizing<Vec<u8>>,
    public_file: Vec<u8>,
    address: HsId,
}

impl Key {
    /// An error follows the file's name, and repeats nothing that is in it.
    pub fn parse(bytes: Zeroizing<Vec<u8>>) -> Result<Self, &'static str> {
        if let Some(key) = bytes.strip_prefix(PUBLIC_HEADER) {
            return <[u8; 32]>::try_from(key).map(|key| Self::Public(key.into())).or(Err(DAMAGED));
        }
        if bytes.starts_with(SECRET_HEADER) {
            return SecretKey::from_file(bytes).map(Self::Secret);
        }
        if let Ok((address, _)) = key_text::parse_private(&bytes) {
            return Ok(Self::Public(address));
        }
        // The key may stand in the whole reply that ADD_ONION gave.
        let text = str::from_utf8(&bytes).unwrap_or_default();
        let mut keys = text.split(ADD_ONION_PREFIX).skip(1);
        let after = keys.next().ok_or("is neither a key file of tor's nor ED25519-V3:BASE64")?;
        if keys.next().is_some() {
            return Err("holds several keys; give one at a time");
        }
        let encoded = after.split_whitespace().next().unwrap_or_default().trim_end_matches('=');
        let key = Zeroizing::new(BASE64_NOPAD.decode(encoded.as_bytes()).or(Err(DAMAGED))?);
        SecretKey::from_file([SECRET_HEADER, &key].concat().into()).map(Self::Secret)
    }

    pub fn address(&self) -> HsId {
        match self {
            Self::Secret(key) => key.address,
            Self::Public(address) => *address,
        }
    }
}

impl SecretKey {
    pub fn from_file(file: Zeroizing<Vec<u8>>) -> Result<Self, &'static str> {
        let keypair = key_file::parse_ed25519(&file).ok_or(DAMAGED)?;
        let address = HsId::from(*keypair.public().as_bytes());
        Ok(Self { file, public_file: key_file::public_ed25519(&keypair), address })
    }

    pub fn address(&self) -> HsId {
        self.address
    }

    pub fn file(&self) -> &[u8] {
        &self.file
    }

    pub fn public_file(&self) -> &[u8] {
        &self.public_file
    }

    pub fn for_add_onion(&self) -> Zeroizing<String> {
        let encoded = Zeroizing::new(BASE64.encode(&self.file[HEADER_BYTES..]));
        [ADD_ONION_PREFIX, &encoded].concat().into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    fn key(seed: u64) -> SecretKey {
        SecretKey::from_file(key_file::generate_ed25519(&mut StdRng::seed_from_u64(seed))).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 100,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_key_survives_the_add_onion_form(seed: u64) {
            let key = key(seed);
            let reply = format!("250-PrivateKey={}\r\n250 OK\r\n", *key.for_add_onion());
            let parsed = Key::parse(reply.into_bytes().into());
            prop_assert!(matches!(parsed, Ok(Key::Secret(read)) if read.file() == key.file()));
        }

        #[test]
        fn a_key_that_is_cut_short_is_refused_in_every_form(seed: u64, cut in 3..60usize) {
            let key = key(seed);
            for form in [key.file(), key.public_file(), key.for_add_onion().as_bytes()] {
                prop_assert!(Key::parse(form.to_vec().into()).unwrap().address() == key.address());
                prop_assert!(Key::parse(form[..form.len() - cut].to_vec().into()).is_err());
            }
        }
    }
}
