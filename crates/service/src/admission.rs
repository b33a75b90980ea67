//! Decides which INTRODUCE2 messages earn a rendezvous, and in what order
//! (<https://spec.torproject.org/hspow-spec/common-protocol.html>).
//!
//! ```text
//! parse -+- has a pass -> spent? -> inbox -> check pass -> decrypt ----> queue -+
//!        +- otherwise ------------> inbox -> decrypt -> check Equi-X --> queue -+-> launch
//!        network threads            | low-priority threads               | one task
//! ```

#[cfg(feature = "back-doors")]
pub(crate) mod bare;
mod check;
mod counts;
mod effort;
pub(crate) mod inbox;
mod launch;
mod pacing;
mod queue;
mod report;
mod strain;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tearless_circuits::PostQuantum;
use tearless_host::{Clock, Priority, in_background, lock};
use tearless_pass::Claim;
use tearless_proto::X25519Secret;
use tearless_proto::onion::{Introduction, RequestId, ServiceCapabilities};
use tokio::sync::{Notify, watch};
use tor_hscrypto::time::TimePeriod;

use crate::limit::Limit;
use crate::replay::{Confirmation, CredentialStores, ReplayCache};
use crate::timings::Timings;
pub(crate) use check::AcceptedKey;
use counts::{Counts, Outcome};
pub use counts::{LaneCounts, Requests};
use inbox::{Inbox, Lane};
use launch::Launches;
pub(crate) use launch::{Displaced, EXPIRY_UNDER_LOAD, Launch, keep_launching};
pub use queue::LaunchRate;
pub(crate) use queue::MAX_AGE;
use strain::Strain;

/// How long a thread with nothing to check waits for more, which saves starting another.
const LINGER: Duration = Duration::from_millis(5);
/// A lone request is checked where it arrives, which costs less than waking a thread. This pause
/// between two such checks keeps them to a few hundredths of a network thread, however many
/// services it has.
const LONE_CHECK_INTERVAL: Duration = Duration::from_millis(4);
/// The requests that wait for each thread before one more is worth waking.
const BACKLOG_PER_THREAD: usize = 8;

