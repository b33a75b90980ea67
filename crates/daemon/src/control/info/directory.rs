//! The GETINFO keys about relays and their documents
//! (<https://spec.torproject.org/control-spec/commands.html#getinfo>).

use std::net::IpAddr;

use tearless_onion::config::RelayIdentity;
use tearless_torrc::key_text::parse_address;

use super::{Key, Query, Value, document, flag, text};
use crate::control::relays::{self, Entry};

const NO_CONSENSUS: Value = Value::Missing("No consensus available");
const NOT_CACHED: Value = Value::Missing("Not found in cache");
const BAD_ADDRESS: Value = Value::Missing("Invalid address");

pub(super) const KEYS: &[Key] = &[
    ("entry-guards", "The sample of guards.", |query| Value::Data(relays::guards(query.inspector))),
    ("helper-nodes", "The same.", |query| Value::Data(relays::guards(query.inspector))),
    ("orconn-status", "The connections to first hops.", |query| {
        let links = query.inspector.links();
        Value::Lines(links.iter().map(|link| relays::link_status(link, query.inspector)).collect())
    }),
    ("ns/all", "Each relay's entry in the consensus.", |query| {
        Value::Lines(relays::entries(query.inspector, |_| true))
    }),
    ("ns/id/*", "The entry with this fingerprint.", |query| {
        match relays::fingerprint(query.rest) {
            None if query.inspector.has_directory() => Value::Missing("Data not decodeable as hex"),
            wanted => entries(query, |entry| wanted.is_some_and(|it| it.rsa == entry.identity)),
        }
    }),
    ("ns/name/*", "The entries with this nickname.", |query| {
        entries(query, |entry| entry.nickname.eq_ignore_ascii_case(query.rest))
    }),
    ("ns/purpose/*", "The same for each bridge, if it is bridge.", |query| match query.rest {
        "bridge" => Value::Lines(relays::bridge_entries(query.inspector)),
        "general" | "controller" => text(""),
        _ => Value::Missing("Unrecognized purpose"),
    }),
    ("md/all", "Every microdescriptor.", |query| document(&query.inspector.microdescriptors())),
    ("md/id/*", "The microdescriptor of the relay with this fingerprint.", |query| {
        microdescriptor(query, relays::fingerprint(query.rest))
    }),
    ("md/name/*", "That of the relay with this nickname.", |query| {
        microdescriptor(query, relays::named(query.rest, query.inspector))
    }),
    ("md/download-enabled", "Always 1.", |_| flag(true)),
    ("desc/id/*", "The descriptor of the bridge with this fingerprint.", |query| {
        descriptor(query, relays::fingerprint(query.rest)).unwrap_or(Value::Absent(
            "We fetch microdescriptors, not router descriptors. You'll need to use md/id/* \
             instead of desc/id/*.",
        ))
    }),
    ("desc/name/*", "That of the bridge with this nickname.", |query| {
        descriptor(query, relays::named(query.rest, query.inspector)).unwrap_or(Value::Absent(
            "We fetch microdescriptors, not router descriptors. You'll need to use md/name/* \
             instead of desc/name/*.",
        ))
    }),
    ("desc/all-recent", "The bridges' descriptors.", all_descriptors),
    ("desc/all-recent-extrainfo-hack", "The same.", all_descriptors),
    ("desc/download-enabled", "Always 0.", |_| flag(false)),
    ("dir/server/*", "Relays' descriptors, which are not kept.", |query| {
        let is_known = matches!(query.rest, "all" | "authority")
            || ["d/", "fp/"].iter().any(|start| query.rest.starts_with(start));
        Value::Missing(if is_known { "Servers unavailable" } else { "Key not recognized" })
    }),
    ("dir/status/*", "Always empty.", |_| text("")),
    ("dir/status-vote/current/consensus", "The full consensus, which is not kept.", |_| {
        Value::Missing("Could not open cached consensus. Only consensus-microdesc is fetched.")
    }),
    ("dir/status-vote/current/consensus-microdesc", "The consensus.", |query| {
        let missing = Value::Missing("Could not open cached consensus. There is none yet.");
        query.inspector.consensus().map_or(missing, |consensus| document(&consensus))
    }),
    ("consensus/*", "Its valid-after, fresh-until or valid-until.", |query| match query.rest {
        _ if !query.inspector.has_directory() => text(""),
        "valid-after" | "fresh-until" | "valid-until" => {
            header(query, query.rest).map_or(NO_CONSENSUS, text)
        }
        // The authorities no longer vote on packages.
        "packages" => text(""),
        _ => Value::Unknown,
    }),
    ("status/version/recommended", "The versions of tor that it recommends.", |query| {
        let without = if query.inspector.has_directory() { "" } else { "?" };
        text(header(query, "client-versions").unwrap_or(without.into()))
    }),
    ("sr/current", "Its shared random value.", |query| {
        shared_random(query, "shared-rand-current-value")
    }),
    ("sr/previous", "The one before.", |query| shared_random(query, "shared-rand-previous-value")),
    ("hs/client/desc/id/*", "The descriptor that the client holds of a service.", |query| {
        let Some(address) = parse_address(query.rest) else { return BAD_ADDRESS };
        query.inspector.cached_descriptor(address).map_or(NOT_CACHED, |text| document(&text))
    }),
    ("hs/service/desc/id/*", "The descriptor of a hosted service.", |query| {
        let Some(address) = parse_address(query.rest) else { return BAD_ADDRESS };
        let service = query.context.services.with_address(address);
        service.and_then(|service| service.descriptor()).map_or(NOT_CACHED, |text| document(&text))
    }),
    ("ip-to-country/*", "The country of an address.", |query| match query.rest {
        "ipv4-available" => flag(query.inspector.has_geoip(false)),
        "ipv6-available" => flag(query.inspector.has_geoip(true)),
        other => match other.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => {
                let country = query.inspector.country_of(address);
                country.map_or(Value::Missing("GeoIP data not loaded"), text)
            }
            Err(_) => Value::Missing("Invalid address family"),
        },
    }),
];

