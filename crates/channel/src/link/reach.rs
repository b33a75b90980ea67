//! How a first hop may be dialled: the proxy, the addresses that a firewall lets through, and the
//! pluggable transports (<https://spec.torproject.org/pt-spec/>).
//!
//! Everything here is named by its IP address, so dialling never asks a resolver.

use std::fmt;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

pub use ipnet::IpNet;
use subtle::ConstantTimeEq;
use tearless_host::OutboundAddresses;
use tearless_proto::RelayIdentity;
use zeroize::Zeroizing;

/// The most bytes in a SOCKS5 user name or password.
pub const MAX_SOCKS_FIELD_BYTES: usize = 255;
/// The most bytes that a bridge's arguments may take, since SOCKS5 carries them in those two fields.
pub const MAX_ARGUMENT_BYTES: usize = 2 * MAX_SOCKS_FIELD_BYTES;

/// How a first hop may be dialled. By default any address is dialled directly.
///
/// When this changes, the links and the dials that would no longer be made in the same way are ended
/// before the change returns. None of it applies to a service's backends.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reach {
    /// The proxy that carries every link. While it is down, there are no links.
    pub proxy: Option<Proxy>,
    /// The addresses at which a first hop may be. The first rule that matches decides, and an
    /// address that matches none is ruled out. With `None` all are allowed.
    pub reachable: Option<Vec<AddressRule>>,
    /// Whether a relay's IPv6 address is tried before its IPv4 address.
    pub prefer_ipv6: bool,
    /// The local addresses that links come from, unless they go to a proxy on loopback.
    pub outbound: OutboundAddresses,
    /// The pluggable transports that bridges may name. The first that has a name provides it.
    pub transports: Vec<TransportPlugin>,
    /// The local addresses that the programs of transports are asked to dial from.
    pub transport_outbound: OutboundAddresses,
}

/// A proxy through which relays are reached.
#[derive(Clone, Debug, PartialEq)]
pub struct Proxy {
    /// Where it listens.
    pub address: SocketAddr,
    /// What it speaks.
    pub protocol: ProxyProtocol,
}

/// The ways of asking a proxy for a connection.
#[derive(Clone, Debug, PartialEq)]
pub enum ProxyProtocol {
    /// SOCKS4, which reaches only IPv4 addresses.
    Socks4,
    /// SOCKS5, with the login that is given if the proxy asks for one.
    Socks5(Option<Login>),
    /// HTTP's CONNECT, with `USER:PASSWORD` for Basic authentication.
    Connect(Option<Secret>),
    /// Version 1 of HAProxy's PROXY protocol.
    Haproxy,
}

/// A SOCKS5 user name and password, each of 1 to [`MAX_SOCKS_FIELD_BYTES`] bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    /// The user name.
    pub username: Secret,
    /// The password.
    pub password: Secret,
}

/// Bytes that `Debug` does not show, and that are wiped when dropped.
#[derive(Clone, Default)]
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    /// Takes `bytes` over.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Zeroizing::new(bytes.into()))
    }

    /// The bytes.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose().ct_eq(other.expose()).into()
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[scrubbed]")
    }
}

/// Allows or rules out some ports of some addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressRule {
    /// Whether what it matches is allowed.
    pub accept: bool,
    /// The addresses that it matches.
    pub network: IpNet,
    /// The ports that it matches.
    pub ports: RangeInclusive<u16>,
}

/// What provides some pluggable transports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TransportPlugin {
    /// A program. It is started when a bridge first needs it, started again if it dies, and killed
    /// when no bridge needs it or the instance goes offline.
    Managed {
        /// The transports that it is asked for.
        names: Vec<String>,
        /// Its path. `PATH` is not searched.
        program: PathBuf,
        /// Its arguments.
        arguments: Vec<String>,
    },
    /// A SOCKS server that someone else runs. It cannot be combined with a [`Proxy`].
    Unmanaged {
        /// The transport that it provides.
        name: String,
        /// What it speaks.
        version: SocksVersion,
        /// Where it listens.
        address: SocketAddr,
    },
}

/// The version of SOCKS that a transport speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocksVersion {
    /// SOCKS4.
    Four,
    /// SOCKS5.
    Five,
}

/// How one bridge is dialled.
#[derive(Clone, PartialEq, Eq)]
pub struct BridgeRoute {
    /// Where it is dialled, or what its transport is asked to connect to.
    pub address: SocketAddr,
    /// What it must prove. With `None`, whoever answers there is taken to be the bridge.
    pub identity: Option<RelayIdentity>,
    /// The transport that carries its link, if one does.
    pub transport: Option<BridgeTransport>,
}

