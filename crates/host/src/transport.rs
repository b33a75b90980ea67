//! The machine that we run on: its clock and its sockets. Tests swap in virtual ones.

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use crate::Clock;

/// A two-way byte stream.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// A connection of any transport.
pub type Connection = Box<dyn Duplex>;

/// The connections to a listening address, each with its peer's.
pub type Incoming = BoxStream<'static, io::Result<(Connection, SocketAddr)>>;

/// Makes and takes connections.
pub trait Transport: Debug + Send + Sync {
    /// Connects to a relay.
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>>;

    /// Connects to a local server, which unlike a relay may stop reading for as long as it likes.
    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        self.dial(address)
    }

    /// Listens for links, and says at which address.
    fn listen(&self, address: SocketAddr)
    -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>>;
}

/// A clock and a transport. The default is the system's time, and TCP.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Host {
    pub clock: Clock,
    pub transport: Arc<dyn Transport>,
}

impl Default for Host {
    fn default() -> Self {
        Self { clock: Clock::default(), transport: Arc::new(Tcp) }
    }
}

#[derive(Debug)]
struct Tcp;

impl Transport for Tcp {
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        async move { tune_for_link(TcpStream::connect(address).await?) }.boxed()
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        async move {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            Ok(Box::new(socket) as Connection)
        }
        .boxed()
    }

    fn listen(
        &self,
        address: SocketAddr,
    ) -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>> {
        async move {
            use socket2::{Domain, Socket, Type};
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            // So that `[::]` and `0.0.0.0` can both be listened on, with one port.
            if address.is_ipv6() {
                socket.set_only_v6(true)?;
            }
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into())?;
            socket.listen(1024)?;
            let listener = TcpListener::from_std(socket.into())?;
            let bound = listener.local_addr()?;
            let incoming = futures::stream::poll_fn(move |context| {
                let accepted = listener.poll_accept(context);
                accepted.map(|result| {
                    Some(result.and_then(|(socket, peer)| Ok((tune_for_link(socket)?, peer))))
                })
            });
            Ok((incoming.boxed(), bound))
        }
        .boxed()
    }
}

fn tune_for_link(socket: TcpStream) -> io::Result<Connection> {
    socket.set_nodelay(true)?;
    #[cfg(target_os = "linux")]
    {
        let socket = socket2::SockRef::from(&socket);
        // Cells that wait in the kernel cannot be overtaken by a quieter circuit's.
        socket.set_tcp_notsent_lowat(32 * 1024)?;
        // With this, padding reveals a dead path in a minute, not a quarter of an hour.
        socket.set_tcp_user_timeout(Some(std::time::Duration::from_secs(60)))?;
    }
    // rustls reads four kilobytes at a time, which would be a system call for every eight cells.
    Ok(Box::new(tokio::io::BufReader::with_capacity(64 * 1024, socket)))
}
