//! Circuits and streams as controllers read them, and CLOSECIRCUIT
//! (<https://spec.torproject.org/control-spec/replies.html>).

use data_encoding::HEXUPPER;
use tearless_onion::config::RelayIdentity;
use tearless_onion::events::{
    CircuitChange, CircuitStatus, EndReason, NetworkError, Role, StreamChange, StreamStatus,
};
use tearless_onion::inspect::{CircuitInfo, Inspector};
use tearless_torrc::key_text::bare;
use tearless_torrc::quote;

use super::reply::{Code, Reply};
use super::syntax::Command;

/// The names of the reasons in an END message, in the order of their numbers, which start at 1.
const END_REASONS: [&str; 14] = [
    "MISC",
    "RESOLVEFAILED",
    "CONNECTREFUSED",
    "EXITPOLICY",
    "DESTROY",
    "DONE",
    "TIMEOUT",
    "NOROUTE",
    "HIBERNATING",
    "INTERNAL",
    "RESOURCELIMIT",
    "CONNRESET",
    "TORPROTOCOL",
    "NOTDIRECTORY",
];

pub(super) fn close(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let words = command.words()?;
    let (word, flags) = words.split_first().ok_or_else(|| command.misused("give a circuit"))?;
    let circuit = inspector.circuits().into_iter().find(|circuit| word.parse() == Ok(circuit.id));
    let Some(circuit) = circuit else {
        return Err(Reply::new(Code::UnknownEntity, format!("Unknown circuit {}", quote(word))));
    };
    let only_if_unused = flags.iter().any(|flag| flag.eq_ignore_ascii_case("IfUnused"));
    let is_used = circuit.role == Role::ServiceRendezvous
        || inspector.streams().iter().any(|stream| stream.circuit == Some(circuit.id));
    if !(only_if_unused && is_used) {
        inspector.close_circuit(circuit.id);
    }
    Ok(Reply::ok())
}

pub(super) fn relay_name(relay: &RelayIdentity) -> String {
    format!("${}", HEXUPPER.encode(&relay.rsa))
}

/// A line of `circuit-status`, with one field of our own.
pub(super) fn status(circuit: &CircuitInfo) -> String {
    let state = if circuit.path.is_empty() {
        "LAUNCHED"
    } else if circuit.is_built {
        "BUILT"
    } else {
        "EXTENDED"
    };
    let mut line = describe(circuit.id, state, &circuit.path, circuit.role);
    if let Some(address) = circuit.service {
        line += &format!(" REND_QUERY={}", bare(address));
    }
    let created = humantime::format_rfc3339_micros(circuit.created).to_string();
    line += &format!(" TIME_CREATED={}", created.trim_end_matches('Z'));
    if !circuit.hop_crypto.is_empty() {
        line += &format!(" HOP_CRYPTO={}", circuit.hop_crypto.join(","));
    }
    line
}

/// The text of a CIRC event.
pub(super) fn change(CircuitChange { id, role, path, status }: &CircuitChange) -> String {
    let (state, cause) = match status {
        CircuitStatus::Launched => ("LAUNCHED", None),
        CircuitStatus::Extended => ("EXTENDED", None),
        CircuitStatus::Built => ("BUILT", None),
        CircuitStatus::Failed(error) => ("FAILED", Some(error)),
        CircuitStatus::Closed(error) => ("CLOSED", Some(error)),
    };
    let mut line = describe(*id, state, path, *role);
    line.extend(cause.map(|error| format!(" REASON={}", reason(error))));
    line
}

fn describe(id: u64, state: &str, path: &[RelayIdentity], role: Role) -> String {
    let path = path.iter().map(relay_name).collect::<Vec<_>>().join(",");
    let space = if path.is_empty() { "" } else { " " };
    let flags = match role {
        Role::Exit => "",
        Role::Directory => " BUILD_FLAGS=ONEHOP_TUNNEL,IS_INTERNAL",
        _ => " BUILD_FLAGS=IS_INTERNAL",
    };
    let purpose = match role {
        Role::Directory | Role::Exit => "GENERAL",
        Role::Spare => "HS_VANGUARDS",
        Role::ClientDirectory => "HS_CLIENT_HSDIR",
        Role::ClientIntroduction => "HS_CLIENT_INTRO",
        Role::ClientRendezvous => "HS_CLIENT_REND",
        Role::ServiceDirectory => "HS_SERVICE_HSDIR",
        Role::ServiceIntroduction => "HS_SERVICE_INTRO",
        Role::ServiceRendezvous => "HS_SERVICE_REND",
        Role::Test => "TESTING",
    };
    format!("{id} {state}{space}{path}{flags} PURPOSE={purpose}")
}

fn reason(error: &NetworkError) -> &'static str {
    match error {
        NetworkError::Link(_) => "CHANNEL_CLOSED",
        NetworkError::Violation(_) => "TORPROTOCOL",
        NetworkError::Path(_) | NetworkError::NotPostQuantum => "NOPATH",
        NetworkError::Destroyed => "DESTROYED",
        NetworkError::Closed => "FINISHED",
        NetworkError::Overloaded => "RESOURCELIMIT",
        NetworkError::Timeout => "TIMEOUT",
        _ => "INTERNAL",
    }
}

fn end_reason(EndReason(number): EndReason) -> &'static str {
    let index = usize::from(number).checked_sub(1);
    index.and_then(|index| END_REASONS.get(index).copied()).unwrap_or("MISC")
}

/// A line of `stream-status`, or the text of a STREAM event.
pub(super) fn stream(stream: &StreamChange) -> String {
    let (state, cause) = match stream.status {
        StreamStatus::New => (if stream.is_lookup { "NEWRESOLVE" } else { "NEW" }, None),
        StreamStatus::Succeeded => ("SUCCEEDED", None),
        StreamStatus::Failed(reason) => ("FAILED", Some(end_reason(reason))),
        StreamStatus::Closed => ("CLOSED", None),
    };
    let cause = cause.map(|reason| format!(" REASON={reason}"));
    // A page chooses the host, and a space or a quote in it would start a field.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_:".contains(c);
    let host = stream.host.replace(|c| !is_plain(c), "?");
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let id = stream.id;
    let circuit = stream.circuit.unwrap_or(0);
    let port = stream.port;
    format!("{id} {state} {circuit} {host}:{port}{}", cause.unwrap_or_default())
}

/// `entry-guards`: the first hops of the open circuits.
pub(super) fn guards(inspector: &Inspector) -> Vec<String> {
    let circuits = inspector.circuits();
    // A shorter circuit is for the directory, and may start at any relay.
    let guarded = circuits.iter().filter(|circuit| circuit.hop_crypto.len() > 2);
    let first_hops = guarded.filter_map(|circuit| circuit.path.first());
    let mut lines: Vec<_> = first_hops.map(|guard| relay_name(guard) + " up").collect();
    lines.sort();
    lines.dedup();
    lines
}
