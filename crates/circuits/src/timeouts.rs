//! Learns how long the network takes, and from that when a step is overdue.
//!
//! tor times whole circuits, and needs a hundred before it trusts the result (<https://spec.torproject.org/path-spec/>). Each
//! hop that is added is a round trip through a known number of relays, so one circuit gives several
//! samples of the time for one relay, and any step can be given a timeout in proportion.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tearless_channel::events::BuildTimes;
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
/// The round trips that build a circuit of three hops pass this many relays.
const CIRCUIT_HOPS: u32 = 1 + 2 + 3;
/// How far a short configured time can rise.
const LONGEST_LEARNED: Duration = Duration::from_secs(60);
/// The share of the recent round trips that an estimate allows for.
const QUANTILE: f64 = 0.9;

/// The configured timeout, and the shorter ones that are learned from the network.
pub struct Timeouts {
    configured_nanoseconds: AtomicU64,
    is_learning: AtomicBool,
    round_trips: Mutex<RoundTrips>,
    built: AtomicU64,
    given_up: AtomicU64,
}

impl Timeouts {
    pub(crate) fn new(configured: Duration, is_learning: bool) -> Self {
        let timeouts = Self {
            configured_nanoseconds: 0.into(),
            is_learning: false.into(),
            round_trips: Mutex::default(),
            built: 0.into(),
            given_up: 0.into(),
        };
        timeouts.reconfigure(configured, is_learning);
        timeouts
    }

    /// Applies to the steps that begin from now on.
    pub(crate) fn reconfigure(&self, configured: Duration, is_learning: bool) {
        let nanoseconds = configured.as_nanos().try_into().unwrap_or(u64::MAX);
        self.configured_nanoseconds.store(nanoseconds, Relaxed);
        self.is_learning.store(is_learning, Relaxed);
    }

    /// How long the hops of a circuit may take, and so any one exchange over it. While we learn, a
    /// short time is only a first guess, as it is in tor, and rises if the network is slower.
    pub fn configured(&self) -> Duration {
        let configured = Duration::from_nanos(self.configured_nanoseconds.load(Relaxed));
        if configured >= LONGEST_LEARNED || !self.has_learned() {
            return configured;
        }
        self.estimate(2 * CIRCUIT_HOPS).clamp(configured, LONGEST_LEARNED)
    }

    /// How long round trips through `hops` relays in all may take, going by those seen so far.
    pub fn estimate(&self, hops: u32) -> Duration {
        lock(&self.round_trips).estimate(hops)
    }

    /// When to hedge such a step with another attempt. It is `None` unless timeouts are learned.
    pub fn overdue_after(&self, hops: u32) -> Option<Duration> {
        self.is_learning.load(Relaxed).then(|| self.estimate(hops))
    }

    /// The median time of the latest round trips to the first three hops of our circuits, for each
    /// relay on the way. It rises when we ask more of our link, or of those relays, than they carry.
    pub fn latest_hop_time(&self) -> Option<Duration> {
        lock(&self.round_trips).latest()
    }

    pub(crate) fn record(&self, took: Duration, hops: u32) {
        lock(&self.round_trips).record(took, hops);
    }

    /// Counts a circuit that was built, or else one that ran out of time.
    pub(crate) fn count_circuit(&self, was_built: bool) {
        let count = if was_built { &self.built } else { &self.given_up };
        count.fetch_add(1, Relaxed);
    }

    pub(crate) fn has_learned(&self) -> bool {
        self.is_learning.load(Relaxed) && lock(&self.round_trips).sorted.len() >= *SAMPLES.start()
    }

    pub(crate) fn forget(&self) {
        *lock(&self.round_trips) = RoundTrips::default();
        self.built.store(0, Relaxed);
        self.given_up.store(0, Relaxed);
    }

    /// What is known, in the terms in which tor describes its own estimate.
    pub(crate) fn summary(&self, is_reset: bool) -> BuildTimes {
        let given_up_after = self.configured();
        let trips = lock(&self.round_trips);
        let times = || trips.sorted.iter().map(|&sample| sample * CIRCUIT_HOPS);
        let samples = trips.sorted.len();
        let typical = times().nth(samples / 2).unwrap_or_default();
        let tail: f64 = times().map(|time| time.div_duration_f64(typical).max(1.0).ln()).sum();
        let is_learning = self.is_learning.load(Relaxed);
        let learned = is_learning.then(|| trips.estimate(CIRCUIT_HOPS));
        let overdue_after = learned.unwrap_or(Duration::MAX).min(given_up_after);
        let overdue = times().filter(|&time| time > overdue_after).count();
        let given_up = self.given_up.load(Relaxed);
        BuildTimes {
            is_reset,
            samples,
            typical,
            tail_shape: if tail > 0.0 { samples as f64 / tail } else { 0.0 },
            overdue_after,
            quantile: QUANTILE,
            overdue_rate: overdue as f64 / samples.max(1) as f64,
            given_up_after,
            given_up_rate: given_up as f64 / (given_up + self.built.load(Relaxed)).max(1) as f64,
        }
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
    fn the_summary_follows_the_samples_the_settings_and_a_reset() {
        let timeouts = Timeouts::new(Duration::from_secs(60), true);
        for milliseconds in [100; 19].into_iter().chain([1000]) {
            timeouts.record(Duration::from_millis(milliseconds), 1);
        }
        [true, true, true, false].into_iter().for_each(|it| timeouts.count_circuit(it));
        let times = timeouts.summary(false);
        assert_eq!((times.samples, times.typical.as_millis()), (20, 600));
        assert_eq!(times.overdue_after.as_millis(), 1800);
        assert_eq!((times.overdue_rate, times.given_up_rate), (0.05, 0.25));
        assert!((times.tail_shape - 20.0 / 10f64.ln()).abs() < 1e-6);

        timeouts.reconfigure(Duration::from_secs(7), false);
        timeouts.forget();
        let times = timeouts.summary(true);
        assert_eq!((times.samples, times.overdue_after.as_secs(), times.tail_shape), (0, 7, 0.0));
        assert_eq!((timeouts.configured().as_secs(), timeouts.overdue_after(1)), (7, None));
    }

    #[test]
    fn a_short_configured_time_rises_on_a_slow_network_only_while_we_learn() {
        let after = |milliseconds, is_learning| {
            let timeouts = Timeouts::new(Duration::from_secs(5), is_learning);
            (0..3).for_each(|_| timeouts.record(Duration::from_millis(milliseconds), 1));
            timeouts.configured().as_secs()
        };
        assert_eq!([after(50, true), after(500, true), after(5000, true)], [5, 18, 60]);
        assert_eq!(after(500, false), 5);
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
