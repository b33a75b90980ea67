//! One SOCKS 4, 4a or 5 connection, with tor's commands for looking up names
//! (<https://spec.torproject.org/socks-extensions.html>).

mod status;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tearless_channel::events::Stage;
use tearless_channel::{Error, Failure, Stream, splice};
use tearless_host::lock;
use tearless_proto::relay::{Answer, IpPreference};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tor_socksproto::{
    Buffer, Handshake, NextStep, SocksAddr, SocksAuth, SocksCmd, SocksProxyHandshake, SocksRequest,
    SocksStatus, SocksVersion,
};

use crate::circuit_table::Progress;
use crate::destination::{Destination, reverse_name};
use crate::identity::Requester;
use crate::isolation::{Isolation, Party};
use crate::state::{ApplicationKind, State};
use crate::{exit, request};
use status::Refusal;

/// What an application may send ahead of our reply before we stop reading.
const EARLY_BYTES: usize = 16 * 1024;
/// How long we go on connecting, and working, for an application that has sent its last byte.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(30);
/// SOCKS 5's "command not supported", with an empty address.
const UNSUPPORTED_COMMAND: [u8; 10] = [5, 7, 0, 1, 0, 0, 0, 0, 0, 0];
const NOT_AN_HTTP_PROXY: &str = "HTTP/1.0 501 Tor is not an HTTP Proxy\r\n\
    Content-Type: text/plain\r\n\r\nThis is a SOCKS proxy. Configure your browser to use it as one.\n";
const ONIONS_ONLY: Refusal = Refusal::Forbidden("this SocksPort is for onion addresses");

/// The flags of one `SocksPort`.
#[derive(Clone, Copy, Debug)]
pub struct Listener {
    /// What keeps its streams apart.
    pub isolation: Isolation,
    /// Whether to use tor's reply codes for onion services.
    pub extended_errors: bool,
    /// Whether onion addresses are allowed.
    pub onions: bool,
    /// Whether other host names are allowed.
    pub names: bool,
    /// Which kinds of IP address are allowed, if any.
    pub addresses: Option<IpPreference>,
}

/// The flags of a `SocksPort` line that gives none.
impl Default for Listener {
    fn default() -> Self {
        Self {
            isolation: Isolation { client_address: true, credentials: true, ..Default::default() },
            extended_errors: false,
            onions: true,
            names: true,
            addresses: Some(IpPreference::Ipv4First),
        }
    }
}

enum Outcome {
    Connected(Stream),
    Resolved(SocksAddr),
}

/// Serves one application, which connected to `listener` from `peer`, until it is done.
pub(crate) async fn serve(
    state: &Arc<State>,
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    listener: &Listener,
    peer: Option<IpAddr>,
) -> io::Result<()> {
    let limit = state.config().timeout;
    let (request, mut early) = timeout(limit, negotiate(&mut socket)).await??;
    let token = listener.isolation.token(&request, peer);
    let requester = Requester::new(state.identity(), token, Party::First);
    let token = requester.token;
    let is_lookup = request.command() != SocksCmd::CONNECT;
    let listed = state.streams.list(&request.addr().to_string(), request.port(), is_lookup);
    let outcome = tokio::select! {
        outcome = timeout(limit, perform(state, &request, listener, requester)) => outcome,
        error = hang_up(&mut socket, &mut early) => return Err(error),
    };
    let outcome = outcome.unwrap_or(Err(Failure::from(Error::Timeout).into()));
    let reply = match &outcome {
        Ok(Outcome::Connected(stream)) => {
            listed.succeeded(Some(stream.circuit().id()));
            request.reply(SocksStatus::SUCCEEDED, None)
        }
        Ok(Outcome::Resolved(answer)) => {
            listed.succeeded(None);
            request.reply(SocksStatus::SUCCEEDED, Some(answer))
        }
        Err(refusal) => {
            listed.failed(refusal.end_reason());
            // A site chooses when a request fails, and why, so the default log is not told.
            tracing::debug!("A SOCKS request failed: {refusal}.");
            request.reply(refusal.status(listener.extended_errors), None)
        }
    };
    socket.write_all(&reply.map_err(io::Error::other)?).await?;
    if let Ok(Outcome::Connected(stream)) = outcome {
        let _in_use = state.circuits.keep_alive(token, stream.circuit());
        // A stream that has ended already may still hold an answer.
        let _ended = stream.write_all(&std::mem::take(&mut early)).await;
        splice(socket, &stream, &state.meter).await;
    }
    Ok(())
}

