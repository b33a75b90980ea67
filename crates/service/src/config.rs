//! A service's settings, and why they may be refused.

use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use tearless_dir::key_file::KeyError;
use tearless_proto::onion::{ClientPublicKey, Descriptor, RateLimit};
use tor_hscrypto::pk::HsId;

use crate::admission::LaunchRate;
use crate::backend::Backend;
use crate::cluster::store::Cluster;
use crate::passes::PassConfig;
use crate::passes::store::{self, StoreError};
use crate::replay::point_file;

/// One service's part of the torrc.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Holds its keys, in tor's files. It must exist. An ephemeral service has none.
    pub directory: Option<PathBuf>,
    /// Takes its pass keys and introduction points in place of `directory`. It must exist.
    pub state_directory: Option<PathBuf>,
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
    /// Whether a request for a port that is not listed is only refused, or ends the circuit.
    pub allow_unknown_ports: bool,
    /// Whether backends are told each stream's circuit, in a HAProxy line.
    pub export_circuit_id: bool,
    /// The limit that introduction points are asked to keep to.
    pub introduction_limit: Option<RateLimit>,
    /// If set, proofs of work have priority, and rendezvous circuits are launched at most at this
    /// rate.
    pub proof_of_work: Option<LaunchRate>,
    /// If set, Onion Passes are issued and accepted.
    pub passes: Option<PassConfig>,
    /// If set, only these can find the service. An empty list shuts everyone out.
    pub authorized_clients: Option<Vec<ClientPublicKey>>,
    /// The clients that the other members of its cluster are told to shut out, the latest first.
    pub revoked_clients: Vec<ClientPublicKey>,
    /// The Onionbalance addresses whose visitors it takes too.
    pub frontends: Vec<HsId>,
    /// If set, it serves its address together with the other machines that use this store.
    pub cluster: Option<Cluster>,
    /// The most threads that check requests.
    pub threads: usize,
}

impl Config {
    /// The defaults, on one thread. They are tor's, except that proofs of work count.
    pub fn new(directory: PathBuf, ports: Vec<(u16, Backend)>) -> Self {
        Self {
            directory: Some(directory),
            state_directory: None,
            group_readable: false,
            ports,
            introduction_points: 3,
            max_streams: None,
            max_streams_close_circuit: false,
            allow_unknown_ports: false,
            export_circuit_id: false,
            introduction_limit: None,
            proof_of_work: Some(LaunchRate::default()),
            passes: None,
            authorized_clients: None,
            revoked_clients: Vec::new(),
            frontends: Vec::new(),
            cluster: None,
            threads: 1,
        }
    }

    /// The directory under which its pass keys and spent passes are kept.
    pub(crate) fn home_of_passes(&self) -> Option<&Path> {
        self.home_of(store::DIRECTORY)
    }

    /// The directory under which its introduction points are kept.
    pub(crate) fn home_of_introduction_points(&self) -> Option<&Path> {
        self.home_of(point_file::DIRECTORY)
    }

    /// State that lies beside the keys stays in use for as long as it can be written. It is never
    /// copied: a copy and its original would each accept what the other has recorded as spent.
    fn home_of(&self, name: &str) -> Option<&Path> {
        let directory = self.directory.as_deref()?;
        let stays = || access(directory.join(name), Access::WRITE_OK).is_ok();
        Some(self.state_directory.as_deref().filter(|_| !stays()).unwrap_or(directory))
    }

    /// Whether the pass keys beside its identity are about to be passed over for the first time.
    pub(crate) fn leaves_pass_keys_behind(&self) -> bool {
        let holds_some = |home: &Path| home.join(store::DIRECTORY).exists();
        self.directory.as_deref().is_some_and(holds_some)
            && !self.home_of_passes().is_some_and(holds_some)
    }

    /// Fails if its authorised clients do not fit in a descriptor.
    pub(crate) fn check_room_for_clients(&self) -> Result<(), OpenError> {
        let room = Descriptor::room_for_clients(self.introduction_points);
        let mut clients: Vec<_> = self.authorized_clients.iter().flatten().collect();
        clients.sort_unstable();
        clients.dedup();
        if clients.len() > room { Err(OpenError::TooManyClients(room)) } else { Ok(()) }
    }
}

/// Why a service cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// Its identity is unusable.
    #[error(transparent)]
    Identity(#[from] KeyError),
    /// Its pass keys cannot be loaded.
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
