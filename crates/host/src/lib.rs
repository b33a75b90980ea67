//! The machine that we run on: its clock, files, sockets and threads. Tests swap in a [`Host`]
//! whose clock and sockets are virtual.

mod background;
mod child;
mod clock;
pub mod descriptors;
pub mod file;
mod pacing;
mod tasks;
mod transport;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use background::{Priority, in_background, off_reactor};
pub use child::{Child, ChildOutput};
pub use clock::{Clock, Jump};
pub use pacing::{Backoff, Bandwidth, BandwidthLimit, OncePerMinute, Throttle, cover_pause};
pub use tasks::{Task, TaskGroup};
pub use transport::{
    Connection, Delivery, Duplex, Ends, Host, Incoming, LocalFailure, Meter, OutboundAddresses,
    Socket, Traffic, Transport, Watched,
};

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
