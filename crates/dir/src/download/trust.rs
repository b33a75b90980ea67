//! Decides whether a consensus is the authorities'
//! (<https://spec.torproject.org/dir-spec/creating-key-certificates.html>).

use std::time::SystemTime;

use tor_checkable::{ExternallySigned, SelfSigned, TimeBound};
use tor_llcrypto::pk::rsa::RsaIdentity;
use tor_netdoc::doc::authcert::{AuthCert, AuthCertKeyIds};
use tor_netdoc::doc::netstatus::{MdConsensus, UnvalidatedMdConsensus};

use super::DirectoryError;
use crate::view::Certificate;

/// An authority has two signing keys while it changes them. Whoever can forge its certificates must
/// not be able to make us keep many.
const CERTIFICATES_PER_AUTHORITY: usize = 4;

/// The authorities' identities, and the signing keys that they have certified.
pub(super) struct Trust {
    signers: Vec<RsaIdentity>,
    certificates: Vec<Known>,
}

/// A certificate that has been verified, and its text.
struct Known {
    certificate: AuthCert,
    text: String,
}

/// What became of a consensus.
pub(super) enum Verdict {
    /// It is genuine, though these of the certificates that it names are not at hand.
    Authentic(Box<MdConsensus>, Vec<AuthCertKeyIds>),
    /// It cannot be judged without these certificates.
    Needs(Vec<AuthCertKeyIds>),
}

impl Trust {
    pub(super) fn new(signers: &[[u8; 20]]) -> Self {
        let mut signers: Vec<RsaIdentity> = signers.iter().map(|&key| key.into()).collect();
        signers.sort();
        signers.dedup();
        Self { signers, certificates: Vec::new() }
    }

    /// Keeps those certificates in `text` that an authority signed. Anyone can make a certificate,
    /// and the signature check counts whatever it is given, so no other may get in.
    pub(super) fn add_certificates(&mut self, text: &str, now: SystemTime) {
        let offered = AuthCert::parse_multiple(text).into_iter().flatten().flatten();
        for unchecked in offered.take(CERTIFICATES_PER_AUTHORITY * self.signers.len()) {
            let source = unchecked.within(text).unwrap_or_default().to_owned();
            let checked = unchecked.check_signature().ok();
            if let Some(certificate) = checked.and_then(|cert| cert.if_valid_at(&now).ok())
                && self.signers.contains(certificate.id_fingerprint())
            {
                self.certificates
                    .retain(|known| known.certificate.key_ids() != certificate.key_ids());
                let of_same = |known: &Known| {
                    known.certificate.id_fingerprint() == certificate.id_fingerprint()
                };
                if self.certificates.iter().filter(|known| of_same(known)).count()
                    == CERTIFICATES_PER_AUTHORITY
                    && let Some(oldest) = self.certificates.iter().position(of_same)
                {
                    self.certificates.remove(oldest);
                }
                self.certificates.push(Known { certificate, text: source });
            }
        }
    }

    /// Whether we hold any certificate of `authority`.
    pub(super) fn knows(&self, authority: &RsaIdentity) -> bool {
        self.certificates.iter().any(|known| known.certificate.id_fingerprint() == authority)
    }

    pub(super) fn forget_certificates(&mut self) {
        self.certificates.clear();
    }

    pub(super) fn certificate_texts(&self) -> impl Iterator<Item = &str> {
        self.certificates.iter().map(|known| known.text.as_str())
    }

    pub(super) fn certificates(&self) -> Vec<Certificate> {
        let served = |Known { certificate, text }: &Known| Certificate {
            authority: certificate.key_ids().id_fingerprint.to_bytes(),
            signing_key: certificate.key_ids().sk_fingerprint.to_bytes(),
            text: text.as_bytes().into(),
        };
        self.certificates.iter().map(served).collect()
    }

    /// Checks that more than half of the authorities have signed `consensus`.
    pub(super) fn judge(
        &mut self,
        consensus: UnvalidatedMdConsensus,
        now: SystemTime,
    ) -> Result<Verdict, DirectoryError> {
        let consensus = consensus.set_n_authorities(self.signers.len());
        if !consensus.authorities_are_correct(&self.signers.iter().collect::<Vec<_>>()) {
            return Err(DirectoryError::Forged);
        }
        self.certificates.retain(|known| now <= known.certificate.expires());
        let certificates: Vec<_> =
            self.certificates.iter().map(|known| known.certificate.clone()).collect();
        let is_missing = |ids: &AuthCertKeyIds| {
            self.signers.contains(&ids.id_fingerprint)
                && certificates.iter().all(|certificate| certificate.key_ids() != *ids)
        };
        let missing = consensus.signing_cert_ids().filter(is_missing);
        let missing = missing.take(2 * self.signers.len()).collect();
        if consensus.key_is_correct(&certificates).is_err() {
            return Ok(Verdict::Needs(missing));
        }
        let consensus = consensus.check_signature(&certificates);
        Ok(Verdict::Authentic(Box::new(consensus.map_err(|_| DirectoryError::Forged)?), missing))
    }
}
