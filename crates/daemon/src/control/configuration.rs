//! Reading, changing and saving the configuration (control-spec, sections 3.1 to 3.3 and 3.6).

#[cfg(test)]
mod tests;

use super::reply::{Code, Line, Reply, Size, unrecognized};
use super::syntax::Command;
use crate::config::current::{Candidate, Current, Refusal, reply_line};
use crate::config::view::{self, SERVICES, View};
use crate::torrc::{self, Entry, Kind, Origin, names, save};

/// Far more than a thousand services need, and few enough that comparing them all stays quick.
const MAX_CHANGES: usize = 10_000;

/// GETCONF gives every value, or else names every unknown key.
pub(super) fn get(command: &Command<'_>, current: &Current) -> Result<Reply, Reply> {
    let view = current.view();
    let mut lines = Vec::new();
    let mut unknown = Vec::new();
    let mut size = Size::default();
    for key in command.words()? {
        match values(key, &view) {
            Some(values) => {
                size.add(&values)?;
                lines.extend(values);
            }
            None => unknown.push(unrecognized("configuration key", key)),
        }
    }
    let reply = |code, mut lines: Vec<String>| {
        let last = lines.pop()?;
        Some(Reply::new(code, last).after(lines.into_iter().map(Line::Text)))
    };
    match reply(Code::UnknownEntity, unknown) {
        Some(refusal) => Err(refusal),
        None => Ok(reply(Code::Ok, lines).unwrap_or_else(Reply::ok)),
    }
}

fn values(key: &str, view: &View) -> Option<Vec<String>> {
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

/// SETCONF and RESETCONF. They differ in what a key without a value means: zero, or the default.
pub(super) fn change(command: &Command<'_>, current: &Current) -> Result<Candidate, Reply> {
    let assignments = assignments(command.arguments).map_err(|cause| command.misused(&cause))?;
    let mut unset = Vec::new();
    let mut entries = Vec::new();
    for (key, mut value) in assignments {
        let (name, kind) = find(&key).ok_or_else(|| {
            let cause = format!("Unrecognized option: Unknown option '{key:.80}'.  Failing.");
            Reply::new(Code::UnknownEntity, cause)
        })?;
        // Skipping it would give its ports to the service before.
        if name == "HiddenServiceDir"
            && value.is_empty()
            && entries.iter().any(|entry: &Entry| entry.key == name)
        {
            return Err(Reply::new(
                Code::BadArgument,
                "Unacceptable option value: a HiddenServiceDir is empty",
            ));
        }
        unset.push(kind.slot(name));
        if value.is_empty() && command.keyword == "SETCONF" {
            value = view::zero(kind).unwrap_or_default().into();
        }
        if !value.is_empty() {
            // The two underscores keep a listener out of a saved torrc.
            let key = if key.starts_with("__") { key } else { name.to_owned() };
            entries.push(Entry { key, value, origin: Origin::Controller });
        }
    }
    current.change(&unset, entries).map_err(|refusal| match refusal {
        Refusal::Invalid(_) => {
            Reply::new(Code::BadArgument, format!("Unacceptable option value: {refusal}"))
        }
        Refusal::NeedsRestart(_) => {
            Reply::new(Code::Impossible, format!("Transition not allowed: {refusal}"))
        }
    })
}

/// `Key`, `Key=word` and `Key="quoted string"`, with spaces between them.
pub(super) fn assignments(mut rest: &[u8]) -> Result<Vec<(String, Vec<u8>)>, String> {
    let mut assignments = Vec::new();
    while !rest.is_empty() {
        let end = rest.iter().position(|&byte| byte == b'=' || byte.is_ascii_whitespace());
        let (key, after) = rest.split_at(end.unwrap_or(rest.len()));
        let (value, after) = match after.strip_prefix(b"=") {
            Some(quoted @ [b'"', ..]) => torrc::unquote(quoted)?,
            Some(plain) => {
                let end = plain.iter().position(u8::is_ascii_whitespace);
                let (word, after) = plain.split_at(end.unwrap_or(plain.len()));
                (word.to_vec(), after)
            }
            None => (Vec::new(), after),
        };
        if value.contains(&0) || after.first().is_some_and(|byte| !byte.is_ascii_whitespace()) {
            return Err("a value holds a NUL byte, or goes on after its closing quote".into());
        }
        if assignments.len() == MAX_CHANGES {
            return Err("there are too many".into());
        }
        assignments.push((String::from_utf8_lossy(key).into_owned(), value));
        rest = after.trim_ascii_start();
    }
    Ok(assignments)
}

/// SAVECONF.
pub(super) fn save(command: &Command<'_>, current: &Current) -> Result<Reply, Reply> {
    let forced = command.words()?.iter().any(|word| word.eq_ignore_ascii_case("FORCE"));
    let saved = match current.torrc_path() {
        None => Err("the torrc came from standard input".to_owned()),
        Some(_) if !forced && !current.can_save() => {
            Err("that would drop its %include lines, which takes SAVECONF FORCE".to_owned())
        }
        Some(path) => save::write(&path, &text(current)).map_err(|error| error.to_string()),
    };
    saved.map(|()| Reply::ok()).map_err(|cause| {
        tracing::warn!("Cannot save the configuration: {cause}.");
        Reply::new(Code::Failed, "Unable to write configuration to disk.")
    })
}

/// `config-text`: what SAVECONF would write.
pub(super) fn text(current: &Current) -> Vec<String> {
    current.view().settings.to_torrc()
}

/// `config/names`: each option with tor's name for its type.
pub(super) fn names() -> Vec<String> {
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
pub(super) fn defaults() -> Vec<String> {
    let line = |(name, kind)| Some(format!("{name} \"{}\"", view::default(name, kind)?));
    names::all().filter_map(line).collect()
}
