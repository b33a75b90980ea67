//! The making of one new circuit to a service, and the events that tell of its steps
//! (<https://spec.torproject.org/rend-spec/protocol-overview.html>).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tearless_channel::events::{EventKind, Stage, VisitStep};
use tearless_channel::{Circuit, Error, Failure, Stream};
use tearless_proto::handshake::Protection;
use tor_hscrypto::pk::HsId;

use crate::circuit_table::Progress;
use crate::identity::Requester;
use crate::state::State;

/// Who is visiting which service. If it is dropped before its end, it has run out of time.
pub(super) struct Visit {
    pub(super) state: Arc<State>,
    pub(super) address: HsId,
    pub(super) requester: Requester,
    number: u64,
    progress: Progress,
    /// A visit never begins if its stream shares the circuit that another is making.
    is_under_way: AtomicBool,
    /// The passes that it has shown, and has not counted as spent or lost yet.
    shown_passes: AtomicU64,
}

impl Visit {
    pub(super) fn new(
        state: Arc<State>,
        address: HsId,
        requester: Requester,
        progress: Progress,
    ) -> Self {
        let number = state.visits.fetch_add(1, Relaxed) + 1;
        Self {
            state,
            address,
            requester,
            number,
            progress,
            is_under_way: false.into(),
            shown_passes: 0.into(),
        }
    }

    pub(super) fn begin(&self) {
        self.is_under_way.store(true, Relaxed);
        self.reach(Stage::Descriptor);
        self.report(VisitStep::Began);
    }

    pub(super) fn report(&self, step: VisitStep) {
        self.state.network.events().emit(|| EventKind::Visit(self.number, step));
    }

    pub(super) fn reach(&self, stage: Stage) {
        self.progress.reach(stage);
    }

    /// Moves on to `next`, unless something other than `done` is being waited for.
    pub(super) fn advance(&self, done: Stage, next: Stage) {
        if self.progress.stage() == done {
            self.reach(next);
        }
    }

    /// Reports that one attempt has failed.
    pub(super) fn set_back(&self, stage: Stage, failure: Failure) {
        tracing::debug!("An attempt to reach an onion service failed: {failure}.");
        self.reach(stage);
        self.report(VisitStep::Setback(stage, failure));
    }

    pub(super) fn note_pass_shown(&self) {
        self.shown_passes.fetch_add(1, Relaxed);
    }

    /// Counts the `circuit` that has reached the service. Every pass is lost but one that led to it.
    pub(super) fn count_connection(&self, circuit: &Circuit, is_by_pass: bool) {
        let shown = self.shown_passes.swap(0, Relaxed);
        let spent = shown.min(is_by_pass.into());
        let protection = circuit.hops().last().map_or(Protection::Classical, |hop| hop.protection);
        self.requester.identity.tally.count(self.address, |counts| {
            counts.connections += 1;
            counts.post_quantum += u64::from(protection != Protection::Classical);
            counts.passes_spent += spent;
            counts.passes_lost += shown - spent;
        });
    }

    /// Reports the outcome, if the visit has begun and has not been reported yet.
    pub(super) fn end(&self, outcome: &Result<Stream, Failure>) {
        if self.is_under_way.swap(false, Relaxed) {
            self.report(match outcome {
                Ok(_) => VisitStep::StreamOpen,
                Err(failure) => VisitStep::Failed(self.progress.stage(), failure.clone()),
            });
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.end(&Err(Error::Timeout.into()));
        if let lost @ 1.. = self.shown_passes.load(Relaxed) {
            self.requester.identity.tally.count(self.address, |counts| counts.passes_lost += lost);
        }
    }
}
