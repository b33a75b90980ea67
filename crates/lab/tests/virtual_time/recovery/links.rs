//! One link to each guard, and no ban, whatever the network or a peer does to a busy service.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use tearless_channel::Role;
use tearless_channel::events::{CircuitChange, CircuitStatus};
use tearless_dir::Purpose;
use tearless_host::{Bandwidth, Throttle};
use tearless_proto::link::{Padding, PaddingLevel};
use tearless_proto::{LinkSpecifiers, Params, RelayIdentity};
use tokio::time::{Instant, timeout};

use super::*;
use crate::machine::Trouble;
use crate::simulation::hostile::{Attack, withstand};

const SECOND: Duration = Duration::from_secs(1);

/// The most connections from the machine that any relay counts.
fn most_links(world: &mut World, machine: &Machine) -> usize {
    let relays = world.embedded.relays().iter();
    relays.map(|relay| relay.punishments.connections_from(machine.ip) as usize).max().unwrap()
}

async fn stall(machine: &Machine, length: Duration) {
    machine.trouble.send_modify(|now| now.lossy = true);
    sleep(length).await;
    machine.trouble.send_modify(|now| now.lossy = false);
}

fn launches(kind: EventKind) -> Option<()> {
    matches!(kind, EventKind::Circuit(CircuitChange { status: CircuitStatus::Launched, .. }))
        .then_some(())
}

#[tokio::test(start_paused = true)]
async fn both_guards_are_used_and_an_idle_service_asks_them_for_nothing() {
    let (_world, machine) = start(8, &[]).await;
    assert_eq!(machine.guards().await.len(), 2);
    sleep(10 * SECOND).await;
    let before = machine.network.link_state().traffic().written;
    sleep(MINUTE).await;
    // Padding comes after 1.5 seconds at the earliest, and on average after more than five.
    let cells = (machine.network.link_state().traffic().written - before) / 514;
    assert!(cells <= 2 * 20, "{cells}");
}

#[tokio::test(start_paused = true)]
async fn a_busy_service_waits_out_short_stalls_on_the_links_that_it_has() {
    let (mut world, machine) = start(8, &[]).await;
    let _visitors = machine.keep_busy();
    sleep(25 * SECOND).await;
    machine.take_dials();
    for seconds in [2, 2, 2, 2, 6, 12] {
        stall(&machine, seconds * SECOND).await;
        sleep(5 * SECOND).await;
    }
    assert!(machine.time_to_serve(|| world.new_host(TYPICAL)).await <= PROMISE);
    assert_eq!((machine.take_dials(), most_links(&mut world, &machine)), (vec![], 1));
    assert!(
        !world.embedded.has_banned(machine.ip)
            && machine.network.link_state().paced_for().is_none()
    );
}

#[tokio::test(start_paused = true)]
async fn the_old_link_is_reset_before_the_first_circuit_on_the_new() {
    let (mut world, machine) = start(8, &[]).await;
    let _visitors = machine.keep_busy();
    sleep(5 * SECOND).await;
    // Neither end's next retry comes before a minute has passed.
    stall(&machine, 35 * SECOND).await;
    machine.network.circuit(Purpose::Rendezvous).await.unwrap();
    assert_eq!(most_links(&mut world, &machine), 1);
}

#[tokio::test(start_paused = true)]
async fn while_a_guard_counts_a_dropped_link_a_busy_service_stays_within_its_bucket() {
    let (mut world, machine) = start(8, &[]).await;
    machine.trouble.send_modify(|now| (now.loses_resets, now.is_behind_nat) = (true, true));
    let visitors = machine.keep_busy();
    sleep(25 * SECOND).await;
    stall(&machine, 70 * SECOND).await;
    assert!(machine.time_to_serve(|| world.new_host(TYPICAL)).await <= SILENT_PROMISE);
    assert_eq!(most_links(&mut world, &machine), 2);
    sleep(MINUTE).await;
    drop(visitors);
    sleep(machine.network.link_state().paced_for().unwrap()).await;
    assert_eq!(most_links(&mut world, &machine), 1);
    assert_is_not_paced(&machine).await;
    assert!(!world.embedded.has_banned(machine.ip));
}

