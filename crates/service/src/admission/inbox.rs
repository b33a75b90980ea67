//! Holds the requests that nothing has checked yet, and decides which is checked next.
//!
//! Before the public-key work, a visitor's request looks like a flood's. So what cannot be checked
//! is dropped at random: by any order of arrival, a flood could time itself to win.

use std::time::Duration;

use rand::{Rng, RngExt};

/// The most requests in a lane. They are a tenth of a second of checking for one core, which rides
/// out the bursts in which cells come.
const CAPACITY: usize = 2048;
/// The most that one check counts for. Its thread may have been set aside in the middle.
const MAX_COST: Duration = Duration::from_millis(1);

/// The two kinds of request. When CPU time or launches are short, each kind is sure of half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// For requests that show a pass.
    Pass,
    /// For all others.
    Work,
}

/// A bounded pool of requests for each lane.
pub struct Inbox<T> {
    lanes: [Vec<T>; 2],
    /// How many nanoseconds more the pass lane has had than the work lane, while both had need.
    pass_lead: i64,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self { lanes: Default::default(), pass_lead: 0 }
    }
}

impl<T> Inbox<T> {
    /// Adds a request, and returns the one that is shed to make room.
    pub fn push(&mut self, lane: Lane, request: T, rng: &mut impl Rng) -> Option<T> {
        let pool = &mut self.lanes[lane as usize];
        pool.push(request);
        (pool.len() > CAPACITY).then(|| pool.swap_remove(rng.random_range(0..pool.len())))
    }

    pub(super) fn len(&self) -> usize {
        self.lanes.iter().map(Vec::len).sum()
    }

    /// A request to check, from the lane that has had less time.
    pub(super) fn take(&mut self, rng: &mut impl Rng) -> Option<(Lane, T)> {
        let order =
            if self.pass_lead <= 0 { [Lane::Pass, Lane::Work] } else { [Lane::Work, Lane::Pass] };
        let lane = order.into_iter().find(|&lane| !self.lanes[lane as usize].is_empty())?;
        let pool = &mut self.lanes[lane as usize];
        Some((lane, pool.swap_remove(rng.random_range(0..pool.len()))))
    }

    /// Counts the time that a check took. A lane earns no credit while it is empty.
    pub(super) fn charge(&mut self, lane: Lane, time: Duration) {
        let cost = time.min(MAX_COST).as_nanos() as i64;
        self.pass_lead += if lane == Lane::Pass { cost } else { -cost };
        let [passes, work] = &self.lanes;
        if work.is_empty() {
            self.pass_lead = self.pass_lead.min(1);
        }
        if passes.is_empty() {
            self.pass_lead = self.pass_lead.max(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    const COSTS: [Duration; 2] = [Duration::from_micros(120), Duration::from_micros(40)];

    /// Runs one core for a second while each lane gets this many requests a millisecond. Returns
    /// the time that each lane had, and what was checked.
    fn second(inbox: &mut Inbox<u32>, rates: [u32; 2]) -> ([Duration; 2], Vec<u32>) {
        let rng = &mut StdRng::seed_from_u64(1);
        let mut times = [Duration::ZERO; 2];
        let mut checked = Vec::new();
        let mut clock = Duration::ZERO;
        for millisecond in 1..=1000 {
            for lane in [Lane::Pass, Lane::Work] {
                (0..rates[lane as usize]).for_each(|place| _ = inbox.push(lane, place, rng));
            }
            assert!(inbox.len() <= 2 * CAPACITY);
            while clock < Duration::from_millis(millisecond)
                && let Some((lane, place)) = inbox.take(rng)
            {
                let cost = COSTS[lane as usize];
                inbox.charge(lane, cost);
                times[lane as usize] += cost;
                clock += cost;
                checked.push(place);
            }
            clock = clock.max(Duration::from_millis(millisecond));
        }
        (times, checked)
    }

    #[test]
    fn two_floods_share_the_time_evenly_whatever_went_before() {
        let mut inbox = Inbox::default();
        for alone in [[100, 0], [0, 100]] {
            second(&mut inbox, alone);
            let (times, _) = second(&mut inbox, [100, 250]);
            assert!(times.iter().all(|time| (495..=505).contains(&time.as_millis())), "{times:?}");
        }
    }

    #[test]
    fn a_flood_in_one_lane_costs_the_other_nothing_and_gets_what_is_left() {
        let (times, _) = second(&mut Inbox::default(), [2, 250]);
        assert_eq!((times[0], times[1].as_millis()), (COSTS[0] * 2000, 760));
        let (times, _) = second(&mut Inbox::default(), [250, 5]);
        assert_eq!(times[1], COSTS[1] * 5000);
    }

    #[test]
    fn no_place_in_a_burst_is_better_than_another() {
        let (_, checked) = second(&mut Inbox::default(), [0, 250]);
        let first_half = checked.iter().filter(|&&place| place < 125).count();
        assert!((47..=53).contains(&(100 * first_half / checked.len())));
    }
}
