//! Makes the link to a first hop, and says whose fault it is if that fails. The guard algorithm
//! must hear only of the relay's own failures (<https://spec.torproject.org/guard-spec/>).

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use futures::future;
use tearless_host::{Delivery, LocalFailure, OutboundAddresses, Socket, Watched, lock};
use tearless_proto::link::Padding;
use tearless_proto::{RelayIdentity, Violation};
use tokio::time::{Instant, timeout_at};

use super::carriers::TRANSPORT_PATIENCE;
use super::{EndedConnection, FirstHop, Shared};
use crate::Error;
use crate::events::{LinkEndReason, LinkReport, LinkStatus, Route as Carrier};
use crate::link::dial_rules::{Route, Via};
use crate::link::disconnect::Disconnect;
use crate::link::{Link, handshake, tls};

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
    /// When the dial began. That can be long before the caller asked, as dials are shared.
    pub began: Instant,
}

impl DialFailure {
    pub(super) fn new(error: Error, blames_relay: bool) -> Self {
        Self { error, blames_relay, began: Instant::now() }
    }

    pub(super) fn blameless(error: Error) -> Self {
        Self::new(error, false)
    }

    pub(super) fn of_relay(error: Error) -> Self {
        Self::new(error, true)
    }
}

/// The failure of one route, with the reason that controllers are given.
pub(super) struct Setback {
    pub(super) failure: DialFailure,
    pub(super) reason: LinkEndReason,
}

impl Setback {
    fn of_relay(error: Error, reason: LinkEndReason) -> Self {
        Self { failure: DialFailure::of_relay(error), reason }
    }
}

/// Resets the socket of a handshake that is called off. A socket that is merely closed goes on
/// sending, perhaps to a relay that new settings rule out.
struct Unfinished(Option<Arc<dyn Socket>>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(|socket| socket.reset());
    }
}

pub(super) struct Dialler {
    pub(super) shared: Arc<Shared>,
    pub(super) hop: Arc<Mutex<FirstHop>>,
    pub(super) identity: Option<RelayIdentity>,
    pub(super) padding: Padding,
    pub(super) is_bridge: bool,
    /// Whether we may use IPv6, but not to this relay.
    pub(super) lacks_ipv6: bool,
}

