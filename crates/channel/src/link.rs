//! A link is a TLS connection that carries cells, which the specification also calls a channel
//! (<https://spec.torproject.org/tor-spec/channels.html>). One task for each link moves its cells,
//! pads it, and closes it when it is unused.

mod bucket;
mod dial_rules;
mod disconnect;
mod first_hops;
mod handshake;
mod idleness;
mod port;
mod proxy;
mod queues;
pub mod reach;
mod relay_links;
mod room;
mod silence;
mod tls;
mod transports;
mod waits;
mod writer;

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_host::{BandwidthLimit, Host, Meter, Socket, lock};
use tearless_proto::RelayIdentity;
use tearless_proto::cell::{Cell, Frame};
use tearless_proto::link::Padding;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::Error;
use crate::budget::{Account, Budget, Sheddable};
use crate::events::EventBus;
pub use bucket::{CircuitLimit, CircuitPriority};
pub use dial_rules::DialRules;
use disconnect::Disconnect;
pub use disconnect::GUARDS_TIMEOUT;
pub use first_hops::{CreatePermit, DRAIN_TIME, DialFailure, FirstHops, LinkHistory, Readiness};
use handshake::{HandshakeLeftovers, LinkRole};
pub use port::CircuitPort;
pub use queues::PortStatus;
use queues::{CreateRequest, Queues};
pub use relay_links::RelayLinks;
pub use tls::RelayCredentials;
pub use waits::Waits;

const READ_BYTES: usize = 32 * 1024;

/// What a link needs of the relay that runs it. A client has none.
pub trait RelayHandler: Send + Sync {
    /// The keys and certificates with which it proves its identity on new links.
    fn credentials(&self) -> Arc<RelayCredentials>;

    /// Takes a circuit that the peer began with `create`. It must not wait.
    fn take_circuit(self: Arc<Self>, port: CircuitPort, create: Cell);
}

/// What all links of a daemon share.
pub struct LinkContext {
    /// The clock and the sockets.
    pub host: Host,
    /// How first hops may be dialled. Only [`FirstHops::reconfigure`] replaces it.
    rules: Mutex<Arc<DialRules>>,
    /// Where links and transports report.
    pub events: EventBus,
    /// The limit on queued data.
    pub budget: Arc<Budget>,
    /// The limit on how fast all links together read.
    pub reading: BandwidthLimit,
    /// The limit on how fast all links together write.
    pub writing: BandwidthLimit,
    /// Counts the bytes of cells that all links have carried.
    pub meter: Meter,
    /// How long links have lately waited for `reading` and `writing`.
    pub rationed: Waits,
    /// How long they have lately waited for their sockets to take data.
    pub blocked: Waits,
    /// While true, there are no links.
    pub offline: watch::Sender<bool>,
    /// While true, links send no padding.
    pub dormant: watch::Sender<bool>,
}

impl LinkContext {
    /// It is online and awake, and has no limit on bandwidth.
    pub fn new(host: Host, rules: DialRules, budget: Arc<Budget>, events: EventBus) -> Self {
        Self {
            host,
            rules: Mutex::new(Arc::new(rules)),
            events,
            budget,
            reading: BandwidthLimit::default(),
            writing: BandwidthLimit::default(),
            meter: Meter::default(),
            rationed: Waits::default(),
            blocked: Waits::default(),
            offline: watch::Sender::new(false),
            dormant: watch::Sender::new(false),
        }
    }

    /// How first hops may be dialled now.
    pub fn rules(&self) -> Arc<DialRules> {
        lock(&self.rules).clone()
    }
}

/// Who is at the other end of a link.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Its address.
    pub address: SocketAddr,
    /// The identity that it proved. A client proves none.
    pub identity: Option<RelayIdentity>,
    version: u16,
    was_dialled: bool,
    /// Our address, as a relay that we dialled has told it.
    sees_us_as: Option<IpAddr>,
    /// How many seconds our clock is ahead of that relay's, if they differ by much.
    clock_skew: Option<i64>,
}

/// A TLS connection that carries cells.
pub struct Link {
    peer: Peer,
    /// When its handshake ended.
    pub opened: Instant,
    context: Arc<LinkContext>,
    state: Mutex<State>,
    /// Tells whether TCP has delivered what we wrote. Only a client's links have one.
    socket: Option<Arc<dyn Socket>>,
    has_cells: Notify,
    has_written: Notify,
    has_sent_create: Notify,
    /// Signals that a stall has begun or ended.
    stall_changed: Notify,
    has_ended: Notify,
    /// Whether it has carried a client's circuit of more than one hop. Only such links are padded.
    carries_users: watch::Sender<bool>,
    /// When we pad it. What the relay does was settled at the start.
    padding: watch::Sender<Padding>,
}

