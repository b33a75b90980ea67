//! Measures how much of their time links spend waiting to carry data, which no specification
//! describes. A full line is reported to the operator, slows the growth of the spare circuits, and
//! has circuits paced after a restart.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use tearless_host::lock;
use tokio::time::Instant;

/// How far back waits count.
const MEMORY: Duration = Duration::from_secs(10);
/// A shorter time is the work of writing, and no wait.
const SHORTEST: Duration = Duration::from_millis(5);
/// Waits are summed in steps of this. None counts for more, since one stall is no full line.
const STEP: Duration = Duration::from_secs(1);

/// The time that links have lately spent in one kind of wait.
#[derive(Default)]
pub struct Waits(Mutex<VecDeque<(Instant, Duration)>>);

impl Waits {
    /// Awaits `step`, and counts the time that it took.
    pub(super) async fn time<T>(&self, step: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let outcome = step.await;
        let waited = began.elapsed();
        if waited >= SHORTEST {
            self.count(waited);
        }
        outcome
    }

    /// Counts a wait that has just ended, however short.
    pub(super) fn count(&self, waited: Duration) {
        let (now, waited) = (Instant::now(), waited.min(STEP));
        let mut steps = lock(&self.0);
        steps.retain(|(at, _)| now < *at + MEMORY);
        match steps.back_mut().filter(|(at, _)| now < *at + STEP) {
            Some((_, total)) => *total += waited,
            None => steps.push_back((now, waited)),
        }
    }

    /// Whether the waits add up to most of the last ten seconds.
    pub fn are_lasting(&self) -> bool {
        let steps = lock(&self.0);
        let recent = steps.iter().filter(|(at, _)| at.elapsed() < MEMORY);
        recent.map(|(_, total)| *total).sum::<Duration>() > MEMORY / 2
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn steady_waiting_counts_for_a_while_and_one_stall_does_not() {
        let waits = Waits::default();
        waits.time(sleep(MEMORY)).await;
        assert!(!waits.are_lasting());
        for _ in 0..60 {
            waits.time(sleep(STEP / 10)).await;
        }
        assert!(waits.are_lasting());
        sleep(MEMORY).await;
        assert!(!waits.are_lasting());
    }
}
