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

use std::sync::Arc;
use std::time::Duration;

use tearless_net::{Circuit, Network};

pub use isolation::Isolation;
pub use socks::Listener;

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
}

/// The state that all SOCKS connections share.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    network: Network,
    config: Config,
    circuits: circuits::Circuits,
    descriptors: onion::Descriptors,
}

impl Client {
    /// A client on `network`.
    pub fn new(network: Network, config: Config) -> Self {
        let circuits = circuits::Circuits::new(network.clone(), config.max_dirtiness);
        Self(Arc::new(Inner { network, config, circuits, descriptors: Default::default() }))
    }

    /// The circuits that may take new streams.
    pub fn circuits(&self) -> Vec<Circuit> {
        self.0.circuits.all()
    }
}
