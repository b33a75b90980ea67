//! What a controller is told of circuits, and what it can make of them.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tearless_channel::events::{
    CircuitChange, CircuitEnding, CircuitStatus, Detail, EventKind, OnionStep, Status,
};
use tearless_channel::{Circuit, Role};
use tearless_circuits::bridges::{BridgeRoute, Bridges};
use tearless_circuits::{CircuitSteeringError, Network};
use tearless_host::Clock;
use tearless_proto::{RelayIdentity, Target};
use tokio::io::AsyncReadExt;
use tokio::time::sleep;

use crate::machine::{Machine, seen};
use crate::world::{ECHO, HOUR, SOURCE, TYPICAL, UNPADDED, Visitor, World, round_trip};

const MINUTE: Duration = Duration::from_secs(60);

async fn start() -> World {
    World::public_with(8, TYPICAL.delay, &UNPADDED, |_| {}).await
}

fn names(relays: &[Target]) -> Vec<RelayIdentity> {
    relays.iter().map(|relay| *relay.identity()).collect()
}

fn of_circuit(id: u64) -> impl Fn(EventKind) -> Option<CircuitChange> {
    move |kind| match kind {
        EventKind::Circuit(change) if change.id == id => Some(change),
        _ => None,
    }
}

fn with_role(network: &Network, role: Role) -> Circuit {
    let mut circuits = network.circuits().into_iter().map(|(_, circuit)| circuit);
    circuits.find(|circuit| circuit.role() == role).unwrap()
}

/// The vanguards add-on closes any circuit on which a cell is not accounted for. The visit has
/// padding, SENDMEs and the post-quantum upgrade.
#[tokio::test(start_paused = true)]
async fn every_cell_of_a_visit_is_accounted_for_and_both_ends_count_alike() {
    const DOWNLOAD: u64 = 300_000;
    let mut world = start().await;
    let machine = Machine::published(&mut world).await;
    let visitor = world.visitor(TYPICAL).await;
    let ends = [&visitor.network, &machine.network];
    let mut events = ends.map(|network| {
        network.events().follow_details_while(|detail| detail != Detail::Timeouts);
        network.events().subscribe()
    });
    let mut stream = visitor.connect(&machine.address(), SOURCE).await.unwrap();
    stream.read_exact(&mut vec![0; DOWNLOAD as usize]).await.unwrap();
    sleep(MINUTE).await;
    let client = with_role(ends[0], Role::ClientRendezvous);
    let service = with_role(ends[1], Role::ServiceRendezvous);
    assert_eq!(client.snapshot().details.service, Some(machine.service.address()));
    ends.iter().flat_map(|it| it.circuits()).for_each(|(_, circuit)| circuit.report_traffic());

    let mut counts = HashMap::new();
    let mut steps = Vec::new();
    for kind in events.iter_mut().flat_map(|events| seen(events, Some)) {
        match kind {
            EventKind::CircuitTraffic(traffic) => {
                for count in [traffic.counts.read, traffic.counts.written] {
                    assert_eq!(count.bytes() * 498, (count.delivered() + count.overhead()) * 509);
                }
                assert!(counts.insert(traffic.id, traffic.counts).is_none());
            }
            EventKind::CircuitPurpose(change) if change.old_role == change.circuit.role => {
                steps.push((change.old_role, change.circuit.details.onion_step));
            }
            _ => {}
        }
    }
    let arrived = counts[&client.id()].read.delivered();
    let sent = counts[&service.id()].written.delivered();
    // Each end has its own handshakes with relays besides.
    assert!(arrived > DOWNLOAD && arrived.abs_diff(sent) < 2000, "{arrived} of {sent}");
    use OnionStep::*;
    let steps = |role| Vec::from_iter(steps.iter().filter(|it| it.0 == role).map(|it| it.1));
    assert_eq!(steps(Role::ClientRendezvous), [Established, Introduced, Done]);
    assert_eq!(steps(Role::ClientIntroduction)[0], Introduced);
    assert_eq!(steps(Role::ServiceRendezvous), [Done]);

    client.report_traffic();
    assert!(seen(&mut events[0], Some).is_empty(), "cells were reported twice");
    client.close();
    sleep(MINUTE).await;
    let end = seen(&mut events[1], of_circuit(service.id())).pop().unwrap();
    assert!(matches!(end.details.ending, Some(CircuitEnding::Destroyed(_))));
}

#[tokio::test(start_paused = true)]
async fn a_controllers_circuit_has_its_number_at_once_and_follows_its_orders() {
    let mut world = start().await;
    let relays = names(&world.targets::<4>());
    let visitor = world.visitor(TYPICAL).await;
    let network = &visitor.network;
    let mut events = network.events().subscribe();

    let id = network.launch_circuit(&relays[..2], false).unwrap();
    assert_eq!(network.launched_circuits()[0].id, id);
    network.reserve_circuit(id, true).unwrap();
    network.extend_circuit(id, &relays[2..]).unwrap();
    let too_far = [&relays[..], &relays[..1]].concat();
    assert_eq!(network.extend_circuit(id, &too_far), Err(CircuitSteeringError::TooLong));
    let stranger = RelayIdentity { rsa: [1; 20], ed25519: None };
    let refusal = network.extend_circuit(id, &[relays[0], stranger]);
    assert_eq!(refusal, Err(CircuitSteeringError::UnknownRelay(1)));
    sleep(MINUTE).await;
    let changes = seen(&mut events, of_circuit(id));
    let built = changes.iter().filter(|it| it.status == CircuitStatus::Built);
    assert_eq!(Vec::from_iter(built.map(|it| &it.path[..])), [&relays[..2], &relays[..]]);
    assert_eq!(changes.iter().filter(|it| it.status == CircuitStatus::Launched).count(), 1);

    let general = network.launch_circuit(&relays[..3], false).unwrap();
    sleep(HOUR + MINUTE).await;
    assert!(network.circuit_with_id(general).is_none());
    assert_eq!(network.circuit_with_id(id).unwrap().role(), Role::Controller);

    let mut events = network.events().subscribe();
    let unborn = network.launch_circuit(&relays[..3], true).unwrap();
    [id, unborn].into_iter().for_each(|id| network.close_circuit(id));
    sleep(MINUTE).await;
    let ends = seen(&mut events, |kind| match kind {
        EventKind::Circuit(it) if it.details.ending == Some(CircuitEnding::Requested) => {
            Some((it.id, matches!(it.status, CircuitStatus::Closed(_))))
        }
        _ => None,
    });
    assert_eq!(ends, [(id, true), (unborn, false)]);
    assert!(network.launched_circuits().is_empty() && network.circuit_with_id(unborn).is_none());
}

