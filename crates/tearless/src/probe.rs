//! `tearless probe`: connect to an onion service, and show the time of each step or the one that failed.

mod blame;
mod findings;
mod home;
mod page;
pub mod target;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::value_parser;
use tearless_onion::events::{Event, EventKind, Transfer, TransferStep};
use tearless_onion::inspect::Offer;
use tearless_onion::keys::ClientKey;
use tearless_onion::wallet::{Spending, Storage};
use tearless_onion::{IsolationToken, Tor};
use tearless_timing::steps;
use tearless_torrc::locate::Visitor;
use tokio::runtime::Runtime;
use tokio::time::{Instant, sleep, timeout};

use blame::Evidence;
use findings::{Findings, Status, Visit};
use home::Home;
use page::PageFile;
use target::Target;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A client doubles its work after each silence. At a frozen service, that would have a monitor keep
/// every core busy for most of each probe. This much still gets past a flood that does no work.
const MAX_RETRY_EFFORT: u32 = 32;

/// Connect to an onion service, and show the time of each step
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0, every visit connected; 1, some failed, or they were slow; \
                        2, none connected; 3, the probe could not tell.")]
pub struct Args {
    /// An onion address, with or without a port, or a URL [default port: 80]
    #[arg(value_name = "ADDRESS")]
    target: Target,
    /// Connect this many times, each on new circuits, and add statistics
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
    count: u32,
    /// The pause between two visits
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds, default_value = "1")]
    interval: Duration,
    /// The most time for joining the network, and for each visit
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds, default_value = "60")]
    timeout: Duration,
    /// Exit with 1 if the median visit takes longer
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    slow: Option<Duration>,
    /// Fetch the descriptor for the first visit only
    #[arg(long)]
    keep_descriptor: bool,
    /// The torrc that gives the network and the client's keys [default: /etc/tor/torrc, ~/.torrc]
    #[arg(short = 'f', long = "torrc-file", value_name = "TORRC")]
    torrc: Option<PathBuf>,
    /// The file that is read first [default: /etc/tor/torrc-defaults]
    #[arg(long, value_name = "FILE")]
    defaults_torrc: Option<PathBuf>,
    /// Where the probe keeps its guards and its cache [default: ~/.local/state/tearless/probe/NETWORK]
    #[arg(long, value_name = "DIR")]
    data_directory: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report to this file, as a web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    time.filter(|time| *time <= DAY).ok_or("give a number of seconds, from 0 to 86400")
}

/// To a monitor, the usual exit code for a mistaken command line would mean that the service is down.
pub fn refuse(error: &clap::Error) -> ExitCode {
    let _the_exit_code_tells = error.print();
    if error.use_stderr() { Status::Unknown } else { Status::Ok }.into()
}

pub fn run(args: Args) -> ExitCode {
    let (status, text, json) = match probe_and_write_page(&args) {
        Ok(findings) => (findings.status(), findings.to_string(), findings.json()),
        Err(error) => {
            let status = Status::Unknown;
            let error = format!("{error:#}");
            let json = serde_json::json!({ "status": status.word(), "error": error });
            (status, format!("{}: {error}\n", status.word().to_uppercase()), json)
        }
    };
    let report = if args.json { format!("{json}\n") } else { text };
    let _the_exit_code_tells = io::stdout().write_all(report.as_bytes());
    status.into()
}

fn probe_and_write_page(args: &Args) -> Result<Findings> {
    let page = args.html.as_deref().map(PageFile::open).transpose()?;
    let outcome = probe(args);
    if let Some(page) = page {
        page.write(args.target, &outcome)?;
    }
    outcome
}

fn probe(args: &Args) -> Result<Findings> {
    let visitor = Visitor::read(args.torrc.as_deref(), args.defaults_torrc.as_deref())?;
    for warning in &visitor.key_warnings {
        let _ = writeln!(io::stderr(), "tearless: {warning}");
    }
    let mut config = visitor.config;
    let home = Home::enter(args.data_directory.as_deref(), &config.authorities)?;
    config.data_directory = home.path().into();
    config.cache_directory = None;
    config.connect_timeout = args.timeout;
    config.max_retry_effort = MAX_RETRY_EFFORT;
    // It visits as a stranger: it spends no pass, and leaves no record of the service on disk.
    config.pass_spending = Spending::Never;
    config.pass_storage = Storage::Memory;

    let runtime = Runtime::new()?;
    let findings = runtime.block_on(async {
        let tor = Tor::with_lock(config, home.lock())?;
        let mut keys = visitor.keys.into_iter();
        let key = keys.rfind(|(address, _)| *address == args.target.address).map(|(_, key)| key);
        tor.set_client_key(args.target.address, key.clone());
        measure(args, &tor, key.as_ref()).await
    });
    runtime.shutdown_timeout(Duration::from_secs(1));
    findings
}

async fn measure(args: &Args, tor: &Tor, key: Option<&ClientKey>) -> Result<Findings> {
    let bootstrap = join(tor, args.timeout).await?;
    let mut visits: Vec<Visit> = Vec::new();
    for number in 1..=args.count {
        if number > 1 {
            sleep(args.interval).await;
        }
        if !args.keep_descriptor {
            tor.inspect().forget_descriptor(args.target.address).await;
        }
        let known = visits.last().and_then(|last| last.offer);
        let visit = visit(tor, args, key, known).await;
        if args.count > 1 && !args.json {
            let _ = writeln!(io::stderr(), "Visit {number} {visit}");
        }
        visits.push(visit);
    }
    Ok(Findings { target: args.target, bootstrap, visits, slow: args.slow })
}

/// Waits until `tor` has a circuit, and says how long that took.
async fn join(tor: &Tor, limit: Duration) -> Result<Duration> {
    let began = Instant::now();
    if timeout(limit, tor.bootstrapped()).await.is_err() {
        let phase = tor.inspect().bootstrap_phase();
        bail!(
            "could not join the Tor network in {limit:?}, and got as far as {}% ({}); check this \
             machine's connection and clock, or raise --timeout",
            phase.percent,
            phase.summary
        );
    }
    Ok(began.elapsed())
}

/// `known` is the offer that an earlier visit read, whose descriptor this one may be using.
async fn visit(tor: &Tor, args: &Args, key: Option<&ClientKey>, known: Option<Offer>) -> Visit {
    let inspector = tor.inspect();
    let mut events = tor.events();
    let began = Instant::now();
    let host = args.target.hostname();
    let outcome = tor.connect(&host, args.target.port, IsolationToken::single_use()).await;
    let took = began.elapsed();
    let events: Vec<_> = std::iter::from_fn(|| events.try_next()).collect();

    let offer_in = |event: &Event| match &event.kind {
        EventKind::Descriptor(Transfer { step: TransferStep::Received(text), .. }) => {
            inspector.offer_in(text, args.target.address, key)
        }
        _ => None,
    };
    let offer = events.iter().rev().find_map(offer_in).or(known);
    let mut evidence = Evidence::of(&events, began);
    evidence.suggested_effort = offer.and_then(|offer| offer.suggested_effort).unwrap_or(0);
    evidence.outage = inspector.outage();
    let protection = outcome.as_ref().ok().and_then(|stream| {
        let id = stream.circuit().id();
        inspector.circuits().into_iter().find(|circuit| circuit.id == id)?.hop_crypto.pop()
    });
    Visit {
        took,
        failure: outcome.err().map(|error| evidence.blame(error, took)),
        was_cut_short: took >= args.timeout,
        protection,
        offer,
        steps: steps::waterfall(&events),
        setbacks: steps::setbacks(&events),
    }
}
