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
use std::time::{Duration, SystemTime};

use tearless_channel::Circuit;
use tearless_channel::events::StreamChange;
use tearless_circuits::Network;
use tearless_host::{Meter, lock, off_reactor};
use tearless_proto::onion::ClientKey;
use tor_hscrypto::pk::HsId;

pub use isolation::Isolation;
use isolation::Party;
pub use onion::VisitError;
pub use socks::Listener;
use solver::Solver;
use wallet::Wallet;

/// How often an idle wallet forgets what has expired.
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

/// What holds for every listener.
#[derive(Clone, Debug)]
pub struct Config {
    /// How long a request may take.
    pub timeout: Duration,
    /// How long a circuit takes new streams.
    pub max_dirtiness: Duration,
    /// Refuses requests that name an IP address: the application may have leaked a DNS query.
    pub safe_socks: bool,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PassConfig {
    /// When a pass is spent.
    pub spending: Spending,
    /// Whether the wallet is a file in the DataDirectory, or in memory only.
    pub on_disk: bool,
    /// How many passes to ask for at once.
    pub batch: usize,
}

impl Default for PassConfig {
    fn default() -> Self {
        Self { spending: Spending::UnderLoad, on_disk: true, batch: tearless_pass::DEFAULT_BATCH }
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
    noticed: Mutex<HashSet<Notice>>,
    circuits: circuits::Circuits,
    descriptors: onion::Descriptors,
    solver: Solver,
    /// For what the user has not asked for.
    earner: Solver,
    wallet: Arc<Wallet>,
    /// The services for whose passes `earner` has a puzzle.
    working_for: Mutex<HashSet<HsId>>,
}

/// What the log hears of only once, or it would be a record of when connections were made.
#[derive(PartialEq, Eq, Hash)]
enum Notice {
    Address,
    Key,
    Classical,
}

impl Inner {
    fn is_first(&self, notice: Notice) -> bool {
        lock(&self.noticed).insert(notice)
    }

    fn config(&self) -> Config {
        lock(&self.config).clone()
    }

    /// A page could otherwise read and write the wallet through onions that it embeds, as a cookie
    /// that every site shares.
    fn spending(&self, party: Party) -> Spending {
        if party == Party::First { self.config().passes.spending } else { Spending::Never }
    }

    /// The wallet waits for the disk, so it is used on a thread that may.
    async fn with_wallet<T: Send + 'static>(
        &self,
        act: impl FnOnce(&Wallet, SystemTime) -> T + Send + 'static,
    ) -> Option<T> {
        let (wallet, now) = (self.wallet.clone(), self.network.now());
        tokio::task::spawn_blocking(move || act(&wallet, now)).await.ok()
    }
}

impl Client {
    /// A client on `network`.
    pub fn new(network: Network, config: Config) -> Self {
        let circuits = circuits::Circuits::new(network.clone(), config.max_dirtiness);
        let directory = config.passes.on_disk.then_some(network.config().data_directory.as_path());
        let wallet = off_reactor(|| Wallet::open(directory, network.now())).into();
        let (solver, earner) = (Solver::for_connecting(config.threads), Solver::for_earning());
        network.expect_visits();
        Self(Arc::new(Inner {
            network,
            config: config.into(),
            streams: Default::default(),
            meter: Meter::default(),
            visits: AtomicU64::new(0),
            noticed: Mutex::default(),
            circuits,
            descriptors: Default::default(),
            solver,
            earner,
            wallet,
            working_for: Mutex::default(),
        }))
    }

    /// Applies `config` to the requests that come from now on. The threads and the wallet's place
    /// stay as they are.
    pub fn reconfigure(&self, config: Config) {
        self.0.circuits.set_max_dirtiness(config.max_dirtiness);
        *lock(&self.0.config) = config;
    }

    /// Sets or removes our key to a private service. New streams use nothing that the old one got us.
    pub fn set_key(&self, address: HsId, key: Option<ClientKey>) {
        if self.0.descriptors.set_key(address, key) {
            self.0.circuits.retire_where(|goal| goal == circuits::Goal::Onion(address));
        }
    }

    /// Lets no new stream share a circuit, a descriptor or a vanguard with an earlier one.
    pub fn new_identity(&self) {
        self.0.network.new_identity();
        self.0.descriptors.forget_all();
        self.0.circuits.retire_where(|_| true);
    }

    /// The SOCKS requests that have not ended, oldest first.
    pub fn streams(&self) -> Vec<StreamChange> {
        self.0.streams.all()
    }

    /// Erases expired passes from the wallet, and with them the record of visits. Never returns.
    pub async fn keep_wallet_pruned(self) {
        loop {
            tokio::time::sleep(PRUNE_INTERVAL).await;
            self.0.with_wallet(Wallet::prune).await;
        }
    }

    /// The circuits that may take new streams.
    pub fn circuits(&self) -> Vec<Circuit> {
        self.0.circuits.all()
    }
}
