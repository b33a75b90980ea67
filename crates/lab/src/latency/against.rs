//! What a user sees, with Tearless at both ends and with stock tor at both ends, on one network of
//! stock relays. Both run with their defaults, and are driven by the same SOCKS and control commands.

mod controller;
mod daemons;
mod stalls;

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Progress, Setup};
use crate::report::{Report, Sample, Section, Series, Statistic};
use crate::{PrivateNetwork, Program, StockTor};
use daemons::Testbed;

/// tor builds its spare circuits one a second, and has them all after this long.
const SETTLE: Duration = Duration::from_secs(6);
/// The time that tor needs to replace those that a visit has used.
const REFILL: Duration = Duration::from_secs(3);
const CACHED_VISITS: usize = 3;
/// How long after a restart the second client asks.
const LATER: Duration = Duration::from_secs(5);
/// After this many visits most relays have links to each other, as they do on the public network.
const OPENING_VISITS: usize = 8;

/// A measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Row {
    /// A client's start, from an empty directory.
    Bootstrap,
    /// A service's start, from an empty directory, until a client has its reply.
    Start,
    /// A client's first connection, and then new circuits with the descriptor cached.
    Connection,
    /// `kill -9` and restart of a service, whose stock clients hold its old descriptor.
    Restart,
    /// New circuits while relays stall.
    Stall,
}

/// A run against stock tor.
#[derive(Clone, Debug)]
pub struct Against {
    /// The network and the samples. Relays stall only for [`Row::Stall`].
    pub setup: Setup,
    /// What to measure.
    pub rows: Vec<Row>,
    /// The visits from which each side can learn its timeouts, before relays stall.
    pub warm_up: usize,
    /// The `tearless` executable.
    pub tearless: PathBuf,
    /// Runs the relays, and the other side.
    pub tor: StockTor,
}

/// A value for each side of the comparison: first ours, and then tor's.
type Sides<T> = [T; 2];

impl Against {
    /// Runs it. It blocks, and leaves no process behind.
    pub fn run(&self, progress: Progress<'_>) -> Result<Report> {
        let Setup { relays, links, timeout, .. } = self.setup;
        self.setup.check()?;
        ensure!(
            self.setup.stalling > 0.0 || !self.rows.contains(&Row::Stall),
            "the stall row needs a share of stalling relays above 0"
        );
        progress("Starting a private network of stock tor");
        let network = PrivateNetwork::start(&self.tor, &self.setup.network_config())?;
        // Daemons sync their files, and must not wait behind a build that has just ended.
        rustix::fs::syncfs(File::open(network.directory())?)?;
        let testbed = Testbed::new(&network, timeout)?;
        both(self.programs(), |program| testbed.pair(&program)?.warm_up(OPENING_VISITS))?;

        let mut sections = Vec::new();
        for row in &self.rows {
            sections.extend(match row {
                Row::Bootstrap => self.bootstrap(&testbed, progress)?,
                Row::Start => self.start(&testbed, progress)?,
                Row::Connection => self.connection(&testbed, progress)?,
                Row::Restart => self.restart(&testbed, progress)?,
                Row::Stall => vec![stalls::measure(self, &network, &testbed, progress)?],
            });
        }
        let rules = self.setup.rules();
        let conditions = format!("{relays} relays of stock tor, on real sockets{rules}. {links}.");
        Ok(Report { conditions, timeout, sections })
    }

    fn programs(&self) -> Sides<Program> {
        [Program::Tearless(self.tearless.clone()), Program::Stock(self.tor.clone())]
    }

    fn bootstrap(&self, testbed: &Testbed<'_>, progress: Progress<'_>) -> Result<Vec<Section>> {
        progress("Timing clients' bootstraps");
        // They go one at a time, since starting is the one thing here that keeps a core busy.
        let samples = self.alternate(1, |program| {
            let mut client = testbed.client(program)?;
            Ok(client.bootstrapped().map(|()| client.started.elapsed()).map_err(reason))
        })?;
        let note = "From an empty directory, until the control port says 100%.";
        Ok(vec![section("Client bootstrap", note, samples)])
    }

    fn start(&self, testbed: &Testbed<'_>, progress: Progress<'_>) -> Result<Vec<Section>> {
        progress("Timing services' starts");
        let samples = self.alternate(self.setup.side_by_side, |program| {
            let mut client = testbed.client(program)?;
            client.bootstrapped()?;
            let mut service = testbed.service(program)?;
            let address = service.published().map_err(reason);
            Ok(address.and_then(|address| client.reply(&address, service.started)))
        })?;
        let note =
            "The service's directory is empty. The client asks once it has reported an upload.";
        Ok(vec![section("Service start to a new client's first reply", note, samples)])
    }

