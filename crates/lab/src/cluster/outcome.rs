//! What became of the visits in each phase, as a table and as JSON.

use std::time::Duration;

use serde_json::{Value, json};

use super::MACHINES;

/// A visit that got its page in time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Served {
    pub(super) machine: usize,
    pub(super) took: Duration,
}

/// The calm at the start, or one fault.
#[derive(Clone, Debug)]
pub struct Phase {
    /// `calm`, or the [name](super::Fault::name) of the fault.
    pub name: &'static str,
    /// How many visits were begun.
    pub tried: usize,
    /// How many each machine served in time.
    pub by_machine: [usize; MACHINES],
    /// How long those took, the quickest first.
    pub times: Vec<Duration>,
    /// If a machine died, the time until no directory listed it, if that came within the limit.
    pub mended: Option<Option<Duration>>,
    /// In a rolling restart, how many of the downloads, one from each machine, were cut.
    pub downloads_cut: Option<u32>,
}

/// The phases of one experiment, in order.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The calm comes first.
    pub phases: Vec<Phase>,
}

impl Phase {
    pub(super) fn new(name: &'static str, visits: Vec<Option<Served>>) -> Self {
        let served = || visits.iter().flatten();
        let mut times: Vec<_> = served().map(|visit| visit.took).collect();
        times.sort_unstable();
        let by_machine =
            std::array::from_fn(|machine| served().filter(|it| it.machine == machine).count());
        Self { name, tried: visits.len(), by_machine, times, mended: None, downloads_cut: None }
    }

    fn median(&self) -> Option<Duration> {
        self.times.get(self.times.len() / 2).copied()
    }

    fn row(&self) -> String {
        let seconds = |time: Option<Duration>| {
            time.map_or("never".into(), |time| format!("{:.1} s", time.as_secs_f64()))
        };
        row([
            self.name,
            &format!("{} of {}", self.times.len(), self.tried),
            &self.by_machine.map(|count| count.to_string()).join(" "),
            &seconds(self.median()),
            &seconds(self.times.last().copied()),
            &self.mended.map_or("-".into(), seconds),
            &self.downloads_cut.map_or("-".into(), |cut| format!("{cut} of {MACHINES}")),
        ])
    }

    fn to_json(&self) -> Value {
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
        json!({
            "name": self.name,
            "tried": self.tried,
            "served": self.times.len(),
            "by_machine": self.by_machine,
            "median_s": seconds(self.median()),
            "slowest_s": seconds(self.times.last().copied()),
            "mended_s": seconds(self.mended.flatten()),
            "downloads_cut": self.downloads_cut,
        })
    }
}

impl Outcome {
    /// A row for each phase.
    pub fn table(&self) -> String {
        let head =
            ["PHASE", "SERVED", "BY MACHINE", "MEDIAN", "SLOWEST", "MENDED", "DOWNLOADS CUT"];
        [row(head)].into_iter().chain(self.phases.iter().map(Phase::row)).collect()
    }

    /// The same, for programs.
    pub fn to_json(&self) -> Value {
        json!({ "phases": self.phases.iter().map(Phase::to_json).collect::<Vec<_>>() })
    }
}

fn row([phase, served, machines, median, slowest, mended, cut]: [&str; 7]) -> String {
    format!("  {phase:<18}{served:<12}{machines:<13}{median:<8}{slowest:<9}{mended:<8}{cut}\n")
}
