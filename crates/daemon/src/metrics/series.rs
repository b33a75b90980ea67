//! What is served: tor's series for onion services under tor's names, and ours beside them.

use tearless_host::Traffic;
use tearless_service::{LaneCounts, Status};

use super::exposition::Exposition;
use crate::control::bare;
use crate::daemon::Daemon;
use crate::status::{self, State, fates, losses};

/// A name, its help, and how to find a service's one value.
type Series = (&'static str, &'static str, fn(&Status) -> u64);

const PLAIN: &[Series] = &[
    ("tor_hs_intro_num_total", "Introduction requests received.", |s| {
        lanes(s).iter().flat_map(|(_, lane)| fates(lane)).map(|(_, count)| count).sum()
    }),
    ("tor_hs_intro_established_count", "Introduction points that are up.", |s| {
        s.introduction_points.have as u64
    }),
    ("tor_hs_rdv_num_total", "Rendezvous circuits launched.", |s| {
        s.requests.both(|lane| lane.launched)
    }),
    ("tor_hs_rdv_established_count", "Rendezvous circuits that are open.", |s| {
        s.open_circuits as u64
    }),
    ("tor_hs_rdv_error_count", "Rendezvous points not reached.", |s| {
        s.requests.both(|lane| lane.failed)
    }),
    ("tor_hs_rdv_pow_pqueue_count", "Checked requests that wait for a circuit.", |s| {
        s.queued as u64
    }),
    ("tor_hs_pow_suggested_effort", "The effort that is suggested.", |s| s.suggested_effort.into()),
    ("tearless_hs_passes_issued_total", "Passes that visitors have collected.", |s| {
        s.passes_issued
    }),
    ("tearless_hs_passes_redeemed_total", "Passes accepted.", |s| s.requests.pass.queued),
    (
        "tearless_hs_link_limit",
        "Requests a second passed on while the link is the limit, or 0.",
        |s| s.link_limit.unwrap_or(0).into(),
    ),
    ("tearless_hs_open_streams", "Streams that hold a socket.", |s| s.streams.open as u64),
    ("tearless_hs_streams_refused_total", "Streams refused at a limit.", |s| s.streams.refused),
    ("tearless_hs_streams_evicted_total", "Streams closed to make room.", |s| s.streams.evicted),
    ("tearless_hs_circuits_evicted_total", "Circuits closed to make room.", |s| {
        s.streams.evicted_circuits
    }),
    ("tearless_hs_descriptor_repairs_total", "Descriptors found lost or overwritten.", |s| {
        s.descriptor_repairs
    }),
    ("tearless_hs_failing_backends", "Backends that failed their last try.", |s| {
        s.backends.iter().filter(|(.., error)| error.is_some()).count() as u64
    }),
];

fn lanes(status: &Status) -> [(&'static str, &LaneCounts); 2] {
    [("pass", &status.requests.pass), ("work", &status.requests.work)]
}

pub(super) fn render(daemon: &Daemon) -> String {
    let mut page = Exposition::default();
    let services: Vec<_> = daemon.services.all().into_iter().map(|entry| entry.service).collect();
    let statuses: Vec<_> = services.iter().map(|s| (bare(s.address()), s.status())).collect();
    for (name, help, value) in PLAIN {
        page.family(name, help);
        for (onion, status) in &statuses {
            page.sample(&[("onion", onion)], value(status));
        }
    }
    traffic(&mut page, &statuses);
    admission(&mut page, &statuses);
    page.family("tearless_hs_directories", "Directories that hold the descriptor of each period.");
    for (onion, status) in &statuses {
        for (period, held) in ["current", "other"].iter().zip(&status.directories) {
            page.sample(&[("onion", onion), ("period", period)], held.have);
        }
    }
    health(&mut page, daemon);
    let labelled = services.iter().zip(&statuses).map(|(s, (onion, _))| (s.address(), &**onion));
    daemon.times.render(&mut page, &labelled.collect::<Vec<_>>());
    page.text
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

fn health(page: &mut Exposition, daemon: &Daemon) {
    let report = status::report(daemon);
    let traffic = daemon.network.link_state().traffic();
    page.family("tearless_hs_state", "1 for the state that tearless status shows.");
    for service in &report.services {
        let onion = service.address.trim_end_matches(".onion");
        for state in [State::Reachable, State::Degraded, State::Down] {
            let labels = [("onion", onion), ("state", &state.to_string())];
            page.sample(&labels, u8::from(state == service.state));
        }
    }
    page.family("tearless_bootstrapped_ratio", "How far bootstrapping is, from 0 to 1.");
    page.sample(&[], f64::from(report.bootstrapped_percent) / 100.0);
    page.family("tearless_traffic_bytes_total", "Bytes of cells on all links.");
    page.sample(&[("direction", "read")], traffic.read);
    page.sample(&[("direction", "written")], traffic.written);
}
