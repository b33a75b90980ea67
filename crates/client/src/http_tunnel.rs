//! One connection to an HTTP proxy that knows only CONNECT, with tor's headers
//! (<https://spec.torproject.org/http-connect.html>).

#[cfg(test)]
pub(crate) mod tests;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use tearless_channel::events::{ClientProtocol, StreamEnd, StreamOrigin};
use tearless_channel::{Error, Failure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::entrance::{self, carry};
use crate::listener::Listener;
use crate::request::{Asked, Pending};
use crate::state::State;

/// The longest request, which is tor's.
const MAX_REQUEST_BYTES: usize = 8192;
const MAX_HEADERS: usize = 64;
const MAX_HOST_BYTES: usize = 255;
/// What tor puts between the two isolation headers, which together are the stream's password.
const BETWEEN_ISOLATIONS: &[u8] = b"\x01\xff\x01\xff";

/// An application knows by this that its isolation headers are understood.
const VIA: &str = concat!(
    "Tor-Capabilities: \r\nVia: tor/1.0 tor-network (Tearless ",
    env!("CARGO_PKG_VERSION"),
    ")\r\n"
);
const SERVER: &str =
    concat!("Tor-Capabilities: \r\nServer: tor/1.0 (Tearless ", env!("CARGO_PKG_VERSION"), ")\r\n");
const ONLY_TUNNELS: &str =
    "This is an HTTP CONNECT tunnel, not a full HTTP proxy. Use HTTPS, or a SocksPort.\n";

/// What a whole request asks for.
enum Parsed {
    Connect(Connect),
    /// It gets this reply, which may be empty, and the connection is closed.
    Other(String),
}

struct Connect {
    host: String,
    port: u16,
    username: Vec<u8>,
    password: Vec<u8>,
    /// How many bytes the request took.
    len: usize,
}

/// Serves one application, which connected to `listener` from `peer`, until it is done.
pub(crate) async fn serve(
    state: &Arc<State>,
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    listener: &Listener,
    peer: Option<SocketAddr>,
) -> io::Result<()> {
    let (parsed, received) = timeout(state.config().timeout, read_request(&mut socket)).await??;
    let Connect { host, port, username, password, len } = match parsed {
        Parsed::Connect(connect) => connect,
        Parsed::Other(reply) => return socket.write_all(reply.as_bytes()).await,
    };
    let early = received.into_iter().skip(len).collect();
    let anonymous = entrance::origin(ClientProtocol::HttpConnect, listener, peer);
    let origin = StreamOrigin { username: username.into(), password: password.into(), ..anonymous };
    let pending =
        Pending::new(state, listener, Asked { host: &host, port, is_lookup: false, origin });
    carry(pending, socket, early, |failure| Ok(reply(failure).into_bytes())).await
}

/// Returns the request, and all the bytes that were read with it.
async fn read_request(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<(Parsed, Vec<u8>)> {
    let mut received = Vec::with_capacity(512);
    loop {
        let room = MAX_REQUEST_BYTES - received.len();
        if (&mut *socket).take(room as u64).read_buf(&mut received).await? == 0 {
            let cause = if room == 0 { "too long" } else { "incomplete" };
            return Err(io::Error::other(format!("the request is {cause}")));
        }
        if let Some(parsed) = parse(&received) {
            return Ok((parsed, received));
        }
    }
}

/// `None` until the request is whole.
fn parse(bytes: &[u8]) -> Option<Parsed> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let len = match request.parse(bytes) {
        Ok(httparse::Status::Complete(len)) => len,
        Ok(httparse::Status::Partial) => return None,
        Err(_) => return Some(Parsed::Other(String::new())),
    };
    // Every line of a header counts, so that none that was meant to isolate is ignored.
    let header = |name: &str| {
        let named = request.headers.iter().filter(|it| it.name.eq_ignore_ascii_case(name));
        let values: Vec<_> = named.map(|header| header.value).collect();
        (!values.is_empty()).then(|| values.join(&b'\n'))
    };
    let method = request.method.unwrap_or_default();
    if !method.eq_ignore_ascii_case("CONNECT") {
        return Some(Parsed::Other(reply_to_other(method, &header("Host").unwrap_or_default())));
    }
    let refused = |status: &str| Some(Parsed::Other(format!("HTTP/1.0 {status}\r\n{VIA}\r\n")));
    let (host, Some(port @ 1..)) = split_port(request.path.unwrap_or_default()) else {
        return refused("400 Bad Request");
    };
    if host.len() > MAX_HOST_BYTES {
        return refused("414 Request-URI Too Long");
    }
    if header("Tor-RPC-Target").is_some() {
        return refused("501 Not implemented (No RPC Support)");
    }
    let password = match [header("Tor-Stream-Isolation"), header("X-Tor-Stream-Isolation")] {
        [None, None] => Vec::new(),
        both => both.map(Option::unwrap_or_default).join(BETWEEN_ISOLATIONS),
    };
    let username = header("Proxy-Authorization").unwrap_or_default();
    Some(Parsed::Connect(Connect { host: host.into(), port, username, password, len }))
}

/// Splits `HOST[:PORT]`. An IPv6 address keeps its brackets.
fn split_port(text: &str) -> (&str, Option<u16>) {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (host, port.parse().ok())
        }
        _ => (text, None),
    }
}

