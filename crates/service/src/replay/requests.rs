//! The INTRODUCE2 messages and the rendezvous cookies that a service has served
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html#PROCESS_INTRO2>).
//!
//! A request is recorded when its circuit is launched. So a flood that is not served fills nothing
//! here, and wears out no introduction point.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tearless_host::lock;
use tearless_proto::onion::{Cookie, RequestId};

use super::point_file::PointFile;

/// How long a generation of cookies collects new ones. It is remembered for as long again.
const COOKIE_GENERATION: Duration = Duration::from_secs(5 * 60);
const MAX_COOKIES: usize = 100_000;

/// Every request that has been served through one introduction point.
#[derive(Default)]
pub(crate) struct ReplayCache {
    /// This is never trimmed. The introduction point is replaced, with its keys, before it grows
    /// large.
    served: Mutex<HashSet<RequestId>>,
    storage: Mutex<Storage>,
}

/// Where served requests are stored for the next run.
#[derive(Default)]
enum Storage {
    /// Nowhere, which is safe because the introduction point's keys are not stored either.
    #[default]
    Memory,
    File(PointFile),
    /// The introduction point serves nobody any more.
    Closed,
}

impl ReplayCache {
    /// From now on, adds served requests to `file`, which already has those in `served`.
    pub(crate) fn attach(&self, file: PointFile, served: Vec<RequestId>) {
        lock(&self.served).extend(served);
        *lock(&self.storage) = Storage::File(file);
    }

    /// How many requests have been served.
    pub(crate) fn count(&self) -> usize {
        lock(&self.served).len()
    }

    pub(crate) fn contains(&self, request: &RequestId) -> bool {
        lock(&self.served).contains(request)
    }

    /// Notes `request` in memory, and returns whether it is new. [`Self::commit`] must follow.
    pub(crate) fn insert(&self, request: RequestId) -> bool {
        lock(&self.served).insert(request)
    }

    /// Stores `request`, so that no later run accepts it again. Returns whether it may be served.
    pub(crate) fn commit(&self, request: RequestId) -> bool {
        let mut storage = lock(&self.storage);
        if let Storage::File(file) = &mut *storage
            && let Err(error) = file.record(request)
        {
            tracing::warn!(
                "Cannot record a request to an introduction point: {error}. Check /dev/shm, and that \
                 no other daemon uses this HiddenServiceDir."
            );
            // The introduction point may go on from memory only if no other process has its keys,
            // or ever will.
            *storage = if file.delete().is_ok() { Storage::Memory } else { Storage::Closed };
        }
        !matches!(*storage, Storage::Closed)
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(*lock(&self.storage), Storage::Closed)
    }

    /// Serves no more requests, and leaves the introduction point to the next run. Waits for the
    /// disk.
    pub(crate) fn close(&self) {
        if let Some(file) = self.take_file() {
            let _then_the_next_run_takes_a_new_point = file.close();
        }
    }

    /// Serves no more requests, in this run or any other.
    pub(crate) fn destroy(&self) {
        if let Some(file) = self.take_file() {
            let _then_it_is_refused_without_its_journal = file.delete();
        }
    }

    fn take_file(&self) -> Option<PointFile> {
        match std::mem::replace(&mut *lock(&self.storage), Storage::Closed) {
            Storage::File(file) => Some(file),
            Storage::Memory | Storage::Closed => None,
        }
    }
}

/// The latest rendezvous cookies, in two generations. A client may send one visit through several
/// introduction points, and it should get one circuit.
pub(crate) struct RecentCookies {
    current: HashSet<Cookie>,
    previous: HashSet<Cookie>,
    current_since: Instant,
}

impl RecentCookies {
    pub(crate) fn new(now: Instant) -> Self {
        Self { current: HashSet::new(), previous: HashSet::new(), current_since: now }
    }

    /// Notes `cookie`, and returns whether it is new.
    pub(crate) fn insert(&mut self, cookie: Cookie, now: Instant) -> bool {
        if self.current_since + COOKIE_GENERATION <= now || self.current.len() >= MAX_COOKIES {
            self.previous = std::mem::take(&mut self.current);
            self.current_since = now;
        }
        !self.previous.contains(&cookie) && self.current.insert(cookie)
    }
}
