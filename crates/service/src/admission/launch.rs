//! The task that starts rendezvous circuits from the queue, and revises the suggested effort.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tearless_host::{key_rng, lock, now};
use tearless_proto::onion::{Defences, PowParams};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::cookies::Cookies;
use super::counts::{Fate, Tally};
use super::effort::Controller;
use super::inbox::Lane;
use super::queue::{LaunchRate, Queue, Slot, Step};
use super::{Admission, Admitted};

const TICK: Duration = Duration::from_secs(1);
/// How often the log hears of dropped requests, and how long a service with no requests sleeps.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
/// This much junk in a second is a flood. Effort does not stop junk, but a suggestion above 0 tells
/// clients to spend their passes.
const JUNK_FLOOD: u64 = 250;
const CALM_LAUNCHES: usize = 32;

pub(super) struct Launches {
    queue: Queue<(Lane, Admitted)>,
    cookies: Cookies,
    /// Dropping one tells its circuit to give way.
    building: BTreeMap<Slot, oneshot::Sender<()>>,
}

impl Launches {
    pub(super) fn new(rate: LaunchRate) -> Self {
        let (queue, cookies) = (Queue::new(rate, now()), Cookies::new(now()));
        Self { queue, cookies, building: BTreeMap::new() }
    }
}

/// Leave to build one rendezvous circuit. Drop it when that is built, or has failed.
pub(crate) struct Launch {
    admission: Arc<Admission>,
    slot: Slot,
    displaced: oneshot::Receiver<()>,
}

impl Launch {
    /// Whether there is room for a rival circuit. Under load, lateness is of our own making, and more
    /// circuits would add to it.
    pub(crate) fn is_calm(&self) -> bool {
        let launches = lock(&self.admission.launches);
        launches.queue.is_empty() && launches.building.len() <= CALM_LAUNCHES
    }

    /// Returns if the circuit has taken too long, and its slot has gone to another.
    pub(crate) async fn displaced(&mut self) {
        let _never_sent = (&mut self.displaced).await;
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        let mut launches = lock(&self.admission.launches);
        launches.queue.release(self.slot);
        launches.building.remove(&self.slot);
        self.admission.wake.notify_one();
    }
}

impl Admission {
    /// The checked requests that wait.
    pub(crate) fn queued(&self) -> usize {
        lock(&self.launches).queue.len()
    }

    pub(super) fn enqueue(&self, lane: Lane, request: Admitted) {
        self.counts.add(lane, Fate::Queued);
        if lock(&self.launches).queue.push(lane, request.effort, (lane, request), now()) {
            self.wake.notify_one();
        }
    }

    /// The request to serve now, or else when to ask again.
    pub(super) fn next_launch(
        self: &Arc<Self>,
        suggested: u32,
    ) -> Result<(Admitted, Launch), Option<Instant>> {
        let launches = &mut *lock(&self.launches);
        loop {
            let ((lane, request), slot) = match launches.queue.next(suggested, now()) {
                Step::Wait(until) => return Err(until.map(Instant::from_std)),
                Step::Launch(request, slot, displaced) => {
                    displaced.and_then(|slot| launches.building.remove(&slot));
                    (request, slot)
                }
            };
            if request.gate.record(request.id)
                && launches.cookies.record(request.introduction.rendezvous.cookie, now())
            {
                self.counts.add(lane, Fate::Launched);
                let (keep, displaced) = oneshot::channel();
                launches.building.insert(slot, keep);
                return Ok((request, Launch { admission: self.clone(), slot, displaced }));
            }
            launches.queue.release(slot);
        }
    }
}

/// Calls `launch` for each request whose turn has come, and keeps the proof of work in `defences`
/// current. `service` is its name in the log. Never returns.
pub(crate) async fn keep_launching(
    admission: &Arc<Admission>,
    defences: &watch::Sender<Defences>,
    service: &impl Display,
    launch: impl Fn(Admitted, Launch),
) {
    let mut controller = Controller::new();
    let [mut at_tick, mut at_report] = [Tally::default(); 2];
    let [mut tick, mut report] = [Instant::now(); 2];
    // How many classical requests the log has heard of, and when it may hear again.
    let mut warned = (0, tick);
    loop {
        if tick <= Instant::now() {
            tick = Instant::now() + TICK;
            let tally = admission.counts.tally();
            let junk = tally.since(std::mem::replace(&mut at_tick, tally)).junk(Lane::Work);
            let not_enough = lock(&admission.launches).queue.clearing_effort(now());
            if let Some(seeds) = &admission.seeds {
                let before = controller.suggested();
                controller.tick(not_enough.or((junk >= JUNK_FLOOD).then_some(0)));
                let suggested_effort = controller.suggested();
                match (before, suggested_effort) {
                    (1.., 0) => tracing::info!("{service} is calm again, and suggests no effort."),
                    (old, new) if old != new => {
                        tracing::info!("{service} is under load, and suggests an effort of {new}.");
                    }
                    _ => {}
                }
                let mut seeds = lock(seeds);
                seeds.rotate_if_due(admission.clock.now(), &mut key_rng());
                let (seed, expires) = seeds.current();
                let params = PowParams { seed, suggested_effort, expires };
                defences.send_if_modified(|defences| defences.pow.replace(params) != Some(params));
            }
            if tally.both(Fate::Classical) > warned.0 && warned.1 <= Instant::now() {
                let count = tally.both(Fate::Classical) - warned.0;
                warned = (warned.0 + count, Instant::now() + REPORT_INTERVAL);
                tracing::info!(
                    "{service} refused {count} requests without the post-quantum upgrade, which \
                     its PostQuantum option requires. Stock tor and Tor Browser do not have it."
                );
            }
            if report <= Instant::now() {
                report = Instant::now() + REPORT_INTERVAL;
                let minute = tally.since(std::mem::replace(&mut at_report, tally));
                if minute.unserved() >= JUNK_FLOOD {
                    tracing::info!(
                        "{service} had a flood of requests in the last minute: {minute}."
                    );
                } else if minute != Tally::default() {
                    tracing::debug!("{service} had requests in the last minute: {minute}.");
                }
            }
        }
        match admission.next_launch(controller.suggested()) {
            Ok((request, leave)) => {
                launch(request, leave);
                tokio::task::coop::consume_budget().await;
            }
            Err(until) => {
                let at_rest = controller.is_at_rest()
                    && lock(&admission.launches).queue.is_empty()
                    && lock(&admission.unchecked).threads == 0
                    && admission.counts.tally() == at_tick;
                let next_tick = if at_rest { tick.max(report) } else { tick };
                let until = until.map_or(next_tick, |until| until.min(next_tick));
                let _time_is_up = timeout_at(until, admission.wake.notified()).await;
            }
        }
    }
}
