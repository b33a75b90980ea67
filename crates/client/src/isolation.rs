//! Which streams may share a circuit (proposal 171).

use std::net::IpAddr;

use aws_lc_rs::digest::{Context, SHA256};
use tor_hscrypto::pk::HsId;
use tor_socksproto::{SocksAuth, SocksRequest};

use crate::destination::Destination;

/// The differences that keep a listener's streams apart.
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

/// Streams may share a circuit if these are equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Token {
    /// A hash, so that credentials and destinations do not outlive their streams in memory.
    digest: [u8; 32],
    pub(crate) keep_alive: bool,
}

/// Whether an onion service is the site that the user asked for, or one that another site embeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Party {
    First,
    Third,
}

impl Party {
    /// Tor Browser gives the site in the address bar as the SOCKS username. With a username that
    /// is no site's name, nothing is known to be embedded.
    pub(crate) fn of(request: &SocksRequest, service: HsId) -> Self {
        let SocksAuth::Username(user, _) = request.auth() else { return Self::First };
        match str::from_utf8(user).ok().filter(|user| user.contains('.')).map(Destination::parse) {
            Some(Ok(site)) if site != Destination::Onion(service) => Self::Third,
            _ => Self::First,
        }
    }
}

impl Isolation {
    pub(crate) fn token(&self, request: &SocksRequest, client: Option<IpAddr>) -> Token {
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
        Token { digest, keep_alive: self.keep_alive && self.credentials && has_credentials }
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
