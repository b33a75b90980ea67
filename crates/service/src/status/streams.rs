//! Counts the streams and circuits that visitors lose to a limit, and tells the operator.

use std::fmt::Display;
use std::sync::Mutex;
use std::time::Duration;

use tearless_host::{OncePerMinute, lock};
use tokio::time::Instant;

/// A service counts as short of room for this long after a loss.
const MEMORY: Duration = Duration::from_secs(30);

/// A service's streams at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Streams {
    /// Those that have a connection to a backend, or are making one.
    pub open: usize,
    /// Those that were turned down, by `HiddenServiceMaxStreams` or for want of sockets.
    pub refused: u64,
    /// Those that were closed to free a socket or memory.
    pub evicted: u64,
    /// Circuits that were closed to make room for another, or to free memory.
    pub evicted_circuits: u64,
    /// The open ones that wait for the program to accept them.
    pub waiting: usize,
    /// Those that the program did not accept in time: they were pushed out of a full queue, or had
    /// ended when their turn came.
    pub unaccepted: u64,
    /// Whether a visitor has lately lost anything for want of sockets or memory.
    pub is_short_of_room: bool,
}

/// What a visitor has lost.
#[derive(Clone, Copy)]
pub(crate) enum Loss {
    OverMaxStreams,
    RefusedStream,
    EvictedStream,
    EvictedCircuit,
    Unaccepted,
}

#[derive(Default)]
pub(crate) struct StreamCounters {
    counts: Mutex<Streams>,
    last_shortage: Mutex<Option<Instant>>,
    shortage_warning: OncePerMinute,
    max_streams_warning: OncePerMinute,
    unaccepted_warning: OncePerMinute,
}

/// Counts a stream as open until it is dropped.
pub(crate) struct Open<'a>(&'a StreamCounters);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        lock(&self.0.counts).open -= 1;
    }
}

impl StreamCounters {
    pub(crate) fn report(&self) -> Streams {
        let is_short_of_room = lock(&self.last_shortage).is_some_and(|at| at.elapsed() < MEMORY);
        Streams { is_short_of_room, ..*lock(&self.counts) }
    }

    pub(crate) fn open(&self) -> Open<'_> {
        lock(&self.counts).open += 1;
        Open(self)
    }

    /// Counts a `loss`. `service` is the service's name in the log.
    pub(crate) fn count(&self, loss: Loss, service: &impl Display) {
        let Streams { refused, evicted, evicted_circuits, .. } = {
            let mut counts = lock(&self.counts);
            match loss {
                Loss::OverMaxStreams | Loss::RefusedStream => counts.refused += 1,
                Loss::EvictedStream => counts.evicted += 1,
                Loss::EvictedCircuit => counts.evicted_circuits += 1,
                Loss::Unaccepted => counts.unaccepted += 1,
            }
            *counts
        };
        if let Loss::OverMaxStreams = loss {
            if self.max_streams_warning.is_due() {
                tracing::info!("{service} refused a stream beyond HiddenServiceMaxStreams.");
            }
            return;
        }
        if let Loss::Unaccepted = loss {
            if self.unaccepted_warning.is_due() {
                tracing::warn!("{service} loses streams, because they are accepted too slowly.");
            }
            return;
        }
        *lock(&self.last_shortage) = Some(Instant::now());
        if self.shortage_warning.is_due() {
            tracing::warn!(
                "{service} is short of sockets or memory, so greedy and idle visitors give way. \
                 So far: streams refused {refused}, streams evicted {evicted}, circuits evicted \
                 {evicted_circuits}. If that is no attack, raise the limit on open files or \
                 MaxMemInQueues."
            );
        }
    }
}
