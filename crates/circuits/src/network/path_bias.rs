//! Decides what each circuit says about its guard
//! (<https://spec.torproject.org/path-spec/detecting-route-manipulation.html>).
//!
//! Only what a guard could do in secret, and no peer can cause, is counted. A link that fails is no
//! secret, and is most often the fault of our own network.

use std::time::Duration;

use tearless_channel::{Circuit, Error, Role};
use tearless_dir::CircuitOutcome;
use tokio::time::Instant;

use super::Network;

/// The hops of a path that are always our own choice.
pub(super) const OWN_HOPS: u32 = 3;

/// A step whose outcome is counted. Dropping it once it is overdue counts as a failure, for that is
/// what becomes of a circuit that the guard holds up until another has taken its place.
pub(super) struct CountedStep<'a> {
    network: &'a Network,
    circuit: &'a Circuit,
    success: CircuitOutcome,
    failure: CircuitOutcome,
    overdue: Option<Instant>,
}

impl CountedStep<'_> {
    pub(super) fn end(mut self, error: Option<&Error>) {
        self.overdue = None;
        let outcome = match error {
            None | Some(Error::Ended(_) | Error::Status(_)) => self.success,
            Some(Error::Destroyed | Error::Violation(_) | Error::Timeout) => self.failure,
            Some(_) => return,
        };
        self.network.count(self.circuit, outcome);
    }
}

impl Drop for CountedStep<'_> {
    fn drop(&mut self) {
        if self.overdue.is_some_and(|overdue| overdue < Instant::now()) {
            self.network.count(self.circuit, self.failure);
        }
    }
}

impl Network {
    /// Follows a circuit that has only its first hop, until it has [`OWN_HOPS`].
    pub(super) fn count_building<'a>(&'a self, circuit: &'a Circuit) -> CountedStep<'a> {
        // The round trips to the second hop and the third.
        let overdue = Some(Instant::now() + self.timeouts().estimate(2 + OWN_HOPS));
        let success = CircuitOutcome::Built;
        let failure = CircuitOutcome::NotBuilt;
        CountedStep { network: self, circuit, success, failure, overdue }
    }

    /// Waits for the `answer` of the last hop of `circuit`, and counts whether it came.
    /// `overdue_after` is how long that may take, if it is up to the relays alone. No peer may have
    /// chosen that hop, for it could then write a warning into our log whenever it liked.
    pub async fn count_use<T>(
        &self,
        circuit: &Circuit,
        overdue_after: Option<Duration>,
        answer: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let overdue = overdue_after.map(|overdue_after| Instant::now() + overdue_after);
        let success = CircuitOutcome::Used;
        let failure = CircuitOutcome::Unusable;
        let step = CountedStep { network: self, circuit, success, failure, overdue };
        let answer = answer.await;
        step.end(answer.as_ref().err());
        answer
    }

    /// As in tor, circuits that a peer can ask for in any number are left out.
    pub(crate) fn count(&self, circuit: &Circuit, outcome: CircuitOutcome) {
        let is_counted = match circuit.role() {
            Role::ClientIntroduction | Role::ServiceRendezvous | Role::Test => false,
            // A page picks the port, and so has a say in the third hop.
            Role::Exit => matches!(outcome, CircuitOutcome::Used | CircuitOutcome::Unusable),
            _ => true,
        };
        let link = circuit.link();
        if let [guard, _, _, ..] = circuit.path()
            && is_counted
            && !circuit.is_steered()
            && !link.is_stalled()
            && let Some(view) = self.directory().usable_view()
        {
            self.guards().count_circuit(&view, guard.identity(), outcome);
        }
    }
}
