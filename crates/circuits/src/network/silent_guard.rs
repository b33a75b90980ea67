//! Leaves a guard that has gone silent within seconds, but not when the silence was our network's.

use std::sync::Arc;
use std::time::Duration;

use tearless_channel::Circuit;
use tearless_channel::link::Link;
use tearless_host::lock;
use tearless_proto::{RelayIdentity, Target};
use tokio::time::{Instant, sleep};

use super::Network;
use super::build::DIAL_HOPS;

/// It covers one lost SYN.
const LEAST_DIAL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Departure {
    /// The guard that was given up in haste, until another has answered.
    left: Option<RelayIdentity>,
    /// When that last turned out to be a mistake.
    undone: Option<Instant>,
}

impl Network {
    /// Returns if a relay that has gone silent is also slow to take a new link. Dialling goes on, but
    /// the next guard gets its turn. After two have failed, the fault is more likely ours, and haste
    /// would only walk us through the rest.
    pub(super) async fn stays_silent(&self, relay: &Target) {
        if let Some(patience) = self.overdue_after(DIAL_HOPS) {
            sleep(patience.max(LEAST_DIAL_PATIENCE)).await;
            if self.0.links.is_suspect(relay.identity()) && self.guards().failures_in_a_row() < 2 {
                lock(&self.0.departure).left = Some(*relay.identity());
                return;
            }
        }
        std::future::pending().await
    }

    /// Whether `circuit`, whose guard was picked at `began`, must not be used: the guard that we left
    /// has answered since, or this one was slow too.
    pub(super) fn returns_to_guard_left(&self, circuit: &Circuit, began: Instant) -> bool {
        let mut departure = lock(&self.0.departure);
        if let Some(left) = departure.left.take() {
            if !self.0.links.is_suspect(&left) || began.elapsed() > self.patience(DIAL_HOPS) {
                departure.undone = Some(Instant::now());
                self.guards().retry_all();
            } else {
                tokio::spawn(self.clone().return_if_it_answers(left, circuit.link().clone()));
            }
        }
        departure.undone >= Some(began)
    }

    /// Our network may have come back between our last call to the one guard and our first to the next.
    async fn return_if_it_answers(self, left: RelayIdentity, to_next: Arc<Link>) {
        sleep(LEAST_DIAL_PATIENCE + self.patience(DIAL_HOPS)).await;
        if !self.0.links.is_suspect(&left) {
            self.guards().retry_all();
            to_next.retire();
        }
    }
}
