//! Keeps a client's links: one to each first hop, whatever address it is named by
//! (<https://spec.torproject.org/tor-spec/channels.html>).
//!
//! A second link helps traffic analysis, and lets a guard ban us (see [`super::bucket`]). So a link
//! is replaced only once it has ended, and while the relay may still count the old one, circuits
//! are paced.

mod carriers;
mod connect;
mod dials;
mod redial;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tearless_host::{Ends, OncePerMinute, lock};
use tearless_proto::link::Padding;
use tearless_proto::{LinkSpecifiers, RelayIdentity, Violation};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::bucket::{Bucket, CircuitLimit, CircuitPriority};
use super::dial_rules::{DialRules, Place};
use super::disconnect::{Disconnect, GUARDS_RETRY, GUARDS_TIMEOUT, HalfOpen};
use super::reach::BridgeRoute;
use super::silence::LONGEST_WAIT;
use super::transports::Programs;
use super::{Link, LinkContext};
use crate::Error;
use crate::events::Route as Carrier;
pub use connect::DialFailure;
use connect::Unroutable;
use dials::{Dial, Dials};
use redial::Redials;

/// How often a circuit that waits for a stalled link, or for a token, looks again.
const RECHECK: Duration = Duration::from_millis(250);
/// A link that is replaced this soon after the machine woke did not outlive the sleep.
const JUST_WOKEN: Duration = Duration::from_secs(10);
/// On a full uplink, the end of a closed link waits behind its data, and a new link can overtake it.
const BACKLOG_TIME: Duration = Duration::from_secs(60);
/// In this time an uplink of 128 kbit/s sends what the kernel holds for two links that have closed.
pub const DRAIN_TIME: Duration = Duration::from_secs(5);

/// The links on which a client or a service begins circuits.
pub struct FirstHops {
    shared: Arc<Shared>,
    hops: Mutex<HashMap<HopName, Arc<Mutex<FirstHop>>>>,
    dials: Dials,
    previous_process: PreviousProcess,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum HopName {
    /// The RSA identity, because the Ed25519 identity is not always known.
    Identity([u8; 20]),
    /// The address of a bridge whose identity is yet to be learned.
    Address(SocketAddr),
}

struct Shared {
    context: Arc<LinkContext>,
    limit: Mutex<Option<CircuitLimit>>,
    /// Signals that the [`LinkHistory`] may have changed.
    changed: Notify,
    /// Set if the log is told when circuits are held back.
    pacing_notice: OnceLock<OncePerMinute>,
    redials: Redials,
    /// No dial begins sooner. See [`LinkHistory::draining_until`].
    first_dial_at: Option<Instant>,
    programs: Programs,
    /// Limits the warnings about proxies, transports and bridges.
    carrier_warning: Mutex<OncePerMinute>,
}

/// What we know of our connections to one relay.
struct FirstHop {
    /// The latest attempt at a link.
    dial: Option<Dial>,
    /// The latest link, until the next has been made.
    link: Option<Arc<Link>>,
    /// What carries that link.
    carrier: Carrier,
    /// How long that link had been stalled in all, when the bucket last allowed for it.
    time_stalled: Duration,
    /// The connections that have failed in their handshakes since that link was made.
    failed_handshakes: Vec<EndedConnection>,
    /// Counts the dials since then that found no route to the relay.
    unroutable: Unroutable,
    /// Until then the relay may count an earlier connection beside the present one.
    counted_twice_until: Option<Instant>,
    /// The relay may count these as well, unless we prove that they have ended.
    half_open: Vec<HalfOpen>,
    /// Whether it might have counted an earlier connection when we last looked.
    was_counted_twice: bool,
    /// Whether the last process may have left it a connection, and we have yet to make ours.
    awaits_first_link: bool,
    bucket: Bucket,
    last_sleep: Option<Sleep>,
}

#[derive(Clone, Copy)]
struct EndedConnection {
    disconnect: Disconnect,
    /// Its two addresses, if it had a real socket.
    ends: Option<Ends>,
}

/// A time for which the machine was suspended.
struct Sleep {
    woke: Instant,
    length: Duration,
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
    /// Until then requests for circuits may be on their way over links that have closed. They can
    /// empty a bucket, which is harmless only while the relay counts no second connection.
    pub draining_until: Option<Instant>,
}

struct PreviousProcess {
    history: LinkHistory,
    replaced_at: Instant,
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
    hop: Arc<Mutex<FirstHop>>,
    shared: Arc<Shared>,
}

impl FirstHops {
    /// Starts with no links. `history` is what the previous process left.
    pub fn new(context: Arc<LinkContext>, history: LinkHistory) -> Self {
        let shared = Shared {
            context,
            limit: Mutex::default(),
            changed: Notify::new(),
            pacing_notice: OnceLock::new(),
            redials: Redials::new(),
            first_dial_at: history.draining_until,
            programs: Programs::default(),
            carrier_warning: Mutex::default(),
        };
        let previous_process = PreviousProcess { history, replaced_at: Instant::now() };
        Self {
            shared: shared.into(),
            hops: Mutex::default(),
            dials: Dials::default(),
            previous_process,
        }
    }

