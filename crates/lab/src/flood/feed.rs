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

use super::descriptors::DescriptorWatch;
use super::requests::{Prepared, RequestMaker};
use super::testbed::Testbed;
use super::{Experiment, Kind};

/// Requests go in batches of this many, since each wake-up costs the lab a write on every link.
const BATCH: u32 = 100;
const LEAST_BATCH_INTERVAL: Duration = Duration::from_millis(1);
const MOST_BATCH_INTERVAL: Duration = Duration::from_millis(10);
/// If the lab falls further behind than this, or than ten batches, it leaves those requests out.
/// Catching up would make a burst.
const MAX_LAG: Duration = Duration::from_millis(100);

/// How many different requests each introduction point gets, in a flood that can repeat them.
const CYCLE: usize = 1024;

#[derive(Default)]
pub(super) struct Counters {
    offered: AtomicU64,
    delivered: AtomicU64,
}

impl Counters {
    /// The requests that introduction points were given.
    pub(super) fn offered(&self) -> u64 {
        self.offered.load(Relaxed)
    }

    /// The requests that they passed on. Read this first, and it never exceeds [`Self::offered`].
    pub(super) fn delivered(&self) -> u64 {
        self.delivered.load(Relaxed)
    }
}

/// Floods until `over` is set.
pub(super) fn feed(
    experiment: &Experiment,
    testbed: &Testbed,
    hoard: Vec<Pass>,
    counters: &Counters,
    over: &AtomicBool,
) -> Result<()> {
    let kind = experiment.kind;
    let nodes = testbed.network.embedded_relays();
    let relays = nodes.iter().map(|node| node.target.clone()).collect();
    let mut maker = RequestMaker { kind, relays, hoard, spent: Vec::new() };
    let mut prepared = Prepared::new(testbed.descriptors.current(), kind)?;
    let interval = Duration::from_secs(1) / experiment.rate;
    let step = (interval * BATCH).clamp(LEAST_BATCH_INTERVAL, MOST_BATCH_INTERVAL);
    thread::scope(|scope| {
        let (paid, proofs) = mpsc::sync_channel(1024);
        if let Kind::Paid(cores) = kind {
            scope.spawn(move || pay(&testbed.descriptors, cores, &paid, over));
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
            let published = testbed.descriptors.current();
            if !prepared.suits(&published) {
                prepared = Prepared::new(published, kind)?;
                turn = 0;
                made = Vec::new();
            }
            let now = Instant::now();
            due = due.max(now - MAX_LAG.min(step * 10).max(interval));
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
                        fresh = maker.request(&prepared, turn % points.len(), proof)?;
                        made.extend(repeats.then(|| fresh.clone()));
                        &fresh
                    }
                };
                let relay = points[turn % points.len()].specifiers.identity().rsa;
                due += interval;
                turn = (turn + 1) % (CYCLE * points.len());
                let node = nodes.iter().find(|node| node.target.identity().rsa == relay);
                let node = node
                    .context("the service lists an introduction point that is not the lab's own")?;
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
fn pay(descriptors: &DescriptorWatch, cores: f64, paid: &SyncSender<Proof>, over: &AtomicBool) {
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
