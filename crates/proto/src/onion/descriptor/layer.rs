//! The encryption of a descriptor's two inner layers
//! (<https://spec.torproject.org/rend-spec/hsdesc-encrypt.html>).

use rand::{CryptoRng, RngExt};

use super::client_auth::DescriptorCookie;
use crate::crypto::{Kdf, Secret, aes256_ctr, authenticate, length, sha3};
use crate::onion::Blinded;

/// One of the two encrypted layers of one revision.
pub(super) struct Layer<'a> {
    blinded: &'a Blinded,
    revision: u64,
    cookie: &'a [u8],
    label: &'static [u8],
}

/// The keys of one layer under one salt.
struct LayerKeys {
    secret_key: Secret<32>,
    secret_iv: Secret<16>,
    mac_key: Secret<32>,
}

impl<'a> Layer<'a> {
    /// The layer that hides a descriptor from those who do not know the address.
    pub(super) fn middle(blinded: &'a Blinded, revision: u64) -> Self {
        Self { blinded, revision, cookie: &[], label: b"hsdir-superencrypted-data" }
    }

    /// The layer that holds the introduction points.
    pub(super) fn inner(
        blinded: &'a Blinded,
        revision: u64,
        cookie: Option<&'a DescriptorCookie>,
    ) -> Self {
        let cookie = cookie.map_or(&[][..], |cookie| &cookie[..]);
        Self { blinded, revision, cookie, label: b"hsdir-encrypted-data" }
    }

    fn keys(&self, salt: &[u8]) -> LayerKeys {
        let id = self.blinded.id.as_ref();
        let subcredential = &self.blinded.subcredential.0;
        let revision = self.revision.to_be_bytes();
        let mut kdf = Kdf::new(&[id, self.cookie, subcredential, &revision, salt, self.label]);
        LayerKeys { secret_key: kdf.take(), secret_iv: kdf.take(), mac_key: kdf.take() }
    }

    pub(super) fn seal(&self, mut text: Vec<u8>, rng: &mut impl CryptoRng) -> Vec<u8> {
        let salt: [u8; 16] = rng.random();
        let keys = self.keys(&salt);
        aes256_ctr(&keys.secret_key, &keys.secret_iv, &mut text);
        [&salt[..], &text, &mac(&*keys.mac_key, &salt, &text)].concat()
    }

    /// The text without its padding, if the MAC is right.
    pub(super) fn open(&self, sealed: &[u8]) -> Option<String> {
        let (salt, rest) = sealed.split_first_chunk::<16>()?;
        let (ciphertext, received) = rest.split_last_chunk::<32>()?;
        let keys = self.keys(salt);
        authenticate(&mac(&*keys.mac_key, salt, ciphertext), received).ok()?;
        let mut text = ciphertext.to_vec();
        aes256_ctr(&keys.secret_key, &keys.secret_iv, &mut text);
        text.truncate(text.iter().position(|&byte| byte == 0).unwrap_or(text.len()));
        String::from_utf8(text).ok()
    }
}

fn mac(key: &[u8], salt: &[u8], ciphertext: &[u8]) -> [u8; 32] {
    sha3(&[&length(key), key, &length(salt), salt, ciphertext])
}
