//! Circuits as state machines: cells go in, and cells and events come out
//! (<https://spec.torproject.org/tor-spec/routing-relay-cells.html>). [`Circuit`] is the origin,
//! the end that built the circuit, and [`RelayHop`] is the part of one relay.
//!
//! At the origin only the last hop may speak, and only in answer to something. The exception is the
//! padding that the second hop was asked for. Every other cell is a [`Violation`], because a relay
//! or peer can use ignored cells to signal to an accomplice.

#[cfg(test)]
mod batch_tests;
mod counts;
mod edge;
#[cfg(test)]
pub(crate) mod fuzz;
mod onion_hop;
pub(crate) mod padding;
mod relay_hop;
mod seal;
mod streams;
mod tokens;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, iter, slice};

use rand::CryptoRng;

use crate::cell::{Cell, LinkCommand};
use crate::cipher::{HopKeys, Sender, SendmeTag, Side, Suite};
use crate::flow::{CongestionState, FlowParams};
use crate::handshake::{
    Agreement, ClientHandshake, Handshake, OnionUpgrade, Protection, RelayUpgrade, Upgraded,
};
use crate::onion::PendingRendezvous;
use crate::relay::{Command, Format, Message, StreamId};
use crate::{Target, Violation};
pub use counts::{CellCount, CellCounts};
use edge::Edge;
use padding::ClientPadding;
pub use padding::{MiddlePadding, PaddingMachine};
pub use relay_hop::{Inbound, RelayHop};
use seal::{EarlyCells, seal, wrap};
use streams::Accepts;
pub use streams::{Progress, Streams};

const MAX_QUEUED_INTRODUCTIONS: usize = 2048;
/// Room for two of the longest requests or replies about passes, of seven cells each. An honest
/// peer waits for our answer before it sends another.
const MAX_QUEUED_TOKENS: usize = 14;

/// Something that the circuit's user must hear of.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// The handshake in progress succeeded, and its hop is now the last.
    HopAdded,
    /// A message allowed by [`Circuit::request`], or an INTRODUCE2.
    Message(Command, Vec<u8>),
    /// The client asks for a stream to this port.
    StreamRequested(StreamId, u16),
}

/// Why the circuit could not do as its user asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UsageError {
    /// The call does not fit the circuit's state.
    #[error("the circuit is not in a state to do that")]
    WrongState,
    /// The message does not fit in a cell.
    #[error("the message is too long for a cell")]
    TooLong,
    /// The relay's onion key is missing or degenerate.
    #[error("the relay's onion key is unusable")]
    BadOnionKey,
    /// The relay was named without an IPv4 address, which every relay has.
    #[error("the relay has no IPv4 address")]
    NoIpv4Address,
    /// No stream id is free.
    #[error("the circuit has too many streams")]
    TooManyStreams,
}

/// How one hop is protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HopInfo {
    /// The handshake that keyed it.
    pub handshake: Handshake,
    /// Whether the post-quantum upgrade followed.
    pub protection: Protection,
    /// Its cipher.
    pub suite: Suite,
    /// Whether it has congestion control rather than fixed windows.
    pub congestion_control: bool,
}

impl HopInfo {
    /// The handshake and its upgrade, in one word.
    pub fn key_exchange(&self) -> String {
        let upgrade = match self.protection {
            Protection::Classical => "",
            Protection::Hybrid => "+ML-KEM",
            Protection::Authenticated => "+ML-KEM-auth",
        };
        format!("{}{upgrade}", self.handshake)
    }
}

impl fmt::Display for HopInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.key_exchange(), self.suite)
    }
}

struct Hop {
    info: HopInfo,
    keys: HopKeys,
}

/// The handshake whose answer would add a hop.
enum PendingHop {
    Relay(ClientHandshake),
    Service(PendingRendezvous),
}

/// A message that is not subject to flow control, waiting for its turn on the link.
struct Queued {
    hop: usize,
    command: Command,
    body: Vec<u8>,
    /// The hop's key for all that follows it.
    rekey: Option<Box<Sender>>,
}

