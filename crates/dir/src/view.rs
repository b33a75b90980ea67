//! One verified consensus with its microdescriptors, and the questions that are asked of it
//! (<https://spec.torproject.org/dir-spec/consensus-formats.html>).

mod listing;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rand::Rng;
use tearless_host::lock;
use tearless_proto::certified::KeyList;
use tearless_proto::flow::FlowParams;
use tearless_proto::{Capabilities, KemKey, LinkSpecifiers, Params, RelayIdentity, Target};
use tor_hscrypto::pk::HsBlindId;
use tor_hscrypto::time::TimePeriod;
use tor_linkspec::{CircTarget, HasAddrs, RelayIdSet};
use tor_llcrypto::pk::ed25519::Ed25519Identity;
use tor_llcrypto::pk::rsa::RsaIdentity;
use tor_netdir::{NetDir, Relay};
use tor_netdoc::doc::netstatus::Lifetime;
use tor_relay_selection::RelayExclusion;

use crate::weights::Weights;
pub(crate) use listing::Listing;

/// How far outside its stated life a consensus is still "reasonably live".
const TOLERANCE: Duration = Duration::from_secs(24 * 3600);

pub(crate) fn is_reasonably_live(lifetime: &Lifetime, now: SystemTime) -> bool {
    lifetime.valid_after() <= now + TOLERANCE && now <= usable_until(lifetime)
}

pub(crate) fn usable_until(lifetime: &Lifetime) -> SystemTime {
    lifetime.valid_until() + TOLERANCE
}

/// The relays' ML-KEM onion keys.
pub(crate) type KemKeys = HashMap<RelayIdentity, KemKey>;

/// The network at one moment.
pub struct View {
    pub(crate) netdir: Arc<NetDir>,
    pub(crate) weights: Weights,
    params: Params,
    flow: Arc<FlowParams>,
    /// The keys whose certificates last for as long as the view can be used.
    kem_keys: KemKeys,
    documents: Option<Arc<Documents>>,
    testing: bool,
    listing: Arc<Listing>,
    /// Those of the relays that have been used, so that all circuits through one share them.
    specifiers: Mutex<HashMap<[u8; 20], LinkSpecifiers>>,
}

impl View {
    pub(crate) fn new(
        netdir: NetDir,
        params: Params,
        kem_keys: KemKeys,
        documents: Option<Documents>,
        testing: bool,
    ) -> Self {
        let flow = Arc::new(FlowParams::new(&params));
        let documents = documents.map(Arc::new);
        let netdir = Arc::new(netdir);
        let weights = Weights::default();
        Self {
            netdir,
            weights,
            flow,
            params,
            kem_keys,
            documents,
            testing,
            listing: Arc::default(),
            specifiers: Mutex::default(),
        }
    }

    /// The documents behind it, if the directory is kept for a cache.
    pub fn documents(&self) -> Option<&Arc<Documents>> {
        self.documents.as_ref()
    }

    /// The consensus parameters.
    pub fn params(&self) -> &Params {
        &self.params
    }

    /// The consensus parameters that govern flow control.
    pub fn flow(&self) -> &Arc<FlowParams> {
        &self.flow
    }

    /// The protocols that the authorities recommend or require of relays, other than `spoken`.
    pub fn relay_protocols_beyond(&self, spoken: &str) -> String {
        let asked = self.netdir.relay_protocol_status();
        let asked = asked.recommended_protocols().union(asked.required_protocols());
        asked.difference(&spoken.parse().unwrap_or_default()).to_string()
    }

    /// When the consensus took effect.
    pub fn valid_after(&self) -> SystemTime {
        self.netdir.lifetime().valid_after()
    }

    /// Whether it is recent enough to build circuits from.
    pub fn is_usable(&self, now: SystemTime) -> bool {
        is_reasonably_live(self.netdir.lifetime(), now)
    }

    /// Every relay of which we know enough to use it.
    pub fn relays(&self) -> impl Iterator<Item = Target> {
        self.netdir.relays().map(|relay| self.target_with(&relay, specifiers(&relay)))
    }

    /// The relay with this identity, if it is listed.
    pub fn relay(&self, identity: &RelayIdentity) -> Option<Target> {
        self.find(identity).map(|relay| self.target(&relay))
    }

    /// Whether the consensus has dropped the relay, as opposed to lacking its microdescriptor.
    pub fn has_dropped(&self, identity: &RelayIdentity) -> bool {
        let rsa = RsaIdentity::from(identity.rsa);
        self.netdir.weight_by_rsa_id(&rsa, tor_netdir::WeightRole::Unweighted).is_none()
    }

