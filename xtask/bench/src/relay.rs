//! What one middle relay costs, ours and stock tor, between the same stock guards and exits.
//!
//! `docs/relay-speed.md` gives the method and the figures.

mod circuits;
mod rig;
mod subject;
mod traffic;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tearless_channel::Circuit;
use tearless_lab::{Program, StockTor};
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::report::{Report, Row};
use crate::samples::median;
use circuits::Length;
use rig::Rig;
pub(crate) use rig::public_rules_at_one_address;
use subject::Subject;
use traffic::{Backend, Direction};

const ROUNDS: usize = 3;
const BULK_CIRCUITS: usize = 8;
/// For each direction of each round.
const BULK_BYTES: u64 = 128_000_000;
/// Enough for congestion windows to open and buffers to reach their size.
const WARM_UP_BYTES: u64 = 16_000_000;
const HANDSHAKES: usize = 4000;
const OPEN_CIRCUITS: [usize; 2] = [1000, 10_000];
/// For DESTROY cells and deferred frees to take effect before a reading.
const SETTLE: Duration = Duration::from_millis(1200);

/// Measures the `tearless` executable at this path beside stock tor.
pub fn run(tearless: &Path) -> Result<Report> {
    let tor = StockTor::find()?;
    let programs = [Program::Tearless(tearless.to_owned()), Program::Stock(tor.clone())];
    eprintln!("Starting a private network of stock tor.");
    let network = rig::start_network(&tor)?;
    let rows = Runtime::new()?.block_on(async {
        let rig = Rig::join(&network).await?;
        let mut rows = forwarding(&rig, &programs).await?;
        rows.push(handshakes(&rig, &programs).await?);
        rows.extend(memory(&rig, &programs).await?);
        anyhow::Ok(rows)
    })?;
    let method = format!(
        "One middle relay between stock guards and exits on loopback, with CGO on every hop. The \
         peer is stock tor.\nMedians of {ROUNDS} rounds, each of {} MB in both directions or \
         {HANDSHAKES} handshakes. Memory is read once.",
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

/// The costs of one round: towards the exit, and towards the client.
type Round = [Cost; 2];

async fn forwarding(rig: &Rig, programs: &[Program; 2]) -> Result<Vec<Row>> {
    let one = transfers(rig, programs, 1).await?;
    let two = transfers(rig, programs, 2).await?;
    let row = |name: &str, unit, rounds: &[Vec<Round>; 2], figure: &dyn Fn(&Round) -> f64| {
        let [ours, peer] = rounds.each_ref().map(|rounds| median(rounds.iter().map(figure)));
        Row { name: name.to_owned(), ours, peer, unit }
    };
    let per_cell = |cost: Cost| cost.cpu.as_nanos() as f64 / traffic::cells(BULK_BYTES);
    let both_ways = |round: &Round| (per_cell(round[0]) + per_cell(round[1])) / 2.0;
    let gigabytes = 2.0 * BULK_BYTES as f64 / 1e9;
    let wall = |round: &Round| (round[0].wall + round[1].wall).as_secs_f64() * 1e3 / gigabytes;
    Ok(vec![
        row("cell", "ns of CPU", &two, &both_ways),
        row("cell-forward", "ns of CPU", &two, &|round| per_cell(round[0])),
        row("cell-backward", "ns of CPU", &two, &|round| per_cell(round[1])),
        row("cell-1-thread", "ns of CPU", &one, &both_ways),
        row("throughput-1-thread", "ms per GB", &one, &wall),
        row("throughput-2-threads", "ms per GB", &two, &wall),
    ])
}

/// The relays take turns, so that a change in the machine's load falls on both.
async fn transfers(rig: &Rig, programs: &[Program; 2], threads: usize) -> Result<[Vec<Round>; 2]> {
    eprintln!("Forwarding with NumCPUs {threads}.");
    let backend = Backend::start().await?;
    let mut ready = Vec::new();
    for program in programs {
        let subject = Subject::start(rig, program, threads)?;
        let circuits = circuits::open(rig, &subject, Length::ToExit, BULK_CIRCUITS).await?;
        for direction in Direction::BOTH {
            transfer(&subject, &backend, &circuits, direction, WARM_UP_BYTES).await?;
        }
        ready.push((subject, circuits));
    }
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for ((subject, circuits), rounds) in ready.iter().zip(&mut rounds) {
            let [forward, backward] = Direction::BOTH
                .map(|direction| transfer(subject, &backend, circuits, direction, BULK_BYTES));
            rounds.push([forward.await?, backward.await?]);
        }
    }
    Ok(rounds)
}

async fn transfer(
    subject: &Subject,
    backend: &Backend,
    circuits: &[Circuit],
    direction: Direction,
    bytes: u64,
) -> Result<Cost> {
    let cpu = subject.cpu_time()?;
    let began = Instant::now();
    let outcome = backend.transfer(circuits, direction, bytes).await;
    outcome.with_context(|| subject.blame("a transfer failed"))?;
    Ok(Cost { cpu: subject.cpu_time()? - cpu, wall: began.elapsed() })
}

async fn handshakes(rig: &Rig, programs: &[Program; 2]) -> Result<Row> {
    eprintln!("Making handshakes.");
    let subjects = [Subject::start(rig, &programs[0], 2)?, Subject::start(rig, &programs[1], 2)?];
    let mut rounds = [Vec::new(), Vec::new()];
    for subject in &subjects {
        circuits::open(rig, subject, Length::ToSubject, BULK_CIRCUITS).await?;
    }
    for _ in 0..ROUNDS {
        for (subject, rounds) in subjects.iter().zip(&mut rounds) {
            let before = subject.cpu_time()?;
            drop(circuits::open(rig, subject, Length::ToSubject, HANDSHAKES).await?);
            sleep(SETTLE).await;
            rounds.push((subject.cpu_time()? - before).as_secs_f64() * 1e6 / HANDSHAKES as f64);
        }
    }
    let [ours, peer] = rounds.map(median);
    Ok(Row { name: "handshake".into(), ours, peer, unit: "µs of CPU" })
}

async fn memory(rig: &Rig, programs: &[Program; 2]) -> Result<Vec<Row>> {
    eprintln!("Holding circuits open.");
    let ours = bytes_per_circuit(rig, &programs[0]).await?;
    let peer = bytes_per_circuit(rig, &programs[1]).await?;
    let row = |(count, (ours, peer))| Row {
        name: format!("memory-{count}"),
        ours,
        peer,
        unit: "bytes per circuit",
    };
    Ok(OPEN_CIRCUITS.into_iter().zip(ours.into_iter().zip(peer)).map(row).collect())
}

/// The process is new, so that no earlier load has left it freed memory to use again.
async fn bytes_per_circuit(rig: &Rig, program: &Program) -> Result<Vec<f64>> {
    let subject = Subject::start(rig, program, 2)?;
    let _holding_links_open = circuits::open(rig, &subject, Length::ToExit, BULK_CIRCUITS).await?;
    sleep(SETTLE).await;
    let before = subject.resident_bytes()?;
    let mut held = Vec::new();
    let mut figures = Vec::new();
    for count in OPEN_CIRCUITS {
        held.extend(circuits::open(rig, &subject, Length::ToExit, count - held.len()).await?);
        sleep(SETTLE).await;
        let grown = subject.resident_bytes()?.saturating_sub(before);
        ensure!(!held.iter().any(Circuit::is_closed), subject.blame("a circuit was closed"));
        figures.push(grown as f64 / count as f64);
    }
    Ok(figures)
}
