//! A client's links: one to each first hop, whatever address it is named by.
//!
//! A second link helps traffic analysis, and lets a guard ban us (see [`super::bucket`]). So a link
//! is replaced only once it has ended, and while the relay may still count the old one, circuits
//! are paced.

mod connect;
mod redial;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_host::{Ends, OncePerMinute, lock};
use tearless_proto::link::Padding;
use tearless_proto::{LinkSpecifiers, RelayIdentity, Violation};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::bucket::{Bucket, CircuitLimit, CircuitPriority};
use super::parting::{GUARDS_RETRY, GUARDS_TIMEOUT, Leftover, Parting};
use super::silence::LONGEST_WAIT;
use super::{Link, LinkContext};
use crate::Error;
pub use connect::DialFailure;
use connect::{Dial, Unroutable};
use redial::Redials;

/// How often a circuit that waits for a stalled link, or for its turn, looks again.
const RECHECK: Duration = Duration::from_millis(250);
/// A link that is replaced this soon after the machine woke did not outlive the sleep.
const JUST_WOKEN: Duration = Duration::from_secs(10);

/// The links on which a client or a service begins circuits.
pub struct FirstHops {
    shared: Arc<Shared>,
    /// By the RSA identity, which unlike the other is always given.
    hops: Mutex<HashMap<[u8; 20], Arc<Mutex<Hop>>>>,
    predecessor: Predecessor,
}

struct Shared {
    context: Arc<LinkContext>,
    limit: Mutex<Option<CircuitLimit>>,
    /// The [`LinkHistory`] may have grown.
    changed: Notify,
    pacing_notice: OncePerMinute,
    redials: Redials,
}

/// One relay.
struct Hop {
    /// The latest try at a link.
    dial: Option<Dial>,
    /// The latest link, until the next has been made.
    link: Option<Arc<Link>>,
    /// How long that link had been stalled in all, when the bucket last allowed for it.
    time_stalled: Duration,
    /// The connections that have failed in their handshakes since.
    failed_handshakes: Vec<(Parting, Option<Ends>)>,
    /// The dials since that found no route to it.
    unroutable: Unroutable,
    /// Until then the relay may count an earlier connection beside the present one.
    doubled_until: Option<Instant>,
    /// It may count these as well, unless we prove that they have ended.
    leftovers: Vec<Leftover>,
    /// Whether it might have counted any at the last look.
    was_doubled: bool,
    /// Whether the last process may have left it a connection, and we have yet to make ours.
    awaits_first_link: bool,
    bucket: Bucket,
    /// When the machine last woke, and how long it had slept.
    last_sleep: Option<(Instant, Duration)>,
}

/// What relays may know of us, which a process must pass on to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinkHistory {
    /// Whether a link is open. If the process dies, its relay may not hear of that.
    pub has_open_links: bool,
    /// Until then some relay may count a connection that we have dropped.
    pub counted_until: Option<Instant>,
    /// Whether some relay's bucket is more than half empty.
    pub is_busy: bool,
}

struct Predecessor {
    history: LinkHistory,
    succeeded_at: Instant,
}

/// How soon a relay could be asked for a circuit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    /// Now.
    Ready,
    /// Once it has been dialled.
    Unconnected,
    /// Once a dial ends, which began this long ago.
    Dialling(Duration),
    /// Its link is stalled, or its bucket is too low.
    Blocked,
}

/// The right to ask for one circuit. It is to be held until the relay has answered.
pub struct CreatePermit {
    hop: Arc<Mutex<Hop>>,
    shared: Arc<Shared>,
}

impl FirstHops {
    /// No links yet, after a process that left this `history`.
    pub fn new(context: Arc<LinkContext>, history: LinkHistory) -> Self {
        let shared = Shared {
            context,
            limit: Mutex::default(),
            changed: Notify::new(),
            pacing_notice: OncePerMinute::default(),
            redials: Redials::new(),
        };
        let predecessor = Predecessor { history, succeeded_at: Instant::now() };
        Self { shared: shared.into(), hops: Mutex::default(), predecessor }
    }

