//! The library primitives that the handshakes share, in the shapes that Tor uses them.

use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use ctr::cipher::{KeyIvInit, StreamCipher};
use rand::CryptoRng;
use sha3::digest::{ExtendableOutput, Update, XofReader};
use sha3::{Digest, Sha3_256, Shake256};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::Violation;

pub(crate) type Secret<const N: usize> = Zeroizing<[u8; N]>;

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

pub(crate) fn shake<const N: usize>(parts: &[&[u8]]) -> Secret<N> {
    let mut hash = Shake256::default();
    parts.iter().for_each(|part| hash.update(part));
    let mut output = Zeroizing::new([0; N]);
    hash.finalize_xof().read(&mut *output);
    output
}

/// The eight-byte length that Tor puts before a variable field in a hash.
pub(crate) fn length(field: &[u8]) -> [u8; 8] {
    (field.len() as u64).to_be_bytes()
}

/// The MAC of rend-spec, section 0.3.
pub(crate) fn onion_mac(key: &[u8], message: &[u8]) -> [u8; 32] {
    sha3(&[&length(key), key, message])
}

/// AES-256 in counter mode. The key and IV must be 32 and 16 bytes.
pub(crate) fn aes256_ctr(key: &[u8], iv: &[u8], data: &mut [u8]) {
    ctr::Ctr128BE::<aes::Aes256>::new_from_slices(key, iv)
        .expect("callers cut keys of the right size")
        .apply_keystream(data);
}

/// Compares two authenticators in constant time.
pub(crate) fn authenticate(expected: &[u8], received: &[u8]) -> Result<(), Violation> {
    if expected.ct_eq(received).into() { Ok(()) } else { Err(Violation::BadHandshake) }
}
