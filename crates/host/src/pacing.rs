//! Decides how soon something may be done again: pauses between retries, a token bucket, and a
//! limit on messages in the log.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::lock;

/// Pauses that double up to a limit, each shortened at random so that peers do not retry in step.
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// Starts at about `first`, and never exceeds `longest`.
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first.min(longest), longest }
    }

    /// The next pause.
    pub fn pause(&mut self) -> Duration {
        let pause = rand::random_range(self.next / 2..=self.next);
        self.next = self.longest.min(self.next * 2);
        pause
    }

    /// Sleeps for the next pause.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.pause()).await;
    }
}

/// A random pause with this `mean`, for writes that only hide when a file was last needed.
///
/// A write leaves its time in the file's inode, where no program can erase it, but the next write
/// replaces it. These pauses are exponential, so no time is likelier than another, and a write that
/// a visit caused does not stand out from those between.
pub fn cover_pause(mean: Duration) -> Duration {
    mean.mul_f64((1.0 - rand::random::<f64>()).ln().abs())
}

/// A rate a second, and how much may go at once after a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bandwidth {
    /// Bytes a second.
    pub rate: u64,
    /// The bytes that may go at once after a pause.
    pub burst: u64,
}

/// A token bucket that keeps its users, together, to a [`Bandwidth`].
#[derive(Debug)]
pub struct Throttle {
    rate: u64,
    /// The time in which an empty bucket fills.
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
        let now = Instant::now();
        let full_at = {
            let mut full_at = lock(&self.full_at);
            *full_at = now.max(*full_at) + time_for(amount as u64, self.rate);
            *full_at
        };
        if full_at > now + self.burst {
            sleep_until(full_at - self.burst).await;
        }
    }

    /// Takes one token without waiting, and returns whether there was one.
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

/// A [`Throttle`] that can be set, changed and lifted while it is in use. At first there is none.
#[derive(Default)]
pub struct BandwidthLimit(watch::Sender<Option<(Bandwidth, Arc<Throttle>)>>);

impl BandwidthLimit {
    /// Puts `limit` into force. If it is a new one, its bucket is full and those who wait go on.
    pub fn set(&self, limit: Option<Bandwidth>) {
        self.0.send_if_modified(|present| {
            let is_new = present.as_ref().map(|(limit, _)| *limit) != limit;
            if is_new {
                *present = limit.map(|limit| (limit, Arc::new(Throttle::new(limit))));
            }
            is_new
        });
    }

    /// Takes `amount`, and waits until the bucket has covered it or has been replaced.
    pub async fn take(&self, amount: usize) {
        if self.0.borrow().is_none() {
            return;
        }
        let mut limit = self.0.subscribe();
        let Some((_, throttle)) = limit.borrow_and_update().clone() else { return };
        tokio::select! {
            biased;
            () = throttle.take(amount) => {}
            _ = limit.changed() => {}
        }
    }
}

fn time_for(amount: u64, rate: u64) -> Duration {
    let nanoseconds = u128::from(amount) * 1_000_000_000 / u128::from(rate);
    Duration::from_nanos(nanoseconds.min(u128::from(u64::MAX >> 2)) as u64)
}

/// Lets something be done at most once a minute, so that a message which strangers can cause does
/// not fill the log.
#[derive(Default)]
pub struct OncePerMinute(Mutex<Option<Instant>>);

impl OncePerMinute {
    const INTERVAL: Duration = Duration::from_secs(60);

    /// Whether to do it now. If so, the next minute begins.
    pub fn is_due(&self) -> bool {
        let mut last = lock(&self.0);
        let now = Instant::now();
        let is_due = last.is_none_or(|last| now >= last + Self::INTERVAL);
        if is_due {
            *last = Some(now);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bounds are more than eight standard deviations away.
    #[test]
    fn cover_pauses_have_their_mean_and_are_as_often_short_or_long_as_exponential_ones() {
        let mean = Duration::from_secs(60);
        let pauses: Vec<_> = (0..10_000).map(|_| cover_pause(mean)).collect();
        assert!((55..65).contains(&(pauses.iter().sum::<Duration>() / 10_000).as_secs()));
        assert!((700..1200).contains(&pauses.iter().filter(|&&pause| pause < mean / 10).count()));
        assert!((1050..1650).contains(&pauses.iter().filter(|&&pause| pause > 2 * mean).count()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_limit_that_is_lifted_lets_those_who_wait_go_on_and_one_that_is_repeated_does_not() {
        let limit = BandwidthLimit::default();
        let slow = Some(Bandwidth { rate: 1, burst: 1 });
        limit.set(slow);
        let start = Instant::now();
        let change = async {
            for next in [slow, None] {
                tokio::time::sleep(Duration::from_secs(5)).await;
                limit.set(next);
            }
        };
        let (waited, ()) = tokio::join!(
            async {
                limit.take(1000).await;
                start.elapsed()
            },
            change
        );
        assert_eq!(waited.as_secs(), 10);
    }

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
