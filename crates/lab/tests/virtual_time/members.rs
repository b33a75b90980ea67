//! The members of a small cluster, and a store that fails them or turns against them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tearless_channel::Role;
use tearless_channel::events::{CircuitStatus, EventKind, ServiceStep};
use tearless_client::Spending;
use tearless_client::wallet::Storage;
use tearless_cluster::MemoryStore;
use tearless_host::lock;
use tearless_proto::onion::{Blinded, ClientKey, Descriptor};
use tearless_service::{
    Added, Backend, Cluster, ClusterStatus, Config, Earning, Exchanged, MemberHealth, PassConfig,
    Store, StoreFailure, StoreName,
};
use tokio::time::{sleep, timeout};

use crate::machine::{Machine, seen};
use crate::world::{ECHO, TYPICAL, UNPADDED, Visitor, World, round_trip};

const SECOND: Duration = Duration::from_secs(1);

async fn join(world: &mut World, store: Arc<dyn Store>, adjust: impl Fn(&mut Config)) -> Machine {
    let machine = Machine::start(world, |config| {
        config.directory = None;
        config.cluster = Some(Cluster(store));
        adjust(config);
    });
    machine.await
}

fn status(machine: &Machine) -> ClusterStatus {
    machine.service.status().cluster.unwrap()
}

fn health(machine: &Machine) -> Vec<MemberHealth> {
    status(machine).members.iter().map(|member| member.health).collect()
}

fn publishes(machine: &Machine) -> bool {
    status(machine).members.iter().any(|member| member.is_self && member.is_publisher)
}

/// The last descriptor that `machine` signed.
fn descriptor(machine: &Machine) -> Descriptor {
    let period = machine.network.directory().usable_view().unwrap().time_period();
    let blinded = Blinded::new(machine.service.address(), period).unwrap();
    let text = machine.service.descriptor().unwrap();
    Descriptor::decode(&text, &blinded, machine.network.now()).unwrap().0
}

async fn until(what: &str, holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            sleep(SECOND).await;
        }
    };
    timeout(120 * SECOND, wait).await.expect(what);
}

/// Waits until each machine sees all of them serving, and every directory filled.
async fn settle(machines: &[Machine]) {
    let is_settled = |machine: &Machine| {
        let directories = machine.service.status().directories;
        health(machine) == vec![MemberHealth::Serving; machines.len()]
            && directories.iter().all(|count| count.have == count.want)
    };
    until("the cluster settles", || machines.iter().all(is_settled)).await;
    sleep(20 * SECOND).await;
}

