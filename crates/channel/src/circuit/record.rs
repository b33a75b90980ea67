//! Records a circuit's role, its path and how far it is built, and reports each change as an event
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

use tearless_host::lock;
use tearless_proto::Target;
use tearless_proto::circuit::{self, CellCounts};

use super::launch::{Launch, next_id};
use crate::events::{
    CircuitChange, CircuitDetails, CircuitEnding, CircuitStatus, CircuitTraffic, Detail, EventBus,
    EventKind, OnionStep, PurposeChange,
};
use crate::{Error, Role};

/// A circuit that is yet to be made.
pub struct CircuitPlan {
    /// What it is for.
    pub role: Role,
    /// Its relays, nearest first.
    pub path: Vec<Target>,
    /// Where its progress is reported.
    pub events: EventBus,
    /// Set if it has its number already, because a controller has asked for it.
    pub launch: Option<Launch>,
}

pub(super) struct Record {
    pub(super) id: u64,
    events: EventBus,
    first_use: Use,
    hops_made: AtomicUsize,
    /// Whether a controller has taken it out of the role of its current use.
    is_reserved: AtomicBool,
    /// Whether a controller has named any of its relays.
    has_explicit_path: AtomicBool,
    pub(super) details: Mutex<CircuitDetails>,
}

/// A circuit's role and path. Each later use is chained to the one before, so that a path can be
/// borrowed without a lock.
struct Use {
    role: Role,
    path: Vec<Target>,
    next: OnceLock<Box<Use>>,
}

impl Record {
    pub(super) fn new(plan: CircuitPlan) -> Self {
        let announced = plan.launch.as_ref().map(Launch::take_over);
        let (id, details) = match &announced {
            Some(launched) => (launched.id, launched.details.clone()),
            None => (next_id(), CircuitDetails::new(SystemTime::now())),
        };
        let record = Self {
            id,
            events: plan.events,
            first_use: Use { role: plan.role, path: plan.path, next: OnceLock::new() },
            hops_made: AtomicUsize::new(0),
            is_reserved: announced.as_ref().is_some_and(|it| it.role == Role::Controller).into(),
            has_explicit_path: details.has_explicit_path.into(),
            details: details.into(),
        };
        if announced.is_none() {
            record.report(CircuitStatus::Launched);
        }
        record
    }

    pub(super) fn repurpose(&self, role: Role, path: Vec<Target>) {
        let next = Use { role, path, next: OnceLock::new() };
        self.change_purpose(|| {
            self.current_use().next.get_or_init(|| Box::new(next));
        });
    }

    pub(super) fn set_reserved(&self, is_reserved: bool) {
        self.change_purpose(|| self.is_reserved.store(is_reserved, Relaxed));
    }

    pub(super) fn note_explicit_path(&self) {
        self.has_explicit_path.store(true, Relaxed);
    }

    pub(super) fn is_steered(&self) -> bool {
        self.is_reserved.load(Relaxed) || self.has_explicit_path.load(Relaxed)
    }

    pub(super) fn set_onion_step(&self, step: OnionStep) {
        self.change_purpose(|| lock(&self.details).onion_step = step);
    }

    pub(super) fn set_conflux_set(&self, set: Option<[u8; 16]>) {
        lock(&self.details).conflux_set = set;
    }

    fn change_purpose(&self, change: impl FnOnce()) {
        if !self.events.follows(Detail::Purposes) {
            return change();
        }
        let old_role = self.role();
        let old_step = lock(&self.details).onion_step;
        change();
        let circuit = self.snapshot();
        if (old_role, old_step) != (circuit.role, circuit.details.onion_step) {
            let change = PurposeChange { circuit, old_role, old_step };
            self.events.emit(|| EventKind::CircuitPurpose(change));
        }
    }

    fn current_use(&self) -> &Use {
        let mut current = &self.first_use;
        while let Some(next) = current.next.get() {
            current = next;
        }
        current
    }

    pub(super) fn role(&self) -> Role {
        if self.is_reserved.load(Relaxed) { Role::Controller } else { self.planned_role() }
    }

    pub(super) fn planned_role(&self) -> Role {
        self.current_use().role
    }

    pub(super) fn path(&self) -> &[Target] {
        &self.current_use().path
    }

    pub(super) fn is_built(&self) -> bool {
        self.hops_made.load(Relaxed) == self.path().len()
    }

    /// The circuit as it is now, if it has not ended.
    pub(super) fn snapshot(&self) -> CircuitChange {
        self.change(if self.is_built() { CircuitStatus::Built } else { CircuitStatus::Extended })
    }

    fn change(&self, status: CircuitStatus) -> CircuitChange {
        let made = self.path().iter().take(self.hops_made.load(Relaxed));
        let path = made.map(|hop| *hop.identity()).collect();
        let details = lock(&self.details).clone();
        CircuitChange { id: self.id, role: self.role(), path, status, details }
    }

    pub(super) fn report(&self, status: CircuitStatus) {
        if status == CircuitStatus::Extended {
            self.hops_made.fetch_add(1, Relaxed);
        }
        if self.events.follows_circuits() {
            self.events.emit(|| EventKind::Circuit(self.change(status)));
        }
    }

    /// Reports the cells of `circuit` since the last report, if there were any.
    pub(super) fn report_traffic(&self, circuit: &mut circuit::Circuit) {
        let counts = circuit.take_counts();
        if counts != CellCounts::default() && self.events.follows(Detail::Traffic) {
            let traffic = CircuitTraffic { id: self.id, counts, congestion: circuit.congestion() };
            self.events.emit(|| EventKind::CircuitTraffic(traffic));
        }
    }

    /// Only the first call counts.
    pub(super) fn note_ending(&self, ending: CircuitEnding) {
        lock(&self.details).ending.get_or_insert(ending);
    }

    pub(super) fn report_end(&self, error: &Error) {
        let status = if self.is_built() { CircuitStatus::Closed } else { CircuitStatus::Failed };
        self.report(status(error.clone()));
    }
}
