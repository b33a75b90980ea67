//! Thirty machines behind one address. Each launches few circuits, so that a flood which is too much
//! for one costs little to simulate.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tearless_circuits::PostQuantum;
use tearless_lab::embedded::Settings;
use tearless_proto::Target;
use tearless_proto::onion::{Blinded, Descriptor};
use tearless_relay::IntroductionPoints;
use tearless_service::LaunchRate;
use tokio::time::{interval, sleep};

use super::flooder::{Aim, Requests};
use super::stock::{Fetched, StockClient};
use super::{SECOND, Visits};
use crate::fleet::Fleet;
use crate::world::{TYPICAL, Visitor, World};

const MACHINES: usize = 30;
const RELAYS: u8 = 32;
const LAUNCH_RATE: LaunchRate = LaunchRate { per_second: 2, burst: 4 };
const FLOOD_TIME: Duration = Duration::from_secs(45);

struct Site {
    fleet: Fleet,
    observer: Visitor,
    relays: Vec<(Target, IntroductionPoints)>,
    world: World,
}

impl Site {
    async fn start(machines: usize) -> Self {
        let as_stock = |relay: &mut Settings| relay.network.post_quantum = PostQuantum::Off;
        let mut world = World::public_with(RELAYS, TYPICAL.delay, &[], as_stock).await;
        let nodes = world.embedded.relays().iter();
        let relays = nodes.map(|node| (node.target.clone(), node.introductions.clone())).collect();
        let observer = world.visitor(world.wire).await;
        let fleet =
            Fleet::start(&mut world, machines, |config| config.proof_of_work = Some(LAUNCH_RATE));
        Self { fleet: fleet.await, observer, relays, world }
    }

    /// The descriptor at each directory that a visitor may ask.
    async fn descriptors(&self) -> Vec<Arc<Fetched>> {
        let network = &self.observer.network;
        let view = network.directory().view().await;
        let address = self.fleet.machines[0].service.address();
        let blinded = Blinded::new(address, view.time_period()).unwrap();
        let directories = view.directories_to_ask(blinded.id, &mut rand::rng());
        let fetches = directories.iter().map(|it| Fetched::from_directory(network, &blinded, it));
        join_all(fetches).await.into_iter().map(Option::unwrap).collect()
    }

    /// Sends `requests` without end, to each point of each descriptor in turn.
    async fn flood(&self, requests: Requests, per_second: f64) {
        let aims: Vec<_> = self.descriptors().await.into_iter().map(Aim::new).collect();
        let mut steps = interval(SECOND.div_f64(per_second));
        for number in 0.. {
            steps.tick().await;
            requests.send(&aims[number % aims.len()], &self.relays, number / aims.len());
        }
    }

    /// Whether every request of a flood is served as it comes, so that no visitor has to work.
    async fn absorbs(&self, per_second: f64) -> bool {
        let queued = || self.fleet.requests(|requests| requests.work.queued);
        let before = queued();
        let watch = async {
            for _ in 0..FLOOD_TIME.as_secs() {
                sleep(SECOND).await;
                if self.fleet.machines.iter().any(|it| it.service.status().suggested_effort > 0) {
                    return false;
                }
            }
            let sent = per_second * (FLOOD_TIME.as_secs_f64() - 3.0);
            assert!((queued() - before) as f64 >= sent, "the flood did not arrive");
            true
        };
        tokio::select! {
            is_absorbed = watch => is_absorbed,
            () = self.flood(Requests::Plain, per_second) => unreachable!("a flood has no end"),
        }
    }

    async fn stock_client(&mut self) -> StockClient {
        let visitor = self.world.visitor(self.world.wire).await;
        StockClient::new(visitor, self.fleet.machines[0].service.address())
    }
}

