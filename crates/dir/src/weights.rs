//! Draws relays by weight, in a time that hardly grows with the network
//! (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).
//!
//! Arti's selector tests and weighs every relay for each hop. We draw among all relays from a
//! table, and draw again if the result is not suitable, which gives each relay the same
//! chance.

use std::sync::OnceLock;

use rand::distr::weighted::WeightedIndex;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};
use tor_llcrypto::pk::rsa::RsaIdentity;
use tor_netdir::{NetDir, Relay, RelayWeight, WeightRole};

/// After this many refusals few relays can be suitable, and we look for them.
const DRAWS: usize = 64;

/// The weighting of a hop.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    Middle,
    Rendezvous,
    Exit,
}

impl Position {
    fn weight(self, netdir: &NetDir, relay: &Relay<'_>) -> f64 {
        let role = match self {
            Self::Middle => WeightRole::Middle,
            Self::Rendezvous => WeightRole::HsRend,
            Self::Exit => WeightRole::Exit,
        };
        netdir.relay_weight(relay, role).checked_div(RelayWeight::from(1)).unwrap_or(0.0)
    }

    /// Draws one of `relays` by weight. If none has any weight here, as exits often have none in
    /// the middle, all have the same chance.
    pub(crate) fn choose<'a>(
        self,
        netdir: &NetDir,
        relays: &[Relay<'a>],
        rng: &mut impl Rng,
    ) -> Option<Relay<'a>> {
        let weighted = relays.choose_weighted(rng, |relay| self.weight(netdir, relay)).ok();
        weighted.or_else(|| relays.choose(rng)).cloned()
    }
}

/// The tables for one directory, each made when it is first needed.
#[derive(Default)]
pub(crate) struct Weights([OnceLock<Option<Table>>; 3]);

struct Table {
    relays: Vec<RsaIdentity>,
    chances: WeightedIndex<f64>,
}

impl Weights {
    pub(crate) fn draw<'a>(
        &self,
        netdir: &'a NetDir,
        position: Position,
        is_suitable: impl Fn(&Relay<'a>) -> bool,
        rng: &mut impl Rng,
    ) -> Option<Relay<'a>> {
        let table = self.0[position as usize].get_or_init(|| Table::new(netdir, position));
        let drawn = table.as_ref().and_then(|table| {
            let draws = (0..DRAWS).map(|_| &table.relays[rng.sample(&table.chances)]);
            draws.filter_map(|id| netdir.by_id(id)).find(&is_suitable)
        });
        drawn.or_else(|| {
            position.choose(netdir, &Vec::from_iter(netdir.relays().filter(&is_suitable)), rng)
        })
    }
}

impl Table {
    /// `None` if no relay has any weight there.
    fn new(netdir: &NetDir, position: Position) -> Option<Self> {
        let weight = |relay: Relay<'_>| {
            let is_no_exit = matches!(position, Position::Exit)
                && !relay.low_level_details().policies_allow_some_port();
            if is_no_exit { 0.0 } else { position.weight(netdir, &relay) }
        };
        let chances = WeightedIndex::new(netdir.relays().map(weight));
        let relays = netdir.relays().map(|relay| *relay.rsa_id()).collect();
        Some(Self { relays, chances: chances.ok()? })
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;
    use tor_netdir::{SubnetConfig, testnet};
    use tor_relay_selection::{RelayExclusion, RelaySelectionConfig, RelaySelector, RelayUsage};

    use super::*;
    use crate::view::{excluding, identity};

    #[test]
    fn each_relay_has_the_chance_that_artis_selector_gives_it() {
        const SAMPLES: u32 = 8000;
        let netdir = testnet::construct_custom_netdir(|_, _, consensus| {
            // Without these, every position would weigh relays alike.
            let weights = "Wmg=2000 Wmm=10000 Wme=500 Wmd=1000 Wee=10000 Wed=2000";
            consensus.weights(weights.parse().unwrap());
        });
        let netdir = netdir.unwrap().unwrap_if_sufficient().unwrap();
        let ports = Default::default();
        let config = RelaySelectionConfig {
            long_lived_ports: &ports,
            subnet_config: SubnetConfig::default(),
        };
        let all_but = |kept: usize| -> RelayExclusion<'_> {
            excluding(netdir.relays().skip(kept).map(|relay| identity(&relay)))
        };
        let cases = [
            (Position::Middle, RelayUsage::middle_relay(None), all_but(33)),
            (Position::Middle, RelayUsage::middle_relay(None), all_but(2)),
            (Position::Rendezvous, RelayUsage::new_rend_point(), all_but(40)),
            (Position::Exit, RelayUsage::any_exit(&config), all_but(40)),
        ];
        let weights = Weights::default();
        let rng = &mut StdRng::seed_from_u64(1);
        for (position, usage, exclusion) in cases {
            let selector = RelaySelector::new(usage, exclusion);
            let mut counts = [[0.0; 2]; 40];
            for _ in 0..SAMPLES {
                let ours = weights.draw(&netdir, position, |it| selector.permits_relay(it), rng);
                let artis = selector.select_relay(rng, &netdir).0;
                for (side, relay) in [ours, artis].into_iter().enumerate() {
                    counts[usize::from(identity(&relay.unwrap()).rsa[0])][side] += 1.0;
                }
            }
            for [ours, artis] in counts {
                assert!(f64::abs(ours - artis) <= 4.0 * f64::sqrt(ours + artis), "{counts:?}");
            }
        }
    }
}
