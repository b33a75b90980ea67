//! What a circuit is for, where it goes and how far it has got, as listeners hear of it.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::SystemTime;

use tearless_proto::Target;
use tor_hscrypto::pk::HsId;

use crate::Error;
use crate::events::{CircuitChange, CircuitStatus, EventBus, EventKind};

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// What a circuit is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Role {
    /// One hop, for the consensus.
    Directory,
    Exit,
    /// Ready for an onion connection, on either side.
    Spare,
    ClientDirectory,
    ClientIntroduction,
    ClientRendezvous,
    ServiceDirectory,
    ServiceIntroduction,
    ServiceRendezvous,
    /// Only to see that it works, or how well.
    Test,
}

impl Role {
    /// Whether an application's request makes us build it.
    pub fn is_a_clients(self) -> bool {
        use Role::*;
        matches!(self, ClientDirectory | ClientIntroduction | ClientRendezvous | Exit)
    }

    /// Whether a visitor to an onion service waits for it.
    pub fn is_awaited(self) -> bool {
        use Role::*;
        matches!(self, ClientDirectory | ClientIntroduction | ClientRendezvous | ServiceRendezvous)
    }
}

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
    plan: CircuitPlan,
    /// What a spare has become.
    later: OnceLock<(Role, Vec<Target>)>,
    hops_made: AtomicUsize,
    pub(super) service: OnceLock<HsId>,
}

impl Record {
    pub(super) fn new(plan: CircuitPlan) -> Self {
        let (later, hops_made, service) = Default::default();
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let created = SystemTime::now();
        let record = Self { id, created, plan, later, hops_made, service };
        record.report(CircuitStatus::Launched);
        record
    }

    pub(super) fn repurpose(&self, role: Role, path: Vec<Target>) {
        self.later.get_or_init(|| (role, path));
    }

    pub(super) fn role(&self) -> Role {
        self.later.get().map_or(self.plan.role, |later| later.0)
    }

    pub(super) fn path(&self) -> &[Target] {
        self.later.get().map_or(&self.plan.path, |later| &later.1)
    }

    pub(super) fn is_built(&self) -> bool {
        self.hops_made.load(Relaxed) == self.path().len()
    }

    pub(super) fn report(&self, status: CircuitStatus) {
        if status == CircuitStatus::Extended {
            self.hops_made.fetch_add(1, Relaxed);
        }
        if !self.plan.events.follows_circuits() {
            return;
        }
        self.plan.events.emit(|| {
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
