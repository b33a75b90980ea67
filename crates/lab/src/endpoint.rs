//! The two kinds of place where a proxy or a backend listens.

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use socket2::{SockAddr, Socket, Type};

use crate::torrc::quote;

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

    pub(crate) fn socket(&self) -> io::Result<(Socket, SockAddr)> {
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
