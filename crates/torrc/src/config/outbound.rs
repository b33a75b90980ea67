//! `OutboundBindAddress` and its `OR` and `PT` forms: where links to relays come from.

use std::net::IpAddr;

use tearless_onion::config::OutboundAddresses;

use crate::report::{Report, quote};
use crate::settings::Settings;

/// The addresses for our own links, and those for transports. In each family, the option for either
/// overrides `OutboundBindAddress`.
pub(super) fn read(
    settings: &Settings,
    report: &mut Report,
) -> (OutboundAddresses, OutboundAddresses) {
    let general = read_option("OutboundBindAddress", settings, report);
    let mut overridden_by = |name: &str| {
        let own = read_option(name, settings, report);
        OutboundAddresses { ipv4: own.ipv4.or(general.ipv4), ipv6: own.ipv6.or(general.ipv6) }
    };
    (overridden_by("OutboundBindAddressOR"), overridden_by("OutboundBindAddressPT"))
}

fn read_option(name: &str, settings: &Settings, report: &mut Report) -> OutboundAddresses {
    let mut addresses = OutboundAddresses::default();
    for line in settings.lines(name) {
        // As in tor, the unspecified address is the same as no line.
        let address = report.parse(line, parse_address).filter(|ip| !ip.is_unspecified());
        let is_second = match address {
            Some(IpAddr::V4(ip)) => addresses.ipv4.replace(ip).is_some(),
            Some(IpAddr::V6(ip)) => addresses.ipv6.replace(ip).is_some(),
            None => false,
        };
        if is_second {
            report.refuse(line, "there can be one IPv4 and one IPv6 address; remove a line");
        }
    }
    addresses
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    let parsed = match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse().map(IpAddr::V6),
        None => text.parse(),
    };
    parsed.map_err(|_| format!("{} is not an IP address; give one without a port", quote(text)))
}

#[cfg(test)]
mod tests {
    use crate::tests::load;

    #[test]
    fn the_address_for_relays_goes_before_the_general_one_in_its_family() {
        let torrc = "OutboundBindAddress 192.0.2.1\nOutboundBindAddress [2001:db8::1]\n\
            OutboundBindAddressOR 192.0.2.2\nOutboundBindAddressOR ::";
        let reach = load(torrc).0.unwrap().tor_config().reach;
        assert_eq!(reach.transport_outbound.ipv4, "192.0.2.1".parse().ok());
        let outbound = reach.outbound;
        assert_eq!(outbound.ipv4, "192.0.2.2".parse().ok());
        assert_eq!(outbound.ipv6, "2001:db8::1".parse().ok());
    }

    #[test]
    fn a_second_address_of_a_family_and_anything_but_an_address_are_refused() {
        for (value, cause) in [
            ("192.0.2.1\nOutboundBindAddress 192.0.2.1", "one IPv4 and one IPv6"),
            ("192.0.2.1:80", "not an IP address"),
            ("[192.0.2.1]", "not an IP address"),
            ("localhost", "not an IP address"),
        ] {
            let errors = load(format!("OutboundBindAddress {value}")).1.errors();
            assert!(errors.concat().contains(cause), "{value}: {errors:?}");
        }
    }
}
