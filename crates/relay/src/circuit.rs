//! The task of one circuit through this relay
//! (<https://spec.torproject.org/tor-spec/routing-relay-cells.html>).
//!
//! It holds the circuit's keys and its place on up to two links, and moves cells between those in
//! batches. It never waits for a link: a circuit whose cells pile up is destroyed.

mod extend;
mod rendezvous;
mod requests;

use std::future::pending;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use tearless_channel::Error;
use tearless_channel::link::CircuitPort;
use tearless_host::{key_rng, now};
use tearless_proto::Violation;
use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::circuit::{Inbound, MiddlePadding, RelayHop};
use tearless_proto::handshake::{OnionKeys, answer_create, extended_body};
use tearless_proto::relay::Command;
use tokio::sync::oneshot;

use crate::RelayContext;
use crate::addresses::{Counted, WorkPermit};
use crate::directory::DirectoryStreams;
use crate::introduction::Requests;
pub(crate) use rendezvous::RendezvousPoints;
use rendezvous::{Arrival, WaitingClient};

/// How long an origin may take over its part of the post-quantum upgrade.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(30);
/// About what an unfinished upgrade holds: a key pair and a ciphertext.
const UPGRADE_BYTES: usize = 8192;
/// The introductions that are queued before the link gets a chance to send.
const INTRODUCTION_BATCH: usize = 32;

/// Our hop of a circuit, and the link on which it reaches us.
struct HalfCircuit {
    port: CircuitPort,
    hop: RelayHop,
    /// Cells that came right behind RENDEZVOUS1, and are handed over with the circuit.
    after_rendezvous: Vec<Cell>,
    /// Our own messages for the origin, sealed and not yet queued on the link.
    outbox: Vec<Cell>,
    _counted: Counted,
}

/// What the origin has asked the relay to be.
enum Role {
    Undecided,
    /// The next relay has yet to answer CREATE2.
    Extending(BoxFuture<'static, Result<(CircuitPort, Vec<Cell>), Error>>),
    /// A middle hop, with its place on the link to the next relay.
    Forwarding(CircuitPort),
    /// A service's circuit to its introduction point.
    Introducing(Requests),
    /// A client's circuit to its rendezvous point.
    Waiting(WaitingClient),
    /// A client's circuit to its rendezvous point, joined to the service's.
    Joined(Box<HalfCircuit>),
}

/// Why a task stops.
enum StopReason {
    Failed(Error),
    Refused(&'static str),
    /// More cells wait on one of its links than the consensus allows.
    QueueFull,
    /// A service's circuit goes on in the task of the client that it came to meet.
    Handover(oneshot::Sender<Arrival>, Vec<u8>),
}

impl<E: Into<Error>> From<E> for StopReason {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

struct Circuit {
    relay: Arc<RelayContext>,
    origin: HalfCircuit,
    role: Role,
    /// The deadline of the post-quantum upgrade, while the hop waits for one.
    upgrade_by: Option<Instant>,
    /// Whether it has made its one INTRODUCE1.
    introduced: bool,
    directory_streams: DirectoryStreams,
    /// The padding machine. It is made on request, because most circuits never ask for one.
    padding: Option<Box<MiddlePadding>>,
    /// The cells that may wait towards an origin.
    max_queued_inwards: usize,
    /// The cells that may wait towards the next relay.
    max_queued_outwards: usize,
}

pub(crate) async fn run(
    relay: Arc<RelayContext>,
    port: CircuitPort,
    create: Box<Cell>,
    counted: Counted,
    pending: WorkPermit,
) {
    let Some(mut circuit) = Circuit::create(relay, port, *create, counted) else { return };
    drop(pending);
    let end = loop {
        let result = match circuit.move_cells() {
            Ok(deadline) => circuit.wait(deadline).await,
            Err(end) => Err(end),
        };
        if let Err(end) = result {
            break end;
        }
    };
    match end {
        StopReason::Handover(client, handshake) => {
            drop(client.send(Arrival { service: Box::new(circuit.origin), handshake }))
        }
        StopReason::QueueFull => {
            circuit.relay.dos_mitigation.note_overflow();
            tracing::debug!("Closing a circuit: too many of its cells are queued.");
        }
        StopReason::Refused(why) => tracing::debug!("Refusing a circuit's request: {why}."),
        StopReason::Failed(error @ (Error::Violation(_) | Error::Overloaded)) => {
            tracing::debug!("Closing a circuit: {error}.")
        }
        StopReason::Failed(_) => {}
    }
}

impl HalfCircuit {
    fn queue_message(&mut self, command: Command, body: &[u8]) -> Result<(), StopReason> {
        self.outbox.push(self.hop.originate(command, body, &mut rand::rng())?);
        Ok(())
    }

