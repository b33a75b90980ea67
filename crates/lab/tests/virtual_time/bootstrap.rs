//! Whom a client asks for the directory, and what it keeps of it.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use tearless_dir::directory_server;
use tearless_host::{Connection, lock};
use tearless_lab::embedded::{Embedded, HostLink, Layout, Memory};
use tearless_proto::{RelayIdentity, Target};
use tokio::time::{Instant, sleep, timeout};

use crate::machine::Machine;
use crate::world::{HOUR, TYPICAL, UNPADDED, Visitor, World, relay_place};

/// Fallbacks that take connections and never say anything, and the connections that they hold.
async fn silent_fallbacks(world: &World, count: u8) -> (Vec<Target>, Arc<Mutex<Vec<Connection>>>) {
    let mut fallbacks = Vec::new();
    let connections = Arc::<Mutex<Vec<_>>>::default();
    for number in 100..100 + count {
        let address = relay_place(number).listen;
        let host = world.memory.host(address.ip(), TYPICAL);
        let (mut incoming, _) = host.transport.listen(address).await.unwrap();
        let held = connections.clone();
        tokio::spawn(async move {
            while let Some(Ok((connection, _))) = incoming.next().await {
                lock(&held).push(connection);
            }
        });
        let identity = RelayIdentity { rsa: [number; 20], ed25519: None };
        fallbacks.push(directory_server(&[address], identity));
    }
    (fallbacks, connections)
}

fn newcomer(world: &mut World, fallbacks: &[Target]) -> Visitor {
    let mut config = world.new_host(TYPICAL);
    config.authorities.fallbacks = fallbacks.to_vec();
    Visitor::start(config, Default::default())
}

#[tokio::test(start_paused = true)]
async fn two_silent_fallbacks_cost_a_first_bootstrap_two_seconds() {
    let mut world = World::public(5, TYPICAL.delay).await;
    let (mut fallbacks, connections) = silent_fallbacks(&world, 2).await;
    let [working] = world.targets();
    fallbacks.push(directory_server(working.specifiers.addresses(), *working.identity()));
    for _ in 0..20 {
        let began = Instant::now();
        newcomer(&mut world, &fallbacks).network.directory().view().await;
        assert!(began.elapsed() < Duration::from_secs(3), "{:?}", began.elapsed());
    }
    assert!(!lock(&connections).is_empty());
}

#[tokio::test(start_paused = true)]
async fn fallbacks_are_dialled_a_second_apart_and_three_at_most() {
    let mut world = World::public(5, TYPICAL.delay).await;
    let (fallbacks, connections) = silent_fallbacks(&world, 10).await;
    let client = newcomer(&mut world, &fallbacks);
    sleep(Duration::from_millis(500)).await;
    for dialled in [1, 2, 3, 3, 3] {
        assert_eq!(lock(&connections).len(), dialled);
        sleep(Duration::from_secs(1)).await;
    }
    let from_an_authority =
        timeout(Duration::from_secs(300), client.network.directory().view()).await;
    assert!(from_an_authority.is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_relays_that_send_the_first_microdescriptors_stay_our_guards() {
    let mut world = World::public(8, TYPICAL.delay).await;
    let authority = relay_place(250).listen;
    for _ in 0..3 {
        let machine = Machine::start(&mut world, |_| {}).await;
        machine.network.directory().view().await;
        let dials = machine.take_dials();
        let guards = machine.guards().await;
        let is_guard = |relay| guards.contains(relay);
        assert!(dials[0] == authority && dials[1..].iter().all(is_guard), "{dials:?} {guards:?}");
        assert!(dials.len() > 1 || is_guard(&authority));
        assert_eq!(guards.len(), 2);
    }
}

/// tor cannot find its guards without a consensus, so they never get its first request.
#[tokio::test(start_paused = true)]
async fn stored_guards_are_not_asked_for_a_first_consensus() {
    let mut world = World::public(8, TYPICAL.delay).await;
    let mut machine = Machine::start(&mut world, |_| {}).await;
    let guards = machine.guards().await;
    let consensus = machine.network.config().cache_directory.join("cached-microdesc-consensus");
    for _ in 0..4 {
        machine = machine.restart(async { std::fs::remove_file(&consensus).unwrap() }).await;
        machine.take_dials();
        assert_eq!(machine.guards().await, guards);
        assert_eq!(machine.take_dials()[0], relay_place(250).listen);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_has_guards_waits_for_them_however_slow_they_are() {
    let mut world = World::public_with(5, TYPICAL.delay, &UNPADDED, |_| {}).await;
    let (mut fallbacks, connections) = silent_fallbacks(&world, 2).await;
    let [working] = world.targets();
    fallbacks.push(directory_server(working.specifiers.addresses(), *working.identity()));
    let mut config = world.new_host(HostLink { delay: Duration::from_millis(700), ..TYPICAL });
    config.authorities.fallbacks = fallbacks;
    let client = Visitor::start(config, Default::default());
    let first = client.network.directory().view().await;
    assert_eq!(lock(&connections).len(), 2);
    let next = timeout(4 * HOUR, client.network.directory().view_after(&first)).await.unwrap();
    assert!(next.valid_after() > first.valid_after());
    assert_eq!(lock(&connections).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_refresh_adds_the_new_microdescriptors_to_the_cache_and_leaves_the_rest() {
    const LISTED: usize = 104;
    let home = tempfile::TempDir::new().unwrap();
    let layout = Layout {
        directory: home.path().to_owned(),
        authority: relay_place(250),
        relays: (0..4).map(relay_place).collect(),
        absent_relays: 100,
        vote_interval: Duration::from_secs(300),
        params: Vec::new(),
    };
    let host = Memory::default().host(relay_place(250).listen.ip(), HostLink::default());
    let network = Embedded::start(host.clone(), &layout).await.unwrap();
    let config = tearless_circuits::Config::new(network.authorities().clone(), home.path().into());
    let client = Visitor::start(tearless_circuits::Config { host, ..config }, Default::default());
    let mut view = client.network.directory().view().await;
    let path = home.path().join("tearless-microdescs");
    let file = std::fs::File::open(&path).unwrap();
    let before = std::fs::read_to_string(&path).unwrap();

    let third_vote = view.valid_after() + 3 * layout.vote_interval;
    while view.valid_after() < third_vote || view.relays().count() < LISTED {
        view = timeout(HOUR, client.network.directory().view_after(&view)).await.unwrap();
    }
    let after = std::fs::read_to_string(&path).unwrap();
    assert_eq!(path.metadata().unwrap().ino(), file.metadata().unwrap().ino());
    assert!(after.len() > before.len() && after.starts_with(&before));
    let for_controllers = tearless_dir::Directory::cached_microdescriptors(home.path());
    assert_eq!(for_controllers.matches("ntor-onion-key").count(), LISTED);
}
