//! What to show a service at each attempt of one connection: nothing, work or a pass
//! (<https://spec.torproject.org/hspow-spec/common-protocol.html>).

use std::sync::Arc;

use tearless_channel::events::{Stage, VisitStep};
use tearless_proto::onion::{Credential, MAX_EFFORT, Proof, Puzzle};

use super::visit::Visit;
use crate::config::Spending;
use crate::identity::descriptors::Verified;
use crate::identity::purses::{Purse, Unanswered};

/// The least effort with which tor's clients try again.
const RETRY_EFFORT: u32 = 8;
/// Below this effort tor's clients double it for each retry. From here on they add a half.
const DOUBLE_UNTIL: u32 = 1000;
const MAX_PASSES_A_CONNECTION: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Choice {
    Pass,
    Effort(u32),
}

/// What one connection has shown so far.
pub(super) struct Credentials {
    spending: Spending,
    /// Where the pass for the next attempt is to come from.
    purse: Option<Arc<Purse>>,
    /// The passes that have gone unanswered from the purse that this connection uses.
    unanswered: Unanswered,
    /// The least effort for the next attempt.
    effort: u32,
    last: Option<Choice>,
    passes_shown: u8,
    silences: u32,
}

impl Credentials {
    pub(super) fn new(spending: Spending) -> Self {
        Self {
            spending,
            purse: None,
            unanswered: Unanswered::default(),
            effort: 0,
            last: None,
            passes_shown: 0,
            silences: 0,
        }
    }

    /// How many attempts an introduction point passed on, and the service did not answer.
    pub(super) fn silences(&self) -> u32 {
        self.silences
    }

    fn showed_pass(&self) -> bool {
        self.last == Some(Choice::Pass)
    }

    /// Where an answer to the last attempt is to be noted, if that showed a pass.
    pub(super) fn unanswered_pass(&self) -> Option<Unanswered> {
        self.showed_pass().then(|| self.unanswered.clone())
    }

    fn wants_pass(&self, suggested: Option<u32>) -> bool {
        let wanted = match self.spending {
            Spending::Never => false,
            Spending::UnderLoad => suggested > Some(0) || self.silences > 0,
            Spending::Always => true,
        };
        // A second pass is spent only once work has failed twice.
        let is_due = self.passes_shown == 0
            || (self.passes_shown < MAX_PASSES_A_CONNECTION && self.silences > 2);
        wanted && is_due && !self.showed_pass() && self.unanswered.has_room()
    }

    fn effort(&self, suggested: Option<u32>, max_retry_effort: u32) -> u32 {
        let Some(suggested) = suggested else { return 0 };
        let raised = self.effort.min(max_retry_effort.max(suggested.saturating_mul(2)));
        suggested.max(raised).min(MAX_EFFORT)
    }

    fn note(&mut self, choice: Choice) {
        self.last = Some(choice);
        if choice == Choice::Pass {
            self.passes_shown += 1;
            self.unanswered.note_sent();
        }
    }

    /// Does the work for the next attempt, which may overlap with building its circuits. `Ok(None)`
    /// means that a pass is to go instead: [`Self::take_pass`] once it can be sent.
    pub(super) async fn prepare(
        &mut self,
        visit: &Visit,
        verified: &Verified,
    ) -> Result<Option<Credential>, TooMuchWork> {
        let defences = &verified.descriptor.defences;
        let now = visit.state.network.now();
        let suggested = defences.pow.map(|pow| pow.suggested_effort);
        if !defences.pass_keys.is_empty()
            && self.spending != Spending::Never
            && let Some(purse) = visit.requester.purse(visit.address, now).await
        {
            self.unanswered = purse.unanswered.clone();
            if self.wants_pass(suggested) && purse.holds(now).await {
                self.purse = Some(purse);
                return Ok(None);
            }
        }
        let effort = self.effort(suggested, visit.state.config().max_retry_effort);
        self.note(Choice::Effort(effort));
        let Some(pow) = defences.pow.filter(|_| effort > 0) else {
            return Ok(Some(Credential::None));
        };
        let solver = visit.requester.solver_for_connecting();
        visit.reach(Stage::Work);
        let puzzle = Puzzle::for_introduction(&verified.blinded.id, &pow.seed, effort);
        let may_compile = visit.state.config().compiles_puzzles;
        let work = solver.solve(puzzle, may_compile).await;
        let proof = Proof { effort, seed_head: pow.seed.head(), work: work.ok_or(TooMuchWork)? };
        visit.report(VisitStep::WorkDone(effort));
        Ok(Some(Credential::Work(proof)))
    }

