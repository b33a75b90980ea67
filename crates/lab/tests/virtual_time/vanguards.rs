//! Vanguards: what a peer cannot learn by naming relays, the full kind, and a guard's path bias.

use std::collections::HashSet;
use std::time::Duration;

use futures::future::join_all;
use tearless_channel::Role;
use tearless_channel::events::CircuitChange;
use tearless_circuits::{Network, PostQuantum};
use tearless_dir::Purpose;
use tearless_proto::{RelayIdentity, Target};
use tearless_service::Service;
use tokio::time::{Instant, sleep};

use crate::machine::seen;
use crate::shortcuts::{built, spares};
use crate::world::{ECHO, TYPICAL, Visitor, World, backends, round_trip};

const SECOND: Duration = Duration::from_secs(1);
/// As many requests as the pool can have spares.
const BURST: usize = 32;

/// The relays that new circuits have at each of their first three hops.
async fn hops_in_use(network: &Network, circuits: usize) -> [HashSet<RelayIdentity>; 3] {
    let built = join_all((0..circuits).map(|_| network.circuit(Purpose::Rendezvous))).await;
    let built: Vec<_> = built.into_iter().map(Result::unwrap).collect();
    [0, 1, 2].map(|hop| built.iter().map(|circuit| *circuit.path()[hop].identity()).collect())
}

/// Makes one burst of requests to fill the pool with new spares, and then one that names `relay` as
/// the rendezvous point. Returns the share of those that were answered slowly.
async fn share_of_slow_answers(network: &Network, relay: &Target) -> f64 {
    let meet = async |purpose| {
        let began = Instant::now();
        network.circuit_for(Role::ServiceRendezvous, purpose).await.unwrap();
        began.elapsed()
    };
    join_all((0..BURST).map(|_| meet(Purpose::Rendezvous))).await;
    sleep(2 * SECOND).await;
    while spares(network).len() < BURST {
        sleep(SECOND).await;
    }
    let times = join_all((0..BURST).map(|_| meet(Purpose::Onion(relay)))).await;
    sleep(2 * SECOND).await;
    // Extending a spare crosses 8 links, and building a whole circuit 20.
    times.iter().filter(|&&time| time > 14 * TYPICAL.delay).count() as f64 / BURST as f64
}

/// The test asks for the circuits that a visitor's requests would, and times them as it would.
#[tokio::test(start_paused = true)]
async fn naming_a_vanguard_is_answered_no_slower_than_naming_another_relay() {
    let mut world = World::public(14, TYPICAL.delay).await;
    world.post_quantum = PostQuantum::Off;
    let victim = world.visitor(TYPICAL).await;
    let network = &victim.network;
    let relays: Vec<_> = network.directory().view().await.relays().collect();
    // A relay that must first dial the next would add to the time.
    for (index, first) in relays.iter().enumerate() {
        let link = |second: &Target| network.circuit_through(vec![first.clone(), second.clone()]);
        assert!(join_all(relays[..index].iter().map(link)).await.iter().all(Result::is_ok));
    }
    // On a network this small a guard is often a vanguard too, which is then used less.
    let vanguards = loop {
        let [guards, vanguards, _] = hops_in_use(network, 64).await;
        if guards.is_disjoint(&vanguards) {
            break vanguards;
        }
        network.new_identity();
    };

    let mut shares = Vec::new();
    for is_vanguard in [true, false] {
        let named = relays.iter().filter(|it| vanguards.contains(it.identity()) == is_vanguard);
        let mut sum = 0.0;
        for relay in named.cycle().take(20) {
            sum += share_of_slow_answers(network, relay).await;
        }
        shares.push(sum / 20.0);
    }
    eprintln!("Slow answers when a vanguard is named, and when another relay is: {shares:.2?}");
    // If only vanguards were in the way of spares, these would be 0.23 apart. By chance they differ
    // with a standard deviation of 0.026.
    assert!((shares[0] - shares[1]).abs() < 0.13, "{shares:?}");
}

