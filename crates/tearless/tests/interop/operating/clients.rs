//! `tearless client`, `backup` and `restore`, with stock tor as the visitor.

use std::fs;
use std::path::Path;
use std::process::Command;

use age::secrecy::ExposeSecret;
use rustix::process::{Signal, kill_process};
use serde_json::Value;
use tearless_lab::{Daemon, Endpoint, Scratch, SocksError, StoreServer, quote, web};

use super::{pid_in, start_offline, words};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::traffic::assert_ends;
use crate::harness::{Scene, eventually, fetch, for_one_try, host};

const MISSING_KEY: u8 = 0xf4;
const WRONG_KEY: u8 = 0xf5;

/// Stock tor, with the keys in the directory `name`, if there is one.
fn visitor(scene: &Scene, name: &str, run: &str) -> Daemon {
    let keys = Some(scene.path(name)).filter(|keys| keys.exists());
    let lines = Vec::from_iter(keys.map(|keys| format!("ClientOnionAuthDir {}", quote(&keys))));
    scene.daemon(Stock, &format!("{name}-{run}"), &lines)
}

/// Waits out a descriptor that is not published yet, but never a success.
#[track_caller]
fn assert_refuses(visitor: &Daemon, address: &str, code: u8) {
    eventually(|| match for_one_try(&visitor.socks()).connect(address, 80) {
        Err(SocksError::Refused(given)) => given == code,
        Err(_) => false,
        Ok(_) => panic!("expected a refusal, and was served"),
    });
}

/// Each client's name and state, as in `alice admitted, bob revoked`.
fn states(root: &Path, arguments: &str) -> String {
    let list: Value =
        words(root, &format!("client list --json {arguments}")).unwrap().parse().unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let rows = list["clients"].as_array().unwrap().iter();
    let mut rows: Vec<_> = rows.map(|it| text(&it["name"]) + " " + &text(&it["state"])).collect();
    rows.sort();
    rows.join(", ")
}

fn copy(root: &Path, from: &str, to: &str) {
    assert!(
        Command::new("cp").args(["-a", from, to]).current_dir(root).status().unwrap().success()
    );
}

/// Makes an age identity in the file `identity`, and returns its recipient.
#[expect(deprecated, reason = "the age-keygen in Debian makes only X25519 keys")]
fn recipient(root: &Path) -> String {
    let identity = age::x25519::Identity::generate();
    fs::write(root.join("identity"), identity.to_string().expose_secret()).unwrap();
    identity.to_public().to_string()
}

