//! What one middle relay costs, ours and stock tor, between the same stock guards and exits.
//!
//! The transfers share the cores with both guards, both exits and the client, so their wall time does
//! not show what the relay could carry. The page therefore leaves the throughput rows out.

mod middle;
mod testbed;
mod traffic;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tearless_channel::Circuit;
use tearless_lab::{Program, StockTor};
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::report::{Report, Row, median};
use middle::{Length, MiddleRelay};
use testbed::Testbed;
pub(crate) use testbed::public_rules_at_one_address;
use traffic::{Backend, Direction};

const ROUNDS: usize = 3;
const BULK_CIRCUITS: usize = 8;
/// For each direction of each round.
const BULK_BYTES: u64 = 128_000_000;
/// Enough for congestion windows to open and buffers to reach their size.
const WARM_UP_BYTES: u64 = 16_000_000;
const HANDSHAKES: usize = 4000;
const OPEN_CIRCUITS: [usize; 2] = [1000, 10_000];
/// Lets DESTROY cells and deferred frees take effect before a reading.
const SETTLE: Duration = Duration::from_millis(1200);

/// Measures the `tearless` executable at this path beside stock tor.
pub fn run(tearless: &Path) -> Result<Report> {
    let tor = StockTor::find()?;
    let programs = [Program::Tearless(tearless.to_owned()), Program::Stock(tor.clone())];
    eprintln!("Starting a private network of stock tor.");
    let network = testbed::start_network(&tor)?;
    let rows = Runtime::new()?.block_on(async {
        let testbed = Testbed::join(&network).await?;
        let mut rows = forwarding(&testbed, &programs).await?;
        rows.push(handshakes(&testbed, &programs).await?);
        rows.extend(memory(&testbed, &programs).await?);
        anyhow::Ok(rows)
    })?;
    let method = format!(
        "The same traffic goes through one middle relay, ours and tor by turns, between stock \
         guards and exits. Every hop uses ntor-v3 and CGO. CPU is the relay's user and system time, \
         as the median of {ROUNDS} rounds of {} MB in each direction or of {HANDSHAKES} handshakes. \
         Cells are computed from the bytes, so cells that are not full make both costs read high. \
         tor forwards on one thread either way. Memory is the growth of a new process, read once.",
        BULK_BYTES / 1_000_000
    );
    Ok(Report { method, rows })
}

/// What a transfer took.
#[derive(Clone, Copy)]
struct Cost {
    cpu: Duration,
    wall: Duration,
}

/// One transfer towards the exit, and one towards the client.
struct Round {
    forward: Cost,
    backward: Cost,
}

async fn forwarding(testbed: &Testbed, programs: &[Program; 2]) -> Result<Vec<Row>> {
    let one_thread = transfers(testbed, programs, 1).await?;
    let two_threads = transfers(testbed, programs, 2).await?;
    let row = |name: &str, unit, rounds: &[Vec<Round>; 2], figure: &dyn Fn(&Round) -> f64| {
        let [ours, peer] = rounds.each_ref().map(|rounds| median(rounds.iter().map(figure)));
        Row::new(name, ours, peer, unit)
    };
    let per_cell = |cost: Cost| cost.cpu.as_nanos() as f64 / traffic::cells(BULK_BYTES);
    let both_ways = |round: &Round| (per_cell(round.forward) + per_cell(round.backward)) / 2.0;
    let gigabytes = 2.0 * BULK_BYTES as f64 / 1e9;
    let wall =
        |round: &Round| (round.forward.wall + round.backward.wall).as_secs_f64() * 1e3 / gigabytes;
    Ok(vec![
        row("cell", "ns of CPU", &two_threads, &both_ways),
        row("cell-forward", "ns of CPU", &two_threads, &|round| per_cell(round.forward)),
        row("cell-backward", "ns of CPU", &two_threads, &|round| per_cell(round.backward)),
        row("cell-1-thread", "ns of CPU", &one_thread, &both_ways),
        row("throughput-1-thread", "ms per GB", &one_thread, &wall),
        row("throughput-2-threads", "ms per GB", &two_threads, &wall),
    ])
}

