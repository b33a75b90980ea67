//! Holds the checked requests that wait for a rendezvous circuit, and decides which goes next
//! (<https://spec.torproject.org/hspow-spec/common-protocol.html>).
//!
//! The lanes take turns, and the work lane is ordered by effort. No launch is held back while a
//! request waits. Among equals the oldest goes first, until a backlog forms. Then the newest does,
//! because a real client waits only a few seconds, and in order of arrival none would be in time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::effort::Pressure;
use super::inbox::Lane;
use super::pacing::{GRACE, Pacing, Payment, Slot};

/// A request that waits this long shows that there is a backlog, and that its effort is not enough.
const OVERDUE: Duration = Duration::from_secs(1);
/// After this long a client that has learnt the network's times has given up, and tried again.
const LATE: Duration = Duration::from_secs(6);
/// A late proof ranks below every proof that counts. It stays above requests with none, since a tor
/// that has just been installed waits for three minutes and never tries again.
const LATE_EFFORT: u32 = 1;
/// The longest that a request waits.
pub(crate) const MAX_AGE: Duration = Duration::from_secs(30);
/// With this many in the work lane there is a flood, though no effort may be suggested yet.
const FLOODED: usize = 128;
/// A lane has room for this many seconds of launches.
const CAPACITY_SECONDS: usize = 15;
/// The circuits that may be under construction at once. When they are short, one that has had its
/// grace gives way. Otherwise requests that name a silent rendezvous point would hold them all.
const SLOTS: usize = 1024;

/// How fast rendezvous circuits are launched at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchRate {
    /// Circuits a second. 0 is no limit.
    pub per_second: u32,
    /// How many may go at once after a pause.
    pub burst: u32,
}

/// These are tor's defaults.
impl Default for LaunchRate {
    fn default() -> Self {
        Self { per_second: 250, burst: 2500 }
    }
}

/// What to do next.
#[derive(Debug, PartialEq)]
pub(super) enum Step<T> {
    /// Build this request's circuit, and give up on the `displaced` one.
    Launch { request: T, payment: Payment, slot: Slot, displaced: Option<Slot> },
    /// Nothing, until this time or until a request comes or a circuit gets further.
    Wait(Option<Instant>),
}

/// The best kind of request that has waited too long.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Overdue {
    #[default]
    None,
    /// One with neither a proof nor a pass.
    Unpaid,
    /// One with either.
    Paid,
}

/// The highest effort comes first, and then the earliest arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    effort: Reverse<u32>,
    serial: u64,
}

impl Rank {
    fn new(effort: u32, serial: u64) -> Self {
        Self { effort: Reverse(effort), serial }
    }

    fn effort(self) -> u32 {
        self.effort.0
    }
}

struct Waiting<T> {
    since: Instant,
    request: T,
}

pub(super) struct Queue<T> {
    /// `None` if the service asks for no proofs, and has no rate.
    rate: Option<LaunchRate>,
    capacity: usize,
    lanes: [BTreeMap<Rank, Waiting<T>>; 2],
    last_served: Lane,
    /// Numbers requests and slots, in the order of time.
    serial: u64,
    building: BTreeMap<Slot, Instant>,
    pub(super) pacing: Pacing,
    /// When the bucket of launches will be full again.
    full_at: Instant,
    /// The highest effort that was pushed out of the work lane since the last review.
    pushed_out: Option<u32>,
    /// The work lane's arrivals since the last review, by effort.
    arrivals: BTreeMap<u32, u32>,
    /// How many without a proof were launched since then.
    launched_without_proof: u32,
    /// For each lane, the requests that were dropped and have not been counted yet.
    dropped: [u64; 2],
}

impl<T> Queue<T> {
    pub(super) fn new(rate: Option<LaunchRate>, now: Instant) -> Self {
        let servable = rate.map_or(0, |rate| rate.per_second as usize * CAPACITY_SECONDS);
        Self {
            rate,
            capacity: servable.clamp(4096, 16_384),
            lanes: Default::default(),
            last_served: Lane::Work,
            serial: 0,
            building: BTreeMap::new(),
            pacing: Pacing::new(),
            full_at: now,
            pushed_out: None,
            arrivals: BTreeMap::new(),
            launched_without_proof: 0,
            dropped: [0; 2],
        }
    }

