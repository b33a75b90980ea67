//! Says how the links to our guards are doing, for a service's admission and for its operator.
//!
//! A guard that has banned our address refuses every circuit (<https://spec.torproject.org/dos-spec/>).
//! We stay with it, because a flood can make a guard refuse us, and must not choose our next one.
//! So the operator has to be told.

use std::collections::HashMap;
use std::time::Duration;

use tearless_channel::Error;
use tearless_host::{Traffic, lock};
use tearless_proto::RelayIdentity;
use tokio::time::Instant;

use super::Inner;

/// A guard that is merely busy does not refuse this many in a row, over this long.
const LEAST_REFUSALS: u32 = 8;
const LEAST_TIME: Duration = Duration::from_secs(10);
/// Refusals are forgotten once there has been none for this long.
const MEMORY: Duration = Duration::from_secs(10 * 60);

/// The state of a network's links, read afresh by each method.
pub struct LinkState<'a>(pub(super) &'a Inner);

impl LinkState<'_> {
    /// How many guards keep refusing our circuits.
    pub fn refusing_guards(&self) -> usize {
        lock(&self.0.refusals).count()
    }

    /// How long circuits will yet be paced, because a guard may still count a link that we dropped.
    pub fn paced_for(&self) -> Option<Duration> {
        self.0.links.paced_for()
    }

    /// Whether no guard takes circuits freely just now, because of an outage or the pacing after one.
    pub fn is_held_up(&self) -> bool {
        self.0.links.are_all_held_up()
    }

    /// Whether we ask some guard for circuits faster than pacing would allow.
    pub fn is_busy(&self) -> bool {
        self.0.links.history().is_busy
    }

    /// Whether links have lately spent most of their time waiting for the configured bandwidth.
    pub fn is_rationed(&self) -> bool {
        self.0.context.rationed.are_lasting()
    }

    /// Whether links have lately spent most of their time waiting for their sockets to take data.
    pub fn is_uplink_full(&self) -> bool {
        self.0.context.blocked.are_lasting()
    }

    /// Whether dialling has been turned off.
    pub fn is_offline(&self) -> bool {
        *self.0.context.offline.borrow()
    }

    /// Why no relay can be reached, if dials fail and no link is heard from.
    pub fn outage(&self) -> Option<&'static str> {
        *self.0.bootstrap.outage.borrow()
    }

    /// Waits until there is an [outage](Self::outage), or until there is none.
    pub async fn until_outage_is(&self, is_out: bool) {
        let mut outage = self.0.bootstrap.outage.subscribe();
        let _sender_outlives_us = outage.wait_for(|it| it.is_some() == is_out).await.is_ok();
    }

    /// Ends once, after this call, dialling is turned on or off, an outage begins or ends, or a
    /// circuit finds a guard that refuses or is paced. Those two end with time alone, and nothing
    /// tells of that.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut offline = self.0.context.offline.subscribe();
        let mut trouble = self.0.link_trouble.subscribe();
        let mut outage = self.0.bootstrap.outage.subscribe();
        async move {
            tokio::select! {
                _ = outage.changed() => {}
                _ = offline.changed() => {}
                _ = trouble.changed() => {}
            }
        }
    }

    /// Takes in how the first hop `relay` answered a request for a circuit.
    pub(super) fn note_answer(&self, relay: RelayIdentity, answer: Result<(), &Error>) {
        lock(&self.0.refusals).note(relay, answer);
        if self.refusing_guards() > 0 || self.paced_for().is_some() {
            self.0.link_trouble.send_replace(());
        }
    }

    /// The bytes of cells that all links have carried.
    pub fn traffic(&self) -> Traffic {
        self.0.context.meter.traffic()
    }
}

/// Notices the first hops that keep refusing circuits.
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
