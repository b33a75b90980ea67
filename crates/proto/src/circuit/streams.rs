//! The streams of a circuit: how they open and end, their buffers, and the order in which they send
//! (<https://spec.torproject.org/tor-spec/opening-streams.html>).
//!
//! END closes both directions. A stream that we ended stays half-closed for a while, so that cells
//! already on their way are told apart from unsolicited ones.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Event, UsageError};
use crate::Violation;
use crate::flow::{FlowParams, Permit, StreamFlow};
use crate::relay::{Begin, Command, EndReason, Format, StreamId};

/// What a writer may queue ahead of the circuit.
const OUTBOUND_BYTES: usize = 32 * 1024;
/// How long cells may follow our END.
const HALF_CLOSED: Duration = Duration::from_secs(120);
/// The streams that one circuit may have in use; each costs a service a socket.
const MAX_IN_USE: usize = 4096;
/// The seconds for which an END that cites the exit policy says that its address is valid.
const REFUSAL_TTL: u32 = 300;

/// How far a stream has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Requested, and not yet answered.
    Waiting,
    /// Carrying data.
    Open,
    /// Over. What was received can still be read.
    Ended(EndReason),
    /// Forgotten, with whatever it held.
    Unknown,
}

/// Which streams the peer may open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Accepts {
    Nothing,
    /// Those to an onion service's ports.
    Ports,
    /// Those to a relay's directory. Requests for an exit are refused.
    Directory,
}

/// A stream's message other than DATA, waiting to be sent.
pub(super) struct StreamMessage {
    pub(super) stream: StreamId,
    pub(super) command: Command,
    pub(super) body: Vec<u8>,
}

/// The streams of one circuit.
pub struct Streams {
    params: Arc<FlowParams>,
    congestion_control: bool,
    accepts: Accepts,
    /// The streams are boxed, because a node of the tree has room for eleven values and most
    /// circuits have one stream.
    all: BTreeMap<StreamId, Box<Stream>>,
    in_use: usize,
    last_id: u16,
    messages: VecDeque<StreamMessage>,
    /// Streams with data, in the order of their turns.
    turns: VecDeque<StreamId>,
    /// Streams with data that wait for the rate which the peer advised.
    rate_limited: Vec<StreamId>,
    rate_limited_until: Option<Instant>,
    /// Released streams on which cells may still arrive, each with when it will be forgotten.
    half_closed: VecDeque<(Instant, StreamId)>,
    /// What [`Self::drain_changed`] will report.
    changed: Vec<StreamId>,
    /// The bytes that wait to be read or sent, over all streams.
    buffered: usize,
    /// The bytes that have been read or sent.
    moved: u64,
}

struct Stream {
    /// The message that will answer our request.
    awaits: Option<Command>,
    answered: bool,
    /// The address that CONNECTED named, if it named one.
    connected_to: Option<IpAddr>,
    end: Option<End>,
    /// Set by `finish`: END follows once `outbound` is empty.
    finishing: Option<EndReason>,
    /// Set once the user has let go: when the stream is forgotten.
    released: Option<Instant>,
    flow: StreamFlow,
    inbound: VecDeque<u8>,
    outbound: VecDeque<u8>,
    has_turn: bool,
    /// Set if the peer's END came while `outbound` held data.
    has_lost_unsent: bool,
}

#[derive(Clone, Copy)]
enum End {
    Sent(EndReason),
    Received(EndReason),
}

impl Streams {
    pub(super) fn new(params: Arc<FlowParams>, congestion_control: bool, accepts: Accepts) -> Self {
        Self {
            params,
            congestion_control,
            accepts,
            all: BTreeMap::new(),
            in_use: 0,
            last_id: 0,
            messages: VecDeque::new(),
            turns: VecDeque::new(),
            rate_limited: Vec::new(),
            rate_limited_until: None,
            half_closed: VecDeque::new(),
            changed: Vec::new(),
            buffered: 0,
            moved: 0,
        }
    }