#[test]
fn clients_change_at_once_in_a_sandbox_and_a_backup_has_the_same_audience_on_an_empty_machine() {
    let scene = Scene::shared();
    let root = &scene.path("");
    let run = |arguments: &str| words(root, arguments).unwrap();
    let site = web::serve(Endpoint::Tcp(0), "members only").unwrap();
    fs::create_dir(scene.path("old")).unwrap();
    let address = &run("key new old/site").trim().to_owned();
    assert!(run("client add old/site alice --out alice").contains("was public"));
    let mut lines = host(&scene.path("old/site"), &[(80, site.endpoint())]);
    lines.extend(["HiddenServiceOnionPass pow".into(), "Sandbox 1".into()]);
    let service = scene.daemon(Ours, "old", &lines);
    let alice = visitor(&scene, "alice", "first");
    assert_eq!(fetch(&alice.socks(), address, 80), "members only");

    // Bob makes his own key, and no reload is needed.
    run(&format!("key client {address} bob --out bob"));
    fs::rename(scene.path("bob/bob.auth"), scene.path("sent.auth")).unwrap();
    run(&format!("client add {address} bob --key sent.auth -f old/torrc"));
    assert_eq!(states(root, "old/site -f old/torrc"), "alice admitted, bob admitted");
    // A client that is early gets a descriptor which it cannot read, and keeps that.
    let mut attempt = 0..;
    let mut admitted = None;
    eventually(|| {
        let bob = visitor(&scene, "bob", &attempt.next().unwrap().to_string());
        admitted = bob.socks().connect(address, 80).ok().map(|held| (bob, held));
        admitted.is_some()
    });
    let (bob, held) = admitted.unwrap();

    // He has an open stream, and the descriptor. Neither is of use from the moment that this returns.
    // That holds though his key has been dropped before, which ends no circuit.
    let listed = scene.path("old/site/authorized_clients/bob.auth");
    fs::rename(&listed, scene.path("aside")).unwrap();
    run("client add old/site passing --out passing -f old/torrc");
    fs::rename(scene.path("aside"), &listed).unwrap();
    assert_eq!(audience(&scene.path("old")), 2);
    assert!(run("client revoke old/site bob -f old/torrc").contains("Ended "));
    run("client revoke old/site passing -f old/torrc");
    assert_ends(&held);
    assert_refuses(&bob, address, WRONG_KEY);
    let record = fs::read_dir(scene.path("old/data/tearless-revoked")).unwrap().next().unwrap();
    assert_eq!(fs::read_dir(record.unwrap().path()).unwrap().count(), 2);
    assert_eq!(
        states(root, "old/site -f old/torrc"),
        "alice admitted, bob revoked, passing revoked"
    );

    let said = run(&format!("backup saved.age -r {} -f old/torrc", recipient(root)));
    assert!(said.contains(&format!("site: {address}, private, with 1 client")), "{said}");
    assert!(scene.path("old/site/onion_pass").exists());
    assert!(service.stop().unwrap().success());
    fs::remove_dir_all(scene.path("old")).unwrap();

    let restored = run("restore saved.age new -i identity");
    let mut names = Vec::from_iter(fs::read_dir(scene.path("new/site")).unwrap().flatten());
    names.sort_by_key(fs::DirEntry::file_name);
    let names: Vec<_> = names.iter().map(|it| it.file_name().into_string().unwrap()).collect();
    assert_eq!(
        names.join(" "),
        "authorized_clients hostname hs_ed25519_public_key hs_ed25519_secret_key tearless-private \
         tearless-revoked"
    );
    let lines = restored.lines().filter(|line| line.starts_with("HiddenService"));
    let lines: Vec<_> = lines.map(String::from).collect();
    assert!(lines.contains(&"HiddenServiceOnionPass pow".into()));
    let _service = scene.daemon(Ours, "new", &lines);
    assert_eq!(fetch(&visitor(&scene, "alice", "later").socks(), address, 80), "members only");
    assert_refuses(&visitor(&scene, "bob", "later"), address, WRONG_KEY);

    assert!(run("client revoke new/site alice -f new/torrc").contains("stays private"));
    assert_refuses(&visitor(&scene, "stranger", "later"), address, MISSING_KEY);
}

/// How many clients the daemon in `home` admits, which is null if everyone may visit.
fn audience(home: &Path) -> Value {
    let report: Value =
        words(home, "status --json --data-directory data").unwrap().parse().unwrap();
    report["services"][0]["authorized_clients"].clone()
}