/// As in tor, the answer is empty while there is no consensus.
fn entries(query: &Query<'_>, is_wanted: impl Fn(&Entry<'_>) -> bool) -> Value {
    let lines = relays::entries(query.inspector, is_wanted);
    let is_unlisted = lines.is_empty() && query.inspector.has_directory();
    if is_unlisted { Value::Unknown } else { Value::Lines(lines) }
}

fn microdescriptor(query: &Query<'_>, relay: Option<RelayIdentity>) -> Value {
    let found = relay.and_then(|relay| {
        let consensus = query.inspector.consensus()?;
        let entry = Entry::all_in(&consensus).find(|entry| entry.identity == relay.rsa)?;
        query.inspector.microdescriptor(entry.microdescriptor)
    });
    found.map_or(Value::Unknown, |text| document(&text))
}

fn descriptor(query: &Query<'_>, relay: Option<RelayIdentity>) -> Option<Value> {
    let wanted = relay?.rsa;
    let bridge = query.inspector.bridges().into_iter().find(|it| it.relay.rsa == wanted)?;
    Some(document(&bridge.descriptor))
}

fn all_descriptors(query: &Query<'_>) -> Value {
    let bridges = query.inspector.bridges();
    let lines = bridges.iter().flat_map(|bridge| bridge.descriptor.lines());
    Value::Lines(lines.map(String::from).collect())
}

/// What follows `keyword` in the head of the consensus.
fn header(query: &Query<'_>, keyword: &str) -> Option<String> {
    let consensus = query.inspector.consensus()?;
    let head = consensus.lines().take_while(|line| !line.starts_with("dir-source "));
    let mut items = head.filter_map(|line| line.split_once(' '));
    items.find(|(found, _)| *found == keyword).map(|(_, value)| value.to_owned())
}

fn shared_random(query: &Query<'_>, keyword: &str) -> Value {
    let line = header(query, keyword).unwrap_or_default();
    text(line.split(' ').nth(1).unwrap_or_default())
}