struct State {
    queues: Queues,
    account: Account,
    last_traffic: Instant,
    last_read: Instant,
    last_write: Instant,
    last_circuit: Instant,
    /// When we first asked for a circuit since the peer last sent anything.
    unanswered_create: Option<Instant>,
    stalled_since: Option<Instant>,
    /// The length of all the stalls that have ended.
    time_stalled: Duration,
    /// When the machine last woke from a sleep.
    woke: Option<Instant>,
    disconnect: Option<Disconnect>,
    /// When the peer or the path ended the connection, if they did.
    lost_at: Option<Instant>,
    circuits_at_end: usize,
}

impl Link {
    /// Runs a link whose handshake is done.
    fn start(
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        leftovers: HandshakeLeftovers,
        peer: Peer,
        padding: Padding,
        context: Arc<LinkContext>,
        role: LinkRole,
    ) -> Arc<Self> {
        let (relay, socket) = match role {
            LinkRole::Client(socket) => (None, socket),
            LinkRole::Relay(relay) => (Some(relay), None),
        };
        let now = Instant::now();
        let mut queues = Queues::new(now.into_std(), peer.was_dialled, relay.is_some());
        let mut unsent = &leftovers.to_send[..];
        while let Some((frame, rest)) = Frame::split(unsent) {
            queues.send_urgent(frame);
            unsent = rest;
        }
        if let Some(cell) = padding.negotiation(peer.version).filter(|_| relay.is_none()) {
            queues.send_urgent(Frame { circuit: 0, command: cell.command, body: &cell.payload });
        }
        let link = Arc::new_cyclic(|me: &Weak<Self>| {
            let account = Account::new(context.budget.clone(), me.clone());
            let state = State {
                queues,
                account,
                last_traffic: now,
                last_read: now,
                last_write: now,
                last_circuit: now,
                unanswered_create: None,
                stalled_since: None,
                time_stalled: Duration::ZERO,
                woke: None,
                disconnect: None,
                lost_at: None,
                circuits_at_end: 0,
            };
            Self {
                peer,
                opened: now,
                context,
                state: state.into(),
                socket,
                has_cells: Notify::new(),
                has_written: Notify::new(),
                has_sent_create: Notify::new(),
                stall_changed: Notify::new(),
                has_ended: Notify::new(),
                carries_users: watch::Sender::new(false),
                padding: watch::Sender::new(padding),
            }
        });
        let running = Running(link.clone());
        tokio::spawn(async move {
            let link = &running.0;
            let (mut reader, mut writer) = tokio::io::split(stream);
            let is_client = relay.is_none();
            // `FuturesUnordered` polls the timers only when they fire, and not for every cell.
            let mut watch = FuturesUnordered::from_iter([link.watch(is_client)]);
            let write = async {
                if is_client && !leftovers.to_send.is_empty() {
                    link.wait_for_first_circuit().await;
                }
                link.write(&mut writer, is_client).await
            };
            let Err(error) = tokio::select! {
                result = link.read(&mut reader, leftovers.received, relay) => result,
                result = write => result,
                Some(result) = watch.next() => result,
            };
            tracing::debug!("A link ended: {error}.");
            link.end(error);
            link.hold_for_reset().await;
        });
        link
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    fn is_open(&self) -> bool {
        lock(&self.state).queues.failure.is_none()
    }

    fn failure(&self) -> Option<Error> {
        lock(&self.state).queues.failure.clone()
    }

    fn disconnect(&self) -> Option<Disconnect> {
        lock(&self.state).disconnect
    }

    /// How the relay's connection may have ended, if ours went to a proxy. Unless we closed a link
    /// that worked, the way beyond the proxy may have failed, which our socket does not show.
    fn disconnect_beyond_proxy(&self) -> Option<Disconnect> {
        let state = lock(&self.state);
        let has_worked = state.queues.failure == Some(Error::Closed);
        Some(match (state.disconnect?, state.lost_at) {
            (Disconnect::ByPeer, Some(at)) => Disconnect::Reset(at),
            (Disconnect::Orderly(at), _) if !has_worked => Disconnect::Reset(at),
            (other, _) => other,
        })
    }

    /// Records how the connection ended, unless that is known already.
    fn note_disconnect(&self, disconnect: Disconnect) {
        lock(&self.state).disconnect.get_or_insert(disconnect);
    }

    /// How the connection would end if we closed it now.
    fn disconnect_if_closed(&self) -> Disconnect {
        let state = lock(&self.state);
        let at = Instant::now();
        let ours = state
            .stalled_since
            .map_or(Disconnect::Orderly(at), |since| Disconnect::Silent { since, at });
        state.disconnect.unwrap_or(ours)
    }

    /// Ends the link's circuits, and tells those who wait for its end.
    fn end(&self, error: Error) {
        self.note_disconnect(self.disconnect_if_closed());
        if self.is_open() {
            let state = &mut *lock(&self.state);
            state.circuits_at_end = state.queues.circuit_count();
        }
        self.change_queues(|queues| queues.fail(error));
        self.has_ended.notify_waiters();
    }

    /// Ends the link with a reset, after which not even the kernel sends any more of it.
    fn cut_off(&self) {
        self.end(Error::Closed);
        self.socket.iter().for_each(|socket| socket.reset());
    }

    fn note_failure(&self) {
        self.note_loss(Disconnect::Reset(Instant::now()));
    }

    fn note_loss(&self, disconnect: Disconnect) {
        self.note_disconnect(disconnect);
        lock(&self.state).lost_at = Some(Instant::now());
    }

    fn lost_at(&self) -> Option<Instant> {
        lock(&self.state).lost_at
    }

    /// Waits for the link to end.
    pub async fn closed(&self) {
        let ended = self.has_ended.notified();
        if self.is_open() {
            ended.await;
        }
    }

    /// Makes room for a circuit that we begin.
    pub fn open(self: &Arc<Self>) -> Result<CircuitPort, Error> {
        let (circuit, wake) = lock(&self.state).queues.open()?;
        Ok(CircuitPort { link: self.clone(), circuit, wake })
    }

    /// Starts padding: the link carries a client's circuit of more than one hop.
    pub fn note_user_traffic(&self) {
        self.carries_users.send_if_modified(|carries| !std::mem::replace(carries, true));
    }

    fn change_queues<T>(&self, change: impl FnOnce(&mut Queues) -> T) -> T {
        let state = &mut *lock(&self.state);
        let result = change(&mut state.queues);
        state.account.set(state.queues.memory());
        result
    }

    async fn read(
        self: &Arc<Self>,
        mut reader: impl AsyncRead + Unpin,
        mut buffer: Vec<u8>,
        relay: Option<Weak<dyn RelayHandler>>,
    ) -> Result<Infallible, Error> {
        loop {
            let mut rest = &buffer[..];
            let requests = {
                let mut state = lock(&self.state);
                if !rest.is_empty() {
                    state.last_traffic = Instant::now();
                    state.last_read = state.last_traffic;
                    state.unanswered_create = None;
                }
                while let Some((frame, tail)) = Frame::split(rest) {
                    state.queues.deliver(frame)?;
                    rest = tail;
                }
                std::mem::take(&mut state.queues.requests)
            };
            for CreateRequest { circuit, wake, create } in requests {
                let relay = relay.as_ref().and_then(Weak::upgrade).ok_or(Error::Closed)?;
                relay.take_circuit(CircuitPort { link: self.clone(), circuit, wake }, create);
            }
            buffer.drain(..buffer.len() - rest.len());
            buffer.reserve(READ_BYTES);
            let len = reader.read_buf(&mut buffer).await.inspect_err(|_| self.note_failure())?;
            if len == 0 {
                self.note_loss(Disconnect::ByPeer);
                return Err(Error::Link("the peer closed it".into()));
            }
            self.context.meter.note_read(len);
            self.context.rationed.time(self.context.reading.take(len)).await;
        }
    }

    async fn watch(&self, is_client: bool) -> Result<Infallible, Error> {
        let mut offline = self.context.offline.subscribe();
        tokio::select! {
            _ = offline.wait_for(|&offline| offline) => Err(Error::Closed),
            () = self.closed() => Err(Error::Closed),
            result = self.watch_idleness() => result,
            result = self.watch_for_silence() => result,
            result = self.watch_for_hanging(), if is_client => result,
        }
    }
}

impl Sheddable for Link {
    fn oldest(&self) -> Option<std::time::Instant> {
        lock(&self.state).queues.oldest()
    }

    fn shed(&self) -> bool {
        self.change_queues(Queues::shed_oldest)
    }
}

/// Ends the link's circuits however its task ends, so that a panic strands none.
struct Running(Arc<Link>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.end(Error::Closed);
    }
}

#[cfg(test)]
mod tests;
