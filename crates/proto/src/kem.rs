//! ML-KEM-768 (<https://doi.org/10.6028/NIST.FIPS.203>). The library draws its own randomness, from
//! the system.

use std::sync::Arc;

use aws_lc_rs::kem::{DecapsulationKey, EncapsulationKey, ML_KEM_768};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::Violation;
use crate::crypto::{Secret, sha3};

pub(crate) const KEY_LEN: usize = 1184;
pub(crate) const CIPHERTEXT_LEN: usize = 1088;
pub(crate) const SHORT_ID_LEN: usize = 8;
/// Where a decapsulation key holds its encapsulation key.
const KEY_IN_SECRET: usize = 1152;
const BAD_KEY: Violation = Violation::Malformed("ML-KEM key");

/// An encapsulation key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KemKey(Arc<[u8; KEY_LEN]>);

impl KemKey {
    /// Checks the length. The rest of FIPS 203's check comes with each use.
    pub fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        bytes.try_into().map(|bytes| Self(Arc::new(bytes))).map_err(|_| BAD_KEY)
    }

    /// Its encoding.
    pub fn as_bytes(&self) -> &[u8] {
        &*self.0
    }

    /// The digest by which an ntor-v3 request names the key.
    pub(crate) fn id(&self) -> [u8; 32] {
        sha3(&[self.as_bytes()])
    }

    /// The start of that digest, by which INTRODUCE1 names the key. A wrong match costs only that
    /// connection.
    pub(crate) fn short_id(&self) -> [u8; SHORT_ID_LEN] {
        let id = self.id();
        std::array::from_fn(|index| id[index])
    }

    /// A fresh secret, and the ciphertext that gives it to the key's holder.
    pub(crate) fn encapsulate(&self) -> Result<(Secret<32>, Vec<u8>), Violation> {
        let key = EncapsulationKey::new(&ML_KEM_768, self.as_bytes()).map_err(|_| BAD_KEY)?;
        let (ciphertext, secret) = key.encapsulate().map_err(|_| BAD_KEY)?;
        Ok((shared(secret.as_ref())?, ciphertext.as_ref().to_vec()))
    }
}

/// A key pair. The library wipes the secret half.
pub struct KemSecret {
    secret: DecapsulationKey,
    public: KemKey,
}

impl KemSecret {
    /// A fresh key pair.
    pub fn generate() -> Self {
        let make = || {
            let secret = DecapsulationKey::generate(&ML_KEM_768).ok()?;
            let public = secret.encapsulation_key().ok()?.key_bytes().ok()?;
            Some(Self { public: KemKey::parse(public.as_ref()).ok()?, secret })
        };
        make().expect("the system has randomness")
    }

    /// The decapsulation key of FIPS 203, for storage.
    pub fn to_bytes(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new(self.secret.key_bytes().expect("a key has bytes").as_ref().to_vec())
    }

    /// Reads what [`Self::to_bytes`] wrote, and checks that its halves belong together.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let secret = DecapsulationKey::new(&ML_KEM_768, bytes).ok()?;
        let public = KemKey::parse(bytes.get(KEY_IN_SECRET..KEY_IN_SECRET + KEY_LEN)?).ok()?;
        let pair = Self { secret, public };
        let (sent, ciphertext) = pair.public.encapsulate().ok()?;
        let received = pair.decapsulate(&ciphertext).ok()?;
        bool::from(received.ct_eq(&*sent)).then_some(pair)
    }

    /// The public half.
    pub fn public(&self) -> &KemKey {
        &self.public
    }

    /// The secret in `ciphertext`. One that was altered gives a different secret, and no error.
    pub(crate) fn decapsulate(&self, ciphertext: &[u8]) -> Result<Secret<32>, Violation> {
        let secret = self.secret.decapsulate(ciphertext.into());
        shared(secret.map_err(|_| Violation::BadHandshake)?.as_ref())
    }
}

fn shared(bytes: &[u8]) -> Result<Secret<32>, Violation> {
    bytes.try_into().map(Zeroizing::new).map_err(|_| Violation::BadHandshake)
}
