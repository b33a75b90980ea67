//! Our entry guards (<https://spec.torproject.org/guard-spec/>).
//!
//! The algorithm is `tor-guardmgr`'s. This module gives it our directory, clock and storage, and
//! keeps outages and peers from moving us to new guards.

mod first;
#[cfg(test)]
mod fuzz;
mod path_bias;
mod provider;
mod runtime;
mod storage;
mod tor_state;

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use futures::FutureExt;
use tearless_host::{Clock, TaskGroup, lock};
use tearless_proto::{RelayIdentity, Target};
use tor_dircommon::fallback::FallbackList;
use tor_guardmgr::bridge::BridgeConfig;
use tor_guardmgr::{
    ExternalActivity, GuardFilter, GuardMgr, GuardMgrConfig, GuardMonitor, GuardRestriction,
    GuardUsable, GuardUsageBuilder, GuardUsageKind,
};
use tor_linkspec::{HasAddrs, HasRelayIds, RelayId, RelayIdSet, RelayIds};
use tor_netdir::{NetDirProvider, Relay};

use crate::authorities::directory_server;
use crate::state_file::GuardsError;
use crate::view::{AddressFamilies, View};
pub use first::GuardCandidates;
pub use path_bias::CircuitOutcome;
use path_bias::PathBias;
use provider::{GuardClock, ViewProvider};
use runtime::Runtime;
use storage::Storage;

/// This many draws are enough to come upon each of the few guards that are in use at once.
const DRAWS: usize = 32;
/// How many guards are primary, unless the consensus says otherwise.
const PRIMARY: usize = 3;

/// The relays through which we enter the network.
#[derive(Clone)]
pub struct Guards(Arc<Inner>);

struct Inner {
    algorithm: GuardMgr<Runtime>,
    /// The tasks that the algorithm has started.
    tasks: TaskGroup,
    provider: Arc<ViewProvider>,
    storage: Storage,
    /// Held while the state passes between the algorithm and the storage.
    storing: Mutex<()>,
    path_bias: PathBias,
    outage: Mutex<Outage>,
}

/// What we know of a possible outage of our own network. `tor-guardmgr` notices one only through a
/// clock that Arti's own links set, so we keep track ourselves.
#[derive(Default)]
struct Outage {
    /// The guards that have not been reached since they last failed.
    down: HashSet<RelayIds>,
    /// Whether any has failed since all were last given another try.
    has_new_failures: bool,
    /// Counts the rechecks, in which a new connection causes all guards to be tried again.
    rechecks: u64,
    /// The guard whose connection caused the last recheck, until a guard that was down is reached.
    /// It causes no second one, or guards that are really down would be tried for ever.
    last_witness: Option<RelayIds>,
}

impl Outage {
    fn note_reached(&mut self, guard: &RelayIds) {
        if self.down.remove(guard) {
            self.last_witness = None;
        }
    }
}

/// We pick bootstrap sources ourselves, because `DirAuthority` lines lack Ed25519 identities.
#[derive(Default)]
struct NoFallbacks(FallbackList);

impl AsRef<FallbackList> for NoFallbacks {
    fn as_ref(&self) -> &FallbackList {
        &self.0
    }
}

impl AsRef<[BridgeConfig]> for NoFallbacks {
    fn as_ref(&self) -> &[BridgeConfig] {
        &[]
    }
}

impl GuardMgrConfig for NoFallbacks {
    fn bridges_enabled(&self) -> bool {
        false
    }
}

impl Guards {
    /// Loads the guards kept in `directory`: ours, or else tor's. Must be called inside a tokio
    /// runtime.
    pub fn open(
        directory: &Path,
        families: AddressFamilies,
        clock: Clock,
    ) -> Result<Self, GuardsError> {
        let failed =
            |error: &dyn std::error::Error| GuardsError(format!("Cannot set up guards: {error}"));
        let tasks = TaskGroup::default();
        let handle = tokio::runtime::Handle::try_current().map_err(|error| failed(&error))?;
        let storage = Storage::open(directory)?;
        let path_bias = PathBias::open(directory)?;
        if storage.sampled().is_empty()
            && let inherited = tor_state::read(directory)?
            && !inherited.is_empty()
        {
            storage.adopt(&inherited, clock.now());
            for guard in &inherited {
                path_bias.restore(guard.rsa, guard.counts);
            }
            tracing::info!("Taking over the {} guards in tor's state file.", inherited.len());
        }
        let provider = Arc::new(ViewProvider::new(clock));
        let algorithm = GuardMgr::new(
            runtime::new(handle, tasks.clone(), GuardClock(provider.clone())),
            storage.clone(),
            &NoFallbacks::default(),
        )
        .map_err(|error| failed(&error))?;
        if families != AddressFamilies::default() {
            let allowed =
                [families.ipv4.then_some("0.0.0.0/0:*"), families.ipv6.then_some("[::]/0:*")];
            let mut filter = GuardFilter::unfiltered();
            filter.push_reachable_addresses(
                allowed.into_iter().filter_map(|pattern| pattern?.parse().ok()),
            );
            algorithm.set_filter(filter);
        }
        let installed: Arc<dyn NetDirProvider> = provider.clone();
        algorithm.install_netdir_provider(&installed).map_err(|error| failed(&error))?;
        Ok(Self(Arc::new(Inner {
            algorithm,
            tasks,
            provider,
            storage,
            storing: Mutex::default(),
            path_bias,
            outage: Mutex::default(),
        })))
    }

