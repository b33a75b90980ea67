//! Notices a first hop that keeps refusing circuits, as a guard does that has banned our address.
//!
//! We stay with it, because a flood can make a guard refuse us, and must not choose our next one.
//! So the operator has to be told.

use std::collections::HashMap;
use std::time::Duration;

use tearless_channel::Error;
use tearless_proto::RelayIdentity;
use tokio::time::Instant;

/// A guard that is merely busy does not refuse this many in a row, over this long.
const LEAST_REFUSALS: u32 = 8;
const LEAST_TIME: Duration = Duration::from_secs(10);
/// Refusals are forgotten once there has been none for this long.
const MEMORY: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(super) struct Refusals(HashMap<RelayIdentity, Run>);

/// The refusals of one relay since it last made a circuit.
struct Run {
    count: u32,
    first: Instant,
    last: Instant,
}

impl Run {
    fn is_lasting(&self) -> bool {
        self.count >= LEAST_REFUSALS && self.last - self.first >= LEAST_TIME
    }
}

impl Refusals {
    /// Takes in how `relay` answered a request for a circuit.
    pub(super) fn note(&mut self, relay: RelayIdentity, answer: Result<(), &Error>) {
        match answer {
            Ok(()) if self.0.remove(&relay).is_some_and(|run| run.is_lasting()) => {
                tracing::info!("A guard that refused our circuits makes them again.");
            }
            Err(Error::Destroyed) => {
                let now = Instant::now();
                self.0.retain(|_, run| now < run.last + MEMORY);
                let run = self.0.entry(relay).or_insert(Run { count: 0, first: now, last: now });
                let was_lasting = run.is_lasting();
                run.count = run.count.saturating_add(1);
                run.last = now;
                if run.is_lasting() && !was_lasting {
                    tracing::warn!(
                        "A guard has refused our last {} circuits. It is overloaded, or has banned \
                         this address for an hour or more, which it may do if another Tor program \
                         here uses it too. Keeping it, since a flood must not choose our guards.",
                        run.count
                    );
                }
            }
            _ => {}
        }
    }

    /// How many relays keep refusing.
    pub(super) fn count(&self) -> usize {
        self.0.values().filter(|run| run.is_lasting() && run.last.elapsed() < MEMORY).count()
    }
}
