//! Turns a service's running totals into a figure for each second, and keeps the last minutes.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tearless_daemon::status::{ServiceReport, Timed};

use crate::status::text::refused;

/// How many seconds are kept.
const KEPT: usize = 300;
/// The daemon reports at most this often. Reports that seem closer have waited in the socket.
const INTERVAL: Duration = Duration::from_secs(1);
/// A member tells the others its count only every few seconds, so its rate is a mean over this many.
const MEMBER_SECONDS: usize = 6;

/// What has a graph.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Measure {
    Arrived,
    Launched,
    /// Launched, but it led to no visit.
    Unmet,
    Dropped,
    Shed,
    Refused,
    Served,
    Waiting,
    Effort,
    Issued,
    Redeemed,
    VisitDelay,
    BackendDelay,
    Sent,
    Received,
}

/// One figure for each second, the oldest first. A second of which nothing is known has none.
#[derive(Default)]
pub struct Series {
    figures: VecDeque<Option<f32>>,
    /// How many seconds there have been, kept or not.
    length: usize,
}

impl Series {
    fn push(&mut self, figure: Option<f32>) {
        if self.figures.len() == KEPT {
            self.figures.pop_front();
        }
        self.figures.push_back(figure);
        self.length += 1;
    }

    pub fn latest(&self) -> Option<f32> {
        *self.figures.back()?
    }

    /// The highest figure of the last `seconds`.
    pub fn peak(&self, seconds: usize) -> Option<f32> {
        self.figures.iter().rev().take(seconds).flatten().copied().reduce(f32::max)
    }

    /// The means of the last `count` runs of `step` seconds, the latest first. A run keeps its
    /// seconds as more come, so a graph moves without changing its shape.
    pub fn columns(&self, count: usize, step: usize) -> Vec<Option<f32>> {
        let mut figures = self.figures.iter().rev().copied();
        let first = (self.length + step - 1) % step + 1;
        let lengths = std::iter::once(first).chain(std::iter::repeat(step));
        lengths.take(count).map(|length| mean(figures.by_ref().take(length))).collect()
    }
}

fn mean(figures: impl Iterator<Item = Option<f32>>) -> Option<f32> {
    let (count, sum) =
        figures.flatten().fold((0.0, 0.0), |(count, sum), it| (count + 1.0, sum + it));
    (count > 0.0).then(|| sum / count)
}

/// One service's last minutes.
#[derive(Default)]
pub struct History {
    measures: HashMap<Measure, Series>,
    /// The circuits that each member of its cluster has launched.
    members: HashMap<String, Series>,
}

impl History {
    pub fn of(&self, measure: Measure) -> Option<&Series> {
        self.measures.get(&measure)
    }

    pub fn latest(&self, measure: Measure) -> Option<f32> {
        self.of(measure)?.latest()
    }

    /// The circuits a second that a member has lately launched.
    pub fn member_rate(&self, id: &str) -> Option<f32> {
        mean(self.members.get(id)?.figures.iter().rev().take(MEMBER_SECONDS).copied())
    }

    /// Leaves a gap for the time in which no report came.
    pub fn skip(&mut self, seconds: u64) {
        for series in self.measures.values_mut().chain(self.members.values_mut()) {
            (0..seconds.min(KEPT as u64)).for_each(|_| series.push(None));
        }
    }

    /// Adds what has happened between two reports of one daemon, which are `elapsed` apart.
    pub fn add(&mut self, earlier: &ServiceReport, now: &ServiceReport, elapsed: Duration) {
        let seconds = elapsed.max(INTERVAL).as_secs_f32();
        // A reload can start the totals again, which leaves that second unknown.
        let growth = |earlier: u64, now: u64| Some(now.checked_sub(earlier)? as f32 / seconds);
        let rate = |total: &dyn Fn(&ServiceReport) -> u64| growth(total(earlier), total(now));
        let requests = |outcomes: &[&str]| {
            rate(&|it| outcomes.iter().filter_map(|outcome| it.requests.get(*outcome)).sum())
        };
        let passes = earlier.passes.zip(now.passes);
        let checked = requests(&["queued", "shed"]);
        let figures = [
            (Measure::Arrived, checked.zip(rate(&refused)).map(|(some, more)| some + more)),
            (Measure::Launched, requests(&["launched"])),
            (Measure::Unmet, requests(&["failed", "abandoned"])),
            (Measure::Dropped, requests(&["dropped"])),
            (Measure::Shed, requests(&["shed"])),
            (Measure::Refused, rate(&refused)),
            (Measure::Served, rate(&|it| it.visits.count)),
            (Measure::Waiting, Some(now.queued_requests as f32)),
            (Measure::Effort, now.suggested_effort.map(|effort| effort as f32)),
            (Measure::Issued, passes.and_then(|(old, new)| growth(old.issued, new.issued))),
            (Measure::Redeemed, passes.and_then(|(old, new)| growth(old.redeemed, new.redeemed))),
            (Measure::VisitDelay, mean_ms(earlier.visits, now.visits)),
            (Measure::BackendDelay, mean_ms(earlier.backend_replies, now.backend_replies)),
            // What is read from the backends goes to the visitors.
            (Measure::Sent, rate(&|it| it.bytes_read)),
            (Measure::Received, rate(&|it| it.bytes_written)),
        ];
        let repeats = (seconds.round() as usize).min(KEPT);
        for (measure, figure) in figures {
            let series = self.measures.entry(measure).or_default();
            (0..repeats).for_each(|_| series.push(figure));
        }

        let mut known = std::mem::take(&mut self.members);
        for member in now.cluster.iter().flat_map(|cluster| &cluster.members) {
            let mut before = earlier.cluster.iter().flat_map(|cluster| &cluster.members);
            let before = before.find(|it| it.id == member.id);
            let mut series = known.remove(&member.id).unwrap_or_default();
            series.push(before.and_then(|before| growth(before.launched, member.launched)));
            self.members.insert(member.id.clone(), series);
        }
    }
}

fn mean_ms(earlier: Timed, now: Timed) -> Option<f32> {
    let count = now.count.checked_sub(earlier.count).filter(|&count| count > 0)?;
    Some(now.total_ms.checked_sub(earlier.total_ms)? as f32 / count as f32)
}
