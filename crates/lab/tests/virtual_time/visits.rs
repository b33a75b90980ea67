//! What visitors may hold at a service once they are connected, and for how long.

use std::time::Duration;

use futures::StreamExt;
use tearless_channel::Error;
use tearless_circuits::PostQuantum;
use tearless_client::Isolation;
use tearless_host::Incoming;
use tearless_lab::embedded::HostLink;
use tearless_proto::relay::Begin;
use tearless_service::{Backend, Service};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::world::{ECHO, TYPICAL, UNPADDED, Visitor, World, backends, round_trip};

const SECOND: Duration = Duration::from_secs(1);
/// The port whose backend the test holds.
const HELD: u16 = 80;

/// A daemon that may queue `memory_limit` bytes, and its published services with these keys.
async fn host<const N: usize>(
    world: &mut World,
    memory_limit: usize,
    keys: [u8; N],
) -> (Visitor, [Service; N]) {
    let config = tearless_circuits::Config { memory_limit, ..world.new_host(TYPICAL) };
    let daemon = Visitor::start(config, Default::default());
    let mut ports = backends(&daemon.network.config().host).await;
    ports.push((HELD, Backend::Tcp(([127, 0, 0, 1], HELD).into())));
    let config = tearless_service::Config::new(Default::default(), ports);
    let services = keys.map(|key| {
        let service =
            Service::ephemeral(&[key; 64], config.clone(), daemon.network.clone()).unwrap();
        tokio::spawn(service.clone().run());
        service
    });
    sleep(30 * SECOND).await;
    (daemon, services)
}

async fn service_with_held_backend() -> (World, Visitor, Service, Incoming) {
    let mut world = World::public_with(8, TYPICAL.delay, &UNPADDED, |_| {}).await;
    let (daemon, [service]) = host(&mut world, 64 << 20, [64]).await;
    let transport = &daemon.network.config().host.transport;
    let (backend, _) = transport.listen(([127, 0, 0, 1], HELD).into()).await.unwrap();
    (world, daemon, service, backend)
}

fn name(service: &Service) -> String {
    safelog::DisplayRedacted::display_unredacted(&service.address()).to_string()
}

