//! Finds the rate of requests that our link can drain, for introduction points to keep to
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html#EST_INTRO_DOS_EXT>).
//!
//! Requests have no flow control. When more come than the link carries they queue at a relay, grow
//! stale, and in the end the relay destroys the circuit. An introduction point with a limit refuses
//! the excess at once instead, and a refused client goes on to the next point.
//!
//! A limit refuses visitors as readily as a flood, so there is none until the link has proved too
//! narrow, and it rises again for as long as the link keeps up.
//!
//! The introduction points of both time periods are behind one link. So its speed is measured over
//! all of them, and the periods that are flooded split one total. A quiet period has no limit.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

/// One overflow may come of a stall, and one introduction point may be hostile. Two points that
/// each overflow twice within this time show a narrow link. Its speed is the best that it has shown
/// within the same time.
const MEMORY: Duration = Duration::from_secs(120);
/// The share of the link that requests may take. Visitors' circuits need the rest.
const SHARE: f64 = 0.7;
/// With fewer requests a second than this, a destroyed circuit says nothing about the link.
const LEAST_FLOOD: f64 = 100.0;
/// The lowest limit that we ask for, which is tor's default.
const LEAST_LIMIT: u32 = 25;
/// How many introduction points a service opens while its link is the limit. A stock client tries
/// each once.
const MOST_POINTS: usize = 12;
/// Hostile introduction points can fake overflows, so each may help to lower the limit only once in
/// this time.
const BETWEEN_VOTES: Duration = Duration::from_secs(10 * 60);
/// Introduction points refill their buckets at whole seconds, so rates are measured over whole
/// seconds too. It is also the time that the introduction points get to take up a new limit.
const REVIEW: Duration = Duration::from_secs(3);
/// An introduction point that passes on this share of its limit is taken to be refusing others.
const PRESSED: f64 = 0.9;
/// The factor by which a limit is raised for a trial.
const RAISE: f64 = 1.25;
/// The first and the longest pause before a higher limit is tried.
const FIRST_HOLD: Duration = Duration::from_secs(30);
const LONGEST_HOLD: Duration = Duration::from_secs(10 * 60);
/// How long the link counts as the limit after an introduction point was last pressed.
const LIMITING: Duration = Duration::from_secs(30);
/// How long the limit stays after that. Lifting it sooner would let a flood that comes and goes
/// make us draw paths for new introduction points again and again.
const LINGER: Duration = Duration::from_secs(10 * 60);
/// How long overflows justify a limit. A flood that pauses at each trial could otherwise keep a
/// mistaken one in place for ever.
const LIFETIME: Duration = Duration::from_secs(30 * 60);
/// A period whose introduction points pass on this share of the total is taken to be flooded.
const FLOODED: f64 = 0.2;

/// The number of a time period.
type PeriodId = u64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PointId {
    pub(super) period: PeriodId,
    pub(super) auth_key: [u8; 32],
}

pub(super) struct RateLimiter {
    /// The requests through all introduction points in each recent second that had any.
    seconds: VecDeque<(Instant, u32)>,
    /// The last overflow of each introduction point.
    overflows: HashMap<PointId, Overflow>,
    /// When each introduction point last helped to lower the limit.
    votes: HashMap<PointId, Instant>,
    limit: Option<Limit>,
}

struct Overflow {
    at: Instant,
    /// Whether the same introduction point had overflowed shortly before.
    is_repeated: bool,
}

struct Limit {
    /// The limit of each introduction point while only one period is flooded.
    per_point: u32,
    /// How many introduction points each limited period has.
    points: usize,
    /// The periods that are limited. None leaves, or a flood that moves between them would make us
    /// draw paths for new introduction points.
    periods: HashSet<PeriodId>,
    /// How many periods split the total.
    shares: u32,
    /// What the last overflow showed to be safe. A flood that pauses cannot push the limit below
    /// it.
    safe: u32,
    /// Whether `per_point` is a raise that the link has yet to carry.
    is_on_trial: bool,
    /// The requests through each introduction point since the last review, or `None` while a change
    /// settles.
    measured: Option<HashMap<PointId, u32>>,
    reviewed: Instant,
    hold: Duration,
    raise_at: Instant,
    last_pressed: Instant,
    expires: Instant,
}

impl RateLimiter {
    pub(super) fn new() -> Self {
        Self {
            seconds: VecDeque::new(),
            overflows: HashMap::new(),
            votes: HashMap::new(),
            limit: None,
        }
    }

    /// The requests a second that each introduction point of `period` should pass on at most.
    pub(super) fn limit(&self, period: PeriodId) -> Option<u32> {
        self.limit_of(period).map(Limit::split_per_point)
    }