async fn visit(visitor: &Visitor, machine: &Machine) {
    round_trip(&mut visitor.connect(&machine.address(), ECHO).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn passes_and_the_upgrade_work_at_any_member_and_visits_outlast_the_store() {
    let mut world = World::typical(12, &UNPADDED).await;
    let store = MemoryStore::default();
    let passes = PassConfig { price: 0, per_hour: 30, ..PassConfig::new(Earning::Work) };
    let with_passes = |config: &mut Config| config.passes = Some(passes.clone());
    let machines = [
        join(&mut world, store.connect(), with_passes).await,
        join(&mut world, store.connect(), with_passes).await,
    ];
    settle(&machines).await;
    assert_eq!(machines.iter().filter(|it| publishes(it)).count(), 1);
    let publisher = || machines.iter().find(|it| publishes(it)).unwrap();
    let first = descriptor(publisher());
    assert!(first.offer.upgrades() && first.kem_key.is_none());

    let mut client = tearless_client::Config::default();
    client.passes.spending = Spending::Always;
    client.passes.storage = Storage::Disk;
    let visitor = world.visitor_with(TYPICAL, client).await;
    let _earning = visitor.connect(&machines[0].address(), ECHO).await.unwrap();
    let issued = |machine: &Machine| machine.service.status().passes_issued;
    until("passes are issued", || machines.iter().any(|it| issued(it) > 0)).await;
    assert!(visitor.client.circuits()[0].describe().ends_with("ML-KEM/CGO-256"));
    sleep(40 * SECOND).await;
    let other = machines.iter().find(|it| issued(it) == 0).unwrap();
    let by_pass = |machine: &Machine| {
        let lane = machine.service.status().requests.pass;
        lane.launched - lane.failed
    };
    let adds = store.adds();
    for _ in 0..100 {
        if by_pass(other) == 0 {
            visit(&visitor, other).await;
        }
    }
    assert!(by_pass(other) > 0);
    let spent = || machines.iter().map(by_pass).sum::<u64>();
    assert_eq!(store.adds() - adds, spent());

    // The hour's passes are gone, at the member that issued none too.
    for _ in 0..4 {
        let late = world.visitor(TYPICAL).await;
        let _asking = late.connect(&other.address(), ECHO).await.unwrap();
        sleep(40 * SECOND).await;
    }
    assert_eq!(machines.iter().map(issued).sum::<u64>(), 30);

    let before = spent();
    store.set_down(true);
    until("each publishes", || machines.iter().all(publishes)).await;
    visit(&visitor, other).await;
    sleep(35 * 60 * SECOND).await;
    let repairs = machines.iter().map(|it| it.service.status().descriptor_repairs).sum::<u64>();
    assert!(repairs <= 3, "members that cannot see each other overwrote {repairs} descriptors");
    visit(&world.visitor(TYPICAL).await, other).await;
    assert_eq!(spent(), before);

    store.restart(Default::default());
    settle(&machines).await;
    assert_eq!(machines.iter().filter(|it| publishes(it)).count(), 1);
    assert!(machines.iter().all(|machine| status(machine).store_losses == 1));
    let [old, new] = [first.defences, descriptor(publisher()).defences];
    assert_ne!(old.pow.unwrap().seed, new.pow.unwrap().seed);
    assert!(!new.pass_keys.is_empty() && old.pass_keys != new.pass_keys);
    visit(&visitor, other).await;
    assert_eq!(spent(), before);
}

#[tokio::test(start_paused = true)]
async fn a_private_cluster_leaves_out_a_member_with_other_clients_or_a_dead_backend() {
    let mut world = World::typical(12, &UNPADDED).await;
    let store = MemoryStore::default();
    let keys = [(); 2].map(|()| ClientKey::generate(&mut rand::rng()));
    let both: Vec<_> = keys.iter().map(ClientKey::public).collect();
    let private = |config: &mut Config| config.authorized_clients = Some(both.clone());
    let mut machines = vec![join(&mut world, store.connect(), private).await];
    settle(&machines).await;
    machines.push(join(&mut world, store.connect(), private).await);
    settle(&machines).await;
    let [senior, junior] = &machines[..] else { unreachable!() };
    let mut visits_at = async |key: &ClientKey, machine: &Machine| {
        let visitor = world.visitor(TYPICAL).await;
        assert_eq!(visitor.connect(&machine.address(), ECHO).await.err(), Some(0xf4));
        visitor.client.set_key(machine.service.address(), Some(key.clone()));
        let launched = || machine.service.status().requests.work.launched;
        let before = launched();
        for _ in 0..8 {
            visit(&visitor, machine).await;
        }
        launched() - before
    };

    // The publisher still lists a client who must not learn of the junior's new points.
    let one = Some(vec![both[0]]);
    junior
        .service
        .reconfigure(Config { authorized_clients: one, ..junior.config.clone() })
        .unwrap();
    let mismatched = [MemberHealth::Serving, MemberHealth::Mismatched];
    until("the difference shows", || health(senior) == mismatched).await;
    sleep(20 * SECOND).await;
    assert_eq!(visits_at(&keys[1], junior).await, 0);
    junior.service.reconfigure(junior.config.clone()).unwrap();
    settle(&machines).await;

    let ports = vec![(ECHO, Backend::Tcp(([127, 0, 0, 1], 9).into()))];
    senior.service.reconfigure(Config { ports, ..senior.config.clone() }).unwrap();
    until("the lease moves", || publishes(junior) && !publishes(senior)).await;
    assert_eq!(health(junior), [MemberHealth::BackendDown, MemberHealth::Serving]);
    sleep(20 * SECOND).await;
    assert_eq!(visits_at(&keys[0], senior).await, 0);
    senior.service.reconfigure(senior.config.clone()).unwrap();
    settle(&machines).await;

    // A machine that was given no clients must not open the site, even once it is alone.
    let public = join(&mut world, store.connect(), |_| {}).await;
    until("it is left out", || health(&public).last() == Some(&MemberHealth::Mismatched)).await;
    machines.drain(..).for_each(|machine| machine.network.set_offline(true));
    until("it is alone", || health(&public).len() == 1).await;
    sleep(60 * SECOND).await;
    assert_eq!(public.service.descriptor(), None);
}

/// Someone in charge of the store, who keeps all that is written to it.
struct Intruder {
    store: Arc<dyn Store>,
    recording: Arc<Mutex<Vec<Vec<u8>>>>,
    /// If this is set, each reading gets an old record, a changed one, and junk.
    is_writing: bool,
}

impl Store for Intruder {
    fn exchange(
        &self,
        table: StoreName,
        member: [u8; 8],
        record: Vec<u8>,
        lifetime: Duration,
    ) -> BoxFuture<'_, Result<Exchanged, StoreFailure>> {
        async move {
            let mut answer = self.store.exchange(table, member, record.clone(), lifetime).await?;
            let mut recording = lock(&self.recording);
            if self.is_writing {
                let old = recording.remove(0);
                let mut changed = old.clone();
                changed[rand::random_range(0..old.len())] ^= 1;
                answer.records.extend([old, changed, vec![1; 2000], Vec::new()]);
            }
            recording.push(record);
            Ok(answer)
        }
        .boxed()
    }

    fn add(
        &self,
        table: StoreName,
        set: StoreName,
        item: [u8; 8],
        create: Option<Duration>,
    ) -> BoxFuture<'_, Result<Added, StoreFailure>> {
        self.store.add(table, set, item, create)
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_of_the_store_learns_nothing_and_a_writer_lists_no_point_of_its_choice() {
    let mut world = World::typical(12, &UNPADDED).await;
    let store = MemoryStore::default();
    let recording = Arc::<Mutex<Vec<Vec<u8>>>>::default();
    let intruder = |is_writing: bool| {
        let recording = recording.clone();
        Arc::new(Intruder { store: store.connect(), recording, is_writing })
    };
    let dead = [join(&mut world, intruder(false), |_| {}).await];
    settle(&dead).await;
    sleep(120 * SECOND).await;
    let old = descriptor(&dead[0]);
    let address = dead[0].service.address();
    let mut secrets = vec![address.as_ref().to_vec(), dead[0].address().into_bytes()];
    secrets.extend([vec![64; 16], old.defences.pow.unwrap().seed.0.to_vec()]);
    secrets.push(dead[0].ip.to_string().into_bytes());
    for point in &old.introduction_points {
        secrets.extend([&point.auth_key[..], &point.specifiers.identity().rsa].map(Vec::from));
    }
    let names =
        store.snapshot().records().map(|it| [&it.0[..], &it.1].concat()).collect::<Vec<_>>();
    let seen = [names, lock(&recording).clone()].concat().concat();
    assert!(seen.len() > 60_000);
    assert!(secrets.iter().all(|secret| seen.windows(secret.len()).all(|it| it != secret)));

    // The dead machine's records are played in their order, to one that has never heard them.
    dead[0].network.set_offline(true);
    drop(dead);
    let living = [join(&mut world, intruder(true), |_| {}).await];
    until("it publishes", || living[0].service.descriptor().is_some()).await;
    settle(&living).await;
    let new = descriptor(&living[0]);
    assert!(new.introduction_points.iter().all(|point| !old.introduction_points.contains(point)));
    assert_ne!(new.defences.pow.unwrap().seed, old.defences.pow.unwrap().seed);
    assert!(publishes(&living[0]) && health(&living[0]).len() == 1);
    visit(&world.visitor(TYPICAL).await, &living[0]).await;
}

/// To hide a member's records is the one way in which the store can cause circuits.
#[tokio::test(start_paused = true)]
async fn a_member_that_the_store_keeps_hiding_loses_each_circuit_once_and_nobody_dials_anew() {
    let mut world = World::typical(12, &UNPADDED).await;
    let store = MemoryStore::default();
    let mut machines = vec![join(&mut world, store.connect(), |_| {}).await];
    settle(&machines).await;
    let connection = store.connect();
    machines.push(join(&mut world, connection.clone(), |_| {}).await);
    settle(&machines).await;
    let [publisher, hidden] = &machines[..] else { unreachable!() };
    let relays = || {
        let last_hops = hidden.introductions().into_iter().filter_map(|mut path| path.pop());
        let mut relays: Vec<_> = last_hops.map(|relay| relay.identity().rsa).collect();
        relays.sort_unstable();
        relays
    };
    let before = relays();
    let mut guards = publisher.guards().await;
    guards.extend(publisher.take_dials());
    let mut events = hidden.network.events().subscribe();
    let mut losses = Vec::new();
    for round in 0..3 {
        if round == 2 {
            assert_eq!(relays(), before);
            // Points with new names give the store no new chance.
            hidden
                .service
                .reconfigure(Config { introduction_points: 5, ..hidden.config.clone() })
                .unwrap();
            sleep(20 * SECOND).await;
            assert!(relays().len() > before.len());
        }
        let mut lost = 0;
        for second in 0..60 {
            connection.set_cut_off(second < 30);
            sleep(SECOND).await;
            let is_loss = |it| matches!(it, EventKind::Service(_, ServiceStep::IntroductionLost));
            lost += seen(&mut events, |event| is_loss(event).then_some(())).len();
        }
        losses.push(lost);
    }
    assert_eq!(losses, [before.len(), 0, 0]);
    assert!(publisher.take_dials().iter().all(|address| guards.contains(address)));
    settle(&machines).await;
}

#[tokio::test(start_paused = true)]
async fn a_relay_that_a_silent_member_has_named_is_not_reached_straight_from_a_vanguard() {
    let mut world = World::typical(24, &UNPADDED).await;
    let store = MemoryStore::default();
    let publisher = join(&mut world, store.connect(), |_| {}).await;
    let mut config = tearless_circuits::Config::clone(&publisher.network.config());
    config.full_vanguards = true;
    publisher.network.reconfigure(config);
    let mut machines = vec![publisher];
    settle(&machines).await;
    let connection = store.connect();
    machines.push(join(&mut world, connection.clone(), |_| {}).await);
    settle(&machines).await;
    let points = machines[1].introductions().len();
    let mut events = machines[0].network.events().subscribe();
    connection.set_cut_off(true);
    let mut lengths = Vec::new();
    for _ in 0..40 {
        sleep(SECOND).await;
        lengths.extend(seen(&mut events, |event| {
            let EventKind::Circuit(circuit) = event else { return None };
            let may_close = [Role::ServiceIntroduction, Role::ServiceRendezvous];
            let is_built = matches!(circuit.status, CircuitStatus::Built);
            (is_built && may_close.contains(&circuit.role)).then_some(circuit.path.len())
        }));
    }
    // A guard, two vanguards, a random relay, and the one that was named.
    assert!(lengths.len() >= points && lengths.iter().all(|&hops| hops >= 5), "{lengths:?}");
}
