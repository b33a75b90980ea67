//! Tells the log of requests that were lost. A flood must not be able to fill the log, so there is
//! at most one line of each kind in a minute, with totals.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::Instant;

use super::counts::{Outcome, Snapshot};

/// The time between two summaries, which is also how long a service with no requests sleeps.
const INTERVAL: Duration = Duration::from_secs(60);
/// This many junk requests in a minute are worth a line.
const MUCH_JUNK: u64 = 250;
/// On the real network a rendezvous fails now and then, and a line for each would record a visit.
const MANY_FAILURES: u64 = 5;

pub(super) struct Reporter {
    /// The counts at the last summary, and when the next is due.
    summarised: Snapshot,
    pub(super) next_summary: Instant,
    /// How many classical requests the log has heard of, and when it may hear again.
    classical: u64,
    next_classical: Instant,
}

impl Reporter {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            summarised: Snapshot::default(),
            next_summary: now,
            classical: 0,
            next_classical: now,
        }
    }

    /// Writes whatever is due, given the counts so far. `service` is its name in the log.
    pub(super) fn report(&mut self, service: &impl Display, snapshot: Snapshot) {
        let now = Instant::now();
        let classical = snapshot.both(Outcome::Classical) - self.classical;
        if classical > 0 && self.next_classical <= now {
            self.classical += classical;
            self.next_classical = now + INTERVAL;
            tracing::info!(
                "{service} refused {classical} requests without the post-quantum upgrade, which \
                 its PostQuantum option requires. Stock tor and Tor Browser do not have it."
            );
        }
        if self.next_summary <= now {
            self.next_summary = now + INTERVAL;
            let minute = snapshot.since(std::mem::replace(&mut self.summarised, snapshot));
            if is_notable(&minute) {
                tracing::info!(
                    "{service} did not serve every request of the last minute: {minute}."
                );
            } else if minute != Snapshot::default() {
                tracing::debug!("{service} had requests in the last minute: {minute}.");
            }
        }
    }
}

fn is_notable(minute: &Snapshot) -> bool {
    minute.both(Outcome::Dropped) + minute.both(Outcome::Shed) > 0
        || minute.both(Outcome::Failed) + minute.both(Outcome::Abandoned) >= MANY_FAILURES
        || minute.all_junk() >= MUCH_JUNK
}

#[cfg(test)]
mod tests {
    use super::super::counts::Counts;
    use super::super::inbox::Lane;
    use super::*;

    #[test]
    fn one_dropped_request_is_notable_but_one_failure_or_a_little_junk_is_not() {
        let notable = |outcome, count| {
            let counts = Counts::default();
            counts.add_many(Lane::Work, outcome, count);
            is_notable(&counts.snapshot())
        };
        assert!(notable(Outcome::Dropped, 1) && notable(Outcome::Shed, 1));
        assert!(notable(Outcome::Failed, 5) && notable(Outcome::Abandoned, 5));
        assert!(notable(Outcome::Forged, 250));
        assert!(!notable(Outcome::Failed, 1) && !notable(Outcome::Invalid, 20));
        assert!(!notable(Outcome::Launched, 1000));
    }
}
