//! A report in words, whole or as what has changed since the one before (`docs/guide/watch.md`).

use std::collections::HashMap;
use std::time::Duration;

use tearless_daemon::status::{
    MemberReport, PassCounts, PassMode, Report, ServiceReport, VisitCounts,
};

const BECAUSE: &str = "because";

/// A name, and its value.
type Row = (String, String);

/// A heading, and the rows under it.
struct Section {
    /// What it is about, which stays the same from one report to the next.
    subject: String,
    heading: String,
    rows: Vec<Row>,
}

impl Section {
    fn reasons(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|(name, _)| name == BECAUSE)
    }
}

pub fn describe(report: &Report) -> String {
    let mut text = format!("{}\n", daemon_line(report));
    text.extend(refused_reload(report).map(|line| line + "\n"));
    if report.services.is_empty() {
        text += "It hosts no onion service.\n";
    }
    text.extend(sections(report).iter().map(|it| format!("\n{}", block(&it.heading, &it.rows))));
    text
}

/// Nothing, if only time has passed.
pub fn changes(earlier: &Report, report: &Report) -> String {
    let mut text = String::new();
    if network(earlier) != network(report) {
        text += &format!("{}\n", daemon_line(report));
    }
    if earlier.refused_reload != report.refused_reload {
        text += &refused_reload(report).unwrap_or("A reload has succeeded.".into());
        text += "\n";
    }
    let earlier = sections(earlier);
    let mut unmatched: HashMap<_, _> = earlier.iter().map(|it| (&it.subject, it)).collect();
    let sections = sections(report);
    for section in &sections {
        let Some(before) = unmatched.remove(&section.subject) else {
            text += &block(&section.heading, &section.rows);
            continue;
        };
        let mut known = before.rows.clone();
        // A state and its reasons are one verdict, which is told whole if any of it has changed.
        let is_new = before.heading != section.heading || !before.reasons().eq(section.reasons());
        if is_new && section.reasons().next().is_some() {
            known.retain(|(name, _)| name != BECAUSE);
        }
        let rows = changed_rows(&known, &section.rows);
        if is_new || !rows.is_empty() {
            text += &block(&section.heading, &rows);
        }
    }
    for gone in earlier.iter().filter(|it| unmatched.contains_key(&it.subject)) {
        text += &format!("No longer listed: {}\n", gone.subject);
    }
    text
}

/// The rows that are new, and then those that have gone with no new row in their place.
fn changed_rows(before: &[Row], now: &[Row]) -> Vec<Row> {
    let mut rows: Vec<_> = now.iter().filter(|row| !before.contains(row)).cloned().collect();
    let mut new_names: Vec<_> = rows.iter().map(|(name, _)| name.clone()).collect();
    for (name, value) in before.iter().filter(|row| !now.contains(row)) {
        match new_names.iter().position(|new| new == name) {
            Some(index) => drop(new_names.swap_remove(index)),
            None => rows.push(("no longer".into(), format!("{name}: {value}"))),
        }
    }
    rows
}

fn block(heading: &str, rows: &[Row]) -> String {
    let rows: String = rows.iter().map(|(name, value)| format!("  {name:<21}{value}\n")).collect();
    format!("{heading}\n{rows}")
}

pub fn daemon_line(report: &Report) -> String {
    let uptime = humantime::format_duration(Duration::from_secs(report.uptime_seconds));
    format!("Tearless {}, process {}, up {uptime}, {}", report.version, report.pid, network(report))
}

fn network(report: &Report) -> String {
    match report.bootstrapped_percent {
        _ if report.network_disabled => "DisableNetwork is set".into(),
        percent => format!("bootstrapped {percent}%"),
    }
}

pub fn refused_reload(report: &Report) -> Option<String> {
    let cause = report.refused_reload.as_ref()?;
    Some(format!("The last reload was refused, so the old configuration runs: {cause}"))
}

fn sections(report: &Report) -> Vec<Section> {
    let service = |service: &ServiceReport| Section {
        subject: service.address.clone(),
        heading: format!("{} is {}", service.address, service.state),
        rows: service_rows(service),
    };
    let visits = |place: &str, counts: &VisitCounts| Section {
        subject: format!("visits to {place}"),
        heading: format!("Visits to {place}"),
        rows: visit_rows(counts).into(),
    };
    let mut sections: Vec<_> = report.services.iter().map(service).collect();
    let visitor = &report.visitor;
    if sections.is_empty() || visitor.counts != VisitCounts::default() {
        sections.push(visits("onion services", &visitor.counts));
    }
    sections.extend(visitor.sites.iter().flatten().map(|(site, counts)| visits(site, counts)));
    sections
}

pub fn visit_rows(counts: &VisitCounts) -> [Row; 2] {
    let VisitCounts { connections, post_quantum, passes_earned, passes_spent, passes_lost } =
        counts;
    let classical = connections.saturating_sub(*post_quantum);
    let passes = format!("{passes_earned} earned, {passes_spent} spent, {passes_lost} lost");
    [
        ("connections".into(), format!("{post_quantum} post-quantum, {classical} classical")),
        ("passes".into(), passes),
    ]
}

