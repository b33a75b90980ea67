//! Chooses the effort that the descriptor suggests. `docs/proof-of-work.md` gives the reasoning.
//!
//! It follows the price of getting in: the highest effort that was not enough. Sums of effort,
//! which tor follows, can be driven up by a few requests.

use std::collections::VecDeque;

use tearless_proto::onion::{MAX_EFFORT, STANDING_EFFORT};

/// The least suggestion under load.
const FIRST_RAISE: u32 = 2 * STANDING_EFFORT;
/// Pressure counts if it lasts for most of this many seconds.
const WINDOW: usize = 5;
/// The seconds without pressure before the effort starts to fall.
const HOLD: u32 = 10;
/// The least seconds between two publications. Each is sixteen circuits to directories.
const BEFORE_RAISING: u32 = 4;
const BEFORE_LOWERING: u32 = 20;

/// Hears of each second, and suggests an effort.
pub(super) struct Controller {
    /// The highest effort that was not enough in each of the last seconds.
    not_enough: VecDeque<Option<u32>>,
    wanted: u32,
    suggested: u32,
    seconds_without_pressure: u32,
    seconds_since_change: u32,
}

impl Controller {
    pub(super) fn new() -> Self {
        Self {
            not_enough: [None; WINDOW].into(),
            wanted: STANDING_EFFORT,
            suggested: STANDING_EFFORT,
            seconds_without_pressure: 0,
            seconds_since_change: BEFORE_LOWERING,
        }
    }

    pub(super) fn suggested(&self) -> u32 {
        self.suggested
    }

    /// The effort that has not been enough in any of the last seconds, once the suggestion is enough.
    /// Visitors whose descriptor suggests no more than this need a new one.
    pub(super) fn outbid(&self) -> Option<u32> {
        let is_settled = self.not_enough.iter().all(|&effort| effort < Some(self.suggested));
        self.not_enough.iter().copied().min().flatten().filter(|_| is_settled)
    }

    /// Whether more quiet seconds would change nothing.
    pub(super) fn is_at_rest(&self) -> bool {
        self.suggested == STANDING_EFFORT
            && self.seconds_since_change >= BEFORE_RAISING
            && self.not_enough.iter().all(Option::is_none)
    }

    /// Takes the highest effort that was not enough in the past second.
    pub(super) fn tick(&mut self, not_enough: Option<u32>) {
        self.not_enough.pop_front();
        self.not_enough.push_back(not_enough);
        self.revise_wanted();

        self.seconds_since_change = self.seconds_since_change.saturating_add(1);
        // A suggestion is half as much again as the price, so it is stale only once it is off by
        // a good part of that.
        let Self { wanted, suggested, .. } = *self;
        let is_too_low = 4 * wanted > 5 * suggested || (wanted == MAX_EFFORT && suggested < wanted);
        let is_too_high = 5 * wanted < 4 * suggested;
        if (is_too_low && self.seconds_since_change >= BEFORE_RAISING)
            || (is_too_high && self.seconds_since_change >= BEFORE_LOWERING)
        {
            self.suggested = wanted;
            self.seconds_since_change = 0;
        }
    }

    fn revise_wanted(&mut self) {
        let mut sorted: [_; WINDOW] = std::array::from_fn(|index| self.not_enough[index]);
        sorted.sort_unstable();
        let half_again = |effort: u32| effort.saturating_add(effort / 2);
        let needed = sorted[WINDOW / 2].map(|it| half_again(it).clamp(FIRST_RAISE, MAX_EFFORT));

        if let Some(needed) = needed.filter(|&needed| needed >= self.wanted) {
            // A few seconds of great effort must not set the price for everyone.
            self.wanted = needed.min(2 * self.wanted);
            self.seconds_without_pressure = 0;
        } else if self.seconds_without_pressure < HOLD {
            self.seconds_without_pressure += 1;
        } else {
            let lower = self.wanted - self.wanted.div_ceil(8);
            let lower = if lower < FIRST_RAISE { STANDING_EFFORT } else { lower };
            self.wanted = lower.max(needed.unwrap_or(0));
        }
    }
}

#[cfg(test)]
mod attacks;
