//! Hosts an onion service (rend-spec-v3).
//!
//! `introduction` keeps introduction points open, `publish` lists them with the directories,
//! `admission` checks each request that comes through them, `rendezvous` goes to meet the client,
//! and `backend` joins its streams to the local server. `passes` issues Onion Passes.

mod admission;
mod backend;
mod introduction;
mod keys;
mod passes;
mod publish;
mod rendezvous;

use std::path::PathBuf;
use std::sync::Arc;

use tearless_net::Network;
use tearless_proto::onion::{Defences, RateLimit};
use tokio::sync::watch;

use admission::Admission;
pub use admission::LaunchRate;
#[doc(hidden)]
pub use admission::inbox::{Inbox, Lane};
pub use backend::Backend;
pub use passes::store::StoreError;
pub use passes::{Earning, GrantError, PassConfig, PassEvent, Passes};
pub use tearless_dir::key_file::KeyError;

/// One service's part of the torrc.
#[derive(Clone, Debug)]
pub struct Config {
    /// Holds its keys, in tor's files. It must exist.
    pub directory: Option<PathBuf>,
    /// Whether the directory's group may read the `hostname` file.
    pub group_readable: bool,
    /// The ports that it offers. A stream to a port that is listed twice picks at random.
    pub ports: Vec<(u16, Backend)>,
    /// How many introduction points it keeps.
    pub introduction_points: usize,
    /// The streams that one circuit may have open.
    pub max_streams: Option<usize>,
    /// Whether one more than that ends the circuit, or is only refused.
    pub max_streams_close_circuit: bool,
    /// Whether backends are told each stream's circuit, in a HAProxy line.
    pub export_circuit_id: bool,
    /// The limit that introduction points are asked to keep to.
    pub introduction_limit: Option<RateLimit>,
    /// If set, proofs of work have priority, and rendezvous circuits are launched at this rate.
    pub proof_of_work: Option<LaunchRate>,
    /// If set, Onion Passes are issued and accepted.
    pub passes: Option<PassConfig>,
    /// The most threads that check requests.
    pub threads: usize,
}

impl Config {
    /// tor's defaults, on one thread.
    pub fn new(directory: PathBuf, ports: Vec<(u16, Backend)>) -> Self {
        Self {
            directory: Some(directory),
            group_readable: false,
            ports,
            introduction_points: 3,
            max_streams: None,
            max_streams_close_circuit: false,
            export_circuit_id: false,
            introduction_limit: None,
            proof_of_work: None,
            passes: None,
            threads: 1,
        }
    }
}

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
}

/// A service whose keys are loaded.
pub struct Service(Arc<Running>);

/// What the tasks of a running service share.
struct Running {
    config: Config,
    identity: keys::Identity,
    network: Network,
    admission: Arc<Admission>,
    passes: Option<Passes>,
    /// What the descriptors should say of both.
    defences: watch::Sender<Defences>,
    ports: backend::Ports,
}

impl Service {
    /// Loads the service's keys, or makes them if its directory has never held any.
    pub fn open(config: Config, network: Network) -> Result<Self, OpenError> {
        let directory = config.directory.clone().unwrap_or_default();
        let identity = keys::Identity::load_or_create(&directory, config.group_readable)?;
        let (defences, clock) = (watch::Sender::default(), network.config().host.clock);
        let open =
            |passes| Passes::open(&directory, identity.address, passes, defences.clone(), clock);
        let passes = config.passes.clone().map(open).transpose()?;
        let store = passes.as_ref().map(Passes::store);
        let admission = Admission::new(
            config.proof_of_work,
            store,
            network.config().post_quantum,
            config.threads.max(1),
            clock,
        );
        let ports = backend::Ports::new(&config.ports);
        Ok(Self(Arc::new(Running {
            config,
            identity,
            network,
            admission,
            passes,
            defences,
            ports,
        })))
    }

    /// Its passes, if it has them on.
    pub fn passes(&self) -> Option<Passes> {
        self.0.passes.clone()
    }

    /// Hosts the service. Never returns.
    pub async fn run(self) {
        let Self(service) = self;
        let (listing, listed) = watch::channel(None);
        let meet = |request, launch| {
            tokio::spawn(rendezvous::meet(service.clone(), request, launch));
        };
        let rotate = async {
            if let Some(passes) = &service.passes {
                passes.keep_rotating().await;
            }
        };
        tokio::join!(
            admission::keep_launching(&service.admission, &service.defences, &service, meet),
            rotate,
            introduction::keep_open(&service, listing),
            publish::keep_published(&service, listed),
            service.ports.keep_resolved(),
        );
    }
}

/// Names the service in the log. Its directory does that without giving its address away.
impl std::fmt::Display for Running {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "The onion service in {:?}", self.config.directory.clone().unwrap_or_default())
    }
}
