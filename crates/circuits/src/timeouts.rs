//! Learns how long the network takes, and from that when a step is overdue.
//!
//! tor times whole circuits, and needs a hundred before it trusts the result (path-spec, 2.4). Each
//! hop that is added is a round trip through a known number of relays, so one circuit gives several
//! samples of the time for one relay, and any step can be given a timeout in proportion.

use std::collections::VecDeque;
use std::time::Duration;

const SAMPLES: std::ops::RangeInclusive<usize> = 3..=100;
/// The samples of five circuits, which is enough that one slow relay does not move their median.
const LATEST: usize = 15;
/// For each relay, until there are samples.
const GUESS: Duration = Duration::from_secs(1);
/// A wider margin than tor's, which gives up on a fifth of all circuits. The narrower it is, the
/// more that paths favour nearby relays.
const TIMES_THE_MEDIAN: u32 = 3;
/// Covers a busy processor, and a relay that must first open a link, where round trips are short.
const LEAST: Duration = Duration::from_millis(300);

/// Recent round trips, each divided by the relays that it went through.
#[derive(Default)]
pub(crate) struct RoundTrips {
    in_order: VecDeque<Duration>,
    sorted: Vec<Duration>,
}

impl RoundTrips {
    pub(crate) fn record(&mut self, took: Duration, hops: u32) {
        let (Self { in_order, sorted }, sample) = (self, took / hops.max(1));
        in_order.push_back(sample);
        sorted.insert(sorted.partition_point(|&other| other < sample), sample);
        if in_order.len() > *SAMPLES.end()
            && let Some(oldest) = in_order.pop_front()
        {
            sorted.remove(sorted.partition_point(|&other| other < oldest));
        }
    }

    /// The median of the last few, once there are enough to trust.
    pub(crate) fn latest(&self) -> Option<Duration> {
        let first = self.in_order.len().checked_sub(LATEST)?;
        let mut latest: [Duration; LATEST] = std::array::from_fn(|at| self.in_order[first + at]);
        Some(*latest.select_nth_unstable(LATEST / 2).1)
    }

    /// After how long round trips through `hops` relays in all are overdue. Nine in ten recent ones
    /// would have been in time.
    pub(crate) fn patience(&self, hops: u32) -> Duration {
        let sorted = &self.sorted;
        if sorted.len() < *SAMPLES.start() {
            return GUESS * hops;
        }
        let (median, high) = (sorted[sorted.len() / 2], sorted[(sorted.len() - 1) * 9 / 10]);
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
        assert_eq!(after([50, 50]).patience(4), 4 * GUESS);
        let patience = [1, 4, 10].map(|hops| after([50; 3]).patience(hops).as_millis());
        assert_eq!(patience, [300, 600, 1500]);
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
        assert_eq!(with_tail(20).patience(2).as_millis(), 600);
        assert_eq!(with_tail(5).patience(2).as_millis(), 1800);
        let moved = after([10; 1000].into_iter().chain([2000; 11]));
        assert_eq!(moved.patience(1).as_secs(), 2);
    }
}
