//! Decides whether a first hop may be dialled, and by which route. Every dial of a client or a
//! service takes its route from here, so this is where proxies, bridges and firewalls are enforced.

use std::net::SocketAddr;
use std::path::PathBuf;

use tearless_dir::AddressFamilies;
use tearless_host::OutboundAddresses;
use tearless_proto::link::PaddingLevel;

use super::reach::{
    BridgeRoute, BridgeTransport, Proxy, ProxyProtocol, Reach, Secret, SocksVersion,
    TransportPlugin,
};
use super::transports::Launch;

/// All the settings that bear on dialling a first hop.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DialRules {
    /// The families in which relays may be dialled. As in tor, they do not bind a bridge or a proxy,
    /// whose address the user has chosen.
    pub families: AddressFamilies,
    /// The proxy, the firewall and the transports.
    pub reach: Reach,
    /// If bridges are in use, the only first hops that may be dialled.
    pub bridges: Option<Vec<BridgeRoute>>,
    /// How new links are padded.
    pub padding: PaddingLevel,
    /// Where the programs of transports keep their files.
    pub transport_state: PathBuf,
}

/// Where a first hop is said to be.
#[derive(Clone, PartialEq)]
pub(super) enum Place {
    Relay(Vec<SocketAddr>),
    Bridge(BridgeRoute),
}

/// One way to a first hop.
#[derive(Clone, PartialEq)]
pub(super) struct Route {
    pub(super) address: SocketAddr,
    pub(super) via: Via,
}

#[derive(Clone, PartialEq)]
pub(super) enum Via {
    /// A connection of our own, from this address.
    Direct(OutboundAddresses),
    /// The proxy, which is dialled from this address.
    Proxy(Proxy, OutboundAddresses),
    Transport(BridgeTransport, Provider),
}

/// What provides a transport.
#[derive(Clone, PartialEq)]
pub(super) enum Provider {
    Managed(Launch),
    Unmanaged(SocksVersion, SocketAddr),
    /// The text says why nothing does, in words that can follow the transport's name.
    Nothing(&'static str),
}

/// Why there is no route to a first hop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RuledOut {
    /// Bridges are in use and it is not one of them, or it is a bridge that is no longer in use.
    NotInUse,
    NoAddress,
}

impl DialRules {
    /// Whether a relay may be dialled at `address`, were no bridges in use.
    pub fn allows_relay(&self, address: SocketAddr) -> bool {
        let AddressFamilies { ipv4, ipv6 } = self.families;
        let is_in_family = if address.ip().to_canonical().is_ipv4() { ipv4 } else { ipv6 };
        is_in_family && self.reach.is_reachable(address) && self.can_carry(address)
    }

    /// Whether `bridge` may be dialled, were it in use.
    pub fn allows_bridge(&self, bridge: &BridgeRoute) -> bool {
        self.reach.is_reachable(bridge.address)
            && (bridge.transport.is_some() || self.can_carry(bridge.address))
    }

    /// Whether a relay with these `addresses` may be a first hop.
    pub fn may_dial(&self, addresses: &[SocketAddr]) -> bool {
        self.bridges.is_none() && addresses.iter().any(|&address| self.allows_relay(address))
    }

    /// Whether links are connections of our own to the relays that the directory lists.
    pub(super) fn are_direct(&self) -> bool {
        self.reach.proxy.is_none() && self.bridges.is_none()
    }

    fn can_carry(&self, address: SocketAddr) -> bool {
        let outbound = self.reach.outbound;
        match &self.reach.proxy {
            _ if address.is_ipv4() => true,
            Some(proxy) => proxy.protocol != ProxyProtocol::Socks4,
            // Unlike tor, we try a relay's IPv6 address when its IPv4 one fails. If only IPv4 is bound,
            // as to a VPN, that would show it another address of ours just when the VPN is down.
            None => !self.families.ipv4 || outbound.ipv4.is_none() || outbound.ipv6.is_some(),
        }
    }

    /// The routes to `place`, best first. There is at least one.
    pub(super) fn routes(&self, place: &Place) -> Result<Vec<Route>, RuledOut> {
        let routes = match (place, &self.bridges) {
            (Place::Relay(addresses), None) => {
                let mut addresses = addresses.clone();
                addresses.retain(|&address| self.allows_relay(address));
                addresses.sort_by_key(|address| address.is_ipv6() != self.reach.prefer_ipv6);
                Vec::from_iter(addresses.into_iter().map(|address| self.plain_route(address)))
            }
            (Place::Bridge(bridge), Some(in_use)) if in_use.contains(bridge) => {
                Vec::from_iter(self.allows_bridge(bridge).then(|| self.bridge_route(bridge)))
            }
            _ => return Err(RuledOut::NotInUse),
        };
        if routes.is_empty() { Err(RuledOut::NoAddress) } else { Ok(routes) }
    }

