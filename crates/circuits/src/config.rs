//! The settings of a [`Network`](crate::Network), and what they ask of each hop of a path.

use std::path::PathBuf;
use std::time::Duration;

use tearless_channel::Error;
use tearless_channel::link::reach::Reach;
use tearless_dir::{AddressFamilies, Authorities, GuardLimits, PathRules};
use tearless_host::{Bandwidth, Host};
use tearless_proto::Target;
use tearless_proto::link::PaddingLevel;

use crate::Tuning;
use crate::bridges::Bridges;
use crate::dormancy::Dormancy;

/// The `PostQuantum` option. Each level includes the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PostQuantum {
    /// The upgrade is neither offered nor asked for.
    Off,
    /// It runs with every client and service that has it, and with relays as
    /// [`Config::post_quantum_relays`] says.
    #[default]
    Auto,
    /// Onion connections without it fail.
    Required,
    /// So do circuits with a relay that does not prove its ML-KEM onion key.
    Strict,
}

/// How to join a network.
#[derive(Clone, Debug)]
pub struct Config {
    /// The authorities, which decide which network it is.
    pub authorities: Authorities,
    /// Where guards are kept. It must exist, and belong to this process alone.
    pub data_directory: PathBuf,
    /// Where the directory is cached. It must exist.
    pub cache_directory: PathBuf,
    /// How relays may be dialled.
    pub families: AddressFamilies,
    /// The proxy through which first hops are dialled, and the addresses that may be.
    pub reach: Reach,
    /// The bridges that take the place of guards.
    pub bridges: Bridges,
    /// How many guards or bridges are used, and for how long.
    pub guard_limits: GuardLimits,
    /// When an idle instance stops using the network.
    pub dormancy: Dormancy,
    /// How paths are chosen.
    pub rules: PathRules,
    /// Whether onion circuits have a second layer of vanguards, and both are kept on disk.
    pub full_vanguards: bool,
    /// How links are padded.
    pub padding: PaddingLevel,
    /// Whether a client's introduction and rendezvous circuits are padded.
    pub circuit_padding: bool,
    /// Spares are kept up for one to two times this long after the last request.
    pub spare_timeout: Duration,
    /// Whether spare exit circuits include conflux legs. With `None` the consensus decides.
    pub conflux: Option<bool>,
    /// How much of the post-quantum upgrade is asked of hops, clients and services.
    pub post_quantum: PostQuantum,
    /// Whether hops to relays that offer it are upgraded too. With `None` they are if an
    /// authority's post-quantum key is pinned.
    pub post_quantum_relays: Option<bool>,
    /// How long the hops of a circuit may take.
    pub build_timeout: Duration,
    /// The most data that may be queued, over all streams and links.
    pub memory_limit: usize,
    /// The most that all links together may read, and the most that they may write.
    pub bandwidth: Option<Bandwidth>,
    /// Whether services upload their descriptors.
    pub publishes_descriptors: bool,
    /// Whether a client asks for services' descriptors.
    pub fetches_descriptors: bool,
    /// Whether a relay serves the directory that we fetch.
    pub directory_cache: bool,
    /// The delays, counts and widths of publishing and connecting.
    pub tuning: Tuning,
    /// Whether services give up their anonymity, and go straight to their introduction and
    /// rendezvous points.
    pub single_onion: bool,
    /// The clock and the sockets.
    pub host: Host,
}

impl Config {
    /// The defaults, with all files in `directory`.
    pub fn new(authorities: Authorities, directory: PathBuf) -> Self {
        Self {
            authorities,
            cache_directory: directory.clone(),
            data_directory: directory,
            families: AddressFamilies::default(),
            reach: Reach::default(),
            bridges: Bridges::default(),
            guard_limits: GuardLimits::default(),
            dormancy: Dormancy::default(),
            rules: PathRules::default(),
            full_vanguards: false,
            padding: PaddingLevel::default(),
            circuit_padding: true,
            spare_timeout: Duration::from_secs(30 * 60),
            conflux: None,
            post_quantum: PostQuantum::default(),
            post_quantum_relays: None,
            build_timeout: Duration::from_secs(60),
            memory_limit: 512 << 20,
            bandwidth: None,
            publishes_descriptors: true,
            fetches_descriptors: true,
            directory_cache: false,
            tuning: Tuning::default(),
            single_onion: false,
            host: Host::default(),
        }
    }

    /// Any relay can advertise the upgrade, and whoever takes up the offer is not tor. A guard that
    /// did so would learn which of its clients run Tearless. So the offer alone is never enough.
    /// A pinned post-quantum key shows that this is a network of Tearless nodes anyway.
    fn upgrades_relays(&self) -> bool {
        match self.post_quantum {
            PostQuantum::Off => false,
            PostQuantum::Strict => true,
            _ => self.post_quantum_relays.unwrap_or(self.authorities.pin.is_some()),
        }
    }

    /// Removes from `hops` the offers and keys that are not to be used. It never changes which relays they are.
    pub(crate) fn apply_post_quantum(&self, hops: &mut [Target]) -> Result<(), Error> {
        // A lone hop hides nobody. It fetches the signed directory, in which the keys are.
        let must_prove = self.post_quantum == PostQuantum::Strict && hops.len() > 1;
        for hop in hops {
            hop.capabilities.post_quantum &= self.upgrades_relays();
            hop.kem_key.take_if(|_| !must_prove);
            if must_prove && hop.kem_key.is_none() {
                return Err(Error::NotPostQuantum);
            }
        }
        Ok(())
    }
}
