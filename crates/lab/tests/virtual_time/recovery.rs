//! Under the public rules, a new client is served within ten seconds of the end of a fault that the
//! system reports, and within 45 of a silent one. No guard ever bans the service.

mod links;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use tearless_channel::Role;
use tearless_channel::events::EventKind;
use tearless_lab::embedded::{Node, Settings};
use tearless_proto::Target;
use tokio::time::{Instant, sleep, timeout};

use crate::floods::stock::Fetched;
use crate::machine::{Machine, seen, spoilable};
use crate::simulation::print_events;
use crate::world::{ECHO, HOUR, TYPICAL, UNPADDED, World, relay_place, round_trip};

pub const PROMISE: Duration = Duration::from_secs(10);
pub const SILENT_PROMISE: Duration = Duration::from_secs(45);
const MINUTE: Duration = Duration::from_secs(60);

async fn start(relays: u8, params: &[(&str, i32)]) -> (World, Machine) {
    let mut world = World::public_with(relays, TYPICAL.delay, params, |_| {}).await;
    let machine = Machine::published(&mut world).await;
    (world, machine)
}

async fn assert_recovers(world: &mut World, machine: &Machine, from: &str) {
    assert_recovers_within(PROMISE, world, machine, from).await;
}

async fn assert_recovers_within(limit: Duration, world: &mut World, machine: &Machine, from: &str) {
    let events = machine.network.events().subscribe();
    let began = Instant::now();
    let took = machine.time_to_serve(|| world.new_host(TYPICAL)).await;
    if took > limit {
        print_events(events, began);
    }
    assert!(took <= limit, "{from}: {took:?}");
    sleep(MINUTE).await;
    assert!(!world.embedded.has_banned(machine.ip), "{from}");
}

fn place(relay: &Target) -> SocketAddr {
    relay.specifiers.addresses()[0]
}

fn guard(machine: &Machine) -> SocketAddr {
    place(&machine.introductions().pop().unwrap()[0])
}

async fn assert_keeps_guards(machine: &Machine, before: &HashSet<SocketAddr>) {
    assert!(machine.introductions().iter().all(|path| before.contains(&place(&path[0]))));
    assert_eq!(&machine.guards().await, before);
}

#[tokio::test(start_paused = true)]
async fn the_network_goes_and_comes_back() {
    let (mut world, machine) = start(8, &[]).await;
    let points =
        || machine.introductions().iter().map(|path| place(&path[3])).collect::<HashSet<_>>();
    let before = points();
    let guards = machine.guards().await;
    for length in [MINUTE / 20, MINUTE / 2, 20 * MINUTE] {
        for silently in [false, true] {
            machine.trouble.send_modify(|now| (now.unplugged, now.lossy) = (!silently, silently));
            sleep(length).await;
            assert!(length < MINUTE || machine.network.link_state().outage().is_some());
            machine.trouble.send_replace(Default::default());
            let limit = if silently { SILENT_PROMISE } else { PROMISE };
            let name = format!("{length:?}, {silently}");
            assert_recovers_within(limit, &mut world, &machine, &name).await;
            assert_eq!(machine.network.link_state().outage(), None);
            assert_keeps_guards(&machine, &guards).await;
            assert_eq!(points(), before, "the descriptors that visitors hold go on working");
        }
    }
}

/// Whoever refuses our connections sees how soon we try again, so here tor's pause goes before
/// the promise.
#[tokio::test(start_paused = true)]
async fn a_firewall_that_refuses_connections_soon_sees_only_a_few() {
    let (mut world, machine) = start(8, &[]).await;
    let guards = machine.guards().await;
    machine.trouble.send_modify(|now| (now.unplugged, now.refuses) = (true, true));
    sleep(MINUTE / 60).await;
    machine.trouble.send_modify(|now| now.unplugged = false);
    sleep(3 * MINUTE).await;
    machine.take_dials();
    sleep(2 * MINUTE).await;
    // Six in each of five periods, and those that waited for the same tick as the sixth.
    let dials = machine.take_dials().len();
    assert!((1..=5 * (6 + 8)).contains(&dials), "{dials}");
    machine.trouble.send_replace(Default::default());
    assert_recovers_within(MINUTE / 2 + PROMISE, &mut world, &machine, "refusals").await;
    assert_eq!(machine.guards().await, guards);
}

