//! Lends a stream to code in this process as `AsyncRead` and `AsyncWrite`, as `splice` joins one to
//! a socket (<https://spec.torproject.org/tor-spec/closing-streams.html>).
//!
//! The borrower reads and writes the circuit's own buffers, so flow control and the memory budget
//! apply as they do to a socket. The lender keeps the stream itself. It can thus take the stream
//! back from a borrower that is not polling it, and send what is unsent when the borrower drops it.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tearless_host::{Meter, lock};
use tearless_proto::circuit::{Progress, Streams};
use tearless_proto::relay::EndReason;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::futures::OwnedNotified;
use tokio::sync::oneshot;
use tokio::task::coop;
use tokio::time::timeout;

use super::Stream;
use crate::Error;
use crate::circuit::Circuit;

/// How long the peer may refuse what is still unsent when the borrower drops a stream.
const LINGER: Duration = Duration::from_secs(5 * 60);

/// The borrower's end of a stream. Once the [`Loan`] is gone, every call fails.
pub struct StreamIo {
    stream: Weak<Stream>,
    circuit: Circuit,
    meter: Arc<Meter>,
    reader: Waiter,
    writer: Waiter,
    _returned: oneshot::Sender<()>,
}

/// The lender's end. The stream is cut short if this is dropped.
pub struct Loan {
    stream: Arc<Stream>,
    returned: oneshot::Receiver<()>,
}

/// One direction's place among those whom a change of the stream wakes.
#[derive(Default)]
struct Waiter(Option<Pin<Box<OwnedNotified>>>);

impl Stream {
    /// Lends the stream out. `meter` counts as for a socket: what the borrower writes is read.
    pub fn lend(self: Arc<Self>, meter: Arc<Meter>) -> (StreamIo, Loan) {
        let (sender, returned) = oneshot::channel();
        let io = StreamIo {
            stream: Arc::downgrade(&self),
            circuit: self.circuit.clone(),
            meter,
            reader: Waiter::default(),
            writer: Waiter::default(),
            _returned: sender,
        };
        (io, Loan { stream: self, returned })
    }
}

impl Loan {
    /// Waits until the borrower has dropped the stream, and what it wrote has been sent.
    pub async fn returned(self) {
        let _dropped = self.returned.await;
        if timeout(LINGER, self.stream.finish()).await.is_err() {
            self.stream.note_cut_short();
        }
    }
}

impl StreamIo {
    /// The circuit that carries it.
    pub fn circuit(&self) -> &Circuit {
        &self.circuit
    }

    /// Grants the client's request. Returns false if the request is gone, and left no data.
    pub fn accept(&self) -> bool {
        let Some(stream) = self.stream.upgrade() else { return false };
        stream.accept();
        !stream.has_ended() || stream.has_unread()
    }

    fn stream(&self) -> io::Result<Arc<Stream>> {
        let cause = "the stream was closed to make room, or because its instance has stopped";
        self.stream.upgrade().ok_or_else(|| io::Error::new(ErrorKind::ConnectionAborted, cause))
    }
}

impl Waiter {
    /// Polls until `check` has a result, or until the circuit's end means that it never will.
    fn poll<T>(
        &mut self,
        stream: &Stream,
        context: &mut Context<'_>,
        mut check: impl FnMut(&mut Streams) -> Option<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let turn = ready!(coop::poll_proceed(context));
        loop {
            // This is made before the check, so that no change after the check is missed.
            let changed = stream.changed.clone().notified_owned();
            {
                let mut state = lock(&stream.circuit.0.shared.state);
                let result = check(state.circuit.streams());
                state.settle_account();
                if let Some(result) = result.or_else(|| state.end.clone().map(cut_short)) {
                    turn.made_progress();
                    return Poll::Ready(result);
                }
            }
            let waiting = match &mut self.0 {
                Some(waiting) => {
                    waiting.set(changed);
                    waiting
                }
                empty => empty.insert(Box::pin(changed)),
            };
            ready!(waiting.as_mut().poll(context));
        }
    }
}

fn cut_short<T>(error: Error) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::ConnectionReset, error))
}

fn has_ended(streams: &Streams, stream: &Stream) -> bool {
    matches!(streams.progress(stream.id), Progress::Ended(_))
}

/// Once the stream has ended, whether all that was written had been sent by then.
fn outcome_of_writes(streams: &Streams, stream: &Stream) -> Option<io::Result<()>> {
    let Progress::Ended(reason) = streams.progress(stream.id) else { return None };
    Some(if streams.has_lost_unsent(stream.id) { broken_pipe(reason) } else { Ok(()) })
}

fn broken_pipe<T>(reason: EndReason) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::BrokenPipe, Error::Ended(reason)))
}

impl AsyncRead for StreamIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let stream = self.stream()?;
        let len = ready!(self.reader.poll(&stream, context, |streams| {
            let unread = streams.unread(stream.id);
            if unread == 0 && buffer.remaining() > 0 {
                return match streams.progress(stream.id) {
                    // A service or an exit closes with DONE, and a client with MISC.
                    Progress::Ended(EndReason::DONE | EndReason::MISC) => Some(Ok(0)),
                    Progress::Ended(reason) => Some(cut_short(Error::Ended(reason))),
                    _ => None,
                };
            }
            let room = buffer.initialize_unfilled_to(unread.min(buffer.remaining()));
            let len = streams.read(stream.id, room);
            // Reading may have queued a SENDME or an XON.
            if streams.queued_messages() > 0 {
                stream.circuit.0.shared.wake.notify_one();
            }
            Some(Ok(len))
        }))?;
        if len > 0 {
            buffer.advance(len);
            stream.note_activity();
            self.meter.note_written(len);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for StreamIo {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let stream = self.stream()?;
        let len = ready!(self.writer.poll(&stream, context, |streams| {
            if let Progress::Ended(reason) = streams.progress(stream.id) {
                return Some(broken_pipe(reason));
            }
            let len = streams.write(stream.id, data);
            (len > 0 || data.is_empty()).then_some(Ok(len))
        }))?;
        stream.circuit.0.shared.wake.notify_one();
        stream.note_activity();
        self.meter.note_read(len);
        Poll::Ready(Ok(len))
    }

    /// What was written is sent as soon as the window allows, so this only reports a loss.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let stream = self.stream()?;
        let mut state = lock(&stream.circuit.0.shared.state);
        let outcome = outcome_of_writes(state.circuit.streams(), &stream);
        Poll::Ready(outcome.unwrap_or_else(|| state.end.clone().map_or(Ok(()), cut_short)))
    }

    /// Sends what is queued, and then END. Tor has no half-close, so that ends both directions.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let stream = self.stream()?;
        self.writer.poll(&stream, context, |streams| {
            if !has_ended(streams, &stream) {
                streams.finish(stream.id, stream.reason);
                stream.circuit.0.shared.wake.notify_one();
            }
            outcome_of_writes(streams, &stream)
        })
    }
}
