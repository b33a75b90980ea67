//! Vanguards-lite (proposal 333). Anyone can make a service build circuits, and with random second
//! hops would soon be one of them and learn its guard. So that hop comes from a small, slow set.

use std::time::{Duration, SystemTime};

use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};
use tearless_proto::RelayIdentity;
use tor_netdir::Relay;
use tor_relay_selection::{RelayExclusion, RelaySelector, RelayUsage};

use crate::View;
use crate::view::{excluding, identity};

const DAY: u32 = 24 * 3600;

/// The second-layer guards, and when each retires. As in tor, they are kept in memory only.
#[derive(Default)]
pub(crate) struct Vanguards(Vec<(RelayIdentity, SystemTime)>);

impl Vanguards {
    /// A vanguard that `exclusion` permits. An exclusion never changes the set, so a peer cannot
    /// rotate it by naming its members as rendezvous points.
    pub(crate) fn pick<'a>(
        &mut self,
        view: &'a View,
        exclusion: RelayExclusion<'a>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Option<Relay<'a>> {
        self.renew(view, now, rng);
        let selector = RelaySelector::new(RelayUsage::vanguard(), exclusion);
        let members = self.0.iter().filter_map(|(identity, _)| view.find(identity));
        let permitted: Vec<_> = members.filter(|relay| selector.permits_relay(relay)).collect();
        permitted.choose(rng).cloned()
    }

    fn renew(&mut self, view: &View, now: SystemTime, rng: &mut impl Rng) {
        let params = view.params();
        // The guard and the last hop may both be members, and one must be left.
        let size = params.get("guard-hs-l2-number", 4, 3..=19) as usize;
        let shortest = params.get("guard-hs-l2-lifetime-min", DAY, 1..=u32::MAX);
        let longest = params.get("guard-hs-l2-lifetime-max", 12 * DAY, shortest..=u32::MAX);

        let fit = RelaySelector::new(RelayUsage::vanguard(), RelayExclusion::no_relays_excluded());
        self.0.retain(|(identity, until)| {
            let unfit = view.find(identity).is_some_and(|relay| !fit.permits_relay(&relay));
            now < *until && !unfit && !view.has_dropped(identity)
        });
        while self.0.len() < size {
            let members = excluding(self.0.iter().map(|member| member.0));
            let selector = RelaySelector::new(RelayUsage::vanguard(), members);
            let Some(relay) = selector.select_relay(rng, &view.netdir).0 else { break };
            let life = Duration::from_secs(rng.random_range(shortest..=longest).into());
            self.0.push((identity(&relay), now + life));
        }
    }
}
