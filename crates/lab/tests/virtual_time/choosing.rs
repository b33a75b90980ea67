//! The options that choose relays, as they change under a running client or service.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use tearless_channel::events::{EventKind, Transfer, TransferStep};
use tearless_channel::{Circuit, Error, Failure, Role};
use tearless_circuits::{Config, Network};
use tearless_client::IsolationToken;
use tearless_dir::{PathError, Purpose, RelaySet};
use tearless_proto::Target;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::machine::{Machine, seen};
use crate::shortcuts::{built, fetch, spares};
use crate::world::{ECHO, HOUR, TYPICAL, World, round_trip};

const SETTLE: Duration = Duration::from_secs(30);

type Relay = [u8; 20];

fn set(relays: &[Relay]) -> RelaySet {
    let fingerprints = relays.iter().map(|relay| data_encoding::HEXUPPER.encode(relay));
    Vec::from_iter(fingerprints).join(",").parse().unwrap()
}

fn hops(path: &[Target]) -> Vec<Relay> {
    path.iter().map(|hop| hop.identity().rsa).collect()
}

fn change(network: &Network, adjust: impl FnOnce(&mut Config)) {
    let mut config = Config::clone(&network.config());
    adjust(&mut config);
    network.reconfigure(config);
}

fn circuits(network: &Network, role: Role) -> Vec<Circuit> {
    let all = network.circuits().into_iter().map(|entry| entry.1);
    all.filter(|circuit| circuit.role() == role).collect()
}

/// The number and the relays of each circuit. Unlike a [`Circuit`], that keeps nothing open.
fn paths(network: &Network, role: Role) -> BTreeSet<(u64, Vec<Relay>)> {
    circuits(network, role).iter().map(|it| (it.id(), hops(it.path()))).collect()
}

/// The relays that none of the circuits of `network` has as its guard.
async fn other_than_guards(network: &Network) -> Vec<Relay> {
    let mut guards = HashSet::new();
    for _ in 0..24 {
        guards.insert(hops(network.circuit(Purpose::Rendezvous).await.unwrap().path())[0]);
    }
    let all: Vec<_> = network.directory().view().await.relays().collect();
    hops(&all).into_iter().filter(|relay| !guards.contains(relay)).collect()
}

