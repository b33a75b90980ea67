//! How many spare circuits are wanted, and for how long
//! (<https://spec.torproject.org/path-spec/when-we-build.html>).
//!
//! A guard can count our circuits, so when nothing happens there are as many as tor keeps, for as
//! long as it keeps them. Only a burst of requests adds to that, for a few minutes.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// As in tor. It is also what a first visit takes: the directory, the rendezvous and the
/// introduction.
const FOR_ONIONS: usize = 3;
/// tor keeps three pairs of exit circuits for conflux whenever it keeps any spares, and one plain
/// circuit more if it expects streams through exits.
const FOR_CONFLUX: usize = 6;
pub(super) const MOST: usize = 32;
/// Circuits that are asked for within this time cannot count on each other's replacements.
const BURST: Duration = Duration::from_secs(1);
/// How soon the pool halves once bursts have become smaller.
pub(super) const HALF_LIFE: Duration = Duration::from_secs(60);
/// How long spares are kept up after the last sign that one may be wanted.
const INTEREST_SECONDS: std::ops::Range<u64> = 1800..3600;

/// What a pool's circuits are for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Onion,
    Exit,
}

pub(super) struct Demand {
    kind: Kind,
    /// The requests of the last second.
    latest: VecDeque<Instant>,
    /// The largest recent burst, and when it was.
    peak: Option<(usize, Instant)>,
    /// Drawn anew whenever spares are wanted after a time without.
    interest: Duration,
    wanted_until: Option<Instant>,
    /// Until when streams through exits are expected.
    exits_until: Option<Instant>,
    /// Since when some service has been hosted.
    hosting_since: Option<Instant>,
    /// The introduction points of all services.
    points: usize,
}

impl Demand {
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            kind,
            latest: VecDeque::new(),
            peak: None,
            interest: Duration::ZERO,
            wanted_until: None,
            exits_until: None,
            hosting_since: None,
            points: 0,
        }
    }

    pub(super) fn expect(&mut self, now: Instant) {
        if self.idle_size(now) == 0 {
            self.interest = Duration::from_secs(rand::random_range(INTEREST_SECONDS));
        }
        self.wanted_until = Some(now + self.interest);
    }

    pub(super) fn note_request(&mut self, now: Instant) {
        self.expect(now);
        if self.kind == Kind::Exit {
            self.exits_until = self.wanted_until;
            return;
        }
        self.latest.retain(|&at| now < at + BURST);
        if self.latest.len() == MOST {
            self.latest.pop_front();
        }
        self.latest.push_back(now);
        if self.latest.len() >= self.peak(now) {
            self.peak = Some((self.latest.len(), now));
        }
    }

    /// Takes in that a service has gone from `before` introduction points to `after`.
    pub(super) fn change_points(&mut self, before: usize, after: usize, now: Instant) {
        self.expect(now);
        self.points = self.points + after - before;
        self.hosting_since = (self.points > 0).then(|| self.hosting_since.unwrap_or(now));
    }

    pub(super) fn is_hosting(&self) -> bool {
        self.hosting_since.is_some()
    }

    pub(super) fn forget_requests(&mut self) {
        self.latest.clear();
        self.peak = None;
        self.wanted_until = None;
    }

    fn peak(&self, now: Instant) -> usize {
        let Some((peak, at)) = self.peak else { return 0 };
        peak.checked_shr((now - at).div_duration_f32(HALF_LIFE) as u32).unwrap_or(0)
    }

    /// The size while spares are wanted but few are asked for.
    pub(super) fn least_size(&self) -> usize {
        match self.kind {
            Kind::Onion => FOR_ONIONS,
            Kind::Exit => FOR_CONFLUX + 1,
        }
    }

    /// tor opens a second set of introduction points for its second descriptor, where we list the
    /// same ones twice, so a service has a spare for each. At first tor also has one more, left over
    /// from the race for its points.
    pub(super) fn idle_size(&self, now: Instant) -> usize {
        match (self.kind, self.hosting_since) {
            (_, None) if self.wanted_until <= Some(now) => 0,
            (Kind::Exit, _) => FOR_CONFLUX + usize::from(Some(now) < self.exits_until),
            (Kind::Onion, None) => FOR_ONIONS,
            (Kind::Onion, Some(since)) => {
                MOST.min(FOR_ONIONS + self.points + usize::from(now < since + self.interest))
            }
        }
    }

    pub(super) fn size(&self, now: Instant) -> usize {
        self.idle_size(now).max(self.peak(now))
    }

    /// When a spare that is built now is closed: soon after it would no longer be replaced, but not
    /// together with the others.
    pub(super) fn draw_expiry(&self, now: Instant) -> Instant {
        let left = match self.wanted_until {
            _ if self.is_hosting() => self.interest,
            until => until.map_or(Duration::ZERO, |until| until - now),
        };
        now + Duration::from_secs(1) + left.mul_f64(rand::random_range(1.0..1.05))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_follows_bursts_up_to_the_cap_and_then_falls_to_nothing() {
        let mut demand = Demand::new(Kind::Onion);
        let start = Instant::now();
        assert_eq!(demand.size(start), 0);
        (0..100).for_each(|second| demand.note_request(start + BURST * second));
        let now = start + BURST * 100;
        assert_eq!(demand.size(now), FOR_ONIONS);
        (0..20).for_each(|_| demand.note_request(now));
        assert_eq!(demand.size(now), 20);
        (0..10_000).for_each(|_| demand.note_request(now));
        let sizes = [0, 1, 2, 4, 29, 60].map(|minutes| demand.size(now + HALF_LIFE * minutes));
        assert_eq!(sizes, [MOST, 16, 8, FOR_ONIONS, FOR_ONIONS, 0]);
    }

    #[test]
    fn exit_circuits_are_as_many_as_tors_for_a_client_and_for_a_service() {
        let mut demand = Demand::new(Kind::Exit);
        let now = Instant::now();
        (0..100).for_each(|_| demand.note_request(now));
        assert_eq!([0, 29, 60].map(|minutes| demand.size(now + HALF_LIFE * minutes)), [7, 7, 0]);
        demand.change_points(0, 3, now);
        assert_eq!([0, 60, 6000].map(|minutes| demand.size(now + HALF_LIFE * minutes)), [7, 6, 6]);
    }
}