/// A page can make a browser send any other request here under the page's own name, and would learn
/// from a reply that its reader uses Tor. So only a request for this machine by name gets one.
fn reply_to_other(method: &str, host: &[u8]) -> String {
    let host = String::from_utf8_lossy(host);
    let (host, _) = split_port(&host);
    let address = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
    if !host.eq_ignore_ascii_case("localhost") && !address.is_ok_and(|ip| ip.is_loopback()) {
        String::new()
    } else if method.eq_ignore_ascii_case("OPTIONS") {
        format!("HTTP/1.0 200 OK\r\nAllow: OPTIONS, CONNECT\r\n{SERVER}\r\n")
    } else {
        format!(
            "HTTP/1.0 405 Method Not Allowed\r\nContent-Type: text/plain\r\n{SERVER}\r\n{ONLY_TUNNELS}"
        )
    }
}

fn reply(failure: Option<&Failure>) -> String {
    let Some(failure) = failure else { return format!("HTTP/1.0 200 OK\r\n{VIA}\r\n") };
    // Other failures are not explained, since their text could name the guard.
    let body = match failure {
        Failure::Forbidden(_) | Failure::Mapping(_) | Failure::Network(Error::Path(_)) => {
            format!("Cannot connect: {failure}.\n")
        }
        _ => String::new(),
    };
    if matches!(failure, Failure::Forbidden(_) | Failure::NotAnonymous | Failure::NotPostQuantum) {
        return format!("HTTP/1.0 403 Forbidden (entry policy violation)\r\n{VIA}\r\n{body}");
    }
    let end = StreamEnd::from(failure);
    let reason = end.name();
    let status = match reason {
        "RESOLVEFAILED" => "503 Service Unavailable (resolve failed)",
        "NOROUTE" => "503 Service Unavailable (no route)",
        "CONNECTREFUSED" => "403 Forbidden (connection refused)",
        "CONNRESET" => "403 Forbidden (connection reset)",
        "EXITPOLICY" => "403 Forbidden (exit policy)",
        "PRIVATE_ADDR" => "403 Forbidden (private address)",
        "DESTROY" => "502 Bad Gateway (destroy cell received)",
        "DONE" => "502 Bad Gateway (unexpected close)",
        "HIBERNATING" => "502 Bad Gateway (hibernating server)",
        "INTERNAL" => "502 Bad Gateway (internal error)",
        "RESOURCELIMIT" => "502 Bad Gateway (resource limit)",
        "TORPROTOCOL" => "502 Bad Gateway (tor protocol violation)",
        "TIMEOUT" => "504 Gateway Timeout",
        _ => "500 Internal Server Error",
    };
    let family = if end == StreamEnd::PrivateAddress { "c-tor" } else { "end" };
    format!("HTTP/1.0 {status}\r\n{VIA}Tor-Request-Failed: {family}/{reason}\r\n\r\n{body}")
}
