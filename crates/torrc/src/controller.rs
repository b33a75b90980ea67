//! The options as a controller reads and changes them.

use crate::snapshot::{self as view, Pair, SERVICES};
use crate::{Entry, Kind, Origin, Report, Service, Setting, Settings, Snapshot, names};

pub fn get(view: &Snapshot, key: &str) -> Option<Vec<String>> {
    let pairs = match find(key)? {
        _ if key.eq_ignore_ascii_case(SERVICES) => view.services(),
        // A listener's lines are all given under its plain name.
        (name, _) if key.starts_with("__") && is_listener(name) => {
            return Some(vec![format!("__{name}")]);
        }
        (name, kind) => view.option(name, kind),
    };
    Some(pairs.iter().map(reply_line).collect())
}

/// Also knows the names that tor gives to groups of lines.
fn find(key: &str) -> Option<(&'static str, Kind)> {
    if key.eq_ignore_ascii_case(SERVICES) {
        return names::find("HiddenServiceDir");
    }
    let lower = key.to_ascii_lowercase();
    let listener = lower.strip_suffix("lines").and_then(names::find);
    listener.filter(|(name, _)| is_listener(name)).or_else(|| names::find(key))
}

fn is_listener(name: &str) -> bool {
    name.ends_with("Port") && names::find(name).is_some_and(|(_, kind)| kind == Kind::List)
}

/// `config/names`: each option with tor's name for its type.
pub fn names() -> Vec<String> {
    let mut lines = vec![format!("{SERVICES} Virtual")];
    for (name, kind) in names::all() {
        let type_name = match kind {
            Kind::Flag => "Boolean",
            Kind::AutoFlag => "Boolean+Auto",
            Kind::Number => "Integer",
            Kind::Fraction => "Float",
            Kind::Interval => "TimeInterval",
            Kind::Milliseconds => "TimeMsecInterval",
            Kind::Size => "DataSize",
            Kind::Text => "String",
            Kind::Path => "Filename",
            Kind::Commas => "CommaList",
            Kind::Relays => "RouterList",
            Kind::List if is_listener(name) => {
                lines.extend([format!("{name}Lines Virtual"), format!("__{name} Dependent")]);
                "Dependent"
            }
            Kind::List => "LineList",
            Kind::Service => "Dependent",
            Kind::Obsolete => continue,
        };
        lines.push(format!("{name} {type_name}"));
    }
    lines.sort_by_key(|line| line.to_ascii_lowercase());
    lines
}

/// `config/defaults`.
pub fn defaults() -> Vec<String> {
    let line = |(name, kind)| Some(format!("{name} \"{}\"", view::default(name, kind)?));
    names::all().filter_map(line).collect()
}

/// `Key=value`, or `Key` if it has none.
pub fn reply_line((name, value): &Pair) -> String {
    match value {
        Some(value) if crate::needs_quotes(value) => format!("{name}=\"{}\"", value.escape_ascii()),
        Some(value) => format!("{name}={}", String::from_utf8_lossy(value)),
        None => (*name).to_owned(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BareKey {
    Zero,
    Default,
}

#[derive(Debug)]
pub enum BadChange {
    UnknownOption(String),
    EmptyServiceDirectory,
}

#[derive(Debug)]
pub struct Change {
    unset: Vec<&'static str>,
    entries: Vec<Entry>,
}

impl From<Vec<Entry>> for Change {
    fn from(entries: Vec<Entry>) -> Self {
        Self { unset: Vec::new(), entries }
    }
}

impl Change {
    pub fn new(assignments: Vec<(String, Vec<u8>)>, bare_key: BareKey) -> Result<Self, BadChange> {
        let mut unset = Vec::new();
        let mut entries = Vec::new();
        for (key, mut value) in assignments {
            let (name, kind) = find(&key).ok_or_else(|| BadChange::UnknownOption(key.clone()))?;
            // Skipping it would give its ports to the service before.
            if name == "HiddenServiceDir"
                && value.is_empty()
                && entries.iter().any(|entry: &Entry| entry.key == name)
            {
                return Err(BadChange::EmptyServiceDirectory);
            }
            unset.push(kind.slot(name));
            if value.is_empty() && bare_key == BareKey::Zero {
                value = view::zero(kind).unwrap_or_default().into();
            }
            if !value.is_empty() {
                // The two underscores keep a listener out of a saved torrc.
                let key = if key.starts_with("__") { key } else { name.to_owned() };
                entries.push(Entry { key, value, origin: Origin::Controller });
            }
        }
        Ok(Self { unset, entries })
    }

    pub fn apply(self, settings: &mut Settings, report: &mut Report) {
        self.unset.iter().for_each(|slot| settings.forget(slot));
        settings.overlay(self.entries, report);
    }
}

pub fn kind(key: &str) -> Option<Kind> {
    names::find(key).map(|(_, kind)| kind)
}

pub fn setting(key: &str, value: Vec<u8>) -> Option<Setting> {
    let (name, kind) = names::find(key)?;
    Some(Setting { name, kind, value, origin: Origin::Controller, transient: true })
}

pub fn service(lines: &[Setting]) -> Result<Service, String> {
    let mut report = Report::default();
    let service = crate::config::service::service(lines, &mut report);
    report.errors().into_iter().next().map_or(Ok(service), Err)
}
