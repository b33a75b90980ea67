//! Faults that tor has had, and that take a network to show (`docs/development/tor-fixes.md`).

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tearless_channel::events::{CircuitStatus, EventKind, TransferStep};
use tearless_channel::{Error, Role, http};
use tearless_client::Isolation;
use tearless_dir::Purpose;
use tearless_proto::onion::{
    Blinded, Cookie, Credential, Descriptor, PendingRendezvous, RendezvousPoint,
};
use tearless_proto::relay::{Command, EndReason};
use tearless_proto::{LinkSpecifiers, RelayIdentity};
use tokio::time::{sleep, timeout};

use crate::impostor::{Reply, impostor};
use crate::machine::{Machine, seen};
use crate::world::{ECHO, TYPICAL, Visitor, World, relay_place};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn no_reason_for_ending_a_directory_stream_makes_us_ask_again() {
    let mut world = World::public(4, TYPICAL.delay).await;
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = requests.clone();
    let answer = move |_: &str| {
        counted.fetch_add(1, Relaxed);
        Box::new(std::iter::empty()) as Reply
    };
    let server = impostor(world.new_host(TYPICAL), answer).await;
    let network = &world.visitor(TYPICAL).await.network;
    for reason in 1..=14 {
        let circuit = network.circuit_through(vec![server.clone()]).await.unwrap();
        let outcome = http::get(&circuit, &format!("/end/{reason}"), &[], 1024).await;
        assert!(matches!(outcome, Err(Error::BadReply(_))), "{}", EndReason(reason));
        assert_eq!(requests.swap(0, Relaxed), 1, "{}", EndReason(reason));
    }
}

#[tokio::test(start_paused = true)]
async fn a_circuit_keeps_its_isolation_though_its_first_stream_leaves_before_it_is_ready() {
    let mut world = World::public(8, TYPICAL.delay).await;
    let address = world.service().await;
    let visitor = world.visitor(TYPICAL).await;
    let isolation = Isolation { credentials: true, ..Isolation::default() };
    let connect = |user| visitor.connect_with(isolation, user, &address, ECHO);

    let leave_early = timeout(SECOND / 10, connect("alice"));
    let stay = async {
        sleep(SECOND / 20).await;
        connect("alice").await.unwrap()
    };
    let come_afterwards = async {
        sleep(SECOND / 5).await;
        connect("bob").await.unwrap()
    };
    let (left, _alice, _bob) = tokio::join!(leave_early, stay, come_afterwards);
    assert!(left.is_err());
    let streams = visitor.client.streams();
    let circuits: Vec<_> = streams.iter().filter_map(|stream| stream.circuit).collect();
    assert!(matches!(circuits[..], [alice, bob] if alice != bob), "{circuits:?}");
}

/// Sends the service one request to meet at a relay that does not exist.
async fn ask_to_meet_nowhere(visitor: &Visitor, machine: &Machine) {
    let network = &visitor.network;
    let address = machine.service.address();
    let mut events = network.events().subscribe();
    visitor.client.fetch_descriptor(address, Vec::new()).await;
    let texts = seen(&mut events, |kind| match kind {
        EventKind::Descriptor(transfer) => match transfer.step {
            TransferStep::Received(text) => Some(text),
            _ => None,
        },
        _ => None,
    });
    let view = network.directory().view().await;
    let blinded = Blinded::new(address, view.time_period()).unwrap();
    let (descriptor, _) = Descriptor::decode(&texts[0], &blinded, network.now()).unwrap();
    let point = &descriptor.introduction_points[0];
    let absent = RelayIdentity { rsa: [9; 20], ed25519: None };
    let place = RendezvousPoint {
        specifiers: LinkSpecifiers::new(&[relay_place(200).listen], absent),
        onion_key: [9; 32],
        cookie: Cookie([1; 20]),
    };
    let subcredential = &blinded.subcredential;
    let rng = &mut rand::rng();
    let (_, request) = PendingRendezvous::new(
        point,
        subcredential,
        Default::default(),
        &place,
        Credential::None,
        rng,
    )
    .unwrap();
    let relay = view.named_by_peer(&point.specifiers, point.onion_key).unwrap();
    let circuit = network.circuit(Purpose::Onion(&relay)).await.unwrap();
    circuit.request(Command::Introduce1, request, Command::IntroduceAck).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_rendezvous_circuit_that_fails_gets_one_replacement() {
    let two_tries = [("hs_service_max_rdv_failures", 2)];
    let mut world = World::public_with(8, TYPICAL.delay, &two_tries, |_| {}).await;
    let machine = Machine::published(&mut world).await;
    sleep(30 * SECOND).await;
    let visitor = world.visitor(TYPICAL).await;
    let mut events = machine.network.events().subscribe();
    ask_to_meet_nowhere(&visitor, &machine).await;
    sleep(120 * SECOND).await;
    let ended = seen(&mut events, |kind| match kind {
        EventKind::Circuit(change) if change.role == Role::ServiceRendezvous => {
            matches!(change.status, CircuitStatus::Failed(_) | CircuitStatus::Closed(_))
                .then_some(change.id)
        }
        _ => None,
    });
    assert_eq!((ended.len(), machine.service.status().requests.work.failed), (2, 1));
}
