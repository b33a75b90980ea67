//! What `tearless status --json` prints (`docs/reference/monitoring.md`). Scripts rely on the name
//! and the meaning of every field.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use tearless_onion::health::{Problem, State};

/// Changes when a field goes or changes its meaning, but not when one is added.
pub(super) const FORMAT: u32 = 1;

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
    #[serde(default)]
    pub visitor: VisitorReport,
}

/// The daemon's own visits to onion services, since its last new identity.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct VisitorReport {
    /// Of all sites.
    #[serde(flatten)]
    pub counts: VisitCounts,
    /// Of each site that it has visited within the hour. Show these only to a user who asks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sites: Option<BTreeMap<String, VisitCounts>>,
}

/// Circuits that reached a service, and passes. A pass that is shown is either spent or lost.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct VisitCounts {
    pub connections: u64,
    pub post_quantum: u64,
    pub passes_earned: u64,
    pub passes_spent: u64,
    pub passes_lost: u64,
}

/// One service. Totals count from when it started.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct ServiceReport {
    pub address: String,
    /// A controller's service has none.
    pub directory: Option<String>,
    /// When its delegation ends, as in RFC 3339. `None` if it has its identity key.
    #[serde(default)]
    pub delegation_ends: Option<String>,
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
    /// `None` without `HiddenServiceCluster`.
    #[serde(default)]
    pub cluster: Option<ClusterReport>,
    /// `None` while nothing holds its visitors back.
    #[serde(default)]
    pub limit: Option<LimitReport>,
    /// The visitors who opened a stream, timed from the check of their request.
    #[serde(default)]
    pub visits: Timed,
    /// The streams on which a backend replied or was given up on.
    #[serde(default)]
    pub backend_replies: Timed,
}

/// What holds a service's visitors back.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct LimitReport {
    /// The name of a [`LimitKind`](tearless_onion::service::LimitKind).
    pub kind: String,
    /// What was measured.
    pub reason: String,
    /// The one thing to do about it.
    pub remedy: String,
}

/// How often something has happened, and how long all of that took.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct Timed {
    pub count: u64,
    pub total_ms: u64,
}

/// A cluster, as this machine sees it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ClusterReport {
    /// Why the store cannot be used, if it cannot. Other members' loads are then the last known.
    pub store_error: Option<String>,
    /// How often this machine has learnt that the store lost data.
    pub store_losses: u64,
    /// This machine too, in the order in which they joined.
    pub members: Vec<MemberReport>,
}

/// One machine of a cluster.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct MemberReport {
    /// It is random, and lasts until the machine restarts.
    pub id: String,
    pub is_self: bool,
    pub is_publisher: bool,
    /// `serving`, or a word for why it is not.
    pub health: String,
    pub introduction_points: usize,
    pub open_circuits: usize,
    pub queued_requests: usize,
    pub launched: u64,
    pub suggested_effort: u32,
    /// The kind of its limit, if it has one.
    #[serde(default)]
    pub limit: Option<String>,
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
    /// Why the last attempt to connect failed, if it did.
    pub error: Option<String>,
}

/// How many passes visitors have collected and had accepted, and the terms for more.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct PassCounts {
    pub issued: u64,
    pub redeemed: u64,
    pub mode: PassMode,
    /// The effort that one pass costs now, if work earns them.
    pub price: Option<u32>,
    /// `None` until a cluster has agreed on a key.
    pub key_age_seconds: Option<u64>,
    pub issued_this_hour: u32,
    pub hourly_cap: u32,
}

/// What earns passes, by the values of `HiddenServiceOnionPass`.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum PassMode {
    #[default]
    Pow,
    Application,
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

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.have, self.want)
    }
}