impl Dialler {
    /// Tries one route after another and never two at once, because a relay counts each connection
    /// from its first packets.
    pub(super) async fn try_each<'a>(
        &self,
        routes: &'a [Route],
    ) -> Result<(&'a Route, Arc<Link>, LinkReport), DialFailure> {
        let context = &self.shared.context;
        let mut failures = Vec::new();
        for route in routes {
            let lost = lock(&self.hop).link.as_ref().and_then(|old| old.lost_at());
            self.shared.redials.wait(lost, &context.meter).await;
            let carrier = carrier_of(route);
            let report = context.events.link_launched(self.identity, route.address, carrier);
            match self.connect(route, &report).await {
                Ok(link) => {
                    lock(&self.hop).replace_link(link.clone(), carrier, self.shared.limit());
                    self.shared.changed.notify_one();
                    if let Some(proven) = link.peer.identity {
                        report.connected(proven, link.peer.clock_skew);
                    }
                    return Ok((route, link, report));
                }
                Err(Setback { failure, reason }) => {
                    let error = &failure.error;
                    match error {
                        Error::Link(cause) | Error::Local(cause) => report.end(reason, cause, 0),
                        _ => report.end(reason, &error.to_string(), 0),
                    }
                    if matches!(error, Error::Violation(_)) {
                        self.warn_of_violation(route.address, error);
                    }
                    failures.push(failure);
                }
            }
        }
        let most_telling = failures.into_iter().min_by_key(|failure| !failure.blames_relay);
        Err(most_telling.unwrap_or(DialFailure::blameless(Error::Closed)))
    }

    fn warn_of_violation(&self, address: SocketAddr, error: &Error) {
        if !self.is_bridge {
            tracing::warn!("Refusing the relay at {address}: {error}.");
        } else if lock(&self.shared.carrier_warning).is_due() {
            let address = safelog::sensitive(address);
            tracing::warn!("Refusing the bridge at {address}: {error}. Check its Bridge line.");
        }
    }

    /// Keeps the link history up to date for as long as `link` is open, and then reports its end.
    pub(super) async fn follow(&self, link: &Link, report: &LinkReport) {
        let note_stalls = async {
            loop {
                link.stall_changed.notified().await;
                self.shared.changed.notify_one();
            }
        };
        tokio::select! {
            () = link.closed() => {}
            _ = future::join(note_stalls, self.end_half_open(link)) => {}
        }
        self.shared.changed.notify_one();
        let error = link.failure().unwrap_or(Error::Closed);
        let reason = match (link.disconnect(), &error) {
            (_, Error::Closed) | (Some(Disconnect::ByPeer), _) => LinkEndReason::Done,
            (Some(Disconnect::Reset(_)), _) => LinkEndReason::Reset,
            // It has gone silent, or has hung.
            (_, Error::Link(_)) => LinkEndReason::Timeout,
            _ => LinkEndReason::Misc,
        };
        let circuits = lock(&link.state).circuits_at_end;
        report.end(reason, &error.to_string(), circuits);
    }

    /// Ends the pacing for each earlier connection that took the same way as `link`, and whose end
    /// can be proved.
    async fn end_half_open(&self, link: &Link) {
        // The proof is a connection straight to the relay.
        let is_direct = lock(&self.hop).carrier == Carrier::Direct;
        let socket = link.socket.as_ref().filter(|_| is_direct);
        let Some(present) = socket.map(|socket| socket.ends()) else { return };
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

    async fn connect(&self, route: &Route, report: &LinkReport) -> Result<Arc<Link>, Setback> {
        let began = Instant::now();
        let (connection, socket) = self.open(route, report).await?;
        report.step(LinkStatus::Reached);
        let carrier = carrier_of(route);
        let deadline = match carrier {
            Carrier::Direct => began + handshake::TIMEOUT,
            Carrier::Proxy => Instant::now() + handshake::TIMEOUT,
            Carrier::Transport => Instant::now() + TRANSPORT_PATIENCE,
        };

        // The path works again, so this is when a reset of the old link gets through.
        if let Some(old) = lock(&self.hop).link.as_ref().and_then(|old| old.socket.as_ref()) {
            old.reset();
        }
        let role = handshake::LinkRole::Client(socket.clone());
        let mut handshake = std::pin::pin!(async {
            let secured = tls::connect(connection).await.map_err(tls_setback)?;
            report.step(LinkStatus::Handshaking);
            let Self { shared, identity, padding, .. } = self;
            let address = route.address;
            handshake::initiate(&shared.context, role, secured, address, *identity, *padding)
                .await
                .map_err(handshake_setback)
        });
        let mut unfinished = Unfinished(socket.clone());
        let outcome = timeout_at(deadline, &mut handshake).await;
        unfinished.0 = None;
        // What a proxy has acknowledged need not have reached the relay.
        let has_delivered = || {
            carrier != Carrier::Proxy
                && socket.as_ref().is_some_and(|it| it.delivery() == Delivery::Complete)
        };
        let timed_out = Setback::of_relay(Error::Timeout, LinkEndReason::Timeout);
        let (setback, disconnect) = match outcome {
            Ok(Ok(link)) => return Ok(link),
            Ok(Err(setback)) => (setback, Disconnect::Orderly(Instant::now())),
            Err(_) if has_delivered() => (timed_out, Disconnect::Orderly(Instant::now())),
            Err(_) => {
                // The reset frees its port, which `HalfOpen::prove_ended` will need.
                socket.iter().for_each(|socket| socket.reset());
                (timed_out, Disconnect::Silent { since: began, at: Instant::now() })
            }
        };
        let ends = socket.as_ref().filter(|_| carrier == Carrier::Direct).map(|it| it.ends());
        let failed = &mut lock(&self.hop).failed_handshakes;
        failed.retain(|earlier| Some(Instant::now()) < earlier.disconnect.latest_end());
        failed.push(EndedConnection { disconnect, ends });
        Err(setback)
    }

    /// A connection whose bytes reach the first hop.
    async fn open(&self, route: &Route, report: &LinkReport) -> Result<Watched, Setback> {
        let Shared { redials, context, .. } = &*self.shared;
        let address = route.address;
        let outcome = match &route.via {
            Via::Direct(from) => {
                let dialled = self.dial_directly(address, *from).await;
                return dialled.map_err(|error| Setback {
                    reason: LinkEndReason::of(&error),
                    failure: self.assign_blame(error),
                });
            }
            Via::Proxy(proxy, from) => {
                redials.note_dial();
                self.through_proxy(proxy, *from, address, report).await
            }
            Via::Transport(transport, provider) => {
                redials.note_dial();
                self.through_transport(transport, provider, address, report).await
            }
        };
        redials.note_outcome(outcome.is_err(), &context.meter);
        outcome
    }

    async fn dial_directly(
        &self,
        address: SocketAddr,
        from: OutboundAddresses,
    ) -> io::Result<Watched> {
        let Shared { redials, context, .. } = &*self.shared;
        let deadline = Instant::now() + handshake::TIMEOUT;
        let dial = context.host.transport_from(from)?.dial_first_hop(address);
        let dialled = timeout_at(deadline, redials.watch(dial, &context.meter)).await;
        dialled.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))
    }

    fn assign_blame(&self, error: io::Error) -> DialFailure {
        let blames_relay = match LocalFailure::of(&error) {
            None if error.kind() == ErrorKind::TimedOut => {
                return DialFailure::of_relay(Error::Timeout);
            }
            None => return DialFailure::of_relay(error.into()),
            Some(LocalFailure::NoMeans) => false,
            Some(LocalFailure::NoRoute) => {
                self.is_alone_unroutable()
                    || (self.lacks_ipv6 && self.shared.context.host.transport.has_ipv6_route())
            }
        };
        DialFailure::new(Error::Local(error.to_string()), blames_relay)
    }

    /// Takes in that there is no route to the relay, and says whether there are routes to others. A
    /// relay that we cannot reach while others can be reached would otherwise never be left.
    pub(super) fn is_alone_unroutable(&self) -> bool {
        lock(&self.hop).unroutable.is_alone(self.shared.context.meter.traffic().read)
    }
}

fn carrier_of(route: &Route) -> Carrier {
    match route.via {
        Via::Direct(_) => Carrier::Direct,
        Via::Proxy(..) => Carrier::Proxy,
        Via::Transport(..) => Carrier::Transport,
    }
}

fn tls_setback(error: io::Error) -> Setback {
    let reason = match LinkEndReason::of(&error) {
        LinkEndReason::Misc => LinkEndReason::Tls,
        other => other,
    };
    Setback::of_relay(error.into(), reason)
}

fn handshake_setback(error: Error) -> Setback {
    let reason = match error {
        Error::Violation(Violation::WrongIdentity) => LinkEndReason::Identity,
        Error::Link(_) => LinkEndReason::Done,
        _ => LinkEndReason::Misc,
    };
    Setback::of_relay(error, reason)
}
