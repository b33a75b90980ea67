//! Connections to relays and to local servers. They are made through a [`Transport`], which is TCP
//! unless a test supplies one in memory.

mod socket;

use std::fmt::Debug;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::Clock;
pub use socket::{Delivery, Ends, Socket};

/// A two-way byte stream.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// A connection of any transport.
pub type Connection = Box<dyn Duplex>;

/// The connections to a listening address, each with its peer's.
pub type Incoming = BoxStream<'static, io::Result<(Connection, SocketAddr)>>;

/// A connection with its socket, if the transport can tell what becomes of its bytes.
pub type Watched = (Connection, Option<Arc<dyn Socket>>);

/// Makes and takes connections.
pub trait Transport: Debug + Send + Sync {
    /// Connects to a relay.
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>>;

    /// Connects to a relay that is to be our first hop. The caller decides when to give it up.
    fn dial_first_hop(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Watched>> {
        self.dial(address).map(|connection| Ok((connection?, None))).boxed()
    }

    /// Connects between the same two ports as an earlier connection that we have reset. TCP allows
    /// only one connection between them, so if the peer still has the earlier one, this ends it.
    fn dial_again(&self, _ends: Ends) -> BoxFuture<'static, io::Result<Connection>> {
        std::future::ready(Err(io::ErrorKind::Unsupported.into())).boxed()
    }

    /// The same transport, but with links that come from `outbound`, if it can choose that.
    fn bound_to(&self, _outbound: OutboundAddresses) -> Option<Arc<dyn Transport>> {
        None
    }

    /// Whether there is a route to the IPv6 internet. Asking sends nothing.
    fn has_ipv6_route(&self) -> bool {
        false
    }

    /// Connects to a local server, which unlike a relay may stop reading for as long as it likes.
    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        self.dial(address)
    }

    /// Listens for links, and says at which address.
    fn listen(&self, address: SocketAddr)
    -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>>;
}

/// A reason for a failed dial that lies in this machine or its own network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalFailure {
    /// There is no descriptor, memory or address to dial with.
    NoMeans,
    /// There is no route, or a firewall forbids it. That may be so for all peers, or for one.
    NoRoute,
}

impl LocalFailure {
    /// The local failure that `error` shows, if it shows one.
    pub fn of(error: &io::Error) -> Option<Self> {
        use io::ErrorKind::*;
        use rustix::io::Errno;
        match (error.kind(), Errno::from_io_error(error)) {
            (AddrNotAvailable | AddrInUse | OutOfMemory, _)
            | (_, Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS)) => Some(Self::NoMeans),
            // A blackhole route gives EINVAL.
            (NetworkUnreachable | NetworkDown | PermissionDenied, _)
            | (_, Some(Errno::INVAL | Errno::AFNOSUPPORT)) => Some(Self::NoRoute),
            _ => None,
        }
    }
}

/// A clock and a transport. The default is the system's time, and TCP.
#[derive(Clone, Debug)]
pub struct Host {
    /// Tells the time of day.
    pub clock: Clock,
    /// Makes and accepts connections.
    pub transport: Arc<dyn Transport>,
}

impl Default for Host {
    fn default() -> Self {
        Self::bound_to(OutboundAddresses::default())
    }
}

impl Host {
    /// The system's time, and TCP whose links to relays come from `outbound`. Connections to local
    /// servers are not bound.
    pub fn bound_to(outbound: OutboundAddresses) -> Self {
        Self { clock: Clock::default(), transport: Arc::new(Tcp { outbound }) }
    }

    /// Its transport, with links that come from the addresses that `outbound` names.
    pub fn transport_from(&self, outbound: OutboundAddresses) -> io::Result<Arc<dyn Transport>> {
        if outbound == OutboundAddresses::default() {
            return Ok(self.transport.clone());
        }
        self.transport.bound_to(outbound).ok_or_else(|| {
            let text = "this host cannot choose the address that links come from";
            io::Error::new(io::ErrorKind::AddrNotAvailable, text)
        })
    }
}

/// The local addresses that links to relays come from. Where there is none, the system chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutboundAddresses {
    /// For relays that are dialled over IPv4.
    pub ipv4: Option<Ipv4Addr>,
    /// For relays that are dialled over IPv6.
    pub ipv6: Option<Ipv6Addr>,
}

impl From<IpAddr> for OutboundAddresses {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(ip) => Self { ipv4: Some(ip), ipv6: None },
            IpAddr::V6(ip) => Self { ipv4: None, ipv6: Some(ip) },
        }
    }
}

impl OutboundAddresses {
    /// Only the address that a link to `peer` would come from.
    pub fn for_dialling(self, peer: SocketAddr) -> Self {
        Self {
            ipv4: self.ipv4.filter(|_| peer.is_ipv4()),
            ipv6: self.ipv6.filter(|_| peer.is_ipv6()),
        }
    }

