//! Keeps tor's pauses before a relay is dialled again.
//!
//! Whoever is on the way can refuse or reset a connection, and watch how soon the next one comes.
//! No specification has these times. tor sees to its circuits once a second, and after a period of
//! failures it tries only a few in each further period.

use std::io;
use std::sync::Mutex;
use std::task::Poll;
use std::time::Duration;

use futures::future::BoxFuture;
use tearless_host::{LocalFailure, Meter, Watched, lock};
use tokio::time::{Instant, sleep_until};

const TICK: Duration = Duration::from_secs(1);
const PERIOD: Duration = Duration::from_secs(30);
const FAILURES_PER_PERIOD: u32 = 6;

pub(super) struct Redials {
    /// Ticks and periods count from then.
    started: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_disabled: bool,
    /// Whether no dial has begun since the latest refusal.
    was_refused: bool,
    /// The refusals since a connection was last made.
    refusals: Option<Refusals>,
}

#[derive(Clone, Copy)]
struct Refusals {
    /// The end of the period in which the latest refusal came.
    period_end: Instant,
    in_that_period: u32,
    in_period_before: u32,
    /// The bytes that all links had read when the latest refusal came.
    read: u64,
}

impl Redials {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), state: Mutex::default() }
    }

    /// From now on there are no pauses.
    pub(super) fn disable(&self) {
        lock(&self.state).is_disabled = true;
    }

    /// Forgets the refusals, which say nothing about dials under new settings.
    pub(super) fn forget(&self) {
        lock(&self.state).refusals = None;
    }

    /// Whether the latest dial was refused, by its relay or by a router.
    pub(super) fn was_refused(&self) -> bool {
        lock(&self.state).was_refused
    }

    /// Waits until a relay may be dialled, given when its last link was `lost`.
    pub(super) async fn wait(&self, lost: Option<Instant>, meter: &Meter) {
        let now = Instant::now();
        let State { is_disabled, refusals, .. } = *lock(&self.state);
        // While other links work, the refusals are those of single relays, which a peer may name.
        let refusals = refusals.filter(|refusals| refusals.read == meter.traffic().read);
        let earliest = match refusals {
            Some(counted)
                if counted.in_period_before.min(counted.in_that_period) >= FAILURES_PER_PERIOD =>
            {
                Some(counted.period_end.max(self.next(TICK, now)))
            }
            Some(_) => Some(self.next(TICK, now)),
            None => lost.map(|lost| self.next(TICK, lost)),
        };
        if let Some(earliest) = earliest.filter(|_| !is_disabled) {
            sleep_until(earliest).await;
        }
    }

    /// Runs `dial`, and counts a refusal.
    pub(super) async fn watch(
        &self,
        mut dial: BoxFuture<'static, io::Result<Watched>>,
        meter: &Meter,
    ) -> io::Result<Watched> {
        self.note_dial();
        let outcome = match futures::poll!(&mut dial) {
            // This machine has said no by itself. No packet has left, so no pause could be seen.
            Poll::Ready(Err(error)) if LocalFailure::of(&error).is_some() => return Err(error),
            Poll::Ready(outcome) => outcome,
            Poll::Pending => dial.await,
        };
        self.note_outcome(outcome.is_err(), meter);
        outcome
    }

    pub(super) fn note_dial(&self) {
        lock(&self.state).was_refused = false;
    }

    pub(super) fn note_outcome(&self, is_refusal: bool, meter: &Meter) {
        let period_end = self.next(PERIOD, Instant::now());
        let read = meter.traffic().read;
        let State { refusals, was_refused, .. } = &mut *lock(&self.state);
        *was_refused = is_refusal;
        let mut counted = Refusals { period_end, in_that_period: 1, in_period_before: 0, read };
        match refusals.filter(|earlier| earlier.read == read) {
            Some(earlier) if earlier.period_end == period_end => {
                counted.in_that_period += earlier.in_that_period;
                counted.in_period_before = earlier.in_period_before;
            }
            Some(earlier) if earlier.period_end + PERIOD == period_end => {
                counted.in_period_before = earlier.in_that_period;
            }
            _ => {}
        }
        *refusals = is_refusal.then_some(counted);
    }

    /// When the next span of this `length` begins after `time`.
    fn next(&self, length: Duration, time: Instant) -> Instant {
        let past = time.duration_since(self.started).as_secs() / length.as_secs();
        self.started + Duration::from_secs((past + 1) * length.as_secs())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// The second at which each of 50 dials begins, if all fail with `kind`.
    async fn dials(kind: io::ErrorKind, is_from_a_router: bool, others_work: bool) -> Vec<u64> {
        let redials = Redials::new();
        let meter = Meter::default();
        let mut seconds = Vec::new();
        for _ in 0..50 {
            redials.wait(None, &meter).await;
            seconds.push(redials.started.elapsed().as_secs());
            let dial = async move {
                if is_from_a_router {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                Err(kind.into())
            };
            assert!(redials.watch(dial.boxed(), &meter).await.is_err());
            meter.note_read(others_work.into());
        }
        seconds
    }

    #[tokio::test(start_paused = true)]
    async fn refused_dials_go_once_a_second_and_then_six_in_a_period() {
        use io::ErrorKind::{ConnectionRefused, NetworkUnreachable};
        let expected = Vec::from_iter((0..36).chain(60..66).chain(90..96).chain(120..122));
        assert_eq!(dials(ConnectionRefused, false, false).await, expected);
        assert_eq!(dials(NetworkUnreachable, true, false).await, expected);
    }

    #[tokio::test(start_paused = true)]
    async fn neither_a_local_error_nor_one_dead_relay_holds_dials_up() {
        assert_eq!(dials(io::ErrorKind::NetworkUnreachable, false, false).await, [0; 50]);
        assert_eq!(dials(io::ErrorKind::ConnectionRefused, false, true).await, [0; 50]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lost_link_is_replaced_at_the_next_tick() {
        let redials = Redials::new();
        tokio::time::sleep(Duration::from_millis(2300)).await;
        redials.wait(Some(Instant::now()), &Meter::default()).await;
        assert_eq!(redials.started.elapsed(), 3 * TICK);
    }
}
