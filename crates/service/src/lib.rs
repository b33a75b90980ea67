//! Hosts an onion service (rend-spec-v3).
//!
//! `introduction` keeps introduction points open, `publish` lists them with the directories,
//! `admission` checks each request that comes through them, `rendezvous` goes to meet the client,
//! and `backend` joins its streams to the local server.

mod admission;
mod backend;
mod introduction;
mod keys;
mod publish;
mod rendezvous;

use std::path::PathBuf;
use std::sync::Arc;

use tearless_net::Network;
use tokio::sync::watch;

pub use backend::Backend;
pub use tearless_dir::key_file::KeyError;

/// One service's part of the torrc.
#[derive(Clone, Debug)]
pub struct Config {
    /// Holds its keys, in tor's files. It must exist.
    pub directory: PathBuf,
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
}

/// A service whose keys are loaded.
pub struct Service {
    config: Config,
    identity: keys::Identity,
}

/// What the tasks of a running service share.
struct Running {
    config: Config,
    identity: keys::Identity,
    network: Network,
    admission: admission::Admission,
    ports: backend::Ports,
}

impl Service {
    /// Loads the service's keys, or makes them if its directory has never held any.
    pub fn open(config: Config) -> Result<Self, KeyError> {
        let identity = keys::Identity::load_or_create(&config.directory, config.group_readable)?;
        Ok(Self { config, identity })
    }

    /// Hosts the service on `network`. Never returns.
    pub async fn run(self, network: Network) {
        let Self { config, identity } = self;
        let (admission, ports) = (Default::default(), backend::Ports::new(&config.ports));
        let service = Arc::new(Running { config, identity, network, admission, ports });
        let (listing, listed) = watch::channel(None);
        tokio::join!(
            introduction::keep_open(&service, listing),
            publish::keep_published(&service, listed),
            service.ports.keep_resolved(),
        );
    }
}

/// Names the service in the log. Its directory does that without giving its address away.
impl std::fmt::Display for Running {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "The onion service in {:?}", self.config.directory)
    }
}
