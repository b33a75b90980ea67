//! The encryption of a descriptor's two inner layers (rend-spec-v3, section 2.5.3).

use rand::{CryptoRng, RngExt};

use super::audience::Cookie;
use crate::crypto::{Secret, aes256_ctr, authenticate, length, sha3, shake};
use crate::onion::Blinded;

/// One of the two encrypted layers of one revision.
pub(super) struct Layer<'a> {
    blinded: &'a Blinded,
    revision: u64,
    cookie: &'a [u8],
    label: &'static [u8],
}

impl<'a> Layer<'a> {
    /// The layer that hides a descriptor from those who do not know the address.
    pub(super) fn middle(blinded: &'a Blinded, revision: u64) -> Self {
        Self { blinded, revision, cookie: &[], label: b"hsdir-superencrypted-data" }
    }

    /// The layer that holds the introduction points.
    pub(super) fn inner(blinded: &'a Blinded, revision: u64, cookie: Option<&'a Cookie>) -> Self {
        let cookie = cookie.map_or(&[][..], |cookie| &cookie[..]);
        Self { blinded, revision, cookie, label: b"hsdir-encrypted-data" }
    }

    /// The cipher key (32), IV (16) and MAC key (32).
    fn keys(&self, salt: &[u8]) -> Secret<80> {
        let id = self.blinded.id.as_ref();
        let subcredential = &self.blinded.subcredential.0;
        shake(&[id, self.cookie, subcredential, &self.revision.to_be_bytes(), salt, self.label])
    }

    pub(super) fn seal(&self, mut text: Vec<u8>, rng: &mut impl CryptoRng) -> Vec<u8> {
        let salt: [u8; 16] = rng.random();
        let keys = self.keys(&salt);
        aes256_ctr(&keys[..32], &keys[32..48], &mut text);
        [&salt[..], &text, &mac(&keys[48..], &salt, &text)].concat()
    }

    /// The text without its padding, if the MAC is right.
    pub(super) fn open(&self, sealed: &[u8]) -> Option<String> {
        let (salt, rest) = sealed.split_first_chunk::<16>()?;
        let (ciphertext, received) = rest.split_last_chunk::<32>()?;
        let keys = self.keys(salt);
        authenticate(&mac(&keys[48..], salt, ciphertext), received).ok()?;
        let mut text = ciphertext.to_vec();
        aes256_ctr(&keys[..32], &keys[32..48], &mut text);
        text.truncate(text.iter().position(|&byte| byte == 0).unwrap_or(text.len()));
        String::from_utf8(text).ok()
    }
}

fn mac(key: &[u8], salt: &[u8], ciphertext: &[u8]) -> [u8; 32] {
    sha3(&[&length(key), key, &length(salt), salt, ciphertext])
}
