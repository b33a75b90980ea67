//! `MetricsPort`: answers one HTTP request for `/metrics` on each connection
//! (`docs/reference/monitoring.md`).

mod exposition;
mod pressure;
mod series;
mod step_times;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tearless_onion::inspect::Inspector;
use tearless_torrc::Config;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::socket::{Peer, Socket};
pub(crate) use series::Exporter;

/// This covers the request and the reply together, so that a byte at a time does not extend it.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 8192;
const MAX_HEADERS: usize = 64;

/// Answers the collectors that `MetricsPortPolicy` allows, for ever.
pub(crate) async fn accept(
    socket: Arc<Socket>,
    inspector: Inspector,
    exporter: Arc<Exporter>,
    config: Arc<Config>,
) {
    let answer = |stream, peer: Option<Peer>| {
        let peer = peer.map(|peer| peer.address.ip());
        if peer.is_some_and(|peer| !config.metrics.permits(peer)) {
            return None;
        }
        let exporter = exporter.clone();
        let is_local = peer.is_some_and(|peer| peer.is_loopback());
        Some(async move { drop(answer(stream, is_local, || exporter.render()).await) })
    };
    socket.serve(&inspector, answer).await;
}

async fn answer(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    is_local: bool,
    render: impl FnOnce() -> String,
) -> io::Result<()> {
    let exchange = async {
        let mut request = vec![0; MAX_REQUEST_BYTES];
        let mut length = 0;
        let verdict = loop {
            match stream.read(&mut request[length..]).await? {
                0 => break Err("400 Bad Request"),
                count => length += count,
            }
            if let Some(verdict) = judge(&request[..length], is_local) {
                break verdict;
            }
        };
        let (status, body) = match verdict {
            Ok(()) => ("200 OK", render()),
            Err(status) => (status, format!("{status}\n")),
        };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
            body.len()
        );
        stream.write_all((head + &body).as_bytes()).await?;
        stream.shutdown().await
    };
    timeout(EXCHANGE_TIMEOUT, exchange).await?
}

/// `None` until the request is whole. An error is an HTTP status.
fn judge(bytes: &[u8], is_local: bool) -> Option<Result<(), &'static str>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => return None,
        Ok(httparse::Status::Complete(_)) => {}
        Err(_) => return Some(Err("400 Bad Request")),
    }
    let mut hosts = request.headers.iter().filter(|h| h.name.eq_ignore_ascii_case("Host"));
    // A page can point its own name at 127.0.0.1, and then read which services are here.
    let is_rebound = is_local && hosts.any(|host| !is_literal(host.value));
    Some(match (request.method, request.path.and_then(|path| path.split('?').next())) {
        _ if is_rebound => Err("403 Forbidden"),
        (Some("GET"), Some("/metrics")) => Ok(()),
        (Some("GET"), _) => Err("404 Not Found"),
        _ => Err("405 Method Not Allowed"),
    })
}

/// Whether a `Host` header is one that DNS has no say in.
fn is_literal(host: &[u8]) -> bool {
    let host = str::from_utf8(host).unwrap_or_default();
    let name = host.split(':').next().unwrap_or_default();
    name.starts_with('[') || name == "localhost" || name.parse::<IpAddr>().is_ok()
}

/// The fuzzing harness for requests to the metrics port.
#[cfg(test)]
pub(crate) mod fuzz {
    use tearless_fuzz::Harness;

    use super::judge;

    pub(crate) const REQUEST: Harness = Harness {
        check: |mut input| {
            let [is_local] = input.flags();
            let cut = input.u8();
            let bytes = input.0;
            let verdict = judge(bytes, is_local);
            let early = judge(&bytes[..bytes.len().saturating_sub(cut.into())], is_local);
            assert!(early.is_none() || early == verdict);
            assert!(
                verdict != Some(Ok(())) || String::from_utf8_lossy(bytes).contains("GET /metrics")
            );
        },
        seeds: || {
            let request =
                |host| format!("\x01\x01GET /metrics?a HTTP/1.1\r\nHost: {host}:1\r\n\r\n");
            tearless_fuzz::texts(["localhost", "[::1]", "127.0.0.1", "a.example"].map(request))
        },
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn status(request: &str) -> String {
        let (mut ours, theirs) = tokio::io::duplex(1 << 16);
        ours.write_all(request.as_bytes()).await.unwrap();
        let _may_time_out = answer(theirs, true, || "secret".into()).await;
        let mut reply = String::new();
        ours.read_to_string(&mut reply).await.unwrap();
        assert_eq!(reply.contains("secret"), reply.starts_with("HTTP/1.1 200"));
        reply.get(9..12).unwrap_or("nothing").to_owned()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_whole_and_short_request_for_the_metrics_gets_them() {
        let browse = |host| {
            format!("GET /metrics HTTP/1.1\r\nHost: {host}\r\nUser-Agent: Prometheus\r\n\r\n")
        };
        for (request, expected) in [
            ("GET /metrics HTTP/1.0\r\n\r\n", "200"),
            ("GET /metrics?a=b HTTP/1.1\r\nHost: localhost\r\n\r\n", "200"),
            (&browse("127.0.0.1:9035"), "200"),
            (&browse("127.0.0.1.evil.example:9035"), "403"),
            ("GET / HTTP/1.1\r\n\r\n", "404"),
            ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
            ("\0\r\n\r\n", "400"),
            (&format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(MAX_REQUEST_BYTES)), "400"),
            ("GET /metrics HTTP/1.1\r\n", "nothing"),
            ("", "nothing"),
        ] {
            assert_eq!(status(request).await, expected, "{request:.40}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_collector_that_does_not_read_is_dropped() {
        let (mut ours, theirs) = tokio::io::duplex(64);
        ours.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
        let ended = answer(theirs, true, String::new).await;
        assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
