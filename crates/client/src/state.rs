//! What all of a client's requests share, whichever way they came.
//!
//! Only the wallet, the keys to private services and the address map outlast a new identity
//! (<https://spec.torproject.org/control-spec/commands.html#signal>).

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use tearless_channel::events::ClientProtocol;
use tearless_circuits::Network;
use tearless_host::{lock, off_reactor};
use tokio::sync::Semaphore;

use crate::address_map::AddressMap;
use crate::circuit_table::CircuitTable;
use crate::config::{Config, Spending};
use crate::identity::Identity;
use crate::isolation::Party;
use crate::streams::Streams;
use crate::wallet::Wallet;

/// How many lookups controllers may have under way.
const MAX_CONTROLLERS_LOOKUPS: usize = 256;

pub(crate) struct State {
    pub(crate) network: Network,
    pub(crate) config: Mutex<Config>,
    pub(crate) streams: Arc<Streams>,
    pub(crate) addresses: Mutex<AddressMap>,
    pub(crate) controllers_lookups: Arc<Semaphore>,
    /// How many visits have begun. It numbers them for events.
    pub(crate) visits: AtomicU64,
    /// The kinds of application that have asked for a connection.
    pub(crate) seen_applications: Mutex<HashSet<ApplicationKind>>,
    pub(crate) circuits: CircuitTable,
    pub(crate) identity: Mutex<Arc<Identity>>,
    pub(crate) wallet: Arc<Wallet>,
}

/// The parts of a request that tell applications apart, and that no site can change.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct ApplicationKind {
    pub(crate) listener_group: u64,
    pub(crate) protocol: ClientProtocol,
    pub(crate) has_credentials: bool,
}

impl State {
    pub(crate) fn new(network: Network, config: Config) -> Self {
        let directory = &network.config().data_directory;
        let storage = config.passes.storage.clone();
        let wallet = Arc::new(off_reactor(|| Wallet::open(directory, storage, network.now())));
        let identity = Arc::new(Identity::first(wallet.clone(), config.threads));
        Self {
            streams: Arc::new(Streams::new(network.events().clone())),
            circuits: CircuitTable::new(network.clone(), config.max_dirtiness),
            addresses: AddressMap::new(network.events().clone(), &config.stream_rules).into(),
            controllers_lookups: Semaphore::new(MAX_CONTROLLERS_LOOKUPS).into(),
            network,
            config: config.into(),
            visits: AtomicU64::new(0),
            seen_applications: Mutex::default(),
            identity: identity.into(),
            wallet,
        }
    }

    pub(crate) fn config(&self) -> Config {
        lock(&self.config).clone()
    }

    pub(crate) fn leaves_unattached(&self) -> bool {
        lock(&self.config).stream_rules.leave_unattached
    }

    pub(crate) fn is_virtual(&self, address: IpAddr) -> bool {
        lock(&self.config).stream_rules.is_virtual(address)
    }

    /// When `party` may spend passes. A third party never may: a page could otherwise learn which
    /// of the onions that it embeds are kept, or use their passes as a cookie that every site shares.
    pub(crate) fn spending(&self, party: Party) -> Spending {
        if party == Party::First { self.config().passes.spending } else { Spending::Never }
    }

    pub(crate) fn identity(&self) -> Arc<Identity> {
        lock(&self.identity).clone()
    }
}