    /// Opens a stream with BEGIN, BEGIN_DIR or RESOLVE. The body of RESOLVED is read as data.
    pub fn open(&mut self, command: Command, body: Vec<u8>) -> Result<StreamId, UsageError> {
        if self.accepts != Accepts::Nothing {
            return Err(UsageError::WrongState);
        }
        if body.len() > Format::V1.capacity(command) {
            return Err(UsageError::TooLong);
        }
        let id = (1..=u16::MAX)
            .filter_map(|step| StreamId::new(self.last_id.wrapping_add(step)))
            .find(|id| !self.all.contains_key(id))
            .filter(|_| self.in_use < MAX_IN_USE)
            .ok_or(UsageError::TooManyStreams)?;
        self.last_id = id.get();
        let lookup = command == Command::Resolve;
        self.insert(id, Some(if lookup { Command::Resolved } else { Command::Connected }));
        self.messages.push_back(StreamMessage { stream: id, command, body });
        Ok(id)
    }

    fn insert(&mut self, id: StreamId, awaits: Option<Command>) {
        self.in_use += 1;
        let stream = Stream {
            awaits,
            answered: false,
            connected_to: None,
            end: None,
            finishing: None,
            released: None,
            flow: StreamFlow::new(&self.params, self.congestion_control),
            inbound: VecDeque::new(),
            outbound: VecDeque::new(),
            has_turn: false,
            has_lost_unsent: false,
        };
        self.all.insert(id, Box::new(stream));
    }

    /// Grants a stream that the peer requested.
    pub fn accept(&mut self, id: StreamId) {
        if let Some(stream) = self.all.get_mut(&id)
            && stream.end.is_none()
            && !std::mem::replace(&mut stream.answered, true)
        {
            self.messages.push_back(StreamMessage {
                stream: id,
                command: Command::Connected,
                body: Vec::new(),
            });
        }
    }

    /// How far the stream has come.
    pub fn progress(&self, id: StreamId) -> Progress {
        let Some(stream) = self.all.get(&id) else { return Progress::Unknown };
        match stream.end {
            Some(End::Sent(reason) | End::Received(reason)) => Progress::Ended(reason),
            None if stream.answered => Progress::Open,
            None => Progress::Waiting,
        }
    }

    /// Whether the request for the stream was granted, even if it has ended since.
    pub fn was_answered(&self, id: StreamId) -> bool {
        self.all.get(&id).is_some_and(|stream| stream.answered)
    }

    /// The address to which the exit says that it has connected the stream.
    pub fn connected_to(&self, id: StreamId) -> Option<IpAddr> {
        self.all.get(&id)?.connected_to
    }

    /// Whether the peer's END discarded data that had been written and not yet sent.
    pub fn has_lost_unsent(&self, id: StreamId) -> bool {
        self.all.get(&id).is_some_and(|stream| stream.has_lost_unsent)
    }

    /// Moves received bytes into `buffer`, and returns their number.
    pub fn read(&mut self, id: StreamId, buffer: &mut [u8]) -> usize {
        let Some(stream) = self.all.get_mut(&id) else { return 0 };
        let len = take(&mut stream.inbound, buffer);
        self.buffered -= len;
        self.moved += len as u64;
        if stream.inbound.is_empty() {
            // The allocation is freed, because an empty buffer counts towards no limit and a peer
            // can leave thousands of them.
            stream.inbound = VecDeque::new();
        }
        stream.signal(id, &mut self.messages);
        len
    }

    /// How many bytes wait to be read.
    pub fn unread(&self, id: StreamId) -> usize {
        self.all.get(&id).map_or(0, |stream| stream.inbound.len())
    }

    /// Queues as much of `data` as there is room for, and returns how much that was.
    pub fn write(&mut self, id: StreamId, data: &[u8]) -> usize {
        let Some(stream) = self.all.get_mut(&id) else { return 0 };
        if stream.end.is_some() || stream.finishing.is_some() {
            return 0;
        }
        let len = data.len().min(OUTBOUND_BYTES - stream.outbound.len());
        stream.outbound.extend(&data[..len]);
        self.buffered += len;
        stream.take_turn(id, &mut self.turns);
        len
    }

