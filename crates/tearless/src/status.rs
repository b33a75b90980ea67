//! `tearless status`: asks a running daemon how its services are doing.

pub mod feed;
pub mod text;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tearless_daemon::status::{Report, State};

use crate::find::WhichDaemon;
use feed::{Feed, Silent};

/// A monitor must soon hear of a frozen daemon. A working one may take six seconds to try its backends.
const CHECK_PATIENCE: Duration = Duration::from_secs(8);
const PATIENCE: Duration = Duration::from_secs(20);
const DEGRADED: u8 = 3;
const DOWN: u8 = 4;

/// Show whether each service of a running daemon is reachable, and if not, why
#[derive(clap::Args)]
#[command(after_help = "It needs no ControlPort. Run it as the daemon's user, or as root.")]
pub struct Args {
    #[command(flatten)]
    daemon: WhichDaemon,
    /// Go on, and print what changes
    #[arg(long)]
    watch: bool,
    /// Exit with 3 if a service is degraded or the last reload was refused, and with 4 if one is
    /// down or the daemon is frozen
    #[arg(long, conflicts_with = "watch")]
    check: bool,
    /// Name the sites that the daemon has visited within the hour
    #[arg(long)]
    sites: bool,
    /// Report as JSON, on one line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> ExitCode {
    match show(&args) {
        Ok(Some(State::Degraded)) if args.check => ExitCode::from(DEGRADED),
        Ok(Some(State::Down)) if args.check => ExitCode::from(DOWN),
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "tearless: {error:#}");
            if args.check && error.is::<Silent>() { DOWN.into() } else { ExitCode::FAILURE }
        }
    }
}

/// Returns the worst state.
fn show(args: &Args) -> Result<Option<State>> {
    let feed = Feed::start(args.daemon.clone());
    let next = || {
        let mut report = feed.next(if args.check { CHECK_PATIENCE } else { PATIENCE })?;
        report.visitor.sites.take_if(|_| !args.sites);
        anyhow::Ok(report)
    };
    let mut report = next()?;
    let mut text = if args.json { report.to_json() + "\n" } else { text::describe(&report) };
    while print(&text, args).is_ok() && args.watch {
        let earlier = std::mem::replace(&mut report, next()?);
        text = match args.json {
            true if without_ages(&earlier) == without_ages(&report) => String::new(),
            true => report.to_json() + "\n",
            false => text::changes(&earlier, &report),
        };
    }
    let of_daemon = report.refused_reload.map(|_| State::Degraded);
    Ok(report.services.iter().map(|service| service.state).chain(of_daemon).max())
}

fn print(text: &str, args: &Args) -> io::Result<()> {
    if args.watch && !args.json && !text.is_empty() {
        let now = humantime::format_rfc3339_seconds(SystemTime::now());
        return writeln!(io::stdout(), "{now}  {text}");
    }
    io::stdout().write_all(text.as_bytes())
}

/// The report as JSON, less what changes with each second.
fn without_ages(report: &Report) -> String {
    let mut report = Report { uptime_seconds: 0, ..report.clone() };
    for passes in report.services.iter_mut().flat_map(|service| &mut service.passes) {
        passes.key_age_seconds = passes.key_age_seconds.map(|age| age / 3600);
    }
    report.to_json()
}
