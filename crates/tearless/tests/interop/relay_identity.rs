//! A relay is the same relay after a restart.

use std::fs;
use std::path::Path;

use data_encoding::HEXUPPER;
use tearless_dir::directory_server;
use tearless_lab::{Daemon, Ports};
use tearless_proto::RelayIdentity;

use crate::harness::Implementation::Ours;
use crate::harness::{Observer, PATIENCE, Scene};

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
        relay.wait_for_log("Bootstrapped 0%", PATIENCE).unwrap();
        relay
    };
    let proves = |port: u16, rsa: [u8; 20]| {
        let address = ([127, 0, 0, 1], port).into();
        let relay = directory_server(&[address], RelayIdentity { rsa, ed25519: None });
        observer.circuit(&[relay]).is_ok()
    };

    let home = scene.path("relay");
    let fingerprint = || fs::read_to_string(home.join("data/fingerprint")).unwrap();
    let first = start(&home, nowhere + 1);
    let before = fingerprint();
    let hex = before.split_whitespace().nth(1).unwrap();
    let rsa = HEXUPPER.decode(hex.as_bytes()).unwrap().try_into().unwrap();
    assert!(proves(nowhere + 1, rsa));
    assert!(first.stop().unwrap().success());

    fs::remove_file(home.join("data/fingerprint")).unwrap();
    let second = start(&home, nowhere + 2);
    assert_eq!(fingerprint(), before);
    assert!(proves(nowhere + 2, rsa));
    drop(second);

    let _stranger = start(&scene.path("stranger"), nowhere + 3);
    assert!(!proves(nowhere + 3, rsa));
}
