//! A circuit's access to its link: its id there, and its two queues of cells
//! (<https://spec.torproject.org/tor-spec/routing-relay-cells.html>).

use std::sync::Arc;

use tearless_host::lock;
use tearless_proto::cell::Cell;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Link, PortStatus};

/// Sends and receives the cells of one circuit. Dropping it destroys the circuit.
pub struct CircuitPort {
    pub(super) link: Arc<Link>,
    pub(super) circuit: u32,
    pub(super) wake: Arc<Notify>,
}

impl CircuitPort {
    /// The link.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Wakes the circuit's task when cells arrive, when room frees up, and at the end.
    pub fn wake(&self) -> &Arc<Notify> {
        &self.wake
    }

    /// Moves the cells that have arrived to the empty `inbox`.
    pub fn collect(&self, inbox: &mut Vec<Cell>) -> PortStatus {
        lock(&self.link.state).queues.collect(self.circuit, inbox)
    }

    /// Queues all of `cells`, and returns how many now wait.
    pub fn send(&self, cells: &mut Vec<Cell>) -> usize {
        if cells.is_empty() {
            return 0;
        }
        let now = tearless_host::now();
        let waiting = self.link.change_queues(|queues| queues.send(self.circuit, cells, now));
        self.link.has_cells.notify_one();
        self.link.context.budget.enforce();
        waiting
    }

    /// Counts `bytes` that the circuit holds elsewhere against the memory limit.
    pub fn hold(&self, bytes: usize) {
        self.link.change_queues(|queues| queues.hold(self.circuit, bytes, tearless_host::now()));
        self.link.context.budget.enforce();
    }
}

impl Drop for CircuitPort {
    fn drop(&mut self) {
        self.link.change_queues(|queues| queues.close(self.circuit));
        lock(&self.link.state).last_circuit = Instant::now();
        self.link.has_cells.notify_one();
    }
}