/// The relays take turns, so that a change in the machine's load falls on both.
async fn transfers(
    testbed: &Testbed,
    programs: &[Program; 2],
    threads: usize,
) -> Result<[Vec<Round>; 2]> {
    eprintln!("Forwarding with NumCPUs {threads}.");
    let backend = Backend::start().await?;
    let mut ready = Vec::new();
    for program in programs {
        let relay = MiddleRelay::start(testbed, program, threads)?;
        let circuits = relay.open_circuits(testbed, Length::ToExit, BULK_CIRCUITS).await?;
        for direction in Direction::BOTH {
            transfer(&relay, &backend, &circuits, direction, WARM_UP_BYTES).await?;
        }
        ready.push((relay, circuits));
    }
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for ((relay, circuits), rounds) in ready.iter().zip(&mut rounds) {
            let send = |direction| transfer(relay, &backend, circuits, direction, BULK_BYTES);
            let forward = send(Direction::Forward).await?;
            let backward = send(Direction::Backward).await?;
            rounds.push(Round { forward, backward });
        }
    }
    Ok(rounds)
}

async fn transfer(
    relay: &MiddleRelay,
    backend: &Backend,
    circuits: &[Circuit],
    direction: Direction,
    bytes: u64,
) -> Result<Cost> {
    let cpu = relay.cpu_time()?;
    let began = Instant::now();
    let outcome = backend.transfer(circuits, direction, bytes).await;
    outcome.with_context(|| relay.describe_failure("a transfer failed"))?;
    Ok(Cost { cpu: relay.cpu_time()? - cpu, wall: began.elapsed() })
}

async fn handshakes(testbed: &Testbed, programs: &[Program; 2]) -> Result<Row> {
    eprintln!("Making handshakes.");
    let relays = [
        MiddleRelay::start(testbed, &programs[0], 2)?,
        MiddleRelay::start(testbed, &programs[1], 2)?,
    ];
    let mut rounds = [Vec::new(), Vec::new()];
    for relay in &relays {
        relay.open_circuits(testbed, Length::ToMiddle, BULK_CIRCUITS).await?;
    }
    for _ in 0..ROUNDS {
        for (relay, rounds) in relays.iter().zip(&mut rounds) {
            let before = relay.cpu_time()?;
            drop(relay.open_circuits(testbed, Length::ToMiddle, HANDSHAKES).await?);
            sleep(SETTLE).await;
            rounds.push((relay.cpu_time()? - before).as_secs_f64() * 1e6 / HANDSHAKES as f64);
        }
    }
    let [ours, peer] = rounds.map(median);
    Ok(Row::new("handshake", ours, peer, "µs of CPU"))
}

async fn memory(testbed: &Testbed, programs: &[Program; 2]) -> Result<Vec<Row>> {
    eprintln!("Holding circuits open.");
    let ours = bytes_per_circuit(testbed, &programs[0]).await?;
    let peer = bytes_per_circuit(testbed, &programs[1]).await?;
    let row = |(count, (ours, peer)): (usize, (f64, f64))| {
        Row::new(format!("memory-{count}"), ours, peer, "bytes per circuit")
    };
    Ok(OPEN_CIRCUITS.into_iter().zip(ours.into_iter().zip(peer)).map(row).collect())
}

/// The process is new, so that no earlier load has left it freed memory to use again.
async fn bytes_per_circuit(testbed: &Testbed, program: &Program) -> Result<Vec<f64>> {
    let relay = MiddleRelay::start(testbed, program, 2)?;
    let _holding_links_open = relay.open_circuits(testbed, Length::ToExit, BULK_CIRCUITS).await?;
    sleep(SETTLE).await;
    let before = relay.resident_bytes()?;
    let mut held = Vec::new();
    let mut figures = Vec::new();
    for count in OPEN_CIRCUITS {
        held.extend(relay.open_circuits(testbed, Length::ToExit, count - held.len()).await?);
        sleep(SETTLE).await;
        let grown = relay.resident_bytes()?.saturating_sub(before);
        ensure!(
            !held.iter().any(Circuit::is_closed),
            relay.describe_failure("a circuit was closed")
        );
        figures.push(grown as f64 / count as f64);
    }
    Ok(figures)
}