/// It shows no address or identity, because a bridge is of use only while those are secret.
impl fmt::Debug for BridgeRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BridgeRoute").field("transport", &self.transport).finish_non_exhaustive()
    }
}

/// A pluggable transport, with what it must know of one bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BridgeTransport {
    pub(super) name: String,
    /// The `KEY=VALUE` words, escaped and joined as the transport gets them.
    pub(super) arguments: Secret,
}

impl BridgeTransport {
    /// The transport `name`, with the `KEY=VALUE` words of the bridge's line. An error says what is
    /// wrong, and repeats no argument.
    pub fn new<'a>(
        name: &str,
        arguments: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, &'static str> {
        const TOO_LONG: &str =
            "the transport's arguments are over the 510 bytes that SOCKS carries";
        if !is_transport_name(name) {
            return Err("a transport's name has only letters, digits and _, and no digit first");
        }
        // It never grows, and so leaves no copy behind.
        let mut joined = Zeroizing::new(Vec::with_capacity(MAX_ARGUMENT_BYTES + 3));
        for argument in arguments {
            let has_key = argument.split_once('=').is_some_and(|(key, _)| !key.is_empty());
            if !has_key || argument.contains('\0') {
                return Err("each argument of a transport must have the form KEY=VALUE");
            }
            if !joined.is_empty() {
                joined.push(b';');
            }
            for byte in argument.bytes() {
                if matches!(byte, b';' | b'\\') {
                    joined.push(b'\\');
                }
                joined.push(byte);
                if joined.len() > MAX_ARGUMENT_BYTES {
                    return Err(TOO_LONG);
                }
            }
        }
        Ok(Self { name: name.to_owned(), arguments: Secret(joined) })
    }

    /// The transport's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// Whether `name` can be that of a pluggable transport, which is so if it is an identifier in C.
pub fn is_transport_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

impl Reach {
    /// Whether every name and login has a form that its protocol can carry.
    pub fn is_well_formed(&self) -> bool {
        let fits = |field: &Secret| (1..=MAX_SOCKS_FIELD_BYTES).contains(&field.expose().len());
        let has_valid_login = match self.proxy.as_ref().map(|proxy| &proxy.protocol) {
            Some(ProxyProtocol::Socks5(Some(login))) => {
                fits(&login.username) && fits(&login.password)
            }
            _ => true,
        };
        let mut names = self.transports.iter().flat_map(TransportPlugin::names);
        has_valid_login && names.all(|name| is_transport_name(name))
    }

    /// Whether [`Self::reachable`] allows `address`.
    pub(super) fn is_reachable(&self, address: SocketAddr) -> bool {
        // A mapped address is dialled over IPv4, so it must not get past the rules for IPv4.
        let ip = address.ip().to_canonical();
        let matches = |rule: &&AddressRule| {
            rule.network.contains(&ip) && rule.ports.contains(&address.port())
        };
        let rules = self.reachable.as_ref();
        rules.is_none_or(|rules| rules.iter().find(matches).is_some_and(|rule| rule.accept))
    }
}

impl TransportPlugin {
    /// The transports that it provides.
    pub fn names(&self) -> &[String] {
        match self {
            Self::Managed { names, .. } => names,
            Self::Unmanaged { name, .. } => std::slice::from_ref(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bridges_arguments_are_escaped_as_tor_does_and_stay_out_of_debug() {
        let transport = BridgeTransport::new("obfs4", [r"cert=a;b\c==", "iat-mode=0"]).unwrap();
        assert_eq!(transport.arguments.expose(), br"cert=a\;b\\c==;iat-mode=0");
        let address = "192.0.2.7:443".parse().unwrap();
        let route = BridgeRoute { address, identity: None, transport: Some(transport) };
        let shown = format!("{route:?}");
        assert!(shown.contains("obfs4") && !shown.contains("cert") && !shown.contains("192"));
    }

    #[test]
    fn arguments_that_socks_cannot_carry_are_refused() {
        let of_length = |length: usize| format!("k={}", "v".repeat(length - 2));
        assert!(BridgeTransport::new("t", [&*of_length(MAX_ARGUMENT_BYTES)]).is_ok());
        for argument in [&*of_length(MAX_ARGUMENT_BYTES + 1), "bare", "=v", "k=\0"] {
            assert!(BridgeTransport::new("t", [argument]).is_err(), "{argument}");
        }
        for name in ["", "4obfs", "a,b", "a-b"] {
            assert!(BridgeTransport::new(name, []).is_err(), "{name}");
        }
    }
}