    fn plain_route(&self, address: SocketAddr) -> Route {
        let outbound = self.reach.outbound;
        let via = match self.reach.proxy.clone() {
            None => Via::Direct(outbound.for_dialling(address)),
            Some(proxy) if proxy.address.ip().is_loopback() => {
                Via::Proxy(proxy, OutboundAddresses::default())
            }
            Some(proxy) => {
                let from = outbound.for_dialling(proxy.address);
                Via::Proxy(proxy, from)
            }
        };
        Route { address, via }
    }

    fn bridge_route(&self, bridge: &BridgeRoute) -> Route {
        let Some(transport) = bridge.transport.clone() else {
            return self.plain_route(bridge.address);
        };
        let provider = self.provider(transport.name());
        Route { address: bridge.address, via: Via::Transport(transport, provider) }
    }

    fn provider(&self, name: &str) -> Provider {
        let proxy = self.reach.proxy.as_ref();
        match self.reach.transports.iter().find(|plugin| provides(plugin, name)) {
            None => Provider::Nothing("has no ClientTransportPlugin line"),
            Some(TransportPlugin::Unmanaged { .. }) if proxy.is_some() => {
                Provider::Nothing("is not run by us, and so cannot be told to use the proxy")
            }
            Some(TransportPlugin::Unmanaged { version, address, .. }) => {
                Provider::Unmanaged(*version, *address)
            }
            Some(TransportPlugin::Managed { program, arguments, .. }) => {
                let proxy = match proxy.map(proxy_uri) {
                    // tor starts the transport without the proxy, which it then bypasses.
                    Some(None) => return Provider::Nothing("cannot be told to use a TCPProxy"),
                    uri => uri.flatten(),
                };
                // As in tor, the lines that are needed share one process if their commands are equal.
                let shares_it = |plugin: &&TransportPlugin| {
                    matches!(plugin, TransportPlugin::Managed { program: other, arguments: others, .. }
                        if other == program && others == arguments)
                        && self.transports_in_use().any(|name| provides(plugin, name))
                };
                let mut names = Vec::new();
                for plugin in self.reach.transports.iter().filter(shares_it) {
                    for name in plugin.names() {
                        if !names.contains(name) {
                            names.push(name.clone());
                        }
                    }
                }
                Provider::Managed(Launch {
                    program: program.clone(),
                    arguments: arguments.clone(),
                    names,
                    state_directory: self.transport_state.clone(),
                    proxy,
                    outbound: self.reach.transport_outbound,
                })
            }
        }
    }

    fn transports_in_use(&self) -> impl Iterator<Item = &str> {
        let usable = self.bridges.iter().flatten().filter(|bridge| self.allows_bridge(bridge));
        usable.filter_map(|bridge| Some(bridge.transport.as_ref()?.name()))
    }

    /// Whether some bridge needs the program that `launch` has started, just as it was started.
    pub(super) fn needs(&self, launch: &Launch) -> bool {
        self.transports_in_use()
            .any(|name| matches!(self.provider(name), Provider::Managed(it) if it == *launch))
    }
}

fn provides(plugin: &TransportPlugin, name: &str) -> bool {
    plugin.names().iter().any(|provided| provided == name)
}

