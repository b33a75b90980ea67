//! The circuits of one daemon, for reports. Being listed keeps none of them open.

use std::sync::{Arc, Weak};

use super::{Circuit, Handle};

/// The circuits of one daemon.
#[derive(Default)]
pub struct CircuitList {
    entries: Vec<Weak<Handle>>,
}

impl CircuitList {
    /// Lists `circuit` until it closes.
    pub fn add(&mut self, circuit: &Circuit) {
        // Only when the list would have to grow, so that this takes constant time on average.
        if self.entries.len() == self.entries.capacity() {
            self.entries.retain(|handle| handle.strong_count() > 0);
            self.entries.reserve(self.entries.len());
        }
        self.entries.push(Arc::downgrade(&circuit.0));
    }

    /// The open circuits, oldest first, each with its id.
    pub fn open(&self) -> Vec<(u64, Circuit)> {
        let live = self.entries.iter().filter_map(Weak::upgrade).map(Circuit);
        live.filter(|circuit| !circuit.is_closed()).map(|circuit| (circuit.id(), circuit)).collect()
    }
}
