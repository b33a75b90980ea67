//! What every benchmark is made of: timing samples, and the rows of costs that it reports.

use std::fmt;
use std::hint::black_box;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The result of one benchmark.
#[derive(Deserialize, Serialize)]
pub struct Report {
    /// How the figures were taken, as one paragraph.
    pub method: String,
    /// The figures.
    pub rows: Vec<Row>,
}

/// The cost of one operation. Lower is better.
#[derive(Deserialize, Serialize)]
pub struct Row {
    /// The operation.
    pub name: String,
    /// Its cost in Tearless.
    pub ours: f64,
    /// Its cost in whatever the benchmark compares with, if that has such a figure.
    pub peer: Option<f64>,
    /// The unit of both costs.
    pub unit: String,
}

impl Row {
    pub(crate) fn new(
        name: impl Into<String>,
        ours: f64,
        peer: impl Into<Option<f64>>,
        unit: &str,
    ) -> Self {
        Self { name: name.into(), ours, peer: peer.into(), unit: unit.into() }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.rows.iter().map(|row| row.name.len()).max().unwrap_or(0);
        let show = |figure: Option<f64>| figure.map_or("-".into(), |it| format!("{it:.1}"));
        writeln!(f, "{}\n", self.method)?;
        writeln!(f, "{:width$} {:>9} {:>9} {:>10}  unit", "row", "ours", "peer", "peer/ours")?;
        for Row { name, ours, peer, unit } in &self.rows {
            let ratio = show(peer.map(|peer| peer / ours));
            writeln!(f, "{name:width$} {ours:9.1} {:>9} {ratio:>10}  {unit}", show(*peer))?;
        }
        Ok(())
    }
}

/// Timings of one operation, in microseconds of the thread's CPU time. That leaves out the time
/// that other processes take from the thread.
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

/// Returns the result of `work`, and the microseconds of CPU time that it took.
pub(crate) fn cpu_micros<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = clock_gettime(ClockId::ThreadCPUTime);
    let result = black_box(work());
    let taken = clock_gettime(ClockId::ThreadCPUTime) - start;
    (result, taken.tv_sec as f64 * 1e6 + taken.tv_nsec as f64 / 1e3)
}

/// Panics if there are no values.
pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub(crate) fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
