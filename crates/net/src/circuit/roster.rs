//! The circuits of one daemon, for reports. Being listed keeps none of them open.

use std::sync::{Arc, Weak};

use super::{Circuit, Handle};

#[derive(Default)]
pub(crate) struct Roster {
    entries: Vec<(u64, Weak<Handle>)>,
    last_number: u64,
}

impl Roster {
    pub(crate) fn add(&mut self, circuit: &Circuit) {
        // Only when the list would have to grow, so that this takes constant time on average.
        if self.entries.len() == self.entries.capacity() {
            self.entries.retain(|(_, handle)| handle.strong_count() > 0);
            self.entries.reserve(self.entries.len());
        }
        self.last_number += 1;
        self.entries.push((self.last_number, Arc::downgrade(&circuit.0)));
    }

    pub(crate) fn open(&self) -> Vec<(u64, Circuit)> {
        let live =
            self.entries.iter().filter_map(|(number, it)| Some((*number, Circuit(it.upgrade()?))));
        live.filter(|(_, circuit)| !circuit.is_closed()).collect()
    }
}
