//! Which streams may share a circuit
//! (<https://spec.torproject.org/path-spec/stream-isolation.html>).

use std::net::IpAddr;

use aws_lc_rs::digest::{Context, SHA256};
use tor_hscrypto::pk::HsId;
use tor_socksproto::{SocksAuth, SocksRequest};

use crate::destination::Destination;

/// What Tor Browser names as the site of a request that belongs to no tab.
const NO_SITE: &str = "--unknown--";

/// The differences that keep a SOCKS listener's streams apart.
#[derive(Clone, Copy, Debug, Default)]
pub struct Isolation {
    /// Listeners with different groups never share circuits.
    pub group: u64,
    /// The application's IP address.
    pub client_address: bool,
    /// The SOCKS credentials.
    pub credentials: bool,
    /// The SOCKS version.
    pub protocol: bool,
    /// The destination's port.
    pub port: bool,
    /// The destination's host.
    pub host: bool,
    /// Lets a circuit isolated by credentials take new streams for as long as it is in use.
    pub keep_alive: bool,
}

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
    pub(crate) fn of(request: &SocksRequest, service: HsId) -> Self {
        let SocksAuth::Username(user, _) = request.auth() else { return Self::First };
        let user = String::from_utf8_lossy(user);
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

impl Isolation {
    pub(crate) fn token(&self, request: &SocksRequest, client: Option<IpAddr>) -> IsolationToken {
        let (user, password): (&[u8], &[u8]) = match request.auth() {
            SocksAuth::Socks4(user) => (user, &[]),
            SocksAuth::Username(user, password) => (user, password),
            _ => (&[], &[]),
        };
        let client = client.map(|address| address.to_string()).unwrap_or_default();
        let host = request.addr().to_string().to_ascii_lowercase();
        let version = request.version().to_string();
        let fields: [(bool, &[u8]); 7] = [
            (true, &self.group.to_be_bytes()),
            (self.client_address, client.as_bytes()),
            (self.credentials, user),
            (self.credentials, password),
            (self.protocol, version.as_bytes()),
            (self.port, &request.port().to_be_bytes()),
            (self.host, host.as_bytes()),
        ];
        let mut hash = Context::new(&SHA256);
        for (counts, field) in fields {
            let field = if counts { field } else { &[] };
            hash.update(&field.len().to_be_bytes());
            hash.update(field);
        }
        let mut digest = [0; 32];
        digest.copy_from_slice(hash.finish().as_ref());
        let has_credentials = !(user.is_empty() && password.is_empty());
        let keep_alive = self.keep_alive && self.credentials && has_credentials;
        IsolationToken { digest, identity: 0, keep_alive, is_single_use: false }
    }
}

#[cfg(test)]
mod tests {
    use tor_socksproto::{SocksAddr, SocksCmd, SocksVersion};

    use super::*;

    fn request(host: &str, port: u16, user: &str, password: &str) -> SocksRequest {
        let host = SocksAddr::Hostname(host.to_owned().try_into().unwrap());
        let auth = SocksAuth::Username(user.into(), password.into());
        SocksRequest::new(SocksVersion::V5, SocksCmd::CONNECT, host, port, auth).unwrap()
    }

    #[test]
    fn an_onion_is_a_third_party_when_a_browser_names_any_other_site() {
        let onion = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd.onion";
        let other = "2gzyxa5ihm7nsggfxnu52rck2vv4rvmdlkiu3zzui5du4xyclen53wid.onion";
        let party = |user: &str| Party::of(&request(onion, 80, user, "-"), onion.parse().unwrap());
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
        let base = request("a.example", 80, "ab", "c");
        let cases = [
            (Isolation { host: true, ..off }, request("b.example", 80, "ab", "c"), None),
            (Isolation { port: true, ..off }, request("a.example", 81, "ab", "c"), None),
            (Isolation { credentials: true, ..off }, request("a.example", 80, "a", "bc"), None),
            (Isolation { client_address: true, ..off }, base.clone(), Some([127, 0, 0, 2].into())),
        ];
        for (on, other, client) in cases {
            assert!(off.token(&base, None) == off.token(&other, client));
            assert!(on.token(&base, None) != on.token(&other, client), "{on:?}");
        }
        assert!(off.token(&base, None) != Isolation { group: 1, ..off }.token(&base, None));
    }
}
