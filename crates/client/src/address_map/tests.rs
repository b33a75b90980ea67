//! Rewriting, virtual addresses, and what a reload or a flood does to them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::MappingSource::{Controller, Lookup};
use super::*;
use crate::stream_rules::VirtualNetwork;

fn rules(mappings: &[(&str, &str)]) -> StreamRules {
    StreamRules {
        mappings: mappings.iter().map(|(from, to)| Mapping::new(from, to).unwrap()).collect(),
        automap_suffixes: [".onion".to_owned()].into(),
        ..StreamRules::default()
    }
}

fn map(mappings: &[(&str, &str)]) -> AddressMap {
    AddressMap::new(EventBus::default(), &rules(mappings))
}

fn rewritten(map: &AddressMap, host: &str) -> String {
    map.rewrite(host).unwrap().unwrap_or_else(|| "unmapped".into())
}

#[test]
fn the_nearest_mapping_counts_in_every_spelling_and_chains_are_followed() {
    let map = map(&[
        ("*.Example.com", "www.example.com"),
        ("*.old.example.com", "*.new.test"),
        ("mail.old.example.com", "192.0.2.1"),
        ("192.0.2.1", "[2001:DB8::1]"),
        ("plain.test", "other.test"),
    ]);
    for (host, expected) in [
        ("example.com", "www.example.com"),
        ("a.b.EXAMPLE.com.", "www.example.com"),
        ("old.example.com", "new.test"),
        ("a.b.old.example.com", "a.b.new.test"),
        ("mail.old.example.com", "[2001:db8::1]"),
        ("::ffff:192.0.2.1", "[2001:db8::1]"),
        ("www.plain.test", "unmapped"),
        ("notexample.com", "unmapped"),
    ] {
        assert_eq!(rewritten(&map, host), expected, "{host}");
    }
}

#[test]
fn a_loop_is_refused() {
    let map = map(&[("a.test", "b.test"), ("b.test", "a.test"), ("*.c.test", "*.d.c.test")]);
    for host in ["a.test", "x.c.test"] {
        assert!(matches!(map.rewrite(host), Err(Failure::Mapping(_))), "{host}");
    }
}

#[test]
fn a_mapping_that_could_not_be_obeyed_safely_is_refused() {
    for (from, to) in [
        ("*", "a.test"),
        (".test", "a.test"),
        ("a.test", "*.b.test"),
        ("a.test", "a b"),
        ("a.test", "a.test.relay.exit"),
        ("*.onion", "*.gateway.test"),
    ] {
        assert!(Mapping::new(from, to).is_err(), "{from} {to}");
    }
}

#[test]
fn a_reload_replaces_its_own_mappings_and_drops_only_answers_that_it_would_not_give() {
    let mut map = map(&[("a.test", "b.test")]);
    map.add(Mapping::new("c.test", "d.test").unwrap()).unwrap();
    let ipv4 = map.virtual_address(VirtualKind::Ipv4, "x.onion", Lookup).unwrap();
    let ipv6 = map.virtual_address(VirtualKind::Ipv6, "x.onion", Lookup).unwrap();
    let named = map.virtual_address(VirtualKind::Name, "e.test", Controller).unwrap();

    let virtual_ipv4 = VirtualNetwork::new([10, 192, 0, 0].into(), 10).unwrap();
    map.follow(&StreamRules { virtual_ipv4, ..rules(&[]) });
    assert_eq!([rewritten(&map, "a.test"), rewritten(&map, "c.test")], ["unmapped", "d.test"]);
    assert_eq!([map.host_behind(&ipv4), map.host_behind(&ipv6)], [None, Some("x.onion".into())]);
    assert!(map.virtual_address(VirtualKind::Ipv4, "x.onion", Lookup).unwrap().starts_with("10."));

    map.follow(&StreamRules::default());
    assert_eq!([map.host_behind(&ipv6), map.host_behind(&named)], [None, Some("e.test".into())]);
    map.add(Mapping::new("c.test", "c.test").unwrap()).unwrap();
    assert_eq!(map.all().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_lookups_takes_no_address_that_is_in_use_and_leaves_room_for_controllers() {
    let virtual_ipv4 = VirtualNetwork::new([10, 1, 0, 0].into(), 16).unwrap();
    let mut map = AddressMap::new(EventBus::default(), &StreamRules { virtual_ipv4, ..rules(&[]) });
    let look_up =
        |map: &mut AddressMap, host: &str| map.virtual_address(VirtualKind::Ipv4, host, Lookup);
    let victim = look_up(&mut map, "victim.onion").unwrap();
    let flood = (0..MAX_VIRTUAL + 100).map(|number| look_up(&mut map, &format!("{number}.onion")));
    assert_eq!(flood.filter(Result::is_ok).count(), MAX_VIRTUAL - 1);
    assert_eq!(look_up(&mut map, "VICTIM.onion"), Ok(victim.clone()));
    assert!(map.virtual_address(VirtualKind::Ipv4, "a.test", Controller).is_ok());

    tokio::time::advance(IDLE_BEFORE_REUSE / 2).await;
    assert_eq!(look_up(&mut map, "late.onion"), Err(FULL));
    assert!(map.host_behind(&victim).is_some());
    tokio::time::advance(IDLE_BEFORE_REUSE / 2).await;
    assert!(look_up(&mut map, "late.onion").is_ok());
    assert_eq!(map.host_behind(&victim).as_deref(), Some("victim.onion"));
    assert_eq!([map.entries.len(), map.virtual_addresses.len()], [3, 3]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_virtual_network_holds_exactly_the_addresses_with_its_prefix(
        base: u32, host: u128, prefix_len in 1..=16u8,
    ) {
        let network = VirtualNetwork::new(base.to_be_bytes().into(), prefix_len).unwrap();
        let IpAddr::V4(inside) = network.with_host_part(host) else { panic!("not IPv4") };
        prop_assert_eq!(inside.to_bits() >> (32 - prefix_len), base >> (32 - prefix_len));
        prop_assert!(network.contains(inside.into()));
        prop_assert!(network.contains(inside.to_ipv6_mapped().into()));
        let outside = inside.to_bits() ^ (1 << (32 - prefix_len));
        prop_assert!(!network.contains(outside.to_be_bytes().into()));
    }

    #[test]
    fn rewriting_ends_at_a_host_that_it_would_leave_alone(
        pairs in prop::collection::vec(("(\\*\\.)?[ab](\\.[ab]){0,2}", "(\\*\\.)?[ab](\\.[ab]){0,2}"), 0..6),
        host in "[abé.]{0,8}",
    ) {
        let mut map = map(&[]);
        for mapping in pairs.iter().filter_map(|(from, to)| Mapping::new(from, to).ok()) {
            map.add(mapping).unwrap();
        }
        if let Ok(Some(end)) = map.rewrite(&host) {
            prop_assert_eq!(map.rewrite(&end), Ok(None));
        }
    }
}