    /// Adds our layer to all of `cells`, and queues them for this side's origin.
    fn pass_back(&mut self, cells: &mut Vec<Cell>, max_queued: usize) -> Result<(), StopReason> {
        // Our own messages were sealed earlier, so they must leave earlier.
        send(&self.port, &mut self.outbox, max_queued)?;
        self.hop.pass_back(cells)?;
        send(&self.port, cells, max_queued)
    }
}

fn send(port: &CircuitPort, cells: &mut Vec<Cell>, max_queued: usize) -> Result<(), StopReason> {
    if port.send(cells) > max_queued { Err(StopReason::QueueFull) } else { Ok(()) }
}

/// Moves the cells in `run` down to `to`, over cells that are done with.
fn move_down(cells: &mut [Cell], run: Range<usize>, to: usize) {
    if to < run.start {
        run.zip(to..).for_each(|(from, to)| cells.swap(from, to));
    }
}

/// Turns RELAY_EARLY into RELAY on cells that cross a rendezvous point. CGO authenticates the
/// command, so the client and the service must agree on it.
fn clear_relay_early(cells: &mut [Cell]) {
    cells.iter_mut().for_each(|cell| cell.command = LinkCommand::RELAY);
}

impl Circuit {
    fn create(
        relay: Arc<RelayContext>,
        port: CircuitPort,
        create: Cell,
        counted: Counted,
    ) -> Option<Self> {
        let view = relay.network.directory().usable_view();
        let flow = view.map(|view| view.flow().clone()).unwrap_or_default();
        let identity = &relay.keys.identity.public;
        let onion = relay.keys.onion();
        let (agreement, created) = answer_create(
            &create,
            identity,
            OnionKeys { ntor: onion.all_ntor(), kem: onion.all_kem() },
            &flow,
            &mut key_rng(),
        )
        .inspect_err(|violation| tracing::debug!("Refusing a circuit: {violation}."))
        .ok()?;
        let mut hop = RelayHop::new(&agreement, flow);
        port.send(&mut std::iter::once(created).chain(hop.greeting(&mut rand::rng())).collect());
        let upgrade_by = hop.is_upgrading().then(|| now() + UPGRADE_TIMEOUT);
        if upgrade_by.is_some() {
            port.hold(UPGRADE_BYTES);
        }
        let rules = relay.dos_mitigation.rules();
        Some(Self {
            origin: HalfCircuit {
                port,
                hop,
                after_rendezvous: Vec::new(),
                outbox: Vec::new(),
                _counted: counted,
            },
            role: Role::Undecided,
            upgrade_by,
            introduced: false,
            directory_streams: DirectoryStreams::default(),
            padding: None,
            max_queued_inwards: rules.max_queued_inwards,
            max_queued_outwards: rules.max_queued_outwards,
            relay,
        })
    }

    /// Moves one batch each way, and returns the time at which the next timer runs out.
    fn move_cells(&mut self) -> Result<Option<Instant>, StopReason> {
        let now = now();
        let mut cells = Vec::new();
        let status = self.origin.port.collect(&mut cells);
        let passed = self.pass_onward(cells, now);
        // This comes before the error is passed on, because the ciphertext may have come in the
        // same batch as RENDEZVOUS1, and the handover must not keep its memory.
        if self.upgrade_by.take_if(|_| !self.origin.hop.is_upgrading()).is_some() {
            self.origin.port.hold(0);
        }
        passed?;
        if let Some(error) = status.end {
            return Err(error.into());
        }
        if let Some(deadline) = self.upgrade_by {
            return if now < deadline { Ok(Some(deadline)) } else { Err(Error::Timeout.into()) };
        }
        let next_padding = self.pad(now)?;
        self.pass_back(now)?;
        let HalfCircuit { port, hop, outbox, .. } = &mut self.origin;
        let deadline =
            self.directory_streams.serve(&self.relay, port, hop, outbox, status.room, now);
        send(port, outbox, self.max_queued_inwards)?;
        *outbox = Vec::new();
        Ok(deadline.into_iter().chain(next_padding).min())
    }

    /// Queues the padding that is due, and returns when more will be.
    fn pad(&mut self, now: Instant) -> Result<Option<Instant>, StopReason> {
        let Some(padding) = &mut self.padding else { return Ok(None) };
        while let Some((command, body)) = padding.poll_transmit(now, &mut rand::rng()) {
            self.origin.queue_message(command, &body)?;
        }
        Ok(padding.poll_timeout())
    }

