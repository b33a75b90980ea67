//! The course of one flood: calm visits, the flood and the visits during it, and the recovery.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::clients::Phase;
use super::feed::{self, Counters};
use super::outcome::{Calm, Sample, Stall, Visit};
use super::testbed::Testbed;
use super::{Class, Experiment, Kind, Outcome, Progress, join, visits};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// TCP backs off during a stall, so the visits after it are spread over as long again, up to this.
const LONGEST_RECOVERY: Duration = Duration::from_secs(60);

/// A flood that is under way.
struct Run<'a> {
    experiment: &'a Experiment,
    testbed: &'a Testbed,
    calm: &'a Calm,
    progress: Progress<'a>,
    began: Instant,
    counters: Counters,
    is_first_phase_over: AtomicBool,
    is_over: AtomicBool,
}

pub(super) fn flood(
    experiment: &Experiment,
    mut testbed: Testbed,
    progress: Progress<'_>,
) -> Result<Outcome> {
    progress("Timing visits with no flood");
    let calm = visits::calm(experiment, &testbed)?;
    let hoard = std::mem::take(&mut testbed.hoard);
    let testbed = &testbed;
    let passes_before = testbed.clients.passes_held()?;
    let cpu_before = testbed.service.cpu_time()?;
    let run = Run {
        experiment,
        testbed,
        calm: &calm,
        progress,
        began: Instant::now(),
        counters: Counters::default(),
        is_first_phase_over: AtomicBool::new(false),
        is_over: AtomicBool::new(false),
    };

    thread::scope(|scope| {
        let feeder =
            scope.spawn(|| feed::feed(experiment, testbed, hoard, &run.counters, &run.is_over));
        let sampler = scope.spawn(|| run.sample());
        let downloads = scope.spawn(|| {
            let is_over = || run.is_first_phase_over.load(Relaxed);
            visits::open_circuit_median(testbed, experiment.download_pause(), is_over)
        });
        let visits = run.visit(Phase::BeforeStall, experiment.span());
        run.is_first_phase_over.store(true, Relaxed);
        let stall = experiment.stall.map(|length| run.stall(length)).transpose();
        let is_ours = !experiment.stock_service;
        let status = is_ours.then(|| testbed.service_status(&experiment.tearless)).flatten();
        // No error may return before this, or the scope would wait for the flood for ever.
        run.is_over.store(true, Relaxed);
        join(feeder)??;
        let lasted = run.began.elapsed();
        let cpu = testbed.service.cpu_time()? - cpu_before;
        let passes_spent = passes_before.saturating_sub(testbed.clients.passes_held()?);

        let calm_median = calm.median(Class::Work).filter(|_| experiment.times_recovery);
        let recovery = calm_median.and_then(|calm_median| {
            progress("Timing the recovery");
            visits::recovery(testbed, calm_median, run.began + lasted)
        });
        let samples = join(sampler)??;
        let delivered = run.counters.delivered();
        let offered = run.counters.offered();
        Ok(Outcome {
            lasted,
            offered,
            delivered,
            calm: calm.clone(),
            download: join(downloads)?,
            passes_spent: experiment.has_passes().then_some(passes_spent),
            hoard_ran_out: match experiment.kind {
                Kind::HoardedPass(count) => {
                    let past_the_hoard =
                        samples.iter().find(|sample| sample.offered > count.into());
                    past_the_hoard.map(|sample| sample.at)
                }
                _ => None,
            },
            recovery,
            cpu,
            peak_memory: testbed.service.peak_resident_bytes()?,
            status,
            timeout: experiment.timeout,
            visits: visits?,
            stall: stall?,
            samples,
        })
    })
}

impl Run<'_> {
    /// Makes all classes' visits of one phase, and waits for them to end.
    fn visit(&self, phase: Phase, span: Duration) -> Result<Vec<Visit>> {
        let Self { experiment, testbed, began, .. } = *self;
        let visit = |class| {
            let awaits_raise = class == Class::Stock && phase == Phase::BeforeStall;
            while awaits_raise
                && experiment.defence
                && testbed.descriptors.effort() <= self.calm.effort
                && began.elapsed() < experiment.wait_for_raise
            {
                thread::sleep(SAMPLE_INTERVAL);
            }
            visits::in_phase(experiment, testbed, class, phase, span, began)
        };
        let visits = thread::scope(|scope| {
            let classes = testbed.clients.classes().map(|class| scope.spawn(move || visit(class)));
            classes.collect::<Vec<_>>().into_iter().map(join).collect::<Result<Vec<_>>>()
        })?;
        Ok(visits.concat())
    }

    /// Stalls the service's link while the flood goes on, and then makes every visit again.
    fn stall(&self, length: Duration) -> Result<Stall> {
        let link = self.testbed.network.access_link(self.testbed.service.address())?;
        (self.progress)("Stalling the service's link");
        let at = self.began.elapsed();
        link.stall()?;
        thread::sleep(length);
        link.resume()?;
        (self.progress)("The service's link is back");
        let span = self.experiment.span().max(length.min(LONGEST_RECOVERY));
        Ok(Stall { at, length, visits: self.visit(Phase::AfterStall, span)? })
    }

    fn sample(&self) -> Result<Vec<Sample>> {
        let mut samples = Vec::new();
        let mut next_report = PROGRESS_INTERVAL;
        while !self.is_over.load(Relaxed) {
            let at = self.began.elapsed();
            let effort = self.testbed.descriptors.effort();
            let points = self.testbed.descriptors.current().descriptor.introduction_points.len();
            let delivered = self.counters.delivered();
            let offered = self.counters.offered();
            let lab_time = self.testbed.cores.time_of_lab()?;
            samples.push(Sample { at, offered, delivered, effort, points, lab_time });
            if at >= next_report {
                next_report += PROGRESS_INTERVAL;
                let seconds = at.as_secs();
                (self.progress)(&format!(
                    "{seconds} s: {offered} requests, {delivered} passed on by {points} \
                     introduction points, suggested effort {effort}"
                ));
            }
            thread::sleep(SAMPLE_INTERVAL);
        }
        Ok(samples)
    }
}
