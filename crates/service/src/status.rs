//! How a service is doing, for its operator.

mod streams;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use tearless_host::{Meter, Traffic, lock};
use tearless_proto::onion::Defences;
use tokio::sync::Notify;

use crate::admission::Requests;
use crate::backend::Backend;
use crate::cluster::status::ClusterStatus;
use crate::keys::Term;
use crate::limit::Limit;
use crate::passes::{Issuing, Passes};
use crate::setup::Setup;
use crate::timings::Timings;
pub use streams::Streams;
pub(crate) use streams::{Loss, StreamCounters};

/// A service at one moment. Totals count from when it was opened.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// The listed introduction points whose circuits are up.
    pub introduction_points: Count,
    /// For each time period, the current one first: the directories that hold a descriptor of ours
    /// with such an introduction point.
    pub directories: Vec<Count>,
    /// The effort that its descriptors suggest.
    pub suggested_effort: u32,
    /// The checked requests that wait for a circuit.
    pub queued: usize,
    /// Visitors' circuits.
    pub open_circuits: usize,
    /// What became of their streams.
    pub streams: Streams,
    /// How often a directory was found to have lost its descriptor, or to hold another daemon's.
    pub descriptor_repairs: u64,
    /// What became of requests. These start again if a reload changes the defences.
    pub requests: Requests,
    /// While requests come faster than its link drains them, how many a second its introduction
    /// points pass on. They refuse the rest.
    pub link_limit: Option<u32>,
    /// From and to the backends of each port that it has, or has served.
    pub traffic: BTreeMap<u16, Traffic>,
    /// Each port with its backend, and why that was unreachable if it was at the last try.
    pub backends: Vec<(u16, Backend, Option<String>)>,
    /// The passes that visitors have collected.
    pub passes_issued: u64,
    /// The terms on which it issues passes, if it has them on.
    pub issuing: Option<Issuing>,
    /// The visitors who opened a stream, and their time from the check of their request until then.
    /// These start again with `requests`.
    pub visits: Timings,
    /// The streams on which a backend replied or was given up on, and how long it took. These start
    /// again if a reload changes the ports.
    pub backend_replies: Timings,
    /// What holds its visitors back, if anything does.
    pub limit: Option<Limit>,
    /// Its cluster, if it is in one.
    pub cluster: Option<ClusterStatus>,
    /// If it runs without its identity key, how long it can.
    pub delegation: Option<Term>,
    /// Whether it has withdrawn for good, and only waits for its streams to end.
    pub is_draining: bool,
}

/// How many there are, and how many there should be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// How many there are.
    pub have: usize,
    /// How many there should be.
    pub want: usize,
}

/// What the service's tasks note for its status.
#[derive(Default)]
pub(crate) struct StatusRecord {
    /// The authentication keys of the introduction points whose circuits are up.
    points_up: Mutex<Vec<[u8; 32]>>,
    pub(crate) points_listed: AtomicUsize,
    /// For each period and directory, the introduction points in the descriptor that it last
    /// accepted.
    pub(crate) held_points: Mutex<Vec<Vec<HeldPoints>>>,
    pub(crate) descriptor_repairs: AtomicU64,
    pub(crate) open_circuits: AtomicUsize,
    pub(crate) streams: StreamCounters,
    link_limit: Mutex<Option<u32>>,
    meters: Mutex<BTreeMap<u16, Arc<Meter>>>,
    /// Notified when the introduction points, the directories, the link or the losses change.
    pub(crate) changed: Notify,
}

/// The authentication keys of the introduction points in the descriptor that one directory holds.
pub(crate) type HeldPoints = Arc<Mutex<Vec<[u8; 32]>>>;

/// How many of `directories` hold a descriptor with one of `points`.
pub(crate) fn count_holding_any(directories: &[HeldPoints], points: &[[u8; 32]]) -> Count {
    let holds_one = |held: &&HeldPoints| lock(held).iter().any(|point| points.contains(point));
    Count { have: directories.iter().filter(holds_one).count(), want: directories.len() }
}

impl StatusRecord {
    /// The meter for the streams to `port`.
    pub(crate) fn meter(&self, port: u16) -> Arc<Meter> {
        lock(&self.meters).entry(port).or_default().clone()
    }

    /// Notes which introduction points are up, and how many of them are listed.
    pub(crate) fn set_points(&self, up: Vec<[u8; 32]>, listed: usize) {
        let mut points_up = lock(&self.points_up);
        if self.points_listed.swap(listed, Relaxed) != listed || *points_up != up {
            *points_up = up;
            self.changed.notify_one();
        }
    }

    pub(crate) fn points_up(&self) -> Vec<[u8; 32]> {
        lock(&self.points_up).clone()
    }

    pub(crate) fn link_limit(&self) -> Option<u32> {
        *lock(&self.link_limit)
    }

    pub(crate) fn set_link_limit(&self, limit: Option<u32>) {
        if std::mem::replace(&mut *lock(&self.link_limit), limit) != limit {
            self.changed.notify_one();
        }
    }

    pub(crate) fn go_down(&self) {
        self.set_points(Vec::new(), 0);
    }

    /// How many of one period's `directories` can lead a visitor to us.
    pub(crate) fn useful(&self, directories: &[HeldPoints]) -> Count {
        count_holding_any(directories, &lock(&self.points_up))
    }

    pub(crate) fn status(&self, setup: &Setup, defences: &Defences) -> Status {
        let have = self.points_listed.load(Relaxed);
        let mut traffic: BTreeMap<_, _> =
            setup.config.ports.iter().map(|(port, _)| (*port, Traffic::default())).collect();
        traffic.extend(lock(&self.meters).iter().map(|(port, meter)| (*port, meter.traffic())));
        let suggested_effort = defences.pow.map_or(0, |pow| pow.suggested_effort);
        Status {
            introduction_points: Count { have, want: have.max(setup.config.introduction_points) },
            directories: lock(&self.held_points).iter().map(|period| self.useful(period)).collect(),
            suggested_effort,
            queued: setup.admission.queued(),
            open_circuits: self.open_circuits.load(Relaxed),
            streams: self.streams.report(),
            descriptor_repairs: self.descriptor_repairs.load(Relaxed),
            requests: setup.admission.requests(),
            link_limit: self.link_limit(),
            traffic,
            backends: setup.ports.report(),
            passes_issued: setup.issuer().map_or(0, Passes::issued),
            issuing: setup.passes().map(|passes| passes.issuing(suggested_effort)),
            visits: setup.admission.visits(),
            backend_replies: setup.ports.replies(),
            limit: None,
            cluster: setup.member.as_ref().map(|member| lock(&member.status).clone()),
            delegation: None,
            is_draining: false,
        }
    }
}
