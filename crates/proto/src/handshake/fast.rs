//! CREATE_FAST, the handshake with a first hop whose onion key is not known yet
//! (<https://spec.torproject.org/tor-spec/create-created-cells.html>).
//!
//! Each side sends 20 random bytes in the clear, so the hop is only as secret and authentic as the
//! link under it.

use rand::CryptoRng;
use sha1::{Digest, Sha1};
use zeroize::Zeroizing;

use crate::Violation;
use crate::cipher::{KEY_MATERIAL_LEN, KeyMaterial};
use crate::crypto::{Secret, authenticate, random_secret};
use crate::violation::parse;

/// The side that builds the circuit.
pub(crate) struct Client {
    x: Secret<20>,
}

impl Client {
    /// Starts a handshake, and returns the body of CREATE_FAST.
    pub(super) fn new(rng: &mut impl CryptoRng) -> (Self, Vec<u8>) {
        let secret = random_secret(rng);
        let body = secret.to_vec();
        (Self { x: secret }, body)
    }

    /// Checks the body of CREATED_FAST.
    pub(super) fn finish(self, reply: &[u8]) -> Result<KeyMaterial, Violation> {
        let (y, proof) =
            parse("CREATED_FAST", reply, |reader| Ok((reader.take(20)?, reader.take(20)?)))?;
        let (material, expected) = derive(&self.x[..], y);
        authenticate(&expected, proof)?;
        Ok(material)
    }
}

/// Answers the client's 20 bytes.
pub(super) fn respond(theirs: &[u8], rng: &mut impl CryptoRng) -> (KeyMaterial, Vec<u8>) {
    let ours = random_secret::<20>(rng);
    let (material, proof) = derive(theirs, &ours[..]);
    (material, [&ours[..], &proof].concat())
}

/// KDF-TOR (<https://spec.torproject.org/tor-spec/setting-circuit-keys.html>). Its first block is
/// KH, which proves that the relay has the keys, and the others key the hop.
fn derive(client: &[u8], relay: &[u8]) -> (KeyMaterial, [u8; 20]) {
    let block = |index: u8| {
        Sha1::new_with_prefix(client).chain_update(relay).chain_update([index]).finalize()
    };
    let mut material = Zeroizing::new([0; KEY_MATERIAL_LEN]);
    for (chunk, index) in material.chunks_exact_mut(20).zip(1..) {
        chunk.copy_from_slice(&block(index));
    }
    (KeyMaterial(material), block(0).into())
}