    /// Ends the tasks of the guard algorithm, for good.
    pub fn stop(&self) {
        self.0.tasks.stop();
    }

    /// Takes in a new view of the network.
    pub fn update(&self, view: Arc<View>) {
        let Inner { algorithm, storage, storing, provider, .. } = &*self.0;
        let _storing = lock(storing);
        if algorithm.store_persistent_state().is_ok()
            && storage.complete_identities(&view)
            && let Err(error) = algorithm.reload_persistent_state()
        {
            tracing::warn!("Cannot take over tor's guards: {error}.");
        }
        provider.publish(view);
    }

    /// Whether `view` describes our primary guards. One that does not would move us to others.
    pub fn are_described_by(&self, view: &View) -> bool {
        // The algorithm may pass over tor's guards for as long as it lacks their addresses.
        let is_settled = |guard| view.find(guard).is_some() || view.has_dropped(guard);
        self.0.storage.incomplete_confirmed().iter().take(PRIMARY).all(is_settled)
            && self.0.algorithm.netdir_is_sufficient(&view.netdir)
    }

    /// Forgets which guards have failed. Call it when the fault has turned out to be ours.
    pub fn retry_all(&self) {
        self.outage().has_new_failures = false;
        self.0.algorithm.mark_all_guards_retriable();
    }

    /// Writes the guards to disk.
    pub fn save(&self) -> Result<(), GuardsError> {
        self.store()?;
        self.0.storage.flush()
    }

    fn store(&self) -> Result<(), GuardsError> {
        let _storing = lock(&self.0.storing);
        let stored = self.0.algorithm.store_persistent_state();
        stored.map_err(|error| GuardsError(format!("Cannot save the guards: {error}")))
    }

    /// Counts what became of a circuit through `guard`, and warns if too many have failed.
    pub fn count_circuit(&self, view: &View, guard: &RelayIdentity, outcome: CircuitOutcome) {
        self.0.path_bias.count(guard.rsa, outcome, view.params());
    }

    /// Writes those counts to disk.
    pub(crate) fn save_circuit_counts(&self) -> Result<(), GuardsError> {
        self.store()?;
        self.0.path_bias.save(&self.0.storage.sampled())
    }

    /// A guard that is in use, and that `fits` if any of those does. Nothing that a circuit needs
    /// brings in another guard, since a peer may have a say in that.
    pub(crate) fn pick<'a>(
        &self,
        view: &'a View,
        fits: impl Fn(&Relay<'a>) -> bool,
    ) -> Option<(Relay<'a>, GuardAttempt)> {
        let usage = GuardUsageBuilder::new();
        let first = self.select_relay(view, &usage)?;
        if fits(&first.0) || view.netdir.params().guard_use_parallelism.get() == 1 {
            return Some(first);
        }
        // Given a restriction, the algorithm would fill the place of a guard that it rules out.
        self.draw_primary(view, &usage, fits).or(Some(first))
    }

    /// The best guard that `fits`, whether or not it is in use.
    pub(crate) fn pick_beyond_those_in_use<'a>(
        &self,
        view: &'a View,
        fits: impl Fn(&Relay<'a>) -> bool,
    ) -> Option<(Relay<'a>, GuardAttempt)> {
        let unfit = view.netdir.relays().filter(|relay| !fits(relay));
        let avoid: RelayIdSet = unfit.map(|relay| RelayId::from(*relay.id())).collect();
        let mut usage = GuardUsageBuilder::new();
        usage.restrictions().push(GuardRestriction::AvoidAllIds(avoid));
        self.select_relay(view, &usage)
    }

