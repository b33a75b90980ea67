//! Finds our guards from a consensus alone, so that they are the ones to send the microdescriptors
//! (<https://spec.torproject.org/guard-spec/guard-selection/index.html>).
//!
//! tor takes only a consensus and certificates from a fallback. A client that took megabytes more
//! would stand out. `tor-guardmgr` cannot name a guard before it has the microdescriptors, so the
//! first few are drawn here, by its weights, and handed to it.

use std::net::SocketAddr;
use std::time::SystemTime;

use rand::Rng;
use rand::seq::IndexedRandom;
use tearless_host::lock;
use tearless_proto::{RelayIdentity, Target};
use tor_netdoc::doc::netstatus::{MdConsensus, MdRouterStatus, RelayWeight};

use super::tor_state::TorGuard;
use super::{Guards, GuardsError, PRIMARY};
use crate::authorities::directory_server;
use crate::view::AddressFamilies;

/// The relays that a consensus lists as fit to be guards.
pub struct GuardCandidates {
    relays: Vec<Candidate>,
    in_use: usize,
}

struct Candidate {
    rsa: [u8; 20],
    addresses: Vec<SocketAddr>,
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

    /// How many guards carry our circuits at once.
    pub fn in_use(&self) -> usize {
        self.in_use
    }
}

impl Candidate {
    fn target(&self) -> Target {
        directory_server(&self.addresses, RelayIdentity { rsa: self.rsa, ed25519: None })
    }
}

impl Guards {
    /// Our primary guards among `candidates`, in their order. If we have no guards yet, these
    /// become the first.
    pub fn primary_among(
        &self,
        candidates: &GuardCandidates,
        families: AddressFamilies,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<Vec<Target>, GuardsError> {
        let is_reachable =
            |relay: &&Candidate| families.usable(&relay.target().specifiers).next().is_some();
        let reachable: Vec<_> = candidates.relays.iter().filter(is_reachable).collect();
        self.store()?;
        if self.0.storage.sampled().is_empty() {
            self.begin_sample(&draw(&reachable, rng), now)?;
        }
        let find = |rsa| reachable.iter().find(|relay| relay.rsa == rsa);
        let listed = self.0.storage.by_preference().into_iter().filter_map(find);
        Ok(listed.take(PRIMARY).map(|relay| relay.target()).collect())
    }

    fn begin_sample(&self, drawn: &[[u8; 20]], now: SystemTime) -> Result<(), GuardsError> {
        let unconfirmed = |&rsa| TorGuard {
            rsa,
            sampled_on: None,
            is_confirmed: false,
            confirmed_on: None,
            unlisted_since: None,
            counts: Default::default(),
        };
        let _storing = lock(&self.0.storing);
        self.0.storage.adopt(&Vec::from_iter(drawn.iter().map(unconfirmed)), now);
        let reloaded = self.0.algorithm.reload_persistent_state();
        reloaded.map_err(|error| GuardsError(format!("Cannot set up guards: {error}")))
    }
}

/// Draws the primary guards by weight. They are drawn one after another, because the first drawn
/// are the ones that are used.
fn draw(candidates: &[&Candidate], rng: &mut impl Rng) -> Vec<[u8; 20]> {
    let mut drawn = Vec::new();
    while drawn.len() < PRIMARY {
        let weight = |it: &&Candidate| if drawn.contains(&it.rsa) { 0.0 } else { it.weight };
        let Ok(next) = candidates.choose_weighted(rng, weight) else { break };
        drawn.push(next.rsa);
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
        let candidate = |id, weight| Candidate { rsa: [id; 20], addresses: Vec::new(), weight };
        let relays = [candidate(0, 0.0), candidate(1, 1.0), candidate(2, 3.0)];
        let rng = &mut StdRng::seed_from_u64(1);
        let draws: Vec<_> = (0..1000).map(|_| draw(&relays.each_ref(), rng)).collect();
        let heavy_first = draws.iter().filter(|it| **it == [[2; 20], [1; 20]]).count();
        let light_first = draws.iter().filter(|it| **it == [[1; 20], [2; 20]]).count();
        assert!((690..810).contains(&heavy_first) && heavy_first + light_first == 1000);
    }
}
