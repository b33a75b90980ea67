//! Key encapsulation beside "QSOR: Quantum-Safe Onion Routing" (Tables 3 to 5, Figure 2).
//!
//! Every case of a table runs once in each round, so that a busy machine slows all of them alike.
//! Times are the thread's CPU time, and the median round is reported.

mod circuits;
mod network;
mod onion;
mod operations;
mod paper;
mod plot;
mod schemes;
mod upgrade;

use std::path::Path;

use anyhow::{Context, Result};

use crate::report::{Report, Row};

const ROUNDS: usize = 51;

/// Measures everything, and draws Figure 2 as SVG if given a path.
pub fn run(plot: Option<&Path>) -> Result<Report> {
    let costs = operations::measure()?;
    if let Some(path) = plot {
        plot::draw(path, &costs).with_context(|| format!("cannot draw {path:?}"))?;
    }
    let mut rows = operations::size_rows(&costs);
    rows.extend(operations::time_rows(&costs));
    rows.extend(circuits::rows()?);
    rows.extend(upgrade::rows()?);
    rows.extend(network::rows()?);
    let method = format!(
        "Thread CPU time: the median of {ROUNDS} interleaved rounds.\n\
         The peer of table-* is the QSOR paper's mean on its own machine, where it gives one; for \
         ML-KEM-512, its Kyber512.\n{}\n\
         The peer of hop-cpu, build and connect is the same without our upgrade. The last two are \
         medians of {}, in wall time, at {:?} a link.",
        paper::NOT_RUN,
        network::SAMPLES,
        network::DELAY
    );
    Ok(Report { method, rows })
}

/// A row beside the paper's figure, if there is one.
fn row(name: String, ours: f64, paper: Option<f64>, unit: &'static str) -> Row {
    Row { name, ours, peer: paper.unwrap_or(f64::NAN), unit }
}