    fn select_relay<'a>(
        &self,
        view: &'a View,
        usage: &GuardUsageBuilder,
    ) -> Option<(Relay<'a>, GuardAttempt)> {
        let (guard, attempt) = self.select(usage)?;
        Some((guard.get_relay(&view.netdir)?, attempt))
    }

    /// A primary guard that is in use, or stands in for one that is down, and is `ready`. This
    /// never brings in another guard.
    pub(crate) fn pick_ready<'a>(
        &self,
        view: &'a View,
        ready: impl Fn(&Relay<'a>) -> bool,
    ) -> Option<(Relay<'a>, GuardAttempt)> {
        let down = self.outage().down.clone();
        let avoid = down.iter().flat_map(|ids| ids.identities().map(|id| id.to_owned()));
        let mut usage = GuardUsageBuilder::new();
        usage.restrictions().push(GuardRestriction::AvoidAllIds(avoid.collect()));
        self.draw_primary(view, &usage, ready)
    }

    fn draw_primary<'a>(
        &self,
        view: &'a View,
        usage: &GuardUsageBuilder,
        fits: impl Fn(&Relay<'a>) -> bool,
    ) -> Option<(Relay<'a>, GuardAttempt)> {
        for _ in 0..DRAWS {
            let (guard, mut attempt) = self.try_select(usage)?;
            // Only a primary guard is usable before anything is known of it.
            (&mut attempt.usable).now_or_never()?.ok()?;
            if let Some(relay) = guard.get_relay(&view.netdir).filter(&fits) {
                return Some((relay, attempt));
            }
        }
        None
    }

    /// A guard to ask for the directory. It needs no view, so that a client returning after weeks
    /// shows itself to no new relay.
    pub fn pick_for_directory(&self, view: Option<&View>) -> Option<(Target, GuardAttempt)> {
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

    /// Records whether a guard gave useful directory information.
    pub fn note_directory_result(&self, guard: &RelayIdentity, useful: bool) {
        let mut ids = RelayIds::builder();
        ids.rsa_identity(guard.rsa.into());
        if let Some(key) = guard.ed25519 {
            ids.ed_identity(key.into());
        }
        let Ok(ids) = ids.build() else { return };
        match useful {
            true => self.0.algorithm.note_external_success(&ids, ExternalActivity::DirCache),
            false => self.0.algorithm.note_external_failure(&ids, ExternalActivity::DirCache),
        }
    }

    fn select(&self, usage: &GuardUsageBuilder) -> Option<(tor_guardmgr::FirstHop, GuardAttempt)> {
        let selected = self.try_select(usage);
        // With every guard marked down, the fault is most likely ours: start over from the top.
        if selected.is_none() && std::mem::take(&mut self.outage().has_new_failures) {
            self.0.algorithm.mark_all_guards_retriable();
        }
        selected
    }

    fn try_select(
        &self,
        usage: &GuardUsageBuilder,
    ) -> Option<(tor_guardmgr::FirstHop, GuardAttempt)> {
        let (guard, monitor, usable) = self.0.algorithm.select_guard(usage.build().ok()?).ok()?;
        let ids = RelayIds::from_relay_ids(&guard);
        let rechecks = self.outage().rechecks;
        Some((guard, GuardAttempt { guards: self.clone(), rechecks, ids, monitor, usable }))
    }

    fn outage(&self) -> MutexGuard<'_, Outage> {
        lock(&self.0.outage)
    }
}

/// One try at reaching a guard. Dropping it says nothing about the guard.
pub struct GuardAttempt {
    guards: Guards,
    /// How many rechecks there had been when its guard was picked.
    rechecks: u64,
    ids: RelayIds,
    monitor: GuardMonitor,
    usable: GuardUsable,
}

impl GuardAttempt {
    /// No connection to the guard could be made.
    pub fn failed(self) {
        let mut outage = self.guards.outage();
        // If the network has come back meanwhile, the guard has yet to have a fair try.
        if self.rechecks == outage.rechecks {
            outage.down.insert(self.ids);
            outage.has_new_failures = true;
            self.monitor.failed();
        }
    }

    /// A new connection to the guard was made. The guards that failed before it may have met an
    /// outage of ours, so they get another try first. Returns what [`Self::succeeded`] does.
    pub async fn connected(self) -> bool {
        {
            let mut outage = self.guards.outage();
            outage.note_reached(&self.ids);
            if std::mem::take(&mut outage.has_new_failures)
                && !outage.down.is_empty()
                && outage.last_witness.as_ref() != Some(&self.ids)
            {
                outage.last_witness = Some(self.ids.clone());
                outage.rechecks += 1;
                self.guards.0.algorithm.mark_all_guards_retriable();
            }
        }
        self.succeeded().await
    }

    /// There is a link to the guard. Returns whether it may be used, which it may not while a
    /// better guard might work: an outage must not move us to new guards.
    pub async fn succeeded(self) -> bool {
        {
            let mut outage = self.guards.outage();
            outage.note_reached(&self.ids);
            // Every circuit that was begun before a recheck has passed over the same guards.
            if self.rechecks != outage.rechecks {
                return false;
            }
        }
        self.monitor.succeeded();
        self.usable.await.unwrap_or(false)
    }
}
