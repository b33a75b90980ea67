//! What relays grant and refuse.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tearless_channel::{Circuit, Error, http};
use tearless_circuits::Network;
use tearless_host::{Connection, Incoming, Transport};
use tearless_lab::embedded::{HostLink, Settings};
use tearless_proto::onion::{RateLimit, establish_intro};
use tearless_proto::relay::{Begin, Command, EndReason, IpPreference};
use tearless_proto::{LinkSpecifiers, RelayIdentity, Target};
use tokio::sync::watch;
use tor_llcrypto::pk::ed25519::Keypair;

use crate::machine::{Trouble, spoilable};
use crate::world::{HOUR, UNPADDED, World, relay_place};

async fn through(network: &Network, hops: &[&Target]) -> Result<Circuit, Error> {
    network.circuit_through(hops.iter().copied().cloned().collect()).await
}

async fn start() -> (World, Network, [Target; 3]) {
    let mut world = World::start(4, &[], |_| {}).await;
    let network = world.visitor(HostLink::default()).await.network;
    let targets = world.targets();
    (world, network, targets)
}

#[tokio::test(start_paused = true)]
async fn a_circuit_can_neither_loop_back_nor_outgrow_nine_hops() {
    let (_world, network, [a, b, c]) = start().await;
    let ring: Vec<_> = [&a, &b, &c].into_iter().cycle().take(10).collect();
    assert_eq!(
        through(&network, &ring[..9]).await.unwrap().describe(),
        ["ntor-v3+ML-KEM/CGO-256"; 9].join(", ")
    );
    for hops in [&ring[..], &[&a, &a], &[&a, &b, &a]] {
        assert_eq!(through(&network, hops).await.err(), Some(Error::Destroyed));
    }
}