#[tokio::test(start_paused = true)]
async fn an_outage_outlasts_the_consensus_and_leaves_us_with_our_guards() {
    let (mut world, machine) = start(8, &UNPADDED).await;
    let before = machine.guards().await;
    machine.trouble.send_modify(|now| now.unplugged = true);
    for _ in 0..3 {
        world.skip(10 * HOUR, machine.clock());
        sleep(10 * MINUTE).await;
    }
    assert!(machine.network.directory().usable_view().is_none());
    machine.trouble.send_replace(Default::default());
    assert_recovers(&mut world, &machine, "30 hours").await;
    assert_keeps_guards(&machine, &before).await;
}

#[tokio::test(start_paused = true)]
async fn links_go_silent_for_good_without_closing() {
    let (mut world, machine) = start(8, &[]).await;
    let before = machine.guards().await;
    for _ in 0..3 {
        machine.trouble.send_modify(|now| now.router_resets += 1);
        assert_recovers_within(SILENT_PROMISE, &mut world, &machine, "silent links").await;
        assert_keeps_guards(&machine, &before).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_costs_neither_streams_nor_the_guard() {
    let (mut world, machine) = start(8, &[]).await;
    let visitor = world.visitor(TYPICAL).await;
    let mut stream = visitor.connect(&machine.address(), ECHO).await.unwrap();
    let before = machine.guards().await;
    for seconds in [5, 6, 7, 8, 9, 15] {
        machine.trouble.send_modify(|now| now.lossy = true);
        sleep(Duration::from_secs(seconds)).await;
        machine.trouble.send_replace(Default::default());
        assert_recovers_within(2 * PROMISE, &mut world, &machine, "a slow link").await;
        round_trip(&mut stream).await;
        assert_keeps_guards(&machine, &before).await;
        sleep(2 * MINUTE).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_machine_sleeps_and_wakes_with_dead_links() {
    let (mut world, machine) = start(8, &[]).await;
    for length in [10 * MINUTE, 4 * HOUR, 18 * HOUR] {
        machine.trouble.send_modify(|now| now.router_resets += 1);
        world.skip(length, machine.clock());
        assert_recovers(&mut world, &machine, &format!("a sleep of {length:?}")).await;
    }
}

/// Without it, a service is lost to visitors only if the time period has changed meanwhile.
#[tokio::test(start_paused = true)]
async fn the_consensus_is_renewed_at_once_after_a_sleep_or_an_outage() {
    let (mut world, machine) = start(6, &[]).await;
    for unplugged in [false, true, true, true] {
        for relay in world.targets::<6>() {
            machine.network.circuit_through(vec![relay]).await.unwrap();
        }
        let old = machine.network.directory().view().await;
        machine.trouble.send_modify(|now| {
            (now.unplugged, now.router_resets) = (unplugged, now.router_resets + 1)
        });
        world.skip(4 * HOUR, machine.clock());
        if unplugged {
            sleep(3 * MINUTE).await;
            machine.trouble.send_modify(|now| now.unplugged = false);
        }
        let renewal = tokio::time::timeout(PROMISE, machine.network.directory().view_after(&old));
        assert!(renewal.await.is_ok(), "unplugged: {unplugged}");
        sleep(PROMISE).await;
    }
}

#[tokio::test(start_paused = true)]
async fn caches_that_are_a_moment_behind_are_soon_asked_again_once_the_consensus_has_expired() {
    let lines = Mutex::new(Vec::new());
    let behind_a_line =
        |settings: &mut Settings| lines.lock().unwrap().push(spoilable(&mut settings.network));
    let mut world = World::public_with(6, TYPICAL.delay, &[], behind_a_line).await;
    let machine = Machine::published(&mut world).await;
    let lines = lines.into_inner().unwrap();
    let old = machine.network.directory().view().await;
    let authority = relay_place(250).listen;
    lines.iter().for_each(|line| line.send_modify(|now| now.hung = [authority].into()));
    world.skip(4 * HOUR, machine.clock());
    let renewal = |limit| tokio::time::timeout(limit, machine.network.directory().view_after(&old));
    assert!(renewal(PROMISE / 2).await.is_err(), "the caches were not behind");
    lines.iter().for_each(|line| line.send_modify(|now| now.hung.clear()));
    assert!(renewal(PROMISE).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_clock_jumps_either_way_and_is_set_right() {
    let (mut world, machine) = start(8, &UNPADDED).await;
    let right = world.clock();
    let clock = machine.clock();
    for by in [20 * HOUR, 400 * 24 * HOUR] {
        for forward in [true, false] {
            let name = format!("{by:?}, forward: {forward}");
            clock.set(if forward { right.now() + by } else { right.now() - by });
            sleep(4 * HOUR).await;
            if by < 24 * HOUR {
                assert_recovers(&mut world, &machine, &format!("while wrong by {name}")).await;
            }
            clock.set(right.now());
            assert_recovers(&mut world, &machine, &name).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_guard_is_lost_with_or_without_a_word() {
    let (mut world, machine) = start(12, &[]).await;
    let first = guard(&machine);
    machine.trouble.send_modify(|now| now.silent = [first].into());
    // The guard algorithm goes on trying it, which must not take the service down again.
    for limit in [SILENT_PROMISE, PROMISE, PROMISE, PROMISE, PROMISE] {
        assert_recovers_within(limit, &mut world, &machine, "a silent guard").await;
    }
    assert!(!machine.guards().await.contains(&first));
    let second = guard(&machine);
    assert_ne!(second, first);
    world.memory.switch_off(second.ip());
    assert_recovers(&mut world, &machine, "a crashed guard").await;
}

#[tokio::test(start_paused = true)]
async fn the_guard_is_lost_and_an_idle_link_to_the_next_has_died() {
    let (mut world, machine) = start(6, &[]).await;
    let first = guard(&machine);
    for relay in world.targets::<6>() {
        machine.network.circuit_through(vec![relay]).await.unwrap();
    }
    machine.trouble.send_modify(|now| (now.silent, now.router_resets) = ([first].into(), 1));
    let name = "a silent guard and forgotten links";
    assert_recovers_within(SILENT_PROMISE, &mut world, &machine, name).await;
}

#[tokio::test(start_paused = true)]
async fn every_introduction_point_crashes() {
    // On a network this small both guards can be introduction points too. Losing them is another fault.
    let (mut world, machine, points) = loop {
        let (mut world, machine) = start(16, &[]).await;
        let observer = world.visitor(TYPICAL).await;
        let fetched = Fetched::from_directories(&observer.network, machine.service.address()).await;
        let listed = fetched.descriptor.introduction_points.iter();
        let points: HashSet<_> = listed.map(|point| point.specifiers.addresses()[0]).collect();
        if !machine.guards().await.is_subset(&points) {
            break (world, machine, points);
        }
    };
    assert_eq!(points.len(), 3);
    points.iter().for_each(|point| world.memory.switch_off(point.ip()));
    assert_recovers(&mut world, &machine, "lost points").await;
}

#[tokio::test(start_paused = true)]
async fn directories_hang_while_the_service_starts() {
    let lines = Mutex::new(Vec::new());
    let behind_a_line = |Settings { network, relay }: &mut Settings| {
        lines.lock().unwrap().push((relay.listen[0], spoilable(network)))
    };
    let mut world = World::public_with(14, TYPICAL.delay, &[], behind_a_line).await;
    let view = world.visitor(TYPICAL).await.network.directory().view().await;
    let machine = Machine::start(&mut world, |_| {}).await;
    let period = view.time_period();
    let blinded = tearless_proto::onion::Blinded::new(machine.service.address(), period).unwrap();
    let hung: HashSet<_> = view.directories_to_fill(blinded.id, period).iter().map(place).collect();
    let lines = lines.into_inner().unwrap();
    let everyone: HashSet<_> = (0..=u8::MAX).map(|number| relay_place(number).listen).collect();
    for (own, line) in &lines {
        // The links that a directory has dialled lead to it too.
        let peers = if hung.contains(own) { &everyone } else { &hung };
        line.send_modify(|now| now.hung = peers.clone());
    }
    sleep(10 * MINUTE).await;
    assert_eq!(machine.service.status().directories[0].have, 0);
    lines.iter().for_each(|(_, line)| line.send_modify(|now| now.hung.clear()));
    // The directories are most of this network's relays, so the service may have used up its paths
    // to introduction points without getting one. It then keeps to tor's rate, of one in 11 seconds.
    let has_a_point = async {
        while machine.service.status().introduction_points.have == 0 {
            sleep(PROMISE / 100).await;
        }
    };
    timeout(2 * MINUTE, has_a_point).await.unwrap();
    assert_recovers(&mut world, &machine, "hung directories").await;
}

#[tokio::test(start_paused = true)]
async fn directories_refuse_uploads_for_a_while() {
    const RELAYS: u8 = 7;
    let no_room = |settings: &mut Settings| settings.relay.descriptor_cache_bytes = 0;
    let mut world = World::public_with(RELAYS, TYPICAL.delay, &UNPADDED, no_room).await;
    let machine = Machine::published(&mut world).await;
    sleep(5 * MINUTE).await;
    let mut events = machine.network.events().subscribe();
    sleep(MINUTE).await;
    // Fetching the descriptor back takes a spare now and then, whatever the directories do.
    let is_new_path = |kind| match kind {
        EventKind::Circuit(it) => {
            (![Role::ClientDirectory, Role::Spare].contains(&it.role)).then_some(())
        }
        _ => None,
    };
    assert_eq!(seen(&mut events, is_new_path).len(), 0);
    let status = machine.service.status();
    assert_eq!((status.introduction_points.have, status.directories[0].have), (3, 0));

    world.embedded.relays().clear();
    (0..RELAYS).for_each(|number| world.memory.switch_off(relay_place(number).listen.ip()));
    for number in 0..RELAYS {
        let place = relay_place(number);
        let directory = world.path(&format!("relay{number}"));
        let host = world.memory.host(place.listen.ip(), TYPICAL);
        let authorities = world.embedded.authorities().clone();
        let settings = Settings::new(host, authorities, &directory, place).unwrap();
        world.embedded.relays().push(Node::start(settings).await.unwrap());
    }
    assert_recovers(&mut world, &machine, "refused uploads").await;
}

#[tokio::test(start_paused = true)]
async fn a_day_without_a_new_consensus_changes_nothing_and_a_longer_wait_fails_closed() {
    let (mut world, machine) = start(8, &UNPADDED).await;
    let caches: Vec<_> = world.embedded.relays().iter().map(|node| node.target.clone()).collect();
    let first = machine.network.directory().view().await.valid_after();
    world.memory.switch_off(relay_place(250).listen.ip());
    for _ in 0..4 {
        sleep(6 * HOUR).await;
        let from_caches = || {
            let mut host = world.new_host(TYPICAL);
            host.authorities.servers = caches.clone();
            host
        };
        assert!(machine.time_to_serve(from_caches).await <= PROMISE);
    }
    assert_eq!(machine.network.directory().view().await.valid_after(), first);
    sleep(4 * HOUR).await;
    assert!(machine.network.directory().usable_view().is_none());
}
