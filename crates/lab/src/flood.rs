//! Floods a service that the lab has started, on the lab's own network, and counts who still gets in.
//!
//! There is no flooding client here. `requests` prepares introductions and `feed` hands them
//! straight to the lab's own introduction points, so nothing in this module can reach a service
//! elsewhere. `docs/flood.md` gives the method.

mod cores;
mod descriptors;
mod feed;
mod hoard;
mod outcome;
mod plot;
mod requests;
mod soak;
mod stage;
mod visits;

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use crate::StockTor;
use feed::Counters;
use outcome::Sample;
pub use outcome::{Class, Outcome};
pub use soak::Round;
use stage::Stage;

const MAX_RATE: u32 = 1_000_000;
const MAX_SECONDS: u32 = 900;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const DOWNLOAD_INTERVAL: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// What a flood is made of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Well-formed requests with no proof.
    Plain,
    /// Requests that decrypt and pass the effort test, and fail only at Equi-X.
    BadProof,
    /// Valid proofs at the suggested effort, as many as this share of one core can make.
    Paid(f64),
    /// Passes under the service's key that it never issued.
    ForgedPass,
    /// This many real passes, bought beforehand. After the last come copies of spent ones.
    HoardedPass(u32),
}

/// One flood, and the visits during it.
#[derive(Clone, Debug)]
pub struct Experiment {
    /// What the flood is made of.
    pub kind: Kind,
    /// Its requests a second.
    pub rate: u32,
    /// The time over which each class's visits begin. The flood lasts until the last has ended.
    pub seconds: u32,
    /// The visits of each class.
    pub visits: u32,
    /// How long a page may take.
    pub patience: Duration,
    /// How long stock visitors wait for a raised effort to be published, before they start anyway.
    pub wait_for_raise: Duration,
    /// Whether the service has its defences on.
    pub defence: bool,
    /// One-way latency of every link.
    pub delay: Duration,
    /// The `tearless` executable.
    pub tearless: PathBuf,
    /// Without it there are no stock visitors.
    pub tor: Option<StockTor>,
    /// Whether that tor runs the service.
    pub stock_service: bool,
}

impl Experiment {
    fn has_passes(&self) -> bool {
        self.defence && !self.stock_service
    }

    fn check(&self) -> Result<()> {
        ensure!((1..=MAX_RATE).contains(&self.rate), "the rate must be from 1 to {MAX_RATE}");
        let times = [self.seconds.into(), self.wait_for_raise.as_secs(), self.patience.as_secs()];
        ensure!(
            self.seconds > 0 && times.iter().all(|&time| time <= MAX_SECONDS.into()),
            "a flood's times must be from 1 to {MAX_SECONDS} seconds"
        );
        match self.kind {
            Kind::Paid(cores) => {
                ensure!(
                    cores > 0.0 && cores <= 1.0,
                    "the budget must be above 0 and at most 1 core"
                );
            }
            Kind::HoardedPass(_) => ensure!(
                self.has_passes(),
                "only a Tearless service with its defence on has passes to hoard"
            ),
            _ => {}
        }
        Ok(())
    }

    /// Runs it, telling `progress` what is going on. It blocks, and leaves no process behind.
    pub fn run(&self, progress: &(dyn Fn(&str) + Sync)) -> Result<Outcome> {
        self.on_stage(progress, |stage| self.flood(stage, progress))
    }

    fn on_stage<T: Send>(
        &self,
        progress: &(dyn Fn(&str) + Sync),
        act: impl FnOnce(Stage) -> Result<T> + Send,
    ) -> Result<T> {
        self.check()?;
        // On a thread of its own, since all that it starts inherits that thread's cores.
        let run = || act(Stage::set(self, progress)?);
        thread::scope(|scope| scope.spawn(run).join()).map_err(|_| anyhow!("the lab panicked"))?
    }

    fn flood(&self, mut stage: Stage, progress: &(dyn Fn(&str) + Sync)) -> Result<Outcome> {
        progress("Timing visits with no flood");
        let calm_median = visits::calm_median(&stage)?;
        let calm_download = visits::calm_open_circuit_median(&stage);
        let passes_before = stage.passes_held()?;
        let hoard = std::mem::take(&mut stage.hoard);
        let (stage, counters, over) = (&stage, Counters::default(), AtomicBool::new(false));
        let (began, cpu_before) = (Instant::now(), stage.service.cpu_time()?);
        let (mut samples, mut raised_after, mut download) = (Vec::new(), None, None);

        let mut ended = Default::default();
        let visits = thread::scope(|scope| {
            let feeder = scope.spawn(|| feed::feed(self, stage, hoard, &counters, &over));
            let is_over = || over.load(Relaxed);
            let downloads =
                scope.spawn(move || visits::open_circuit_median(stage, DOWNLOAD_INTERVAL, is_over));
            let visit = |class| scope.spawn(move || visits::throughout(self, stage, class, began));
            let (mut waiting, now): (Vec<_>, Vec<_>) =
                stage.classes().partition(|&class| class == Class::Stock && self.defence);
            let mut visitors: Vec<_> = now.into_iter().map(visit).collect();
            let mut next_word = Duration::ZERO;
            while !(waiting.is_empty() && visitors.iter().all(|class| class.is_finished())) {
                thread::sleep(SAMPLE_INTERVAL);
                let (at, effort) = (began.elapsed(), stage.descriptors.effort());
                if effort > 0 {
                    raised_after.get_or_insert(at);
                }
                if effort > 0 || at >= self.wait_for_raise {
                    visitors.extend(waiting.drain(..).map(visit));
                }
                let (offered, delivered) = counters.read();
                samples.push(Sample { at, offered, delivered, effort });
                if at >= next_word + PROGRESS_INTERVAL {
                    next_word = at;
                    let seconds = at.as_secs();
                    progress(&format!(
                        "{seconds} s: {offered} requests, suggested effort {effort}"
                    ));
                }
            }
            over.store(true, Relaxed);
            let panicked = |_| anyhow!("a thread of the lab panicked");
            feeder.join().map_err(panicked)??;
            ended = (began.elapsed(), stage.service.cpu_time()?);
            download = downloads.join().map_err(panicked)?;
            visitors
                .into_iter()
                .map(|class| class.join().map_err(panicked))
                .collect::<Result<Vec<_>>>()
        })?;
        let (lasted, cpu) = (ended.0, ended.1 - cpu_before);

        progress("Timing the recovery");
        let recovery = visits::recovery(stage, began + lasted);
        let (offered, delivered) = counters.read();
        Ok(Outcome {
            lasted,
            offered,
            delivered,
            calm_median,
            open_circuit: [calm_download, download],
            passes_spent: self
                .has_passes()
                .then_some(passes_before.saturating_sub(stage.passes_held()?)),
            hoard_ran_out: match self.kind {
                Kind::HoardedPass(count) => {
                    samples.iter().find(|it| it.offered > count.into()).map(|it| it.at)
                }
                _ => None,
            },
            raised_after,
            recovery,
            cpu,
            peak_memory: stage.service.peak_resident_bytes()?,
            patience: self.patience,
            visits: visits.concat(),
            samples,
        })
    }
}
