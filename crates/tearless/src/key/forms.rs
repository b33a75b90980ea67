//! The forms in which a service's key is written: tor's two files, and the text of ADD_ONION.

use data_encoding::{BASE64, BASE64_NOPAD};
use tearless_onion::HsId;
use tearless_onion::keys::IdentityKey;
use tearless_torrc::key_text;
use zeroize::Zeroizing;

pub const ADD_ONION_PREFIX: &str = "ED25519-V3:";
const SECRET_HEADER: &[u8] = b"== ed25519v1-secret: type0 ==\0\0\0";
const PUBLIC_HEADER: &[u8] = b"== ed25519v1-public: type0 ==\0\0\0";
const DAMAGED: &str = "holds a damaged key; restore it from a backup";

/// What a file can say about a service: its secret key, or only its address.
pub enum Key {
    Secret(IdentityKey),
    Public(HsId),
}

impl Key {
    /// An error follows the file's name, and repeats nothing that is in it.
    pub fn parse(bytes: Zeroizing<Vec<u8>>) -> Result<Self, &'static str> {
        if let Some(key) = bytes.strip_prefix(PUBLIC_HEADER) {
            return <[u8; 32]>::try_from(key).map(|key| Self::Public(key.into())).or(Err(DAMAGED));
        }
        if bytes.starts_with(SECRET_HEADER) {
            return IdentityKey::from_file(&bytes).map(Self::Secret).ok_or(DAMAGED);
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
        let expanded = key.as_slice().try_into().or(Err(DAMAGED))?;
        IdentityKey::from_expanded(expanded).map(Self::Secret).ok_or(DAMAGED)
    }

    pub fn address(&self) -> HsId {
        match self {
            Self::Secret(key) => key.address(),
            Self::Public(address) => *address,
        }
    }
}

/// The key as ADD_ONION takes it.
pub fn for_add_onion(key: &IdentityKey) -> Zeroizing<String> {
    let encoded = Zeroizing::new(BASE64.encode(key.expanded()));
    [ADD_ONION_PREFIX, &encoded].concat().into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    fn key(seed: u64) -> IdentityKey {
        let file = tearless_dir::key_file::generate_ed25519(&mut StdRng::seed_from_u64(seed));
        IdentityKey::from_file(&file).unwrap()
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
            let reply = format!("250-PrivateKey={}\r\n250 OK\r\n", *for_add_onion(&key));
            let parsed = Key::parse(reply.into_bytes().into());
            prop_assert!(matches!(parsed, Ok(Key::Secret(read)) if read == key));
        }

        #[test]
        fn a_key_that_is_cut_short_is_refused_in_every_form(seed: u64, cut in 3..60usize) {
            let key = key(seed);
            for form in [&key.to_file()[..], &key.public_file(), for_add_onion(&key).as_bytes()] {
                prop_assert!(Key::parse(form.to_vec().into()).unwrap().address() == key.address());
                prop_assert!(Key::parse(form[..form.len() - cut].to_vec().into()).is_err());
            }
        }
    }
}
