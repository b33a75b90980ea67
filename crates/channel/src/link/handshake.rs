//! Takes a connection through TLS and the link handshake, from either side
//! (<https://spec.torproject.org/tor-spec/negotiating-channels.html>).

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use tearless_host::{Connection, Duplex, Socket};
use tearless_proto::link::{Authentication, Initiator, Padding, Responder};
use tearless_proto::{RelayIdentity, Violation};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Link, LinkContext, Peer, RelayHandler, tls};
use crate::Error;

/// Far more than the certificates take; only padding could make a handshake longer.
const MAX_HANDSHAKE_BYTES: usize = 128 * 1024;
/// The time allowed for a connection and its handshake together.
pub(super) const TIMEOUT: Duration = Duration::from_secs(20);
pub(super) const NO_ADDRESS: &str = "it has no address that we may use";
const TOLERATED_SKEW: Duration = Duration::from_secs(3600);

/// What we are on a link.
pub(super) enum LinkRole {
    /// The socket is watched for silence, if there is one.
    Client(Option<Arc<dyn Socket>>),
    Relay(Weak<dyn RelayHandler>),
}

/// What a handshake leaves to its link.
#[derive(Default)]
pub(super) struct HandshakeLeftovers {
    /// The bytes that came after the handshake.
    pub(super) received: Vec<u8>,
    /// Our last cells of the handshake. As in tor, they share a record with the first requests for circuits.
    pub(super) to_send: Vec<u8>,
}

/// Takes over from [`tls::connect`]. Without an `identity`, the peer may prove any.
pub(super) async fn initiate(
    context: &Arc<LinkContext>,
    role: LinkRole,
    (mut stream, certificate): (tls::TlsStream, Vec<u8>),
    address: SocketAddr,
    identity: Option<RelayIdentity>,
    padding: Padding,
) -> Result<Arc<Link>, Error> {
    let clock = context.host.clock;
    let mut initiator = Initiator::new(identity, address.ip(), certificate);
    if let LinkRole::Relay(relay) = &role {
        let credentials = relay.upgrade().ok_or(Error::Closed)?.credentials().link.clone();
        let tls_secret = stream.export_secret(&credentials.exporter_context()[..])?;
        initiator.authenticate(Authentication { credentials, tls_secret, nonce: rand::random() });
    }
    let step = |_: &_, input: &mut &[u8], _: &mut Vec<u8>| initiator.receive(input, clock.now());
    let (established, surplus) = exchange_cells(&mut stream, &Initiator::HELLO, step).await?;
    let their_time = established.peer_time.filter(|_| matches!(role, LinkRole::Client(_)));
    let clock_skew = their_time.and_then(|theirs| warn_of_skew(clock.now(), theirs));
    let peer = Peer {
        address,
        identity: Some(established.identity),
        version: established.version,
        was_dialled: true,
        sees_us_as: established.own_address,
        clock_skew,
    };
    let leftovers = HandshakeLeftovers { received: surplus, to_send: established.reply };
    Ok(Link::start(stream, leftovers, peer, padding, context.clone(), role))
}

pub(super) async fn respond(
    context: &Arc<LinkContext>,
    relay: Weak<dyn RelayHandler>,
    connection: Connection,
    address: SocketAddr,
    padding: Padding,
) -> Result<Arc<Link>, Error> {
    let credentials = relay.upgrade().ok_or(Error::Closed)?.credentials();
    let mut stream = credentials.accept(connection).await?;
    let mut responder = Responder::new(credentials.link.clone(), address.ip(), rand::random());
    let step = |stream: &tls::TlsStream, input: &mut &[u8], out: &mut Vec<u8>| {
        let export = |context: &[u8; 32]| stream.export_secret(context).ok();
        responder.receive(input, out, export, context.host.clock.now())
    };
    let (accepted, surplus) = exchange_cells(&mut stream, &[], step).await?;
    let peer = Peer {
        address,
        identity: accepted.identity,
        version: accepted.version,
        was_dialled: false,
        sees_us_as: None,
        clock_skew: None,
    };
    let leftovers = HandshakeLeftovers { received: surplus, to_send: Vec::new() };
    Ok(Link::start(stream, leftovers, peer, padding, context.clone(), LinkRole::Relay(relay)))
}

/// Sends `first`, and then feeds `step` and sends what it says until it has a result. Returns
/// with that any bytes that followed the handshake.
async fn exchange_cells<S: Duplex, T>(
    stream: &mut S,
    first: &[u8],
    mut step: impl FnMut(&S, &mut &[u8], &mut Vec<u8>) -> Result<Option<T>, Violation>,
) -> Result<(T, Vec<u8>), Error> {
    let mut received = Vec::with_capacity(4096);
    let mut consumed = 0;
    let mut out = first.to_vec();
    while received.len() < MAX_HANDSHAKE_BYTES {
        let mut rest = &received[consumed..];
        let result = step(stream, &mut rest, &mut out)?;
        stream.write_all(&std::mem::take(&mut out)).await?;
        stream.flush().await?;
        if let Some(result) = result {
            return Ok((result, rest.to_vec()));
        }
        consumed = received.len() - rest.len();
        if stream.read_buf(&mut received).await? == 0 {
            return Err(Error::Link("it was closed during the handshake".into()));
        }
    }
    Err(Violation::Overflow.into())
}

/// Returns by how many seconds our clock is ahead, if that is too much either way.
fn warn_of_skew(ours: SystemTime, theirs: SystemTime) -> Option<i64> {
    let (skew, sign, direction) = match ours.duration_since(theirs) {
        Ok(skew) => (skew, 1, "ahead of"),
        Err(behind) => (behind.duration(), -1, "behind"),
    };
    if skew <= TOLERATED_SKEW {
        return None;
    }
    let minutes = skew.as_secs() / 60;
    tracing::warn!("Our clock is {minutes} minutes {direction} a relay's. Check the time.");
    Some(sign * i64::try_from(skew.as_secs()).ok()?)
}
