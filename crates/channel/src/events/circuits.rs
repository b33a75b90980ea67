//! What becomes of the circuits that end here
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::sync::Arc;
use std::time::SystemTime;

use tearless_proto::RelayIdentity;
use tearless_proto::circuit::CellCounts;
use tearless_proto::flow::CongestionState;
use tor_hscrypto::pk::HsId;
use zeroize::Zeroizing;

use crate::Error;

/// What a circuit is for. The roles match tor's circuit purposes
/// (<https://spec.torproject.org/control-spec/replies.html>).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It has one hop, and fetches the consensus and the microdescriptors.
    Directory,
    /// It ends at an exit.
    Exit,
    /// It is built ahead of need, for an onion connection on either side.
    Spare,
    /// A client fetches a service's descriptor over it.
    ClientDirectory,
    /// A client sends INTRODUCE1 over it.
    ClientIntroduction,
    /// A client meets a service over it.
    ClientRendezvous,
    /// A service uploads its descriptor over it.
    ServiceDirectory,
    /// A service receives INTRODUCE2 over it.
    ServiceIntroduction,
    /// A service meets a client over it.
    ServiceRendezvous,
    /// It is built only to see that circuits work, or how well.
    Test,
    /// A controller keeps it for the streams that it attaches itself.
    Controller,
}

impl Role {
    /// Whether an application's request makes us build it.
    pub fn is_a_clients(self) -> bool {
        use Role::*;
        matches!(self, ClientDirectory | ClientIntroduction | ClientRendezvous | Exit | Controller)
    }

    /// Whether a visitor to an onion service waits for it.
    pub fn is_awaited(self) -> bool {
        use Role::*;
        matches!(self, ClientDirectory | ClientIntroduction | ClientRendezvous | ServiceRendezvous)
    }
}

/// A circuit, and what became of it.
#[derive(Clone)]
pub struct CircuitChange {
    /// A number that no other circuit in this process has.
    pub id: u64,
    /// What it is for.
    pub role: Role,
    /// The hops that have been made, nearest first.
    pub path: Vec<RelayIdentity>,
    /// How far it is now.
    pub status: CircuitStatus,
    /// What else is known of it.
    pub details: CircuitDetails,
}

/// How far a circuit is.
#[derive(Clone, PartialEq)]
pub enum CircuitStatus {
    /// Building has begun.
    Launched,
    /// It has one more hop.
    Extended,
    /// It has all of them. A spare is built again when it is extended for a use.
    Built,
    /// It ended before it was built.
    Failed(Error),
    /// It ended after it was built, for this reason.
    Closed(Error),
}

/// All that a controller is told of a circuit, apart from its role and its path.
#[derive(Clone)]
#[non_exhaustive]
pub struct CircuitDetails {
    /// When it was launched.
    pub created: SystemTime,
    /// How far it is in its part of an onion connection.
    pub onion_step: OnionStep,
    /// The onion service that it serves or leads to.
    pub service: Option<HsId>,
    /// The SOCKS login whose streams it carries.
    pub login: Option<Arc<SocksLogin>>,
    /// The conflux set of which it is a leg, by the first half of its nonce.
    pub conflux_set: Option<[u8; 16]>,
    /// Whether a controller named its relays.
    pub has_explicit_path: bool,
    /// What is known of its end beyond the error.
    pub ending: Option<CircuitEnding>,
}

impl CircuitDetails {
    /// The details of a circuit of which only the time of its launch is known.
    pub fn new(created: SystemTime) -> Self {
        Self {
            created,
            onion_step: OnionStep::Connecting,
            service: None,
            login: None,
            conflux_set: None,
            has_explicit_path: false,
            ending: None,
        }
    }
}

/// How far a circuit is in its part of an onion connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnionStep {
    /// Its last relay has not taken up its part yet.
    Connecting,
    /// Its last relay is an introduction point or a rendezvous point now.
    Established,
    /// INTRODUCE1 is sent, over it or for it.
    Introduced,
    /// The introduction is acknowledged, or the two ends have met.
    Done,
}

/// The name and the password with which an application logged in to a SOCKS port.
pub struct SocksLogin {
    /// It may hold any bytes.
    pub username: Zeroizing<Vec<u8>>,
    /// It may hold any bytes, or none.
    pub password: Zeroizing<Vec<u8>>,
}

/// Why a circuit ended, where its error does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CircuitEnding {
    /// A controller asked for that.
    Requested,
    /// A hop took too long.
    TimedOut,
    /// A DESTROY cell came, with this reason.
    Destroyed(u8),
}

/// A circuit has a new role, or is a step further in an onion connection.
#[derive(Clone)]
pub struct PurposeChange {
    /// The circuit as it is now.
    pub circuit: CircuitChange,
    /// Its role until now.
    pub old_role: Role,
    /// Its step until now.
    pub old_step: OnionStep,
}

/// What one circuit has carried since the last such event.
#[derive(Clone, Copy)]
pub struct CircuitTraffic {
    /// The circuit's number.
    pub id: u64,
    /// The cells, and the bytes in them.
    pub counts: CellCounts,
    /// The state of congestion control towards its last hop, if that has any.
    pub congestion: Option<CongestionState>,
}
