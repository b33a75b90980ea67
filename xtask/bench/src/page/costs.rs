//! The parts of the page that come from this crate's own benchmarks, whose results are rows of costs.

use anyhow::{Context, Result};

use super::markdown::{Markdown, figure};
use crate::report::{Report, Row};

/// How one benchmark's report is shown.
pub(super) struct Layout {
    pub(super) section: &'static str,
    pub(super) heading: &'static str,
    /// What the report's rows are compared with, if anything.
    peer: Option<&'static str>,
    /// The names of the rows in the main table, each with what it is the cost of.
    rows: &'static [(&'static str, &'static str)],
    /// Further tables: the prefix of their rows' names, and the paragraph before each.
    grids: &'static [(&'static str, &'static str)],
    /// The description of the benchmark's plot, if it has one.
    pub(super) plot: Option<&'static str>,
}

pub(super) const LAYOUTS: &[Layout] = &[
    Layout {
        section: "store",
        heading: "A cluster's store",
        peer: None,
        rows: &[
            ("calm-cpu", "The 15 exchanges a second of 30 machines"),
            ("calm-traffic", "What it sends in them"),
            ("calm-memory", "Its memory with no pass spent"),
            ("spend", "Spending a pass or a proof"),
            ("full-memory", "Its memory with a million passes spent"),
        ],
        grids: &[],
        plot: None,
    },
    Layout {
        section: "service",
        heading: "An onion service",
        peer: Some("tor"),
        rows: &[
            ("connection", "A connection, which is post-quantum with Tearless"),
            ("stock-connection", "A connection from stock tor"),
            ("megabyte", "A megabyte of a download"),
            ("circuit", "An open circuit"),
            ("stream", "An idle stream, which is too small to measure well"),
            ("service-start", "Starting and visiting one more service"),
            ("service-memory", "One more service"),
        ],
        grids: &[],
        plot: None,
    },
    Layout {
        section: "services",
        heading: "Hundreds of services",
        peer: Some("tor"),
        rows: &[
            ("peak", "Peak memory"),
            ("settled", "Settled memory"),
            ("answered", "Services that answered"),
        ],
        grids: &[],
        plot: None,
    },
    Layout {
        section: "crowds",
        heading: "Crowds of visitors",
        peer: Some("tor"),
        rows: &[
            ("circuits", "Circuits launched for 2,000 visits"),
            ("pages-median", "30 visits at once for 20 kB, through a 1 Mbit/s uplink: median"),
            ("pages-90th", "The same: 90th percentile"),
            ("steady-median", "Then 30 visits a second apart, while downloads fill it: median"),
            ("steady-90th", "The same: 90th percentile"),
            ("downloads", "Those downloads, meanwhile"),
            ("burst-median", "100 visits at once at 200 ms a link: median"),
            ("burst-90th", "The same: 90th percentile"),
        ],
        grids: &[],
        plot: None,
    },
    Layout {
        section: "junk",
        heading: "Refusing junk requests",
        peer: Some("Bare work"),
        rows: &[
            ("undecryptable", "A request of the greatest length that does not decrypt"),
            ("no-proof", "A sound request with no proof, dropped from the queue"),
            ("bad-proof", "A proof that fails only in Equi-X"),
            ("forged-pass", "A forged pass"),
        ],
        grids: &[
            ("rate/", "One core refuses this many. The bare work's figures are in brackets."),
            ("cores/", "These are by the wall's clock, on one core and on two."),
        ],
        plot: None,
    },
    Layout {
        section: "directory",
        heading: "A directory of the public network's size",
        peer: None,
        rows: &[
            ("path-onion", "Choosing a path to a given relay"),
            ("path-rendezvous", "Choosing a path to a rendezvous point"),
            ("path-exit", "Choosing a path to an exit"),
            ("idle", "A service's work while it is idle"),
            ("idle-written", "What it writes to disk meanwhile"),
            ("idle-memory", "Its memory afterwards"),
            ("peak-memory", "Its peak memory"),
        ],
        grids: &[],
        plot: None,
    },
    Layout {
        section: "relay",
        heading: "A relay",
        peer: Some("tor"),
        rows: &[
            ("cell", "Forwarding a cell, with `NumCPUs 2`"),
            ("cell-1-thread", "Forwarding a cell, with `NumCPUs 1`"),
            ("handshake", "Creating and destroying a circuit"),
            ("memory-1000", "An idle circuit among 1,000"),
            ("memory-10000", "An idle circuit among 10,000"),
        ],
        grids: &[],
        plot: None,
    },
    Layout {
        section: "cgo",
        heading: "Counter Galois Onion",
        peer: Some("Arti"),
        rows: &[
            ("forward", "A relay passes a cell on"),
            ("backward", "A relay passes a cell back"),
            ("originate", "The client sends"),
            ("receive", "The client receives"),
            ("relay-originate", "A relay or service sends"),
            ("relay-receive", "A relay or service receives"),
            ("client-pass", "The client wraps for a farther hop"),
            ("forward-batch", "A relay passes a batch on"),
            ("backward-batch", "A relay passes a batch back"),
        ],
        grids: &[(
            "",
            "These are the same roles with AES-256, on our slower code paths, and with the older \
             cipher tor1. Arti's figures are in brackets.",
        )],
        plot: None,
    },
    Layout {
        section: "equix",
        heading: "Equi-X",
        peer: Some("Arti"),
        rows: &[
            ("verify", "Checking a valid solution"),
            ("reject", "Refusing a wrong one"),
            ("solve", "Finding a solution"),
        ],
        grids: &[("", "These are our slower code paths, with Arti's figures in brackets.")],
        plot: None,
    },
    Layout {
        section: "arm",
        heading: "Instructions on ARM",
        peer: Some("Arti"),
        rows: &[
            ("forward", "CGO: a relay passes a cell on"),
            ("backward", "CGO: a relay passes a cell back"),
            ("originate", "CGO: the client sends"),
            ("receive", "CGO: the client receives"),
            ("relay-originate", "CGO: a relay or service sends"),
            ("relay-receive", "CGO: a relay or service receives"),
            ("client-pass", "CGO: the client wraps for a farther hop"),
            ("forward-batch", "CGO: a relay passes a batch on"),
            ("backward-batch", "CGO: a relay passes a batch back"),
            ("no-aes-forward", "CGO without AES: a relay passes a cell on"),
            ("no-aes-relay-originate", "CGO without AES: a relay or service sends"),
            ("no-aes-relay-receive", "CGO without AES: a relay or service receives"),
            ("verify", "Equi-X: checking a valid solution"),
            ("reject", "Equi-X: refusing a wrong one"),
            ("solve", "Equi-X: finding a solution"),
        ],
        grids: &[],
        plot: None,
    },
    Layout {
        section: "pass",
        heading: "Passes",
        peer: Some("Baseline"),
        rows: &[
            ("check", "Checking a valid pass"),
            ("refuse-forged", "Refusing a forged pass"),
            ("refuse-spent", "Refusing a spent pass"),
            ("shed", "Shedding a request that has no pass"),
            ("spent-memory", "Remembering a spent pass"),
            ("spent-pause", "The longest pause while that record grows"),
            ("table-1/rendezvous", "Table I: the handshakes of a rendezvous circuit"),
            ("table-1/validate", "Table I: validating a pass"),
            ("table-2/blind", "Table II: the client blinds a batch"),
            ("table-2/sign", "Table II: the service signs it"),
            ("table-2/unblind", "Table II: the client unblinds it"),
            ("table-2/present", "Table II: the client presents a pass"),
            ("table-2/verify", "Table II: the service verifies it"),
        ],
        grids: &[],
        plot: Some("The CPU time for each pass, by the size of its batch"),
    },
    Layout {
        section: "kem",
        heading: "Post-quantum encryption",
        peer: Some("Classical"),
        rows: &[
            ("hop-cpu/upgraded", "An upgraded hop to a relay, at both ends together"),
            ("hop-cpu/strict", "The same under `strict`"),
            ("build/upgraded", "Building three upgraded hops"),
            ("build/strict", "The same under `strict`"),
            ("connect/upgraded", "A stream on a new onion circuit"),
            ("connect/strict", "The same under `strict`"),
        ],
        grids: &[
            ("table-3/", "The paper's Table 3 has each scheme's sizes."),
            ("table-4/", "Its Table 4 has their times."),
            (
                "table-5/",
                "Its Table 5 sends a short message through three layers of a model protocol, which \
                 is not Tearless's handshake. A layer's key travels under RSA in SO, under a \
                 post-quantum scheme in QSO, and under both in HSO.",
            ),
        ],
        plot: Some("The CPU time of each scheme's three operations"),
    },
];

