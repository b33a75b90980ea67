//! What is the same for every connection from an application, once it has said where it wants to
//! go (<https://spec.torproject.org/tor-spec/opening-streams.html>).

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tearless_channel::events::{ClientProtocol, StreamOrigin};
use tearless_channel::{Failure, splice};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::listener::Listener;
use crate::request::{Asked, Pending};
use crate::state::State;

/// What an application may send ahead of our reply before we stop reading.
const EARLY_BYTES: usize = 16 * 1024;
/// How long we go on connecting, and working, for an application that has sent its last byte.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(30);

/// How an application's connection says where it wants to go.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Entrance {
    /// With SOCKS 4, 4a or 5, as on a `SocksPort`.
    Socks,
    /// With HTTP CONNECT, as on an `HTTPTunnelPort`.
    HttpTunnel,
    /// It does not, as on a `TransPort`. The firewall has redirected it from this address.
    Transparent(SocketAddr),
}

/// Carries a connection that was meant for `original`. If that fails it can only be closed.
pub(crate) async fn serve_transparently(
    state: &Arc<State>,
    socket: impl AsyncRead + AsyncWrite + Unpin,
    listener: &Listener,
    peer: Option<SocketAddr>,
    original: SocketAddr,
) -> io::Result<()> {
    let origin = origin(ClientProtocol::Transparent, listener, peer);
    let host = original.ip().to_canonical().to_string();
    let asked = Asked { host: &host, port: original.port(), is_lookup: false, origin };
    carry(Pending::new(state, listener, asked), socket, Vec::new(), |_| Ok(Vec::new())).await
}

/// The origin of a request that has no credentials.
pub(crate) fn origin(
    protocol: ClientProtocol,
    listener: &Listener,
    peer: Option<SocketAddr>,
) -> StreamOrigin {
    StreamOrigin { protocol, peer, isolation: listener.isolation, ..StreamOrigin::default() }
}

/// Opens the stream, sends the application the `reply` to that or to its failure, and then carries
/// the stream until either side or a controller is done. `early` has been read from `socket`.
pub(crate) async fn carry(
    pending: Pending,
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    mut early: Vec<u8>,
    reply: impl FnOnce(Option<&Failure>) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    let outcome = tokio::select! {
        outcome = pending.connect() => outcome,
        error = hang_up(&mut socket, &mut early) => return Err(error),
    };
    let request = pending.into_request();
    let reply = reply(outcome.as_ref().err().map(|error| &error.failure))?;
    socket.write_all(&reply).await?;
    let Ok(stream) = outcome else { return Ok(()) };
    let _in_use = request.state.circuits.keep_alive(request.token, stream.circuit());
    let listed = &request.listed;
    let meter = &listed.entry().meter;
    let copying = pin!(async {
        meter.note_read(early.len());
        // A stream that has ended already may still hold an answer.
        let _ended = stream.write_all(&std::mem::take(&mut early)).await;
        splice(socket, &stream, meter).await;
    });
    tokio::select! {
        () = copying => listed.ended(&stream),
        () = listed.closed() => {}
    }
    Ok(())
}

/// Collects what the application sends early, and returns if it leaves.
pub(crate) async fn hang_up(
    socket: &mut (impl AsyncRead + Unpin),
    early: &mut Vec<u8>,
) -> io::Error {
    while early.len() < EARLY_BYTES {
        match socket.read_buf(early).await {
            Ok(0) if early.is_empty() => return io::ErrorKind::UnexpectedEof.into(),
            // It may only have closed its sending half, but it may also be gone.
            Ok(0) => {
                tokio::time::sleep(HALF_CLOSED_TIMEOUT).await;
                return io::ErrorKind::TimedOut.into();
            }
            Ok(_) => {}
            Err(error) => return error,
        }
    }
    std::future::pending().await
}
