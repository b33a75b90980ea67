//! A look inside an instance, for a control port or a monitor: its circuits, streams, traffic and
//! directory (<https://spec.torproject.org/control-spec/commands.html#getinfo>).
//!
//! Most programs need none of this. What it shows includes the guards, which must stay secret.

mod documents;
mod guards;
mod offer;
mod steering;

use std::path::Path;
use std::time::{Duration, SystemTime};

use tearless_channel::Role;
use tearless_channel::events::{CircuitChange, CircuitDetails, CircuitStatus, Phase, StreamChange};
pub use tearless_circuits::CircuitSteeringError;
use tearless_circuits::Network;
use tearless_client::Client;
pub use tearless_client::{
    Lookup, MappingSource, SteeringError, StreamSteering, VirtualKind, VisitCounts, Visits,
};
use tearless_dir::{Directory, View};
pub use tearless_dir::{GuardInfo, GuardState};
use tearless_host::{Traffic, off_reactor};
use tearless_proto::RelayIdentity;
use tearless_proto::onion::{Blinded, DescriptorEnvelope};
use tor_hscrypto::pk::{HsBlindId, HsId};

pub use guards::BridgeInfo;
pub use offer::Offer;

/// A handle from [`Tor::inspect`](crate::Tor::inspect). It does not keep the instance running.
#[derive(Clone)]
pub struct Inspector {
    pub(crate) network: Network,
    pub(crate) client: Client,
}

/// An open circuit at one moment.
#[derive(Clone)]
#[non_exhaustive]
pub struct CircuitInfo {
    /// The number by which events and streams name it.
    pub id: u64,
    /// What it is for.
    pub role: Role,
    /// The relays that it has reached, nearest first.
    pub path: Vec<RelayIdentity>,
    /// Whether it has reached them all.
    pub is_built: bool,
    /// The handshake and the cipher of each hop, with the other end of a rendezvous as the last.
    pub hop_crypto: Vec<String>,
    /// The onion service that it serves or leads to, if any.
    pub service: Option<HsId>,
    /// When it was launched.
    pub created: SystemTime,
    /// All else that events tell of it.
    pub details: CircuitDetails,
}

impl CircuitInfo {
    fn new(circuit: CircuitChange, hop_crypto: Vec<String>) -> Self {
        let CircuitChange { id, role, path, status, details } = circuit;
        let is_built = status == CircuitStatus::Built;
        let CircuitDetails { service, created, .. } = details;
        Self { id, role, path, is_built, hop_crypto, service, created, details }
    }
}

impl Inspector {
    /// The code of the country of `address` in lower case, or `??` if that is unknown. There is
    /// none if the GeoIP file of its family cannot be read. The first call for a family reads it.
    pub fn country_of(&self, address: std::net::IpAddr) -> Option<String> {
        self.network.relay_rules().country_code(address)
    }

    /// Whether the GeoIP file for IPv6, or else for IPv4, can be read.
    pub fn has_geoip(&self, is_ipv6: bool) -> bool {
        self.country_of(if is_ipv6 { [0u16; 8].into() } else { [0u8; 4].into() }).is_some()
    }

    /// How far it is in joining the network.
    pub fn bootstrap_phase(&self) -> Phase {
        self.network.bootstrap_phase()
    }

    /// The bytes of cells that all of its links have carried.
    pub fn traffic(&self) -> Traffic {
        self.network.link_state().traffic()
    }

    /// How many guards keep refusing its circuits.
    pub fn refusing_guards(&self) -> usize {
        self.network.link_state().refusing_guards()
    }

