//! The task that owns a circuit. It alone runs the ciphers, so cells are sealed in the order in
//! which they reach the wire; handles and streams only queue bytes and messages for it
//! (<https://spec.torproject.org/tor-spec/routing-relay-cells.html>).

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tearless_host::{lock, now};
use tearless_proto::cell::Cell;
use tearless_proto::circuit;
use tearless_proto::relay::{Command, Format, StreamId};
use tokio::sync::Notify;

use super::Record;
use crate::Error;
use crate::budget::{Account, Activity, Budget, Sheddable};
use crate::events::CircuitEnding;
use crate::link::CircuitPort;

/// After a step with fewer cells than this, the ciphers free their expanded keys. Most circuits are
/// idle most of the time, and those keys would be most of their memory.
const BUSY_CELLS: usize = 16;
/// The data in a full cell, in the format that holds less.
const LEAST_FULL_CELL: usize = Format::V1.capacity(Command::Data);

/// What the task shares with the circuit's handles and streams.
pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    /// Wakes the task.
    pub(super) wake: Arc<Notify>,
    /// Wakes those who wait for an event or for the end.
    pub(super) has_event: Notify,
    pub(super) record: Record,
    pub(super) activity: Arc<Activity>,
}

pub(super) struct State {
    pub(super) circuit: circuit::Circuit,
    pub(super) end: Option<Error>,
    /// Set when the last handle is gone.
    pub(super) abandoned: bool,
    pub(super) streams: HashMap<StreamId, Arc<Notify>>,
    /// The bytes that are on their way between a stream and its socket.
    pub(super) in_transit: usize,
    /// Set once its data has been dropped to save memory.
    pub(super) is_shed: bool,
    account: Account,
}

impl State {
    /// Charges the budget for what the streams now hold.
    pub(super) fn settle_account(&mut self) {
        let streams = self.circuit.streams();
        // A shed circuit has nothing more to give, and must not be chosen again.
        self.account.set(if self.is_shed { 0 } else { streams.memory() + self.in_transit });
        self.account.note_progress(streams.moved_bytes());
    }
}

impl Shared {
    /// Starts the task of `circuit`, beginning with its CREATE cell.
    pub(super) fn spawn(
        circuit: circuit::Circuit,
        record: Record,
        create: Cell,
        port: CircuitPort,
        budget: Arc<Budget>,
    ) -> Arc<Self> {
        let shared = Arc::new_cyclic(|me: &Weak<Self>| {
            let account = Account::for_circuit(budget.clone(), me.clone());
            let streams = HashMap::new();
            let state = State {
                circuit,
                end: None,
                abandoned: false,
                streams,
                in_transit: 0,
                is_shed: false,
                account,
            };
            Self {
                state: Mutex::new(state),
                wake: port.wake().clone(),
                has_event: Notify::new(),
                record,
                activity: Activity::new(),
            }
        });
        port.send(&mut vec![create]);
        tokio::spawn(Task { shared: shared.clone(), port, budget }.run());
        shared
    }

    pub(super) fn budget(&self) -> Arc<Budget> {
        lock(&self.state).account.budget()
    }

    /// Ends the circuit, unless it has ended already.
    pub(super) fn end(&self, error: Error) {
        let mut state = lock(&self.state);
        if state.end.is_none() {
            self.record.report_traffic(&mut state.circuit);
            self.record.report_end(&error);
            state.end = Some(error);
        }
        state.circuit.close();
        state.streams.values().for_each(|stream| stream.notify_waiters());
        self.has_event.notify_waiters();
        self.wake.notify_one();
    }

    /// Waits on `signal` until `check` has a result.
    pub(super) async fn until<T>(
        &self,
        signal: &Notify,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> T {
        tokio::task::coop::consume_budget().await;
        loop {
            let signalled = signal.notified();
            if let Some(result) = check(&mut lock(&self.state)) {
                return result;
            }
            signalled.await;
        }
    }
}

impl Sheddable for Shared {
    fn oldest(&self) -> Option<Instant> {
        lock(&self.state).account.since()
    }

    fn is_a_visit(&self) -> bool {
        self.record.role().is_a_clients()
    }

    fn shed(&self) -> bool {
        self.end(Error::Overloaded);
        let mut state = lock(&self.state);
        state.circuit.streams().discard_all();
        state.is_shed = true;
        state.settle_account();
        state.streams.values().for_each(|stream| stream.notify_waiters());
        true
    }
}

struct Task {
    shared: Arc<Shared>,
    port: CircuitPort,
    budget: Arc<Budget>,
}

impl Task {
    async fn run(self) {
        let error = loop {
            let deadline = match self.step() {
                Ok(deadline) => deadline,
                Err(error) => break error,
            };
            self.budget.enforce();
            tokio::task::coop::consume_budget().await;
            let woken = self.shared.wake.notified();
            match deadline {
                Some(deadline) => drop(tokio::time::timeout_at(deadline.into(), woken).await),
                None => woken.await,
            }
        };
        if let Error::Violation(violation) = error {
            tracing::debug!("Closing a circuit: {violation}.");
        }
        self.shared.end(error);
    }

    /// Takes in one batch of cells and seals another. Returns when a timer next runs out.
    fn step(&self) -> Result<Option<Instant>, Error> {
        let mut inbox = Vec::new();
        let link = self.port.collect(&mut inbox);
        let mut guard = lock(&self.shared.state);
        let now = now();
        let state = &mut *guard;
        if let Some(error) = &state.end {
            return Err(error.clone());
        }
        let circuit = &mut state.circuit;
        circuit.set_link_blocked(link.room == 0);
        circuit.handle_timeout(now);
        circuit.receive_all(&mut inbox, now)?;
        if let Some(error) = link.end {
            if let Some(reason) = link.destroy_reason {
                self.shared.record.note_ending(CircuitEnding::Destroyed(reason));
            }
            return Err(error);
        }
        // Relays let DESTROY overtake queued cells. So an abandoned circuit stays open until its
        // last stream is forgotten, by which time that stream's END has arrived.
        if state.abandoned && circuit.streams().is_empty() {
            return Err(Error::Closed);
        }

        let mut outbox = circuit.poll_transmit_all(link.room, now, &mut rand::rng());
        if outbox.len() == link.room && link.room > 0 {
            self.shared.wake.notify_one();
        }
        for id in circuit.streams().drain_changed() {
            if let Some(stream) = state.streams.get(&id) {
                stream.notify_waiters();
            }
        }
        if circuit.has_events() {
            self.shared.has_event.notify_waiters();
        }
        let is_sending = circuit.streams().next_unsent_bytes() > BUSY_CELLS * LEAST_FULL_CELL;
        if inbox.len() + outbox.len() < BUSY_CELLS && !is_sending {
            circuit.rest();
        }
        let deadline = circuit.poll_timeout();
        state.settle_account();
        drop(guard);
        self.port.send(&mut outbox);
        Ok(deadline)
    }
}

/// However the task ends, nobody is left waiting for it.
impl Drop for Task {
    fn drop(&mut self) {
        self.shared.end(Error::Closed);
    }
}
