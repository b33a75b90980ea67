//! Our copy of the bucket in which a relay counts the circuits that an address asks for
//! (<https://spec.torproject.org/param-spec.html#dos>).
//!
//! A relay bans an address for over an hour if its bucket runs empty while it has several
//! connections. The copy never holds more than the relay's bucket, but for a second's refill.

use std::time::Duration;

use tearless_proto::Params;
use tokio::time::Instant;

/// The rule by which relays limit the circuits of one address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CircuitLimit {
    /// Circuits a second.
    pub rate: u32,
    /// Circuits at once, after a pause.
    pub burst: u32,
    /// With fewer connections than this, an address is never banned.
    pub least_connections: u32,
}

impl CircuitLimit {
    /// The rule of a consensus, if it has one.
    pub fn of(params: &Params) -> Option<Self> {
        let get = |name, default| params.get(name, default, 1..=i32::MAX as u32);
        (params.get("DoSCircuitCreationEnabled", 0, 0..=1) == 1).then(|| Self {
            rate: get("DoSCircuitCreationRate", 3),
            burst: get("DoSCircuitCreationBurst", 90),
            least_connections: get("DoSCircuitCreationMinConnections", 3),
        })
    }
}

/// Who gets a circuit first when there are too few for all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CircuitPriority {
    /// A circuit to an introduction point or for the consensus, without which no visitor can come.
    Essential,
    /// A circuit that uploads a service's descriptor.
    Upload,
    /// A circuit for which someone waits.
    Ordinary,
    /// A circuit that nobody needs yet.
    Spare,
}

#[derive(Debug)]
pub(super) struct Bucket {
    /// The tokens that it lacked at `updated`.
    spent: f64,
    updated: Instant,
    /// Requests that are not answered yet. They are charged only then, because those that are held
    /// up on the way reach the relay together.
    pending: u32,
}

impl Bucket {
    /// A bucket that lacked this `share` of its tokens `at` that time.
    pub(super) fn new(share: f64, at: Instant, limit: Option<CircuitLimit>) -> Self {
        let spent = limit.map_or(0.0, |limit| share * f64::from(limit.burst));
        Self { spent, updated: at, pending: 0 }
    }

    fn spent(&self, limit: CircuitLimit) -> f64 {
        (self.spent - self.updated.elapsed().as_secs_f64() * f64::from(limit.rate)).max(0.0)
    }

    /// Requests that are not answered yet count, since they reach the relay even if we stop now.
    pub(super) fn is_half_spent(&self, limit: CircuitLimit) -> bool {
        2.0 * (self.spent(limit) + f64::from(self.pending)) > f64::from(limit.burst)
    }

    /// How long a circuit of this `priority` must wait at least, if it must.
    pub(super) fn wait(&self, priority: CircuitPriority, limit: CircuitLimit) -> Option<Duration> {
        let rate = f64::from(limit.rate);
        let burst = f64::from(limit.burst);
        let left_for_others = match priority {
            CircuitPriority::Essential => 0.0,
            CircuitPriority::Upload => 1.0,
            CircuitPriority::Ordinary => 2.0,
            CircuitPriority::Spare => burst / 2.0,
        };
        // A relay refills only once a second, and bans the address that takes its last token.
        let needed = (rate + 2.0 + left_for_others).min(burst);
        let lacking = needed + f64::from(self.pending) + self.spent(limit) - burst;
        (lacking > 0.0).then(|| Duration::from_secs_f64(lacking / rate))
    }

    pub(super) fn begin_request(&mut self) {
        self.pending += 1;
    }

    pub(super) fn end_request(&mut self, limit: Option<CircuitLimit>) {
        self.pending -= 1;
        if let Some(limit) = limit {
            self.spend(1.0, limit);
        }
    }

    /// Takes back what was refilled during a stall. The requests that were given up meanwhile have
    /// only now reached the relay.
    pub(super) fn discount(&mut self, stall: Duration, limit: CircuitLimit) {
        self.spend(stall.as_secs_f64() * f64::from(limit.rate), limit);
    }

    /// Adds what the relay has refilled in a `time` that our timers did not count.
    pub(super) fn refill(&mut self, time: Duration, limit: CircuitLimit) {
        self.spent = (self.spent(limit) - time.as_secs_f64() * f64::from(limit.rate)).max(0.0);
        self.updated = Instant::now();
    }

    fn spend(&mut self, tokens: f64, limit: CircuitLimit) {
        self.spent = (self.spent(limit) + tokens).min(limit.burst.into());
        self.updated = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUBLIC: CircuitLimit = CircuitLimit { rate: 2, burst: 60, least_connections: 2 };

    fn take_all(bucket: &mut Bucket, priority: CircuitPriority) -> usize {
        let take = || bucket.wait(priority, PUBLIC).is_none().then(|| bucket.begin_request());
        std::iter::from_fn(take).count()
    }

    #[tokio::test(start_paused = true)]
    async fn lower_priorities_leave_tokens_to_the_higher_and_none_takes_the_last() {
        let mut bucket = Bucket::new(0.0, Instant::now(), Some(PUBLIC));
        let priorities = [
            CircuitPriority::Spare,
            CircuitPriority::Ordinary,
            CircuitPriority::Upload,
            CircuitPriority::Essential,
        ];
        assert_eq!(priorities.map(|priority| take_all(&mut bucket, priority)), [27, 28, 1, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn requests_that_are_not_answered_yet_count_towards_half_of_the_bucket() {
        let mut bucket = Bucket::new(0.25, Instant::now(), Some(PUBLIC));
        (0..15).for_each(|_| bucket.begin_request());
        assert!(!bucket.is_half_spent(PUBLIC));
        bucket.begin_request();
        assert!(bucket.is_half_spent(PUBLIC));
    }

    #[tokio::test(start_paused = true)]
    async fn requests_that_are_held_up_earn_no_refill_until_they_are_answered() {
        let mut bucket = Bucket::new(0.0, Instant::now(), Some(PUBLIC));
        let sent = take_all(&mut bucket, CircuitPriority::Essential);
        tokio::time::sleep(Duration::from_secs(20)).await;
        assert_eq!(take_all(&mut bucket, CircuitPriority::Essential), 0);
        (0..sent).for_each(|_| bucket.end_request(Some(PUBLIC)));
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert_eq!(take_all(&mut bucket, CircuitPriority::Essential), 10);
    }
}
