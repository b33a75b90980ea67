//! Measures how long a backend takes to begin its reply on each stream, without reading either
//! side's data (`docs/reference/monitoring.md`).

use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::Duration;

use tearless_host::{Connection, lock};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use crate::timings::Timings;

const SLOW: Duration = Duration::from_secs(3);
/// A backend is slow if this many of its last eight replies were, and one of them lately.
const MOST: u32 = 5;
const MEMORY: Duration = Duration::from_secs(15);

/// One backend's replies.
#[derive(Clone, Copy, Default)]
pub(super) struct Replies {
    pub(super) timings: Timings,
    /// A bit for each of the last eight, which is set if it was slow.
    slow: u8,
    last_slow: Option<Instant>,
}

impl Replies {
    fn add(&mut self, took: Duration) {
        self.timings.add(took);
        self.slow = (self.slow << 1) | u8::from(took > SLOW);
        if took > SLOW {
            self.last_slow = Some(Instant::now());
        }
    }

    pub(super) fn are_slow(&self) -> bool {
        self.slow.count_ones() >= MOST && self.last_slow.is_some_and(|at| at.elapsed() < MEMORY)
    }
}

/// One stream's wait for its backend: for the connection, and then from the visitor's latest data
/// to the backend's first. The time that the visitor takes does not count.
pub(super) struct Wait<'a> {
    /// `None` once the reply has begun.
    replies: Option<&'a Mutex<Replies>>,
    connecting: Duration,
    /// Since when it has been the backend's turn.
    since: Option<Instant>,
}

impl<'a> Wait<'a> {
    pub(super) fn begin(replies: &'a Mutex<Replies>) -> Self {
        Self { replies: Some(replies), connecting: Duration::ZERO, since: Some(Instant::now()) }
    }

    /// Goes on timing the backend through the `socket` that it has accepted.
    pub(super) fn watch(mut self, socket: Connection) -> Watched<'a> {
        self.connecting = self.so_far();
        self.since = None;
        Watched { socket, wait: self }
    }

    fn so_far(&self) -> Duration {
        self.connecting + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn end(&mut self) {
        if let Some(replies) = self.replies.take() {
            lock(replies).add(self.so_far());
        }
    }
}

/// A backend that hangs never replies, so a visitor who gives up on it counts too.
impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if self.so_far() > SLOW {
            self.end();
        }
    }
}

/// A connection to a backend, whose first reply is timed.
pub(super) struct Watched<'a> {
    socket: Connection,
    wait: Wait<'a>,
}

impl AsyncRead for Watched<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.socket).poll_read(context, buffer);
        if buffer.filled().len() > before {
            self.wait.end();
        }
        outcome
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.socket).poll_write(context, data);
        if outcome.is_ready() && self.wait.replies.is_some() {
            self.wait.since = Some(Instant::now());
        }
        outcome
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::sleep;

    use super::*;

    /// Whether a backend is slow after five streams, on each of which the visitor takes one time to
    /// ask, and then waits for another.
    async fn is_slow(asking: Duration, waiting: Duration, does_reply: bool) -> bool {
        let replies = Mutex::default();
        for _ in 0..MOST {
            let (ours, mut backend) = tokio::io::duplex(8);
            let mut socket = Wait::begin(&replies).watch(Box::new(ours));
            sleep(asking).await;
            socket.write_u8(1).await.unwrap();
            sleep(waiting).await;
            if does_reply {
                backend.write_u8(2).await.unwrap();
                assert_eq!(socket.read_u8().await.unwrap(), 2);
            }
        }
        lock(&replies).are_slow()
    }

    #[tokio::test(start_paused = true)]
    async fn a_backend_is_slow_if_it_is_late_or_hangs_but_not_if_its_visitors_are() {
        assert!(is_slow(Duration::ZERO, 2 * SLOW, true).await);
        assert!(is_slow(Duration::ZERO, 2 * SLOW, false).await);
        assert!(!is_slow(2 * SLOW, SLOW / 2, true).await);
    }
}
