//! What our circuits share with tor's over time, and what a relay cannot talk us into.

use std::collections::HashSet;
use std::fs;
use std::time::{Duration, SystemTime};

use digest::Digest;
use tearless_channel::Role;
use tearless_channel::events::{CircuitStatus, EventKind};
use tearless_circuits::{Config, PostQuantum};
use tearless_dir::{Authorities, Purpose};
use tearless_lab::embedded::HostLink;
use tearless_proto::handshake::Protection;
use tokio::time::{sleep, timeout};
use tor_llcrypto::d::Sha3_256;

use crate::machine::{Machine, seen};
use crate::shortcuts::{built, fetch, spares};
use crate::world::{ECHO, HOUR, TYPICAL, UNPADDED, Visitor, World, round_trip};

const SECOND: Duration = Duration::from_secs(1);

fn open_circuits(visitor: &Visitor, role: Role) -> usize {
    let circuits = visitor.network.circuits();
    circuits.iter().filter(|(_, circuit)| circuit.role() == role).count()
}

/// Every relay here advertises `PqUpgrade`, as one that hunts for Tearless would. Without the pin,
/// the visitor is in the position of one on the public network.
#[tokio::test(start_paused = true)]
async fn a_relay_that_advertises_the_upgrade_is_not_asked_for_it_unless_the_operator_wants_that() {
    let mut world = World::start(8, &[], |_| {}).await;
    let address = world.service().await;
    for (post_quantum, is_pinned, post_quantum_relays, is_upgraded) in [
        (PostQuantum::Auto, false, None, false),
        (PostQuantum::Required, false, None, false),
        (PostQuantum::Auto, false, Some(true), true),
        (PostQuantum::Auto, true, None, true),
        (PostQuantum::Auto, true, Some(false), false),
    ] {
        let host = world.new_host(HostLink::default());
        let pin = host.authorities.pin.filter(|_| is_pinned);
        let authorities = Authorities { pin, ..host.authorities.clone() };
        let config = Config { authorities, post_quantum, post_quantum_relays, ..host };
        let visitor = Visitor::start(config, Default::default());
        round_trip(&mut visitor.connect(&address, ECHO).await.unwrap()).await;

        let view = visitor.network.directory().view().await;
        assert!(view.relays().all(|relay| relay.capabilities.post_quantum));
        let circuits = visitor.network.circuits();
        for (_, circuit) in circuits.iter().filter(|(_, it)| it.role() != Role::Directory) {
            for hop in circuit.hops().iter().take(circuit.path().len()) {
                assert_eq!(hop.protection != Protection::Classical, is_upgraded, "{hop}");
            }
        }
        let service = *visitor.client.circuits()[0].hops().last().unwrap();
        assert_eq!(service.protection, Protection::Hybrid);
    }
}

