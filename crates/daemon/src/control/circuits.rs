//! Circuits as controllers read them (<https://spec.torproject.org/control-spec/replies.html>).

use std::time::SystemTime;

use data_encoding::HEXUPPER;
use tearless_onion::config::RelayIdentity;
use tearless_onion::events::{
    CellCounts, CircuitChange, CircuitDetails, CircuitEnding, CircuitStatus, CircuitTraffic,
    NetworkError, OnionStep, PurposeChange, Role,
};
use tearless_onion::inspect::{CircuitInfo, Inspector};
use tearless_torrc::key_text::bare;

use super::{relays, syntax};

/// The names of the reasons in a DESTROY cell, in the order of their numbers.
const DESTROY_REASONS: [&str; 13] = [
    "NONE",
    "TORPROTOCOL",
    "INTERNAL",
    "REQUESTED",
    "HIBERNATING",
    "RESOURCELIMIT",
    "CONNECTFAILED",
    "OR_IDENTITY",
    "CHANNEL_CLOSED",
    "FINISHED",
    "TIMEOUT",
    "DESTROYED",
    "NOSUCHSERVICE",
];

/// A line of `circuit-status`, with one field of our own.
pub(super) fn status(circuit: &CircuitInfo, inspector: &Inspector) -> String {
    let state = if circuit.path.is_empty() {
        "LAUNCHED"
    } else if circuit.is_built {
        "BUILT"
    } else {
        "EXTENDED"
    };
    let fields = describe(&circuit.path, circuit.role, &circuit.details, inspector);
    let mut line = format!("{} {state} {fields}", circuit.id);
    if !circuit.hop_crypto.is_empty() {
        line += &format!(" HOP_CRYPTO={}", circuit.hop_crypto.join(","));
    }
    line
}

/// The text of a CIRC event.
pub(super) fn change(circuit: &CircuitChange, inspector: &Inspector) -> String {
    let CircuitChange { id, role, path, status, details } = circuit;
    let (state, cause) = match status {
        CircuitStatus::Launched => ("LAUNCHED", None),
        CircuitStatus::Extended => ("EXTENDED", None),
        CircuitStatus::Built => ("BUILT", None),
        CircuitStatus::Failed(error) => ("FAILED", Some(error)),
        CircuitStatus::Closed(error) => ("CLOSED", Some(error)),
    };
    let mut line = format!("{id} {state} {}", describe(path, *role, details, inspector));
    line.extend(cause.map(|error| format!(" REASON={}", reason(error, details.ending))));
    line
}

/// The text of a CIRC_MINOR event.
pub(super) fn purpose_change(change: &PurposeChange, inspector: &Inspector) -> String {
    let CircuitChange { id, role, path, details, .. } = &change.circuit;
    let fields = describe(path, *role, details, inspector);
    let mut line =
        format!("{id} PURPOSE_CHANGED {fields} OLD_PURPOSE={}", purpose(change.old_role));
    let old_state = onion_state(change.old_role, change.old_step);
    line.extend(old_state.map(|state| format!(" OLD_HS_STATE={state}")));
    line
}

/// The text of a CIRC_BW event.
pub(super) fn traffic(traffic: &CircuitTraffic) -> String {
    let CellCounts { read, written } = traffic.counts;
    let mut line = format!(
        "ID={} READ={} WRITTEN={} TIME={} DELIVERED_READ={} OVERHEAD_READ={} \
         DELIVERED_WRITTEN={} OVERHEAD_WRITTEN={}",
        traffic.id,
        read.bytes(),
        written.bytes(),
        exact_time(SystemTime::now()),
        read.delivered(),
        read.overhead(),
        written.delivered(),
        written.overhead(),
    );
    if let Some(state) = traffic.congestion {
        line += &format!(
            " SS={} CWND={} RTT={} MIN_RTT={}",
            u8::from(state.is_slow_start),
            state.window,
            state.round_trip.as_millis(),
            state.least_round_trip.as_millis(),
        );
    }
    line
}

fn exact_time(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time).to_string().trim_end_matches('Z').to_owned()
}

