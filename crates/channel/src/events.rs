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

use crate::{Error, Failure};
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
pub struct Phase {
    /// From 0 to 100. It never falls.
    pub percent: u8,
    /// The name by which controllers know the phase, such as `conn_done`.
    pub tag: &'static str,
    /// The phase in words.
    pub summary: &'static str,
}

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
}

impl Role {
    /// Whether an application's request makes us build it.
    pub fn is_a_clients(self) -> bool {
        use Role::*;
        matches!(self, ClientDirectory | ClientIntroduction | ClientRendezvous | Exit)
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

/// A client's request for a stream, and how far it is.
#[derive(Clone)]
pub struct StreamChange {
    /// A number that no other stream of this client has.
    pub id: u64,
    /// As the application wrote it, so it may hold any character.
    pub host: Arc<str>,
    /// The port that was asked for.
    pub port: u16,
    /// Whether it is a name lookup, and not a connection.
    pub is_lookup: bool,
    /// The circuit that carries it, once it is open.
    pub circuit: Option<u64>,
    /// How far it is now.
    pub status: StreamStatus,
}

/// How far a stream is.
#[derive(Clone, Copy, PartialEq)]
pub enum StreamStatus {
    /// The application has asked for it.
    New,
    /// The other end has granted it.
    Succeeded,
    /// It could not be opened, for this reason.
    Failed(EndReason),
    /// It is over.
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
pub struct Transfer {
    /// Unknown only if a controller posts a descriptor without saying whose it is.
    pub address: Option<HsId>,
    /// The key under which directories store it in its time period.
    pub blinded_id: HsBlindId,
    /// The relay that is asked for it, or given it.
    pub directory: RelayIdentity,
    /// How far it is now.
    pub step: TransferStep,
}

/// How far a transfer is.
#[derive(Clone)]
pub enum TransferStep {
    /// A fetch has begun.
    Requested,
    /// It is authentic. This is its text.
    Received(Arc<str>),
    /// The directory does not have it.
    NotFound,
    /// What came is not a descriptor of that service.
    Invalid,
    /// The fetch got no usable answer, for this reason.
    FetchFailed(Error),
    /// An upload has begun.
    Uploading,
    /// The directory has accepted it.
    Uploaded,
    /// The directory was not reached, or did not accept it.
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