fn describe_member(member: &MemberReport) -> String {
    let MemberReport { open_circuits, queued_requests, launched, suggested_effort, .. } = member;
    format!(
        "{}{}{}; {} points, {open_circuits} connected, {queued_requests} waiting, {launched} \
         launched, effort {suggested_effort}{}",
        member.health.replace('_', " "),
        if member.is_publisher { ", publishes" } else { "" },
        if member.is_self { ", this machine" } else { "" },
        member.introduction_points,
        member.limit.as_ref().map(|kind| format!("; limit: {kind}")).unwrap_or_default(),
    )
}

/// The value of `HiddenServiceOnionPass`, and the price.
pub fn pass_terms(passes: &PassCounts) -> String {
    match (passes.mode, passes.price) {
        (PassMode::Application, _) => "application".into(),
        (PassMode::Pow, None) => "pow".into(),
        (PassMode::Pow, Some(price)) => format!("pow, at an effort of {price} each"),
    }
}

/// It is coarse, so that `--watch` has no new age to print each second.
pub fn key_age(passes: &PassCounts) -> String {
    match passes.key_age_seconds.map(|seconds| seconds / 3600) {
        None => "not made yet".into(),
        Some(0) => "under 1 h old".into(),
        Some(hours @ ..48) => format!("{hours} h old"),
        Some(hours) => format!("{} days old", hours / 24),
    }
}

/// The requests that failed a check.
pub fn refused(service: &ServiceReport) -> u64 {
    let fates = ["invalid", "forged", "replayed", "expired", "classical"];
    fates.iter().filter_map(|fate| service.requests.get(*fate)).sum()
}

fn service_rows(service: &ServiceReport) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut row = |name: &str, value: String| rows.push((name.to_owned(), value));
    for problem in &service.problems {
        row(BECAUSE, problem.text.clone());
    }
    if let Some(limit) = &service.limit {
        row("limit", format!("{}: {}", limit.kind, limit.reason));
        row("what to do", limit.remedy.clone());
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
    let refused = refused(service);
    let ServiceReport { open_circuits, queued_requests, .. } = service;
    row("load", format!("{open_circuits} connected, {queued_requests} waiting"));
    let [launched, dropped, shed] = ["launched", "dropped", "shed"].map(count);
    row(
        "requests",
        format!("{launched} launched, {dropped} dropped, {shed} shed, {refused} refused"),
    );
    let [failed, abandoned] = ["failed", "abandoned"].map(count);
    row("rendezvous", format!("{failed} failed, {abandoned} found nobody there"));
    row("visitors served", service.visits.count.to_string());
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
    if let Some(passes) = &service.passes {
        row("pass mode", pass_terms(passes));
        row("passes this hour", format!("{} of {}", passes.issued_this_hour, passes.hourly_cap));
        row("pass key", key_age(passes));
    }
    if let Some(cluster) = &service.cluster {
        let store = if cluster.store_error.is_some() { "cannot be used" } else { "answers" };
        row("cluster's store", store.into());
        for member in &cluster.members {
            row(&format!("member {:.8}", member.id), describe_member(member));
        }
    }
    rows
}

#[cfg(test)]
mod tests {
    use tearless_daemon::status::{Cause, Problem, State};

    use super::*;

    fn report() -> Report {
        let passes = Some(PassCounts { key_age_seconds: Some(5), ..PassCounts::default() });
        let service = |address: &str| ServiceReport {
            address: address.into(),
            state: State::Reachable,
            passes,
            ..ServiceReport::default()
        };
        Report { services: vec![service("a.onion"), service("b.onion")], ..Report::default() }
    }

    #[test]
    fn time_alone_is_no_change_and_one_change_is_one_row() {
        let mut later = Report { uptime_seconds: 60, ..report() };
        later.services[0].passes.as_mut().unwrap().key_age_seconds = Some(65);
        assert_eq!(changes(&report(), &later), "");
        later.services[1].open_circuits = 2;
        let expected = "b.onion is reachable\n  load                 2 connected, 0 waiting\n";
        assert_eq!(changes(&report(), &later), expected);
    }

    #[test]
    fn what_comes_and_what_goes_are_both_told() {
        let mut troubled = report();
        let service = troubled.services.pop().unwrap();
        troubled.services[0].state = State::Down;
        troubled.services[0].problems.push(Problem { cause: Cause::Load, text: "why".into() });
        assert_eq!(
            changes(&report(), &troubled),
            "a.onion is down\n  because              why\nNo longer listed: b.onion\n"
        );
        let recovered = "a.onion is reachable\n  no longer            because: why\n";
        let returned = block("b.onion is reachable", &service_rows(&service));
        assert_eq!(changes(&troubled, &report()), format!("{recovered}{returned}"));
    }
}
