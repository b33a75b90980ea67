//! Keeps the circuits that nobody waits for, for republishing and for the pool, within the rate that
//! our guards allow. However often a peer makes us want them, they alone never empty a bucket.

use std::sync::{Arc, Mutex};

use tearless_channel::link::CircuitLimit;
use tearless_dir::View;
use tearless_host::{Bandwidth, Throttle, lock};

use super::Network;

#[derive(Default)]
pub(super) struct Allowance {
    /// There is none on a network that has no limit.
    throttle: Mutex<Option<(Bandwidth, Arc<Throttle>)>>,
    /// One waits at a time, so that those who give up leave no debt.
    queue: tokio::sync::Mutex<()>,
}

impl Allowance {
    pub(super) fn follow(&self, view: &View) {
        let guards = u64::from(view.params().get("guard-n-primary-guards-to-use", 1, 1..=3));
        // Circuits pick their guard at random, so a burst may all go to one.
        let wanted = CircuitLimit::of(view.params()).map(|limit| Bandwidth {
            rate: guards * u64::from(limit.rate),
            burst: limit.burst.into(),
        });
        let mut throttle = lock(&self.throttle);
        if throttle.as_ref().map(|(bandwidth, _)| *bandwidth) != wanted {
            *throttle = wanted.map(|bandwidth| (bandwidth, Throttle::new(bandwidth).into()));
        }
    }
}

impl Network {
    /// Waits until the guards' allowance covers one more circuit that nobody waits for.
    pub async fn wait_for_allowance(&self) {
        let _first_in_line = self.0.allowance.queue.lock().await;
        let throttle = lock(&self.0.allowance.throttle).clone();
        if let Some((_, throttle)) = throttle {
            throttle.take(1).await;
        }
    }
}
