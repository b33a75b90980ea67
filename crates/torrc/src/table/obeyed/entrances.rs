//! The rows of the options that let in applications that speak no SOCKS, and map their addresses.

use tearless_onion::config::stream_rules::VirtualNetwork;

use crate::report::quote;
use crate::row::Kind;
use crate::table::types::*;
use crate::value;

table! {
    /// Those that take one value.
    struct EntranceOptions for Daemon {
        /// Each port takes the flags of a `SocksPort`, and obeys `SocksPolicy` and `SocksTimeout`.
        /// [The guide](../guide/applications.md) shows how they work together.
        "Other ports and address maps" {
            /// An HTTP proxy for CONNECT requests.
            HTTPTunnelPort: Lines, syntax("[ADDR:]PORT|auto|0 [FLAG]...");
            /// Takes the connections that netfilter redirects to it. It works on Linux only.
            TransPort: Lines, syntax("[ADDR:]PORT|auto|0 [FLAG]...");
            /// Any other value is refused.
            TransProxyType: Redirection = "default" => redirection, syntax("default");
            /// Answers A, AAAA and PTR queries over UDP, by asking exits.
            DNSPort: Lines, syntax("[ADDR:]PORT|auto|0 [FLAG]...");
            /// Answers a lookup with a virtual address, which then stands for the name.
            AutomapHostsOnResolve: Flag = "0" => automap;
            /// The endings of the names that are answered so. `.` matches every name.
            AutomapHostsSuffixes: Suffixes = ".onion,.exit" => automap_suffixes;
            /// Where virtual addresses come from: a /16 or more. A request for one that stands for
            /// nothing is refused.
            VirtualAddrNetworkIPv4: VirtualRange<4> = "127.192.0.0/10" => virtual_ipv4,
                syntax("ADDR/BITS");
            /// The same for IPv6: a /104 or more.
            VirtualAddrNetworkIPv6: VirtualRange<6> = "[FE80::]/10" => virtual_ipv6,
                syntax("[ADDR]/BITS");
            /// Sends requests for one host to another. A malformed line is refused, where tor only
            /// warns, and so is a target that ends in `.exit`.
            MapAddress: Lines, syntax("[*.]HOST [*.]HOST");
            /// Refuses connections through exits to these ports.
            RejectPlaintextPorts: Ports => rejected_ports;
            /// Reports connections through exits to these ports, to controllers and at `info`. Only
            /// an application's first request gets a warning, since a page can cause the later ones.
            WarnPlaintextPorts: Ports = "23,109,110,143" => warned_ports;
            /// Each request waits for a controller's `ATTACHSTREAM`, for up to `SocksTimeout`.
            __LeaveStreamsUnattached: Flag = "0" => leave_unattached;
        }
    }
}

/// The kind of firewall that redirects connections. Only netfilter's NAT is implemented.
pub enum Redirection {}

impl ValueType for Redirection {
    type Value = ();
    const KIND: Kind = Kind::Text;

    fn parse(text: &str) -> Result<(), String> {
        if text.eq_ignore_ascii_case("default") {
            return Ok(());
        }
        let fix = "remove the line, and send connections to the TransPort with a redirect rule";
        Err(format!("{} is not implemented; {fix}", quote(text)))
    }
}

/// The endings of host names.
pub enum Suffixes {}

impl ValueType for Suffixes {
    type Value = Vec<String>;
    const KIND: Kind = Kind::Commas;

    fn parse(text: &str) -> Result<Vec<String>, String> {
        let suffix = |item: &str| {
            if !item.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)) {
                return Err(format!(
                    "{} is not the end of a host name, such as .onion",
                    quote(item)
                ));
            }
            // Names are compared without their final dot.
            Ok(item.strip_suffix('.').filter(|rest| !rest.is_empty()).unwrap_or(item).to_owned())
        };
        value::items(text).map(suffix).collect()
    }
}

/// A network of virtual addresses, of this version of IP.
pub enum VirtualRange<const VERSION: u8> {}

impl<const VERSION: u8> ValueType for VirtualRange<VERSION> {
    type Value = VirtualNetwork;
    const KIND: Kind = Kind::Text;

    fn parse(text: &str) -> Result<VirtualNetwork, String> {
        let (example, least) =
            if VERSION == 4 { ("10.192.0.0/10", 16) } else { ("[fc00::]/7", 104) };
        let network = value::network(text).filter(|it| it.addr().is_ipv4() == (VERSION == 4));
        let malformed =
            || format!("{} is not an IPv{VERSION} network, such as {example}", quote(text));
        let network = network.ok_or_else(malformed)?;
        let too_small = || format!("the network is too small; make it a /{least} or larger");
        VirtualNetwork::new(network.addr(), network.prefix_len()).ok_or_else(too_small)
    }
}
