//! Real clients fetching the page, each time on a new circuit.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::clients::Phase;
use super::outcome::{Calm, Visit, median};
use super::testbed::{DOWNLOAD_BYTES, DOWNLOAD_PORT, PAGE, Testbed};
use super::{Class, Experiment, join};
use crate::{Socks, web};

const CALM_VISITS: u32 = 21;
/// Calm visits come as often as those in the flood, so that they find as many circuits ready, but
/// at least this often.
const LONGEST_CALM_STEP: Duration = Duration::from_millis(400);
const CALM_TIMEOUT: Duration = Duration::from_secs(60);
const CALM_DOWNLOADS: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(100);
/// The service has recovered once this many visits in a row are about as quick as calm ones.
const RECOVERED_VISITS: usize = 5;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the page took, if it came in time. There is one SOCKS request, and no reload.
fn visit(client: &Socks, address: &str, timeout: Duration) -> Option<Duration> {
    // Streams with other credentials get another circuit.
    let name = format!("{:x}", rand::random::<u128>());
    let socks = client.with_credentials(&name, "-").with_timeout(timeout);
    let began = Instant::now();
    let page = web::get(socks.connect(address, 80).ok()?, address, "/").ok()?;
    Some(began.elapsed()).filter(|&took| took <= timeout && page == PAGE)
}

/// Visits that begin at even steps, whatever became of those before.
struct Schedule<'a> {
    class: Class,
    /// The clients, which take turns.
    clients: &'a [Socks],
    count: u32,
    step: Duration,
    timeout: Duration,
}

impl Schedule<'_> {
    /// Waits for all to end. Times count from `epoch`.
    fn run(&self, address: &str, epoch: Instant) -> Vec<Visit> {
        let Self { class, step, timeout, .. } = *self;
        // The classes stay out of step, even one that starts late. They share the lab's cores, and
        // would otherwise slow each other down at every visit.
        let missed = epoch.elapsed().div_duration_f64(step).ceil() as u32;
        let first = epoch + step * missed + step * class as u32 / Class::ALL.len() as u32;
        thread::scope(|scope| {
            let begin = |(number, client)| {
                thread::sleep((first + step * number).saturating_duration_since(Instant::now()));
                (epoch.elapsed(), scope.spawn(move || visit(client, address, timeout)))
            };
            let turns = (0..self.count).zip(self.clients.iter().cycle());
            let begun: Vec<_> = turns.map(begin).collect();
            let ended = begun.into_iter().map(|(at, visit)| (at, visit.join().ok().flatten()));
            ended.map(|(at, took)| Visit { class, at, took }).collect()
        })
    }
}

/// One class's visits in a phase of the flood, which begin over `span`.
pub(super) fn in_phase(
    experiment: &Experiment,
    testbed: &Testbed,
    class: Class,
    phase: Phase,
    span: Duration,
    flood: Instant,
) -> Vec<Visit> {
    let schedule = Schedule {
        class,
        clients: &testbed.clients.for_phase(class, phase),
        count: experiment.visits,
        step: span / experiment.visits.max(1),
        timeout: experiment.timeout,
    };
    schedule.run(&testbed.address, flood)
}

/// Times every class with no flood. It leaves all but `stock` with the calm-time descriptor.
pub(super) fn calm(experiment: &Experiment, testbed: &Testbed) -> Result<Calm> {
    let step = (experiment.span() / experiment.visits.max(1)).min(LONGEST_CALM_STEP);
    let epoch = Instant::now();
    // Without a count, each client of the class makes one visit.
    let time = |class, count: Option<u32>| {
        let clients = &testbed.clients.all_of(class);
        let count = count.unwrap_or(clients.len() as u32);
        let schedule = Schedule { class, clients, count, step, timeout: CALM_TIMEOUT };
        let times = schedule.run(&testbed.address, epoch).into_iter().map(|visit| visit.took);
        times.collect::<Option<Vec<_>>>().and_then(median).with_context(|| {
            format!("the service fails `{}` visitors even with no flood", class.name())
        })
    };
    let medians_from = |class| {
        // The first visit of each client also fetches the descriptor.
        let first = time(class, None)?;
        anyhow::Ok(match class {
            // `stock` must not see the service yet. It gets the time of the first visits of
            // `returning`, which was just as new to the service then.
            Class::Returning => vec![(Class::Stock, first), (class, time(class, None)?)],
            _ => vec![(class, time(class, Some(CALM_VISITS))?)],
        })
    };
    let medians = thread::scope(|scope| {
        let classes = testbed.clients.classes().filter(|&class| class != Class::Stock);
        let timed: Vec<_> = classes.map(|class| scope.spawn(move || medians_from(class))).collect();
        timed.into_iter().map(|class| join(class)?).collect::<Result<Vec<_>>>()
    })?;
    let download = download(testbed).and_then(|_| {
        let until = Instant::now() + CALM_DOWNLOADS;
        open_circuit_median(testbed, PAUSE, || until <= Instant::now())
    });
    Ok(Calm { medians: medians.concat(), download, effort: testbed.descriptors.effort() })
}

/// How long the larger page takes on a circuit that is open, after the first call has opened it.
fn download(testbed: &Testbed) -> Option<Duration> {
    let socks = testbed.clients.all_of(Class::Work).pop()?.with_timeout(RECOVERY_TIMEOUT);
    let began = Instant::now();
    let page =
        web::get(socks.connect(&testbed.address, DOWNLOAD_PORT).ok()?, &testbed.address, "/")
            .ok()?;
    (page.len() == DOWNLOAD_BYTES).then(|| began.elapsed())
}

/// The median of such downloads, one after each pause, until it is `over`. One that
/// fails counts as all the time that it was given.
pub(super) fn open_circuit_median(
    testbed: &Testbed,
    pause: Duration,
    over: impl Fn() -> bool,
) -> Option<Duration> {
    let next = || {
        // In short steps, so that the end of the flood is not missed.
        let until = Instant::now() + pause;
        while Instant::now() < until && !over() {
            thread::sleep(PAUSE / 2);
        }
        (!over()).then(|| download(testbed).unwrap_or(RECOVERY_TIMEOUT))
    };
    median(std::iter::from_fn(next).collect())
}

/// The time from the flood's end until the first of a run of quick visits begins.
pub(super) fn recovery(testbed: &Testbed, calm: Duration, ended: Instant) -> Option<Duration> {
    let client = testbed.clients.all_of(Class::Work).pop()?;
    let quick = (calm * 3 / 2).max(Duration::from_secs(1));
    let mut run = Vec::new();
    while run.len() < RECOVERED_VISITS {
        let began = ended.elapsed();
        if run.is_empty() && began >= RECOVERY_TIMEOUT {
            return None;
        }
        match visit(&client, &testbed.address, quick) {
            Some(_) => run.push(began),
            None => run.clear(),
        }
        thread::sleep(PAUSE);
    }
    run.first().copied()
}
