//! Holds the guards to the user's settings: which relays may be guards, and how many
//! (<https://spec.torproject.org/guard-spec/guard-selection/index.html>).
//!
//! As in tor, a guard that is ruled out stays in its sample, and is used again when the rule goes.
//! Settings that rule out most guards get a sample of their own, drawn from those that are left.
//! While bridges are in use the algorithm is shown no new view, so both samples stay as they were.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tearless_proto::Target;
use tor_guardmgr::GuardFilter;
use tor_netdoc::doc::netstatus::NetParams;

use super::Guards;
use super::bridges::BridgeLine;
use super::candidates::{Candidate, GuardCandidates, draw};
use super::storage::Sampled;
use super::tor_state::TorGuard;
use crate::relay_set::RelayFacts;
use crate::rules::RelayRules;
use crate::view::View;

/// How many guards are primary, and how many are asked for the directory, unless the settings or
/// the consensus say otherwise.
const PRIMARY: usize = 3;
/// The restricted sample is used once less than this share of the guards is allowed, and until
/// [`USUAL_ABOVE`] is. The gap keeps each new consensus from switching between the two.
const RESTRICTED_BELOW: f64 = 0.19;
const USUAL_ABOVE: f64 = 0.21;
/// With a smaller share than this, the user is warned.
const CONSPICUOUS_BELOW: f64 = 0.01;
/// The restricted sample is filled up to this many usable guards, and has at most [`MAX_SAMPLE`].
const USABLE_SAMPLE: usize = 20;
const MAX_SAMPLE: usize = 60;
const SECONDS_PER_DAY: u64 = 24 * 3600;

/// How many guards or bridges are used, and for how long. With `None` the consensus decides, as it
/// does for nearly every user. A guard may be able to tell any other choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GuardLimits {
    /// How many of the primary guards carry circuits at once.
    pub in_use: Option<u32>,
    /// How many guards are preferred to all others, and are soon tried again when they are down.
    pub primary: Option<u32>,
    /// How many of the primary guards are asked for the directory.
    pub for_directory: Option<u32>,
    /// How long a guard is kept. It counts in whole days, from 1 to 3650, and not for bridges.
    pub lifetime: Option<Duration>,
}

impl GuardLimits {
    /// The consensus parameters that they replace. The algorithm must not add to a restricted
    /// sample, since it would draw from all guards.
    fn overrides(&self, is_restricted: bool) -> NetParams<i32> {
        let days = self.lifetime.map(|lifetime| lifetime.as_secs() / SECONDS_PER_DAY);
        let mut overrides = NetParams::new();
        for (name, value) in [
            ("guard-n-primary-guards-to-use", self.in_use.map(u64::from)),
            ("guard-n-primary-guards", self.primary.map(u64::from)),
            ("guard-n-primary-dir-guards-to-use", self.for_directory.map(u64::from)),
            ("guard-lifetime-days", days),
            ("guard-confirmed-min-lifetime-days", days),
            ("guard-max-sample-size", is_restricted.then_some(1)),
        ] {
            if let Some(value) = value {
                overrides.set(name.into(), value.try_into().unwrap_or(i32::MAX));
            }
        }
        overrides
    }
}

/// All settings that bear on the first hop.
#[derive(Clone)]
pub struct GuardRules {
    /// How many guards are used, and for how long.
    pub limits: GuardLimits,
    /// `EntryNodes` and `ExcludeNodes`.
    pub relays: Arc<RelayRules>,
    /// Whether a relay may be dialled at an address.
    pub is_dialable: Arc<dyn Fn(SocketAddr) -> bool + Send + Sync>,
    /// The bridges, if they take the place of guards.
    pub bridges: Option<Vec<BridgeLine>>,
}

impl Default for GuardRules {
    fn default() -> Self {
        Self {
            limits: GuardLimits::default(),
            relays: Arc::default(),
            is_dialable: Arc::new(|_| true),
            bridges: None,
        }
    }
}

impl GuardRules {
    fn allow(&self, relay: RelayFacts<'_>, addresses: &[SocketAddr]) -> bool {
        addresses.iter().any(|address| (self.is_dialable)(*address))
            && self.relays.allows_as_guard(relay)
    }