    /// How many introduction points that limit is meant for.
    pub(super) fn points(&self, period: PeriodId) -> Option<usize> {
        self.limit_of(period).map(|limit| limit.points)
    }

    fn limit_of(&self, period: PeriodId) -> Option<&Limit> {
        self.limit.as_ref().filter(|limit| limit.periods.contains(&period))
    }

    /// The requests a second that all introduction points may pass on, if they have lately had to
    /// refuse more.
    pub(super) fn pressed_total(&self, now: Instant) -> Option<u32> {
        let limit = self.limit.as_ref().filter(|limit| now < limit.last_pressed + LIMITING)?;
        Some(limit.total())
    }

    /// When [`Self::review`] next has something to do.
    pub(super) fn next_review(&self) -> Option<Instant> {
        self.limit.as_ref().map(|limit| limit.reviewed + REVIEW)
    }

    pub(super) fn note_requests(&mut self, point: &PointId, count: u32, now: Instant) {
        match self.seconds.back_mut() {
            Some((second, total)) if now < *second + Duration::from_secs(1) => *total += count,
            _ => {
                while self.seconds.front().is_some_and(|(second, _)| *second + MEMORY <= now) {
                    self.seconds.pop_front();
                }
                self.seconds.push_back((now, count));
            }
        }
        if let Some(measured) = self.limit.as_mut().and_then(|limit| limit.measured.as_mut()) {
            *measured.entry(*point).or_default() += count;
        }
    }

    /// A relay has destroyed the flooded circuit of `point`. The service may have this many
    /// `points`.
    pub(super) fn note_overflow(
        &mut self,
        point: PointId,
        points: std::ops::RangeInclusive<usize>,
        now: Instant,
    ) {
        self.overflows.retain(|_, overflow| now < overflow.at + MEMORY);
        self.votes.retain(|_, at| now < *at + BETWEEN_VOTES);
        let is_settling = self.limit.as_ref().is_some_and(|limit| limit.measured.is_none());
        if is_settling || self.votes.contains_key(&point) {
            return;
        }
        let is_repeated = self.overflows.contains_key(&point);
        self.overflows.insert(point, Overflow { at: now, is_repeated });
        let repeated = self.overflows.iter().filter(|(_, overflow)| overflow.is_repeated);
        let voters: Vec<_> = repeated.map(|(point, _)| (*point, now)).collect();
        let speed = self.best_rate(now);
        if voters.len() < (*points.start()).clamp(1, 2) || speed < LEAST_FLOOD {
            return;
        }
        self.votes.extend(voters);
        let mut periods: HashSet<_> =
            self.overflows.drain().map(|(point, _)| point.period).collect();
        let shares = periods.len() as u32;
        let earlier = self.limit.take();
        periods.extend(earlier.iter().flat_map(|limit| &limit.periods));

        let total = (SHARE * speed) as u32;
        let most = (*points.end()).min(MOST_POINTS);
        let points = ((total / LEAST_LIMIT) as usize).min(most).max(*points.start());
        let lowered = earlier.map_or(u32::MAX, |limit| (SHARE * f64::from(limit.per_point)) as u32);
        let per_point = (total / points.max(1) as u32).min(lowered).max(LEAST_LIMIT);
        self.limit = Some(Limit {
            per_point,
            points,
            periods,
            shares,
            safe: per_point,
            is_on_trial: false,
            measured: None,
            reviewed: now,
            hold: FIRST_HOLD,
            raise_at: now + FIRST_HOLD,
            last_pressed: now,
            expires: now + LIFETIME,
        });
    }

    /// The most requests a second that have lately come for two seconds together. A single second
    /// may hold the backlog of the one before.
    fn best_rate(&self, now: Instant) -> f64 {
        let recent = || self.seconds.iter().filter(|(second, _)| now < *second + MEMORY);
        let pairs = recent().zip(recent().skip(1));
        f64::from(pairs.map(|(first, second)| first.1 + second.1).max().unwrap_or(0)) / 2.0
    }

