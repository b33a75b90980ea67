//! Data arrives intact: in bulk, on many streams and just before a close, with and without
//! congestion control.

use std::io::{self, Write};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use tearless_lab::Socket;

use crate::harness::traffic::{MB, assert_ends, payload, receive};
use crate::harness::{Implementation, Pair, Scene, for_each_pairing};

const STREAMS: usize = 100;

/// The one test in this program that plain `cargo xtask test` runs.
#[test]
fn a_first_visit_through_stock_relays_under_the_public_rules() {
    let scene = Scene::public_rules(Implementation::Stock);
    Pair::start(&scene, Implementation::Stock, Implementation::Ours).open().assert_carries(100_000);
}

for_each_pairing!(twenty_megabytes_each_way);
fn twenty_megabytes_each_way(client: Implementation, service: Implementation) {
    let scene = Scene::shared();
    Pair::start(&scene, client, service).open().assert_carries(20 * MB);
}

for_each_pairing!(a_hundred_streams_at_once);
fn a_hundred_streams_at_once(client: Implementation, service: Implementation) {
    let scene = Scene::shared();
    echo_on_many_streams(&Pair::start(&scene, client, service), 20_000);
}

for_each_pairing!(with_fixed_windows);
fn with_fixed_windows(client: Implementation, service: Implementation) {
    let scene = Scene::fixed_windows();
    let consensus = scene.network.consensus().unwrap();
    assert!(consensus.values("params").any(|params| params.contains("cc_alg=0")));

    let pair = Pair::start(&scene, client, service);
    pair.open().assert_carries(3 * MB);
    // Together these are several circuit windows, though none fills its own stream's window.
    echo_on_many_streams(&pair, 15_000);
}

fn echo_on_many_streams(pair: &Pair, length: usize) {
    // The descriptor is known after this, so every request below must succeed at its first attempt.
    let _first = pair.open();
    let socks = &pair.socks;
    let address = &pair.address;
    let applications: Vec<_> = thread::scope(|scope| {
        let requests: Vec<_> =
            (0..STREAMS).map(|_| scope.spawn(|| socks.connect(address, Pair::PORT))).collect();
        requests.into_iter().map(|request| request.join().unwrap().unwrap()).collect()
    });
    thread::scope(|scope| {
        let exchange = |mut application: &Socket| {
            let data = payload(length);
            application.write_all(&data).unwrap();
            receive(application, &data).unwrap();
        };
        let exchanges: Vec<_> =
            applications.iter().map(|socket| scope.spawn(move || exchange(socket))).collect();
        // Attempts that the client gave up may have reached the backend too, so there is no count.
        while !exchanges.iter().all(ScopedJoinHandle::is_finished) {
            if let Some(backend) = pair.accept_within(Duration::from_millis(100)) {
                thread::spawn(move || io::copy(&mut &backend, &mut &backend));
            }
        }
    });
}

/// Less than a cell, and more than any window.
const LAST_WORDS_LENGTHS: [usize; 2] = [100, MB];

for_each_pairing!(what_is_written_just_before_a_close_is_delivered);
fn what_is_written_just_before_a_close_is_delivered(
    client: Implementation,
    service: Implementation,
) {
    let scene = Scene::shared();
    let pair = Pair::start(&scene, client, service);
    // Acknowledgements for the closed streams are still to come, and must not cost the circuit.
    let bystander = pair.open();
    for length in LAST_WORDS_LENGTHS {
        let stream = pair.open();
        write_and_close(stream.backend, &stream.application, length);
        let stream = pair.open();
        write_and_close(stream.application, &stream.backend, length);
    }
    bystander.assert_carries(1000);
}

#[track_caller]
fn write_and_close(mut writer: Socket, reader: &Socket, length: usize) {
    let data = &payload(length);
    thread::scope(|scope| {
        scope.spawn(move || writer.write_all(data).unwrap());
        receive(reader, data)
    })
    .unwrap();
    assert_ends(reader);
}
