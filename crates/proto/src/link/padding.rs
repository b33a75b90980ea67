//! Link padding, which keeps routers' flow records from showing when a link was idle
//! (<https://spec.torproject.org/padding-spec/connection-level-padding.html>).

use std::time::Duration;

use rand::{Rng, RngExt};

use crate::Params;
use crate::cell::{Cell, LinkCommand};

/// The version and command of a PADDING_NEGOTIATE cell that turns padding off.
const STOP: [u8; 2] = [0, 1];

/// How much padding the user wants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PaddingLevel {
    /// Both ends pad.
    #[default]
    Normal,
    /// Only we pad, and less often.
    Reduced,
    /// Neither end pads.
    Off,
}

/// When a link pads, and how long it is kept without circuits.
#[derive(Clone, Copy, Debug)]
pub struct Padding {
    level: PaddingLevel,
    low_ms: u32,
    high_ms: u32,
}

impl Padding {
    /// The schedule that the consensus sets for `level`.
    pub fn new(level: PaddingLevel, params: &Params) -> Self {
        let range = |(low_name, low), (high_name, high)| {
            let low = params.get(low_name, low, 0..=60_000);
            (low, params.get(high_name, high, low..=60_000))
        };
        let (low_ms, high_ms) = match level {
            PaddingLevel::Normal => range(("nf_ito_low", 1500), ("nf_ito_high", 9500)),
            PaddingLevel::Reduced => {
                range(("nf_ito_low_reduced", 9000), ("nf_ito_high_reduced", 14_000))
            }
            PaddingLevel::Off => (0, 0),
        };
        Self { level, low_ms, high_ms }
    }

    /// The cell that asks the relay not to pad, if it is wanted and link `version` has it.
    pub fn negotiation(&self, version: u16) -> Option<Cell> {
        (self.level != PaddingLevel::Normal && version >= 5)
            .then(|| Cell::new(LinkCommand::PADDING_NEGOTIATE, &STOP))
    }

    /// Whether the body of a client's PADDING_NEGOTIATE asks us not to pad.
    pub fn is_declined_by(negotiation: &[u8]) -> bool {
        negotiation.starts_with(&STOP)
    }

    /// How long the link may now be silent before a padding cell, if it pads at all.
    pub fn next_silence(&self, rng: &mut impl Rng) -> Option<Duration> {
        // Each end takes the larger of two draws, so that the earlier of their two timers is about
        // uniformly distributed.
        let mut draw = || rng.random_range(self.low_ms..=self.high_ms);
        (self.high_ms > 0).then(|| Duration::from_millis(draw().max(draw()).into()))
    }

    /// How long to keep a link after its last circuit.
    pub fn linger(&self, rng: &mut impl Rng) -> Duration {
        let seconds = rng.random_range(180..270);
        Duration::from_secs(if self.level == PaddingLevel::Reduced { seconds / 2 } else { seconds })
    }
}
