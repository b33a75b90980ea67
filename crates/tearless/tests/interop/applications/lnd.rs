//! LND's `tor` module, which `lnd/main.go` calls as a Lightning node does.

use std::process::Command;

use tearless_lab::{Endpoint, Ports, web};

use super::{daemon, publish, scene_for};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Running, fetch, port_of, unpacked};

const PEER_PORT: u16 = 9735;

#[test]
fn a_lightning_node_publishes_passes_its_health_check_and_dials_a_peer() {
    let scene = scene_for(Ours);
    let ports = Ports::anywhere(1).unwrap();
    let control = Endpoint::Tcp(ports.first());
    let lines = [format!("ControlPort {control}"), "CookieAuthentication 1".into()];
    let ours = scene.daemon(Ours, "node", &lines);
    let backend = web::serve(Endpoint::Tcp(0), "the node").unwrap();
    let mut node = Command::new(unpacked("bin/lnd-tor"));
    node.args(["-control", &control.to_string(), "-socks", &ours.socks().proxy().to_string()]);
    node.args(["-backend", &port_of(backend.endpoint()).to_string()]);
    let node = Running::start(&scene, "lnd", node.arg("-key").arg(scene.path("onion_key")));
    let address = node.wait_for_address();

    let (peer, mut controller) = daemon(&scene, Stock, "peer", &[]);
    let site = web::serve(Endpoint::Tcp(0), "its peer").unwrap();
    let peers_address = publish(&mut controller, site.endpoint(), "");
    assert_eq!(fetch(&peer.socks(), &address, PEER_PORT), "the node");

    // The module dials only once, so the peer's descriptor must be there.
    assert_eq!(fetch(&ours.socks(), &peers_address, 80), "its peer");
    node.type_in(&format!("{peers_address}:80\n"));
    node.wait_for(|output| output.find(&format!("hosting again {address}")));
    assert!(node.output().contains("its peer"));
    node.finish("\n");
}
