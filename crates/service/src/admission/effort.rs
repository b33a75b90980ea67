//! Chooses the effort that the descriptor suggests
//! (<https://spec.torproject.org/hspow-spec/common-protocol.html>).
//!
//! It follows the price of getting in: the highest effort that was not enough. Sums of effort,
//! which tor follows, can be driven up by a few requests.
//!
//! A calm service suggests none, although a standing effort would carry old descriptors through a
//! flood. Once tor 0.4.9 has sent a proof, a refusal from an introduction point leaves its stream
//! hanging, so every point that is ever lost would cost visitors.

use std::collections::VecDeque;

use tearless_proto::onion::MAX_EFFORT;

use crate::replay::MIN_EFFORT;

/// Pressure counts if it lasts for most of this many seconds.
const WINDOW: usize = 5;
/// The seconds without pressure before the effort starts to fall.
const HOLD: u32 = 10;
/// The least seconds between two publications. Each is sixteen circuits to directories.
const BEFORE_RAISING: u32 = 4;
const BEFORE_LOWERING: u32 = 20;
/// The pause is longer while our guards take few circuits, since visitors then lose those sixteen.
const BEFORE_RAISING_HELD_UP: u32 = 60;

/// How far demand exceeded what the service could launch, in one second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Pressure {
    /// The highest effort that was not enough.
    pub(super) not_enough: Option<u32>,
    /// Whether a request without a proof had less than an even chance.
    pub(super) needs_proof: bool,
    /// Whether our guards took only a few circuits, or none.
    pub(super) is_held_up: bool,
}

/// Is told each second's [`Pressure`], and suggests an effort.
pub(super) struct EffortController {
    last_seconds: VecDeque<Pressure>,
    /// The effort that would be suggested if publishing cost nothing.
    wanted: u32,
    suggested: u32,
    seconds_without_pressure: u32,
    seconds_since_change: u32,
}

impl EffortController {
    pub(super) fn new() -> Self {
        Self {
            last_seconds: [Pressure::default(); WINDOW].into(),
            wanted: 0,
            suggested: 0,
            seconds_without_pressure: 0,
            seconds_since_change: BEFORE_LOWERING,
        }
    }

    pub(super) fn suggested(&self) -> u32 {
        self.suggested
    }

    /// Whether a client with a descriptor that suggests no effort is shut out, while one with the
    /// current descriptor gets in.
    pub(super) fn has_outbid_calm_descriptors(&self) -> bool {
        let seconds = || self.last_seconds.iter();
        seconds().filter(|second| second.needs_proof).count() > WINDOW / 2
            && seconds().all(|second| second.not_enough < Some(self.suggested))
    }

    /// Whether more quiet seconds would change nothing.
    pub(super) fn is_at_rest(&self) -> bool {
        self.suggested == 0
            && self.seconds_since_change >= BEFORE_RAISING
            && self.last_seconds.iter().all(|second| second.not_enough.is_none())
    }

    /// Takes note of the past second.
    pub(super) fn tick(&mut self, pressure: Pressure) {
        // An outage hides a flood, and does not end it.
        if pressure.is_held_up {
            self.seconds_without_pressure = 0;
        }
        self.last_seconds.pop_front();
        self.last_seconds.push_back(pressure);
        self.revise_wanted();

        self.seconds_since_change = self.seconds_since_change.saturating_add(1);
        // A suggestion is half as much again as the price, so it is stale only once it is off by
        // a good part of that.
        let wanted = self.wanted;
        let suggested = self.suggested;
        let is_too_low = 4 * wanted > 5 * suggested || (wanted == MAX_EFFORT && suggested < wanted);
        let is_too_high = 5 * wanted < 4 * suggested;
        let before_raising = if pressure.is_held_up && suggested > 0 {
            BEFORE_RAISING_HELD_UP
        } else {
            BEFORE_RAISING
        };
        if (is_too_low && self.seconds_since_change >= before_raising)
            || (is_too_high && self.seconds_since_change >= BEFORE_LOWERING)
        {
            self.suggested = wanted;
            self.seconds_since_change = 0;
        }
    }

    fn revise_wanted(&mut self) {
        let mut sorted: [_; WINDOW] =
            std::array::from_fn(|index| self.last_seconds[index].not_enough);
        sorted.sort_unstable();
        let half_again = |effort: u32| effort.saturating_add(effort / 2);
        let needed = sorted[WINDOW / 2].map(|it| half_again(it).clamp(MIN_EFFORT, MAX_EFFORT));

        if let Some(needed) = needed.filter(|&needed| needed >= self.wanted) {
            // A few seconds of great effort must not set the price for everyone.
            self.wanted = needed.min(MIN_EFFORT.max(2 * self.wanted));
            self.seconds_without_pressure = 0;
        } else if self.seconds_without_pressure < HOLD {
            self.seconds_without_pressure += 1;
        } else {
            let lower = self.wanted - self.wanted.div_ceil(8);
            let lower = if lower < MIN_EFFORT { 0 } else { lower };
            self.wanted = lower.max(needed.unwrap_or(0));
        }
    }
}

#[cfg(test)]
mod attacks;
