//! `Log` lines: `severity[-severity] stdout|stderr|syslog|file PATH`, as in tor's manual page.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::report::{Report, Severity, quote};
use crate::settings::Settings;
use crate::syntax::unquote;
use crate::table::Options;
use crate::value;

/// One `Log` line.
#[derive(Clone, Debug, PartialEq)]
pub struct Log {
    /// The messages that it takes.
    pub severities: RangeInclusive<Severity>,
    /// Where they go.
    pub destination: Destination,
    /// Whether a file is emptied each time that it is opened.
    pub truncates: bool,
}

/// Where a log goes.
#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
    /// The system's log, with the `SyslogIdentityTag` if there is one.
    Syslog(Option<String>),
    /// A file.
    File(PathBuf),
}

pub(super) fn read(settings: &Settings, options: &Options, report: &mut Report) -> Vec<Log> {
    let mut logs = Vec::new();
    for line in settings.lines("Log") {
        let Some((log, has_domains)) = report.parse(line, |text| parse(text, options)) else {
            continue;
        };
        if has_domains {
            report.warn(line, "there are no log domains; ranges that name one are skipped");
        }
        if *log.severities.start() < Severity::Notice {
            report.warn(line, "below notice, a log can reveal who talks to whom and when");
        }
        logs.push(log);
    }
    logs
}

/// Also says whether a range was skipped for naming domains. Widening such a range to everything
/// would log more than the user agreed to.
fn parse(mut text: &str, options: &Options) -> Result<(Log, bool), String> {
    let mut severities = None;
    let mut has_domains = false;
    let destination = loop {
        let mut domains = "*";
        if let Some(bracketed) = text.strip_prefix('[') {
            (domains, text) =
                bracketed.split_once(']').ok_or("a ] is missing after the domains")?;
        }
        let word;
        (word, text) = value::first_word(text.trim_ascii_start());
        match word.to_ascii_lowercase().as_str() {
            "" | "stdout" => break Destination::Stdout,
            "stderr" => break Destination::Stderr,
            "syslog" => break Destination::Syslog(options.syslog_identity_tag.clone()),
            "file" => break file(std::mem::take(&mut text))?,
            _ if domains != "*" => {
                range(word)?;
                has_domains = true;
            }
            _ if severities.is_none() => severities = Some(range(word)?),
            _ => return Err(format!("{} is not stdout, stderr, syslog or file PATH", quote(word))),
        }
    };
    if !text.is_empty() {
        return Err(format!("{} follows the destination; use one Log line each", quote(text)));
    }
    let severities = severities
        .or(has_domains.then_some(Severity::Notice..=Severity::Err))
        .ok_or("the severity is missing; write, for example, Log notice stdout")?;
    Ok((Log { severities, destination, truncates: options.truncate_log_file }, has_domains))
}

fn file(text: &str) -> Result<Destination, String> {
    let path = match text.as_bytes() {
        [] => return Err("the path is missing after file".into()),
        quoted @ [b'"', .., b'"'] => unquote(quoted)?.0,
        plain => plain.to_vec(),
    };
    value::absolute(&path).map(Destination::File)
}

fn range(text: &str) -> Result<RangeInclusive<Severity>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, "err"));
    let low = severity(low)?;
    let high = severity(high)?;
    if low > high {
        return Err(format!("the range is backwards; write {}-{}", high.name(), low.name()));
    }
    Ok(low..=high)
}

fn severity(text: &str) -> Result<Severity, String> {
    let found = Severity::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(text));
    found.ok_or_else(|| format!("{} is not debug, info, notice, warn or err", quote(text)))
}
