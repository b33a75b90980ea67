//! GETINFO (control-spec, section 3.9).

use std::os::unix::ffi::OsStrExt;

use data_encoding::HEXUPPER;
use tearless_net::Circuit;

use super::reply::{Code, Line, Reply, unrecognized};
use super::{Server, commands, events, syntax};
use crate::config::listen::Listen;

enum Value {
    Text(String),
    Lines(Vec<String>),
    /// Says why there is none.
    Missing(&'static str),
}

/// A name, a description, and how to find the value.
type Key = (&'static str, &'static str, fn(&Server) -> Value);

const KEYS: &[Key] = &[
    ("version", "The version of tor that is followed, and of Tearless.", |_| {
        Value::Text(crate::VERSION.into())
    }),
    ("process/pid", "The daemon's process id.", |_| Value::Text(std::process::id().to_string())),
    ("config-file", "Where the torrc is.", config_file),
    ("net/listeners/socks", "Where SOCKS connections are accepted.", |server| {
        listeners(&server.daemon.socks_listeners)
    }),
    ("net/listeners/control", "Where controllers are accepted.", |server| {
        listeners(&server.listeners)
    }),
    ("circuit-status", "The open circuits, with each hop's handshake and cipher.", |server| {
        Value::Lines((server.daemon.circuits)().iter().map(circuit_status).collect())
    }),
    ("events/names", "What SETEVENTS accepts.", |_| Value::Text(events::NAMES.join(" "))),
    ("features/names", "What USEFEATURE accepts.", |_| Value::Text(commands::FEATURES.join(" "))),
    ("signal/names", "What SIGNAL accepts.", |_| {
        Value::Text(commands::SIGNALS.map(|(name, _)| name).join(" "))
    }),
    ("info/names", "What GETINFO accepts.", |_| {
        Value::Lines(KEYS.iter().map(|(name, about, _)| format!("{name} -- {about}")).collect())
    }),
];

/// Gives every value, or else names every unknown key.
pub(super) fn get(names: &[&str], server: &Server) -> Result<Reply, Reply> {
    let (mut lines, mut unknown) = (Vec::new(), Vec::new());
    for name in names {
        match KEYS.iter().find(|(known, ..)| known == name).map(|(.., value)| value(server)) {
            Some(Value::Text(text)) => lines.push(Line::Text(format!("{name}={text}"))),
            Some(Value::Lines(data)) => lines.push(Line::Data(format!("{name}="), data)),
            Some(Value::Missing(cause)) => return Err(Reply::new(Code::Failed, cause)),
            None => unknown.push(unrecognized("key", name)),
        }
    }
    let Some(last) = unknown.pop() else { return Ok(Reply::ok().after(lines)) };
    Err(Reply::new(Code::UnknownEntity, last).after(unknown.into_iter().map(Line::Text)))
}

fn config_file(server: &Server) -> Value {
    let Some(path) = &server.daemon.torrc else {
        return Value::Missing("The torrc came from standard input");
    };
    Value::Text(std::path::absolute(path).as_ref().unwrap_or(path).display().to_string())
}

/// As tor gives it (section 4.1.1), with one field of our own.
fn circuit_status((number, circuit): &(u64, Circuit)) -> String {
    let hops: Vec<_> = circuit.hops().iter().map(ToString::to_string).collect();
    let state = if hops.len() < circuit.path().len() { "EXTENDED" } else { "BUILT" };
    let relays = circuit.path().iter().take(hops.len());
    let relays: Vec<_> =
        relays.map(|relay| format!("${}", HEXUPPER.encode(&relay.identity().rsa))).collect();
    format!("{number} {state} {} HOP_CRYPTO={}", relays.join(","), hops.join(","))
}

fn listeners(all: &[Listen]) -> Value {
    let name = |listener: &Listen| match listener {
        Listen::Tcp(address) => syntax::quoted(address.to_string().as_bytes()),
        Listen::Unix(path) => syntax::quoted(&[b"unix:", path.as_os_str().as_bytes()].concat()),
    };
    Value::Text(all.iter().map(name).collect::<Vec<_>>().join(" "))
}
