//! Circuits and streams as controllers read them, and CLOSECIRCUIT (control-spec, sections 4.1.1,
//! 4.1.2 and 3.14).

use data_encoding::HEXUPPER;
use tearless_channel::events::{CircuitChange, CircuitStatus, StreamChange, StreamStatus};
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::Network;
use tearless_proto::RelayIdentity;

use super::bare;
use super::reply::{Code, Reply};
use super::syntax::Command;
use crate::daemon::Daemon;

/// By their numbers in an END message, from 1.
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

pub(super) fn close(command: &Command<'_>, daemon: &Daemon) -> Result<Reply, Reply> {
    let words = command.words()?;
    let (word, flags) = words.split_first().ok_or_else(|| command.misused("give a circuit"))?;
    let mut circuits = daemon.network.circuits().into_iter();
    let (id, circuit) = circuits.find(|(id, _)| word.parse() == Ok(*id)).ok_or_else(|| {
        Reply::new(Code::UnknownEntity, format!("Unknown circuit {}", tearless_torrc::quote(word)))
    })?;
    let is_used = || {
        circuit.role() == Role::ServiceRendezvous
            || daemon.client.streams().iter().any(|stream| stream.circuit == Some(id))
    };
    if !(flags.iter().any(|flag| flag.eq_ignore_ascii_case("IfUnused")) && is_used()) {
        circuit.close();
    }
    Ok(Reply::ok())
}

pub(super) fn relay_name(relay: &RelayIdentity) -> String {
    format!("${}", HEXUPPER.encode(&relay.rsa))
}

/// A line of `circuit-status`, with one field of our own.
pub(super) fn status(circuit: &Circuit) -> String {
    let hops: Vec<_> = circuit.hops().iter().map(ToString::to_string).collect();
    let state = match hops.len() {
        0 => "LAUNCHED",
        made if made < circuit.path().len() => "EXTENDED",
        _ => "BUILT",
    };
    let path = circuit.path().iter().take(hops.len()).map(|relay| relay.identity());
    let mut line = describe(circuit.id(), state, path, circuit.role());
    line.extend(circuit.service().map(|address| format!(" REND_QUERY={}", bare(address))));
    let created = humantime::format_rfc3339_micros(circuit.created()).to_string();
    line += &format!(" TIME_CREATED={}", created.trim_end_matches('Z'));
    line.extend((!hops.is_empty()).then(|| format!(" HOP_CRYPTO={}", hops.join(","))));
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
    let mut line = describe(*id, state, path.iter(), *role);
    line.extend(cause.map(|error| format!(" REASON={}", reason(error))));
    line
}

fn describe<'a>(
    id: u64,
    state: &str,
    path: impl Iterator<Item = &'a RelayIdentity>,
    role: Role,
) -> String {
    let path = path.map(relay_name).collect::<Vec<_>>().join(",");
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

fn reason(error: &Error) -> &'static str {
    match error {
        Error::Link(_) => "CHANNEL_CLOSED",
        Error::Violation(_) => "TORPROTOCOL",
        Error::Path(_) | Error::NotPostQuantum => "NOPATH",
        Error::Destroyed => "DESTROYED",
        Error::Closed => "FINISHED",
        Error::Overloaded => "RESOURCELIMIT",
        Error::Timeout => "TIMEOUT",
        _ => "INTERNAL",
    }
}

/// A line of `stream-status`, or the text of a STREAM event.
pub(super) fn stream(stream: &StreamChange) -> String {
    let (state, cause) = match stream.status {
        StreamStatus::New => (if stream.is_lookup { "NEWRESOLVE" } else { "NEW" }, None),
        StreamStatus::Succeeded => ("SUCCEEDED", None),
        StreamStatus::Failed(reason) => ("FAILED", Some(usize::from(reason.0).wrapping_sub(1))),
        StreamStatus::Closed => ("CLOSED", None),
    };
    let cause = cause.map(|index| format!(" REASON={}", END_REASONS.get(index).unwrap_or(&"MISC")));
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
pub(super) fn guards(network: &Network) -> Vec<String> {
    let circuits = network.circuits();
    let guarded = circuits.iter().filter(|(_, circuit)| circuit.hops().len() > 2);
    let first_hops = guarded.filter_map(|(_, circuit)| circuit.path().first());
    let mut lines: Vec<_> = first_hops.map(|hop| relay_name(hop.identity()) + " up").collect();
    lines.sort();
    lines.dedup();
    lines
}
