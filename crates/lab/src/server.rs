//! The places where a proxy or a backend listens, and a listener with a thread for each connection.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, thread};

use anyhow::{Context, Result};
use socket2::{SockAddr, Socket, Type};

use crate::process::POLL_INTERVAL;
use crate::torrc::quote;

const BACKLOG: i32 = 1024;

/// A listening address on this machine. It displays as `SocksPort` and `HiddenServicePort` take it.
#[derive(Clone, Debug)]
pub enum Endpoint {
    /// A TCP port of 127.0.0.1.
    Tcp(u16),
    /// A Unix socket.
    Unix(PathBuf),
}

impl Endpoint {
    /// Opens a connection to it.
    pub fn connect(&self) -> io::Result<Socket> {
        let (socket, address) = self.socket()?;
        socket.connect(&address)?;
        Ok(socket)
    }

    fn socket(&self) -> io::Result<(Socket, SockAddr)> {
        let address = match self {
            Self::Tcp(port) => SocketAddr::from((Ipv4Addr::LOCALHOST, *port)).into(),
            Self::Unix(path) => SockAddr::unix(path)?,
        };
        Ok((Socket::new(address.domain(), Type::STREAM, None)?, address))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(port) => write!(f, "127.0.0.1:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", quote(path)),
        }
    }
}

/// Accepts connections until it is dropped. Those already accepted carry on.
#[derive(Debug)]
pub struct Server {
    listener: Arc<Socket>,
    endpoint: Endpoint,
}

impl Server {
    /// Listens at `endpoint`, where TCP port 0 means any, and calls `serve` for each connection.
    pub fn start(
        endpoint: Endpoint,
        serve: impl Fn(Socket) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (listener, address) = endpoint.socket()?;
        listener.set_reuse_address(true)?;
        listener
            .bind(&address)
            .and_then(|()| listener.listen(BACKLOG))
            .with_context(|| format!("cannot listen on {endpoint}"))?;
        let bound = listener.local_addr()?.as_socket();
        let endpoint = bound.map_or(endpoint, |address| Endpoint::Tcp(address.port()));

        let listener = Arc::new(listener);
        let accepting = Arc::clone(&listener);
        let serve = Arc::new(serve);
        thread::spawn(move || {
            loop {
                match accepting.accept() {
                    Ok((connection, _)) => {
                        let serve = Arc::clone(&serve);
                        thread::spawn(move || serve(connection));
                    }
                    // How `accept` reports the shutdown in `drop`.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                    Err(_) => thread::sleep(POLL_INTERVAL),
                }
            }
        });
        Ok(Self { listener, endpoint })
    }

    /// Where it listens.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}