    /// Drops the pauses that make a client's redials look like tor's. A relay has no need to hide.
    pub fn redial_at_once(&self) {
        self.shared.redials.waive();
    }

    /// Whether the latest dial was refused, by its relay or by a router.
    pub fn was_refused(&self) -> bool {
        self.shared.redials.was_refused()
    }

    /// Takes in the rule of a new consensus.
    pub fn set_limit(&self, limit: Option<CircuitLimit>) {
        *lock(&self.shared.limit) = limit;
    }

    /// The link to `relay`, opened if need be.
    pub async fn get(
        &self,
        relay: &LinkSpecifiers,
        padding: Padding,
    ) -> Result<Arc<Link>, DialFailure> {
        drop(self.shared.context.offline.subscribe().wait_for(|offline| !offline).await);
        let hop = self.hop(relay.identity());
        let dial = {
            let mut state = lock(&hop);
            match state.dial.clone().filter(Dial::is_alive) {
                Some(dial) => dial,
                None => {
                    let dial = Dial::start(self.shared.clone(), hop.clone(), relay, padding)?;
                    state.dial.insert(dial).clone()
                }
            }
        };
        let link = dial.outcome_for(relay).await?;
        match link.peer.identity {
            Some(proven) if relay.identity().is_proven_by(&proven) => Ok(link),
            _ => Err(DialFailure::blameless(Violation::WrongIdentity.into())),
        }
    }

    /// Waits until a circuit may be asked for on `link`, which came from [`Self::get`].
    pub async fn take_turn(
        &self,
        link: &Link,
        claim: CircuitPriority,
    ) -> Result<CreatePermit, Error> {
        let hop = self.hop(&link.peer.identity.ok_or(Error::Closed)?);
        loop {
            link.failure().map_or(Ok(()), Err)?;
            let wait = {
                let mut state = lock(&hop);
                let wait = state.wait(link, claim, self.shared.limit());
                if wait.is_none() {
                    state.bucket.begin_request();
                }
                wait
            };
            let Some(wait) = wait else {
                return Ok(CreatePermit { hop, shared: self.shared.clone() });
            };
            if claim != CircuitPriority::Spare
                && !link.is_stalled()
                && self.shared.pacing_notice.is_due()
            {
                tracing::info!(
                    "A guard may still count a link that we have dropped. Circuits are being held \
                     back, so that it does not ban this address."
                );
            }
            // Those who wait for one token wake in no fixed order, so none of them starves.
            sleep(wait.min(RECHECK) + RECHECK.mul_f64(rand::random::<f64>() / 10.0)).await;
        }
    }

    /// How soon `relay` could be asked for a circuit.
    pub fn readiness(&self, relay: &RelayIdentity, claim: CircuitPriority) -> Readiness {
        let Some(hop) = lock(&self.hops).get(&relay.rsa).cloned() else {
            return Readiness::Unconnected;
        };
        let mut hop = lock(&hop);
        let Some(link) = hop.link.clone().filter(|link| link.is_open()) else {
            let dialling = hop.dial.as_ref().and_then(Dial::running_for);
            return dialling.map_or(Readiness::Unconnected, Readiness::Dialling);
        };
        if link.is_mute() || hop.wait(&link, claim, self.shared.limit()).is_some() {
            return Readiness::Blocked;
        }
        Readiness::Ready
    }

    /// Whether circuits are short at every first hop: its link is gone or stalled, or it is paced and
    /// has none to spare.
    pub fn are_all_held_up(&self) -> bool {
        let is_free = |hop: &Arc<Mutex<Hop>>| {
            let mut hop = lock(hop);
            let link = hop.link.clone().filter(|link| link.is_open());
            link.is_some_and(|link| {
                hop.wait(&link, CircuitPriority::Spare, self.shared.limit()).is_none()
            })
        };
        !lock(&self.hops).values().any(is_free)
    }

