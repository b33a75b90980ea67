//! A network in memory, and the clients and services on it.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use futures::StreamExt;
use tearless_circuits::{Config, Network, PostQuantum};
use tearless_client::{Client, Isolation, Listener};
use tearless_host::{Clock, Connection, Host};
use tearless_lab::embedded::{Embedded, HostLink, Layout, Memory, NodeAddress, Settings};
use tearless_lab::public_rules;
use tearless_proto::Target;
use tearless_service::{Backend, Service};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::task::JoinSet;

pub const HOUR: Duration = Duration::from_secs(3600);
pub const TYPICAL: HostLink = HostLink { delay: Duration::from_millis(25), rate: None };
/// Parameters for long waits, in which padding would be a hundred thousand cells a link each day.
pub const UNPADDED: [(&str, i32); 2] = [("nf_ito_low", 0), ("nf_ito_high", 0)];
/// The service's ports: one sends back what it gets, and one sends without end.
pub const ECHO: u16 = 7;
pub const SOURCE: u16 = 19;

pub struct World {
    pub memory: Memory,
    pub embedded: Embedded,
    /// The setting of the visitors and services that are made from now on.
    pub post_quantum: PostQuantum,
    /// How the services that are made from now on are connected.
    pub wire: HostLink,
    directory: TempDir,
    hosts: u16,
}

/// A client. Dropping it ends its downloads of the directory.
pub struct Visitor {
    pub network: Network,
    pub client: Client,
    _tasks: JoinSet<()>,
}

pub fn relay_place(number: u8) -> NodeAddress {
    let address = SocketAddr::from(([127, 0, 1, number], 9001));
    NodeAddress { advertise: address, listen: address }
}

impl World {
    pub async fn start(relays: u8, params: &[(&str, i32)], adjust: impl Fn(&mut Settings)) -> Self {
        Self::start_with(relays, HostLink::default(), params, adjust).await
    }

    /// One whose relays reach each other over [`TYPICAL`] links.
    pub async fn typical(relays: u8, params: &[(&str, i32)]) -> Self {
        Self::start_with(relays, TYPICAL, params, |_| {}).await
    }

    /// One under the public network's rules, with a one-way `delay` between relays and from a
    /// service to its guards. Give visitors [`Self::wire`] too. Every host has its own address.
    pub async fn public(relays: u8, delay: Duration) -> Self {
        Self::public_with(relays, delay, &[], |_| {}).await
    }

    /// The same, with `params` added to the public ones or in their place.
    pub async fn public_with(
        relays: u8,
        delay: Duration,
        params: &[(&str, i32)],
        adjust: impl Fn(&mut Settings),
    ) -> Self {
        let wire = HostLink { delay, ..HostLink::default() };
        let params = [&public_rules::PARAMS, params].concat();
        Self { wire, ..Self::start_with(relays, wire, &params, adjust).await }
    }

    pub async fn start_with(
        relays: u8,
        wire: HostLink,
        params: &[(&str, i32)],
        adjust: impl Fn(&mut Settings),
    ) -> Self {
        // The guard file is synced often, which on a disk would be most of the time taken.
        let directory = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let memory = Memory::default();
        let layout = Layout {
            directory: directory.path().to_owned(),
            authority: relay_place(250),
            relays: (0..relays).map(relay_place).collect(),
            absent_relays: 0,
            vote_interval: HOUR,
            params: params.iter().map(|&(name, value)| (name.into(), value)).collect(),
        };
        let host = memory.host(layout.authority.listen.ip(), HostLink::default());
        let on_its_own_host = |settings: &mut Settings| {
            settings.network.host = memory.host(settings.relay.listen[0].ip(), wire);
            adjust(settings);
        };
        let embedded = Embedded::start_with(host, &layout, on_its_own_host).await.unwrap();
        Self {
            memory,
            embedded,
            post_quantum: PostQuantum::default(),
            wire: HostLink::default(),
            directory,
            hosts: 0,
        }
    }

    /// The right time.
    pub fn clock(&self) -> Clock {
        self.memory.host(relay_place(250).listen.ip(), TYPICAL).clock
    }

