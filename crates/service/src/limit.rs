//! What keeps a service from serving more visitors just now (`docs/reference/monitoring.md`).
//!
//! Each part measures itself: admission its queues, the backends their replies, and the links their
//! waits. Several may be short at once, and the one that is named is the one to mend first.

use tearless_circuits::Network;

/// Which part of a service is short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitKind {
    /// The machine's cores.
    Cpu,
    /// Its connection to the internet.
    Link,
    /// Its guards.
    Guard,
    /// The servers behind its ports.
    Backend,
    /// The queue in which requests wait for a circuit.
    Queue,
}

impl LimitKind {
    /// Every kind. A cluster's records number them in this order.
    pub const ALL: [Self; 5] = [Self::Cpu, Self::Link, Self::Guard, Self::Backend, Self::Queue];

    /// Its name in JSON and in the metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Link => "link",
            Self::Guard => "guard",
            Self::Backend => "backend",
            Self::Queue => "queue",
        }
    }
}

/// What holds a service's visitors back, as measured over the last seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// A backend of this port takes no connection.
    BackendFails(u16),
    /// A backend of this port takes over three seconds to begin most of its replies.
    BackendSlow(u16),
    /// There are too few sockets, or too little memory, for the streams to the backends.
    Room,
    /// Links spend most of their time waiting for the configured bandwidth.
    BandwidthRate,
    /// More requests come than the link drains, which is this many a second.
    Downlink(u32),
    /// Links spend most of their time waiting for their sockets to take data.
    Uplink,
    /// Visitors wait, since circuits slow down when more are built at once. The uplink is not full,
    /// so the delay is at the relays that all of them pass: the guards and the vanguards.
    SlowCircuits,
    /// Requests are shed before they can be checked.
    Checking,
    /// Visitors wait, and the threads that carry cells are behind with their timers.
    Forwarding,
    /// A guard keeps refusing circuits.
    GuardRefuses,
    /// Circuits are paced, since a guard may still count a link that was dropped.
    GuardPaced,
    /// Visitors wait, and circuits are launched at the configured rate.
    LaunchRate,
    /// Requests that lead to no visit fill the queue, and those with work or a pass overtake them.
    Unpaid,
    /// Requests that lead to no visit fill the queue, and no proof of work can overtake them.
    NoProofs,
}

impl Limit {
    /// The part that is short.
    pub fn kind(self) -> LimitKind {
        match self {
            Self::BackendFails(_) | Self::BackendSlow(_) | Self::Room => LimitKind::Backend,
            Self::BandwidthRate | Self::Downlink(_) | Self::Uplink => LimitKind::Link,
            Self::Checking | Self::Forwarding => LimitKind::Cpu,
            Self::GuardRefuses | Self::GuardPaced | Self::SlowCircuits => LimitKind::Guard,
            Self::LaunchRate | Self::Unpaid | Self::NoProofs => LimitKind::Queue,
        }
    }

    /// The lowest is mended first. A cause comes before what it brings about: a full link or a busy
    /// CPU also fills the queue.
    pub(crate) fn rank(self) -> u8 {
        match self {
            Self::BackendFails(_) => 0,
            Self::BandwidthRate => 1,
            Self::Downlink(_) => 2,
            Self::Checking => 3,
            Self::Forwarding => 4,
            // The circuits that an unchecked flood gets would fill any uplink.
            Self::NoProofs => 5,
            Self::Uplink => 6,
            Self::GuardRefuses => 7,
            Self::GuardPaced => 8,
            Self::BackendSlow(_) => 9,
            Self::Room => 10,
            Self::LaunchRate => 11,
            Self::SlowCircuits => 12,
            Self::Unpaid => 13,
        }
    }

    /// The limits that all of a network's services share.
    pub(crate) fn of_links(network: &Network) -> impl Iterator<Item = Self> {
        let links = network.link_state();
        let found = [
            links.is_rationed().then_some(Self::BandwidthRate),
            links.is_uplink_full().then_some(Self::Uplink),
            (links.refusing_guards() > 0).then_some(Self::GuardRefuses),
            (links.paced_for().is_some() && links.is_busy()).then_some(Self::GuardPaced),
        ];
        found.into_iter().flatten()
    }
}
