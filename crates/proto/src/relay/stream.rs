//! The bodies of the messages that open and close streams, and that answer a lookup
//! (<https://spec.torproject.org/tor-spec/opening-streams.html>).

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use crate::Violation;
use crate::violation::{parse, take_short};

/// Which addresses an exit may connect to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum IpPreference {
    #[default]
    Ipv4Only,
    Ipv4First,
    Ipv6First,
    Ipv6Only,
}

/// A request for a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Begin<'a> {
    /// A name or an address, IPv6 in brackets. It is empty for an onion service.
    pub host: &'a str,
    /// The port.
    pub port: u16,
    /// Which addresses will do.
    pub preference: IpPreference,
}

impl Begin<'_> {
    /// The body of the BEGIN message.
    pub fn encode(&self) -> Vec<u8> {
        const IPV6_OK: u32 = 1;
        const IPV4_NOT_OK: u32 = 2;
        const IPV6_PREFERRED: u32 = 4;
        let mut body = format!("{}:{}\0", self.host.to_ascii_lowercase(), self.port).into_bytes();
        let flags = match self.preference {
            IpPreference::Ipv4Only => return body,
            IpPreference::Ipv4First => IPV6_OK,
            IpPreference::Ipv6First => IPV6_OK | IPV6_PREFERRED,
            IpPreference::Ipv6Only => IPV6_OK | IPV4_NOT_OK,
        };
        body.extend(flags.to_be_bytes());
        body
    }

    /// The host in a BEGIN message, if that is an IPv4 address.
    pub(crate) fn parse_ipv4(body: &[u8]) -> Option<Ipv4Addr> {
        str::from_utf8(body.split(|&byte| byte == b':').next()?).ok()?.parse().ok()
    }

    /// The port in a BEGIN message, which is all that an onion service heeds.
    pub fn parse_port(body: &[u8]) -> Result<u16, Violation> {
        let address = parse("BEGIN", body, |reader| reader.take_until(0))?;
        let port = address.iter().rposition(|&byte| byte == b':').map(|at| &address[at + 1..]);
        port.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok())
            .ok_or(Violation::Malformed("BEGIN"))
    }
}

/// Why a stream ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndReason(pub u8);

impl EndReason {
    /// No reason is given. Clients always say this.
    pub const MISC: Self = Self(1);
    /// The name could not be looked up.
    pub const RESOLVE_FAILED: Self = Self(2);
    /// The destination refused the connection.
    pub const CONNECT_REFUSED: Self = Self(3);
    /// The exit's policy forbids the destination.
    pub const EXIT_POLICY: Self = Self(4);
    /// The connection was closed in the ordinary way.
    pub const DONE: Self = Self(6);
    /// The connection, or the attempt to make it, timed out.
    pub const TIMEOUT: Self = Self(7);
    /// There is no route to the destination.
    pub const NO_ROUTE: Self = Self(8);
    /// The relay is hibernating.
    pub const HIBERNATING: Self = Self(9);
    pub(crate) const RESOURCE_LIMIT: Self = Self(11);
    /// The connection was broken off.
    pub const CONNECTION_RESET: Self = Self(12);
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::MISC => "no reason given",
            Self::RESOLVE_FAILED => "name not found",
            Self::CONNECT_REFUSED => "connection refused",
            Self::EXIT_POLICY => "exit policy",
            Self::DONE => "closed",
            Self::TIMEOUT => "timed out",
            Self::NO_ROUTE => "no route",
            Self::HIBERNATING => "relay hibernating",
            Self::RESOURCE_LIMIT => "out of resources",
            Self::CONNECTION_RESET => "connection reset",
            Self(other) => return write!(f, "reason {other}"),
        })
    }
}

/// One entry of a RESOLVED message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// An address for the name.
    Address(IpAddr),
    /// A name for the address.
    Name(String),
    /// The lookup failed; another exit may do better.
    TransientFailure,
    /// There is no such name.
    NotFound,
}

impl Answer {
    /// Reads the body of a RESOLVED message, skipping kinds of answer that we do not know.
    pub fn parse_all(body: &[u8]) -> Result<Vec<Self>, Violation> {
        const HOSTNAME: u8 = 0;
        const IPV4: u8 = 4;
        const IPV6: u8 = 6;
        const TRANSIENT_ERROR: u8 = 0xf0;
        const PERMANENT_ERROR: u8 = 0xf1;
        parse("RESOLVED", body, |reader| {
            let mut answers = Vec::new();
            while reader.remaining() > 0 {
                let kind = reader.take_u8()?;
                let value = take_short(reader)?;
                let _time_to_live = reader.take_u32()?;
                answers.extend(match kind {
                    HOSTNAME if value.iter().all(u8::is_ascii_graphic) => {
                        Some(Self::Name(String::from_utf8_lossy(value).into()))
                    }
                    IPV4 => <[u8; 4]>::try_from(value).ok().map(|ip| Self::Address(ip.into())),
                    IPV6 => <[u8; 16]>::try_from(value).ok().map(|ip| Self::Address(ip.into())),
                    TRANSIENT_ERROR => Some(Self::TransientFailure),
                    PERMANENT_ERROR => Some(Self::NotFound),
                    _ => None,
                });
            }
            Ok(answers)
        })
    }
}
