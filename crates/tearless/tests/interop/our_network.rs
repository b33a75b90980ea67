//! Clients and services on a network that has only our authority and our relays.

use std::time::{Duration, Instant};

use tearless_net::key_rng;
use tearless_proto::onion::{Blinded, Cookie, PendingRendezvous, RendezvousPoint, Ticket};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::traffic::MB;
use crate::harness::{Observer, Pair, Scene, for_each_pairing};

const REQUESTS: u64 = 12;

#[test]
fn stock_talks_to_stock_with_congestion_control() {
    with_congestion_control(Stock, Stock);
}

#[test]
fn stock_talks_to_stock_with_fixed_windows() {
    with_fixed_windows(Stock, Stock);
}

#[test]
fn ours_talks_to_ours_with_fixed_windows() {
    with_fixed_windows(Ours, Ours);
}

for_each_pairing!(with_congestion_control);
fn with_congestion_control(client: Implementation, service: Implementation) {
    carries_megabytes(&Scene::ours(true), "cc_alg=2", client, service);
}

fn with_fixed_windows(client: Implementation, service: Implementation) {
    carries_megabytes(&Scene::ours(false), "cc_alg=0", client, service);
}

fn carries_megabytes(scene: &Scene, param: &str, client: Implementation, service: Implementation) {
    let consensus = scene.network.consensus().unwrap();
    assert!(consensus.values("params").any(|params| params.contains(param)));
    Pair::start(scene, client, service).open().assert_carries(4 * MB);
}

#[test]
fn an_introduction_point_keeps_to_the_rate_that_a_stock_service_asks_for() {
    let (rate, burst) = (1, 3);
    let (passed, took) = introductions_passed(&[
        "HiddenServiceEnableIntroDoSDefense 1",
        &format!("HiddenServiceEnableIntroDoSRatePerSec {rate}"),
        &format!("HiddenServiceEnableIntroDoSBurstPerSec {burst}"),
    ]);
    // The visit that found the service may have taken one from the burst.
    let allowed = burst - 1..=burst + rate * (took.as_secs() + 1);
    assert!(allowed.contains(&passed), "{passed} of {REQUESTS} passed in {took:?}");
}

#[test]
fn an_introduction_point_passes_everything_on_unless_asked_not_to() {
    assert_eq!(introductions_passed(&[]).0, REQUESTS);
}

/// Sends requests in quick succession to one introduction point of a stock service with `options`.
/// Says how many the point accepted, and how long that took.
fn introductions_passed(options: &[&str]) -> (u64, Duration) {
    let scene = Scene::ours(true);
    let pair = Pair::start_with(&scene, Ours, Stock, options);
    pair.open().assert_carries(100);

    let observer = Observer::join(&scene);
    let period = observer.view.time_period();
    let blinded = Blinded::new(pair.address.parse().unwrap(), period).unwrap();
    let descriptor = observer.descriptors(&pair.address, period).remove(0);
    let point = &descriptor.introduction_points[0];
    let relay = observer.view.named_by_peer(&point.specifiers, point.onion_key).unwrap();
    let other = observer.view.relays().find(|other| other.identity() != relay.identity()).unwrap();

    let prepare = |_| {
        let meeting = RendezvousPoint {
            specifiers: other.specifiers.clone(),
            onion_key: other.onion_key.unwrap(),
            cookie: Cookie::random(&mut key_rng()),
        };
        let (subcredential, offer) = (&blinded.subcredential, descriptor.offer);
        let request = PendingRendezvous::new(
            point,
            subcredential,
            offer,
            &meeting,
            Ticket::None,
            &mut key_rng(),
        );
        (observer.circuit(&[other.clone(), relay.clone()]).unwrap(), request.unwrap().1)
    };
    let prepared: Vec<_> = (0..REQUESTS).map(prepare).collect();
    let began = Instant::now();
    let statuses = prepared.into_iter().map(|(way, request)| observer.introduce(&way, request));
    (statuses.map(|status| u64::from(status == 0)).sum(), began.elapsed())
}
