//! The ways in and out: several services and ports, TCP and Unix sockets, SOCKS5 and SOCKS4a, and
//! the credentials that decide which streams share a circuit.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};

use tearless_lab::{Endpoint, Socks, onion_address, web};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Pair, Scene, fetch, host};

#[test]
fn each_port_of_each_service_leads_to_its_own_target() {
    let scene = Scene::shared();
    let routes = [
        ("shop", 80, Endpoint::Tcp(0)),
        ("shop", 8080, Endpoint::Unix(scene.path("shop.sock"))),
        ("blog", 80, Endpoint::Unix(scene.path("blog.sock"))),
        ("blog", 443, Endpoint::Tcp(0)),
    ]
    .map(|(name, port, target)| {
        (name, port, web::serve(target, &format!("{name}:{port}")).unwrap())
    });
    let lines = ["shop", "blog"].map(|service| {
        let own = routes.iter().filter(|(name, ..)| *name == service);
        let ports: Vec<_> = own.map(|(_, port, site)| (*port, site.endpoint())).collect();
        host(&scene.path(service), &ports)
    });
    let _service = scene.daemon(Ours, "service", &lines.concat());
    let client = scene.daemon(Stock, "client", &[]);

    for (name, port, _) in &routes {
        let address = onion_address(&scene.path(name)).unwrap();
        assert_eq!(fetch(&client.socks(), &address, *port), format!("{name}:{port}"));
    }
}

#[test]
fn socks5_and_socks4a_work_on_tcp_and_unix_sockets() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let keys = scene.path("keys");
    let _service = scene.daemon(Stock, "service", &host(&keys, &[(80, site.endpoint())]));
    let address = onion_address(&keys).unwrap();
    let unix = Endpoint::Unix(scene.path("socks.sock"));
    let client = scene.daemon(Ours, "client", &[format!("SocksPort {unix}")]);

    for socks in [client.socks(), Socks::new(unix)] {
        assert_eq!(fetch(&socks, &address, 80), "hello");
        assert_eq!(fetch(&socks, &format!("www.{address}"), 80), "hello");
        let stream = socks.connect_4a(&address, 80).unwrap();
        assert_eq!(web::get(stream, &address, "/").unwrap(), "hello");
    }
}

#[test]
fn streams_share_a_circuit_exactly_when_their_credentials_match() {
    let scene = Scene::shared();
    // The service then starts each backend connection with a line that names the circuit.
    let pair = Pair::start_with(&scene, Ours, Stock, &["HiddenServiceExportCircuitID haproxy"]);
    let anonymous = pair.socks.clone();
    let identities = [
        anonymous.with_credentials("alice", "one"),
        anonymous.with_credentials("alice", "two"),
        anonymous.with_credentials("bob", "one"),
        // The same bytes as the first, divided differently.
        anonymous.with_credentials("aliceo", "ne"),
        anonymous,
    ];

    let mut open = Vec::new();
    let mut circuits = || {
        identities.each_ref().map(|socks| {
            let mut application = pair.connect(socks);
            application.write_all(b"marker\n").unwrap();
            // An attempt that the client gave up may have reached the backend too, without a marker.
            loop {
                let backend = pair.accept();
                let mut lines = BufReader::new(&backend).lines().map_while(Result::ok);
                if let (Some(header), Some(_marker)) = (lines.next(), lines.next()) {
                    assert!(header.starts_with("PROXY TCP6 "), "{header:?}");
                    open.push((application, backend));
                    return header;
                }
            }
        })
    };
    let first = circuits();
    assert_eq!(first.iter().collect::<HashSet<_>>().len(), identities.len(), "{first:?}");
    assert_eq!(circuits(), first);
}
