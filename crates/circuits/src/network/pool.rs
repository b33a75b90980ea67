//! Keeps a pool of spare circuits filled (<https://spec.torproject.org/path-spec/when-we-build.html>).
//!
//! Spares for onions are guard, vanguards and middle, as in tor, each ready to end at a rendezvous
//! point or to take one more hop. So a circuit made from one has the path that it would have had anyway.

mod demand;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_channel::{Circuit, Error, Role};
use tearless_dir::{CircuitOutcome, ExitNeed, Purpose};
use tearless_host::{Backoff, lock};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::Network;
use super::build::MAX_PATHS;
use crate::HedgedAttempts;
pub(crate) use demand::Kind;
use demand::{Demand, HALF_LIFE, MOST};

/// What the exit of a spare allows. It is the port that tor expects to need.
pub(crate) const SPARE_EXIT: ExitNeed = ExitNeed::Ipv4(443);

/// tor launches one spare in this time, apart from its conflux legs.
const BETWEEN_IDLE_LAUNCHES: Duration = Duration::from_secs(1);

/// Spaces out the spares of all pools that nobody has lately asked for. It holds the time from
/// which the next may be launched.
#[derive(Default)]
pub(crate) struct IdleLaunches(Mutex<Option<Instant>>);

impl IdleLaunches {
    /// Takes the turn to launch a spare, or says when the next turn comes.
    fn claim(&self, now: Instant) -> Result<(), Instant> {
        let mut next_turn = lock(&self.0);
        if let Some(later) = next_turn.filter(|&at| now < at) {
            return Err(later);
        }
        *next_turn = Some(now + BETWEEN_IDLE_LAUNCHES);
        Ok(())
    }
}

/// While the uplink is full, waits for a turn among the idle launches. The cells of new circuits go
/// first, so a pool that grew at once would hold up the very burst that made it grow.
async fn yield_to_visitors(network: &Network) {
    while network.link_state().is_uplink_full()
        && let Err(next_turn) = network.0.idle_launches.claim(Instant::now())
    {
        sleep_until(next_turn).await;
    }
}

pub(crate) struct Pool {
    kind: Kind,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    /// Oldest first.
    spares: VecDeque<Spare>,
    demand: Demand,
    /// Whether a spare has been asked for, or the rules have changed, since the pool was last filled.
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

impl Spare {
    /// The last vanguard. Spares that share it are ruled out by the same requests.
    fn hop_before_last(&self) -> Option<[u8; 20]> {
        Some(self.circuit.path().iter().nth_back(1)?.identity().rsa)
    }
}

impl Pool {
    pub(crate) fn new(kind: Kind, least_interest: Duration) -> Self {
        let state = State {
            spares: VecDeque::new(),
            demand: Demand::new(kind, least_interest),
            has_served: false,
            taken: 0,
            is_outdated: false,
        };
        Self { kind, state: state.into(), changed: Notify::new() }
    }

    pub(crate) fn expect_demand(&self) {
        lock(&self.state).demand.expect(Instant::now());
        self.changed.notify_one();
    }

    /// Sets how many spares it holds while few are asked for.
    pub(crate) fn set_usual_size(&self, size: usize) {
        lock(&self.state).demand.usual_size = size.min(MOST);
        self.changed.notify_one();
    }

    /// Sets the least time for which spares are kept up after one was last asked for.
    pub(crate) fn set_least_interest(&self, least_interest: Duration) {
        lock(&self.state).demand.set_least_interest(least_interest);
    }

    /// Drops the spares that the rules no longer allow. Rules that left no path may leave one now,
    /// so any pause after a failure ends.
    pub(crate) fn keep_only(&self, is_allowed: impl Fn(&Circuit) -> bool) {
        let mut state = lock(&self.state);
        state.spares.retain(|spare| is_allowed(&spare.circuit));
        state.has_served = true;
        self.changed.notify_one();
    }

    /// Takes in that a service has started, or else that one has stopped.
    pub(crate) fn note_hosting(&self, has_started: bool) {
        lock(&self.state).demand.note_hosting(has_started, Instant::now());
        self.changed.notify_one();
    }

    /// When an unused circuit that is built now should be closed.
    pub(crate) fn draw_expiry(&self) -> Instant {
        lock(&self.state).demand.draw_expiry(Instant::now())
    }

    pub(crate) fn is_hosting(&self) -> bool {
        lock(&self.state).demand.is_hosting()
    }

    /// A spare that `fits` this request. The others stay for later ones, so that no request costs
    /// more than one circuit, unless they are no longer `current`.
    pub(crate) fn take(
        &self,
        is_current: impl Fn(&Circuit) -> bool,
        fits: impl Fn(&Circuit) -> bool,
    ) -> Option<Circuit> {
        let state = &mut *lock(&self.state);
        let now = Instant::now();
        state.demand.note_request(now);
        state.has_served = true;
        self.changed.notify_one();
        let spares = &mut state.spares;
        spares.retain(|Spare { circuit, expires, .. }| {
            now < *expires && !circuit.is_closed() && !circuit.is_steered() && is_current(circuit)
        });
        // Those on a link that does not answer are kept, for when it does again.
        let is_ready = |circuit: &Circuit| {
            fits(circuit) && !circuit.link().is_stalled() && !circuit.link().is_unresponsive()
        };
        // Taking the oldest spare with the commonest vanguard leaves the next request the widest
        // choice.
        let vanguards: Vec<_> = spares.iter().map(Spare::hop_before_last).collect();
        let ready = (0..spares.len()).rev().filter(|&index| is_ready(&spares[index].circuit));
        let sharing =
            |&index: &usize| vanguards.iter().filter(|it| **it == vanguards[index]).count();
        let best = ready.max_by_key(sharing);
        let spare = spares.remove(best?)?;
        state.taken = MOST.min(state.taken + 1);
        Some(spare.circuit)
    }

