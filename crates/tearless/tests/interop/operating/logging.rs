//! What an operator who has only the log learns of a service.

use std::fs;
use std::net::Ipv4Addr;

use tearless_lab::{Daemon, Endpoint, Server, onion_address, web};

use crate::harness::Implementation::Ours;
use crate::harness::proxy::Proxy;
use crate::harness::{Controller, Scene, controlled, eventually, fetch, host};
use crate::harness::{on_a_new_circuit, wait_for_log};

/// What the last line about the health of the service in `keys` says that it is.
fn last_health(daemon: &Daemon) -> Option<String> {
    Some(daemon.log().rsplit_once("keys\" is ")?.1.lines().next()?.to_owned())
}

#[track_caller]
fn wait_for_health(daemon: &Daemon, words: &str) {
    eventually(|| last_health(daemon).is_some_and(|line| line.starts_with(words)));
}

#[test]
fn the_log_tells_of_a_backend_an_outage_new_keys_and_a_dropped_service() {
    let scene = Scene::shared();
    let proxy = Proxy::new(Ipv4Addr::LOCALHOST);
    let start_proxy = |endpoint| {
        let handler = proxy.handler();
        Server::start(endpoint, move |socket| handler(socket.into())).unwrap()
    };
    let uplink = start_proxy(Endpoint::Tcp(0));
    let backend = Endpoint::Unix(scene.path("backend"));
    let keys = scene.path("keys");
    let mut lines = host(&keys, &[(80, &backend)]);
    lines.extend([
        "HiddenServiceOnionPass pow".into(),
        format!("Socks5Proxy {}", uplink.endpoint()),
    ]);
    let (service, socket) = controlled(&scene, "service", &lines);
    let address = onion_address(&keys).unwrap();
    wait_for_log(&service, "keys\" had no key, so it has a new one and a new address.");
    wait_for_health(&service, "reachable");

    // Five visits to a dead backend make one line.
    let visitor = scene.daemon(Ours, "visitor", &[]);
    let mut refusals = 0;
    eventually(|| {
        let outcome = on_a_new_circuit(&visitor.socks()).connect(&address, 80);
        refusals += usize::from(outcome.is_err() && service.log().contains("cannot reach unix:"));
        refusals == 5
    });
    wait_for_health(&service, "down: port 80 cannot reach unix:");
    let log = service.log();
    let about_backend_alone =
        |line: &&str| line.contains("is down: port 80") && !line.contains(';');
    assert!(log.lines().filter(about_backend_alone).count() < 5, "{log}");
    let _site = web::serve(backend, "back").unwrap();
    wait_for_health(&service, "reachable");
    assert_eq!(fetch(&visitor.socks(), &address, 80), "back");

    let mut controller = Controller::connect(&socket);
    assert!(!service.log().contains("under a new key"));
    controller.ask(&format!("ONIONPASS_ROTATE {}", &address[..56]));
    wait_for_log(&service, "keys\" issues passes under a new key.");

    let added = ["1", "2"].map(|port| {
        controller.field(&format!("ADD_ONION NEW:BEST Port={port},127.0.0.1:9"), "ServiceID")
    });
    controller.ask(&format!("DEL_ONION {}", added[0]));
    wait_for_log(&service, "(port 1 to 127.0.0.1:9) has stopped, because a controller has removed");
    drop(controller);
    wait_for_log(&service, "(port 2 to 127.0.0.1:9) has stopped, because its controller has disc");

    let endpoint = uplink.endpoint().clone();
    drop(uplink);
    proxy.hang_up();
    wait_for_log(&service, "[notice] No relay can be reached: connections");
    wait_for_health(&service, "down: no relay can be reached: connections");
    let _uplink = start_proxy(endpoint);
    wait_for_log(&service, "[notice] A relay can be reached again.");
    // A proxy hides whether the guards saw the old links end, so circuits may still be paced.
    eventually(|| last_health(&service).is_some_and(|line| !line.starts_with("down")));

    let key = format!("descriptor:x25519:{}", data_encoding::BASE32_NOPAD.encode(&[9; 32]));
    fs::write(keys.join("authorized_clients/alice.auth"), key).unwrap();
    Controller::connect(&socket).ask("SIGNAL RELOAD");
    wait_for_log(&service, "keys\" has a new list of clients, with 1 on it.");

    let log = service.log();
    assert!(added.iter().chain([&address]).all(|name| !log.contains(&name[..16])), "{log}");
    let log = visitor.log().to_lowercase();
    let (_, since_start) = log.split_once("bootstrapped 100%").unwrap();
    for word in ["onion", "service", "visit", "stream", "pass", &address[..16]] {
        assert!(!since_start.contains(word), "{log}");
    }
}
