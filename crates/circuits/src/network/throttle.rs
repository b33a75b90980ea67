//! Limits how fast circuits are built: how many at once, and at what rate in the background.
//!
//! Guards limit the circuits of each address (<https://spec.torproject.org/param-spec.html#dos>).
//! Background circuits, for republishing and for the pool, stay within that rate. So however often a
//! peer makes us want them, they alone never empty a guard's bucket.

use std::sync::{Arc, Mutex};

use tearless_channel::Role;
use tearless_channel::link::CircuitLimit;
use tearless_dir::View;
use tearless_host::{Bandwidth, Throttle, lock};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Network;

/// As in tor. A page full of addresses must not be able to have us draw any number of paths at once.
const MAX_CLIENT_BUILDS: usize = 32;
/// The limit for introduction circuits, and separately for uploads. One service never needs more.
/// Hundreds that start together would queue at the guard until every hop timed out.
const MAX_SERVICE_BUILDS: usize = 64;

/// Limits how many circuits of each kind are being built at once.
pub(super) struct BuildSlots {
    clients: Semaphore,
    /// Introduction circuits never wait behind uploads, which are of no use without them.
    introductions: Semaphore,
    uploads: Semaphore,
}

impl Default for BuildSlots {
    fn default() -> Self {
        Self {
            clients: Semaphore::new(MAX_CLIENT_BUILDS),
            introductions: Semaphore::new(MAX_SERVICE_BUILDS),
            uploads: Semaphore::new(MAX_SERVICE_BUILDS),
        }
    }
}

impl BuildSlots {
    /// Waits for a free slot, if circuits of this role need one.
    pub(super) async fn take(&self, role: Role) -> Option<SemaphorePermit<'_>> {
        let slots = match role {
            Role::ServiceIntroduction => &self.introductions,
            Role::ServiceDirectory => &self.uploads,
            _ if role.is_a_clients() => &self.clients,
            _ => return None,
        };
        slots.acquire().await.ok()
    }
}

/// The token bucket for circuits that nobody waits for.
#[derive(Default)]
pub(super) struct BackgroundRate {
    /// It is `None` on a network that has no limit.
    bucket: Mutex<Option<Bucket>>,
    /// One waits at a time, so that those who give up leave no debt.
    queue: tokio::sync::Mutex<()>,
}

struct Bucket {
    limit: Bandwidth,
    throttle: Arc<Throttle>,
}

impl BackgroundRate {
    /// Takes the limit from a new consensus.
    pub(super) fn follow(&self, view: &View) {
        let guards = u64::from(view.params().get("guard-n-primary-guards-to-use", 1, 1..=3));
        // Circuits pick their guard at random, so a burst may all go to one.
        let wanted = CircuitLimit::of(view.params()).map(|limit| Bandwidth {
            rate: guards * u64::from(limit.rate),
            burst: limit.burst.into(),
        });
        let mut bucket = lock(&self.bucket);
        if bucket.as_ref().map(|bucket| bucket.limit) != wanted {
            *bucket = wanted.map(|limit| Bucket { limit, throttle: Throttle::new(limit).into() });
        }
    }
}

impl Network {
    /// Waits until the guards' rate limit has room for one more circuit that nobody waits for.
    pub async fn wait_for_background_rate(&self) {
        let rate = &self.0.background_rate;
        let _first_in_line = rate.queue.lock().await;
        let throttle = lock(&rate.bucket).as_ref().map(|bucket| bucket.throttle.clone());
        if let Some(throttle) = throttle {
            throttle.take(1).await;
        }
    }
}
