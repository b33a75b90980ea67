//! The cells that wait between a link and its circuits, and whose turn it is to send.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tearless_proto::Violation;
use tearless_proto::cell::{Cell, Frame, LinkCommand};
use tokio::sync::Notify;

use crate::Error;

/// A circuit's task empties its inbox whenever it runs, so this is reached only if it cannot keep
/// up. It is twice the largest window that a peer starts with.
const INBOX_CELLS: usize = 10_000;
const OUTBOX_CELLS: usize = 256;
/// How many cells a circuit sends before the choice is made again.
const TURN_CELLS: usize = 8;
const ACTIVITY_HALF_LIFE: Duration = Duration::from_secs(30);

pub(super) struct Queues {
    circuits: HashMap<u32, Slot>,
    /// Circuits with cells to send, quietest first.
    turns: BinaryHeap<Reverse<(u64, u32)>>,
    /// Cells that belong to no open circuit, which go before all others.
    urgent: Vec<u8>,
    started: Instant,
    pub(super) failure: Option<Error>,
}

struct Slot {
    inbox: Vec<Cell>,
    outbox: VecDeque<Cell>,
    /// log2 of the cells sent, each doubled for every half-life from the link's start to its
    /// sending. That orders circuits as a decaying count would, with nothing to update as time passes.
    activity: f64,
    end: Option<Error>,
    wake: Arc<Notify>,
}

/// What a circuit learns when it collects its cells.
pub(crate) struct Status {
    /// How many cells it may queue.
    pub(crate) room: usize,
    /// Set if no cell will follow these.
    pub(crate) end: Option<Error>,
}

impl Queues {
    pub(super) fn new(now: Instant) -> Self {
        let (circuits, turns, urgent) = Default::default();
        Self { circuits, turns, urgent, started: now, failure: None }
    }

    pub(super) fn has_circuits(&self) -> bool {
        !self.circuits.is_empty()
    }

    /// Adds a circuit, whose task `wake` rouses, and returns its id.
    pub(super) fn open(&mut self, wake: Arc<Notify>) -> Result<u32, Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        // The side that dialled uses the ids whose top bit is set.
        let mut id = rand::random::<u32>() | 1 << 31;
        while self.circuits.contains_key(&id) {
            id = rand::random::<u32>() | 1 << 31;
        }
        let (inbox, outbox) = Default::default();
        self.circuits.insert(id, Slot { inbox, outbox, activity: 0.0, end: None, wake });
        Ok(id)
    }

    /// Removes a circuit, and tells the relay unless it told us. The reason given is always
    /// "none": any other would tell the guard about us.
    pub(super) fn close(&mut self, circuit: u32) {
        if self.circuits.remove(&circuit).is_some_and(|slot| slot.end != Some(Error::Destroyed)) {
            self.send_urgent(Frame { circuit, command: LinkCommand::DESTROY, body: &[] });
        }
    }

    pub(super) fn send_urgent(&mut self, frame: Frame<'_>) {
        frame.write(&mut self.urgent);
    }

    /// Ends every circuit.
    pub(super) fn fail(&mut self, error: Error) {
        for slot in self.circuits.values_mut() {
            slot.end.get_or_insert_with(|| error.clone());
            slot.wake.notify_one();
        }
        self.failure.get_or_insert(error);
    }

    /// Swaps the circuit's received cells for the empty `inbox`.
    pub(super) fn collect(&mut self, circuit: u32, inbox: &mut Vec<Cell>) -> Status {
        let Some(slot) = self.circuits.get_mut(&circuit) else {
            return Status { room: 0, end: Some(Error::Closed) };
        };
        std::mem::swap(&mut slot.inbox, inbox);
        Status { room: OUTBOX_CELLS.saturating_sub(slot.outbox.len()), end: slot.end.clone() }
    }

    pub(super) fn send(&mut self, circuit: u32, cells: &mut Vec<Cell>) {
        let Some(slot) = self.circuits.get_mut(&circuit) else { return };
        if slot.outbox.is_empty() && !cells.is_empty() {
            // Floats that are not negative order as their bits do.
            self.turns.push(Reverse((slot.activity.to_bits(), circuit)));
        }
        slot.outbox.extend(cells.drain(..));
    }

    /// Hands a cell from the relay to its circuit. An error ends the link.
    pub(super) fn deliver(&mut self, frame: Frame<'_>) -> Result<(), Violation> {
        match frame.command {
            LinkCommand::RELAY
            | LinkCommand::RELAY_EARLY
            | LinkCommand::CREATED2
            | LinkCommand::CREATED_FAST
            | LinkCommand::DESTROY => {}
            LinkCommand::CREATE2 | LinkCommand::CREATE_FAST | LinkCommand::CERTS => {
                return Err(Violation::UnexpectedCell(frame.command.0));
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
            slot.end = Some(Error::Destroyed);
        } else if slot.inbox.len() == INBOX_CELLS {
            slot.inbox = Vec::new();
            slot.end = Some(Error::Overloaded);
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
            let Some(slot) = self.circuits.get_mut(&circuit) else { continue };
            let before = slot.outbox.len();
            let count = before.min(TURN_CELLS);
            for cell in slot.outbox.drain(..count) {
                Frame { circuit, command: cell.command, body: &cell.payload }.write(out);
            }
            slot.activity = age + ((slot.activity - age).exp2() + count as f64).log2();
            if !slot.outbox.is_empty() {
                self.turns.push(Reverse((slot.activity.to_bits(), circuit)));
            }
            if before > OUTBOX_CELLS / 2 && slot.outbox.len() <= OUTBOX_CELLS / 2 {
                slot.wake.notify_one();
            }
        }
    }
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
        let mut queues = Queues::new(start);
        let [bulk, quiet] = [(); 2].map(|()| queues.open(Arc::default()).unwrap());
        queues.send(bulk, &mut cells(200));
        queues.fill(&mut Vec::new(), 50_000, start);
        queues.send(quiet, &mut cells(1));
        assert_eq!(next_sender(&mut queues, start), quiet);
        queues.fill(&mut Vec::new(), usize::MAX, start);

        // Ten minutes on, two recent cells outweigh two hundred old ones.
        let later = start + Duration::from_secs(600);
        queues.send(quiet, &mut cells(2));
        queues.fill(&mut Vec::new(), usize::MAX, later);
        queues.send(quiet, &mut cells(1));
        queues.send(bulk, &mut cells(1));
        assert_eq!(next_sender(&mut queues, later), bulk);
    }

    #[test]
    fn a_circuit_that_falls_behind_is_dropped_alone() {
        let mut queues = Queues::new(Instant::now());
        let [slow, other] = [(); 2].map(|()| queues.open(Arc::default()).unwrap());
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
}
