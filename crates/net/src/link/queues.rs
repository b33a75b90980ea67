//! The cells that wait between a link and its circuits, and whose turn it is to send.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tearless_proto::Violation;
use tearless_proto::cell::{Cell, Frame, LinkCommand};
use tearless_proto::link::Padding;
use tokio::sync::Notify;

use crate::Error;

/// A circuit's task empties its inbox whenever it runs, so this is reached only if it cannot keep
/// up. It is twice the largest window that a peer starts with.
const INBOX_CELLS: usize = 10_000;
const OUTBOX_CELLS: usize = 256;
/// How many cells a circuit sends before the choice is made again.
const TURN_CELLS: usize = 8;
/// A peer that is owed this much in DESTROY cells is not reading.
const MAX_URGENT_BYTES: usize = 16 << 20;
const TOP_BIT: u32 = 1 << 31;
const ACTIVITY_HALF_LIFE: Duration = Duration::from_secs(30);

pub(super) struct Queues {
    circuits: HashMap<u32, Slot>,
    /// Circuits with cells to send, quietest first.
    turns: BinaryHeap<Reverse<(u64, u32)>>,
    /// Cells that belong to no open circuit, which go before all others.
    urgent: Vec<u8>,
    started: Instant,
    /// The top bit of the ids that we choose. The side that dialled sets it.
    own_half: u32,
    takes_circuits: bool,
    /// The bytes that the circuits' slots account for.
    memory: usize,
    /// Circuits that the peer has begun, and that no task has yet.
    pub(super) requests: Vec<(u32, Arc<Notify>, Cell)>,
    pub(super) padding_declined: bool,
    pub(super) failure: Option<Error>,
}

#[derive(Default)]
struct Slot {
    inbox: Vec<Cell>,
    outbox: VecDeque<Cell>,
    /// log2 of the cells sent, each doubled for every half-life from the link's start to its
    /// sending. That orders circuits as a decaying count would, with nothing to update as time passes.
    activity: f64,
    /// What the circuit holds elsewhere, and since when it has held anything at all.
    held: usize,
    holding_since: Option<Instant>,
    end: Option<Error>,
    wake: Arc<Notify>,
}

impl Slot {
    fn memory(&self) -> usize {
        self.held + self.outbox.len() * size_of::<Cell>()
    }

    fn start_holding(&mut self, now: Instant) {
        if self.memory() == 0 {
            self.holding_since = Some(now);
        }
    }

    /// Ends the circuit, and returns the memory that this frees.
    fn end(&mut self, error: Error) -> usize {
        let freed = self.memory();
        (self.outbox, self.held) = (VecDeque::new(), 0);
        self.end.get_or_insert(error);
        self.wake.notify_one();
        freed
    }
}

/// What a circuit learns when it collects its cells.
pub struct Status {
    /// How many cells of its own it should queue at most.
    pub room: usize,
    /// Set if no cell will follow these.
    pub end: Option<Error>,
}

impl Queues {
    pub(super) fn new(now: Instant, we_dialled: bool, takes_circuits: bool) -> Self {
        Self {
            circuits: HashMap::new(),
            turns: BinaryHeap::new(),
            urgent: Vec::new(),
            started: now,
            own_half: if we_dialled { TOP_BIT } else { 0 },
            takes_circuits,
            memory: 0,
            requests: Vec::new(),
            padding_declined: false,
            failure: None,
        }
    }

    pub(super) fn has_circuits(&self) -> bool {
        !self.circuits.is_empty()
    }

    pub(super) fn memory(&self) -> usize {
        self.memory + self.urgent.len()
    }