    /// A socket from which to dial `relay`. Unlike tor we bind for a relay on loopback too, so
    /// that the daemons of a private network can each have an address.
    fn socket_for(self, relay: SocketAddr) -> io::Result<TcpSocket> {
        let (socket, source) = match relay {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, self.ipv4.map(IpAddr::V4)),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, self.ipv6.map(IpAddr::V6)),
        };
        if let Some(source) = source {
            socket.bind(SocketAddr::new(source, 0)).map_err(|error| {
                let text = format!("cannot bind to the OutboundBindAddress: {error}");
                io::Error::new(io::ErrorKind::AddrNotAvailable, text)
            })?;
        }
        Ok(socket)
    }
}

/// The bytes that have passed so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The bytes that were read from the socket or link.
    pub read: u64,
    /// The bytes that were written to it.
    pub written: u64,
}

/// Adds up the traffic of any number of sockets.
#[derive(Default)]
pub struct Meter {
    read: AtomicU64,
    written: AtomicU64,
}

impl Meter {
    /// The totals.
    pub fn traffic(&self) -> Traffic {
        Traffic { read: self.read.load(Relaxed), written: self.written.load(Relaxed) }
    }

    /// Counts bytes that were read.
    pub fn note_read(&self, bytes: usize) {
        self.read.fetch_add(bytes as u64, Relaxed);
    }

    /// Counts bytes that were written.
    pub fn note_written(&self, bytes: usize) {
        self.written.fetch_add(bytes as u64, Relaxed);
    }
}

/// The system's own sockets.
#[derive(Debug)]
struct Tcp {
    outbound: OutboundAddresses,
}

impl Transport for Tcp {
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        let outbound = self.outbound;
        async move { tune_for_link(outbound.socket_for(address)?.connect(address).await?) }.boxed()
    }

    fn dial_again(&self, ends: Ends) -> BoxFuture<'static, io::Result<Connection>> {
        async move {
            let socket = OutboundAddresses::default().socket_for(ends.peer)?;
            socket.bind(ends.local)?;
            Ok(Box::new(socket.connect(ends.peer).await?) as Connection)
        }
        .boxed()
    }

    fn bound_to(&self, outbound: OutboundAddresses) -> Option<Arc<dyn Transport>> {
        let outbound = OutboundAddresses {
            ipv4: outbound.ipv4.or(self.outbound.ipv4),
            ipv6: outbound.ipv6.or(self.outbound.ipv6),
        };
        Some(Arc::new(Self { outbound }))
    }

    fn has_ipv6_route(&self) -> bool {
        // Connecting a UDP socket only looks up the route. This address is kept for documentation.
        let somewhere = (Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1), 9);
        let socket = std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0));
        socket.is_ok_and(|socket| socket.connect(somewhere).is_ok())
    }

    #[cfg(target_os = "linux")]
    fn dial_first_hop(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Watched>> {
        let outbound = self.outbound;
        async move {
            let stream = outbound.socket_for(address)?.connect(address).await?;
            // Like tor we leave Nagle's algorithm on, and set no limit on unsent bytes: the wire
            // shows both. The link keeps the queue short by asking for its `Socket::room`.
            if !socket::tells_room(&stream) {
                keep_queue_short(&stream)?;
            }
            let (stream, socket) = socket::share(stream)?;
            Ok((Box::new(stream) as Connection, Some(socket)))
        }
        .boxed()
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

/// Sets up the socket of a link between relays. Nothing of ours watches such a link for silence, so
/// the kernel has to give it up.
fn tune_for_link(socket: TcpStream) -> io::Result<Connection> {
    keep_queue_short(&socket)?;
    socket.set_nodelay(true)?;
    // With this, padding reveals a dead path in a minute, not a quarter of an hour.
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(&socket)
        .set_tcp_user_timeout(Some(std::time::Duration::from_secs(60)))?;
    Ok(Box::new(socket))
}

/// Limits the unsent bytes in the kernel, because cells that wait there cannot be overtaken by a
/// quieter circuit's.
fn keep_queue_short(socket: &TcpStream) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(socket).set_tcp_notsent_lowat(32 * 1024)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound_to(address: &str) -> Arc<dyn Transport> {
        Host::bound_to(address.parse::<IpAddr>().unwrap().into()).transport
    }

    #[tokio::test]
    #[cfg(target_os = "linux")]
    async fn links_come_from_the_outbound_address_and_connections_to_backends_do_not() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let transport = bound_to("127.0.0.77");
        let _link = transport.dial(listener.local_addr().unwrap()).await.unwrap();
        assert_eq!(listener.accept().await.unwrap().1.ip().to_string(), "127.0.0.77");
        let _backend = transport.connect(listener.local_addr().unwrap()).await.unwrap();
        assert_eq!(listener.accept().await.unwrap().1.ip().to_string(), "127.0.0.1");
    }

    #[tokio::test]
    async fn an_outbound_address_that_the_machine_lacks_fails_the_dial() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let error = bound_to("192.0.2.1").dial(listener.local_addr().unwrap()).await.err().unwrap();
        assert_eq!(LocalFailure::of(&error), Some(LocalFailure::NoMeans));
        assert!(error.to_string().contains("OutboundBindAddress"));
    }
}
