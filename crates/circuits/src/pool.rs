//! Spare circuits of three hops, each ready to end at a rendezvous point or to take one more hop.
//!
//! As in tor, they are guard, vanguard and middle, so a circuit made from one has the path that it
//! would have had anyway.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_channel::{Circuit, Error, Role};
use tearless_dir::Purpose;
use tearless_host::{Backoff, lock};
use tearless_proto::RelayIdentity;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::network::MAX_PATHS;
use crate::{Network, Race};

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
    /// Oldest first.
    spares: VecDeque<Spare>,
    demand: Demand,
    has_served: bool,
    /// The spares that were taken and are not being replaced yet.
    taken: usize,
    /// Whether the spares that are being built must not be used.
    is_outdated: bool,
}

struct Spare {
    circuit: Circuit,
    expires: Instant,
    /// Dropping it ends the watch for the circuit's loss, which would keep that open.
    _watched: oneshot::Sender<()>,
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
        let fits = |Spare { circuit, expires, .. }: &Spare| {
            let mut beyond_guard = circuit.path().iter().skip(1);
            now < *expires
                && !circuit.is_closed()
                && !beyond_guard.any(|hop| is_in_the_way(hop.identity()))
        };
        // Those on a link that does not answer are kept, for when it does again.
        let answers = |Spare { circuit, .. }: &Spare| {
            !circuit.link().is_stalled() && !circuit.link().is_mute()
        };
        let take_next = || state.spares.remove(state.spares.iter().position(answers)?);
        let spare = std::iter::from_fn(take_next).find(fits)?;
        state.taken = MOST.min(state.taken + 1);
        Some(spare.circuit)
    }

    /// Drops the spares, and those that are being built. No more are built until one is asked for,
    /// so that doing this again and again costs no circuits.
    pub(crate) fn start_afresh(&self) {
        let mut state = lock(&self.state);
        state.spares.clear();
        state.demand = Demand::default();
        state.is_outdated = true;
        self.changed.notify_one();
    }

    /// Holds `circuit` until it is taken, old or lost, and says whether it was lost.
    async fn hold(&self, circuit: Circuit) -> bool {
        let life = Duration::from_secs(60 * rand::random_range(LIFETIME_MINUTES));
        let ((_watched, taken), expires) = (oneshot::channel(), Instant::now() + life);
        {
            let mut state = lock(&self.state);
            if state.is_outdated {
                return false;
            }
            state.spares.push_back(Spare { circuit: circuit.clone(), expires, _watched });
        }
        let is_lost = tokio::select! {
            biased;
            _ = taken => return false,
            _ = circuit.closed() => true,
            () = sleep_until(expires) => false,
        };
        lock(&self.state).spares.retain(|spare| spare.circuit != circuit);
        is_lost
    }

    /// A spare that replaces one that was taken is no more than the taker would have built. Every
    /// other try, for a pool that grows or a path that is slow or lost, waits for the allowance.
    async fn build(&self, network: &Network) -> Result<Circuit, Error> {
        let attempt = |pace, number| async move {
            if number > 0 || !self.claim_replacement() {
                network.wait_for_allowance().await;
            }
            network.try_circuit(Role::Spare, Purpose::Rendezvous, &pace).await
        };
        Race::new(network).first_success(MAX_PATHS, attempt).await
    }

    fn claim_replacement(&self) -> bool {
        let taken = &mut lock(&self.state).taken;
        std::mem::replace(taken, taken.saturating_sub(1)) > 0
    }

    /// Builds spares as they are taken, close or age. Never returns.
    pub(crate) async fn keep_filled(&self, network: &Network) {
        // Whoever destroys our spares must not be able to make us draw paths without end.
        let new_backoff = || Backoff::new(Duration::from_millis(50), Duration::from_secs(30));
        let (mut backoff, mut resume) = (new_backoff(), Instant::now());
        // Each builds a spare and holds it, and says whether that ended badly.
        let mut places = FuturesUnordered::new();
        loop {
            let now = Instant::now();
            let size = {
                let state = &mut *lock(&self.state);
                if std::mem::take(&mut state.is_outdated) {
                    places.clear();
                }
                if std::mem::take(&mut state.has_served) {
                    (backoff, resume) = (new_backoff(), now);
                }
                state.demand.size(now)
            };
            while resume <= now && places.len() < size {
                places.push(async {
                    match Box::pin(self.build(network)).await {
                        Ok(spare) => self.hold(spare).await,
                        Err(_) => true,
                    }
                });
            }
            tokio::select! {
                Some(has_failed) = places.next() => {
                    // Spares that are lost together count once.
                    if has_failed && resume <= Instant::now() {
                        resume = Instant::now() + backoff.pause();
                    }
                }
                () = self.changed.notified() => {}
                () = sleep_until(resume), if now < resume => {}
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
