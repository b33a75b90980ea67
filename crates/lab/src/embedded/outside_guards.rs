//! Relays of stock tor as the only guards of an embedded network.
//!
//! A stock relay publishes its descriptor, and fetches the directory, over plain HTTP. So for them
//! the authority opens a DirPort (<https://spec.torproject.org/dir-spec/general-use-http-urls.html>).

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use data_encoding::BASE64_NOPAD;
use socket2::Socket;
use tearless_dir::Documents;
use tearless_relay::Authority as _;

use super::START_TIMEOUT;
use super::authority::Authority;
use crate::process::POLL_INTERVAL;
use crate::{Endpoint, Server};

const MAX_REQUEST_BYTES: u64 = 64 << 10;

/// Relays that run outside this process. They alone get the Guard flag, and they have no weight in
/// any other position. As on the public network, the authority has no post-quantum key to pin.
pub(crate) struct OutsideGuards<'a> {
    /// What they advertise.
    pub(crate) addresses: Vec<SocketAddr>,
    /// Starts them, given the torrc lines that name the authority.
    pub(crate) start: &'a mut (dyn FnMut(&str) -> Result<()> + Send),
}

pub(super) fn open_dir_port(authority: Arc<Authority>) -> Result<Server> {
    Server::start(Endpoint::Tcp(0), move |connection| {
        let _the_relay_asks_again = answer(&authority, &connection);
    })
}

fn answer(authority: &Authority, mut connection: &Socket) -> io::Result<()> {
    let mut request = BufReader::new(connection.take(MAX_REQUEST_BYTES));
    let mut head = Vec::new();
    for line in (&mut request).lines() {
        match line? {
            line if line.is_empty() => break,
            line => head.push(line),
        }
    }
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    let mut body = String::new();
    request.take(length.unwrap_or(0)).read_to_string(&mut body)?;

    let words: Vec<_> = head.iter().take(1).flat_map(|line| line.split(' ')).collect();
    let reply = match words[..] {
        ["POST", "/tor/", _] => {
            // tor appends its extra-info document, which nobody here reads.
            let end = body.find("\nextra-info ").map_or(body.len(), |at| at + 1);
            authority.receive_descriptor(&body[..end]).then(Vec::new)
        }
        ["GET", path, _] => first_documents(authority).and_then(|all| find(&all, path)),
        _ => None,
    };
    let status = if reply.is_some() { "200 OK" } else { "404 Not found" };
    let head = format!("HTTP/1.0 {status}\r\nContent-Encoding: identity\r\n\r\n");
    connection.write_all(&[head.into_bytes(), reply.unwrap_or_default()].concat())
}

/// Waits for the first consensus, because tor waits ever longer after each refusal.
fn first_documents(authority: &Authority) -> Option<Arc<Documents>> {
    let attempts = START_TIMEOUT.div_duration_f64(POLL_INTERVAL) as usize;
    (0..attempts).find_map(|_| {
        authority.documents().or_else(|| {
            thread::sleep(POLL_INTERVAL);
            None
        })
    })
}

fn find(documents: &Documents, path: &str) -> Option<Vec<u8>> {
    let path = path.trim_end_matches(".z");
    if path.starts_with("/tor/status-vote/current/consensus-microdesc") {
        return Some(documents.consensus.clone().into_bytes());
    }
    if path.starts_with("/tor/keys/") {
        return Some(documents.certificates.first()?.text.to_vec());
    }
    let found = path.strip_prefix("/tor/micro/d/")?.split('-').filter_map(|digest| {
        let digest: [u8; 32] = BASE64_NOPAD.decode(digest.as_bytes()).ok()?.try_into().ok()?;
        documents.microdescriptors.get(&digest).cloned()
    });
    Some(found.collect::<Vec<_>>().concat())
}
