//! The circuits of one daemon, for reports. Being listed keeps none of them open.

use std::sync::{Arc, Weak};

use super::{Circuit, Handle};

#[derive(Default)]
pub(crate) struct Roster {
    entries: Vec<Weak<Handle>>,
}

impl Roster {
    pub(crate) fn add(&mut self, circuit: &Circuit) {
        // Only when the list would have to grow, so that this takes constant time on average.
        if self.entries.len() == self.entries.capacity() {
            self.entries.retain(|handle| handle.strong_count() > 0);
            self.entries.reserve(self.entries.len());
        }
        self.entries.push(Arc::downgrade(&circuit.0));
    }

    pub(crate) fn open(&self) -> Vec<(u64, Circuit)> {
        let live = self.entries.iter().filter_map(Weak::upgrade).map(Circuit);
        live.filter(|circuit| !circuit.is_closed()).map(|circuit| (circuit.id(), circuit)).collect()
    }
}
