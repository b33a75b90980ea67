//! Requests that must fail, and how the application hears of it.

use tearless_lab::{Endpoint, Ports, Socket, Socks, SocksError};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::traffic::assert_ends;
use crate::harness::{Pair, Scene, UNHOSTED, for_each_pairing};

const GENERAL_FAILURE: u8 = 0x01;
const HOST_UNREACHABLE: u8 = 0x04;
const CONNECTION_REFUSED: u8 = 0x05;
const DESCRIPTOR_NOT_FOUND: u8 = 0xf0;
const BAD_ADDRESS: u8 = 0xf6;

#[track_caller]
fn reply_code(outcome: Result<Socket, SocksError>) -> u8 {
    match outcome {
        Err(SocksError::Refused(code)) => code,
        other => panic!("expected a refusal, not {other:?}"),
    }
}

#[test]
fn onion_errors_are_extended_only_where_the_socks_port_asks() {
    let scene = Scene::shared();
    let plain = Endpoint::Unix(scene.path("plain.sock"));
    let client = scene.daemon(Ours, "client", &[format!("SocksPort {plain}")]);
    let extended = client.socks();
    let plain = Socks::new(plain);
    let wrong_checksum = UNHOSTED.replacen("pg6", "pg7", 1);

    assert_eq!(reply_code(extended.connect(UNHOSTED, 80)), DESCRIPTOR_NOT_FOUND);
    assert_eq!(reply_code(extended.connect(&wrong_checksum, 80)), BAD_ADDRESS);
    assert_eq!(reply_code(extended.connect("short.onion", 80)), BAD_ADDRESS);
    assert_eq!(reply_code(plain.connect(UNHOSTED, 80)), HOST_UNREACHABLE);
    assert_eq!(reply_code(plain.connect(&wrong_checksum, 80)), GENERAL_FAILURE);
}

for_each_pairing!(dead_and_unlisted_ports_are_refused);
fn dead_and_unlisted_ports_are_refused(client: Implementation, service: Implementation) {
    let scene = Scene::shared();
    let unused = Ports::anywhere(1).unwrap();
    let dead = format!("HiddenServicePort 81 {}", Endpoint::Tcp(unused.first()));
    let pair = Pair::start_with(&scene, client, service, &[&dead]);
    let request = |port| pair.socks.connect(&pair.address, port);

    let bystander = pair.open();
    // A stock service does not always pass on why its connection failed.
    let code = reply_code(request(81));
    assert!([CONNECTION_REFUSED, GENERAL_FAILURE].contains(&code), "{code:#04x}");
    bystander.assert_carries(1000);

    let code = reply_code(request(82));
    match service {
        // The circuit goes, with its streams. tor 0.4.9.14 does the same.
        Ours => assert_ends(&bystander.application),
        Stock => assert_eq!(code, CONNECTION_REFUSED),
    }
    pair.open().assert_carries(1000);
}

#[test]
fn a_stream_over_the_limit_is_refused_and_the_others_go_on() {
    let scene = Scene::shared();
    let pair = Pair::start_with(&scene, Stock, Ours, &["HiddenServiceMaxStreams 2"]);
    let first = pair.open();
    let second = pair.open();

    reply_code(pair.socks.connect(&pair.address, Pair::PORT));
    first.assert_carries(1000);
    second.assert_carries(1000);

    // The limit is for each circuit, and counts only the streams that are open.
    let other_circuit = pair.socks.with_credentials("another", "visitor");
    pair.join(pair.connect(&other_circuit)).assert_carries(1000);
    drop(first.application);
    assert_ends(&first.backend);
    pair.open().assert_carries(1000);
    second.assert_carries(1000);
}

#[test]
fn a_stream_over_the_limit_closes_the_circuit_if_so_configured() {
    let scene = Scene::shared();
    let options = ["HiddenServiceMaxStreams 2", "HiddenServiceMaxStreamsCloseCircuit 1"];
    let pair = Pair::start_with(&scene, Stock, Ours, &options);
    let streams = [pair.open(), pair.open()];
    streams.iter().for_each(|stream| stream.assert_carries(1000));

    reply_code(pair.socks.connect(&pair.address, Pair::PORT));
    for stream in &streams {
        assert_ends(&stream.application);
        assert_ends(&stream.backend);
    }
    pair.open().assert_carries(1000);
}