    /// Takes our layer off the origin's cells, and acts on them or passes them on.
    fn pass_onward(&mut self, mut cells: Vec<Cell>, now: Instant) -> Result<(), StopReason> {
        // Cells that pass are gathered at the front, where in the usual case they already are.
        let mut passing = 0;
        let mut seen = 0;
        while seen < cells.len() {
            let (count, ours) = self.origin.hop.receive(&mut cells[seen..], now)?;
            if count > 0 && !matches!(self.role, Role::Forwarding(_) | Role::Joined(_)) {
                return Err(Violation::Unrecognised.into());
            }
            let next = seen + count + usize::from(ours.is_some());
            match ours {
                None | Some(Inbound::Handled) => {}
                Some(Inbound::DirectoryStream(stream)) => self.directory_streams.open(stream)?,
                Some(Inbound::Request(command, body)) => {
                    if let Err(end) = self.answer(command, body) {
                        self.origin.after_rendezvous = cells.split_off(next);
                        return Err(end);
                    }
                }
            }
            move_down(&mut cells, seen..seen + count, passing);
            passing += count;
            seen = next;
        }
        cells.truncate(passing);
        match &mut self.role {
            Role::Forwarding(next) => {
                let sent = send(next, &mut cells, self.max_queued_outwards);
                let previous = self.origin.port.link().peer();
                if sent.is_err() && previous.identity.is_none() {
                    self.relay.dos_mitigation.blame_for_overflow(previous.address.ip());
                }
                sent?;
            }
            Role::Joined(service) => {
                clear_relay_early(&mut cells);
                service.pass_back(&mut cells, self.max_queued_inwards)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Passes what came from the far side back to the origin.
    fn pass_back(&mut self, now: Instant) -> Result<(), StopReason> {
        let mut cells = Vec::new();
        let end = match &mut self.role {
            Role::Forwarding(next) => next.collect(&mut cells).end,
            Role::Joined(service) => {
                let end = service.port.collect(&mut cells).end;
                cells.splice(..0, std::mem::take(&mut service.after_rendezvous));
                let mut passing = 0;
                let mut seen = 0;
                while seen < cells.len() {
                    let (count, ours) = service.hop.receive(&mut cells[seen..], now)?;
                    // A service has nothing more to ask of its rendezvous point.
                    if ours.is_some_and(|ours| ours != Inbound::Handled)
                        || service.hop.streams().is_some()
                    {
                        return Err(Violation::UnexpectedCell(LinkCommand::RELAY.0).into());
                    }
                    move_down(&mut cells, seen..seen + count, passing);
                    passing += count;
                    seen += count + 1;
                }
                cells.truncate(passing);
                clear_relay_early(&mut cells);
                end
            }
            _ => return Ok(()),
        };
        self.origin.pass_back(&mut cells, self.max_queued_inwards)?;
        end.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Waits until there is something to do.
    async fn wait(&mut self, deadline: Option<Instant>) -> Result<(), StopReason> {
        tokio::task::coop::consume_budget().await;
        let wake = self.origin.port.wake().clone();
        let timer = async {
            match deadline {
                Some(deadline) => Box::pin(tokio::time::sleep_until(deadline.into())).await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = wake.notified() => Ok(()),
            () = timer => Ok(()),
            result = self.wait_for_role() => result,
        }
    }

    async fn wait_for_role(&mut self) -> Result<(), StopReason> {
        match &mut self.role {
            Role::Extending(answer) => {
                let (next, mut cells) = answer.await?;
                self.role = Role::Forwarding(next);
                self.origin.queue_message(Command::Extended2, extended_body(&cells.remove(0))?)?;
                self.origin.pass_back(&mut cells, self.max_queued_inwards)?;
                let previous = self.origin.port.link().peer().identity;
                let from = if previous.is_some() { "relay" } else { "client" };
                tracing::debug!("Relaying a circuit from a {from}.");
            }
            Role::Forwarding(next) => next.wake().notified().await,
            Role::Joined(service) => service.port.wake().notified().await,
            Role::Introducing(requests) => {
                let mut batch = Vec::new();
                if requests.receiver.recv_many(&mut batch, INTRODUCTION_BATCH).await == 0 {
                    return Err(StopReason::Refused(
                        "a later circuit has taken its introduction point",
                    ));
                }
                for request in &batch {
                    self.origin.queue_message(Command::Introduce2, request)?;
                }
                send(&self.origin.port, &mut self.origin.outbox, self.max_queued_inwards)?;
                if batch.len() == INTRODUCTION_BATCH {
                    tokio::task::yield_now().await;
                }
            }
            Role::Waiting(waiting_client) => {
                let Arrival { service, handshake } =
                    (&mut waiting_client.arrival).await.map_err(|_| Error::Closed)?;
                self.origin.queue_message(Command::Rendezvous2, &handshake)?;
                self.role = Role::Joined(service);
                tracing::debug!("Joined a rendezvous.");
            }
            Role::Undecided => pending().await,
        }
        Ok(())
    }
}
