//! The Ed25519 certificates inside a descriptor (<https://spec.torproject.org/cert-spec.html>).

use std::time::{Duration, SystemTime};

use tor_cert::{CertType, CertifiedKey, Ed25519Cert};
use tor_checkable::{SelfSigned, TimeBound};
use tor_llcrypto::pk::ed25519::{Ed25519PublicKey, Ed25519SigningKey};

use super::DescriptorError;
use crate::document::{self, BadItem, Item};
use crate::link::certify;
use crate::onion::period::{BlindedSecret, Certifier};

const LABEL: &str = "ED25519 CERT";
const LIFETIME: Duration = Duration::from_secs(54 * 3600);

/// An item of a descriptor that holds a certificate.
#[derive(Clone, Copy)]
pub(super) struct CertificateItem {
    keyword: &'static str,
    cert_type: CertType,
}

/// What a good certificate says.
pub(super) struct Certified {
    pub(super) key: [u8; 32],
    pub(super) expires: SystemTime,
}

impl CertificateItem {
    pub(super) const SIGNING: Self = Self {
        keyword: "descriptor-signing-key-cert",
        cert_type: CertType::HS_BLINDED_ID_V_SIGNING,
    };
    pub(super) const AUTH: Self =
        Self { keyword: "auth-key", cert_type: CertType::HS_IP_V_SIGNING };
    pub(super) const ENCRYPTION: Self =
        Self { keyword: "enc-key-cert", cert_type: CertType::HS_IP_CC_SIGNING };

    /// The item in which the blinded key certifies the key that signs the descriptor.
    pub(super) fn of_signing_key(keys: &BlindedSecret, now: SystemTime) -> String {
        match &keys.certifier {
            Certifier::Key(blinded) => {
                Self::SIGNING.issue(keys.signing.verifying_key().to_bytes(), &**blinded, now)
            }
            Certifier::Certificate(made) => {
                document::with_object(Self::SIGNING.keyword, LABEL, made)
            }
        }
    }

    /// The item in which `signer` certifies `subject`.
    pub(super) fn issue(
        self,
        subject: [u8; 32],
        signer: &(impl Ed25519PublicKey + Ed25519SigningKey),
        now: SystemTime,
    ) -> String {
        let certificate =
            certify(self.cert_type, CertifiedKey::Ed25519(subject.into()), signer, now + LIFETIME)
                .expect("every field is set, and the signer is the one named");
        document::with_object(self.keyword, LABEL, &certificate)
    }

    /// The key that the certificate in `items` names as its signer, unchecked.
    pub(super) fn signer(self, items: &[Item<'_>]) -> Result<[u8; 32], BadItem> {
        document::required(items, self.keyword, |item| {
            let certificate = Ed25519Cert::decode(&item.object(LABEL)?).ok()?;
            Some((*certificate.should_have_signing_key().ok()?.peek_signing_key()).into())
        })
    }

    /// The key that `signer` certified in `items`, and when that expires.
    pub(super) fn check(
        self,
        items: &[Item<'_>],
        signer: &[u8; 32],
        now: SystemTime,
    ) -> Result<Certified, DescriptorError> {
        let certificate = document::required(items, self.keyword, |item| {
            let certificate = Ed25519Cert::decode(&item.object(LABEL)?).ok()?;
            (certificate.peek_cert_type() == self.cert_type).then_some(certificate)
        })?;
        let certificate = certificate
            .should_be_signed_with(&(*signer).into())
            .ok()
            .and_then(|certificate| certificate.check_signature().ok())
            .ok_or(DescriptorError::Forged)?
            .if_valid_at(&now)
            .map_err(|_| DescriptorError::Expired)?;
        let subject = certificate.subject_key().as_ed25519();
        let subject = subject.ok_or(DescriptorError::Malformed(self.keyword))?;
        Ok(Certified { key: (*subject).into(), expires: certificate.expiry() })
    }
}
