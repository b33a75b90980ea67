//! Hosts an onion service (<https://spec.torproject.org/rend-spec/>).
//!
//! `hosting` runs the tasks. `introduction` keeps introduction points open, and `publish` lists
//! them with the directories. `admission` checks each request that comes through them, asking
//! `replay` whether any part of it has been used before. `rendezvous` goes to meet the client,
//! `visit` takes its streams, and `backend` joins them to the local server or they wait in
//! `accept`. `passes` issues Onion Passes. `cluster` and `membership` share the address with
//! other machines.

mod accept;
mod admission;
mod backend;
mod cluster;
mod config;
mod draft;
#[cfg(test)]
mod fuzz;
mod hosting;
mod introduction;
mod kem_keys;
mod keys;
mod limit;
mod membership;
mod passes;
mod publish;
mod rendezvous;
mod replay;
mod running;
mod setup;
mod status;
mod term;
mod timings;
mod visit;
mod withdrawal;

use std::sync::Arc;
use std::time::Duration;

use tearless_circuits::Network;
use tokio::sync::watch;
use tor_hscrypto::pk::HsId;

pub use accept::Incoming;
#[cfg(feature = "back-doors")]
pub use admission::bare::BareAdmission;
#[cfg(feature = "back-doors")]
pub use admission::inbox::{Inbox, Lane};
pub use admission::{LaneCounts, LaunchRate, Requests};
pub use backend::Backend;
pub use cluster::status::{ClusterStatus, MemberHealth, MemberStatus};
pub use cluster::store::{
    Added, Cluster, Exchanged, MAX_MEMBERS, MAX_RECORD_LEN, Store, StoreFailure, StoreName,
};
pub use config::{Config, OpenError};
pub use keys::{DelegateError, Delegation, Term, TermStage, is_read_only, state_name};
pub use limit::{Limit, LimitKind};
pub use passes::store::StoreError;
pub use passes::{Earning, GrantError, Issuing, PassConfig, Passes};
use running::Running;
use setup::Setup;
pub use status::{Count, Status, Streams};
pub use tearless_dir::key_file::KeyError;
pub use timings::Timings;

/// How long a drain allows for requests that were on their way when the introduction points closed.
const LAST_REQUESTS_TIME: Duration = Duration::from_millis(250);

/// A handle on a service whose keys are loaded.
#[derive(Clone)]
pub struct Service(Arc<Running>);

impl Service {
    /// Loads the service's keys, or makes them if its directory has never held any.
    pub fn open(config: Config, network: Network) -> Result<Self, OpenError> {
        let directory = config.directory.as_ref().ok_or(OpenError::NoKey)?;
        let identity = keys::Identity::load_or_create(directory, config.group_readable)?;
        Self::new(identity, config, network)
    }

    /// Fails where [`Self::open`] would for `config` and the files that are there, and changes
    /// nothing. Returns the address, unless a key is yet to be made.
    pub fn check(config: &Config) -> Result<Option<HsId>, OpenError> {
        config.check_room_for_clients()?;
        let Some(directory) = &config.directory else { return Ok(None) };
        let address = keys::Identity::check(directory)?;
        if let (Some(passes), Some(home)) = (&config.passes, config.home_of_passes()) {
            let service = tearless_pass::ServiceId(address.map_or([0; 32], |it| *it.as_ref()));
            passes::store::PassStore::check(home, service, passes.rotation)?;
        }
        Ok(address)
    }

    /// A service with this expanded Ed25519 key, which writes nothing to disk.
    pub fn ephemeral(key: &[u8; 64], config: Config, network: Network) -> Result<Self, OpenError> {
        let identity = keys::Identity::from_secret(key).ok_or(OpenError::NoKey)?;
        Self::new(identity, Config { directory: None, ..config }, network)
    }

    fn new(identity: keys::Identity, config: Config, network: Network) -> Result<Self, OpenError> {
        network.note_service();
        let defences = watch::Sender::default();
        let setup = Setup::new(config, None, &identity, &network, &defences)?;
        Ok(Self(Arc::new(Running::new(identity, network, setup, defences))))
    }

    /// Applies all of `config` but its directory and its cluster, or on an error nothing. Open
    /// circuits stay, and their new streams follow the new ports and limits. A renewed delegation is
    /// taken up too.
    pub fn reconfigure(&self, config: Config) -> Result<(), OpenError> {
        let Running { identity, network, defences, .. } = &*self.0;
        let old = self.0.setup();
        let config = Config {
            directory: old.config.directory.clone(),
            state_directory: old.config.state_directory.clone(),
            cluster: old.config.cluster.clone(),
            ..config
        };
        if let Some(directory) = &config.directory
            && let Err(error) = identity.renew(directory)
        {
            // This must not hold up the rest, which may shut a client out.
            tracing::warn!("{} keeps its old delegation. {error}", self.0);
        }
        if config == old.config {
            return Ok(());
        }
        if let Some(directory) = &config.directory
            && config.group_readable != old.config.group_readable
        {
            keys::Identity::load_or_create(directory, config.group_readable)?;
        }
        let new = Setup::new(config, Some(&old), identity, network, defences)?;
        self.0.setup.send_replace(new.into());
        Ok(())
    }

