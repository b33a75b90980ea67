//! A service on a machine of its own, which a test can restart and whose network it can spoil.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tearless_channel::Role;
use tearless_channel::events::{Event, Kind};
use tearless_circuits::Network;
use tearless_host::{Clock, Connection, Incoming, Transport};
use tearless_proto::Target;
use tearless_service::Service;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex, split};
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::world::{ECHO, TYPICAL, Visitor, World, backends, round_trip};

/// What is wrong with a machine's network.
#[derive(Clone, Debug, Default)]
pub struct Trouble {
    /// Links are cut, and dialling fails at once.
    pub unplugged: bool,
    /// Packets vanish. As with TCP, what was sent arrives some time after that ends.
    pub lossy: bool,
    /// The same, for these peers alone.
    pub silent: HashSet<SocketAddr>,
    /// These peers take packets but do not answer, until that ends.
    pub hung: HashSet<SocketAddr>,
    /// Links from before this last rose are silent for good, as when a router has forgotten them.
    pub era: u32,
}

pub struct Machine {
    pub trouble: watch::Sender<Trouble>,
    pub network: Network,
    pub service: Service,
    pub config: tearless_service::Config,
    tasks: JoinSet<()>,
}

/// Puts `config`'s host behind a line that can be spoilt.
pub fn spoilable(config: &mut tearless_circuits::Config) -> watch::Sender<Trouble> {
    let trouble = watch::Sender::default();
    let line = Line { base: config.host.transport.clone(), trouble: trouble.subscribe() };
    config.host.transport = Arc::new(line);
    trouble
}

impl Machine {
    /// One that has had time to publish.
    pub async fn published(world: &mut World) -> Self {
        let machine = Self::start(world, |_| {}).await;
        sleep(Duration::from_secs(10)).await;
        machine
    }

    pub async fn start(
        world: &mut World,
        adjust: impl FnOnce(&mut tearless_service::Config),
    ) -> Self {
        let mut network = world.new_host(TYPICAL);
        network.host.clock = Clock::virtual_from(network.host.clock.now());
        let (ports, directory) = (backends(&network.host).await, &network.data_directory);
        let mut config = tearless_service::Config::new(directory.join("service"), ports);
        std::fs::create_dir(directory.join("service")).unwrap();
        adjust(&mut config);
        Self::boot(spoilable(&mut network), network, config)
    }

    fn boot(
        trouble: watch::Sender<Trouble>,
        network: tearless_circuits::Config,
        config: tearless_service::Config,
    ) -> Self {
        let (network, mut tasks) = (Network::new(network).unwrap(), JoinSet::new());
        let service = match config.directory {
            Some(_) => Service::open(config.clone(), network.clone()),
            None => Service::ephemeral(&[64; 64], config.clone(), network.clone()),
        };
        let service = service.unwrap();
        tasks.spawn(network.clone().run());
        tasks.spawn(service.clone().run());
        Self { trouble, network, service, config, tasks }
    }

    /// Stops the service, and starts it again after `meanwhile`.
    pub async fn restart(mut self, meanwhile: impl Future) -> Self {
        self.network.set_offline(true);
        self.tasks.shutdown().await;
        drop(self.service);
        meanwhile.await;
        Self::boot(self.trouble, self.network.config().clone(), self.config)
    }

    pub fn address(&self) -> String {
        safelog::DisplayRedacted::display_unredacted(&self.service.address()).to_string()
    }

    pub fn clock(&self) -> Clock {
        self.network.config().host.clock
    }

    /// The path of each introduction circuit.
    pub fn introductions(&self) -> Vec<Vec<Target>> {
        let circuits = self.network.circuits().into_iter().map(|entry| entry.1);
        let of_points = circuits.filter(|circuit| circuit.role() == Role::ServiceIntroduction);
        of_points.map(|circuit| circuit.path().to_vec()).collect()
    }

    /// How long it is until a new client gets a reply, if one starts every second.
    pub async fn time_to_serve(
        &self,
        mut new_host: impl FnMut() -> tearless_circuits::Config,
    ) -> Duration {
        let (began, mut visits) = (Instant::now(), JoinSet::new());
        while began.elapsed() < Duration::from_secs(120) {
            let (visitor, address) =
                (Visitor::start(new_host(), Default::default()), self.address());
            visits.spawn(async move {
                let _leaving = Leaving(visitor.network.clone());
                let Ok(mut stream) = visitor.connect(&address, ECHO).await else {
                    return std::future::pending().await;
                };
                round_trip(&mut stream).await;
            });
            if let Ok(Some(Ok(()))) = timeout(Duration::from_secs(1), visits.join_next()).await {
                break;
            }
        }
        began.elapsed()
    }
}

/// Closes a client's links, which would otherwise be padded for an hour.
pub struct Leaving(pub Network);

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.set_offline(true);
    }
}

/// What `pick` makes of the events so far.
pub fn seen<T>(
    events: &mut broadcast::Receiver<Event>,
    pick: impl FnMut(Kind) -> Option<T>,
) -> Vec<T> {
    let next = || match events.try_recv() {
        Err(broadcast::error::TryRecvError::Lagged(_)) => panic!("events were missed"),
        outcome => outcome.ok().map(|event| event.kind),
    };
    std::iter::from_fn(next).filter_map(pick).collect()
}

#[derive(Debug)]
struct Line {
    base: Arc<dyn Transport>,
    trouble: watch::Receiver<Trouble>,
}

#[derive(Clone)]
struct Path {
    trouble: watch::Receiver<Trouble>,
    peer: SocketAddr,
    era: u32,
}

impl Path {
    /// Returns once a packet gets through. TCP sends it again after pauses that double.
    async fn deliver(&self, mut pause: Duration) {
        let is_lost = |now: &Trouble| now.lossy || now.silent.contains(&self.peer);
        while { is_lost(&self.trouble.borrow()) } || self.trouble.borrow().era != self.era {
            sleep(pause).await;
            pause *= 2;
        }
    }

    async fn carry(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut buffer = vec![0; 4096];
        loop {
            let len = from.read(&mut buffer).await?;
            // Linux gives up after the minute that links ask for.
            let delivery = self.deliver(Duration::from_millis(250));
            timeout(Duration::from_secs(60), delivery).await?;
            drop(self.trouble.clone().wait_for(|now| !now.hung.contains(&self.peer)).await);
            if len == 0 {
                return Ok(());
            }
            to.write_all(&buffer[..len]).await?;
        }
    }
}

impl Transport for Line {
    fn dial(&self, peer: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        let (base, mut trouble) = (self.base.clone(), self.trouble.clone());
        let path = Path { era: trouble.borrow().era, trouble: trouble.clone(), peer };
        async move {
            path.deliver(Duration::from_secs(1)).await;
            if trouble.borrow().unplugged {
                return Err(ErrorKind::NetworkUnreachable.into());
            }
            let ((near, wire), far) = (duplex(4096), base.dial(peer).await?);
            let ((from_near, to_near), (from_far, to_far)) = (split(wire), split(far));
            tokio::spawn(async move {
                tokio::select! {
                    Ok(_) = trouble.wait_for(|now| now.unplugged) => {}
                    _ = path.carry(from_near, to_far) => {}
                    _ = path.carry(from_far, to_near) => {}
                }
            });
            Ok(Box::new(near) as Connection)
        }
        .boxed()
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        self.base.connect(address)
    }

    fn listen(&self, at: SocketAddr) -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>> {
        self.base.listen(at)
    }
}