/// The same, with a way to spoil the links that each relay dials.
async fn start_spoilable() -> (World, Network, [Target; 3], Vec<watch::Sender<Trouble>>) {
    let lines = Mutex::new(Vec::new());
    let spoil =
        |settings: &mut Settings| lines.lock().unwrap().push(spoilable(&mut settings.network));
    let mut world = World::start(4, &[], spoil).await;
    let network = world.visitor(HostLink::default()).await.network;
    let targets = world.targets();
    (world, network, targets, lines.into_inner().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_relay_extends_over_a_link_that_came_from_the_address_named() {
    let (_world, network, [a, b, c], lines) = start_spoilable().await;
    lines[0].send_modify(|now| now.unplugged = true);
    through(&network, &[&b, &a]).await.unwrap();
    assert!(through(&network, &[&a, &b]).await.is_ok());
    let specifiers = LinkSpecifiers::new(c.specifiers.addresses(), *b.identity());
    let elsewhere = Target { specifiers, ..b };
    assert_eq!(through(&network, &[&a, &elsewhere]).await.err(), Some(Error::Destroyed));
}

#[tokio::test(start_paused = true)]
async fn a_link_that_closes_as_a_circuit_is_extended_over_it_is_replaced() {
    let (_world, network, [a, b, _], lines) = start_spoilable().await;
    let hops = [&a, &b];
    let back = [&b, &a];
    // Either of the two may have dialled.
    let spoil = |how: fn(&mut Trouble)| lines[..2].iter().for_each(|line| line.send_modify(how));
    let after_a_moment = async |how| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        spoil(how);
    };
    for is_doubled in [false, true] {
        spoil(|now| now.unplugged = true);
        after_a_moment(|now| *now = Trouble { lossy: true, ..Trouble::default() }).await;
        // While packets are lost, neither relay learns that the other is dialling.
        let (earlier, (), ()) = tokio::join!(
            through(&network, &hops),
            async {
                if is_doubled {
                    through(&network, &back).await.unwrap();
                }
            },
            after_a_moment(|now| now.lossy = false),
        );
        let earlier = earlier.unwrap();

        spoil(|now| now.lossy = true);
        let close = async {
            after_a_moment(|now| now.unplugged = true).await;
            tokio::time::timeout(Duration::from_secs(1), earlier.closed()).await.unwrap();
            spoil(|now| *now = Trouble::default());
        };
        let (extended, ()) = tokio::join!(through(&network, &hops), close);
        assert_eq!(extended.err(), None, "with two links: {is_doubled}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_relay_is_no_exit() {
    let (_world, network, [a, b, _]) = start().await;
    let circuit = through(&network, &[&a, &b]).await.unwrap();
    let refused = Some(Error::Ended(EndReason::EXIT_POLICY));
    let begin = Begin { host: "127.0.1.0", port: 9001, preference: IpPreference::Ipv4Only };
    assert_eq!(circuit.connect(begin).await.err(), refused);
    assert_eq!(circuit.resolve("example.com").await.err(), refused);
}

#[tokio::test(start_paused = true)]
async fn onion_descriptors_are_checked_and_only_for_those_who_come_anonymously() {
    let (_world, network, [a, b, _]) = start().await;
    let direct = through(&network, &[&b]).await.unwrap();
    let anonymous = through(&network, &[&a, &b]).await.unwrap();
    let path = format!("/tor/hs/3/{}", "A".repeat(43));
    assert_eq!(http::get(&direct, &path, &[], 100).await, Err(Error::Status(503)));
    assert_eq!(http::get(&anonymous, &path, &[], 100).await, Err(Error::Status(404)));
    assert_eq!(
        http::post(&anonymous, "/tor/hs/3/publish", "hs-descriptor 3\n").await,
        Err(Error::Status(400))
    );
    assert_eq!(http::post(&anonymous, "/tor/", "router").await, Err(Error::Status(400)));
}

#[tokio::test(start_paused = true)]
async fn an_introduction_point_keeps_to_the_services_rate() {
    let (_world, network, [a, b, _]) = start().await;
    let auth_key = Keypair::from_bytes(&[1; 32]);
    let limit = Some(RateLimit { per_second: 2, burst: 4 });
    let establish = async || {
        let circuit = through(&network, &[&a, &b]).await.unwrap();
        circuit
            .establish_introduction(|binding| establish_intro(&auth_key, binding, limit))
            .await
            .unwrap();
        circuit
    };
    let request =
        [&[0; 20][..], &[2, 0, 32], auth_key.verifying_key().as_bytes(), &[0; 200]].concat();
    let ask = async |circuit: &Circuit, body: &[u8]| {
        circuit
            .request(Command::Introduce1, body.to_vec(), Command::IntroduceAck)
            .await
            .map(|ack| ack[1])
    };
    let introduce =
        async |body: &[u8]| ask(&through(&network, &[&a, &b]).await.unwrap(), body).await.unwrap();

    assert_eq!(introduce(&request).await, 1, "no service is there yet");
    let replaced = establish().await;
    let service = establish().await;
    assert_eq!(replaced.closed().await, Error::Destroyed);
    let mut statuses = Vec::new();
    for pause in [0, 0, 0, 0, 1, 0] {
        tokio::time::sleep(Duration::from_secs(pause)).await;
        statuses.push(introduce(&request).await);
    }
    assert_eq!(statuses, [0, 0, 0, 1, 0, 1]);
    assert_eq!(service.next_introductions().await, Ok(vec![request.clone(); 4]));
    assert_eq!(introduce(&request[..60]).await, 2);

    let twice = through(&network, &[&a, &b]).await.unwrap();
    let direct = through(&network, &[&b]).await.unwrap();
    assert!(ask(&twice, &request).await.is_ok());
    assert_eq!(
        [ask(&twice, &request).await, ask(&direct, &request).await],
        [Err(Error::Destroyed), Err(Error::Destroyed)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_waiting_client_cannot_be_displaced() {
    let (_world, network, [a, b, _]) = start().await;
    let ask = async |command| {
        let circuit = through(&network, &[&a, &b]).await?;
        circuit.request(command, vec![5; 20], Command::RendezvousEstablished).await.map(|_| circuit)
    };
    assert_eq!(ask(Command::Rendezvous1).await.err(), Some(Error::Destroyed));
    let first = ask(Command::EstablishRendezvous).await.unwrap();
    assert_eq!(ask(Command::EstablishRendezvous).await.err(), Some(Error::Destroyed));
    assert!(!first.is_closed());
    first.close();
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(ask(Command::EstablishRendezvous).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn one_address_cannot_take_all_links_or_circuits() {
    let mut world = World::start(4, &[], |settings| {
        settings.relay.max_links_per_address = 3;
        settings.relay.max_circuits_per_address = 20;
    })
    .await;
    let [relay] = world.targets();
    // These never run, so they have no circuits of their own that would count against the limit.
    let greedy = Network::new(world.new_host(HostLink::default())).unwrap();
    let other = Network::new(world.new_host(HostLink::default())).unwrap();
    let mut held = Vec::new();
    while let Ok(circuit) = through(&greedy, &[&relay]).await {
        held.push(circuit);
        assert!(held.len() <= 20);
    }
    assert_eq!(held.len(), 20);
    assert_eq!(through(&other, &[&relay]).await.err(), None);

    // A connection that is kept says nothing until TLS begins; one that is refused ends at once.
    let host = world.memory.host([127, 3, 0, 1].into(), HostLink::default());
    let mut connections = Vec::new();
    let mut kept = Vec::new();
    for _ in 0..5 {
        let mut connection = host.transport.dial(relay.specifiers.addresses()[0]).await.unwrap();
        let read = tokio::io::AsyncReadExt::read_u8(&mut connection);
        kept.push(tokio::time::timeout(Duration::from_secs(1), read).await.is_err());
        connections.push(connection);
    }
    assert_eq!(kept, [true, true, true, false, false]);
}

#[tokio::test(start_paused = true)]
async fn an_address_that_keeps_overflowing_queues_gets_no_circuits_for_an_hour() {
    let narrow = HostLink { delay: Duration::ZERO, rate: Some(20_000) };
    let params = [("DoSCircuitCreationEnabled", 1), ("circ_max_cell_queue_size", 1000)];
    let mut world = World::start_with(4, narrow, &[params, UNPADDED].concat(), |_| {}).await;
    let [a, b] = world.targets();
    let flooder = world.visitor(HostLink::default()).await.network;
    let address = world.latest_address();
    let other = world.visitor(HostLink::default()).await.network;
    for _ in 0..3 {
        let circuit = through(&flooder, &[&a, &b]).await.unwrap();
        let cell = |_| circuit.request(Command::Drop, Vec::new(), Command::Drop);
        let ends = futures::future::join_all((0..2000).map(cell)).await;
        assert_eq!(ends[0], Err(Error::Destroyed));
    }
    assert_eq!(through(&flooder, &[&a]).await.err(), Some(Error::Destroyed));
    assert!(through(&other, &[&a]).await.is_ok());
    assert!(world.embedded.has_banned(address) && world.embedded.overflowed_circuits() == 3);
    tokio::time::sleep(HOUR * 3 / 2).await;
    assert!(through(&flooder, &[&a]).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn under_the_public_rules_a_second_link_and_an_empty_bucket_earn_a_ban() {
    let mut world = World::public(4, Duration::from_millis(50)).await;
    let [guard, middle] = world.targets();
    let client = world.visitor(world.wire).await.network;
    let address = world.latest_address();
    // The middle relay gets as many from the guard, and bans no relay.
    let hops = [&guard, &middle];
    let circuits = futures::future::join_all((0..100).map(|_| through(&client, &hops))).await;
    assert!(circuits.iter().all(Result::is_ok) && !world.embedded.has_banned(address));

    let transport = &client.config().host.transport;
    let _second = transport.dial(guard.specifiers.addresses()[0]).await.unwrap();
    let circuits = futures::future::join_all((0..10).map(|_| through(&client, &hops))).await;
    assert!(circuits.iter().any(Result::is_err) && world.embedded.has_banned(address));
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert_eq!(through(&client, &hops).await.err(), Some(Error::Destroyed));
}

#[tokio::test(start_paused = true)]
async fn a_flood_that_its_service_cannot_drain_destroys_an_introduction_circuit() {
    let mut world = World::public(4, Duration::from_millis(50)).await;
    let [guard, point] = world.targets();
    let service = world.visitor(world.wire).await.network;
    let auth_key = Keypair::from_bytes(&[1; 32]);
    let circuit = through(&service, &[&guard, &point]).await.unwrap();
    let establish = |binding: &_| establish_intro(&auth_key, binding, None);
    circuit.establish_introduction(establish).await.unwrap();
    let request =
        [&[0; 20][..], &[2, 0, 32], auth_key.verifying_key().as_bytes(), &[0; 200]].concat();
    let introductions = world.embedded.relays()[1].introductions.clone();
    assert!((0..5000).all(|_| introductions.pass_on(&request)));
    assert_eq!(circuit.closed().await, Error::Destroyed);
    assert!(!introductions.pass_on(&request));
    assert_eq!(world.embedded.overflowed_circuits(), 1);
}

/// Panics in its next dial, once that is asked for.
#[derive(Debug)]
struct Brittle(Arc<dyn Transport>, Arc<AtomicBool>);

impl Transport for Brittle {
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        match self.1.swap(false, Relaxed) {
            true => async { panic!("on purpose") }.boxed(),
            false => self.0.dial(address),
        }
    }

    fn listen(&self, at: SocketAddr) -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>> {
        self.0.listen(at)
    }
}

/// A network whose relays dial like that, once it has settled.
async fn start_brittle() -> (World, Network, Arc<AtomicBool>) {
    let breaks = Arc::<AtomicBool>::default();
    let mut world = World::start(4, &[], |settings| {
        let transport = &mut settings.network.host.transport;
        *transport = Arc::new(Brittle(transport.clone(), breaks.clone()));
    })
    .await;
    let network = world.visitor(HostLink::default()).await.network;
    tokio::time::sleep(Duration::from_secs(10)).await;
    (world, network, breaks)
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_handshake_costs_only_that_link() {
    let (mut world, network, breaks) = start_brittle().await;
    let [a, b, c] = world.targets();
    let specifiers = LinkSpecifiers::new(&[relay_place(99).listen], *b.identity());
    let elsewhere = Target { specifiers, ..b.clone() };
    for _ in 0..2 {
        breaks.store(true, Relaxed);
        assert_eq!(through(&network, &[&a, &elsewhere]).await.err(), Some(Error::Destroyed));
        assert!(!breaks.load(Relaxed));
    }
    assert!(through(&network, &[&a, &b, &c]).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_relay_that_is_named_without_its_ed25519_key_gets_no_second_link() {
    let (mut world, network, breaks) = start_brittle().await;
    let [a, b] = world.targets();
    let identity = RelayIdentity { ed25519: None, ..*b.identity() };
    let specifiers = LinkSpecifiers::new(b.specifiers.addresses(), identity);
    let by_rsa = Target { specifiers, kem_key: None, ..b.clone() };
    for next in [&b, &by_rsa] {
        assert!(through(&network, &[&a, next]).await.is_ok());
        breaks.store(true, Relaxed);
    }
}
