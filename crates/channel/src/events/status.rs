//! The state of an instance as a whole: bootstrapping, its clock, its guards and its transports
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tearless_proto::RelayIdentity;

use super::links::LinkEndReason;

/// How far bootstrapping is, in tor's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase {
    /// From 0 to 100. It never falls.
    pub percent: u8,
    /// The name by which controllers know the phase, such as `conn_done`.
    pub tag: &'static str,
    /// The phase in words.
    pub summary: &'static str,
}

/// One failure on the way to the first circuit.
#[derive(Clone)]
pub struct BootstrapProblem {
    /// How far bootstrapping had got.
    pub phase: Phase,
    /// The kind of failure.
    pub cause: ProblemCause,
    /// The failure in words. A peer may have chosen some of them.
    pub warning: Arc<str>,
    /// How many there have been.
    pub count: u32,
    /// Whether the user should be told, since waiting is unlikely to help.
    pub is_serious: bool,
    /// The relay or bridge that could not be reached, if its identity is known.
    pub relay: Option<RelayIdentity>,
    /// Its address.
    pub address: Option<SocketAddr>,
}

/// The kinds of [`BootstrapProblem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemCause {
    /// A connection to a first hop failed.
    Link(LinkEndReason),
    /// This computer's clock is wrong.
    ClockSkew,
}

impl ProblemCause {
    /// The name by which controllers know it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Link(reason) => reason.name(),
            Self::ClockSkew => "CLOCK_SKEW",
        }
    }
}

/// A change in what an instance can do, or knows of its clock.
#[derive(Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Status {
    /// Whether it now has enough of the directory to build circuits.
    HasDirectory(bool),
    /// It has built a circuit: its first, or the first since it could not.
    CircuitEstablished,
    /// Whether relays can now be reached.
    NetworkIsLive(bool),
    /// The clock has jumped forward by this many seconds, or back if they are negative. Until
    /// [`Self::CircuitEstablished`] comes again, circuits may not work.
    ClockJumped(i64),
    /// The clock is wrong.
    ClockSkew {
        /// How far it is ahead at least, or behind if this is negative.
        seconds: i64,
        /// Who says so.
        source: SkewSource,
    },
}

/// Who is believed about the time.
#[derive(Clone, Copy, PartialEq)]
pub enum SkewSource {
    /// The authorities have signed a consensus that is not valid yet.
    Consensus,
    /// The authority at this address has told its time.
    Authority(SocketAddr),
}

/// What has become of a guard or a vanguard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GuardStatus {
    /// It has joined the sample from which guards are taken.
    New,
    /// It has been reached.
    Up,
    /// It could not be reached.
    Down,
    /// It has been forgotten.
    Dropped,
    /// It has become a vanguard.
    VanguardAdded,
    /// It is no longer a vanguard.
    VanguardRemoved,
}

/// What the program of a pluggable transport has reported
/// (<https://spec.torproject.org/pt-spec/ipc.html>).
#[derive(Clone)]
pub enum TransportEvent {
    /// It offers a transport.
    Launched {
        /// The transport's name, which has only letters, digits and underscores.
        name: Arc<str>,
        /// Where it takes our connections.
        address: SocketAddr,
    },
    /// It has written a LOG line.
    Log(TransportMessage),
    /// It has written a STATUS line.
    Status(TransportMessage),
}

/// The content of a LOG or STATUS line.
#[derive(Clone)]
pub struct TransportMessage {
    /// The program, as it was configured.
    pub program: Arc<str>,
    /// The keys and their values, in order. A key is printable ASCII without a space, a quote or `=`.
    /// A value has lost its quotes, and may hold any character.
    pub fields: Arc<[(String, String)]>,
}

/// What has been learned of the time that a circuit of three hops takes to build.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BuildTimes {
    /// Whether all that was known has just been forgotten.
    pub is_reset: bool,
    /// How many round trips it rests on.
    pub samples: usize,
    /// The median time.
    pub typical: Duration,
    /// The shape of the Pareto distribution that best fits the times beyond the median.
    pub tail_shape: f64,
    /// After how long another path is tried too.
    pub overdue_after: Duration,
    /// The least share of the round trips that this time allows for.
    pub quantile: f64,
    /// The share of them that took longer.
    pub overdue_rate: f64,
    /// After how long a circuit is given up.
    pub given_up_after: Duration,
    /// The share of the circuits that were.
    pub given_up_rate: f64,
}
