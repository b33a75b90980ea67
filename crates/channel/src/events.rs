//! What happens, and when: typed events for the probe, the lab, controllers and metrics.
//!
//! They stay in this process, and are made only while someone listens. They name destinations, so
//! they have no `Debug`, and must not reach a log. Requests that admission turns away make none.

mod health;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use tearless_proto::RelayIdentity;
use tearless_proto::onion::{Cookie, RequestId};
use tearless_proto::relay::EndReason;
use tokio::sync::broadcast;
use tokio::time::Instant;
use tor_hscrypto::pk::{HsBlindId, HsId};

use crate::{Error, Failure, Role};
pub use health::{Cause, Health, Problem, State};

/// A listener that falls this far behind is told how many it has missed.
const BACKLOG: usize = 4096;

/// One thing that happened.
#[derive(Clone)]
pub struct Event {
    /// When, on the runtime's clock.
    pub at: Instant,
    /// What.
    pub kind: EventKind,
}

/// What happened.
#[derive(Clone)]
#[non_exhaustive]
pub enum EventKind {
    /// Bootstrapping got further.
    Bootstrap(Phase),
    /// A circuit that ends here changed.
    Circuit(CircuitChange),
    /// A client's stream changed.
    Stream(StreamChange),
    /// A client's connection to an onion service, numbered within that client, took a step.
    Visit(u64, VisitStep),
    /// A service took a step.
    Service(HsId, ServiceStep),
    /// A relay played its part in someone's connection.
    Relay(RelayStep),
    /// A descriptor went to or from a directory.
    Descriptor(Transfer),
    /// A service did something with its passes.
    Pass(HsId, PassEvent),
    /// A service has started, or its health has changed.
    Health(HsId, Health),
    /// A consensus that is valid after this time has come into use.
    Consensus(SystemTime),
}

/// How far bootstrapping is, in tor's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Phase {
    pub percent: u8,
    pub tag: &'static str,
    pub summary: &'static str,
}

/// A circuit, and what became of it.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct CircuitChange {
    pub id: u64,
    pub role: Role,
    /// The hops that have been made, nearest first.
    pub path: Vec<RelayIdentity>,
    pub status: CircuitStatus,
}

/// How far a circuit is.
#[derive(Clone, PartialEq)]
#[allow(missing_docs)]
pub enum CircuitStatus {
    Launched,
    /// It has one more hop.
    Extended,
    /// It has all of them. A spare is built again when it is extended for a use.
    Built,
    /// It ended before it was built.
    Failed(Error),
    Closed(Error),
}

/// A client's request for a stream, and how far it is.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct StreamChange {
    pub id: u64,
    /// As the application wrote it, so it may hold any character.
    pub host: Arc<str>,
    pub port: u16,
    /// Whether it is a name lookup, and not a connection.
    pub is_lookup: bool,
    /// The circuit that carries it, once it is open.
    pub circuit: Option<u64>,
    pub status: StreamStatus,
}

/// How far a stream is.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum StreamStatus {
    New,
    Succeeded,
    Failed(EndReason),
    Closed,
}

/// The client's steps. Tries may overlap: a cookie or a request tells which a step belongs to.
#[derive(Clone)]
#[non_exhaustive]
pub enum VisitStep {
    /// A stream needs a new circuit to a service.
    Began,
    /// The descriptor is in hand. It comes again before each further try.
    DescriptorReady,
    /// The circuit to the rendezvous point is open, and ESTABLISH_RENDEZVOUS is sent.
    RendezvousCircuitOpen(Cookie),
    /// RENDEZVOUS_ESTABLISHED has come.
    RendezvousEstablished(Cookie),
    /// The circuit to an introduction point is open.
    IntroductionCircuitOpen,
    /// A proof of work of this effort is ready.
    WorkDone(u32),
    /// INTRODUCE1 is sent.
    IntroduceSent(RequestId, Cookie),
    /// The introduction point has passed it on. The service's answer can overtake this.
    IntroduceAcknowledged(RequestId),
    /// RENDEZVOUS2 has come, and any post-quantum upgrade is done.
    Joined(Cookie),
    /// The service has accepted the stream, which ends the visit's steps.
    StreamOpen,
    /// One try failed for this reason, and another follows.
    Setback(Stage, Failure),
    /// The visit failed for this reason. Running out of time counts.
    Failed(Stage, Failure),
}

