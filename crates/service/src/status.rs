//! How a service is doing, for its operator.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use tearless_host::{Meter, Traffic, lock};
use tearless_proto::onion::Defences;

use crate::visit::Tally;
use crate::{Backend, Setup, Streams};

/// A service at one moment. Totals count from when it was opened.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// The listed introduction points whose circuits are up.
    pub introduction_points: Count,
    /// For each time period, the current one first: the directories that hold a descriptor of ours
    /// with such a point.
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
}

/// How many there are, and how many there should be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Count {
    pub have: usize,
    pub want: usize,
}

/// What became of the requests with a pass, and of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Requests {
    pub pass: LaneCounts,
    pub work: LaneCounts,
}

/// What became of one lane's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneCounts {
    /// Dropped unchecked, for want of time.
    pub shed: u64,
    /// They did not parse or decrypt.
    pub invalid: u64,
    /// Their proof or pass did not verify.
    pub forged: u64,
    /// They, their proof or their pass had been used before.
    pub replayed: u64,
    /// Their pass was under a key that is gone.
    pub expired: u64,
    /// They did not ask for the post-quantum upgrade, which is required.
    pub classical: u64,
    /// They passed every check.
    pub queued: u64,
    /// Of the queued ones, those that were pushed out by better ones or waited too long.
    pub dropped: u64,
    /// Of the queued ones, those whose visit had come by another way and was served.
    pub duplicate: u64,
    /// Of the queued ones, those that got a circuit.
    pub launched: u64,
    /// Of the launched ones, those whose circuit did not reach the rendezvous point.
    pub failed: u64,
    /// Of the launched ones, those whose circuit got there, but was never used.
    pub abandoned: u64,
}

impl Requests {
    /// One count, over both lanes.
    pub fn both(&self, count: impl Fn(&LaneCounts) -> u64) -> u64 {
        count(&self.pass) + count(&self.work)
    }
}

/// What the service's tasks note for its status.
#[derive(Default)]
pub(crate) struct Health {
    /// The authentication keys of the introduction points whose circuits are up.
    pub(crate) points_up: Mutex<Vec<[u8; 32]>>,
    pub(crate) points_listed: AtomicUsize,
    /// For each period and directory, the points in the descriptor that it last accepted.
    pub(crate) holdings: Mutex<Vec<Vec<Holding>>>,
    pub(crate) descriptor_repairs: AtomicU64,
    pub(crate) open_circuits: AtomicUsize,
    pub(crate) streams: Tally,
    pub(crate) link_limit: Mutex<Option<u32>>,
    pub(crate) passes_issued: AtomicU64,
    pub(crate) meters: Mutex<BTreeMap<u16, Arc<Meter>>>,
}

pub(crate) type Holding = Arc<Mutex<Vec<[u8; 32]>>>;

/// How many of `directories` hold a descriptor with one of `points`.
pub(crate) fn holding_any(directories: &[Holding], points: &[[u8; 32]]) -> Count {
    let holds_one = |held: &&Holding| lock(held).iter().any(|point| points.contains(point));
    Count { have: directories.iter().filter(holds_one).count(), want: directories.len() }
}

impl Health {
    pub(crate) fn go_down(&self) {
        lock(&self.points_up).clear();
        self.points_listed.store(0, Relaxed);
    }

    /// How many of one period's `directories` can lead a visitor to us.
    pub(crate) fn useful(&self, directories: &[Holding]) -> Count {
        holding_any(directories, &lock(&self.points_up))
    }

    pub(crate) fn status(&self, setup: &Setup, defences: &Defences) -> Status {
        let have = self.points_listed.load(Relaxed);
        let mut traffic: BTreeMap<_, _> =
            setup.config.ports.iter().map(|(port, _)| (*port, Traffic::default())).collect();
        traffic.extend(lock(&self.meters).iter().map(|(port, meter)| (*port, meter.traffic())));
        Status {
            introduction_points: Count { have, want: have.max(setup.config.introduction_points) },
            directories: lock(&self.holdings).iter().map(|period| self.useful(period)).collect(),
            suggested_effort: defences.pow.map_or(0, |pow| pow.suggested_effort),
            queued: setup.admission.queued(),
            open_circuits: self.open_circuits.load(Relaxed),
            streams: self.streams.report(),
            descriptor_repairs: self.descriptor_repairs.load(Relaxed),
            requests: setup.admission.requests(),
            link_limit: *lock(&self.link_limit),
            traffic,
            backends: setup.ports.report(),
            passes_issued: self.passes_issued.load(Relaxed),
        }
    }
}
