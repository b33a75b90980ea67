//! One address on many machines (`docs/spec/cluster.md`).
//!
//! Every member writes a `record` to the `store`, under a `seal`, and reads the others'. From those,
//! `roster` finds who is alive and who publishes, and `pool` what the descriptors list. `ledger`
//! makes proofs and passes count once. The task that drives all this is `membership`.

#[cfg(test)]
pub(crate) mod fuzz;
pub(crate) mod ledger;
pub(crate) mod pool;
pub(crate) mod record;
pub(crate) mod roster;
pub(crate) mod seal;
mod seeds;
pub(crate) mod status;
pub(crate) mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tearless_host::lock;

use ledger::Ledger;
use record::{OpenPoint, PeriodReport};
use status::ClusterStatus;
use store::Cluster;

/// We follow another member's revision counter up to this many seconds, which are twelve days.
const MAX_SECONDS: u64 = 1 << 20;
/// We follow another member's clock up to a day ahead of ours. One that is further off has no
/// usable consensus.
const MAX_LEAD_SECONDS: u64 = 24 * 3600;

/// What the tasks of a service know of its cluster.
pub(crate) struct Member {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) role: Mutex<Role>,
    pub(crate) status: Mutex<ClusterStatus>,
    /// This machine's own.
    pub(crate) open_points: Mutex<Vec<OpenPoint>>,
    /// By the number of the time period.
    counters: Mutex<BTreeMap<u64, Counter>>,
}

/// A member's part in publishing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Follower,
    /// It holds the lease.
    Publisher,
    /// It cannot reach the store, and so publishes in case nobody else does.
    CutOff,
}

/// How far the cluster's revision counter has come in one time period, in seconds.
#[derive(Clone, Copy, Default)]
struct Counter {
    /// How far the fastest clock is ahead of ours.
    lead: u64,
    signed: u64,
}

impl Member {
    pub(crate) fn new(cluster: &Cluster, secret: &[u8; 32], now: SystemTime) -> Self {
        Self {
            ledger: Ledger::new(cluster.0.clone(), secret, now).into(),
            role: Role::Follower.into(),
            status: Mutex::default(),
            open_points: Mutex::default(),
            counters: Mutex::default(),
        }
    }

    pub(crate) fn role(&self) -> Role {
        *lock(&self.role)
    }

    fn with_counter<T>(&self, period: u64, act: impl FnOnce(&mut Counter) -> T) -> T {
        let mut counters = lock(&self.counters);
        counters.retain(|other, _| other.abs_diff(period) <= 2);
        act(counters.entry(period).or_default())
    }

    /// The fewest seconds with which a descriptor outranks those of all members, whatever their
    /// clocks say.
    pub(crate) fn least_seconds(&self, period: u64, by_clock: u64) -> u64 {
        self.with_counter(period, |counter| (by_clock + counter.lead).max(counter.signed + 1))
    }

    /// The most seconds in any descriptor of the cluster.
    pub(crate) fn signed(&self, period: u64) -> u64 {
        self.with_counter(period, |counter| counter.signed)
    }

    pub(crate) fn note_signed(&self, period: u64, seconds: u64) {
        self.with_counter(period, |counter| counter.signed = counter.signed.max(seconds));
    }

    /// Takes in another member's counter. Returns whether there is a later descriptor than we knew.
    pub(crate) fn follow(&self, other: &PeriodReport, by_clock: u64) -> bool {
        self.with_counter(other.number, |counter| {
            let lead = other.by_clock.saturating_sub(by_clock).min(MAX_LEAD_SECONDS);
            let signed = counter.signed.max(other.signed.min(MAX_SECONDS));
            counter.lead = counter.lead.max(lead);
            std::mem::replace(&mut counter.signed, signed) < signed
        })
    }
}
