//! Queues cells between a link and its circuits, and picks the circuit that sends next.
//!
//! As in tor, that is the one with the lowest exponentially weighted count of recent cells (Tang and
//! Goldberg, "An Improved Algorithm for Tor Circuit Scheduling").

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
/// A cell of fixed length, on the wire.
pub(super) const CELL_BYTES: usize = 514;
/// How many cells a circuit sends before the choice is made again.
const CELLS_PER_PICK: usize = 8;
/// A peer that is owed this many DESTROY cells is not reading.
const MAX_PENDING_DESTROYS: usize = 1 << 17;
const TOP_BIT: u32 = 1 << 31;
const ACTIVITY_HALF_LIFE: Duration = Duration::from_secs(30);

pub(super) struct Queues {
    circuits: HashMap<u32, Slot>,
    /// Circuits with cells to send, quietest first.
    ready: BinaryHeap<Reverse<(u64, u32)>>,
    /// Cells for the link itself, which go before all others.
    urgent: Vec<u8>,
    /// The circuits to destroy, which go next.
    pending_destroys: VecDeque<u32>,
    started: Instant,
    /// The top bit of the ids that we choose. The side that dialled sets it.
    own_half: u32,
    takes_circuits: bool,
    /// The bytes that the circuits' slots account for.
    memory: usize,
    /// Circuits that the peer has begun, and that no task has yet.
    pub(super) requests: Vec<CreateRequest>,
    pub(super) padding_declined: bool,
    /// Set whenever a request for a circuit leaves.
    pub(super) has_sent_create: bool,
    pub(super) failure: Option<Error>,
}

/// A circuit that the peer has begun with `create`.
pub(super) struct CreateRequest {
    pub(super) circuit: u32,
    pub(super) wake: Arc<Notify>,
    pub(super) create: Cell,
}

/// One circuit's queues. Their buffers travel with the cells, so an idle circuit has none.
#[derive(Default)]
struct Slot {
    inbox: Vec<Cell>,
    /// The size of the last batch, which is a good guess at the next.
    last_batch: usize,
    outbox: VecDeque<Cell>,
    /// log2 of the cells sent, each doubled for every half-life from the link's start to its
    /// sending. That orders circuits as a decaying count would, with nothing to update as time passes.
    activity: f64,
    /// The bytes that the circuit holds outside these queues.
    held: usize,
    /// The approximate time at which its oldest data arrived.
    holding_since: Option<Instant>,
    /// How many cells must leave before that time is renewed.
    old_cells: usize,
    end: Option<Error>,
    destroy_reason: Option<u8>,
    wake: Arc<Notify>,
}

impl Slot {
    fn memory(&self) -> usize {
        self.held + self.outbox.capacity() * size_of::<Cell>()
    }

    fn start_holding(&mut self, now: Instant) {
        if self.memory() == 0 {
            self.holding_since = Some(now);
        }
    }

    /// Ends the circuit, and returns the memory that this frees.
    fn end(&mut self, error: Error) -> usize {
        let freed = self.memory();
        self.outbox = VecDeque::new();
        self.held = 0;
        self.end.get_or_insert(error);
        self.wake.notify_one();
        freed
    }
}

fn is_create(cell: &Cell) -> bool {
    matches!(cell.command, LinkCommand::CREATE2 | LinkCommand::CREATE_FAST)
}

/// What a circuit learns when it collects its cells.
pub struct PortStatus {
    /// How many cells of its own it should queue at most.
    pub room: usize,
    /// Set if no cell will follow these.
    pub end: Option<Error>,
    /// The reason in the DESTROY cell that ended the circuit, if one did.
    pub destroy_reason: Option<u8>,
}

