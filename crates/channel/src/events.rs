//! What happens, and when: typed events for the probe, the lab, controllers and metrics.
//!
//! They stay in this process, and are made only while someone listens. They name destinations, so
//! they have no `Debug`, and must not reach a log. Requests that admission turns away make none.

mod circuits;
mod health;
mod links;
mod status;
mod streams;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use tearless_host::Traffic;
use tearless_proto::RelayIdentity;
use tearless_proto::onion::{Cookie, RequestId};
use tokio::sync::broadcast;
use tokio::time::Instant;
use tor_hscrypto::pk::{HsBlindId, HsId};

use crate::{Error, Failure};
pub use circuits::{
    CircuitChange, CircuitDetails, CircuitEnding, CircuitStatus, CircuitTraffic, OnionStep,
    PurposeChange, Role, SocksLogin,
};
pub use health::{Cause, Health, Problem, State};
pub use links::{LinkChange, LinkEnd, LinkEndReason, LinkReport, LinkStatus, Route};
pub use status::{
    BootstrapProblem, BuildTimes, GuardStatus, Phase, ProblemCause, SkewSource, Status,
    TransportEvent, TransportMessage,
};
pub use streams::{
    AddressMapped, ClientProtocol, Isolation, RequestWarning, StreamChange, StreamEnd,
    StreamOrigin, StreamStatus,
};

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
    /// A link to a first hop changed.
    Link(LinkChange),
    /// The program of a pluggable transport reported something.
    Transport(TransportEvent),
    /// A circuit that ends here changed.
    Circuit(CircuitChange),
    /// A client's stream changed.
    Stream(StreamChange),
    /// The stream with this number has read this much from its application, and written this much
    /// to it, since that was last reported.
    StreamTraffic(u64, Traffic),
    /// A client has a new address mapping, or the answer to a controller's lookup.
    AddressMapped(AddressMapped),
    /// An application's request may do harm.
    RequestWarning(RequestWarning),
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
    /// Something stands in the way of bootstrapping.
    BootstrapProblem(BootstrapProblem),
    /// A circuit's purpose changed. It comes only while [`Detail::Purposes`] are wanted.
    CircuitPurpose(PurposeChange),
    /// A circuit has carried cells. It comes only while [`Detail::Traffic`] is wanted.
    CircuitTraffic(CircuitTraffic),
    /// The learned timeout was worked out anew. It comes only while [`Detail::Timeouts`] are wanted.
    BuildTimes(BuildTimes),
    /// A guard or a vanguard changed.
    Guard(RelayIdentity, GuardStatus),
    /// The descriptor of this bridge has arrived.
    BridgeDescriptor(RelayIdentity),
    /// A service has made a descriptor, which directories will store under this key.
    DescriptorCreated(HsId, HsBlindId),
    /// What the instance can do, or knows of its clock, has changed.
    Status(Status),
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

/// The events that come with every circuit, and that are made only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// [`EventKind::CircuitPurpose`].
    Purposes,
    /// [`EventKind::CircuitTraffic`].
    Traffic,
    /// [`EventKind::BuildTimes`].
    Timeouts,
}

/// Where events go.
#[derive(Clone, Default)]
pub struct EventBus(Arc<Listeners>);

#[derive(Default)]
struct Listeners {
    sender: OnceLock<broadcast::Sender<Event>>,
    want_circuits: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    want_detail: OnceLock<Box<dyn Fn(Detail) -> bool + Send + Sync>>,
    links: Arc<links::LinkTable>,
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

    /// Adds each kind of detail whenever it is `wanted`. Only the first call counts.
    pub fn follow_details_while(&self, wanted: impl Fn(Detail) -> bool + Send + Sync + 'static) {
        self.0.want_detail.get_or_init(|| Box::new(wanted));
    }

    /// Whether events with this detail are wanted now.
    pub fn follows(&self, detail: Detail) -> bool {
        self.0.want_detail.get().is_some_and(|wanted| wanted(detail))
    }

    /// Begins the report of a connection to the first hop at `address`.
    pub fn link_launched(
        &self,
        relay: Option<RelayIdentity>,
        address: SocketAddr,
        route: Route,
    ) -> LinkReport {
        let events = self.clone();
        let tell = move |change: &LinkChange| events.emit(|| EventKind::Link(change.clone()));
        LinkReport::launch(self.0.links.clone(), Box::new(tell), relay, address, route)
    }

    /// The connections to first hops that are open or being made, oldest first.
    pub fn links(&self) -> Vec<LinkChange> {
        self.0.links.all()
    }

    /// Has `observer` see each change of a link as it happens, with the number of the other links
    /// that are open or being made. Only the first call counts.
    pub fn observe_links(&self, observer: impl Fn(&LinkChange, usize) + Send + Sync + 'static) {
        self.0.links.observe(Box::new(observer));
    }

    /// Tells listeners, if there are any, of something that has just happened.
    pub fn emit(&self, kind: impl FnOnce() -> EventKind) {
        if let Some(sender) = self.0.sender.get().filter(|sender| sender.receiver_count() > 0) {
            let _all_have_left = sender.send(Event { at: Instant::now(), kind: kind() });
        }
    }
}