    /// Drops the pauses that make a client's redials look like tor's. A relay has no need to hide.
    pub fn redial_at_once(&self) {
        self.shared.redials.disable();
    }

    /// From now on, tells the log when circuits are held back. That is for the operator of a
    /// service. In a client's log the line would show the time of a visit.
    pub fn log_pacing(&self) {
        self.shared.pacing_notice.get_or_init(OncePerMinute::default);
    }

    /// Whether the latest dial was refused, by its relay or by a router.
    pub fn was_refused(&self) -> bool {
        self.shared.redials.was_refused()
    }

    /// Takes in the rule of a new consensus.
    pub fn set_limit(&self, limit: Option<CircuitLimit>) {
        *lock(&self.shared.limit) = limit;
    }

    /// Puts `rules` into force. When this returns, the dials, links and transports that break them
    /// have ended, and nothing more is sent for them.
    pub fn reconfigure(&self, rules: DialRules) {
        let Shared { context, redials, programs, carrier_warning, .. } = &*self.shared;
        if self.dials.reconfigure(context, rules) {
            let rules = context.rules();
            programs.retain(|launch| rules.needs(launch));
            redials.forget();
            *lock(carrier_warning) = OncePerMinute::default();
        }
    }

    /// Ends the dials and links whose first hops are not to be kept. `keep` gets the identity, if that
    /// is known, and the address. It must not call back.
    pub fn close_unless(&self, keep: impl Fn(Option<&RelayIdentity>, SocketAddr) -> bool) {
        self.dials.end_unless(keep);
    }

    /// Closes every link and kills the programs of transports, and makes dialling wait until this is
    /// undone.
    pub fn set_offline(&self, offline: bool) {
        self.shared.context.offline.send_replace(offline);
        self.shared.programs.retain(|_| !offline);
    }

    /// Changes when we pad the links that are open.
    pub fn pad_open_links(&self, padding: Padding) {
        for hop in lock(&self.hops).values() {
            if let Some(link) = &lock(hop).link {
                link.padding.send_replace(padding);
            }
        }
    }

    /// The link to `relay`, opened if need be. While bridges are in use, none is opened.
    pub async fn get(
        &self,
        relay: &LinkSpecifiers,
        padding: Padding,
    ) -> Result<Arc<Link>, DialFailure> {
        self.get_at(&Place::Relay(relay.addresses().to_vec()), relay.identity(), padding).await
    }

    /// The link to a bridge, which is opened only if `route` is in use. The bridge must prove the
    /// identity of its route, and the one that is `known` from an earlier link.
    pub async fn get_bridge(
        &self,
        route: &BridgeRoute,
        known: Option<&RelayIdentity>,
        padding: Padding,
    ) -> Result<Arc<Link>, DialFailure> {
        let place = Place::Bridge(route.clone());
        let identity = match (route.identity, known) {
            (Some(named), Some(known)) if named.rsa != known.rsa => return Err(wrong_identity()),
            (Some(named), Some(known)) => {
                RelayIdentity { ed25519: named.ed25519.or(known.ed25519), ..named }
            }
            (Some(identity), None) | (None, Some(&identity)) => identity,
            (None, None) => self.identify(&place, route.address, padding).await?,
        };
        self.get_at(&place, &identity, padding).await
    }

