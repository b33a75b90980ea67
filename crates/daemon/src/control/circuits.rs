//! Circuits, streams and relays as controllers read them, and CLOSECIRCUIT
//! (<https://spec.torproject.org/control-spec/replies.html>).

use data_encoding::{BASE64_NOPAD, HEXUPPER};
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

/// The entries, for `ns/all` and NEWCONSENSUS, of the relays that `is_wanted` by nickname and identity.
pub(super) fn router_statuses(
    inspector: &Inspector,
    is_wanted: impl Fn(&str, &[u8]) -> bool,
) -> Vec<String> {
    router_entries(&inspector.consensus().unwrap_or_default(), is_wanted)
}

/// Controllers expect the entries of the full consensus, which have a descriptor's digest after the
/// identity. Like tor, this puts the start of the microdescriptor's digest there.
pub(super) fn router_entries(
    consensus: &str,
    is_wanted: impl Fn(&str, &[u8]) -> bool,
) -> Vec<String> {
    let entry = |text: &str| {
        let (nickname, rest) = text.lines().next()?.split_once(' ')?;
        let (identity, rest) = rest.split_once(' ')?;
        if !is_wanted(nickname, &BASE64_NOPAD.decode(identity.as_bytes()).ok()?) {
            return None;
        }
        let digest = text.lines().find_map(|line| line.strip_prefix("m "))?;
        let digest = BASE64_NOPAD.decode(digest.as_bytes()).ok()?;
        let digest = BASE64_NOPAD.encode(digest.get(..20)?);
        let is_shown = |line: &&str| ["a ", "s ", "w "].iter().any(|start| line.starts_with(start));
        let mut lines = vec![format!("r {nickname} {identity} {digest} {rest}")];
        lines.extend(text.lines().skip(1).filter(is_shown).map(String::from));
        Some(lines)
    };
    consensus.split("\nr ").skip(1).filter_map(entry).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_gains_a_digest_and_keeps_its_addresses_flags_and_weight() {
        let identity = BASE64_NOPAD.encode(&[1; 20]);
        let digest = BASE64_NOPAD.encode(&[2; 32]);
        let place = "2038-01-01 00:00:00 10.0.0.1 9001 0";
        let relay = |name| {
            format!(
                "r {name} {identity} {place}\na [::1]:1\nm {digest}\ns Fast\nv Tor\nw Bandwidth=7\n"
            )
        };
        let consensus =
            format!("vote-status consensus\n{}{}directory-footer\n", relay("a"), relay("s"));
        let first = format!("r s {identity} {} {place}", BASE64_NOPAD.encode(&[2; 20]));
        assert_eq!(
            router_entries(&consensus, |name, identity| name == "s" && identity == [1; 20]),
            [&first, "a [::1]:1", "s Fast", "w Bandwidth=7"]
        );
    }
}
