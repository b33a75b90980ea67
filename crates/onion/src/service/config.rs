//! A service's settings, whose defaults turn every defence on.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tearless_pass::Policy;
use tearless_proto::onion::{ClientPublicKey, Descriptor, MAX_EFFORT, RateLimit};
use tearless_service::{Backend, Cluster, Earning, LaunchRate, PassConfig};
use tor_hscrypto::pk::HsId;

use super::marks;
use crate::cluster::{ClusterStore, CurrentStore};
use crate::config::first_false;
use crate::keys::IdentityKey;

/// The most that clients accept in a descriptor.
const MAX_INTRODUCTION_POINTS: usize = 20;

/// Where a service's identity key is.
#[derive(Clone, Debug, PartialEq)]
pub enum Identity {
    /// In this directory, in the files of tor's `HiddenServiceDir`. If it has never held a key, one is
    /// made. Pass keys and the record of spent passes are kept there too, unless it is on a
    /// read-only mount: they then go [in the instance's data directory](marks::state_directory).
    Directory(PathBuf),
    /// Only in memory. Nothing is written to disk, so passes are good only until the service stops.
    Ephemeral(IdentityKey),
}

/// The settings of an onion service.
///
/// By default it [accepts](crate::Service::accept) streams to port 80, gives priority to proofs of work,
/// and sells passes for work. It offers the post-quantum upgrade unless its instance turns that off.
///
/// ```
/// use tearless_onion::ServiceConfig;
/// use tearless_onion::service::Backend;
///
/// let mut config = ServiceConfig::new("/var/lib/my-app/site");
/// config.ports.push((22, Backend::Tcp(([127, 0, 0, 1], 22).into())));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ServiceConfig {
    /// Its key, which is its address. It cannot change while the service runs.
    pub identity: Identity,
    /// Whether the directory's group may read the `hostname` file in it.
    pub group_readable: bool,
    /// Each port that visitors may ask for, and where its streams go. If a port is listed twice, each
    /// stream picks at random.
    pub ports: Vec<(u16, Backend)>,
    /// How many introduction points its descriptor lists, from 1 to 20.
    pub introduction_points: usize,
    /// The most streams that one circuit may have open.
    pub max_streams: Option<usize>,
    /// Whether a stream beyond that ends the circuit, instead of being refused.
    pub max_streams_close_circuit: bool,
    /// Whether a request for an unlisted port is only refused. Otherwise it ends the circuit, so that
    /// a scanner needs a new admission for each port.
    pub allow_unknown_ports: bool,
    /// Whether a backend that is a socket is told each stream's circuit, in a HAProxy PROXY line.
    pub export_circuit_id: bool,
    /// A fixed rate beyond which introduction points refuse requests, even those with work or a pass.
    /// Without one, the service asks for a limit only while its own link is full.
    pub introduction_limit: Option<RateLimit>,
    /// Gives priority to requests with a proof of work, and caps the rate of rendezvous circuits.
    pub proof_of_work: Option<LaunchRate>,
    /// How passes are issued. With `None`, they are neither issued nor accepted.
    pub passes: Option<PassConfig>,
    /// The only clients that can find the service, if it is private. An empty list shuts everyone out.
    pub authorized_clients: Option<Vec<ClientPublicKey>>,
    /// The clients that it has revoked, the latest first. The other machines of its cluster are told
    /// of the first 128. This shuts nobody out by itself: leave them out of the list above too.
    pub revoked_clients: Vec<ClientPublicKey>,
    /// The Onionbalance addresses for which it is an instance.
    pub frontends: Vec<HsId>,
    /// The store in which it meets the other machines that serve its address. A running service can
    /// move to another store, but cannot join or leave a [cluster](crate::cluster). An instance for
    /// Onionbalance can have none.
    pub cluster: Option<ClusterStore>,
}

