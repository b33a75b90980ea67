//! The torrc's options reach the network and the relay.

use std::sync::Arc;

use tearless_torrc::Config;

use crate::current::Current;

pub(crate) const AUTHORITY: &str = "DirAuthority test orport=5000 no-v2 ipv6=[::1]:5001 \
    v3ident=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 127.0.0.1:7000 \
    BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB";

pub(crate) fn accepted(torrc: impl AsRef<str>) -> Arc<Config> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("torrc");
    std::fs::write(&path, torrc.as_ref()).unwrap();
    Current::from_file(&path).config()
}

fn private(lines: &str) -> String {
    format!("{lines}\nTestingTorNetwork 1\n{AUTHORITY}")
}

#[test]
fn pins_limits_and_modes_reach_the_network() {
    let network = |torrc: &str| super::network(&accepted(torrc));
    let pinned = AUTHORITY.replace("no-v2", &format!("mldsa={}", "cc".repeat(32)));
    assert_eq!(network(&pinned).authorities.pin.unwrap().0, [0xcc; 32]);
    assert!(network(&private("ORPort 127.0.0.1:9001")).directory_cache);
    assert!(!network("").directory_cache);
    let limit = network("BandwidthRate 8 Mbits\nBandwidthBurst 2 MB").bandwidth.unwrap();
    assert_eq!((limit.rate, limit.burst), (1 << 20, 2 << 20));
    let single = "SocksPort 0\nHiddenServiceSingleHopMode 1\nHiddenServiceNonAnonymousMode 1";
    assert!(network(single).single_onion && !network("").single_onion);
}

#[test]
fn circuit_padding_and_upgrades_of_relay_hops_follow_their_options() {
    let network = |torrc: &str| super::network(&accepted(torrc));
    let padding = ["", "CircuitPadding 0", "ReducedCircuitPadding 1"];
    assert_eq!(padding.map(|torrc| network(torrc).circuit_padding), [true, false, false]);
    let relays = ["PostQuantum required", "PostQuantumRelays 0", "PostQuantumRelays 1"];
    let wanted = relays.map(|torrc| network(torrc).post_quantum_relays);
    assert_eq!(wanted, [None, Some(false), Some(true)]);
}

#[test]
fn the_timing_options_reach_the_network() {
    let tuning = |torrc| super::network(&accepted(torrc)).tuning;
    let usual = tearless_circuits::Tuning::default();
    assert_eq!(tuning(""), usual);
    let fixed = tearless_circuits::Tuning { learned_timeouts: false, ..usual };
    assert_eq!(tuning("LearnCircuitBuildTimeout 0"), fixed);
    let parallel = tearless_circuits::Tuning { parallel_introductions: true, ..usual };
    assert_eq!(tuning("ParallelIntroductions 1"), parallel);
}

#[test]
fn options_reach_the_relay() {
    let settings = |lines: &str| {
        let config = accepted(private(&format!("ORPort 127.0.0.1:1\nDataDirectory /d\n{lines}")));
        super::relay(&config, config.relay.as_ref().unwrap()).unwrap()
    };
    let chosen = settings(
        "Nickname Fern7\nContactInfo \"Zoë <z@example.org> # ops\"\nMaxHSDirCacheBytes 3 MB\n\
         DoSConnectionMaxConcurrentCount 7\nExtendAllowPrivateAddresses 0",
    );
    assert_eq!(chosen.nickname, "Fern7");
    assert_eq!(chosen.contact.as_deref(), Some("Zoë <z@example.org> # ops"));
    assert_eq!((chosen.max_links_per_address, chosen.descriptor_cache_bytes), (7, 3 << 20));
    assert!(!chosen.extend_to_private_addresses && chosen.data_directory.as_os_str() == "/d");

    let plain = settings("DoSConnectionMaxConcurrentCount 0\nMaxHSDirCacheBytes 0");
    let defaults = tearless_relay::Config::new("a", ([127, 0, 0, 1], 1).into(), "/d".into());
    assert_eq!((&*plain.nickname, plain.extend_to_private_addresses), ("Unnamed", true));
    assert_eq!(plain.max_links_per_address, defaults.max_links_per_address);
    assert_eq!(plain.descriptor_cache_bytes, defaults.descriptor_cache_bytes);

    let open = settings("DoSConnectionEnabled 0\nDoSCircuitCreationEnabled 0");
    assert_eq!([open.max_links_per_address, open.max_circuits_per_address], [usize::MAX; 2]);

    let untested = accepted(format!("ORPort 127.0.0.1:1\n{AUTHORITY}")).relay.clone().unwrap();
    assert!(!untested.extend_to_private_addresses);
}

#[test]
fn num_cpus_sets_the_worker_threads() {
    let workers =
        |torrc: &str| crate::run::runtime(&accepted(torrc)).unwrap().metrics().num_workers();
    assert_eq!(workers("NumCPUs 3"), 3);
    assert_eq!(workers("NumCPUs 0"), workers(""));
    let cores = std::thread::available_parallelism().unwrap().get();
    assert_eq!(
        [workers(""), workers(&private("ORPort 127.0.0.1:9001"))],
        [cores.div_ceil(2), cores]
    );
}

#[test]
fn a_client_bound_to_an_ipv4_address_does_not_fall_back_to_unbound_ipv6() {
    let uses_ipv6 = |more: &str| {
        let config = accepted(format!("OutboundBindAddress 192.0.2.1\n{more}"));
        super::network(&config).families.ipv6
    };
    assert!(!uses_ipv6(""));
    assert!(uses_ipv6("OutboundBindAddress [2001:db8::1]"));
    assert!(uses_ipv6("ClientUseIPv4 0"));
}
