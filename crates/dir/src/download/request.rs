//! What we ask of a directory cache (dir-spec, appendix B).

use std::time::SystemTime;

use data_encoding::{BASE64_NOPAD, HEXLOWER, HEXUPPER};
use tor_netdoc::doc::authcert::AuthCertKeyIds;
use tor_netdoc::doc::microdesc::MdDigest;

/// One HTTP request.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) kind: Kind,
    /// How many microdescriptors it asks for.
    pub(super) count: usize,
    /// The path to get.
    pub path: String,
    /// Headers to add.
    pub headers: Vec<(&'static str, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Consensus,
    /// Whichever the authorities use, asked for beside a first consensus.
    CurrentCertificates,
    Certificates,
    Microdescriptors,
    KeyList,
}

impl Request {
    /// A consensus signed by most of `signers`, newer than `since`, perhaps as a diff from `base`.
    pub(super) fn consensus(
        signers: &[[u8; 20]],
        since: Option<SystemTime>,
        base: Option<&[u8; 32]>,
    ) -> Self {
        let mut signers: Vec<_> = signers.iter().map(|key| HEXUPPER.encode(&key[..3])).collect();
        signers.sort();
        let since = since.map(|time| ("If-Modified-Since", httpdate::fmt_http_date(time)));
        let base = base.map(|digest| ("X-Or-Diff-From-Consensus", HEXLOWER.encode(digest)));
        Self {
            kind: Kind::Consensus,
            count: 0,
            path: format!("/tor/status-vote/current/consensus-microdesc/{}.z", signers.join("+")),
            headers: since.into_iter().chain(base).collect(),
        }
    }

    pub(super) fn current_certificates(signers: &[[u8; 20]]) -> Self {
        let signers: Vec<_> = signers.iter().map(|key| HEXUPPER.encode(key)).collect();
        let path = format!("/tor/keys/fp/{}.z", signers.join("+"));
        Self { kind: Kind::CurrentCertificates, count: 0, path, headers: Vec::new() }
    }

    pub(super) fn certificates(wanted: &[AuthCertKeyIds]) -> Self {
        let pair = |ids: &AuthCertKeyIds| {
            format!("{}-{}", ids.id_fingerprint.as_hex_upper(), ids.sk_fingerprint.as_hex_upper())
        };
        let pairs: Vec<_> = wanted.iter().map(pair).collect();
        let path = format!("/tor/keys/fp-sk/{}.z", pairs.join("+"));
        Self { kind: Kind::Certificates, count: 0, path, headers: Vec::new() }
    }

    pub(super) fn microdescriptors(wanted: &[MdDigest]) -> Self {
        let digests: Vec<_> = wanted.iter().map(|digest| BASE64_NOPAD.encode(digest)).collect();
        let path = format!("/tor/micro/d/{}.z", digests.join("-"));
        Self { kind: Kind::Microdescriptors, count: wanted.len(), path, headers: Vec::new() }
    }

    pub(super) fn key_list(consensus: &[u8; 32]) -> Self {
        let path = format!("/tor/post-quantum/keys/{}", HEXUPPER.encode(consensus));
        Self { kind: Kind::KeyList, count: 0, path, headers: Vec::new() }
    }

    /// Whether it asks for the list that must back the consensus that the server has just sent.
    pub fn is_for_key_list(&self) -> bool {
        self.kind == Kind::KeyList
    }

    /// The step of bootstrapping that this is: tor's percentage, tag and summary.
    pub fn bootstrap_step(&self) -> (u8, &'static str, &'static str) {
        match self.kind {
            Kind::Consensus | Kind::CurrentCertificates => {
                (25, "requesting_status", "Asking for networkstatus consensus")
            }
            Kind::Certificates | Kind::KeyList => {
                (40, "loading_keys", "Loading authority key certs")
            }
            Kind::Microdescriptors => {
                (45, "requesting_descriptors", "Asking for relay descriptors")
            }
        }
    }
}
