//! Microdescriptors, which the consensus authenticates by their digests (dir-spec, section 3.3).

use std::collections::HashSet;

use aws_lc_rs::digest::{SHA256, digest};
use tor_netdir::{MdReceiver, PartialNetDir};
use tor_netdoc::doc::microdesc::{MdDigest, MicrodescAndHash};

const FIRST_KEYWORD: &str = "onion-key";

/// Cuts a run of microdescriptors apart, without the cost of parsing them.
pub(super) fn split(text: &str) -> impl Iterator<Item = (MdDigest, &str)> {
    let starts_a_line = |at: &usize| *at > 0 && text.as_bytes()[at - 1] == b'\n';
    let starts = text.match_indices(FIRST_KEYWORD).map(|found| found.0).filter(starts_a_line);
    starts.chain([text.len()]).scan(0, |start, end| {
        let document = &text[std::mem::replace(start, end)..end];
        let mut hash = MdDigest::default();
        hash.copy_from_slice(digest(&SHA256, document.as_bytes()).as_ref());
        Some((hash, document))
    })
}

/// Adds those in `text` that `netdir` lacks, and returns their texts.
pub(super) fn add<'a>(netdir: &mut PartialNetDir, text: &'a str) -> Vec<&'a str> {
    let mut missing: HashSet<MdDigest> = netdir.missing_microdescs().copied().collect();
    split(text)
        .filter(|(hash, _)| missing.remove(hash))
        .filter(|(_, text)| {
            MicrodescAndHash::parse(text).is_ok_and(|parsed| netdir.add_microdesc(parsed))
        })
        .map(|(_, text)| text)
        .collect()
}
