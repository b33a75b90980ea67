//! The local servers behind a service's ports.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rand::seq::IteratorRandom;
use tearless_net::{Stream, splice};
use tearless_proto::relay::EndReason;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a port's streams go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backend {
    /// A TCP address.
    Tcp(SocketAddr),
    /// A host name, resolved for each stream, and a port.
    Host(String, u16),
    /// A Unix socket.
    Unix(PathBuf),
}

pub(crate) fn choose(ports: &[(u16, Backend)], port: u16) -> Option<&Backend> {
    ports.iter().filter(|entry| entry.0 == port).map(|entry| &entry.1).choose(&mut rand::rng())
}

/// tor's PROXY line, which passes a circuit's number off as the client's address.
pub(crate) fn haproxy_line(circuit: u32, port: u16) -> String {
    let (high, low) = (circuit >> 16, circuit & 0xffff);
    format!("PROXY TCP6 fc00:dead:beef:4dad::{high:x}:{low:x} ::1 {low} {port}\r\n")
}

impl Backend {
    /// Connects `stream` to this backend, which hears `preamble` first.
    pub(crate) async fn serve(self, stream: Arc<Stream>, preamble: Option<String>) {
        let tcp = |socket: TcpStream| socket.set_nodelay(true).map(|()| socket);
        let result = match &self {
            Self::Tcp(address) => {
                join(async { tcp(TcpStream::connect(address).await?) }, &stream, preamble).await
            }
            Self::Host(name, port) => {
                join(
                    async { tcp(TcpStream::connect((&name[..], *port)).await?) },
                    &stream,
                    preamble,
                )
                .await
            }
            Self::Unix(path) => join(UnixStream::connect(path), &stream, preamble).await,
        };
        if let Err(error) = result {
            tracing::debug!("Cannot reach the backend {self:?}: {error}.");
            // One reason for every cause, so that a visitor learns nothing about this machine.
            stream.refuse(EndReason::CONNECT_REFUSED);
        }
    }
}

async fn join<S: AsyncRead + AsyncWrite + Unpin>(
    connect: impl Future<Output = io::Result<S>>,
    stream: &Stream,
    preamble: Option<String>,
) -> io::Result<()> {
    let mut socket = timeout(CONNECT_TIMEOUT, connect).await??;
    socket.write_all(preamble.unwrap_or_default().as_bytes()).await?;
    stream.accept();
    splice(socket, stream).await;
    Ok(())
}
