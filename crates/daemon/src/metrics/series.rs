//! What is served: tor's series for onion services under tor's names, and ours beside them.

use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use tearless_host::{Traffic, lock};
use tearless_onion::cluster::{ClusterStatus, MemberHealth};
use tearless_onion::events::{Event, EventKind, ServiceStep};
use tearless_onion::inspect::Inspector;
use tearless_onion::service::{LaneCounts, Status};
use tearless_torrc::key_text::bare;

use super::exposition::Exposition;
use super::pressure;
use super::step_times::StepTimes;
use crate::services::Services;
use crate::status::{fates, losses};

/// A series that has one value for each service.
struct Series {
    name: &'static str,
    help: &'static str,
    value: fn(&Status) -> u64,
}

const PLAIN: &[Series] = &[
    Series {
        name: "tor_hs_intro_num_total",
        help: "Introduction requests received.",
        value: |status| {
            lanes(status).iter().flat_map(|(_, lane)| fates(lane)).map(|(_, count)| count).sum()
        },
    },
    Series {
        name: "tor_hs_intro_established_count",
        help: "Introduction points that are up.",
        value: |status| status.introduction_points.have as u64,
    },
    Series {
        name: "tor_hs_rdv_num_total",
        help: "Rendezvous circuits launched.",
        value: |status| status.requests.both(|lane| lane.launched),
    },
    Series {
        name: "tor_hs_rdv_established_count",
        help: "Rendezvous circuits that are open.",
        value: |status| status.open_circuits as u64,
    },
    Series {
        name: "tor_hs_rdv_error_count",
        help: "Rendezvous points not reached.",
        value: |status| status.requests.both(|lane| lane.failed),
    },
    Series {
        name: "tor_hs_rdv_pow_pqueue_count",
        help: "Checked requests that wait for a circuit.",
        value: |status| status.queued as u64,
    },
    Series {
        name: "tor_hs_pow_suggested_effort",
        help: "The effort that is suggested.",
        value: |status| status.suggested_effort.into(),
    },
    Series {
        name: "tearless_hs_passes_issued_total",
        help: "Passes that visitors have collected.",
        value: |status| status.passes_issued,
    },
    Series {
        name: "tearless_hs_passes_redeemed_total",
        help: "Passes accepted.",
        value: |status| status.requests.pass.queued,
    },
    Series {
        name: "tearless_hs_link_limit",
        help: "Requests a second passed on while the link is the limit, or 0.",
        value: |status| status.link_limit.unwrap_or(0).into(),
    },
    Series {
        name: "tearless_hs_open_streams",
        help: "Streams that hold a socket.",
        value: |status| status.streams.open as u64,
    },
    Series {
        name: "tearless_hs_streams_refused_total",
        help: "Streams refused at a limit.",
        value: |status| status.streams.refused,
    },
    Series {
        name: "tearless_hs_streams_evicted_total",
        help: "Streams closed to make room.",
        value: |status| status.streams.evicted,
    },
    Series {
        name: "tearless_hs_circuits_evicted_total",
        help: "Circuits closed to make room.",
        value: |status| status.streams.evicted_circuits,
    },
    Series {
        name: "tearless_hs_descriptor_repairs_total",
        help: "Descriptors found lost or overwritten.",
        value: |status| status.descriptor_repairs,
    },
    Series {
        name: "tearless_hs_failing_backends",
        help: "Backends that failed their last try.",
        value: |status| status.backends.iter().filter(|(.., error)| error.is_some()).count() as u64,
    },
];

/// Makes the page of metrics. Counts are read when it is asked for, and times come from events.
pub(crate) struct Exporter {
    inspector: Inspector,
    services: Services,
    step_times: Mutex<StepTimes>,
}

impl Exporter {
    pub(crate) fn new(inspector: Inspector, services: Services) -> Self {
        Self { inspector, services, step_times: Mutex::default() }
    }

    pub(crate) fn observe(&self, event: &Event) {
        match event.kind {
            EventKind::Service(address, ServiceStep::Stopped) => {
                lock(&self.step_times).retain_services(|other| *other != address);
            }
            _ => lock(&self.step_times).observe(event),
        }
    }

    /// Drops the times of every service that is gone, in case the event that said so was missed.
    pub(crate) fn forget_stopped_services(&self) {
        let hosted = self.services.all();
        let addresses: Vec<_> = hosted.iter().map(|it| it.service.address()).collect();
        lock(&self.step_times).retain_services(|address| addresses.contains(address));
    }

    pub(super) fn render(&self) -> String {
        let mut page = Exposition::default();
        let hosted = self.services.all();
        let addresses: Vec<_> = hosted.iter().map(|it| it.service.address()).collect();
        let statuses: Vec<_> =
            hosted.iter().map(|it| (bare(it.service.address()), it.service.status())).collect();
        for series in PLAIN {
            page.family(series.name, series.help);
            for (onion, status) in &statuses {
                page.sample(&[("onion", onion)], (series.value)(status));
            }
        }
        traffic(&mut page, &statuses);
        admission(&mut page, &statuses);
        directories(&mut page, &statuses);
        clusters(&mut page, &statuses);
        delegations(&mut page, &statuses);
        let verdicts: Vec<_> =
            hosted.iter().map(|it| (bare(it.service.address()), it.service.health())).collect();
        pressure::health(&mut page, &verdicts);
        pressure::limits(&mut page, &statuses);
        pressure::delays(&mut page, &statuses);
        pressure::passes(&mut page, &statuses);
        network(&mut page, &self.inspector);
        lock(&self.step_times).render(&mut page, &addresses);
        page.text
    }
}

