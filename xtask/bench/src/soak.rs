//! Whether a service's memory and file descriptors stay flat under visits and floods.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use tearless_lab::StockTor;
use tearless_lab::flood::{Experiment, Round};

use crate::report::{Report, Row};

/// Loads a service run by the `tearless` executable at this path, for this many minutes.
pub fn run(tearless: &Path, minutes: u16) -> Result<Report> {
    let experiment = Experiment {
        tor: Some(StockTor::find()?),
        ..Experiment::new(tearless.to_owned(), 2000, 8, 20)
    };
    let time = Duration::from_secs(60 * u64::from(minutes));
    let rounds = experiment.soak(time, &|news| eprintln!("{news}"))?;
    ensure!(rounds.len() >= 3, "there was time for fewer than three rounds");
    let row = |name: String, ours, unit| Row { name, ours, peer: f64::NAN, unit };
    let mut rows = Vec::new();
    for (index, third) in ["first", "second", "last"].into_iter().enumerate() {
        let part = &rounds[rounds.len() * index / 3..rounds.len() * (index + 1) / 3];
        let most = |of: fn(&Round) -> f64| part.iter().map(of).fold(0.0, f64::max);
        let mebibytes = most(|round| round.resident_bytes as f64 / f64::from(1 << 20));
        rows.push(row(format!("memory-{third}"), mebibytes, "MiB"));
        rows.push(row(format!("descriptors-{third}"), most(|it| it.descriptors as f64), "files"));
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