    /// If the purse has none to give after all, the attempt goes without, and the next with work.
    pub(super) async fn take_pass(&mut self, visit: &Visit, verified: &Verified) -> Credential {
        // Other connections may have sent theirs while our circuits were built.
        let Some(purse) = self.purse.take().filter(|_| self.unanswered.has_room()) else {
            self.note(Choice::Effort(0));
            return Credential::None;
        };
        self.note(Choice::Pass);
        let keys = verified.descriptor.defences.pass_keys.clone();
        let pass = purse.take(keys, visit.state.network.now()).await;
        pass.inspect(|_| visit.note_pass_shown()).map_or(Credential::None, Credential::Pass)
    }

    /// The last attempt was passed on, and has had no answer.
    pub(super) fn note_silence(&mut self) {
        self.silences += 1;
        if let Some(Choice::Effort(effort)) = self.last {
            let more = if effort < DOUBLE_UNTIL { effort } else { effort / 2 };
            self.effort = (effort + more).max(RETRY_EFFORT).max(self.effort);
        }
    }
}

/// The solver's time ran out.
pub(super) struct TooMuchWork;

#[cfg(test)]
mod tests {
    use Choice::{Effort, Pass};

    use super::*;
    use crate::identity::purses::UNANSWERED_WINDOW;

    /// The first attempts of a connection that is never answered, with a full wallet.
    fn tries_at<const N: usize>(
        service: &Unanswered,
        spending: Spending,
        suggested: Option<u32>,
    ) -> [Choice; N] {
        let mut credentials =
            Credentials { unanswered: service.clone(), ..Credentials::new(spending) };
        [(); N].map(|()| {
            let choice = if credentials.wants_pass(suggested) {
                Pass
            } else {
                Effort(credentials.effort(suggested, MAX_EFFORT))
            };
            credentials.note(choice);
            credentials.note_silence();
            choice
        })
    }

    fn tries<const N: usize>(spending: Spending, suggested: Option<u32>) -> [Choice; N] {
        tries_at(&Unanswered::default(), spending, suggested)
    }

    #[test]
    fn silence_raises_the_effort_as_far_as_the_cap_which_no_suggestion_passes() {
        assert_eq!(tries(Spending::Never, Some(0)), [0, 8, 16, 32].map(Effort));
        assert_eq!(tries(Spending::Never, Some(999)), [999, 1998, 2997].map(Effort));
        assert_eq!(tries(Spending::Never, Some(u32::MAX)), [Effort(MAX_EFFORT); 3]);
        assert_eq!(tries(Spending::Never, None), [Effort(0); 3]);
    }

    #[test]
    fn a_limit_on_retries_gives_way_to_what_the_service_suggests() {
        let credentials = Credentials { effort: 4096, ..Credentials::new(Spending::Never) };
        let efforts = [0, 10, 100, 5000].map(|suggested| credentials.effort(Some(suggested), 32));
        assert_eq!(efforts, [32, 32, 200, 5000]);
    }

    #[test]
    fn passes_go_under_load_or_after_silence_and_work_follows_each() {
        assert_eq!(tries(Spending::UnderLoad, Some(0)), [Effort(0), Pass, Effort(8)]);
        assert_eq!(tries(Spending::UnderLoad, Some(9)), [Pass, Effort(9), Effort(18)]);
        assert_eq!(tries(Spending::Always, Some(0)), [Pass, Effort(0), Effort(8), Pass]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flooded_pass_lane_cannot_drain_the_wallet() {
        let service = Unanswered::default();
        let passes = || {
            let all: [_; 30] = tries_at(&service, Spending::Always, Some(9));
            all.iter().filter(|&&choice| choice == Pass).count()
        };
        assert_eq!([passes(), passes(), passes()], [2, 1, 0]);
        service.note_answer();
        assert_eq!([passes(), passes()], [1, 0]);
        tokio::time::advance(UNANSWERED_WINDOW).await;
        assert_eq!(passes(), 2);
    }
}
