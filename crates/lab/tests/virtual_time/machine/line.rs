//! A machine's connection to the network, which a test can spoil. It is as unkind as TCP: lost
//! packets are sent again after pauses that double, and a peer keeps its end of a connection that we
//! have dropped until it hears of that, or has tried for a quarter of an hour.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use tearless_host::{
    Connection, Delivery, Ends, Incoming, Socket, Throttle, Transport, Watched, lock,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, duplex, join, split};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

const BUFFER: usize = 4096;
const FIRST_RETRY: Duration = Duration::from_millis(250);
const FIRST_SYN_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(120);
/// When Linux gives up by default, and when it does on a relay's link.
const KERNELS_TIMEOUT: Duration = Duration::from_secs(924);
const RELAYS_TIMEOUT: Duration = Duration::from_secs(60);

/// What is wrong with a machine's network.
#[derive(Clone, Debug, Default)]
pub struct Trouble {
    /// The system ends the machine's links, and dialling fails at once. First hops are not told.
    pub unplugged: bool,
    /// Packets vanish.
    pub lossy: bool,
    /// The same, for these peers alone.
    pub silent: HashSet<SocketAddr>,
    /// These peers take packets but do not answer, until that ends.
    pub hung: HashSet<SocketAddr>,
    /// Raising this silences all existing links permanently, as when a router has forgotten them.
    pub router_resets: u32,
    /// Counts the times when so many hours were skipped that peers would have timed out every dropped link.
    pub long_skips: u32,
    /// The reset with which the machine drops a link never arrives.
    pub loses_resets: bool,
    /// Nothing passes between two ports that an earlier connection has used.
    pub blocks_used_ports: bool,
    /// The machine's own address is not the one that peers see.
    pub is_behind_nat: bool,
    /// New connections fail for want of a file descriptor.
    pub lacks_descriptors: bool,
    /// New connections to these peers fail for want of a route.
    pub unroutable: HashSet<SocketAddr>,
    /// A firewall on the way refuses new connections.
    pub refuses: bool,
    /// All that the machine sends waits for this.
    pub uplink: Option<Arc<Throttle>>,
}

/// The peer of each connection that the machine has tried to make to a first hop.
pub type Dials = Arc<Mutex<Vec<SocketAddr>>>;

#[derive(Debug)]
pub(super) struct Line {
    pub(super) base: Arc<dyn Transport>,
    pub(super) trouble: watch::Receiver<Trouble>,
    pub(super) address: IpAddr,
    pub(super) dials: Dials,
    /// Every connection that it has made, by its local port.
    pub(super) flows: Mutex<Vec<Weak<Flow>>>,
}

/// One connection over a line.
pub(super) struct Flow {
    trouble: watch::Receiver<Trouble>,
    peer: SocketAddr,
    is_to_first_hop: bool,
    router_resets: u32,
    local: SocketAddr,
    state: Mutex<State>,
    was_reset: Notify,
    /// The peer's kernel has taken a new connection between the same ports.
    was_displaced: Notify,
}

struct State {
    /// How often what we sent last has been sent again, until it is acknowledged.
    retries: Option<u32>,
    last_heard: Instant,
    /// Whether our end is gone, though no FIN has passed.
    is_dropped: bool,
}

impl Flow {
    fn loses_packets(&self) -> bool {
        let now = self.trouble.borrow();
        now.lossy || now.silent.contains(&self.peer) || now.router_resets != self.router_resets
    }

    /// Returns once a packet gets through.
    async fn deliver(&self, mut pause: Duration, note_retry: impl Fn()) {
        while self.loses_packets() || self.trouble.borrow().unplugged {
            sleep(pause).await;
            pause = LONGEST_RETRY.min(2 * pause);
            note_retry();
        }
    }

    async fn wait_while_hung(&self) {
        drop(self.trouble.clone().wait_for(|now| !now.hung.contains(&self.peer)).await);
    }

    /// Returns once our FIN has arrived, and fails if our kernel gives up.
    async fn carry_up(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let limit = if self.is_to_first_hop { KERNELS_TIMEOUT } else { RELAYS_TIMEOUT };
        let mut buffer = vec![0; BUFFER];
        loop {
            let len = from.read(&mut buffer).await?;
            lock(&self.state).retries = Some(0);
            let uplink = self.trouble.borrow().uplink.clone();
            if let Some(uplink) = uplink {
                uplink.take(len).await;
            }
            let note_retry = || *lock(&self.state).retries.get_or_insert(0) += 1;
            timeout(limit, self.deliver(FIRST_RETRY, note_retry)).await?;
            {
                let mut state = lock(&self.state);
                state.retries = None;
                state.last_heard = Instant::now();
            }
            self.wait_while_hung().await;
            if len == 0 {
                return Ok(());
            }
            to.write_all(&buffer[..len]).await?;
        }
    }

