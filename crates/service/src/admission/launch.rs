//! The task that starts rendezvous circuits from the queue, and revises the suggested effort
//! (<https://spec.torproject.org/hspow-spec/common-protocol.html>).

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tearless_host::{lock, now};
use tearless_proto::onion::{Defences, PowParams};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::counts::{Outcome, Snapshot};
use super::effort::{EffortController, Pressure};
use super::inbox::Lane;
use super::pacing::{Payment, Slot};
use super::queue::{LaunchRate, Queue, Step};
use super::report::Reporter;
use super::strain::Second;
use super::{Admission, Admitted};
use crate::replay::{CurrentSeed, RecentCookies};

const TICK: Duration = Duration::from_secs(1);
/// How long a descriptor that suggests an effort says that its seed lasts, and how much of that is
/// left when it is renewed. Only the expiry makes a stock client with a proof fetch the descriptor
/// again, and so follow the effort up and down. The seed itself stays good.
pub(crate) const EXPIRY_UNDER_LOAD: Duration = Duration::from_secs(120);
const RENEWAL_UNDER_LOAD: Duration = Duration::from_secs(45);
/// With this many circuits under construction the service is under load, even if none waits.
const CALM_LAUNCHES: usize = 32;

/// The requests that wait for a circuit, and the circuits that are being built.
pub(super) struct Launches {
    /// In a flood each request pushes another out, which moves its neighbours. So they are boxed.
    queue: Queue<Box<Admitted>>,
    cookies: RecentCookies,
    /// Dropping a sender tells its circuit that it is [`Displaced`].
    building: BTreeMap<Slot, oneshot::Sender<()>>,
}

impl Launches {
    pub(super) fn new(rate: Option<LaunchRate>) -> Self {
        let queue = Queue::new(rate, now());
        Self { queue, cookies: RecentCookies::new(now()), building: BTreeMap::new() }
    }

    fn is_calm(&self) -> bool {
        self.queue.is_empty() && self.building.len() < CALM_LAUNCHES
    }
}

/// Permission to build one rendezvous circuit. Drop it when that is built, or has failed.
pub(crate) struct Launch {
    pub(crate) admission: Arc<Admission>,
    pub(crate) lane: Lane,
    /// Whether there is room for a second attempt beside a slow first. Under load, lateness is of
    /// our own making, and more circuits would add to it.
    pub(crate) may_hedge: bool,
    /// Under load, spare circuits are kept for visitors who have a pass or a proof.
    pub(crate) may_take_spare: bool,
    slot: Slot,
}

/// Tells a launch that it has taken too long, and that its slot has gone to another.
pub(crate) type Displaced = oneshot::Receiver<()>;

impl Launch {
    /// No circuit will be built, so the launch does not count against the rate.
    pub(crate) fn refund(&self) {
        lock(&self.admission.launches).queue.refund();
    }

