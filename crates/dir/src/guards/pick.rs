//! Picks the first hop of one circuit
//! (<https://spec.torproject.org/guard-spec/guard-selection/index.html>).

use rand::seq::{IndexedRandom, SliceRandom};
use tearless_proto::{RelayIdentity, Target};
use tor_guardmgr::{GuardRestriction, GuardUsageBuilder, GuardUsageKind};
use tor_linkspec::{HasAddrs, HasRelayIds, RelayId, RelayIdSet, RelayIds};

use super::Guards;
use super::attempt::{GuardAttempt, PickedGuard};
use super::first_hop::FirstHop;
use crate::authorities::directory_server;
use crate::view::View;

/// This many draws are enough to come upon each of the few guards that are in use at once.
const DRAWS: usize = 32;

impl Guards {
    /// A guard that is in use, and that `fits` if any of those does. Nothing that a circuit needs
    /// brings in another guard, since a peer may have a say in that.
    pub(crate) fn pick<'a>(
        &self,
        view: &'a View,
        fits: impl Fn(&FirstHop<'a>) -> bool,
    ) -> Option<(FirstHop<'a>, GuardAttempt)> {
        let in_use = self.selection().count_in_use(view);
        if let Some(mut bridges) = self.leading_bridges(view, in_use) {
            bridges.shuffle(&mut rand::rng());
            return bridges.into_iter().min_by_key(|(bridge, _)| !fits(bridge));
        }
        let usage = GuardUsageBuilder::new();
        let first = self.select_relay(view, &usage)?;
        if fits(&first.0) || in_use == 1 {
            return Some(first);
        }
        // Given a restriction, the algorithm would fill the place of a guard that it rules out.
        self.draw_primary(view, &usage, fits).or(Some(first))
    }

    /// The best guard that `fits`, whether or not it is in use.
    pub(crate) fn pick_beyond_those_in_use<'a>(
        &self,
        view: &'a View,
        fits: impl Fn(&FirstHop<'a>) -> bool,
    ) -> Option<(FirstHop<'a>, GuardAttempt)> {
        if let Some(bridges) = self.leading_bridges(view, usize::MAX) {
            return bridges.into_iter().find(|(bridge, _)| fits(bridge));
        }
        let unfit = view.netdir.relays().filter(|it| !fits(&FirstHop::of_guard(view, it.clone())));
        let avoid: RelayIdSet = unfit.map(|relay| RelayId::from(*relay.id())).collect();
        let mut usage = GuardUsageBuilder::new();
        usage.restrictions().push(GuardRestriction::AvoidAllIds(avoid));
        self.select_relay(view, &usage)
    }

    /// A primary guard that is in use, or stands in for one that is down, and is `ready`. This
    /// never brings in another guard.
    pub(crate) fn pick_ready<'a>(
        &self,
        view: &'a View,
        ready: impl Fn(&FirstHop<'a>) -> bool,
    ) -> Option<(FirstHop<'a>, GuardAttempt)> {
        let in_use = self.selection().count_in_use(view);
        if let Some(mut bridges) = self.leading_bridges(view, in_use) {
            bridges.shuffle(&mut rand::rng());
            return bridges.into_iter().find(|(bridge, _)| ready(bridge));
        }
        let down = self.outage().down.clone();
        let avoid = down.iter().flat_map(|ids| ids.identities().map(|id| id.to_owned()));
        let mut usage = GuardUsageBuilder::new();
        usage.restrictions().push(GuardRestriction::AvoidAllIds(avoid.collect()));
        self.draw_primary(view, &usage, ready)
    }