    /// Takes `circuit` out of the pool, and says whether it was there.
    pub(crate) fn withdraw(&self, circuit: &Circuit) -> bool {
        let spares = &mut lock(&self.state).spares;
        let index = spares.iter().position(|spare| spare.circuit == *circuit);
        index.and_then(|index| spares.remove(index)).is_some()
    }

    /// Drops the spares, and those that are being built. No more are built until one is asked for,
    /// so that doing this again and again costs no circuits.
    pub(crate) fn start_afresh(&self) {
        let mut state = lock(&self.state);
        state.spares.clear();
        state.demand.forget_requests();
        state.is_outdated = true;
        self.changed.notify_one();
    }

    /// Holds `circuit` until it is taken, old or lost, and says whether it was lost.
    async fn hold(&self, network: &Network, circuit: Circuit) -> bool {
        let (_watched, taken) = oneshot::channel();
        let expires = {
            let mut state = lock(&self.state);
            if state.is_outdated || !network.obeys_rules(&circuit) {
                return false;
            }
            let expires = state.demand.draw_expiry(Instant::now());
            state.spares.push_back(Spare { circuit: circuit.clone(), expires, _watched });
            expires
        };
        let has_expired = async {
            sleep_until(expires).await;
            network.awake().await;
        };
        let loss = tokio::select! {
            biased;
            _ = taken => return false,
            cause = circuit.closed() => Some(cause),
            () = has_expired => None,
        };
        lock(&self.state).spares.retain(|spare| spare.circuit != circuit);
        if matches!(loss, Some(Error::Destroyed | Error::Violation(_))) {
            network.count(&circuit, CircuitOutcome::Collapsed);
        }
        loss.is_some()
    }

    /// A spare that replaces one that was taken is no more than the taker would have built. Every
    /// other attempt, for a pool that grows or a path that is slow or lost, is a background circuit.
    async fn build(&self, network: &Network) -> Result<Circuit, Error> {
        let attempt = |timer, number| async move {
            network.awake().await;
            if number > 0 || !self.claim_replacement() {
                yield_to_visitors(network).await;
                network.wait_for_background_rate().await;
            }
            let (role, purpose) = match self.kind {
                Kind::Onion => (Role::Spare, Purpose::Rendezvous),
                Kind::Exit => (Role::Exit, Purpose::Exit(SPARE_EXIT)),
                Kind::Conflux => return network.try_conflux_pair(SPARE_EXIT, &timer).await,
            };
            network.try_circuit_in_steps(role, purpose, &timer, false, || {}).await
        };
        HedgedAttempts::new(network).first_success(MAX_PATHS, attempt).await
    }

    fn claim_replacement(&self) -> bool {
        let taken = &mut lock(&self.state).taken;
        std::mem::replace(taken, taken.saturating_sub(1)) > 0
    }

    /// Builds spares as they are taken, close or age. Never returns.
    pub(crate) async fn keep_filled(&self, network: &Network) {
        // Spares that waited for the directory would all be launched as it arrives.
        network.directory().view().await;
        // Whoever destroys our spares must not be able to make us draw paths without end.
        let new_backoff = || Backoff::new(Duration::from_millis(50), Duration::from_secs(30));
        let mut backoff = new_backoff();
        let mut resume = Instant::now();
        // Each builds a spare and holds it, and says whether that ended badly.
        let mut slots = FuturesUnordered::new();
        loop {
            let now = Instant::now();
            let (size, has_grown) = {
                let state = &mut *lock(&self.state);
                if std::mem::take(&mut state.is_outdated) {
                    slots.clear();
                }
                if std::mem::take(&mut state.has_served) {
                    backoff = new_backoff();
                    resume = now;
                }
                let size = state.demand.size(now);
                let surplus = state.spares.len().saturating_sub(size.max(state.demand.usual_size));
                state.spares.drain(..surplus);
                (size, slots.len().max(size) > state.demand.idle_size(now))
            };
            let is_paced = lock(&self.state).demand.is_paced(now);
            let grows_at = lock(&self.state).demand.grows_at(now);
            let mut next_turn = None;
            while resume <= now && slots.len() < size {
                if is_paced && let Err(later) = network.0.idle_launches.claim(now) {
                    next_turn = Some(later);
                    break;
                }
                slots.push(async {
                    match Box::pin(self.build(network)).await {
                        Ok(spare) => self.hold(network, spare).await,
                        Err(_) => true,
                    }
                });
            }
            tokio::select! {
                Some(has_failed) = slots.next() => {
                    // Spares that are lost together count once.
                    if has_failed && resume <= Instant::now() {
                        resume = Instant::now() + backoff.pause();
                    }
                }
                () = self.changed.notified() => {}
                () = sleep_until(resume), if now < resume => {}
                () = sleep_until(next_turn.unwrap_or(now)), if next_turn.is_some() => {}
                () = sleep_until(grows_at.unwrap_or(now)), if grows_at.is_some() => {}
                () = sleep(HALF_LIFE), if has_grown => {}
            }
        }
    }
}
