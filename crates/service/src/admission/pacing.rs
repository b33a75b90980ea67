//! Keeps rendezvous circuits to the pace at which they complete.
//!
//! A configured rate knows nothing of the link. Launching faster than the link or the relays carry
//! only lengthens their queues, until no circuit is ready before its visitor has left. So the
//! circuits under construction are limited to a window, which grows while hops take their usual
//! time and shrinks when they take longer.
//!
//! A window learns only from circuits that complete, which on a slow network takes seconds. So a
//! crowd that comes after a quiet time may go beyond it, by a number of circuits that even a narrow
//! link soon carries.
//!
//! Only the hops that we choose count. A visitor names the last one, and could make it slow.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A circuit that has taken this long gives up its place, or stalled relays would fill the window.
pub(super) const GRACE: Duration = Duration::from_secs(4);
const MAX_WINDOW: f64 = 1024.0;
/// The most that one late circuit takes off its window. If all are late, the window halves in the
/// time that one circuit takes.
const MOST_SHRINKAGE: f64 = 0.5;
/// About how long it takes to accept that hops have become slower through no doing of ours.
const RELEARNING: Duration = Duration::from_secs(20);
/// What is left of an unused window after a second, so that no flood finds it wide open.
const IDLE_DECAY: f64 = 0.9;
/// The share of its burst that an unused window gets back in a second.
const BURST_REFILL: f64 = 1.0 / 32.0;

/// Each kind of request has a window of its own, so a flood that pays nothing takes no place from
/// those who pay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Payment {
    /// It has a pass or a proof, or the service is calm or takes no proofs.
    Paid,
    /// It has neither, in a flood.
    Unpaid,
}

/// Names a circuit that is being built. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(pub(super) u64);

/// How one window grows and shrinks.
struct Policy {
    /// The smallest window.
    least: f64,
    /// How many circuits may go beyond the window after a quiet time.
    burst: f64,
    /// The window while our guards are held up. Requests then wait in the queue, where the newest
    /// goes first, and not for a guard, which would take them when their visitors have left.
    held_up: usize,
    /// How much the window grows for each circuit that completes with no delay.
    growth: f64,
    /// How much longer than usual a hop may take, as a multiple of the usual time.
    tolerance: f64,
    /// The least such allowance, since very short times vary by a large factor.
    least_tolerance: Duration,
}

/// A crowd of real visitors is worth some delay, and the times of real relays vary widely.
const PAID: Policy = Policy {
    least: 24.0,
    // With the least window, these are 128 circuits, or two seconds of a 1 Mbit/s link.
    burst: 104.0,
    held_up: 5,
    growth: 0.5,
    tolerance: 1.5,
    least_tolerance: Duration::from_millis(100),
};
/// Requests that have paid nothing get the capacity that is spare, and must not be felt by the
/// others.
const UNPAID: Policy = Policy {
    least: 8.0,
    burst: 0.0,
    held_up: 1,
    growth: 0.125,
    tolerance: 0.2,
    least_tolerance: Duration::from_millis(5),
};

struct Window {
    policy: Policy,
    size: f64,
    /// What is left of the burst.
    burst: f64,
    /// Until when the circuits that went beyond the window may have left a queue behind them.
    queued_until: Option<Instant>,
    /// The circuits that hold a place, and since when.
    places: BTreeMap<Slot, Instant>,
}

pub(super) struct Pacing {
    /// Indexed by [`Payment`].
    windows: [Window; 2],
    usual: Option<UsualHopTime>,
    /// Whether our guards take only a few circuits a second, or none.
    pub(super) is_held_up: bool,
}

/// The time for a hop when we add no delay of our own.
#[derive(Clone, Copy)]
struct UsualHopTime {
    time: Duration,
    revised: Instant,
}

impl Window {
    fn new(policy: Policy) -> Self {
        let Policy { least, burst, .. } = policy;
        Self { size: least, burst, queued_until: None, policy, places: BTreeMap::new() }
    }

    fn is_full(&self) -> bool {
        self.places.len() >= self.size as usize
    }

    /// Whether its circuits are too few to delay any hop. A burst leaves a queue behind it.
    fn is_light(&self, now: Instant) -> bool {
        self.places.len() as f64 <= self.policy.least
            && self.queued_until.is_none_or(|until| until <= now)
    }

    /// A window that is mostly empty says nothing about whether a larger one would work.
    fn is_in_use(&self) -> bool {
        2.0 * self.places.len() as f64 >= self.size
    }

    fn resize(&mut self, size: f64) {
        self.size = size.clamp(self.policy.least, MAX_WINDOW);
    }
}

impl Pacing {
    pub(super) fn new() -> Self {
        Self { windows: [Window::new(PAID), Window::new(UNPAID)], usual: None, is_held_up: false }
    }

