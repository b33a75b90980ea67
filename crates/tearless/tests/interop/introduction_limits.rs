//! The rate limits that services ask of introduction points.

use std::time::{Duration, Instant};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{Observer, Pair, Scene};

const REQUESTS: u64 = 12;

#[test]
fn our_introduction_point_keeps_to_the_rate_that_a_stock_service_asks_for() {
    keeps_to_the_rate(&Scene::ours(true), Stock);
}

#[test]
fn a_stock_introduction_point_keeps_to_the_rate_that_our_service_asks_for() {
    keeps_to_the_rate(&Scene::shared(), Ours);
}

fn keeps_to_the_rate(scene: &Scene, service: Implementation) {
    let rate = 2;
    let burst = 4;
    let (passed, took) = introductions_passed(
        scene,
        service,
        &[
            "HiddenServiceEnableIntroDoSDefense 1",
            &format!("HiddenServiceEnableIntroDoSRatePerSec {rate}"),
            &format!("HiddenServiceEnableIntroDoSBurstPerSec {burst}"),
        ],
    );
    // The last token lets nothing pass, and the visit that found the service may have taken another.
    let allowed = burst - 2..=burst + rate * (took.as_secs() + 1);
    assert!(allowed.contains(&passed), "{passed} of {REQUESTS} passed in {took:?}");
}

#[test]
fn an_introduction_point_passes_everything_on_unless_asked_not_to() {
    assert_eq!(introductions_passed(&Scene::ours(true), Stock, &[]).0, REQUESTS);
}

/// Sends requests in quick succession to one introduction point of a service with `options`.
/// Says how many the point accepted, and how long that took.
fn introductions_passed(
    scene: &Scene,
    service: Implementation,
    options: &[&str],
) -> (u64, Duration) {
    let pair = Pair::start_with(scene, Ours, service, options);
    pair.open().assert_carries(100);

    let observer = Observer::join(scene);
    let prepared = observer.plain_requests(&pair.address, REQUESTS);
    let began = Instant::now();
    let statuses =
        prepared.into_iter().map(|(circuit, request)| observer.introduce(&circuit, request));
    (statuses.filter(|&status| status == 0).count() as u64, began.elapsed())
}
