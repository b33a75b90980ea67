//! Clients and services on a network that has only our authority and our relays.

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::traffic::MB;
use crate::harness::{Pair, Scene, for_each_pairing};

#[test]
fn stock_talks_to_stock_with_congestion_control() {
    with_congestion_control(Stock, Stock);
}

#[test]
fn stock_talks_to_stock_with_fixed_windows() {
    with_fixed_windows(Stock, Stock);
}

#[test]
fn stock_talks_to_ours_with_fixed_windows() {
    with_fixed_windows(Stock, Ours);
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