    /// Ends the stream once all that was written has been sent.
    pub fn finish(&mut self, id: StreamId, reason: EndReason) {
        let Some(stream) = self.all.get_mut(&id) else { return };
        stream.finishing.get_or_insert(reason);
        if stream.outbound.is_empty() {
            stream.send_end(id, reason, &mut self.messages);
            self.changed.push(id);
        }
    }

    /// Gives the stream up, with whatever is unread or unsent, and ends it if it has not ended.
    pub fn release(&mut self, id: StreamId, reason: EndReason, now: Instant) {
        let Some(stream) = self.all.get_mut(&id).filter(|stream| stream.released.is_none()) else {
            return;
        };
        self.in_use -= 1;
        self.buffered -= std::mem::take(&mut stream.inbound).len();
        self.buffered -= std::mem::take(&mut stream.outbound).len();
        stream.send_end(id, reason, &mut self.messages);
        if matches!(stream.end, Some(End::Received(_))) {
            self.all.remove(&id);
        } else {
            stream.released = Some(now + HALF_CLOSED);
            self.half_closed.push_back((now + HALF_CLOSED, id));
        }
    }

    /// Drops every stream with its data, to free memory on a circuit that is being destroyed.
    pub fn discard_all(&mut self) {
        *self = Self::new(self.params.clone(), self.congestion_control, self.accepts);
    }

    /// The bytes that wait to be read or sent, over all streams.
    pub fn buffered_bytes(&self) -> usize {
        self.buffered
    }

    /// The data that waits to be sent on the stream whose turn is next.
    pub fn next_unsent_bytes(&self) -> usize {
        let next = self.turns.front().and_then(|id| self.all.get(id));
        next.map_or(0, |stream| stream.outbound.len())
    }

    /// The buffered bytes, plus the memory that it takes to remember half-closed streams.
    pub fn memory(&self) -> usize {
        self.buffered + self.half_closed.len() * size_of::<Stream>()
    }

    /// The bytes that have left the buffers so far, by being read or sent.
    pub fn moved_bytes(&self) -> u64 {
        self.moved
    }

    /// Whether no stream is left, not even a half-closed one.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The streams whose readers or writers may have something new to do.
    pub fn drain_changed(&mut self) -> impl Iterator<Item = StreamId> {
        self.changed.drain(..)
    }

    /// The messages other than DATA that wait to be sent.
    pub fn queued_messages(&self) -> usize {
        self.messages.len()
    }

