//! Makes the link to a first hop, and says whose fault it is if that fails. The guard algorithm
//! must hear only of the relay's own failures (<https://spec.torproject.org/guard-spec/>).

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{self, BoxFuture};
use tearless_host::{Delivery, LocalFailure, lock};
use tearless_proto::link::Padding;
use tearless_proto::{LinkSpecifiers, RelayIdentity};
use tokio::time::{Instant, timeout_at};

use super::{EndedConnection, FirstHop, Shared};
use crate::Error;
use crate::link::disconnect::Disconnect;
use crate::link::{Link, handshake};

/// Other relays must be heard between this many failures. The last bytes to arrive before an
/// outage could account for fewer.
const LEAST_SIGNS_OF_LIFE: u32 = 5;

/// Tells a relay to which there is no route from a machine that has none at all.
#[derive(Default)]
pub(super) struct Unroutable {
    /// The bytes that all links had read at the last failure.
    read: Option<u64>,
    /// How often other relays were heard between two failures.
    signs_of_life: u32,
}

impl Unroutable {
    /// Takes in one more failure, and says whether it is this relay's alone.
    fn is_alone(&mut self, read: u64) -> bool {
        let were_others_heard = self.read.replace(read).is_some_and(|before| before < read);
        self.signs_of_life = self.signs_of_life.saturating_add(were_others_heard.into());
        were_others_heard && self.signs_of_life >= LEAST_SIGNS_OF_LIFE
    }
}

/// Why there is no link.
#[derive(Clone, Debug)]
pub struct DialFailure {
    /// What went wrong.
    pub error: Error,
    /// Whether it counts against the relay. Of those who waited for one dial, at most one is told
    /// so, and none if the fault was in this machine.
    pub blames_relay: bool,
}

impl DialFailure {
    pub(super) fn blameless(error: Error) -> Self {
        Self { error, blames_relay: false }
    }

    fn of_relay(error: Error) -> Self {
        Self { error, blames_relay: true }
    }
}

/// One attempt at a link, shared by all who want it. It runs to its end even if they all give up.
#[derive(Clone)]
pub(super) struct Dial {
    outcome: future::Shared<BoxFuture<'static, Result<Arc<Link>, DialFailure>>>,
    began: Instant,
    /// The addresses that the relay was named by.
    named: Arc<[SocketAddr]>,
    has_blamed: Arc<AtomicBool>,
}

impl Dial {
    pub(super) fn start(
        shared: Arc<Shared>,
        hop: Arc<Mutex<FirstHop>>,
        relay: &LinkSpecifiers,
        padding: Padding,
    ) -> Result<Self, DialFailure> {
        let mut addresses: Vec<_> = shared.context.families.usable(relay).collect();
        addresses.sort_by_key(SocketAddr::is_ipv6);
        addresses.truncate(2);
        if addresses.is_empty() {
            return Err(DialFailure::of_relay(Error::Link(handshake::NO_ADDRESS.into())));
        }
        let mut offline = shared.context.offline.subscribe();
        let lacks_ipv6 = addresses.iter().all(SocketAddr::is_ipv4);
        let dialler = Dialler { shared, hop, identity: *relay.identity(), padding, lacks_ipv6 };
        let task = tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = offline.wait_for(|&offline| offline) => Err(DialFailure::blameless(Error::Closed)),
                outcome = dialler.try_each(addresses) => outcome,
            }
        });
        let panicked = || DialFailure::blameless(Error::Link("we panicked over it".into()));
        let outcome = task.map(move |outcome| outcome.unwrap_or_else(|_| Err(panicked())));
        let outcome = outcome.boxed().shared();
        // A shared future knows its outcome only if someone waits for it.
        tokio::spawn(outcome.clone().map(drop));
        let named = relay.addresses().into();
        Ok(Self { outcome, began: Instant::now(), named, has_blamed: Arc::default() })
    }

    /// Whether it is running, or has made a link that is still open.
    pub(super) fn is_alive(&self) -> bool {
        self.outcome.peek().is_none_or(|made| made.as_ref().is_ok_and(|link| link.is_open()))
    }

    pub(super) fn running_for(&self) -> Option<Duration> {
        self.outcome.peek().is_none().then(|| self.began.elapsed())
    }

    /// A failure at addresses that someone else has named says nothing about those of `relay`.
    pub(super) async fn outcome_for(
        self,
        relay: &LinkSpecifiers,
    ) -> Result<Arc<Link>, DialFailure> {
        self.outcome.await.map_err(|mut failure| {
            failure.blames_relay = failure.blames_relay
                && *self.named == *relay.addresses()
                && !self.has_blamed.swap(true, Relaxed);
            failure
        })
    }
}

struct Dialler {
    shared: Arc<Shared>,
    hop: Arc<Mutex<FirstHop>>,
    identity: RelayIdentity,
    padding: Padding,
    lacks_ipv6: bool,
}

