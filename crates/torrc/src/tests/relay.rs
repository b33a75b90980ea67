//! The options of a relay, and the bandwidth limit.

use std::net::SocketAddr;

use tearless_onion::config::Bandwidth;

use super::{AUTHORITY, accepted, address, load};
use crate::{Relay, Severity};

const KB: u64 = 1 << 10;
const MB: u64 = 1 << 20;

/// `lines`, from line 1 on, for a private network.
pub(super) fn private(lines: &str) -> String {
    format!("{lines}\nTestingTorNetwork 1\n{AUTHORITY}")
}

fn relay(lines: &str) -> Relay {
    accepted(private(lines)).relay.unwrap()
}

fn notes(torrc: &str, severity: Severity) -> String {
    let (_, report) = load(torrc);
    let notes = report.notes().iter().filter(|(level, _)| *level == severity);
    notes.map(|(_, text)| format!("{text}\n")).collect()
}

/// `torrc` has one mistake, which is on `line` and is explained with `cause`.
#[track_caller]
fn assert_refused(torrc: &str, line: usize, cause: &str) {
    let errors = load(torrc).1.errors();
    let matches =
        |error: &String| error.contains(&format!("torrc line {line}: ")) && error.contains(cause);
    assert!(errors.len() == 1 && matches(&errors[0]), "{torrc}\n{errors:#?}");
}

#[test]
fn a_relay_runs_only_with_an_or_port() {
    for torrc in ["", "ORPort 0", "ORPort 127.0.0.1:9001\nClientOnly 1"] {
        let config = accepted(private(torrc));
        assert!(config.relay.is_none(), "{torrc}");
    }
    assert!(accepted(private("ORPort 127.0.0.1:9001")).relay.is_some());
    assert!(notes("Nickname a", Severity::Notice).contains("no effect without a relay"));
    assert_refused("MaxHSDirCacheBytes lots", 1, "not a size");
}

#[test]
fn every_form_of_or_port_is_read() {
    let list = |text: &str| text.split(' ').map(address).collect::<Vec<SocketAddr>>();
    for (lines, listen, advertise) in [
        ("ORPort 127.0.0.1:9001", "127.0.0.1:9001", "127.0.0.1:9001"),
        ("ORPort localhost:auto", "127.0.0.1:0", "127.0.0.1:0"),
        ("ORPort 1 NoAdvertise\nORPort 10.0.0.1:auto", "10.0.0.1:0 0.0.0.0:1", "10.0.0.1:0"),
        ("ORPort 9001\nAddress 10.0.0.1", "0.0.0.0:9001", "10.0.0.1:9001"),
        ("ORPort AUTO\nAddress 10.0.0.1", "0.0.0.0:0", "10.0.0.1:0"),
        ("ORPort 10.0.0.2:9001\nAddress 10.0.0.1", "10.0.0.2:9001", "10.0.0.1:9001"),
        (
            "ORPort 1\nAddress [fd00::1]\nAddress 10.0.0.1",
            "0.0.0.0:1 [::]:1",
            "10.0.0.1:1 [fd00::1]:1",
        ),
        ("ORPort 1 IPv4Only\nAddress fd00::1\nAddress 10.0.0.1", "0.0.0.0:1", "10.0.0.1:1"),
        ("ORPort [::1]:2\nORPort 127.0.0.1:1", "[::1]:2 127.0.0.1:1", "127.0.0.1:1 [::1]:2"),
        ("ORPort 127.0.0.1:1\nORPort 2 ipv6only NoAdvertise", "127.0.0.1:1 [::]:2", "127.0.0.1:1"),
        ("ORPort 10.0.0.1:443 NoListen\nORPort 9090 NoAdvertise", "0.0.0.0:9090", "10.0.0.1:443"),
        ("ORPort 127.0.0.1:1\nORPort 127.0.0.1:2", "127.0.0.1:1 127.0.0.1:2", "127.0.0.1:1"),
    ] {
        let relay = relay(lines);
        assert_eq!((relay.listen, relay.advertise), (list(listen), list(advertise)), "{lines}");
    }
}

#[test]
fn an_or_port_that_cannot_work_is_refused_with_its_fix() {
    for (lines, line, cause) in [
        ("ORPort 9001", 1, "add an Address line with the IPv4"),
        ("ORPort 0.0.0.0:auto", 1, "add an Address line"),
        ("ORPort 127.0.0.1:1\nORPort 2 IPv6Only", 2, "with the IPv6"),
        ("ORPort [::1]:9001", 1, "must advertise an IPv4"),
        ("ORPort 127.0.0.1:1 NoAdvertise", 1, "must advertise an IPv4"),
        ("ORPort 127.0.0.1:1 NoListen", 1, "add one that listens"),
        ("ORPort 127.0.0.1:1 NoListen NoAdvertise", 1, "nothing to do"),
        ("ORPort 127.0.0.1:auto NoListen", 1, "write the port"),
        ("ORPort 127.0.0.1:1 IPv6Only", 1, "contradicts"),
        ("ORPort 1 IPv4Only IPv6Only", 1, "contradicts"),
        ("ORPort 127.0.0.1:1 NoListn", 1, "unknown flag"),
        ("ORPort 127.0.0.1", 1, "port is missing"),
        ("ORPort 65536", 1, "1 to 65535"),
        ("ORPort 127.0.0.1:1\nORPort 1 NoAdvertise", 2, "listens on this address"),
        ("ORPort 127.0.0.1:1\nORPort 0", 2, "turns the relay off"),
        ("ORPort 127.0.0.1:1\nAddress relay.invalid", 2, "not looked up"),
        ("ORPort 127.0.0.1:1\nAddress 10.0.0.1:1", 2, "belongs on the ORPort"),
        ("ORPort 127.0.0.1:1\nAddress 0.0.0.0", 2, "no address to advertise"),
        ("ORPort 1\nAddress 10.0.0.1\nAddress 10.0.0.2", 3, "same family"),
    ] {
        assert_refused(&private(lines), line, cause);
    }
    assert_refused("ORPort 192.168.0.1:9001", 1, "public network cannot reach 192.168.0.1");
}

