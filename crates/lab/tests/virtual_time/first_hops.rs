//! Bridges, and guards under settings that change. Ordinary relays stand in for bridges, so the
//! line's record of dials is what shows that nothing else is contacted.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use tearless_circuits::Config;
use tearless_circuits::bridges::{BridgeRoute, Bridges};
use tearless_dir::{BridgeDescriptorError, BridgeLine, GuardRules, Guards, Purpose};
use tearless_proto::{RelayIdentity, Target};
use tokio::time::{sleep, timeout};

use crate::machine::Machine;
use crate::world::{ECHO, HOUR, TYPICAL, UNPADDED, World, round_trip};

const MINUTE: Duration = Duration::from_secs(60);

async fn start() -> World {
    World::public_with(10, TYPICAL.delay, &UNPADDED, |_| {}).await
}

fn place(relay: &Target) -> SocketAddr {
    relay.specifiers.addresses()[0]
}

fn places(relays: &[Target]) -> HashSet<SocketAddr> {
    relays.iter().map(place).collect()
}

fn route(relay: &Target, is_named: bool) -> BridgeRoute {
    let identity = RelayIdentity { ed25519: None, ..*relay.identity() };
    BridgeRoute { address: place(relay), identity: is_named.then_some(identity), transport: None }
}

/// Every second line has no fingerprint.
fn bridges(relays: &[Target]) -> Bridges {
    Bridges::only(relays.iter().enumerate().map(|(index, relay)| route(relay, index % 2 == 1)))
}

async fn host_with(world: &mut World, adjust: impl FnOnce(&mut Config)) -> Machine {
    Machine::start(world, |config| config.proof_of_work = None).await.with_network(adjust).await
}

fn reconfigure(machine: &Machine, change: impl FnOnce(&mut Config)) {
    let mut config = machine.network.config().as_ref().clone();
    change(&mut config);
    machine.network.reconfigure(config);
}

fn dials(machine: &Machine) -> HashSet<SocketAddr> {
    machine.take_dials().into_iter().collect()
}

fn open_first_hops(machine: &Machine) -> HashSet<SocketAddr> {
    machine.network.circuits().iter().map(|(_, circuit)| place(&circuit.path()[0])).collect()
}