    /// Checks each link soon, because the machine may have slept. It is known to have for `asleep`.
    pub fn note_waking(&self, asleep: Duration) {
        for hop in lock(&self.hops).values() {
            let mut hop = lock(hop);
            hop.last_sleep = Some((Instant::now(), asleep));
            hop.link.iter().for_each(|link| link.note_waking());
        }
    }

    /// How long circuits will yet be paced at the first hop where that lasts longest.
    pub fn paced_for(&self) -> Option<Duration> {
        self.shared.limit()?;
        let latest = lock(&self.hops).values().filter_map(|hop| lock(hop).paced_until()).max();
        latest?.checked_duration_since(Instant::now())
    }

    /// What relays may know of us now.
    pub fn history(&self) -> LinkHistory {
        let inherited = self.predecessor.history;
        let mut history = LinkHistory { is_busy: false, ..inherited };
        history.has_open_links &= self.predecessor.succeeded_at.elapsed() < GUARDS_TIMEOUT
            && lock(&self.hops).values().all(|hop| lock(hop).awaits_first_link);
        let limit = self.shared.limit();
        for hop in lock(&self.hops).values() {
            let hop = lock(hop);
            history.has_open_links |= hop.link.as_ref().is_some_and(|link| link.is_open());
            history.counted_until = history.counted_until.max(hop.counted_until());
            history.is_busy |= limit.is_some_and(|limit| hop.bucket.is_half_spent(limit));
        }
        history.counted_until.take_if(|until| *until <= Instant::now());
        history
    }

    /// What relays may know of us if the process ends now, and so closes its links.
    pub fn history_at_exit(&self) -> LinkHistory {
        let mut history = self.history();
        let has_own_links = lock(&self.hops).values().any(|hop| lock(hop).link.is_some());
        history.has_open_links &= !has_own_links;
        history
    }

    /// Waits until the history may have grown.
    pub async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    fn hop(&self, relay: &RelayIdentity) -> Arc<Mutex<Hop>> {
        let mut hops = lock(&self.hops);
        if let Some(hop) = hops.get(&relay.rsa) {
            return hop.clone();
        }
        // A single onion service dials relay after relay.
        hops.retain(|_, hop| Arc::strong_count(hop) > 1 || lock(hop).matters(self.shared.limit()));
        let hop = Arc::new(Mutex::new(self.predecessor.bequest(self.shared.limit())));
        hops.insert(relay.rsa, hop.clone());
        hop
    }
}

impl Predecessor {
    /// The record on disk names no relay, so each is taken to be as badly off as the worst.
    fn bequest(&self, limit: Option<CircuitLimit>) -> Hop {
        let LinkHistory { has_open_links, counted_until, is_busy } = self.history;
        let spent = if is_busy { 1.0 } else { 0.5 };
        let is_known = self.history != LinkHistory::default();
        Hop {
            dial: None,
            link: None,
            time_stalled: Duration::ZERO,
            failed_handshakes: Vec::new(),
            unroutable: Unroutable::default(),
            doubled_until: counted_until,
            leftovers: Vec::new(),
            was_doubled: false,
            awaits_first_link: has_open_links && self.succeeded_at.elapsed() < GUARDS_TIMEOUT,
            bucket: Bucket::new(if is_known { spent } else { 0.0 }, self.succeeded_at, limit),
            last_sleep: None,
        }
    }
}

impl Shared {
    fn limit(&self) -> Option<CircuitLimit> {
        *lock(&self.limit)
    }
}

