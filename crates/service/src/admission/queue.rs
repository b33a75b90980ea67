//! Checked requests that wait for a rendezvous circuit, and the circuits being built.
//!
//! The lanes take turns. The work lane is ordered by effort, and then by age.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::inbox::Lane;

/// Its client has tried again by then.
const MAX_AGE: Duration = Duration::from_secs(15);
/// The circuits that may be under construction at once.
const SLOTS: usize = 1024;
/// When slots are short, a circuit that has taken this long gives way. Otherwise requests that
/// name a silent rendezvous point would hold them all. The slots then turn over 256 times a second.
const GRACE: Duration = Duration::from_secs(4);
/// While there is too little room, requests below the suggested effort get one launch in this many.
/// That leaves the CPU and the guard to open circuits, and spares the introduction points, which
/// wear out by the requests that are served.
const LOW_EFFORT_SHARE: u32 = 8;
/// How long after the last shortage they are held back. Junk raises the suggestion too, and is no
/// reason to keep anyone waiting.
const CONTENTION_MEMORY: Duration = Duration::from_secs(10);
/// A request that waits this long shows that its effort is not enough.
const OVERDUE: Duration = Duration::from_secs(1);
/// The rate by which demand is judged if none is set.
const USUAL_RATE: u32 = 250;

/// How fast rendezvous circuits are launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchRate {
    /// Circuits a second. 0 is no limit.
    pub per_second: u32,
    /// How many may go at once after a pause.
    pub burst: u32,
}

/// Names a circuit that is being built.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(u64);

/// What to do next.
#[derive(Debug, PartialEq)]
pub(super) enum Step<T> {
    /// Build this request's circuit, and give up on the other slot's.
    Launch(T, Slot, Option<Slot>),
    /// Nothing, until this time or until a request comes or a slot is released.
    Wait(Option<Instant>),
}

/// The lowest is served first.
type Rank = (Reverse<u32>, u64);

pub(super) struct Queue<T> {
    rate: LaunchRate,
    capacity: usize,
    lanes: [BTreeMap<Rank, (Instant, T)>; 2],
    last_served: Lane,
    /// Requests with less effort are being held back.
    threshold: u32,
    contended_until: Instant,
    next_low_effort: Instant,
    /// Numbers requests and slots, in the order of time.
    serial: u64,
    building: BTreeMap<Slot, Instant>,
    /// When the bucket of launches will be full again.
    full_at: Instant,
    tally: Tally,
}

/// What has happened since [`Queue::clearing_effort`] was last asked.
#[derive(Default)]
struct Tally {
    /// The work lane's arrivals, by effort.
    efforts: BTreeMap<u32, u32>,
    launched: [u32; 2],
    /// Whether a request waited for want of launches or slots.
    saturated: bool,
}

impl<T> Queue<T> {
    pub(super) fn new(rate: LaunchRate, now: Instant) -> Self {
        let servable = rate.per_second as usize * MAX_AGE.as_secs() as usize;
        Self {
            rate,
            capacity: servable.clamp(4096, 16_384),
            lanes: Default::default(),
            last_served: Lane::Work,
            threshold: 0,
            contended_until: now,
            next_low_effort: now,
            serial: 0,
            building: BTreeMap::new(),
            full_at: now,
            tally: Tally::default(),
        }
    }

    /// Adds a request. A full lane loses the oldest of its lowest effort, and nothing better.
    /// Returns whether it is the first in its lane: no other can change what [`Self::next`] says.
    pub(super) fn push(&mut self, lane: Lane, effort: u32, request: T, now: Instant) -> bool {
        if lane == Lane::Work {
            *self.tally.efforts.entry(effort).or_default() += 1;
        }
        self.serial += 1;
        let waiting = &mut self.lanes[lane as usize];
        waiting.insert((Reverse(effort), self.serial), (now, request));
        if waiting.len() > self.capacity
            && let Some((&(lowest, _), _)) = waiting.last_key_value()
            && let Some((&oldest, _)) = waiting.range((lowest, 0)..).next()
        {
            waiting.remove(&oldest);
        }
        waiting.first_key_value().is_some_and(|((_, serial), _)| *serial == self.serial)
    }