/// The test does what the vanguards add-on does.
#[tokio::test(start_paused = true)]
async fn new_layers_cost_a_service_only_the_circuits_that_break_them() {
    let mut world = World::public(16, TYPICAL.delay).await;
    let machine = Machine::published(&mut world).await;
    let network = &machine.network;
    let visitor = world.visitor(TYPICAL).await;
    let mut early = visitor.connect(&machine.address(), ECHO).await.unwrap();
    let relays = other_than_guards(network).await;
    let introductions = || paths(network, Role::ServiceIntroduction);
    let points = || BTreeSet::from_iter(introductions().iter().map(|it| *it.1.last().unwrap()));
    let first_points = points();
    let mut visitors_events = visitor.network.events().subscribe();

    let set_layers = async |layer2: &[Relay], layer3: &[Relay]| {
        change(network, |config| {
            config.rules.layer2_nodes = set(layer2);
            config.rules.layer3_nodes = set(layer3);
        });
        sleep(SETTLE).await;
        assert_eq!((introductions().len(), points()), (6, first_points.clone()));
        assert!(!paths(network, Role::Spare).is_empty());
        for (_, path) in introductions().union(&paths(network, Role::Spare)) {
            assert!(layer2.contains(&path[1]) && layer3.contains(&path[2]));
        }
    };
    let (layer2, layer3) = (&relays[..4], &relays[4..10]);
    set_layers(layer2, layer3).await;
    let mut events = network.events().subscribe();
    set_layers(layer2, layer3).await;
    set_layers(layer2, &relays[4..11]).await;
    assert!(seen(&mut events, built).iter().all(|circuit| circuit.role == Role::Directory));

    let before = introductions();
    let retired = before.first().unwrap().1[2];
    let rest: Vec<_> = layer3.iter().copied().filter(|&relay| relay != retired).collect();
    set_layers(layer2, &rest).await;
    for circuit in &before {
        assert_eq!(introductions().contains(circuit), circuit.1[2] != retired);
    }

    round_trip(&mut early).await;
    round_trip(&mut visitor.connect(&machine.address(), ECHO).await.unwrap()).await;
    assert!(seen(&mut visitors_events, fetch).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_service_leaves_excluded_relays_but_meets_a_visitor_at_any() {
    let mut world = World::public(16, TYPICAL.delay).await;
    let machine = Machine::published(&mut world).await;
    let network = &machine.network;
    let others = other_than_guards(network).await;
    let points = machine.introductions().into_iter().map(|path| hops(&path)[3]);
    let excluded: Vec<_> = points.filter(|point| others.contains(point)).collect();
    let mut events = network.events().subscribe();
    change(network, |config| {
        config.rules.exclude_nodes = set(&excluded);
        config.rules.strict_nodes = true;
    });
    sleep(SETTLE).await;
    assert_eq!(machine.service.status().introduction_points.have, 3);
    let is_clean = |path: &[Relay]| path.iter().all(|hop| !excluded.contains(hop));
    assert!(machine.introductions().iter().all(|path| is_clean(&hops(path))));
    let uploads = seen(&mut events, |kind| match kind {
        EventKind::Descriptor(Transfer { directory, step: TransferStep::Uploaded, .. }) => {
            Some(directory.rsa)
        }
        _ => None,
    });
    assert!(!uploads.is_empty() && is_clean(&uploads));

    let view = network.directory().view().await;
    let named = view.relays().find(|relay| excluded.contains(&relay.identity().rsa)).unwrap();
    let reach = async |role| network.circuit_for(role, Purpose::Onion(&named)).await;
    assert!(is_clean(&hops(reach(Role::ServiceRendezvous).await.unwrap().path())[..3]));
    let refusal = reach(Role::ServiceDirectory).await.err();
    assert!(matches!(refusal, Some(Error::Path(PathError::RuledOut(_)))));
}

#[tokio::test(start_paused = true)]
async fn a_used_circuit_that_breaks_a_new_rule_keeps_its_streams_and_gets_no_more() {
    let mut world = World::public(12, TYPICAL.delay).await;
    let machine = Machine::published(&mut world).await;
    let visitor = world.visitor(TYPICAL).await;
    let token = IsolationToken::new();
    let connect = async || visitor.client.connect(&machine.address(), ECHO, token).await.unwrap();
    let mut first = connect().await;
    let path = hops(first.circuit().path());
    let others = other_than_guards(&visitor.network).await;
    let elsewhere = *others.iter().find(|relay| !path.contains(relay)).unwrap();

    change(&visitor.network, |config| config.rules.exclude_nodes = set(&[elsewhere]));
    assert_eq!(connect().await.circuit().id(), first.circuit().id());
    change(&visitor.network, |config| config.rules.layer2_nodes = set(&[elsewhere]));
    change(&visitor.network, |config| config.rules.exclude_nodes = RelaySet::default());
    assert_eq!(hops(connect().await.circuit().path())[1], elsewhere);
    first.write_u8(7).await.unwrap();
    first.flush().await.unwrap();
    assert_eq!(first.read_u8().await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_spare_that_is_being_built_is_not_extended_to_a_relay_that_has_been_excluded() {
    let mut world = World::public(12, TYPICAL.delay).await;
    let visitor = world.visitor(TYPICAL).await;
    let network = &visitor.network;
    let unfinished = async {
        loop {
            let spares = circuits(network, Role::Spare);
            if let Some(spare) = spares.into_iter().find(|spare| spare.hops().len() == 1) {
                return spare;
            }
            sleep(TYPICAL.delay / 5).await;
        }
    };
    let spare = timeout(HOUR, unfinished).await.unwrap();
    let excluded = hops(spare.path())[2];
    change(network, |config| config.rules.exclude_nodes = set(&[excluded]));
    sleep(SETTLE).await;
    assert!(spare.hops().len() < 3);
    drop(spare);
    sleep(SETTLE).await;
    assert_eq!(paths(network, Role::Spare).len(), 3);
    assert!(paths(network, Role::Spare).iter().all(|(_, path)| !path.contains(&excluded)));
}

#[tokio::test(start_paused = true)]
async fn an_excluded_introduction_point_is_a_last_resort_unless_strict_nodes_is_set() {
    let mut world = World::public(16, TYPICAL.delay).await;
    let machine = Machine::published(&mut world).await;
    let visitor = world.visitor(TYPICAL).await;
    let network = &visitor.network;
    let visit = async || {
        let mut events = network.events().subscribe();
        let outcome = visitor.client.connect(&machine.address(), ECHO, IsolationToken::new()).await;
        let mut circuits = seen(&mut events, built);
        circuits.retain(|circuit| circuit.role == Role::ClientIntroduction);
        let points = circuits.iter().map(|circuit| circuit.path.last().unwrap().rsa).collect();
        outcome.map(|_| points).map_err(|error| error.failure)
    };
    let mut points = BTreeSet::new();
    while points.len() < 3 {
        let used: Vec<Relay> = visit().await.unwrap();
        points.extend(used);
    }
    let points = Vec::from_iter(points);

    change(network, |config| config.rules.exclude_nodes = set(&points[1..]));
    for _ in 0..10 {
        assert!(visit().await.unwrap().iter().all(|point| *point == points[0]));
    }
    change(network, |config| config.rules.exclude_nodes = set(&points));
    visit().await.unwrap();
    change(network, |config| config.rules.strict_nodes = true);
    let Err(Failure::Network(Error::Path(PathError::RuledOut(cause)))) = visit().await else {
        panic!("the visit was not refused");
    };
    assert!(cause.contains("StrictNodes"));
}

#[tokio::test(start_paused = true)]
async fn spares_and_full_vanguards_can_be_turned_on_and_off() {
    let mut world = World::public(16, TYPICAL.delay).await;
    let machine = Machine::published(&mut world).await;
    let network = &machine.network;
    for is_on in [false, true] {
        change(network, |config| config.tuning.pool = is_on);
        sleep(SETTLE).await;
        assert_eq!(!spares(network).is_empty(), is_on);
    }
    for (is_on, length) in [(true, 5), (false, 4)] {
        change(network, |config| config.full_vanguards = is_on);
        sleep(SETTLE).await;
        let visitor = world.visitor(TYPICAL).await;
        let mut stream = visitor.connect(&machine.address(), ECHO).await.unwrap();
        round_trip(&mut stream).await;
        assert_eq!(paths(network, Role::ServiceRendezvous).last().unwrap().1.len(), length);
    }
}
