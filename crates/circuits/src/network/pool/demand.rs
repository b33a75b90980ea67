//! How many spare circuits are wanted, and for how long
//! (<https://spec.torproject.org/path-spec/when-we-build.html>).
//!
//! A guard can count our circuits, so when nothing happens there are as many as tor keeps, for as
//! long as it keeps them. Only a burst of requests for onion circuits adds to that, for a few minutes.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// As in tor. It is also what a first visit takes: the directory, the rendezvous and the
/// introduction.
const FOR_ONIONS: usize = 3;
/// tor counts the introduction circuits that a service's start leaves unused as spares. So until
/// those close it has no more than this many that it can use.
const FOR_NEW_SERVICES: usize = 2;
/// The largest size of a pool.
pub(super) const MOST: usize = 32;
/// Circuits that are asked for within this time cannot count on each other's replacements.
const BURST: Duration = Duration::from_secs(1);
/// How soon the pool halves once bursts have become smaller.
pub(super) const HALF_LIFE: Duration = Duration::from_secs(60);

/// What a pool holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Circuits that can end at a rendezvous point, or take one more hop.
    Onion,
    /// A plain circuit to an exit.
    Exit,
    /// Pairs of conflux legs, each of which counts as one spare.
    Conflux,
}

pub(super) struct Demand {
    kind: Kind,
    /// The size while spares are wanted but few are asked for.
    pub(super) usual_size: usize,
    /// The requests of the last second.
    latest: VecDeque<Instant>,
    peak: Option<Peak>,
    /// Spares stay wanted for one to two times this long after the last sign that they may be.
    least_interest: Duration,
    /// How long spares stay wanted. It is drawn anew whenever they are wanted after a time without.
    interest: Duration,
    wanted_until: Option<Instant>,
    /// Spares are always wanted while a service is hosted.
    services: usize,
    /// When the introduction circuits that the latest service's start leaves unused will close.
    service_is_new_until: Option<Instant>,
}

/// The largest recent burst.
#[derive(Clone, Copy)]
struct Peak {
    requests: usize,
    at: Instant,
}

impl Demand {
    pub(super) fn new(kind: Kind, least_interest: Duration) -> Self {
        let usual_size = match kind {
            Kind::Onion => FOR_ONIONS,
            Kind::Exit => 1,
            // The consensus decides.
            Kind::Conflux => 0,
        };
        Self {
            kind,
            usual_size,
            latest: VecDeque::new(),
            peak: None,
            least_interest,
            interest: Duration::ZERO,
            wanted_until: None,
            services: 0,
            service_is_new_until: None,
        }
    }

    pub(super) fn set_least_interest(&mut self, least_interest: Duration) {
        if std::mem::replace(&mut self.least_interest, least_interest) != least_interest {
            self.draw_interest();
        }
    }

    fn draw_interest(&mut self) {
        self.interest = self.least_interest.mul_f64(rand::random_range(1.0..2.0));
    }

    pub(super) fn expect(&mut self, now: Instant) {
        if !self.is_wanted(now) {
            self.draw_interest();
        }
        self.wanted_until = Some(now + self.interest);
    }

    pub(super) fn note_request(&mut self, now: Instant) {
        self.expect(now);
        if self.kind != Kind::Onion {
            return;
        }
        self.latest.retain(|&at| now < at + BURST);
        if self.latest.len() == MOST {
            self.latest.pop_front();
        }
        self.latest.push_back(now);
        if self.latest.len() >= self.peak(now) {
            self.peak = Some(Peak { requests: self.latest.len(), at: now });
        }
    }

    /// Takes in that a service has started, or else that one has stopped.
    pub(super) fn note_hosting(&mut self, has_started: bool, now: Instant) {
        self.expect(now);
        if has_started {
            self.services += 1;
            self.service_is_new_until = Some(now + self.interest);
        } else {
            self.services -= 1;
        }
    }

    pub(super) fn is_hosting(&self) -> bool {
        self.services > 0
    }

    fn is_wanted(&self, now: Instant) -> bool {
        self.is_hosting() || Some(now) < self.wanted_until
    }

    pub(super) fn forget_requests(&mut self) {
        self.latest.clear();
        self.peak = None;
        self.wanted_until = None;
    }

    fn peak(&self, now: Instant) -> usize {
        let Some(Peak { requests, at }) = self.peak else { return 0 };
        let halvings = (now - at).div_duration_f32(HALF_LIFE) as u32;
        requests.checked_shr(halvings).unwrap_or(0)
    }

    /// When its size will grow by itself, if it will.
    pub(super) fn grows_at(&self, now: Instant) -> Option<Instant> {
        let grows = |&then: &Instant| now < then && self.idle_size(now) < self.idle_size(then);
        self.service_is_new_until.filter(grows)
    }

    /// The size that it would have without any burst.
    pub(super) fn idle_size(&self, now: Instant) -> usize {
        let has_new_service = self.is_hosting() && Some(now) < self.service_is_new_until;
        match self.kind {
            _ if !self.is_wanted(now) => 0,
            Kind::Onion if has_new_service => FOR_NEW_SERVICES,
            _ => self.usual_size,
        }
    }

    /// Whether spares are launched one at a time, as tor's are. For a minute or so after a request
    /// for an onion circuit they are not, since more requests are likely.
    pub(super) fn is_paced(&self, now: Instant) -> bool {
        self.kind != Kind::Conflux && self.peak(now) == 0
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
        let mut demand = Demand::new(Kind::Onion, HALF_LIFE * 30);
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
    fn spares_are_wanted_for_one_to_two_times_the_timeout_that_is_set() {
        let mut demand = Demand::new(Kind::Exit, HALF_LIFE * 30);
        let now = Instant::now();
        demand.expect(now);
        demand.set_least_interest(HALF_LIFE * 1000);
        demand.note_request(now);
        assert_eq!([999, 2000].map(|minutes| demand.size(now + HALF_LIFE * minutes)), [1, 0]);
    }

    #[test]
    fn a_pool_of_exit_circuits_never_grows_and_lasts_while_a_service_is_hosted() {
        let mut demand = Demand::new(Kind::Conflux, HALF_LIFE * 30);
        demand.usual_size = 3;
        let now = Instant::now();
        (0..100).for_each(|_| demand.note_request(now));
        assert_eq!([0, 29, 60].map(|minutes| demand.size(now + HALF_LIFE * minutes)), [3, 3, 0]);
        demand.note_hosting(true, now);
        assert_eq!(demand.size(now + HALF_LIFE * 6000), 3);
    }
}
