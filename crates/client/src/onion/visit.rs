//! One new connection to a service, and the events that tell of its steps.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tearless_channel::Stream;
use tearless_channel::events::{EventKind, Stage, VisitStep};
use tearless_host::lock;
use tor_hscrypto::pk::HsId;

use super::identity::Requester;
use crate::Inner;
use crate::failure::Failure;

/// Why a visit failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct VisitError {
    /// What it was doing.
    pub stage: Stage,
    /// What went wrong. It names no destination.
    pub reason: String,
}

/// Who is visiting which service. If it is dropped before its end, it has run out of time.
pub(super) struct Visit {
    pub(super) client: Arc<Inner>,
    pub(super) address: HsId,
    pub(super) requester: Requester,
    number: u64,
    /// `None` before it begins, and after it ends.
    stage: Mutex<Option<Stage>>,
}

impl Visit {
    pub(super) fn new(client: Arc<Inner>, address: HsId, requester: Requester) -> Self {
        let number = client.visits.fetch_add(1, Relaxed) + 1;
        Self { client, address, requester, number, stage: Mutex::default() }
    }

    pub(super) fn begin(&self) {
        self.reach(Stage::Descriptor);
        self.report(VisitStep::Began);
    }

    pub(super) fn report(&self, step: VisitStep) {
        self.client.network.events().emit(|| EventKind::Visit(self.number, step));
    }

    pub(super) fn reach(&self, stage: Stage) {
        *lock(&self.stage) = Some(stage);
    }

    /// Moves on to `next`, unless something other than `done` is being waited for.
    pub(super) fn pass(&self, done: Stage, next: Stage) {
        lock(&self.stage)
            .iter_mut()
            .filter(|stage| **stage == done)
            .for_each(|stage| *stage = next);
    }

    pub(super) fn set_back(&self, stage: Stage, reason: &impl std::fmt::Display) {
        tracing::debug!("An attempt to reach an onion service failed: {reason}.");
        self.reach(stage);
        self.report(VisitStep::Setback(stage, reason.to_string()));
    }

    /// Reports the outcome, if this visit made the circuit and did not share another's.
    pub(super) fn end(&self, outcome: &Result<Stream, Failure>) -> Stage {
        let Some(stage) = lock(&self.stage).take() else { return Stage::Stream };
        self.report(match outcome {
            Ok(_) => VisitStep::StreamOpen,
            Err(failure) => VisitStep::Failed(stage, failure.to_string()),
        });
        stage
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.end(&Err(tearless_channel::Error::Timeout.into()));
    }
}
