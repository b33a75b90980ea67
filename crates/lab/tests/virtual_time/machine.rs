//! A service on a machine of its own, which a test can restart and whose network it can spoil.

mod line;

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tearless_channel::Role;
use tearless_channel::events::{Event, EventKind};
use tearless_circuits::Network;
use tearless_dir::Purpose;
use tearless_host::{Clock, lock};
use tearless_proto::Target;
use tearless_service::Service;
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::world::{ECHO, TYPICAL, Visitor, World, backends, round_trip};
pub use line::Trouble;
use line::{Dials, Line};

pub struct Machine {
    pub trouble: watch::Sender<Trouble>,
    pub network: Network,
    pub service: Service,
    pub config: tearless_service::Config,
    /// Where guards see it.
    pub ip: IpAddr,
    dials: Dials,
    tasks: JoinSet<()>,
}

/// Puts `config`'s host behind a line that can be spoilt.
pub fn spoilable(config: &mut tearless_circuits::Config) -> watch::Sender<Trouble> {
    behind_a_line(config, [0, 0, 0, 0].into(), Dials::default())
}

fn behind_a_line(
    config: &mut tearless_circuits::Config,
    address: IpAddr,
    dials: Dials,
) -> watch::Sender<Trouble> {
    let base = config.host.transport.clone();
    let trouble = watch::Sender::default();
    let flows = Default::default();
    config.host.transport =
        Arc::new(Line { base, trouble: trouble.subscribe(), address, dials, flows });
    trouble
}

impl Machine {
    /// One that has had time to publish. It asks for no work, which visitors to a silent service
    /// would do ever more of, in real time.
    pub async fn published(world: &mut World) -> Self {
        let machine = Self::start(world, |config| config.proof_of_work = None).await;
        sleep(Duration::from_secs(10)).await;
        machine
    }

    pub async fn start(
        world: &mut World,
        adjust: impl FnOnce(&mut tearless_service::Config),
    ) -> Self {
        let mut network = world.new_host(TYPICAL);
        network.host.clock = Clock::virtual_from(network.host.clock.now());
        let ports = backends(&network.host).await;
        let directory = &network.data_directory;
        let mut config = tearless_service::Config::new(directory.join("service"), ports);
        std::fs::create_dir(directory.join("service")).unwrap();
        adjust(&mut config);
        let ip = world.latest_address();
        let dials = Dials::default();
        Self::boot(behind_a_line(&mut network, ip, dials.clone()), ip, dials, network, config)
    }

    fn boot(
        trouble: watch::Sender<Trouble>,
        ip: IpAddr,
        dials: Dials,
        network: tearless_circuits::Config,
        config: tearless_service::Config,
    ) -> Self {
        let network = Network::new(network).unwrap();
        let mut tasks = JoinSet::new();
        let service = match config.directory {
            Some(_) => Service::open(config.clone(), network.clone()),
            None => Service::ephemeral(&[64; 64], config.clone(), network.clone()),
        };
        let service = service.unwrap();
        tasks.spawn(network.clone().run());
        tasks.spawn(service.clone().run());
        Self { trouble, network, service, config, ip, dials, tasks }
    }

    /// Starts a machine that has had no time to run again, with other settings for its network.
    pub async fn with_network(
        mut self,
        adjust: impl FnOnce(&mut tearless_circuits::Config),
    ) -> Self {
        self.tasks.shutdown().await;
        drop(self.service);
        let mut network = self.network.config().as_ref().clone();
        adjust(&mut network);
        Self::boot(self.trouble, self.ip, self.dials, network, self.config)
    }

    /// Stops the service, and starts it again after `meanwhile`.
    pub async fn restart(self, meanwhile: impl Future) -> Self {
        self.network.save_for_exit();
        self.crash(meanwhile).await
    }

    /// The same, but the service is given no time to save anything.
    pub async fn crash(mut self, meanwhile: impl Future) -> Self {
        self.tasks.shutdown().await;
        self.network.set_offline(true);
        drop(self.service);
        meanwhile.await;
        Self::boot(
            self.trouble,
            self.ip,
            self.dials,
            self.network.config().as_ref().clone(),
            self.config,
        )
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

    /// The first hops that it has dialled since this was last asked.
    pub fn take_dials(&self) -> Vec<SocketAddr> {
        std::mem::take(&mut *lock(&self.dials))
    }

    /// The guards that new circuits go through.
    pub async fn guards(&self) -> HashSet<SocketAddr> {
        let mut guards = HashSet::new();
        for _ in 0..24 {
            let circuit = self.network.circuit(Purpose::Rendezvous).await;
            guards.extend(circuit.map(|circuit| circuit.path()[0].specifiers.addresses()[0]));
        }
        guards
    }

    /// Has it ask its guards for circuits as ten visitors a second would, until the result is
    /// dropped. That is all that a guard sees of them, at a fraction of their cost.
    pub fn keep_busy(&self) -> JoinSet<()> {
        let ask = |network: Network| async move {
            loop {
                let circuit = network.circuit(Purpose::Rendezvous);
                drop(tokio::join!(circuit, sleep(Duration::from_millis(400))));
            }
        };
        (0..4).map(|_| ask(self.network.clone())).collect()
    }

    /// How long it is until a new client gets a reply, if one starts every second.
    pub async fn time_to_serve(
        &self,
        mut new_host: impl FnMut() -> tearless_circuits::Config,
    ) -> Duration {
        let began = Instant::now();
        let mut visits = JoinSet::new();
        while began.elapsed() < Duration::from_secs(120) {
            let visitor = Visitor::start(new_host(), Default::default());
            let address = self.address();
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
    pick: impl FnMut(EventKind) -> Option<T>,
) -> Vec<T> {
    let next = || match events.try_recv() {
        Err(broadcast::error::TryRecvError::Lagged(_)) => panic!("events were missed"),
        outcome => outcome.ok().map(|event| event.kind),
    };
    std::iter::from_fn(next).filter_map(pick).collect()
}