    /// Changes [`Config::threads`] alone.
    pub fn set_threads(&self, threads: usize) {
        self.0.setup().admission.set_max_threads(threads);
    }

    /// Its address.
    pub fn address(&self) -> HsId {
        self.0.identity.address
    }

    /// The text of the descriptor that visitors fetch now, once it has made one.
    pub fn descriptor(&self) -> Option<String> {
        let now = self.0.network.directory().usable_view()?.time_period();
        let draft = {
            let descriptors = tearless_host::lock(&self.0.descriptors);
            descriptors.iter().find(|(period, _)| *period == now)?.1.clone()
        };
        draft.encode(self.0.network.now()).ok()
    }

    /// Its passes, if it has them on.
    pub fn passes(&self) -> Option<Passes> {
        self.0.setup().passes().cloned()
    }

    /// How it is doing.
    pub fn status(&self) -> Status {
        let mut status = self.0.health.status(&self.0.setup(), &self.0.defences.borrow());
        status.streams.waiting = self.0.accept_queue.len();
        status.limit = self.0.limit();
        status.delegation = term::of(&self.0);
        status.is_draining = self.0.withdrawal.is_draining();
        status
    }

    /// Whether it is private, and authorises no client.
    pub fn admits_nobody(&self) -> bool {
        self.0.setup().config.authorized_clients.as_ref().is_some_and(Vec::is_empty)
    }

    /// Ends once anything that bears on the service's health has changed since this call: all of
    /// [`Status`] but its limit, its passes, its timings and its running totals of traffic, junk and
    /// open streams. Only one task may wait.
    pub fn status_changed(&self) -> impl Future<Output = ()> {
        let mut setups = self.0.setup.subscribe();
        let mut defences = self.0.defences.subscribe();
        let setup = self.0.setup();
        async move {
            tokio::select! {
                _ = setups.changed() => {}
                _ = defences.changed() => {}
                () = self.0.health.changed.notified() => {}
                () = setup.ports.changed.notified() => {}
                () = setup.admission.launched_or_lost() => {}
            }
        }
    }

    /// Grants the next request for a port whose backend is [`Backend::Accept`]. None is lost if the
    /// future is dropped.
    pub async fn accept(&self) -> Incoming {
        loop {
            let incoming = self.0.accept_queue.next().await;
            if incoming.stream.accept() {
                return incoming;
            }
            self.0.count_loss(status::Loss::Unaccepted);
        }
    }

    /// Tries its backends, or only those that have failed or are new, so that its status is up to
    /// date.
    pub async fn check_backends(&self, only_failed: bool) {
        self.0.setup().ports.check(&self.0.network.config().host, only_failed).await;
    }

    /// Whether it is running, and takes new streams.
    pub fn is_hosted(&self) -> bool {
        *self.0.is_hosted.borrow()
    }

    /// Refuses new streams from now on, and closes each visitor's circuit once its streams have
    /// ended. Dropping [`Self::run`] does that too, but an aborted task is not dropped at once.
    pub fn stop_hosting(&self) {
        self.0.is_hosted.send_replace(false);
    }

    /// Withdraws its introduction points for good, and returns once the visitors who have come
    /// through them have no stream left, and have received all that they were sent.
    pub async fn drain(&self) {
        let withdrawal = &self.0.withdrawal;
        withdrawal.begin_drain();
        self.0.health.changed.notify_one();
        loop {
            withdrawal.released().await;
            tokio::time::sleep(LAST_REQUESTS_TIME).await;
            let has_requests = self.is_hosted() && self.0.setup().admission.queued() > 0;
            if !has_requests && !withdrawal.is_held() {
                return;
            }
        }
    }

    /// Ends its visitors' circuits, with their streams, and those that are being built. Returns how
    /// many were open. Whoever may visit can come back at once.
    pub fn disconnect_visitors(&self) -> usize {
        let open = self.status().open_circuits;
        self.0.disconnections.send_replace(());
        open
    }

    /// Hosts the service. Never returns. Dropping it leaves only the streams that are open.
    pub async fn run(self) {
        hosting::run(&self.0).await;
    }
}