/// Once their buckets are empty, paced guards give it only 40 circuits in ten seconds.
async fn assert_is_not_paced(machine: &Machine) {
    let _visitors = machine.keep_busy();
    sleep(25 * SECOND).await;
    let mut events = machine.network.events().subscribe();
    sleep(10 * SECOND).await;
    assert!(seen(&mut events, launches).len() > 60);
    assert_eq!(machine.network.link_state().paced_for(), None);
}

#[tokio::test(start_paused = true)]
async fn links_that_a_firewall_forgets_in_an_outage_are_ended_at_the_guard_and_cost_no_pacing() {
    let (mut world, machine) = start(8, &[]).await;
    machine.trouble.send_modify(|now| now.router_resets += 1);
    stall(&machine, MINUTE).await;
    assert!(machine.time_to_serve(|| world.new_host(TYPICAL)).await <= SILENT_PROMISE);
    assert_eq!(machine.guards().await.len(), 2);
    assert_is_not_paced(&machine).await;
    assert_eq!(most_links(&mut world, &machine), 1);
    assert!(!world.embedded.has_banned(machine.ip));
}

#[tokio::test(start_paused = true)]
async fn links_whose_end_cannot_be_proved_are_allowed_for_until_the_guard_gives_them_up() {
    let router_reboots = Trouble { is_behind_nat: true, ..Trouble::default() };
    let firewall_blocks = Trouble { blocks_used_ports: true, ..Trouble::default() };
    for trouble in [router_reboots, firewall_blocks] {
        let (mut world, machine) = start(8, &[]).await;
        machine.trouble.send_replace(trouble);
        assert_eq!(machine.guards().await.len(), 2);
        machine.trouble.send_modify(|now| now.router_resets += 1);
        stall(&machine, MINUTE).await;
        sleep(13 * MINUTE).await;
        assert_eq!(most_links(&mut world, &machine), 2);
        let _visitors = machine.keep_busy();
        assert_recovers(&mut world, &machine, "forgotten links").await;
    }
}

