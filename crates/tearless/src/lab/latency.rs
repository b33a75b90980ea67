//! `tearless lab latency`: time every step of publishing a service and connecting to it.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ValueEnum, value_parser};
use tearless_lab::StockTor;
use tearless_lab::latency::{Against, Experiment, Row, Setup, Shortcut};

use super::flags::LinkFlags;

const YEAR: u64 = 365 * 24 * 3600;
const EXPERIMENTS: [(&str, Experiment); 6] = [
    ("publication", Experiment::Publication),
    ("connection", Experiment::Connection),
    ("transfer", Experiment::Transfer),
    ("durability", Experiment::Durability),
    ("restart", Experiment::Restart),
    ("early-visit", Experiment::EarlyVisit),
];
const ROWS: [(&str, Row); 5] = [
    ("bootstrap", Row::Bootstrap),
    ("start", Row::Start),
    ("connection", Row::Connection),
    ("restart", Row::Restart),
    ("stall", Row::Stall),
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// What to measure
    #[arg(value_name = "EXPERIMENT", value_parser = one_of(EXPERIMENTS))]
    #[arg(default_values = ["publication", "connection", "transfer", "durability"])]
    experiments: Vec<Experiment>,
    /// Run in memory, on a clock that skips every wait and does not count computing
    #[arg(long = "virtual")]
    is_virtual: bool,
    /// Samples of each time [default: 20; with --virtual 1000, or 100 for --gains; with --against 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    samples: Option<u32>,
    /// Samples taken at a time [default: 4; with --virtual 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=32))]
    side_by_side: Option<u8>,
    /// When a sample is given up [default: 60; with --virtual 10800]
    #[arg(long, value_name = "SECONDS", value_parser = seconds())]
    patience: Option<Duration>,

    /// Relays besides the authorities
    #[arg(long, value_name = "N", default_value_t = Setup::real().relays)]
    relays: u16,
    #[command(flatten)]
    links: LinkFlags,
    /// Keep the public network's rules: its parameters, and its limits on each address
    #[arg(long)]
    public_rules: bool,
    /// The share of relays that stall as a sample begins [default: 0; with --against 0.1]
    #[arg(long, value_name = "SHARE")]
    stalling: Option<f64>,
    /// How long they pass nothing on
    #[arg(long, value_name = "SECONDS", value_parser = seconds(), default_value = "20")]
    stall: Duration,
    /// The share of descriptor uploads that fail
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    failing_uploads: f64,
    /// How long durability holds each connection [default: 30; with --virtual 14400]
    #[arg(long, value_name = "SECONDS", value_parser = seconds())]
    hold: Option<Duration>,
    /// The mean time between one relay's failures meanwhile [default: 18 times --hold]
    #[arg(long, value_name = "SECONDS", value_parser = seconds())]
    relay_lifetime: Option<Duration>,

    /// Switch these shortcuts off
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = shortcut())]
    without: Vec<Shortcut>,
    /// Try two introduction points at once
    #[arg(long)]
    parallel_introductions: bool,
    /// Instead, show what each shortcut gains, or only these
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = shortcut())]
    #[arg(num_args = 0.., conflicts_with = "experiments")]
    gains: Option<Vec<Shortcut>>,

    /// Instead, compare with stock tor from outside, on a network of stock relays
    #[arg(long, value_enum, value_name = "PEER")]
    #[arg(conflicts_with_all = ["experiments", "is_virtual", "gains", "without"])]
    #[arg(conflicts_with_all = ["parallel_introductions", "failing_uploads", "hold", "relay_lifetime"])]
    against: Option<Peer>,
    /// With --against, measure only these
    #[arg(long, value_name = "ROW", value_delimiter = ',', requires = "against")]
    #[arg(value_parser = one_of(ROWS))]
    rows: Option<Vec<Row>>,
    /// With --against, the visits from which both sides learn their timeouts before relays stall
    #[arg(long, value_name = "N", default_value_t = 120, requires = "against")]
    #[arg(value_parser = value_parser!(u16).range(1..=2000))]
    warm_up: u16,

    /// Also write the table as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also write a page with histograms and a waterfall
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Report as JSON, with every sample
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Peer {
    Tor,
}

fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.map(|(name, _)| name)).try_map(move |given| {
        let chosen = choices.iter().find(|(name, _)| *name == given);
        chosen.map(|&(_, value)| value).ok_or("unknown")
    })
}

fn shortcut() -> impl TypedValueParser<Value = Shortcut> {
    one_of(Shortcut::ALL.map(|shortcut| (shortcut.name(), shortcut)))
}

fn seconds() -> impl TypedValueParser<Value = Duration> {
    value_parser!(u64).range(1..=YEAR).map(Duration::from_secs)
}

impl Args {
    fn setup(&self) -> Setup {
        let mut usual = if self.is_virtual { Setup::in_virtual_time() } else { Setup::real() };
        if self.against.is_some() {
            usual.samples = 8;
            usual.stalling = 0.1;
        } else if self.gains.is_some() {
            usual.samples = usual.samples.min(100);
        }
        if self.parallel_introductions {
            usual.shortcuts.insert(Shortcut::ParallelIntroductions);
        }
        usual.shortcuts.retain(|shortcut| !self.without.contains(shortcut));
        Setup {
            relays: self.relays,
            links: self.links.shape(usual.links.delay),
            public_rules: self.public_rules,
            stalling: self.stalling.unwrap_or(usual.stalling),
            stall: self.stall,
            failing_uploads: self.failing_uploads,
            hold: self.hold.unwrap_or(usual.hold),
            relay_lifetime: self.relay_lifetime,
            samples: self.samples.map_or(usual.samples, |count| count as usize),
            side_by_side: self.side_by_side.map_or(usual.side_by_side, usize::from),
            timeout: self.patience.unwrap_or(usual.timeout),
            ..usual
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let progress = |line: &str| drop(writeln!(io::stderr(), "{line}"));
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    // A file that cannot be written is better found now than after a long run.
    for path in [&args.csv, &args.html].into_iter().flatten() {
        File::options().append(true).create(true).open(path).with_context(|| cannot_write(path))?;
    }
    let setup = args.setup();
    let report = match (args.against, args.gains.as_deref()) {
        (Some(Peer::Tor), _) => Against {
            setup,
            rows: args.rows.unwrap_or(ROWS.map(|(_, row)| row).into()),
            warm_up: args.warm_up.into(),
            tearless: env::current_exe()?,
            tor: StockTor::find()?,
        }
        .run(&progress),
        (None, Some([])) => setup.gains(&Shortcut::ALL, &progress),
        (None, Some(shortcuts)) => setup.gains(shortcuts, &progress),
        (None, None) => setup.run(&args.experiments, &progress),
    }?;

    let text = if args.json { format!("{}\n", report.json()) } else { format!("\n{report}") };
    let printed = io::stdout().write_all(text.as_bytes());
    for (path, content) in [(args.csv, report.csv()), (args.html, report.html())] {
        if let Some(path) = path {
            fs::write(&path, content).with_context(|| cannot_write(&path))?;
        }
    }
    Ok(printed?)
}
