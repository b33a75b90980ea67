//! The flags of a port on which applications make requests, as tor's manual page gives them under
//! `SocksPort`.

use std::net::IpAddr;

use tearless_channel::Failure;
use tearless_channel::events::Isolation;
use tearless_proto::relay::IpPreference;

use crate::destination::Destination;

/// The flags of one `SocksPort`, `HTTPTunnelPort`, `TransPort` or `DNSPort`.
#[derive(Clone, Copy, Debug)]
pub struct Listener {
    /// What keeps its streams apart.
    pub isolation: Isolation,
    /// Whether SOCKS replies use tor's codes for onion services.
    pub extended_errors: bool,
    /// Whether onion addresses are allowed.
    pub onions: bool,
    /// Whether other host names are allowed.
    pub names: bool,
    /// Which kinds of IP address are allowed, if any.
    pub addresses: Option<IpPreference>,
    /// Whether a SOCKS 5 lookup that gets a virtual address gets one of IPv6.
    pub prefer_ipv6_automap: bool,
}

/// The flags of a line that gives none.
impl Default for Listener {
    fn default() -> Self {
        Self {
            isolation: Isolation { client_address: true, credentials: true, ..Default::default() },
            extended_errors: false,
            onions: true,
            names: true,
            addresses: Some(IpPreference::Ipv4First),
            prefer_ipv6_automap: true,
        }
    }
}

impl Listener {
    /// Refuses a destination that the flags rule out, or else says which addresses will do for it.
    pub(crate) fn admit(&self, destination: &Destination) -> Result<IpPreference, Failure> {
        let why = match (destination, self.addresses) {
            (Destination::Onion(_), _) if self.onions => return Ok(IpPreference::default()),
            (Destination::Onion(_), _) => "this port does not allow onion addresses",
            (_, None) => "this port is for onion addresses",
            (Destination::Name(_), _) if !self.names => "this port does not allow host names",
            (Destination::Address(address), Some(allowed)) if rank(allowed, *address).is_none() => {
                "this port forbids that kind of address"
            }
            (_, Some(allowed)) => return Ok(allowed),
        };
        Err(Failure::Forbidden(why))
    }

    /// The same flags for a request whose answer can hold only one kind of address, which is
    /// [`IpPreference::Ipv4Only`] or [`IpPreference::Ipv6Only`]. `None` if they forbid that kind.
    pub(crate) fn narrowed_to(&self, only: IpPreference) -> Option<Self> {
        use IpPreference::{Ipv4Only, Ipv6Only};
        let is_forbidden =
            matches!(self.addresses, Some(other @ (Ipv4Only | Ipv6Only)) if other != only);
        (!is_forbidden).then(|| Self {
            addresses: self.addresses.map(|_| only),
            prefer_ipv6_automap: only == Ipv6Only,
            ..*self
        })
    }
}

/// 0 for the preferred kind of address, 1 for the other, and `None` for a forbidden one.
pub(crate) fn rank(preference: IpPreference, address: IpAddr) -> Option<u8> {
    use IpPreference::*;
    match (preference, address.is_ipv4()) {
        (Ipv4Only | Ipv4First, true) | (Ipv6Only | Ipv6First, false) => Some(0),
        (Ipv4First | Ipv6First, _) => Some(1),
        (Ipv4Only | Ipv6Only, _) => None,
    }
}
