//! How a cluster is doing, as one of its members sees it.

use std::fmt;

use tearless_proto::onion::ClientPublicKey;

use crate::limit::LimitKind;

/// A cluster at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// Why the last exchange with the store failed, if it did. The other members are then shown as
    /// they last were.
    pub store_error: Option<String>,
    /// Every member, this machine too, in the order in which they joined.
    pub members: Vec<MemberStatus>,
    /// How often this machine has learnt that the store lost data.
    pub store_losses: u64,
    /// The clients that this machine still admits, and that another has revoked. The program that
    /// hosts the service should shut them out, as the daemon does.
    pub revoked_elsewhere: Vec<ClientPublicKey>,
}

/// One machine of a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStatus {
    /// A random name, in hexadecimal, which lasts until the machine restarts.
    pub id: String,
    /// Whether it is this machine.
    pub is_self: bool,
    /// Whether it publishes the descriptors.
    pub is_publisher: bool,
    /// Whether it takes visitors.
    pub health: MemberHealth,
    /// Its introduction points for the current time period.
    pub introduction_points: usize,
    /// Its visitors' circuits.
    pub open_circuits: usize,
    /// The checked requests that wait there for a circuit.
    pub queued: usize,
    /// The rendezvous circuits that it has launched.
    pub launched: u64,
    /// The effort that its own load calls for.
    pub suggested_effort: u32,
    /// The part of it that holds visitors back, if any does.
    pub limit: Option<LimitKind>,
}

/// Whether a member takes visitors, or why not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemberHealth {
    /// It offers introduction points.
    Serving,
    /// It has no introduction point, as when it starts or has lost the network.
    #[default]
    NoPoints,
    /// A backend of its own does not answer.
    BackendDown,
    /// It is finishing its open streams.
    Draining,
    /// Its authorised clients or its defences are not the publisher's, so its points are left out.
    Mismatched,
    /// This machine cannot reach the store, and so cannot tell.
    Unknown,
}

impl fmt::Display for MemberHealth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Serving => "serving",
            Self::NoPoints => "no introduction points",
            Self::BackendDown => "backend down",
            Self::Draining => "draining",
            Self::Mismatched => "settings differ from the publisher's",
            Self::Unknown => "unknown",
        })
    }
}
