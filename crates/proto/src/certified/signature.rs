//! ML-DSA-65 (<https://doi.org/10.6028/NIST.FIPS.204>), and the frame of a signed document:
//! version, body, key and signature.

use aws_lc_rs::signature::{
    KeyPair, ML_DSA_65, ML_DSA_65_SIGNING, PqdsaKeyPair, UnparsedPublicKey,
};
use rand::CryptoRng;

use crate::crypto::{random_secret, sha3};

const VERSION: u8 = 1;
const KEY_LEN: usize = 1952;
const SIGNATURE_LEN: usize = 3309;
/// What the frame adds to a body.
pub(super) const FRAME_LEN: usize = 1 + KEY_LEN + SIGNATURE_LEN;

/// What a signature is for, so that none can stand in for another.
#[derive(Clone, Copy)]
pub(super) enum Domain {
    RelayCertificate,
    KeyList,
}

impl Domain {
    /// The library's stable interface has no FIPS 204 context, so the label leads the message.
    fn message(self, signed: &[u8]) -> Vec<u8> {
        let label: &[u8] = match self {
            Self::RelayCertificate => b"Tearless relay certificate\0",
            Self::KeyList => b"Tearless key list\0",
        };
        [label, signed].concat()
    }
}

/// The SHA3-256 digest of a public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MlDsaId(pub [u8; 32]);

/// A key pair. The library wipes the secret half, and draws its own randomness to sign.
pub struct MlDsaSecret(PqdsaKeyPair);

impl MlDsaSecret {
    /// A fresh key pair.
    pub fn generate(rng: &mut impl CryptoRng) -> Self {
        Self::from_seed(&random_secret(rng))
    }

    /// The key pair that FIPS 204 derives from `seed`.
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(PqdsaKeyPair::from_seed(&ML_DSA_65_SIGNING, seed).expect("any 32 bytes are a seed"))
    }

    /// The public half.
    pub fn public(&self) -> &[u8] {
        self.0.public_key().as_ref()
    }

    /// The digest by which a pin names the key.
    pub fn id(&self) -> MlDsaId {
        MlDsaId(sha3(&[self.public()]))
    }

    pub(super) fn sign(&self, domain: Domain, body: &[u8]) -> Option<Vec<u8>> {
        let mut document = [&[VERSION], body, self.public()].concat();
        let mut signature = [0; SIGNATURE_LEN];
        self.0.sign(&domain.message(&document), &mut signature).ok()?;
        document.extend(signature);
        Some(document)
    }
}

/// The body of `document`, and who signed it.
pub(super) fn verify(domain: Domain, document: &[u8]) -> Option<(&[u8], MlDsaId)> {
    let (signed, signature) = document.split_last_chunk::<SIGNATURE_LEN>()?;
    let (body, key) = signed.strip_prefix(&[VERSION])?.split_last_chunk::<KEY_LEN>()?;
    UnparsedPublicKey::new(&ML_DSA_65, key).verify(&domain.message(signed), signature).ok()?;
    Some((body, MlDsaId(sha3(&[key]))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_only_in_its_own_domain() {
        let key = MlDsaSecret::from_seed(&[1; 32]);
        let document = key.sign(Domain::KeyList, b"body").unwrap();
        assert_eq!(verify(Domain::KeyList, &document), Some((&b"body"[..], key.id())));
        assert_eq!(verify(Domain::RelayCertificate, &document), None);
    }
}