    /// `None` if there is a place now. Otherwise there is one by this time at the latest.
    pub(super) fn full_until(&mut self, payment: Payment, now: Instant) -> Option<Instant> {
        let window = &mut self.windows[payment as usize];
        while let Some(oldest) = window.places.first_entry()
            && *oldest.get() + GRACE <= now
        {
            oldest.remove();
            window.resize(window.size - MOST_SHRINKAGE);
        }
        let is_full = match self.is_held_up {
            true => window.places.len() >= window.policy.held_up,
            false => window.is_full() && window.burst < 1.0,
        };
        window.places.first_key_value().filter(|_| is_full).map(|(_, &since)| since + GRACE)
    }

    pub(super) fn occupy(&mut self, payment: Payment, slot: Slot, now: Instant) {
        let window = &mut self.windows[payment as usize];
        if window.is_full() {
            window.burst -= 1.0;
            // Only a whole burst counts for long, or a few requests now and then would keep us from
            // ever learning that the network is slower.
            let from = window.queued_until.map_or(now, |until| until.max(now));
            window.queued_until = Some(from + RELEARNING.div_f64(PAID.burst));
        }
        window.places.insert(slot, now);
    }

    /// Frees the place of a circuit that has failed.
    pub(super) fn release(&mut self, slot: Slot) {
        for window in &mut self.windows {
            window.places.remove(&slot);
        }
    }

    /// Frees the place of a circuit that has all the hops of our choosing, while the latest hops of
    /// all circuits are taking `hop_time`.
    pub(super) fn complete(&mut self, slot: Slot, hop_time: Option<Duration>, now: Instant) {
        if let Some(hop_time) = hop_time
            && let usual = self.revise_usual(hop_time, now)
            && let Some(window) = self.windows.iter_mut().find(|it| it.places.contains_key(&slot))
        {
            let policy = &window.policy;
            let allowed = usual.mul_f64(policy.tolerance).max(policy.least_tolerance);
            let slack = 1.0 - hop_time.saturating_sub(usual).div_duration_f64(allowed);
            if slack < 0.0 || window.is_in_use() {
                window.resize(window.size + (policy.growth * slack).max(-MOST_SHRINKAGE));
            }
        }
        self.release(slot);
    }

    /// Takes note of a second that has passed.
    pub(super) fn tick(&mut self) {
        for window in self.windows.iter_mut().filter(|window| !window.is_in_use()) {
            window.resize(window.size * IDLE_DECAY);
            let whole = window.policy.burst;
            window.burst = whole.min(window.burst + whole * BURST_REFILL);
        }
    }

    /// Whether more idle seconds would change nothing.
    pub(super) fn is_at_rest(&self) -> bool {
        self.windows.iter().all(|it| it.size <= it.policy.least && it.burst >= it.policy.burst)
    }