/// The value of `TOR_PT_PROXY`, if there is a scheme for `proxy`.
fn proxy_uri(proxy: &Proxy) -> Option<Secret> {
    let (scheme, login): (_, Vec<&[u8]>) = match &proxy.protocol {
        ProxyProtocol::Haproxy => return None,
        ProxyProtocol::Socks4 => ("socks4a", Vec::new()),
        ProxyProtocol::Socks5(login) => {
            let fields = login.iter().flat_map(|login| [&login.username, &login.password]);
            ("socks5", fields.map(Secret::expose).collect())
        }
        ProxyProtocol::Connect(login) => {
            let fields = login.iter().flat_map(|it| it.expose().splitn(2, |&byte| byte == b':'));
            ("http", fields.collect())
        }
    };
    // It never grows, and so leaves no copy behind.
    let mut uri = Vec::with_capacity(100 + login.iter().map(|it| 3 * it.len()).sum::<usize>());
    uri.extend_from_slice(format!("{scheme}://").as_bytes());
    for (index, field) in login.iter().enumerate() {
        // Unescaped, a `/` or a `#` in a password would make the transport dial another host.
        for &byte in *field {
            if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
                uri.push(byte);
            } else {
                uri.extend_from_slice(format!("%{byte:02X}").as_bytes());
            }
        }
        uri.push(if index + 1 == login.len() { b'@' } else { b':' });
    }
    uri.extend_from_slice(proxy.address.to_string().as_bytes());
    Some(Secret::new(uri))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::reach::{AddressRule, Login};

    const V4: &str = "192.0.2.1:443";
    const V6: &str = "[2001:db8::1]:443";

    fn at(address: &str) -> SocketAddr {
        address.parse().unwrap()
    }

    fn dialled(rules: &DialRules) -> Vec<String> {
        let routes = rules.routes(&Place::Relay(vec![at(V4), at(V6)])).unwrap_or_default();
        routes.iter().map(|route| route.address.to_string()).collect()
    }

    fn bridge(transport: &str) -> BridgeRoute {
        let transport = Some(BridgeTransport::new(transport, []).unwrap());
        BridgeRoute { address: at(V4), identity: None, transport }
    }

    fn managed(names: &[&str], program: &str) -> TransportPlugin {
        let names = names.iter().map(|name| name.to_string()).collect();
        TransportPlugin::Managed { names, program: program.into(), arguments: Vec::new() }
    }

    fn proxy(protocol: ProxyProtocol) -> Option<Proxy> {
        Some(Proxy { address: at("198.51.100.1:1080"), protocol })
    }

    #[test]
    fn a_relay_is_dialled_at_the_addresses_that_every_rule_allows_in_the_preferred_order() {
        let mut rules = DialRules::default();
        assert_eq!(dialled(&rules), [V4, V6]);
        rules.reach.prefer_ipv6 = true;
        assert_eq!(dialled(&rules), [V6, V4]);
        rules.reach.outbound.ipv4 = "192.0.2.9".parse().ok();
        assert_eq!(dialled(&rules), [V4], "IPv6 would escape the bound address");
        rules.reach.proxy = proxy(ProxyProtocol::Socks5(None));
        assert_eq!(dialled(&rules), [V6, V4]);
        rules.reach.proxy = proxy(ProxyProtocol::Socks4);
        assert_eq!(dialled(&rules), [V4]);
        rules.reach.proxy = None;
        rules.families.ipv4 = false;
        assert_eq!(dialled(&rules), [V6]);
    }

    #[test]
    fn a_mapped_address_does_not_get_past_the_rules_for_ipv4() {
        let mut rules = DialRules::default();
        let network = "::/0".parse().unwrap();
        rules.reach.reachable = Some(vec![AddressRule { accept: true, network, ports: 1..=443 }]);
        assert!(rules.allows_relay(at(V6)) && !rules.allows_relay(at("[2001:db8::1]:444")));
        assert!(!rules.allows_relay(at("[::ffff:192.0.2.1]:443")));
    }

    #[test]
    fn with_bridges_nothing_else_has_a_route_and_without_them_no_bridge_has() {
        let mut rules = DialRules::default();
        let refusal = |rules: &DialRules, place| rules.routes(&place).err();
        assert_eq!(refusal(&rules, Place::Bridge(bridge("a"))), Some(RuledOut::NotInUse));
        rules.bridges = Some(vec![bridge("a")]);
        assert_eq!(refusal(&rules, Place::Bridge(bridge("a"))), None);
        let plain = BridgeRoute { transport: None, ..bridge("a") };
        for other in [Place::Relay(vec![at(V4)]), Place::Bridge(plain)] {
            assert_eq!(refusal(&rules, other), Some(RuledOut::NotInUse));
        }
        rules.reach.reachable = Some(Vec::new());
        assert_eq!(refusal(&rules, Place::Bridge(bridge("a"))), Some(RuledOut::NoAddress));
    }

    #[test]
    fn the_needed_lines_of_one_program_share_a_process() {
        let bridges = Some(vec![bridge("a"), bridge("d")]);
        let mut rules = DialRules { bridges, ..DialRules::default() };
        rules.reach.transports =
            vec![managed(&["a", "b"], "/p"), managed(&["c"], "/p"), managed(&["d"], "/p")];
        let Provider::Managed(launch) = rules.provider("a") else { panic!() };
        assert_eq!(launch.names, ["a", "b", "d"]);
        assert!(rules.needs(&launch));
        rules.reach.proxy = proxy(ProxyProtocol::Socks4);
        assert!(!rules.needs(&launch), "it was started without the proxy");
    }

    #[test]
    fn a_transport_that_would_bypass_the_proxy_is_not_used() {
        let mut rules = DialRules::default();
        let version = SocksVersion::Five;
        let unmanaged = TransportPlugin::Unmanaged { name: "b".into(), version, address: at(V4) };
        rules.reach.transports = vec![managed(&["a"], "/p"), unmanaged];
        let is_used = |rules: &DialRules| {
            ["a", "b"].map(|name| !matches!(rules.provider(name), Provider::Nothing(_)))
        };
        assert_eq!(is_used(&rules), [true, true]);
        rules.reach.proxy = proxy(ProxyProtocol::Socks4);
        assert_eq!(is_used(&rules), [true, false]);
        rules.reach.proxy = proxy(ProxyProtocol::Haproxy);
        assert_eq!(is_used(&rules), [false, false]);
    }

    #[test]
    fn a_login_cannot_change_the_host_of_the_proxys_uri() {
        let login = Login { username: Secret::new("me:"), password: Secret::new("a/@b") };
        for (protocol, start) in [
            (ProxyProtocol::Socks4, "socks4a://"),
            (ProxyProtocol::Socks5(Some(login)), "socks5://me%3A:a%2F%40b@"),
            (ProxyProtocol::Connect(Some(Secret::new("me:a:#"))), "http://me:a%3A%23@"),
        ] {
            let uri = proxy_uri(&proxy(protocol).unwrap()).unwrap();
            assert_eq!(uri.expose(), format!("{start}198.51.100.1:1080").as_bytes());
        }
    }
}
