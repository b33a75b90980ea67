//! The link between one host and everything else, which all of its connections
//! share. It can be narrowed, and it can stall.
//!
//! In a stall the proxies' sockets drop the host's packets with a socket filter
//! (<https://docs.kernel.org/networking/filter.html>), which takes no privilege. A proxy that merely
//! stopped reading would go on acknowledging, and the host's TCP would see a healthy link.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use socket2::{SockFilter, SockRef, Socket};
use tearless_host::lock;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::Instant;

/// Classic BPF's instructions to load a word, to jump if it equals a constant, and to return.
const LOAD_WORD: u16 = 0x20;
const JUMP_IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;
/// Where a filter finds the source of an IPv4 packet: 12 bytes past Linux's `SKF_NET_OFF`.
const SOURCE_ADDRESS: u32 = (-0x10_0000_i32 + 12) as u32;

/// The most bytes a second that a host sends, and that it receives.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    /// The limit on what it sends, if there is one.
    pub up: Option<NonZeroU64>,
    /// The limit on what it receives, if there is one.
    pub down: Option<NonZeroU64>,
}

/// Carries bytes at a fixed rate, in the order in which they were booked, and allows no burst.
#[derive(Debug)]
pub(super) struct Bottleneck {
    bytes_per_second: f64,
    busy_until: Mutex<Instant>,
}

impl Bottleneck {
    pub(super) fn new(rate: NonZeroU64) -> Arc<Self> {
        let busy_until = Mutex::new(Instant::now());
        Arc::new(Self { bytes_per_second: rate.get() as f64, busy_until })
    }

    pub(super) fn bytes_in(&self, time: Duration) -> usize {
        (self.bytes_per_second * time.as_secs_f64()) as usize
    }

    /// Returns when the last of `bytes` will have passed.
    pub(super) fn book(&self, bytes: usize) -> Instant {
        let mut busy_until = lock(&self.busy_until);
        let time = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *busy_until = busy_until.max(Instant::now()) + time;
        *busy_until
    }
}

/// The bottlenecks that all connections of one host share.
#[derive(Clone, Debug, Default)]
pub(super) struct Bottlenecks {
    pub(super) up: Option<Arc<Bottleneck>>,
    pub(super) down: Option<Arc<Bottleneck>>,
}

/// The proxies' listeners, and the addresses whose attempts to connect they ignore.
#[derive(Debug, Default)]
pub(super) struct Listeners {
    sockets: Mutex<Vec<Socket>>,
    ignored: Mutex<HashSet<Ipv4Addr>>,
}

impl Listeners {
    pub(super) fn add(&self, listener: Socket) {
        lock(&self.sockets).push(listener);
    }

    fn set_ignored(&self, address: Ipv4Addr, is_ignored: bool) -> io::Result<()> {
        let mut ignored = lock(&self.ignored);
        match is_ignored {
            true => ignored.insert(address),
            false => ignored.remove(&address),
        };
        let filter = filter_dropping(ignored.iter().copied());
        lock(&self.sockets).iter().try_for_each(|listener| listener.attach_filter(&filter))
    }
}

fn filter_dropping(sources: impl IntoIterator<Item = Ipv4Addr>) -> Vec<SockFilter> {
    let mut filter = vec![SockFilter::new(LOAD_WORD, 0, 0, SOURCE_ADDRESS)];
    for source in sources {
        filter.push(SockFilter::new(JUMP_IF_EQUAL, 0, 1, source.to_bits()));
        filter.push(SockFilter::new(RETURN, 0, 0, 0));
    }
    filter.push(SockFilter::new(RETURN, 0, 0, u32::MAX));
    filter
}

/// The link that all connections from one address share.
#[derive(Clone, Debug)]
pub struct AccessLink(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    address: Ipv4Addr,
    listeners: Arc<Listeners>,
    bottlenecks: Mutex<Bottlenecks>,
    /// The proxies' ends of the host's connections.
    connections: Mutex<Vec<Weak<Socket>>>,
    is_stalled: watch::Sender<bool>,
    /// Where its connections go instead, by the address at which a node listens.
    detours: Mutex<HashMap<SocketAddrV4, SocketAddrV4>>,
}

impl AccessLink {
    pub(super) fn new(address: Ipv4Addr, listeners: Arc<Listeners>) -> Self {
        Self(Arc::new(Shared {
            address,
            listeners,
            bottlenecks: Mutex::default(),
            connections: Mutex::default(),
            is_stalled: watch::Sender::new(false),
            detours: Mutex::default(),
        }))
    }

    /// Limits the connections that the host makes from now on.
    pub fn narrow(&self, rates: Rates) {
        *lock(&self.0.bottlenecks) = Bottlenecks {
            up: rates.up.map(Bottleneck::new),
            down: rates.down.map(Bottleneck::new),
        };
    }

    /// From now on, the host's connections to the node that listens at `node` go to `detour`.
    /// A test can record there what the node would see.
    pub fn divert(&self, node: SocketAddrV4, detour: SocketAddrV4) {
        lock(&self.0.detours).insert(node, detour);
    }

    pub(super) fn way_to(&self, node: SocketAddrV4) -> SocketAddrV4 {
        lock(&self.0.detours).get(&node).copied().unwrap_or(node)
    }

    /// Until [`resume`](Self::resume), the host's packets get no answer, and nothing reaches it.
    /// Relays keep their ends open.
    pub fn stall(&self) -> io::Result<()> {
        self.set_stalled(true)
    }

    /// Ends a stall. The host's bytes move again once its TCP retransmits them.
    pub fn resume(&self) -> io::Result<()> {
        self.set_stalled(false)
    }

    fn set_stalled(&self, is_stalled: bool) -> io::Result<()> {
        let connections = lock(&self.0.connections);
        self.0.is_stalled.send_replace(is_stalled);
        self.0.listeners.set_ignored(self.0.address, is_stalled)?;
        let filter = filter_dropping(is_stalled.then_some(self.0.address));
        let mut open = connections.iter().filter_map(Weak::upgrade);
        open.try_for_each(|connection| connection.attach_filter(&filter))
    }

    /// Makes stalls apply to `connection` for as long as the result is kept.
    pub(super) fn attach(&self, connection: &TcpStream) -> io::Result<Arc<Socket>> {
        let socket = Arc::new(SockRef::from(connection).try_clone()?);
        let mut connections = lock(&self.0.connections);
        if *self.0.is_stalled.borrow() {
            socket.attach_filter(&filter_dropping([self.0.address]))?;
        }
        connections.retain(|connection| connection.strong_count() > 0);
        connections.push(Arc::downgrade(&socket));
        Ok(socket)
    }

    /// Waits out a stall.
    pub(super) async fn flowing(&self) {
        if *self.0.is_stalled.borrow() {
            let mut is_stalled = self.0.is_stalled.subscribe();
            let _never_closed = is_stalled.wait_for(|stalled| !stalled).await.map(drop);
        }
    }

    pub(super) fn address(&self) -> Ipv4Addr {
        self.0.address
    }

    pub(super) fn bottlenecks(&self) -> Bottlenecks {
        lock(&self.0.bottlenecks).clone()
    }
}
