//! The streams that wait for the program that we are part of to accept them
//! (<https://spec.torproject.org/rend-spec/managing-streams.html>).
//!
//! Circuits take turns, and when the queue is full the circuit with most streams in it loses one. So
//! a visitor who opens streams faster than the program accepts them holds up only itself.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Mutex;

use tearless_channel::StreamIo;
use tearless_host::lock;
use tokio::sync::Notify;

/// The most streams that wait, as in the backlog of a listening socket.
const CAPACITY: usize = 1024;

/// A visitor's request for a stream.
pub struct Incoming {
    /// The stream. Dropping it refuses the request.
    pub stream: StreamIo,
    /// The port that it asks for.
    pub port: u16,
}

#[derive(Default)]
pub(crate) struct AcceptQueue {
    waiting: Mutex<Turns<Incoming>>,
    has_arrived: Notify,
}

impl AcceptQueue {
    /// Queues `incoming`, and returns the request that had to make room, if one did.
    pub(crate) fn push(&self, incoming: Incoming) -> Option<Incoming> {
        let circuit = incoming.stream.circuit().id();
        let displaced = lock(&self.waiting).push(circuit, incoming);
        self.has_arrived.notify_one();
        displaced
    }

    /// The next request. None is lost if the future is dropped.
    pub(crate) async fn next(&self) -> Incoming {
        loop {
            let mut arrival = pin!(self.has_arrived.notified());
            arrival.as_mut().enable();
            if let Some(incoming) = lock(&self.waiting).pop() {
                return incoming;
            }
            arrival.await;
        }
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.waiting).len
    }

    /// Refuses every request that waits.
    pub(crate) fn clear(&self) {
        *lock(&self.waiting) = Turns::default();
    }
}

/// Items by circuit. The circuit whose turn is next comes first, and none is empty.
struct Turns<T> {
    circuits: VecDeque<OfCircuit<T>>,
    len: usize,
}

struct OfCircuit<T> {
    id: u64,
    items: VecDeque<T>,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { circuits: VecDeque::new(), len: 0 }
    }
}

impl<T> Turns<T> {
    fn push(&mut self, id: u64, item: T) -> Option<T> {
        match self.circuits.iter_mut().find(|circuit| circuit.id == id) {
            Some(circuit) => circuit.items.push_back(item),
            None => self.circuits.push_back(OfCircuit { id, items: [item].into() }),
        }
        if self.len < CAPACITY {
            self.len += 1;
            return None;
        }
        let greediest = self.circuits.iter_mut().max_by_key(|circuit| circuit.items.len())?;
        let displaced = greediest.items.pop_back();
        self.circuits.retain(|circuit| !circuit.items.is_empty());
        displaced
    }

    fn pop(&mut self) -> Option<T> {
        let mut circuit = self.circuits.pop_front()?;
        let item = circuit.items.pop_front();
        self.len -= 1;
        if !circuit.items.is_empty() {
            self.circuits.push_back(circuit);
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_circuit_that_fills_the_queue_loses_its_own_streams_and_waits_its_turn() {
        let mut turns = Turns::default();
        let displaced: Vec<_> = (0..2 * CAPACITY).filter_map(|_| turns.push(1, "greedy")).collect();
        assert_eq!(displaced.len(), CAPACITY);
        assert_eq!([turns.push(2, "first"), turns.push(2, "second")], [Some("greedy"); 2]);

        let order: Vec<_> = std::iter::from_fn(|| turns.pop()).collect();
        assert_eq!(order[..4], ["greedy", "first", "greedy", "second"]);
        assert_eq!((order.len(), turns.len), (CAPACITY, 0));
    }

    #[test]
    fn endless_circuits_stay_within_the_bound() {
        let mut turns = Turns::default();
        let lost = (0..3 * CAPACITY as u64).filter_map(|id| turns.push(id, ())).count();
        assert_eq!((lost, turns.circuits.len()), (2 * CAPACITY, CAPACITY));
    }
}
