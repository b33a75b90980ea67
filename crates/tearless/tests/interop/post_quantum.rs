//! The `PostQuantum` option between real daemons, and the status of a circuit.

use std::io::{Read, Write};
use std::net::TcpStream;

use tearless_lab::{Endpoint, Ports, SocksError, onion_address, web};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{PATIENCE, Pair, Scene, eventually, fetch, host, wait_for_log};

const NOT_ALLOWED: u8 = 2;

#[test]
fn through_stock_relays_both_ends_can_require_it_and_the_status_shows_each_hop() {
    let scene = Scene::shared();
    let control = Ports::anywhere(1).unwrap();
    let client = ["PostQuantum required", &format!("ControlPort {}", control.first())];
    let pair = Pair::start_with_both(&scene, (Ours, &client), (Ours, &["PostQuantum required"]));
    let stream = pair.open();
    stream.assert_carries(100_000);

    let mut controller = TcpStream::connect(("127.0.0.1", control.first())).unwrap();
    controller.write_all(b"AUTHENTICATE\r\nGETINFO circuit-status\r\nQUIT\r\n").unwrap();
    let mut status = String::new();
    controller.read_to_string(&mut status).unwrap();
    let hops = format!(" HOP_CRYPTO={}hs-ntor+ML-KEM/CGO-256", "ntor-v3/CGO,".repeat(3));
    let line = status.lines().find(|line| line.ends_with(&hops)).expect(&status);
    assert_eq!((line.split(' ').nth(1), line.matches('$').count()), (Some("BUILT"), 3));
}

#[test]
fn a_client_that_requires_it_refuses_a_service_without_it_and_says_so() {
    for service in [(Stock, &[][..]), (Ours, &["PostQuantum 0"])] {
        let scene = Scene::shared();
        let pair = Pair::start_with_both(
            &scene,
            (Ours, &["PostQuantum required", "Log info stdout"]),
            service,
        );
        // Until the descriptor is out, the reason is another.
        eventually(|| match pair.socks.connect(&pair.address, Pair::PORT) {
            Ok(_) => panic!("a classical connection was made"),
            Err(error) => matches!(error, SocksError::Refused(NOT_ALLOWED)),
        });
        wait_for_log(&pair.client, "lacks the post-quantum upgrade");
        let log = pair.client.log();
        let mut said = log.lines().filter(|line| line.contains("lacks the post-quantum upgrade"));
        assert!(said.all(|line| line.contains("[info]")), "{log}");
    }
}

#[test]
fn a_service_that_requires_it_refuses_a_stock_client_and_says_so() {
    let scene = Scene::shared();
    let mut pair = Pair::start_with(&scene, Ours, Ours, &["PostQuantum required"]);
    pair.open().assert_carries(100);
    let stock = scene.daemon(Stock, "stock", &["SocksTimeout 15".into()]);
    eventually(|| {
        assert!(stock.socks().connect(&pair.address, Pair::PORT).is_err());
        pair.service.log().contains("without the post-quantum upgrade")
    });
    pair.service.wait_for_log("its PostQuantum option requires", PATIENCE).unwrap();
}

#[test]
fn turned_off_it_is_asked_of_no_relay_and_no_service() {
    let scene = Scene::ours(true);
    let pair =
        Pair::start_with_both(&scene, (Ours, &["PostQuantum 0", "Log info stdout"]), (Ours, &[]));
    pair.open().assert_carries(100);
    wait_for_log(&pair.client, &format!(" over {}hs-ntor/CGO.", "ntor-v3/CGO, ".repeat(3)));
}

/// The network's authority is pinned, as `strict` needs.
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
        wait_for_log(&daemon, &format!(" over {hops}hs-ntor+ML-KEM/CGO-256."));
    }
}
