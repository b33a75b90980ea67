//! The GETINFO keys that are about being a relay, as tor answers them when it is none
//! (<https://spec.torproject.org/control-spec/commands.html#getinfo>).

use std::net::SocketAddr;

use tearless_host::file;

use super::{Key, Query, Value, flag, text};

const NOT_A_RELAY: &str = "Not running in server mode";
const MAX_FINGERPRINT_BYTES: usize = 1024;
/// What tor puts behind a relay's own exit policy. Tools read it to judge the relays of a path.
const DEFAULT_POLICY: &str = "reject *:25,reject *:119,reject *:135-139,reject *:445,reject *:563,\
    reject *:1214,reject *:4661-4666,reject *:6346-6429,reject *:6699,reject *:6881-6999,accept *:*";
/// The networks that tor calls private.
const PRIVATE_NETWORKS: &str = "0.0.0.0/8 169.254.0.0/16 127.0.0.0/8 192.168.0.0/16 10.0.0.0/8 \
    172.16.0.0/12 [::]/8 [fc00::]/7 [fe80::]/10 [fec0::]/10 [ff00::]/8 [::]/127";

pub(super) const KEYS: &[Key] = &[
    ("fingerprint", "A relay's fingerprint.", fingerprint),
    ("address", "A relay's IPv4 address.", |query| address(query, SocketAddr::is_ipv4)),
    ("address/v4", "The same.", |query| address(query, SocketAddr::is_ipv4)),
    ("address/v6", "A relay's IPv6 address.", |query| address(query, SocketAddr::is_ipv6)),
    ("exit-policy/*", "tor's default rules, or a relay's own.", exit_policy),
    ("accounting/*", "What tor says without accounting.", |query| match query.rest {
        "enabled" => flag(false),
        "hibernating" => text("awake"),
        "bytes" | "bytes-left" => text("0 0"),
        "interval-start" | "interval-wake" | "interval-end" => text("1970-01-01 00:00:00"),
        _ => Value::Unknown,
    }),
    ("stats/*", "The handshakes that a client has answered, which are none.", |query| match query
        .rest
        .split_once('/')
    {
        Some(("ntor" | "tap", "assigned" | "requested")) => of_client(query, "0"),
        Some(("ntor" | "tap", _)) => Value::Missing("Unrecognized handshake type"),
        _ => Value::Unknown,
    }),
    ("status/reachability-succeeded*", "Whether no port has failed a test.", |query| {
        match query.rest {
            "" => of_client(query, "OR=1 DIR=1"),
            "/or" | "/dir" => of_client(query, "1"),
            _ => Value::Unknown,
        }
    }),
    ("status/good-server-descriptor", "Whether one is published.", |query| of_client(query, "0")),
    ("status/accepted-server-descriptor", "The same.", |query| of_client(query, "0")),
    ("status/clients-seen", "A bridge's visitors.", |_| {
        Value::Missing("No bridge-client stats available")
    }),
    ("status/fresh-relay-descs", "A relay's descriptor.", |query| match is_relay(query) {
        true => Value::Missing("A relay of Tearless does not show its descriptor"),
        false => Value::Missing("Only relays have descriptors"),
    }),
];

fn is_relay(query: &Query<'_>) -> bool {
    query.context.config.get().relay.is_some()
}

/// A value that is true of any client, and that our relays do not know of themselves.
fn of_client(query: &Query<'_>, value: &str) -> Value {
    if is_relay(query) { Value::Missing("A relay of Tearless does not know") } else { text(value) }
}

fn fingerprint(query: &Query<'_>) -> Value {
    let config = query.context.config.get();
    let path = config.data_directory.join("fingerprint");
    let read = |_| String::from_utf8(file::read(&path, MAX_FINGERPRINT_BYTES).ok()?).ok();
    let file = config.relay.as_ref().and_then(read).unwrap_or_default();
    file.split_whitespace().nth(1).map_or(Value::Missing(NOT_A_RELAY), text)
}

fn address(query: &Query<'_>, is_wanted: fn(&SocketAddr) -> bool) -> Value {
    let config = query.context.config.get();
    let mut advertised = config.relay.iter().flat_map(|relay| &relay.advertise);
    let address = advertised.find(|address| is_wanted(address));
    address.map_or(Value::Missing("Address unknown"), |address| text(address.ip()))
}

fn exit_policy(query: &Query<'_>) -> Value {
    match (query.rest, is_relay(query)) {
        ("default", _) => text(DEFAULT_POLICY),
        ("reject-private/default", _) => {
            let rules = PRIVATE_NETWORKS.split(' ').map(|network| format!("reject {network}:*"));
            text(rules.collect::<Vec<_>>().join(","))
        }
        // Our relays are never exits.
        ("full" | "ipv4" | "ipv6", true) => text("reject *:*"),
        ("reject-private/relay", true) => text(""),
        ("full" | "ipv4" | "ipv6" | "reject-private/relay", false) => Value::Absent(NOT_A_RELAY),
        _ => Value::Unknown,
    }
}
