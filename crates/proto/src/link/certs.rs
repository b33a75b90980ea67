//! The CERTS cell, which ties a TLS certificate to a relay's identities
//! (<https://spec.torproject.org/tor-spec/negotiating-channels.html>).

use std::collections::BTreeMap;
use std::time::SystemTime;

use tor_cert::rsa::RsaCrosscert;
use tor_cert::{CertType, Ed25519Cert};
use tor_checkable::{ExternallySigned, SelfSigned, TimeBound};
use tor_llcrypto::pk::ed25519::Ed25519Identity;
use tor_llcrypto::util::x509_extract_rsa_subject_kludge;

use super::credentials::{AuthIdentity, sha256};
use crate::violation::{parse, take_long};
use crate::{RelayIdentity, Violation};

/// What a chain of certificates shows.
#[derive(Clone, Copy)]
pub(super) struct VerifiedChain {
    pub(super) identity: RelayIdentity,
    pub(super) auth_identity: AuthIdentity,
    /// What the last certificate certifies.
    pub(super) subject: [u8; 32],
}

/// Checks the certificates of a relay that we dialled, and that showed `tls_certificate`.
pub(super) fn verify_responder(
    cell: &[u8],
    tls_certificate: &[u8],
    now: SystemTime,
) -> Result<VerifiedChain, Violation> {
    let proven = verify(cell, CertType::SIGNING_V_TLS_CERT, now)?;
    if proven.subject != sha256(tls_certificate) {
        return Err(Violation::BadCertificate("link"));
    }
    Ok(proven)
}

/// Checks the certificates of a relay that dialled us. It has yet to show, in AUTHENTICATE, that it
/// holds the key which they certify.
pub(super) fn verify_initiator(cell: &[u8], now: SystemTime) -> Result<VerifiedChain, Violation> {
    verify(cell, CertType::SIGNING_V_LINK_AUTH, now)
}

/// Follows the chain from the RSA identity through the Ed25519 one and the signing key to `last`.
fn verify(cell: &[u8], last: CertType, now: SystemTime) -> Result<VerifiedChain, Violation> {
    let certs = split(cell)?;
    let find = |kind: CertType| certs.get(&kind.into()).copied().unwrap_or_default();
    let ed25519_cert = |kind, name, signer: Option<&Ed25519Identity>| {
        let cert = Ed25519Cert::decode(find(kind))
            .ok()
            .filter(|cert| cert.peek_cert_type() == kind)
            .and_then(|cert| match signer {
                Some(signer) => cert.should_be_signed_with(signer).ok(),
                None => cert.should_have_signing_key().ok(),
            })
            .and_then(|cert| cert.check_signature().ok())
            .ok_or(Violation::BadCertificate(name))?;
        cert.if_valid_at(&now).map_err(|_| Violation::ExpiredCertificate)
    };

    let signing = ed25519_cert(CertType::IDENTITY_V_SIGNING, "signing", None)?;
    let (Some(identity), Some(signing_key)) =
        (signing.signing_key(), signing.subject_key().as_ed25519())
    else {
        return Err(Violation::BadCertificate("signing"));
    };

    let link = ed25519_cert(last, "link", Some(signing_key))?;
    let subject =
        link.subject_key().as_bytes().try_into().map_err(|_| Violation::BadCertificate("link"))?;

    // The X.509 certificate only carries the RSA key; the cross-certificate is the proof.
    let rsa = x509_extract_rsa_subject_kludge(find(CertType::RSA_ID_X509))
        .filter(|key| key.bits() == 1024 && key.exponent_is(65537))
        .ok_or(Violation::BadCertificate("RSA identity"))?;
    let cross = RsaCrosscert::decode(find(CertType::RSA_ID_V_IDENTITY))
        .ok()
        .and_then(|cert| cert.check_signature(&rsa).ok())
        .ok_or(Violation::BadCertificate("cross"))?
        .if_valid_at(&now)
        .map_err(|_| Violation::ExpiredCertificate)?;
    if !cross.subject_key_matches(identity) {
        return Err(Violation::BadCertificate("cross"));
    }
    let ed25519 = (*identity).into();
    Ok(VerifiedChain {
        identity: RelayIdentity { rsa: rsa.to_rsa_identity().to_bytes(), ed25519: Some(ed25519) },
        auth_identity: AuthIdentity { rsa_sha256: sha256(&rsa.to_der()), ed25519 },
        subject,
    })
}

/// The certificates in a CERTS cell, by type. No type may occur twice.
fn split(cell: &[u8]) -> Result<BTreeMap<u8, &[u8]>, Violation> {
    let list = parse("CERTS cell", cell, |reader| {
        (0..reader.take_u8()?)
            .map(|_| Ok((reader.take_u8()?, take_long(reader)?)))
            .collect::<tor_bytes::Result<Vec<_>>>()
    })?;
    let certs: BTreeMap<_, _> = list.iter().copied().collect();
    if certs.len() == list.len() { Ok(certs) } else { Err(Violation::Malformed("CERTS cell")) }
}