    fn connection(&self, testbed: &Testbed<'_>, progress: Progress<'_>) -> Result<Vec<Section>> {
        progress("Timing connections");
        let samples = self.alternate(self.setup.side_by_side, |program| {
            let pair = testbed.pair(program)?;
            let visit_after = |time| {
                pause(time);
                pair.visit()
            };
            Ok((visit_after(SETTLE), [REFILL; CACHED_VISITS].map(visit_after)))
        })?;
        let first =
            samples.each_ref().map(|side| side.iter().map(|(first, _)| first.clone()).collect());
        let cached = samples.map(|side| side.into_iter().flat_map(|(_, cached)| cached).collect());
        Ok(vec![
            section(
                "First connection to first reply byte",
                "Client and service are new, and have had time to build their spare circuits.",
                first,
            ),
            section(
                "New circuit with the descriptor cached",
                "The same clients, with new SOCKS credentials each time.",
                cached,
            ),
        ])
    }

    fn restart(&self, testbed: &Testbed<'_>, progress: Progress<'_>) -> Result<Vec<Section>> {
        progress("Timing services' restarts");
        let stock = Program::Stock(self.tor.clone());
        // These can wait for minutes, and do little meanwhile.
        let samples = self.alternate(4 * self.setup.side_by_side, |program| {
            let mut service = testbed.service(program)?;
            let address = service.published()?;
            let clients = both([(); 2], |()| {
                let mut client = testbed.client(&stock)?;
                client.bootstrapped()?;
                let reply = client.reply(&address, Instant::now()).map_err(anyhow::Error::msg);
                reply.map(|_| client).context("a service was out of reach before its restart")
            })?;
            pause(REFILL);
            let service = service.kill_and_restart()?;
            both([(&clients[0], Duration::ZERO), (&clients[1], LATER)], |(client, delay)| {
                thread::sleep(delay);
                Ok(client.reply(&address, service.started))
            })
        })?;
        let of = |client: usize| {
            samples.each_ref().map(|side| side.iter().map(|it| it[client].clone()).collect())
        };
        let note = "From the start that follows kill -9, until a stock client that holds the old \
                    descriptor has a reply.";
        Ok(vec![
            section("Restart, a stock client asks at once", note, of(0)),
            section(&format!("Restart, a stock client asks after {LATER:?}"), note, of(1)),
        ])
    }

    /// Runs `trial` for each side by turns, up to `lanes` at a time.
    fn alternate<T: Send>(
        &self,
        lanes: usize,
        trial: impl Fn(&Program) -> Result<T> + Sync,
    ) -> Result<Sides<Vec<T>>> {
        let programs = self.programs();
        let next = AtomicUsize::new(0);
        let count = 2 * self.setup.samples;
        let done = at_once(0..lanes.min(count), |lane| {
            // Lanes begin apart, so that daemons do not start together and fight for the cores.
            pause(Duration::from_secs(lane as u64));
            let turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let turns = turns.take_while(|turn| *turn < count);
            let done = turns.map(|turn| Ok((turn % 2, trial(&programs[turn % 2])?)));
            done.collect::<Result<Vec<_>>>().inspect_err(|_| next.store(count, Relaxed))
        })?;
        let mut sides = [Vec::new(), Vec::new()];
        for (side, outcome) in done.into_iter().flatten() {
            sides[side].push(outcome);
        }
        Ok(sides)
    }
}

fn section(title: &str, note: &str, [ours, tors]: Sides<Vec<Sample>>) -> Section {
    Section {
        title: title.into(),
        note: note.into(),
        series: vec![Series::new("Tearless", ours), Series::new("tor", tors)],
        compare_by: Some(Statistic::Median),
        ..Section::default()
    }
}

fn reason(error: anyhow::Error) -> String {
    error.to_string()
}

/// Sleeps for `time` and up to a second more. tor acts once a second, and samples must not keep step
/// with that.
fn pause(time: Duration) {
    thread::sleep(time + Duration::from_secs_f64(rand::random()));
}

/// Works on each item on a thread of its own.
fn at_once<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.map(|it| it.map_err(|_| anyhow!("a thread of the lab panicked"))?).collect()
    })
}

fn both<I: Send, T: Send>(items: [I; 2], work: impl Fn(I) -> Result<T> + Sync) -> Result<[T; 2]> {
    at_once(items, work)?.try_into().ok().context("two items have two results")
}
