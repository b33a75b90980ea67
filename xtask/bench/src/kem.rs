//! Key encapsulation beside "QSOR: Quantum-Safe Onion Routing" (Tables 3 to 5, Figure 2), and
//! the cost of our own upgrade, which `docs/spec/post-quantum-upgrade.md` specifies.
//!
//! Every case of a table runs once in each round, so that a busy machine slows all of them alike.
//! Times are the thread's CPU time, and the median round is reported.

mod circuits;
mod network;
mod onion;
mod operations;
mod paper;
mod schemes;
mod upgrade;

use std::path::Path;

use anyhow::{Context, Result};

use crate::report::Report;

const ROUNDS: usize = 51;

/// Measures everything, and draws Figure 2 as SVG if given a path.
pub fn run(plot: Option<&Path>) -> Result<Report> {
    let costs = operations::measure(ROUNDS)?;
    if let Some(path) = plot {
        operations::draw(path, &costs).with_context(|| format!("cannot draw {path:?}"))?;
    }
    let mut rows = operations::size_rows(&costs);
    rows.extend(operations::time_rows(&costs));
    rows.extend(circuits::rows(ROUNDS)?);
    rows.extend(upgrade::rows(ROUNDS)?);
    rows.extend(network::rows()?);
    let method = format!(
        "CPU times are the thread's, as the median of {ROUNDS} interleaved rounds. The rows in \
         milliseconds are wall time, as the median of {} on our own relays at {:?} a link, with \
         the descriptor in hand and no cap on bandwidth. The further tables repeat *QSOR: \
         Quantum-Safe Onion Routing*, by Tujner, Rooijakkers, van Heesch and Önen, with today's \
         schemes. The paper's figures are in brackets, and come from another machine and other \
         libraries. Its Kyber512 stands beside ML-KEM-512. Its SIKE has since been broken and its \
         NewHope was not standardised, so neither is run. Our RSA keys are counted in DER, and \
         RSA-1024 comes from a slower library than RSA-2048.",
        network::SAMPLES,
        network::DELAY
    );
    Ok(Report { method, rows })
}
