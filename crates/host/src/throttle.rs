//! A token bucket, for `BandwidthRate` and `BandwidthBurst` and for other rates.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::lock;

/// A rate a second, and how much may go at once after a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Bandwidth {
    pub rate: u64,
    pub burst: u64,
}

/// Keeps its users, together, to a [`Bandwidth`].
#[derive(Debug)]
pub struct Throttle {
    rate: u64,
    burst: Duration,
    /// When the bucket will be full again.
    full_at: Mutex<Instant>,
}

impl Throttle {
    /// A full bucket.
    pub fn new(Bandwidth { rate, burst }: Bandwidth) -> Self {
        let rate = rate.max(1);
        Self { rate, burst: time_for(burst, rate), full_at: Mutex::new(Instant::now()) }
    }

    /// Takes `amount`, and waits until the bucket has covered it. Users are served in turn.
    pub async fn take(&self, amount: usize) {
        let (now, full_at) = (Instant::now(), {
            let mut full_at = lock(&self.full_at);
            *full_at = Instant::now().max(*full_at) + time_for(amount as u64, self.rate);
            *full_at
        });
        if full_at > now + self.burst {
            sleep_until(full_at - self.burst).await;
        }
    }

    /// Takes one, if there is one.
    pub fn try_take_one(&self) -> bool {
        let now = Instant::now();
        let mut full_at = lock(&self.full_at);
        let then = now.max(*full_at) + time_for(1, self.rate);
        let covered = then <= now + self.burst;
        if covered {
            *full_at = then;
        }
        covered
    }
}

fn time_for(amount: u64, rate: u64) -> Duration {
    let nanoseconds = u128::from(amount) * 1_000_000_000 / u128::from(rate);
    Duration::from_nanos(nanoseconds.min(u128::from(u64::MAX >> 2)) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_goes_at_once_and_the_rest_at_the_rate() {
        let throttle = Throttle::new(Bandwidth { rate: 1000, burst: 3000 });
        for _ in 0..2 {
            let start = Instant::now();
            throttle.take(3000).await;
            assert_eq!(start.elapsed(), Duration::ZERO);
            tokio::join!(throttle.take(2000), throttle.take(2000));
            assert_eq!(start.elapsed().as_secs(), 4);
            // A long pause earns no more than the burst.
            tokio::time::sleep(Duration::from_secs(100)).await;
        }
        assert_eq!((0..5000).filter(|_| throttle.try_take_one()).count(), 3000);
    }
}
