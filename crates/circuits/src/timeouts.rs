//! Learns how long the network takes, and from that when a step is overdue.
//!
//! tor times whole circuits, and needs a hundred before it trusts the result (<https://spec.torproject.org/path-spec/>). Each
//! hop that is added is a round trip through a known number of relays, so one circuit gives several
//! samples of the time for one relay, and any step can be given a timeout in proportion.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use tearless_host::lock;

const SAMPLES: std::ops::RangeInclusive<usize> = 3..=100;
/// The samples of five circuits, which is enough that one slow relay does not move their median.
const LATEST: usize = 15;
/// The time allowed for each relay until there are samples.
const GUESS: Duration = Duration::from_secs(1);
/// A wider margin than tor's, which gives up on a fifth of all circuits. The narrower it is, the
/// more that paths favour nearby relays.
const TIMES_THE_MEDIAN: u32 = 3;
/// Covers a busy processor, and a relay that must first open a link, where round trips are short.
const LEAST: Duration = Duration::from_millis(300);

/// The configured timeout, and the shorter ones that are learned from the network.
pub struct Timeouts {
    configured: Duration,
    is_learning: bool,
    round_trips: Mutex<RoundTrips>,
}

impl Timeouts {
    pub(crate) fn new(configured: Duration, is_learning: bool) -> Self {
        Self { configured, is_learning, round_trips: Mutex::default() }
    }

    /// How long the hops of a circuit may take, and so any one exchange over it.
    pub fn configured(&self) -> Duration {
        self.configured
    }

    /// How long round trips through `hops` relays in all may take, going by those seen so far.
    pub fn estimate(&self, hops: u32) -> Duration {
        lock(&self.round_trips).estimate(hops)
    }

    /// When to hedge such a step with another attempt. It is `None` unless timeouts are learned.
    pub fn overdue_after(&self, hops: u32) -> Option<Duration> {
        self.is_learning.then(|| self.estimate(hops))
    }

    /// The median time of the latest round trips to the first three hops of our circuits, for each
    /// relay on the way. It rises when we ask more of our link, or of those relays, than they carry.
    pub fn latest_hop_time(&self) -> Option<Duration> {
        lock(&self.round_trips).latest()
    }

    pub(crate) fn record(&self, took: Duration, hops: u32) {
        lock(&self.round_trips).record(took, hops);
    }
}

/// Recent round trips, each divided by the relays that it went through.
#[derive(Default)]
struct RoundTrips {
    in_order: VecDeque<Duration>,
    sorted: Vec<Duration>,
}

impl RoundTrips {
    fn record(&mut self, took: Duration, hops: u32) {
        let Self { in_order, sorted } = self;
        let sample = took / hops.max(1);
        in_order.push_back(sample);
        sorted.insert(sorted.partition_point(|&other| other < sample), sample);
        if in_order.len() > *SAMPLES.end()
            && let Some(oldest) = in_order.pop_front()
        {
            sorted.remove(sorted.partition_point(|&other| other < oldest));
        }
    }

    /// The median of the last few, once there are enough to trust.
    fn latest(&self) -> Option<Duration> {
        let first = self.in_order.len().checked_sub(LATEST)?;
        let mut latest: [Duration; LATEST] = std::array::from_fn(|at| self.in_order[first + at]);
        Some(*latest.select_nth_unstable(LATEST / 2).1)
    }

    /// After how long round trips through `hops` relays in all are overdue. Nine in ten recent ones
    /// would have been in time.
    fn estimate(&self, hops: u32) -> Duration {
        let sorted = &self.sorted;
        if sorted.len() < *SAMPLES.start() {
            return GUESS * hops;
        }
        let median = sorted[sorted.len() / 2];
        let high = sorted[(sorted.len() - 1) * 9 / 10];
        (high.max(median * TIMES_THE_MEDIAN) * hops).max(LEAST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(milliseconds: impl IntoIterator<Item = u64>) -> RoundTrips {
        let mut trips = RoundTrips::default();
        milliseconds.into_iter().for_each(|each| trips.record(2 * Duration::from_millis(each), 2));
        trips
    }

    #[test]
    fn a_step_gets_time_in_proportion_to_its_relays() {
        assert_eq!(after([50, 50]).estimate(4), 4 * GUESS);
        let estimate = [1, 4, 10].map(|hops| after([50; 3]).estimate(hops).as_millis());
        assert_eq!(estimate, [300, 600, 1500]);
    }

    #[test]
    fn the_latest_time_follows_a_change_within_a_few_circuits_but_not_one_slow_relay() {
        let latest = |last: &[u64]| after([50; 100].iter().chain(last).copied()).latest();
        assert_eq!(latest(&[900; 3]), Some(Duration::from_millis(50)));
        assert_eq!(latest(&[80; 8]), Some(Duration::from_millis(80)));
        assert_eq!(after([50; 3]).latest(), None);
    }

    #[test]
    fn a_few_stalls_change_nothing_but_a_long_tail_or_a_slower_network_does() {
        let with_tail = |every| after((0..100).map(|n| if n % every == 0 { 900 } else { 100 }));
        assert_eq!(with_tail(20).estimate(2).as_millis(), 600);
        assert_eq!(with_tail(5).estimate(2).as_millis(), 1800);
        let moved = after([10; 1000].into_iter().chain([2000; 11]));
        assert_eq!(moved.estimate(1).as_secs(), 2);
    }
}
