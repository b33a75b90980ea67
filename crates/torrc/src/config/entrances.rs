//! The options that let in applications that speak no SOCKS, and map their addresses.

use tearless_onion::config::stream_rules::{Mapping, StreamRules};

use super::socks::{self, ClientPort, PortKind};
use crate::report::Report;
use crate::settings::Settings;
use crate::table::Options;
use crate::table::obeyed::entrances::EntranceOptions;

/// What they say together.
#[derive(Clone, Debug, PartialEq)]
pub struct EntranceSettings {
    /// Each `HTTPTunnelPort`, `TransPort` and `DNSPort`.
    pub ports: Vec<ClientPort>,
    rules: StreamRules,
}

impl EntranceSettings {
    pub(super) fn read(settings: &Settings, general: &Options, report: &mut Report) -> Self {
        let options = EntranceOptions::read(settings.all(), report);
        let kinds = [PortKind::HttpTunnel, PortKind::Transparent, PortKind::Dns];
        let ports = kinds.map(|kind| socks::read(kind, settings, general, report)).concat();
        let lines = settings.lines("MapAddress");
        let suffixes = if options.automap { options.automap_suffixes } else { Vec::new() };
        let rules = StreamRules {
            mappings: lines.filter_map(|line| report.parse(line, mapping)).collect(),
            automap_suffixes: suffixes.into(),
            virtual_ipv4: options.virtual_ipv4,
            virtual_ipv6: options.virtual_ipv6,
            rejected_ports: options.rejected_ports.into(),
            warned_ports: options.warned_ports.into(),
            leave_unattached: options.leave_unattached,
        };
        Self { ports, rules }
    }

    /// Gives them to the library.
    pub(crate) fn apply(&self, tor: &mut tearless_onion::Config) {
        tor.stream_rules = self.rules.clone();
    }
}

/// tor skips a line that it cannot use, but streams would then go to the host that it was to replace.
fn mapping(text: &str) -> Result<Mapping, String> {
    match text.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        [from, to] => Mapping::new(from, to).map_err(|error| error.to_string()),
        _ => Err("give two hosts: the one that is asked for, and the one that replaces it".into()),
    }
}

#[cfg(test)]
mod tests {
    use tearless_onion::config::stream_rules::VirtualNetwork;

    use super::*;
    use crate::tests::{accepted, load};

    #[test]
    fn a_gateways_lines_become_its_ports_and_rules() {
        let config = accepted(
            "VirtualAddrNetwork 10.66.0.0/255.255.0.0\nVirtualAddrNetworkIPv6 fd00::/8\n\
             AutomapHostsOnResolve 1\nAutomapHostsSuffixes .onion., .\n\
             TransPort 9040 IsolateSOCKSAuth IsolateDestAddr\nDnsPort 9040 NoIPv6Traffic\n\
             HTTPTunnelPort 0\nMapAddress *.a.example b.example\nWarnPlaintextPorts 23,109",
        );
        let kinds: Vec<_> = config.client_ports().map(|port| port.kind).collect();
        assert_eq!(kinds, [PortKind::Socks, PortKind::Transparent, PortKind::Dns]);
        assert!(config.entrances.ports[0].listener(0).isolation.host);
        let rules = config.tor_config().stream_rules;
        assert_eq!(Some(rules.virtual_ipv4), VirtualNetwork::new([10, 66, 0, 0].into(), 16));
        assert_eq!(rules.automap_suffixes[..], [".onion", "."]);
        assert_eq!(rules.mappings[0].source(), "*.a.example");
        assert_eq!(rules.warned_ports[..], [23, 109]);
        assert!(accepted("").tor_config().stream_rules.automap_suffixes.is_empty());
    }

    #[test]
    fn a_line_that_cannot_be_obeyed_is_refused_with_the_reason() {
        let not_anonymous = "SocksPort 0\nDNSPort 53\nHiddenServiceSingleHopMode 1\nHiddenServiceNonAnonymousMode 1";
        for (torrc, reason) in [
            ("TransProxyType TPROXY", "redirect rule"),
            ("DNSPort unix:/run/dns", "Unix socket"),
            ("DNSPort 53 NoDNSRequest", "nothing to answer"),
            ("TransPort 1\nTransPort 0", "another line turns it on"),
            ("VirtualAddrNetworkIPv4 10.0.0.0/17", "too small"),
            ("VirtualAddrNetworkIPv4 [fc00::]/7", "not an IPv4 network"),
            ("MapAddress a.example", "two hosts"),
            ("MapAddress a.example a.example.relay.exit", "ExitNodes"),
            (not_anonymous, "cannot be a client"),
        ] {
            let errors = load(torrc).1.errors().concat();
            assert!(errors.contains(reason), "{torrc}: {errors}");
        }
    }
}
