//! Spare circuits of three hops, each ready to end at a rendezvous point or to take one more hop.
//!
//! As in tor, they are guard, vanguard and middle, so a circuit made from one has the path that it
//! would have had anyway.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tearless_dir::Purpose;
use tearless_proto::RelayIdentity;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::{Backoff, Circuit, Network, Role, lock};

/// What a first visit takes, for the directory, the rendezvous and the introduction, and one more.
const FEWEST: usize = 4;
const MOST: usize = 32;
/// Circuits that are asked for within this time cannot count on each other's replacements.
const BURST: Duration = Duration::from_secs(1);
/// How soon the pool halves once bursts have become smaller.
const HALF_LIFE: Duration = Duration::from_secs(5 * 60);
/// How long spares are kept up after the last sign that one may be wanted.
const INTEREST: Duration = Duration::from_secs(3600);
/// Spares age, because guards, vanguards and the consensus move on.
const LIFETIME_MINUTES: std::ops::RangeInclusive<u64> = 30..=60;

#[derive(Default)]
pub(crate) struct Pool {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Oldest first, each with its expiry.
    spares: VecDeque<(Circuit, Instant)>,
    demand: Demand,
    has_served: bool,
    /// Whether the spares that are being built must not be used.
    is_outdated: bool,
}

/// The largest recent burst of requests.
#[derive(Default)]
struct Demand {
    latest: VecDeque<Instant>,
    peak: Option<(usize, Instant)>,
    wanted_until: Option<Instant>,
}

impl Demand {
    fn note_request(&mut self, now: Instant) {
        self.latest.retain(|&at| now < at + BURST);
        if self.latest.len() == MOST {
            self.latest.pop_front();
        }
        self.latest.push_back(now);
        if self.latest.len() >= self.peak(now) {
            self.peak = Some((self.latest.len(), now));
        }
        self.wanted_until = Some(now + INTEREST);
    }

    fn peak(&self, now: Instant) -> usize {
        let Some((peak, at)) = self.peak else { return 0 };
        peak.checked_shr((now - at).div_duration_f32(HALF_LIFE) as u32).unwrap_or(0)
    }

    fn size(&self, now: Instant) -> usize {
        if Some(now) < self.wanted_until { self.peak(now).max(FEWEST) } else { 0 }
    }
}

impl Pool {
    pub(crate) fn expect_demand(&self) {
        lock(&self.state).demand.wanted_until = Some(Instant::now() + INTEREST);
        self.changed.notify_one();
    }

    /// A spare that can be extended to `next`. A relay will not extend to itself, nor to the one
    /// before it. Spares that are in the way are dropped: left to fill the pool, they would slow
    /// exactly those visits that name one of our vanguards.
    pub(crate) fn take(&self, next: Option<&RelayIdentity>) -> Option<Circuit> {
        let (state, now) = (&mut *lock(&self.state), Instant::now());
        state.demand.note_request(now);
        state.has_served = true;
        self.changed.notify_one();
        let is_in_the_way = |hop: &RelayIdentity| {
            next.is_some_and(|next| {
                hop.rsa == next.rsa || (next.ed25519.is_some() && hop.ed25519 == next.ed25519)
            })
        };
        let fits = |(spare, expires): &(Circuit, Instant)| {
            let mut beyond_guard = spare.path().iter().skip(1);
            now < *expires
                && !spare.is_lost()
                && !beyond_guard.any(|hop| is_in_the_way(hop.identity()))
        };
        std::iter::from_fn(|| state.spares.pop_front()).find(fits).map(|(spare, _)| spare)
    }

    /// Drops the spares, and those that are being built.
    pub(crate) fn start_afresh(&self) {
        let mut state = lock(&self.state);
        state.spares.clear();
        state.is_outdated = true;
        self.changed.notify_one();
    }

    fn put(&self, spare: Circuit) {
        let life = Duration::from_secs(60 * rand::random_range(LIFETIME_MINUTES));
        let mut state = lock(&self.state);
        if !state.is_outdated {
            state.spares.push_back((spare, Instant::now() + life));
        }
    }

    /// Builds spares as they are taken, close or age. Never returns.
    pub(crate) async fn keep_filled(&self, network: &Network) {
        // Whoever destroys our spares must not be able to make us draw paths without end.
        let new_backoff = || Backoff::new(Duration::from_millis(50), Duration::from_secs(30));
        let (mut backoff, mut resume) = (new_backoff(), Instant::now());
        let mut building = FuturesUnordered::new();
        loop {
            let now = Instant::now();
            let (spares, missing) = {
                let state = &mut *lock(&self.state);
                if std::mem::take(&mut state.is_outdated) {
                    building.clear();
                }
                if std::mem::take(&mut state.has_served) {
                    (backoff, resume) = (new_backoff(), now);
                }
                if state.spares.iter().any(|(spare, _)| spare.is_lost()) {
                    resume = now + backoff.pause();
                }
                state.spares.retain(|(spare, expires)| now < *expires && !spare.is_lost());
                (state.spares.clone(), state.demand.size(now).saturating_sub(state.spares.len()))
            };
            while resume <= now && building.len() < missing {
                building.push(network.circuit_for(Role::Spare, Purpose::Rendezvous));
            }
            let expiries = spares.iter().map(|(_, expires)| *expires);
            let due = expiries.chain((now < resume).then_some(resume)).min();
            let mut closings: FuturesUnordered<_> = spares
                .iter()
                .map(|(spare, _)| spare.unless_stranded(spare.closed().map(Err::<(), _>)))
                .collect();
            tokio::select! {
                Some(built) = building.next() => match built {
                    Ok(spare) => self.put(spare),
                    Err(_) => resume = Instant::now() + backoff.pause(),
                },
                Some(_) = closings.next() => {}
                () = timeout_at(due.unwrap_or(now + INTEREST), self.changed.notified()).map(drop) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_follows_bursts_up_to_the_cap_and_then_falls_to_nothing() {
        let (mut demand, start) = (Demand::default(), Instant::now());
        assert_eq!(demand.size(start), 0);
        (0..100).for_each(|second| demand.note_request(start + BURST * second));
        let now = start + BURST * 100;
        assert_eq!(demand.size(now), FEWEST);
        (0..20).for_each(|_| demand.note_request(now));
        assert_eq!(demand.size(now), 20);
        (0..10_000).for_each(|_| demand.note_request(now));
        let sizes = [0, 1, 2, 11, 12].map(|halvings| demand.size(now + HALF_LIFE * halvings));
        assert_eq!(sizes, [MOST, 16, 8, FEWEST, 0]);
    }
}
