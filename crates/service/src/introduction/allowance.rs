//! Limits the paths that a service draws for its introduction points. Relays that keep ending those
//! circuits could otherwise have it try paths until one suits them.

use tearless_host::{Bandwidth, Throttle};
use tokio::sync::Mutex;

const PERIOD_SECONDS: u64 = 300;
/// What tor allows in a period, with three points.
const USUAL_PATHS: u64 = paths_per_period(3);

/// For each of two descriptors: every point, its three retries, and two spares.
const fn paths_per_period(points: usize) -> u64 {
    2 * (4 * points as u64 + 2)
}

/// tor's rate. Two periods' worth can be saved up, for a network that comes and goes. The lock lets
/// one wait at a time, so that those who give up leave no debt.
pub(crate) struct Allowance(Mutex<Throttle>);

impl Default for Allowance {
    fn default() -> Self {
        let burst = 2 * USUAL_PATHS * PERIOD_SECONDS;
        Self(Throttle::new(Bandwidth { rate: USUAL_PATHS, burst }).into())
    }
}

impl Allowance {
    /// Waits until a service with this many points may draw one more path.
    pub(super) async fn take(&self, points: usize) {
        let cost = PERIOD_SECONDS * USUAL_PATHS / paths_per_period(points);
        self.0.lock().await.take(cost as usize).await;
    }
}
