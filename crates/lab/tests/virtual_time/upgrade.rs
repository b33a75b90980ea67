//! What the post-quantum upgrade costs in flights, and what becomes of one that is never finished.

use std::time::Duration;

use futures::future::join_all;
use tearless_channel::Error;
use tearless_channel::events::{EventKind, VisitStep};
use tearless_channel::link::CircuitPort;
use tearless_circuits::PostQuantum;
use tearless_dir::Purpose;
use tearless_host::key_rng;
use tearless_lab::embedded::HostLink;
use tearless_proto::circuit::Circuit;
use tearless_proto::link::{Padding, PaddingLevel};
use tearless_proto::relay::Command;
use tearless_proto::{Params, Target};
use tokio::time::{Instant, sleep, timeout};

use crate::machine::Machine;
use crate::world::{ECHO, TYPICAL, UNPADDED, Visitor, World, round_trip};

const DELAY: Duration = Duration::from_millis(100);

/// Only the client's own links are slow, so the time that a step takes counts its flights.
#[tokio::test(start_paused = true)]
async fn the_upgrade_adds_no_flight_to_a_circuit_or_to_an_onion_connection() {
    let mut world = World::start(6, &[], |_| {}).await;
    let address = world.service().await;
    let mut flights = Vec::new();
    let mut shown = Vec::new();
    for mode in [PostQuantum::Off, PostQuantum::Auto, PostQuantum::Strict] {
        world.post_quantum = mode;
        // Spare circuits would hide the flights of their hops.
        let mut host = world.new_host(HostLink { delay: DELAY, rate: None });
        host.tuning.pool = false;
        let visitor = Visitor::start(host, Default::default());
        // This opens the link and fetches the descriptor.
        let _first = visitor.connect(&address, ECHO).await.unwrap();

        let began = Instant::now();
        let circuit = visitor.network.circuit(Purpose::Rendezvous).await.unwrap();
        let cookie = rand::random::<[u8; 20]>().to_vec();
        circuit
            .request(Command::EstablishRendezvous, cookie, Command::RendezvousEstablished)
            .await
            .unwrap();
        let built = began.elapsed();
        let _second = visitor.connect(&address, ECHO).await.unwrap();
        flights.push(
            [built, began.elapsed() - built].map(|time| time.as_millis() / DELAY.as_millis()),
        );
        let hops = visitor.client.circuits().remove(0).hops();
        shown.push(format!("{} {}", hops[0], hops[3]));
    }
    // Three hops and a request; then four hops, the introduction and the stream.
    assert_eq!(flights, [[8, 12]; 3]);
    let expected = [
        "ntor-v3/CGO hs-ntor/CGO",
        "ntor-v3+ML-KEM/CGO-256 hs-ntor+ML-KEM/CGO-256",
        "ntor-v3+ML-KEM-auth/CGO-256 hs-ntor+ML-KEM/CGO-256",
    ];
    assert_eq!(shown, expected);
}

/// The round trips between the rendezvous and an open stream, on a new circuit that is upgraded.
async fn round_trips_to_open(visitor: &Visitor, address: &str) -> u32 {
    let mut events = visitor.network.events().subscribe();
    let earlier = visitor.client.circuits();
    let rendezvous = async {
        while !matches!(
            events.recv().await.unwrap().kind,
            EventKind::Visit(_, VisitStep::Joined(_))
        ) {}
        Instant::now()
    };
    let (stream, joined) = tokio::join!(visitor.connect(address, ECHO), rendezvous);
    let opening = joined.elapsed();
    let circuit = visitor.client.circuits().into_iter().find(|it| !earlier.contains(it)).unwrap();
    assert_eq!(circuit.hops().last().unwrap().to_string(), "hs-ntor+ML-KEM/CGO-256");
    opening.div_duration_f32(round_trip(&mut stream.unwrap()).await).round() as u32
}

#[tokio::test(start_paused = true)]
async fn a_key_that_a_restart_has_lost_costs_one_round_trip_and_never_the_upgrade() {
    let mut world = World::typical(8, &UNPADDED).await;
    let machine = Machine::published(&mut world).await;
    let visitor = world.visitor(TYPICAL).await;
    let address = machine.address();
    assert_eq!(round_trips_to_open(&visitor, &address).await, 1);

    let _machine = machine.restart(sleep(Duration::from_secs(1))).await;
    sleep(Duration::from_secs(60)).await;
    assert_eq!(round_trips_to_open(&visitor, &address).await, 2);
    let newcomer = world.visitor(TYPICAL).await;
    assert_eq!(round_trips_to_open(&newcomer, &address).await, 1);
}

async fn destroyed(port: &CircuitPort) {
    while port.collect(&mut Vec::new()).end != Some(Error::Destroyed) {
        port.wake().notified().await;
    }
}

#[tokio::test(start_paused = true)]
async fn half_finished_upgrades_hold_bounded_memory_and_time_out() {
    const CIRCUITS: usize = 400;
    const LIMIT: usize = 1 << 20;
    let mut world = World::start(4, &[], |settings| settings.network.memory_limit = LIMIT).await;
    let [relay]: [Target; 1] = world.targets();
    let visitor = world.visitor(HostLink::default()).await;
    let padding = Padding::new(PaddingLevel::Off, &Params::default());
    let link = visitor.network.links().get(&relay.specifiers, padding).await.unwrap();

    // Each asks for the upgrade, and never sends its ciphertext.
    let mut ports = Vec::new();
    for _ in 0..CIRCUITS {
        let port = link.open().unwrap();
        port.send(&mut vec![
            Circuit::new(Default::default()).create(&relay, &mut key_rng()).unwrap(),
        ]);
        ports.push(port);
        sleep(Duration::from_millis(1)).await;
    }
    let open_after = async |seconds| {
        let waits = ports.iter().map(|port| timeout(Duration::from_secs(seconds), destroyed(port)));
        join_all(waits).await.iter().filter(|ended| ended.is_err()).count()
    };
    let held = open_after(1).await;
    assert!((1..=LIMIT / 8192).contains(&held), "{held} were kept");
    assert_eq!([open_after(25).await, open_after(5).await], [held, 0]);
    assert!(visitor.network.circuit_through(vec![relay]).await.is_ok());
}
