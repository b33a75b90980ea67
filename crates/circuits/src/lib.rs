//! Builds circuits, keeps spare ones, learns their timeouts, and fetches the directory over them
//! (<https://spec.torproject.org/path-spec/>). Start with [`Network`].

mod bootstrap;
pub mod bridges;
mod config;
mod current_directory;
pub mod dormancy;
mod download;
mod hedge;
mod hs_dir;
mod network;
mod timeouts;
mod tuning;

pub use config::{Config, PostQuantum};
pub use current_directory::CurrentDirectory;
pub use hedge::{AttemptTimer, HedgedAttempts};
pub use hs_dir::HsDirRequest;
pub use network::Network;
pub use network::activity::ActiveStream;
pub use network::changes::{NetworkChange, NetworkChanges};
pub use network::link_state::LinkState;
pub use network::rules::RuleChanges;
pub use network::spares::Hosting;
pub use network::steering::CircuitSteeringError;
pub use timeouts::Timeouts;
pub use tuning::{Pauses, Tuning};
