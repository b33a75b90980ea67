//! How a service answers many visitors, ours beside stock tor's: the circuits that it launches for
//! them, and their wait when its uplink is full or the network is slow.
//!
//! Both services are on one network and are visited at the same time, so that whatever else the
//! machine does slows them alike.

mod controller;
mod testbed;

use std::num::NonZeroU64;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tearless_lab::{Program, StockTor};

use crate::report::{Report, Row};
use controller::Controller;
use testbed::{LARGE, PATIENCE, Page, Plan, SMALL, Testbed, at_once, both};

const COUNTED_VISITS: usize = 2000;
const COUNTED_AT_ONCE: usize = 50;
/// Lets a service replace the spare circuits that the last visits took.
const SETTLE: Duration = Duration::from_secs(3);

const UPLINK_KBIT: u64 = 1000;
const UPLINK_DELAY: Duration = Duration::from_millis(50);
const DOWNLOADS: usize = 4;
/// The time in which the downloads fill every queue on the way.
const FILLING: Duration = Duration::from_secs(15);
const UPLINK_VISITS: usize = 30;
const BETWEEN_UPLINK_VISITS: Duration = Duration::from_secs(1);

const BURST_DELAY: Duration = Duration::from_millis(200);
const BURST_VISITS: usize = 100;

/// What to measure.
#[derive(clap::Args)]
pub struct Options {
    /// Run only these [default: all]
    #[arg(value_enum)]
    scenes: Vec<Scene>,
    /// Visit each service with clients of its own kind, in place of stock tor
    #[arg(long)]
    own_clients: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Scene {
    /// The circuits that are launched for 2,000 visits
    Circuits,
    /// 30 visits that fill a 1 Mbit/s uplink, and 30 while downloads do
    Uplink,
    /// 100 visits at once, at 200 ms a link
    Burst,
}

/// Measures the `tearless` executable at this path beside stock tor.
pub fn run(tearless: &Path, options: &Options) -> Result<Report> {
    let tor = StockTor::find()?;
    let plan = Plan {
        services: [Program::Tearless(tearless.to_owned()), Program::Stock(tor.clone())],
        tor,
        has_own_clients: options.own_clients,
        clients: 5,
        delay: Duration::ZERO,
        uplink: None,
    };
    let measure = |scene| match scene {
        _ if !options.scenes.is_empty() && !options.scenes.contains(&scene) => Ok(Vec::new()),
        Scene::Circuits => count_circuits(&plan),
        Scene::Uplink => visit_through_full_uplink(&plan),
        Scene::Burst => visit_in_a_burst(&plan),
    };
    // The first keeps the cores busy, and the other two mostly wait.
    let mut rows = measure(Scene::Circuits)?;
    rows.extend(both([Scene::Uplink, Scene::Burst], measure)?.into_iter().flatten());
    let visitors = if options.own_clients { "clients of their own kind" } else { "stock clients" };
    let method = format!(
        "Our service and tor's have default settings, and are visited at the same time by \
         {visitors}, through stock relays under the public rules. Stock clients learn no timeouts. \
         A visit fetches {} bytes over a new circuit, with the descriptor in hand, and \
         one that fails counts as {PATIENCE:?}. Circuits are those of every purpose that the service \
         reports to a controller, with {COUNTED_AT_ONCE} visits at a time and no delay on the \
         links. Behind the narrow uplink, links take {} ms. Its {DOWNLOADS} downloads fill the lab's \
         buffers, which hold over a second of data for either service.",
        SMALL.bytes,
        UPLINK_DELAY.as_millis()
    );
    Ok(Report { method, rows })
}

fn count_circuits(plan: &Plan) -> Result<Vec<Row>> {
    eprintln!("Counting the circuits for {COUNTED_VISITS} visits.");
    let testbed = Testbed::start(plan)?;
    let [ours, tors] = both(testbed.sites(), |site| {
        let count = Controller::follow(&site.control_port(), "CIRC")?.count_launches(|| {
            at_once(0..COUNTED_AT_ONCE, |first| {
                let mut visits = (first..COUNTED_VISITS).step_by(COUNTED_AT_ONCE);
                ensure!(
                    visits.all(|number| site.visit(number, SMALL) < PATIENCE),
                    "a visit failed"
                );
                Ok(())
            })?;
            sleep(SETTLE);
            Ok(())
        })?;
        ensure!(count >= COUNTED_VISITS / 2, "a service reported only {count} circuits");
        Ok(count as f64)
    })?;
    Ok(vec![Row::new("circuits", ours, tors, "circuits")])
}

fn visit_through_full_uplink(plan: &Plan) -> Result<Vec<Row>> {
    eprintln!("Visiting through a full uplink.");
    let uplink = NonZeroU64::new(UPLINK_KBIT * 125);
    let testbed = Testbed::start(&Plan { delay: UPLINK_DELAY, uplink, ..plan.clone() })?;
    let mut rows = time_visits("pages", &testbed, LARGE, UPLINK_VISITS, Duration::ZERO)?;

    let received = [AtomicU64::new(0), AtomicU64::new(0)];
    let is_over = AtomicBool::new(false);
    let download = |number: usize| {
        let side = number % 2;
        testbed.sites()[side].download(number / 2, &received[side], &is_over)
    };
    let measure = || -> Result<Vec<Row>> {
        sleep(FILLING);
        let began = Instant::now();
        received.iter().for_each(|bytes| bytes.store(0, Relaxed));
        rows.extend(time_visits("steady", &testbed, SMALL, UPLINK_VISITS, BETWEEN_UPLINK_VISITS)?);
        let megabytes = received.each_ref().map(|bytes| bytes.load(Relaxed).max(1) as f64 / 1e6);
        let [ours, tors] = megabytes.map(|megabytes| began.elapsed().as_secs_f64() / megabytes);
        rows.push(Row::new("downloads", ours, tors, "s/MB"));
        Ok(rows)
    };
    thread::scope(|scope| {
        let downloads = scope.spawn(|| at_once(0..2 * DOWNLOADS, download));
        let rows = measure();
        is_over.store(true, Relaxed);
        downloads.join().expect("it does not panic")?;
        rows
    })
}

fn visit_in_a_burst(plan: &Plan) -> Result<Vec<Row>> {
    eprintln!("Making {BURST_VISITS} visits at once.");
    let testbed = Testbed::start(&Plan { delay: BURST_DELAY, clients: 10, ..plan.clone() })?;
    time_visits("burst", &testbed, SMALL, BURST_VISITS, Duration::ZERO)
}

/// The median and the 90th percentile of `count` visits to each service, which begin `interval`
/// apart.
fn time_visits(
    name: &str,
    testbed: &Testbed,
    page: Page,
    count: usize,
    interval: Duration,
) -> Result<Vec<Row>> {
    let [ours, tors] = both(testbed.sites(), |site| {
        let mut times = at_once(0..count, |number| {
            // The two services' visits share the clients, and neither may always come first.
            sleep(interval * number as u32 + Duration::from_millis(rand::random_range(0..100)));
            Ok(site.visit(number, page))
        })?;
        times.sort_unstable();
        Ok(times)
    })?;
    let row = |(statistic, index): (&str, usize)| {
        let [ours, tors] = [ours[index], tors[index]].map(|time| 1e3 * time.as_secs_f64());
        Row::new(format!("{name}-{statistic}"), ours, tors, "ms")
    };
    Ok([("median", count / 2), ("90th", count * 9 / 10)].map(row).into())
}
