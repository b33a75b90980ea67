//! The network on tokio: TLS links, circuits, streams and directory downloads.
//!
//! One task owns each link, and one each circuit. Cells move between them in batches through
//! bounded queues, and a link never waits for a circuit. Start with [`Network`].

mod background;
mod backoff;
mod bootstrap;
mod budget;
mod circuit;
mod download;
mod error;
pub mod events;
mod host;
pub mod http;
pub mod link;
mod meter;
mod network;
mod patience;
mod pool;
mod post_quantum;
mod race;
mod splice;
mod throttle;
mod transfer;
mod tuning;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use background::{Priority, in_background};
pub use backoff::Backoff;
pub use bootstrap::Phase;
pub use circuit::{Circuit, Role, Stream};
pub use error::Error;
pub use host::{Connection, Duplex, Host, Incoming, Transport};
pub use meter::{Meter, Traffic};
pub use network::upsets::{Upset, Upsets};
pub use network::{Config, Network};
pub use post_quantum::PostQuantum;
pub use race::{Pace, Race};
pub use splice::splice;
pub use throttle::{Bandwidth, Throttle};
pub use transfer::Shelf;
pub use tuning::Tuning;

/// Locks `mutex` even if a panic poisoned it, so that one failed task takes no other with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Randomness for keys, straight from the system. A generator in our memory could be run backwards
/// by whoever seizes it, to recover keys that we have wiped.
pub fn key_rng() -> impl rand::CryptoRng {
    rand::rand_core::UnwrapErr(rand::rngs::SysRng)
}

/// The monotonic time for the state machines. It follows tokio's clock, which tests can pause.
pub fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}

/// Runs work that computes for long or waits for the disk, without holding up circuits.
pub fn off_reactor<T>(work: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}