    /// The circuit has every hop but the visitor's, and the latest hops are taking `hop_time`.
    pub(crate) fn note_own_hops_made(&self, hop_time: Option<Duration>) {
        lock(&self.admission.launches).queue.pacing.complete(self.slot, hop_time, now());
        self.admission.wake.notify_one();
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

    /// Has the published defences looked at again, though no request has come.
    pub(crate) fn review_soon(&self) {
        self.wake.notify_one();
    }

    pub(super) fn enqueue(&self, request: Admitted) {
        let lane = request.lane;
        self.counts.add(lane, Outcome::Queued);
        let request = Box::new(request);
        let queue = &mut lock(&self.launches).queue;
        if queue.push(lane, request.effort, request, now()) {
            self.wake.notify_one();
        }
        self.count_dropped(queue);
    }

    fn count_dropped<T>(&self, queue: &mut Queue<T>) {
        for (lane, count) in [Lane::Pass, Lane::Work].into_iter().zip(queue.take_dropped()) {
            self.counts.add_many(lane, Outcome::Dropped, count);
        }
    }

    /// The request to serve now, or else when to ask again.
    pub(super) fn next_launch(
        self: &Arc<Self>,
        suggested: u32,
    ) -> Result<(Admitted, Launch, Displaced), Option<Instant>> {
        let launches = &mut *lock(&self.launches);
        loop {
            let (request, payment, slot) = match launches.queue.next(suggested, now()) {
                Step::Wait(until) => return Err(until.map(Instant::from_std)),
                Step::Launch { request, payment, slot, displaced } => {
                    if let Some(slot) = displaced {
                        launches.building.remove(&slot);
                    }
                    (request, payment, slot)
                }
            };
            let lane = request.lane;
            let is_new = request.point.replay_cache.insert(request.id)
                && launches.cookies.insert(request.introduction.rendezvous.cookie, now());
            if !is_new {
                self.counts.add(lane, Outcome::Duplicate);
                launches.queue.release(slot);
                continue;
            }
            self.counts.add(lane, Outcome::Launched);
            let may_hedge = launches.is_calm();
            let may_take_spare = may_hedge || payment == Payment::Paid;
            let (keep, displaced) = oneshot::channel();
            launches.building.insert(slot, keep);
            let launch = Launch { admission: self.clone(), lane, may_hedge, may_take_spare, slot };
            return Ok((*request, launch, displaced));
        }
    }

    /// Ages the queue, and reports the pressure of the past second.
    fn review_queue(&self, is_held_up: bool) -> Pressure {
        let queue = &mut lock(&self.launches).queue;
        queue.pacing.is_held_up = is_held_up;
        let pressure = queue.review(now());
        self.count_dropped(queue);
        pressure
    }

    /// Takes note of what held requests back in the past second, whose `counts` these are.
    fn note_strain(&self, counts: Snapshot, is_held_up: bool, lateness: Duration) {
        let (overdue, rate) = {
            let queue = &lock(&self.launches).queue;
            (queue.overdue(now()), queue.rate())
        };
        let second = Second {
            shed: counts.both(Outcome::Shed),
            launched: counts.both(Outcome::Launched),
            visits: self.visits().count,
            overdue,
            rate,
            is_held_up,
            lateness,
        };
        lock(&self.strain).note(second);
    }

    /// Whether nothing waits, and nothing has happened since the counts were `earlier`.
    fn is_at_rest(&self, earlier: Snapshot) -> bool {
        let is_checking = lock(&self.unchecked).threads > 0;
        let queue = &lock(&self.launches).queue;
        !is_checking
            && queue.is_empty()
            && queue.pacing.is_at_rest()
            && self.counts.snapshot() == earlier
    }

    /// Puts the controller's effort, and a current seed, into `defences`.
    fn publish_effort(&self, controller: &EffortController, defences: &watch::Sender<Defences>) {
        let Some(seeds) = &self.credentials.seeds else { return };
        let CurrentSeed { seed, expires } = seeds.current(self.clock.now());
        let suggested_effort = seeds.suggest(controller.suggested());
        let expires = match suggested_effort {
            0 => expires,
            _ => expires.min(expiry_under_load(defences.borrow().pow, self.clock.now())),
        };
        let params = PowParams { seed, suggested_effort, expires };
        defences.send_if_modified(|defences| defences.pow.replace(params) != Some(params));

        let is_outbid = controller.has_outbid_calm_descriptors();
        self.calm_is_outbid.send_if_modified(|was| std::mem::replace(was, is_outbid) != is_outbid);
    }
}

/// When the seed should be said to expire while an effort is suggested. The `published` time is
/// kept until it is near, since each change costs an upload.
fn expiry_under_load(published: Option<PowParams>, now: SystemTime) -> SystemTime {
    let will_do = now + RENEWAL_UNDER_LOAD..=now + EXPIRY_UNDER_LOAD;
    let published = published.map(|params| params.expires);
    published.filter(|expires| will_do.contains(expires)).unwrap_or(now + EXPIRY_UNDER_LOAD)
}

/// Calls `launch` for each request whose turn has come, and keeps the proof of work in `defences`
/// current. `service` is its name in the log, and `is_held_up` says whether our guards take only a
/// few circuits just now. Never returns.
pub(crate) async fn keep_launching(
    admission: &Arc<Admission>,
    defences: &watch::Sender<Defences>,
    service: &impl Display,
    is_held_up: impl Fn() -> bool,
    launch: impl Fn(Admitted, Launch, Displaced),
) {
    let mut controller = EffortController::new();
    let mut reporter = Reporter::new();
    let mut at_last_tick = Snapshot::default();
    let mut next_tick = Instant::now();
    loop {
        if next_tick <= Instant::now() {
            // After a rest this is long too, but then no request has been waiting.
            let lateness = next_tick.elapsed();
            next_tick = Instant::now() + TICK;
            let mut pressure = admission.review_queue(is_held_up());
            let snapshot = admission.counts.snapshot();
            let second = snapshot.since(std::mem::replace(&mut at_last_tick, snapshot));
            admission.note_strain(second, pressure.is_held_up, lateness);
            // Effort does not stop shedding, but a suggestion tells clients to spend their passes.
            if second.of(Lane::Work, Outcome::Shed) > 0 {
                pressure.not_enough.get_or_insert(0);
            }
            if admission.credentials.seeds.is_some() {
                let before = controller.suggested();
                controller.tick(pressure);
                log_change(service, before, controller.suggested());
                admission.publish_effort(&controller, defences);
            }
            reporter.report(service, snapshot);
        }
        match admission.next_launch(controller.suggested()) {
            Ok((request, permit, displaced)) => {
                launch(request, permit, displaced);
                tokio::task::coop::consume_budget().await;
            }
            Err(until) => {
                let may_sleep = controller.is_at_rest() && admission.is_at_rest(at_last_tick);
                let tick = if may_sleep { next_tick.max(reporter.next_summary) } else { next_tick };
                let until = until.map_or(tick, |until| until.min(tick));
                let _time_is_up = timeout_at(until, admission.wake.notified()).await;
            }
        }
    }
}

fn log_change(service: &impl Display, before: u32, effort: u32) {
    match effort {
        _ if effort == before => {}
        0 => tracing::info!("{service} is calm again, and suggests no effort."),
        _ => tracing::info!("{service} is under load, and suggests an effort of {effort}."),
    }
}