    /// Adds a circuit, and returns its id with what rouses its task.
    pub(super) fn open(&mut self) -> Result<(u32, Arc<Notify>), Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let mut id = 0;
        while id == 0 || self.circuits.contains_key(&id) {
            id = rand::random::<u32>() & !TOP_BIT | self.own_half;
        }
        Ok((id, self.circuits.entry(id).or_default().wake.clone()))
    }

    /// Removes a circuit, and tells the peer unless it told us. The reason given is always
    /// "none": any other would tell the peer about the rest of the circuit.
    pub(super) fn close(&mut self, circuit: u32) {
        let Some(slot) = self.circuits.remove(&circuit) else { return };
        self.memory -= slot.memory();
        if slot.end != Some(Error::Destroyed) && self.failure.is_none() {
            self.send_urgent(Frame { circuit, command: LinkCommand::DESTROY, body: &[] });
        }
        // Turns of closed circuits would pile up on a link that does not drain.
        if self.turns.len() > 2 * self.circuits.len() + 64 {
            self.turns.retain(|Reverse((_, circuit))| self.circuits.contains_key(circuit));
        }
    }

    /// Ends the circuit whose data has waited longest, if any has data.
    pub(super) fn shed_oldest(&mut self) -> bool {
        let holding = self.circuits.values_mut().filter(|slot| slot.memory() > 0);
        let freed = holding
            .min_by_key(|slot| slot.holding_since)
            .map_or(0, |slot| slot.end(Error::Overloaded));
        self.memory -= freed;
        freed > 0
    }

    pub(super) fn send_urgent(&mut self, frame: Frame<'_>) {
        frame.write(&mut self.urgent);
    }

    /// Ends every circuit.
    pub(super) fn fail(&mut self, error: Error) {
        for slot in self.circuits.values_mut() {
            slot.end(error.clone());
        }
        (self.memory, self.urgent) = (0, Vec::new());
        self.failure.get_or_insert(error);
    }

    /// Swaps the circuit's received cells for the empty `inbox`.
    pub(super) fn collect(&mut self, circuit: u32, inbox: &mut Vec<Cell>) -> Status {
        let Some(slot) = self.circuits.get_mut(&circuit) else {
            return Status { room: 0, end: Some(Error::Closed) };
        };
        std::mem::swap(&mut slot.inbox, inbox);
        if !worth_keeping(slot.inbox.capacity()) {
            slot.inbox = Vec::new();
        }
        Status { room: OUTBOX_CELLS.saturating_sub(slot.outbox.len()), end: slot.end.clone() }
    }

    /// Queues all of `cells`, and returns how many now wait.
    pub(super) fn send(&mut self, circuit: u32, cells: &mut Vec<Cell>, now: Instant) -> usize {
        let Some(slot) = self.circuits.get_mut(&circuit).filter(|slot| slot.end.is_none()) else {
            cells.clear();
            return 0;
        };
        if slot.outbox.is_empty() && !cells.is_empty() {
            // Floats that are not negative order as their bits do.
            self.turns.push(Reverse((slot.activity.to_bits(), circuit)));
        }
        slot.start_holding(now);
        self.memory += size_of_val(&cells[..]);
        slot.outbox.extend(cells.drain(..));
        slot.outbox.len()
    }

    pub(super) fn hold(&mut self, circuit: u32, bytes: usize, now: Instant) {
        if let Some(slot) = self.circuits.get_mut(&circuit).filter(|slot| slot.end.is_none()) {
            slot.start_holding(now);
            self.memory = self.memory + bytes - std::mem::replace(&mut slot.held, bytes);
        }
    }

    fn take_request(
        &mut self,
        Frame { circuit, command, body }: Frame<'_>,
    ) -> Result<(), Violation> {
        if !self.takes_circuits || circuit == 0 || circuit & TOP_BIT == self.own_half {
            return Err(Violation::UnexpectedCell(command.0));
        }
        if self.urgent.len() > MAX_URGENT_BYTES {
            return Err(Violation::Overflow);
        }
        // As in tor, a request for an id that is in use is dropped.
        if let Entry::Vacant(place) = self.circuits.entry(circuit) {
            self.requests.push((
                circuit,
                place.insert(Slot::default()).wake.clone(),
                Cell::new(command, body),
            ));
        }
        Ok(())
    }

    /// Hands a cell from the peer to its circuit. An error ends the link.
    pub(super) fn deliver(&mut self, frame: Frame<'_>) -> Result<(), Violation> {
        match frame.command {
            LinkCommand::RELAY
            | LinkCommand::RELAY_EARLY
            | LinkCommand::CREATED2
            | LinkCommand::CREATED_FAST
            | LinkCommand::DESTROY => {}
            LinkCommand::CREATE2 | LinkCommand::CREATE_FAST => return self.take_request(frame),
            LinkCommand::CERTS | LinkCommand::AUTHENTICATE => {
                return Err(Violation::UnexpectedCell(frame.command.0));
            }
            LinkCommand::PADDING_NEGOTIATE if self.takes_circuits => {
                self.padding_declined = Padding::is_declined_by(frame.body);
                return Ok(());
            }
            // Padding, and commands from the future.
            _ => return Ok(()),
        }
        // Cells may still be on their way to a circuit that we have closed.
        let slot = self.circuits.get_mut(&frame.circuit);
        let Some(slot) = slot.filter(|slot| slot.end.is_none()) else { return Ok(()) };
        if slot.inbox.is_empty() {
            slot.wake.notify_one();
        }
        if frame.command == LinkCommand::DESTROY {
            self.memory -= slot.end(Error::Destroyed);
        } else if slot.inbox.len() == INBOX_CELLS {
            slot.inbox = Vec::new();
            self.memory -= slot.end(Error::Overloaded);
        } else {
            slot.inbox.push(Cell::new(frame.command, frame.body));
        }
        Ok(())
    }

    /// Appends cells to `out` until it holds about `limit` bytes or none are left.
    pub(super) fn fill(&mut self, out: &mut Vec<u8>, limit: usize, now: Instant) {
        out.append(&mut self.urgent);
        let age = now.duration_since(self.started).div_duration_f64(ACTIVITY_HALF_LIFE);
        while out.len() < limit
            && let Some(Reverse((_, circuit))) = self.turns.pop()
        {
            let slot = self.circuits.get_mut(&circuit).filter(|slot| !slot.outbox.is_empty());
            let Some(slot) = slot else { continue };
            let before = slot.outbox.len();
            let count = before.min(TURN_CELLS);
            for cell in slot.outbox.drain(..count) {
                Frame { circuit, command: cell.command, body: &cell.payload }.write(out);
            }
            self.memory -= count * size_of::<Cell>();
            slot.activity = age + ((slot.activity - age).exp2() + count as f64).log2();
            if !slot.outbox.is_empty() {
                self.turns.push(Reverse((slot.activity.to_bits(), circuit)));
            } else if !worth_keeping(slot.outbox.capacity()) {
                slot.outbox = VecDeque::new();
            }
            if before > OUTBOX_CELLS / 2 && slot.outbox.len() <= OUTBOX_CELLS / 2 {
                slot.wake.notify_one();
            }
        }
    }
}

