//! An instance's settings, and the types of their values.

use std::path::PathBuf;
use std::time::Duration;

pub use tearless_channel::link::reach;
pub use tearless_circuits::{PostQuantum, bridges, dormancy};
pub use tearless_client::stream_rules;
use tearless_client::wallet::Storage;
use tearless_client::{PassConfig, Spending};
pub use tearless_dir::{
    AddressFamilies, Authorities, GeoIpFiles, GuardLimits, PathRules, RelaySet, RelaySetError,
    directory_server, is_internal,
};
pub use tearless_host::{Bandwidth, Host, OutboundAddresses};
pub use tearless_proto::RelayIdentity;
pub use tearless_proto::certified::MlDsaId;
pub use tearless_proto::link::PaddingLevel;

pub use crate::directory::DirectoryLock;
use crate::directory::StartError;

/// Longer times are of no use, and could overflow a clock.
const MAX_TIME: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// tor's ports of long sessions, such as SSH and chat, whose circuits need stable relays.
const LONG_LIVED_PORTS: [u16; 12] =
    [21, 22, 706, 1863, 5050, 5190, 5222, 5223, 6523, 6667, 6697, 8300];

/// The settings of an instance. Start from [`Config::new`], and change the fields that you need.
///
/// The fields from [`offline`](Self::offline) on can change while the instance runs, through
/// [`Tor::reconfigure`](crate::Tor::reconfigure).
///
/// ```
/// use tearless_onion::Config;
/// use tearless_onion::config::PostQuantum;
///
/// let mut config = Config::new("/var/lib/my-app/tor");
/// config.post_quantum = PostQuantum::Required;
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The network to join. Only its fallbacks can change while the instance runs.
    pub authorities: Authorities,
    /// Where the guards are kept. Use the same one at every start: each new directory draws new
    /// guards, and so is one more chance of a hostile one. It is created if its parent exists.
    pub data_directory: PathBuf,
    /// Where the network's directory is cached, if not in the data directory.
    pub cache_directory: Option<PathBuf>,
    /// The clock and the sockets. [`Host::bound_to`] chooses the address that relays are dialled from.
    pub host: Host,
    /// What is asked of clients, services and relays.
    pub post_quantum: PostQuantum,
    /// Whether hops to relays that offer the upgrade take it. With `None` they do only on a network
    /// whose authority's post-quantum key is pinned, since it shows a relay that we are not tor.
    pub post_quantum_relays: Option<bool>,
    /// Whether all of the directory is fetched and kept, as a [relay](crate::relay) needs.
    pub directory_cache: bool,
    /// Whether the services give up their anonymity, and go straight to their introduction and
    /// rendezvous points. Such an instance cannot connect to anything.
    pub single_onion: bool,

    /// Whether all links are closed, and none is dialled.
    pub offline: bool,
    /// Whether relays are dialled over IPv4, IPv6 or both.
    pub families: AddressFamilies,
    /// How links to guards are padded. Less padding applies only to new links.
    pub padding: PaddingLevel,
    /// The most that all links together may read, and the most that they may write.
    pub bandwidth: Option<Bandwidth>,
    /// The proxy and the transports through which first hops are dialled, and the addresses that may be.
    pub reach: reach::Reach,
    /// The bridges that take the place of guards. Their transports are in [`Self::reach`].
    pub bridges: bridges::Bridges,
    /// How many guards or bridges are used, and for how long.
    pub guard_limits: GuardLimits,
    /// When an idle instance stops using the network.
    pub dormancy: dormancy::Dormancy,
    /// How paths are chosen.
    pub path_rules: PathRules,
    /// Whether onion circuits have a second layer of vanguards, and both are kept on disk.
    pub full_vanguards: bool,
    /// Whether spare exit circuits include conflux legs. With `None` the consensus decides, as it
    /// does for tor. A guard can see any other choice.
    pub conflux: Option<bool>,
    /// Whether circuits are built ahead of need.
    pub predicted_circuits: bool,
    /// They are kept up for one to two times this long after the last request. It is at most a day.
    pub spare_timeout: Duration,
    /// What is done with a request before it gets a circuit.
    pub stream_rules: stream_rules::StreamRules,
    /// Whether a client's introduction and rendezvous circuits are padded.
    pub circuit_padding: bool,
    /// The longest that building a circuit may take.
    pub build_timeout: Duration,
    /// Whether shorter timeouts are learnt from the times that circuits take.
    pub learn_build_timeout: bool,
    /// Whether a visit tries two introduction points at once, which shows both that someone visits.
    pub parallel_introductions: bool,
    /// The most bytes that may be queued, over all streams and links.
    pub memory_limit: usize,
    /// The most threads that check a service's requests, and that solve one proof of work.
    pub threads: usize,
    /// Whether a client may compile puzzles to machine code, which solves them faster.
    pub compile_puzzles: bool,
    /// Whether services upload their descriptors. Without them, nobody new can find a service.
    pub publish_descriptors: bool,
    /// Whether a client fetches services' descriptors. Without them, it reaches no new service.
    pub fetch_descriptors: bool,
    /// Whether files are written less often, and nothing is kept that only makes a restart quicker.
    pub avoid_disk_writes: bool,
    /// How long a connection may take to open. That includes any wait for bootstrapping.
    pub connect_timeout: Duration,
    /// How far a service's silence raises the effort of our proofs of work, unless twice the effort
    /// that it suggests is more.
    pub max_retry_effort: u32,
    /// How long a circuit takes new streams.
    pub max_circuit_dirtiness: Duration,
    /// Whether connections to private addresses are refused. They would reach an exit's own network.
    pub reject_internal_addresses: bool,
    /// Whether an exit is disbelieved if it resolves a name to a private address.
    pub reject_internal_answers: bool,
    /// Whether SOCKS requests for an IP address are refused, since a DNS query may have leaked.
    pub safe_socks: bool,
    /// Whether the log says of every SOCKS request if it is for an IP address.
    pub test_socks: bool,
    /// When a connection spends a pass.
    pub pass_spending: Spending,
    /// The sites whose passes are kept on disk, and shared by all isolation tokens.
    pub pass_storage: Storage,
    /// How many passes to ask a service for at once, from 1 to
    /// [`MAX_BATCH`](crate::wallet::MAX_BATCH).
    pub pass_batch: usize,
}

