//! `HiddenServiceCluster`, as an operator sees it: each way to the store, reloads, and an outage.

use std::fs;

use serde_json::Value;
use tearless_lab::{Endpoint, Ports, StoreServer, onion_address, quote, web};

use super::tearless;
use crate::harness::Implementation::Stock;
use crate::harness::{Controller, Scene, controlled, eventually, fetch, host, wait_for_log};

fn status(scene: &Scene, machine: &str, flags: &[&str]) -> String {
    let arguments = [&["status", "--data-directory", "data"], flags].concat();
    tearless(&scene.path(machine), &arguments, "").unwrap()
}

fn report(scene: &Scene, machine: &str) -> Value {
    let mut report: Value = serde_json::from_str(&status(scene, machine, &["--json"])).unwrap();
    report["services"][0].take()
}

fn serving_members(scene: &Scene, machine: &str) -> usize {
    let report = report(scene, machine);
    let members = report["cluster"]["members"].as_array().into_iter().flatten();
    members.filter(|member| member["health"] == "serving").count()
}

#[test]
fn machines_join_by_an_onion_address_and_a_socket_and_tell_when_the_store_is_down() {
    let scene = Scene::shared();
    let mut store = StoreServer::start().unwrap();
    let password = store.password().to_owned();
    let port = Endpoint::Tcp(store.address().port());
    let stock = scene.daemon(Stock, "stock", &host(&scene.path("store-keys"), &[(6379, &port)]));
    let store_address = onion_address(&scene.path("store-keys")).unwrap();
    let site = web::serve(Endpoint::Tcp(0), "together").unwrap();
    let service = |keys: &str, url: Option<&str>| {
        let mut lines = host(&scene.path(keys), &[(80, site.endpoint())]);
        lines.extend(url.map(|url| format!("HiddenServiceCluster {url}")));
        lines
    };
    let set = |controller: &mut Controller, keys: &str, url: Option<&str>| {
        let directory = quote(&scene.path(keys));
        let cluster = url.map(|url| format!("HiddenServiceCluster={url}")).unwrap_or_default();
        let port = format!("HiddenServicePort=\"80 {}\"", site.endpoint());
        controller.ask(&format!("SETCONF HiddenServiceDir={directory} {port} {cluster}"));
    };

    // The first machine starts alone, and joins at a reload, with no SocksPort.
    let lines = [service("far-keys", None), vec!["Log debug stdout".into()]].concat();
    let (far, socket) = controlled(&scene, "far", &lines);
    let mut far_controller = Controller::connect(&socket);
    assert!(report(&scene, "far")["cluster"].is_null());
    far_controller.ask("SETCONF SocksPort=0");
    far_controller.ask("SETEVENTS CONF_CHANGED");
    set(&mut far_controller, "far-keys", Some(&format!("redis://:{password}@{store_address}")));
    let shown = format!("redis://:***@{store_address}");
    far_controller.event(&["CONF_CHANGED", &shown]);
    assert!(far_controller.ask("GETCONF HiddenServiceCluster").contains(&shown));
    assert!(far_controller.ask("GETINFO config-text").contains(&shown));
    set(&mut far_controller, "far-keys", Some(&shown));
    far_controller.ask("SAVECONF");
    assert!(fs::read_to_string(scene.path("far/torrc")).unwrap().contains(&password));

    // The second is in a sandbox, which lets it read its authorities. It then moves to the socket.
    fs::create_dir_all(scene.path("near-keys/authorized_clients")).unwrap();
    for file in ["hs_ed25519_secret_key", "hostname"] {
        fs::copy(scene.path("far-keys").join(file), scene.path("near-keys").join(file)).unwrap();
    }
    fs::write(scene.path("ca.pem"), "none").unwrap();
    let tls = format!("rediss://{}?ca={}", store.address(), scene.path("ca.pem").display());
    let ports = Ports::anywhere(1).unwrap();
    let more = vec!["Sandbox 1".into(), format!("MetricsPort 127.0.0.1:{}", ports.first())];
    let (near, socket) =
        controlled(&scene, "near", &[service("near-keys", Some(&tls)), more].concat());
    let metric = |name: &str| {
        let connection = Endpoint::Tcp(ports.first()).connect().unwrap();
        let page = web::get(connection, "localhost", "/metrics").unwrap();
        let line = page.lines().find(|line| line.starts_with(&format!("{name}{{"))).unwrap();
        line.rsplit(' ').next().unwrap().to_owned()
    };
    wait_for_log(&near, "cannot use its cluster's store");
    assert!(near.log().contains("holds no certificates"));
    let mut near_controller = Controller::connect(&socket);
    set(&mut near_controller, "near-keys", Some(&store.socket_url()));

    eventually(|| serving_members(&scene, "far") == 2 && serving_members(&scene, "near") == 2);
    eventually(|| {
        let text = status(&scene, "far", &[]);
        text.matches("  member ").count() == 2 && text.contains("this machine")
    });
    eventually(|| metric("tearless_hs_cluster_store_up") == "1");
    let address = onion_address(&scene.path("far-keys")).unwrap();
    assert!(fetch(&stock.socks(), &address, 80).contains("together"));

    let has_problem = |name, cause: &str| {
        let report = report(&scene, name);
        report["problems"].as_array().unwrap().iter().any(|problem| problem["cause"] == cause)
    };
    store.kill();
    eventually(|| has_problem("near", "store"));
    assert_eq!(metric("tearless_hs_cluster_store_up"), "0");
    store.restart().unwrap();
    eventually(|| serving_members(&scene, "near") == 2);

    // A client whom only one machine knows shows on the other.
    let key = format!("descriptor:x25519:{}", data_encoding::BASE32_NOPAD.encode(&[9; 32]));
    fs::write(scene.path("near-keys/authorized_clients/bob.auth"), key).unwrap();
    set(&mut near_controller, "near-keys", Some(&store.socket_url()));
    eventually(|| has_problem("far", "clients"));

    set(&mut far_controller, "far-keys", None);
    assert!(report(&scene, "far")["cluster"].is_null());
    eventually(|| metric("tearless_hs_cluster_members") == "1");
    assert!(!far.log().contains(&password) && !near.log().contains(&password));
}
