//! The visitor's side: a SOCKS proxy that reaches onion services, and the internet through exits.
//!
//! No log line from here names a destination.

mod circuits;
mod destination;
mod exit;
mod failure;
mod isolation;
mod onion;
mod socks;
mod solver;
mod streams;
pub mod wallet;

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_channel::Circuit;
use tearless_channel::events::StreamChange;
use tearless_circuits::Network;
use tearless_host::{Meter, lock, off_reactor};
use tearless_proto::onion::ClientKey;
use tor_hscrypto::pk::HsId;

pub use isolation::Isolation;
use isolation::Party;
use onion::Identity;
pub use onion::VisitError;
pub use socks::Listener;
use wallet::{Storage, Wallet};

/// How often expired passes are forgotten, and the wallet file is written anew.
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);
/// With `AvoidDiskWrites`, an unchanged wallet is written anew only once in so many intervals.
const SPARING_INTERVALS: u64 = 24;

/// What holds for every listener.
#[derive(Clone, Debug)]
pub struct Config {
    /// How long a request may take.
    pub timeout: Duration,
    /// How long a circuit takes new streams.
    pub max_dirtiness: Duration,
    /// Refuses requests that name an IP address: the application may have leaked a DNS query.
    pub safe_socks: bool,
    /// Logs of every request whether it names an IP address.
    pub test_socks: bool,
    /// Refuses requests for private addresses, which would reach an exit's own network.
    pub reject_internal_addresses: bool,
    /// Disbelieves an exit that resolves a name to a private address.
    pub reject_internal_answers: bool,
    /// How Onion Passes are earned, kept and spent.
    pub passes: PassConfig,
    /// The most threads that solve proofs of work.
    pub threads: usize,
}

/// tor's defaults, on one thread.
impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(120),
            max_dirtiness: Duration::from_secs(600),
            safe_socks: false,
            test_socks: false,
            reject_internal_addresses: true,
            reject_internal_answers: true,
            passes: PassConfig::default(),
            threads: 1,
        }
    }
}

/// When a pass is spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spending {
    /// None is, and none is earned.
    Never,
    /// When the service suggests an effort, or has left a try unanswered.
    UnderLoad,
    /// On every connection.
    Always,
}

/// The `OnionPass` options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PassConfig {
    /// When a pass is spent.
    pub spending: Spending,
    /// Whose passes are kept on disk, and shared across isolation.
    pub storage: Storage,
    /// Whether to write the wallet seldom when nothing in it has changed.
    pub avoid_disk_writes: bool,
    /// How many passes to ask for at once.
    pub batch: usize,
}

impl PassConfig {
    /// For a client that neither earns nor spends, and leaves the wallet alone.
    pub fn off() -> Self {
        Self { spending: Spending::Never, storage: Storage::Memory, ..Self::default() }
    }
}

impl Default for PassConfig {
    fn default() -> Self {
        Self {
            spending: Spending::UnderLoad,
            storage: Storage::Kept(Vec::new()),
            avoid_disk_writes: false,
            batch: tearless_pass::DEFAULT_BATCH,
        }
    }
}

/// The state that all SOCKS connections share.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    network: Network,
    config: Mutex<Config>,
    streams: streams::Streams,
    meter: Meter,
    visits: AtomicU64,
    seen_applications: Mutex<HashSet<socks::ApplicationKind>>,
    circuits: circuits::Circuits,
    identity: Mutex<Arc<Identity>>,
    wallet: Arc<Wallet>,
}

impl Inner {
    fn config(&self) -> Config {
        lock(&self.config).clone()
    }

    /// A page could otherwise learn through onions that it embeds which of them are kept, or use
    /// their passes as a cookie that every site shares.
    fn spending(&self, party: Party) -> Spending {
        if party == Party::First { self.config().passes.spending } else { Spending::Never }
    }

    fn identity(&self) -> Arc<Identity> {
        lock(&self.identity).clone()
    }
}

impl Client {
    /// A client on `network`.
    pub fn new(network: Network, config: Config) -> Self {
        let circuits = circuits::Circuits::new(network.clone(), config.max_dirtiness);
        let directory = &network.config().data_directory;
        let storage = config.passes.storage.clone();
        let wallet = Arc::new(off_reactor(|| Wallet::open(directory, storage, network.now())));
        let identity = Arc::new(Identity::first(wallet.clone(), config.threads));
        network.expect_visits();
        Self(Arc::new(Inner {
            network,
            config: config.into(),
            streams: Default::default(),
            meter: Meter::default(),
            visits: AtomicU64::new(0),
            seen_applications: Mutex::default(),
            circuits,
            identity: identity.into(),
            wallet,
        }))
    }

    /// Applies `config` to the requests that come from now on. The threads stay as they are.
    pub fn reconfigure(&self, config: Config) {
        self.0.circuits.set_max_dirtiness(config.max_dirtiness);
        self.0.wallet.set_storage(config.passes.storage.clone());
        *lock(&self.0.config) = config;
    }

    /// Sets or removes our key to a private service. New streams use nothing that the old one got us.
    pub fn set_key(&self, address: HsId, key: Option<ClientKey>) {
        if lock(&self.0.identity).set_key(address, key) {
            self.0.circuits.retire_where(|goal| goal == circuits::Goal::Onion(address));
        }
    }

    /// Lets no new stream share a circuit, a descriptor, a pass or a vanguard with an earlier one.
    /// Only the passes of kept sites stay.
    pub fn new_identity(&self) {
        self.0.network.new_identity();
        let wallet = self.0.wallet.clone();
        let threads = self.0.config().threads;
        let old = {
            let mut identity = lock(&self.0.identity);
            let next = identity.end(wallet, threads);
            std::mem::replace(&mut *identity, next.into())
        };
        self.0.circuits.retire_where(|_| true);
        off_reactor(|| old.purses.clear(self.0.network.now()));
    }

    /// The SOCKS requests that have not ended, oldest first.
    pub fn streams(&self) -> Vec<StreamChange> {
        self.0.streams.all()
    }

    /// Erases expired passes, and with them the record of visits. Never returns.
    pub async fn keep_wallet_pruned(self) {
        for round in 1u64.. {
            tokio::time::sleep(TIDY_INTERVAL).await;
            let is_sparing = self.0.config().passes.avoid_disk_writes;
            let rewrite = !is_sparing || round.is_multiple_of(SPARING_INTERVALS);
            let client = self.clone();
            let _done = tokio::task::spawn_blocking(move || client.tidy_passes(rewrite)).await;
        }
    }

    /// Leaves the wallet with the passes of every kept site, and with no time of a visit. Waits for
    /// the disk.
    pub fn save_for_exit(&self) {
        self.tidy_passes(true);
    }

    fn tidy_passes(&self, rewrite: bool) {
        let now = self.0.network.now();
        self.0.identity().purses.tidy(now);
        self.0.wallet.tidy(now, rewrite);
    }

    /// The circuits that may take new streams.
    pub fn circuits(&self) -> Vec<Circuit> {
        self.0.circuits.all()
    }
}
