//! A link: the task that moves its cells, pads it, and closes it when it is unused.

mod bucket;
mod dial;
mod first_hops;
mod handshake;
mod idleness;
mod parting;
mod port;
mod queues;
mod records;
mod silence;
mod tls;

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_dir::AddressFamilies;
use tearless_host::{Host, Meter, Socket, Throttle, lock};
use tearless_proto::RelayIdentity;
use tearless_proto::cell::{Cell, Frame};
use tearless_proto::link::Padding;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::Error;
use crate::budget::{Account, Budget, Sheddable};
pub use bucket::{CircuitLimit, CircuitPriority};
pub use dial::Links;
pub use first_hops::{CreatePermit, DialFailure, FirstHops, LinkHistory, Readiness};
use handshake::{Remainder, Role};
pub use parting::GUARDS_TIMEOUT;
use parting::Parting;
pub use port::CircuitPort;
use queues::Queues;
pub use queues::Status;
pub use tls::RelayCredentials;

const READ_BYTES: usize = 32 * 1024;
/// A link takes at once what it can write in about this time. Cells that it has taken can no longer
/// be overtaken by a quieter circuit's.
const WRITE_TIME: Duration = Duration::from_millis(20);
const WRITE_BYTES: RangeInclusive<usize> = 1024..=60 * 1024;

/// The relay behind a link.
pub trait RelayHandler: Send + Sync {
    /// What it shows on new links.
    fn credentials(&self) -> Arc<RelayCredentials>;

    /// Takes a circuit that the peer began with `create`. It must not wait.
    fn take_circuit(self: Arc<Self>, port: CircuitPort, create: Cell);
}

/// What all links of a daemon share.
pub struct LinkContext {
    /// The clock and the sockets.
    pub host: Host,
    /// How relays may be dialled.
    pub families: AddressFamilies,
    /// The limit on queued data.
    pub budget: Arc<Budget>,
    /// The limit on how fast all links together read.
    pub reading: Option<Throttle>,
    /// The limit on how fast they write.
    pub writing: Option<Throttle>,
    /// The bytes of cells that they have carried.
    pub meter: Meter,
    /// While true, there are no links.
    pub offline: watch::Sender<bool>,
}

/// Who is at the other end of a link.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Its address.
    pub address: SocketAddr,
    /// What it proved. A client proves nothing.
    pub identity: Option<RelayIdentity>,
    version: u16,
    was_dialled: bool,
    /// Our address, as a relay that we dialled has told it.
    sees_us_as: Option<IpAddr>,
}

/// A TLS connection that carries cells.
pub struct Link {
    peer: Peer,
    /// When its handshake ended.
    pub opened: Instant,
    context: Arc<LinkContext>,
    state: Mutex<State>,
    /// Only a client's links have one.
    socket: Option<Arc<dyn Socket>>,
    has_cells: Notify,
    has_written: Notify,
    has_asked: Notify,
    /// A stall has begun or ended.
    stall_changed: Notify,
    has_ended: Notify,
    /// Whether it has carried a client's circuit of more than one hop. Only such links are padded.
    carries_users: watch::Sender<bool>,
}

struct State {
    queues: Queues,
    account: Account,
    last_traffic: Instant,
    last_write: Instant,
    last_circuit: Instant,
    /// When we first asked for a circuit since the peer last sent anything.
    asked: Option<Instant>,
    stalled_since: Option<Instant>,
    /// The length of all the stalls that have ended.
    time_stalled: Duration,
    /// When the machine last woke from a sleep.
    woke: Option<Instant>,
    parting: Option<Parting>,
    /// When the peer or the path ended the connection, if they did.
    lost_at: Option<Instant>,
}

