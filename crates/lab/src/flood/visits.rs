//! Real clients fetching the page, each time on a new circuit.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::outcome::{Visit, median};
use super::stage::{DOWNLOAD, PAGE, Stage};
use super::{Class, Experiment};
use crate::web;

const CALM_VISITS: usize = 21;
const CALM_PAUSE: Duration = Duration::from_millis(100);
const CALM_PATIENCE: Duration = Duration::from_secs(60);
/// The service has recovered once this many visits in a row each take less than this.
const RECOVERED: (usize, Duration) = (5, Duration::from_secs(1));
const RECOVERY_PATIENCE: Duration = Duration::from_secs(30);

/// How long the page took, if it came in time. There is one SOCKS request, and no reload.
fn visit(stage: &Stage, class: Class, patience: Duration) -> Option<Duration> {
    // Streams with other credentials get another circuit.
    let name = format!("{:x}", rand::random::<u128>());
    let socks = stage.socks(class)?.with_credentials(&name, "-").with_timeout(patience);
    let began = Instant::now();
    let page = web::get(socks.connect(&stage.address, 80).ok()?, &stage.address, "/").ok()?;
    Some(began.elapsed()).filter(|&took| took <= patience && page == PAGE)
}

/// For our client with no ticket. The first visit also fetches the descriptor, and is left out.
pub(super) fn calm_median(stage: &Stage) -> Result<Duration> {
    let visits = (0..=CALM_VISITS).map(|_| {
        thread::sleep(CALM_PAUSE);
        visit(stage, Class::Work, CALM_PATIENCE)
    });
    let times = visits.collect::<Option<Vec<_>>>().and_then(|times| median(times[1..].to_vec()));
    times.context("the service fails its visitors even with no flood")
}

/// How long the larger page takes on a circuit that is open, after the first call has opened it.
fn download(stage: &Stage) -> Option<Duration> {
    let (socks, began) =
        (stage.socks(Class::Work)?.with_timeout(RECOVERY_PATIENCE), Instant::now());
    let page =
        web::get(socks.connect(&stage.address, DOWNLOAD.0).ok()?, &stage.address, "/").ok()?;
    (page.len() == DOWNLOAD.1).then(|| began.elapsed())
}

/// The median of such downloads, one after each pause, until it is `over`. One that
/// fails counts as all the time that it was given.
pub(super) fn open_circuit_median(
    stage: &Stage,
    pause: Duration,
    over: impl Fn() -> bool,
) -> Option<Duration> {
    let next = || {
        // In short steps, so that the end of the flood is not missed.
        let until = Instant::now() + pause;
        while Instant::now() < until && !over() {
            thread::sleep(CALM_PAUSE / 10);
        }
        (!over()).then(|| download(stage).unwrap_or(RECOVERY_PATIENCE))
    };
    median(std::iter::from_fn(next).collect())
}

pub(super) fn calm_open_circuit_median(stage: &Stage) -> Option<Duration> {
    download(stage)?;
    let until = Instant::now() + CALM_PAUSE * CALM_VISITS as u32 / 2;
    open_circuit_median(stage, CALM_PAUSE, || until <= Instant::now())
}

/// Begins the class's visits at even steps, whatever became of those before, and waits for all.
pub(super) fn throughout(
    experiment: &Experiment,
    stage: &Stage,
    class: Class,
    flood: Instant,
) -> Vec<Visit> {
    let step = Duration::from_secs(experiment.seconds.into()) / experiment.visits.max(1);
    // The classes stay out of step, even one that starts late. They share the lab's cores, and
    // would otherwise slow each other down at every visit.
    let missed = flood.elapsed().div_duration_f64(step).ceil() as u32;
    let first = flood + step * missed + step * class as u32 / 4;
    thread::scope(|scope| {
        let begin = |number| {
            thread::sleep((first + step * number).saturating_duration_since(Instant::now()));
            (flood.elapsed(), scope.spawn(|| visit(stage, class, experiment.patience)))
        };
        let begun: Vec<_> = (0..experiment.visits).map(begin).collect();
        let ended = begun.into_iter().map(|(at, visit)| (at, visit.join().ok().flatten()));
        ended.map(|(at, took)| Visit { class, at, took }).collect()
    })
}

/// The time from the flood's end until the first of a run of quick visits has its page.
pub(super) fn recovery(stage: &Stage, began: Instant) -> Option<Duration> {
    let mut run = Vec::new();
    while run.len() < RECOVERED.0 && began.elapsed() < RECOVERY_PATIENCE {
        match visit(stage, Class::Work, RECOVERED.1) {
            Some(_) => run.push(began.elapsed()),
            None => run.clear(),
        }
        thread::sleep(CALM_PAUSE);
    }
    run.first().copied().filter(|_| run.len() == RECOVERED.0)
}
