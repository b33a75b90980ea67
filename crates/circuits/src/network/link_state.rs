//! Says how the links to our guards are doing, for a service's admission and for its operator
//! (<https://spec.torproject.org/dos-spec/>).

use std::time::Duration;

use tearless_host::{Traffic, lock};

use super::Inner;

/// The state of a network's links, read afresh by each method.
pub struct LinkState<'a>(pub(super) &'a Inner);

impl LinkState<'_> {
    /// How many guards keep refusing our circuits.
    pub fn refusing_guards(&self) -> usize {
        lock(&self.0.refusals).count()
    }

    /// How long circuits will yet be paced, because a guard may still count a link that we dropped.
    pub fn paced_for(&self) -> Option<Duration> {
        self.0.links.paced_for()
    }

    /// Whether no guard takes circuits freely just now, because of an outage or the pacing after one.
    pub fn is_held_up(&self) -> bool {
        self.0.links.are_all_held_up()
    }

    /// Whether we ask some guard for circuits faster than pacing would allow.
    pub fn is_busy(&self) -> bool {
        self.0.links.history().is_busy
    }

    /// The bytes of cells that all links have carried.
    pub fn traffic(&self) -> Traffic {
        self.0.context.meter.traffic()
    }
}
