//! The local servers behind a service's ports.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::seq::IteratorRandom;
use tearless_net::{Backoff, Host, Stream, lock, splice};
use tearless_proto::relay::EndReason;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixStream, lookup_host};
use tokio::time::{sleep, timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// Where a port's streams go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backend {
    /// A TCP address.
    Tcp(SocketAddr),
    /// A host name and a port.
    Host(String, u16),
    /// A Unix socket.
    Unix(PathBuf),
}

/// A backend with its name resolved. A name that does not resolve yet has no addresses.
#[derive(Clone, Debug)]
pub(crate) enum Socket {
    Tcp(Vec<SocketAddr>),
    Unix(PathBuf),
}

/// A service's ports.
pub(crate) struct Ports(Vec<(u16, Backend, Mutex<Socket>)>);

impl Ports {
    pub(crate) fn new(ports: &[(u16, Backend)]) -> Self {
        let socket = |backend: &Backend| match backend {
            Backend::Tcp(address) => Socket::Tcp(vec![*address]),
            Backend::Host(..) => Socket::Tcp(Vec::new()),
            Backend::Unix(path) => Socket::Unix(path.clone()),
        };
        Self(
            ports
                .iter()
                .map(|(port, backend)| (*port, backend.clone(), socket(backend).into()))
                .collect(),
        )
    }

    pub(crate) fn choose(&self, port: u16) -> Option<Socket> {
        let listed = self.0.iter().filter(|entry| entry.0 == port);
        listed.choose(&mut rand::rng()).map(|entry| lock(&entry.2).clone())
    }

    /// Looks names up by the clock alone. If a visitor could cause a lookup, it could send a
    /// pattern of them, and whoever sees DNS traffic would learn where the service is.
    pub(crate) async fn keep_resolved(&self) {
        let mut retry = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        let mut warned = false;
        loop {
            let mut failed = false;
            for (_, backend, socket) in &self.0 {
                let Backend::Host(name, port) = backend else { continue };
                match lookup_host((&name[..], *port)).await {
                    Ok(addresses) => *lock(socket) = Socket::Tcp(addresses.collect()),
                    Err(error) => {
                        if !warned {
                            tracing::warn!(
                                "Cannot resolve the backend {name:?}: {error}. Trying again."
                            );
                        }
                        failed = true;
                    }
                }
            }
            warned = failed;
            sleep(if failed { retry.pause() } else { LOOKUP_INTERVAL }).await;
        }
    }
}

/// tor's PROXY line, which passes a circuit's number off as the client's address.
pub(crate) fn haproxy_line(circuit: u32, port: u16) -> String {
    let (high, low) = (circuit >> 16, circuit & 0xffff);
    format!("PROXY TCP6 fc00:dead:beef:4dad::{high:x}:{low:x} ::1 {low} {port}\r\n")
}

impl Socket {
    /// Connects `stream` to this backend, which hears `preamble` first.
    pub(crate) async fn serve(self, host: Host, stream: Arc<Stream>, preamble: Option<String>) {
        let result = match &self {
            Self::Tcp(addresses) => {
                let connect = async {
                    let mut result = Err(io::Error::other("its name has not resolved yet"));
                    for &address in addresses {
                        result = host.transport.connect(address).await;
                        if result.is_ok() {
                            break;
                        }
                    }
                    result
                };
                join(connect, &stream, preamble).await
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
