//! The options reach the library, and the table's defaults are the library's.

use tearless_onion::ServiceConfig;
use tearless_onion::relay::RelayConfig;
use tearless_onion::service::{Earning, PassConfig};

use super::relay::private;
use super::{AUTHORITY, accepted, address};
use crate::{table, value};

fn tor(torrc: &str) -> tearless_onion::Config {
    accepted(torrc).tor_config()
}

fn service(lines: &str) -> ServiceConfig {
    let torrc = format!("HiddenServiceDir /s\nHiddenServicePort 80\n{lines}");
    accepted(torrc).services[0].service_config()
}

fn relay(lines: &str) -> RelayConfig {
    let config = accepted(private(&format!("ORPort 127.0.0.1:1\n{lines}")));
    config.relay.unwrap().relay_config().unwrap()
}

/// What the reference page says that the option's default stands for.
fn documented(name: &str) -> &'static str {
    table::find(name).unwrap().default_meaning.unwrap()
}

#[test]
fn an_empty_torrc_gives_the_librarys_defaults() {
    let ours = tor("");
    let library = tearless_onion::Config::new("/d");
    macro_rules! assert_same {
        ($($field:ident)+) => {$(assert_eq!(ours.$field, library.$field, stringify!($field));)+};
    }
    assert_same!(
        families full_vanguards padding circuit_padding post_quantum post_quantum_relays
        learn_build_timeout predicted_circuits parallel_introductions bandwidth directory_cache
        single_onion threads offline avoid_disk_writes connect_timeout max_circuit_dirtiness
        reject_internal_addresses reject_internal_answers safe_socks test_socks pass_spending
        pass_storage pass_batch conflux
    );
    assert_eq!(ours.path_rules.allow_shared_subnets, library.path_rules.allow_shared_subnets);
    assert_eq!(ours.path_rules.long_lived_ports, library.path_rules.long_lived_ports);
    assert_eq!(ours.authorities.signers, library.authorities.signers);
    assert_eq!(value::interval(documented("CircuitBuildTimeout")), Ok(ours.build_timeout));
    assert_eq!(value::size(documented("MaxMemInQueues")), Ok(ours.memory_limit as u64));
}

#[test]
fn a_service_has_the_librarys_defaults_except_that_passes_are_off() {
    assert_eq!(service("").passes, None);
    let ours = service("HiddenServiceOnionPass pow");
    let mut library = ServiceConfig::new("/s");
    library.ports = ours.ports.clone();
    library.passes = Some(PassConfig::new(Earning::Work));
    assert!(ours == library);
}

#[test]
fn a_relay_has_the_defaults_that_the_page_gives() {
    let plain = relay("DoSConnectionMaxConcurrentCount 0\nMaxHSDirCacheBytes 0");
    assert_eq!(plain.nickname, documented("Nickname"));
    let links = plain.max_links_per_address.to_string();
    assert_eq!(links, documented("DoSConnectionMaxConcurrentCount"));
    let cache = plain.descriptor_cache_bytes as u64;
    assert_eq!(value::size(documented("MaxHSDirCacheBytes")), Ok(cache));
}

#[test]
fn pins_limits_and_modes_reach_the_library() {
    let pinned = AUTHORITY.replace("no-v2", &format!("mldsa={}", "cc".repeat(32)));
    assert_eq!(tor(&pinned).authorities.pin.unwrap().0, [0xcc; 32]);
    assert!(tor(&private("ORPort 127.0.0.1:9001")).directory_cache);
    let limit = tor("BandwidthRate 8 Mbits\nBandwidthBurst 2 MB").bandwidth.unwrap();
    assert_eq!((limit.rate, limit.burst), (1 << 20, 2 << 20));
    let single = "SocksPort 0\nHiddenServiceSingleHopMode 1\nHiddenServiceNonAnonymousMode 1";
    assert!(tor(single).single_onion);
    assert!(!tor("LearnCircuitBuildTimeout 0").learn_build_timeout);
    assert!(tor("ParallelIntroductions 1").parallel_introductions);
    assert!(tor("DisableNetwork 1").offline);
}

#[test]
fn a_private_network_keeps_nothing_of_the_public_one() {
    let authorities = tor(AUTHORITY).authorities;
    assert_eq!(authorities.signers, [[0xaa; 20]]);
    assert_eq!((authorities.servers.len(), authorities.fallbacks.len()), (1, 0));
}

#[test]
fn conflux_follows_its_option() {
    let settings = ["", "ConfluxEnabled 0", "ConfluxEnabled 1"];
    assert_eq!(settings.map(|torrc| tor(torrc).conflux), [None, Some(false), Some(true)]);
}

#[test]
fn circuit_padding_and_upgrades_of_relay_hops_follow_their_options() {
    let padding = ["", "CircuitPadding 0", "ReducedCircuitPadding 1"];
    assert_eq!(padding.map(|torrc| tor(torrc).circuit_padding), [true, false, false]);
    let relays = ["PostQuantum required", "PostQuantumRelays 0", "PostQuantumRelays 1"];
    assert_eq!(relays.map(|torrc| tor(torrc).post_quantum_relays), [None, Some(false), Some(true)]);
}

#[test]
fn ipv6_is_used_whenever_it_is_preferred_or_is_all_that_is_left() {
    let uses_ipv6 = |more| tor(&format!("ClientUseIPv6 0\n{more}")).families.ipv6;
    assert_eq!(
        ["", "ClientUseIPv4 0", "ClientPreferIPv6ORPort 1"].map(uses_ipv6),
        [false, true, true]
    );
}

#[test]
fn listeners_share_circuits_only_in_a_session_group() {
    let ports = accepted("SocksPort 1\nSocksPort 2 SessionGroup=0").socks_ports;
    let group = |port: usize, number| ports[port].listener(number).isolation.group;
    assert!(group(0, 0) != group(0, 1) && group(0, 0) != group(1, 1));
    assert_eq!(group(1, 0), group(1, 1));
}

#[test]
fn options_reach_the_relay() {
    let chosen = relay(
        "Nickname Fern7\nContactInfo \"Zoë <z@example.org> # ops\"\nMaxHSDirCacheBytes 3 MB\n\
         DoSConnectionMaxConcurrentCount 7\nExtendAllowPrivateAddresses 0",
    );
    assert_eq!(chosen.nickname, "Fern7");
    assert_eq!(chosen.listen, [address("127.0.0.1:1")]);
    assert_eq!(chosen.contact.as_deref(), Some("Zoë <z@example.org> # ops"));
    assert_eq!((chosen.max_links_per_address, chosen.descriptor_cache_bytes), (7, 3 << 20));
    assert!(!chosen.extend_to_private_addresses && relay("").extend_to_private_addresses);

    let open = relay("DoSConnectionEnabled 0\nDoSCircuitCreationEnabled 0");
    assert_eq!([open.max_links_per_address, open.max_circuits_per_address], [usize::MAX; 2]);

    let untested = accepted(format!("ORPort 127.0.0.1:1\n{AUTHORITY}")).relay.unwrap();
    assert!(!untested.relay_config().unwrap().extend_to_private_addresses);
}