impl Dialler {
    /// Tries one address after another and never two at once, because a relay counts each connection from its first packets.
    async fn try_each(self, addresses: Vec<SocketAddr>) -> Result<Arc<Link>, DialFailure> {
        let mut failures = Vec::new();
        for address in addresses {
            match self.connect(address).await {
                Ok(link) => {
                    lock(&self.hop).replace_link(link.clone(), self.shared.limit());
                    self.shared.changed.notify_one();
                    tokio::spawn(self.follow(link.clone()));
                    return Ok(link);
                }
                Err(failure) => {
                    if matches!(failure.error, Error::Violation(_)) {
                        tracing::warn!("Refusing the relay at {address}: {}.", failure.error);
                    }
                    failures.push(failure);
                }
            }
        }
        let most_telling = failures.into_iter().min_by_key(|failure| !failure.blames_relay);
        Err(most_telling.unwrap_or(DialFailure::blameless(Error::Closed)))
    }

    /// Keeps the link history up to date for as long as `link` is open.
    async fn follow(self, link: Arc<Link>) {
        let note_stalls = async {
            loop {
                link.stall_changed.notified().await;
                self.shared.changed.notify_one();
            }
        };
        tokio::select! {
            () = link.closed() => {}
            _ = future::join(note_stalls, self.end_half_open(&link)) => {}
        }
        self.shared.changed.notify_one();
    }

    /// Ends the pacing for each earlier connection that took the same way as `link`, and whose end
    /// can be proved.
    async fn end_half_open(&self, link: &Link) {
        let Some(present) = link.socket.as_ref().map(|socket| socket.ends()) else { return };
        let mut half_open = lock(&self.hop).half_open.clone();
        half_open.retain(|connection| connection.is_provable(present, link.peer.sees_us_as));
        for connection in half_open {
            let Some(connection) = connection.allowing_for_proof() else { continue };
            {
                let mut hop = lock(&self.hop);
                hop.half_open.retain(|other| other.ends != connection.ends);
                hop.half_open.push(connection);
            }
            self.shared.changed.notify_one();
            match connection.prove_ended(&*self.shared.context.host.transport).await {
                Ok(()) => lock(&self.hop).half_open.retain(|other| *other != connection),
                Err(error) => tracing::debug!("A relay may still count an old link: {error}."),
            }
            self.shared.changed.notify_one();
        }
    }

    async fn connect(&self, address: SocketAddr) -> Result<Arc<Link>, DialFailure> {
        let lost = lock(&self.hop).link.as_ref().and_then(|old| old.lost_at());
        self.shared.redials.wait(lost, &self.shared.context.meter).await;
        let context = &self.shared.context;
        let began = Instant::now();
        let deadline = began + handshake::TIMEOUT;
        let dial = context.host.transport.dial_first_hop(address);
        let dialled = timeout_at(deadline, self.shared.redials.watch(dial, &context.meter)).await;
        let dialled = dialled.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()));
        let (connection, socket) = dialled.map_err(|error| self.assign_blame(error))?;

        // The path works again, so this is when a reset of the old link gets through.
        if let Some(old) = lock(&self.hop).link.as_ref().and_then(|old| old.socket.as_ref()) {
            old.reset();
        }
        let role = handshake::LinkRole::Client(socket.clone());
        let identity = self.identity;
        let padding = self.padding;
        let handshake = handshake::initiate(context, role, connection, address, identity, padding);
        let mut handshake = std::pin::pin!(handshake);
        let (error, disconnect) = match timeout_at(deadline, &mut handshake).await {
            Ok(Ok(link)) => return Ok(link),
            Ok(Err(error)) => (error, Disconnect::Orderly(Instant::now())),
            Err(_) if socket.as_ref().is_some_and(|it| it.delivery() == Delivery::Complete) => {
                (Error::Timeout, Disconnect::Orderly(Instant::now()))
            }
            Err(_) => {
                // The reset frees its port, which `HalfOpen::prove_ended` will need.
                socket.iter().for_each(|socket| socket.reset());
                (Error::Timeout, Disconnect::Silent { since: began, at: Instant::now() })
            }
        };
        let failed = &mut lock(&self.hop).failed_handshakes;
        failed.retain(|earlier| Some(Instant::now()) < earlier.disconnect.latest_end());
        failed.push(EndedConnection { disconnect, ends: socket.map(|socket| socket.ends()) });
        Err(DialFailure::of_relay(error))
    }

    fn assign_blame(&self, error: io::Error) -> DialFailure {
        let context = &self.shared.context;
        let blames_relay = match LocalFailure::of(&error) {
            None if error.kind() == ErrorKind::TimedOut => {
                return DialFailure::of_relay(Error::Timeout);
            }
            None => return DialFailure::of_relay(error.into()),
            Some(LocalFailure::NoMeans) => false,
            // A relay that we cannot reach while others can be reached would otherwise never be left.
            Some(LocalFailure::NoRoute) => {
                lock(&self.hop).unroutable.is_alone(context.meter.traffic().read)
                    || (self.lacks_ipv6
                        && context.families.ipv6
                        && context.host.transport.has_ipv6_route())
            }
        };
        DialFailure { error: Error::Local(error.to_string()), blames_relay }
    }
}
