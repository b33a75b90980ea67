//! An operator swaps one binary for the other and keeps the address.

use std::fs;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use tearless_lab::{Daemon, Endpoint, onion_address, web};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{PATIENCE, Scene, host};

#[test]
fn we_take_over_a_service_directory_from_stock_tor() {
    hand_over(Stock, Ours);
}

#[test]
fn stock_tor_takes_over_a_service_directory_from_us() {
    hand_over(Ours, Stock);
}

/// Both keep the consensus in the same file.
#[test]
fn both_programs_bootstrap_in_turn_on_one_data_directory() {
    let scene = Scene::shared();
    for program in [Ours, Stock, Ours] {
        let client = scene.daemon(program, "client", &[]);
        let log = client.log();
        assert!(!log.contains("Couldn't set consensus"), "{program:?}: {log}");
        assert!(client.stop().unwrap().success());
        let path = scene.path("client").join("data/cached-microdesc-consensus");
        let consensus = fs::read_to_string(path).unwrap();
        assert!(consensus.starts_with("network-status-version 3 microdesc\n"), "{program:?}");
    }
}

/// The first host publishes, so the second has to outbid its descriptor's revision counter.
fn hand_over(first: Implementation, second: Implementation) {
    let scene = Scene::shared();
    let keys = scene.path("keys");
    let key_files = || {
        ["hostname", "hs_ed25519_public_key", "hs_ed25519_secret_key"]
            .map(|file| fs::read(keys.join(file)).unwrap())
    };
    let serve_and_visit = |implementation, name: &str| {
        let page = format!("served by the {name} host");
        let site = web::serve(Endpoint::Tcp(0), &page).unwrap();
        let service = scene.daemon(implementation, name, &host(&keys, &[(80, site.endpoint())]));
        let client = scene.daemon(Stock, &format!("{name}-visitor"), &[]);
        assert_eq!(curl(&client, &onion_address(&keys).unwrap()), page);
        assert!(service.stop().unwrap().success());
    };

    serve_and_visit(first, "first");
    let created = key_files();
    serve_and_visit(second, "second");
    assert!(key_files() == created, "the second host changed the key files");
}

fn curl(client: &Daemon, address: &str) -> String {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let output = Command::new("curl")
            .args(["--disable", "--silent", "--show-error", "--fail", "--max-time", "130"])
            // An inherited no_proxy must not take the request past the client.
            .args(["--noproxy", "", "--socks5-hostname", &client.socks().proxy().to_string()])
            .arg(format!("http://{address}/"))
            .output()
            .expect("cannot run curl");
        if output.status.success() {
            return String::from_utf8(output.stdout).unwrap();
        }
        assert!(Instant::now() < deadline, "{}", String::from_utf8_lossy(&output.stderr));
        thread::sleep(Duration::from_secs(2));
    }
}
