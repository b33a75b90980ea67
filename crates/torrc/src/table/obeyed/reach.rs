//! The rows of the options that say how a first hop may be dialled.

use crate::row::Kind;
use crate::table::types::*;

/// One value of text, which a module under `config` parses.
enum Phrase {}

impl ValueType for Phrase {
    type Value = ();
    const KIND: Kind = Kind::Text;

    fn parse(_: &str) -> Result<(), String> {
        Ok(())
    }
}

table! {
    /// Those that take one value.
    struct ReachOptions for Daemon {
        /// See [Bridges, proxies and firewalls](../guide/bridges.md). There can be one proxy. `HOST` is
        /// an IP address, `localhost` or a name in `/etc/hosts`. A relay takes no proxy or firewall.
        "Proxies and firewalls" {
            /// Dials every relay through this SOCKS4 proxy, at its IPv4 address.
            Socks4Proxy: Phrase, syntax("HOST[:PORT]");
            /// Dials every relay through this SOCKS5 proxy. The port is 1080 unless it is given.
            Socks5Proxy: Phrase, syntax("HOST[:PORT]");
            /// The user name for that proxy, of at most 255 bytes.
            Socks5ProxyUsername: Phrase;
            /// Its password, of at most 255 bytes.
            Socks5ProxyPassword: Phrase;
            /// Dials every relay through this HTTP proxy, with CONNECT. The port is 443 unless it is
            /// given. As in tor, the connection to the proxy itself has no TLS.
            HTTPSProxy: Phrase, syntax("HOST[:PORT]");
            /// The login for that proxy, of at most 511 bytes.
            HTTPSProxyAuthenticator: Phrase, syntax("USER:PASSWORD");
            /// Dials every relay through a proxy that takes HAProxy's PROXY header, version 1.
            TCPProxy: Phrase, syntax("haproxy HOST:PORT");
            /// The addresses at which guards, bridges and directories may be dialled, also through a
            /// proxy. The first rule that matches decides, and no match rejects.
            ReachableAddresses: Lines, syntax("[accept|reject] ADDR[/MASK]|*[:PORT[-PORT]], ..."),
                default_meaning("all");
            /// Overrides `ReachableAddresses`.
            ReachableORAddresses: Lines;
            /// Without either of the two options above, allows only `FirewallPorts`.
            FascistFirewall: Flag = "0" => fascist_firewall;
            /// The ports that `FascistFirewall` allows.
            FirewallPorts: Ports => firewall_ports, default_meaning("443");
            /// With 1, a relay's IPv6 address is tried first, whatever `ClientUseIPv6` says.
            ClientPreferIPv6ORPort: AutoFlag = "auto" => prefer_ipv6;
            /// Provides pluggable transports. A program runs only while a bridge in use needs it, and
            /// is started again if it dies. `PATH` is not searched for it.
            ClientTransportPlugin: Lines,
                syntax("NAME[,NAME]... exec FILE [ARG]...|NAME socks4|socks5 HOST:PORT");
            /// Overrides `OutboundBindAddress` for those programs, which may or may not heed either.
            OutboundBindAddressPT: Lines, syntax("IP");
            /// Starts no other program, so transports with `exec` are left out.
            NoExec: Flag = "0" => no_exec, needs_restart();
        }
    }
}