    pub(crate) fn find(&self, identity: &RelayIdentity) -> Option<Relay<'_>> {
        let relay = self.netdir.by_id(&RsaIdentity::from(identity.rsa))?;
        identity.is_proven_by(&self::identity(&relay)).then_some(relay)
    }

    pub(crate) fn target(&self, relay: &Relay<'_>) -> Target {
        let rsa = relay.rsa_id().to_bytes();
        let shared = lock(&self.specifiers).entry(rsa).or_insert_with(|| specifiers(relay)).clone();
        self.target_with(relay, shared)
    }

    fn target_with(&self, relay: &Relay<'_>, specifiers: LinkSpecifiers) -> Target {
        Target {
            specifiers,
            onion_key: Some(relay.ntor_onion_key().to_bytes()),
            kem_key: self.kem_keys.get(&identity(relay)).cloned(),
            capabilities: Capabilities::from(relay.protovers()),
        }
    }

    /// The relay that a peer named as an introduction or rendezvous point, unless it is at an
    /// address where no relay can be, or its key is zero.
    pub fn named_by_peer(
        &self,
        specifiers: &LinkSpecifiers,
        onion_key: [u8; 32],
    ) -> Option<Target> {
        let plausible = |address: &SocketAddr| {
            address.port() != 0 && (self.testing || !is_internal(address.ip()))
        };
        let listed = self.find(specifiers.identity());
        (onion_key != [0; 32] && specifiers.addresses().iter().all(plausible)).then(|| Target {
            specifiers: specifiers.clone(),
            onion_key: Some(onion_key),
            kem_key: listed.as_ref().and_then(|relay| self.kem_keys.get(&identity(relay)).cloned()),
            capabilities: listed.map(|relay| relay.protovers().into()).unwrap_or_default(),
        })
    }

    /// The time period for which clients fetch descriptors.
    pub fn time_period(&self) -> TimePeriod {
        self.netdir.hs_time_period()
    }

    /// The periods for which services publish: that one, and the one before or after it, for
    /// clients whose consensus is older or newer than ours.
    pub fn publication_periods(&self) -> Vec<TimePeriod> {
        self.netdir.hs_all_time_periods().iter().map(|ring| ring.time_period()).collect()
    }

    /// How long ago the shared random run of `period` began, counted as tor counts it: in whole
    /// votes back from the consensus, which on a test network may be off the hour.
    pub fn shared_random_age(&self, period: TimePeriod, now: SystemTime) -> Duration {
        let seconds =
            |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let vote = self.netdir.lifetime().voting_period().as_secs().max(1);
        let on_the_hour = period.interval_num() * 60 * u64::from(period.length().as_minutes());
        let start = on_the_hour + seconds(self.valid_after()) % vote;
        Duration::from_secs(seconds(now).saturating_sub(start))
    }

    /// The directories to ask for a descriptor of [`Self::time_period`], in random order.
    pub fn directories_to_ask(&self, id: HsBlindId, rng: &mut impl Rng) -> Vec<Target> {
        let relays = self.netdir.hs_dirs_download(id, self.time_period(), rng);
        relays.iter().flatten().map(|relay| self.target(relay)).collect()
    }

    /// The directories that must hold a descriptor of one of [`Self::publication_periods`].
    pub fn directories_to_fill(&self, id: HsBlindId, period: TimePeriod) -> Vec<Target> {
        let relays = self.netdir.hs_dirs_upload(id, period);
        relays.into_iter().flatten().map(|relay| self.target(&relay)).collect()
    }
}

/// A consensus and everything that it refers to, as the texts that a cache or an authority serves.
#[derive(Clone)]
pub struct Documents {
    /// The microdescriptor consensus.
    pub consensus: String,
    /// When it took effect.
    pub valid_after: SystemTime,
    /// The certificates of the authorities' signing keys.
    pub certificates: Vec<Certificate>,
    /// Microdescriptors, by their SHA-256 digests.
    pub microdescriptors: HashMap<[u8; 32], Arc<[u8]>>,
    /// The pinned authority's list for this consensus. After it comes the list for the consensus
    /// before, which a client may have fetched just before we moved on.
    pub key_lists: Vec<KeyList>,
}

/// An authority's certificate.
#[derive(Clone)]
pub struct Certificate {
    /// The authority's fingerprint.
    pub authority: [u8; 20],
    /// The fingerprint of the key that it certifies.
    pub signing_key: [u8; 20],
    /// The document.
    pub text: Arc<[u8]>,
}

/// The kinds of address at which we may dial a relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressFamilies {
    /// Whether we may dial IPv4 addresses.
    pub ipv4: bool,
    /// Whether we may dial IPv6 addresses.
    pub ipv6: bool,
}

impl Default for AddressFamilies {
    fn default() -> Self {
        Self { ipv4: true, ipv6: true }
    }
}

impl AddressFamilies {
    /// The addresses of `relay` that may be dialled.
    pub fn usable(self, relay: &LinkSpecifiers) -> impl Iterator<Item = SocketAddr> {
        let addresses = relay.addresses().iter().copied();
        addresses.filter(move |address| if address.is_ipv4() { self.ipv4 } else { self.ipv6 })
    }
}

fn specifiers(relay: &Relay<'_>) -> LinkSpecifiers {
    LinkSpecifiers::new(&relay.addrs().collect::<Vec<_>>(), identity(relay))
}

pub(crate) fn identity(relay: &Relay<'_>) -> RelayIdentity {
    RelayIdentity { rsa: relay.rsa_id().to_bytes(), ed25519: Some((*relay.id()).into()) }
}

/// Rules out every relay that has one of these keys.
pub(crate) fn excluding<'a>(relays: impl IntoIterator<Item = RelayIdentity>) -> RelayExclusion<'a> {
    let mut ids = RelayIdSet::new();
    for relay in relays {
        ids.insert(RsaIdentity::from(relay.rsa));
        ids.extend(relay.ed25519.map(Ed25519Identity::from));
    }
    RelayExclusion::exclude_identities(ids)
}

/// Whether the address can only mean something on a local network.
pub fn is_internal(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(ip) => {
            let shared = matches!(ip.octets(), [100, 64..128, ..]);
            ip.is_private()
                || ip.is_loopback()
                || ip.is_link_local()
                || ip.octets()[0] == 0
                || shared
        }
        IpAddr::V6(ip) => {
            let link_or_site = ip.segments()[0] & 0xff80 == 0xfe80;
            ip.is_loopback() || ip.is_unspecified() || ip.is_unique_local() || link_or_site
        }
    }
}
