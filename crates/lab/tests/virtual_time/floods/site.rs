//! The service that is flooded, its link, and visitors who run Tearless.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tearless_channel::Role;
use tearless_circuits::{Network, PostQuantum};
use tearless_client::Spending;
use tearless_client::wallet::Storage;
use tearless_host::{Bandwidth, Throttle};
use tearless_lab::embedded::Settings;
use tearless_proto::{RelayIdentity, Target};
use tearless_relay::IntroductionPoints;
use tearless_service::{Config, Count, Earning, PassConfig, Service};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::world::{ECHO, Visitor, World, backends};

/// Enough for every introduction point that a service may open.
const RELAYS: u8 = 16;
const PUBLISHING: Duration = Duration::from_secs(15);

/// What all of the service's connections together can carry.
#[derive(Clone, Copy, Default)]
pub struct Link {
    pub up_kbit: Option<u64>,
    pub down_kbit: Option<u64>,
}

pub struct Site {
    pub world: World,
    pub service: Service,
    /// The client through which a flood follows the descriptor.
    pub observer: Visitor,
    /// Each relay, with its introduction points.
    pub relays: Vec<(Target, IntroductionPoints)>,
    pub network: Network,
    config: Config,
    host_address: IpAddr,
    /// The downlink, with its bytes a second.
    downlink: Option<(Arc<Throttle>, u64)>,
    tasks: JoinSet<()>,
}

impl Site {
    /// A published service with the default settings, and passes for nothing.
    pub async fn start(delay: Duration, link: Link, adjust: impl FnOnce(&mut Config)) -> Self {
        // Stock relays have no post-quantum upgrade, which would triple a circuit's cells.
        let as_stock = |relay: &mut Settings| relay.network.post_quantum = PostQuantum::Off;
        let mut world = World::public_with(RELAYS, delay, &[], as_stock).await;
        let nodes = world.embedded.relays().iter();
        let relays = nodes.map(|node| (node.target.clone(), node.introductions.clone())).collect();
        let observer = world.visitor(world.wire).await;

        let host = world.new_host(world.wire);
        let host_address = world.latest_address();
        let bottleneck = |kbit: u64| {
            let rate = kbit * 125;
            (Arc::new(Throttle::new(Bandwidth { rate, burst: 1500 })), rate)
        };
        let [uplink, downlink] = [link.up_kbit, link.down_kbit].map(|kbit| kbit.map(bottleneck));
        let throttles = [uplink, downlink.clone()].map(|link| link.map(|link| link.0));
        world.memory.share_link(host_address, throttles);

        let directory = host.data_directory.join("service");
        std::fs::create_dir(&directory).unwrap();
        let mut config = Config::new(directory, backends(&host.host).await);
        config.passes = Some(PassConfig { price: 0, ..PassConfig::new(Earning::Work) });
        adjust(&mut config);
        let (network, service, tasks) = boot(host, &config).await;
        Self { world, service, observer, relays, network, config, host_address, downlink, tasks }
    }

    pub async fn restart(mut self) -> Self {
        self.network.set_offline(true);
        self.tasks.shutdown().await;
        drop(self.service);
        let (network, service, tasks) =
            boot(self.network.config().as_ref().clone(), &self.config).await;
        Self { network, service, tasks, ..self }
    }

    pub async fn move_to_a_fast_link(self) -> Self {
        self.world.memory.share_link(self.host_address, [None, None]);
        self.network.save_for_exit();
        self.restart().await
    }

    /// Applies the first settings with one change.
    pub fn reload(&self, change: impl FnOnce(&mut Config)) {
        let mut config = self.config.clone();
        change(&mut config);
        self.service.reconfigure(config).unwrap();
    }

    pub async fn stall_downlink(&self, time: Duration) {
        let (throttle, rate) = self.downlink.as_ref().unwrap();
        throttle.take((rate * time.as_secs()) as usize).await;
    }

    /// Clients that have each earned a batch of passes, and spend one on every visit.
    pub async fn pass_holders(&mut self, count: usize) -> Vec<Visitor> {
        let mut holders = Vec::new();
        for _ in 0..count {
            let holder = self.client(Spending::Always).await;
            let issued = self.service.status().passes_issued;
            let _open = holder.connect(&self.address(), ECHO).await.unwrap();
            let earning = async {
                while self.service.status().passes_issued == issued {
                    sleep(Duration::from_secs(1)).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(120), earning).await.unwrap();
            holders.push(holder);
        }
        holders
    }

    /// A client without passes that has been here before.
    pub async fn worker(&mut self) -> Visitor {
        let worker = self.client(Spending::Never).await;
        self.visit(&worker).await.unwrap();
        worker
    }

    async fn client(&mut self, spending: Spending) -> Visitor {
        let mut config = tearless_client::Config::default();
        config.passes.spending = spending;
        config.passes.storage = Storage::Kept(vec![self.service.address()]);
        self.world.visitor_with(self.world.wire, config).await
    }

    /// One request and its reply, on a new circuit.
    pub async fn visit(&self, visitor: &Visitor) -> Option<()> {
        let mut stream = visitor.connect(&self.address(), ECHO).await.ok()?;
        stream.write_u8(1).await.ok()?;
        stream.read_u8().await.ok().map(drop)
    }

    pub fn address(&self) -> String {
        safelog::DisplayRedacted::display_unredacted(&self.service.address()).to_string()
    }

    /// The relays of each introduction circuit.
    pub fn introduction_paths(&self) -> HashSet<Vec<RelayIdentity>> {
        let circuits = self.network.circuits().into_iter().map(|(_, circuit)| circuit);
        let of_points = circuits.filter(|circuit| circuit.role() == Role::ServiceIntroduction);
        of_points.map(|it| it.path().iter().map(|hop| *hop.identity()).collect()).collect()
    }

    pub fn assert_unpunished(&self) {
        assert!(!self.world.embedded.has_banned(self.host_address));
    }
}

async fn boot(host: tearless_circuits::Config, config: &Config) -> (Network, Service, JoinSet<()>) {
    let network = Network::new(host).unwrap();
    let service = Service::open(config.clone(), network.clone()).unwrap();
    let mut tasks = JoinSet::new();
    tasks.spawn(network.clone().run());
    tasks.spawn(service.clone().run());
    sleep(PUBLISHING).await;
    // On the narrowest uplink, the descriptors alone can take longer than that.
    let is_everywhere = |count: &Count| count.have == count.want;
    let published = async {
        while !service.status().directories.iter().all(is_everywhere) {
            sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::time::timeout(8 * PUBLISHING, published).await.expect("the service has not published");
    (network, service, tasks)
}