/// A circuit, at the end that built it.
pub struct Circuit {
    params: Arc<FlowParams>,
    hops: Vec<Hop>,
    early_cells: EarlyCells,
    counts: CellCounts,
    padding: Option<ClientPadding>,
    handshake: Option<Box<PendingHop>>,
    /// The upgrade of the last relay hop. While it runs, that hop carries nothing else in either
    /// direction.
    relay_upgrade: Option<Box<RelayUpgrade>>,
    /// The upgrade of the hop between a client and a service, which runs beside the streams.
    onion_upgrade: Option<Box<OnionUpgrade>>,
    /// The one reply that the last hop owes for a [`Circuit::request`].
    reply: Option<Command>,
    /// Whether a service has answered with RENDEZVOUS2.
    has_rendezvous: bool,
    /// Whether INTRODUCE2 may come, which it may after INTRO_ESTABLISHED.
    takes_introductions: bool,
    /// The introductions that found the queue full, and have not been counted yet.
    shed_introductions: u32,
    /// Which of TOKEN1 and TOKEN2 the peer may send.
    takes_tokens: Option<Command>,
    tokens: VecDeque<Vec<u8>>,
    edge: Edge,
    queue: VecDeque<Queued>,
    events: VecDeque<Event>,
}

impl Circuit {
    /// A circuit without hops.
    pub fn new(params: Arc<FlowParams>) -> Self {
        Self {
            edge: Edge::new(&params, None, false, Accepts::Nothing),
            params,
            hops: Vec::new(),
            early_cells: EarlyCells::MOST,
            counts: CellCounts::default(),
            padding: None,
            handshake: None,
            relay_upgrade: None,
            onion_upgrade: None,
            reply: None,
            has_rendezvous: false,
            takes_introductions: false,
            shed_introductions: 0,
            takes_tokens: None,
            tokens: VecDeque::new(),
            queue: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// How many INTRODUCE2 messages were dropped since the last call, because too many were waiting.
    pub fn take_shed_introductions(&mut self) -> u32 {
        std::mem::take(&mut self.shed_introductions)
    }

    /// The relay cells since the last call.
    pub fn take_counts(&mut self) -> CellCounts {
        std::mem::take(&mut self.counts)
    }

    /// The state of congestion control towards the last hop, if that has any.
    pub fn congestion(&self) -> Option<CongestionState> {
        self.edge.flow.congestion()
    }

    /// Starts the handshake with the first hop, and returns the cell to send to it.
    pub fn create(&mut self, first: &Target, rng: &mut impl CryptoRng) -> Result<Cell, UsageError> {
        if !self.hops.is_empty() {
            return Err(UsageError::WrongState);
        }
        let body = self.start_handshake(first, rng)?;
        self.early_cells = EarlyCells::draw(rng);
        let fast = first.onion_key.is_none();
        Ok(Cell::new(if fast { LinkCommand::CREATE_FAST } else { LinkCommand::CREATE2 }, &body))
    }

    /// Asks the last hop to extend the circuit to `next`.
    pub fn extend(&mut self, next: &Target, rng: &mut impl CryptoRng) -> Result<(), UsageError> {
        if next.onion_key.is_none() {
            return Err(UsageError::BadOnionKey);
        }
        let specifiers = next.specifiers.for_extend().ok_or(UsageError::NoIpv4Address)?;
        let create = self.start_handshake(next, rng)?;
        self.send(Command::Extend2, [specifiers.as_bytes(), &create].concat())
    }

    /// Whether a RELAY_EARLY cell is left, without which relays refuse to extend it.
    pub fn has_early_cell(&self) -> bool {
        self.early_cells.left() > self.queue.len()
    }

    fn start_handshake(
        &mut self,
        target: &Target,
        rng: &mut impl CryptoRng,
    ) -> Result<Vec<u8>, UsageError> {
        if self.handshake.is_some() || self.is_upgrading() || !self.edge.streams.is_empty() {
            return Err(UsageError::WrongState);
        }
        let (pending, body) =
            ClientHandshake::start(target, rng).map_err(|_| UsageError::BadOnionKey)?;
        self.handshake = Some(Box::new(PendingHop::Relay(pending)));
        Ok(body)
    }

    /// Lets the last hop deliver the service's answer to this introduction, and to no earlier one.
    /// It is too late for that once a service has answered.
    pub fn await_rendezvous(&mut self, pending: PendingRendezvous) -> Result<(), UsageError> {
        if self.has_rendezvous {
            return Err(UsageError::WrongState);
        }
        self.handshake = Some(Box::new(PendingHop::Service(pending)));
        Ok(())
    }

    /// Adds a hop whose handshake ran elsewhere. As its responder we accept streams from it.
    pub fn add_hop(&mut self, agreement: &Agreement, side: Side) {
        let Agreement { handshake, suite, sendme_increment, ref material, .. } = *agreement;
        let congestion_control = sendme_increment.is_some();
        let accepts = if side == Side::Responder { Accepts::Ports } else { Accepts::Nothing };
        self.edge =
            Edge::new(&self.params, sendme_increment, handshake == Handshake::HsNtor, accepts);
        let mut keys = HopKeys::new(suite, side, material);
        self.onion_upgrade = OnionUpgrade::start(agreement, &mut keys);
        // The onion upgrade lets no stream data through under weaker keys, so the hop counts as
        // upgraded from the start.
        let (protection, suite) = match self.onion_upgrade {
            Some(_) => (Protection::Hybrid, Suite::Cgo256),
            None => (Protection::Classical, suite),
        };
        let info = HopInfo { handshake, protection, suite, congestion_control };
        self.hops.reserve_exact(1);
        self.hops.push(Hop { info, keys });
        self.relay_upgrade = RelayUpgrade::start(agreement);
        for body in self.relay_upgrade.as_deref().map(RelayUpgrade::key).unwrap_or_default() {
            self.enqueue(Command::KemKey, body);
        }
    }

    fn is_upgrading(&self) -> bool {
        self.relay_upgrade.is_some() || self.onion_upgrade.is_some()
    }

    fn enqueue(&mut self, command: Command, body: Vec<u8>) {
        self.queue.push_back(Queued { hop: self.hops.len() - 1, command, body, rekey: None });
    }

    /// Queues a message for the last hop.
    pub fn send(&mut self, command: Command, body: Vec<u8>) -> Result<(), UsageError> {
        let last = self.hops.last().filter(|_| !self.is_upgrading());
        let last = last.ok_or(UsageError::WrongState)?;
        if body.len() > last.info.suite.format().capacity(command) {
            return Err(UsageError::TooLong);
        }
        self.enqueue(command, body);
        Ok(())
    }

    /// Queues a message for the last hop, and allows it one `reply`.
    pub fn request(
        &mut self,
        command: Command,
        body: Vec<u8>,
        reply: Command,
    ) -> Result<(), UsageError> {
        self.send(command, body)?;
        self.reply = Some(reply);
        self.advance_padding(command, &[]);
        Ok(())
    }

    /// Lets the other end of an onion circuit send `command`, which is TOKEN1 or TOKEN2. `None`
    /// forbids both again.
    pub fn take_tokens(&mut self, command: Option<Command>) {
        self.takes_tokens = command;
    }

    /// The body of the next TOKEN1 or TOKEN2 message. These queue apart from events, since streams
    /// go on while passes are issued.
    pub fn poll_token(&mut self) -> Option<Vec<u8>> {
        self.tokens.pop_front()
    }

    /// How each hop is protected, nearest first.
    pub fn hops(&self) -> impl Iterator<Item = HopInfo> {
        self.hops.iter().map(|hop| hop.info)
    }

    /// The secret that binds ESTABLISH_INTRO to the last hop.
    pub fn binding(&self) -> Option<&[u8; 20]> {
        self.hops.last().map(|hop| &**hop.keys.binding)
    }

    /// The streams to and from the last hop.
    pub fn streams(&mut self) -> &mut Streams {
        &mut self.edge.streams
    }

    /// Whether we have sent data for which the last hop owes a SENDME.
    pub fn awaits_acknowledgement(&self) -> bool {
        self.edge.flow.awaits_sendme()
    }

    /// Tells congestion control whether our own link is holding cells back.
    pub fn set_link_blocked(&mut self, blocked: bool) {
        self.edge.link_blocked = blocked;
    }

    /// When [`Self::handle_timeout`] next has work.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.edge.streams.poll_timeout().into_iter().chain(self.edge.tokens.poll_timeout()).min()
    }

    /// Acts on the timers that have run out.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.edge.streams.handle_timeout(now);
        self.edge.tokens.handle_timeout(now);
    }