    /// A guard or a bridge to ask for the directory. It needs no view, so that a client returning
    /// after weeks shows itself to no new relay.
    pub fn pick_for_directory(&self, view: Option<&View>) -> Option<(Target, GuardAttempt)> {
        if let Some(bridges) = self.directory_bridges(view) {
            let bridge = bridges.choose(&mut rand::rng())?;
            let attempt = GuardAttempt::at_bridge(self, *bridge.specifiers.addresses().first()?);
            return Some((bridge.clone(), attempt));
        }
        let (guard, attempt) =
            self.select(GuardUsageBuilder::new().kind(GuardUsageKind::OneHopDirectory))?;
        if let Some(view) = view
            && let Some(relay) = guard.get_relay(&view.netdir)
        {
            return Some((view.target(&relay), attempt));
        }
        let ed25519 = guard.ed_identity().map(|&key| key.into());
        let identity = RelayIdentity { rsa: guard.rsa_identity()?.to_bytes(), ed25519 };
        Some((directory_server(&guard.addrs().collect::<Vec<_>>(), identity), attempt))
    }

    /// Whether bridges are in use, and none of them can be asked for the directory just now.
    pub fn lacks_a_working_bridge(&self) -> bool {
        self.directory_bridges(None).is_some_and(|bridges| bridges.is_empty())
    }

    fn directory_bridges(&self, view: Option<&View>) -> Option<Vec<Target>> {
        let count = self.selection().count_for_directory(view);
        self.0.bridges.directories(count, self.0.clock.now())
    }

    /// Those of the first `count` working bridges that have a descriptor, if bridges are in use.
    fn leading_bridges<'a>(
        &self,
        view: &'a View,
        count: usize,
    ) -> Option<Vec<(FirstHop<'a>, GuardAttempt)>> {
        let now = self.0.clock.now();
        let described = self.0.bridges.leading(count)?.into_iter().filter_map(|bridge| {
            Some((bridge.first_hop(view, now)?, GuardAttempt::at_bridge(self, bridge.address)))
        });
        Some(described.collect())
    }

    fn draw_primary<'a>(
        &self,
        view: &'a View,
        usage: &GuardUsageBuilder,
        fits: impl Fn(&FirstHop<'a>) -> bool,
    ) -> Option<(FirstHop<'a>, GuardAttempt)> {
        for _ in 0..DRAWS {
            let (guard, mut attempt) = self.try_select(usage)?;
            if !attempt.is_for_primary_guard() {
                return None;
            }
            let first = guard.get_relay(&view.netdir).map(|relay| FirstHop::of_guard(view, relay));
            if let Some(first) = first.filter(&fits) {
                return Some((first, attempt));
            }
        }
        None
    }

    fn select_relay<'a>(
        &self,
        view: &'a View,
        usage: &GuardUsageBuilder,
    ) -> Option<(FirstHop<'a>, GuardAttempt)> {
        let (guard, attempt) = self.select(usage)?;
        Some((FirstHop::of_guard(view, guard.get_relay(&view.netdir)?), attempt))
    }

    fn select(&self, usage: &GuardUsageBuilder) -> Option<(tor_guardmgr::FirstHop, GuardAttempt)> {
        let selected = self.try_select(usage);
        // With every guard marked down, the fault is most likely ours: start over from the top.
        if selected.is_none() && std::mem::take(&mut self.outage().has_new_failures) {
            self.0.algorithm.mark_all_guards_retriable();
        }
        selected
    }

    /// Every guard comes from here, and only once it has been found to keep the rules.
    fn try_select(
        &self,
        usage: &GuardUsageBuilder,
    ) -> Option<(tor_guardmgr::FirstHop, GuardAttempt)> {
        let mut selection = self.selection();
        if self.0.bridges.are_in_use() {
            return None;
        }
        let (guard, monitor, usable) = self.0.algorithm.select_guard(usage.build().ok()?).ok()?;
        let rsa = guard.rsa_identity()?.to_bytes();
        // The algorithm adds to its sample by itself, and knows nothing of the rules.
        if !selection.allows(&rsa) {
            self.apply_rules(&mut selection);
        }
        let ids = RelayIds::from_relay_ids(&guard);
        let picked = PickedGuard { rsa, ids, rechecks: self.outage().rechecks, monitor, usable };
        selection.allows(&rsa).then(|| (guard, GuardAttempt::at_guard(self, picked)))
    }
}
