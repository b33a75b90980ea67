//! The links between nodes of this process, which the lab can slow, stall and cut. They work alike
//! over sockets and in memory.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use tearless_host::{Connection, Host, Incoming, Transport, lock};
use tokio::io::{duplex, split};
use tokio::sync::watch;

use crate::LinkShape;
use crate::embedded::{HostLink, Memory, carry};

const BUFFER: usize = 16 << 10;

/// What a node's links do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Up,
    /// They take bytes, and deliver none in either direction.
    Stalled,
    /// They are cut, and new ones are refused.
    Down,
}

/// Sets one node's state. When it is dropped, the node is down for good.
pub(super) type Switch = watch::Sender<State>;

#[derive(Debug)]
pub(super) struct SwitchedNode {
    pub(super) address: SocketAddr,
    pub(super) switch: Switch,
}

#[derive(Debug)]
pub(super) struct Links {
    /// What carries the bytes, unless sockets do.
    pub(super) memory: Option<Memory>,
    pub(super) shape: Mutex<LinkShape>,
    /// The authority and the relays, which are all that can be dialled.
    pub(super) nodes: Vec<SwitchedNode>,
}

impl Links {
    /// The host of a node at `address` that obeys `switch`.
    pub(super) fn host(self: &Arc<Self>, address: IpAddr, switch: &Switch) -> Host {
        let Host { clock, transport: base } = self.plain_host(address);
        let transport =
            Arc::new(ShapedTransport { links: self.clone(), base, state: switch.subscribe() });
        Host { clock, transport }
    }

    /// A host whose connections are not slowed, stalled or cut.
    pub(super) fn plain_host(&self, address: IpAddr) -> Host {
        match &self.memory {
            Some(memory) => memory.host(address, HostLink::default()),
            None => Host::bound_to(address.into()),
        }
    }

    fn shape(&self, node: usize) -> LinkShape {
        lock(&self.shape).to_node(node, self.nodes.len())
    }
}

/// The transport of one host, which puts a shaped link in front of each connection that it dials.
#[derive(Debug)]
struct ShapedTransport {
    links: Arc<Links>,
    base: Arc<dyn Transport>,
    state: watch::Receiver<State>,
}

impl Transport for ShapedTransport {
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        let refused = || ready(Err(ErrorKind::ConnectionRefused.into())).boxed();
        let links = self.links.clone();
        let Some(node) = links.nodes.iter().position(|node| node.address == address) else {
            return refused();
        };
        let ends = [self.state.clone(), links.nodes[node].switch.subscribe()];
        if ends.iter().any(|end| end.has_changed().is_err() || *end.borrow() == State::Down) {
            return refused();
        }
        let base = self.base.clone();
        async move {
            let far = base.dial(address).await?;
            let (near, inner) = duplex(BUFFER);
            tokio::spawn(join(Box::new(inner), far, move || links.shape(node), ends));
            Ok(Box::new(near) as Connection)
        }
        .boxed()
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        self.base.connect(address)
    }

    fn listen(
        &self,
        address: SocketAddr,
    ) -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>> {
        self.base.listen(address)
    }
}

/// Carries a connection while both `ends` are up, and drops it when either is down.
async fn join(
    near: Connection,
    far: Connection,
    shape: impl Fn() -> LinkShape,
    ends: [watch::Receiver<State>; 2],
) {
    let reach = |end: usize, wanted: State| {
        let mut end = ends[end].clone();
        async move { end.wait_for(|state| *state == wanted).await.is_ok() }
    };
    let both_up = || async { (reach(0, State::Up).await, reach(1, State::Up).await) };
    let rate = shape().bandwidth.map(NonZeroU64::get);
    let one_way = |from, to| carry(from, to, rate, || shape().latency(), both_up);
    let (from_near, to_near) = split(near);
    let (from_far, to_far) = split(far);
    tokio::select! {
        biased;
        _ = reach(0, State::Down) => {}
        _ = reach(1, State::Down) => {}
        _ = async { tokio::join!(one_way(from_near, to_far), one_way(from_far, to_near)) } => {}
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::StreamExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_link_is_delayed_stalled_and_cut_by_either_end() {
        let address = SocketAddr::from(([127, 0, 0, 1], 1));
        let delay = Duration::from_millis(30);
        let memory = Some(Memory::default());
        let nodes = vec![SwitchedNode { address, switch: Switch::new(State::Up) }];
        let links = Arc::new(Links { memory, shape: Mutex::new(delay.into()), nodes });
        let (mut incoming, _) =
            links.plain_host(address.ip()).transport.listen(address).await.unwrap();
        let own_address = IpAddr::from([127, 0, 0, 2]);
        let own = Switch::new(State::Up);
        let transport = links.host(own_address, &own).transport;

        for switch in [&own, &links.nodes[0].switch] {
            let mut near = transport.dial(address).await.unwrap();
            let (mut far, source) = incoming.next().await.unwrap().unwrap();
            assert_eq!(source.ip(), own_address);
            let began = Instant::now();
            near.write_u8(1).await.unwrap();
            assert_eq!((far.read_u8().await.unwrap(), began.elapsed()), (1, delay));

            switch.send_replace(State::Stalled);
            far.write_u8(2).await.unwrap();
            assert!(timeout(100 * delay, near.read_u8()).await.is_err());
            switch.send_replace(State::Up);
            assert_eq!(near.read_u8().await.unwrap(), 2);

            switch.send_replace(State::Down);
            assert!(near.read_u8().await.is_err() && far.read_u8().await.is_err());
            assert!(transport.dial(address).await.is_err());
            switch.send_replace(State::Up);
        }
    }
}