    /// When [`Self::handle_timeout`] next has work.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let next_forgotten = self.half_closed.front().map(|&(until, _)| until);
        next_forgotten.into_iter().chain(self.rate_limited_until).min()
    }

    /// Forgets old half-closed streams, and gives rate-limited ones another turn.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(until, id)) = self.half_closed.front()
            && until <= now
        {
            self.half_closed.pop_front();
            if self.all.get(&id).is_some_and(|stream| stream.released == Some(until)) {
                self.all.remove(&id);
            }
        }
        if self.rate_limited_until.take_if(|until| *until <= now).is_some() {
            self.turns.extend(self.rate_limited.drain(..));
        }
    }

    pub(super) fn receive(
        &mut self,
        id: StreamId,
        command: Command,
        body: &[u8],
        now: Instant,
    ) -> Result<Option<Event>, Violation> {
        if matches!(command, Command::Begin | Command::BeginDir | Command::Resolve) {
            return self.receive_request(id, command, body, now);
        }
        let unsolicited = Violation::Unsolicited(command);
        let stream = self.all.get_mut(&id).ok_or(unsolicited)?;
        let mut data = &[][..];
        match command {
            _ if matches!(stream.end, Some(End::Received(_))) => return Err(unsolicited),
            // Empty DATA is refused, because it carries nothing but its timing.
            Command::Data if stream.awaits.is_none() && !body.is_empty() => {
                stream.flow.received_data()?;
                data = body;
            }
            Command::Connected | Command::Resolved if stream.awaits == Some(command) => {
                stream.awaits = None;
                stream.answered = true;
                if command == Command::Resolved {
                    data = body;
                    stream.end = Some(End::Received(EndReason::DONE));
                } else {
                    stream.connected_to = match body {
                        [0, 0, 0, 0, 6, rest @ ..] => rest.first_chunk::<16>().map(|&ip| ip.into()),
                        [0, 0, 0, 0, ..] => None,
                        _ => body.first_chunk::<4>().map(|&ip| ip.into()),
                    };
                }
            }
            Command::End => {
                let reason = match body.first() {
                    // No reason has the number 0, and a controller or a log could take it for success.
                    None | Some(0) => EndReason::MISC,
                    Some(&reason) => EndReason(reason),
                };
                stream.end = Some(End::Received(reason));
                stream.has_lost_unsent = !stream.outbound.is_empty();
                self.buffered -= std::mem::take(&mut stream.outbound).len();
            }
            Command::Sendme | Command::Xoff | Command::Xon => {
                stream.flow.received_signal(command, body, now)?;
                stream.take_turn(id, &mut self.turns);
            }
            _ => return Err(unsolicited),
        }
        if stream.released.is_none() {
            stream.inbound.extend(data);
            self.buffered += data.len();
            stream.signal(id, &mut self.messages);
            if self.changed.last() != Some(&id) {
                self.changed.push(id);
            }
        } else if matches!(stream.end, Some(End::Received(_))) {
            self.all.remove(&id);
        }
        Ok(None)
    }

    fn receive_request(
        &mut self,
        id: StreamId,
        command: Command,
        body: &[u8],
        now: Instant,
    ) -> Result<Option<Event>, Violation> {
        let in_use = self.all.get(&id).is_some_and(|stream| stream.released.is_none());
        let port = match (self.accepts, command) {
            (Accepts::Ports, Command::Begin) if !in_use => Ok(Begin::parse_port(body)?),
            (Accepts::Directory, Command::BeginDir) if !in_use => Ok(0),
            (Accepts::Directory, _) if !in_use => Err(EndReason::EXIT_POLICY),
            _ => return Err(Violation::Unsolicited(command)),
        };
        // A list that is longer than there are ids means that the peer reuses them to make it grow.
        if self.half_closed.len() > u16::MAX.into() {
            return Err(Violation::Overflow);
        }
        self.insert(id, None);
        let port = if self.in_use > MAX_IN_USE { Err(EndReason::RESOURCE_LIMIT) } else { port };
        let reason = match port {
            Ok(port) => return Ok(Some(Event::StreamRequested(id, port))),
            Err(reason) => reason,
        };
        self.release(id, reason, now);
        // tor tests a circuit with a BEGIN that must be refused, and blames its guard unless the
        // refusal repeats the address, with a time to live.
        if let Some(address) = Begin::parse_ipv4(body).filter(|_| reason == EndReason::EXIT_POLICY)
            && let Some(end) = self.messages.back_mut()
        {
            end.body.extend(address.octets());
            end.body.extend(REFUSAL_TTL.to_be_bytes());
        }
        Ok(None)
    }

    /// The command of the message that is next, other than DATA.
    pub(super) fn next_command(&self) -> Option<Command> {
        self.messages.front().map(|message| message.command)
    }

    /// Whether any stream may have DATA to send.
    pub(super) fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    pub(super) fn next_message(&mut self) -> Option<StreamMessage> {
        self.messages.pop_front()
    }

    /// Fills `cell` from the stream whose turn it is.
    pub(super) fn next_data(&mut self, cell: &mut [u8], now: Instant) -> Option<(StreamId, usize)> {
        loop {
            let id = self.turns.pop_front()?;
            let Some(stream) = self.all.get_mut(&id) else { continue };
            stream.has_turn = false;
            match stream.flow.permit(now) {
                _ if stream.outbound.is_empty() => continue,
                Permit::Blocked => continue,
                Permit::At(time) => {
                    stream.has_turn = true;
                    self.rate_limited.push(id);
                    self.rate_limited_until =
                        Some(self.rate_limited_until.map_or(time, |other| other.min(time)));
                    continue;
                }
                Permit::Now => {}
            }
            let was_over_half = stream.outbound.len() > OUTBOUND_BYTES / 2;
            let len = take(&mut stream.outbound, cell);
            self.buffered -= len;
            if stream.outbound.is_empty() {
                stream.outbound = VecDeque::new();
            }
            self.moved += len as u64;
            stream.flow.sent_data(len, now);
            stream.take_turn(id, &mut self.turns);
            if let Some(reason) = stream.finishing.filter(|_| stream.outbound.is_empty()) {
                stream.send_end(id, reason, &mut self.messages);
                self.changed.push(id);
            } else if was_over_half && stream.outbound.len() <= OUTBOUND_BYTES / 2 {
                self.changed.push(id);
            }
            return Some((id, len));
        }
    }
}