    async fn get_at(
        &self,
        place: &Place,
        identity: &RelayIdentity,
        padding: Padding,
    ) -> Result<Arc<Link>, DialFailure> {
        let dial = self.dial(&self.hop(identity), place, Some(*identity), padding)?;
        let link = dial.outcome_for(place).await?;
        match link.peer.identity {
            Some(proven) if identity.is_proven_by(&proven) => Ok(link),
            _ => Err(wrong_identity()),
        }
    }

    /// Learns who the bridge at `address` is, and keeps the link as the one to that identity.
    async fn identify(
        &self,
        place: &Place,
        address: SocketAddr,
        padding: Padding,
    ) -> Result<RelayIdentity, DialFailure> {
        let unnamed = self.hop_named(HopName::Address(address));
        let dial = self.dial(&unnamed, place, None, padding)?;
        let link = dial.clone().outcome_for(place).await?;
        let identity = link.peer.identity.ok_or_else(wrong_identity)?;
        let carrier = lock(&unnamed).carrier;
        let named = self.hop(&identity);
        let earlier = {
            let mut named = lock(&named);
            let earlier = named.dial.clone().filter(Dial::is_alive);
            if earlier.is_none() {
                named.dial = Some(dial.clone());
                named.replace_link(link.clone(), carrier, self.shared.limit());
            }
            earlier
        };
        // Another line leads to the same bridge, and one link is enough.
        if let Some(earlier) = earlier.filter(|earlier| !earlier.is(&dial)) {
            link.cut_off();
            lock(&unnamed).dial = Some(earlier);
        }
        Ok(identity)
    }

    /// The dial of `hop` that is running or has made its link, or else a new one.
    fn dial(
        &self,
        hop: &Arc<Mutex<FirstHop>>,
        place: &Place,
        identity: Option<RelayIdentity>,
        padding: Padding,
    ) -> Result<Dial, DialFailure> {
        let mut state = lock(hop);
        if let Some(dial) = state.dial.clone().filter(Dial::is_alive) {
            return Ok(dial);
        }
        let dial = self.dials.start(&self.shared, hop, place, identity, padding)?;
        Ok(state.dial.insert(dial).clone())
    }

