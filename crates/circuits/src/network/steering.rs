//! Builds, extends and keeps the circuits that a controller asks for
//! (<https://spec.torproject.org/control-spec/commands.html#extendcircuit>).
//!
//! A path that a controller names may pass by the guards, but never by the bridges, a proxy or the
//! reachable addresses. Its circuits carry only the streams that it attaches itself.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tearless_channel::events::{CircuitChange, CircuitEnding};
use tearless_channel::{Circuit, Error, Launch, Role};
use tearless_dir::{ExitNeed, GuardAttempt, Purpose};
use tearless_host::lock;
use tearless_proto::{RelayIdentity, Target};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::Network;
use super::pool::SPARE_EXIT;
use crate::HedgedAttempts;

const MAX_CIRCUITS: usize = 1024;
/// Relays let a circuit be extended at least this far, and hardly further.
const MAX_HOPS: usize = 8;
/// After this long a circuit that is not reserved closes, once it has no streams.
const LIFETIME: Duration = Duration::from_secs(3600);

/// Why a circuit was not launched or changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CircuitSteeringError {
    /// No open circuit has that number.
    #[error("there is no such circuit")]
    UnknownCircuit,
    /// The relay at this place in the path is not listed, or its descriptor is missing.
    #[error("a relay of the path has no descriptor")]
    UnknownRelay(usize),
    /// Dialling that relay would pass by the bridges or the reachable addresses.
    #[error(
        "its first hop is not one of the bridges in use, or has no address that may be dialled"
    )]
    ForbiddenFirstHop,
    /// The instance is offline, or has no directory.
    #[error("the network is disabled, or there is no directory yet")]
    NoNetwork,
    /// The circuit belongs to an onion connection, or fetches the directory.
    #[error("it belongs to an onion connection, or fetches the directory")]
    NotForStreams,
    /// Relays would not extend a circuit so far.
    #[error("a circuit can have at most {MAX_HOPS} hops")]
    TooLong,
    /// Controllers hold as many circuits as they may.
    #[error("controllers hold {MAX_CIRCUITS} circuits already")]
    TooMany,
    /// No path could be chosen, or the settings rule out a relay of it.
    #[error(transparent)]
    Network(#[from] Error),
}

/// The circuits that are kept open for controllers, by their numbers.
#[derive(Default)]
pub(super) struct Steered(Mutex<HashMap<u64, Held>>);

struct Held {
    /// Set until it has its first hop.
    launch: Option<Launch>,
    /// The hops that it has, and that it is to get.
    path: Vec<Target>,
    extensions: mpsc::Sender<Vec<Target>>,
    /// Dropping it ends the circuit's task.
    _is_held: oneshot::Sender<()>,
}

enum Start {
    Launch(Launch, Vec<Target>, Option<GuardAttempt>),
    Open(Circuit),
}

impl Network {
    /// The open circuit with this number.
    pub fn circuit_with_id(&self, id: u64) -> Option<Circuit> {
        self.circuits().into_iter().find_map(|(other, circuit)| (other == id).then_some(circuit))
    }

    /// The circuits that controllers have launched, and that have no hop yet.
    pub fn launched_circuits(&self) -> Vec<CircuitChange> {
        let held = lock(&self.0.steered.0);
        held.values().filter_map(|held| held.launch.as_ref()).map(Launch::snapshot).collect()
    }

    /// Begins a circuit through `relays`, or with none through a guard to an exit, and returns its
    /// number. If it `is_reserved` it stays open until it is closed.
    pub fn launch_circuit(
        &self,
        relays: &[RelayIdentity],
        is_reserved: bool,
    ) -> Result<u64, CircuitSteeringError> {
        self.note_activity();
        let view = self.directory().usable_view().filter(|_| !self.link_state().is_offline());
        let view = view.ok_or(CircuitSteeringError::NoNetwork)?;
        let (mut hops, guard) = match relays.first() {
            Some(first) => {
                let first =
                    self.permitted_first_hop(first).ok_or_else(|| match view.relay(first) {
                        Some(_) => CircuitSteeringError::ForbiddenFirstHop,
                        None => CircuitSteeringError::UnknownRelay(0),
                    })?;
                ([vec![first], self.listed(relays, 1)?].concat(), None)
            }
            None => {
                let pick = |need| self.pick_path(&view, Purpose::Exit(need), None);
                let path = pick(SPARE_EXIT).or_else(|_| pick(ExitNeed::Lookup));
                let path = path.map_err(Error::from)?;
                (path.hops, Some(path.guard))
            }
        };
        self.config().apply_post_quantum(&mut hops)?;
        let mut held = lock(&self.0.steered.0);
        if held.len() >= MAX_CIRCUITS {
            return Err(CircuitSteeringError::TooMany);
        }
        let launch = Launch::new(self.events().clone(), is_reserved, !relays.is_empty());
        let id = launch.snapshot().id;
        held.insert(id, self.hold(id, Start::Launch(launch, hops, guard)));
        Ok(id)
    }

