//! The handle through which a circuit is extended, sent messages and given streams
//! (<https://spec.torproject.org/tor-spec/relay-cells.html>).

mod conflux;
mod launch;
mod record;
mod reports;
mod stream;
mod task;
mod tokens;

use std::sync::{Arc, OnceLock, Weak};

use tearless_host::{key_rng, lock};
use tearless_proto::Target;
use tearless_proto::cipher::Side;
use tearless_proto::circuit::{self, Event, HopInfo, PaddingMachine, UsageError};
use tearless_proto::flow::FlowParams;
use tearless_proto::handshake::Agreement;
use tearless_proto::onion::PendingRendezvous;
use tearless_proto::relay::{Answer, Begin, Command, EndReason};

use crate::budget::{Budget, VisitorPermit};
use crate::events::{CircuitStatus, OnionStep};
use crate::link::Link;
use crate::{Error, Role};
pub use launch::Launch;
pub use record::CircuitPlan;
use record::Record;
pub use stream::{Loan, Stream, StreamIo};
use task::Shared;
pub use tokens::TokenTiming;

/// A circuit that ends here. It closes once every clone and every stream is gone.
#[derive(Clone)]
pub struct Circuit(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    link: Arc<Link>,
    /// The other conflux leg of its pair, which carries no streams.
    other_leg: OnceLock<Circuit>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = lock(&self.shared.state);
        state.abandoned = true;
        while let Some(event) = state.circuit.poll_event() {
            if let Event::StreamRequested(id, _) = event {
                state.circuit.streams().release(id, EndReason::DONE, tearless_host::now());
            }
        }
        self.shared.wake.notify_one();
    }
}

impl Circuit {
    /// Makes the first hop of `plan` over `link`.
    pub async fn create(
        link: &Arc<Link>,
        plan: CircuitPlan,
        params: Arc<FlowParams>,
        budget: Arc<Budget>,
    ) -> Result<Self, Error> {
        let mut circuit = circuit::Circuit::new(params);
        let create =
            circuit.create(plan.path.first().ok_or(UsageError::WrongState)?, &mut key_rng())?;
        // A single onion service's introduction circuit has one hop. Its link is padded too,
        // because only unacknowledged padding shows that an idle link has died.
        if plan.path.len() > 1 || plan.role == Role::ServiceIntroduction {
            link.note_user_traffic();
        }
        let port = link.open()?;
        let shared = Shared::spawn(circuit, Record::new(plan), create, port, budget);
        let circuit =
            Self(Arc::new(Handle { shared, link: link.clone(), other_leg: OnceLock::new() }));
        circuit.hop_added().await?;
        circuit.record().report(CircuitStatus::Extended);
        Ok(circuit)
    }

    /// Makes the next hop of the path.
    pub async fn extend(&self, next: &Target) -> Result<(), Error> {
        self.act(|circuit| circuit.extend(next, &mut key_rng()))?;
        self.hop_added().await?;
        self.record().report(CircuitStatus::Extended);
        Ok(())
    }

    /// Whether it is open, and has a RELAY_EARLY cell left for another hop.
    pub fn can_extend(&self) -> bool {
        let state = lock(&self.0.shared.state);
        state.end.is_none() && state.circuit.has_early_cell()
    }

    /// Whether relays would let it grow by a hop to `next`. None of them extends a circuit to itself
    /// or to the hop before it.
    pub fn can_extend_to(&self, next: &Target) -> bool {
        let mut last_two = self.path().iter().rev().take(2);
        self.can_extend() && last_two.all(|hop| hop.identity().rsa != next.identity().rsa)
    }

    /// Tells listeners that it has every hop of its path.
    pub fn note_built(&self) {
        self.record().report(CircuitStatus::Built);
    }

    /// Gives the circuit a new role and path. `path` must begin with the hops that it has.
    pub fn repurpose(&self, role: Role, path: Vec<Target>) {
        self.record().repurpose(role, path);
    }

    fn record(&self) -> &Record {
        &self.0.shared.record
    }

    /// A number that no other circuit of this process has.
    pub fn id(&self) -> u64 {
        self.record().id
    }

    /// What it is for.
    pub fn role(&self) -> Role {
        self.record().role()
    }

    /// Whether it has every hop of its path.
    pub fn is_built(&self) -> bool {
        self.record().is_built()
    }

    /// The relays, nearest first.
    pub fn path(&self) -> &[Target] {
        self.record().path()
    }

    /// How each hop is protected, nearest first. It is empty once the circuit has ended.
    pub fn hops(&self) -> Vec<HopInfo> {
        lock(&self.0.shared.state).circuit.hops().collect()
    }

