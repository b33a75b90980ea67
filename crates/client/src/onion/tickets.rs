//! What to show a service at each try of one connection: nothing, work or a pass.

use tearless_pass::Pass;
use tearless_proto::onion::{MAX_EFFORT, Proof, Puzzle, Ticket};
use tor_hscrypto::pk::HsId;

use super::descriptors::Known;
use crate::{Inner, Spending};

/// Where tor's clients start when they try again, and from where they raise the effort more slowly.
const RETRY_EFFORT: u32 = 8;
const DOUBLE_UNTIL: u32 = 1000;
/// A hostile introduction point, or a flood of forged passes, can cost a connection no more.
const MAX_PASSES: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Choice {
    Pass,
    Effort(u32),
}

/// What one connection has shown so far.
#[derive(Default)]
pub(super) struct Tickets {
    /// The least effort for the next try.
    effort: u32,
    last: Option<Choice>,
    passes_shown: u8,
    silences: u32,
    /// A pass that has left the wallet but was never sent.
    unsent: Option<Pass>,
}

impl Tickets {
    /// The tries that an introduction point passed on, and that the service did not answer.
    pub(super) fn silences(&self) -> u32 {
        self.silences
    }

    pub(super) fn showed_pass(&self) -> bool {
        self.last == Some(Choice::Pass)
    }

    /// `pass_lane_works` is false while passes have lately gone unanswered at this service.
    fn choose(&self, spending: Spending, suggested: Option<u32>, pass_lane_works: bool) -> Choice {
        let wanted = match spending {
            Spending::Never => false,
            Spending::UnderLoad => suggested > Some(0) || self.silences > 0,
            Spending::Always => true,
        };
        // Once work has failed twice, a pass is worth another try whatever happened before.
        let promising = (pass_lane_works && self.passes_shown == 0) || self.silences > 2;
        if wanted && promising && !self.showed_pass() && self.passes_shown < MAX_PASSES {
            return Choice::Pass;
        }
        self.work(suggested)
    }

    fn work(&self, suggested: Option<u32>) -> Choice {
        Choice::Effort(suggested.map_or(0, |suggested| suggested.max(self.effort).min(MAX_EFFORT)))
    }

    /// The ticket for the next try, or `None` if the work for it took too long.
    pub(super) async fn prepare(
        &mut self,
        client: &Inner,
        address: HsId,
        known: &Known,
        pass_lane_works: bool,
    ) -> Option<Ticket> {
        let defences = &known.descriptor.defences;
        let suggested = defences.pow.map(|pow| pow.suggested_effort);
        let mut choice = self.choose(client.config.passes.spending, suggested, pass_lane_works);
        if choice == Choice::Pass {
            let pass = match self.unsent.take() {
                Some(pass) => Some(pass),
                None if defences.pass_keys.is_empty() => None,
                None => {
                    let keys = defences.pass_keys.clone();
                    client
                        .with_wallet(move |wallet, now| wallet.take(address, &keys, now))
                        .await
                        .flatten()
                }
            };
            if let Some(pass) = pass {
                self.last = Some(choice);
                self.passes_shown += 1;
                return Some(Ticket::Pass(pass));
            }
            choice = self.work(suggested);
        }
        self.last = Some(choice);
        let (Choice::Effort(effort @ 1..), Some(pow)) = (choice, defences.pow) else {
            return Some(Ticket::None);
        };
        let puzzle = Puzzle::for_introduction(&known.blinded.id, &pow.seed, effort);
        let work = client.solver.solve(puzzle).await?;
        Some(Ticket::Work(Proof { effort, seed_head: pow.seed.head(), work }))
    }

    /// Takes back a ticket that was not sent after all.
    pub(super) fn keep(&mut self, ticket: Ticket) {
        if let Ticket::Pass(pass) = ticket {
            (self.unsent, self.last) = (Some(pass), None);
            self.passes_shown -= 1;
        }
    }

    /// The last try was passed on, and has had no answer.
    pub(super) fn note_silence(&mut self) {
        self.silences += 1;
        if let Some(Choice::Effort(effort)) = self.last {
            let more = if effort < DOUBLE_UNTIL { effort } else { effort / 2 };
            self.effort = (effort + more).max(RETRY_EFFORT);
        }
    }
}

#[cfg(test)]
mod tests {
    use Choice::{Effort, Pass};

    use super::*;

    /// The first tries of a connection that is never answered, with a full wallet.
    fn tries<const N: usize>(
        spending: Spending,
        suggested: Option<u32>,
        lane: bool,
    ) -> [Choice; N] {
        let mut tickets = Tickets::default();
        [(); N].map(|()| {
            let choice = tickets.choose(spending, suggested, lane);
            tickets.last = Some(choice);
            tickets.passes_shown += u8::from(choice == Pass);
            tickets.note_silence();
            choice
        })
    }

    #[test]
    fn silence_raises_the_effort_as_far_as_the_cap_which_no_suggestion_passes() {
        assert_eq!(tries(Spending::Never, Some(0), true), [0, 8, 16, 32].map(Effort));
        assert_eq!(tries(Spending::Never, Some(999), true), [999, 1998, 2997].map(Effort));
        assert_eq!(tries(Spending::Never, Some(u32::MAX), true), [Effort(MAX_EFFORT); 3]);
        assert_eq!(tries(Spending::Never, None, true), [Effort(0); 3]);
    }

    #[test]
    fn passes_go_under_load_or_after_silence_and_work_follows_each() {
        assert_eq!(tries(Spending::UnderLoad, Some(0), true), [Effort(0), Pass, Effort(8)]);
        assert_eq!(tries(Spending::UnderLoad, Some(9), true), [Pass, Effort(9), Effort(18)]);
        assert_eq!(tries(Spending::Always, Some(0), true), [Pass, Effort(0), Effort(8), Pass]);
    }

    #[test]
    fn a_flooded_pass_lane_cannot_drain_the_wallet() {
        let all: [_; 30] = tries(Spending::Always, Some(9), true);
        assert_eq!(all.iter().filter(|&&choice| choice == Pass).count(), 2);
        assert_eq!(tries(Spending::Always, Some(9), false), [9, 18, 36].map(Effort));
    }
}
