//! GETINFO (<https://spec.torproject.org/control-spec/commands.html#getinfo>).

mod directory;
mod relay;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::unistd::Uid;
use rustix::process::{Resource, getrlimit};
use tearless_host::Traffic;
use tearless_onion::inspect::Inspector;
use tearless_torrc::key_text::bare;
use tearless_torrc::{Listen, controller};

use super::events::EventType;
use super::reply::{Code, Line, Reply, SizeLimit, unrecognized};
use super::session::Context;
use super::syntax::{self, Command};
use super::{addresses, circuits, configuration, signals, status, streams};
use crate::services::Owner;
use crate::socket::ListenerKind;

/// What USEFEATURE accepts. Both are always on, in tor too.
pub(super) const FEATURES: [&str; 2] = ["VERBOSE_NAMES", "EXTENDED_EVENTS"];

/// The answer for one key.
enum Value {
    /// Sent as data if there are several.
    Lines(Vec<String>),
    /// Sent as data if there are any.
    Data(Vec<String>),
    /// Says why there is none.
    Missing(&'static str),
    /// The same, where tor answers as it does for an unknown key.
    Absent(&'static str),
    /// The key is unknown, or what stands in place of its `*` is.
    Unknown,
}

/// What is asked.
struct Query<'a> {
    context: &'a Context,
    inspector: &'a Inspector,
    owner: Owner,
    /// What stands in place of the key's `*`.
    rest: &'a str,
}

/// A name, a description, and how to find the value.
type Key = (&'static str, &'static str, fn(&Query<'_>) -> Value);

const TIME_FORMAT: &str = "%Y-%m-%dT%H:%M:%S";

const KEYS: &[Key] = &[
    ("version", "The version of tor that is followed, and of Tearless.", |_| text(crate::VERSION)),
    ("status/version/current", "Always unknown: authorities rate only tor.", |_| text("unknown")),
    ("uptime", "Seconds since the start.", |query| text(query.context.reporter.uptime().as_secs())),
    ("process/pid", "The daemon's process id.", |_| text(std::process::id())),
    ("process/uid", "Its user's id.", |_| text(Uid::effective())),
    ("process/user", "Its user's name.", |_| text(crate::supervisor::user_name())),
    ("process/descriptor-limit", "How many files it may have open.", |_| {
        getrlimit(Resource::Nofile).current.map_or_else(|| text(-1), text)
    }),
    ("config-file", "Where the torrc is.", |query| match query.context.config.torrc_path() {
        Some(torrc) => path(&torrc),
        None => Value::Missing("The torrc came from standard input"),
    }),
    ("config-defaults-file", "Where the defaults are.", |query| {
        path(&query.context.config.defaults_path())
    }),
    ("config-text", "What SAVECONF would write.", |query| {
        Value::Data(configuration::text(&query.context.config))
    }),
    ("config-can-saveconf", "Whether SAVECONF needs no FORCE.", |query| {
        flag(query.context.config.can_save())
    }),
    ("config/names", "Each option and its type.", |_| Value::Lines(controller::names())),
    ("config/defaults", "Each option's default.", |_| Value::Lines(controller::defaults())),
    ("net/listeners/*", "Where connections of one kind are accepted.", listeners),
    ("current-time/*", "The time, local or utc.", |query| match query.rest {
        "local" => text(chrono::Local::now().format(TIME_FORMAT)),
        "utc" => text(chrono::Utc::now().format(TIME_FORMAT)),
        _ => Value::Unknown,
    }),
    ("limits/max-mem-in-queues", "The most bytes that may be queued.", |query| {
        text(query.inspector.memory_limit())
    }),
    ("status/bootstrap-phase", "How far bootstrapping is, or what holds it up.", |query| {
        text(match query.inspector.bootstrap_problem() {
            Some(problem) => status::problem(&problem),
            None => status::progress(query.inspector.bootstrap_phase()),
        })
    }),
    ("status/enough-dir-info", "Whether the directory is usable.", |query| {
        flag(query.inspector.has_directory())
    }),
    ("status/circuit-established", "Whether circuits can be built.", |query| {
        flag(query.inspector.has_established_circuit())
    }),
    ("network-liveness", "Whether relays can be reached.", |query| {
        text(if query.inspector.network_is_live() { "up" } else { "down" })
    }),
    ("dormant", "Whether the client is dormant.", |query| flag(query.inspector.is_dormant())),
    ("downloads/*", "tor's schedules of downloads.", |_| {
        Value::Missing("Tearless keeps no schedule for each document")
    }),
    ("traffic/read", "Bytes read from relays.", |query| text(query.inspector.traffic().read)),
    ("traffic/written", "Bytes written to relays.", |query| {
        text(query.inspector.traffic().written)
    }),
    ("bw-event-cache", "The last BW events.", |query| {
        let pair = |Traffic { read, written }| format!("{read},{written}");
        text(query.context.traffic.recent().into_iter().map(pair).collect::<Vec<_>>().join(" "))
    }),
    ("circuit-status", "The open circuits, with each hop's handshake and cipher.", |query| {
        let open = query.inspector.circuits();
        Value::Lines(open.iter().map(|it| circuits::status(it, query.inspector)).collect())
    }),
    ("stream-status", "The requests that have not ended.", |query| {
        Value::Lines(query.inspector.streams().iter().filter_map(streams::status).collect())
    }),
    ("address-mappings/*", "The hosts that stand for others.", |query| {
        addresses::mappings(query.inspector, query.rest).map_or(Value::Unknown, Value::Lines)
    }),
    ("onions/current", "The services that end with this connection.", |query| {
        onions(query, query.owner)
    }),
    ("onions/detached", "The detached services.", |query| onions(query, Owner::Detached)),
    ("onions/status", "What tearless status --json prints.", |query| {
        text(query.context.reporter.report().to_json())
    }),
    ("events/names", "What SETEVENTS accepts.", |_| {
        text(EventType::NAMES.map(|(_, name)| name).join(" "))
    }),
    ("features/names", "What USEFEATURE accepts.", |_| text(FEATURES.join(" "))),
    ("signal/names", "What SIGNAL accepts.", |_| {
        text(signals::SIGNALS.map(|(name, _)| name).join(" "))
    }),
    ("info/names", "What GETINFO accepts.", |_| {
        let mut lines: Vec<_> =
            keys().map(|(name, about, _)| format!("{name} -- {about}")).collect();
        lines.sort();
        Value::Lines(lines)
    }),
];

fn keys() -> impl Iterator<Item = &'static Key> {
    KEYS.iter().chain(directory::KEYS).chain(relay::KEYS)
}

/// Gives every value, or else names every unknown key. `owner` is the controller that asks.
pub(super) fn get(command: &Command<'_>, context: &Context, owner: Owner) -> Result<Reply, Reply> {
    let inspector = &context.tor.inspect();
    let mut lines = Vec::new();
    let mut unknown = Vec::new();
    let mut size = SizeLimit::default();
    for name in command.words()? {
        let answer = |(key, _, value): &Key| {
            let rest = match key.strip_suffix('*') {
                Some(prefix) => name.strip_prefix(prefix)?,
                None => (*key == name).then_some("")?,
            };
            Some(value(&Query { context, inspector, owner, rest }))
        };
        let value = keys().find_map(answer).unwrap_or(Value::Unknown);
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
            Value::Absent(cause) => unknown.push(cause.to_owned()),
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

fn listeners(Query { context, rest, .. }: &Query<'_>) -> Value {
    let all = match *rest {
        "socks" => context.listeners.addresses(ListenerKind::Socks),
        "httptunnel" => context.listeners.addresses(ListenerKind::HttpTunnel),
        "trans" => context.listeners.addresses(ListenerKind::Transparent),
        "dns" => context.listeners.addresses(ListenerKind::Dns),
        "control" => context.listeners.addresses(ListenerKind::Control),
        "metrics" => context.listeners.addresses(ListenerKind::Metrics),
        "or" => {
            let config = context.config.get();
            let relay = config.relay.iter().filter(|_| !config.options.disable_network);
            relay.flat_map(|relay| &relay.listen).copied().map(Listen::Tcp).collect()
        }
        "dir" | "extor" | "natd" => Vec::new(),
        _ => return Value::Unknown,
    };
    let name = |listener: &Listen| match listener {
        Listen::Tcp(address) => syntax::quoted(address.to_string().as_bytes()),
        Listen::Unix(path) => syntax::quoted(&[b"unix:", path.as_os_str().as_bytes()].concat()),
    };
    text(all.iter().map(name).collect::<Vec<_>>().join(" "))
}

fn onions(query: &Query<'_>, owner: Owner) -> Value {
    let owned = query.context.services.all().into_iter().filter(|hosted| hosted.owner == owner);
    Value::Lines(owned.map(|hosted| bare(hosted.service.address())).collect())
}
