//! Builds circuits, keeps spare ones, learns their timeouts, and fetches the directory over them
//! (<https://spec.torproject.org/path-spec/>). Start with [`Network`].

mod bootstrap;
mod download;
mod network;
mod pool;
mod post_quantum;
mod race;
mod timeouts;
mod transfer;
mod tuning;

pub use network::spares::Hosting;
pub use network::upsets::{Upset, Upsets};
pub use network::{Config, Network};
pub use post_quantum::PostQuantum;
pub use race::{Pace, Race};
pub use transfer::Shelf;
pub use tuning::Tuning;
