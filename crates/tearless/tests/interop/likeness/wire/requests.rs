//! Reads the directory requests in a recording. The keys of a circuit that begins with CREATE_FAST
//! are in its first two cells
//! (<https://spec.torproject.org/tor-spec/create-created-cells.html#create_fast>).

use std::collections::HashMap;
use std::time::Instant;

use openssl::sha::sha1;
use openssl::symm::{Cipher, encrypt};
use tearless_proto::cell::{LinkCommand, PAYLOAD_LEN};

use super::{Cell, Link, sent};

const RELAY_DATA: u8 = 2;

/// The first request of each kind, in the order in which they were sent.
pub fn bootstrap(links: &[Link]) -> Vec<String> {
    let mut firsts = Vec::<String>::new();
    for request in all(links) {
        if !firsts.iter().any(|earlier| kind(earlier) == kind(&request)) {
            firsts.push(outline(&request));
        }
    }
    firsts
}

/// The first request for a consensus that is newer than one at hand.
pub fn refresh(links: &[Link]) -> Option<String> {
    all(links).iter().find(|request| request.contains("If-Modified-Since")).map(|it| outline(it))
}

fn kind(request: &str) -> Option<&str> {
    request.split('/').nth(2)
}

/// A request, less what depends on the server or on the time.
fn outline(request: &str) -> String {
    let outline_line = |line: &str| match line.split_once(": ") {
        Some(("Host", address)) => format!("Host: {}:PORT", address.rsplit_once(':').unwrap().0),
        Some(("If-Modified-Since", date)) => {
            let seconds: u32 =
                date.strip_suffix(" GMT").unwrap().rsplit(':').next().unwrap().parse().unwrap();
            format!("If-Modified-Since: {} bytes, {} s after a vote", date.len(), seconds % 20)
        }
        Some((name @ "X-Or-Diff-From-Consensus", digest)) => {
            format!("{name}: {}", digest.replace(|it| matches!(it, '0'..='9' | 'A'..='F'), "X"))
        }
        _ => line.to_owned(),
    };
    request.split("\r\n").map(outline_line).collect::<Vec<_>>().join("\r\n")
}

/// Every whole request, by the time of its first cell.
fn all(links: &[Link]) -> Vec<String> {
    let mut requests: Vec<_> = links
        .iter()
        .flat_map(|link| {
            let creations = sent(link).filter(|cell| cell.command == LinkCommand::CREATE_FAST);
            creations.filter_map(|creation| streams(link, creation)).flatten()
        })
        .filter(|(_, request)| request.ends_with("\r\n\r\n"))
        .collect();
    requests.sort();
    requests.into_iter().map(|(_, request)| request).collect()
}

/// What was sent on each stream of the circuit that began with `creation`, if that was answered.
fn streams(link: &Link, creation: &Cell) -> Option<Vec<(Instant, String)>> {
    let cells = || link.cells.iter().filter(|cell| cell.circuit == creation.circuit);
    let answer = cells().find(|cell| cell.command == LinkCommand::CREATED_FAST)?;
    let block = |number| sha1(&[&creation.body[..20], &answer.body[..20], &[number]].concat());
    // The first three blocks are a check value and two digest seeds.
    let forward_key = &block(3)[..16];

    let is_relay =
        |cell: &&Cell| [LinkCommand::RELAY, LinkCommand::RELAY_EARLY].contains(&cell.command);
    let relayed: Vec<_> = cells().filter(|cell| cell.outbound).filter(is_relay).collect();
    let encrypted: Vec<u8> = relayed.iter().flat_map(|cell| cell.body.clone()).collect();
    let plain = encrypt(Cipher::aes_128_ctr(), forward_key, Some(&[0; 16]), &encrypted).unwrap();
    let mut streams = HashMap::new();
    for (cell, body) in
        relayed.iter().zip(plain.chunks(PAYLOAD_LEN)).filter(|it| it.1[0] == RELAY_DATA)
    {
        let id = [body[3], body[4]];
        let length = usize::from(u16::from_be_bytes([body[9], body[10]]));
        let (_, text) = streams.entry(id).or_insert((cell.at, String::new()));
        text.push_str(str::from_utf8(&body[11..11 + length]).unwrap());
    }
    Some(streams.into_values().collect())
}
