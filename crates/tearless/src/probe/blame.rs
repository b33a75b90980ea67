//! Finds the step that is to blame for a failed visit, and says what to check.
//!
//! A client that gets no answer starts over: it fetches the descriptor again, builds new circuits and
//! does more work. Time can run out in any of those, so the step that it was in says little.

use std::time::Duration;

use tearless_onion::ConnectError;
use tearless_onion::events::{
    DescriptorError, EndReason, Event, EventKind, Failure, NetworkError, Stage, VisitStep,
};
use tokio::time::Instant;

/// What the attempts of one visit have shown.
#[derive(Default)]
pub(super) struct Evidence {
    has_descriptor: bool,
    has_rendezvous: bool,
    /// Why the last rendezvous that failed did.
    rendezvous_failure: Option<Failure>,
    /// The greatest effort that was done, and when the first proof was ready.
    work: Option<(u32, Duration)>,
    was_acknowledged: bool,
    /// The last that was learnt of the service: that it is silent, or that a point does not know it.
    last_sign: Option<Stage>,
    /// The effort that the latest descriptor suggests.
    pub(super) suggested_effort: u32,
    /// Why no relay could be reached when the visit ended.
    pub(super) outage: Option<&'static str>,
}

impl Evidence {
    /// From the events of a client that has made this one visit since `began`.
    pub(super) fn of(events: &[Event], began: Instant) -> Self {
        let mut evidence = Self::default();
        for event in events {
            if let EventKind::Visit(_, step) = &event.kind {
                evidence.note(event.at - began, step);
            }
        }
        evidence
    }

    fn note(&mut self, at: Duration, step: &VisitStep) {
        match step {
            VisitStep::DescriptorReady => self.has_descriptor = true,
            VisitStep::RendezvousEstablished(_) => self.has_rendezvous = true,
            VisitStep::WorkDone(effort) => {
                let (greatest, _) = self.work.get_or_insert((*effort, at));
                *greatest = (*greatest).max(*effort);
            }
            VisitStep::IntroduceAcknowledged(_) => self.was_acknowledged = true,
            VisitStep::Setback(Stage::Rendezvous, failure) => {
                self.rendezvous_failure = Some(failure.clone());
            }
            VisitStep::Setback(stage, Failure::AnswerOverdue | Failure::IntroductionRefused) => {
                self.last_sign = Some(*stage);
            }
            _ => {}
        }
    }

    /// What went wrong in a visit that ended with `error` after `took`.
    pub(super) fn blame(&self, error: ConnectError, took: Duration) -> ConnectError {
        let at = |stage, failure| ConnectError { stage, failure };
        if let Some(cause) = self.outage {
            return at(Stage::Rendezvous, NetworkError::Local(cause.into()).into());
        }
        let has_only_given_up = matches!(
            error.failure,
            Failure::Network(NetworkError::Timeout)
                | Failure::TooMuchWork
                | Failure::RendezvousFailed
                | Failure::IntroductionFailed
                | Failure::IntroductionTimedOut
        );
        if !has_only_given_up || !(Stage::Descriptor..=Stage::Answer).contains(&error.stage) {
            return error;
        }
        // The rendezvous is set up from the start, and needs nothing of the service.
        if !self.has_rendezvous {
            let failure = self.rendezvous_failure.clone();
            return at(Stage::Rendezvous, failure.unwrap_or(NetworkError::Timeout.into()));
        }
        if !self.has_descriptor {
            return at(Stage::Descriptor, error.failure);
        }
        let (effort, first_proof) = self.work.unwrap_or_default();
        let owes_work = error.stage == Stage::Work && effort < self.suggested_effort;
        match self.last_sign {
            _ if owes_work => at(Stage::Work, Failure::TooMuchWork),
            Some(Stage::Answer) => at(Stage::Answer, Failure::RendezvousFailed),
            Some(stage) => at(stage, Failure::IntroductionFailed),
            None if first_proof > took / 2 => at(Stage::Work, Failure::TooMuchWork),
            None if self.was_acknowledged => at(Stage::Answer, error.failure),
            None => at(Stage::Introduction, error.failure),
        }
    }
}

/// Whether a failure at `stage` says nothing about the service.
pub(super) fn is_our_own(stage: Stage) -> bool {
    matches!(stage, Stage::Request | Stage::Bootstrap | Stage::Exit | Stage::Rendezvous)
}

