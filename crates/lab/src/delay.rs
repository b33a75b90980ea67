//! Latency, jitter and bandwidth caps for links: a proxy in front of each ORPort holds bytes back
//! in both directions. All the proxies of a network share one thread.

mod access_link;
pub(crate) mod socket;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use tearless_host::lock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

pub use self::access_link::{AccessLink, Rates};
use self::access_link::{Bottleneck, Listeners};
use self::socket::Reactor;

const READ_BYTES: usize = 64 << 10;
/// Beyond this many reads in transit, the sender feels back-pressure.
const READS_IN_TRANSIT: usize = 4096;
/// A capped link takes in this much of its time at once, and reads this far ahead of the clock so
/// that a late wake-up does not leave it idle.
const SLICE: Duration = Duration::from_millis(5);

/// What happens to each direction of each link.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct LinkShape {
    /// The least time that a byte takes.
    pub delay: Duration,
    /// Up to this much is added at random. Bytes never overtake each other.
    pub jitter: Duration,
    /// Links to the last node take this much longer than those to the first. The other nodes are
    /// spread evenly in between.
    pub uneven: Duration,
    /// The most bytes per second.
    pub bandwidth: Option<NonZeroU64>,
}

impl From<Duration> for LinkShape {
    fn from(delay: Duration) -> Self {
        Self { delay, ..Self::default() }
    }
}

impl fmt::Display for LinkShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Links take {}", self.delay.as_millis())?;
        match self.uneven.is_zero() {
            true => write!(f, " ms")?,
            false => write!(f, " to {} ms by relay", (self.delay + self.uneven).as_millis())?,
        }
        if !self.jitter.is_zero() {
            write!(f, ", plus up to {} ms at random", self.jitter.as_millis())?;
        }
        self.bandwidth.map_or(Ok(()), |rate| write!(f, ", and carry {} kbit/s", rate.get() / 125))
    }
}

impl LinkShape {
    /// The shape of the links to the `index`th of `count` nodes.
    pub(crate) fn to_node(self, index: usize, count: usize) -> Self {
        let extra = self.uneven * index as u32 / (count.max(2) - 1) as u32;
        Self { delay: self.delay + extra, uneven: Duration::ZERO, ..self }
    }

    pub(crate) fn latency(self) -> Duration {
        self.delay + self.jitter.mul_f64(rand::random())
    }
}

/// Delaying proxies. They and their connections end on drop.
#[derive(Debug)]
pub struct DelayedLinks {
    access_links: Arc<AccessLinks>,
    _reactor: Reactor,
}

/// The access link of each address that dials the proxies.
#[derive(Debug, Default)]
struct AccessLinks {
    by_address: Mutex<HashMap<Ipv4Addr, AccessLink>>,
    listeners: Arc<Listeners>,
}

impl AccessLinks {
    fn of(&self, address: Ipv4Addr) -> AccessLink {
        let new = || AccessLink::new(address, self.listeners.clone());
        lock(&self.by_address).entry(address).or_insert_with(new).clone()
    }
}

impl DelayedLinks {
    /// Forwards each of `nodes` to the port above it, and dials that from the address that it was
    /// dialled from. A plain duration is a fixed delay each way.
    pub fn start(shape: impl Into<LinkShape>, nodes: &[SocketAddrV4]) -> Result<Self> {
        let shape = shape.into();
        let reactor = Reactor::start()?;
        let access_links = Arc::new(AccessLinks::default());
        for (index, &node) in nodes.iter().enumerate() {
            let shape = shape.to_node(index, nodes.len());
            let port = node.port().checked_add(1).context("no port is above 65535")?;
            let behind = SocketAddrV4::new(*node.ip(), port);
            let listener = socket::listen(node)?;
            access_links.listeners.add(listener.try_clone()?);
            let access_links = access_links.clone();
            reactor.serve(listener, move |near, source| {
                carry_connection(near, access_links.of(source), behind, shape)
            })?;
        }
        Ok(Self { access_links, _reactor: reactor })
    }

    /// The link that all connections from `address` share.
    pub fn access_link(&self, address: Ipv4Addr) -> AccessLink {
        self.access_links.of(address)
    }
}

/// Carries one connection to the node `behind` the proxy, until either side ends it.
async fn carry_connection(
    mut near: TcpStream,
    access_link: AccessLink,
    behind: SocketAddrV4,
    shape: LinkShape,
) -> io::Result<()> {
    let _attached = access_link.attach(&near)?;
    let shared = access_link.bottlenecks();
    let up = Direction::new(shape, shared.up);
    let down = Direction::new(shape, shared.down);
    let far = socket::bound_to(SocketAddrV4::new(access_link.address(), 0))?;
    up.size_receive_buffer(&SockRef::from(&near))?;
    down.size_receive_buffer(&far)?;
    let mut far = socket::connect(far, access_link.way_to(behind)).await?;

    let (from_near, to_near) = near.split();
    let (from_far, to_far) = far.split();
    // A write that fails ends both directions, as a reset would.
    tokio::try_join!(
        up.forward(from_near, to_far, &access_link),
        down.forward(from_far, to_near, &access_link)
    )?;
    Ok(())
}