    pub(super) fn next(&mut self, suggested: u32, now: Instant) -> Step<T> {
        // What was held back must not all go when the threshold falls. A trickle would add up to
        // a burst, and raise the effort again.
        let threshold = if now < self.contended_until { suggested } else { 0 };
        let held_below = std::mem::replace(&mut self.threshold, threshold);
        if threshold < held_below {
            let work = &mut self.lanes[Lane::Work as usize];
            work.retain(|(effort, _), (since, _)| effort.0 >= held_below || now < *since + OVERDUE);
        }
        for waiting in &mut self.lanes {
            while let Some(best) = waiting.first_entry()
                && best.get().0 + MAX_AGE < now
            {
                best.remove();
            }
        }
        let order = match self.last_served {
            Lane::Work => [Lane::Pass, Lane::Work],
            Lane::Pass => [Lane::Work, Lane::Pass],
        };
        let best = self.lanes[Lane::Work as usize].first_key_value();
        let is_low = best.is_some_and(|((effort, _), _)| effort.0 < threshold);
        let held_until = Some(self.next_low_effort).filter(|&until| is_low && now < until);
        let ready = order.into_iter().find(|&lane| {
            !self.lanes[lane as usize].is_empty() && (lane == Lane::Pass || held_until.is_none())
        });
        let Some(lane) = ready else { return Step::Wait(held_until) };

        let slowest = self.building.first_key_value().filter(|_| self.building.len() >= SLOTS);
        let slowest = slowest.map(|(&slot, &since)| (slot, since + GRACE));
        let interval = Duration::from_secs(1).checked_div(self.rate.per_second).unwrap_or_default();
        let has_launch = self.full_at.checked_sub(interval * self.rate.burst.saturating_sub(1));
        let possible = has_launch.max(slowest.map(|slowest| slowest.1));
        if possible > Some(now) {
            self.tally.saturated = true;
            return Step::Wait(possible);
        }

        // Behind a hoard, the oldest pass is one whose holder has given up.
        let waiting = &mut self.lanes[lane as usize];
        let is_overdue = waiting.first_key_value().is_some_and(|(_, (at, _))| *at + OVERDUE <= now);
        let newest_first = lane == Lane::Pass && is_overdue;
        let next = if newest_first { waiting.pop_last() } else { waiting.pop_first() };
        let Some((_, (_, request))) = next else { return Step::Wait(None) };
        if lane == Lane::Work && is_low {
            let rate = if self.rate.per_second == 0 { USUAL_RATE } else { self.rate.per_second };
            self.next_low_effort = now + Duration::from_secs(1) * LOW_EFFORT_SHARE / rate;
        }
        let displaced = slowest.map(|slowest| slowest.0).inspect(|&slot| self.release(slot));
        self.serial += 1;
        self.building.insert(Slot(self.serial), now);
        self.full_at = self.full_at.max(now) + interval;
        self.last_served = lane;
        self.tally.launched[lane as usize] += 1;
        Step::Launch(request, Slot(self.serial), displaced)
    }

    /// The slot's circuit is built, or has failed.
    pub(super) fn release(&mut self, slot: Slot) {
        self.building.remove(&slot);
    }

    /// The highest effort that was not enough in the past second, if any. Ask once a second.
    pub(super) fn clearing_effort(&mut self, now: Instant) -> Option<u32> {
        let Tally { efforts, launched: [passes, work], saturated } =
            std::mem::take(&mut self.tally);
        let waiting = &mut self.lanes[Lane::Work as usize];
        waiting.retain(|_, (since, _)| now <= *since + MAX_AGE);
        let overdue = waiting.iter().find(|(_, (since, _))| *since + OVERDUE <= now);
        let overdue = overdue.filter(|_| saturated).map(|((effort, _), _)| effort.0);

        // Requests below the suggested effort wait whether or not there is room, so their queue
        // says nothing. What counts is whether they could all be served.
        let mut room = match self.rate.per_second {
            0 => USUAL_RATE.max(2 * work),
            rate => rate - passes.min(rate / 2),
        };
        let surplus = efforts.into_iter().rev().find(|&(_, count)| {
            let left = room.checked_sub(count);
            room = left.unwrap_or(0);
            left.is_none()
        });
        let not_enough = overdue.max(surplus.map(|(effort, _)| effort));
        not_enough.inspect(|_| self.contended_until = now + CONTENTION_MEMORY)
    }