    /// Why no relay can be reached, if dials fail and no link is heard from.
    pub fn outage(&self) -> Option<&'static str> {
        self.network.link_state().outage()
    }

    /// Waits until there is an [outage](Self::outage), or until there is none.
    pub async fn until_outage_is(&self, is_out: bool) {
        self.network.link_state().until_outage_is(is_out).await;
    }

    /// How long circuits will yet be paced after a dropped link, if that holds any back.
    pub fn paced_for(&self) -> Option<Duration> {
        pacing_left(&self.network)
    }

    /// The open circuits that end here, oldest first.
    pub fn circuits(&self) -> Vec<CircuitInfo> {
        let launched = self.network.launched_circuits();
        let open = self.network.circuits().into_iter().map(|(_, circuit)| {
            let hop_crypto = circuit.hops().iter().map(ToString::to_string).collect();
            CircuitInfo::new(circuit.snapshot(), hop_crypto)
        });
        let launched = launched.into_iter().map(|circuit| CircuitInfo::new(circuit, Vec::new()));
        let mut all: Vec<_> = open.chain(launched).collect();
        // One that has just got its first hop can be in both lists.
        all.sort_by_key(|circuit| circuit.id);
        all.dedup_by_key(|circuit| circuit.id);
        all
    }

    /// Closes the circuit with this number, if it is open.
    pub fn close_circuit(&self, id: u64) {
        self.network.close_circuit(id);
    }

    /// The client's streams and lookups that have not ended, oldest first.
    pub fn streams(&self) -> Vec<StreamChange> {
        self.client.streams()
    }

    /// What has come of the client's visits to onion services since its last new identity.
    pub fn visits(&self) -> Visits {
        self.client.visits()
    }

    /// A handle for attaching and closing those streams, and for mapping addresses.
    pub fn stream_steering(&self) -> StreamSteering {
        self.client.steering()
    }

    /// Leaves circuits out of every listener's events whenever they are not `wanted`, which saves
    /// work during a flood. Only the first call counts.
    pub fn follow_circuits_while(&self, wanted: impl Fn() -> bool + Send + Sync + 'static) {
        self.network.events().follow_circuits_while(wanted);
    }

    /// If the process is short of file descriptors, closes visitors' streams until it is not. Call
    /// this after accepting a connection that must not lose out to visitors.
    pub async fn reclaim_sockets(&self) {
        self.network.budget().reclaim_sockets().await;
    }

    /// Whether it has a consensus that is recent enough, and enough of its relays' descriptors.
    pub fn has_directory(&self) -> bool {
        self.network.directory().usable_view().is_some()
    }

    /// The `valid-after` time of that consensus.
    pub fn consensus_valid_after(&self) -> Option<SystemTime> {
        Some(self.network.directory().usable_view()?.valid_after())
    }

    /// The text of that consensus. It is not kept in memory, so this reads the cache.
    pub fn consensus(&self) -> Option<String> {
        self.network.directory().usable_view()?;
        let cache = &self.network.config().cache_directory;
        Some(off_reactor(|| Directory::cached_consensus(cache))).filter(|text| !text.is_empty())
    }

    /// The text of every microdescriptor in the cache. It is empty until there is a directory.
    pub fn microdescriptors(&self) -> String {
        if !self.has_directory() {
            return String::new();
        }
        off_reactor(|| Directory::cached_microdescriptors(&self.network.config().cache_directory))
    }

    /// The whole identity of `relay`, if the consensus lists it.
    pub fn listed_relay(&self, relay: &RelayIdentity) -> Option<RelayIdentity> {
        Some(*self.network.directory().usable_view()?.relay(relay)?.identity())
    }

    /// Makes the next connection to a service fetch its descriptor.
    pub async fn forget_descriptor(&self, address: HsId) {
        self.client.forget_descriptor(address).await;
    }

    /// Fetches a service's descriptor from each of `servers` in turn, or with none from one of the
    /// service's directories. Events tell what came of it.
    pub fn fetch_descriptor(
        &self,
        address: HsId,
        servers: Vec<RelayIdentity>,
    ) -> impl Future<Output = ()> + Send + use<> {
        // All are made now, so that one which starts after `new_identity` is not for the new one.
        let fetch = |servers| self.client.fetch_descriptor(address, servers);
        let fetches = if servers.is_empty() {
            vec![fetch(servers)]
        } else {
            servers.into_iter().map(|server| fetch(vec![server])).collect()
        };
        async move {
            for fetch in fetches {
                fetch.await;
            }
        }
    }

    /// Uploads a descriptor that was made elsewhere to `servers`, or with none to the directories
    /// that are responsible for it. Events tell what came of it. `None` if it is not validly signed.
    pub fn post_descriptor(
        &self,
        text: String,
        address: Option<HsId>,
        mut servers: Vec<RelayIdentity>,
    ) -> Option<impl Future<Output = ()> + Send + use<>> {
        let network = self.network.clone();
        let blinded_id = DescriptorEnvelope::verify(&text, network.now()).ok()?.blinded_id.into();
        Some(async move {
            if servers.is_empty() {
                let view = network.directory().view().await;
                servers = responsible_directories(&view, blinded_id, address);
            }
            let _verified_above = network.post_descriptor(&text, address, servers).await;
        })
    }
}

/// The text of the consensus that an instance left in `cache_directory`, which is not verified. It
/// is empty if there is none.
pub fn cached_consensus(cache_directory: &Path) -> String {
    Directory::cached_consensus(cache_directory)
}

/// Pacing matters only while circuits are asked for faster than it allows.
pub(crate) fn pacing_left(network: &Network) -> Option<Duration> {
    let links = network.link_state();
    links.paced_for().filter(|_| links.is_busy())
}

/// Without an address, the descriptor is taken to be for the current time period.
fn responsible_directories(
    view: &View,
    id: HsBlindId,
    address: Option<HsId>,
) -> Vec<RelayIdentity> {
    let blinded = |period| Some(Blinded::new(address?, period)?.id);
    let period = view.publication_periods().into_iter().find(|period| blinded(*period) == Some(id));
    let directories = view.directories_to_fill(id, period.unwrap_or(view.time_period()));
    directories.iter().map(|directory| *directory.identity()).collect()
}
