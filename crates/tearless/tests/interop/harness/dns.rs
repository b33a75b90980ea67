//! The DNS server that the shared network's exits ask, and a client for a `DNSPort` (RFC 1035).

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::thread;

/// Resolves to 127.0.0.1.
pub const LOOPBACK_NAME: &str = "here.example";
/// This name and address resolve to each other. Exits refuse reverse lookups of private
/// addresses, so it is one reserved for documentation. Nothing connects to it.
pub const LISTED: (&str, Ipv4Addr) = ("listed.example", Ipv4Addr::new(192, 0, 2, 7));

const HEADER_LENGTH: usize = 12;
pub const A: u8 = 1;
pub const PTR: u8 = 12;
pub const AAAA: u8 = 28;
const NO_SUCH_NAME: u8 = 3;

/// Answers queries for as long as the tests run.
pub fn start() -> SocketAddrV4 {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = socket.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, asker)) = socket.recv_from(&mut query) {
            if let Some(response) = respond(&query[..length]) {
                let _ = socket.send_to(&response, asker);
            }
        }
    });
    SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)
}

pub fn query(name: &str, kind: u8) -> Vec<u8> {
    [&[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], &encode(name), &[0, kind, 0, 1]].concat()
}

/// The response's code, and the data of its one record if it has one.
pub fn ask(server: SocketAddr, name: &str, kind: u8) -> (u8, Vec<u8>) {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    socket.set_read_timeout(Some(super::PATIENCE)).unwrap();
    let query = query(name, kind);
    socket.send_to(&query, server).unwrap();
    let mut response = [0; 512];
    let length = socket.recv(&mut response).unwrap();
    assert_eq!(response[HEADER_LENGTH..query.len()], query[HEADER_LENGTH..]);
    // The record's name ends in a zero, or in a pointer to the end of another.
    let mut record = &response[query.len()..length];
    while let [label @ 1..64, rest @ ..] = record {
        record = &rest[usize::from(*label)..];
    }
    let data = match record {
        [0, rest @ ..] | [_, _, rest @ ..] => &rest[10..],
        _ => &[],
    };
    (response[3] & 15, data.to_vec())
}

fn respond(query: &[u8]) -> Option<Vec<u8>> {
    let name_length = query.get(HEADER_LENGTH..)?.iter().position(|byte| *byte == 0)? + 1;
    let question = query.get(HEADER_LENGTH..HEADER_LENGTH + name_length + 4)?;
    let name = &question[..name_length];
    let kind = question[name_length + 1];

    let [a, b, c, d] = LISTED.1.octets();
    let zone = [
        (LOOPBACK_NAME.to_owned(), A, Ipv4Addr::LOCALHOST.octets().to_vec()),
        (LISTED.0.to_owned(), A, vec![a, b, c, d]),
        (format!("{d}.{c}.{b}.{a}.in-addr.arpa"), PTR, encode(LISTED.0)),
    ];
    // tor randomises the case of a name, and wants the question back as it asked it.
    let record = zone.iter().find(|(known, ..)| encode(known).eq_ignore_ascii_case(name));
    let answer = record.filter(|(_, known, _)| *known == kind);

    let status = if record.is_some() { 0 } else { NO_SUCH_NAME };
    let mut response = vec![query[0], query[1], 0x85, 0x80 | status];
    response.extend([0, 1, 0, answer.is_some().into(), 0, 0, 0, 0]);
    response.extend(question);
    if let Some((.., data)) = answer {
        let same_name = [0xc0, 12];
        let internet = [0, 1];
        let one_minute = [0, 0, 0, 60];
        let length = u16::try_from(data.len()).ok()?.to_be_bytes();
        response
            .extend([&same_name[..], &[0, kind], &internet, &one_minute, &length, data].concat());
    }
    Some(response)
}

fn encode(name: &str) -> Vec<u8> {
    let labels = name.split('.').chain([""]);
    labels.flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())).collect()
}
