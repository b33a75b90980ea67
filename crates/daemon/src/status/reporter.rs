//! Builds a [`Report`] from what the library says of the network and of each service.

use std::collections::BTreeMap;
#[cfg(test)]
use std::sync::Arc;
#[cfg(test)]
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures::future::join_all;
use safelog::DisplayRedacted;
use tearless_onion::Service;
use tearless_onion::cluster::{ClusterStatus, MemberHealth, MemberStatus};
use tearless_onion::health::Problem;
use tearless_onion::inspect::{self, Inspector};
use tearless_onion::service::{self, Earning, Issuing, LaneCounts, Requests, Status, Timings};

use super::advice::{self, Cores};
use super::report::{
    BackendReport, ClusterReport, Count, FORMAT, MemberReport, PassCounts, PassMode, Report,
    ServiceReport, StreamCounts, Timed, VisitCounts, VisitorReport,
};
use crate::logging::printable;
use crate::running_config::RunningConfig;
use crate::services::Services;

#[derive(Clone)]
pub(crate) struct Reporter {
    inspector: Inspector,
    services: Services,
    config: RunningConfig,
    started: Instant,
    #[cfg(test)]
    pub(crate) reports_built: Arc<AtomicUsize>,
}

impl Reporter {
    pub(crate) fn new(inspector: Inspector, services: Services, config: RunningConfig) -> Self {
        Self {
            inspector,
            services,
            config,
            started: Instant::now(),
            #[cfg(test)]
            reports_built: Arc::default(),
        }
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub(crate) fn report(&self) -> Report {
        #[cfg(test)]
        self.reports_built.fetch_add(1, Ordering::Relaxed);
        let present = tearless_torrc::Config::cores();
        let cores = Cores { allowed: self.config.get().threads(), present };
        Report {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: self.uptime().as_secs(),
            bootstrapped_percent: self.inspector.bootstrap_phase().percent,
            network_disabled: self.config.get().options.disable_network,
            refusing_guards: self.inspector.refusing_guards(),
            paced_seconds: self.inspector.paced_for().map(|left| left.as_secs()),
            refused_reload: self.config.refused_reload().as_deref().map(printable),
            services: self
                .services
                .all()
                .iter()
                .map(|it| service_report(&it.service, cores))
                .collect(),
            visitor: visitor_report(&self.inspector.visits()),
        }
    }

    /// Tries every service's backends, or only those that have failed, so that the next report is
    /// up to date.
    pub(super) async fn check_backends(&self, only_failed: bool) {
        let all = self.services.all();
        join_all(all.iter().map(|hosted| hosted.service.check_backends(only_failed))).await;
    }

    /// Writes the state of the daemon and of each service to the log, without addresses.
    pub(crate) fn log(&self) {
        let traffic = self.inspector.traffic();
        tracing::info!(
            "Heartbeat: up for {} seconds, with {} circuits open. Sent {} bytes and received {}.",
            self.uptime().as_secs(),
            self.inspector.circuits().len(),
            traffic.written,
            traffic.read
        );
        for hosted in self.services.all() {
            let name = match hosted.service.config().directory() {
                Some(directory) => format!("in {directory:?}"),
                None => "of a controller".into(),
            };
            tracing::info!("The onion service {name} is {}.", hosted.service.health());
        }
    }
}

fn visitor_report(visits: &inspect::Visits) -> VisitorReport {
    let counts = |counts: &inspect::VisitCounts| VisitCounts {
        connections: counts.connections,
        post_quantum: counts.post_quantum,
        passes_earned: counts.passes_earned,
        passes_spent: counts.passes_spent,
        passes_lost: counts.passes_lost,
    };
    let sites = visits.sites.iter();
    let sites = sites.map(|(site, it)| (site.display_unredacted().to_string(), counts(it)));
    VisitorReport { counts: counts(&visits.total), sites: Some(sites.collect()) }
}

fn pass_counts(status: &Status, issuing: Issuing) -> PassCounts {
    let age = |created: std::time::SystemTime| created.elapsed().unwrap_or_default().as_secs();
    PassCounts {
        issued: status.passes_issued,
        redeemed: status.requests.pass.queued,
        mode: match issuing.earning {
            Earning::Work => PassMode::Pow,
            Earning::Application => PassMode::Application,
        },
        price: issuing.price,
        key_age_seconds: issuing.key_created.map(age),
        issued_this_hour: issuing.issued_this_hour,
        hourly_cap: issuing.per_hour,
    }
}

fn timed(timings: Timings) -> Timed {
    Timed { count: timings.count, total_ms: timings.total.as_millis() as u64 }
}

fn service_report(service: &Service, cores: Cores) -> ServiceReport {
    let config = service.config();
    let health = service.health();
    let status = service.status();
    let count = |count: &service::Count| Count { have: count.have, want: count.want };
    let problem = |it: &Problem| Problem { cause: it.cause, text: printable(&it.text) };
    let backends = status.backends.iter().map(|(port, backend, error)| BackendReport {
        port: *port,
        target: printable(&backend.to_string()),
        error: error.as_deref().map(printable),
    });
    ServiceReport {
        address: service.hostname(),
        directory: config.directory().map(|path| printable(&path.to_string_lossy())),
        delegation_ends: status
            .delegation
            .map(|term| humantime::format_rfc3339_seconds(term.ends).to_string()),
        state: health.state,
        problems: health.problems.iter().map(problem).collect(),
        backends: backends.collect(),
        introduction_points: count(&status.introduction_points),
        directories: status.directories.iter().map(count).collect(),
        authorized_clients: config.authorized_clients.as_ref().map(Vec::len),
        suggested_effort: config.proof_of_work.map(|_| status.suggested_effort),
        passes: status.issuing.map(|issuing| pass_counts(&status, issuing)),
        open_circuits: status.open_circuits,
        streams: StreamCounts {
            open: status.streams.open,
            refused: status.streams.refused,
            evicted: status.streams.evicted,
            evicted_circuits: status.streams.evicted_circuits,
            short_of_room: status.streams.is_short_of_room,
        },
        descriptor_repairs: status.descriptor_repairs,
        queued_requests: status.queued,
        requests: totals(&status.requests),
        link_limit: status.link_limit,
        bytes_read: status.traffic.values().map(|traffic| traffic.read).sum(),
        bytes_written: status.traffic.values().map(|traffic| traffic.written).sum(),
        cluster: status.cluster.as_ref().map(cluster_report),
        limit: status.limit.map(|limit| advice::describe(limit, &config, cores)),
        visits: timed(status.visits),
        backend_replies: timed(status.backend_replies),
    }
}

fn cluster_report(cluster: &ClusterStatus) -> ClusterReport {
    let member = |member: &MemberStatus| MemberReport {
        id: printable(&member.id),
        is_self: member.is_self,
        is_publisher: member.is_publisher,
        health: match member.health {
            MemberHealth::Serving => "serving",
            MemberHealth::NoPoints => "no_introduction_points",
            MemberHealth::BackendDown => "backend_down",
            MemberHealth::Draining => "draining",
            MemberHealth::Mismatched => "settings_differ",
            MemberHealth::Unknown => "unknown",
        }
        .into(),
        introduction_points: member.introduction_points,
        open_circuits: member.open_circuits,
        queued_requests: member.queued,
        launched: member.launched,
        suggested_effort: member.suggested_effort,
        limit: member.limit.map(|kind| kind.name().into()),
    };
    ClusterReport {
        store_error: cluster.store_error.as_deref().map(printable),
        store_losses: cluster.store_losses,
        members: cluster.members.iter().map(member).collect(),
    }
}

/// Each request has one of these fates. One that is `queued` may then be launched.
pub(crate) fn fates(lane: &LaneCounts) -> [(&'static str, u64); 7] {
    [
        ("queued", lane.queued),
        ("shed", lane.shed),
        ("invalid", lane.invalid),
        ("forged", lane.forged),
        ("replayed", lane.replayed),
        ("expired", lane.expired),
        ("classical", lane.classical),
    ]
}

/// The ways in which a queued request leads to no visit.
pub(crate) fn losses(lane: &LaneCounts) -> [(&'static str, u64); 4] {
    [
        ("dropped", lane.dropped),
        ("duplicate", lane.duplicate),
        ("failed", lane.failed),
        ("abandoned", lane.abandoned),
    ]
}

/// Every count of both lanes together, by its name.
fn totals(requests: &Requests) -> BTreeMap<String, u64> {
    let mut totals = BTreeMap::new();
    for lane in [&requests.pass, &requests.work] {
        let launched = [("launched", lane.launched)];
        for (name, count) in fates(lane).into_iter().chain(losses(lane)).chain(launched) {
            *totals.entry(name.to_owned()).or_default() += count;
        }
    }
    totals
}