    /// Adds `relays` to the path of a circuit to an exit, or of a controller's. The circuit closes if
    /// it has a stream, or if one of them cannot be reached.
    pub fn extend_circuit(
        &self,
        id: u64,
        relays: &[RelayIdentity],
    ) -> Result<(), CircuitSteeringError> {
        let hops = self.listed(relays, 0)?;
        let mut all = lock(&self.0.steered.0);
        let held = self.adopt(&mut all, id)?;
        let mut path = [held.path.clone(), hops].concat();
        if path.len() > MAX_HOPS {
            return Err(CircuitSteeringError::TooLong);
        }
        self.config().apply_post_quantum(&mut path)?;
        let hops = path[held.path.len()..].to_vec();
        held.extensions.try_send(hops).map_err(|_| CircuitSteeringError::UnknownCircuit)?;
        held.path = path;
        // No stream may be given to it while its task has yet to hear of this.
        self.circuit_with_id(id).iter().for_each(Circuit::note_explicit_path);
        Ok(())
    }

    /// Keeps a circuit to an exit for the streams that a controller attaches, or ends that.
    pub fn reserve_circuit(&self, id: u64, is_reserved: bool) -> Result<(), CircuitSteeringError> {
        let mut all = lock(&self.0.steered.0);
        let held = self.adopt(&mut all, id)?;
        held.launch.iter().for_each(|launch| launch.set_reserved(is_reserved));
        self.circuit_with_id(id).iter().for_each(|circuit| circuit.set_reserved(is_reserved));
        Ok(())
    }

    /// Closes any circuit, because a controller has asked for that.
    pub fn close_circuit(&self, id: u64) {
        if let Some(circuit) = self.circuit_with_id(id) {
            circuit.note_ending(CircuitEnding::Requested);
            circuit.close();
        }
        let held = lock(&self.0.steered.0).remove(&id);
        if let Some(launch) = held.and_then(|held| held.launch) {
            launch.fail(Error::Closed, Some(CircuitEnding::Requested));
        }
    }

    /// The listed relays with these identities, from the place `first` on.
    fn listed(
        &self,
        relays: &[RelayIdentity],
        first: usize,
    ) -> Result<Vec<Target>, CircuitSteeringError> {
        if relays.len() > MAX_HOPS {
            return Err(CircuitSteeringError::TooLong);
        }
        let view = self.directory().usable_view().ok_or(CircuitSteeringError::NoNetwork)?;
        let find =
            |(place, relay)| view.relay(relay).ok_or(CircuitSteeringError::UnknownRelay(place));
        relays.iter().enumerate().skip(first).map(find).collect()
    }

    /// The entry of a circuit, which is made if the circuit is one of our own to an exit.
    fn adopt<'a>(
        &self,
        all: &'a mut HashMap<u64, Held>,
        id: u64,
    ) -> Result<&'a mut Held, CircuitSteeringError> {
        if !all.contains_key(&id) {
            let circuit = self.circuit_with_id(id).ok_or(CircuitSteeringError::UnknownCircuit)?;
            if !matches!(circuit.role(), Role::Exit | Role::Controller) {
                return Err(CircuitSteeringError::NotForStreams);
            }
            // Its builder is still at work on it.
            if !circuit.is_built() {
                return Err(Error::Usage(tearless_proto::circuit::UsageError::WrongState).into());
            }
            if all.len() >= MAX_CIRCUITS {
                return Err(CircuitSteeringError::TooMany);
            }
            all.insert(id, self.hold(id, Start::Open(circuit)));
        }
        all.get_mut(&id).ok_or(CircuitSteeringError::UnknownCircuit)
    }

    /// Starts the task that builds a circuit and keeps it open.
    fn hold(&self, id: u64, start: Start) -> Held {
        let (launch, path) = match &start {
            Start::Launch(launch, hops, _) => (Some(launch.clone()), hops.clone()),
            Start::Open(circuit) => (None, circuit.path().to_vec()),
        };
        let (extensions, asked) = mpsc::channel(MAX_HOPS);
        let (_is_held, released) = oneshot::channel();
        let network = self.clone();
        self.tasks().spawn(async move {
            tokio::select! {
                biased;
                _ = released => {}
                _ = network.steer(id, start, asked) => {}
            }
            lock(&network.0.steered.0).remove(&id);
        });
        Held { launch, path, extensions, _is_held }
    }

    async fn steer(
        &self,
        id: u64,
        start: Start,
        mut extensions: mpsc::Receiver<Vec<Target>>,
    ) -> Result<(), Error> {
        let circuit = match start {
            Start::Open(circuit) => circuit,
            Start::Launch(launch, hops, guard) => {
                let entered = self.enter_as(Some(launch.clone()), Role::Exit, hops, guard);
                let entered = timeout(self.timeouts().configured(), Box::pin(entered)).await;
                let entered = entered.unwrap_or(Err(Error::Timeout));
                let circuit = entered
                    .and_then(|circuit| circuit.ok_or(Error::Closed))
                    .inspect_err(|error| launch.fail(error.clone(), None))?;
                if let Some(held) = lock(&self.0.steered.0).get_mut(&id) {
                    held.launch = None;
                    circuit.set_reserved(launch.snapshot().role == Role::Controller);
                }
                self.make_hops(&circuit).await?;
                circuit
            }
        };
        loop {
            tokio::select! {
                Some(hops) = extensions.recv() => {
                    circuit.lengthen_path(hops);
                    self.make_hops(&circuit).await?;
                }
                error = circuit.closed() => return Err(error),
                () = sleep(LIFETIME) => {
                    if circuit.role() != Role::Controller {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// Makes the hops that `circuit` lacks, or else closes it.
    async fn make_hops(&self, circuit: &Circuit) -> Result<(), Error> {
        let rest = |timer, _| async move { self.finish(circuit, &timer, || {}).await };
        HedgedAttempts::new(self).first_success(1, rest).await.inspect_err(|_| circuit.close())
    }
}
