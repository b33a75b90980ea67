//! The introduction points of all members, and each directory's selection of them
//! (`docs/spec/cluster.md`, "Descriptors").

use std::collections::{HashMap, HashSet};

use tearless_proto::onion::{Descriptor, IntroductionPoint};

/// Stock clients refuse a descriptor with more.
const MAX_POINTS: usize = 20;
/// A member's share is never cut below this many points.
const LEAST_SHARE: usize = 3;

/// Each member's points that descriptors may list.
///
/// A flooded member opens more points. It gets no more places than the median member has, or the
/// flood would draw the visitors to it.
pub(crate) fn shares(members: &[&[IntroductionPoint]]) -> Vec<Vec<IntroductionPoint>> {
    let mut counts: Vec<_> = members.iter().map(|points| points.len()).collect();
    counts.sort_unstable();
    let median = counts.get(counts.len().saturating_sub(1) / 2).copied().unwrap_or(0);
    let most = median.max(LEAST_SHARE);
    members.iter().map(|points| points.iter().take(most).cloned().collect()).collect()
}

/// The points for the directory at `place`, beside this many authorised `clients`. The members take
/// turns, and each directory's turns begin where those of the one before end. With `keeps_first`,
/// the first member is in every selection.
pub(crate) fn select(
    shares: &[Vec<IntroductionPoint>],
    place: usize,
    clients: usize,
    keeps_first: bool,
) -> Vec<IntroductionPoint> {
    let fits = |&points: &usize| clients <= Descriptor::room_for_clients(points);
    let room = (1..=MAX_POINTS).rfind(fits).unwrap_or(1);
    let rounds = shares.iter().map(Vec::len).max().unwrap_or(0);
    let turns = keeps_first.then_some(0).into_iter().chain(place * room..);
    let mut selection = Selection { shares, by_relay: HashMap::new() };
    for turn in turns.take(rounds * (shares.len() + usize::from(keeps_first))) {
        if selection.by_relay.len() < room {
            selection.place(turn, &mut HashSet::new());
        }
    }
    let mut chosen: Vec<_> = selection.by_relay.into_values().collect();
    chosen.sort_by_key(|&(turn, point)| (turn, point.auth_key));
    chosen.into_iter().map(|(_, point)| point.clone()).collect()
}

/// At most one point at each relay, since tor finds a point by its relay and never tries a second.
struct Selection<'a> {
    shares: &'a [Vec<IntroductionPoint>],
    /// Each chosen point, with the turn that it fills.
    by_relay: HashMap<[u8; 20], (usize, &'a IntroductionPoint)>,
}

impl Selection<'_> {
    /// Finds a relay for the member whose `turn` it is, and moves others to their other points if
    /// that makes room. To pass over a member whose relay is taken would make the load uneven.
    fn place(&mut self, turn: usize, tried: &mut HashSet<[u8; 20]>) -> bool {
        let shares = self.shares;
        let points = &shares[turn % shares.len()];
        let round = turn / shares.len();
        for index in 0..points.len() {
            let point = &points[(round + index) % points.len()];
            let relay = point.specifiers.identity().rsa;
            let holder = self.by_relay.get(&relay).map(|&(holder, _)| holder);
            if tried.insert(relay) && holder.is_none_or(|holder| self.place(holder, tried)) {
                self.by_relay.insert(relay, (turn, point));
                return true;
            }
        }
        false
    }
}
