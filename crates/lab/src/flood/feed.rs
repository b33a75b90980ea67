//! Hands requests to the lab's introduction points at a steady rate. From there on they share the
//! queue and the circuit that real visitors' requests take.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tearless_pass::Pass;
use tearless_proto::onion::Proof;

use super::descriptors::Watch;
use super::requests::{Prepared, Source};
use super::stage::Stage;
use super::{Experiment, Kind};

/// Requests go in batches of this many, since each wake-up costs the lab a write on every link.
const BATCH: u32 = 100;
/// The least and the most time between batches.
const STEPS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(10)];
/// A lab that falls further behind than this, or than ten batches, offers less, rather than a burst.
const MAX_DEBT: Duration = Duration::from_millis(100);

/// The different requests for each point, where copies will do.
const CYCLE: usize = 1024;

#[derive(Default)]
pub(super) struct Counters {
    offered: AtomicU64,
    delivered: AtomicU64,
}

impl Counters {
    /// The requests that introduction points were given, and those that they passed on.
    pub(super) fn read(&self) -> (u64, u64) {
        let delivered = self.delivered.load(Relaxed);
        (self.offered.load(Relaxed), delivered)
    }
}

/// Floods until it is `over`.
pub(super) fn feed(
    experiment: &Experiment,
    stage: &Stage,
    hoard: Vec<Pass>,
    counters: &Counters,
    over: &AtomicBool,
) -> Result<()> {
    let kind = experiment.kind;
    let nodes = stage.network.embedded_relays();
    let relays = nodes.iter().map(|node| node.target.clone()).collect();
    let mut source = Source { kind, relays, hoard, spent: Vec::new() };
    let mut prepared = Prepared::new(stage.descriptors.current(), kind)?;
    let interval = Duration::from_secs(1) / experiment.rate;
    let step = (interval * BATCH).clamp(STEPS[0], STEPS[1]);
    thread::scope(|scope| {
        let (paid, proofs) = mpsc::sync_channel(1024);
        if let Kind::Paid(cores) = kind {
            scope.spawn(move || pay(&stage.descriptors, cores, &paid, over));
        }
        // Our service remembers nothing of a request that fails, so it checks a copy all over
        // again. Sending copies leaves the lab's core for carrying them.
        let repeats = !experiment.stock_service
            && experiment.defence
            && matches!(kind, Kind::BadProof | Kind::ForgedPass);
        let mut due = Instant::now();
        let mut turn = 0;
        let mut made = Vec::new();
        while !over.load(Relaxed) {
            thread::sleep(step);
            let published = stage.descriptors.current();
            if !prepared.suits(&published) {
                prepared = Prepared::new(published, kind)?;
                turn = 0;
                made = Vec::new();
            }
            let now = Instant::now();
            due = due.max(now - MAX_DEBT.min(step * 10).max(interval));
            let points = &prepared.published.descriptor.introduction_points;
            while due <= now {
                let proof = proofs.try_recv().ok();
                if proof.is_none() && matches!(kind, Kind::Paid(_)) {
                    break;
                }
                let fresh;
                let request = match made.get(turn) {
                    Some(request) => request,
                    None => {
                        fresh = source.request(&prepared, turn % points.len(), proof)?;
                        made.extend(repeats.then(|| fresh.clone()));
                        &fresh
                    }
                };
                let relay = points[turn % points.len()].specifiers.identity().rsa;
                due += interval;
                turn = (turn + 1) % (CYCLE * points.len());
                let node = nodes.iter().find(|node| node.target.identity().rsa == relay);
                let node = node.context("the service lists a point that is not the lab's own")?;
                counters.offered.fetch_add(1, Relaxed);
                if node.introductions.pass_on(request) {
                    counters.delivered.fetch_add(1, Relaxed);
                }
            }
        }
        Ok(())
    })
}

/// Makes proofs at the suggested effort, working for this share of the time.
fn pay(descriptors: &Watch, cores: f64, paid: &SyncSender<Proof>, over: &AtomicBool) {
    let solver = &mut tearless_equix::Solver::new();
    while !over.load(Relaxed) {
        let (puzzle, proof) = descriptors.current().puzzle(descriptors.effort().max(1));
        let began = Instant::now();
        if let Some(work) = puzzle.attempt(solver, rand::random())
            && paid.send(proof(work)).is_err()
        {
            return;
        }
        thread::sleep(began.elapsed().mul_f64(1.0 / cores - 1.0).min(Duration::from_secs(1)));
    }
}