    /// How each hop is protected, in words for a log line.
    pub fn describe(&self) -> String {
        self.hops().iter().map(HopInfo::to_string).collect::<Vec<_>>().join(", ")
    }

    /// Whether the circuit has ended.
    pub fn is_closed(&self) -> bool {
        lock(&self.0.shared.state).end.is_some()
    }

    /// Waits for the circuit to end, and says why it did.
    pub async fn closed(&self) -> Error {
        self.0.shared.until(&self.0.shared.has_event, |state| state.end.clone()).await
    }

    /// The link to its first hop.
    pub fn link(&self) -> &Arc<Link> {
        &self.0.link
    }

    /// Destroys the circuit now, with its streams.
    pub fn close(&self) {
        self.0.shared.end(Error::Closed);
    }

    /// Claims one of the permits that all visitors' circuits share, evicting the idlest holder if
    /// none is free.
    pub async fn claim_permit(&self) -> Option<VisitorPermit> {
        let shared = &self.0.shared;
        shared.activity.note(tearless_host::now());
        shared.budget().claim_circuit(self.id(), shared.activity.clone()).await
    }

    /// How long it is since a stream of it carried data to or from a socket, or was finished.
    pub fn idle_time(&self) -> std::time::Duration {
        self.0.shared.activity.idle_time(tearless_host::now())
    }

    /// Whether the other end owes us a SENDME, and so may still lack much of our data.
    pub fn awaits_acknowledgement(&self) -> bool {
        lock(&self.0.shared.state).circuit.awaits_acknowledgement()
    }

    /// Has the second hop run `machine`, once the circuit gets to where that starts.
    pub fn pad_with(&self, machine: PaddingMachine) {
        lock(&self.0.shared.state).circuit.pad_with(machine);
    }

    /// Waits for INTRODUCE_ACK if the circuit is padded, and says whether padding then goes on.
    pub async fn padding_outlasts_acknowledgement(&self) -> bool {
        let shared = &self.0.shared;
        let outcome = shared.until(&shared.has_event, |state| match state.end {
            Some(_) => Some(false),
            None => state.circuit.padding_outlasted_acknowledgement(),
        });
        outcome.await
    }

    /// Sends a message to the last hop, and returns the body of its `reply`.
    pub async fn request(
        &self,
        command: Command,
        body: Vec<u8>,
        reply: Command,
    ) -> Result<Vec<u8>, Error> {
        self.act(|circuit| circuit.request(command, body, reply))?;
        if command == Command::Introduce1 {
            self.record().set_onion_step(OnionStep::Introduced);
        }
        let body = self.next_message(reply).await?;
        self.note_reply(reply, &body);
        Ok(body)
    }

    /// Makes the last hop an introduction point. `body` makes ESTABLISH_INTRO from the hop's secret.
    pub async fn establish_introduction(
        &self,
        body: impl FnOnce(&[u8; 20]) -> Vec<u8>,
    ) -> Result<(), Error> {
        let body = self.act(|circuit| circuit.binding().map(body).ok_or(UsageError::WrongState))?;
        self.request(Command::EstablishIntro, body, Command::IntroEstablished).await.map(drop)
    }

    /// The bodies of all the INTRODUCE2 messages that wait, once there is one.
    pub async fn next_introductions(&self) -> Result<Vec<Vec<u8>>, Error> {
        let mut bodies = vec![self.next_message(Command::Introduce2).await?];
        let circuit = &mut lock(&self.0.shared.state).circuit;
        while let Some(Event::Message(Command::Introduce2, body)) = circuit.poll_event() {
            bodies.push(body);
        }
        Ok(bodies)
    }

    /// How many INTRODUCE2 messages were dropped since the last call, because too many were waiting.
    pub fn take_shed_introductions(&self) -> u32 {
        lock(&self.0.shared.state).circuit.take_shed_introductions()
    }

    /// As a client, lets the service answer `pending`. Follow with [`Self::hop_added`].
    pub fn await_rendezvous(&self, pending: PendingRendezvous) -> Result<(), Error> {
        self.act(|circuit| circuit.await_rendezvous(pending))?;
        self.record().set_onion_step(OnionStep::Introduced);
        Ok(())
    }

    /// Waits until the handshake in progress has added its hop.
    pub async fn hop_added(&self) -> Result<(), Error> {
        self.next_event(|event| (event == Event::HopAdded).then_some(())).await?;
        // A hop beyond the relays of its path is the service.
        if self.is_built() {
            self.record().set_onion_step(OnionStep::Done);
        }
        Ok(())
    }