    /// The usual time falls at once. It rises only while we build too few circuits to be the cause,
    /// or a long flood would teach us that its own delay is usual.
    fn revise_usual(&mut self, hop_time: Duration, now: Instant) -> Duration {
        let UsualHopTime { time: mut usual, revised } =
            self.usual.unwrap_or(UsualHopTime { time: hop_time, revised: now });
        if hop_time < usual {
            usual = hop_time;
        } else if self.windows.iter().all(|window| window.is_light(now)) {
            let weight = (now - revised).div_duration_f64(RELEARNING).min(0.5);
            usual += (hop_time - usual).mul_f64(weight);
        }
        self.usual = Some(UsualHopTime { time: usual, revised: now });
        usual
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const HOP: Duration = Duration::from_millis(100);
    const STEP: Duration = Duration::from_millis(5);

    /// A link with endless demand behind it. Three hops take six times [`HOP`], and the link starts
    /// only so many circuits a second.
    struct Link {
        pacing: Pacing,
        now: Instant,
        free_at: Instant,
        /// When each circuit will be complete, and how long it waits for the link.
        building: VecDeque<(Instant, Slot, Duration)>,
        launched: u64,
    }

    impl Link {
        fn new() -> Self {
            let pacing = Pacing::new();
            let now = Instant::now();
            Self { pacing, now, free_at: now, building: VecDeque::new(), launched: 0 }
        }

        /// Returns the circuits completed in each second, and the longest wait for the link.
        fn run(&mut self, payment: Payment, seconds: u32, rate: u32, hop: Duration) -> (u32, u128) {
            let end = self.now + Duration::from_secs(seconds.into());
            let mut completed = 0;
            let mut longest = Duration::ZERO;
            while self.now < end {
                self.now += STEP;
                while let Some(&(_, slot, wait)) =
                    self.building.front().filter(|circuit| circuit.0 <= self.now)
                {
                    self.building.pop_front();
                    self.pacing.complete(slot, Some(hop + wait / 6), self.now);
                    completed += 1;
                    longest = longest.max(wait);
                }
                while self.pacing.full_until(payment, self.now).is_none() {
                    self.launched += 1;
                    self.pacing.occupy(payment, Slot(self.launched), self.now);
                    let wait = self.free_at.saturating_duration_since(self.now);
                    self.free_at = self.now + wait + Duration::from_secs(1) / rate;
                    self.building.push_back((self.now + wait + 6 * hop, Slot(self.launched), wait));
                }
            }
            (completed / seconds, longest.as_millis())
        }
    }

    #[test]
    fn any_link_is_filled_and_a_long_flood_does_not_lengthen_its_queue() {
        for rate in [25, 80, 250] {
            for (payment, most_delay) in [(Payment::Unpaid, 150), (Payment::Paid, 1000)] {
                let mut link = Link::new();
                link.run(payment, 900, rate, HOP);
                let (completed, delay) = link.run(payment, 60, rate, HOP);
                assert!(completed >= rate * 95 / 100, "{completed} of {rate}, {payment:?}");
                assert!(delay <= most_delay, "{delay} ms at {rate}, {payment:?}");
            }
        }
    }

    #[test]
    fn a_link_that_narrows_is_followed_down_and_a_slower_network_is_learnt() {
        let mut link = Link::new();
        link.run(Payment::Unpaid, 60, 400, HOP);
        link.run(Payment::Unpaid, 30, 40, HOP);
        assert!(link.run(Payment::Unpaid, 10, 40, HOP).1 <= 250);

        link.run(Payment::Unpaid, 120, 40, 2 * HOP);
        assert!(link.run(Payment::Unpaid, 10, 40, 2 * HOP).0 >= 38);
    }

    #[test]
    fn unpaid_circuits_take_no_place_from_paid_ones_and_stalled_ones_give_theirs_up() {
        let mut pacing = Pacing::new();
        let now = Instant::now();
        (0..8).for_each(|number| pacing.occupy(Payment::Unpaid, Slot(number), now));
        assert_eq!(pacing.full_until(Payment::Unpaid, now), Some(now + GRACE));
        assert_eq!(pacing.full_until(Payment::Paid, now), None);
        assert_eq!(pacing.full_until(Payment::Unpaid, now + GRACE), None);
    }

    #[test]
    fn while_the_guards_are_held_up_no_circuit_waits_until_its_visitor_has_left() {
        let mut link = Link::new();
        link.pacing.is_held_up = true;
        let (_, longest_wait) = link.run(Payment::Paid, 60, 4, HOP);
        assert!(longest_wait <= 1000 && link.launched >= 60 * 4, "{longest_wait} ms");
    }

    #[test]
    fn a_crowd_goes_beyond_the_window_once_and_again_only_after_a_quiet_time() {
        let mut pacing = Pacing::new();
        let now = Instant::now();
        let crowd = |pacing: &mut Pacing, busy_seconds| {
            let mut count = 0;
            while pacing.full_until(Payment::Paid, now).is_none() {
                pacing.occupy(Payment::Paid, Slot(count), now);
                count += 1;
            }
            (0..busy_seconds).for_each(|_| pacing.tick());
            (0..count).for_each(|number| pacing.release(Slot(number)));
            count
        };
        assert_eq!([crowd(&mut pacing, 60), crowd(&mut pacing, 0)], [128, 24]);
        (0..32).for_each(|_| pacing.tick());
        assert_eq!(crowd(&mut pacing, 0), 128);
    }

    #[test]
    fn small_crowds_now_and_then_do_not_keep_a_slower_network_from_being_learnt() {
        let mut pacing = Pacing::new();
        let mut now = Instant::now();
        pacing.revise_usual(HOP, now);
        for second in 0..120 {
            let crowd = if second % 15 == 0 { 25 } else { 1 };
            (0..crowd).for_each(|number| pacing.occupy(Payment::Paid, Slot(number), now));
            now += Duration::from_secs(1);
            (0..crowd).for_each(|number| pacing.complete(Slot(number), Some(3 * HOP), now));
            pacing.tick();
        }
        assert!(pacing.usual.unwrap().time > HOP * 5 / 2);
    }

    #[test]
    fn a_window_that_is_not_used_closes_again() {
        let mut link = Link::new();
        link.run(Payment::Paid, 10, 400, HOP);
        link.building.iter().for_each(|circuit| link.pacing.release(circuit.1));
        assert!(!link.pacing.is_at_rest());
        (0..40).for_each(|_| link.pacing.tick());
        assert!(link.pacing.is_at_rest());
    }
}
