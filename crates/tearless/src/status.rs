//! `tearless status`: asks a running daemon how its services are doing.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tearless_daemon::status::{MemberReport, Report, ServiceReport, State};

use crate::find::WhichDaemon;

/// Show whether each service of a running daemon is reachable, and if not, why
#[derive(clap::Args)]
#[command(after_help = "It needs no ControlPort. Run it as the daemon's user, or as root.")]
pub struct Args {
    #[command(flatten)]
    daemon: WhichDaemon,
    /// Go on, and report again whenever something changes
    #[arg(long)]
    watch: bool,
    /// Exit with 3 if a service is degraded or the last reload was refused, and with 4 if one is down
    #[arg(long, conflicts_with = "watch")]
    check: bool,
    /// Report as JSON, on one line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> ExitCode {
    match show(&args) {
        Ok(Some(State::Degraded)) if args.check => ExitCode::from(3),
        Ok(Some(State::Down)) if args.check => ExitCode::from(4),
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "tearless: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns the worst state.
fn show(args: &Args) -> Result<Option<State>> {
    let mut reports = args.daemon.connect()?;
    let mut shown = None;
    loop {
        let report = reports.receive()?;
        // The uptime always changes, and is no reason to report again.
        let without_uptime = Report { uptime_seconds: 0, ..report.clone() }.to_json();
        if shown.as_ref() == Some(&without_uptime) {
            continue;
        }
        shown = Some(without_uptime);
        let now = humantime::format_rfc3339_seconds(SystemTime::now());
        let text = match (args.json, args.watch) {
            (true, _) => report.to_json() + "\n",
            (false, true) => format!("{now}  {}\n", describe(&report)),
            (false, false) => describe(&report),
        };
        if io::stdout().write_all(text.as_bytes()).is_err() || !args.watch {
            let of_daemon = report.refused_reload.map(|_| State::Degraded);
            return Ok(report.services.iter().map(|service| service.state).chain(of_daemon).max());
        }
    }
}

fn describe(report: &Report) -> String {
    let Report { version, pid, .. } = report;
    let uptime = humantime::format_duration(Duration::from_secs(report.uptime_seconds));
    let network = match report.bootstrapped_percent {
        _ if report.network_disabled => "DisableNetwork is set".into(),
        percent => format!("bootstrapped {percent}%"),
    };
    let mut text = format!("Tearless {version}, process {pid}, up {uptime}, {network}\n");
    if let Some(cause) = &report.refused_reload {
        text += &format!("The last reload was refused, so the old configuration runs: {cause}\n");
    }
    if report.services.is_empty() {
        text += "It hosts no onion service.\n";
    }
    for service in &report.services {
        text += &format!("\n{} is {}\n", service.address, service.state);
        text.extend(rows(service).iter().map(|(name, value)| format!("  {name:<21}{value}\n")));
    }
    text
}

fn describe_member(member: &MemberReport) -> String {
    let MemberReport { open_circuits, queued_requests, launched, suggested_effort, .. } = member;
    format!(
        "{}{}{}; {} points, {open_circuits} connected, {queued_requests} waiting, {launched} \
         served, effort {suggested_effort}",
        member.health.replace('_', " "),
        if member.is_publisher { ", publishes" } else { "" },
        if member.is_self { ", this machine" } else { "" },
        member.introduction_points,
    )
}

fn rows(service: &ServiceReport) -> Vec<(String, String)> {
    let mut rows = Vec::new();
    let mut row = |name: &str, value: String| rows.push((name.to_owned(), value));
    for problem in &service.problems {
        row("because", problem.text.clone());
    }
    row("access", if service.authorized_clients.is_some() { "private" } else { "public" }.into());
    row("keys", service.directory.clone().unwrap_or("from a controller".into()));
    if let Some(ends) = &service.delegation_ends {
        row("delegated until", ends.clone());
    }
    row("introduction points", service.introduction_points.to_string());
    let held = match &service.directories[..] {
        [] => "none yet".into(),
        [current] => current.to_string(),
        [current, other, ..] => format!("{current} for this period, {other} for the other"),
    };
    row("directories", held);
    if service.descriptor_repairs > 0 {
        row("descriptor repairs", service.descriptor_repairs.to_string());
    }
    for backend in &service.backends {
        let verdict = if backend.error.is_some() { "fails" } else { "answers" };
        row(&format!("port {}", backend.port), format!("{} {verdict}", backend.target));
    }
    if let Some(clients) = service.authorized_clients {
        row("authorised clients", clients.to_string());
    }
    let count = |fate| service.requests.get(fate).copied().unwrap_or(0);
    let refused: u64 =
        ["invalid", "forged", "replayed", "expired", "classical"].map(count).iter().sum();
    let ServiceReport { open_circuits, queued_requests, .. } = service;
    row("load", format!("{open_circuits} connected, {queued_requests} waiting"));
    let [launched, dropped, shed] = ["launched", "dropped", "shed"].map(count);
    row(
        "requests",
        format!("{launched} served, {dropped} dropped, {shed} shed, {refused} refused"),
    );
    let [failed, abandoned] = ["failed", "abandoned"].map(count);
    row("rendezvous", format!("{failed} failed, {abandoned} found nobody there"));
    let streams = service.streams;
    row(
        "streams",
        format!("{} open, {} refused, {} evicted", streams.open, streams.refused, streams.evicted),
    );
    if streams.evicted_circuits > 0 {
        row("circuits evicted", streams.evicted_circuits.to_string());
    }
    let effort = service.suggested_effort.map(|effort| effort.to_string());
    row("suggested effort", effort.unwrap_or("proof of work is off".into()));
    let passes = service.passes.map(|p| format!("{} issued, {} redeemed", p.issued, p.redeemed));
    row("passes", passes.unwrap_or("Onion Pass is off".into()));
    if let Some(cluster) = &service.cluster {
        let store = if cluster.store_error.is_some() { "cannot be used" } else { "answers" };
        row("cluster's store", store.into());
        for member in &cluster.members {
            row(&format!("member {:.8}", member.id), describe_member(member));
        }
    }
    rows
}
