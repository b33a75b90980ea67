//! The introduction points of all members, and each directory's selection of them
//! (`docs/spec/cluster.md`, "Descriptors").

use std::collections::HashSet;

use tearless_proto::onion::{Descriptor, IntroductionPoint};

/// Stock clients refuse a descriptor with more.
const MAX_POINTS: usize = 20;
/// A member's share is never cut below this many points.
const LEAST_SHARE: usize = 3;

/// Takes one point of each member in turn, so that any run of the result is spread evenly.
///
/// A flooded member opens more points. It gets no more places than the median member has, or the
/// flood would draw the visitors to it.
pub(crate) fn interleave(members: &[&[IntroductionPoint]]) -> Vec<IntroductionPoint> {
    let mut counts: Vec<_> = members.iter().map(|points| points.len()).collect();
    counts.sort_unstable();
    let median = counts.get(counts.len().saturating_sub(1) / 2).copied().unwrap_or(0);
    let round = |index: usize| members.iter().filter_map(move |points| points.get(index));
    (0..median.max(LEAST_SHARE)).flat_map(round).cloned().collect()
}

/// The points of `pool` for the directory at `place`, beside this many authorised `clients`. Each
/// directory's run begins where that of the one before ends. With `keeps_first`, the pool's first
/// point is in every selection.
pub(crate) fn select(
    pool: &[IntroductionPoint],
    place: usize,
    clients: usize,
    keeps_first: bool,
) -> Vec<IntroductionPoint> {
    let fits = |&points: &usize| clients <= Descriptor::room_for_clients(points);
    let room = (1..=MAX_POINTS).rfind(fits).unwrap_or(1);
    let start = (place * room).checked_rem(pool.len()).unwrap_or(0);
    let (before, after) = pool.split_at(start);
    let run = pool.first().filter(|_| keeps_first).into_iter().chain(after).chain(before);
    // tor finds a point by its relay, and so never tries a second one there.
    let mut relays = HashSet::new();
    run.filter(|point| relays.insert(point.specifiers.identity().rsa)).take(room).cloned().collect()
}