async fn perform(
    state: &Arc<State>,
    request: &SocksRequest,
    listener: &Listener,
    mut requester: Requester,
) -> Result<Outcome, Refusal> {
    // Proposal 351 reserves such names for parameters, which must not be ignored.
    if let SocksAuth::Username(user, _) = request.auth() {
        let parameters = user.strip_prefix(b"<torS0X>");
        forbid(parameters.is_some_and(|rest| rest != b"0"), "unknown SOCKS parameters")?;
    }
    let destination = Destination::parse(&request.addr().to_string())?;
    if request.command() != SocksCmd::CONNECT {
        let answer = look_up(state, request.command(), listener, requester, destination).await?;
        return Ok(Outcome::Resolved(answer));
    }
    look_for_a_leaked_lookup(state, request, listener, &destination);
    let preference = match destination {
        Destination::Onion(address) => {
            forbid(!listener.onions, "this SocksPort does not allow onion addresses")?;
            requester.party = Party::of(request, address);
            IpPreference::default()
        }
        Destination::Name(_) => {
            forbid(!listener.names, "this SocksPort does not allow host names")?;
            listener.addresses.ok_or(ONIONS_ONLY)?
        }
        Destination::Address(address) => {
            let preference = listener.addresses.ok_or(ONIONS_ONLY)?;
            forbid(state.config().safe_socks, "SafeSocks forbids connecting to an IP address")?;
            let is_forbidden = rank(preference, address).is_none();
            forbid(is_forbidden, "this SocksPort forbids that kind of address")?;
            preference
        }
    };
    let progress = &mut Progress::new(Stage::Request);
    let port = request.port();
    let stream = request::open(state, requester, destination, port, preference, progress).await?;
    Ok(Outcome::Connected(stream))
}

/// Answers RESOLVE or RESOLVE_PTR.
async fn look_up(
    state: &State,
    command: SocksCmd,
    listener: &Listener,
    requester: Requester,
    destination: Destination,
) -> Result<SocksAddr, Refusal> {
    forbid(matches!(destination, Destination::Onion(_)), "an onion address has no IP address")?;
    let preference = listener.addresses.ok_or(ONIONS_ONLY)?;
    request::check(state, &destination)?;
    match (destination, command) {
        (Destination::Name(name), SocksCmd::RESOLVE) if listener.names => {
            let public_only = state.config().reject_internal_answers;
            let best = |answers: &[Answer]| best_address(answers, preference, public_only);
            Ok(SocksAddr::Ip(exit::resolve(state, requester.token, &name, best).await?))
        }
        (Destination::Address(address), SocksCmd::RESOLVE) => Ok(SocksAddr::Ip(address)),
        (Destination::Address(address), SocksCmd::RESOLVE_PTR) if listener.names => {
            Ok(exit::resolve(state, requester.token, &reverse_name(address), first_name).await?)
        }
        _ => Err(Refusal::Forbidden("this SocksPort does not allow that lookup")),
    }
}

