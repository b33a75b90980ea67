//! The list in which an authority signs one consensus and its relays' certificates with its ML-DSA
//! key (`docs/spec/post-quantum-keys.md`).

use std::sync::Arc;

use super::certificate::{self, RelayCertificate};
use super::signature::{self, Domain, FRAME_LEN, MlDsaId, MlDsaSecret};
use crate::Violation;
use crate::crypto::sha3;

const MAX_CERTIFICATES: usize = 2048;
const HEADER_LEN: usize = 32 + 2;
const MAX_LEN: usize = FRAME_LEN + HEADER_LEN + MAX_CERTIFICATES * certificate::LEN;

/// A list that the authority has signed.
#[derive(Clone, Debug)]
pub struct KeyList {
    consensus: [u8; 32],
    encoded: Arc<[u8]>,
}

impl KeyList {
    /// The digest by which a list names the consensus whose signed part is `signed`.
    pub fn digest_of(signed: &str) -> [u8; 32] {
        sha3(&[signed.as_bytes()])
    }

    /// Signs a list. Returns `None` if there are too many certificates, or the key cannot sign.
    pub fn sign(
        consensus: [u8; 32],
        certificates: &[RelayCertificate],
        key: &MlDsaSecret,
    ) -> Option<Self> {
        if certificates.len() > MAX_CERTIFICATES {
            return None;
        }
        let count = certificates.len() as u16;
        let mut body = [&consensus[..], &count.to_be_bytes()].concat();
        for certificate in certificates {
            body.extend_from_slice(certificate.as_bytes());
        }
        Some(Self { consensus, encoded: key.sign(Domain::KeyList, &body)?.into() })
    }

    /// Reads a list, and checks that the key with this `pin` signed it.
    pub fn verify(bytes: &[u8], pin: MlDsaId) -> Result<Self, Violation> {
        let read = || {
            let bounded = (bytes.len() <= MAX_LEN).then_some(bytes)?;
            let (body, signer) = signature::verify(Domain::KeyList, bounded)?;
            let (&consensus, body) = body.split_first_chunk()?;
            let (&count, certificates) = body.split_first_chunk()?;
            let expected = usize::from(u16::from_be_bytes(count)) * certificate::LEN;
            (signer == pin && certificates.len() == expected)
                .then(|| Self { consensus, encoded: bytes.into() })
        };
        read().ok_or(Violation::Malformed("list of post-quantum keys"))
    }

    /// The digest of the consensus that it vouches for.
    pub fn consensus(&self) -> &[u8; 32] {
        &self.consensus
    }

    /// Those of its certificates that verify. Each costs a signature check.
    pub fn certificates(&self) -> impl Iterator<Item = RelayCertificate> {
        // Both constructors see to it that the frame and the header are there.
        let len = self.encoded.len() - FRAME_LEN - HEADER_LEN;
        let entries = self.encoded[1 + HEADER_LEN..][..len].chunks(certificate::LEN);
        entries.filter_map(|bytes| RelayCertificate::verify(bytes).ok())
    }

    /// Its encoding.
    pub fn encoded(&self) -> &Arc<[u8]> {
        &self.encoded
    }
}
