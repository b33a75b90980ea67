//! What an onion service costs, ours and stock tor's, each with a client of its own kind.

mod pair;

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use tearless_lab::{PrivateNetwork, Program, StockTor};

use crate::relay::public_rules_at_one_address;
use crate::report::{Report, Row};
use crate::samples::median;
pub(crate) use pair::Pair;

/// Few enough for the usual limit of 1,024 file descriptors.
const STREAMS: usize = 400;
const ROUNDS: usize = 3;
const MEGABYTES: u32 = 50;
/// Lets caches, pools and allocators reach their size.
const WARM_UP_VISITS: usize = 100;
/// For spare circuits, uploads and frees to be done before a reading.
const SETTLE: Duration = Duration::from_secs(3);

/// Measures the `tearless` executable at this path beside stock tor, at `scale` times 1,000 circuits
/// and 10 services.
pub fn run(tearless: &Path, scale: usize) -> Result<Report> {
    let tor = StockTor::find()?;
    eprintln!("Starting a private network of stock tor.");
    let network = PrivateNetwork::start(&tor, &public_rules_at_one_address())?;
    let ours = costs(&network, &Program::Tearless(tearless.to_owned()), scale)?;
    // tor's client slows to a crawl with thousands of isolated circuits.
    let peer = if scale == 1 { costs(&network, &Program::Stock(tor), 1)? } else { [f64::NAN; 6] };
    let names = [
        ("connection", "µs of CPU"),
        ("megabyte", "ms of CPU"),
        ("circuit", "bytes"),
        ("stream", "bytes"),
        ("service-start", "ms of CPU"),
        ("service-memory", "kB"),
    ];
    let row =
        |((name, unit), (ours, peer)): ((&str, _), _)| Row { name: name.into(), ours, peer, unit };
    let method = format!(
        "One service and one client of each kind, through stock relays on loopback. The peer is \
         stock tor.\n{} connections whose circuits stay open, {STREAMS} idle streams, the median of {ROUNDS} downloads of \
         {MEGABYTES} MB, and {} services in one daemon.",
        1000 * scale,
        10 * scale
    );
    Ok(Report {
        method,
        rows: names.into_iter().zip(ours.into_iter().zip(peer)).map(row).collect(),
    })
}

fn costs(network: &PrivateNetwork, program: &Program, scale: usize) -> Result<[f64; 6]> {
    let visits = 1000 * scale;
    let services = 10 * scale;
    eprintln!("Making {visits} connections.");
    let pair = Pair::start(network, program, 1)?;
    let read = |pair: &Pair| {
        sleep(SETTLE);
        anyhow::Ok((
            pair.service.daemon.cpu_time()?.as_secs_f64(),
            pair.service.daemon.resident_bytes()? as f64,
        ))
    };
    let alone = read(&pair)?;
    pair.visit(WARM_UP_VISITS)?;
    let before = read(&pair)?;
    let () = pair.visit(visits)?;
    let after = read(&pair)?;
    let [connection, circuit] =
        [after.0 - before.0, after.1 - before.1].map(|total| total / visits as f64);
    let streams = pair.open_streams(STREAMS)?;
    let stream = (read(&pair)?.1 - after.1) / STREAMS as f64;
    drop((streams, pair));

    eprintln!("Downloading.");
    let pair = Pair::start(network, program, 1)?;
    let download = |_| {
        let before = pair.service.daemon.cpu_time()?;
        pair.download(MEGABYTES)?;
        Ok((pair.service.daemon.cpu_time()? - before).as_secs_f64() / f64::from(MEGABYTES))
    };
    let megabyte = median((0..ROUNDS).map(download).collect::<Result<Vec<_>>>()?);
    drop(pair);

    eprintln!("Starting {services} services.");
    let many = read(&Pair::start(network, program, services)?)?;
    let [start, memory] =
        [many.0 - alone.0, many.1 - alone.1].map(|total| total / (services - 1) as f64);
    Ok([connection * 1e6, megabyte * 1e3, circuit, stream, start * 1e3, memory / 1e3])
}
