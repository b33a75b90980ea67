//! What events tell of a client's streams: who asked for each, how far it is, and why it ended
//! (<https://spec.torproject.org/control-spec/replies.html#STREAM>).

use std::net::SocketAddr;
use std::sync::Arc;

use tearless_proto::relay::EndReason;
use zeroize::Zeroizing;

use crate::{Error, Failure};

/// The names of the reasons in an END message, in the order of their numbers, which start at 1.
const END_REASONS: [&str; 14] = [
    "MISC",
    "RESOLVEFAILED",
    "CONNECTREFUSED",
    "EXITPOLICY",
    "DESTROY",
    "DONE",
    "TIMEOUT",
    "NOROUTE",
    "HIBERNATING",
    "INTERNAL",
    "RESOURCELIMIT",
    "CONNRESET",
    "TORPROTOCOL",
    "NOTDIRECTORY",
];

/// A client's request for a stream, and how far it is.
#[derive(Clone)]
pub struct StreamChange {
    /// A number that no other stream of this client has.
    pub id: u64,
    /// As the application wrote it, so it may hold any character, or else what that was mapped to.
    pub host: Arc<str>,
    /// The port that was asked for.
    pub port: u16,
    /// Whether it is a name lookup, and not a connection.
    pub is_lookup: bool,
    /// The circuit that carries it, from when its request is sent.
    pub circuit: Option<u64>,
    /// How far it is now.
    pub status: StreamStatus,
    /// Who asked for it.
    pub origin: Arc<StreamOrigin>,
    /// How many new identities had been taken when it was asked for.
    pub identity: u64,
}

/// How far a stream is.
#[derive(Clone, Copy, PartialEq)]
pub enum StreamStatus {
    /// The application has asked for it.
    New,
    /// It waits for a controller to give it a circuit.
    Held,
    /// An address mapping has replaced its host.
    Mapped,
    /// Its request has been sent on a circuit.
    Sent,
    /// The exit has named the address that is now its host.
    Resolved,
    /// It has left its circuit for this reason, and may get another.
    Detached(StreamEnd),
    /// The other end has granted it.
    Succeeded,
    /// It could not be opened, for this reason.
    Failed(StreamEnd),
    /// It is over.
    Closed(StreamEnd),
}

/// Why a stream ended, or left its circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamEnd {
    /// It was our doing, and this is the nearest of the reasons of an END message.
    Local(EndReason),
    /// The exit or the service gave this reason.
    Remote(EndReason),
    /// It was for an address on an exit's own network.
    PrivateAddress,
}

/// Where a request came from.
#[derive(Clone, Default)]
pub struct StreamOrigin {
    /// How it was made.
    pub protocol: ClientProtocol,
    /// The application's address, if it has one. The port is 0 if that is unknown.
    pub peer: Option<SocketAddr>,
    /// The SOCKS username, or an HTTP tunnel's `Proxy-Authorization`. It may be empty.
    pub username: Zeroizing<Vec<u8>>,
    /// The SOCKS password, or an HTTP tunnel's isolation headers. It may be empty.
    pub password: Zeroizing<Vec<u8>>,
    /// What keeps it apart from the other streams of its listener.
    pub isolation: Isolation,
}

/// How a request was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ClientProtocol {
    /// By a call from the program that we are part of.
    #[default]
    Library,
    /// With SOCKS 4 or 4a.
    Socks4,
    /// With SOCKS 5.
    Socks5,
    /// With HTTP CONNECT.
    HttpConnect,
    /// By a connection that the firewall has redirected.
    Transparent,
    /// With a DNS query.
    Dns,
    /// By a controller.
    Control,
}

/// The differences that keep a listener's streams apart
/// (<https://spec.torproject.org/path-spec/stream-isolation.html>).
#[derive(Clone, Copy, Debug, Default)]
pub struct Isolation {
    /// Listeners with different groups never share circuits.
    pub group: u64,
    /// The application's IP address.
    pub client_address: bool,
    /// The SOCKS credentials, or an HTTP tunnel's isolation headers.
    pub credentials: bool,
    /// The [`ClientProtocol`].
    pub protocol: bool,
    /// The destination's port.
    pub port: bool,
    /// The destination's host.
    pub host: bool,
    /// Lets a circuit isolated by credentials take new streams for as long as it is in use.
    pub keep_alive: bool,
}

/// A host has been given another to stand for it, or a controller's lookup has ended.
#[derive(Clone)]
pub struct AddressMapped {
    /// The host that is asked for. It may hold any character.
    pub from: String,
    /// What stands for it, or `None` if the lookup failed.
    pub to: Option<String>,
    /// The stream of the lookup. A lasting mapping has none.
    pub lookup: Option<u64>,
}

/// Something that an application did, and that its user may not have meant.
#[derive(Clone)]
pub enum RequestWarning {
    /// It gave SOCKS this IP address and port, and so may have looked the name up outside Tor.
    AddressGiven(ClientProtocol, SocketAddr),
    /// It asked for a port whose protocol is commonly unencrypted.
    PlaintextPort {
        /// That port.
        port: u16,
        /// Whether the request was refused for it.
        is_refused: bool,
    },
    /// It asked for this malformed or special host, which may hold any character.
    BadHost(Arc<str>),
    /// It opened with these bytes, which are not SOCKS.
    UnknownProtocol(Vec<u8>),
}

impl StreamEnd {
    /// It was closed in the ordinary way.
    pub const DONE: Self = Self::Local(EndReason::DONE);
    /// Its circuit has gone.
    pub const DESTROYED: Self = Self::Local(EndReason(5));
    const INTERNAL: Self = Self::Local(EndReason(10));
    const BAD_REQUEST: Self = Self::Local(EndReason(13));

    /// The reason's name in the control protocol.
    pub fn name(self) -> &'static str {
        let (Self::Local(EndReason(number)) | Self::Remote(EndReason(number))) = self else {
            return "PRIVATE_ADDR";
        };
        let index = usize::from(number).checked_sub(1);
        index.and_then(|index| END_REASONS.get(index).copied()).unwrap_or("MISC")
    }
}

impl From<&Failure> for StreamEnd {
    fn from(failure: &Failure) -> Self {
        match failure {
            Failure::Network(Error::Ended(reason)) => Self::Remote(*reason),
            Failure::Network(Error::Destroyed | Error::Closed | Error::Link(_)) => Self::DESTROYED,
            Failure::BadName | Failure::BadOnionAddress | Failure::SpecialName => Self::BAD_REQUEST,
            Failure::Mapping(_) => Self::INTERNAL,
            Failure::PrivateAddress => Self::PrivateAddress,
            _ => Self::Local(failure.end_reason()),
        }
    }
}
