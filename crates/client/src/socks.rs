//! One SOCKS 4, 4a or 5 connection, with tor's commands for looking up names
//! (<https://spec.torproject.org/socks-extensions.html>).

mod status;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tearless_channel::Failure;
use tearless_channel::events::{ClientProtocol, EventKind, RequestWarning, StreamOrigin};
use tearless_proto::relay::IpPreference;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tor_socksproto::{
    Buffer, Handshake, NextStep, SocksAddr, SocksAuth, SocksCmd, SocksProxyHandshake, SocksRequest,
    SocksStatus, SocksVersion,
};

use crate::entrance::{self, carry, hang_up};
use crate::listener::Listener;
use crate::request::lookup::{Lookup, Resolved};
use crate::request::{Asked, Pending, Request};
use crate::state::State;

/// How much of an unknown protocol controllers are shown, as by tor.
const OPENING_BYTES: usize = 8;
/// SOCKS 5's "command not supported", with an empty address.
const UNSUPPORTED_COMMAND: [u8; 10] = [5, 7, 0, 1, 0, 0, 0, 0, 0, 0];
const NOT_AN_HTTP_PROXY: &str = "HTTP/1.0 501 Tor is not an HTTP Proxy\r\n\
    Content-Type: text/plain\r\n\r\nThis is a SOCKS proxy. Configure your browser to use it as one.\n";

/// Serves one application, which connected to `listener` from `peer`, until it is done.
pub(crate) async fn serve(
    state: &Arc<State>,
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    listener: &Listener,
    peer: Option<SocketAddr>,
) -> io::Result<()> {
    let report = |opening| {
        let warning = RequestWarning::UnknownProtocol(opening);
        state.network.events().emit(|| EventKind::RequestWarning(warning));
    };
    let (socks, mut early) =
        timeout(state.config().timeout, negotiate(&mut socket, report)).await??;
    let lookup = match socks.command() {
        SocksCmd::CONNECT => None,
        SocksCmd::RESOLVE => Some(Lookup::Address),
        _ => Some(Lookup::Name),
    };
    let origin = origin(&socks, listener, peer);
    let mut flags = *listener;
    // The reply of SOCKS 4 has room only for an IPv4 address.
    if lookup.is_some() && origin.protocol == ClientProtocol::Socks4 {
        flags = flags.narrowed_to(IpPreference::Ipv4Only).unwrap_or(flags);
    }
    let host = socks.addr().to_string();
    let asked = Asked { host: &host, port: socks.port(), is_lookup: lookup.is_some(), origin };
    let pending = Pending::new(state, &flags, asked);
    let reply = |failure: Option<&Failure>| {
        let refused = failure.map(|failure| status::of(failure, listener.extended_errors));
        socks.reply(refused.unwrap_or(SocksStatus::SUCCEEDED), None).map_err(io::Error::other)
    };
    if let Err(failure) = screen(&pending.request, lookup.is_some()) {
        pending.request.fail(&failure);
        return socket.write_all(&reply(Some(&failure))?).await;
    }
    let Some(lookup) = lookup else { return carry(pending, socket, early, reply).await };
    let outcome = tokio::select! {
        outcome = pending.look_up(lookup) => outcome,
        error = hang_up(&mut socket, &mut early) => return Err(error),
    };
    let reply = match outcome {
        Ok(resolved) => answer(&socks, resolved)?,
        Err(failure) => reply(Some(&failure))?,
    };
    socket.write_all(&reply).await
}

fn origin(socks: &SocksRequest, listener: &Listener, peer: Option<SocketAddr>) -> StreamOrigin {
    let protocol = match socks.version() {
        SocksVersion::V4 => ClientProtocol::Socks4,
        _ => ClientProtocol::Socks5,
    };
    let (username, password) = match socks.auth() {
        SocksAuth::Socks4(username) => (username.clone(), Vec::new()),
        SocksAuth::Username(username, password) => (username.clone(), password.clone()),
        _ => (Vec::new(), Vec::new()),
    };
    let anonymous = entrance::origin(protocol, listener, peer);
    StreamOrigin { username: username.into(), password: password.into(), ..anonymous }
}

/// Refuses what only a SOCKS request can get wrong.
fn screen(request: &Request, is_lookup: bool) -> Result<(), Failure> {
    let origin = request.listed.origin();
    // Proposal 351 reserves such names for parameters, which must not be ignored.
    let parameters = origin.username.strip_prefix(b"<torS0X>");
    if origin.protocol == ClientProtocol::Socks5 && parameters.is_some_and(|rest| rest != b"0") {
        return Err(Failure::Forbidden("unknown SOCKS parameters"));
    }
    if is_lookup { Ok(()) } else { request.look_for_a_leaked_lookup(origin.protocol) }
}

/// The reply to RESOLVE or RESOLVE_PTR.
fn answer(socks: &SocksRequest, resolved: Resolved) -> io::Result<Vec<u8>> {
    let found = match resolved {
        Resolved::Address(address) => Some(SocksAddr::Ip(address)),
        Resolved::Name(name) => name.try_into().ok().map(SocksAddr::Hostname),
        Resolved::NoAddress | Resolved::NotFound => None,
    };
    let fits = |found: &SocksAddr| {
        socks.version() != SocksVersion::V4 || matches!(found, SocksAddr::Ip(ip) if ip.is_ipv4())
    };
    let reply = match found.filter(fits) {
        Some(found) => socks.reply(SocksStatus::SUCCEEDED, Some(&found)),
        None => socks.reply(SocksStatus::HOST_UNREACHABLE, None),
    };
    reply.map_err(io::Error::other)
}

/// Runs the handshake, and returns with the request any bytes that followed it. If the application
/// speaks something else, `report` is given its first bytes.
async fn negotiate(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    report: impl FnOnce(Vec<u8>),
) -> io::Result<(SocksRequest, Vec<u8>)> {
    let mut handshake = SocksProxyHandshake::new();
    let mut buffer = Buffer::new();
    let mut opening = Vec::new();
    let error = loop {
        match handshake.step(&mut buffer) {
            Ok(NextStep::Send(bytes)) => socket.write_all(&bytes).await?,
            Ok(NextStep::Recv(mut step)) => {
                let len = socket.read(step.buf()).await?;
                let wanted = len.min(OPENING_BYTES - opening.len());
                opening.extend(step.buf().iter().take(wanted));
                step.note_received(len).map_err(io::Error::other)?;
            }
            Ok(NextStep::Finished(finished)) => return Ok(finished.into_output_and_vec()),
            Err(error) => break error,
        }
    };
    if matches!(error, tor_socksproto::Error::BadProtocol(_)) {
        report(opening);
    }
    match &error {
        tor_socksproto::Error::BadProtocol(b'A'..=b'Z') => {
            socket.write_all(NOT_AN_HTTP_PROXY.as_bytes()).await?;
        }
        tor_socksproto::Error::NotImplemented(_) => socket.write_all(&UNSUPPORTED_COMMAND).await?,
        _ => {}
    }
    Err(io::Error::other(error))
}

#[cfg(test)]
mod fuzz;
