//! The memory of a daemon that hosts hundreds of services, ours and stock tor's.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use tearless_lab::{PrivateNetwork, Program, StockTor};

use super::Pair;
use crate::relay::public_rules_at_one_address;
use crate::report::{Report, Row, mebibytes};

/// A daemon has finished its uploads once it uses under a twentieth of a core for this long.
const QUIET: Duration = Duration::from_secs(10);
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
    ];
    let method = format!(
        "One daemon starts {services} new services on stock relays, and each is visited once. Its \
         memory has settled {SETTLE:?} after it has become idle. Both figures count all that is \
         resident, the program's own file included."
    );
    Ok(Report { method, rows })
}

struct Memory {
    peak: u64,
    settled: u64,
}

impl Memory {
    fn measure(
        network: &PrivateNetwork,
        program: &Program,
        visitor: &Program,
        services: usize,
    ) -> Result<Self> {
        eprintln!("Starting {services} services.");
        let hosting = Pair::start_mixed(network, program, visitor, services)?.into_service();
        let daemon = &hosting.daemon;
        loop {
            let before = daemon.cpu_time()?;
            sleep(QUIET);
            if daemon.cpu_time()? - before < QUIET / 20 {
                break;
            }
        }
        sleep(SETTLE);
        Ok(Self { peak: daemon.peak_resident_bytes()?, settled: daemon.all_resident_bytes()? })
    }
}
