//! The thread's CPU time, which leaves out the time that other processes take from it.

use std::hint::black_box;

use rustix::time::{ClockId, clock_gettime};

/// Returns what `work` does, and the microseconds that it took.
pub(crate) fn cpu_micros<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = clock_gettime(ClockId::ThreadCPUTime);
    let result = black_box(work());
    let taken = clock_gettime(ClockId::ThreadCPUTime) - start;
    (result, taken.tv_sec as f64 * 1e6 + taken.tv_nsec as f64 / 1e3)
}

/// Timings of one operation.
#[derive(Default)]
pub(crate) struct Samples(Vec<f64>);

impl Samples {
    /// Times `work`, which does the operation `count` times.
    pub(crate) fn time<T>(&mut self, count: usize, work: impl FnOnce() -> T) -> T {
        let (result, micros) = cpu_micros(work);
        self.0.push(micros / count as f64);
        result
    }

    /// Adds one timing that was taken in parts.
    pub(crate) fn add_sum(&mut self, parts: &Self) {
        self.0.push(parts.0.iter().sum());
    }

    /// The median, in microseconds.
    pub(crate) fn micros(&self) -> f64 {
        median(self.0.clone())
    }
}

/// There must be a value.
pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