fn lanes(status: &Status) -> [(&'static str, &LaneCounts); 2] {
    [("pass", &status.requests.pass), ("work", &status.requests.work)]
}

fn traffic(page: &mut Exposition, statuses: &[(String, Status)]) {
    let mut direction = |name, help, bytes: fn(&Traffic) -> u64| {
        page.family(name, help);
        for (onion, status) in statuses {
            for (port, traffic) in &status.traffic {
                page.sample(&[("onion", onion), ("port", &port.to_string())], bytes(traffic));
            }
        }
    };
    direction("tor_hs_app_read_bytes_total", "Bytes read from the backends.", |t| t.read);
    direction("tor_hs_app_write_bytes_total", "Bytes written to the backends.", |t| t.written);
}

fn admission(page: &mut Exposition, statuses: &[(String, Status)]) {
    page.family("tor_hs_intro_rejected_intro_req_count", "Introduction requests rejected.");
    for (onion, status) in statuses {
        let both = |count: fn(&LaneCounts) -> u64| status.requests.both(count);
        let invalid = both(|lane| lane.invalid + lane.forged + lane.expired + lane.classical);
        page.sample(&[("onion", onion), ("reason", "invalid_introduce2")], invalid);
        page.sample(&[("onion", onion), ("reason", "replay")], both(|lane| lane.replayed));
    }
    page.family("tearless_hs_requests_total", "Introduction requests, by lane and outcome.");
    for (onion, status) in statuses {
        for (lane, counts) in lanes(status) {
            for (fate, count) in fates(counts) {
                page.sample(&[("onion", onion), ("lane", lane), ("outcome", fate)], count);
            }
        }
    }
    page.family("tearless_hs_launched_total", "Queued requests that were served, by lane.");
    for (onion, status) in statuses {
        for (lane, counts) in lanes(status) {
            page.sample(&[("onion", onion), ("lane", lane)], counts.launched);
        }
    }
    page.family(
        "tearless_hs_lost_total",
        "Queued requests that led to no visit, by lane and reason.",
    );
    for (onion, status) in statuses {
        for (lane, counts) in lanes(status) {
            for (reason, count) in losses(counts) {
                page.sample(&[("onion", onion), ("lane", lane), ("reason", reason)], count);
            }
        }
    }
}

fn directories(page: &mut Exposition, statuses: &[(String, Status)]) {
    page.family("tearless_hs_directories", "Directories that hold the descriptor of each period.");
    for (onion, status) in statuses {
        for (period, held) in ["current", "other"].iter().zip(&status.directories) {
            page.sample(&[("onion", onion), ("period", period)], held.have);
        }
    }
}

fn delegations(page: &mut Exposition, statuses: &[(String, Status)]) {
    page.family("tearless_hs_delegation_end_timestamp", "When the delegation ends, in Unix time.");
    for (onion, status) in statuses {
        if let Some(term) = status.delegation {
            let ends = term.ends.duration_since(UNIX_EPOCH).unwrap_or_default();
            page.sample(&[("onion", onion)], ends.as_secs());
        }
    }
}

/// Only a service in a cluster has these series.
fn clusters(page: &mut Exposition, statuses: &[(String, Status)]) {
    let mut series = |name, help, value: fn(&ClusterStatus) -> u64| {
        page.family(name, help);
        for (onion, status) in statuses {
            if let Some(cluster) = &status.cluster {
                page.sample(&[("onion", onion)], value(cluster));
            }
        }
    };
    series("tearless_hs_cluster_store_up", "1 while the store can be used.", |cluster| {
        cluster.store_error.is_none().into()
    });
    series(
        "tearless_hs_cluster_store_losses_total",
        "Times that the store lost data.",
        |cluster| cluster.store_losses,
    );
    series("tearless_hs_cluster_members", "Machines in the cluster.", |cluster| {
        cluster.members.len() as u64
    });
    series("tearless_hs_cluster_serving_members", "Machines known to take visitors.", |cluster| {
        cluster.members.iter().filter(|it| it.health == MemberHealth::Serving).count() as u64
    });
    series("tearless_hs_cluster_publisher", "1 if this machine publishes.", |cluster| {
        cluster.members.iter().any(|it| it.is_self && it.is_publisher).into()
    });
}

fn network(page: &mut Exposition, inspector: &Inspector) {
    page.family("tearless_bootstrapped_ratio", "How far bootstrapping is, from 0 to 1.");
    page.sample(&[], f64::from(inspector.bootstrap_phase().percent) / 100.0);
    page.family("tearless_network_up", "0 while no relay can be reached.");
    page.sample(&[], u8::from(inspector.outage().is_none()));
    let traffic = inspector.traffic();
    page.family("tearless_traffic_bytes_total", "Bytes of cells on all links.");
    page.sample(&[("direction", "read")], traffic.read);
    page.sample(&[("direction", "written")], traffic.written);
}