/// One direction of one connection.
struct Direction {
    shape: LinkShape,
    bottlenecks: Vec<Arc<Bottleneck>>,
}

impl Direction {
    /// The bytes pass the connection's own bottleneck, and the one that is `shared`.
    fn new(shape: LinkShape, shared: Option<Arc<Bottleneck>>) -> Self {
        let own = shape.bandwidth.map(Bottleneck::new);
        Self { shape, bottlenecks: own.into_iter().chain(shared).collect() }
    }

    /// Keeps the kernel's buffer small. Left to grow, it would take over the backlog that the sender
    /// is to schedule.
    fn size_receive_buffer(&self, source: &socket2::Socket) -> io::Result<()> {
        match self.bytes_in(4 * SLICE) {
            Some(bytes) => source.set_recv_buffer_size(bytes.max(socket::SMALL_BUFFER)),
            None => Ok(()),
        }
    }

    /// What the narrowest bottleneck carries in `time`, up to one read.
    fn bytes_in(&self, time: Duration) -> Option<usize> {
        let fewest = self.bottlenecks.iter().map(|bottleneck| bottleneck.bytes_in(time)).min()?;
        Some(fewest.clamp(1, READ_BYTES))
    }

    /// Reading goes on while earlier bytes wait out the delay, so the delay costs no throughput. It
    /// stops while the receiver takes nothing. Otherwise the backlog would sit in the proxy, and a
    /// relay would never reach the queue limit at which it destroys a circuit.
    async fn forward(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        access_link: &AccessLink,
    ) -> io::Result<()> {
        let (depart, mut arrive) = mpsc::channel::<(Instant, Vec<u8>)>(READS_IN_TRANSIT);
        let writing = &tokio::sync::Mutex::new(());
        let read = async move {
            let mut buffer = Vec::with_capacity(self.bytes_in(SLICE).unwrap_or(READ_BYTES));
            while let Ok(length @ 1..) = from.read_buf(&mut buffer).await {
                access_link.flowing().await;
                let sent = self.bottlenecks.iter().map(|bottleneck| bottleneck.book(length)).max();
                let due = sent.unwrap_or_else(Instant::now) + self.shape.latency();
                if depart.send((due, buffer.clone())).await.is_err() {
                    break;
                }
                buffer.clear();
                drop(writing.lock().await);
                if let Some(sent) = sent {
                    wait_until(sent - SLICE).await;
                }
            }
            Ok(())
        };
        let write = async {
            while let Some((due, bytes)) = arrive.recv().await {
                wait_until(due).await;
                access_link.flowing().await;
                let _writing = writing.lock().await;
                to.write_all(&bytes).await?;
            }
            access_link.flowing().await;
            to.shutdown().await
        };
        tokio::try_join!(read, write).map(drop)
    }
}