    /// Frees the memory that the circuit needs only while cells flow.
    pub fn rest(&mut self) {
        self.hops.iter_mut().for_each(|hop| hop.keys.rest());
        if self.queue.is_empty() {
            self.queue = VecDeque::new();
        }
    }

    /// Wipes the keys. What streams have received stays readable.
    pub fn close(&mut self) {
        self.hops.clear();
        self.handshake = None;
        self.relay_upgrade = None;
        self.onion_upgrade = None;
        self.queue.clear();
    }

    /// Whether [`Self::poll_event`] or [`Self::poll_token`] has something.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty() || !self.tokens.is_empty()
    }

    /// The next thing that happened.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Takes in a cell from the link. After an error the circuit must be destroyed.
    pub fn receive(&mut self, cell: &mut Cell, now: Instant) -> Result<(), Violation> {
        self.receive_all(slice::from_mut(cell), now)
    }

    /// [`Self::receive`] on each cell in turn, but quicker.
    pub fn receive_all(&mut self, cells: &mut [Cell], now: Instant) -> Result<(), Violation> {
        match cells {
            [created, rest @ ..] if self.hops.is_empty() => {
                self.receive_created(created)?;
                self.peel(0, rest, now)
            }
            _ => self.peel(0, cells, now),
        }
    }

    /// Takes in cells that have lost the layers of the hops before `hop`.
    fn peel(&mut self, hop: usize, mut cells: &mut [Cell], now: Instant) -> Result<(), Violation> {
        // A message can replace the last hop's keys or add a hop, so that layer comes off one cell
        // at a time. No message changes a nearer hop.
        if hop + 1 >= self.hops.len() {
            return cells.iter_mut().try_for_each(|cell| {
                let sender = (hop..self.hops.len())
                    .find_map(|hop| Some((hop, self.hops[hop].keys.receiver.receive(cell)?)));
                self.receive_peeled(cell, sender, now)
            });
        }
        while let Some((index, tag)) = self.hops[hop].keys.receiver.receive_until_recognised(cells)
        {
            self.peel(hop + 1, &mut cells[..index], now)?;
            self.receive_peeled(&cells[index], Some((hop, tag)), now)?;
            cells = &mut cells[index + 1..];
        }
        self.peel(hop + 1, cells, now)
    }

    /// Takes in a cell with the hop that recognised it, if one did, and its tag.
    fn receive_peeled(
        &mut self,
        cell: &Cell,
        sender: Option<(usize, SendmeTag)>,
        now: Instant,
    ) -> Result<(), Violation> {
        self.counts.read.note_cell();
        // RELAY_EARLY towards the origin has been used to mark circuits.
        if cell.command != LinkCommand::RELAY {
            return Err(Violation::UnexpectedCell(cell.command.0));
        }
        let (hop, tag) = sender.ok_or(Violation::Unrecognised)?;
        let message = self.hops[hop].info.suite.format().decode(&cell.payload)?;
        if self.is_padding_from_guard(hop, message.command) {
            return Ok(());
        }
        let body_len = message.body.len();
        if hop + 1 < self.hops.len() {
            self.receive_padding(hop, message)?;
        } else {
            self.receive_from_last_hop(message, tag, now)?;
        }
        self.counts.read.note_message(body_len);
        Ok(())
    }

    fn receive_from_last_hop(
        &mut self,
        message: Message<'_>,
        tag: SendmeTag,
        now: Instant,
    ) -> Result<(), Violation> {
        if let Some(upgrading) = &mut self.relay_upgrade {
            let upgraded = upgrading.receive(message.command, message.body)?;
            return upgraded.map_or(Ok(()), |upgraded| self.rekey(upgraded));
        }
        if self.receive_upgrade(message, tag)? {
            return Ok(());
        }
        if self.takes_tokens == Some(message.command) {
            self.edge.count_token(message.command, tag)?;
        }
        if Edge::handles(&message) {
            self.events.extend(self.edge.receive(message, tag, now)?);
            return Ok(());
        }
        self.receive_message(message.command, message.body)
    }

    fn receive_created(&mut self, cell: &Cell) -> Result<(), Violation> {
        let unexpected = Violation::UnexpectedCell(cell.command.0);
        let Some(PendingHop::Relay(pending)) = self.take_handshake() else {
            return Err(unexpected);
        };
        let expected = match pending {
            ClientHandshake::Fast(_) => LinkCommand::CREATED_FAST,
            ClientHandshake::Ntor(_) | ClientHandshake::NtorV3 { .. } => LinkCommand::CREATED2,
        };
        if cell.command != expected {
            return Err(unexpected);
        }
        self.complete(&pending.finish(&cell.payload, &self.params)?);
        Ok(())
    }

    fn take_handshake(&mut self) -> Option<PendingHop> {
        self.handshake.take().map(|pending| *pending)
    }

    fn receive_message(&mut self, command: Command, body: &[u8]) -> Result<(), Violation> {
        match command {
            Command::Extended2 | Command::Rendezvous2 => {
                let agreement = match (self.take_handshake(), command) {
                    (Some(PendingHop::Relay(pending)), Command::Extended2) => {
                        pending.finish(body, &self.params)?
                    }
                    (Some(PendingHop::Service(pending)), Command::Rendezvous2) => {
                        self.has_rendezvous = true;
                        pending.finish(body)?
                    }
                    _ => return Err(Violation::Unsolicited(command)),
                };
                self.complete(&agreement);
            }
            Command::Introduce2 if self.takes_introductions => {
                // INTRODUCE2 has no flow control, and a flood of it must not cost us the circuit.
                if self.events.len() < MAX_QUEUED_INTRODUCTIONS {
                    self.events.push_back(Event::Message(command, body.to_vec()));
                } else {
                    self.shed_introductions = self.shed_introductions.saturating_add(1);
                }
            }
            _ if self.takes_tokens == Some(command) => {
                if self.tokens.len() == MAX_QUEUED_TOKENS {
                    return Err(Violation::Overflow);
                }
                self.tokens.push_back(body.to_vec());
            }
            _ if self.reply == Some(command) => {
                self.reply = None;
                self.advance_padding(command, body);
                self.takes_introductions |= command == Command::IntroEstablished;
                self.events.push_back(Event::Message(command, body.to_vec()));
            }
            _ => return Err(Violation::Unsolicited(command)),
        }
        Ok(())
    }

    fn complete(&mut self, agreement: &Agreement) {
        self.add_hop(agreement, Side::Initiator);
        if self.relay_upgrade.is_none() {
            self.events.push_back(Event::HopAdded);
        }
    }

    /// Gives the last hop the keys of its finished upgrade. Messages that are already queued still
    /// go out under the old key.
    fn rekey(&mut self, upgraded: Upgraded) -> Result<(), Violation> {
        let Upgraded { material, side, protection, ciphertext } = upgraded;
        // A ciphertext for a key that we have not finished sending cannot be honest.
        if side == Side::Responder && !self.queue.is_empty() {
            return Err(Violation::Unsolicited(Command::KemCiphertext));
        }
        for body in ciphertext {
            self.enqueue(Command::KemCiphertext, body);
        }
        let hop = self.hops.last_mut().ok_or(Violation::Unrecognised)?;
        let HopKeys { sender, receiver, binding } = HopKeys::new(Suite::Cgo256, side, &material);
        hop.keys.receiver = receiver;
        hop.keys.binding = binding;
        hop.info.suite = Suite::Cgo256;
        hop.info.protection = protection;
        match self.queue.back_mut() {
            Some(last) => last.rekey = Some(sender.into()),
            None => hop.keys.sender = sender,
        }
        self.relay_upgrade = None;
        if side == Side::Initiator {
            self.events.push_back(Event::HopAdded);
        }
        Ok(())
    }

    /// The next cell to send, if any may be sent. Cells must reach the link in this order.
    pub fn poll_transmit(&mut self, now: Instant, rng: &mut impl CryptoRng) -> Option<Cell> {
        if let Some(cell) = self.poll_queue(rng) {
            return Some(cell);
        }
        let mut cell = self.poll_edge(now, rng)?;
        wrap(self.hops.split_last_mut()?.1, slice::from_mut(&mut cell));
        Some(cell)
    }

    /// The cells of [`Self::poll_transmit`], up to `limit` of them, but quicker.
    pub fn poll_transmit_all(
        &mut self,
        limit: usize,
        now: Instant,
        rng: &mut impl CryptoRng,
    ) -> Vec<Cell> {
        let mut cells = Vec::from_iter(iter::from_fn(|| self.poll_queue(rng)).take(limit));
        let queued = cells.len();
        let expected =
            self.edge.streams.next_unsent_bytes() / Format::V1.capacity(Command::Data) + 1;
        while cells.len() < limit
            && let Some(cell) = self.poll_edge(now, rng)
        {
            // Many calls send nothing, and allocate nothing.
            if cells.len() == queued {
                cells.reserve_exact(expected.min(limit - queued));
            }
            cells.push(cell);
        }
        if let Some((_, nearer)) = self.hops.split_last_mut() {
            wrap(nearer, &mut cells[queued..]);
        }
        cells
    }

    /// The next message that is not subject to flow control, in all its layers.
    fn poll_queue(&mut self, rng: &mut impl CryptoRng) -> Option<Cell> {
        let Queued { hop, command, body, rekey } = self.queue.pop_front()?;
        let message = Message { command, stream: None, body: &body };
        let sent = &mut self.counts.written;
        let (mut cell, _) = seal(&mut self.hops[..=hop], &mut self.early_cells, sent, message, rng);
        wrap(&mut self.hops[..hop], slice::from_mut(&mut cell));
        if let Some(sender) = rekey {
            self.hops[hop].keys.sender = *sender;
        }
        Some(cell)
    }
}