impl Link {
    /// Runs a link whose handshake is done.
    fn start(
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        remainder: Remainder,
        peer: Peer,
        padding: Padding,
        context: Arc<LinkContext>,
        role: Role,
    ) -> Arc<Self> {
        let (relay, socket) = match role {
            Role::Client(socket) => (None, socket),
            Role::Relay(relay) => (Some(relay), None),
        };
        let now = Instant::now();
        let mut queues = Queues::new(now.into_std(), peer.was_dialled, relay.is_some());
        let mut unsent = &remainder.to_send[..];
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
                last_write: now,
                last_circuit: now,
                asked: None,
                stalled_since: None,
                time_stalled: Duration::ZERO,
                woke: None,
                parting: None,
                lost_at: None,
            };
            Self {
                peer,
                opened: now,
                context,
                state: state.into(),
                socket,
                has_cells: Notify::new(),
                has_written: Notify::new(),
                has_asked: Notify::new(),
                stall_changed: Notify::new(),
                has_ended: Notify::new(),
                carries_users: watch::Sender::new(false),
            }
        });
        let running = Running(link.clone());
        tokio::spawn(async move {
            let link = &running.0;
            let (mut reader, mut writer) = tokio::io::split(stream);
            // A set polls only what was woken, so cells do not pay for the timers.
            let is_a_clients = relay.is_none();
            let mut watch = FuturesUnordered::from_iter([link.watch(padding, is_a_clients)]);
            let write = async {
                if is_a_clients && !remainder.to_send.is_empty() {
                    let _no_circuit =
                        timeout(records::FIRST_CIRCUIT_WAIT, link.has_cells.notified()).await;
                    sleep(records::BATCH_INTERVAL).await;
                }
                link.write(&mut writer, is_a_clients).await
            };
            let Err(error) = tokio::select! {
                result = link.read(&mut reader, remainder.received, relay) => result,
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

    fn parting(&self) -> Option<Parting> {
        lock(&self.state).parting
    }

    /// Records how the connection ended, unless that is known already.
    fn part(&self, parting: Parting) {
        lock(&self.state).parting.get_or_insert(parting);
    }

    /// How the connection would end if we closed it now.
    fn parting_if_closed(&self) -> Parting {
        let state = lock(&self.state);
        let at = Instant::now();
        let ours =
            state.stalled_since.map_or(Parting::Sent(at), |since| Parting::Silent { since, at });
        state.parting.unwrap_or(ours)
    }

    /// Ends the link's circuits, and tells those who wait for its end.
    fn end(&self, error: Error) {
        self.part(self.parting_if_closed());
        self.change_queues(|queues| queues.fail(error));
        self.has_ended.notify_waiters();
    }

    fn note_failure(&self) {
        self.note_loss(Parting::Broken(Instant::now()));
    }

    fn note_loss(&self, parting: Parting) {
        self.part(parting);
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
                    state.asked = None;
                }
                while let Some((frame, tail)) = Frame::split(rest) {
                    state.queues.deliver(frame)?;
                    rest = tail;
                }
                std::mem::take(&mut state.queues.requests)
            };
            for (circuit, wake, create) in requests {
                let relay = relay.as_ref().and_then(Weak::upgrade).ok_or(Error::Closed)?;
                relay.take_circuit(CircuitPort { link: self.clone(), circuit, wake }, create);
            }
            buffer.drain(..buffer.len() - rest.len());
            buffer.reserve(READ_BYTES);
            let len = reader.read_buf(&mut buffer).await.inspect_err(|_| self.note_failure())?;
            if len == 0 {
                self.note_loss(Parting::Theirs);
                return Err(Error::Link("the peer closed it".into()));
            }
            self.context.meter.note_read(len);
            if let Some(throttle) = &self.context.reading {
                throttle.take(len).await;
            }
        }
    }

    /// A client writes as tor does. Our relays are not hidden, and write as fast as they can.
    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        is_a_clients: bool,
    ) -> Result<Infallible, Error> {
        let throttle = self.context.writing.as_ref();
        let mut limit = if is_a_clients { records::BURST_BYTES } else { *WRITE_BYTES.start() };
        let mut buffer = Vec::new();
        loop {
            buffer.clear();
            let now = Instant::now();
            self.change_queues(|queues| queues.fill(&mut buffer, limit, now.into_std()));
            if buffer.is_empty() {
                self.has_cells.notified().await;
                continue;
            }
            self.note_writing(now);
            if let Some(throttle) = throttle {
                throttle.take(buffer.len()).await;
            }
            self.has_written.notify_one();
            let written = write_batch(&mut writer, &buffer, is_a_clients).await;
            written.inspect_err(|_| self.note_failure())?;
            self.context.meter.note_written(buffer.len());
            let has_taken_all = buffer.len() < limit;
            let fits = buffer.len() as f64 * WRITE_TIME.div_duration_f64(now.elapsed());
            limit = (fits as usize).min(2 * limit).clamp(*WRITE_BYTES.start(), *WRITE_BYTES.end());
            if is_a_clients && has_taken_all {
                sleep_until(now + records::BATCH_INTERVAL).await;
            }
        }
    }

    fn note_writing(&self, now: Instant) {
        let mut state = lock(&self.state);
        state.last_traffic = now;
        state.last_write = now;
        if std::mem::take(&mut state.queues.has_sent_create) && state.asked.is_none() {
            state.asked = Some(now);
            self.has_asked.notify_one();
        }
    }

    async fn watch(&self, padding: Padding, is_a_clients: bool) -> Result<Infallible, Error> {
        let mut offline = self.context.offline.subscribe();
        tokio::select! {
            _ = offline.wait_for(|&offline| offline) => Err(Error::Closed),
            result = self.watch_idleness(padding) => result,
            result = self.watch_for_silence() => result,
            result = self.watch_for_hanging(), if is_a_clients => result,
        }
    }
}

async fn write_batch(
    mut writer: impl AsyncWrite + Unpin,
    batch: &[u8],
    is_a_clients: bool,
) -> io::Result<()> {
    if is_a_clients {
        for record in records::cut(batch) {
            writer.write_all(record).await?;
        }
    } else {
        writer.write_all(batch).await?;
    }
    writer.flush().await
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
