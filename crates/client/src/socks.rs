//! One SOCKS 4, 4a or 5 connection, with tor's lookup commands (socks-extensions).

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tearless_channel::{Error, Stream, splice};
use tearless_host::lock;
use tearless_proto::relay::{Answer, Begin, IpPreference};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tor_socksproto::{
    Buffer, Handshake, NextStep, SocksAddr, SocksAuth, SocksCmd, SocksProxyHandshake, SocksRequest,
    SocksStatus, SocksVersion,
};

use crate::destination::{Destination, reverse_name};
use crate::failure::Failure;
use crate::isolation::{Party, Token};
use crate::onion::{Identity, Requester};
use crate::{Client, Isolation};

/// What an application may send ahead of our reply before we stop reading.
const EARLY_BYTES: usize = 16 * 1024;
/// How long we go on connecting, and working, for an application that has sent its last byte.
const HALF_CLOSED_PATIENCE: Duration = Duration::from_secs(30);
/// SOCKS 5's "command not supported", with an empty address.
const UNSUPPORTED_COMMAND: [u8; 10] = [5, 7, 0, 1, 0, 0, 0, 0, 0, 0];
const NOT_AN_HTTP_PROXY: &str = "HTTP/1.0 501 Tor is not an HTTP Proxy\r\n\
    Content-Type: text/plain\r\n\r\nThis is a SOCKS proxy. Configure your browser to use it as one.\n";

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

/// What tells applications apart, of the things in a request that no site can change.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct ApplicationKind {
    listener_group: u64,
    uses_socks4: bool,
    has_credentials: bool,
}

enum Outcome {
    Connected(Stream),
    Resolved(SocksAddr),
}

impl Client {
    /// Serves one application, which connected to `listener` from `peer`, until it is done.
    pub async fn serve(
        &self,
        mut socket: impl AsyncRead + AsyncWrite + Unpin,
        listener: &Listener,
        peer: Option<IpAddr>,
    ) -> io::Result<()> {
        let limit = self.0.config().timeout;
        let (request, mut early) = timeout(limit, negotiate(&mut socket)).await??;
        let identity = self.0.identity();
        let token = listener.isolation.token(&request, peer).under_identity(identity.number);
        let listed = self.0.streams.list(&self.0.network, &request);
        let outcome = tokio::select! {
            outcome = timeout(limit, self.perform(&request, listener, identity, token)) => outcome,
            error = hang_up(&mut socket, &mut early) => return Err(error),
        };
        let outcome = outcome.unwrap_or(Err(Error::Timeout.into()));
        match &outcome {
            Ok(Outcome::Connected(stream)) => listed.succeeded(Some(stream.circuit().id())),
            Ok(Outcome::Resolved(_)) => listed.succeeded(None),
            Err(failure) => listed.failed(failure.end_reason()),
        }
        let reply = match &outcome {
            Ok(Outcome::Connected(_)) => request.reply(SocksStatus::SUCCEEDED, None),
            Ok(Outcome::Resolved(answer)) => request.reply(SocksStatus::SUCCEEDED, Some(answer)),
            Err(failure) => {
                // A site chooses when a request fails, and why, so the default log is not told.
                tracing::debug!("A SOCKS request failed: {failure}.");
                request.reply(failure.status(listener.extended_errors), None)
            }
        };
        socket.write_all(&reply.map_err(io::Error::other)?).await?;
        if let Ok(Outcome::Connected(stream)) = outcome {
            let _in_use = self.0.circuits.keep_alive(token, stream.circuit());
            // A stream that has ended already may still hold an answer.
            let _ended = stream.write_all(&std::mem::take(&mut early)).await;
            splice(socket, &stream, &self.0.meter).await;
        }
        Ok(())
    }

