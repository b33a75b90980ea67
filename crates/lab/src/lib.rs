//! Private Tor networks on loopback, and what it takes to use one: client and service daemons,
//! a SOCKS client and small backends. The tests and `tearless demo` are built from these.
//!
//! [`PrivateNetwork`] starts a network on sockets, and [`embedded`] one in this process, which can
//! run in virtual time. [`flood`], [`latency`] and [`cluster`] are the experiments.
//!
//! It works only on Linux. `docs/development/lab.md` describes the networks.

pub mod cluster;
mod daemon;
mod delay;
pub mod embedded;
pub mod flood;
mod gateway;
pub mod latency;
mod network;
mod ports;
mod process;
pub mod public_rules;
mod record;
pub mod report;
mod server;
mod socks;
mod stock;
mod store_server;
mod test_network;
mod torrc;
mod visitor;
pub mod web;

pub use daemon::{Daemon, Program, onion_address};
pub use delay::{AccessLink, DelayedLinks, LinkShape, Rates};
pub use gateway::Gateway;
pub use network::{Consensus, NetworkConfig, PrivateNetwork, Running, Software, reside, up};
pub use ports::Ports;
pub use process::{Scratch, log_tail};
pub use record::down;
pub use server::{Endpoint, Server};
pub use socket2::Socket;
pub use socks::{Socks, SocksError};
pub use stock::StockTor;
pub use store_server::StoreServer;
pub use test_network::TestNetwork;
pub use torrc::quote;
pub use visitor::Visitor;
