//! Our entry guards, or the bridges in their place (<https://spec.torproject.org/guard-spec/>).
//!
//! The algorithm for guards is `tor-guardmgr`'s. This module gives it our directory, clock, storage
//! and settings, and keeps outages and peers from moving us to new guards.

mod attempt;
mod bridge_descriptor;
mod bridges;
mod candidates;
mod first_hop;
#[cfg(test)]
mod fuzz;
mod path_bias;
mod pick;
mod provider;
mod runtime;
mod selection;
mod status;
mod storage;
mod tor_state;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use tearless_host::{Clock, TaskGroup, lock};
use tearless_proto::RelayIdentity;
use tokio::sync::watch;
use tokio::time::Instant;
use tor_dircommon::fallback::FallbackList;
use tor_guardmgr::bridge::BridgeConfig;
use tor_guardmgr::{ExternalActivity, GuardMgr, GuardMgrConfig};
use tor_linkspec::RelayIds;
use tor_netdir::NetDirProvider;

use crate::state_file::{GuardsError, StateFile};
use crate::view::View;
pub use attempt::GuardAttempt;
use attempt::Outage;
pub use bridge_descriptor::{BridgeDescriptor, BridgeDescriptorError};
use bridges::Bridges;
pub use bridges::{BridgeLine, BridgeStatus, MAX_BRIDGES};
pub use candidates::GuardCandidates;
pub(crate) use first_hop::FirstHop;
pub use path_bias::CircuitOutcome;
use path_bias::PathBias;
use provider::{GuardClock, ViewProvider};
use runtime::Runtime;
use selection::Selection;
pub use selection::{GuardLimits, GuardRules};
use status::Statuses;
pub use status::{GuardChange, GuardInfo, GuardState};
use storage::Storage;

/// The relays through which we enter the network.
#[derive(Clone)]
pub struct Guards(Arc<Inner>);

struct Inner {
    algorithm: GuardMgr<Runtime>,
    /// The tasks that the algorithm has started.
    tasks: TaskGroup,
    clock: Clock,
    provider: Arc<ViewProvider>,
    storage: Storage,
    /// Held while a guard is picked, and while the state passes to or from the storage.
    selection: Mutex<Selection>,
    bridges: Bridges,
    statuses: Statuses,
    path_bias: PathBias,
    outage: Mutex<Outage>,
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
    /// Loads the guards kept in `directory`: ours, or else tor's. Any of them may be used until
    /// [`Self::set_rules`] says otherwise. Must be called inside a tokio runtime.
    pub fn open(directory: &Path, clock: Clock) -> Result<Self, GuardsError> {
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
        let installed: Arc<dyn NetDirProvider> = provider.clone();
        algorithm.install_netdir_provider(&installed).map_err(|error| failed(&error))?;
        let guards = Self(Arc::new(Inner {
            algorithm,
            tasks,
            clock,
            provider,
            storage,
            selection: Mutex::default(),
            bridges: Bridges::open(directory, clock.now())?,
            statuses: Statuses::default(),
            path_bias,
            outage: Mutex::default(),
        }));
        guards.store(&guards.selection());
        Ok(guards)
    }

    /// Fails where [`Self::open`] would for the files in `directory`, and changes nothing.
    pub fn check(directory: &Path) -> Result<(), GuardsError> {
        if !Storage::holds_guards(directory)? {
            tor_state::read(directory)?;
        }
        StateFile::read(&directory.join(path_bias::NAME))?;
        StateFile::read(&directory.join(bridges::NAME)).map(drop)
    }

    /// Ends the tasks of the guard algorithm, for good.
    pub fn stop(&self) {
        self.0.tasks.stop();
    }

    /// Has `listener` told what becomes of each guard and bridge. Only the first call counts. The
    /// listener must not call back into the guards.
    pub fn listen(&self, listener: impl Fn(RelayIdentity, GuardChange) + Send + Sync + 'static) {
        self.0.statuses.listen(Box::new(listener));
    }

    /// The sample in use, or the bridges whose identities are known, each in their order.
    pub fn list(&self) -> Vec<GuardInfo> {
        let statuses = &self.0.statuses;
        let status = |rsa, is_used, is_usable, unlisted_since| match (is_used, is_usable) {
            (false, _) => GuardInfo::new(rsa, GuardState::NeverConnected, None),
            (true, false) => GuardInfo::new(rsa, GuardState::Unusable, unlisted_since),
            (true, true) => statuses.of_used(rsa),
        };
        if let Some(bridges) = self.0.bridges.all() {
            let of_bridge = |bridge: &BridgeStatus| {
                Some(status(bridge.rsa()?, bridge.descriptor.is_some(), bridge.is_allowed, None))
            };
            return bridges.iter().filter_map(of_bridge).collect();
        }
        let mut selection = self.selection();
        self.apply_rules(&mut selection);
        let of_guard = |guard: storage::Sampled| {
            let is_usable = guard.unlisted_since.is_none() && selection.allows(&guard.rsa);
            status(guard.rsa, guard.is_confirmed, is_usable, guard.unlisted_since)
        };
        self.0.storage.sample_in_use().into_iter().map(of_guard).collect()
    }

