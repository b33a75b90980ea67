//! `HiddenServicePort`: a port of a service and its backend, as in tor's manual page.

use std::net::{IpAddr, Ipv4Addr};

use tearless_onion::service::Backend;

use crate::report::quote;
use crate::value;

/// Reads `VIRTPORT [PORT | HOST[:PORT] | unix:PATH]`.
pub(super) fn parse(text: &str) -> Result<(u16, Backend), String> {
    let (virtual_port, text) = value::first_word(text);
    let virtual_port = value::port(virtual_port)?;
    let (backend, rest) = match text.strip_prefix("unix:") {
        Some(path) => value::socket_path(path).map(|(path, rest)| (Backend::Unix(path), rest))?,
        None => {
            let (word, rest) = value::first_word(text);
            (tcp_backend(word, virtual_port)?, rest)
        }
    };
    if !rest.is_empty() {
        let fix = "write one target a line, and a path with spaces as unix:\"PATH\"";
        return Err(format!("{} follows the target; {fix}", quote(rest)));
    }
    Ok((virtual_port, backend))
}

fn tcp_backend(text: &str, virtual_port: u16) -> Result<Backend, String> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        let port = if text.is_empty() { virtual_port } else { value::port(text)? };
        return Ok(Backend::Tcp((Ipv4Addr::LOCALHOST, port).into()));
    }
    let wrong = || format!("{} is not PORT, HOST:PORT, [IPV6]:PORT or unix:PATH", quote(text));
    if text.contains('/') {
        return Err(wrong());
    }
    let (host, port) = value::host_and_port(text);
    let port = port.map_or(Ok(virtual_port), value::port)?;
    match host.parse::<IpAddr>() {
        Ok(ip) => Ok(Backend::Tcp((ip, port).into())),
        // A name is left unresolved, so that a backend which appears later does not stop the daemon.
        Err(_) if is_host_name(host) => Ok(Backend::Host(host.to_owned(), port)),
        Err(_) => Err(wrong()),
    }
}

/// A name that ends in a number is a mistyped address, and must not be sent to a resolver.
fn is_host_name(text: &str) -> bool {
    let mut labels = text.strip_suffix('.').unwrap_or(text).split('.');
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    labels.clone().all(|label| !label.is_empty() && label.bytes().all(allowed))
        && labels.next_back().is_some_and(|last| last.bytes().any(|b| b.is_ascii_alphabetic()))
}