#[tokio::test(start_paused = true)]
async fn a_controller_can_neither_pass_by_a_bridge_nor_take_a_services_circuit() {
    let mut world = start().await;
    let [bridge, middle, last] = world.targets();
    let address = bridge.specifiers.addresses()[0];
    let route = BridgeRoute { address, identity: None, transport: None };
    let machine = Machine::start(&mut world, |config| config.proof_of_work = None).await;
    let machine = machine.with_network(|config| config.bridges = Bridges::only([route])).await;
    sleep(2 * MINUTE).await;
    let network = &machine.network;

    let path = names(&[bridge, middle, last]);
    let refusal = network.launch_circuit(&path[1..], true);
    assert_eq!(refusal, Err(CircuitSteeringError::ForbiddenFirstHop));
    let id = network.launch_circuit(&path, true).unwrap();
    let introduction = with_role(network, Role::ServiceIntroduction).id();
    let refusals = [
        network.extend_circuit(introduction, &path[1..]),
        network.reserve_circuit(introduction, true),
    ];
    assert!(refusals.iter().all(|it| *it == Err(CircuitSteeringError::NotForStreams)));
    sleep(MINUTE).await;
    assert!(network.circuit_with_id(id).unwrap().is_built());

    // The bridge is replaced before the circuit's task has run.
    let [.., other] = world.targets::<4>();
    let other = other.specifiers.addresses()[0];
    assert_eq!(HashSet::from_iter(machine.take_dials()), HashSet::from([address]));
    let late = network.launch_circuit(&path, true).unwrap();
    let mut config = network.config().as_ref().clone();
    config.bridges =
        Bridges::only([BridgeRoute { address: other, identity: None, transport: None }]);
    network.reconfigure(config);
    sleep(2 * MINUTE).await;
    assert!(network.circuit_with_id(id).is_none() && network.circuit_with_id(late).is_none());
    assert_eq!(HashSet::from_iter(machine.take_dials()), HashSet::from([other]));
}

#[tokio::test(start_paused = true)]
async fn a_messenger_hears_of_a_wrong_clock_and_of_each_return_to_the_network() {
    let mut world = start().await;
    let address = world.service().await;
    let mut config = world.new_host(TYPICAL);
    let clock = Clock::virtual_from(world.clock().now() - 3 * HOUR);
    config.host.clock = clock;
    let visitor = Visitor::start(config, Default::default());
    let network = &visitor.network;
    let mut events = network.events().subscribe();
    let mut told = || {
        let mut words = seen(&mut events, |kind| match kind {
            EventKind::Status(Status::CircuitEstablished) => Some("established"),
            EventKind::Status(Status::ClockJumped(10_700..10_900)) => Some("jumped"),
            EventKind::Status(Status::ClockSkew { seconds: -10_900..-3_600, .. }) => Some("behind"),
            _ => None,
        });
        words.dedup();
        words.join(" ")
    };
    sleep(MINUTE).await;
    assert_eq!(told(), "behind established");

    clock.set(world.clock().now());
    sleep(2 * MINUTE).await;
    assert_eq!(told(), "jumped established");
    round_trip(&mut visitor.connect(&address, ECHO).await.unwrap()).await;

    // By then no spares are wanted, so nothing else would build a circuit.
    sleep(HOUR + 10 * MINUTE).await;
    network.set_offline(true);
    sleep(MINUTE).await;
    assert!(!network.has_established_circuit());
    network.set_offline(false);
    sleep(MINUTE).await;
    assert_eq!(told(), "established");
}

/// Arti's crate orders the ring, so this compares two ways of working the places out.
#[tokio::test(start_paused = true)]
async fn a_descriptors_directories_are_neighbours_by_the_places_that_controllers_are_told() {
    let mut world = start().await;
    let visitor = world.visitor(TYPICAL).await;
    let mut times = HashSet::new();
    for _ in 0..2 {
        let view = visitor.network.directory().view().await;
        assert!(times.insert(view.valid_after()));
        for period in view.publication_periods() {
            let chosen = names(&view.directories_to_fill([7; 32].into(), period));
            let mut ring = chosen.clone();
            ring.sort_by_key(|relay| view.ring_index(relay, period).unwrap());
            let first = ring.iter().position(|relay| *relay == chosen[0]).unwrap();
            ring.rotate_left(first);
            assert_eq!(ring[..4], chosen[..4]);
            let nickname = view.nickname(&chosen[0]).unwrap();
            assert_eq!(view.relay_named(&nickname.to_uppercase()).unwrap().rsa, chosen[0].rsa);
        }
        world.clock().suspend(12 * HOUR);
        sleep(10 * MINUTE).await;
    }
}
