//! Steers an instance's circuits, and tells whether it works, as a control port must
//! (<https://spec.torproject.org/control-spec/commands.html>).

use tearless_channel::events::{BootstrapProblem, Detail, LinkChange};
use tearless_circuits::CircuitSteeringError;
use tearless_proto::RelayIdentity;

use super::Inspector;

/// Listeners get a turn after this many circuits, so that a report of thousands loses no event.
const CIRCUITS_PER_TURN: usize = 256;

impl Inspector {
    /// Begins a circuit through `relays`, or with none through a guard to an exit, and returns its
    /// number. Events tell what comes of it. Call this inside the instance's runtime.
    ///
    /// The first of `relays` need not be a guard, **and so learns this machine's address**. It must be
    /// a bridge if bridges are in use. The circuit carries only streams that are attached to it. It
    /// stays open for an hour, or until it is closed if it `is_reserved`.
    pub fn launch_circuit(
        &self,
        relays: &[RelayIdentity],
        is_reserved: bool,
    ) -> Result<u64, CircuitSteeringError> {
        self.network.launch_circuit(relays, is_reserved)
    }

    /// Adds `relays` to a circuit that is not part of an onion connection. From then on it carries
    /// only streams that are attached to it. It closes if it has a stream, or cannot be extended.
    pub fn extend_circuit(
        &self,
        id: u64,
        relays: &[RelayIdentity],
    ) -> Result<(), CircuitSteeringError> {
        self.network.extend_circuit(id, relays)
    }

    /// Keeps such a circuit open, and for the streams that are attached to it, or ends that.
    pub fn reserve_circuit(&self, id: u64, is_reserved: bool) -> Result<(), CircuitSteeringError> {
        self.network.reserve_circuit(id, is_reserved)
    }

    /// Forgets how long circuits have taken.
    pub fn forget_timeouts(&self) {
        self.network.forget_timeouts();
    }

    /// Adds each kind of detail to every listener's events whenever it is `wanted`. Only the first
    /// call counts.
    pub fn follow_details_while(&self, wanted: impl Fn(Detail) -> bool + Send + Sync + 'static) {
        self.network.events().follow_details_while(wanted);
    }

    /// Starts every circuit's counts of cells afresh.
    pub fn forget_circuit_traffic(&self) {
        self.network.circuits().iter().for_each(|(_, circuit)| circuit.forget_traffic());
    }

    /// Does the same, and while [`Detail::Traffic`] is wanted makes an event of each count.
    pub async fn report_circuit_traffic(&self) {
        for turn in self.network.circuits().chunks(CIRCUITS_PER_TURN) {
            turn.iter().for_each(|(_, circuit)| circuit.report_traffic());
            tokio::task::yield_now().await;
        }
    }

    /// The connections to first hops that are open or being made, oldest first.
    pub fn links(&self) -> Vec<LinkChange> {
        self.network.events().links()
    }

    /// Reports the first phase of bootstrapping now. Otherwise that waits until it is online.
    pub fn announce_start(&self) {
        self.network.announce_start();
    }

    /// The latest failure on the way to the first circuit, unless there has been progress since.
    pub fn bootstrap_problem(&self) -> Option<BootstrapProblem> {
        self.network.bootstrap_problem()
    }

    /// Whether it has built a circuit since it started, was offline, lacked a directory, or saw the
    /// clock jump.
    pub fn has_established_circuit(&self) -> bool {
        self.network.has_established_circuit()
    }

    /// Whether it has reached a relay, and no dial has failed since while there was no other link.
    pub fn network_is_live(&self) -> bool {
        self.network.is_live()
    }

    /// Whether it is [dormant](crate::config::dormancy).
    pub fn is_dormant(&self) -> bool {
        self.network.is_dormant()
    }

    /// Makes it dormant, unless it hosts a service or is a relay. Returns whether it is dormant now.
    pub fn become_dormant(&self) -> bool {
        self.network.become_dormant()
    }

    /// Wakes it as a request would.
    pub fn note_activity(&self) {
        self.network.note_activity();
    }

    /// The most bytes that may be queued.
    pub fn memory_limit(&self) -> usize {
        self.network.config().memory_limit
    }
}
