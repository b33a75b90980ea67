//! The certificates that a relay shows on its links, and the AUTHENTICATE cell with which it proves
//! who it is when it dials (<https://spec.torproject.org/tor-spec/negotiating-channels.html>).

use std::net::IpAddr;
use std::ops::Range;
use std::time::SystemTime;

use aws_lc_rs::digest::{Context, SHA256, digest};
use rand::{CryptoRng, Rng, RngExt};
use tor_cert::rsa::EncodedRsaCrosscert;
use tor_cert::{CertType, CertifiedKey, Ed25519Cert, x509};
use tor_llcrypto::pk::ed25519::{Ed25519PublicKey, Ed25519SigningKey, ExpandedKeypair, Keypair};
use tor_llcrypto::pk::rsa;

/// The label under which TLS exports the secret that binds AUTHENTICATE to one connection.
pub const EXPORTER_LABEL: &[u8] = b"EXPORTER FOR TOR TLS CLIENT BINDING AUTH0003";
/// The only authentication method that is left.
pub(super) const METHOD: [u8; 2] = [0, 3];

/// A relay's certificates, and the short-term key with which it authenticates.
pub struct Credentials {
    pub(super) auth_identity: AuthIdentity,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) tls_certificate: Vec<u8>,
    /// The body of its CERTS cell when it is dialled.
    pub(super) as_responder: Vec<u8>,
    /// The body of its CERTS cell when it dials.
    pub(super) as_initiator: Vec<u8>,
    pub(super) auth_key: Keypair,
}

/// A relay's identities as AUTHENTICATE names them.
#[derive(Clone, Copy)]
pub(super) struct AuthIdentity {
    pub(super) rsa_sha256: [u8; 32],
    pub(super) ed25519: [u8; 32],
}

impl Credentials {
    /// Certifies `tls_certificate`, for the span of `life`, as that of the relay with these identities.
    /// `None` means that a key or a time is unusable.
    pub fn new(
        rsa: &rsa::KeyPair,
        ed25519: &ExpandedKeypair,
        addresses: Vec<IpAddr>,
        tls_certificate: Vec<u8>,
        life: Range<SystemTime>,
        rng: &mut impl CryptoRng,
    ) -> Option<Self> {
        let expires = life.end;
        let signing = Keypair::generate(rng);
        let auth_key = Keypair::generate(rng);
        let subject = |key: &Keypair| CertifiedKey::Ed25519(key.verifying_key().into());
        let cross =
            EncodedRsaCrosscert::encode_and_sign(rsa, &ed25519.public().into(), expires).ok()?;
        let host = random_host("net", rng);
        let x509 = x509::create_legacy_rsa_id_cert(rng, life.start, &host, rsa).ok()?;
        let identity = certify(CertType::IDENTITY_V_SIGNING, subject(&signing), ed25519, expires)?;
        let cell = |kind: CertType, subject| {
            let last = certify(kind, subject, &signing, expires)?;
            let certs: [(CertType, &[u8]); 4] = [
                (CertType::RSA_ID_X509, &x509),
                (CertType::IDENTITY_V_SIGNING, &identity),
                (kind, &last),
                (CertType::RSA_ID_V_IDENTITY, &cross),
            ];
            let mut body = vec![certs.len() as u8];
            for (kind, cert) in certs {
                body.push(kind.into());
                body.extend((cert.len() as u16).to_be_bytes());
                body.extend(cert);
            }
            Some(body)
        };
        let tls = CertifiedKey::X509Sha256Digest(sha256(&tls_certificate));
        Some(Self {
            auth_identity: AuthIdentity {
                rsa_sha256: sha256(&rsa.to_public_key().to_der()),
                ed25519: ed25519.public().to_bytes(),
            },
            as_responder: cell(CertType::SIGNING_V_TLS_CERT, tls)?,
            as_initiator: cell(CertType::SIGNING_V_LINK_AUTH, subject(&auth_key))?,
            addresses,
            tls_certificate,
            auth_key,
        })
    }

    /// The context for which TLS must export a secret when this relay dials.
    pub fn exporter_context(&self) -> &[u8; 32] {
        &self.auth_identity.rsa_sha256
    }
}

/// An Ed25519 certificate that names its signer.
pub fn certify(
    kind: CertType,
    subject: CertifiedKey,
    signer: &(impl Ed25519PublicKey + Ed25519SigningKey),
    expires: SystemTime,
) -> Option<Vec<u8>> {
    let mut builder = Ed25519Cert::builder();
    builder
        .cert_type(kind)
        .expiration(expires)
        .cert_key(subject)
        .signing_key(signer.public_key().into());
    builder.encode_and_sign(signer).ok().map(|cert| cert.to_vec())
}

/// A host name of the form that tor makes up for a certificate.
pub fn random_host(top_level: &str, rng: &mut impl Rng) -> String {
    random_name(rng.random_range(8..=20), top_level, rng)
}

/// A host name of the form that tor makes up for its TLS hello.
pub fn random_server_name(rng: &mut impl Rng) -> String {
    random_name(rng.random_range(4..=25), "com", rng)
}

fn random_name(len: usize, top_level: &str, rng: &mut impl Rng) -> String {
    const BASE32: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
    let label: String = (0..len).map(|_| char::from(BASE32[rng.random_range(0..32)])).collect();
    format!("www.{label}.{top_level}")
}

pub(super) fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// The bytes that each side has sent, hashed.
pub(super) struct Transcript {
    pub(super) initiator: Context,
    pub(super) responder: Context,
}

impl Transcript {
    pub(super) fn new() -> Self {
        Self { initiator: Context::new(&SHA256), responder: Context::new(&SHA256) }
    }

    /// The part of AUTHENTICATE that both sides can compute.
    pub(super) fn authenticator(
        &self,
        initiator: &AuthIdentity,
        responder: &AuthIdentity,
        tls_certificate: &[u8],
        tls_secret: &[u8; 32],
    ) -> Vec<u8> {
        let server_log = self.responder.clone().finish();
        let client_log = self.initiator.clone().finish();
        let fields: [&[u8]; 9] = [
            b"AUTH0003",
            &initiator.rsa_sha256,
            &responder.rsa_sha256,
            &initiator.ed25519,
            &responder.ed25519,
            server_log.as_ref(),
            client_log.as_ref(),
            &sha256(tls_certificate),
            tls_secret,
        ];
        fields.concat()
    }
}