/// What to check after `error`.
pub(super) fn advice(error: &ConnectError) -> &'static str {
    use DescriptorError::{Restricted, WrongKey};
    match (error.stage, &error.failure) {
        (_, Failure::Network(NetworkError::Path(_))) => {
            "The torrc's choice of relays leaves no way there. Allow more relays."
        }
        (Stage::Request | Stage::Bootstrap | Stage::Exit, _) => {
            "Check this machine's connection and clock."
        }
        (Stage::Descriptor, Failure::BadDescriptor(Restricted)) => {
            "The service is private. It needs a client's key in the torrc's ClientOnionAuthDir."
        }
        (Stage::Descriptor, Failure::BadDescriptor(WrongKey)) => {
            "The service is private, and does not list the key in the torrc's ClientOnionAuthDir. \
             Ask its operator for a new one."
        }
        (Stage::Descriptor, Failure::NotPostQuantum) => {
            "Take the PostQuantum option out of the torrc to visit without the upgrade."
        }
        (Stage::Descriptor, Failure::Network(_)) => {
            "The directories did not answer, and the service has no part in that. Try again."
        }
        (Stage::Descriptor, _) => "Check that the service runs and that its clock is right.",
        (Stage::Rendezvous, _) => {
            "The service has no part in this step. Check this machine's connection."
        }
        (Stage::Work, _) => {
            "The service is under load, and asks for more work than a visit has time for."
        }
        (Stage::Introduction, _) => {
            "The service has published a descriptor, but its introduction points do not pass \
             requests on. It may have stopped or lost its connection, or have them limit a flood."
        }
        (Stage::Answer, _) => {
            "The service does not answer, although it was sent the request. It may be frozen, \
             unable to build circuits, or flooded."
        }
        (Stage::Stream, Failure::Network(NetworkError::Ended(EndReason::CONNECT_REFUSED))) => {
            "The service is up, but cannot connect to the server behind this port. Start that server."
        }
        (Stage::Stream, Failure::Network(NetworkError::Timeout)) => {
            "The service is up, but the server behind this port does not accept the connection."
        }
        (Stage::Stream, _) => {
            "The service is up. Check that it has a HiddenServicePort for this port, and that the \
             server behind it runs."
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOOK: Duration = Duration::from_secs(60);
    const SILENCE: VisitStep = VisitStep::Setback(Stage::Answer, Failure::AnswerOverdue);
    const REFUSAL: VisitStep =
        VisitStep::Setback(Stage::Introduction, Failure::IntroductionRefused);
    const RETRIED: [Stage; 5] =
        [Stage::Descriptor, Stage::Rendezvous, Stage::Work, Stage::Introduction, Stage::Answer];

    /// Of a visit that has its descriptor and its rendezvous, and then takes `steps` in a second.
    fn after(suggested_effort: u32, steps: &[VisitStep]) -> Evidence {
        let mut evidence =
            Evidence { has_rendezvous: true, suggested_effort, ..Evidence::default() };
        for step in [VisitStep::DescriptorReady].iter().chain(steps) {
            evidence.note(Duration::from_secs(1), step);
        }
        evidence
    }

    fn blamed(evidence: &Evidence, timed_out_in: Stage) -> Stage {
        let error = ConnectError { stage: timed_out_in, failure: NetworkError::Timeout.into() };
        evidence.blame(error, TOOK).stage
    }

    #[test]
    fn the_step_of_a_retry_in_which_time_runs_out_is_not_blamed() {
        for stage in RETRIED {
            let frozen = after(0, &[SILENCE, VisitStep::WorkDone(8), SILENCE]);
            assert_eq!(blamed(&frozen, stage), Stage::Answer);
            let frozen_under_load = after(500, &[VisitStep::WorkDone(500), SILENCE]);
            assert_eq!(blamed(&frozen_under_load, stage), Stage::Answer);
            assert_eq!(blamed(&after(0, &[SILENCE, REFUSAL]), stage), Stage::Introduction);
            let cut_off = Evidence { outage: Some("there is no route"), ..frozen };
            assert_eq!(blamed(&cut_off, stage), Stage::Rendezvous);
            assert_eq!(blamed(&Evidence::default(), stage), Stage::Rendezvous);
        }
    }

    #[test]
    fn work_is_blamed_only_if_the_service_asked_for_it_and_it_took_the_time() {
        assert_eq!(blamed(&after(5000, &[]), Stage::Work), Stage::Work);
        assert_eq!(blamed(&after(5000, &[SILENCE]), Stage::Work), Stage::Work);
        // The client stays at that step while it waits for its circuit to an introduction point.
        assert_eq!(blamed(&after(8, &[VisitStep::WorkDone(8)]), Stage::Work), Stage::Introduction);

        let mut slow = after(5000, &[]);
        slow.note(TOOK - Duration::from_secs(1), &VisitStep::WorkDone(5000));
        assert_eq!(blamed(&slow, Stage::Answer), Stage::Work);
    }

    #[test]
    fn silent_directories_and_a_silent_backend_keep_their_blame() {
        let unfetched = Evidence { has_rendezvous: true, ..Evidence::default() };
        assert_eq!(blamed(&unfetched, Stage::Descriptor), Stage::Descriptor);
        assert_eq!(blamed(&after(0, &[SILENCE]), Stage::Stream), Stage::Stream);
    }
}
