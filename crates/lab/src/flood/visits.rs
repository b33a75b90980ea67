//! Real clients fetching the page, each time on a new circuit.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::outcome::{Visit, median};
use super::stage::{PAGE, Stage};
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

/// Begins the class's visits at even steps, whatever became of those before, and waits for all.
pub(super) fn throughout(
    experiment: &Experiment,
    stage: &Stage,
    class: Class,
    flood: Instant,
) -> Vec<Visit> {
    let step = Duration::from_secs(experiment.seconds.into()) / experiment.visits.max(1);
    // The classes are out of step, or they would always slow each other down.
    let first = Instant::now() + step * (class as u32 + 1) / 4;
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

/// The time from now until the first of a run of quick visits has its page.
pub(super) fn recovery(stage: &Stage) -> Option<Duration> {
    let (began, mut run) = (Instant::now(), Vec::new());
    while run.len() < RECOVERED.0 && began.elapsed() < RECOVERY_PATIENCE {
        match visit(stage, Class::Work, RECOVERED.1) {
            Some(_) => run.push(began.elapsed()),
            None => run.clear(),
        }
        thread::sleep(CALM_PAUSE);
    }
    run.first().copied().filter(|_| run.len() == RECOVERED.0)
}
