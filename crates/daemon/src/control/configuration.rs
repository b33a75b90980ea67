//! Reading, changing and saving the configuration: GETCONF, SETCONF, RESETCONF, LOADCONF and
//! SAVECONF (<https://spec.torproject.org/control-spec/commands.html#setconf>).

#[cfg(test)]
mod tests;

use tearless_torrc::controller::{self, BadChange, BareKey, Change};
use tearless_torrc::unquote;
use zeroize::Zeroizing;

use super::reply::{Code, Line, Reply, SizeLimit, unrecognized};
use super::session::{ChangeError, Context};
use super::syntax::Command;
use crate::running_config::{Refusal, RunningConfig};

/// Far more than a thousand services need, and few enough that comparing them all stays quick.
const MAX_CHANGES: usize = 10_000;

/// GETCONF gives every value, or else names every unknown key.
pub(super) fn get(command: &Command<'_>, config: &RunningConfig) -> Result<Reply, Reply> {
    let snapshot = config.snapshot();
    let mut lines = Vec::new();
    let mut unknown = Vec::new();
    let mut size = SizeLimit::default();
    for key in command.words()? {
        match controller::get(&snapshot, key) {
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

/// SETCONF and RESETCONF. They differ in what a key without a value means: zero, or the default.
pub(super) fn set(command: &Command<'_>, context: &Context) -> Result<Reply, Reply> {
    match context.reconfigurer()?.change(parse_change(command)?) {
        Ok(()) => Ok(Reply::ok()),
        Err(ChangeError::Refused(refusal)) => Err(refuse(refusal)),
        Err(ChangeError::Failed(error)) => {
            Err(Reply::new(Code::Impossible, format!("Unable to set option: {error:#}")))
        }
    }
}

/// LOADCONF. stem finds an unknown option's name by its position in the reply.
pub(super) fn load(command: &Command<'_>, context: &Context) -> Result<Reply, Reply> {
    command.with_options::<0>(&[])?;
    let torrc = Zeroizing::new(command.data());
    let (code, heading, cause) = match context.reconfigurer()?.load(&torrc) {
        Ok(()) => return Ok(Reply::ok()),
        Err(ChangeError::Refused(refusal @ Refusal::Invalid(_))) => {
            (Code::UnknownEntity, "Invalid config file", refusal.to_string())
        }
        Err(ChangeError::Refused(refusal)) => {
            (Code::Impossible, "Transition not allowed", refusal.to_string())
        }
        Err(ChangeError::Failed(error)) => {
            (Code::Impossible, "Unable to set option", format!("{error:#}"))
        }
    };
    Err(Reply::new(code, format!("{heading}: Failed to parse/validate config: {cause}")))
}

pub(super) fn parse_change(command: &Command<'_>) -> Result<Change, Reply> {
    let assignments = assignments(command.arguments).map_err(|cause| command.misused(&cause))?;
    let bare_key = if command.keyword == "SETCONF" { BareKey::Zero } else { BareKey::Default };
    Change::new(assignments, bare_key).map_err(|error| match error {
        BadChange::UnknownOption(key) => {
            let cause = format!("Unrecognized option: Unknown option '{key:.80}'.  Failing.");
            Reply::new(Code::UnknownEntity, cause)
        }
        BadChange::EmptyServiceDirectory => {
            Reply::new(Code::BadArgument, "Unacceptable option value: a HiddenServiceDir is empty")
        }
    })
}

pub(super) fn refuse(refusal: Refusal) -> Reply {
    match refusal {
        Refusal::Invalid(_) => {
            Reply::new(Code::BadArgument, format!("Unacceptable option value: {refusal}"))
        }
        Refusal::NeedsRestart(_) => {
            Reply::new(Code::Impossible, format!("Transition not allowed: {refusal}"))
        }
    }
}

/// `Key`, `Key=word` and `Key="quoted string"`, with spaces between them.
pub(super) fn assignments(mut rest: &[u8]) -> Result<Vec<(String, Vec<u8>)>, String> {
    let mut assignments = Vec::new();
    while !rest.is_empty() {
        let end = rest.iter().position(|&byte| byte == b'=' || byte.is_ascii_whitespace());
        let (key, after) = rest.split_at(end.unwrap_or(rest.len()));
        let (value, after) = match after.strip_prefix(b"=") {
            Some(quoted @ [b'"', ..]) => unquote(quoted)?,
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
pub(super) fn save(command: &Command<'_>, config: &RunningConfig) -> Result<Reply, Reply> {
    let forced = command.words()?.iter().any(|word| word.eq_ignore_ascii_case("FORCE"));
    let saved = match config.torrc_path() {
        None => Err("the torrc came from standard input".to_owned()),
        Some(_) if !forced && !config.can_save() => {
            Err("that would drop its %include lines, which takes SAVECONF FORCE".to_owned())
        }
        Some(path) => {
            let lines = config.snapshot().settings.to_torrc();
            controller::save(&path, &lines).map_err(|error| error.to_string())
        }
    };
    saved.map(|()| Reply::ok()).map_err(|cause| {
        tracing::warn!("Cannot save the configuration: {cause}.");
        Reply::new(Code::Failed, "Unable to write configuration to disk.")
    })
}

/// `config-text`: what SAVECONF would write, but for the passwords of stores.
pub(super) fn text(config: &RunningConfig) -> Vec<String> {
    config.snapshot().settings.to_torrc_without_passwords()
}
