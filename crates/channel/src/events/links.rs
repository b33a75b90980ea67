//! What becomes of each connection to a first hop, from the dial to its end
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use tearless_host::{LocalFailure, lock};
use tearless_proto::RelayIdentity;

/// A connection to a first hop, and how far it is.
#[derive(Clone)]
pub struct LinkChange {
    /// A number that no other connection of this instance has.
    pub id: u64,
    /// The relay or bridge, once it is known who that is.
    pub relay: Option<RelayIdentity>,
    /// Its address, which is not that of any proxy on the way.
    pub address: SocketAddr,
    /// How it is reached.
    pub route: Route,
    /// How far it is now.
    pub status: LinkStatus,
    /// How many seconds our clock is ahead of the relay's, if they differ by over an hour.
    pub clock_skew: Option<i64>,
}

/// How a first hop is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// It is dialled itself.
    Direct,
    /// Through a proxy.
    Proxy,
    /// Through a pluggable transport.
    Transport,
}

/// How far a connection to a first hop is.
#[derive(Clone, PartialEq)]
pub enum LinkStatus {
    /// Dialling has begun.
    Launched,
    /// The proxy or the transport has answered.
    ProxyReached,
    /// The way to the relay is open, and TLS begins.
    Reached,
    /// TLS is set up, and the relay is to prove who it is.
    Handshaking,
    /// It can carry circuits.
    Connected,
    /// It ended before it could.
    Failed(LinkEnd),
    /// It ended afterwards.
    Closed(LinkEnd),
}

/// How a connection to a first hop ended.
#[derive(Clone, PartialEq)]
pub struct LinkEnd {
    /// The kind of end.
    pub reason: LinkEndReason,
    /// The same in words. A peer may have chosen some of them.
    pub cause: Arc<str>,
    /// How many circuits ended with it.
    pub circuits: usize,
}

/// The kinds of [`LinkEnd`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkEndReason {
    /// One side closed it.
    Done,
    /// The connection was refused.
    Refused,
    /// The other end is not the relay that was wanted.
    Identity,
    /// The connection was reset.
    Reset,
    /// No answer came in time.
    Timeout,
    /// There is no route to the relay.
    NoRoute,
    /// Reading or writing failed.
    Io,
    /// This machine has run out of something.
    ResourceLimit,
    /// TLS failed.
    Tls,
    /// Nothing provides the bridge's transport.
    TransportMissing,
    /// Anything else.
    Misc,
}

impl LinkEndReason {
    /// The reason for which a socket fails with `error`.
    pub fn of(error: &io::Error) -> Self {
        match (LocalFailure::of(error), error.kind()) {
            (Some(LocalFailure::NoMeans), _) => Self::ResourceLimit,
            (Some(LocalFailure::NoRoute), _)
            | (None, ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) => Self::NoRoute,
            (None, ErrorKind::ConnectionRefused) => Self::Refused,
            (None, ErrorKind::ConnectionReset) => Self::Reset,
            (None, ErrorKind::TimedOut) => Self::Timeout,
            (None, ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof) => Self::Done,
            (None, _) => Self::Misc,
        }
    }

    /// The name by which controllers know it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Done => "DONE",
            Self::Refused => "CONNECTREFUSED",
            Self::Identity => "IDENTITY",
            Self::Reset => "CONNECTRESET",
            Self::Timeout => "TIMEOUT",
            Self::NoRoute => "NOROUTE",
            Self::Io => "IOERROR",
            Self::ResourceLimit => "RESOURCELIMIT",
            Self::Tls => "TLS_ERROR",
            Self::TransportMissing => "PT_MISSING",
            Self::Misc => "MISC",
        }
    }
}

type Observer = Box<dyn Fn(&LinkChange, usize) + Send + Sync>;
type Teller = Box<dyn Fn(&LinkChange) + Send + Sync>;

/// The connections that have not ended. Each has a [`LinkReport`], which removes it.
#[derive(Default)]
pub(super) struct LinkTable {
    last_id: AtomicU64,
    live: Mutex<BTreeMap<u64, LinkChange>>,
    observer: OnceLock<Observer>,
}

impl LinkTable {
    pub(super) fn all(&self) -> Vec<LinkChange> {
        lock(&self.live).values().cloned().collect()
    }

    pub(super) fn observe(&self, observer: Observer) {
        self.observer.get_or_init(|| observer);
    }
}

/// Reports the steps of one connection. Dropping it reports that we gave the connection up, unless
/// it has ended already.
pub struct LinkReport {
    id: u64,
    table: Arc<LinkTable>,
    tell: Teller,
}

impl LinkReport {
    pub(super) fn launch(
        table: Arc<LinkTable>,
        tell: Teller,
        relay: Option<RelayIdentity>,
        address: SocketAddr,
        route: Route,
    ) -> Self {
        let id = table.last_id.fetch_add(1, Relaxed) + 1;
        let status = LinkStatus::Launched;
        lock(&table.live)
            .insert(id, LinkChange { id, relay, address, route, status, clock_skew: None });
        let report = Self { id, table, tell };
        report.change(|_| {});
        report
    }

    /// Reports a step of dialling.
    pub fn step(&self, status: LinkStatus) {
        self.change(|link| link.status = status);
    }

    /// Reports that the other end has proved to be `relay`.
    pub fn connected(&self, relay: RelayIdentity, clock_skew: Option<i64>) {
        self.change(|link| {
            link.clock_skew = clock_skew;
            link.relay = Some(relay);
            link.status = LinkStatus::Connected;
        });
    }

    /// Reports the end, and how many `circuits` it took with it. Only the first call counts.
    pub fn end(&self, reason: LinkEndReason, cause: &str, circuits: usize) {
        self.change(|link| {
            let end = LinkEnd { reason, cause: cause.into(), circuits };
            let was_open = link.status == LinkStatus::Connected;
            link.status = if was_open { LinkStatus::Closed(end) } else { LinkStatus::Failed(end) };
        });
    }

    fn change(&self, change: impl FnOnce(&mut LinkChange)) {
        let (link, others) = {
            let mut live = lock(&self.table.live);
            let Some(link) = live.get_mut(&self.id) else { return };
            change(link);
            let link = link.clone();
            let others = live.len() - 1;
            if matches!(link.status, LinkStatus::Failed(_) | LinkStatus::Closed(_)) {
                live.remove(&self.id);
            }
            (link, others)
        };
        (self.tell)(&link);
        if let Some(observer) = self.table.observer.get() {
            observer(&link, others);
        }
    }
}

impl Drop for LinkReport {
    fn drop(&mut self) {
        self.end(LinkEndReason::Done, "", 0);
    }
}
