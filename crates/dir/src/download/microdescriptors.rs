//! Microdescriptors, which the consensus authenticates by their digests (dir-spec, section 3.3).

use std::collections::HashSet;

use aws_lc_rs::digest::{SHA256, digest};
use tor_netdir::{MdReceiver, PartialNetDir};
use tor_netdoc::doc::microdesc::{MdDigest, MicrodescAndHash};

pub(super) const FIRST_KEYWORD: &str = "onion-key";

pub(super) fn digest_of(document: &[u8]) -> MdDigest {
    let mut hash = MdDigest::default();
    hash.copy_from_slice(digest(&SHA256, document).as_ref());
    hash
}

/// Cuts a run of microdescriptors apart, without the cost of parsing them.
pub(super) fn split(text: &str) -> impl Iterator<Item = (MdDigest, &str)> {
    let starts_a_line = |at: &usize| *at > 0 && text.as_bytes()[at - 1] == b'\n';
    let starts = text.match_indices(FIRST_KEYWORD).map(|found| found.0).filter(starts_a_line);
    starts.chain([text.len()]).scan(0, |start, end| {
        let document = &text[std::mem::replace(start, end)..end];
        Some((digest_of(document.as_bytes()), document))
    })
}

/// Gives `netdir` one microdescriptor, and returns whether it wanted that.
pub(super) fn add_one(netdir: &mut PartialNetDir, text: &str) -> bool {
    MicrodescAndHash::parse(text).is_ok_and(|parsed| netdir.add_microdesc(parsed))
}

/// Adds those in `text` that `netdir` lacks, and returns them.
pub(super) fn add<'a>(netdir: &mut PartialNetDir, text: &'a str) -> Vec<(MdDigest, &'a str)> {
    let mut missing: HashSet<MdDigest> = netdir.missing_microdescs().copied().collect();
    split(text).filter(|(hash, text)| missing.remove(hash) && add_one(netdir, text)).collect()
}