    /// Returns once the peer has closed its end, or one of its packets has drawn a reset. Fails if
    /// its kernel gives up.
    async fn carry_down(
        &self,
        mut from: impl AsyncRead + Unpin,
        to: &tokio::sync::Mutex<impl AsyncWrite + Unpin>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER];
        loop {
            let len = from.read(&mut buffer).await?;
            timeout(KERNELS_TIMEOUT, self.deliver(FIRST_RETRY, || {})).await?;
            self.wait_while_hung().await;
            lock(&self.state).last_heard = Instant::now();
            if len == 0 || lock(&self.state).is_dropped {
                return Ok(());
            }
            if to.lock().await.write_all(&buffer[..len]).await.is_err() {
                return Ok(());
            }
        }
    }

    async fn run(&self, wire: impl AsyncRead + AsyncWrite, far: Connection) {
        let (from_near, to_near) = split(wire);
        let (from_far, to_far) = split(far);
        let to_near = tokio::sync::Mutex::new(to_near);
        let mut down = std::pin::pin!(self.carry_down(from_far, &to_near));
        let mut trouble = self.trouble.clone();
        tokio::select! {
            biased;
            Ok(_) = trouble.wait_for(|now| now.unplugged).map(|seen| seen.map(drop)) => {
                if !self.is_to_first_hop {
                    return;
                }
            }
            () = self.was_reset.notified() => {
                if !self.loses_packets() && !self.trouble.borrow().loses_resets {
                    return;
                }
            }
            sent = self.carry_up(from_near, to_far) => if sent.is_ok() { return },
            received = &mut down => {
                lock(&self.state).is_dropped |= received.is_err();
                return;
            }
        }
        lock(&self.state).is_dropped = true;
        let tell_our_end = async { to_near.lock().await.shutdown().await };
        let skips = trouble.borrow().long_skips;
        let peer_forgets = async {
            tokio::select! {
                _ = down => {}
                Ok(_) = trouble.wait_for(|now| now.long_skips > skips).map(|seen| seen.map(drop)) => {}
            }
        };
        drop(tokio::join!(tell_our_end, peer_forgets));
    }
}

impl Socket for Flow {
    fn delivery(&self) -> Delivery {
        let state = lock(&self.state);
        match state.retries {
            _ if state.is_dropped => Delivery::Closed,
            Some(retries) => Delivery::Pending { retries, last_heard: state.last_heard.elapsed() },
            None => Delivery::Complete,
        }
    }

    fn reset(&self) {
        lock(&self.state).is_dropped = true;
        self.was_reset.notify_one();
    }

    fn ends(&self) -> Ends {
        Ends { local: self.local, peer: self.peer }
    }
}

/// Follows the last byte of a connection, and tells a FIN from a reset.
struct Ending(Arc<Flow>);

impl AsyncRead for Ending {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let is_dropped = lock(&self.0.state).is_dropped;
        Poll::Ready(if is_dropped { Err(ErrorKind::ConnectionReset.into()) } else { Ok(()) })
    }
}

impl Line {
    fn open(
        &self,
        peer: SocketAddr,
        is_to_first_hop: bool,
    ) -> BoxFuture<'static, io::Result<Watched>> {
        let base = self.base.clone();
        let trouble = self.trouble.clone();
        let now = trouble.borrow().clone();
        let address = if now.is_behind_nat { [192, 168, 0, 2].into() } else { self.address };
        let mut flows = lock(&self.flows);
        let flow = Arc::new(Flow {
            trouble,
            peer,
            is_to_first_hop,
            router_resets: now.router_resets,
            local: SocketAddr::new(address, flows.len().try_into().unwrap()),
            state: State { retries: None, last_heard: Instant::now(), is_dropped: false }.into(),
            was_reset: Notify::new(),
            was_displaced: Notify::new(),
        });
        flows.push(Arc::downgrade(&flow));
        async move {
            if now.lacks_descriptors {
                return Err(rustix::io::Errno::MFILE.into());
            }
            if now.unroutable.contains(&peer) || (now.unplugged && !flow.loses_packets()) {
                return Err(ErrorKind::NetworkUnreachable.into());
            }
            flow.deliver(FIRST_SYN_RETRY, || {}).await;
            if now.refuses {
                return Err(ErrorKind::ConnectionRefused.into());
            }
            let (near, wire) = duplex(BUFFER);
            let far = base.dial(peer).await?;
            let running = flow.clone();
            tokio::spawn(async move {
                tokio::select! {
                    () = running.run(wire, far) => {}
                    () = running.was_displaced.notified() => {}
                }
            });
            let (reader, writer) = split(near);
            let connection: Connection = Box::new(join(reader.chain(Ending(flow.clone())), writer));
            Ok((connection, Some(flow as Arc<dyn Socket>)))
        }
        .boxed()
    }
}

impl Transport for Line {
    fn dial(&self, peer: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        self.open(peer, false).map(|opened| Ok(opened?.0)).boxed()
    }

    fn dial_first_hop(&self, peer: SocketAddr) -> BoxFuture<'static, io::Result<Watched>> {
        lock(&self.dials).push(peer);
        self.open(peer, true)
    }

    fn dial_again(&self, ends: Ends) -> BoxFuture<'static, io::Result<Connection>> {
        let now = self.trouble.borrow().clone();
        if now.blocks_used_ports {
            return std::future::pending().boxed();
        }
        // A router that translates addresses chooses another port.
        let earlier = lock(&self.flows)[usize::from(ends.local.port())].upgrade();
        let earlier = earlier.filter(|_| !now.is_behind_nat);
        let displace = move |_: &_| earlier.iter().for_each(|flow| flow.was_displaced.notify_one());
        self.dial(ends.peer).inspect_ok(displace).boxed()
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        self.base.connect(address)
    }

    fn listen(&self, at: SocketAddr) -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>> {
        self.base.listen(at)
    }
}
