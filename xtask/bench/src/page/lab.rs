//! The parts of the page that come from the JSON of `tearless lab flood` and `tearless lab latency`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;

use super::markdown::{Markdown, figure};
use crate::results::Results;
use crate::sections::{FLOOD_COMMAND, FLOODS, SERVICES};

const CLASSES: [&str; 4] = ["pass", "work", "stock", "returning"];

#[derive(Deserialize)]
struct FloodOutcome {
    offered_per_s: f64,
    calm_median_ms: f64,
    visitors: BTreeMap<String, Visits>,
    lab: LabLoad,
}

#[derive(Deserialize)]
struct Visits {
    tried: u32,
    served: u32,
    median_ms: Option<f64>,
}

#[derive(Deserialize)]
struct LabLoad {
    busiest_percent: f64,
}

impl Visits {
    /// Rounded down, so that 100% means everyone.
    fn share(&self) -> String {
        format!("{}%", 100 * self.served / self.tried.max(1))
    }

    fn share_and_median(&self) -> String {
        match self.median_ms {
            Some(median) => format!("{} ({:.1})", self.share(), median / 1e3),
            None => self.share(),
        }
    }
}

pub(super) fn floods(page: &mut Markdown, results: &Results) -> Result<()> {
    page.line(&format!("    tearless {FLOOD_COMMAND} FLAGS --service tearless|tor"));
    page.paragraph(
        "The lab floods one service under the public network's rules, through stock guards. Both \
         services have proof of work on, and one core. Each cell gives the share of a \
         [class of visitors](development/lab.md#floods) that got a page, and in brackets their \
         median time in seconds. `pass` and `work` are Tearless clients, and the others are stock \
         tor. `returning` visitors hold a descriptor from before the flood. tor revises its effort \
         only every five minutes, so these runs show it before its first revision.",
    );
    let mut lines = Vec::new();
    let mut flags = Vec::new();
    for flood in &FLOODS {
        for (service, service_name) in SERVICES {
            let section = flood.section_name(service);
            let Some(outcome) = results.get::<FloodOutcome>(&section)? else { continue };
            let mut cells = vec![flood.description.into(), service_name.into()];
            for class in CLASSES {
                let visits = outcome.visitors.get(class);
                cells.push(visits.map(Visits::share_and_median).unwrap_or_default());
            }
            cells.push(format!("{:.1}", outcome.calm_median_ms / 1e3));
            cells.push(figure(outcome.offered_per_s));
            cells.push(format!("{}%", outcome.lab.busiest_percent));
            lines.push(cells);
            flags.push(vec![flood.description.into(), format!("`{}`", flood.flags)]);
        }
    }
    flags.dedup();
    let classes = CLASSES.map(|class| format!("`{class}`"));
    let mut headings = vec!["Flood", "Service"];
    headings.extend(classes.iter().map(String::as_str));
    headings.extend(["Calm visit, s", "Requests a second", "Lab's peak load"]);
    page.table(&headings, 2, &lines);
    page.paragraph(
        "The lab's relays, the flood and the visitors share the remaining cores. Where their load \
         nears 100%, the times include the lab's own queues.",
    );
    page.table(&["Flood", "`FLAGS`"], 2, &flags);
    Ok(())
}

/// The README's table of the floods that have been run against both services.
pub(super) fn flood_headlines(readme: &mut Markdown, results: &Results) -> Result<()> {
    let mut lines = Vec::new();
    for flood in &FLOODS {
        let mut cells = vec![flood.description.to_owned()];
        for (service, _) in SERVICES {
            let outcome = results.get::<FloodOutcome>(&flood.section_name(service))?;
            cells.extend(outcome.and_then(|it| it.visitors.get("returning").map(Visits::share)));
        }
        if cells.len() == 1 + SERVICES.len() {
            lines.push(cells);
        }
    }
    if !lines.is_empty() {
        readme.paragraph(
            "These are the stock tor visitors who were served in a flood's first minute or two, of \
             those who held a descriptor from before it:",
        );
        readme.table(&["Flood", "Tearless", "tor, with its defence on"], 1, &lines);
    }
    Ok(())
}

/// What `lab latency` prints when it compares two sides.
#[derive(Deserialize)]
pub(super) struct Comparisons {
    conditions: String,
    sections: Vec<Experiment>,
    rows: Vec<Comparison>,
}

#[derive(Deserialize)]
struct Experiment {
    title: String,
    note: String,
    series: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    count: u32,
    failed: u32,
}

#[derive(Deserialize)]
struct Comparison {
    name: String,
    statistic: String,
    ours: f64,
    peer: f64,
}

impl Comparison {
    fn statistic(&self) -> &str {
        if self.statistic == "p90" { "90th percentile" } else { &self.statistic }
    }

    fn times(&self) -> [String; 2] {
        [self.ours, self.peer].map(figure)
    }
}

impl Comparisons {
    pub(super) fn show(&self, page: &mut Markdown, method: &str, sides: [&str; 2]) {
        page.paragraph(&format!(
            "{method} The network: {} A failed sample counts as the whole timeout.",
            self.conditions
        ));
        let mut lines = Vec::new();
        for row in &self.rows {
            let Some(experiment) = self.sections.iter().find(|it| it.title == row.name) else {
                continue;
            };
            let mut cells = vec![row.name.clone(), experiment.note.clone(), row.statistic().into()];
            cells.extend(row.times());
            let failures = experiment.series.iter().map(|it| format!("{}/{}", it.failed, it.count));
            cells.push(Vec::from_iter(failures).join(", "));
            lines.push(cells);
        }
        let [ours, peer] = sides;
        page.table(&["Seconds", "What is timed", "Statistic", ours, peer, "Failed"], 3, &lines);
    }

    /// The README's table, which leaves out the rarer cases.
    pub(super) fn show_headlines(&self, readme: &mut Markdown) {
        let is_usual =
            |row: &&Comparison| row.statistic == "median" && !row.name.contains("Restart");
        let mut lines = Vec::new();
        for row in self.rows.iter().filter(is_usual) {
            let [ours, peer] = row.times();
            lines.push(vec![row.name.clone(), ours, peer]);
        }
        readme.paragraph("These are median times on stock relays, with one program at both ends:");
        readme.table(&["Seconds", "Tearless", "tor"], 1, &lines);
    }
}
