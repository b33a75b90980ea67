//! Each library's scheme behind one interface. RSA carries a random secret under OAEP with SHA-256,
//! and X25519's ciphertext is a fresh public key.

use anyhow::Result;
use aws_lc_rs::encoding::{AsBigEndian, AsDer, Curve25519SeedBin};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rsa::{
    KeySize, OAEP_SHA256_MGF1SHA256, OaepPrivateDecryptingKey, OaepPublicEncryptingKey,
    PrivateDecryptingKey,
};
use aws_lc_rs::{agreement, kem};
use frodo_kem::Algorithm::{EphemeralFrodoKem640Aes, EphemeralFrodoKem640Shake};
use pqcrypto_ntru::ntruhps2048509 as ntru;
use pqcrypto_traits::kem::{Ciphertext as _, PublicKey as _, SecretKey as _, SharedSecret as _};
use rand_core::OsRng;
use rsa::pkcs8::{EncodePrivateKey, EncodePublicKey};
use rsa::sha2::Sha256;
use rsa::{Oaep, RsaPrivateKey, RsaPublicKey};

/// A key encapsulation mechanism.
#[derive(Clone, Copy)]
pub(super) struct Scheme {
    pub(super) name: &'static str,
    pub(super) generate: fn() -> Result<Box<dyn KeyPair>>,
}

pub(super) const RSA_2048: Scheme = Scheme { name: "RSA-2048", generate: Rsa2048::generate };
pub(super) const ML_KEM_768: Scheme =
    Scheme { name: "ML-KEM-768", generate: || MlKem::generate(&kem::ML_KEM_768) };

pub(super) const CLASSICAL: [Scheme; 3] = [
    Scheme { name: "RSA-1024", generate: Rsa1024::generate },
    RSA_2048,
    Scheme { name: "X25519", generate: X25519::generate },
];

/// The FrodoKEM that the paper measured has no salt, and is now called ephemeral.
pub(super) const POST_QUANTUM: [Scheme; 6] = [
    Scheme { name: "ML-KEM-512", generate: || MlKem::generate(&kem::ML_KEM_512) },
    ML_KEM_768,
    Scheme { name: "ML-KEM-1024", generate: || MlKem::generate(&kem::ML_KEM_1024) },
    Scheme { name: "FrodoKEM-640-AES", generate: || Frodo::generate(EphemeralFrodoKem640Aes) },
    Scheme { name: "FrodoKEM-640-SHAKE", generate: || Frodo::generate(EphemeralFrodoKem640Shake) },
    Scheme { name: "NTRU-HPS-2048-509", generate: Ntru::generate },
];

pub(super) struct Encapsulation {
    pub(super) ciphertext: Vec<u8>,
    pub(super) secret: Vec<u8>,
}

impl Encapsulation {
    fn new(ciphertext: impl AsRef<[u8]>, secret: impl AsRef<[u8]>) -> Self {
        Self { ciphertext: ciphertext.as_ref().into(), secret: secret.as_ref().into() }
    }
}

pub(super) trait KeyPair {
    /// The bytes of the public and of the private key, as the library encodes them.
    fn lengths(&self) -> Result<[usize; 2]>;
    /// Makes a fresh secret, with the public key alone.
    fn encapsulate(&self) -> Result<Encapsulation>;
    /// Under the wrong key, this either fails or gives another secret.
    fn decapsulate(&self, ciphertext: &[u8]) -> Result<Vec<u8>>;
}

/// AWS-LC refuses keys this short.
struct Rsa1024(RsaPublicKey, RsaPrivateKey);

impl Rsa1024 {
    fn generate() -> Result<Box<dyn KeyPair>> {
        let private = RsaPrivateKey::new(&mut OsRng, 1024)?;
        Ok(Box::new(Self(private.to_public_key(), private)))
    }
}

impl KeyPair for Rsa1024 {
    fn lengths(&self) -> Result<[usize; 2]> {
        Ok([self.0.to_public_key_der()?.as_bytes().len(), self.1.to_pkcs8_der()?.as_bytes().len()])
    }

    fn encapsulate(&self) -> Result<Encapsulation> {
        let secret: [u8; 32] = rand::random();
        Ok(Encapsulation::new(self.0.encrypt(&mut OsRng, Oaep::new::<Sha256>(), &secret)?, secret))
    }

    fn decapsulate(&self, ciphertext: &[u8]) -> Result<Vec<u8>> {
        Ok(self.1.decrypt_blinded(&mut OsRng, Oaep::new::<Sha256>(), ciphertext)?)
    }
}

struct Rsa2048 {
    key: PrivateDecryptingKey,
    public: OaepPublicEncryptingKey,
    private: OaepPrivateDecryptingKey,
}

impl Rsa2048 {
    fn generate() -> Result<Box<dyn KeyPair>> {
        let key = PrivateDecryptingKey::generate(KeySize::Rsa2048)?;
        let public = OaepPublicEncryptingKey::new(key.public_key())?;
        let private = OaepPrivateDecryptingKey::new(key.clone())?;
        Ok(Box::new(Self { key, public, private }))
    }
}