impl ServiceConfig {
    /// The defaults for a service whose keys are in `directory`, which is created if its parent exists.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self::of(Identity::Directory(directory.into()))
    }

    /// The defaults for a service that writes nothing to disk.
    pub fn ephemeral(key: IdentityKey) -> Self {
        Self::of(Identity::Ephemeral(key))
    }

    fn of(identity: Identity) -> Self {
        let tors = tearless_service::Config::new(PathBuf::new(), Vec::new());
        Self {
            identity,
            group_readable: tors.group_readable,
            ports: vec![(80, Backend::Accept)],
            introduction_points: tors.introduction_points,
            max_streams: tors.max_streams,
            max_streams_close_circuit: tors.max_streams_close_circuit,
            allow_unknown_ports: tors.allow_unknown_ports,
            export_circuit_id: tors.export_circuit_id,
            introduction_limit: tors.introduction_limit,
            proof_of_work: Some(LaunchRate::default()),
            passes: Some(PassConfig::new(Earning::Work)),
            authorized_clients: None,
            revoked_clients: Vec::new(),
            frontends: Vec::new(),
            cluster: None,
        }
    }

    /// Gives passes only to the visitors that the program [chooses](crate::Circuit::grant_passes),
    /// instead of to anyone who works for them.
    #[must_use]
    pub fn granting_passes(mut self) -> Self {
        let passes = self.passes.get_or_insert(PassConfig::new(Earning::Application));
        passes.earning = Earning::Application;
        self
    }

    /// The directory of its keys, unless it is ephemeral.
    pub fn directory(&self) -> Option<&Path> {
        match &self.identity {
            Identity::Directory(directory) => Some(directory),
            Identity::Ephemeral(_) => None,
        }
    }

    /// Its address, if it has a usable key already.
    pub(crate) fn address(&self) -> Option<HsId> {
        match &self.identity {
            Identity::Directory(directory) => marks::address_in(directory),
            Identity::Ephemeral(key) => Some(key.address()),
        }
    }

    /// The first field whose value cannot work.
    pub(super) fn field_out_of_range(&self) -> Option<&'static str> {
        let is_usable = |passes: &PassConfig| {
            let periods = Policy::MIN_PERIOD..=Policy::MAX_PERIOD;
            passes.price <= MAX_EFFORT
                && passes.per_circuit > 0
                && passes.per_hour > 0
                && periods.contains(&passes.rotation.period)
                && (1..=Policy::MAX_ISSUED).contains(&passes.rotation.max_issued)
        };
        first_false([
            ("ports", self.ports.iter().all(|(port, _)| *port != 0)),
            (
                "introduction_points",
                (1..=MAX_INTRODUCTION_POINTS).contains(&self.introduction_points),
            ),
            ("max_streams", self.max_streams.is_none_or(|most| (1..=0xffff).contains(&most))),
            ("passes", self.passes.as_ref().is_none_or(is_usable)),
            ("cluster", self.cluster.is_none() || self.frontends.is_empty()),
        ])
    }

    pub(super) fn for_service(
        &self,
        threads: usize,
        store: Option<&Arc<CurrentStore>>,
    ) -> tearless_service::Config {
        tearless_service::Config {
            directory: self.directory().map(Path::to_owned),
            state_directory: None,
            group_readable: self.group_readable,
            ports: self.ports.clone(),
            introduction_points: self.introduction_points,
            max_streams: self.max_streams,
            max_streams_close_circuit: self.max_streams_close_circuit,
            allow_unknown_ports: self.allow_unknown_ports,
            export_circuit_id: self.export_circuit_id,
            introduction_limit: self.introduction_limit,
            proof_of_work: self.proof_of_work,
            passes: self.passes.clone(),
            authorized_clients: self.authorized_clients.clone(),
            revoked_clients: self.revoked_clients.clone(),
            frontends: self.frontends.clone(),
            cluster: store.map(|store| Cluster(store.clone())),
            threads,
        }
    }
}

/// How many authorised clients fit in a descriptor that lists this many introduction points.
pub fn room_for_clients(introduction_points: usize) -> usize {
    Descriptor::room_for_clients(introduction_points)
}
