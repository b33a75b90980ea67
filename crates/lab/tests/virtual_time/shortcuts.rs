//! What the shortcuts must not cost: paths, guards, and the descriptors that clients hold.

use std::collections::HashSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use tearless_channel::events::{CircuitChange, CircuitStatus, EventKind, Transfer, TransferStep};
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::{HedgedAttempts, Network};
use tearless_dir::Purpose;
use tokio::time::{Instant, sleep};

use crate::machine::{Machine, seen};
use crate::world::{ECHO, TYPICAL, UNPADDED, Visitor, World, round_trip};

const SECOND: Duration = Duration::from_secs(1);

pub fn built(kind: EventKind) -> Option<CircuitChange> {
    let EventKind::Circuit(change) = kind else { return None };
    (change.status == CircuitStatus::Built).then_some(change)
}

pub fn fetch(kind: EventKind) -> Option<()> {
    matches!(kind, EventKind::Descriptor(Transfer { step: TransferStep::Requested, .. }))
        .then_some(())
}

#[tokio::test(start_paused = true)]
async fn spares_and_hedged_attempts_have_tors_lengths_guard_and_vanguards() {
    let mut world = World::typical(12, &[]).await;
    let machine = Machine::start(&mut world, |_| {}).await;
    let visitor = Visitor::start(world.new_host(TYPICAL), Default::default());
    let mut subscriptions =
        [machine.network.events().subscribe(), visitor.network.events().subscribe()];
    sleep(10 * SECOND).await;
    let address = machine.address();
    for _ in 0..4 {
        let visits = join_all((0..5).map(|_| visitor.connect(&address, ECHO))).await;
        assert!(visits.iter().all(Result::is_ok));
    }
    for events in &mut subscriptions {
        let mut circuits = seen(events, built);
        circuits.retain(|circuit| circuit.role != Role::Directory);
        assert!(circuits.len() > 40);
        for CircuitChange { role, path, .. } in &circuits {
            let is_short = matches!(role, Role::Spare | Role::Test | Role::ClientRendezvous);
            assert_eq!(path.len(), if is_short { 3 } else { 4 }, "{role:?}");
        }
        let distinct = |hop: usize| circuits.iter().map(|it| it.path[hop]).collect::<HashSet<_>>();
        let [guards, vanguards, middles] = [0, 1, 2].map(|hop| distinct(hop).len());
        assert!(guards == 1 && vanguards <= 4 && middles > 6, "{guards}, {vanguards}, {middles}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_descriptor_from_before_a_restart_still_leads_to_the_service() {
    let mut world = World::typical(8, &[]).await;
    let mut machine = Machine::published(&mut world).await;
    let visitor = world.visitor(TYPICAL).await;
    let address = machine.address();
    visitor.connect(&address, ECHO).await.unwrap();
    let mut events = visitor.network.events().subscribe();
    for _ in 0..2 {
        machine = machine.restart(sleep(SECOND)).await;
        sleep(3 * SECOND).await;
        round_trip(&mut visitor.connect(&address, ECHO).await.unwrap()).await;
    }
    assert_eq!(seen(&mut events, fetch).len(), 0);
    // The directories took the new descriptors, so the revisions went on rising.
    let directories = machine.service.status().directories;
    assert!(directories.len() == 2 && directories.iter().all(|count| count.have == count.want));
}

#[tokio::test(start_paused = true)]
async fn asking_again_soon_cannot_be_made_into_a_stream_of_circuits() {
    let mut world = World::typical(8, &[]).await;
    let absent = Machine::start(&mut world, |_| {}).await.address();
    let visitor = world.visitor(TYPICAL).await;
    let mut events = visitor.network.events().subscribe();
    let began = Instant::now();
    let mut rounds = Vec::new();
    while began.elapsed() < 600 * SECOND {
        assert_eq!(visitor.connect(&absent, ECHO).await.err(), Some(0xf0));
        if !seen(&mut events, fetch).is_empty() {
            rounds.push(began.elapsed());
        }
        sleep(5 * SECOND).await;
    }
    assert!(rounds[1] < 15 * SECOND && rounds.len() < 25, "{rounds:?}");
}

#[tokio::test(start_paused = true)]
async fn an_overdue_attempt_is_hedged_and_may_still_win() {
    let mut world = World::typical(6, &[]).await;
    let visitor = world.visitor(TYPICAL).await;
    let network = &visitor.network;
    sleep(10 * SECOND).await;
    let estimate = network.timeouts().estimate(4);
    assert!(estimate < 2 * SECOND);
    // Each case gives every attempt's time as a multiple of the estimate, the attempt that wins, and
    // how many are made.
    for (takes, winner, made) in
        [([0.9, 0.1, 0.1], 0, 1), ([9.0, 0.5, 0.1], 1, 2), ([2.5, 9.0, 9.0], 0, 3)]
    {
        let attempts = AtomicUsize::new(0);
        let won = HedgedAttempts::new(network).first_success(3, |timer, number| {
            attempts.fetch_add(1, Relaxed);
            let step = async move {
                sleep(estimate.mul_f32(takes[number])).await;
                Ok::<_, Error>(number)
            };
            async move { timer.step(4, step).await }
        });
        assert_eq!((won.await, attempts.load(Relaxed)), (Ok(winner), made));
    }
}

pub fn spares(network: &Network) -> Vec<Circuit> {
    // An introduction circuit that was left unused has four hops.
    let is_usable = |circuit: &Circuit| circuit.path().len() == 3;
    let circuits = network.circuits().into_iter().map(|entry| entry.1);
    circuits
        .filter(|circuit| circuit.role() == Role::Spare && circuit.is_built())
        .filter(is_usable)
        .collect()
}

/// The counts are those of tor 0.4.9.11. This network has no exits, so it gets no exit circuits.
#[tokio::test(start_paused = true)]
async fn an_idle_client_or_service_keeps_as_many_circuits_as_tor() {
    const MINUTE: Duration = Duration::from_secs(60);
    let mut world = World::public_with(8, TYPICAL.delay, &UNPADDED, |_| {}).await;
    let machine = Machine::published(&mut world).await;
    let client = world.visitor(TYPICAL).await;
    // Circuits to directories come and go, and a spare is replaced at once.
    let counts = async || {
        let count = |network: &Network| {
            let is_kept = |role| matches!(role, Role::Spare | Role::ServiceIntroduction);
            network.circuits().iter().filter(|(_, circuit)| is_kept(circuit.role())).count()
        };
        let mut samples = Vec::new();
        for _ in 0..15 {
            sleep(2 * SECOND).await;
            samples.push([count(&client.network), count(&machine.network)]);
        }
        samples.sort_unstable();
        samples[7]
    };
    assert_eq!(counts().await, [3, 6 + 4 + 2]);

    let meet = |_| machine.network.circuit_for(Role::ServiceRendezvous, Purpose::Rendezvous);
    drop(join_all((0..32).map(meet)).await);
    sleep(20 * SECOND).await;
    assert_eq!(spares(&machine.network).len(), 32);
    let latest_fetch = || {
        let circuits = machine.network.circuits();
        circuits.iter().rfind(|(_, it)| it.role() == Role::ClientDirectory).map(|&(id, _)| id)
    };
    sleep(3 * MINUTE).await;
    let before_shrinking = latest_fetch();
    sleep(2 * MINUTE).await;
    // As in tor, a third spare that is already there is not closed. The service's fetch of its own
    // descriptor, at a random time, may use it up.
    let shrunk = counts().await;
    if shrunk != [3, 6 + 4 + 2] || latest_fetch() == before_shrinking {
        assert_eq!(shrunk, [3, 6 + 4 + 3]);
    }

    // The service is new for 30 to 60 minutes. Spares that are built late in that time outlast it,
    // so the third must come without waiting for one of them to close.
    sleep(20 * MINUTE).await;
    for _ in 0..3 {
        drop(meet(0).await);
        sleep(10 * SECOND).await;
    }
    sleep(38 * MINUTE).await;
    assert_eq!(counts().await, [0, 6 + 3]);
}

#[tokio::test(start_paused = true)]
async fn a_new_identity_has_new_spares_and_new_vanguards() {
    let mut world = World::typical(12, &[]).await;
    let visitor = world.visitor(TYPICAL).await;
    let mut vanguards = HashSet::new();
    for _ in 0..8 {
        sleep(3 * SECOND).await;
        let old = spares(&visitor.network);
        vanguards.extend(old.iter().map(|spare| *spare.path()[1].identity()));
        visitor.client.new_identity();
        let next = visitor.network.circuit_for(Role::ClientRendezvous, Purpose::Rendezvous).await;
        assert!(old.len() == 3 && !old.contains(&next.unwrap()));
    }
    assert!(vanguards.len() > 4);
}

#[tokio::test(start_paused = true)]
async fn a_page_full_of_addresses_has_few_circuits_built_at_once() {
    let mut world = World::typical(8, &[]).await;
    let visitor = world.visitor(TYPICAL).await;
    sleep(3 * SECOND).await;
    let network = &visitor.network;
    let mut events = visitor.network.events().subscribe();
    let build = |_| network.circuit_for(Role::ClientRendezvous, Purpose::Rendezvous);
    assert!(join_all((0..200).map(build)).await.iter().all(Result::is_ok));
    let mut pending = HashSet::new();
    let mut most = 0;
    seen(&mut events, |kind| {
        let EventKind::Circuit(change) = kind else { return None::<()> };
        match change.status {
            CircuitStatus::Launched if change.role != Role::Spare => _ = pending.insert(change.id),
            CircuitStatus::Launched | CircuitStatus::Extended => {}
            _ => _ = pending.remove(&change.id),
        }
        most = most.max(pending.len());
        None
    });
    assert!((16..=32).contains(&most), "{most}");
}

#[tokio::test(start_paused = true)]
async fn ending_introduction_circuits_draws_no_more_paths_than_tor_would() {
    let mut world = World::typical(10, &[]).await;
    let machine = Machine::published(&mut world).await;
    let mut events = machine.network.events().subscribe();
    let mut paths = 0;
    for _ in 0..600 {
        let circuits = machine.network.circuits().into_iter().map(|entry| entry.1);
        let of_points =
            circuits.filter(|it| it.role() == Role::ServiceIntroduction && it.is_built());
        of_points.for_each(|circuit| circuit.close());
        sleep(SECOND).await;
        let built = seen(&mut events, built);
        paths += built.iter().filter(|it| it.role == Role::ServiceIntroduction).count();
    }
    assert!((2 * 28..=4 * 28).contains(&paths), "{paths}");
}
