//! `tearless key delegate`, judged by stock tor as a visitor and as the host before and after.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tearless_lab::{Endpoint, Ports, Scratch, SocksError, onion_address, quote, web};

use super::{OFFLINE, Reloadable, start_offline, tearless, words as run};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Scene, eventually, fetch, host, wait_for_log};

const MISSING_KEY: u8 = 0xf4;

fn authorise_alice(root: &Path) {
    run(root, "key client offline alice --out alice").unwrap();
    let listed = root.join("offline/authorized_clients/alice.auth");
    fs::rename(root.join("alice/alice.auth"), listed).unwrap();
}

#[test]
fn a_public_service_moves_from_tor_to_a_delegation_and_back() {
    move_there_and_back(false);
}

#[test]
fn a_private_service_moves_from_tor_to_a_delegation_and_back() {
    move_there_and_back(true);
}

/// Each host has to outbid the revision counter of the one before.
fn move_there_and_back(is_private: bool) {
    let scene = Scene::shared();
    let root = scene.path("");
    let address = run(&root, "key new offline").unwrap().trim().to_owned();
    let mut credentials = Vec::new();
    if is_private {
        authorise_alice(&root);
        credentials.push(format!("ClientOnionAuthDir {}", quote(&scene.path("alice"))));
    }
    run(&root, "key delegate offline online --days 2").unwrap();
    for (name, program, keys) in
        [("first", Stock, "offline"), ("second", Ours, "online"), ("third", Stock, "offline")]
    {
        let site = web::serve(Endpoint::Tcp(0), name).unwrap();
        let service =
            scene.daemon(program, name, &host(&scene.path(keys), &[(80, site.endpoint())]));
        let visitor = scene.daemon(Stock, &format!("{name}-visitor"), &credentials);
        assert_eq!(fetch(&visitor.socks(), &address, 80), name);
        if is_private && program == Ours {
            let stranger = scene.daemon(Stock, "stranger", &[]);
            eventually(|| match stranger.socks().connect(&address, 80) {
                Err(SocksError::Refused(code)) => code == MISSING_KEY,
                other => panic!("expected a refusal, not {other:?}"),
            });
        }
        assert!(service.stop().unwrap().success());
    }
    assert!(!scene.path("online/hs_ed25519_secret_key").exists());
}

#[test]
fn the_log_the_status_and_a_metric_follow_a_delegation_through_a_renewal() {
    let scene = Scene::shared();
    let root = scene.path("");
    run(&root, "key new offline").unwrap();
    run(&root, "key delegate offline online --days 1 --period-minutes 720").unwrap();
    let site = web::serve(Endpoint::Tcp(0), "").unwrap();
    let port = Ports::anywhere(1).unwrap();
    let metrics = Endpoint::Tcp(port.first());
    let mut lines = host(&scene.path("online"), &[(80, site.endpoint())]);
    lines.push(format!("MetricsPort {metrics}"));
    let service = Reloadable::start(&scene, Ours, "service", &lines);
    let status = || {
        let report = run(&root, "status --json --data-directory service/data").unwrap();
        report.parse::<Value>().unwrap()["services"][0].take()
    };
    wait_for_log(&service.daemon, "has no keys for this network's time period");
    let unsuited = status();
    assert!(unsuited["state"] == "down" && unsuited["problems"][0]["cause"] == "delegation");

    let renewal = run(&root, "key delegate offline online --days 30 --json").unwrap();
    let renewal: Value = renewal.parse().unwrap();
    let ends = renewal["ends"].as_str().unwrap();
    service.reload_until(&format!("its delegation ends at {ends}."));
    eventually(|| status()["state"] == "reachable");
    assert_eq!(status()["delegation_ends"], ends);
    assert!(run(&root, "status --data-directory service/data").unwrap().contains(ends));
    let seconds = humantime::parse_rfc3339(ends).unwrap().duration_since(std::time::UNIX_EPOCH);
    let sample = format!(
        "tearless_hs_delegation_end_timestamp{{onion=\"{}\"}} {}\n",
        &renewal["address"].as_str().unwrap()[..56],
        seconds.unwrap().as_secs()
    );
    assert!(
        web::get(metrics.connect().unwrap(), "localhost", "/metrics").unwrap().contains(&sample)
    );
}