/// tokio rounds a deadline up to its next tick, even one that has passed.
async fn wait_until(deadline: Instant) {
    if deadline > Instant::now() {
        sleep_until(deadline).await;
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::thread;
    use std::time::Instant;

    use super::*;
    use crate::{Endpoint, Ports, web};

    const HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 7);
    const OTHER_HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 8);

    fn local(port: u16) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)
    }

    /// A proxy without delay, and the listener behind it.
    struct Proxied {
        links: DelayedLinks,
        node: TcpListener,
        ports: Ports,
    }

    impl Proxied {
        fn start() -> Self {
            let ports = Ports::anywhere(2).unwrap();
            let node = TcpListener::bind(local(ports.first() + 1)).unwrap();
            let links = DelayedLinks::start(Duration::ZERO, &[local(ports.first())]).unwrap();
            Self { links, node, ports }
        }

        fn dial(&self, from: Ipv4Addr, timeout: Duration) -> io::Result<TcpStream> {
            let socket = socket::bound_to(SocketAddrV4::new(from, 0))?;
            socket.connect_timeout(&local(self.ports.first()).into(), timeout)?;
            Ok(socket.into())
        }

        /// The host's end of a new connection, and the node's.
        fn connect(&self, from: Ipv4Addr) -> (TcpStream, TcpStream) {
            (self.dial(from, Duration::from_secs(60)).unwrap(), self.node.accept().unwrap().0)
        }
    }

    #[test]
    fn a_node_sees_the_address_that_the_proxy_was_dialled_from() {
        let proxied = Proxied::start();
        let (_host, node) = proxied.connect(HOST);
        assert_eq!(node.peer_addr().unwrap().ip(), HOST);
    }

    #[test]
    fn all_connections_of_a_host_share_its_narrow_link_in_each_direction() {
        let proxied = Proxied::start();
        let rates = Rates { up: NonZeroU64::new(400_000), down: NonZeroU64::new(200_000) };
        proxied.links.access_link(HOST).narrow(rates);
        let pairs = [(); 4].map(|()| proxied.connect(HOST));
        let time_to_carry = |ends: [(&TcpStream, &TcpStream); 4]| {
            let began = Instant::now();
            thread::scope(|scope| {
                for (mut from, mut to) in ends {
                    scope.spawn(move || from.write_all(&[0; 25_000]).unwrap());
                    scope.spawn(move || to.read_exact(&mut [0; 25_000]).unwrap());
                }
            });
            began.elapsed().as_millis()
        };
        assert!(time_to_carry(pairs.each_ref().map(|(host, node)| (host, node))) >= 250);
        assert!(time_to_carry(pairs.each_ref().map(|(host, node)| (node, host))) >= 500);
    }

    #[test]
    fn a_receiver_that_takes_nothing_soon_stops_the_sender() {
        let proxied = Proxied::start();
        let (mut host, _node) = proxied.connect(HOST);
        host.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
        let is_stopped = (0..1000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            host.write_all(&[0; 4096]).is_err()
        });
        assert!(is_stopped, "four megabytes were taken");
    }

    #[test]
    fn a_stall_silences_one_host_and_loses_none_of_its_bytes() {
        let proxied = Proxied::start();
        let (mut host, mut node) = proxied.connect(HOST);
        let access_link = proxied.links.access_link(HOST);
        access_link.stall().unwrap();
        host.write_all(b"up").unwrap();
        node.write_all(b"down").unwrap();

        let unanswered = proxied.dial(HOST, Duration::from_millis(300)).unwrap_err();
        assert_eq!(unanswered.kind(), io::ErrorKind::TimedOut);
        let (mut other, mut its_node) = proxied.connect(OTHER_HOST);
        other.write_all(b"!").unwrap();
        its_node.read_exact(&mut [0]).unwrap();
        for end in [&host, &node] {
            end.set_nonblocking(true).unwrap();
            assert_eq!(end.peek(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
            end.set_nonblocking(false).unwrap();
        }

        access_link.resume().unwrap();
        let mut up = [0; 2];
        let mut down = [0; 4];
        node.read_exact(&mut up).unwrap();
        host.read_exact(&mut down).unwrap();
        assert_eq!((&up, &down), (b"up", b"down"));
        proxied.connect(HOST);
    }

    /// Fetches `page` `times` times through a link, checks it, and says how long that took.
    fn time_fetches(shape: LinkShape, page: &str, times: u32) -> Duration {
        let ports = Ports::anywhere(2).unwrap();
        let _site = web::serve(Endpoint::Tcp(ports.first() + 1), page).unwrap();
        let _links = DelayedLinks::start(shape, &[local(ports.first())]).unwrap();

        let began = Instant::now();
        for _ in 0..times {
            let connection = Endpoint::Tcp(ports.first()).connect().unwrap();
            assert!(web::get(connection, "here", "/").unwrap() == page);
        }
        began.elapsed()
    }

    #[test]
    fn a_round_trip_takes_at_least_twice_the_delay() {
        let delay = Duration::from_millis(50);
        assert!(time_fetches(delay.into(), "late", 1) >= 2 * delay);
    }

    #[test]
    fn uneven_delays_rise_evenly_from_the_first_node_to_the_last() {
        let [delay, uneven] = [10, 40].map(Duration::from_millis);
        let shape = LinkShape { delay, uneven, ..Default::default() };
        assert_eq!([0, 1, 4].map(|node| shape.to_node(node, 5).delay.as_millis()), [10, 20, 50]);
    }

    #[test]
    fn jitter_adds_time() {
        let jitter = Duration::from_millis(20);
        // Forty draws add up to 20 times the jitter on average; 8 is over six deviations below.
        assert!(time_fetches(LinkShape { jitter, ..Default::default() }, "late", 20) >= 8 * jitter);
    }

    #[test]
    fn a_capped_link_takes_its_time_and_jitter_keeps_bytes_in_order() {
        let page: String = (0..20_000).map(|number| format!("{number:09} ")).collect();
        let shape = LinkShape {
            jitter: Duration::from_millis(50),
            bandwidth: NonZeroU64::new(400_000),
            ..Default::default()
        };
        assert!(time_fetches(shape, &page, 1) >= Duration::from_millis(500));
    }
}
