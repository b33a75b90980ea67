//! Running totals of how long something takes, for a service's status.

use std::time::Duration;

/// How often something has happened, and how long all of that took. Two readings give the mean time
/// between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timings {
    /// How often.
    pub count: u64,
    /// How long.
    pub total: Duration,
}

impl Timings {
    pub(crate) fn add(&mut self, took: Duration) {
        self.count += 1;
        self.total += took;
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self { count: self.count + other.count, total: self.total + other.total }
    }
}