#[test]
fn no_delegation_and_no_backup_brings_a_revoked_client_back() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    let run = |arguments: &str| words(root, arguments).unwrap();
    let start = || {
        let lines = "PidFile @/pid\nHiddenServiceDir @/data/site\nHiddenServicePort 80";
        start_offline(Ours, root, lines).unwrap()
    };
    let reload = |daemon: &Daemon| {
        let count = || daemon.log().matches("DisableNetwork is set").count();
        let before = count();
        kill_process(pid_in(&root.join("pid")).unwrap(), Signal::HUP).unwrap();
        eventually(|| count() > before);
    };
    let replace_with = |copied: &str| {
        fs::remove_dir_all(root.join("data/site")).unwrap();
        copy(root, copied, "data/site");
    };
    run("key new offline");
    run("key delegate offline public --days 2");
    for name in ["alice", "bob", "carol"] {
        run(&format!("client add offline {name}"));
    }
    fs::create_dir(root.join("data")).unwrap();
    run("key delegate offline data/site --days 2");
    let daemon = start();
    let recipient = recipient(root);
    run(&format!("backup old.age -r {recipient} -f torrc"));
    assert_eq!(audience(root), 3);

    // A directory that is away for a moment revokes nobody.
    fs::rename(root.join("data/site/authorized_clients"), root.join("away")).unwrap();
    run("disconnect data/site -f torrc");
    assert_eq!(audience(root), 0);
    fs::rename(root.join("away"), root.join("data/site/authorized_clients")).unwrap();
    reload(&daemon);
    assert_eq!(audience(root), 3);

    run("client revoke data/site alice");
    fs::remove_file(root.join("data/site/authorized_clients/bob.auth")).unwrap();
    assert_eq!(states(root, "data/site"), " leaving, alice revoked, carol admitted");
    run("disconnect data/site -f torrc");
    let expected = " revoked, alice revoked, carol admitted";
    assert_eq!(states(root, "data/site"), expected);

    // The offline machine still lists all three.
    run("key delegate offline newer --days 9");
    copy(root, "newer/.", "data/site");
    reload(&daemon);
    assert_eq!((audience(root), &*states(root, "data/site")), (1.into(), expected));
    drop(daemon);
    replace_with("newer");
    let daemon = start();
    assert_eq!(audience(root), 1);
    assert!(daemon.log().contains("is revoked and stays shut out"));
    drop(daemon);

    // The daemon is stopped, and only its DataDirectory knows of the revocations.
    let backup = format!("backup new.age newer --data-directory data -r {recipient}");
    assert!(run(&backup).contains("with 1 client"));

    fs::remove_dir_all(root.join("data/site")).unwrap();
    assert!(run("restore old.age data -i identity").contains("alice has been revoked since"));
    assert_eq!(states(root, "data/site"), expected);
    assert!(words(root, "restore old.age data -i identity").unwrap_err().contains("exists"));

    // A delegation from the time when the service was public does not open it, until the advice
    // is followed.
    replace_with("public");
    let daemon = start();
    assert_eq!(audience(root), 0);
    let log = daemon.log();
    drop(daemon);
    let advice = log.lines().find_map(|line| line.get(line.find("rm -r ")?..)).unwrap();
    let advice = advice.trim_end_matches('.');
    assert!(Command::new("sh").args(["-c", advice]).status().unwrap().success());
    let _daemon = start();
    assert_eq!(audience(root), Value::Null);

    // A revocation on the offline machine goes with each later delegation.
    run("client revoke offline carol");
    run("key delegate offline newer --days 10");
    assert_eq!(states(root, "newer"), "alice admitted, bob admitted, carol revoked");
}

#[test]
fn a_backup_from_when_a_service_was_public_does_not_open_it_again() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    let run = |arguments: &str| words(root, arguments).unwrap();
    fs::create_dir(root.join("data")).unwrap();
    run("key new data/site");
    run(&format!("backup public.age data/site -r {}", recipient(root)));
    run("client add data/site alice");
    fs::rename(root.join("data/site"), root.join("data/aside")).unwrap();
    assert!(run("restore public.age data -i identity").contains("has become private since"));
    assert!(tearless_torrc::is_private_service(&root.join("data/site")));
}