#[tokio::test(start_paused = true)]
async fn full_vanguards_lengthen_each_path_as_specified_and_outlast_a_restart() {
    let mut world = World::public(16, TYPICAL.delay).await;
    let mut start = || {
        let config = tearless_circuits::Config { full_vanguards: true, ..world.new_host(TYPICAL) };
        Visitor::start(config, Default::default())
    };
    let host = start();
    let visitor = start();
    let mut subscriptions =
        [host.network.events().subscribe(), visitor.network.events().subscribe()];
    let ports = backends(&host.network.config().host).await;
    let config = tearless_service::Config::new(Default::default(), ports);
    let config = tearless_service::Config { directory: None, ..config };
    let service = Service::ephemeral(&[64; 64], config, host.network.clone()).unwrap();
    let address = safelog::DisplayRedacted::display_unredacted(&service.address()).to_string();
    tokio::spawn(service.run());
    sleep(20 * SECOND).await;
    for _ in 0..10 {
        round_trip(&mut visitor.connect(&address, ECHO).await.unwrap()).await;
    }
    for events in &mut subscriptions {
        let mut circuits = seen(events, built);
        circuits.retain(|circuit| circuit.role != Role::Directory);
        assert!(circuits.len() > 30);
        for CircuitChange { role, path, .. } in &circuits {
            use Role::{ClientDirectory, ClientIntroduction, ServiceRendezvous};
            let is_long = matches!(role, ClientDirectory | ClientIntroduction | ServiceRendezvous);
            assert_eq!(path.len(), if is_long { 5 } else { 4 }, "{role:?}");
        }
        let distinct = |hop: usize| circuits.iter().map(|it| it.path[hop]).collect::<HashSet<_>>();
        assert!(distinct(1).len() <= 4 && distinct(2).len() <= 6);
    }

    let before = hops_in_use(&visitor.network, 200).await;
    visitor.client.new_identity();
    visitor.network.save_for_exit();
    visitor.network.set_offline(true);
    let config = visitor.network.config().as_ref().clone();
    drop(visitor);
    let restarted = Visitor::start(config, Default::default());
    assert_eq!(hops_in_use(&restarted.network, 200).await[1..], before[1..]);
}

/// To us, a guard that breaks our circuits looks the same as one from which no relay can be reached.
#[tokio::test(start_paused = true)]
async fn circuits_that_fail_behind_a_guard_are_counted_and_it_is_kept() {
    let mut world = World::public(8, TYPICAL.delay).await;
    let client = world.visitor(TYPICAL).await;
    let network = &client.network;
    let [guards, ..] = hops_in_use(network, 32).await;
    let failures = || {
        network.save_for_exit();
        let path = network.config().data_directory.join("tearless-path-bias.json");
        let file: serde_json::Value =
            serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let counts = file["state"].as_object().unwrap();
        assert_eq!(counts.len(), guards.len());
        let sum = |name| counts.values().map(|it| it["built"][name].as_f64().unwrap()).sum::<f64>();
        sum("attempts") - sum("successes")
    };
    let build = async |role, purpose| {
        let built = join_all((0..30).map(|_| network.circuit_for(role, purpose))).await;
        built.iter().filter(|circuit| circuit.is_ok()).count()
    };
    assert_eq!(build(Role::Spare, Purpose::Rendezvous).await, 30);
    // A last hop that a peer has named counts for nothing, whatever becomes of it.
    let [relay] = world.targets();
    let impostor = Target { onion_key: Some([9; 32]), ..relay };
    assert_eq!(build(Role::ClientDirectory, Purpose::Onion(&impostor)).await, 0);
    let before = failures();
    assert!(before < 15.0, "{before}");

    for relay in
        network.directory().view().await.relays().filter(|it| !guards.contains(it.identity()))
    {
        world.memory.switch_off(relay.specifiers.addresses()[0].ip());
    }
    assert_eq!(build(Role::Spare, Purpose::Rendezvous).await, 0);
    assert!(failures() >= before + 30.0);
}

#[tokio::test(start_paused = true)]
async fn only_a_relay_may_bypass_its_guards_and_only_to_an_authority() {
    let mut world = World::typical(6, &[]).await;
    let client = world.visitor(TYPICAL).await.network;
    let authority = client.config().authorities.servers[0].clone();
    let other = client.directory().view().await.relays().next().unwrap();
    let mut config = world.new_host(TYPICAL);
    config.directory_cache = true;
    let relay = Network::new(config).unwrap();

    assert!(client.circuit_to_authority(&authority).await.is_err());
    assert!(relay.circuit_to_authority(&other).await.is_err());
    assert_eq!(relay.circuit_to_authority(&authority).await.unwrap().path().len(), 1);
}