    /// Raises a limit that the link drains, takes back one that it does not, and lifts one that is
    /// no longer needed.
    pub(super) fn review(&mut self, now: Instant) {
        self.limit.take_if(|limit| limit.expires <= now);
        let Some(limit) = self.limit.as_mut().filter(|limit| limit.reviewed + REVIEW <= now) else {
            return;
        };
        let elapsed = now - std::mem::replace(&mut limit.reviewed, now);
        let Some(measured) = limit.measured.replace(HashMap::new()) else { return };
        let full = PRESSED * f64::from(limit.split_per_point()) * elapsed.as_secs_f64();
        let is_pressed = measured.values().any(|&count| f64::from(count) >= full);
        let was_on_trial = std::mem::take(&mut limit.is_on_trial);
        let flooded = limit.flooded_periods(&measured, elapsed);
        let shares = flooded.len().max(1) as u32;
        limit.periods.extend(flooded);
        if shares > limit.shares {
            limit.last_pressed = now;
            limit.split(shares, now);
        } else if is_pressed {
            limit.last_pressed = now;
            if limit.raise_at <= now && shares < limit.shares {
                limit.split(shares, now);
            } else if limit.raise_at <= now {
                limit.change(RAISE);
                limit.is_on_trial = true;
            }
        } else if was_on_trial {
            // The step before may have been a little too much as well.
            limit.change(1.0 / (RAISE * RAISE));
            limit.hold = LONGEST_HOLD.min(2 * limit.hold);
            limit.raise_at = now + limit.hold;
        } else if limit.last_pressed + LINGER <= now {
            self.limit = None;
        }
    }
}

impl Limit {
    fn total(&self) -> u32 {
        self.per_point.saturating_mul(self.points as u32)
    }

    fn split_per_point(&self) -> u32 {
        self.per_point / self.shares
    }

    fn flooded_periods(
        &self,
        measured: &HashMap<PointId, u32>,
        elapsed: Duration,
    ) -> Vec<PeriodId> {
        let mut requests = HashMap::<PeriodId, f64>::new();
        for (point, &count) in measured {
            *requests.entry(point.period).or_default() += f64::from(count);
        }
        let least = FLOODED * f64::from(self.total()) * elapsed.as_secs_f64();
        requests.retain(|_, count| *count >= least);
        requests.into_keys().collect()
    }

    /// Splits the total anew. The pause keeps a flood that comes and goes from choosing how often
    /// the introduction points are told another limit.
    fn split(&mut self, shares: u32, now: Instant) {
        self.shares = shares;
        self.measured = None;
        self.raise_at = now + self.hold;
    }

