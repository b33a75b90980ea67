//! GETINFO (control-spec, section 3.9).

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::unistd::{Uid, User};
use rustix::process::{Resource, getrlimit};
use tearless_host::{Traffic, file};

use super::commands::{self, Session};
use super::reply::{Code, Line, Reply, Size, unrecognized};
use super::{bare, circuits, configuration, descriptors, directory, events, news, signals, syntax};
use crate::daemon::Daemon;
use crate::daemon::services::Owner;
use crate::listen::Kind;
use crate::status;
use tearless_torrc::Listen;

const MAX_FINGERPRINT_BYTES: usize = 1024;

enum Value {
    /// Sent as data if there are several.
    Lines(Vec<String>),
    /// Sent as data if there are any.
    Data(Vec<String>),
    /// Says why there is none.
    Missing(&'static str),
    /// The part of the key that names something, names nothing.
    Unknown,
}

/// What is asked.
struct Query<'a> {
    daemon: &'a Daemon,
    owner: Owner,
    /// What stands in place of the key's `*`.
    rest: &'a str,
}

/// A name, a description, and how to find the value.
type Key = (&'static str, &'static str, fn(&Query<'_>) -> Value);

const NOT_A_RELAY: Value = Value::Missing("Not running in server mode");

const KEYS: &[Key] = &[
    ("version", "The version of tor that is followed, and of Tearless.", |_| text(crate::VERSION)),
    ("status/version/current", "Always unknown: authorities rate only tor.", |_| text("unknown")),
    ("uptime", "Seconds since the start.", |q| text(q.daemon.started.elapsed().as_secs())),
    ("process/pid", "The daemon's process id.", |_| text(std::process::id())),
    ("process/uid", "Its user's id.", |_| text(Uid::effective())),
    ("process/user", "Its user's name.", |_| {
        text(User::from_uid(Uid::effective()).ok().flatten().map(|u| u.name).unwrap_or_default())
    }),
    ("process/descriptor-limit", "How many files it may have open.", |_| {
        getrlimit(Resource::Nofile).current.map_or_else(|| text(-1), text)
    }),
    ("config-file", "Where the torrc is.", |q| match q.daemon.current.torrc_path() {
        Some(torrc) => path(&torrc),
        None => Value::Missing("The torrc came from standard input"),
    }),
    ("config-defaults-file", "Where the defaults are.", |q| {
        path(&q.daemon.current.defaults_path())
    }),
    ("config-text", "What SAVECONF would write.", |q| {
        Value::Data(configuration::text(&q.daemon.current))
    }),
    ("config-can-saveconf", "Whether SAVECONF needs no FORCE.", |q| {
        flag(q.daemon.current.can_save())
    }),
    ("config/names", "Each option and its type.", |_| Value::Lines(configuration::names())),
    ("config/defaults", "Each option's default.", |_| Value::Lines(configuration::defaults())),
    ("net/listeners/*", "Where connections of one kind are accepted.", listeners),
    ("status/bootstrap-phase", "How far bootstrapping is.", |q| {
        text(news::bootstrap(q.daemon.network.bootstrap_phase()))
    }),
    ("status/enough-dir-info", "Whether the directory is usable.", |q| {
        flag(q.daemon.network.directory().usable_view().is_some())
    }),
    ("status/circuit-established", "Whether circuits can be built.", |q| flag(is_connected(q))),
    ("network-liveness", "Whether a circuit is open.", |q| {
        let is_up = q.daemon.network.circuits().iter().any(|(_, circuit)| circuit.is_built());
        text(if is_up { "up" } else { "down" })
    }),
    ("dormant", "Always 0.", |_| flag(false)),
    ("accounting/enabled", "Always 0.", |_| flag(false)),
    ("traffic/read", "Bytes read from relays.", |q| {
        text(q.daemon.network.link_state().traffic().read)
    }),
    ("traffic/written", "Bytes written to relays.", |q| {
        text(q.daemon.network.link_state().traffic().written)
    }),
    ("bw-event-cache", "The last BW events.", |q| {
        let pair = |Traffic { read, written }| format!("{read},{written}");
        text(q.daemon.bandwidth.recent().into_iter().map(pair).collect::<Vec<_>>().join(" "))
    }),
    ("circuit-status", "The open circuits, with each hop's handshake and cipher.", |q| {
        let open = q.daemon.network.circuits();
        Value::Lines(open.iter().map(|(_, circuit)| circuits::status(circuit)).collect())
    }),
    ("stream-status", "The SOCKS requests that have not ended.", |q| {
        Value::Lines(q.daemon.client.streams().iter().map(circuits::stream).collect())
    }),
    ("entry-guards", "The guards in use.", |q| Value::Data(circuits::guards(&q.daemon.network))),
    ("address-mappings/*", "Always empty.", |q| match q.rest {
        "all" | "config" | "cache" | "control" => text(""),
        _ => Value::Unknown,
    }),
    ("onions/current", "The services that end with this connection.", |q| onions(q, q.owner)),
    ("onions/detached", "The detached services.", |q| onions(q, Owner::Detached)),
    ("onions/status", "What tearless status --json prints.", |q| {
        text(status::report(q.daemon).to_json())
    }),
    ("ns/all", "Each relay's entry in the consensus.", |q| {
        Value::Lines(directory::statuses(&q.daemon.network, |_, _| true))
    }),
    ("ns/id/*", "The entry with this fingerprint.", |q| {
        let wanted = descriptors::fingerprint(q.rest);
        relay(q, |_, identity| wanted.is_some_and(|wanted| wanted.rsa == identity))
    }),
    ("ns/name/*", "The entries with this nickname.", |q| {
        relay(q, |nickname, _| nickname.eq_ignore_ascii_case(q.rest))
    }),
    ("md/all", "Every microdescriptor.", |q| {
        document(&directory::microdescriptors(&q.daemon.network))
    }),
    ("dir/status-vote/current/consensus-microdesc", "The consensus.", |q| {
        let consensus = directory::consensus(&q.daemon.network);
        consensus.map_or(Value::Missing("No consensus yet"), |consensus| document(&consensus))
    }),
    ("fingerprint", "A relay's fingerprint.", fingerprint),
    ("address", "A relay's address.", |q| {
        let config = q.daemon.current.config();
        let address = config.relay.as_ref().and_then(|relay| relay.advertise.first());
        address.map_or(Value::Missing("Address unknown"), |address| text(address.ip()))
    }),
    ("ip-to-country/*", "There is no GeoIP data.", |q| match q.rest {
        "ipv4-available" | "ipv6-available" => flag(false),
        _ => Value::Missing("GeoIP data not loaded"),
    }),
    ("events/names", "What SETEVENTS accepts.", |_| text(events::NAMES.join(" "))),
    ("features/names", "What USEFEATURE accepts.", |_| text(commands::FEATURES.join(" "))),
    ("signal/names", "What SIGNAL accepts.", |_| {
        text(signals::SIGNALS.map(|(name, _)| name).join(" "))
    }),
    ("info/names", "What GETINFO accepts.", |_| {
        Value::Lines(KEYS.iter().map(|(name, about, _)| format!("{name} -- {about}")).collect())
    }),
];

/// Gives every value, or else names every unknown key.
pub(super) fn get(names: &[&str], session: &Session<'_>) -> Result<Reply, Reply> {
    let mut lines = Vec::new();
    let mut unknown = Vec::new();
    let mut size = Size::default();
    for name in names {
        let answer = |(key, _, value): &Key| {
            let rest = match key.strip_suffix('*') {
                Some(prefix) => name.strip_prefix(prefix)?,
                None => (key == name).then_some("")?,
            };
            Some(value(&Query { daemon: &session.server.daemon, owner: session.owner, rest }))
        };
        let value = KEYS.iter().find_map(answer).unwrap_or(Value::Unknown);
        if let Value::Lines(data) | Value::Data(data) = &value {
            size.add(data)?;
        }
        match value {
            Value::Lines(data) if data.len() < 2 => {
                lines.push(Line::Text(format!("{name}={}", data.concat())));
            }
            Value::Data(data) if data.is_empty() => lines.push(Line::Text(format!("{name}="))),
            Value::Lines(data) | Value::Data(data) => {
                lines.push(Line::Data(format!("{name}="), data));
            }
            Value::Missing(cause) => return Err(Reply::new(Code::Failed, cause)),
            Value::Unknown => unknown.push(unrecognized("key", name)),
        }
    }
    let Some(last) = unknown.pop() else { return Ok(Reply::ok().after(lines)) };
    Err(Reply::new(Code::UnknownEntity, last).after(unknown.into_iter().map(Line::Text)))
}

fn text(value: impl ToString) -> Value {
    Value::Lines(vec![value.to_string()])
}

fn flag(value: bool) -> Value {
    text(u8::from(value))
}

fn document(text: &str) -> Value {
    Value::Lines(text.lines().map(String::from).collect())
}

fn path(path: &Path) -> Value {
    text(std::path::absolute(path).as_deref().unwrap_or(path).display())
}

fn is_connected(Query { daemon, .. }: &Query<'_>) -> bool {
    daemon.network.bootstrap_phase().percent == 100
        && daemon.network.directory().usable_view().is_some()
        && !daemon.current.config().options.disable_network
}

fn listeners(Query { daemon, rest, .. }: &Query<'_>) -> Value {
    let all = match *rest {
        "socks" => daemon.listeners.bound(Kind::Socks),
        "control" => daemon.listeners.bound(Kind::Control),
        "metrics" => daemon.listeners.bound(Kind::Metrics),
        "or" => {
            let config = daemon.current.config();
            let relay = config.relay.iter().filter(|_| !config.options.disable_network);
            relay.flat_map(|relay| &relay.listen).copied().map(Listen::Tcp).collect()
        }
        "dir" | "extor" | "trans" | "natd" | "dns" | "httptunnel" => Vec::new(),
        _ => return Value::Unknown,
    };
    let name = |listener: &Listen| match listener {
        Listen::Tcp(address) => syntax::quoted(address.to_string().as_bytes()),
        Listen::Unix(path) => syntax::quoted(&[b"unix:", path.as_os_str().as_bytes()].concat()),
    };
    text(all.iter().map(name).collect::<Vec<_>>().join(" "))
}

fn onions(query: &Query<'_>, owner: Owner) -> Value {
    let owned = query.daemon.services.all().into_iter().filter(|entry| entry.owner == owner);
    Value::Lines(owned.map(|entry| bare(entry.service.address())).collect())
}

fn relay(query: &Query<'_>, is_wanted: impl Fn(&str, &[u8]) -> bool) -> Value {
    let lines = directory::statuses(&query.daemon.network, is_wanted);
    if lines.is_empty() { Value::Unknown } else { Value::Lines(lines) }
}

fn fingerprint(query: &Query<'_>) -> Value {
    let config = query.daemon.current.config();
    let path = config.data_directory.join("fingerprint");
    let read = |_| String::from_utf8(file::read(&path, MAX_FINGERPRINT_BYTES).ok()?).ok();
    let file = config.relay.as_ref().and_then(read).unwrap_or_default();
    file.split_whitespace().nth(1).map_or(NOT_A_RELAY, text)
}
