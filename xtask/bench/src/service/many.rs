//! The memory of a daemon that hosts hundreds of services, ours and stock tor's.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tearless_lab::{Daemon, PrivateNetwork, Program, StockTor};

use super::Pair;
use crate::relay::public_rules_at_one_address;
use crate::report::{Report, Row, mebibytes};

/// A daemon has finished its uploads once it uses under a tenth of a core for this long.
const QUIET: Duration = Duration::from_secs(10);
const LONGEST_START: Duration = Duration::from_secs(600);
/// Lets the allocator give freed memory back.
const SETTLE: Duration = Duration::from_secs(30);

/// Measures the `tearless` executable at this path beside stock tor, each with this many services.
pub fn run(tearless: &Path, services: usize) -> Result<Report> {
    let tor = StockTor::find()?;
    eprintln!("Starting a private network of stock tor.");
    let network = PrivateNetwork::start(&tor, &public_rules_at_one_address())?;
    let tearless = Program::Tearless(tearless.to_owned());
    let ours = Memory::measure(&network, &tearless, &tearless, services)?;
    let peer = Memory::measure(&network, &Program::Stock(tor), &tearless, services)?;
    let rows = vec![
        Row::new("peak", mebibytes(ours.peak), Some(mebibytes(peer.peak)), "MiB"),
        Row::new("settled", mebibytes(ours.settled), Some(mebibytes(peer.settled)), "MiB"),
        Row::new("answered", ours.answered as f64, Some(peer.answered as f64), "services"),
    ];
    let method = format!(
        "One daemon starts {services} new services on stock relays. When it has become idle, each \
         is visited once, and {SETTLE:?} later its memory has settled. Both figures count all that \
         is resident, the program's own file included. tor learns no timeouts."
    );
    Ok(Report { method, rows })
}

struct Memory {
    peak: u64,
    settled: u64,
    /// The services that answered a visit.
    answered: usize,
}

impl Memory {
    fn measure(
        network: &PrivateNetwork,
        program: &Program,
        visitor: &Program,
        services: usize,
    ) -> Result<Self> {
        eprintln!("Starting {services} services.");
        // Under its own load tor learns timeouts at which many of its services are never published.
        let options: &[_] = match program {
            Program::Stock(_) => &["LearnCircuitBuildTimeout 0"],
            _ => &[],
        };
        let pair = Pair::launch(network, program, visitor, services, options)?;
        wait_until_idle(&pair.service.daemon)?;
        let answered = pair.visit_all();
        let hosting = pair.into_service();
        let daemon = &hosting.daemon;
        sleep(SETTLE);
        let (peak, settled) = (daemon.peak_resident_bytes()?, daemon.all_resident_bytes()?);
        Ok(Self { peak, settled, answered })
    }
}

fn wait_until_idle(daemon: &Daemon) -> Result<()> {
    let began = Instant::now();
    loop {
        let before = daemon.cpu_time()?;
        sleep(QUIET);
        if daemon.cpu_time()? - before < QUIET / 10 {
            return Ok(());
        }
        ensure!(began.elapsed() < LONGEST_START, "a daemon is still busy after {LONGEST_START:?}");
    }
}