#[test]
fn what_a_relay_cannot_do_is_refused_with_its_fix() {
    for (line, cause) in [
        ("ExitRelay 1", "never be an exit"),
        ("ReducedExitPolicy 1", "never be an exit"),
        ("IPv6Exit 1", "never be an exit"),
        ("ExitPolicy reject *:25, ACCEPT *:80, reject *:*", "write ExitPolicy reject *:*"),
        ("ExitPolicy accept6 *6:*", "never an exit"),
        ("ExitPolicy reject *:25", "end them with reject *:*"),
        ("ExitPolicy deny *:*", "accept or reject"),
        ("BridgeRelay 1", "never be a bridge"),
        ("ServerTransportPlugin obfs4 exec /usr/bin/obfs4proxy", "never be a bridge"),
        ("BridgeDistribution none", "never be a bridge"),
        ("ExtORPort auto", "not implemented"),
        ("DirPort 9030", "not implemented"),
        ("MyFamily Fern7", "several of your relays"),
        ("FamilyId abc", "several of your relays"),
        ("PublishServerDescriptor 0", "would be listed"),
        ("PublishServerDescriptor v3,bridge", "would be listed"),
        ("OfflineMasterKey 1", "identity key"),
        ("KeyDirectory /keys", "DataDirectory/keys"),
        ("Nickname two_words", "letters and digits"),
        ("Nickname abcdefghijklmnopqrst", "1 to 19"),
        (r#"ContactInfo "me\nfamily other""#, "line break"),
        ("BandwidthRate 74 KB", "at least 75 KB"),
        ("RelayBandwidthBurst 74 KB", "at least 75 KB"),
    ] {
        assert_refused(&private(&format!("ORPort 127.0.0.1:1\n{line}")), 2, cause);
    }
}

#[test]
fn a_middle_relays_torrc_is_accepted_without_remarks() {
    for lines in [
        "ExitRelay 0\nExitPolicy reject *:25\nIPv6Exit 0\nBridgeRelay 0\nPublishServerDescriptor 1",
        "ExitRelay auto\nExitPolicy reject private:*\nExitPolicy reject *:*, accept *:80",
        "SocksPort 0\nExitPolicy reject *\nNickname a\nContactInfo b\nNumCPUs 2",
    ] {
        let (config, report) = load(private(&format!("ORPort 127.0.0.1:1\n{lines}")));
        assert!(config.is_some(), "{:#?}", report.errors());
        let usual = load(private("")).1.notes().len();
        assert_eq!(report.notes().len(), usual, "{:#?}", report.notes());
    }
    assert!(load("MyFamily a\nExitPolicy accept *:*\nPublishServerDescriptor 0").0.is_some());
}

#[test]
fn a_relay_on_the_public_network_is_warned() {
    let warned = |torrc: &str| notes(torrc, Severity::Warn).contains("meant for private networks");
    assert!(warned("ORPort 192.0.2.1:9001") && load("ORPort 192.0.2.1:9001").0.is_some());
    assert!(!warned(&private("ORPort 192.0.2.1:9001")) && !warned(""));
}

#[test]
fn safe_logging_for_relays_scrubs_only_a_relays_log() {
    assert!(accepted(private("ORPort 127.0.0.1:1\nSafeLogging relay")).safe_logging);
    assert!(!accepted("SafeLogging relay").safe_logging);
}

#[test]
fn the_lowest_bandwidth_limit_holds() {
    let limit = |lines: &str| accepted(private(lines)).bandwidth;
    let relayed = |lines| limit(&format!("ORPort 127.0.0.1:1\n{lines}"));
    let bucket = |rate, burst| Some(Bandwidth { rate, burst });
    assert_eq!(limit("RelayBandwidthRate 1 MB"), None);
    assert_eq!(limit("BandwidthRate 10 KB"), bucket(10 * KB, 1024 * MB));
    assert_eq!(relayed("RelayBandwidthRate 0"), None);
    assert_eq!(relayed("RelayBandwidthRate 1 MB"), bucket(MB, MB));
    assert_eq!(relayed("RelayBandwidthBurst 2 MB"), bucket(2 * MB, 2 * MB));
    let both = "BandwidthRate 1 MB\nBandwidthBurst 8 MB\nRelayBandwidthRate 2 MB";
    assert_eq!(relayed(both), bucket(MB, 2 * MB));

    assert_refused("BandwidthRate 2 MB\nBandwidthBurst 1 MB", 2, "below the BandwidthRate");
    assert_refused("NumCPUs -1", 1, "whole number");
    assert_refused("BandwidthRate 0", 1, "stop all traffic");
}
