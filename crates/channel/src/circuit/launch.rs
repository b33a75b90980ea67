//! Gives circuits their numbers. A controller's circuit gets its number before it has a link, since
//! the reply to EXTENDCIRCUIT names it
//! (<https://spec.torproject.org/control-spec/commands.html#extendcircuit>).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tearless_host::lock;

use crate::events::{
    CircuitChange, CircuitDetails, CircuitEnding, CircuitStatus, Detail, EventBus, EventKind,
    PurposeChange,
};
use crate::{Error, Role};

pub(super) fn next_id() -> u64 {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    NEXT_ID.fetch_add(1, Relaxed)
}

/// A circuit that has been announced, but has no hop yet. Clones are handles on the same one.
#[derive(Clone)]
pub struct Launch {
    events: EventBus,
    state: Arc<Mutex<State>>,
}

struct State {
    circuit: CircuitChange,
    /// Whether it has failed, or a circuit has taken its number and reports for it.
    is_settled: bool,
}

impl Launch {
    /// Announces a circuit for streams, which is a controller's alone if it `is_reserved`.
    pub fn new(events: EventBus, is_reserved: bool, has_explicit_path: bool) -> Self {
        let circuit = CircuitChange {
            id: next_id(),
            role: role(is_reserved),
            path: Vec::new(),
            status: CircuitStatus::Launched,
            details: CircuitDetails { has_explicit_path, ..CircuitDetails::new(SystemTime::now()) },
        };
        if events.follows_circuits() {
            events.emit(|| EventKind::Circuit(circuit.clone()));
        }
        Self { events, state: Arc::new(Mutex::new(State { circuit, is_settled: false })) }
    }

    /// The circuit as it was announced, with the role that it has now.
    pub fn snapshot(&self) -> CircuitChange {
        lock(&self.state).circuit.clone()
    }

    /// Says whether it is a controller's alone.
    pub fn set_reserved(&self, is_reserved: bool) {
        let mut state = lock(&self.state);
        let old_role = std::mem::replace(&mut state.circuit.role, role(is_reserved));
        let has_changed = old_role != state.circuit.role && !state.is_settled;
        if has_changed && self.events.follows(Detail::Purposes) {
            let circuit = state.circuit.clone();
            let old_step = circuit.details.onion_step;
            let change = PurposeChange { circuit, old_role, old_step };
            self.events.emit(|| EventKind::CircuitPurpose(change));
        }
    }

    /// Reports that it will get no first hop, unless its end is reported elsewhere.
    pub fn fail(&self, error: Error, ending: Option<CircuitEnding>) {
        let mut state = lock(&self.state);
        if !std::mem::replace(&mut state.is_settled, true) && self.events.follows_circuits() {
            let mut circuit = state.circuit.clone();
            circuit.status = CircuitStatus::Failed(error);
            circuit.details.ending = ending;
            self.events.emit(|| EventKind::Circuit(circuit));
        }
    }

    pub(super) fn take_over(&self) -> CircuitChange {
        let mut state = lock(&self.state);
        state.is_settled = true;
        state.circuit.clone()
    }
}

fn role(is_reserved: bool) -> Role {
    if is_reserved { Role::Controller } else { Role::Exit }
}
