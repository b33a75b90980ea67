//! What is done with a request before it gets a circuit. These are tor's `MapAddress`,
//! `AutomapHostsOnResolve` and the options beside them, as its manual page describes them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use crate::destination::{canonical, is_well_formed};

/// What is done with a request before it gets a circuit.
#[derive(Clone, Debug, PartialEq)]
pub struct StreamRules {
    /// Hosts that stand for others. Of two with the same source, the later one counts.
    pub mappings: Arc<[Mapping]>,
    /// A lookup of a name with one of these endings is answered with a virtual address, which then
    /// stands for the name. The ending `.` matches every name.
    pub automap_suffixes: Arc<[String]>,
    /// Where virtual IPv4 addresses come from. One that stands for nothing is refused.
    pub virtual_ipv4: VirtualNetwork,
    /// The same for IPv6.
    pub virtual_ipv6: VirtualNetwork,
    /// Connections through exits to these ports are refused.
    pub rejected_ports: Arc<[u16]>,
    /// Connections through exits to these ports are reported.
    pub warned_ports: Arc<[u16]>,
    /// Whether each request waits until a controller attaches it.
    pub leave_unattached: bool,
}

/// No mappings, and tor's virtual networks.
impl Default for StreamRules {
    fn default() -> Self {
        let ipv4 = Ipv4Addr::new(127, 192, 0, 0).into();
        let ipv6 = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0).into();
        Self {
            mappings: Arc::default(),
            automap_suffixes: Arc::default(),
            virtual_ipv4: VirtualNetwork { address: ipv4, prefix_len: 10 },
            virtual_ipv6: VirtualNetwork { address: ipv6, prefix_len: 10 },
            rejected_ports: Arc::default(),
            warned_ports: Arc::default(),
            leave_unattached: false,
        }
    }
}

impl StreamRules {
    pub(crate) fn is_virtual(&self, address: IpAddr) -> bool {
        self.virtual_ipv4.contains(address) || self.virtual_ipv6.contains(address)
    }

    /// `name` is in lower case.
    pub(crate) fn automaps(&self, name: &str) -> bool {
        let matches = |suffix: &String| name.ends_with(&suffix.to_ascii_lowercase());
        self.automap_suffixes.iter().any(|suffix| suffix == "." || matches(suffix))
    }
}

/// One host that stands for another.
#[derive(Clone, PartialEq)]
pub struct Mapping {
    pub(crate) from: String,
    pub(crate) to: String,
    /// Whether the subdomains of `from` are mapped too.
    pub(crate) covers_subdomains: bool,
    /// Whether their leading labels are put in front of `to`.
    pub(crate) keeps_subdomain: bool,
}

/// Why two hosts make no [`Mapping`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct MappingError(&'static str);

impl Mapping {
    /// Sends requests for `from` to `to` instead. Each is a name or an IP address.
    ///
    /// If `from` starts with `*.`, it covers that domain and its subdomains. If `to` does too, a
    /// subdomain's leading labels are kept.
    pub fn new(from: &str, to: &str) -> Result<Self, MappingError> {
        let split = |host: &str| match host.strip_prefix("*.") {
            Some(domain) => (canonical(domain), true),
            None => (canonical(host), false),
        };
        let (from, covers_subdomains) = split(from);
        let (to, keeps_subdomain) = split(to);
        let ends_in = |host: &str, label: &str| host.rsplit('.').next() == Some(label);
        let fault = if !is_well_formed(&from) || !is_well_formed(&to) {
            "each side must be a host name or an IP address, with or without *. in front"
        } else if keeps_subdomain && !covers_subdomains {
            "the target can start with *. only if the source does"
        } else if ends_in(&to, "exit") {
            "a mapping cannot choose an exit; use ExitNodes"
        } else if keeps_subdomain && from == "onion" && !ends_in(&to, "onion") {
            "this would show every onion address to an exit"
        } else {
            return Ok(Self { from, to, covers_subdomains, keeps_subdomain });
        };
        Err(MappingError(fault))
    }

    /// The host that is asked for, as [`Self::new`] takes it.
    pub fn source(&self) -> String {
        format!("{}{}", if self.covers_subdomains { "*." } else { "" }, self.from)
    }

    /// The host that stands for it.
    pub fn target(&self) -> String {
        format!("{}{}", if self.keeps_subdomain { "*." } else { "" }, self.to)
    }
}

/// Shows nothing, since both sides are destinations.
impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mapping").finish_non_exhaustive()
    }
}

/// A range of IP addresses that stand only for names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtualNetwork {
    address: IpAddr,
    prefix_len: u8,
}

impl VirtualNetwork {
    /// The network of `address`. As in tor it must be at least a /16, or a /104 of IPv6.
    pub fn new(address: IpAddr, prefix_len: u8) -> Option<Self> {
        let longest = if address.is_ipv4() { 16 } else { 104 };
        (prefix_len <= longest).then_some(Self { address, prefix_len })
    }

    pub(crate) fn contains(self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        address.is_ipv4() == self.address.is_ipv4() && self.with_host_part(bits(address)) == address
    }

    /// The address in this network that ends as `host` does.
    pub(crate) fn with_host_part(self, host: u128) -> IpAddr {
        let width = if self.address.is_ipv4() { u128::from(u32::MAX) } else { u128::MAX };
        let host_mask = width >> self.prefix_len;
        let whole = (bits(self.address) & !host_mask) | (host & host_mask);
        match self.address {
            IpAddr::V4(_) => Ipv4Addr::from_bits(whole as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(whole).into(),
        }
    }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
