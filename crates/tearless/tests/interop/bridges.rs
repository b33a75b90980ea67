//! A client and a service behind a stock bridge, while the kernel counts every packet that goes
//! straight to a relay or a resolver.

use std::fs;

use tearless_lab::{Endpoint, onion_address, web};

use crate::harness::Implementation::Stock;
use crate::harness::{
    Controller, Enclosure, Scene, StockBridge, eventually, fetch, host, on_a_new_circuit, unpacked,
    wait_for_log,
};

/// The first hop of each circuit that has one.
fn first_hops(controller: &mut Controller) -> Vec<String> {
    let status = controller.ask("GETINFO circuit-status");
    let first = |line: &str| Some(line.split_once('$')?.1[..40].to_owned());
    status.lines().filter_map(first).collect()
}

#[test]
fn no_packet_passes_the_bridge_by_at_bootstrap_in_an_outage_or_in_a_reload() {
    let scene = Scene::public_rules(Stock);
    let bridge = StockBridge::start(&scene, "bridge");
    let [their_keys, our_keys] = ["their-keys", "our-keys"].map(|name| scene.path(name));
    let their_site = web::serve(Endpoint::Tcp(0), "theirs").unwrap();
    let stock = scene.daemon(Stock, "stock", &host(&their_keys, &[(80, their_site.endpoint())]));

    let enclosure = Enclosure::new(&scene, &[]);
    let our_site = enclosure.inside(|| web::serve(Endpoint::Tcp(0), "ours").unwrap());
    let mut lines = host(&our_keys, &[(80, our_site.endpoint())]);
    lines.extend([
        format!("ClientTransportPlugin obfs4 exec {}", unpacked("bin/obfs4proxy").display()),
        format!("UseBridges 1\nBridge 127.0.0.1:{}", bridge.or_port()),
    ]);
    let (daemon, mut controller, socks) = enclosure.daemon(&scene, "ours", &lines);
    let visit_both_ways = || {
        let [theirs, ours] = [&their_keys, &our_keys].map(|keys| onion_address(keys).unwrap());
        assert_eq!(fetch(&on_a_new_circuit(&socks), &theirs, 80), "theirs");
        assert_eq!(fetch(&on_a_new_circuit(&stock.socks()), &ours, 80), "ours");
    };
    let assert_only_the_bridge_is_used = |controller: &mut Controller| {
        let first_hops = first_hops(controller);
        assert!(!first_hops.is_empty() && first_hops.iter().all(|it| it == bridge.fingerprint()));
        assert_eq!(enclosure.strays(), 0);
    };

    // The bridge is down at the first start, and its line has no fingerprint.
    wait_for_log(&daemon, "Bridge number 1 does not work");
    controller.ask("SETEVENTS GUARD NEWDESC");
    let door = enclosure.door(bridge.or_port());
    controller.event(&["NEWDESC", bridge.fingerprint()]);
    controller.event(&["GUARD ENTRY", bridge.fingerprint(), " UP"]);
    wait_for_log(&daemon, "Bootstrapped 100%");
    visit_both_ways();
    assert_only_the_bridge_is_used(&mut controller);
    let descriptor = controller.ask(&format!("GETINFO desc/id/{}", bridge.fingerprint()));
    assert!(descriptor.contains("router bridge 127.0.0.1"));

    // It goes down, and stays down through a reload.
    drop(door);
    controller.ask("SETCONF DisableNetwork=1");
    controller.ask("SIGNAL RELOAD");
    controller.event(&["GUARD ENTRY", bridge.fingerprint(), " DOWN"]);
    assert!(controller.ask("GETINFO entry-guards").contains(" down "));
    assert_eq!(enclosure.strays(), 0);

    // The plain port stays shut, so only the transport can lead to it now.
    let _door = enclosure.door(bridge.obfs4_port());
    controller.ask(&format!("SETCONF Bridge=\"{}\"", bridge.obfs4_line()));
    visit_both_ways();
    assert_only_the_bridge_is_used(&mut controller);
    let log = daemon.log();
    let certificate = bridge.obfs4_line().split_once("cert=").unwrap().1[..20].to_owned();
    assert!(!log.contains(bridge.fingerprint()) && !log.contains(&certificate), "{log}");

    // After a restart the descriptor is known before anything is dialled.
    assert!(daemon.stop().unwrap().success());
    lines.pop();
    lines.push(format!("DisableNetwork 1\nUseBridges 1\nBridge {}", bridge.obfs4_line()));
    let (_daemon, mut controller, _) = enclosure.daemon(&scene, "ours", &lines);
    assert!(controller.ask("GETINFO ns/purpose/bridge").contains("r bridge "));
    controller.ask("SETCONF DisableNetwork=0");
    eventually(|| !first_hops(&mut controller).is_empty());
    assert_only_the_bridge_is_used(&mut controller);
    let kept = fs::read_to_string(scene.path("ours/data/tearless-bridges.json")).unwrap();
    assert!(!kept.contains(&certificate));

    // Without bridges the counter runs, which shows that it could have.
    controller.ask("SETCONF UseBridges=0");
    eventually(|| !first_hops(&mut controller).is_empty());
    assert!(enclosure.strays() > 0);
    assert!(first_hops(&mut controller).iter().all(|it| it != bridge.fingerprint()));
}
