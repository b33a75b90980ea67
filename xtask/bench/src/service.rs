//! What an onion service costs, ours and stock tor's, each with a client of its own kind,
//! and whether those costs stay flat over a long run.

pub mod many;
mod pair;

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use tearless_lab::flood::{Experiment, Round};
use tearless_lab::{PrivateNetwork, Program, StockTor};

use crate::relay::public_rules_at_one_address;
use crate::report::{Report, Row, mebibytes, median};
pub(crate) use pair::Pair;

/// Few enough for the usual limit of 1,024 file descriptors.
const STREAMS: usize = 400;
const VISITS: usize = 1000;
const ROUNDS: usize = 3;
const MEGABYTES: u32 = 50;
/// Lets caches, pools and allocators reach their size.
const WARM_UP_VISITS: usize = 100;
/// Lets preemptive circuits, uploads and deferred frees finish before a reading.
const SETTLE: Duration = Duration::from_secs(3);

/// Measures the `tearless` executable at this path beside stock tor, at `scale` times 1,000 circuits
/// and 10 services.
pub fn run(tearless: &Path, scale: usize) -> Result<Report> {
    let tor = StockTor::find()?;
    eprintln!("Starting a private network of stock tor.");
    let network = PrivateNetwork::start(&tor, &public_rules_at_one_address())?;
    let tearless = Program::Tearless(tearless.to_owned());
    let tor = Program::Stock(tor);
    let ours = costs(&network, &tearless, scale)?;
    eprintln!("Making {VISITS} connections from stock tor.");
    let from_stock = connection(&Pair::start_mixed(&network, &tearless, &tor, 1)?, VISITS)?;
    // tor's client slows to a crawl with thousands of isolated circuits.
    let peer = if scale == 1 { Some(costs(&network, &tor, 1)?) } else { None };
    let row = |name, unit, cost: fn(&Costs) -> f64| {
        Row::new(name, cost(&ours), peer.as_ref().map(cost), unit)
    };
    let rows = vec![
        row("connection", "µs of CPU", |costs| costs.connection.cpu_seconds * 1e6),
        Row::new(
            "stock-connection",
            from_stock.cpu_seconds * 1e6,
            peer.as_ref().map(|costs| costs.connection.cpu_seconds * 1e6),
            "µs of CPU",
        ),
        row("megabyte", "ms of CPU", |costs| costs.megabyte_cpu_seconds * 1e3),
        row("circuit", "bytes", |costs| costs.connection.resident_bytes),
        row("stream", "bytes", |costs| costs.stream.resident_bytes),
        row("service-start", "ms of CPU", |costs| costs.service.cpu_seconds * 1e3),
        row("service-memory", "kB", |costs| costs.service.resident_bytes / 1e3),
    ];
    let method = format!(
        "Our service and tor's have default settings and go through stock relays. Unless a row says \
         otherwise, each has a client of its own kind. The network has the public parameters, without the limits on one \
         address. CPU is the service's user and system time, and memory is the growth of its \
         resident anonymous pages. They are measured over {} connections whose circuits stay open, \
         {STREAMS} idle streams, the median of {ROUNDS} downloads of {MEGABYTES} MB, and {} \
         services in one daemon.",
        VISITS * scale,
        10 * scale
    );
    Ok(Report { method, rows })
}

/// What one more of each thing costs a service.
struct Costs {
    connection: Usage,
    stream: Usage,
    service: Usage,
    megabyte_cpu_seconds: f64,
}

#[derive(Clone, Copy)]
struct Usage {
    cpu_seconds: f64,
    resident_bytes: f64,
}

impl Usage {
    /// The service's, once it has settled.
    fn read(pair: &Pair) -> Result<Self> {
        sleep(SETTLE);
        Ok(Self {
            cpu_seconds: pair.service.daemon.cpu_time()?.as_secs_f64(),
            resident_bytes: pair.service.daemon.resident_bytes()? as f64,
        })
    }

    /// The growth since `earlier`, for each of the `count` things that caused it.
    fn each_since(self, earlier: Self, count: usize) -> Self {
        Self {
            cpu_seconds: (self.cpu_seconds - earlier.cpu_seconds) / count as f64,
            resident_bytes: (self.resident_bytes - earlier.resident_bytes) / count as f64,
        }
    }
}

/// What each of this many `visits` costs the service.
fn connection(pair: &Pair, visits: usize) -> Result<Usage> {
    pair.visit(WARM_UP_VISITS)?;
    let before = Usage::read(pair)?;
    pair.visit(visits)?;
    Ok(Usage::read(pair)?.each_since(before, visits))
}

fn costs(network: &PrivateNetwork, program: &Program, scale: usize) -> Result<Costs> {
    let visits = VISITS * scale;
    let services = 10 * scale;
    eprintln!("Making {visits} connections.");
    let pair = Pair::start(network, program, 1)?;
    let with_one_service = Usage::read(&pair)?;
    let connection = connection(&pair, visits)?;
    let after_visits = Usage::read(&pair)?;
    let streams = pair.open_streams(STREAMS)?;
    let with_streams = Usage::read(&pair)?;
    drop(streams);
    drop(pair);

    eprintln!("Downloading.");
    let pair = Pair::start(network, program, 1)?;
    let download = |_| {
        let before = pair.service.daemon.cpu_time()?;
        pair.download(MEGABYTES)?;
        Ok((pair.service.daemon.cpu_time()? - before).as_secs_f64() / f64::from(MEGABYTES))
    };
    let megabyte_cpu_seconds = median((0..ROUNDS).map(download).collect::<Result<Vec<_>>>()?);
    drop(pair);

    eprintln!("Starting {services} services.");
    let with_all_services = Usage::read(&Pair::start(network, program, services)?)?;
    Ok(Costs {
        connection,
        stream: with_streams.each_since(after_visits, STREAMS),
        service: with_all_services.each_since(with_one_service, services - 1),
        megabyte_cpu_seconds,
    })
}

/// Shows whether a service's memory and file descriptors stay flat under visits and floods.
pub fn soak(tearless: &Path, minutes: u16) -> Result<Report> {
    let experiment = Experiment {
        tor: Some(StockTor::find()?),
        ..Experiment::new(tearless.to_owned(), 2000, 8, 20)
    };
    let time = Duration::from_secs(60 * u64::from(minutes));
    let rounds = experiment.soak(time, &|news| eprintln!("{news}"))?;
    ensure!(rounds.len() >= 3, "there was time for fewer than three rounds");
    let mut rows = Vec::new();
    for (index, third) in ["first", "second", "last"].into_iter().enumerate() {
        let part = &rounds[rounds.len() * index / 3..rounds.len() * (index + 1) / 3];
        let most = |of: fn(&Round) -> f64| part.iter().map(of).fold(0.0, f64::max);
        let memory = most(|round| mebibytes(round.resident_bytes));
        let descriptors = most(|round| round.descriptors as f64);
        rows.push(Row::new(format!("memory-{third}"), memory, None, "MiB"));
        rows.push(Row::new(format!("descriptors-{third}"), descriptors, None, "files"));
    }
    let sum = |of: fn(&Round) -> u64| rounds.iter().map(of).sum::<u64>();
    let method = format!(
        "The highest reading in each third of {} rounds. They had {} requests in floods, and {} \
         visits of which {} got no page.",
        rounds.len(),
        sum(|round| round.requests),
        sum(|round| round.visits as u64),
        sum(|round| round.unserved.iter().map(|entry| entry.0 as u64).sum()),
    );
    Ok(Report { method, rows })
}
