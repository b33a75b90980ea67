//! The visitor's side: streams to onion services, and to the internet through exits
//! (<https://spec.torproject.org/rend-spec/>).
//!
//! A request comes from [`Client::connect`], `socks`, `http_tunnel` or `dns`, and `streams` lists it
//! for controllers, who may use `steering`. `request` applies the `address_map`, checks the result
//! and hands it to `onion` or `exit`, which look in `circuit_table` for a circuit with the same
//! `isolation` before they build one. `identity` holds what has been learnt from services, `solver`
//! does their proofs of work, and [`wallet`] keeps passes on disk. No log line from here names a
//! destination.

mod address_map;
mod circuit_table;
mod config;
mod destination;
mod dns;
mod entrance;
mod exit;
mod http_tunnel;
mod identity;
mod isolation;
mod listener;
mod onion;
mod request;
mod socks;
mod solver;
mod state;
mod steering;
pub mod stream_rules;
mod streams;
pub mod wallet;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

pub use tearless_channel::events::Isolation;
use tearless_channel::events::{StreamChange, StreamOrigin};
use tearless_channel::{Circuit, Stream, StreamIo};
use tearless_circuits::Network;
use tearless_host::{lock, off_reactor};
use tearless_proto::RelayIdentity;
use tearless_proto::onion::ClientKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tor_hscrypto::pk::HsId;

pub use address_map::{MappingSource, VirtualKind};
use circuit_table::Goal;
pub use config::{Config, PassConfig, Spending};
pub use dns::refuse_dns;
pub use entrance::Entrance;
pub use identity::tally::{VisitCounts, Visits};
pub use isolation::IsolationToken;
pub use listener::Listener;
pub use request::ConnectError;
pub use request::lookup::Lookup;
use request::{Asked, Pending};
use state::State;
pub use steering::{SteeringError, StreamSteering};

/// How often expired passes are forgotten, and the wallet file is written anew.
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);
/// With `AvoidDiskWrites`, an unchanged wallet is written anew only once in this many intervals.
const SPARING_INTERVALS: u64 = 24;

/// A handle on a client.
#[derive(Clone)]
pub struct Client(Arc<State>);

impl Client {
    /// A client on `network`.
    pub fn new(network: Network, config: Config) -> Self {
        network.expect_visits();
        Self(Arc::new(State::new(network, config)))
    }

    /// Opens a stream to an onion service, or through an exit. A task of the network's lists it for
    /// controllers, and sends what is still unsent when the result is dropped.
    pub async fn connect(
        &self,
        host: &str,
        port: u16,
        token: IsolationToken,
    ) -> Result<StreamIo, ConnectError> {
        let asked = Asked { host, port, is_lookup: false, origin: StreamOrigin::default() };
        let pending = Pending::with_token(&self.0, &Listener::default(), asked, token);
        let stream = Arc::new(pending.connect().await?);
        let request = pending.into_request();
        let (io, loan) = stream.clone().lend(request.listed.entry().meter.clone());
        self.0.network.tasks().spawn(async move {
            tokio::select! {
                () = loan.returned() => request.listed.ended(&stream),
                () = request.listed.closed() => {}
            }
            drop((stream, request));
        });
        Ok(io)
    }

    /// Opens a stream to a service, on a new circuit that nothing else will use.
    pub async fn visit(&self, address: HsId, port: u16) -> Result<Stream, ConnectError> {
        request::visit(&self.0, address, port).await
    }

    /// Speaks SOCKS to one application, which connected to `listener` from `peer`, until it is done.
    pub async fn serve(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin,
        listener: &Listener,
        peer: Option<IpAddr>,
    ) -> io::Result<()> {
        socks::serve(&self.0, socket, listener, peer.map(|address| (address, 0).into())).await
    }

    /// The same for an application that comes by any `entrance`.
    pub async fn serve_entrance(
        &self,
        entrance: Entrance,
        socket: impl AsyncRead + AsyncWrite + Unpin,
        listener: &Listener,
        peer: Option<SocketAddr>,
    ) -> io::Result<()> {
        match entrance {
            Entrance::Socks => socks::serve(&self.0, socket, listener, peer).await,
            Entrance::HttpTunnel => http_tunnel::serve(&self.0, socket, listener, peer).await,
            Entrance::Transparent(original) => {
                entrance::serve_transparently(&self.0, socket, listener, peer, original).await
            }
        }
    }

