//! Records a circuit's role, its path and how far it is built, and reports each change as an event
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::SystemTime;

use tearless_proto::Target;
use tor_hscrypto::pk::HsId;

use crate::events::{CircuitChange, CircuitStatus, EventBus, EventKind};
use crate::{Error, Role};

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// A circuit that is yet to be made.
pub struct CircuitPlan {
    /// What it is for.
    pub role: Role,
    /// Its relays, nearest first.
    pub path: Vec<Target>,
    /// Where its progress is reported.
    pub events: EventBus,
}

pub(super) struct Record {
    pub(super) id: u64,
    pub(super) created: SystemTime,
    events: EventBus,
    first_use: Use,
    hops_made: AtomicUsize,
    pub(super) service: OnceLock<HsId>,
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
        let record = Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            created: SystemTime::now(),
            events: plan.events,
            first_use: Use { role: plan.role, path: plan.path, next: OnceLock::new() },
            hops_made: AtomicUsize::new(0),
            service: OnceLock::new(),
        };
        record.report(CircuitStatus::Launched);
        record
    }

    pub(super) fn repurpose(&self, role: Role, path: Vec<Target>) {
        let next = Use { role, path, next: OnceLock::new() };
        self.current_use().next.get_or_init(|| Box::new(next));
    }

    fn current_use(&self) -> &Use {
        let mut current = &self.first_use;
        while let Some(next) = current.next.get() {
            current = next;
        }
        current
    }

    pub(super) fn role(&self) -> Role {
        self.current_use().role
    }

    pub(super) fn path(&self) -> &[Target] {
        &self.current_use().path
    }

    pub(super) fn is_built(&self) -> bool {
        self.hops_made.load(Relaxed) == self.path().len()
    }

    pub(super) fn report(&self, status: CircuitStatus) {
        if status == CircuitStatus::Extended {
            self.hops_made.fetch_add(1, Relaxed);
        }
        if !self.events.follows_circuits() {
            return;
        }
        self.events.emit(|| {
            let made = self.path().iter().take(self.hops_made.load(Relaxed));
            let path = made.map(|hop| *hop.identity()).collect();
            EventKind::Circuit(CircuitChange { id: self.id, role: self.role(), path, status })
        });
    }

    pub(super) fn report_end(&self, error: &Error) {
        let status = if self.is_built() { CircuitStatus::Closed } else { CircuitStatus::Failed };
        self.report(status(error.clone()));
    }
}
