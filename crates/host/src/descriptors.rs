//! Shares out the process's file descriptors, so that visitors cannot take the last of them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};

/// The reserve is an eighth of the limit, within these bounds, and never more than half of it.
const LEAST_RESERVE: usize = 96;
const MOST_RESERVE: usize = 8192;

/// The limit on file descriptors is that of the process, so all users of this crate share one
/// count.
static HELD: AtomicUsize = AtomicUsize::new(0);

/// Counts one descriptor that stays open for long, and is not a visitor's. Visitors get one fewer
/// until it is dropped.
pub struct HeldDescriptor(());

impl HeldDescriptor {
    /// Counts one more.
    pub fn count() -> Self {
        HELD.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for HeldDescriptor {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

/// The limit, less the reserve for links, listeners, reloads and `status`.
///
/// The limit is read each time, since an operator can change that of a running process.
pub fn unreserved() -> usize {
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
    let limit: usize = limit.unwrap_or(usize::MAX);
    limit - (limit / 8).clamp(LEAST_RESERVE, MOST_RESERVE).min(limit / 2)
}

/// How many the streams of all visitors may have together.
pub fn for_visitors() -> usize {
    unreserved().saturating_sub(HELD.load(Relaxed))
}