#[tokio::test(start_paused = true)]
async fn idle_circuits_to_one_service_make_way_for_the_visitors_of_another() {
    const CIRCUITS: usize = 20;
    let mut world = World::public_with(8, TYPICAL.delay, &UNPADDED, |_| {}).await;
    let (_daemon, [crowded, other]) = host(&mut world, CIRCUITS * 16 * 1024, [64, 72]).await;
    let visitor = world.visitor(TYPICAL).await;
    let mut idle = Vec::new();
    let mut busy = visitor.connect(&name(&other), ECHO).await.unwrap();
    for _ in 0..CIRCUITS + 10 {
        idle.push(visitor.client.visit(crowded.address(), ECHO).await.unwrap().circuit().clone());
        round_trip(&mut busy).await;
    }
    round_trip(&mut visitor.connect(&name(&other), ECHO).await.unwrap()).await;
    sleep(5 * SECOND).await;
    let closed: Vec<_> = idle.iter().map(|circuit| circuit.is_closed()).collect();
    assert_eq!(closed, [[true; 12].as_slice(), &[false; CIRCUITS - 2]].concat());
    let evicted = [&crowded, &other].map(|service| service.status().streams.evicted_circuits);
    assert_eq!(evicted, [12, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_backend_gets_all_of_a_cleanly_ended_stream_though_the_circuit_is_gone() {
    const LENGTH: usize = 200_000;
    let (mut world, _daemon, service, mut backend) = service_with_held_backend().await;
    let visitor = world.visitor(TYPICAL).await;
    for ends_cleanly in [true, false] {
        let stream = visitor.client.visit(service.address(), HELD).await.unwrap();
        let (mut connection, _) = backend.next().await.unwrap().unwrap();
        // Until the socket takes no more, and some is left in the stream.
        let mut sent = 0;
        let written = || service.status().traffic[&HELD].written as usize;
        let before = written();
        while sent < written() - before + LENGTH / 2 {
            stream.write_all(&[7; LENGTH / 4]).await.unwrap();
            sent += LENGTH / 4;
            sleep(5 * SECOND).await;
        }
        if ends_cleanly {
            stream.finish().await.unwrap();
        }
        sleep(5 * SECOND).await;
        stream.circuit().close();
        sleep(60 * SECOND).await;
        assert_eq!(service.status().streams.open, usize::from(ends_cleanly));
        let received = connection.read_to_end(&mut Vec::new()).await.unwrap();
        assert_eq!(received == sent, ends_cleanly);
    }
}

#[tokio::test(start_paused = true)]
async fn a_removed_service_closes_a_circuit_only_when_a_slow_visitor_has_everything() {
    const LENGTH: usize = 300_000;
    let (mut world, _daemon, service, mut backend) = service_with_held_backend().await;
    let visitor = world.visitor(HostLink { rate: Some(10_000), ..TYPICAL }).await;
    let stream = visitor.client.visit(service.address(), HELD).await.unwrap();
    let (mut connection, _) = backend.next().await.unwrap().unwrap();
    service.stop_hosting();
    sleep(300 * SECOND).await;

    tokio::spawn(async move { connection.write_all(&vec![7; LENGTH]).await.unwrap() });
    let mut received = 0;
    let mut buffer = [0; 4096];
    while let length @ 1.. = stream.read(&mut buffer).await.unwrap() {
        received += length;
    }
    assert_eq!(received, LENGTH);
    assert_eq!(timeout(15 * SECOND, stream.circuit().closed()).await, Ok(Error::Destroyed));
}

#[tokio::test(start_paused = true)]
async fn a_scan_of_unlisted_ports_ends_its_circuit_at_the_first_unless_they_are_allowed() {
    let mut world = World::public(8, TYPICAL.delay).await;
    let daemon = world.visitor(TYPICAL).await;
    let ports = backends(&daemon.network.config().host).await;
    let defaults = tearless_service::Config::new(Default::default(), ports);
    let allowing = tearless_service::Config { allow_unknown_ports: true, ..defaults.clone() };
    let scanner = world.visitor(TYPICAL).await;
    for (key, config, is_allowed) in [(64, defaults, false), (72, allowing, true)] {
        let service = Service::ephemeral(&[key; 64], config, daemon.network.clone()).unwrap();
        tokio::spawn(service.clone().run());
        sleep(30 * SECOND).await;
        let first = scanner.client.visit(service.address(), ECHO).await.unwrap();
        // The requests leave together, and the last is for a port that is listed.
        let ask = |port| {
            first.circuit().connect(Begin { host: "", port, preference: Default::default() })
        };
        let (one, two, listed) = tokio::join!(biased; ask(1), ask(2), ask(ECHO));
        assert!(one.is_err() && two.is_err());
        assert_eq!((listed.is_ok(), first.circuit().is_closed()), (is_allowed, !is_allowed));
    }
}

#[tokio::test(start_paused = true)]
async fn a_consensus_without_congestion_control_leaves_the_upgrade_on() {
    let mut world = World::public_with(8, TYPICAL.delay, &[("cc_alg", 0)], |_| {}).await;
    world.post_quantum = PostQuantum::Required;
    let address = world.service().await;
    round_trip(&mut world.visitor(TYPICAL).await.connect(&address, ECHO).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn a_circuit_that_is_kept_alive_ages_from_the_end_of_its_last_stream() {
    let mut world = World::start(6, &UNPADDED, |_| {}).await;
    let address = world.service().await;
    let minute = Duration::from_secs(60);
    let config = tearless_client::Config { max_dirtiness: minute, ..Default::default() };
    let visitor = world.visitor_with(HostLink::default(), config).await;
    let isolation = Isolation { credentials: true, keep_alive: true, ..Isolation::default() };
    let connect = async || visitor.connect_with(isolation, "site", &address, ECHO).await.unwrap();

    let stream = connect().await;
    let circuits = visitor.client.circuits();
    sleep(3 * minute).await;
    drop((stream, connect().await));
    sleep(minute * 3 / 4).await;
    assert!(circuits.len() == 1 && visitor.client.circuits() == circuits);
    sleep(minute / 2).await;
    assert!(visitor.client.circuits().is_empty());

    assert!(visitor.connect_as("<torS0X>0", &address, ECHO).await.is_ok());
    assert_eq!(visitor.connect_as("<torS0X>1", &address, ECHO).await.err(), Some(2));
}