    fn change(&mut self, factor: f64) {
        self.per_point = ((f64::from(self.per_point) * factor) as u32).max(self.safe);
        self.measured = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CURRENT: PeriodId = 0;
    const OTHER: PeriodId = 1;

    fn id(period: PeriodId, point: u8) -> PointId {
        PointId { period, auth_key: [point; 32] }
    }

    /// Introduction points under an even flood, behind a link that drains only so many requests a
    /// second.
    struct Scene {
        rate_limiter: RateLimiter,
        now: Instant,
    }

    impl Scene {
        fn new() -> Self {
            Self { rate_limiter: RateLimiter::new(), now: Instant::now() }
        }

        /// Returns the seconds in which the introduction points passed on more than the link
        /// drains.
        fn run(&mut self, seconds: u32, flood: u32, link: u32) -> u32 {
            self.run_both(seconds, [flood, 0], link)
        }

        /// The same, with the requests a second that each period gets.
        fn run_both(&mut self, seconds: u32, floods: [u32; 2], link: u32) -> u32 {
            let mut congested = 0;
            for _ in 0..seconds {
                let mut passed = Vec::new();
                for (period, flood) in [CURRENT, OTHER].into_iter().zip(floods) {
                    let points = self.rate_limiter.points(period).unwrap_or(3) as u32;
                    let limit = self.rate_limiter.limit(period).unwrap_or(u32::MAX);
                    let each = limit.min(flood / points);
                    passed.extend((0..points).map(|point| (id(period, point as u8), each)));
                }
                let total: u32 = passed.iter().map(|(_, count)| count).sum();
                congested += u32::from(total > link);
                for (point, count) in passed {
                    self.rate_limiter.note_requests(
                        &point,
                        count * link / total.max(link),
                        self.now,
                    );
                }
                self.now += Duration::from_secs(1);
                self.rate_limiter.review(self.now);
            }
            congested
        }

        /// Floods a link of 1,200 requests a second until a point of each period has overflowed
        /// twice.
        fn overflow_both(&mut self, floods: [u32; 2]) {
            for _ in 0..2 {
                self.run_both(5, floods, 1200);
                for period in [CURRENT, OTHER] {
                    self.rate_limiter.note_overflow(id(period, 0), 3..=20, self.now);
                }
            }
        }

        fn limits(&self) -> [Option<u32>; 2] {
            [CURRENT, OTHER].map(|period| self.rate_limiter.limit(period))
        }

        fn overflow(&mut self, point: u8) {
            self.rate_limiter.note_overflow(id(CURRENT, point), 3..=20, self.now);
        }

        fn overflow_twice(&mut self, points: &[u8], flood: u32, link: u32) {
            for _ in 0..2 {
                self.run(5, flood, link);
                points.iter().for_each(|&point| self.overflow(point));
            }
        }
    }

    #[test]
    fn a_stall_that_overflows_every_point_sets_no_limit_and_nor_does_a_quiet_points_failure() {
        let mut scene = Scene::new();
        scene.run(10, 5000, 100_000);
        (0..3).for_each(|point| scene.overflow(point));
        assert_eq!(scene.rate_limiter.limit(CURRENT), None);

        let mut scene = Scene::new();
        scene.overflow_twice(&[0, 1], 60, 100_000);
        assert_eq!(scene.rate_limiter.limit(CURRENT), None);
    }

    #[test]
    fn a_narrow_link_gets_a_limit_that_it_drains_and_more_points_until_the_flood_is_long_over() {
        let mut scene = Scene::new();
        scene.overflow_twice(&[0, 1], 2400, 1200);
        assert_eq!(
            (scene.rate_limiter.limit(CURRENT), scene.rate_limiter.points(CURRENT)),
            (Some(70), Some(12))
        );
        assert_eq!(scene.rate_limiter.pressed_total(scene.now), Some(840));

        let congested = scene.run(1000, 2400, 1200);
        assert!(congested <= 1000 / 15, "{congested} seconds");
        assert!(scene.rate_limiter.pressed_total(scene.now) >= Some(840));

        scene.run(60, 30, 1200);
        assert_eq!(
            (scene.rate_limiter.pressed_total(scene.now), scene.rate_limiter.points(CURRENT)),
            (None, Some(12))
        );
        scene.run(600, 30, 1200);
        assert_eq!(scene.rate_limiter.limit(CURRENT), None);
    }

    #[test]
    fn floods_at_both_periods_split_one_total() {
        let mut scene = Scene::new();
        scene.overflow_both([2400, 2400]);
        assert_eq!(scene.limits(), [Some(35), Some(35)]);
        assert_eq!(scene.rate_limiter.pressed_total(scene.now), Some(840));
        let congested = scene.run_both(1000, [2400, 2400], 1200);
        assert!(congested <= 1000 / 15, "{congested} seconds");
    }

    #[test]
    fn a_flood_at_the_other_period_does_not_make_the_link_seem_narrow_to_visitors() {
        let mut scene = Scene::new();
        scene.overflow_both([150, 2250]);
        assert_eq!(scene.limits(), [Some(35), Some(35)]);
        scene.run_both(36, [150, 2250], 1200);
        assert_eq!(scene.limits(), [Some(70), Some(70)]);
    }

    #[test]
    fn a_quiet_period_has_no_limit_until_the_flood_spreads_to_it() {
        let mut scene = Scene::new();
        scene.overflow_twice(&[0, 1], 2400, 1200);
        scene.run_both(12, [2400, 30], 1200);
        assert_eq!(scene.limits(), [Some(70), None]);
        assert_eq!(scene.run_both(20, [2400, 2400], 1200), 3);
        assert_eq!(scene.limits(), [Some(35), Some(35)]);
    }

    #[test]
    fn a_very_narrow_link_gets_fewer_points() {
        let mut scene = Scene::new();
        scene.overflow_twice(&[0, 1], 1000, 240);
        assert_eq!(
            (scene.rate_limiter.limit(CURRENT), scene.rate_limiter.points(CURRENT)),
            (Some(28), Some(6))
        );
    }

    #[test]
    fn one_point_cannot_set_a_limit_however_often_it_fakes_an_overflow() {
        let mut scene = Scene::new();
        (0..20).for_each(|_| scene.overflow_twice(&[0], 3000, 100_000));
        assert_eq!(scene.rate_limiter.limit(CURRENT), None);
    }

    #[test]
    fn a_flood_that_pauses_at_each_trial_cannot_keep_a_limit_for_ever() {
        let mut scene = Scene::new();
        scene.overflow_twice(&[0, 1], 120, 100_000);
        let mut seconds = 0;
        while let Some(limit) = &scene.rate_limiter.limit {
            assert!(seconds <= LIFETIME.as_secs());
            scene.run(1, if limit.is_on_trial { 0 } else { 3000 }, 100_000);
            seconds += 1;
        }
        assert_eq!(seconds, LIFETIME.as_secs());
    }

    #[test]
    fn two_hostile_points_that_fake_overflows_cannot_keep_the_limit_low_in_a_steady_flood() {
        let mut scene = Scene::new();
        scene.overflow_twice(&[0, 1], 120, 100_000);
        assert_eq!(scene.rate_limiter.limit(CURRENT), Some(28));
        for _ in 0..15 {
            scene.overflow_twice(&[0, 1], 3000, 100_000);
        }
        let total = scene.rate_limiter.pressed_total(scene.now);
        assert!(total >= Some(2000), "{total:?}");
    }
}
