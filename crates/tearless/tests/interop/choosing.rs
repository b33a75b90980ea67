//! The options that choose relays, on stock relays. The circuits are read from the control port.

use std::fs;
use std::net::Ipv4Addr;

use data_encoding::{BASE64_NOPAD, HEXUPPER};
use tearless_lab::{Endpoint, SocksError, onion_address, quote, web};

use crate::harness::Implementation::Stock;
use crate::harness::{
    Controller, Scene, controlled, eventually, fetch, host, port_of, wait_for_log,
};

/// The built circuits of more than one hop: whether each is for exits, and its relays' fingerprints.
fn circuits(controller: &mut Controller) -> Vec<(bool, Vec<String>)> {
    let circuit = |line: &str| {
        let path = line.split_once(" BUILT ")?.1.split(' ').next()?;
        let hops: Vec<_> = path.split(',').map(|hop| hop[1..41].to_owned()).collect();
        (hops.len() > 1).then_some((!line.contains("IS_INTERNAL"), hops))
    };
    controller.ask("GETINFO circuit-status").lines().filter_map(circuit).collect()
}

fn exits(controller: &mut Controller) -> Vec<String> {
    circuits(controller).into_iter().filter(|it| it.0).map(|(_, hops)| hops[2].clone()).collect()
}

#[test]
fn circuits_keep_to_the_relays_that_the_torrc_and_then_a_controller_name() {
    let scene = Scene::public_rules(Stock);
    let consensus = scene.network.consensus().unwrap();
    let entry = |nickname: &str| {
        let mut entries = consensus.values("r").map(|entry| Vec::from_iter(entry.split(' ')));
        entries.find(|words| words[0] == nickname).unwrap()
    };
    let id = |nickname: &str| {
        HEXUPPER.encode(&BASE64_NOPAD.decode(entry(nickname)[1].as_bytes()).unwrap())
    };
    let or_port = |nickname: &str| entry(nickname).into_iter().nth_back(1).unwrap();
    let loopback = Ipv4Addr::new(127, 0, 0, 0).to_bits();
    fs::write(scene.path("geoip"), format!("{loopback},{},FR\n", loopback + 0xff_ffff)).unwrap();

    let site = web::serve(Endpoint::Tcp(0), "chosen").unwrap();
    let port = port_of(site.endpoint());
    let mut lines = host(&scene.path("keys"), &[(80, site.endpoint())]);
    lines.extend([
        format!("EntryNodes ${}~relay0, {}", id("relay0"), id("relay1")),
        format!("HSLayer2Nodes {}", id("relay2")),
        "HSLayer2Nodes RELAY3".into(),
        "HSLayer3Nodes auth1,auth2".into(),
        format!("ExitNodes 127.0.0.0/8:{}", or_port("exit0")),
        "ExcludeNodes auth0".into(),
        "StrictNodes 1".into(),
        format!("GeoIPFile {}", quote(&scene.path("geoip"))),
    ]);
    let (daemon, socket) = controlled(&scene, "chooser", &lines);
    let controller = &mut Controller::connect(&socket);
    let visitor = scene.daemon(Stock, "visitor", &[]);
    let address = onion_address(&scene.path("keys")).unwrap();
    assert_eq!(fetch(&visitor.socks(), &address, 80), "chosen");
    assert_eq!(fetch(&daemon.socks(), &address, 80), "chosen");
    assert_eq!(fetch(&daemon.socks(), "127.0.0.1", port), "chosen");

    let built = circuits(controller);
    assert!(built.iter().any(|it| it.0) && built.iter().filter(|it| !it.0).count() > 6);
    for (is_for_exits, hops) in &built {
        let is_among = |hop: usize, names: &[&str]| names.iter().any(|it| id(it) == hops[hop]);
        assert!(is_among(0, &["relay0", "relay1"]), "{hops:?}");
        assert!(!hops[..hops.len() - 1].contains(&id("auth0")), "{hops:?}");
        if *is_for_exits {
            assert!(is_among(2, &["exit0"]), "{hops:?}");
        } else {
            assert!(
                is_among(1, &["relay2", "relay3"]) && is_among(2, &["auth1", "auth2"]),
                "{hops:?}"
            );
        }
    }

    // The used circuit and its other leg stay until they are old, but the spares go.
    controller.ask("SETCONF ExitNodes={fr} ExcludeExitNodes=exit0");
    let count = |controller: &mut Controller, nickname: &str| {
        exits(controller).iter().filter(|exit| **exit == id(nickname)).count()
    };
    eventually(|| count(controller, "exit1") >= 7);
    controller.ask("SETCONF ConfluxEnabled=0");
    eventually(|| count(controller, "exit1") == 1);
    controller.ask("SETEVENTS STREAM");
    assert_eq!(fetch(&daemon.socks(), "127.0.0.1", port), "chosen");
    let event = controller.event(&["STREAM", "SUCCEEDED", &format!("127.0.0.1:{port}")]);
    let used = format!("{} BUILT ", event.split(' ').nth(4).unwrap());
    let status = controller.ask("GETINFO circuit-status");
    let circuit = status.lines().find(|line| line.starts_with(&used)).unwrap();
    assert!(circuit.split(',').nth(2).unwrap().contains(&id("exit1")), "{circuit}");

    controller.ask("SETCONF ExitNodes={de}");
    wait_for_log(&daemon, "No exit circuit can be built: ExitNodes");
    let refusal = daemon.socks().connect("127.0.0.1", port);
    assert!(matches!(refusal, Err(SocksError::Refused(_))), "{refusal:?}");
    let reply = controller.reply_to("SETCONF GeoIPFile=/nonexistent");
    assert!(reply.starts_with('5') && reply.contains("cannot be read"), "{reply}");
}