/// A middle's padding takes 7 to 90 ms. The acknowledgement comes from two hops beyond it, so it is
/// first if links take no time, and last if each takes 25 ms.
#[tokio::test(start_paused = true)]
async fn used_circuits_stay_open_for_as_long_as_tors_do() {
    let off = ("circpad_padding_disabled", 1);
    let reduced = ("circpad_padding_reduced", 1);
    for (delay, params, circuit_padding, introductions) in [
        (0, None, true, 1),
        (25, None, true, 0),
        (0, None, false, 0),
        (0, Some(off), true, 0),
        (0, Some(reduced), true, 0),
    ] {
        let delay = Duration::from_millis(delay);
        let mut world = World::public_with(8, delay, params.as_slice(), |_| {}).await;
        let address = world.service().await;
        let mut config = Config { circuit_padding, ..world.new_host(world.wire) };
        // A second try would leave circuits of its own.
        config.tuning.learned_timeouts = false;
        let visitor = Visitor::start(config, Default::default());
        let mut stream = visitor.connect(&address, ECHO).await.unwrap();
        let roles = [Role::ClientDirectory, Role::ClientIntroduction];
        let open = || roles.map(|role| open_circuits(&visitor, role));

        sleep(SECOND).await;
        assert_eq!(open(), [1, introductions], "{delay:?} {params:?}");
        sleep(590 * SECOND).await;
        assert_eq!(open(), [1, introductions]);
        sleep(45 * SECOND).await;
        assert_eq!(open(), [0, 0]);
        round_trip(&mut stream).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_identity_closes_the_used_circuits_at_the_next_sweep() {
    let mut world = World::start(8, &[], |_| {}).await;
    let address = world.service().await;
    let visitor = world.visitor(HostLink::default()).await;
    let _stream = visitor.connect(&address, ECHO).await.unwrap();
    sleep(60 * SECOND).await;
    assert!(open_circuits(&visitor, Role::ClientDirectory) > 0);
    visitor.network.new_identity();
    sleep(32 * SECOND).await;
    for role in [Role::ClientDirectory, Role::ClientIntroduction] {
        assert_eq!(open_circuits(&visitor, role), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn used_circuits_follow_max_circuit_dirtiness() {
    let mut world = World::typical(8, &[]).await;
    let address = world.service().await;
    let config = tearless_client::Config { max_dirtiness: 100 * SECOND, ..Default::default() };
    let visitor = world.visitor_with(TYPICAL, config).await;
    let _stream = visitor.connect(&address, ECHO).await.unwrap();
    let is_open =
        || [Role::Directory, Role::ClientDirectory].map(|it| open_circuits(&visitor, it) > 0);
    sleep(80 * SECOND).await;
    assert_eq!(is_open(), [true, true]);
    sleep(55 * SECOND).await;
    assert_eq!(is_open(), [false, false]);
}

/// Overdue circuits would be hedged, and the losers closed.
async fn start_without_hedging(world: &mut World) -> Machine {
    let machine = Machine::start(world, |config| config.proof_of_work = None).await;
    machine.with_network(|config| config.tuning.learned_timeouts = false).await
}

fn introduction_circuits(machine: &Machine) -> HashSet<u64> {
    let mut circuits = machine.network.circuits();
    circuits.retain(|(_, circuit)| circuit.role() == Role::ServiceIntroduction);
    circuits.into_iter().map(|(id, _)| id).collect()
}

#[tokio::test(start_paused = true)]
async fn a_start_closes_no_circuit_and_leaves_the_slowest_introduction_circuits_unused() {
    let mut world = World::typical(10, &[]).await;
    let machine = start_without_hedging(&mut world).await;
    let mut events = machine.network.events().subscribe();
    sleep(60 * SECOND).await;
    let closed = seen(&mut events, |kind| match kind {
        EventKind::Circuit(change) => match change.status {
            CircuitStatus::Closed(_) | CircuitStatus::Failed(_) => Some(change.role),
            _ => None,
        },
        _ => None,
    });
    assert_eq!(closed, []);
    let mut unused = machine.network.circuits();
    unused.retain(|(_, circuit)| circuit.role() == Role::Spare && circuit.path().len() == 4);
    // A point whose answer is late stays open beside the one that takes its place.
    let points = introduction_circuits(&machine).len();
    assert!(points >= 6 && !unused.is_empty() && points + unused.len() == 10, "{points}");
}

#[tokio::test(start_paused = true)]
async fn an_idle_client_launches_one_spare_a_second() {
    let mut world = World::typical(8, &[]).await;
    let mut config = world.new_host(TYPICAL);
    config.tuning.learned_timeouts = false;
    let visitor = Visitor::start(config, Default::default());
    visitor.network.directory().view().await;
    sleep(SECOND * 9 / 10).await;
    // The first may still be waiting for its link.
    assert!(open_circuits(&visitor, Role::Spare) <= 1);
    sleep(SECOND).await;
    assert_eq!(open_circuits(&visitor, Role::Spare), 2);
    sleep(SECOND).await;
    assert_eq!(open_circuits(&visitor, Role::Spare), 3);
}

#[tokio::test(start_paused = true)]
async fn a_new_service_keeps_two_spares_and_replaces_one_that_a_visitor_takes() {
    let mut world = World::typical(10, &[]).await;
    let machine = start_without_hedging(&mut world).await;
    sleep(30 * SECOND).await;
    let before = spares(&machine.network);
    let taken = machine.network.circuit_for(Role::ServiceRendezvous, Purpose::Rendezvous).await;
    assert!(before.len() == 2 && before.contains(&taken.unwrap()));
    sleep(5 * SECOND).await;
    assert_eq!(spares(&machine.network).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_wants_no_introduction_point_builds_no_circuit_to_one() {
    let mut world = World::typical(8, &[]).await;
    let machine = Machine::start(&mut world, |config| config.introduction_points = 0).await;
    let mut events = machine.network.events().subscribe();
    sleep(30 * SECOND).await;
    let roles: Vec<_> = seen(&mut events, built).iter().map(|circuit| circuit.role).collect();
    assert!(roles.contains(&Role::Spare) && !roles.contains(&Role::ServiceIntroduction));
}

#[tokio::test(start_paused = true)]
async fn each_period_has_introduction_points_of_its_own_which_close_with_it() {
    let mut world = World::typical(10, &UNPADDED).await;
    let machine = start_without_hedging(&mut world).await;
    sleep(60 * SECOND).await;
    let directory = machine.network.directory();
    let first_periods = directory.view().await.publication_periods();
    let mut before;
    // A period is dropped within 24 hours. The points' own timers do not count a skip.
    loop {
        before = introduction_circuits(&machine);
        let view = directory.view().await;
        world.skip(2 * HOUR, machine.clock());
        timeout(HOUR, directory.view_after(&view)).await.unwrap();
        sleep(60 * SECOND).await;
        let periods = directory.view().await.publication_periods();
        if periods.iter().any(|period| !first_periods.contains(period)) {
            break;
        }
    }
    let after = introduction_circuits(&machine);
    // As at a start, a late answer can add a point or two to a set.
    for changed in [&before - &after, &after - &before, &before & &after] {
        assert!((3..=5).contains(&changed.len()), "{before:?} {after:?}");
    }
    let visitor = world.visitor(TYPICAL).await;
    round_trip(&mut visitor.connect(&machine.address(), ECHO).await.unwrap()).await;
}

/// Such a file is made here from one of today's, by the layout in `docs/reference/files.md`.
#[tokio::test(start_paused = true)]
async fn stored_introduction_points_that_name_no_period_still_lead_to_the_service() {
    const WRITTEN_AT: std::ops::Range<usize> = 66..74;
    const CHECKSUM: std::ops::Range<usize> = 78..82;
    const PURPOSE: std::ops::Range<usize> = 197..229;
    let mut world = World::typical(8, &[]).await;
    let machine = Machine::published(&mut world).await;
    let visitor = world.visitor(TYPICAL).await;
    let address = machine.address();
    visitor.connect(&address, ECHO).await.unwrap();

    // The address, no rate limit, no single onion service, and no authorised clients.
    let terms = [&machine.service.address().as_ref()[..], &[0xff; 16], &[0; 2]].concat();
    let period = machine.network.directory().view().await.time_period().interval_num();
    let of_this_period = Sha3_256::digest([&terms[..], &period.to_be_bytes()].concat());
    let points = machine.config.directory.as_ref().unwrap().join("introduction_points");
    let rewrite = async {
        let mut rewritten = 0;
        for path in points.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let mut bytes = fs::read(&path).unwrap();
            if bytes.get(PURPOSE) != Some(&of_this_period[..]) {
                continue;
            }
            bytes[PURPOSE].copy_from_slice(&Sha3_256::digest(&terms));
            // The time must be that of the file's last change, however long this process stalls.
            while !is_dated_by_its_last_change(&path, &bytes[WRITTEN_AT])
                || fs::read(&path).unwrap() != bytes
            {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
                bytes[WRITTEN_AT].copy_from_slice(&now.to_be_bytes());
                let mut checksum = flate2::Crc::new();
                checksum.update(&bytes[CHECKSUM.end..]);
                checksum.update(&bytes[WRITTEN_AT]);
                bytes[CHECKSUM].copy_from_slice(&checksum.sum().to_be_bytes());
                fs::write(&path, &bytes).unwrap();
            }
            rewritten += 1;
        }
        assert!(rewritten >= 3);
    };
    let _machine = machine.restart(rewrite).await;
    sleep(5 * SECOND).await;
    let mut events = visitor.network.events().subscribe();
    round_trip(&mut visitor.connect(&address, ECHO).await.unwrap()).await;
    assert_eq!(seen(&mut events, fetch).len(), 0);
}

fn is_dated_by_its_last_change(path: &std::path::Path, milliseconds: &[u8]) -> bool {
    let dated = Duration::from_millis(u64::from_be_bytes(milliseconds.try_into().unwrap()));
    let changed = path.metadata().unwrap().modified().unwrap();
    changed.duration_since(SystemTime::UNIX_EPOCH).unwrap().abs_diff(dated) < SECOND / 2
}

#[tokio::test(start_paused = true)]
async fn a_refused_introduction_circuit_is_extended_while_it_has_relay_early_cells() {
    let mut world = World::public_with(10, TYPICAL.delay, &[], |relay| {
        relay.network.post_quantum = PostQuantum::Off;
    })
    .await;
    let machine = Machine::published(&mut world).await;
    let visitor = world.visitor(TYPICAL).await;
    visitor.connect(&machine.address(), ECHO).await.unwrap();
    machine.network.set_offline(true);
    sleep(SECOND).await;
    let mut events = visitor.network.events().subscribe();
    for _ in 0..4 {
        assert!(visitor.connect(&machine.address(), ECHO).await.is_err());
    }
    let mut introductions = seen(&mut events, built);
    introductions.retain(|circuit| circuit.role == Role::ClientIntroduction);
    let lengths: HashSet<_> = introductions.iter().map(|circuit| circuit.path.len()).collect();
    // Each further point takes three RELAY_EARLY cells, of which two or three were left.
    assert_eq!(lengths, [4, 5].into());
}

#[tokio::test(start_paused = true)]
async fn guards_are_on_disk_before_the_first_circuit_even_with_avoid_disk_writes() {
    let mut world = World::public(12, TYPICAL.delay).await;
    let machine = Machine::start(&mut world, |_| {}).await;
    machine.network.set_avoids_disk_writes(true);
    let guards = machine.guards().await;
    // A crash saves nothing more.
    let machine = machine.crash(sleep(SECOND)).await;
    assert_eq!(machine.guards().await, guards);
}