#[test]
fn a_delegation_replaces_no_key_opens_no_service_and_gets_no_new_address_from_tor() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    let address = run(root, "key new offline").unwrap();
    run(root, "key new other").unwrap();
    run(root, "key delegate offline online --days 1").unwrap();
    fs::create_dir(root.join("bare")).unwrap();
    let secret = |directory| root.join(directory).join("hs_ed25519_secret_key");
    fs::copy(secret("offline"), secret("bare")).unwrap();
    for (command, cause) in [
        ("key delegate offline other --days 1", "no key is ever replaced"),
        ("key delegate offline offline --days 1", "no key is ever replaced"),
        ("key delegate other online --days 1", "another address"),
        ("key delegate online copy --days 1", "holds a delegation"),
        ("key delegate bare copy --days 1", "--public or --private"),
        ("key delegate offline copy --days 0", "--days"),
        ("key delegate offline copy --days 30 --period-minutes 8", "at most 4096"),
        ("key export online", "holds a delegation"),
        ("key new online", "no key is ever replaced"),
    ] {
        assert!(run(root, command).unwrap_err().contains(cause), "{command}");
    }
    assert!(!root.join("copy").exists());
    assert_eq!(run(root, "key address online").unwrap(), address);

    let lines = format!("HiddenServiceDir {}\nHiddenServicePort 80", quote(&root.join("online")));
    let refusal = start_offline(Stock, &root.join("tor"), &lines).unwrap_err();
    assert!(refusal.contains("We needed to load a secret key"), "{refusal}");
    assert_eq!(onion_address(&root.join("online")).unwrap(), address.trim());
    assert!(!secret("online").exists());

    // A renewal makes a service private, but never public, and brings back no revoked client.
    let verify = |directory: &str| {
        let service = format!("HiddenServiceDir {directory}\nHiddenServicePort 80");
        let arguments = ["--defaults-torrc", "/dev/null", "-f", "-", "--verify-config"];
        tearless(root, &arguments, &format!("{OFFLINE}DataDirectory data\n{service}"))
    };
    authorise_alice(root);
    assert!(run(root, "key delegate offline copy --days 1 --public").is_err());
    assert!(run(root, "key delegate offline online --days 2").unwrap().contains("It was public"));
    fs::remove_file(root.join("online/authorized_clients/alice.auth")).unwrap();
    for key in ["offline", "bare"] {
        run(root, &format!("key delegate {key} online --days 3")).unwrap();
        assert!(verify("online").unwrap().contains("nobody can connect"));
    }
    fs::create_dir(root.join("stray")).unwrap();
    let file = |directory| root.join(directory).join("tearless-delegation");
    fs::copy(file("online"), file("stray")).unwrap();
    assert!(verify("stray").unwrap_err().contains("may be that of a private service"));
    assert!(run(root, "key new stray").unwrap_err().contains("holds a delegation"));

    fs::write(file("online"), "damaged").unwrap();
    let refusal = start_offline(Ours, &root.join("ours"), &lines).unwrap_err();
    assert!(refusal.contains("tearless-delegation\" is damaged"), "{refusal}");
    assert!(!secret("online").exists());

    // The key takes the delegation's place, for both programs, and the service stays private.
    fs::copy(secret("offline"), secret("online")).unwrap();
    let ours = start_offline(Ours, &root.join("ours"), &lines).unwrap();
    assert!(ours.log().contains("nobody can connect"));
    drop(ours);
    start_offline(Stock, &root.join("tor"), &lines).unwrap();
    assert_eq!(onion_address(&root.join("online")).unwrap(), address.trim());
}
