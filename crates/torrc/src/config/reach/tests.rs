//! Proxies, firewalls and transports, from the torrc to the library.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_onion::config::reach::{Login, Proxy, ProxyProtocol, Secret, SocksVersion};

use super::*;
use crate::tests::{accepted, load};

fn reach(torrc: &str) -> Reach {
    accepted(torrc).tor_config().reach
}

#[test]
fn each_proxy_has_tors_default_port_and_its_own_login() {
    let logins = "Socks5ProxyUsername me\nSocks5ProxyPassword hunter2\nHTTPSProxyAuthenticator a:b";
    let login = Login { username: Secret::new("me"), password: Secret::new("hunter2") };
    for (line, address, protocol) in [
        ("Socks4Proxy LocalHost", "127.0.0.1:1080", ProxyProtocol::Socks4),
        ("Socks5Proxy [::1]:9", "[::1]:9", ProxyProtocol::Socks5(Some(login))),
        ("HTTPSProxy 192.0.2.1", "192.0.2.1:443", ProxyProtocol::Connect(Some(Secret::new("a:b")))),
        ("TCPProxy haproxy 192.0.2.1:8", "192.0.2.1:8", ProxyProtocol::Haproxy),
    ] {
        let torrc = format!("{line}\n{logins}");
        assert_eq!(
            reach(&torrc).proxy,
            Some(Proxy { address: address.parse().unwrap(), protocol })
        );
        assert!(!format!("{:?}", accepted(&torrc).reach).contains("104, 117, 110"));
    }
    assert_eq!(reach(logins).proxy, None);
}

#[test]
fn mistakes_are_refused_without_repeating_a_login() {
    let long = format!("Socks5ProxyUsername me\nSocks5ProxyPassword {}", "hunter2".repeat(40));
    for (torrc, cause) in [
        ("Socks5Proxy proxy.invalid:1080", "asking a resolver would bypass the proxy"),
        ("Socks5Proxy socks5://me:hunter2@192.0.2.1:1", "only the host and the port"),
        ("Socks5Proxy 192.0.2.1:0", "not a port"),
        ("Socks5Proxy 192.0.2.1\nHTTPSProxy 192.0.2.1", "there can be one proxy"),
        ("Socks5ProxyPassword hunter2", "set both"),
        (&long[..], "over 255 bytes"),
        ("TCPProxy 192.0.2.1:1", "write haproxy"),
        ("TCPProxy haproxy 192.0.2.1", "has no port"),
        ("Socks4Proxy 192.0.2.1\nClientTransportPlugin a socks5 127.0.0.1:1", "bypass your proxy"),
        ("ClientTransportPlugin a exec", "too few words"),
        ("ClientTransportPlugin a-b exec /p", "not a transport's name"),
        ("ClientTransportPlugin a,b socks5 127.0.0.1:1", "one transport"),
        ("ReachableAddresses 443", "is not *, private or an address"),
        ("ReachableAddresses *:443-80", "not a port, or a range"),
        ("ReachableAddresses allow *:443", "not accept or reject"),
        ("ORPort 127.0.0.1:1\nSocks5Proxy 192.0.2.1", "a relay must be free"),
        ("ORPort 127.0.0.1:1\nFascistFirewall 1", "a relay must be free"),
    ] {
        let errors = load(torrc).1.errors().concat();
        assert!(errors.contains(cause) && !errors.contains("hunter2"), "{torrc}: {errors}");
    }
}

#[test]
fn a_name_is_found_among_the_hosts_but_not_in_a_comment() {
    let hosts = "::2 gate\n192.0.2.1\tother Gate # old\n#192.0.2.9 gone\nnonsense gone";
    assert_eq!(proxy::look_up("gate", hosts), "192.0.2.1".parse().ok());
    assert_eq!(["old", "gone", ""].map(|name| proxy::look_up(name, hosts)), [None; 3]);
}

#[test]
fn the_most_particular_option_says_which_addresses_are_reachable() {
    let rules = |torrc: &str| {
        let show = |AddressRule { accept, network, ports }| format!("{accept} {network} {ports:?}");
        reach(torrc).reachable.map(|rules| Vec::from_iter(rules.into_iter().map(show)).join(", "))
    };
    let only = |port| Some(format!("true 0.0.0.0/0 {port}..={port}, true ::/0 {port}..={port}"));
    assert_eq!(rules("FirewallPorts 80"), None);
    assert_eq!(rules("FascistFirewall 1"), only(443));
    assert_eq!(rules("FascistFirewall 1\nFirewallPorts 80"), only(80));
    assert_eq!(rules("FascistFirewall 1\nReachableAddresses *:22"), only(22));
    assert_eq!(rules("ReachableORAddresses *:25\nReachableAddresses *:22"), only(25));
    assert_eq!(
        rules("ReachableAddresses reject 10.0.0.0/8:*, [2001:db8::]/32:1-9\nReachableAddresses *4"),
        Some(
            "false 10.0.0.0/8 1..=65535, true 2001:db8::/32 1..=9, true 0.0.0.0/0 1..=65535".into()
        )
    );
}

#[test]
fn no_exec_leaves_out_the_transports_that_are_programs() {
    let lines = "ClientTransportPlugin a,b exec ./p -x y\nClientTransportPlugin c socks4 [::1]:2";
    let managed = TransportPlugin::Managed {
        names: vec!["a".into(), "b".into()],
        program: "./p".into(),
        arguments: vec!["-x".into(), "y".into()],
    };
    let address = "[::1]:2".parse().unwrap();
    let unmanaged =
        TransportPlugin::Unmanaged { name: "c".into(), version: SocksVersion::Four, address };
    assert_eq!(reach(lines).transports, [managed, unmanaged.clone()]);
    assert_eq!(reach(&format!("{lines}\nNoExec 1")).transports, [unmanaged]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_rule_that_is_read_matches_something(
        text in r"(accept6? |reject )?(\*|\[::1\]|1\.2\.3\.4|é)(/8)?(:[0-9*-]{0,6})?",
    ) {
        if let Ok(rules) = address_rule(&text) {
            prop_assert!(!rules.is_empty() && rules.iter().all(|rule| !rule.ports.is_empty()));
        }
    }

    #[test]
    fn a_transport_that_is_read_suits_the_library(text in "[a1_,é]{0,4} (exec|socks5) [a/ ]{0,4}") {
        let mut reach = Reach::default();
        reach.transports.extend(transports::parse(&text).ok());
        prop_assert!(reach.is_well_formed());
    }
}
