//! Single onion services, between stock tor and us in each role.

use std::fs;

use tearless_lab::{Endpoint, onion_address, quote, web};

use super::{ask, tearless};
use crate::harness::Implementation::{self, Ours};
use crate::harness::{Scene, fetch, for_each_pairing, host};

for_each_pairing!(a_single_onion_service_meets_its_visitor_after_one_hop);
fn a_single_onion_service_meets_its_visitor_after_one_hop(
    client: Implementation,
    service: Implementation,
) {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "in plain view").unwrap();
    let keys = scene.path("keys");
    let control = scene.path("control");
    let anonymous = host(&keys, &[(80, site.endpoint())]);
    let more = [
        "/SocksPort\nSocksPort 0\nHiddenServiceSingleHopMode 1\nHiddenServiceNonAnonymousMode 1"
            .into(),
        format!("ControlSocket {}", quote(&control)),
    ];
    let _service = scene.daemon(service, "service", &[&anonymous[..], &more].concat());
    let visitor = scene.daemon(client, "client", &[]);
    assert_eq!(fetch(&visitor.socks(), &onion_address(&keys).unwrap(), 80), "in plain view");

    let circuits = ask(&control, "GETINFO circuit-status");
    let hops = |purpose: &str| {
        let chosen =
            circuits.lines().filter(|line| line.contains(purpose) && line.contains("BUILT"));
        chosen.map(|line| line.matches('$').count()).min()
    };
    assert_eq!([hops("HS_SERVICE_REND"), hops("HS_SERVICE_INTRO")], [Some(1); 2], "{circuits}");

    if service == Ours {
        fs::write(scene.path("anonymous"), anonymous.join("\n")).unwrap();
        let check = ["--defaults-torrc", "/dev/null", "-f", "anonymous", "--verify-config"];
        let refusal = tearless(&scene.path(""), &check, "").unwrap_err();
        assert!(refusal.contains("its location is known"), "{refusal}");
    }
}
