//! Hosts an onion service (rend-spec-v3).
//!
//! `introduction` keeps introduction points open, `publish` lists them with the directories,
//! `admission` checks each request that comes through them, `rendezvous` goes to meet the client,
//! `visit` takes its streams, and `backend` joins them to the local server.
//! `passes` issues Onion Passes.

mod admission;
mod backend;
mod config;
#[cfg(test)]
mod fuzz;
mod introduction;
mod kem_keys;
mod keys;
mod passes;
mod publish;
mod rendezvous;
mod setup;
mod status;
mod visit;

use std::sync::Arc;

use tearless_channel::events::{EventKind, ServiceStep};
use tearless_circuits::Network;
use tearless_proto::onion::Defences;
use tokio::sync::watch;
use tor_hscrypto::pk::HsId;

pub use admission::LaunchRate;
#[doc(hidden)]
pub use admission::inbox::{Inbox, Lane};
pub use backend::Backend;
pub use config::Config;
pub use passes::store::StoreError;
pub use passes::{Earning, GrantError, PassConfig, PassEvent, Passes};
use setup::Setup;
pub use status::{Count, LaneCounts, Requests, Status};
pub use tearless_dir::key_file::KeyError;
pub use visit::Streams;

/// Why a service cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// Its identity is unusable.
    #[error(transparent)]
    Identity(#[from] KeyError),
    /// Its pass keys are.
    #[error(transparent)]
    Passes(#[from] StoreError),
    /// The key that it was given is degenerate, or it has neither a key nor a directory.
    #[error("the service has no usable key")]
    NoKey,
    /// Its descriptor would be longer than directories accept.
    #[error(
        "an onion service's descriptor has room for {0} authorised clients beside its \
         introduction points; remove some, or split them over two services"
    )]
    TooManyClients(usize),
}

/// A handle on a service whose keys are loaded.
#[derive(Clone)]
pub struct Service(Arc<Running>);

/// What the tasks of a running service share.
struct Running {
    identity: keys::Identity,
    kem_keys: kem_keys::KemKeys,
    network: Network,
    setup: watch::Sender<Arc<Setup>>,
    /// What the descriptors should say of proofs of work and passes.
    defences: watch::Sender<Defences>,
    health: status::Health,
    introduction_paths: introduction::allowance::Allowance,
    is_hosted: watch::Sender<bool>,
    /// Each change ends every visit that has begun.
    disconnections: watch::Sender<()>,
}

impl Service {
    /// Loads the service's keys, or makes them if its directory has never held any.
    pub fn open(config: Config, network: Network) -> Result<Self, OpenError> {
        let directory = config.directory.as_ref().ok_or(OpenError::NoKey)?;
        let identity = keys::Identity::load_or_create(directory, config.group_readable)?;
        Self::new(identity, config, network)
    }

    /// A service with this expanded Ed25519 key, which writes nothing to disk.
    pub fn ephemeral(key: &[u8; 64], config: Config, network: Network) -> Result<Self, OpenError> {
        let identity = keys::Identity::from_secret(key).ok_or(OpenError::NoKey)?;
        Self::new(identity, Config { directory: None, ..config }, network)
    }

    fn new(identity: keys::Identity, config: Config, network: Network) -> Result<Self, OpenError> {
        network.note_service();
        let defences = watch::Sender::default();
        let setup = Setup::new(config, None, identity.address, &network, &defences)?;
        Ok(Self(Arc::new(Running {
            identity,
            kem_keys: Default::default(),
            network,
            setup: watch::Sender::new(setup.into()),
            defences,
            health: Default::default(),
            introduction_paths: Default::default(),
            is_hosted: watch::Sender::new(false),
            disconnections: watch::Sender::new(()),
        })))
    }

    /// Applies all of `config` but its directory, or on an error nothing. Open circuits stay, and
    /// their new streams follow the new ports and limits.
    pub fn reconfigure(&self, config: Config) -> Result<(), OpenError> {
        let Running { identity, network, defences, .. } = &*self.0;
        let old = self.0.setup();
        let config = Config { directory: old.config.directory.clone(), ..config };
        if config == old.config {
            return Ok(());
        }
        if let Some(directory) = &config.directory
            && config.group_readable != old.config.group_readable
        {
            keys::Identity::load_or_create(directory, config.group_readable)?;
        }
        let new = Setup::new(config, Some(&old), identity.address, network, defences)?;
        self.0.setup.send_replace(new.into());
        Ok(())
    }

    /// Its address.
    pub fn address(&self) -> HsId {
        self.0.identity.address
    }

    /// Its passes, if it has them on.
    pub fn passes(&self) -> Option<Passes> {
        self.0.setup().passes().cloned()
    }

    /// How it is doing.
    pub fn status(&self) -> Status {
        self.0.health.status(&self.0.setup(), &self.0.defences.borrow())
    }

    /// Tries its backends, or only those that have failed, so that its status is up to date.
    pub async fn check_backends(&self, only_failed: bool) {
        self.0.setup().ports.check(&self.0, only_failed).await;
    }

    /// Whether it is running, and takes new streams.
    pub fn is_hosted(&self) -> bool {
        *self.0.is_hosted.borrow()
    }

    /// Refuses new streams from now on, and closes each visitor's circuit once its streams have ended.
    /// Dropping [`Self::run`] does that too, but an aborted task is not dropped at once.
    pub fn stop_hosting(&self) {
        self.0.is_hosted.send_replace(false);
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
        let Self(service) = self;
        let _hosted = Hosted::begin(&service);
        let (listing, listed) = watch::channel(None);
        tokio::join!(
            service.follow_setup(),
            service.kem_keys.keep_erasing(),
            introduction::keep_open(&service, listing),
            publish::keep_published(&service, listed),
        );
    }
}

struct Hosted<'a>(&'a Running);

impl<'a> Hosted<'a> {
    fn begin(service: &'a Running) -> Self {
        service.is_hosted.send_replace(true);
        Self(service)
    }
}

impl Drop for Hosted<'_> {
    fn drop(&mut self) {
        self.0.is_hosted.send_replace(false);
        self.0.health.go_down();
        self.0.kem_keys.erase_all();
    }
}

impl Running {
    fn setup(&self) -> Arc<Setup> {
        self.setup.borrow().clone()
    }

    fn report(&self, step: ServiceStep) {
        self.network.events().emit(|| EventKind::Service(self.identity.address, step));
    }

    /// A service that has been removed must leave its files to any that takes its place.
    fn issues_passes(&self) -> bool {
        *self.is_hosted.borrow() && self.setup().passes().is_some()
    }
}

/// Names the service in the log. Its directory does that without giving its address away.
impl std::fmt::Display for Running {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.setup().config.directory {
            Some(directory) => write!(f, "The onion service in {directory:?}"),
            None => f.write_str("A controller's onion service"),
        }
    }
}
