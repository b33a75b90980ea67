//! Data in which any loss, repetition or reordering shows.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::thread;

use tearless_lab::Socket;

pub const MB: usize = 1_000_000;

/// `length` bytes that differ from call to call. A real generator is too slow unoptimised.
pub fn payload(length: usize) -> Vec<u8> {
    let mut state = rand::random::<u64>() | 1;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// Writes `length` bytes to `from`, and checks that they come out of `to`.
#[track_caller]
pub fn assert_arrives(from: &Socket, to: &Socket, length: usize) {
    let data = payload(length);
    assert_rest_arrives(from, to, &data, 0);
}

/// Writes `data` after the `written` bytes already sent, and checks that `to` yields all of it.
#[track_caller]
pub fn assert_rest_arrives(mut from: &Socket, to: &Socket, data: &[u8], written: usize) {
    let (sent, received) = thread::scope(|scope| {
        let writer = scope.spawn(move || from.write_all(&data[written..]));
        let received = receive(to, data);
        if received.is_err() {
            // Frees a writer that nobody reads from any more.
            let _ = from.shutdown(Shutdown::Both);
        }
        (writer.join().unwrap(), received)
    });
    received.unwrap();
    sent.unwrap();
}

/// Reads exactly `expected`, or says how far it got.
pub fn receive(mut socket: &Socket, expected: &[u8]) -> Result<(), String> {
    let mut buffer = vec![0; 64 << 10];
    let mut offset = 0;
    while offset < expected.len() {
        let wanted = buffer.len().min(expected.len() - offset);
        let problem = match socket.read(&mut buffer[..wanted]) {
            Ok(0) => "the stream ended".to_owned(),
            Ok(length) if buffer[..length] == expected[offset..offset + length] => {
                offset += length;
                continue;
            }
            Ok(length) => format!("a read of {length} bytes differs from what was sent"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => "the stream stalled".to_owned(),
            Err(error) => error.to_string(),
        };
        return Err(format!("after {offset} of {} bytes: {problem}", expected.len()));
    }
    Ok(())
}

/// Checks that the far side closes the connection without sending more.
#[track_caller]
pub fn assert_ends(mut socket: &Socket) {
    match socket.read(&mut [0]) {
        Ok(0) => {}
        Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
        other => panic!("the stream should have ended, but reading gave {other:?}"),
    }
}
