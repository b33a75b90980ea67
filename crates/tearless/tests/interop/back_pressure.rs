//! A reader that stalls stops its own writer, and costs neither memory nor other streams.

use std::io::{ErrorKind, Write};
use std::thread;
use std::time::{Duration, Instant};

use tearless_lab::Socket;

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::traffic::{MB, assert_rest_arrives, payload};
use crate::harness::{Pair, Scene, Stream, for_each_pairing};

/// Room for a large congestion window, which is in flight when the receiver says stop.
const MOST_ABSORBED: usize = 8 * MB;
const MOST_GROWTH: u64 = 6 * MB as u64;
/// A writer that cannot add a byte for this long is blocked.
const QUIET: Duration = Duration::from_secs(5);

for_each_pairing!(the_application_stalls);
fn the_application_stalls(client: Implementation, service: Implementation) {
    stall(&Scene::shared(), client, service, download);
}

for_each_pairing!(the_backend_stalls);
fn the_backend_stalls(client: Implementation, service: Implementation) {
    stall(&Scene::shared(), client, service, upload);
}

#[test]
fn the_application_stalls_with_fixed_windows() {
    stall(&Scene::fixed_windows(), Ours, Stock, download);
}

#[test]
fn the_backend_stalls_with_fixed_windows() {
    stall(&Scene::fixed_windows(), Stock, Ours, upload);
}

/// Picks the writer and the reader.
type Direction = fn(&Stream) -> (&Socket, &Socket);

fn download(stream: &Stream) -> (&Socket, &Socket) {
    (&stream.backend, &stream.application)
}

fn upload(stream: &Stream) -> (&Socket, &Socket) {
    (&stream.application, &stream.backend)
}

fn stall(scene: &Scene, client: Implementation, service: Implementation, direction: Direction) {
    // Linux may grow a TCP socket's buffer to tens of megabytes, which would hide the daemons' own.
    let pair = Pair::start_on_unix(scene, client, service);
    let daemons = [("client", client, &pair.client), ("service", service, &pair.service)];
    let resident = || daemons.map(|(.., daemon)| daemon.resident_bytes().unwrap());

    // Whatever a daemon allocates for any transfer at all belongs in the baseline.
    let stream = pair.open();
    stream.assert_carries(MB / 2);
    let before = resident();

    let (writer, reader) = direction(&stream);
    let data = payload(MOST_ABSORBED + MB);
    let mut written = write_until_blocked(writer, &data, 0);

    // With the same credentials, this shares the stalled stream's circuit.
    pair.open().assert_carries(MB / 2);
    written = write_until_blocked(writer, &data, written);

    for (((name, implementation, _), before), after) in daemons.iter().zip(before).zip(resident()) {
        let growth = after.saturating_sub(before);
        eprintln!("the {name} grew by {growth} bytes while {written} were in transit");
        assert!(*implementation != Ours || growth <= MOST_GROWTH, "the {name} grew too much");
    }
    assert_rest_arrives(writer, reader, &data[..written + MB], written);
}

/// Writes on from offset `written`, and returns the offset at which the writer is blocked.
fn write_until_blocked(mut writer: &Socket, data: &[u8], mut written: usize) -> usize {
    writer.set_nonblocking(true).unwrap();
    let mut last_progress = Instant::now();
    while last_progress.elapsed() < QUIET {
        match writer.write(&data[written..]) {
            Ok(length) => {
                written += length;
                last_progress = Instant::now();
                assert!(written <= MOST_ABSORBED, "{written} bytes were taken that nobody reads");
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(10));
            }
            Err(error) => panic!("the stalled stream broke after {written} bytes: {error}"),
        }
    }
    writer.set_nonblocking(false).unwrap();
    written
}