/// Whether an empty buffer for this many cells is reused. Small ones belong to quiet circuits, of
/// which there are thousands, and large ones are left from a burst.
fn worth_keeping(capacity: usize) -> bool {
    (TURN_CELLS + 1..=2 * OUTBOX_CELLS).contains(&capacity)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cells(count: usize) -> Vec<Cell> {
        vec![Cell::new(LinkCommand::RELAY, &[]); count]
    }

    fn next_sender(queues: &mut Queues, now: Instant) -> u32 {
        let mut out = Vec::new();
        queues.fill(&mut out, 1, now);
        Frame::split(&out).unwrap().0.circuit
    }

    #[test]
    fn the_circuit_that_sent_least_lately_goes_first() {
        let start = Instant::now();
        let mut queues = Queues::new(start, true, false);
        let [bulk, quiet] = [(); 2].map(|()| queues.open().unwrap().0);
        queues.send(bulk, &mut cells(200), start);
        queues.fill(&mut Vec::new(), 50_000, start);
        queues.send(quiet, &mut cells(1), start);
        assert_eq!(next_sender(&mut queues, start), quiet);
        queues.fill(&mut Vec::new(), usize::MAX, start);

        // Ten minutes on, two recent cells outweigh two hundred old ones.
        let later = start + Duration::from_secs(600);
        queues.send(quiet, &mut cells(2), start);
        queues.fill(&mut Vec::new(), usize::MAX, later);
        queues.send(quiet, &mut cells(1), start);
        queues.send(bulk, &mut cells(1), start);
        assert_eq!(next_sender(&mut queues, later), bulk);
    }

    #[test]
    fn a_circuit_that_falls_behind_is_dropped_alone() {
        let mut queues = Queues::new(Instant::now(), true, false);
        let [slow, other] = [(); 2].map(|()| queues.open().unwrap().0);
        for circuit in std::iter::repeat_n(slow, INBOX_CELLS + 5).chain([other]) {
            queues.deliver(Frame { circuit, command: LinkCommand::RELAY, body: &[] }).unwrap();
        }
        let mut inbox = Vec::new();
        assert_eq!(
            (queues.collect(slow, &mut inbox).end, inbox.len()),
            (Some(Error::Overloaded), 0)
        );
        assert_eq!((queues.collect(other, &mut inbox).end, inbox.len()), (None, 1));
    }

    #[test]
    fn the_circuit_whose_cells_waited_longest_is_shed_first() {
        let start = Instant::now();
        let mut queues = Queues::new(start, true, false);
        let [idle, old, new] = [(); 3].map(|()| queues.open().unwrap().0);
        queues.send(old, &mut cells(10), start);
        queues.hold(new, 100_000, start + Duration::from_secs(1));
        let shed = |queues: &mut Queues| {
            queues.shed_oldest();
            (
                [idle, old, new].map(|id| queues.collect(id, &mut Vec::new()).end.is_some()),
                queues.memory(),
            )
        };
        assert_eq!(shed(&mut queues), ([false, true, false], 100_000));
        assert_eq!(shed(&mut queues), ([false, true, true], 0));
        assert!(!queues.shed_oldest());
    }

    #[test]
    fn only_a_relay_takes_circuits_and_only_with_the_peers_ids() {
        let create = |circuit| Frame { circuit, command: LinkCommand::CREATE2, body: &[] };
        assert!(Queues::new(Instant::now(), true, false).deliver(create(1)).is_err());
        let mut relay = Queues::new(Instant::now(), false, true);
        let accepted = [0, 1, TOP_BIT | 1, TOP_BIT | 1].map(|id| relay.deliver(create(id)).is_ok());
        assert_eq!((accepted, relay.requests.len()), ([false, false, true, true], 1));
    }
}