/// The path and the fields that every report of a circuit has, in tor's order.
fn describe(
    path: &[RelayIdentity],
    role: Role,
    details: &CircuitDetails,
    inspector: &Inspector,
) -> String {
    let path: Vec<_> = path.iter().map(|relay| relays::name(relay, inspector)).collect();
    let mut fields = Vec::from_iter((!path.is_empty()).then(|| path.join(",")));
    if !details.has_explicit_path {
        fields.push(format!("BUILD_FLAGS={}", build_flags(role)));
    }
    fields.push(format!("PURPOSE={}", purpose(role)));
    if let Some(state) = onion_state(role, details.onion_step) {
        fields.push(format!("HS_STATE={state}"));
        fields.extend(details.service.map(|address| format!("REND_QUERY={}", bare(address))));
    }
    fields.push(format!("TIME_CREATED={}", exact_time(details.created)));
    if let Some(login) = &details.login {
        for (name, value) in [("USERNAME", &login.username), ("PASSWORD", &login.password)] {
            if !value.is_empty() {
                fields.push(format!("SOCKS_{name}={}", syntax::quoted(value)));
            }
        }
    }
    fields.extend(details.conflux_set.map(|set| format!("CONFLUX_ID={}", HEXUPPER.encode(&set))));
    fields.join(" ")
}

fn build_flags(role: Role) -> &'static str {
    match role {
        Role::Exit | Role::Controller => "NEED_CAPACITY",
        Role::Directory => "ONEHOP_TUNNEL,IS_INTERNAL,NEED_CAPACITY",
        Role::Spare | Role::ServiceIntroduction => "IS_INTERNAL,NEED_CAPACITY,NEED_UPTIME",
        _ => "IS_INTERNAL,NEED_CAPACITY",
    }
}

fn purpose(role: Role) -> &'static str {
    match role {
        Role::Directory | Role::Exit => "GENERAL",
        Role::Spare => "HS_VANGUARDS",
        Role::ClientDirectory => "HS_CLIENT_HSDIR",
        Role::ClientIntroduction => "HS_CLIENT_INTRO",
        Role::ClientRendezvous => "HS_CLIENT_REND",
        Role::ServiceDirectory => "HS_SERVICE_HSDIR",
        Role::ServiceIntroduction => "HS_SERVICE_INTRO",
        Role::ServiceRendezvous => "HS_SERVICE_REND",
        Role::Test => "TESTING",
        Role::Controller => "CONTROLLER",
    }
}

fn onion_state(role: Role, step: OnionStep) -> Option<&'static str> {
    use OnionStep::*;
    Some(match (role, step) {
        (Role::ClientIntroduction, Introduced) => "HSCI_INTRO_SENT",
        (Role::ClientIntroduction, Done) => "HSCI_DONE",
        (Role::ClientIntroduction | Role::ClientDirectory, _) => "HSCI_CONNECTING",
        (Role::ClientRendezvous, Connecting) => "HSCR_CONNECTING",
        (Role::ClientRendezvous, Established) => "HSCR_ESTABLISHED_IDLE",
        (Role::ClientRendezvous, Introduced) => "HSCR_ESTABLISHED_WAITING",
        (Role::ClientRendezvous, Done) => "HSCR_JOINED",
        (Role::ServiceIntroduction, Established) => "HSSI_ESTABLISHED",
        (Role::ServiceIntroduction | Role::ServiceDirectory, _) => "HSSI_CONNECTING",
        (Role::ServiceRendezvous, Done) => "HSSR_JOINED",
        (Role::ServiceRendezvous, _) => "HSSR_CONNECTING",
        _ => return None,
    })
}

/// The value of `REASON`, and the `REMOTE_REASON` that follows it if a relay ended the circuit.
fn reason(error: &NetworkError, ending: Option<CircuitEnding>) -> String {
    let local = match (ending, error) {
        (Some(CircuitEnding::Destroyed(number)), _) => {
            return match DESTROY_REASONS.get(usize::from(number)) {
                Some(name) => format!("DESTROYED REMOTE_REASON={name}"),
                None => format!("DESTROYED REMOTE_REASON=UNKNOWN_{number}"),
            };
        }
        (Some(CircuitEnding::Requested), _) => "REQUESTED",
        (Some(CircuitEnding::TimedOut), _) | (_, NetworkError::Timeout) => "TIMEOUT",
        // The vanguards add-on looks for this when a link to a guard is cut.
        (_, NetworkError::Link(_)) => "DESTROYED REMOTE_REASON=CHANNEL_CLOSED",
        (_, NetworkError::Local(_)) => "CONNECTFAILED",
        (_, NetworkError::Violation(_)) => "TORPROTOCOL",
        (_, NetworkError::Path(_) | NetworkError::NotPostQuantum) => "NOPATH",
        (_, NetworkError::Destroyed) => "DESTROYED",
        (_, NetworkError::Closed) => "FINISHED",
        (_, NetworkError::Overloaded) => "RESOURCELIMIT",
        _ => "INTERNAL",
    };
    local.into()
}
