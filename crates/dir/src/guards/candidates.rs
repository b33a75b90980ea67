//! The relays that are fit to be guards, and a draw among them
//! (<https://spec.torproject.org/guard-spec/guard-selection/index.html>).
//!
//! `tor-guardmgr` cannot name a guard before it has the microdescriptors, nor sample from a user's
//! choice of relays. In those two cases guards are drawn here, by its weights, and handed to it.

use std::net::SocketAddr;

use rand::Rng;
use rand::seq::IndexedRandom;
use tearless_proto::{RelayIdentity, Target};
use tor_linkspec::HasAddrs;
use tor_netdir::{Relay, RelayWeight as Weight, WeightRole};
use tor_netdoc::doc::netstatus::{MdConsensus, MdRouterStatus, RelayWeight};

use crate::authorities::directory_server;
use crate::relay_set::RelayFacts;
use crate::view::{View, identity};

/// The relays that a consensus lists as fit to be guards.
#[derive(Default)]
pub struct GuardCandidates {
    pub(super) relays: Vec<Candidate>,
    /// How many guards the consensus has carry our circuits at once.
    pub(super) in_use: usize,
}

pub(super) struct Candidate {
    pub(super) rsa: [u8; 20],
    nickname: Option<String>,
    pub(super) addresses: Vec<SocketAddr>,
    weight: f64,
}

impl GuardCandidates {
    pub(crate) fn of(consensus: &MdConsensus) -> Self {
        let is_fit = |relay: &&MdRouterStatus| {
            relay.is_flagged_guard()
                && relay.is_flagged_fast()
                && relay.is_flagged_stable()
                && relay.is_flagged_v2dir()
        };
        // Once any relay is measured, what the others claim counts for nothing.
        let are_measured = consensus.relays().iter().any(|relay| relay.weight().is_measured());
        let describe = |relay: &MdRouterStatus| {
            let bandwidth = match *relay.weight() {
                RelayWeight::Measured(bandwidth) => bandwidth,
                RelayWeight::Unmeasured(bandwidth) if !are_measured => bandwidth,
                _ => 0,
            };
            let name = if relay.is_flagged_exit() { "Wgd" } else { "Wgg" };
            let share = consensus.bandwidth_weights().get(name).map_or(0, |&share| share.max(0));
            Candidate {
                rsa: relay.rsa_identity().to_bytes(),
                nickname: Some(relay.nickname().to_owned()),
                addresses: relay.addrs().collect(),
                weight: f64::from(bandwidth) * f64::from(share),
            }
        };
        let in_use = consensus.params().get("guard-n-primary-guards-to-use");
        Self {
            relays: consensus.relays().iter().filter(is_fit).map(describe).collect(),
            in_use: in_use.and_then(|&count| count.try_into().ok()).unwrap_or(1).max(1),
        }
    }

    /// Those that `view` describes.
    pub(super) fn in_view(view: &View) -> Self {
        let is_fit = |relay: &Relay<'_>| {
            let details = relay.low_level_details();
            details.is_suitable_as_guard() && details.is_dir_cache()
        };
        let describe = |relay: Relay<'_>| {
            let identity = identity(&relay);
            let weight = view.netdir.relay_weight(&relay, WeightRole::Guard);
            Candidate {
                rsa: identity.rsa,
                nickname: view.nickname(&identity).map(str::to_owned),
                addresses: relay.addrs().collect(),
                weight: weight.checked_div(Weight::from(1)).unwrap_or_default(),
            }
        };
        Self {
            relays: view.netdir.relays().filter(is_fit).map(describe).collect(),
            in_use: view.netdir.params().guard_use_parallelism.get() as usize,
        }
    }
}

impl Candidate {
    pub(super) fn target(&self) -> Target {
        directory_server(&self.addresses, RelayIdentity { rsa: self.rsa, ed25519: None })
    }

    pub(super) fn facts(&self) -> RelayFacts<'_> {
        RelayFacts::new(Some(self.rsa), self.nickname.as_deref(), self.addresses.iter().copied())
    }
}

/// Draws up to `count` guards by weight. They are drawn one after another, because the first drawn
/// are the ones that are used. Those without weight come last, so that a user can still name one.
pub(super) fn draw(candidates: &[&Candidate], count: usize, rng: &mut impl Rng) -> Vec<[u8; 20]> {
    let mut left = candidates.to_vec();
    let mut drawn = Vec::new();
    while drawn.len() < count {
        let weighted = left.choose_weighted(rng, |it| it.weight).ok();
        let Some(next) = weighted.or_else(|| left.choose(rng)).map(|it| it.rsa) else { break };
        left.retain(|it| it.rsa != next);
        drawn.push(next);
    }
    drawn
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    #[test]
    fn first_guards_are_drawn_by_weight_and_none_twice() {
        let candidate =
            |id, weight| Candidate { rsa: [id; 20], nickname: None, addresses: Vec::new(), weight };
        let relays = [candidate(0, 0.0), candidate(1, 1.0), candidate(2, 3.0)];
        let rng = &mut StdRng::seed_from_u64(1);
        let draws: Vec<_> = (0..1000).map(|_| draw(&relays.each_ref(), 4, rng)).collect();
        let heavy_first = draws.iter().filter(|it| **it == [[2; 20], [1; 20], [0; 20]]).count();
        let light_first = draws.iter().filter(|it| **it == [[1; 20], [2; 20], [0; 20]]).count();
        assert!((690..810).contains(&heavy_first) && heavy_first + light_first == 1000);
    }
}