/// Warns of an application that gives an IP address, having perhaps looked the name up itself.
///
/// Only its first request counts, unless `TestSocks` is set. Any later one may be for an address
/// that a page embeds, in order to leave a line in the log at a time of its choosing.
fn look_for_a_leaked_lookup(
    state: &State,
    request: &SocksRequest,
    listener: &Listener,
    destination: &Destination,
) {
    let kind = ApplicationKind {
        listener_group: listener.isolation.group,
        uses_socks4: request.version() == SocksVersion::V4,
        has_credentials: matches!(request.auth(), SocksAuth::Username(..)),
    };
    let is_first = lock(&state.seen_applications).insert(kind);
    let is_tested = state.config().test_socks;
    match destination {
        Destination::Address(_) if is_first || is_tested => tracing::warn!(
            "An application gave us an IP address. If it looked the name up itself, that has \
             leaked. Use socks5h or SOCKS 4a, or refuse it with SafeSocks 1."
        ),
        _ if is_tested => tracing::info!("An application left a name for us to look up. Good."),
        _ => {}
    }
}

fn forbid(condition: bool, why: &'static str) -> Result<(), Refusal> {
    if condition { Err(Refusal::Forbidden(why)) } else { Ok(()) }
}

/// 0 for the preferred kind of address, 1 for the other, and `None` for a forbidden one.
fn rank(preference: IpPreference, address: IpAddr) -> Option<u8> {
    use IpPreference::*;
    match (preference, address.is_ipv4()) {
        (Ipv4Only | Ipv4First, true) | (Ipv6Only | Ipv6First, false) => Some(0),
        (Ipv4First | Ipv6First, _) => Some(1),
        (Ipv4Only | Ipv6Only, _) => None,
    }
}

fn best_address(answers: &[Answer], preference: IpPreference, public_only: bool) -> Option<IpAddr> {
    let ranked = answers.iter().filter_map(|answer| match *answer {
        Answer::Address(address) if !(public_only && tearless_dir::is_internal(address)) => {
            Some((rank(preference, address)?, address))
        }
        _ => None,
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, address)| address)
}

fn first_name(answers: &[Answer]) -> Option<SocksAddr> {
    answers.iter().find_map(|answer| match answer {
        Answer::Name(name) => name.clone().try_into().ok().map(SocksAddr::Hostname),
        _ => None,
    })
}

/// Runs the handshake, and returns with the request any bytes that followed it.
async fn negotiate(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<(SocksRequest, Vec<u8>)> {
    let mut handshake = SocksProxyHandshake::new();
    let mut buffer = Buffer::new();
    let error = loop {
        match handshake.step(&mut buffer) {
            Ok(NextStep::Send(bytes)) => socket.write_all(&bytes).await?,
            Ok(NextStep::Recv(mut step)) => {
                let len = socket.read(step.buf()).await?;
                step.note_received(len).map_err(io::Error::other)?;
            }
            Ok(NextStep::Finished(finished)) => return Ok(finished.into_output_and_vec()),
            Err(error) => break error,
        }
    };
    match &error {
        tor_socksproto::Error::BadProtocol(b'A'..=b'Z') => {
            socket.write_all(NOT_AN_HTTP_PROXY.as_bytes()).await?;
        }
        tor_socksproto::Error::NotImplemented(_) => socket.write_all(&UNSUPPORTED_COMMAND).await?,
        _ => {}
    }
    Err(io::Error::other(error))
}

/// Collects what the application sends early, and returns if it leaves.
async fn hang_up(socket: &mut (impl AsyncRead + Unpin), early: &mut Vec<u8>) -> io::Error {
    while early.len() < EARLY_BYTES {
        match socket.read_buf(early).await {
            Ok(0) if early.is_empty() => return io::ErrorKind::UnexpectedEof.into(),
            // It may only have closed its sending half, but it may also be gone.
            Ok(0) => {
                tokio::time::sleep(HALF_CLOSED_TIMEOUT).await;
                return io::ErrorKind::TimedOut.into();
            }
            Ok(_) => {}
            Err(error) => return error,
        }
    }
    std::future::pending().await
}

#[cfg(test)]
mod fuzz;