impl KeyPair for Rsa2048 {
    fn lengths(&self) -> Result<[usize; 2]> {
        Ok([self.key.public_key().as_der()?.as_ref().len(), self.key.as_der()?.as_ref().len()])
    }

    fn encapsulate(&self) -> Result<Encapsulation> {
        let (secret, mut buffer): ([u8; 32], _) = (rand::random(), [0; 256]);
        let ciphertext =
            self.public.encrypt(&OAEP_SHA256_MGF1SHA256, &secret, &mut buffer, None)?;
        Ok(Encapsulation::new(ciphertext, secret))
    }

    fn decapsulate(&self, ciphertext: &[u8]) -> Result<Vec<u8>> {
        Ok(self.private.decrypt(&OAEP_SHA256_MGF1SHA256, ciphertext, &mut [0; 256], None)?.to_vec())
    }
}

struct X25519(agreement::PublicKey, agreement::PrivateKey);

impl X25519 {
    fn new() -> Result<Self> {
        let private = agreement::PrivateKey::generate(&agreement::X25519)?;
        Ok(Self(private.compute_public_key()?, private))
    }

    fn generate() -> Result<Box<dyn KeyPair>> {
        Ok(Box::new(Self::new()?))
    }
}

impl KeyPair for X25519 {
    fn lengths(&self) -> Result<[usize; 2]> {
        let private: Curve25519SeedBin = self.1.as_be_bytes()?;
        Ok([self.0.as_ref().len(), private.as_ref().len()])
    }

    fn encapsulate(&self) -> Result<Encapsulation> {
        let fresh = Self::new()?;
        Ok(Encapsulation::new(&fresh.0, fresh.decapsulate(self.0.as_ref())?))
    }

    fn decapsulate(&self, ciphertext: &[u8]) -> Result<Vec<u8>> {
        let peer = agreement::UnparsedPublicKey::new(&agreement::X25519, ciphertext);
        Ok(agreement::agree(&self.1, peer, Unspecified, |secret| Ok(secret.to_vec()))?)
    }
}

struct MlKem(kem::EncapsulationKey, kem::DecapsulationKey);

impl MlKem {
    fn generate(algorithm: &'static kem::Algorithm) -> Result<Box<dyn KeyPair>> {
        let private = kem::DecapsulationKey::generate(algorithm)?;
        Ok(Box::new(Self(private.encapsulation_key()?, private)))
    }
}

impl KeyPair for MlKem {
    fn lengths(&self) -> Result<[usize; 2]> {
        Ok([self.0.key_bytes()?.as_ref().len(), self.1.key_bytes()?.as_ref().len()])
    }

    fn encapsulate(&self) -> Result<Encapsulation> {
        let (ciphertext, secret) = self.0.encapsulate()?;
        Ok(Encapsulation::new(ciphertext, secret))
    }

    fn decapsulate(&self, ciphertext: &[u8]) -> Result<Vec<u8>> {
        Ok(self.1.decapsulate(ciphertext.into())?.as_ref().into())
    }
}

struct Frodo(frodo_kem::EncryptionKey, frodo_kem::DecryptionKey);

impl Frodo {
    fn generate(algorithm: frodo_kem::Algorithm) -> Result<Box<dyn KeyPair>> {
        let (public, private) = algorithm.generate_keypair(&mut rand::rng());
        Ok(Box::new(Self(public, private)))
    }
}

impl KeyPair for Frodo {
    fn lengths(&self) -> Result<[usize; 2]> {
        Ok([self.0.value().len(), self.1.value().len()])
    }

    fn encapsulate(&self) -> Result<Encapsulation> {
        let (ciphertext, secret) = self.0.encapsulate_with_rng(&mut rand::rng())?;
        Ok(Encapsulation::new(ciphertext, secret))
    }

    fn decapsulate(&self, ciphertext: &[u8]) -> Result<Vec<u8>> {
        let algorithm = self.1.algorithm();
        let (secret, _) =
            algorithm.decapsulate(&self.1, &algorithm.ciphertext_from_bytes(ciphertext)?)?;
        Ok(secret.value().into())
    }
}

struct Ntru(ntru::PublicKey, ntru::SecretKey);

impl Ntru {
    fn generate() -> Result<Box<dyn KeyPair>> {
        let (public, private) = ntru::keypair();
        Ok(Box::new(Self(public, private)))
    }
}

impl KeyPair for Ntru {
    fn lengths(&self) -> Result<[usize; 2]> {
        Ok([self.0.as_bytes().len(), self.1.as_bytes().len()])
    }

    fn encapsulate(&self) -> Result<Encapsulation> {
        let (secret, ciphertext) = ntru::encapsulate(&self.0);
        Ok(Encapsulation::new(ciphertext.as_bytes(), secret.as_bytes()))
    }

    fn decapsulate(&self, ciphertext: &[u8]) -> Result<Vec<u8>> {
        Ok(ntru::decapsulate(&ntru::Ciphertext::from_bytes(ciphertext)?, &self.1).as_bytes().into())
    }
}
