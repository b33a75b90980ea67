//! Which streams may share a circuit
//! (<https://spec.torproject.org/path-spec/stream-isolation.html>).

use aws_lc_rs::digest::{Context, SHA256};
use tearless_channel::events::{ClientProtocol, StreamOrigin};
use tor_hscrypto::pk::HsId;

use crate::destination::Destination;

/// What Tor Browser names as the site of a request that belongs to no tab.
const NO_SITE: &str = "--unknown--";

/// Decides which streams may share a circuit: only those whose tokens are equal.
///
/// Streams on one circuit can be linked by the service or the exit at its end. Passes are kept for
/// each token too, as a browser keeps cookies. So use one token for each user, account or session.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct IsolationToken {
    /// Random, or else a hash, so that credentials and destinations do not outlive their streams
    /// in memory.
    digest: [u8; 32],
    /// The number of the identity under which the stream was asked for. A stream that is still
    /// trying at NEWNYM must not build a circuit that a later one then shares.
    identity: u64,
    pub(crate) keep_alive: bool,
    pub(crate) is_single_use: bool,
}

impl IsolationToken {
    /// A token that is equal to its copies, and to no other.
    #[allow(clippy::new_without_default, reason = "a default token would look like a shared one")]
    pub fn new() -> Self {
        Self { digest: rand::random(), identity: 0, keep_alive: false, is_single_use: false }
    }

    /// A token whose every stream gets a new circuit, which closes with the stream.
    pub fn single_use() -> Self {
        Self { is_single_use: true, ..Self::new() }
    }

    /// The token of an application's request. As in tor, `host` is taken before it is mapped.
    pub(crate) fn of(origin: &StreamOrigin, host: &str, port: u16) -> Self {
        let StreamOrigin { protocol, peer, username, password, isolation } = origin;
        let client = peer.map(|peer| peer.ip().to_string()).unwrap_or_default();
        let host = host.to_ascii_lowercase();
        let fields: [(bool, &[u8]); 7] = [
            (true, &isolation.group.to_be_bytes()),
            (isolation.client_address, client.as_bytes()),
            (isolation.credentials, username.as_slice()),
            (isolation.credentials, password.as_slice()),
            (isolation.protocol, &[*protocol as u8]),
            (isolation.port, &port.to_be_bytes()),
            (isolation.host, host.as_bytes()),
        ];
        let mut hash = Context::new(&SHA256);
        for (counts, field) in fields {
            let field = if counts { field } else { &[] };
            hash.update(&field.len().to_be_bytes());
            hash.update(field);
        }
        let mut digest = [0; 32];
        digest.copy_from_slice(hash.finish().as_ref());
        let has_credentials = !(username.is_empty() && password.is_empty());
        let keep_alive = isolation.keep_alive && isolation.credentials && has_credentials;
        Self { digest, identity: 0, keep_alive, is_single_use: false }
    }

    pub(crate) fn under_identity(self, identity: u64) -> Self {
        Self { identity, ..self }
    }
}

/// Shows nothing, since a token from SOCKS is a hash of credentials.
impl std::fmt::Debug for IsolationToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("IsolationToken").finish_non_exhaustive()
    }
}

/// Whether an onion service is the site that the user asked for, or one that another site embeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Party {
    First,
    Third,
}

impl Party {
    /// Tor Browser's SOCKS username is the site in the address bar, a colon, and the number of the
    /// tab's container; other browsers give the site alone. With a username that is no site's name,
    /// nothing is known to be embedded.
    pub(crate) fn of(origin: &StreamOrigin, service: HsId) -> Self {
        if origin.protocol != ClientProtocol::Socks5 {
            return Self::First;
        }
        let user = String::from_utf8_lossy(&origin.username);
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit());
        let site = match user.rsplit_once(':') {
            // Such a site need not be a host name: it may be `--unknown--`, or an `about:` page.
            Some((site, container)) if is_number(container) => Destination::parse(site).ok(),
            _ => match Destination::parse(&user) {
                Ok(site) if user.contains('.') || user == NO_SITE => Some(site),
                _ => return Self::First,
            },
        };
        if site == Some(Destination::Onion(service)) { Self::First } else { Self::Third }
    }
}

#[cfg(test)]
mod tests {
    use tearless_channel::events::Isolation;

    use super::*;

    fn socks(username: &str, password: &str) -> StreamOrigin {
        StreamOrigin {
            protocol: ClientProtocol::Socks5,
            username: Vec::from(username).into(),
            password: Vec::from(password).into(),
            ..StreamOrigin::default()
        }
    }

    #[test]
    fn an_onion_is_a_third_party_when_a_browser_names_any_other_site() {
        let onion = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd.onion";
        let other = "2gzyxa5ihm7nsggfxnu52rck2vv4rvmdlkiu3zzui5du4xyclen53wid.onion";
        let party = |user: &str| Party::of(&socks(user, "-"), onion.parse().unwrap());
        for site in ["example.com", other, "192.0.2.1", NO_SITE] {
            for container in ["", ":0", ":12"] {
                assert_eq!(party(&format!("{site}{container}")), Party::Third, "{site}{container}");
            }
        }
        for user in ["localhost:0", "[::1]:0", "mistyped.onion:0", "b\u{fc}cher.example:0"] {
            assert_eq!(party(user), Party::Third, "{user}");
        }
        for user in [onion, &format!("{onion}:0"), &format!("www.{onion}:3"), "", "alice", "17"] {
            assert_eq!(party(user), Party::First, "{user}");
        }
    }

    #[test]
    fn a_difference_separates_streams_only_when_its_flag_is_set() {
        let off = Isolation::default();
        let base = (socks("ab", "c"), "a.example", 80);
        let token = |isolation, (origin, host, port): &(StreamOrigin, &str, u16)| {
            IsolationToken::of(&StreamOrigin { isolation, ..origin.clone() }, host, *port)
        };
        let from = |origin| (origin, "a.example", 80);
        let peer = Some(([127, 0, 0, 2], 1).into());
        let protocol = ClientProtocol::HttpConnect;
        let cases = [
            (Isolation { host: true, ..off }, (socks("ab", "c"), "b.example", 80)),
            (Isolation { port: true, ..off }, (socks("ab", "c"), "a.example", 81)),
            (Isolation { credentials: true, ..off }, from(socks("a", "bc"))),
            (
                Isolation { client_address: true, ..off },
                from(StreamOrigin { peer, ..socks("ab", "c") }),
            ),
            (
                Isolation { protocol: true, ..off },
                from(StreamOrigin { protocol, ..socks("ab", "c") }),
            ),
        ];
        for (on, other) in cases {
            assert!(token(off, &base) == token(off, &other));
            assert!(token(on, &base) != token(on, &other), "{on:?}");
        }
        assert!(token(off, &base) != token(Isolation { group: 1, ..off }, &base));
    }
}