pub(super) fn find<'a>(report: &'a Report, name: &str) -> Result<&'a Row> {
    let row = report.rows.iter().find(|row| row.name == name);
    row.with_context(|| format!("the report has no row {name}"))
}

/// Our cost as a share of the peer's.
pub(super) fn share(row: &Row) -> Result<f64> {
    Ok(row.ours / row.peer.with_context(|| format!("the row {} has no peer", row.name))?)
}

impl Layout {
    pub(super) fn show(&self, page: &mut Markdown, report: &Report) -> Result<()> {
        page.paragraph(&report.method);
        let mut headings = vec!["Cost", "Unit", "Tearless"];
        if let Some(peer) = self.peer {
            headings.extend([peer, "Share"]);
        }
        let mut lines = Vec::new();
        for &(name, description) in self.rows {
            let row = find(report, name)?;
            let mut cells = vec![description.into(), row.unit.clone(), figure(row.ours)];
            if let Some(peer) = row.peer {
                cells.extend([figure(peer), format!("{:.2}", share(row)?)]);
            }
            lines.push(cells);
        }
        page.table(&headings, 2, &lines);
        for (prefix, introduction) in self.grids {
            grid(page, report, prefix, introduction);
        }
        Ok(())
    }
}

/// Shows the rows named `PREFIX` `LINE/COLUMN` as a table, with the peer's figures in brackets. A
/// report has such rows line by line, with the same columns in each.
fn grid(page: &mut Markdown, report: &Report, prefix: &str, introduction: &str) {
    let mut headings = vec![String::new()];
    let mut lines: Vec<Vec<String>> = Vec::new();
    for row in &report.rows {
        let place = row.name.strip_prefix(prefix).and_then(|rest| rest.rsplit_once('/'));
        let Some((line, column)) = place else { continue };
        let cell = match row.peer {
            Some(peer) => format!("{} ({})", figure(row.ours), figure(peer)),
            None => figure(row.ours),
        };
        match lines.last_mut() {
            Some(cells) if cells[0] == line => cells.push(cell),
            _ => lines.push(vec![line.into(), cell]),
        }
        if lines.len() == 1 {
            headings.push(format!("`{column}`, {}", row.unit));
        }
    }
    if !lines.is_empty() {
        page.paragraph(introduction);
        page.table(&Vec::from_iter(headings.iter().map(String::as_str)), 1, &lines);
    }
}
