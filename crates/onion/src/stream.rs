//! A stream, whether we opened it or accepted it, and the circuit that carries it
//! (<https://spec.torproject.org/tor-spec/opening-streams.html>).

use std::pin::Pin;
use std::sync::Weak;
use std::task::{Context, Poll};
use std::{fmt, io};

use tearless_channel::StreamIo;
use tearless_service::GrantError;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A stream to an onion service, through an exit, or from a visitor.
///
/// It behaves like a TCP stream, with one exception: **Tor has no half-close**. `shutdown` sends what
/// has been written and then ends both directions, so read the answer first.
///
/// Writing waits while the circuit or the reader at the other end is slow. `flush` waits for nothing,
/// and only reports a loss that is already known. `shutdown` waits until all that was written has been
/// passed to the circuit. Neither shows that it has arrived: only an answer does.
///
/// What has been written is still sent after the stream is dropped, for up to five minutes. Closing
/// the [circuit](Circuit::close) or stopping the [`Tor`](crate::Tor) loses whatever is unsent, and may
/// lose what is on its way, even after `shutdown`.
///
/// | Result | Meaning |
/// |---|---|
/// | A read of no bytes | The other end has closed the stream. A client never says why, so at a service this does not show that a request is whole |
/// | `BrokenPipe` | A write came after either end closed it. From `flush` or `shutdown`: the other end closed it while written bytes were unsent |
/// | `ConnectionReset` | Its circuit has ended, or the other end has broken it off. A read gives the data that had arrived first. The error holds a [`NetworkError`](crate::events::NetworkError) |
/// | `ConnectionAborted` | It was closed to make room for other visitors, or its instance has stopped |
pub struct Stream {
    io: StreamIo,
    circuit: Circuit,
    port: u16,
}

/// A handle on a circuit. At a service, each circuit is one visitor.
///
/// It says nothing about who that is, and one visitor can make many circuits, each at the price of
/// one admission.
#[derive(Clone)]
pub struct Circuit {
    pub(crate) inner: tearless_channel::Circuit,
    /// The service that accepted it, if one did.
    service: Weak<tearless_service::Service>,
}

impl Stream {
    pub(crate) fn new(io: StreamIo, circuit: Circuit, port: u16) -> Self {
        Self { io, circuit, port }
    }

    /// The circuit that carries it, and perhaps other streams.
    pub fn circuit(&self) -> Circuit {
        self.circuit.clone()
    }

    /// The port that was asked for.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Circuit {
    pub(crate) fn new(inner: tearless_channel::Circuit) -> Self {
        Self::of_visitor(inner, Weak::new())
    }

    pub(crate) fn of_visitor(
        inner: tearless_channel::Circuit,
        service: Weak<tearless_service::Service>,
    ) -> Self {
        Self { inner, service }
    }

    /// A number that no other circuit in this process has. Events use the same numbers.
    pub fn id(&self) -> u64 {
        self.inner.id()
    }

    /// Destroys the circuit now, with all its streams and their unsent data. A visitor who wants to
    /// come back must be admitted again.
    pub fn close(&self) {
        self.inner.close();
    }

    /// Lets the visitor on this circuit collect `count` more passes, with which it goes ahead of a
    /// flood on later visits. The service cannot link those visits to this one.
    ///
    /// The service must be one that [grants passes](crate::ServiceConfig::granting_passes). A visitor
    /// whose client knows nothing of passes collects none, and loses nothing.
    pub fn grant_passes(&self, count: u32) -> Result<(), GrantError> {
        let passes = self.service.upgrade().and_then(|service| service.passes());
        // A service knows its circuits by the low half of their numbers, as a PROXY line gives them.
        passes.ok_or(GrantError::UnknownCircuit)?.grant(self.id() as u32, count)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("circuit", &self.circuit.id()).finish_non_exhaustive()
    }
}

/// Shows only its number. Its path must not reach a log.
impl fmt::Debug for Circuit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Circuit").field(&self.id()).finish()
    }
}