    async fn perform(
        &self,
        request: &SocksRequest,
        listener: &Listener,
        identity: Arc<Identity>,
        token: Token,
    ) -> Result<Outcome, Failure> {
        // Proposal 351 reserves such names for parameters, which must not be ignored.
        if let SocksAuth::Username(user, _) = request.auth() {
            let parameters = user.strip_prefix(b"<torS0X>");
            forbid(parameters.is_some_and(|rest| rest != b"0"), "unknown SOCKS parameters")?;
        }
        let destination = Destination::parse(&request.addr().to_string())?;
        let config = self.0.config();
        let command = request.command();
        let port = request.port();
        let connecting = command == SocksCmd::CONNECT;
        if connecting {
            self.look_for_a_leaked_lookup(request, listener, &destination);
        }
        if let Destination::Onion(address) = destination {
            forbid(!listener.onions, "this SocksPort does not allow onion addresses")?;
            forbid(!connecting, "an onion address has no IP address")?;
            let requester = Requester { identity, token, party: Party::of(request, address) };
            return self.connect_to_onion(requester, address, port).await.map(Outcome::Connected);
        }
        let preference = listener
            .addresses
            .ok_or(Failure::NotAllowed("this SocksPort is for onion addresses"))?;
        forbid(
            config.reject_internal_addresses && destination.is_internal(),
            "the address is private",
        )?;

        let (host, preference) = match (destination, command) {
            (Destination::Name(name), SocksCmd::CONNECT | SocksCmd::RESOLVE) if listener.names => {
                (name, preference)
            }
            (Destination::Address(address), SocksCmd::CONNECT) => {
                forbid(config.safe_socks, "SafeSocks forbids connecting to an IP address")?;
                forbid(
                    rank(preference, address).is_none(),
                    "this SocksPort forbids that kind of address",
                )?;
                match address {
                    IpAddr::V4(ip) => (ip.to_string(), IpPreference::Ipv4Only),
                    IpAddr::V6(ip) => (format!("[{ip}]"), IpPreference::Ipv6Only),
                }
            }
            (Destination::Address(address), SocksCmd::RESOLVE) => {
                return Ok(Outcome::Resolved(SocksAddr::Ip(address)));
            }
            (Destination::Address(address), SocksCmd::RESOLVE_PTR) if listener.names => {
                let name = self.resolve(token, &reverse_name(address), first_name).await?;
                return Ok(Outcome::Resolved(name));
            }
            _ => return Err(Failure::NotAllowed("this SocksPort does not allow that lookup")),
        };
        if connecting {
            let begin = Begin { host: &host, port, preference };
            return self.connect_through_exit(token, begin).await.map(Outcome::Connected);
        }
        let best =
            |answers: &[Answer]| best_address(answers, preference, config.reject_internal_answers);
        Ok(Outcome::Resolved(SocksAddr::Ip(self.resolve(token, &host, best).await?)))
    }

    /// Warns of an application that gives an IP address, having perhaps looked the name up itself.
    ///
    /// Only its first request counts, unless `TestSocks` is set. Any later one may be for an address
    /// that a page embeds, in order to leave a line in the log at a time of its choosing.
    fn look_for_a_leaked_lookup(
        &self,
        request: &SocksRequest,
        listener: &Listener,
        destination: &Destination,
    ) {
        let kind = ApplicationKind {
            listener_group: listener.isolation.group,
            uses_socks4: request.version() == SocksVersion::V4,
            has_credentials: matches!(request.auth(), SocksAuth::Username(..)),
        };
        let is_first = lock(&self.0.seen_applications).insert(kind);
        let is_tested = self.0.config().test_socks;
        match destination {
            Destination::Address(_) if is_first || is_tested => tracing::warn!(
                "An application gave us an IP address. If it looked the name up itself, that has \
                 leaked. Use socks5h or SOCKS 4a, or refuse it with SafeSocks 1."
            ),
            _ if is_tested => tracing::info!("An application left a name for us to look up. Good."),
            _ => {}
        }
    }
}

fn forbid(condition: bool, why: &'static str) -> Result<(), Failure> {
    if condition { Err(Failure::NotAllowed(why)) } else { Ok(()) }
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
    ranked.min_by_key(|entry| entry.0).map(|entry| entry.1)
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
                tokio::time::sleep(HALF_CLOSED_PATIENCE).await;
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