    /// The response to a DNS query that came to `listener` from `peer`, if it gets one.
    pub async fn answer_dns(
        &self,
        query: &[u8],
        listener: &Listener,
        peer: Option<SocketAddr>,
    ) -> Option<Vec<u8>> {
        dns::answer(&self.0, query, listener, peer).await
    }

    /// A handle for steering its streams.
    pub fn steering(&self) -> StreamSteering {
        StreamSteering(self.0.clone())
    }

    /// Applies `config` to the requests that come from now on.
    pub fn reconfigure(&self, config: Config) {
        if config.threads != self.0.config().threads {
            self.0.identity().set_threads(config.threads);
        }
        self.0.circuits.set_max_dirtiness(config.max_dirtiness);
        self.0.wallet.set_storage(config.passes.storage.clone());
        lock(&self.0.addresses).follow(&config.stream_rules);
        *lock(&self.0.config) = config;
    }

    /// Sets or removes our key to a private service. New streams use no circuit, descriptor or pass
    /// that the old key got us, apart from the passes of a kept site.
    pub fn set_key(&self, address: HsId, key: Option<ClientKey>) {
        let identity = lock(&self.0.identity);
        if identity.descriptors.set_key(address, key) {
            identity.purses.forget(address);
            drop(identity);
            self.0.circuits.retire_where(|goal| goal == Goal::Onion(address));
        }
    }

    /// Lets no new stream share a circuit, a descriptor, a pass or a vanguard with an earlier one.
    /// Only the passes of kept sites stay.
    pub fn new_identity(&self) {
        self.0.network.new_identity();
        let wallet = self.0.wallet.clone();
        let threads = self.0.config().threads;
        let old = {
            let mut identity = lock(&self.0.identity);
            let next = identity.end(wallet, threads);
            std::mem::replace(&mut *identity, next.into())
        };
        self.0.circuits.retire_where(|_| true);
        off_reactor(|| old.purses.clear(self.0.network.now()));
    }

    /// The text of the descriptor that it holds of a service that the user has asked for.
    pub fn cached_descriptor(&self, address: HsId) -> Option<Arc<str>> {
        self.0.identity().descriptors.text(address, self.0.network.now())
    }

    /// Makes the next visit fetch the service's descriptor.
    pub async fn forget_descriptor(&self, address: HsId) {
        self.0.identity().descriptors.forget(address);
    }

    /// Fetches the service's descriptor now, from one of `servers` or else from one of its
    /// directories. Events tell what came of it. The descriptor goes to the identity that we have
    /// at this call, however late the result is awaited.
    pub fn fetch_descriptor(
        &self,
        address: HsId,
        servers: Vec<RelayIdentity>,
    ) -> impl Future<Output = ()> + Send + use<> {
        let record = self.0.identity().descriptors.record(address, None);
        let network = self.0.network.clone();
        async move { record.lock().await.refresh(&network, address, &servers).await }
    }

    /// The requests that have not ended, oldest first.
    pub fn streams(&self) -> Vec<StreamChange> {
        self.0.streams.all()
    }

    /// What has come of its visits to onion services since the last new identity.
    pub fn visits(&self) -> Visits {
        self.0.identity().tally.visits()
    }

    /// The circuits that may take new streams.
    pub fn circuits(&self) -> Vec<Circuit> {
        self.0.circuits.all()
    }

    /// Erases expired passes, and with them the record of visits. Never returns.
    pub async fn keep_wallet_pruned(self) {
        for round in 1u64.. {
            tokio::time::sleep(TIDY_INTERVAL).await;
            let is_sparing = self.0.config().passes.avoid_disk_writes;
            let rewrite = !is_sparing || round.is_multiple_of(SPARING_INTERVALS);
            let client = self.clone();
            let _done = tokio::task::spawn_blocking(move || client.tidy_passes(rewrite)).await;
        }
    }

    /// Leaves the wallet with the passes of every kept site, and with no time of a visit. Waits for
    /// the disk.
    pub fn save_for_exit(&self) {
        self.tidy_passes(true);
    }

    fn tidy_passes(&self, rewrite: bool) {
        let now = self.0.network.now();
        self.0.identity().purses.tidy(now);
        self.0.identity().tally.forget_old_sites();
        self.0.wallet.tidy(now, rewrite);
    }
}
