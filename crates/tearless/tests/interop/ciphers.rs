//! Which handshake and cipher each hop gets, and that stock relays really speak them with us.

use tearless_lab::{Endpoint, onion_address, web};
use tearless_proto::{Capabilities, Target};

use crate::harness::Implementation::{self, Ours};
use crate::harness::{Observer, Scene, fetch, for_each_pairing, host, wait_for_log};

#[test]
fn stock_relays_accept_cgo_and_tor1_in_any_mix() {
    let scene = Scene::shared();
    let observer = Observer::join(&scene);
    let relays: Vec<Target> = observer.view.relays().take(3).collect();
    let offered = relays[0].capabilities;
    let kinds = [
        ("ntor-v3/CGO", offered),
        ("ntor-v3/tor1", Capabilities { cgo: false, ..offered }),
        ("ntor/tor1", Capabilities::default()),
    ];
    for number in 0..27 {
        let mix = [number % 3, number / 3 % 3, number / 9].map(|kind| kinds[kind]);
        let hops = relays.iter().zip(mix);
        let hops = hops.map(|(relay, (_, capabilities))| Target { capabilities, ..relay.clone() });
        let circuit = observer.circuit(&hops.collect::<Vec<_>>()).unwrap();
        assert_eq!(circuit.describe(), mix.map(|kind| kind.0).join(", "));

        // More than the first window, so the relay must also have accepted our SENDMEs.
        let path = "/tor/status-vote/current/consensus-microdesc";
        let mut cells = 0;
        let wanted = if mix[2].1.ntor_v3 { 200 } else { 110 };
        while cells < wanted {
            let consensus = observer.get(&circuit, path).unwrap();
            assert!(consensus.starts_with("network-status-version 3 microdesc\n"));
            cells += consensus.len() / 498;
        }
    }
}

for_each_pairing!(onion_circuits_use_cgo_wherever_it_is_offered);
fn onion_circuits_use_cgo_wherever_it_is_offered(client: Implementation, service: Implementation) {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let keys = scene.path("keys");
    let log = |side| Vec::from_iter((side == Ours).then(|| "Log info stdout".to_owned()));
    let lines = [log(service), host(&keys, &[(80, site.endpoint())])].concat();
    let daemons =
        [scene.daemon(service, "service", &lines), scene.daemon(client, "client", &log(client))];
    assert_eq!(fetch(&daemons[1].socks(), &onion_address(&keys).unwrap(), 80), "hello");

    let end_to_end = if client == service { "+ML-KEM/CGO-256" } else { "/tor1" };
    for ((side, relays), daemon) in [(service, 4), (client, 3)].into_iter().zip(daemons) {
        let expected = format!(" over {}hs-ntor{end_to_end}.", "ntor-v3/CGO, ".repeat(relays));
        if side == Ours {
            wait_for_log(&daemon, &expected);
        }
    }
}
