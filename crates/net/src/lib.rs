//! The network on tokio: TLS links, circuits, streams and directory downloads.
//!
//! One task owns each link, and one each circuit. Cells move between them in batches through
//! bounded queues, and a link never waits for a circuit. Start with [`Network`].

mod backoff;
mod bootstrap;
mod budget;
mod circuit;
mod download;
mod error;
pub mod http;
mod link;
mod network;
mod splice;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backoff::Backoff;
pub use circuit::{Circuit, Stream};
pub use error::Error;
pub use network::{Config, Network};
pub use splice::splice;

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
fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