/// Why new settings were refused. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReconfigureError {
    /// The field with this name differs, and is fixed when an instance starts.
    #[error("The setting {0} cannot change while the instance runs; undo that, or restart.")]
    Fixed(&'static str),
    /// The field with this name has a value that cannot work.
    #[error("The setting {0} is out of range.")]
    OutOfRange(&'static str),
}

impl Config {
    /// The defaults for **the public Tor network**, with all files in `data_directory`.
    pub fn new(data_directory: impl Into<PathBuf>) -> Self {
        Self::private(data_directory, Authorities::public())
    }

    /// The defaults for the network of `authorities`. Nothing of the public network is left in it.
    pub fn private(data_directory: impl Into<PathBuf>, authorities: Authorities) -> Self {
        let network = tearless_circuits::Config::new(authorities, data_directory.into());
        let client = tearless_client::Config::default();
        Self {
            authorities: network.authorities,
            data_directory: network.data_directory,
            cache_directory: None,
            host: network.host,
            families: network.families,
            path_rules: PathRules { long_lived_ports: LONG_LIVED_PORTS.into(), ..network.rules },
            full_vanguards: network.full_vanguards,
            padding: network.padding,
            circuit_padding: network.circuit_padding,
            conflux: network.conflux,
            post_quantum: network.post_quantum,
            post_quantum_relays: network.post_quantum_relays,
            build_timeout: network.build_timeout,
            learn_build_timeout: network.tuning.learned_timeouts,
            predicted_circuits: network.tuning.pool,
            spare_timeout: network.spare_timeout,
            parallel_introductions: network.tuning.parallel_introductions,
            memory_limit: network.memory_limit,
            bandwidth: network.bandwidth,
            directory_cache: network.directory_cache,
            single_onion: network.single_onion,
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            compile_puzzles: client.compiles_puzzles,
            publish_descriptors: network.publishes_descriptors,
            fetch_descriptors: network.fetches_descriptors,
            offline: false,
            reach: network.reach,
            bridges: network.bridges,
            guard_limits: network.guard_limits,
            dormancy: network.dormancy,
            stream_rules: client.stream_rules,
            avoid_disk_writes: client.passes.avoid_disk_writes,
            connect_timeout: client.timeout,
            max_retry_effort: client.max_retry_effort,
            max_circuit_dirtiness: client.max_dirtiness,
            reject_internal_addresses: client.reject_internal_addresses,
            reject_internal_answers: client.reject_internal_answers,
            safe_socks: client.safe_socks,
            test_socks: client.test_socks,
            pass_spending: client.passes.spending,
            pass_storage: client.passes.storage,
            pass_batch: client.passes.batch,
        }
    }

    /// Says whether an instance could start with these settings and the guards that are stored, and
    /// changes nothing. Whether its directories can be created or locked is not checked.
    pub fn check(&self) -> Result<(), StartError> {
        if let Some(field) = self.field_out_of_range() {
            return Err(StartError::OutOfRange(field));
        }
        let directory = &self.data_directory;
        let stored = tearless_dir::Guards::check(directory).and_then(|()| {
            tearless_dir::Paths::check_vanguards(&self.path_rules, self.full_vanguards, directory)
        });
        stored.map_err(|error| StartError::Guards(error.into()))
    }

    pub(crate) fn for_network(&self) -> tearless_circuits::Config {
        let directory = self.data_directory.clone();
        let mut network = tearless_circuits::Config::new(self.authorities.clone(), directory);
        if let Some(cache_directory) = &self.cache_directory {
            network.cache_directory.clone_from(cache_directory);
        }
        network.host = self.host.clone();
        network.families = self.families;
        network.reach = self.reach.clone();
        network.bridges = self.bridges.clone();
        network.guard_limits = self.guard_limits;
        network.dormancy = self.dormancy.clone();
        network.rules = self.path_rules.clone();
        network.full_vanguards = self.full_vanguards;
        network.padding = self.padding;
        network.circuit_padding = self.circuit_padding;
        network.conflux = self.conflux;
        network.post_quantum = self.post_quantum;
        network.post_quantum_relays = self.post_quantum_relays;
        network.build_timeout = self.build_timeout;
        network.tuning.learned_timeouts = self.learn_build_timeout;
        network.tuning.pool = self.predicted_circuits;
        network.spare_timeout = self.spare_timeout;
        network.tuning.parallel_introductions = self.parallel_introductions;
        network.memory_limit = self.memory_limit;
        network.bandwidth = self.bandwidth;
        network.publishes_descriptors = self.publish_descriptors;
        network.fetches_descriptors = self.fetch_descriptors;
        network.directory_cache = self.directory_cache;
        network.single_onion = self.single_onion;
        network
    }

    pub(crate) fn for_client(&self) -> tearless_client::Config {
        tearless_client::Config {
            timeout: self.connect_timeout,
            max_retry_effort: self.max_retry_effort,
            max_dirtiness: self.max_circuit_dirtiness,
            safe_socks: self.safe_socks,
            test_socks: self.test_socks,
            reject_internal_addresses: self.reject_internal_addresses,
            reject_internal_answers: self.reject_internal_answers,
            stream_rules: self.stream_rules.clone(),
            passes: PassConfig {
                spending: self.pass_spending,
                storage: self.pass_storage.clone(),
                avoid_disk_writes: self.avoid_disk_writes,
                batch: self.pass_batch,
            },
            threads: self.threads,
            compiles_puzzles: self.compile_puzzles,
        }
    }

    /// The first field whose value cannot work.
    pub(crate) fn field_out_of_range(&self) -> Option<&'static str> {
        first_false([
            ("authorities", !self.authorities.signers.is_empty()),
            ("families", self.families.ipv4 || self.families.ipv6),
            ("reach", self.reach.is_well_formed()),
            ("build_timeout", !self.build_timeout.is_zero() && self.build_timeout <= MAX_TIME),
            ("spare_timeout", (1..=24 * 3600).contains(&self.spare_timeout.as_secs())),
            ("memory_limit", self.memory_limit > 0),
            ("bandwidth", self.bandwidth.is_none_or(|bandwidth| bandwidth.rate > 0)),
            ("threads", self.threads > 0),
            ("bridges", self.bridges.are_well_formed()),
            ("bridges", !(self.bridges.are_in_use() && self.directory_cache)),
            ("max_circuit_dirtiness", self.max_circuit_dirtiness <= MAX_TIME),
            ("pass_batch", (1..=tearless_pass::MAX_BATCH).contains(&self.pass_batch)),
        ])
    }

    /// The first field that is fixed at the start, and that differs in `new`.
    pub(crate) fn fixed_field_changed_in(&self, new: &Self) -> Option<&'static str> {
        macro_rules! unchanged {
            ($($field:ident),*) => { [$((stringify!($field), self.$field == new.$field)),*] };
        }
        // Guards and services that moved to another network would link the two.
        let network = |of: &Self| Authorities { fallbacks: Vec::new(), ..of.authorities.clone() };
        if network(self) != network(new) {
            return Some("authorities");
        }
        first_false(unchanged!(
            data_directory,
            cache_directory,
            post_quantum,
            post_quantum_relays,
            directory_cache,
            single_onion
        ))
    }
}

/// The name of the first check that does not hold.
pub(crate) fn first_false<const N: usize>(
    checks: [(&'static str, bool); N],
) -> Option<&'static str> {
    checks.into_iter().find(|(_, holds)| !holds).map(|(name, _)| name)
}