    /// Forgets which guards have failed. Call it when the fault has turned out to be ours.
    pub fn retry_all(&self) {
        {
            let mut outage = self.outage();
            outage.has_new_failures = false;
            outage.retried_at = Some(Instant::now());
        }
        self.0.algorithm.mark_all_guards_retriable();
        self.0.bridges.retry_all();
    }

    /// Writes the guards and the bridges to disk.
    pub fn save(&self) -> Result<(), GuardsError> {
        self.store(&self.selection());
        self.0.storage.flush().and(self.0.bridges.save(self.0.clock.now()))
    }

    /// Counts what became of a circuit through `guard`, and warns if too many have failed.
    pub fn count_circuit(&self, view: &View, guard: &RelayIdentity, outcome: CircuitOutcome) {
        self.0.path_bias.count(guard.rsa, outcome, view.params());
    }

    /// Writes those counts to disk.
    pub(crate) fn save_circuit_counts(&self) -> Result<(), GuardsError> {
        self.store(&self.selection());
        self.0.path_bias.save(&self.identities())
    }

    /// Records whether a guard or a bridge gave useful directory information.
    pub fn note_directory_result(&self, guard: &RelayIdentity, useful: bool) {
        if self.0.bridges.are_in_use() {
            return self.0.bridges.note_directory_result(guard.rsa, useful);
        }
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

    /// The bridges in the order of our preference, if they are in use.
    pub fn bridges(&self) -> Option<Vec<BridgeStatus>> {
        self.0.bridges.all()
    }

    /// The bridge in use whose line has this address.
    pub fn bridge_at(&self, address: SocketAddr) -> Option<BridgeStatus> {
        self.0.bridges.at(address)
    }

    /// Signals whenever a bridge may have become usable or unusable, or the rules have changed.
    pub fn bridge_changes(&self) -> watch::Receiver<()> {
        self.0.bridges.changed.subscribe()
    }

    /// Takes in the descriptor that the bridge at `address` sent, on a link to `proven`. Returns it
    /// if it is news.
    pub fn receive_bridge_descriptor(
        &self,
        address: SocketAddr,
        proven: &RelayIdentity,
        body: &[u8],
    ) -> Result<Option<Arc<BridgeDescriptor>>, BridgeDescriptorError> {
        let text = str::from_utf8(body).map_err(|_| BridgeDescriptorError::Malformed)?;
        let descriptor = BridgeDescriptor::verify(text)?;
        let news = self.0.bridges.receive(address, proven, descriptor, self.0.clock.now())?;
        // Only now may it turn out that the bridge is excluded.
        self.apply_rules(&mut self.selection());
        Ok(news)
    }

    /// Notes that the bridge at `address` has been reached.
    pub fn note_bridge_up(&self, address: SocketAddr) {
        self.0.bridges.note_up(address);
        if let Some(rsa) = self.bridge_at(address).and_then(|bridge| bridge.rsa()) {
            self.0.statuses.note_up(rsa);
        }
    }

    /// Notes that a try which `began` at that time did not reach the bridge at `address`, or got no
    /// valid descriptor from a bridge that has yet to give one.
    pub fn note_bridge_down(&self, address: SocketAddr, began: Instant) {
        self.0.bridges.note_down(address, began);
        let down = self.bridge_at(address).filter(|bridge| bridge.is_down);
        if let Some(rsa) = down.and_then(|bridge| bridge.rsa()) {
            self.0.statuses.note_down(rsa, self.0.clock.now());
        }
    }

    /// Lets other bridges take the place of the one at `address`, until it has been reached.
    pub fn pass_over_bridge(&self, address: SocketAddr, began: Instant) {
        self.0.bridges.note_down(address, began);
    }

    /// Whether the bridges have been given another try since `time`, as when an outage of ours ends.
    pub fn were_bridges_retried_since(&self, time: Instant) -> bool {
        self.0.bridges.were_retried_since(time)
    }

    /// Passes the algorithm's state to the storage, and reports the guards that came or went. The
    /// caller shows that it holds the lock.
    fn store(&self, _locked: &Selection) {
        // The storage keeps it in memory, which cannot fail.
        if self.0.algorithm.store_persistent_state().is_ok() {
            self.0.statuses.note_all(&self.identities());
        }
    }

    /// Passes the storage's state to the algorithm, and takes back what that makes of it.
    fn reload(&self, locked: &Selection) {
        if let Err(error) = self.0.algorithm.reload_persistent_state() {
            tracing::warn!("Cannot change the guards: {error}.");
        }
        self.store(locked);
    }

    /// The RSA identities of all guards and bridges, whether or not they are in use.
    fn identities(&self) -> Vec<[u8; 20]> {
        [self.0.storage.sampled(), self.0.bridges.identities()].concat()
    }

    fn selection(&self) -> MutexGuard<'_, Selection> {
        lock(&self.0.selection)
    }

    fn outage(&self) -> MutexGuard<'_, Outage> {
        lock(&self.0.outage)
    }
}