impl Stream {
    fn take_turn(&mut self, id: StreamId, turns: &mut VecDeque<StreamId>) {
        if !self.outbound.is_empty() && !std::mem::replace(&mut self.has_turn, true) {
            turns.push_back(id);
        }
    }

    /// Queues the SENDME, XOFF or XON messages that the state of the inbound buffer calls for.
    fn signal(&mut self, id: StreamId, messages: &mut VecDeque<StreamMessage>) {
        while self.end.is_none()
            && let Some((command, body)) = self.flow.next_signal(self.inbound.len())
        {
            messages.push_back(StreamMessage { stream: id, command, body: body.to_vec() });
        }
    }

    fn send_end(
        &mut self,
        id: StreamId,
        reason: EndReason,
        messages: &mut VecDeque<StreamMessage>,
    ) {
        if self.end.is_none() {
            self.end = Some(End::Sent(reason));
            self.flow.ended();
            messages.push_back(StreamMessage {
                stream: id,
                command: Command::End,
                body: vec![reason.0],
            });
        }
    }
}

/// Moves bytes from the front of `queue`, which may lie in two pieces, into `buffer`.
fn take(queue: &mut VecDeque<u8>, buffer: &mut [u8]) -> usize {
    let len = buffer.len().min(queue.len());
    queue.read_exact(&mut buffer[..len]).map_or(0, |()| len)
}

#[cfg(test)]
impl Streams {
    /// Whether this is the end that opens them.
    pub(super) fn opens(&self) -> bool {
        self.accepts == Accepts::Nothing
    }

    /// Asserts what must hold of the streams at any time. The fuzzer calls it after every step.
    pub(super) fn audit(&self, now: Instant) {
        let held = |stream: &Stream| stream.inbound.len() + stream.outbound.len();
        assert_eq!(self.buffered, self.all.values().map(|stream| held(stream)).sum::<usize>());
        let in_use = self.all.values().filter(|stream| stream.released.is_none());
        assert!(self.in_use == in_use.count() && self.in_use <= MAX_IN_USE);
        assert_eq!(self.rate_limited.is_empty(), self.rate_limited_until.is_none());
        for (id, stream) in &self.all {
            assert!(stream.outbound.len() <= OUTBOUND_BYTES);
            assert!(stream.end.is_none() || stream.outbound.is_empty(), "data would follow END");
            if let StreamFlow::Windows { .. } = stream.flow {
                assert!(stream.inbound.len() <= 500 * 498, "it holds more than its window");
            }
            if let Some(until) = stream.released {
                assert!(held(stream) == 0 && self.half_closed.contains(&(until, *id)), "it leaks");
            }
            if !stream.outbound.is_empty() && !matches!(stream.flow.permit(now), Permit::Blocked) {
                assert!(
                    self.turns.contains(id) || self.rate_limited.contains(id),
                    "it has stalled"
                );
            }
            let has_finished = stream.finishing.is_some() && stream.outbound.is_empty();
            assert!(!has_finished || stream.end.is_some(), "its END is lost");
        }
    }
}