    /// Lets hours pass at no cost: the network's clock and `other` jump, and timers do not. That is
    /// also how a suspend looks from within.
    pub fn skip(&self, time: Duration, other: Clock) {
        [self.clock(), other].iter().for_each(|clock| clock.suspend(time));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn targets<const N: usize>(&mut self) -> [Target; N] {
        std::array::from_fn(|index| self.embedded.relays()[index].target.clone())
    }

    /// A bootstrapped client on a new host.
    pub async fn visitor(&mut self, wire: HostLink) -> Visitor {
        self.visitor_with(wire, tearless_client::Config::default()).await
    }

    pub async fn visitor_with(
        &mut self,
        wire: HostLink,
        config: tearless_client::Config,
    ) -> Visitor {
        let visitor = Visitor::start(self.new_host(wire), config);
        tokio::time::timeout(HOUR, visitor.network.directory().view()).await.unwrap();
        visitor
    }

    /// The settings for a client on a new host.
    pub fn new_host(&mut self, wire: HostLink) -> Config {
        self.hosts += 1;
        let directory = self.path(&format!("host{}", self.hosts));
        std::fs::create_dir(&directory).unwrap();
        let host = self.memory.host(self.latest_address(), wire);
        Config {
            host,
            post_quantum: self.post_quantum,
            ..Config::new(self.embedded.authorities().clone(), directory)
        }
    }

    /// The address of the host, visitor or service that was made last.
    pub fn latest_address(&self) -> IpAddr {
        let [high, low] = self.hosts.to_be_bytes();
        IpAddr::from([127, 2, high, low])
    }

    /// Hosts a service for as long as the test runs, and returns its address once it is published.
    pub async fn service(&mut self) -> String {
        self.service_with(|_| {}).await
    }

    pub async fn service_with(
        &mut self,
        adjust: impl FnOnce(&mut tearless_service::Config),
    ) -> String {
        let visitor = self.visitor(self.wire).await;
        let ports = backends(&visitor.network.config().host).await;
        let directory = self.path("service");
        std::fs::create_dir(&directory).unwrap();
        let mut config = tearless_service::Config::new(directory.clone(), ports);
        adjust(&mut config);
        let service = Service::open(config, visitor.network.clone()).unwrap();
        tokio::spawn(async move {
            let _visitor = visitor;
            service.run().await;
        });
        tokio::time::sleep(Duration::from_secs(30)).await;
        std::fs::read_to_string(directory.join("hostname")).unwrap().trim().to_owned()
    }
}

/// Starts the servers behind [`ECHO`] and [`SOURCE`], unless they are running. All hosts share them.
pub async fn backends(host: &Host) -> Vec<(u16, Backend)> {
    let mut ports = Vec::new();
    for port in [ECHO, SOURCE] {
        let address = SocketAddr::from(([127, 0, 0, 1], port));
        if let Ok((incoming, _)) = host.transport.listen(address).await {
            tokio::spawn(incoming.for_each(move |accepted| async move {
                tokio::spawn(serve(port, accepted.unwrap().0));
            }));
        }
        ports.push((port, Backend::Tcp(address)));
    }
    ports
}

async fn serve(port: u16, connection: Connection) -> std::io::Result<u64> {
    let (mut reader, mut writer) = tokio::io::split(connection);
    match port {
        ECHO => tokio::io::copy(&mut reader, &mut writer).await,
        _ => tokio::io::copy(&mut tokio::io::repeat(7), &mut writer).await,
    }
}

impl Visitor {
    /// One that has yet to bootstrap.
    pub fn start(network: Config, client: tearless_client::Config) -> Self {
        let network = Network::new(network).unwrap();
        let mut tasks = JoinSet::new();
        tasks.spawn(network.clone().run());
        Self { client: Client::new(network.clone(), client), network, _tasks: tasks }
    }

    /// A stream on a circuit of its own, or the SOCKS reply that refused it.
    pub async fn connect(&self, address: &str, port: u16) -> Result<DuplexStream, u8> {
        self.connect_as("nobody", address, port).await
    }

    /// The same, with this SOCKS username.
    pub async fn connect_as(
        &self,
        user: &str,
        address: &str,
        port: u16,
    ) -> Result<DuplexStream, u8> {
        let isolation = Isolation { group: rand::random(), ..Isolation::default() };
        self.connect_with(isolation, user, address, port).await
    }

    /// A stream that may share its circuit.
    pub async fn connect_with(
        &self,
        isolation: Isolation,
        user: &str,
        address: &str,
        port: u16,
    ) -> Result<DuplexStream, u8> {
        let (mut ours, theirs) = tokio::io::duplex(4096);
        let listener = Listener {
            isolation,
            extended_errors: true,
            names: false,
            addresses: None,
            ..Listener::default()
        };
        let client = self.client.clone();
        tokio::spawn(async move { client.serve(theirs, &listener, None).await });
        let request = [
            &[5, 1, 2, 1, user.len() as u8],
            user.as_bytes(),
            &[1, b'-', 5, 1, 0, 3, address.len() as u8],
            address.as_bytes(),
            &port.to_be_bytes(),
        ];
        ours.write_all(&request.concat()).await.unwrap();
        let mut replies = [0; 14];
        ours.read_exact(&mut replies).await.unwrap();
        if replies[5] == 0 { Ok(ours) } else { Err(replies[5]) }
    }
}

/// How long a byte takes to come back from [`ECHO`].
pub async fn round_trip(stream: &mut DuplexStream) -> Duration {
    let start = tokio::time::Instant::now();
    let byte = rand::random();
    stream.write_u8(byte).await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), byte);
    start.elapsed()
}

/// The bytes that arrive within `time`, and whether the stream lasted that long.
pub async fn download(stream: &mut DuplexStream, time: Duration) -> (usize, bool) {
    let mut total = 0;
    let mut buffer = [0; 4096];
    let read = async {
        while let len @ 1.. = stream.read(&mut buffer).await.unwrap() {
            total += len;
        }
    };
    let lasted = tokio::time::timeout(time, read).await.is_err();
    (total, lasted)
}
