//! The library primitives that the handshakes share, in the shapes that Tor gives them
//! (<https://spec.torproject.org/tor-spec/create-created-cells.html>).

use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use ctr::cipher::{KeyIvInit, StreamCipher};
use rand::CryptoRng;
use sha3::block_api::Sha3HasherCore;
use sha3::digest::block_api::{Buffer, FixedOutputCore, UpdateCore};
use sha3::digest::consts::{U64, U136};
use sha3::digest::{ExtendableOutput, Update, XofReader};
use sha3::{Digest, Sha3_256, Shake256};
use zeroize::Zeroizing;

use crate::Violation;

/// Bytes that are wiped when they are dropped.
pub(crate) type Secret<const N: usize> = Zeroizing<[u8; N]>;

/// The IV for a key that encrypts only one message.
pub(crate) const ZERO_IV: [u8; 16] = [0; 16];

/// An X25519 key pair. The library wipes the secret half.
pub struct X25519Secret {
    secret: PrivateKey,
    public: [u8; 32],
}

impl X25519Secret {
    /// A fresh key pair.
    pub fn generate(rng: &mut impl CryptoRng) -> Self {
        Self::from_bytes(&random_secret(rng))
    }

    /// The key pair with this secret half.
    pub fn from_bytes(bytes: &[u8; 32]) -> Self {
        let secret = PrivateKey::from_private_key(&X25519, bytes).expect("any 32 bytes are a key");
        let mut public = [0; 32];
        public.copy_from_slice(secret.compute_public_key().expect("X25519 is total").as_ref());
        Self { secret, public }
    }

    /// The public half.
    pub fn public(&self) -> &[u8; 32] {
        &self.public
    }

    /// The shared secret. Fails for a point of small order, which would make it predictable.
    pub(crate) fn agree(&self, peer: &[u8; 32]) -> Result<Secret<32>, Violation> {
        let peer = UnparsedPublicKey::new(&X25519, peer);
        agreement::agree(&self.secret, peer, Violation::BadHandshake, |shared| {
            shared.try_into().map(Zeroizing::new).map_err(|_| Violation::BadHandshake)
        })
    }
}

pub(crate) fn random_secret<const N: usize>(rng: &mut impl CryptoRng) -> Secret<N> {
    let mut bytes = Zeroizing::new([0; N]);
    rng.fill_bytes(&mut *bytes);
    bytes
}

/// The parts joined, in a buffer that wipes itself.
pub(crate) fn join_secret(parts: &[&[u8]]) -> Zeroizing<Vec<u8>> {
    Zeroizing::new(parts.concat())
}

pub(crate) fn sha3(parts: &[&[u8]]) -> [u8; 32] {
    let mut hash = Sha3_256::new();
    parts.iter().for_each(|part| Digest::update(&mut hash, part));
    hash.finalize().into()
}

/// SHAKE-256 as a key derivation function. Keys are taken from its output one after another.
pub(crate) struct Kdf(<Shake256 as ExtendableOutput>::Reader);

impl Kdf {
    pub(crate) fn new(parts: &[&[u8]]) -> Self {
        let mut hash = Shake256::default();
        parts.iter().for_each(|part| hash.update(part));
        Self(hash.finalize_xof())
    }

    /// The next `N` bytes of the output.
    pub(crate) fn take<const N: usize>(&mut self) -> Secret<N> {
        let mut output = Zeroizing::new([0; N]);
        self.0.read(&mut *output);
        output
    }
}

/// SHAKE-256 with an output of 64 bytes: 136 is its rate, and 0x1f its padding.
type ShortShake256 = Sha3HasherCore<U136, U64, 0x1f>;

/// The first 64 bytes of a [`Kdf`]. That one's reader always works one permutation ahead, which a
/// service would pay for with every request of a flood.
fn short_kdf(parts: &[&[u8]]) -> Secret<64> {
    let mut core = ShortShake256::default();
    let mut buffer = Buffer::<ShortShake256>::default();
    for part in parts {
        buffer.digest_blocks(part, |blocks| core.update_blocks(blocks));
    }
    let mut output = Zeroizing::new([0; 64]);
    core.finalize_fixed_core(&mut buffer, (&mut *output).into());
    output
}

/// The keys of the encrypted part of a client's first message, in ntor-v3 and in hs-ntor.
pub(crate) struct RequestKeys {
    enc_key: Secret<32>,
    pub(crate) mac_key: Secret<32>,
}

impl RequestKeys {
    pub(crate) fn derive(parts: &[&[u8]]) -> Self {
        let output = short_kdf(parts);
        let mut keys = Self { enc_key: Secret::default(), mac_key: Secret::default() };
        keys.enc_key.copy_from_slice(&output[..32]);
        keys.mac_key.copy_from_slice(&output[32..]);
        keys
    }

    /// Encrypts or decrypts in place.
    pub(crate) fn apply_keystream(&self, data: &mut [u8]) {
        aes256_ctr(&self.enc_key, &ZERO_IV, data);
    }
}

/// The eight-byte length that Tor puts before a variable field in a hash.
pub(crate) fn length(field: &[u8]) -> [u8; 8] {
    (field.len() as u64).to_be_bytes()
}

/// The MAC of the onion service protocols: SHA3-256 of the length of the key, the key and the
/// message.
pub(crate) fn onion_mac(key: &[u8], message: &[u8]) -> [u8; 32] {
    sha3(&[&length(key), key, message])
}

/// Encrypts or decrypts in place, with AES-256 in counter mode.
pub(crate) fn aes256_ctr(key: &[u8; 32], iv: &[u8; 16], data: &mut [u8]) {
    ctr::Ctr128BE::<aes::Aes256>::new(key.into(), iv.into()).apply_keystream(data);
}

/// Compares two authenticators in constant time.
pub(crate) fn authenticate(expected: &[u8], received: &[u8]) -> Result<(), Violation> {
    verify_slices_are_equal(expected, received).map_err(|_| Violation::BadHandshake)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_kdf_is_the_start_of_the_long_one_at_every_length() {
        let input: Vec<_> = (0..=255).cycle().take(420).collect();
        for length in 0..input.len() {
            let parts: [&[u8]; 2] = input[..length].split_at(length / 3).into();
            assert_eq!(*short_kdf(&parts), *Kdf::new(&parts).take::<64>(), "{length}");
        }
    }
}
