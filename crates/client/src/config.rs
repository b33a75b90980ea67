//! A client's settings, with the defaults of tor's options for the same things.

use std::time::Duration;

use crate::stream_rules::StreamRules;
use crate::wallet::Storage;

/// The settings that hold for every request.
#[derive(Clone, Debug)]
pub struct Config {
    /// How long a request may take.
    pub timeout: Duration,
    /// How long a circuit takes new streams.
    pub max_dirtiness: Duration,
    /// Refuses SOCKS requests that name an IP address: the application may have leaked a DNS query.
    pub safe_socks: bool,
    /// Logs, for every SOCKS request, whether it names an IP address.
    pub test_socks: bool,
    /// Refuses requests for private addresses, which would reach an exit's own network.
    pub reject_internal_addresses: bool,
    /// Disbelieves an exit that resolves a name to a private address.
    pub reject_internal_answers: bool,
    /// What is done with a request before it gets a circuit.
    pub stream_rules: StreamRules,
    /// How Onion Passes are earned, kept and spent.
    pub passes: PassConfig,
    /// The most threads that solve proofs of work.
    pub threads: usize,
    /// Whether puzzles may be compiled to machine code.
    pub compiles_puzzles: bool,
    /// How far silence raises the effort, unless twice the service's suggestion is more.
    pub max_retry_effort: u32,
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
            stream_rules: StreamRules::default(),
            passes: PassConfig::default(),
            threads: 1,
            compiles_puzzles: true,
            max_retry_effort: tearless_proto::onion::MAX_EFFORT,
        }
    }
}

/// When a pass is spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spending {
    /// Passes are neither spent nor earned.
    Never,
    /// When the service suggests an effort, or has left an introduction unanswered.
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