    fn allowed_among<'a>(&self, candidates: &'a GuardCandidates) -> Vec<&'a Candidate> {
        candidates.relays.iter().filter(|it| self.allow(it.facts(), &it.addresses)).collect()
    }
}

/// The rules, and what they make of the relays that we know.
#[derive(Default)]
pub(super) struct Selection {
    rules: GuardRules,
    view: Option<Arc<View>>,
    /// The possible guards of a first consensus, until there is a view.
    before_view: Option<Arc<GuardCandidates>>,
    /// The guards of the sample in use that have been found to keep the rules.
    allowed: HashSet<[u8; 20]>,
    ruled_out: Option<&'static str>,
    is_conspicuous: bool,
}

impl Selection {
    pub(super) fn allows(&self, guard: &[u8; 20]) -> bool {
        self.allowed.contains(guard)
    }

    /// How many guards or bridges carry our circuits at once.
    pub(super) fn count_in_use(&self, view: &View) -> usize {
        let usual = view.netdir.params().guard_use_parallelism.get() as usize;
        count(self.rules.limits.in_use, usual).min(self.count_primary(Some(view)))
    }

    /// How many guards or bridges are asked for the directory.
    pub(super) fn count_for_directory(&self, view: Option<&View>) -> usize {
        let usual =
            view.map_or(PRIMARY, |it| it.netdir.params().guard_dir_use_parallelism.get() as usize);
        count(self.rules.limits.for_directory, usual).min(self.count_primary(view))
    }

    fn count_primary(&self, view: Option<&View>) -> usize {
        let usual = view.map_or(PRIMARY, |it| it.netdir.params().guard_n_primary.get() as usize);
        count(self.rules.limits.primary, usual)
    }

    fn candidates(&self) -> Arc<GuardCandidates> {
        match &self.view {
            Some(view) => GuardCandidates::in_view(view).into(),
            None => self.before_view.clone().unwrap_or_default(),
        }
    }

    /// Warns when the rules begin to leave no first hop.
    fn set_ruled_out(&mut self, cause: Option<&'static str>) {
        if let Some(cause) = cause.filter(|_| cause != self.ruled_out) {
            tracing::warn!("No circuit can be built: {cause}. Loosen those options.");
        }
        self.ruled_out = cause;
    }
}

fn count(configured: Option<u32>, usual: usize) -> usize {
    configured.map_or(usual, |count| count as usize).max(1)
}

impl Guards {
    /// Puts `rules` into force. No first hop that breaks them is picked once this has returned.
    pub fn set_rules(&self, rules: GuardRules) {
        let mut selection = self.selection();
        let had_bridges = selection.rules.bridges.is_some();
        let now = self.0.clock.now();
        self.0.bridges.configure(rules.bridges.as_deref(), rules.relays.clone(), now);
        selection.rules = rules;
        if had_bridges {
            self.show_view(&selection);
        }
        self.apply_rules(&mut selection);
    }

    /// Takes in a first consensus, whose microdescriptors may have yet to come.
    pub fn take_in_consensus(&self, candidates: GuardCandidates) {
        let mut selection = self.selection();
        selection.before_view = selection.view.is_none().then(|| candidates.into());
        self.apply_rules(&mut selection);
    }

    /// Takes in a new view of the network.
    pub fn update(&self, view: Arc<View>) {
        let mut selection = self.selection();
        selection.view = Some(view);
        selection.before_view = None;
        self.show_view(&selection);
        self.apply_rules(&mut selection);
    }

    /// Whether `view` describes our primary guards. One that does not would move us to others.
    pub fn are_described_by(&self, view: &View) -> bool {
        let primary = self.selection().count_primary(None);
        // The algorithm may pass over tor's guards for as long as it lacks their addresses.
        let is_settled = |guard| view.find(guard).is_some() || view.has_dropped(guard);
        self.0.bridges.are_in_use()
            || self.0.storage.incomplete_confirmed().iter().take(primary).all(is_settled)
                && self.0.algorithm.netdir_is_sufficient(&view.netdir)
    }

