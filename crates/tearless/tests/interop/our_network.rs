//! Clients and services on a network that has only our authority and our relays, and the identity
//! of such a relay across a restart.

use std::fs;
use std::path::Path;

use data_encoding::HEXUPPER;
use tearless_channel::Error;
use tearless_dir::directory_server;
use tearless_lab::{Daemon, Ports};
use tearless_proto::{RelayIdentity, Violation};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::traffic::MB;
use crate::harness::{Observer, PATIENCE, Pair, Scene, eventually, for_each_pairing};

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

#[test]
fn a_restarted_relay_proves_the_identity_that_it_had() {
    let scene = Scene::ours(true);
    let observer = Observer::join(&scene);
    // Its authority is a port where nothing listens, so it never joins the shared network.
    let ports = Ports::anywhere(4).unwrap();
    let nowhere = ports.first();
    let key = "A".repeat(40);
    let network = format!(
        "TestingTorNetwork 1\n\
         DirAuthority absent orport={nowhere} v3ident={key} 127.0.0.1:{nowhere} {key}"
    );
    let start = |home: &Path, port: u16| {
        let lines = [format!("ORPort 127.0.0.1:{port}"), "Address 127.0.0.1".to_owned()];
        let mut relay = Daemon::spawn(&Ours.program(), &network, home, &lines).unwrap();
        relay.wait_for_log("Opened OR listener", PATIENCE).unwrap();
        // This is the last of its two fingerprint files.
        eventually(|| home.join("data/fingerprint-ed25519").exists());
        relay
    };
    let dial = |port: u16, rsa: [u8; 20]| {
        let address = ([127, 0, 0, 1], port).into();
        let relay = directory_server(&[address], RelayIdentity { rsa, ed25519: None });
        observer.circuit(&[relay]).map(drop)
    };

    let home = scene.path("relay");
    let fingerprint = || fs::read_to_string(home.join("data/fingerprint")).unwrap();
    let first = start(&home, nowhere + 1);
    let before = fingerprint();
    let hex = before.split_whitespace().nth(1).unwrap();
    let rsa = HEXUPPER.decode(hex.as_bytes()).unwrap().try_into().unwrap();
    assert_eq!(dial(nowhere + 1, rsa), Ok(()));
    assert!(first.stop().unwrap().success());

    for file in ["data/fingerprint", "data/fingerprint-ed25519"] {
        fs::remove_file(home.join(file)).unwrap();
    }
    let second = start(&home, nowhere + 2);
    assert_eq!(fingerprint(), before);
    assert_eq!(dial(nowhere + 2, rsa), Ok(()));
    drop(second);

    let _stranger = start(&scene.path("stranger"), nowhere + 3);
    assert_eq!(dial(nowhere + 3, rsa), Err(Error::Violation(Violation::WrongIdentity)));
}