#[test]
fn a_revocation_on_one_machine_of_a_cluster_reaches_the_others_and_lasts() {
    let scene = Scene::shared();
    let root = &scene.path("");
    let run = |arguments: &str| words(root, arguments).unwrap();
    let store = StoreServer::start().unwrap();
    let site = web::serve(Endpoint::Tcp(0), "together").unwrap();
    let address = &run("key new first-keys").trim().to_owned();
    run("client add first-keys alice --out alice");
    run("client add first-keys bob --out bob");
    copy(root, "first-keys", "second-keys");
    let start = |name: &str| {
        let mut lines = host(&scene.path(&format!("{name}-keys")), &[(80, site.endpoint())]);
        lines.push(format!("HiddenServiceCluster {}", store.socket_url()));
        scene.daemon(Ours, name, &lines)
    };
    let _first = start("first");
    let bob = visitor(&scene, "bob", "first");
    assert_eq!(fetch(&bob.socks(), address, 80), "together");
    let held = bob.socks().connect(address, 80).unwrap();

    // The second machine is neither the publisher nor the one that serves him.
    let second = start("second");
    run("client revoke second-keys bob -f second/torrc");
    eventually(|| audience(&scene.path("first")) == 1);
    assert_ends(&held);
    drop(second);
    assert_refuses(&bob, address, WRONG_KEY);
    assert_eq!(states(root, "first-keys"), "alice admitted, bob revoked");
    assert_eq!(fetch(&visitor(&scene, "alice", "first").socks(), address, 80), "together");

    // What `add` says to run on the other machines works there.
    let said = run("client add first-keys carol -f first/torrc");
    let advice = said.lines().last().unwrap().replace("tearless", crate::harness::TEARLESS);
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{advice} -f second/torrc")]).current_dir(root);
    assert!(shell.output().unwrap().status.success());
    assert_eq!(states(root, "second-keys"), "alice admitted, bob revoked, carol admitted");
}

#[test]
fn mistakes_are_explained_and_change_nothing() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    let run = |arguments: &str| words(root, arguments).unwrap();
    run("key new site");
    run("key client site mallory");
    run("client add site alice");
    run("client add site mallory --key mallory.auth");
    run("client revoke site mallory");
    let recipient = recipient(root);
    run(&format!("backup saved.age site -r {recipient}"));
    let mut damaged = fs::read(root.join("saved.age")).unwrap();
    damaged.pop();
    fs::write(root.join("damaged.age"), damaged).unwrap();
    let other = age::pq::Identity::generate();
    fs::write(root.join("other"), other.to_string().expose_secret()).unwrap();
    run(&format!("backup post-quantum.age site -r {}", other.to_public()));
    run("restore post-quantum.age new -i other --dry-run");
    fs::write(root.join("empty"), "\n").unwrap();
    for (command, cause) in [
        ("client add site ../escape", "cannot name a key file"),
        (&format!("client add site {}", "a".repeat(201)), "too long"),
        ("client add site alice --out elsewhere", "is a client already"),
        ("client add site bob --out site/authorized_clients", "must not stay"),
        ("client add site bob --key alice.auth_private", "a visitor's secret key"),
        ("client add site bob --key site/authorized_clients/alice.auth", "listed already"),
        ("client add site bob --key mallory.auth", "has been revoked"),
        ("client add nowhere bob", "cannot read"),
        ("client revoke site ../hostname", "has no client"),
        (&format!("backup saved.age site -r {recipient}"), "no backup is ever replaced"),
        ("backup new.age site -r age1nonsense", "age-keygen"),
        ("backup new.age site --passphrase-file empty", "passphrase is empty"),
        ("restore saved.age new", "--identity"),
        ("restore saved.age new -i other", "not encrypted to that identity"),
        ("restore saved.age new absent -i identity", "has no \"absent\""),
        ("restore damaged.age new -i identity", "damaged"),
        ("restore identity new -i identity", "not in the age format"),
    ] {
        let said = words(root, command).unwrap_err();
        assert!(said.contains(cause), "{command}: {said}");
    }
    assert!(run("restore saved.age new -i identity --dry-run").contains("with 1 client"));
    assert!(!root.join("new").exists() && !root.join("new.age").exists());
    assert_eq!(states(root, "site"), "alice admitted, mallory revoked");

    // A daemon that cannot be found is not passed over in silence, and the advice works.
    let lines = format!("HiddenServiceDir {}\nHiddenServicePort 80", quote(&root.join("site")));
    let _daemon = start_offline(Ours, &root.join("hidden"), &lines).unwrap();
    run("disconnect site -f hidden/torrc");
    assert!(words(root, "client revoke site alice").unwrap_err().contains("still has access"));
    assert_eq!(audience(&root.join("hidden")), 1);
    run("client revoke site alice -f hidden/torrc");
    assert_eq!(audience(&root.join("hidden")), 0);
}
