//! The certificate in which a relay signs its ML-KEM onion key and its descriptor with its ML-DSA
//! identity (`docs/spec/post-quantum-keys.md`).

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use data_encoding::BASE64;

use super::signature::{self, Domain, FRAME_LEN, MlDsaId, MlDsaSecret};
use crate::crypto::sha3;
use crate::document::with_object;
use crate::{KemKey, RelayIdentity, Violation, kem};

/// The frame, the RSA and Ed25519 identities, two times, the digest of the descriptor, and the key.
pub(super) const LEN: usize = FRAME_LEN + 20 + 32 + 8 + 8 + 32 + kem::KEY_LEN;
const KEYWORD: &str = "pq-onion-key-cert";
const LABEL: &str = "PQ ONION KEY CERT";
const INVALID: Violation = Violation::BadCertificate("ML-DSA");

/// A certificate with a good signature by the key that it carries. Only a pin of that key shows
/// that it belongs to the relay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelayCertificate {
    relay: RelayIdentity,
    life: Range<SystemTime>,
    descriptor: [u8; 32],
    onion_key: KemKey,
    signer: MlDsaId,
    encoded: Arc<[u8]>,
}

impl RelayCertificate {
    /// Certifies `onion_key`, and the text of the `descriptor` up to where [`Self::item`] will
    /// follow. `None` if `relay` has no Ed25519 identity, or the key cannot sign.
    pub fn sign(
        relay: &RelayIdentity,
        onion_key: &KemKey,
        life: Range<SystemTime>,
        descriptor: &str,
        key: &MlDsaSecret,
    ) -> Option<Self> {
        let seconds =
            |time: SystemTime| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs().to_be_bytes());
        let body = [
            &relay.rsa[..],
            &relay.ed25519?,
            &seconds(life.start)?,
            &seconds(life.end)?,
            &sha3(&[descriptor.as_bytes()]),
            onion_key.as_bytes(),
        ];
        Self::read(&key.sign(Domain::RelayCertificate, &body.concat())?)
    }

    /// Reads a certificate, and checks its signature.
    pub fn verify(bytes: &[u8]) -> Result<Self, Violation> {
        Self::read(bytes).ok_or(INVALID)
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let (body, signer) = signature::verify(Domain::RelayCertificate, bytes)?;
        let time = |bytes: &[u8; 8]| {
            UNIX_EPOCH.checked_add(Duration::from_secs(u64::from_be_bytes(*bytes)))
        };
        let (&rsa, body) = body.split_first_chunk()?;
        let (&ed25519, body) = body.split_first_chunk()?;
        let (made, body) = body.split_first_chunk()?;
        let (expires, body) = body.split_first_chunk()?;
        let (&descriptor, onion_key) = body.split_first_chunk()?;
        Some(Self {
            relay: RelayIdentity { rsa, ed25519: Some(ed25519) },
            life: time(made)?..time(expires)?,
            descriptor,
            onion_key: KemKey::parse(onion_key).ok()?,
            signer,
            encoded: bytes.into(),
        })
    }

    /// The certificate in a relay's descriptor, if it has one. It must cover all that the classical
    /// signatures do, or whoever broke those could copy it into a descriptor of their own.
    pub fn in_descriptor(text: &str) -> Result<Option<Self>, Violation> {
        let Some((before, item)) = text.split_once(&format!("\n{KEYWORD}\n")) else {
            return Ok(None);
        };
        let object = item.strip_prefix(&format!("-----BEGIN {LABEL}-----\n"));
        let (base64, after) = object
            .and_then(|object| object.split_once(&format!("-----END {LABEL}-----\n")))
            .ok_or(INVALID)?;
        let bytes = BASE64.decode(base64.replace('\n', "").as_bytes()).map_err(|_| INVALID)?;
        let certificate = Self::verify(&bytes)?;
        let covers_all = certificate.descriptor == sha3(&[before.as_bytes(), b"\n"])
            && after.starts_with("router-sig-ed25519 ");
        if covers_all { Ok(Some(certificate)) } else { Err(INVALID) }
    }

    /// The descriptor's item, without the final newline.
    pub fn item(&self) -> String {
        with_object(KEYWORD, LABEL, &self.encoded)
    }

    /// Its encoding.
    pub fn as_bytes(&self) -> &[u8] {
        &self.encoded
    }

    /// The relay's classical identities.
    pub fn relay(&self) -> &RelayIdentity {
        &self.relay
    }

    /// Its ML-DSA identity.
    pub fn signer(&self) -> MlDsaId {
        self.signer
    }

    /// The key that is certified.
    pub fn onion_key(&self) -> &KemKey {
        &self.onion_key
    }

    /// From when it was made until it expires.
    pub fn life(&self) -> &Range<SystemTime> {
        &self.life
    }
}