    /// Waits until a circuit may be asked for on `link`, which came from [`Self::get`].
    pub async fn wait_to_create(
        &self,
        link: &Link,
        priority: CircuitPriority,
    ) -> Result<CreatePermit, Error> {
        let hop = self.hop(&link.peer.identity.ok_or(Error::Closed)?);
        loop {
            if let Some(failure) = link.failure() {
                return Err(failure);
            }
            let wait = {
                let mut state = lock(&hop);
                let limit = self.shared.limit();
                let wait = state.wait(link, priority, limit);
                if wait.is_none() {
                    let was_busy = state.is_busy(limit);
                    state.bucket.begin_request();
                    if !was_busy && state.is_busy(limit) {
                        self.shared.changed.notify_one();
                    }
                }
                wait
            };
            let Some(wait) = wait else {
                return Ok(CreatePermit { hop, shared: self.shared.clone() });
            };
            if priority != CircuitPriority::Spare
                && !link.is_stalled()
                && self.shared.pacing_notice.get().is_some_and(OncePerMinute::is_due)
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
    pub fn readiness(&self, relay: &RelayIdentity, priority: CircuitPriority) -> Readiness {
        let Some(hop) = lock(&self.hops).get(&HopName::Identity(relay.rsa)).cloned() else {
            return Readiness::Unconnected;
        };
        let mut hop = lock(&hop);
        let Some(link) = hop.link.clone().filter(|link| link.is_open()) else {
            let dialling = hop.dial.as_ref().and_then(Dial::running_for);
            return dialling.map_or(Readiness::Unconnected, Readiness::Dialling);
        };
        if link.is_unresponsive() || hop.wait(&link, priority, self.shared.limit()).is_some() {
            return Readiness::Blocked;
        }
        Readiness::Ready
    }

    /// Whether circuits are short at every first hop: its link is gone or stalled, or it is paced
    /// and has none to spare.
    pub fn are_all_held_up(&self) -> bool {
        let is_free = |hop: &Arc<Mutex<FirstHop>>| {
            let mut hop = lock(hop);
            let link = hop.link.clone().filter(|link| link.is_open());
            link.is_some_and(|link| {
                hop.wait(&link, CircuitPriority::Spare, self.shared.limit()).is_none()
            })
        };
        !lock(&self.hops).values().any(is_free)
    }

    /// Checks each link soon, because the machine may have slept. `asleep` is how long it is known
    /// to have slept.
    pub fn note_waking(&self, asleep: Duration) {
        for hop in lock(&self.hops).values() {
            let mut hop = lock(hop);
            hop.last_sleep = Some(Sleep { woke: Instant::now(), length: asleep });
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
        let inherited = self.previous_process.history;
        let mut history = LinkHistory { is_busy: false, ..inherited };
        // The previous process's links count until they time out, or we have made one of our own.
        history.has_open_links &= self.previous_process.replaced_at.elapsed() < GUARDS_TIMEOUT
            && lock(&self.hops).values().all(|hop| lock(hop).awaits_first_link);
        let limit = self.shared.limit();
        for hop in lock(&self.hops).values() {
            let hop = lock(hop);
            history.has_open_links |= hop.link.as_ref().is_some_and(|link| link.is_open());
            history.counted_until = history.counted_until.max(hop.counted_until());
            history.is_busy |= hop.is_busy(limit);
        }
        history.counted_until.take_if(|until| *until <= Instant::now());
        history.draining_until.take_if(|until| *until <= Instant::now());
        history
    }

    /// What relays may know of us if the process ends now, and so closes its links.
    pub fn history_at_exit(&self) -> LinkHistory {
        let mut history = self.history();
        let has_own_links = lock(&self.hops).values().any(|hop| lock(hop).link.is_some());
        history.has_open_links &= !has_own_links;
        if self.shared.context.blocked.are_lasting() {
            history.counted_until = history.counted_until.max(Some(Instant::now() + BACKLOG_TIME));
            history.draining_until = history.is_busy.then(|| Instant::now() + DRAIN_TIME);
        }
        history
    }

    /// Waits until the history may have changed.
    pub async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    fn hop(&self, relay: &RelayIdentity) -> Arc<Mutex<FirstHop>> {
        self.hop_named(HopName::Identity(relay.rsa))
    }

    fn hop_named(&self, name: HopName) -> Arc<Mutex<FirstHop>> {
        let mut hops = lock(&self.hops);
        if let Some(hop) = hops.get(&name) {
            return hop.clone();
        }
        // A single onion service dials relay after relay, so those that no longer matter go.
        hops.retain(|_, hop| Arc::strong_count(hop) > 1 || lock(hop).matters(self.shared.limit()));
        let hop = Arc::new(Mutex::new(self.previous_process.initial_state(self.shared.limit())));
        hops.insert(name, hop.clone());
        hop
    }
}

fn wrong_identity() -> DialFailure {
    DialFailure::blameless(Violation::WrongIdentity.into())
}

impl PreviousProcess {
    /// The record on disk names no relay, so each is taken to be as badly off as the worst.
    fn initial_state(&self, limit: Option<CircuitLimit>) -> FirstHop {
        let LinkHistory { has_open_links, counted_until, is_busy, draining_until } = self.history;
        let refills_from = draining_until.unwrap_or(self.replaced_at);
        let spent = if is_busy { 1.0 } else { 0.5 };
        let is_known = self.history != LinkHistory::default();
        FirstHop {
            dial: None,
            link: None,
            carrier: Carrier::Direct,
            time_stalled: Duration::ZERO,
            failed_handshakes: Vec::new(),
            unroutable: Unroutable::default(),
            counted_twice_until: counted_until,
            half_open: Vec::new(),
            was_counted_twice: false,
            awaits_first_link: has_open_links && self.replaced_at.elapsed() < GUARDS_TIMEOUT,
            bucket: Bucket::new(if is_known { spent } else { 0.0 }, refills_from, limit),
            last_sleep: None,
        }
    }
}

impl Shared {
    fn limit(&self) -> Option<CircuitLimit> {
        *lock(&self.limit)
    }
}

impl FirstHop {
    /// How long a circuit on `link` must wait at least, if it must.
    fn wait(
        &mut self,
        link: &Link,
        priority: CircuitPriority,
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
            if self.was_counted_twice {
                self.await_next_retry();
            }
        }
        self.was_counted_twice = Some(Instant::now()) < self.paced_until();
        let could_be_banned = self.was_counted_twice || limit.least_connections == 1;
        self.bucket.wait(priority, limit).filter(|_| could_be_banned)
    }

    /// Paces circuits until the relay has retransmitted on the old connection once more. Our kernel
    /// answers that with a reset, from which the relay learns that the connection has ended.
    fn await_next_retry(&mut self) {
        self.counted_twice_until =
            self.counted_twice_until.max(Some(Instant::now() + GUARDS_RETRY));
    }

    fn paced_until(&self) -> Option<Instant> {
        self.half_open
            .iter()
            .map(|connection| connection.until)
            .chain(self.counted_twice_until)
            .max()
    }

    /// The connections that have ended since the latest link was made, that one included.
    fn disconnects(&self) -> impl Iterator<Item = EndedConnection> {
        let link = self.link.as_ref().and_then(|link| {
            let socket = link.socket.as_ref().filter(|_| self.carrier == Carrier::Direct);
            let disconnect = match self.carrier {
                Carrier::Proxy => link.disconnect_beyond_proxy()?,
                // A relay does not count the connections that come through a transport.
                Carrier::Direct | Carrier::Transport => link.disconnect()?,
            };
            Some(EndedConnection { disconnect, ends: socket.map(|socket| socket.ends()) })
        });
        link.into_iter().chain(self.failed_handshakes.iter().copied())
    }

    fn counted_until(&self) -> Option<Instant> {
        // If the process ends now, a link that is stalled is as good as given up.
        let open = self.link.as_ref().filter(|link| link.is_open());
        let stalled = open.and_then(|link| lock(&link.state).stalled_since);
        let stalled = stalled.map(|since| Disconnect::Silent { since, at: since + LONGEST_WAIT });
        let disconnects = self.disconnects().map(|ended| ended.disconnect).chain(stalled);
        disconnects.filter_map(Disconnect::latest_end).chain(self.paced_until()).max()
    }

    /// Whether forgetting this relay could get us banned there, or lose a link.
    fn matters(&self, limit: Option<CircuitLimit>) -> bool {
        self.dial.as_ref().is_some_and(Dial::is_alive)
            || Some(Instant::now()) < self.counted_until()
            || self.is_busy(limit)
    }

    fn is_busy(&self, limit: Option<CircuitLimit>) -> bool {
        limit.is_some_and(|limit| self.bucket.is_half_spent(limit))
    }

    /// Takes `link` in place of the last, and works out how long the relay may count both.
    fn replace_link(&mut self, link: Arc<Link>, carrier: Carrier, limit: Option<CircuitLimit>) {
        let now = Instant::now();
        let was_counted_twice_until = self.counted_twice_until;
        self.half_open.retain(|connection| now < connection.until);
        for EndedConnection { disconnect, ends } in self.disconnects().collect::<Vec<_>>() {
            let Some(until) = disconnect.latest_end() else { continue };
            // A path that failed while an earlier connection was still counted may have lost that
            // one's end too. Proving that this one has ended would then not be enough.
            let stands_alone =
                disconnect.cut_off_at().is_some_and(|at| Some(at) >= was_counted_twice_until);
            match ends.filter(|_| stands_alone) {
                Some(ends) => self.half_open.push(HalfOpen { ends, until }),
                None => self.counted_twice_until = self.counted_twice_until.max(Some(until)),
            }
        }
        if self.awaits_first_link {
            self.await_next_retry();
        }
        // Our timers stand still while the machine sleeps, but the relay refills its bucket.
        let last_sleep = self.last_sleep.take().filter(|sleep| now < sleep.woke + JUST_WOKEN);
        if let Some(sleep) = last_sleep
            && let Some(limit) = limit
        {
            self.bucket.refill(sleep.length, limit);
        }
        self.link = Some(link);
        self.carrier = carrier;
        self.time_stalled = Duration::ZERO;
        self.failed_handshakes.clear();
        self.unroutable = Unroutable::default();
        self.awaits_first_link = false;
    }
}

impl Drop for CreatePermit {
    fn drop(&mut self) {
        let limit = self.shared.limit();
        lock(&self.hop).bucket.end_request(limit);
    }
}