thread_local! {
    static NEXT_LONE_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// What all of a service's introduction points share.
pub(crate) struct Admission {
    clock: Clock,
    accepted_keys: Mutex<Arc<[AcceptedKey]>>,
    credentials: CredentialStores,
    refuses_classical: bool,
    max_threads: AtomicUsize,
    unchecked: Mutex<Backlog>,
    has_unchecked: Condvar,
    /// Whether the log has been told that a thread could not be started.
    lacks_threads: AtomicBool,
    launches: Mutex<Launches>,
    /// Wakes the task that launches.
    wake: Notify,
    counts: Counts,
    visits: Mutex<Timings>,
    strain: Mutex<Strain>,
    /// Whether a client with a descriptor that suggests no effort is shut out, while one with the
    /// current descriptor gets in.
    pub(crate) calm_is_outbid: watch::Sender<bool>,
}

/// An introduction point, as admission needs it.
pub(crate) struct IntroPoint {
    pub(crate) auth_key: [u8; 32],
    pub(crate) encryption_key: X25519Secret,
    /// What the descriptors that list it offer.
    pub(crate) offer: ServiceCapabilities,
    /// The time period of our descriptors that list it. A stored point may name none.
    pub(crate) period: Option<TimePeriod>,
    pub(crate) replay_cache: ReplayCache,
}

/// The requests that wait to be checked, and the threads that check them.
#[derive(Default)]
struct Backlog {
    inbox: Inbox<Unchecked>,
    threads: usize,
    idle_threads: usize,
}

/// A request that has had no public-key work.
struct Unchecked {
    point: Arc<IntroPoint>,
    body: Vec<u8>,
    pass: Option<Claim>,
}

/// A request that has passed every check.
pub(crate) struct Admitted {
    pub(crate) point: Arc<IntroPoint>,
    pub(crate) id: RequestId,
    pub(crate) introduction: Introduction,
    /// What its proof of work has shown.
    pub(crate) effort: u32,
    pub(crate) lane: Lane,
    /// When it passed them.
    pub(crate) checked: Instant,
    /// The client must hear nothing until its proof or pass is confirmed as spent.
    pub(crate) confirmation: Confirmation,
}

impl Admission {
    /// A service that takes proofs of work has a `rate`, which its launches keep to.
    pub(crate) fn new(
        rate: Option<LaunchRate>,
        credentials: CredentialStores,
        post_quantum: PostQuantum,
        max_threads: usize,
        clock: Clock,
    ) -> Arc<Self> {
        Arc::new(Self {
            clock,
            accepted_keys: Mutex::default(),
            credentials,
            refuses_classical: post_quantum >= PostQuantum::Required,
            max_threads: max_threads.into(),
            unchecked: Mutex::default(),
            has_unchecked: Condvar::new(),
            lacks_threads: false.into(),
            launches: Launches::new(rate).into(),
            wake: Notify::new(),
            counts: Counts::default(),
            visits: Mutex::default(),
            strain: Mutex::default(),
            calm_is_outbid: watch::Sender::new(false),
        })
    }

    /// Changes the most threads that check requests. Those beyond it end once they are idle.
    pub(crate) fn set_max_threads(&self, threads: usize) {
        self.max_threads.store(threads.max(1), Relaxed);
    }

    /// Sets the keys of the descriptors that clients may be holding, likeliest first.
    pub(crate) fn accept_keys(&self, keys: Arc<[AcceptedKey]>) {
        *lock(&self.accepted_keys) = keys;
    }

    /// Waits until a request has been launched or lost. Only one task may wait.
    pub(crate) async fn launched_or_lost(&self) {
        self.counts.changed.notified().await;
    }

    /// What has become of all requests so far.
    pub(crate) fn requests(&self) -> Requests {
        let snapshot = self.counts.snapshot();
        Requests { pass: snapshot.lane(Lane::Pass), work: snapshot.lane(Lane::Work) }
    }

    /// Counts requests that were dropped before they got here. Nobody has seen whether they had
    /// passes.
    pub(crate) fn count_shed(&self, count: u32) {
        self.counts.add_many(Lane::Work, Outcome::Shed, count.into());
    }

    /// Counts a launch whose circuit did not reach the rendezvous point.
    pub(crate) fn count_failure(&self, lane: Lane) {
        self.counts.add(lane, Outcome::Failed);
    }

    /// Counts a visitor who has asked for a first stream. Its request was `checked` at that time.
    pub(crate) fn count_visit(&self, checked: Instant) {
        lock(&self.visits).add(tearless_host::now() - checked);
    }

    /// The visitors so far, and how long they waited.
    pub(crate) fn visits(&self) -> Timings {
        *lock(&self.visits)
    }

    /// Why requests have lately been shed or have had to wait, if they have.
    pub(crate) fn limit(&self) -> Option<Limit> {
        lock(&self.strain).limit()
    }

    /// Counts a launch whose circuit no visitor used.
    pub(crate) fn count_abandoned(&self, lane: Lane) {
        self.counts.add(lane, Outcome::Abandoned);
    }

    /// Takes the requests that came through `point`. It never waits, and checks at most one.
    pub(crate) fn submit(self: &Arc<Self>, point: &Arc<IntroPoint>, bodies: Vec<Vec<u8>>) {
        let now = self.clock.now();
        let rng = &mut rand::rng();
        let mut backlog = lock(&self.unchecked);
        for body in bodies {
            match self.screen(point, body, now) {
                Ok((lane, request)) => {
                    if backlog.inbox.push(lane, request, rng).is_some() {
                        self.counts.add(lane, Outcome::Shed);
                    }
                }
                Err((lane, outcome)) => self.counts.add(lane, outcome),
            }
        }
        if backlog.inbox.len() == 1
            && backlog.threads == 0
            && NEXT_LONE_CHECK.get() <= Some(tearless_host::now())
            && let Some((lane, request)) = backlog.inbox.take(rng)
        {
            NEXT_LONE_CHECK.set(Some(tearless_host::now() + LONE_CHECK_INTERVAL));
            drop(backlog);
            return self.check_and_enqueue(lane, request, Self::check);
        }
        let max_threads = self.max_threads.load(Relaxed);
        let needed = backlog.inbox.len().div_ceil(BACKLOG_PER_THREAD).min(max_threads);
        if backlog.idle_threads > 0 && needed > backlog.threads - backlog.idle_threads {
            self.has_unchecked.notify_one();
        } else if needed > backlog.threads {
            backlog.threads += 1;
            tokio::spawn(self.clone().check_in_background());
        }
    }

    /// Checks `request`, and queues it or counts why not. A request that causes a panic counts as
    /// invalid, so that it holds up no other.
    fn check_and_enqueue(
        &self,
        lane: Lane,
        request: Unchecked,
        check: impl Fn(&Self, Unchecked) -> Result<Admitted, Outcome>,
    ) {
        let checked = catch_unwind(AssertUnwindSafe(|| check(self, request)));
        match checked.unwrap_or(Err(Outcome::Invalid)) {
            Ok(request) => self.enqueue(request),
            Err(outcome) => self.counts.add(lane, outcome),
        }
    }

    /// Checks requests on a thread of low priority, until none is left.
    async fn check_in_background(self: Arc<Self>) {
        self.wake.notify_one();
        let admission = self.clone();
        let checking = in_background(Priority::Low, move || admission.check_all(Self::check));
        if checking.await.is_none() {
            lock(&self.unchecked).threads -= 1;
            if !self.lacks_threads.swap(true, Relaxed) {
                tracing::warn!(
                    "Cannot start a thread to check an onion service's requests, and visitors \
                     wait until one starts. Raise the limit on processes or on memory."
                );
            }
        }
    }

    /// Checks one request after another. Returns when the inbox has been empty for a moment.
    fn check_all(&self, check: impl Fn(&Self, Unchecked) -> Result<Admitted, Outcome>) {
        let rng = &mut rand::rng();
        let mut backlog = lock(&self.unchecked);
        loop {
            if let Some((lane, request)) = backlog.inbox.take(rng) {
                drop(backlog);
                let began = Instant::now();
                self.check_and_enqueue(lane, request, &check);
                let cost = began.elapsed();
                backlog = lock(&self.unchecked);
                backlog.inbox.charge(lane, cost);
                continue;
            }
            backlog.idle_threads += 1;
            let waited = self.has_unchecked.wait_timeout(backlog, LINGER);
            let (woken, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            backlog = woken;
            backlog.idle_threads -= 1;
            if wait.timed_out() && backlog.inbox.len() == 0 {
                backlog.threads -= 1;
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests;