impl Hop {
    /// How long a circuit on `link` must wait at least, if it must.
    fn wait(
        &mut self,
        link: &Link,
        claim: CircuitPriority,
        limit: Option<CircuitLimit>,
    ) -> Option<Duration> {
        if link.is_stalled() {
            return Some(RECHECK);
        }
        let limit = limit?;
        let time_stalled = lock(&link.state).time_stalled;
        if time_stalled > self.time_stalled {
            self.bucket.discount(time_stalled - self.time_stalled, limit);
            self.time_stalled = time_stalled;
            if self.was_doubled {
                self.await_next_retry();
            }
        }
        self.was_doubled = Some(Instant::now()) < self.paced_until();
        self.bucket.wait(claim, limit).filter(|_| self.was_doubled || limit.least_connections == 1)
    }

    /// The relay will hear of an old connection's end from the reset that its next retry draws. An
    /// earlier retry may have been lost, or no process of ours was there to know.
    fn await_next_retry(&mut self) {
        self.doubled_until = self.doubled_until.max(Some(Instant::now() + GUARDS_RETRY));
    }

    fn paced_until(&self) -> Option<Instant> {
        self.leftovers.iter().map(|leftover| leftover.until).chain(self.doubled_until).max()
    }

    /// The connections that have ended since the latest link was made, that one included.
    fn partings(&self) -> impl Iterator<Item = (Parting, Option<Ends>)> {
        let link = self.link.as_ref().and_then(|link| {
            Some((link.parting()?, link.socket.as_ref().map(|socket| socket.ends())))
        });
        link.into_iter().chain(self.failed_handshakes.iter().copied())
    }

    fn counted_until(&self) -> Option<Instant> {
        // If the process ends now, a link that is stalled is as good as given up.
        let open = self.link.as_ref().filter(|link| link.is_open());
        let stalled = open.and_then(|link| lock(&link.state).stalled_since);
        let stalled = stalled.map(|since| Parting::Silent { since, at: since + LONGEST_WAIT });
        let partings = self.partings().map(|(parting, _)| parting).chain(stalled);
        partings.filter_map(Parting::latest_end).chain(self.paced_until()).max()
    }

    fn matters(&self, limit: Option<CircuitLimit>) -> bool {
        self.dial.as_ref().is_some_and(Dial::is_alive)
            || Some(Instant::now()) < self.counted_until()
            || limit.is_some_and(|limit| self.bucket.is_half_spent(limit))
    }

    /// Takes `link` in place of the last, and works out how long the relay may count both.
    fn replace_link(&mut self, link: Arc<Link>, limit: Option<CircuitLimit>) {
        let now = Instant::now();
        let was_doubled_until = self.doubled_until;
        self.leftovers.retain(|leftover| now < leftover.until);
        for (parting, ends) in self.partings().collect::<Vec<_>>() {
            let Some(until) = parting.latest_end() else { continue };
            // A path that fails may also swallow the end of the connection before.
            let stands_alone = parting.cut_off_at().is_some_and(|at| Some(at) >= was_doubled_until);
            match ends.filter(|_| stands_alone) {
                Some(ends) => self.leftovers.push(Leftover { ends, until }),
                None => self.doubled_until = self.doubled_until.max(Some(until)),
            }
        }
        if self.awaits_first_link {
            self.await_next_retry();
        }
        // Our timers stand still while the machine sleeps, but the relay refills its bucket.
        let last_sleep = self.last_sleep.take().filter(|&(woke, _)| now < woke + JUST_WOKEN);
        if let Some(((_, asleep), limit)) = last_sleep.zip(limit) {
            self.bucket.refill(asleep, limit);
        }
        self.link = Some(link);
        self.time_stalled = Duration::ZERO;
        self.failed_handshakes.clear();
        self.unroutable = Unroutable::default();
        self.awaits_first_link = false;
    }
}

impl Drop for CreatePermit {
    fn drop(&mut self) {
        let Some(limit) = self.shared.limit() else {
            return lock(&self.hop).bucket.end_request(None);
        };
        let bucket = &mut lock(&self.hop).bucket;
        let was_busy = bucket.is_half_spent(limit);
        bucket.end_request(Some(limit));
        if !was_busy && bucket.is_half_spent(limit) {
            self.shared.changed.notify_one();
        }
    }
}