#[tokio::test(start_paused = true)]
async fn thirty_machines_share_the_visits_and_junk_never_reaches_their_store() {
    let mut site = Site::start(MACHINES).await;
    let stock = site.stock_client().await;
    let descriptors = site.descriptors().await;
    let visit = async |number: u32| {
        stock.visit(descriptors[number as usize % descriptors.len()].clone()).await
    };
    assert_eq!(Visits::make(750, 50 * SECOND, visit).await.percent_served(), 100);
    let launched = site.fleet.machines.iter().map(|it| it.service.status().requests.work.launched);
    let loads: Vec<u64> = launched.collect();
    let mean = loads.iter().sum::<u64>() as f64 / MACHINES as f64;
    println!("the mean load is {mean}, of {loads:?}");
    assert!(loads.iter().all(|&load| 0 < load && load as f64 <= 2.0 * mean), "{loads:?}");

    let fleet = &site.fleet;
    let operations = || [fleet.store.exchanges(), fleet.store.adds()];
    let before = operations();
    let _ = tokio::time::timeout(10 * SECOND, site.flood(Requests::BadProof, 300.0)).await;
    let [exchanges, additions] = [0, 1].map(|kind| operations()[kind] - before[kind]);
    let longest = fleet.store.snapshot().records().map(|(.., it)| it.len()).max().unwrap();
    println!("{exchanges} exchanges in 10 s, with records of up to {longest} bytes");
    assert!(fleet.requests(|requests| requests.work.forged) >= 2000);
    assert!(additions == 0 && exchanges <= 6 * MACHINES as u64, "{additions}, {exchanges}");
}

#[tokio::test(start_paused = true)]
#[ignore = "it takes minutes of CPU time"]
async fn thirty_machines_absorb_25_times_a_flood_that_is_too_much_for_one() {
    let too_much = 1.1 * f64::from(LAUNCH_RATE.per_second);
    let alone = Site::start(1).await;
    assert!(alone.absorbs(0.95 * f64::from(LAUNCH_RATE.per_second)).await);
    assert!(!alone.absorbs(too_much).await);
    drop(alone);
    assert!(Site::start(MACHINES).await.absorbs(25.0 * too_much).await);
}

#[tokio::test(start_paused = true)]
async fn a_flood_at_one_machine_raises_the_effort_and_shuts_nobody_out() {
    let mut site = Site::start(3).await;
    let stock = site.stock_client().await;
    let calm_descriptor = stock.fetch().await;
    let aim = Aim::new(calm_descriptor.clone());
    let flood = async {
        let mut steps = interval(SECOND / 50);
        loop {
            steps.tick().await;
            Requests::Plain.send(&aim, &site.relays, 0);
        }
    };
    let queued = || {
        let machines = site.fleet.machines.iter();
        machines.map(|it| it.service.status().requests.work.queued).collect::<Vec<_>>()
    };
    let visits = async {
        sleep(20 * SECOND).await;
        assert_eq!(queued().iter().filter(|&&count| count > 0).count(), 1);
        let fresh = stock.fetch().await;
        assert!(fresh.descriptor.defences.pow.unwrap().suggested_effort > 0);
        Visits::make(20, 20 * SECOND, async |_| stock.visit(fresh.clone()).await).await
    };
    let visits = tokio::select! {
        visits = visits => visits,
        never = flood => never,
    };
    assert_eq!(visits.percent_served(), 100);
}

/// The visitor shuns the other machines' points, as stock tor does for two minutes after they have
/// refused it. Silence would never make it fetch a descriptor.
#[tokio::test(start_paused = true)]
async fn a_stock_visitor_who_knows_only_the_points_of_a_silent_machine_is_served_by_another() {
    let mut site = Site::start(2).await;
    let stock = site.stock_client().await;
    let publisher = site.fleet.publisher().unwrap();
    let launched = || site.fleet.machines[publisher].service.status().requests.work.launched;
    let whole = stock.fetch().await;
    let with_only = |points| {
        let descriptor = Descriptor { introduction_points: points, ..whole.descriptor.clone() };
        Arc::new(Fetched { blinded: whole.blinded, descriptor })
    };
    let mut its_points = Vec::new();
    for point in &whole.descriptor.introduction_points {
        let before = launched();
        stock.visit(with_only(vec![point.clone()])).await.unwrap();
        its_points.extend((launched() > before).then(|| point.clone()));
    }
    assert!(!its_points.is_empty());

    site.fleet.connections[publisher].set_cut_off(true);
    site.fleet.machines[publisher].trouble.send_modify(|now| now.lossy = true);
    let visit = tokio::time::timeout(30 * SECOND, stock.visit(with_only(its_points)));
    assert_eq!(visit.await, Ok(Some(())));
}
