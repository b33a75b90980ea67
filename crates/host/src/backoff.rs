//! Pauses between retries.

use std::time::Duration;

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
