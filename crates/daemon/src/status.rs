//! How a daemon's services are doing, and why: what `tearless status` shows.

mod load;
pub(crate) mod socket;
mod verdict;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use tearless_host::lock;
use tearless_service::{Backend, LaneCounts, Requests};

pub(crate) use load::History;
pub use socket::Reports;
pub use verdict::{Cause, Problem, State};

use crate::control::bare;
use crate::daemon::Daemon;
use crate::daemon::services::Entry;
use crate::logging::printable;

/// Changes when a field goes or changes its meaning, but not when one is added.
const FORMAT: u32 = 1;

/// A daemon at one moment. No text in it holds a control character.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct Report {
    pub format: u32,
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub bootstrapped_percent: u8,
    /// Whether `DisableNetwork` is set.
    pub network_disabled: bool,
    /// How many guards keep refusing circuits.
    #[serde(default)]
    pub refusing_guards: usize,
    /// How long circuits will yet be paced, if that holds any back.
    pub paced_seconds: Option<u64>,
    /// Why the last reload was refused, if it was. The configuration before it is then in force.
    pub refused_reload: Option<String>,
    pub services: Vec<ServiceReport>,
}

/// One service. Totals count from when it started.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct ServiceReport {
    pub address: String,
    /// A controller's service has none.
    pub directory: Option<String>,
    pub state: State,
    /// Why it is not simply reachable, the worst first.
    pub problems: Vec<Problem>,
    pub introduction_points: Count,
    /// Those that hold its descriptor, for each time period, the current one first.
    pub directories: Vec<Count>,
    pub backends: Vec<BackendReport>,
    /// `None` if everyone may visit.
    pub authorized_clients: Option<usize>,
    /// `None` if proofs of work are off.
    pub suggested_effort: Option<u32>,
    /// `None` if Onion Pass is off.
    pub passes: Option<PassCounts>,
    pub open_circuits: usize,
    pub streams: StreamCounts,
    pub descriptor_repairs: u64,
    pub queued_requests: usize,
    /// What became of the requests, by the names that the metrics use.
    pub requests: BTreeMap<String, u64>,
    /// While its link is the limit, the requests a second that its introduction points pass on.
    #[serde(default)]
    pub link_limit: Option<u32>,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

/// How many there are, and how many there should be.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct Count {
    pub have: usize,
    pub want: usize,
}

/// Where a port leads.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct BackendReport {
    pub port: u16,
    pub target: String,
    /// Why the last try to connect failed, if it did.
    pub error: Option<String>,
}

/// How many passes visitors have collected, and how many have been accepted.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct PassCounts {
    pub issued: u64,
    pub redeemed: u64,
}

/// Visitors' streams, and what they have lost to the limits on sockets and memory.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct StreamCounts {
    pub open: usize,
    pub refused: u64,
    pub evicted: u64,
    pub evicted_circuits: u64,
    /// Whether that has happened lately.
    pub short_of_room: bool,
}

impl Report {
    /// On one line.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

impl ServiceReport {
    /// Its problems in words.
    pub fn summary(&self) -> String {
        self.problems.iter().map(|problem| &*problem.text).collect::<Vec<_>>().join("; ")
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.have, self.want)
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
        let counts =
            fates(lane).into_iter().chain(losses(lane)).chain([("launched", lane.launched)]);
        counts.for_each(|(name, count)| *totals.entry(name.to_owned()).or_default() += count);
    }
    totals
}

pub(crate) fn report(daemon: &Daemon) -> Report {
    let mut report = Report {
        format: FORMAT,
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        uptime_seconds: daemon.started.elapsed().as_secs(),
        bootstrapped_percent: daemon.network.bootstrap_phase().percent,
        network_disabled: daemon.current.config().options.disable_network,
        refusing_guards: daemon.network.link_state().refusing_guards(),
        paced_seconds: (daemon
            .network
            .link_state()
            .paced_for()
            .filter(|_| daemon.network.link_state().is_busy()))
        .map(|left| left.as_secs()),
        refused_reload: lock(&daemon.refused_reload).as_deref().map(printable),
        services: Vec::new(),
    };
    let has_directory = daemon.network.directory().usable_view().is_some();
    let judged = |entry: &Entry| {
        let mut service = measure(entry);
        let load = load::findings(&service, &entry.history);
        (service.state, service.problems) = verdict::judge(&service, &report, has_directory, load);
        service
    };
    report.services = daemon.services.all().iter().map(judged).collect();
    report
}

fn measure(Entry { service, config, .. }: &Entry) -> ServiceReport {
    let status = service.status();
    let count = |count: &tearless_service::Count| Count { have: count.have, want: count.want };
    let backend = |(port, backend, error): &(u16, Backend, Option<String>)| BackendReport {
        port: *port,
        target: printable(&match backend {
            Backend::Tcp(address) => address.to_string(),
            Backend::Host(name, port) => format!("{name}:{port}"),
            Backend::Unix(path) => format!("unix:{}", path.display()),
            Backend::Accept => "this program".into(),
        }),
        error: error.as_deref().map(printable),
    };
    let passes = PassCounts { issued: status.passes_issued, redeemed: status.requests.pass.queued };
    ServiceReport {
        address: bare(service.address()) + ".onion",
        directory: config.directory.as_ref().map(|path| printable(&path.to_string_lossy())),
        state: State::default(),
        problems: Vec::new(),
        introduction_points: count(&status.introduction_points),
        directories: status.directories.iter().map(count).collect(),
        backends: status.backends.iter().map(backend).collect(),
        authorized_clients: config.authorized_clients.as_ref().map(Vec::len),
        suggested_effort: config.proof_of_work.map(|_| status.suggested_effort),
        passes: config.passes.as_ref().map(|_| passes),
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
    }
}

/// Writes the report to the log, without addresses.
pub(crate) fn log(daemon: &Daemon) {
    let report = report(daemon);
    let traffic = daemon.network.link_state().traffic();
    tracing::info!(
        "Heartbeat: up for {} seconds, with {} circuits open. Sent {} bytes and received {}.",
        report.uptime_seconds,
        daemon.network.circuits().len(),
        traffic.written,
        traffic.read
    );
    for service in report.services {
        let place = service.directory.as_ref();
        let name = place.map_or("of a controller".into(), |path| format!("in {path:?}"));
        let colon = if service.problems.is_empty() { "" } else { ": " };
        tracing::info!(
            "The onion service {name} is {}{colon}{}.",
            service.state,
            service.summary()
        );
    }
}
