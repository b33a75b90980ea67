//! Chooses the effort that the descriptor suggests. `docs/proof-of-work.md` gives the reasoning.
//!
//! It follows the price of getting in: the highest effort that was not enough. Sums of effort,
//! which tor follows, can be driven up by a few requests.

use std::collections::VecDeque;

use tearless_proto::onion::MAX_EFFORT;

/// The least effort above 0, which is also where tor's clients start when they try again.
pub(super) const FLOOR: u32 = 8;
/// Pressure counts if it lasts for most of this many seconds.
const WINDOW: usize = 5;
/// The seconds without pressure before the effort starts to fall.
const HOLD: u32 = 10;
/// The least seconds between two publications. Each is sixteen circuits to directories.
const BEFORE_RAISING: u32 = 4;
const BEFORE_LOWERING: u32 = 20;

/// Hears of each second, and suggests an effort.
pub(super) struct Controller {
    /// The effort that would have been enough in each of the last seconds.
    needed: VecDeque<u32>,
    wanted: u32,
    suggested: u32,
    seconds_without_pressure: u32,
    seconds_since_change: u32,
}

impl Controller {
    pub(super) fn new() -> Self {
        Self {
            needed: [0; WINDOW].into(),
            wanted: 0,
            suggested: 0,
            seconds_without_pressure: 0,
            seconds_since_change: BEFORE_LOWERING,
        }
    }

    pub(super) fn suggested(&self) -> u32 {
        self.suggested
    }

    /// Whether more quiet seconds would change nothing.
    pub(super) fn is_at_rest(&self) -> bool {
        self.suggested == 0
            && self.seconds_since_change >= BEFORE_RAISING
            && self.needed.iter().all(|&effort| effort == 0)
    }

    /// Takes the highest effort that was not enough in the past second.
    pub(super) fn tick(&mut self, not_enough: Option<u32>) {
        let outbid = |effort: u32| effort.saturating_add(effort / 2).clamp(FLOOR, MAX_EFFORT);
        self.needed.pop_front();
        self.needed.push_back(not_enough.map_or(0, outbid));
        let mut sorted: [u32; WINDOW] = std::array::from_fn(|index| self.needed[index]);
        sorted.sort_unstable();
        let sustained = sorted[WINDOW / 2];

        if sustained > 0 && sustained >= self.wanted {
            // A few seconds of great effort must not set the price for everyone.
            self.wanted = sustained.min(FLOOR.max(2 * self.wanted));
            self.seconds_without_pressure = 0;
        } else if self.seconds_without_pressure < HOLD {
            self.seconds_without_pressure += 1;
        } else {
            let lower = self.wanted - self.wanted.div_ceil(8);
            self.wanted = sustained.max(if lower < FLOOR { 0 } else { lower });
        }

        self.seconds_since_change = self.seconds_since_change.saturating_add(1);
        // A suggestion is half as much again as the price, so it is stale only once it is off by
        // a good part of that.
        let (wanted, suggested) = (self.wanted, self.suggested);
        let at_cap = wanted == MAX_EFFORT && suggested < wanted;
        if ((4 * wanted > 5 * suggested || at_cap) && self.seconds_since_change >= BEFORE_RAISING)
            || (5 * wanted < 4 * suggested && self.seconds_since_change >= BEFORE_LOWERING)
        {
            (self.suggested, self.seconds_since_change) = (wanted, 0);
        }
    }
}

#[cfg(test)]
mod attacks;
