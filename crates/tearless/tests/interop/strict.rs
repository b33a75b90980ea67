//! `PostQuantum strict` between real daemons, on a network whose authority is pinned.

use tearless_lab::{Endpoint, onion_address, web};

use crate::harness::Implementation::Ours;
use crate::harness::{Scene, fetch, host};

#[test]
fn a_strict_client_fetches_a_page_from_a_strict_service() {
    let scene = Scene::ours(true);
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let keys = scene.path("keys");
    let strict = ["PostQuantum strict", "Log info stdout"].map(str::to_owned).to_vec();
    let lines = [strict.clone(), host(&keys, &[(80, site.endpoint())])].concat();
    let service = scene.daemon(Ours, "service", &lines);
    let client = scene.daemon(Ours, "client", &strict);
    assert_eq!(fetch(&client.socks(), &onion_address(&keys).unwrap(), 80), "hello");

    for (daemon, relays) in [(service, 4), (client, 3)] {
        let hops = "ntor-v3+ML-KEM-auth/CGO-256, ".repeat(relays);
        assert!(daemon.log().contains(&format!(" over {hops}hs-ntor+ML-KEM/CGO-256.")));
    }
}
