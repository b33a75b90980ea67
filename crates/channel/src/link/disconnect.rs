//! Works out how long a relay may go on counting a connection that has ended on our side. It bans
//! only addresses that have several (<https://spec.torproject.org/param-spec.html#dos>).
//!
//! A relay counts it until it hears of the end: from our FIN or reset, from the reset that one of
//! its own packets draws, or from its own timeout. We can see none of these arrive, and a firewall
//! that has forgotten the connection drops them all. So the times here are bounds, and only
//! [`HalfOpen::prove_ended`] can shorten one.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tearless_host::{Ends, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

/// How long a relay may take to notice a dead link by itself. It sends something on every link
/// within five minutes, and Linux retransmits for 15.5 more.
pub const GUARDS_TIMEOUT: Duration = Duration::from_secs(21 * 60);
/// Linux sends a lost packet again at least every two minutes.
pub const GUARDS_RETRY: Duration = Duration::from_secs(130);
/// A relay closes a connection that has not finished its handshake after five minutes.
const GUARDS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5 * 60 + 10);
/// This lets a FIN be retransmitted a few times on a path that works.
const IN_TRANSIT: Duration = Duration::from_secs(10);
/// A relay answers a connection that closes unused with a TLS alert at most.
const MAX_REPLY_BYTES: u64 = 1024;

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Disconnect {
    /// The relay closed it.
    ByPeer,
    /// We closed it while the path worked.
    Orderly(Instant),
    /// The system ended it, as for a reset, which a router may have sent in the relay's name.
    Reset(Instant),
    /// Nothing was acknowledged `since` then, and we gave it up `at` that time.
    Silent { since: Instant, at: Instant },
}

/// A connection that is closed here, but that the relay may still believe to be open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct HalfOpen {
    pub(super) ends: Ends,
    /// By then the relay has timed it out.
    pub(super) until: Instant,
}

impl Disconnect {
    /// The time by which the relay has stopped counting it.
    pub(super) fn latest_end(self) -> Option<Instant> {
        match self {
            Self::ByPeer => None,
            Self::Orderly(at) => Some(at + IN_TRANSIT),
            Self::Reset(at) | Self::Silent { at, .. } => Some(at + GUARDS_TIMEOUT),
        }
    }

    /// When the path failed, if that is why the connection ended.
    pub(super) fn cut_off_at(self) -> Option<Instant> {
        match self {
            Self::Silent { since: at, .. } | Self::Reset(at) => Some(at),
            Self::ByPeer | Self::Orderly(_) => None,
        }
    }
}

impl HalfOpen {
    /// Whether [`Self::prove_ended`] would prove anything, when the relay has a link with the
    /// `present` ends and sees us at `seen_as`. A router that translates addresses may choose another
    /// port, and at an address that the relay has left, anyone may answer.
    pub(super) fn is_provable(self, present: Ends, seen_as: Option<IpAddr>) -> bool {
        let local = self.ends.local.ip();
        local == present.local.ip() && Some(local) == seen_as && self.ends.peer == present.peer
    }

    /// Extends `until` to cover a proof that begins now, since the relay counts that connection too.
    /// Returns `None` if the relay has already timed the old one out.
    pub(super) fn allowing_for_proof(self) -> Option<Self> {
        let now = Instant::now();
        let until = self.until.max(now + GUARDS_RETRY + GUARDS_HANDSHAKE_TIMEOUT);
        (now < self.until).then_some(Self { until, ..self })
    }

    /// Makes a connection between the same two ports, and closes it unused. A firewall takes that
    /// for a new one, and the relay's kernel can accept it only in place of the old
    /// (<https://www.rfc-editor.org/rfc/rfc9293#section-3.5.1>). Once the relay has closed it too,
    /// it counts neither.
    pub(super) async fn prove_ended(self, transport: &dyn Transport) -> io::Result<()> {
        let open_and_close = async {
            let mut connection = transport.dial_again(self.ends).await?;
            connection.shutdown().await?;
            let mut reply = connection.take(MAX_REPLY_BYTES);
            match tokio::io::copy(&mut reply, &mut tokio::io::sink()).await? {
                MAX_REPLY_BYTES => Err(io::ErrorKind::InvalidData.into()),
                _ => Ok(()),
            }
        };
        timeout(GUARDS_RETRY, open_and_close).await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connection_between_the_present_untranslated_addresses_is_dialled_again() {
        let ends = |local: &str, peer: &str| Ends {
            local: local.parse().unwrap(),
            peer: peer.parse().unwrap(),
        };
        let old = HalfOpen { ends: ends("192.0.2.1:4000", "192.0.2.9:443"), until: Instant::now() };
        for (local, peer, seen_as, expected) in [
            ("192.0.2.1:4001", "192.0.2.9:443", "192.0.2.1", true),
            ("192.0.2.1:4001", "192.0.2.9:443", "192.0.2.2", false),
            ("192.0.2.1:4001", "192.0.2.8:443", "192.0.2.1", false),
            // A tunnel has come up, and the relay claims to see the address outside it.
            ("10.0.0.2:4001", "192.0.2.9:443", "192.0.2.1", false),
        ] {
            let found = old.is_provable(ends(local, peer), seen_as.parse().ok());
            assert_eq!(found, expected, "{local} {peer} {seen_as}");
        }
    }
}