    /// Adds a request. A full lane loses the oldest of its lowest effort, and nothing better.
    /// Returns whether it is the first in its lane: no other can end a [`Step::Wait`].
    pub(super) fn push(&mut self, lane: Lane, effort: u32, request: T, now: Instant) -> bool {
        if lane == Lane::Work {
            *self.arrivals.entry(effort).or_default() += 1;
        }
        self.serial += 1;
        let waiting = &mut self.lanes[lane as usize];
        waiting.insert(Rank::new(effort, self.serial), Waiting { since: now, request });
        if waiting.len() > self.capacity
            && let Some((&last, _)) = waiting.last_key_value()
            && let Some((&oldest, _)) = waiting.range(Rank::new(last.effort(), 0)..).next()
        {
            let was_in_time = waiting.remove(&oldest).is_some_and(|it| now < it.since + LATE);
            self.dropped[lane as usize] += 1;
            if lane == Lane::Work && was_in_time {
                self.pushed_out = self.pushed_out.max(Some(oldest.effort()));
            }
        }
        waiting.first_key_value().is_some_and(|(first, _)| first.serial == self.serial)
    }

    /// Takes the request whose turn it is, while the descriptor has this `suggested` effort.
    pub(super) fn next(&mut self, suggested: u32, now: Instant) -> Step<T> {
        // While the service is calm, no honest visitor brings a proof.
        let is_flooded = suggested > 0 || self.lanes[Lane::Work as usize].len() >= FLOODED;
        let expects_proof = self.rate.is_some() && is_flooded;
        let mut retry_at: Option<Instant> = None;
        for lane in self.order_of_lanes(now) {
            let Some((rank, _)) = self.head(lane, now) else { continue };
            let is_unpaid = expects_proof && lane == Lane::Work && rank.effort() == 0;
            let payment = if is_unpaid { Payment::Unpaid } else { Payment::Paid };
            match self.pacing.full_until(payment, now).max(self.limited_until(now)) {
                Some(until) => retry_at = Some(retry_at.map_or(until, |other| other.min(until))),
                None => return self.launch(lane, rank, payment, now),
            }
        }
        Step::Wait(retry_at)
    }

    /// The lanes take turns, but passes whose holders have left go after all work.
    fn order_of_lanes(&self, now: Instant) -> [Lane; 2] {
        let passes_are_late =
            self.head(Lane::Pass, now).is_some_and(|(_, since)| since + LATE <= now);
        if self.last_served == Lane::Pass || passes_are_late {
            [Lane::Work, Lane::Pass]
        } else {
            [Lane::Pass, Lane::Work]
        }
    }

    /// The request that `lane` would serve now, and when it came.
    fn head(&self, lane: Lane, now: Instant) -> Option<(Rank, Instant)> {
        let waiting = &self.lanes[lane as usize];
        let (first, oldest) = waiting.first_key_value()?;
        let mut equals = waiting.range(..=Rank::new(first.effort(), u64::MAX));
        let head = if oldest.since + OVERDUE <= now { equals.next_back() } else { equals.next() };
        head.map(|(&rank, waiting)| (rank, waiting.since))
    }

    /// Until when the configured rate, or the want of a slot, allows no launch.
    fn limited_until(&self, now: Instant) -> Option<Instant> {
        let burst = self.rate.map_or(0, |rate| rate.burst);
        let has_launch = self.full_at.checked_sub(self.interval() * burst.saturating_sub(1));
        let has_slot = self.slowest().map(|(_, since)| since + GRACE);
        has_launch.max(has_slot).filter(|&until| now < until)
    }

    /// Puts one launch back into the bucket.
    pub(super) fn refund(&mut self) {
        self.full_at = self.full_at.checked_sub(self.interval()).unwrap_or(self.full_at);
    }

    fn interval(&self) -> Duration {
        let per_second = self.rate.map_or(0, |rate| rate.per_second);
        Duration::from_secs(1).checked_div(per_second).unwrap_or_default()
    }