/// The guard counts the proof as a second connection, and times the old link out after 21 minutes.
#[tokio::test(start_paused = true)]
async fn a_late_proof_is_paced_for_and_none_is_made_for_a_link_that_has_timed_out() {
    let (_world, machine) = start(8, &[]).await;
    for (minutes, is_proof_open) in [(22, false), (19, true)] {
        machine.trouble.send_modify(|now| (now.unplugged, now.blocks_used_ports) = (true, true));
        sleep(minutes * MINUTE).await;
        machine.trouble.send_modify(|now| now.unplugged = false);
        sleep(3 * MINUTE).await;
        assert_eq!(machine.network.link_state().paced_for().is_some(), is_proof_open, "{minutes}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_service_that_wakes_behind_a_router_knows_that_its_buckets_have_refilled() {
    let (mut world, machine) = start(8, &[]).await;
    machine.trouble.send_modify(|now| now.is_behind_nat = true);
    let visitors = machine.keep_busy();
    sleep(MINUTE).await;
    drop(visitors);
    machine.trouble.send_modify(|now| now.router_resets += 1);
    world.skip(5 * MINUTE, machine.clock());
    // Empty buckets would give half as many in this time.
    let crowd = join_all((0..60).map(|_| machine.network.circuit(Purpose::Rendezvous)));
    sleep(5 * SECOND).await;
    assert!(timeout(3 * SECOND, crowd).await.is_ok());
    assert_eq!(most_links(&mut world, &machine), 2);
    let _visitors = machine.keep_busy();
    assert_recovers(&mut world, &machine, "a sleep").await;
}

#[tokio::test(start_paused = true)]
async fn a_busy_service_that_crashes_or_stops_in_an_outage_comes_back_within_the_buckets() {
    for (is_orderly, seconds) in [(false, 9), (true, 9)] {
        let (mut world, machine) = start(8, &[]).await;
        let visitors = machine.keep_busy();
        let trouble = machine.trouble.clone();
        sleep(25 * SECOND).await;
        trouble.send_modify(|now| (now.lossy, now.loses_resets) = (true, true));
        sleep(seconds * SECOND).await;
        drop(visitors);
        let network_returns = sleep(SECOND).map(|()| trouble.send_modify(|now| now.lossy = false));
        let machine = match is_orderly {
            true => machine.restart(network_returns).await,
            false => machine.crash(network_returns).await,
        };
        let _visitors = machine.keep_busy();
        let crowd = (0..100).map(|_| machine.network.circuit(Purpose::Rendezvous));
        let (_, links) = tokio::join!(timeout(3 * SECOND, join_all(crowd)), async {
            sleep(2 * SECOND).await;
            most_links(&mut world, &machine)
        });
        assert_eq!(links, 2);
        assert!(machine.time_to_serve(|| world.new_host(TYPICAL)).await <= SILENT_PROMISE);
        assert!(!world.embedded.has_banned(machine.ip));
    }
}

/// The guards' buckets are empty, and more requests wait in the old links than one second refills.
#[tokio::test(start_paused = true)]
async fn a_restart_on_a_full_uplink_does_not_overtake_the_requests_that_are_on_their_way() {
    let mut world = World::public(8, TYPICAL.delay).await;
    let machine = Machine::start(&mut world, |config| config.proof_of_work = None).await;
    let uplink = Throttle::new(Bandwidth { rate: 16_000, burst: 1500 });
    world.memory.share_link(machine.ip, [Some(uplink.into()), None]);
    sleep(MINUTE).await;
    let crowd = join_all((0..500).map(|_| machine.network.circuit(Purpose::Rendezvous)));
    assert!(timeout(10 * SECOND, crowd).await.is_err());
    assert!(machine.network.link_state().is_uplink_full());

    world.memory.share_link(machine.ip, [None, None]);
    let machine = machine.restart(async {}).await;
    assert!(machine.time_to_serve(|| world.new_host(TYPICAL)).await <= SILENT_PROMISE);
    assert!(!world.embedded.has_banned(machine.ip));
}

#[tokio::test(start_paused = true)]
async fn an_orderly_restart_is_not_paced() {
    let (mut world, machine) = start(8, &[]).await;
    let machine = machine.restart(sleep(SECOND)).await;
    assert!(machine.time_to_serve(|| world.new_host(TYPICAL)).await <= PROMISE);
    assert_eq!(machine.network.link_state().paced_for(), None);
}

#[tokio::test(start_paused = true)]
async fn introduction_circuits_go_before_visitors_when_circuits_are_paced() {
    let (_world, machine) = start(8, &[]).await;
    let visitors = machine.keep_busy();
    sleep(25 * SECOND).await;
    drop(visitors);
    let machine = machine.crash(sleep(SECOND)).await;
    let crowd = join_all((0..200).map(|_| machine.network.circuit(Purpose::Rendezvous)));
    assert!(timeout(PROMISE, crowd).await.is_err());
    let status = machine.service.status();
    assert_eq!(status.introduction_points.have, status.introduction_points.want);
    assert!(status.directories[0].have > 0);
}

#[tokio::test(start_paused = true)]
async fn a_local_error_blames_no_guard() {
    let (mut world, machine) = start(8, &[]).await;
    let guards = machine.guards().await;
    machine.take_dials();
    for lacks_descriptors in [false, true] {
        machine.trouble.send_modify(|now| now.unplugged = true);
        sleep(SECOND).await;
        machine.trouble.send_modify(|now| now.lacks_descriptors = lacks_descriptors);
        sleep(5 * MINUTE).await;
        machine.trouble.send_replace(Trouble::default());
        assert_recovers(&mut world, &machine, "a local error").await;
        assert_eq!(HashSet::from_iter(machine.take_dials()), guards);
    }
}

#[tokio::test(start_paused = true)]
async fn a_guard_to_which_alone_there_is_no_route_is_left() {
    let (_world, machine) = start(8, &[]).await;
    let guards = machine.guards().await;
    let lost = guard(&machine);
    machine.trouble.send_modify(|now| (now.unplugged, now.unroutable) = (true, [lost].into()));
    sleep(SECOND).await;
    machine.trouble.send_modify(|now| now.unplugged = false);
    machine.guards().await;
    assert!(!machine.guards().await.is_subset(&guards));
}

#[tokio::test(start_paused = true)]
async fn no_peer_makes_the_service_dial_a_relay_or_change_its_guards() {
    let (mut world, machine) = start(8, &[]).await;
    for attack in [Attack::FillUplink, Attack::AbandonVisits, Attack::DestroyCircuits] {
        assert_eq!(withstand(attack, &machine, &mut world).await, Ok(()), "{attack:?}");
        assert_recovers(&mut world, &machine, "an attack").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_relay_gets_one_link_whatever_it_is_named_by() {
    let mut world = World::public(4, TYPICAL.delay).await;
    let [relay, other] = world.targets();
    let client = world.visitor(TYPICAL).await;
    let padding = Padding::new(PaddingLevel::Off, &Params::default());
    let get = async |address, identity| {
        let specifiers = LinkSpecifiers::new(&[address], identity);
        client.network.links().get(&specifiers, padding).await
    };
    let full = *relay.identity();
    let by_rsa = RelayIdentity { ed25519: None, ..*relay.identity() };
    let (first, second) = tokio::join!(get(place(&relay), by_rsa), get(place(&other), full));
    assert!(Arc::ptr_eq(&first.unwrap(), &second.unwrap()));
    let false_key = RelayIdentity { ed25519: other.identity().ed25519, ..full };
    assert!(get(place(&relay), false_key).await.is_err_and(|failure| !failure.blames_relay));

    let absent = RelayIdentity { rsa: [9; 20], ed25519: None };
    let failures = join_all((0..5).map(|_| get(relay_place(200).listen, absent))).await;
    let blames = failures.iter().filter(|it| it.as_ref().is_err_and(|it| it.blames_relay));
    assert_eq!(blames.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_has_banned_us_is_reported_and_kept() {
    let (mut world, machine) = start(8, &[]).await;
    let guards = machine.guards().await;
    let banning = guard(&machine);
    // Another program at the same address has a link to it too.
    let mut neighbour = world.new_host(TYPICAL);
    neighbour.host = machine.network.config().host.clone();
    let neighbour = tearless_circuits::Network::new(neighbour).unwrap();
    let relay = world.targets::<8>().into_iter().find(|relay| place(relay) == banning).unwrap();
    let padding = Padding::new(PaddingLevel::Off, &Params::default());
    let _second = neighbour.links().get(&relay.specifiers, padding).await.unwrap();
    machine.take_dials();
    let _visitors = machine.keep_busy();
    let began = Instant::now();
    while machine.network.link_state().refusing_guards() == 0 {
        assert!(began.elapsed() < 2 * MINUTE);
        sleep(SECOND).await;
    }
    assert!(
        world.embedded.has_banned(machine.ip)
            && machine.network.link_state().refusing_guards() == 1
    );
    assert!(machine.time_to_serve(|| world.new_host(TYPICAL)).await <= PROMISE);
    assert!(machine.guards().await.is_subset(&guards) && machine.take_dials().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_hangs_is_passed_over_at_once_and_left_later() {
    let (mut world, machine) = start(8, &[]).await;
    let guards = machine.guards().await;
    let hung = guard(&machine);
    machine.trouble.send_modify(|now| now.hung = [hung].into());
    let build = || timeout(5 * SECOND, machine.network.circuit(Purpose::Rendezvous));
    let _patient = machine.keep_busy();
    sleep(20 * SECOND).await;
    assert!(join_all([(); 10].map(|()| build())).await.iter().all(Result::is_ok));
    sleep(90 * SECOND).await;
    assert_recovers(&mut world, &machine, "a hung guard").await;
    assert!(!machine.guards().await.is_subset(&guards));
}

#[tokio::test(start_paused = true)]
async fn fifty_new_identities_cost_an_idle_client_no_circuit() {
    let mut world = World::public(8, TYPICAL.delay).await;
    let visitor = world.visitor(TYPICAL).await;
    sleep(10 * SECOND).await;
    let mut events = visitor.network.events().subscribe();
    for _ in 0..50 {
        visitor.client.new_identity();
        sleep(SECOND).await;
    }
    assert_eq!(seen(&mut events, launches).len(), 0);
}

#[tokio::test(start_paused = true)]
async fn endless_republishing_keeps_within_the_guards_allowance() {
    let (_world, machine) = start(8, &[]).await;
    let mut events = machine.network.events().subscribe();
    let mut launched = 0;
    let clock = machine.clock();
    // Each jump of the clock has every descriptor uploaded again.
    for second in 0..60 {
        clock.set(if second % 2 == 0 {
            clock.now() + 2 * MINUTE
        } else {
            clock.now() - 2 * MINUTE
        });
        sleep(SECOND).await;
        let is_upload = |kind: EventKind| match &kind {
            EventKind::Circuit(change) if change.role == Role::ServiceDirectory => launches(kind),
            _ => None,
        };
        launched += seen(&mut events, is_upload).len();
    }
    assert!((200..=60 + 2 * 2 * 60).contains(&launched), "{launched}");
}
