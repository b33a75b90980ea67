//! CREATE_FAST, for a first hop whose onion key is not known yet (tor-spec, 5.1.5 and 5.2.1).
//! Its secrecy is that of the link.

use rand::CryptoRng;
use sha1::{Digest, Sha1};
use zeroize::Zeroizing;

use crate::Violation;
use crate::cipher::{KEY_MATERIAL_LEN, KeyMaterial};
use crate::crypto::{Secret, authenticate, random_secret};
use crate::violation::parse;

pub(crate) struct Client(Secret<20>);

impl Client {
    pub(super) fn new(rng: &mut impl CryptoRng) -> (Self, Vec<u8>) {
        let secret = random_secret(rng);
        let body = secret.to_vec();
        (Self(secret), body)
    }

    pub(super) fn finish(self, reply: &[u8]) -> Result<KeyMaterial, Violation> {
        let (theirs, proof) =
            parse("CREATED_FAST", reply, |reader| Ok((reader.take(20)?, reader.take(20)?)))?;
        let (material, expected) = derive(&self.0[..], theirs);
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
