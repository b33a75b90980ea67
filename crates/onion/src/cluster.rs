//! One address on many machines, which meet in a store (`docs/spec/cluster.md`).
//!
//! Each machine hosts the service with the same keys and the same store.
//! [`Status::cluster`](crate::service::Status::cluster) then shows them all.
//!
//! ```
//! use tearless_onion::ServiceConfig;
//! use tearless_onion::cluster::StoreUrl;
//!
//! let mut config = ServiceConfig::new("/var/lib/my-app/site");
//! config.cluster = Some("redis://:password@10.0.0.5".parse::<StoreUrl>()?.into());
//! # Ok::<(), tearless_onion::cluster::UrlError>(())
//! ```

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tearless_circuits::Network;
use tearless_client::{Client, IsolationToken};
use tearless_cluster::{Dialler, Range, ServerStore};
pub use tearless_cluster::{StoreUrl, UrlError};
use tearless_host::{Connection, OncePerMinute};
use tearless_service::Cluster;
pub use tearless_service::{
    Added, ClusterStatus, Exchanged, MemberHealth, MemberStatus, Store, StoreFailure, StoreName,
};
use tokio::sync::watch;
use tokio::time::sleep;

/// A store that is back within this time is not worth a warning.
const GRACE: Duration = Duration::from_secs(5);

/// The store in which a service meets the other machines of its cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterStore(Choice);

#[derive(Clone, Debug, PartialEq)]
enum Choice {
    Server(Box<StoreUrl>),
    Custom(Cluster),
}

impl ClusterStore {
    /// A store of the program's own, such as one in memory for a test.
    pub fn custom(store: Arc<dyn Store>) -> Self {
        Self(Choice::Custom(Cluster(store)))
    }
}

/// A Valkey or Redis server.
impl From<StoreUrl> for ClusterStore {
    fn from(url: StoreUrl) -> Self {
        Self(Choice::Server(Box::new(url)))
    }
}

/// The store that a service uses at this moment. New settings can put another in its place.
pub(crate) struct CurrentStore {
    dialler: InstanceDialler,
    opened: watch::Sender<Opened>,
}

#[derive(Clone)]
struct Opened {
    store: Arc<dyn Store>,
    /// The same store, if it needs a connection.
    server: Option<Arc<ServerStore>>,
}

#[derive(Clone)]
struct InstanceDialler {
    network: Network,
    client: Client,
    isolation: IsolationToken,
}

impl CurrentStore {
    pub(crate) fn new(choice: &ClusterStore, network: Network, client: Client) -> Self {
        let dialler = InstanceDialler { network, client, isolation: IsolationToken::new() };
        Self { opened: watch::Sender::new(dialler.open(choice)), dialler }
    }

    pub(crate) fn replace(&self, choice: &ClusterStore) {
        self.opened.send_replace(self.dialler.open(choice));
    }

    /// Keeps the store connected, and logs when `service` cannot use it. It never returns.
    pub(crate) async fn run(&self, service: &tearless_service::Service) {
        tokio::join!(self.keep_connected(), self.log_outages(service));
    }

    async fn keep_connected(&self) {
        let mut opened = self.opened.subscribe();
        loop {
            let server = opened.borrow_and_update().server.clone();
            let connect = async {
                match server {
                    Some(server) => server.run().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = connect => {}
                _ = opened.changed() => {}
            }
        }
    }

    async fn log_outages(&self, service: &tearless_service::Service) {
        let network = &self.dialler.network;
        let warnings = OncePerMinute::default();
        let (mut was_down, mut has_warned) = (false, false);
        loop {
            sleep(GRACE).await;
            // Without the network, the store is the lesser trouble.
            let is_online =
                !network.link_state().is_offline() && network.bootstrap_phase().percent == 100;
            let error = service.status().cluster.and_then(|cluster| cluster.store_error);
            match &error {
                Some(cause) if was_down && is_online && warnings.is_due() => {
                    has_warned = true;
                    tracing::warn!(
                        "An onion service cannot use its cluster's store: {cause}. It goes on \
                         serving, but accepts no passes. Check the store and HiddenServiceCluster."
                    );
                }
                None if std::mem::take(&mut has_warned) => {
                    tracing::info!("An onion service can use its cluster's store again.");
                }
                _ => {}
            }
            was_down = error.is_some();
        }
    }

    fn store(&self) -> Arc<dyn Store> {
        self.opened.borrow().store.clone()
    }
}

impl Store for CurrentStore {
    fn exchange(
        &self,
        table: StoreName,
        member: [u8; 8],
        record: Vec<u8>,
        lifetime: Duration,
    ) -> BoxFuture<'_, Result<Exchanged, StoreFailure>> {
        async move { self.store().exchange(table, member, record, lifetime).await }.boxed()
    }

    fn add(
        &self,
        table: StoreName,
        set: StoreName,
        item: [u8; 8],
        create: Option<Duration>,
    ) -> BoxFuture<'_, Result<Added, StoreFailure>> {
        async move { self.store().add(table, set, item, create).await }.boxed()
    }
}

impl InstanceDialler {
    fn open(&self, choice: &ClusterStore) -> Opened {
        match &choice.0 {
            Choice::Custom(Cluster(store)) => Opened { store: store.clone(), server: None },
            Choice::Server(url) => {
                let server = Arc::new(ServerStore::new(StoreUrl::clone(url), self.clone()));
                Opened { store: server.clone(), server: Some(server) }
            }
        }
    }
}

impl Dialler for InstanceDialler {
    fn range(&self) -> Range {
        let config = self.network.config();
        if self.network.link_state().is_offline() {
            Range::Offline
        } else if config.reach.proxy.is_some() || config.bridges.are_in_use() {
            Range::PrivateNetwork
        } else {
            Range::Internet
        }
    }

    fn tcp(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Connection>> {
        let config = self.network.config();
        if tearless_dir::is_internal(address.ip()) {
            return config.host.transport.connect(address);
        }
        // Whoever binds links to an address, such as a VPN's, wants nothing to leave by another.
        async move { config.host.transport_from(config.reach.outbound)?.dial(address).await }
            .boxed()
    }

    fn onion<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Connection>> {
        async move {
            let stream = self.client.connect(host, port, self.isolation).await;
            Ok(Box::new(stream.map_err(io::Error::other)?) as Connection)
        }
        .boxed()
    }
}