    /// Why the rules leave no guard or bridge, if that is so.
    pub fn ruled_out(&self) -> Option<&'static str> {
        self.selection().ruled_out
    }

    /// Whether the rules let a circuit of several hops begin at `first`, be it up or down.
    pub fn permits(&self, view: &View, first: &Target) -> bool {
        let selection = self.selection();
        let addresses = first.specifiers.addresses();
        if selection.rules.bridges.is_none() {
            return selection.rules.allow(RelayFacts::of_target(Some(view), first), addresses);
        }
        let mut bridges = addresses.iter().filter_map(|address| self.bridge_at(*address));
        bridges.any(|bridge| bridge.is_allowed && bridge.rsa() == Some(first.identity().rsa))
    }

    /// The primary guards as far as a first consensus tells, in their order, and how many of them
    /// to ask for the directory. If we have no guards yet, these become the first.
    ///
    /// tor takes only a consensus and certificates from a fallback, and the microdescriptors from
    /// its guards. A client that took megabytes more from a fallback would stand out.
    pub fn primary_before_view(&self) -> (Vec<Target>, usize) {
        let mut selection = self.selection();
        let known = selection.before_view.clone().filter(|_| selection.rules.bridges.is_none());
        let Some(candidates) = known else { return (Vec::new(), 0) };
        let allowed = selection.rules.allowed_among(&candidates);
        let primary = selection.count_primary(None);
        self.store(&selection);
        if self.0.storage.sample_in_use().is_empty() {
            self.add_to_sample(&allowed, primary.min(USABLE_SAMPLE));
            self.reload(&selection);
            self.apply_rules(&mut selection);
        }
        let find = |rsa| allowed.iter().find(|relay| relay.rsa == rsa);
        let listed = self.0.storage.by_preference().into_iter().filter_map(find);
        let GuardLimits { in_use, for_directory, .. } = selection.rules.limits;
        let asked = count(in_use, candidates.in_use).min(count(for_directory, usize::MAX));
        (listed.take(primary).map(|relay| relay.target()).collect(), asked)
    }

    /// Forgets the sample in use and draws another, or draws a new order of the bridges.
    pub fn drop_all(&self) {
        let mut selection = self.selection();
        if selection.rules.bridges.is_some() {
            return self.0.bridges.shuffle();
        }
        self.store(&selection);
        self.0.storage.retain(|_| false);
        // A relay that is drawn again must be reported as dropped, and then as new.
        self.0.statuses.note_all(&self.identities());
        self.reload(&selection);
        self.apply_rules(&mut selection);
    }

    /// Hands the latest view to the algorithm, unless bridges are in use.
    fn show_view(&self, selection: &Selection) {
        let view = selection.view.clone().filter(|_| selection.rules.bridges.is_none());
        let Some(view) = view else { return };
        self.store(selection);
        // The algorithm lets no disabled guard expire, so it is shown them all for a moment.
        let were_any_barred = self.0.storage.bar(HashSet::new());
        if self.0.storage.complete_identities(&view) || were_any_barred {
            self.reload(selection);
        }
        self.0.provider.publish(view);
    }

    /// Chooses the sample that suits the rules, and bars those of its guards that break them.
    pub(super) fn apply_rules(&self, selection: &mut Selection) {
        if let Some(bridges) = self.0.bridges.all() {
            self.store(selection);
            let cause = "ExcludeNodes, ReachableAddresses or the proxy rules out every bridge";
            let are_all_ruled_out = !bridges.iter().any(|bridge| bridge.is_allowed);
            return selection.set_ruled_out(are_all_ruled_out.then_some(cause));
        }
        let candidates = selection.candidates();
        let allowed = selection.rules.allowed_among(&candidates);
        let share = match candidates.relays.len() {
            0 => 1.0,
            all => allowed.len() as f64 / all as f64,
        };
        let threshold = if self.0.storage.is_restricted() { USUAL_ABOVE } else { RESTRICTED_BELOW };
        self.use_sample(selection, &candidates, &allowed, share < threshold);
        // The usual sample can be full before a single allowed guard has been drawn for it.
        let is_barren = !allowed.iter().any(|relay| selection.allows(&relay.rsa));
        if is_barren && selection.view.is_some() && (threshold..1.0).contains(&share) {
            self.use_sample(selection, &candidates, &allowed, true);
        }

        let cause = "EntryNodes, ExcludeNodes and the addresses that may be dialled leave no relay \
                     with the Guard flag";
        let are_all_ruled_out = allowed.is_empty() && !candidates.relays.is_empty();
        selection.set_ruled_out(are_all_ruled_out.then_some(cause));
        let is_conspicuous = !are_all_ruled_out && share < CONSPICUOUS_BELOW;
        if !std::mem::replace(&mut selection.is_conspicuous, is_conspicuous) && is_conspicuous {
            tracing::warn!(
                "Your configuration excludes {}% of all possible guards. That is likely to make \
                 you stand out from other users.",
                (100.0 * (1.0 - share)) as u8
            );
        }
    }

    fn use_sample(
        &self,
        selection: &mut Selection,
        candidates: &GuardCandidates,
        allowed: &[&Candidate],
        is_restricted: bool,
    ) {
        let storage = &self.0.storage;
        let limits = selection.rules.limits;
        self.0.provider.set_overrides(limits.overrides(storage.is_restricted()));
        // This makes the algorithm take in the view and its parameters now, and not in its task.
        self.0.algorithm.set_filter(GuardFilter::unfiltered());
        self.store(selection);

        let mut must_reload = storage.is_restricted() != is_restricted;
        storage.set_restricted(is_restricted);
        self.0.provider.set_overrides(limits.overrides(is_restricted));
        must_reload |= is_restricted && self.fill_restricted_sample(allowed);
        if let Some(view) = &selection.view {
            must_reload |= storage.complete_identities(view);
        }
        // The algorithm replaces each barred guard with one that may have to be barred in turn.
        for _ in 0..=MAX_SAMPLE {
            let keeps_rules = |guard: &Sampled| {
                let Sampled { rsa, addresses, .. } = guard;
                let listed = candidates.relays.iter().find(|relay| relay.rsa == *rsa);
                let facts = RelayFacts::new(Some(*rsa), None, addresses.iter().copied());
                match listed {
                    Some(relay) => selection.rules.allow(relay.facts(), &relay.addresses),
                    // Without an address it cannot be dialled, and is judged once it has one.
                    None => addresses.is_empty() || selection.rules.allow(facts, addresses),
                }
            };
            let (kept, barred): (Vec<_>, Vec<_>) =
                storage.sample_in_use().into_iter().partition(keeps_rules);
            selection.allowed = kept.iter().map(|guard| guard.rsa).collect();
            must_reload |= storage.bar(barred.iter().map(|guard| guard.rsa).collect());
            if !std::mem::take(&mut must_reload) {
                break;
            }
            self.reload(selection);
        }
    }

    /// Adds allowed guards until enough are usable, and says whether it added any. If the sample is
    /// full, the guards of earlier settings make room.
    fn fill_restricted_sample(&self, allowed: &[&Candidate]) -> bool {
        let sampled = self.0.storage.by_preference();
        let (usable, others): (Vec<&Candidate>, Vec<&Candidate>) =
            allowed.iter().copied().partition(|relay| sampled.contains(&relay.rsa));
        let wanted = USABLE_SAMPLE.saturating_sub(usable.len()).min(others.len());
        if wanted == 0 {
            return false;
        }
        if sampled.len() + wanted > MAX_SAMPLE {
            self.0.storage.retain(|guard| usable.iter().any(|relay| relay.rsa == *guard));
        }
        self.add_to_sample(&others, wanted);
        true
    }

    fn add_to_sample(&self, candidates: &[&Candidate], count: usize) {
        let unconfirmed = |rsa| TorGuard {
            rsa,
            sampled_on: None,
            is_confirmed: false,
            confirmed_on: None,
            unlisted_since: None,
            counts: Default::default(),
        };
        let drawn = draw(candidates, count, &mut rand::rng());
        let drawn: Vec<_> = drawn.into_iter().map(unconfirmed).collect();
        self.0.storage.adopt(&drawn, self.0.clock.now());
    }
}
