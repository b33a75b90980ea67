//! What a controller can do with a client's streams and address mappings
//! (<https://spec.torproject.org/control-spec/commands.html#attachstream>).

use std::sync::Arc;

use tearless_channel::events::{AddressMapped, ClientProtocol, EventKind, Isolation};
use tearless_channel::{Circuit, Failure, Role};
use tearless_host::lock;
use tearless_proto::relay::{EndReason, IpPreference};
use tokio::time::timeout;

use crate::address_map::{MappingSource, VirtualKind};
use crate::destination::{Destination, canonical, is_well_formed};
use crate::entrance;
use crate::listener::Listener;
use crate::request::lookup::{Lookup, Resolved};
use crate::request::{Asked, Pending};
use crate::state::State;
use crate::stream_rules::Mapping;

/// A handle for steering a client's streams. Streams and circuits have the numbers that events give.
#[derive(Clone)]
pub struct StreamSteering(pub(crate) Arc<State>);

/// Why a stream was not steered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SteeringError {
    /// No stream has that number.
    #[error("there is no such stream")]
    UnknownStream,
    /// No circuit has that number.
    #[error("there is no such circuit")]
    UnknownCircuit,
    /// The stream is neither held for a controller, nor waiting for the answer to its request.
    #[error("the stream is not waiting for a controller")]
    NotWaiting,
    /// The circuit lacks some of its hops.
    #[error("the circuit is not built yet")]
    NotBuilt,
    /// The stream would leave at the first hop, which knows our address.
    #[error("the stream would leave at the first hop")]
    OneHop,
    /// The stream would leave before the last hop, or after it.
    #[error("a stream can leave only at the last hop")]
    WrongHop,
    /// The circuit or the stream has to do with an onion service.
    #[error("only a stream through an exit can be attached, and only to a circuit for exits")]
    Unsuitable,
}

impl StreamSteering {
    /// Sends a waiting stream on `circuit`, or else on one of our choice. `hop` counts from 1, and
    /// must be the last. Events tell what came of it.
    pub fn attach(
        &self,
        stream: u64,
        circuit: Option<u64>,
        hop: Option<usize>,
    ) -> Result<(), SteeringError> {
        let entry = self.0.streams.find(stream).ok_or(SteeringError::UnknownStream)?;
        let circuit = circuit.map(|id| self.exit_circuit(id, hop)).transpose()?;
        let is_onion = matches!(Destination::parse(&entry.target().0), Ok(Destination::Onion(_)));
        if circuit.is_some() && is_onion {
            return Err(SteeringError::Unsuitable);
        }
        if !entry.attach(circuit.clone()) {
            return Err(SteeringError::NotWaiting);
        }
        // A spare that stayed in its pool would next be given to a stream of any other isolation.
        let network = &self.0.network;
        if let Some(spare) = circuit.filter(|circuit| network.withdraw_spare(circuit)) {
            let kept_for = self.0.config().max_dirtiness;
            network.tasks().spawn(async move { drop(timeout(kept_for, spare.closed()).await) });
        }
        Ok(())
    }

    fn exit_circuit(&self, id: u64, hop: Option<usize>) -> Result<Circuit, SteeringError> {
        let network = &self.0.network;
        let Some(circuit) = network.circuit_with_id(id) else {
            let is_launched = network.launched_circuits().iter().any(|launched| launched.id == id);
            return Err(if is_launched {
                SteeringError::NotBuilt
            } else {
                SteeringError::UnknownCircuit
            });
        };
        let hops = circuit.path().len();
        if !circuit.is_built() {
            Err(SteeringError::NotBuilt)
        } else if hops < 2 || hop == Some(1) {
            Err(SteeringError::OneHop)
        } else if hop.is_some_and(|hop| hop != hops) {
            Err(SteeringError::WrongHop)
        } else if !matches!(circuit.role(), Role::Exit | Role::Controller) {
            Err(SteeringError::Unsuitable)
        } else {
            Ok(circuit)
        }
    }

    /// Changes where a stream leads, from when it is next attached.
    pub fn redirect(
        &self,
        stream: u64,
        host: &str,
        port: Option<u16>,
    ) -> Result<(), SteeringError> {
        self.0.streams.find(stream).ok_or(SteeringError::UnknownStream)?.redirect(host, port);
        Ok(())
    }

    /// Ends a stream now. Only the application and events are told `reason`.
    pub fn close(&self, stream: u64, reason: EndReason) -> Result<(), SteeringError> {
        self.0.streams.close(stream, reason).then_some(()).ok_or(SteeringError::UnknownStream)
    }

    /// Starts a lookup, whose result comes as an [`EventKind::AddressMapped`]. It fails at once if
    /// too many are under way.
    pub fn look_up(&self, host: &str, lookup: Lookup) {
        let state = self.0.clone();
        let from = host.to_owned();
        let report = move |state: &State, to, id| {
            let mapped = AddressMapped { from, to, lookup: Some(id) };
            state.network.events().emit(|| EventKind::AddressMapped(mapped));
        };
        let Ok(permit) = state.controllers_lookups.clone().try_acquire_owned() else {
            return report(&state, None, state.streams.next_id());
        };
        let usual = Listener::default();
        let listener = Listener {
            // No listener has this group.
            isolation: Isolation { group: u64::MAX, ..usual.isolation },
            addresses: Some(IpPreference::Ipv4Only),
            prefer_ipv6_automap: false,
            ..usual
        };
        let origin = entrance::origin(ClientProtocol::Control, &listener, None);
        let pending =
            Pending::new(&state, &listener, Asked { host, port: 0, is_lookup: true, origin });
        self.0.network.tasks().spawn(async move {
            let found = match pending.look_up(lookup).await {
                Ok(Resolved::Address(address)) => Some(address.to_string()),
                Ok(Resolved::Name(name)) => Some(name),
                _ => None,
            };
            report(&state, found, pending.request.listed.id());
            drop(permit);
        });
    }

    /// Adds a mapping that outlasts changes of the rules. One from a host to itself removes that
    /// host's. It fails only if there are too many.
    pub fn map(&self, mapping: Mapping) -> Result<(), Failure> {
        lock(&self.0.addresses).add(mapping)
    }

    /// The virtual address of this kind that stands for `host` from now on.
    pub fn map_virtual(&self, kind: VirtualKind, host: &str) -> Result<String, Failure> {
        if !is_well_formed(&canonical(host)) {
            return Err(Failure::BadName);
        }
        lock(&self.0.addresses).virtual_address(kind, host, MappingSource::Controller)
    }

    /// Every mapping in force, and who made it.
    pub fn mappings(&self) -> Vec<(Mapping, MappingSource)> {
        lock(&self.0.addresses).all()
    }

    /// Leaves streams out of every listener's events whenever they are not `wanted`. Only the first
    /// call counts.
    pub fn follow_while(&self, wanted: impl Fn() -> bool + Send + Sync + 'static) {
        self.0.streams.follow_while(wanted);
    }

    /// Emits an [`EventKind::StreamTraffic`] for each stream that has carried data since the last call
    /// of this or of [`Self::skip_traffic`].
    pub fn report_traffic(&self) {
        self.0.streams.restart_counts(true);
    }

    /// Leaves what streams have carried so far out of all reports.
    pub fn skip_traffic(&self) {
        self.0.streams.restart_counts(false);
    }
}
