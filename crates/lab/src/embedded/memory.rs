//! A network of hosts in memory. On a runtime whose clock is paused, it runs in virtual time.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures::future::{BoxFuture, ready};
use futures::{FutureExt, StreamExt};
use tearless_host::{Bandwidth, Clock, Connection, Host, Incoming, Throttle, Transport, lock};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex, split};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// What a connection holds at each end, like a socket's buffer.
const BUFFER: usize = 8 * 1024;
/// Beyond this many writes in transit, the sender feels back-pressure.
const IN_TRANSIT: usize = 64;
/// Where hosts have their backends.
const LOCAL_SERVERS: Ipv4Addr = Ipv4Addr::LOCALHOST;

/// How a host is connected.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostLink {
    /// The one-way latency of each connection that it dials.
    pub delay: Duration,
    /// The bytes a second that each such connection carries, each way.
    pub rate: Option<u64>,
}

/// The hosts, and the connections between them.
#[derive(Clone, Debug)]
pub struct Memory {
    clock: Clock,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    listeners: HashMap<SocketAddr, mpsc::Sender<(Connection, SocketAddr)>>,
    /// The tasks that carry bytes, by the two hosts that they join.
    connections: HashMap<(IpAddr, IpAddr), JoinSet<()>>,
    /// How often each host was switched off. Sockets that were made before the last time no longer
    /// work.
    restarts: HashMap<IpAddr, u32>,
    /// The bottlenecks, upwards and downwards, that all connections from a host share.
    shared_links: HashMap<IpAddr, [Option<Arc<Throttle>>; 2]>,
}

#[derive(Debug)]
struct Sockets {
    state: Arc<Mutex<State>>,
    address: IpAddr,
    restarts: u32,
    link: HostLink,
}

impl Default for Memory {
    /// An empty network, whose clock starts tomorrow at 01:05 UTC.
    ///
    /// A new consensus comes on the hour, a new time period at noon and a new shared random value at
    /// midnight. With a fixed start, a run meets the same ones whenever it is made.
    fn default() -> Self {
        const DAY: u64 = 24 * 3600;
        let today = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / DAY;
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs((today + 1) * DAY + 65 * 60);
        Self { clock: Clock::virtual_from(start), state: Arc::default() }
    }
}

impl Memory {
    /// A host with this address. Nothing that it dials leaves memory.
    pub fn host(&self, address: IpAddr, link: HostLink) -> Host {
        let restarts = *lock(&self.state).restarts.entry(address).or_default();
        Host {
            clock: self.clock,
            transport: Arc::new(Sockets { state: self.state.clone(), address, restarts, link }),
        }
    }

    /// Makes the connections that the host dials from now on share these bottlenecks, upwards and
    /// downwards, in place of its link's rate. Its local servers are not behind them.
    pub fn share_link(&self, address: IpAddr, bottlenecks: [Option<Arc<Throttle>>; 2]) {
        lock(&self.state).shared_links.insert(address, bottlenecks);
    }

    /// Cuts the host's connections and listeners, for good. [`Self::host`] can make it anew.
    pub fn switch_off(&self, address: IpAddr) {
        let mut state = lock(&self.state);
        *state.restarts.entry(address).or_default() += 1;
        state.listeners.retain(|listener, _| listener.ip() != address);
        state.connections.retain(|&(near, far), _| near != address && far != address);
    }
}

impl Transport for Sockets {
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        let mut state = lock(&self.state);
        let (near, near_inner) = duplex(BUFFER);
        let (far, far_inner) = duplex(BUFFER);
        let is_switched_on = state.restarts[&self.address] == self.restarts;
        let listener = state.listeners.get(&address).filter(|_| is_switched_on);
        let is_accepted = listener.is_some_and(|listener| {
            listener.try_send((Box::new(far), (self.address, 1).into())).is_ok()
        });
        if !is_accepted {
            return ready(Err(ErrorKind::ConnectionRefused.into())).boxed();
        }
        let (from_near, to_near) = split(near_inner);
        let (from_far, to_far) = split(far_inner);
        let shared =
            state.shared_links.get(&self.address).filter(|_| address.ip() != LOCAL_SERVERS);
        let [up, down] = shared.cloned().unwrap_or_default();
        let tasks = state.connections.entry((self.address, address.ip())).or_default();
        while tasks.try_join_next().is_some() {}
        let HostLink { delay, rate } = self.link;
        for (from, to, shared) in [(from_near, to_far, up), (from_far, to_near, down)] {
            let throttle = shared.or(rate.map(bottleneck));
            tasks.spawn(carry_through(from, to, throttle, move || delay, || ready(())));
        }
        ready(Ok(Box::new(near) as Connection)).boxed()
    }

    fn listen(
        &self,
        address: SocketAddr,
    ) -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>> {
        let mut state = lock(&self.state);
        if state.listeners.get(&address).is_some_and(|listener| !listener.is_closed()) {
            return ready(Err(ErrorKind::AddrInUse.into())).boxed();
        }
        let (sender, mut receiver) = mpsc::channel(1024);
        state.listeners.insert(address, sender);
        let incoming = futures::stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok);
        ready(Ok((incoming.boxed(), address))).boxed()
    }
}

/// Carries one direction of a connection. Bytes stay in order. Once their latency has passed they
/// wait for `unstalled`.
pub(crate) async fn carry<F: Future>(
    from: impl AsyncRead + Unpin,
    to: impl AsyncWrite + Unpin,
    rate: Option<u64>,
    latency: impl Fn() -> Duration,
    unstalled: impl Fn() -> F,
) {
    carry_through(from, to, rate.map(bottleneck), latency, unstalled).await;
}

fn bottleneck(rate: u64) -> Arc<Throttle> {
    Arc::new(Throttle::new(Bandwidth { rate, burst: 0 }))
}

async fn carry_through<F: Future>(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    throttle: Option<Arc<Throttle>>,
    latency: impl Fn() -> Duration,
    unstalled: impl Fn() -> F,
) {
    let (depart, mut arrive) = mpsc::channel(IN_TRANSIT);
    let send = async move {
        let mut buffer = vec![0; BUFFER];
        while let Ok(len @ 1..) = from.read(&mut buffer).await {
            if let Some(throttle) = &throttle {
                throttle.take(len).await;
            }
            if depart.send((Instant::now() + latency(), buffer[..len].to_vec())).await.is_err() {
                break;
            }
        }
    };
    let receive = async move {
        while let Some((due, bytes)) = arrive.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            unstalled().await;
            if to.write_all(&bytes).await.is_err() {
                break;
            }
        }
        let _closed = to.shutdown().await;
    };
    tokio::join!(send, receive);
}
