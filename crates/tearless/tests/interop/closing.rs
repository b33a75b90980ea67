//! What is written just before a close is delivered before it.

use std::io::Write;
use std::thread;

use tearless_lab::Socket;

use crate::harness::traffic::{MB, assert_ends, payload, receive};
use crate::harness::{Implementation, Pair, Scene, for_each_pairing};

/// Less than a cell, and more than any window.
const LENGTHS: [usize; 2] = [100, MB];

for_each_pairing!(last_words_are_delivered);
fn last_words_are_delivered(client: Implementation, service: Implementation) {
    let scene = Scene::shared();
    let pair = Pair::start(&scene, client, service);
    // Acknowledgements for the closed streams are still to come, and must not cost the circuit.
    let bystander = pair.open();
    for length in LENGTHS {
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
