//! What was measured before, during and after a flood.

use std::time::Duration;

use serde_json::Value;

use super::cores::CoreTime;

/// A kind of visitor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Our client, with a full wallet.
    Pass,
    /// Our client, with no passes.
    Work,
    /// Stock tor that has not seen the service before the flood.
    Stock,
    /// Stock tor that holds the descriptor from before the flood.
    Returning,
}

impl Class {
    pub(super) const ALL: [Self; 4] = [Self::Pass, Self::Work, Self::Stock, Self::Returning];

    /// Its name in the table and the JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Work => "work",
            Self::Stock => "stock",
            Self::Returning => "returning",
        }
    }
}

/// One visit, which began `at` this long after the start of the flood.
#[derive(Clone, Copy)]
pub(super) struct Visit {
    pub(super) class: Class,
    pub(super) at: Duration,
    /// `None` if the page did not come in time.
    pub(super) took: Option<Duration>,
}

/// The state of the flood at one moment. The counts of requests are totals so far.
#[derive(Default)]
pub(super) struct Sample {
    pub(super) at: Duration,
    pub(super) offered: u64,
    pub(super) delivered: u64,
    pub(super) effort: u32,
    /// The introduction points that the service lists.
    pub(super) points: usize,
    pub(super) lab_time: CoreTime,
}

/// What was measured before the flood.
#[derive(Clone, Default)]
pub(super) struct Calm {
    pub(super) medians: Vec<(Class, Duration)>,
    /// The median download on an open circuit.
    pub(super) download: Option<Duration>,
    /// What the service suggested.
    pub(super) effort: u32,
}

impl Calm {
    pub(super) fn median(&self, class: Class) -> Option<Duration> {
        self.medians.iter().find_map(|&(its_class, median)| (its_class == class).then_some(median))
    }
}

/// A stall of the service's link, and the visits after it.
pub(super) struct Stall {
    pub(super) at: Duration,
    pub(super) length: Duration,
    pub(super) visits: Vec<Visit>,
}

impl Stall {
    /// How long after its end the visits of `class` begin to be served without exception.
    pub(super) fn all_served_from(&self, class: Class) -> Option<Duration> {
        let latest_first = self.visits.iter().rev().filter(|visit| visit.class == class);
        let earliest = latest_first.take_while(|visit| visit.took.is_some()).last()?;
        Some(earliest.at.saturating_sub(self.at + self.length))
    }
}

/// The share of the lab's cores that was in use.
pub(super) struct LabLoad {
    /// The share over the whole flood.
    pub(super) overall: f64,
    /// The share over its busiest five seconds.
    pub(super) busiest: f64,
}

/// All that was measured.
#[derive(Default)]
pub struct Outcome {
    pub(super) lasted: Duration,
    pub(super) offered: u64,
    pub(super) delivered: u64,
    pub(super) calm: Calm,
    /// The median download on an open circuit during the flood.
    pub(super) download: Option<Duration>,
    /// The fall in the pass holders' wallet.
    pub(super) passes_spent: Option<usize>,
    pub(super) hoard_ran_out: Option<Duration>,
    pub(super) recovery: Option<Duration>,
    pub(super) cpu: Duration,
    pub(super) peak_memory: u64,
    /// What the service said of itself as the flood ended.
    pub(super) status: Option<Value>,
    pub(super) timeout: Duration,
    /// The visits before any stall.
    pub(super) visits: Vec<Visit>,
    pub(super) stall: Option<Stall>,
    pub(super) samples: Vec<Sample>,
}

impl Outcome {
    /// The median visit of our client with no passes, before the flood.
    pub(super) fn calm_median(&self) -> Duration {
        self.calm.median(Class::Work).unwrap_or_default()
    }

    /// When every directory first suggested more than before the flood.
    pub(super) fn raised_after(&self) -> Option<Duration> {
        self.samples.iter().find(|sample| sample.effort > self.calm.effort).map(|sample| sample.at)
    }

    pub(super) fn lab_load(&self) -> LabLoad {
        let between = |first: &Sample, last: &Sample| {
            let busy = last.lab_time.busy.saturating_sub(first.lab_time.busy);
            busy as f64 / last.lab_time.all.saturating_sub(first.lab_time.all).max(1) as f64
        };
        let ends = self.samples.first().zip(self.samples.last());
        let overall = ends.map_or(0.0, |(first, last)| between(first, last));
        let stretches = self.samples.iter().filter_map(|first| {
            let last = self.samples.iter().find(|it| it.at >= first.at + Duration::from_secs(5))?;
            Some(between(first, last))
        });
        LabLoad { overall, busiest: stretches.fold(overall, f64::max) }
    }
}

pub(super) fn median(mut times: Vec<Duration>) -> Option<Duration> {
    times.sort_unstable();
    let low = times[times.len().checked_sub(1)? / 2];
    let high = times[times.len() / 2];
    Some((low + high) / 2)
}