    /// Whether nothing waits.
    pub(super) fn len(&self) -> usize {
        self.lanes.iter().map(BTreeMap::len).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lanes.iter().all(BTreeMap::is_empty)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TORS: LaunchRate = LaunchRate { per_second: 250, burst: 2500 };

    /// Launches all that may go now. Each circuit is built at once, unless it is to `hang`.
    fn drain(queue: &mut Queue<u32>, suggested: u32, now: Instant, hang: bool) -> Vec<u32> {
        let next = || match queue.next(suggested, now) {
            Step::Launch(request, slot, _) => {
                if !hang {
                    queue.release(slot);
                }
                Some(request)
            }
            Step::Wait(_) => None,
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn effort_goes_first_then_age_and_the_lanes_take_turns() {
        let now = Instant::now();
        let mut queue = Queue::new(TORS, now);
        for (name, effort) in [(1, 0), (2, 9), (3, 500), (4, 9)] {
            queue.push(Lane::Work, effort, name, now);
        }
        [11, 12].into_iter().for_each(|name| _ = queue.push(Lane::Pass, 0, name, now));
        assert_eq!(drain(&mut queue, 0, now, false), [11, 3, 12, 2, 4, 1]);
    }

    #[test]
    fn a_burst_goes_at_once_and_the_rest_at_the_rate_until_it_is_stale() {
        let start = Instant::now();
        let mut queue = Queue::new(LaunchRate { per_second: 10, burst: 30 }, start);
        (0..1000).for_each(|name| _ = queue.push(Lane::Work, 0, name, start));
        let after = |seconds| start + Duration::from_secs(seconds);
        let launched = [0, 1, 3, 16].map(|at| drain(&mut queue, 0, after(at), false).len());
        assert_eq!(launched, [30, 10, 20, 0]);
    }

    #[test]
    fn a_hoard_of_passes_gets_half_of_the_launches_and_so_does_any_effort() {
        let start = Instant::now();
        let mut queue = Queue::new(LaunchRate { burst: 250, ..TORS }, start);
        for _ in 0..20_000 {
            queue.push(Lane::Pass, 0, 1, start);
            queue.push(Lane::Work, 10_000, 0, start);
        }
        assert!(queue.lanes.iter().all(|lane| lane.len() == 4096));
        let launched = drain(&mut queue, 0, start, false);
        assert_eq!((launched.len(), launched.iter().sum()), (250, 125));
    }

    #[test]
    fn behind_a_hoard_the_newest_pass_goes_first() {
        let start = Instant::now();
        let mut queue = Queue::new(LaunchRate { per_second: 1, burst: 1 }, start);
        (0..100).for_each(|name| _ = queue.push(Lane::Pass, 0, name, start));
        assert_eq!(drain(&mut queue, 0, start, false), [0]);
        queue.push(Lane::Pass, 0, 777, start + OVERDUE);
        assert_eq!(drain(&mut queue, 0, start + OVERDUE, false), [777]);
    }

    #[test]
    fn low_effort_is_held_back_only_while_room_is_short() {
        let start = Instant::now();
        let mut queue = Queue::new(TORS, start);
        let mut launched = |count, at| {
            (0..count).for_each(|_| _ = queue.push(Lane::Work, 7, 0, at));
            queue.clearing_effort(at);
            let steps = (0..1000).map(|step| at + Duration::from_millis(step));
            steps.map(|now| drain(&mut queue, 8, now, false).len()).sum::<usize>()
        };
        assert_eq!([launched(200, start), launched(300, start + OVERDUE)], [200, 32]);
        assert_eq!(launched(200, start + OVERDUE + CONTENTION_MEMORY), 200);
    }

    #[test]
    fn a_hung_circuit_gives_way_when_slots_are_short() {
        let start = Instant::now();
        let mut queue = Queue::new(TORS, start);
        (0..2 * SLOTS).for_each(|_| _ = queue.push(Lane::Work, 8, 0, start));
        assert_eq!(drain(&mut queue, 8, start, true).len(), SLOTS);

        queue.push(Lane::Pass, 0, 1, start);
        assert_eq!(queue.next(8, start), Step::Wait(Some(start + GRACE)));
        let first = queue.building.keys().next().copied();
        assert!(matches!(queue.next(8, start + GRACE), Step::Launch(1, _, slot) if slot == first));
        assert_eq!(queue.building.len(), SLOTS);
    }
}