    /// As a service, sends `rendezvous1` and starts to accept the client's streams, and its
    /// requests for passes if the service `issues_passes`.
    pub fn join_client(
        &self,
        rendezvous1: Vec<u8>,
        agreement: &Agreement,
        issues_passes: bool,
    ) -> Result<(), Error> {
        self.act(|circuit| {
            circuit.take_tokens(issues_passes.then_some(Command::Token1));
            circuit.send(Command::Rendezvous1, rendezvous1)?;
            circuit.add_hop(agreement, Side::Responder);
            Ok(())
        })?;
        self.record().set_onion_step(OnionStep::Done);
        Ok(())
    }

    /// The client's next request, and the port that it names. Dropping the stream refuses it.
    pub async fn next_stream(&self) -> Result<(Stream, u16), Error> {
        let (id, port) = self
            .next_event(|event| match event {
                Event::StreamRequested(id, port) => Some((id, port)),
                _ => None,
            })
            .await?;
        Ok((Stream::new(self.clone(), id, EndReason::DONE), port))
    }

    /// Opens a stream through an exit, or to an onion service.
    pub async fn connect(&self, begin: Begin<'_>) -> Result<Stream, Error> {
        let stream = self.open(Command::Begin, begin.encode())?;
        stream.answered().await?;
        Ok(stream)
    }

    /// Opens a stream to the last hop's directory. It can be written to at once.
    pub(crate) fn connect_to_directory(&self) -> Result<Stream, Error> {
        self.open(Command::BeginDir, Vec::new())
    }

    /// Asks the exit to look up `name`.
    pub async fn resolve(&self, name: &str) -> Result<Vec<Answer>, Error> {
        let stream = self.open(Command::Resolve, [name.as_bytes(), &[0]].concat())?;
        stream.answered().await?;
        let mut body = [0; tearless_proto::cell::PAYLOAD_LEN];
        let len = stream.read(&mut body).await?;
        Ok(Answer::parse_all(&body[..len])?)
    }

    fn open(&self, command: Command, body: Vec<u8>) -> Result<Stream, Error> {
        let id = self.act(|circuit| circuit.streams().open(command, body))?;
        // Any reason more exact than this would tell the other end about the application.
        Ok(Stream::new(self.clone(), id, EndReason::MISC))
    }

    /// Changes the state of a live circuit, and lets its task send what results.
    fn act<T>(
        &self,
        change: impl FnOnce(&mut circuit::Circuit) -> Result<T, UsageError>,
    ) -> Result<T, Error> {
        let mut state = lock(&self.0.shared.state);
        if let Some(error) = &state.end {
            return Err(error.clone());
        }
        self.0.shared.wake.notify_one();
        Ok(change(&mut state.circuit)?)
    }

    async fn next_message(&self, wanted: Command) -> Result<Vec<u8>, Error> {
        self.next_event(|event| match event {
            Event::Message(command, body) if command == wanted => Some(body),
            _ => None,
        })
        .await
    }

    /// The next event, which must be one that `accept` takes.
    async fn next_event<T>(&self, accept: impl FnOnce(Event) -> Option<T>) -> Result<T, Error> {
        let shared = &self.0.shared;
        let event = shared.until(&shared.has_event, |state| {
            state.circuit.poll_event().map(Ok).or_else(|| state.end.clone().map(Err))
        });
        Ok(accept(event.await?).ok_or(UsageError::WrongState)?)
    }
}

/// Handles are equal if they are on the same circuit.
impl PartialEq for Circuit {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// The circuits of one network, for reports. Being listed keeps none of them open.
#[derive(Default)]
pub struct CircuitList {
    entries: Vec<Weak<Handle>>,
}

impl CircuitList {
    /// Lists `circuit` until it closes.
    pub fn add(&mut self, circuit: &Circuit) {
        // Dead entries are removed only when the list would have to grow, so that adding takes
        // constant time on average.
        if self.entries.len() == self.entries.capacity() {
            self.entries.retain(|handle| handle.strong_count() > 0);
            self.entries.reserve(self.entries.len());
        }
        self.entries.push(Arc::downgrade(&circuit.0));
    }

    /// The open circuits, oldest first, each with its id.
    pub fn open(&self) -> Vec<(u64, Circuit)> {
        let live = self.entries.iter().filter_map(Weak::upgrade).map(Circuit);
        live.filter(|circuit| !circuit.is_closed()).map(|circuit| (circuit.id(), circuit)).collect()
    }
}
