//! What we ask of a directory cache
//! (<https://spec.torproject.org/dir-spec/general-use-http-urls.html>).
//!
//! The cache sees our address, so each request is tor's to the letter.

use std::time::SystemTime;

use data_encoding::{BASE64_NOPAD, HEXUPPER};
use tor_netdoc::doc::authcert::AuthCertKeyIds;
use tor_netdoc::doc::microdesc::MdDigest;

/// Microdescriptors are asked for in this many requests, as far as their size allows.
const BATCHES: usize = 3;
const MIN_BATCH: usize = 32;
const MAX_BATCH: usize = 500;

/// One HTTP request.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) kind: RequestKind,
    /// How many microdescriptors it asks for.
    pub(super) count: usize,
    /// The path to get.
    pub path: String,
    since: Option<SystemTime>,
    diff_base: Option<[u8; 32]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RequestKind {
    Consensus,
    /// The certificates that some authorities use now.
    CurrentCertificates,
    /// The certificates of particular signing keys.
    Certificates,
    /// Certificates that a consensus names, though it had enough signatures without them.
    OtherCertificates,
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
        let path = format!("/tor/status-vote/current/consensus-microdesc/{}.z", signers.join("+"));
        Self { since, diff_base: base.copied(), ..Self::new(RequestKind::Consensus, path) }
    }

    pub(super) fn current_certificates(signers: &[[u8; 20]]) -> Self {
        let signers: Vec<_> = signers.iter().map(|key| HEXUPPER.encode(key)).collect();
        Self::new(RequestKind::CurrentCertificates, format!("/tor/keys/fp/{}", signers.join("+")))
    }

    pub(super) fn certificates(wanted: &[AuthCertKeyIds]) -> Self {
        let pair = |ids: &AuthCertKeyIds| {
            format!("{}-{}", ids.id_fingerprint.as_hex_upper(), ids.sk_fingerprint.as_hex_upper())
        };
        let pairs: Vec<_> = wanted.iter().map(pair).collect();
        Self::new(RequestKind::Certificates, format!("/tor/keys/fp-sk/{}", pairs.join("+")))
    }

    /// The requests for all of `wanted`.
    pub(super) fn microdescriptors(mut wanted: Vec<MdDigest>) -> Vec<Self> {
        wanted.sort_unstable();
        let request = |batch: &[MdDigest]| {
            let digests: Vec<_> = batch.iter().map(|digest| BASE64_NOPAD.encode(digest)).collect();
            let path = format!("/tor/micro/d/{}.z", digests.join("-"));
            Self { count: batch.len(), ..Self::new(RequestKind::Microdescriptors, path) }
        };
        let size = wanted.len().div_ceil(BATCHES).clamp(MIN_BATCH, MAX_BATCH);
        wanted.chunks(size).map(request).collect()
    }

    pub(super) fn key_list(consensus: &[u8; 32]) -> Self {
        Self::new(
            RequestKind::KeyList,
            format!("/tor/post-quantum/keys/{}", HEXUPPER.encode(consensus)),
        )
    }

    fn new(kind: RequestKind, path: String) -> Self {
        Self { kind, count: 0, path, since: None, diff_base: None }
    }

    /// Its headers in their order, for a client that can read these `encodings`.
    pub fn headers(&self, encodings: &str) -> Vec<(&'static str, String)> {
        let since = self.since.map(|time| ("If-Modified-Since", httpdate::fmt_http_date(time)));
        let base = self.diff_base.map(|base| ("X-Or-Diff-From-Consensus", HEXUPPER.encode(&base)));
        since.into_iter().chain([("Accept-Encoding", encodings.into())]).chain(base).collect()
    }

    /// Whether it asks for a consensus.
    pub fn is_for_consensus(&self) -> bool {
        self.kind == RequestKind::Consensus
    }

    /// Whether it is for the server that sent the latest consensus.
    pub fn follows_consensus(&self) -> bool {
        !matches!(self.kind, RequestKind::Consensus | RequestKind::Microdescriptors)
    }

    /// Whether we can do without its answer.
    pub fn is_optional(&self) -> bool {
        self.kind == RequestKind::OtherCertificates
    }

    /// Whether it asks for the list that must back the consensus that the server has just sent.
    pub fn is_for_key_list(&self) -> bool {
        self.kind == RequestKind::KeyList
    }

    /// The step of bootstrapping that this is: tor's percentage, tag and summary.
    pub fn bootstrap_step(&self) -> (u8, &'static str, &'static str) {
        match self.kind {
            RequestKind::Consensus => {
                (25, "requesting_status", "Asking for networkstatus consensus")
            }
            RequestKind::CurrentCertificates
            | RequestKind::Certificates
            | RequestKind::OtherCertificates
            | RequestKind::KeyList => (40, "loading_keys", "Loading authority key certs"),
            RequestKind::Microdescriptors => {
                (45, "requesting_descriptors", "Asking for relay descriptors")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn microdescriptors_go_in_three_batches_of_32_to_500() {
        let sizes = |count: u16| {
            let digest = |number: u16| std::array::from_fn(|at| number.to_be_bytes()[at % 2]);
            let requests = Request::microdescriptors((0..count).map(digest).collect());
            Vec::from_iter(requests.iter().map(|request| request.count))
        };
        assert!(sizes(0).is_empty());
        assert_eq!(sizes(40), [32, 8]);
        assert_eq!(sizes(200), [67, 67, 66]);
        assert_eq!(sizes(1600), [500, 500, 500, 100]);
    }
}
