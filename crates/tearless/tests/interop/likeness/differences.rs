//! Measures the differences that show only after minutes, or in bad weather.
//!
//! These tests count circuits exactly and go by the clock, so they need an idle machine:
//! `cargo xtask test likeness::differences -- --ignored`.

mod load;
mod stale;

use std::thread;
use std::time::{Duration, Instant};

use tearless_lab::{Endpoint, web};

use super::trace::{CONFLUX_LEG, FOUR_HOPS, INTRODUCTION_POINT, Kind, THREE_HOPS, Trace};
use super::watched::{FIXED_TIMEOUTS, PAGE, Watched};
use super::wire::observe_both;
use super::{ROUND, holds_within, repeat_until, tap};
use crate::harness::Implementation::{self, Stock};
use crate::harness::{Scene, eventually};

const SECOND: Duration = Duration::from_secs(1);

/// A service that has published, and its address.
fn published(scene: &Scene, program: Implementation, site: &Endpoint) -> (Watched, String) {
    let (service, address) =
        Watched::host(scene, program, "keys", &[(80, site)], &[FIXED_TIMEOUTS]);
    eventually(|| service.has_published());
    (service, address)
}

#[test]
#[ignore = "it needs an idle machine"]
fn a_service_has_up_to_two_spares_more_and_after_a_restart_two_more_points() {
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let [tors, ours] = observe_both(|program| {
        let scene = tap::scene();
        let [first, second] = [(); 2].map(|()| {
            let (service, _) = published(&scene, program, site.endpoint());
            thread::sleep(15 * SECOND);
            let kinds = [INTRODUCTION_POINT, FOUR_HOPS, CONFLUX_LEG, THREE_HOPS];
            kinds.map(|cells| service.open(cells).len())
        });
        println!("{program:?}: points, unused, legs and spares: {first:?}, and then {second:?}");
        [first, second]
    });
    // One of the spares is for an exit. tor keeps any other that its uploads have not taken.
    assert!(matches!(tors, [[6, 4, 6, 1..=3], [6, 4, 6, 1..=3]]), "{tors:?}");
    assert_eq!(ours, [[6, 4, 6, 3], [8, 0, 6, 3]]);
}

#[test]
#[ignore = "it needs an idle machine"]
fn only_a_new_tor_builds_circuits_to_measure_the_network() {
    let [tors, ours] = observe_both(|program| {
        let scene = tap::scene();
        let client = Watched::start(&scene, program, &[]);
        thread::sleep(60 * SECOND);
        client.traces().iter().filter(|trace| trace.is_open).count()
    });
    println!("open circuits after a minute: tor {tors}, Tearless {ours}");
    assert!(tors > 12 && ours == 10);
}

#[test]
#[ignore = "it needs an idle machine"]
fn we_set_up_the_rendezvous_earlier_and_try_other_paths_sooner() {
    let scene = tap::scene();
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let (_service, address) = published(&scene, Stock, site.endpoint());
    let [tors, ours] = observe_both(|program| {
        let client = Watched::start(&scene, program, &[]);
        eventually(|| client.open(THREE_HOPS).len() >= 4);
        assert!(client.visit(&address));
        let traces = client.traces();
        let fetch = traces.iter().find(|trace| trace.kind() == Some(Kind::DescriptorFetch));
        let rendezvous = traces.iter().find(|trace| trace.outbound().len() >= 7);
        let establish_rendezvous = rendezvous.unwrap().times[THREE_HOPS.len()];
        let is_early = establish_rendezvous < *fetch.unwrap().times.last().unwrap();

        thread::sleep(5 * SECOND);
        client.tap.block_extensions();
        let began = Instant::now();
        let _waiting = client.request(&address, 80, &[]);
        thread::sleep(10 * SECOND);
        let paths = client.traces().iter().filter(|trace| began < trace.created).count();
        println!(
            "{program:?}: early rendezvous: {is_early}; paths in ten blocked seconds: {paths}"
        );
        (is_early, paths)
    });
    assert!(matches!((tors, ours), ((false, ..=6), (true, 10..))));
}

#[test]
#[ignore = "it needs an idle machine"]
fn only_our_pool_grows_after_a_burst_of_visits() {
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let [tors, ours] = observe_both(|program| {
        let scene = tap::scene();
        let (service, address) = published(&scene, program, site.endpoint());
        let crowd = Watched::start(&scene, Stock, &[FIXED_TIMEOUTS]);
        repeat_until("a first visit", || crowd.visit(&address));
        let _visits = [(); 16].map(|()| crowd.request(&address, 80, &[]));
        thread::sleep(15 * SECOND);
        service.open(THREE_HOPS).len()
    });
    println!("spares after sixteen visits at once: tor {tors}, Tearless {ours}");
    assert!(tors <= 4 && ours > 4);
}

#[test]
#[ignore = "it needs an idle machine"]
fn only_we_replace_a_silent_link_and_then_make_a_connection_that_carries_nothing() {
    let [tors, ours] = observe_both(|program| {
        let scene = tap::scene();
        let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
        let (service, _) = published(&scene, program, site.endpoint());
        let before = service.tap.links().len();
        let line = scene.network.access_link(service.daemon.address()).unwrap();
        line.stall().unwrap();
        thread::sleep(45 * SECOND);
        line.resume().unwrap();
        thread::sleep(ROUND);
        let links = service.tap.links().split_off(before);
        let used = links.iter().filter(|link| !link.cells.is_empty()).count();
        let unused = links.iter().filter(|link| link.sent.is_empty()).count();
        println!("{program:?}: after 45 silent seconds, {used} new links and {unused} unused ones");
        (used, unused)
    });
    assert!(matches!((tors, ours), ((0, 0), (1.., 1..))));
}

#[test]
#[ignore = "it waits for up to eight minutes"]
fn only_our_service_fetches_its_own_descriptor() {
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let scenes = [tap::scene(), tap::scene()];
    let [tor, ours] =
        observe_both(|program| published(&scenes[program as usize], program, site.endpoint()).0);
    let has_fetched = |service: &Watched| {
        let is_fetch = |trace: &Trace| trace.received_since(trace.created) > 30;
        service.traces().iter().any(is_fetch)
    };
    assert!(holds_within(600 * SECOND, || has_fetched(&ours)) && !has_fetched(&tor));
}