    /// The circuit that has to give way to the next, if every slot is taken.
    fn slowest(&self) -> Option<(Slot, Instant)> {
        let oldest = self.building.first_key_value().filter(|_| self.building.len() >= SLOTS);
        oldest.map(|(&slot, &since)| (slot, since))
    }

    fn launch(&mut self, lane: Lane, rank: Rank, payment: Payment, now: Instant) -> Step<T> {
        let Some(Waiting { request, .. }) = self.lanes[lane as usize].remove(&rank) else {
            return Step::Wait(None);
        };
        let displaced = self.slowest().map(|(slot, _)| slot);
        if let Some(slot) = displaced {
            self.release(slot);
        }
        self.serial += 1;
        let slot = Slot(self.serial);
        self.building.insert(slot, now);
        self.pacing.occupy(payment, slot, now);
        self.full_at = self.full_at.max(now) + self.interval();
        self.last_served = lane;
        self.launched_without_proof += u32::from(lane == Lane::Work && rank.effort() == 0);
        Step::Launch { request, payment, slot, displaced }
    }

    /// The slot's circuit is built, or has failed.
    pub(super) fn release(&mut self, slot: Slot) {
        self.building.remove(&slot);
        self.pacing.release(slot);
    }

    /// Ages the requests, and reports the pressure of the past second. Call it once a second.
    pub(super) fn review(&mut self, now: Instant) -> Pressure {
        self.pacing.tick();
        for (waiting, dropped) in self.lanes.iter_mut().zip(&mut self.dropped) {
            let before = waiting.len();
            waiting.retain(|_, it| now < it.since + MAX_AGE);
            *dropped += (before - waiting.len()) as u64;
        }
        let work = &mut self.lanes[Lane::Work as usize];
        let is_late = |waiting: &Waiting<T>| waiting.since + LATE <= now;
        let with_proof = ..Rank::new(LATE_EFFORT, 0);
        let late: Vec<_> = work.extract_if(with_proof, |_, waiting| is_late(waiting)).collect();
        for (rank, waiting) in late {
            work.insert(Rank::new(LATE_EFFORT, rank.serial), waiting);
        }

        let overdue = work.iter().find(|(_, it)| it.since + OVERDUE <= now && !is_late(it));
        let overdue = overdue.map(|(rank, _)| rank.effort());
        let without_proof = self.arrivals.get(&0).copied().unwrap_or(0);
        let were_most_left = 2 * std::mem::take(&mut self.launched_without_proof) < without_proof;
        let not_enough = overdue.max(self.pushed_out.take()).max(self.take_surplus());
        let needs_proof = not_enough.is_some_and(|effort| effort > 0 || were_most_left);
        Pressure { not_enough, needs_proof, is_held_up: self.pacing.is_held_up }
    }

    /// The best of the last second's arrivals that is beyond the rate. The burst may still have
    /// served it, so this warns before anyone has to wait.
    fn take_surplus(&mut self) -> Option<u32> {
        let arrivals = std::mem::take(&mut self.arrivals);
        let rate = self.rate.map(|rate| rate.per_second).filter(|&rate| rate > 0)?;
        let mut total = 0;
        arrivals.into_iter().rev().find_map(|(effort, count)| {
            total += count;
            (total > rate).then_some(effort)
        })
    }

    /// For each lane, the requests that were dropped since the last call.
    pub(super) fn take_dropped(&mut self) -> [u64; 2] {
        std::mem::take(&mut self.dropped)
    }

    pub(super) fn overdue(&self, now: Instant) -> Overdue {
        let best_overdue = |lane: Lane| {
            let mut waiting = self.lanes[lane as usize].iter();
            waiting.find(|(_, it)| it.since + OVERDUE <= now).map(|(rank, _)| rank.effort())
        };
        match (best_overdue(Lane::Pass), best_overdue(Lane::Work)) {
            (None, None) => Overdue::None,
            (None, Some(0)) => Overdue::Unpaid,
            _ => Overdue::Paid,
        }
    }

    pub(super) fn rate(&self) -> Option<LaunchRate> {
        self.rate
    }

    /// The requests that wait.
    pub(super) fn len(&self) -> usize {
        self.lanes.iter().map(BTreeMap::len).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lanes.iter().all(BTreeMap::is_empty)
    }
}

#[cfg(test)]
mod tests;