impl Queues {
    pub(super) fn new(now: Instant, we_dialled: bool, takes_circuits: bool) -> Self {
        Self {
            circuits: HashMap::new(),
            ready: BinaryHeap::new(),
            urgent: Vec::new(),
            pending_destroys: VecDeque::new(),
            started: now,
            own_half: if we_dialled { TOP_BIT } else { 0 },
            takes_circuits,
            memory: 0,
            requests: Vec::new(),
            padding_declined: false,
            has_sent_create: false,
            failure: None,
        }
    }

    pub(super) fn has_circuits(&self) -> bool {
        !self.circuits.is_empty()
    }

    pub(super) fn circuit_count(&self) -> usize {
        self.circuits.len()
    }

    pub(super) fn memory(&self) -> usize {
        self.memory
    }

    /// Adds a circuit, and returns its id with what wakes its task.
    pub(super) fn open(&mut self) -> Result<(u32, Arc<Notify>), Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let id = self.unused_id();
        Ok((id, self.circuits.entry(id).or_default().wake.clone()))
    }

    fn unused_id(&self) -> u32 {
        let mut id = 0;
        while id == 0 || self.circuits.contains_key(&id) {
            id = rand::random::<u32>() & !TOP_BIT | self.own_half;
        }
        id
    }

    /// Removes a circuit, and tells the peer unless it told us. The reason given is always
    /// "none": any other would tell the peer about the rest of the circuit.
    pub(super) fn close(&mut self, circuit: u32) {
        let Some(slot) = self.circuits.remove(&circuit) else { return };
        self.memory -= slot.memory();
        if slot.end != Some(Error::Destroyed) && self.failure.is_none() {
            self.pending_destroys.push_back(circuit);
        }
        // Entries for closed circuits would pile up on a link that does not drain.
        if self.ready.len() > 2 * self.circuits.len() + 64 {
            self.ready.retain(|Reverse((_, circuit))| self.circuits.contains_key(circuit));
        }
    }

    /// The approximate time at which the oldest data arrived.
    pub(super) fn oldest(&self) -> Option<Instant> {
        self.circuits
            .values()
            .filter(|slot| slot.memory() > 0)
            .filter_map(|slot| slot.holding_since)
            .min()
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
        self.memory = 0;
        self.pending_destroys = VecDeque::new();
        self.failure.get_or_insert(error);
    }

    /// Moves the circuit's received cells to the empty `inbox`.
    pub(super) fn collect(&mut self, circuit: u32, inbox: &mut Vec<Cell>) -> PortStatus {
        let Some(slot) = self.circuits.get_mut(&circuit) else {
            return PortStatus { room: 0, end: Some(Error::Closed), destroy_reason: None };
        };
        slot.last_batch = slot.inbox.len();
        *inbox = std::mem::take(&mut slot.inbox);
        PortStatus {
            room: OUTBOX_CELLS.saturating_sub(slot.outbox.len()),
            end: slot.end.clone(),
            destroy_reason: slot.destroy_reason,
        }
    }

    /// Queues all of `cells`, and returns how many now wait.
    pub(super) fn send(&mut self, circuit: u32, cells: &mut Vec<Cell>, now: Instant) -> usize {
        let Some(slot) = self.circuits.get_mut(&circuit).filter(|slot| slot.end.is_none()) else {
            cells.clear();
            return 0;
        };
        slot.start_holding(now);
        let before = slot.memory();
        if !slot.outbox.is_empty() {
            slot.outbox.extend(cells.drain(..));
        } else if !cells.is_empty() {
            // Floats that are not negative order as their bits do.
            self.ready.push(Reverse((slot.activity.to_bits(), circuit)));
            slot.old_cells = cells.len();
            slot.outbox = std::mem::take(cells).into();
        }
        self.memory += slot.memory() - before;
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
        if self.pending_destroys.len() > MAX_PENDING_DESTROYS {
            return Err(Violation::Overflow);
        }
        // As in tor, a request for an id that is in use is dropped.
        if let Entry::Vacant(entry) = self.circuits.entry(circuit) {
            let wake = entry.insert(Slot::default()).wake.clone();
            self.requests.push(CreateRequest { circuit, wake, create: Cell::new(command, body) });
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
            // Padding and unknown commands are ignored.
            _ => return Ok(()),
        }
        // Cells may still be on their way to a circuit that we have closed.
        let slot = self.circuits.get_mut(&frame.circuit);
        let Some(slot) = slot.filter(|slot| slot.end.is_none()) else { return Ok(()) };
        if slot.inbox.is_empty() {
            slot.inbox.reserve_exact(slot.last_batch.clamp(1, OUTBOX_CELLS));
            slot.wake.notify_one();
        }
        if frame.command == LinkCommand::DESTROY {
            slot.destroy_reason = frame.body.first().copied();
            self.memory -= slot.end(Error::Destroyed);
        } else if slot.inbox.len() == INBOX_CELLS {
            slot.inbox = Vec::new();
            self.memory -= slot.end(Error::Overloaded);
        } else {
            slot.inbox.push(Cell::new(frame.command, frame.body));
        }
        Ok(())
    }

    /// Whether [`Self::fill`] is sure to give nothing.
    pub(super) fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.pending_destroys.is_empty() && self.ready.is_empty()
    }

    /// Whether no more than this small number of cells is waiting.
    pub(super) fn holds_at_most(&self, cells: usize) -> bool {
        let own = self.urgent.len().div_ceil(CELL_BYTES) + self.pending_destroys.len();
        // An entry for a closed circuit counts too, since it has to be taken off.
        let waiting = |&Reverse((_, id))| self.circuits.get(&id).map_or(0, |it| it.outbox.len());
        own + self.ready.len() <= cells
            && own + self.ready.iter().map(waiting).sum::<usize>() <= cells
    }

    /// Whether a request for a circuit is waiting to leave.
    pub(super) fn holds_create(&self) -> bool {
        let first_cell = |&Reverse((_, id))| self.circuits.get(&id)?.outbox.front();
        self.ready.iter().filter_map(first_cell).any(is_create)
    }

    /// Appends cells to `out` until it holds `limit` bytes or none are left. Those for the link itself
    /// are appended in any case.
    pub(super) fn fill(&mut self, out: &mut Vec<u8>, limit: usize, now: Instant) {
        out.append(&mut self.urgent);
        while out.len() < limit
            && let Some(circuit) = self.pending_destroys.pop_front()
        {
            Frame { circuit, command: LinkCommand::DESTROY, body: &[] }.write(out);
        }
        let age = now.duration_since(self.started).div_duration_f64(ACTIVITY_HALF_LIFE);
        while out.len() < limit
            && let Some(Reverse((_, circuit))) = self.ready.pop()
        {
            let slot = self.circuits.get_mut(&circuit).filter(|slot| !slot.outbox.is_empty());
            let Some(slot) = slot else { continue };
            let before = slot.outbox.len();
            let count = before.min(CELLS_PER_PICK).min((limit - out.len()).div_ceil(CELL_BYTES));
            for cell in slot.outbox.drain(..count) {
                self.has_sent_create |= is_create(&cell);
                Frame { circuit, command: cell.command, body: &cell.payload }.write(out);
            }
            slot.old_cells = slot.old_cells.saturating_sub(count);
            if slot.old_cells == 0 {
                slot.holding_since = Some(now);
                slot.old_cells = slot.outbox.len();
            }
            slot.activity = age + ((slot.activity - age).exp2() + count as f64).log2();
            if !slot.outbox.is_empty() {
                self.ready.push(Reverse((slot.activity.to_bits(), circuit)));
            } else {
                self.memory -= std::mem::take(&mut slot.outbox).capacity() * size_of::<Cell>();
            }
            if before > OUTBOX_CELLS / 2 && slot.outbox.len() <= OUTBOX_CELLS / 2 {
                slot.wake.notify_one();
            }
        }
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
