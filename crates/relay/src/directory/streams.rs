//! The directory streams of one circuit: each reads a request, and writes the reply.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use tearless_channel::link::CircuitPort;
use tearless_proto::Violation;
use tearless_proto::cell::Cell;
use tearless_proto::circuit::{Progress, RelayHop, Streams};
use tearless_proto::relay::{EndReason, StreamId};

use super::request;
use crate::RelayContext;

/// More than a client that is fetching every microdescriptor has open.
const MAX_OPEN: usize = 256;

#[derive(Default)]
pub(crate) struct DirectoryStreams {
    open: Vec<DirectoryStream>,
    /// The memory that the link has been told that these streams hold.
    held: usize,
}

struct DirectoryStream {
    stream: StreamId,
    request: Vec<u8>,
    /// The parts still to be written, which all readers of a document share.
    reply: Option<VecDeque<Arc<[u8]>>>,
    written: usize,
}

impl DirectoryStreams {
    pub(crate) fn open(&mut self, stream: StreamId) -> Result<(), Violation> {
        self.open.push(DirectoryStream { stream, request: Vec::new(), reply: None, written: 0 });
        if self.open.len() <= MAX_OPEN { Ok(()) } else { Err(Violation::Overflow) }
    }

    /// Advances every stream, and seals up to `room` cells. Returns when a timer next runs out.
    pub(crate) fn serve(
        &mut self,
        relay: &RelayContext,
        port: &CircuitPort,
        hop: &mut RelayHop,
        outbox: &mut Vec<Cell>,
        room: usize,
        now: Instant,
    ) -> Option<Instant> {
        let streams = hop.streams()?;
        streams.handle_timeout(now);
        let anonymous = port.link().peer().identity.is_some();
        self.open.retain_mut(|stream| stream.advance(relay, streams, anonymous, now));

        let before = outbox.len();
        let rng = &mut rand::rng();
        outbox.extend(std::iter::from_fn(|| hop.poll_transmit(now, rng)).take(room));
        if outbox.len() > before {
            // Sending has made room in the streams, so the task must run again to fill it.
            port.wake().notify_one();
        }
        let streams = hop.streams()?;
        streams.drain_changed().for_each(drop);
        let held = streams.memory() + self.open.iter().map(DirectoryStream::memory).sum::<usize>();
        if std::mem::replace(&mut self.held, held) != held {
            port.hold(held);
        }
        streams.poll_timeout()
    }
}

impl DirectoryStream {
    fn memory(&self) -> usize {
        self.request.len()
            + self.reply.as_ref().map_or(0, |parts| parts.len() * size_of::<Arc<[u8]>>())
    }

    /// Reads the request and writes the reply, as far as is possible now. Returns false once the
    /// stream is over.
    fn advance(
        &mut self,
        relay: &RelayContext,
        streams: &mut Streams,
        anonymous: bool,
        now: Instant,
    ) -> bool {
        if matches!(streams.progress(self.stream), Progress::Ended(_) | Progress::Unknown) {
            streams.release(self.stream, EndReason::DONE, now);
            return false;
        }
        streams.accept(self.stream);
        let mut chunk = [0; 4096];
        let before = self.request.len();
        while let len @ 1.. = streams.read(self.stream, &mut chunk) {
            if self.reply.is_none() {
                self.request.extend(&chunk[..len]);
            }
        }
        if self.request.len() > before
            && let Some(request) = request::parse(&self.request)
        {
            self.reply = Some(relay.directory.answer(relay, request, anonymous));
            self.request = Vec::new();
        }
        let Some(parts) = &mut self.reply else { return true };
        while let Some(part) = parts.front() {
            self.written += streams.write(self.stream, &part[self.written..]);
            if self.written < part.len() {
                return true;
            }
            self.written = 0;
            parts.pop_front();
        }
        streams.finish(self.stream, EndReason::DONE);
        true
    }
}