/// The steps of making a connection, in order. A visit's events name those from the descriptor on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Checking the request, before anything is sent.
    Request,
    /// Waiting for the network's directory.
    Bootstrap,
    /// Building a circuit to an exit. A connection to an onion service has no such step.
    Exit,
    /// Fetching the descriptor.
    Descriptor,
    /// Setting up the rendezvous point.
    Rendezvous,
    /// Solving the service's puzzle.
    Work,
    /// Reaching an introduction point, and its acknowledgement.
    Introduction,
    /// Waiting for the service to come.
    Answer,
    /// Opening the stream.
    Stream,
}

impl Stage {
    /// Its name in metrics and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Bootstrap => "bootstrap",
            Self::Exit => "exit",
            Self::Descriptor => "descriptor",
            Self::Rendezvous => "rendezvous",
            Self::Work => "work",
            Self::Introduction => "introduction",
            Self::Answer => "answer",
            Self::Stream => "stream",
        }
    }

    /// What the client does in it, in words that can follow "while".
    pub fn activity(self) -> &'static str {
        match self {
            Self::Request => "checking the request",
            Self::Bootstrap => "joining the network",
            Self::Exit => "building a circuit to an exit",
            Self::Descriptor => "fetching the descriptor",
            Self::Rendezvous => "setting up the rendezvous",
            Self::Work => "doing the proof of work",
            Self::Introduction => "sending the introduction",
            Self::Answer => "waiting for the service",
            Self::Stream => "opening the stream",
        }
    }
}

/// What a service has done with its passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassEvent {
    /// A client has collected passes.
    Issued {
        /// The low 32 bits of the circuit's number, as backends are told it.
        circuit: u32,
        /// How many.
        count: u32,
    },
    /// A new key has taken over.
    Rotated,
}

/// A service's steps. Its uploads are [`Transfer`]s.
#[derive(Clone)]
#[non_exhaustive]
pub enum ServiceStep {
    /// It knows enough of the directory to begin.
    Began,
    /// An introduction point is ready, after this long.
    IntroductionEstablished(Duration),
    /// A try at one failed.
    IntroductionFailed,
    /// One has lost its circuit.
    IntroductionLost,
    /// Descriptors are to list this many points from now on.
    Listed(usize),
    /// An INTRODUCE2 message has been admitted.
    Introduced(RequestId, Cookie),
    /// The circuit to the rendezvous point is open after this long, and RENDEZVOUS1 is sent.
    RendezvousCircuitOpen(Cookie, Duration),
    /// That circuit could not be built.
    RendezvousFailed(Cookie),
    /// It is no longer hosted.
    Stopped,
}

/// A relay's steps.
#[derive(Clone)]
#[non_exhaustive]
pub enum RelayStep {
    /// ESTABLISH_RENDEZVOUS has come, and is answered.
    RendezvousEstablished(Cookie),
    /// INTRODUCE1 has come, and is passed on and acknowledged.
    Introduced(RequestId),
    /// RENDEZVOUS1 has come, and is passed on.
    Joined(Cookie),
}

/// One descriptor on its way to or from one directory.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Transfer {
    /// Unknown only if a controller posts a descriptor without saying whose it is.
    pub address: Option<HsId>,
    pub blinded_id: HsBlindId,
    pub directory: RelayIdentity,
    pub step: TransferStep,
}

/// How far a transfer is.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum TransferStep {
    Requested,
    /// It is authentic. This is its text.
    Received(Arc<str>),
    NotFound,
    /// What came is not a descriptor of that service.
    Invalid,
    FetchFailed(Error),
    Uploading,
    Uploaded,
    UploadFailed(Error),
}

/// Where events go.
#[derive(Clone, Default)]
pub struct EventBus(Arc<Listeners>);

#[derive(Default)]
struct Listeners {
    sender: OnceLock<broadcast::Sender<Event>>,
    want_circuits: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
}

impl EventBus {
    /// The events from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.0.sender.get_or_init(|| broadcast::Sender::new(BACKLOG)).subscribe()
    }

    /// Leaves out the changes of circuits whenever they are not `wanted`. Only the first call counts.
    pub fn follow_circuits_while(&self, wanted: impl Fn() -> bool + Send + Sync + 'static) {
        self.0.want_circuits.get_or_init(|| Box::new(wanted));
    }

    pub(crate) fn follows_circuits(&self) -> bool {
        self.0.want_circuits.get().is_none_or(|wanted| wanted())
    }

    /// Tells listeners, if there are any, of something that has just happened.
    pub fn emit(&self, kind: impl FnOnce() -> EventKind) {
        if let Some(sender) = self.0.sender.get().filter(|sender| sender.receiver_count() > 0) {
            let _all_have_left = sender.send(Event { at: Instant::now(), kind: kind() });
        }
    }
}