async fn assert_serves(world: &mut World, machine: &Machine) {
    sleep(2 * MINUTE).await;
    let visitor = world.visitor(TYPICAL).await;
    round_trip(&mut visitor.connect(&machine.address(), ECHO).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn a_service_dials_only_its_bridges_and_keeps_to_the_same_two() {
    let mut world = start().await;
    let relays = world.targets::<5>();
    let mut machine = host_with(&mut world, |config| config.bridges = bridges(&relays)).await;
    assert_serves(&mut world, &machine).await;
    assert_eq!(dials(&machine), places(&relays));
    let in_use = machine.guards().await;
    assert_eq!(in_use.len(), 2);
    for path in machine.introductions() {
        assert!(path[1..3].iter().all(|hop| hop.identity() != path[0].identity()));
    }

    // Every bridge is blocked for longer than a consensus can be used.
    machine.trouble.send_modify(|now| now.silent = places(&relays));
    for _ in 0..3 {
        world.skip(10 * HOUR, machine.clock());
        sleep(10 * MINUTE).await;
    }
    assert!(machine.network.directory().usable_view().is_none());
    machine.trouble.send_replace(Default::default());
    sleep(2 * MINUTE).await;
    assert_serves(&mut world, &machine).await;
    assert_eq!(machine.guards().await, in_use);

    machine = machine.restart(sleep(MINUTE)).await;
    assert!(machine.network.bridges().unwrap().iter().all(|it| it.descriptor.is_some()));
    assert_eq!(machine.guards().await, in_use);

    let dead = *in_use.iter().next().unwrap();
    machine.trouble.send_modify(|now| now.silent = [dead].into());
    sleep(3 * MINUTE).await;
    machine.guards().await;
    assert_serves(&mut world, &machine).await;
    let others = machine.guards().await;
    assert!(others.len() == 2 && !others.contains(&dead), "{others:?}");
    assert_eq!(dials(&machine), places(&relays));
}

#[tokio::test(start_paused = true)]
async fn a_bridge_with_the_wrong_fingerprint_is_never_used_and_nothing_takes_its_place() {
    let mut world = start().await;
    let [impostor, named] = world.targets();
    let line = BridgeRoute { address: place(&impostor), ..route(&named, true) };
    let machine = host_with(&mut world, |config| config.bridges = Bridges::only([line])).await;
    assert!(timeout(10 * MINUTE, machine.network.directory().view()).await.is_err());
    assert_eq!(dials(&machine), [place(&impostor)].into());

    reconfigure(&machine, |config| config.bridges = Bridges::default());
    assert_serves(&mut world, &machine).await;
}

#[tokio::test(start_paused = true)]
async fn bridges_come_change_and_go_while_a_service_runs_and_its_guards_are_kept() {
    let mut world = start().await;
    let machine = host_with(&mut world, |_| {}).await;
    let guards = machine.guards().await;
    let mut others = world.targets::<10>().to_vec();
    others.retain(|relay| !guards.contains(&place(relay)));

    for (bridge, is_offline) in others[..3].chunks(1).zip([false, false, true]) {
        // Circuits that wait for the network have picked their first hops under the old settings.
        machine.network.set_offline(is_offline);
        sleep(MINUTE).await;
        machine.take_dials();
        reconfigure(&machine, |config| config.bridges = bridges(bridge));
        machine.network.set_offline(false);
        sleep(Duration::from_millis(1)).await;
        assert!(open_first_hops(&machine).is_subset(&places(bridge)));
        assert_serves(&mut world, &machine).await;
        assert_eq!(dials(&machine), places(bridge));
    }

    reconfigure(&machine, |config| config.bridges = Bridges::default());
    assert_eq!(machine.guards().await, guards);
    assert_serves(&mut world, &machine).await;
    assert!(open_first_hops(&machine).is_disjoint(&places(&others[2..3])));
}

#[tokio::test(start_paused = true)]
async fn entry_nodes_hold_from_the_first_consensus_and_change_at_once() {
    let mut world = start().await;
    let [first, second] = world.targets();
    let only = |relay: &Target| place(relay).ip().to_string().parse().unwrap();
    let machine = host_with(&mut world, |config| config.rules.entry_nodes = only(&first)).await;
    assert_serves(&mut world, &machine).await;
    let authorities = world.embedded.authorities().clone();
    let sources = [authorities.servers, authorities.fallbacks].concat();
    assert!((&dials(&machine) - &places(&sources)).iter().all(|it| *it == place(&first)));
    assert_eq!(machine.guards().await, [place(&first)].into());

    machine.network.set_offline(true);
    sleep(MINUTE).await;
    machine.take_dials();
    reconfigure(&machine, |config| config.rules.entry_nodes = only(&second));
    machine.network.set_offline(false);
    assert_serves(&mut world, &machine).await;
    assert_eq!(dials(&machine), [place(&second)].into());

    reconfigure(&machine, |config| config.rules.exclude_nodes = only(&second));
    sleep(Duration::from_millis(1)).await;
    assert!(open_first_hops(&machine).is_empty());
    let error = machine.network.circuit(Purpose::Rendezvous).await.err().unwrap();
    assert!(error.to_string().contains("EntryNodes"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_descriptor_with_any_signed_byte_changed_is_refused() {
    let mut world = start().await;
    let relays = world.targets::<1>();
    let machine = host_with(&mut world, |config| config.bridges = bridges(&relays)).await;
    machine.network.directory().view().await;
    let descriptor = machine.network.bridges().unwrap().remove(0).descriptor.unwrap();

    let directory = tempfile::tempdir().unwrap();
    let guards = Guards::open(directory.path(), machine.clock()).unwrap();
    let address = place(&relays[0]);
    let line = BridgeLine { address, identity: None, is_dialable: true };
    guards.set_rules(GuardRules { bridges: Some(vec![line]), ..GuardRules::default() });
    let receive = |text: &[u8]| {
        let news = guards.receive_bridge_descriptor(address, &descriptor.identity, text);
        news.map(|news| news.is_some())
    };
    for at in (0..descriptor.text.find("router-signature").unwrap()).step_by(37) {
        let mut text = descriptor.text.as_bytes().to_vec();
        text[at] ^= 1;
        assert!(receive(&text).is_err(), "{at}");
    }
    let renamed = descriptor.text.replacen("router ", "router x", 1);
    assert_eq!(receive(renamed.as_bytes()), Err(BridgeDescriptorError::Forged));
    assert_eq!(receive(descriptor.text.as_bytes()), Ok(true));
}
