//! Address mappings and lookups for controllers: MAPADDRESS, RESOLVE and the event ADDRMAP
//! (<https://spec.torproject.org/control-spec/commands.html#mapaddress>).

use chrono::{Local, TimeDelta, Utc};
use tearless_onion::config::stream_rules::Mapping;
use tearless_onion::events::AddressMapped;
use tearless_onion::inspect::{Inspector, Lookup, MappingSource, VirtualKind};

use super::events::EventType;
use super::reply::{Code, Line, Reply};
use super::streams::{MAX_HOST_BYTES, plain_host};
use super::subscribers::Subscribers;
use super::syntax::Command;

/// How long the answer to a lookup is said to hold. An exit has no say in that.
const ANSWER_LIFETIME: TimeDelta = TimeDelta::minutes(1);
const TIME_FORMAT: &str = "%Y-%m-%d %H:%M:%S";

/// Every pair is checked before any is mapped.
pub(super) fn map(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let mut wishes = Vec::new();
    for word in command.words()? {
        let no_pair = || command.misused("Cannot parse keyword argument(s)");
        let (from, to) = word.split_once('=').ok_or_else(no_pair)?;
        let kind = match from {
            "0.0.0.0" => Some(VirtualKind::Ipv4),
            "::" | "::0" | "[::]" => Some(VirtualKind::Ipv6),
            "." => Some(VirtualKind::Name),
            _ => None,
        };
        let invalid = |cause| {
            let text = format!("syntax error: invalid address mapping '{word}': {cause}");
            Reply::new(Code::Syntax, text)
        };
        // Any one host will do in place of an address that is yet to be chosen.
        let mapping = Mapping::new(kind.map_or(from, |_| "0.0.0.0"), to).map_err(invalid)?;
        wishes.push((from, to, kind, mapping));
    }
    let steering = inspector.stream_steering();
    let mut lines = Vec::new();
    for (from, to, kind, mapping) in wishes {
        let mapped = match kind {
            Some(kind) => steering.map_virtual(kind, to),
            None => steering.map(mapping).map(|()| from.to_owned()),
        };
        let full = |_| {
            let text = format!("resource exhausted: skipping '{from}={to}' and all after it");
            Reply::new(Code::Exhausted, text)
        };
        lines.push(format!("{}={to}", mapped.map_err(full)?));
    }
    let none = || Reply::new(Code::Syntax, "syntax error: not enough arguments to mapaddress.");
    let last = lines.pop().ok_or_else(none)?;
    Ok(Reply::new(Code::Ok, last).after(lines.into_iter().map(Line::Text)))
}

/// ADDRMAP events give the answers.
pub(super) fn resolve(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let words = command.words()?;
    if words.iter().any(|word| word.len() > MAX_HOST_BYTES) {
        return Err(command.misused("a host is too long"));
    }
    let is_reverse = words.iter().any(|word| word.eq_ignore_ascii_case("mode=reverse"));
    let lookup = if is_reverse { Lookup::Name } else { Lookup::Address };
    let steering = inspector.stream_steering();
    for host in words.into_iter().filter(|word| !word.contains('=')) {
        steering.look_up(host, lookup);
    }
    Ok(Reply::ok())
}

/// The lines of `address-mappings/KIND`, if there is such a kind. As in tor, the virtual addresses
/// that lookups were given count as a controller's.
pub(super) fn mappings(inspector: &Inspector, kind: &str) -> Option<Vec<String>> {
    let sources: &[MappingSource] = match kind {
        "all" => &[MappingSource::Rules, MappingSource::Controller, MappingSource::Lookup],
        "config" => &[MappingSource::Rules],
        "control" => &[MappingSource::Controller, MappingSource::Lookup],
        "cache" => &[],
        _ => return None,
    };
    let all = inspector.stream_steering().mappings().into_iter();
    let wanted = all.filter(|(_, source)| sources.contains(source));
    Some(wanted.map(|(it, _)| format!("{} {} NEVER", it.source(), it.target())).collect())
}

/// Sends ADDRMAP.
pub(crate) fn announce(subscribers: &Subscribers, mapped: &AddressMapped) {
    subscribers.emit_text(EventType::AddrMap, || {
        let from = plain_host(&mapped.from);
        let (to, error) = match &mapped.to {
            Some(to) => (plain_host(to), ""),
            None => ("<error>".to_owned(), "error=yes "),
        };
        let Some(stream) = mapped.lookup else {
            return format!("{from} {to} NEVER CACHED=\"YES\"");
        };
        let expires = Utc::now() + ANSWER_LIFETIME;
        let local = expires.with_timezone(&Local).format(TIME_FORMAT);
        let utc = expires.format(TIME_FORMAT);
        format!("{from} {to} \"{local}\" {error}EXPIRES=\"{utc}\" CACHED=\"NO\" STREAMID={stream}")
    });
}
