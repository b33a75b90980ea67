//! `Log` lines: `severity[-severity] stdout|stderr|syslog|file PATH`.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::value;
use crate::Severity;
use crate::{Report, Settings, quote, unquote};

pub fn take_from(settings: &mut Settings, report: &mut Report) -> Vec<Log> {
    let tag = settings.parse("SyslogIdentityTag", report, syslog_tag);
    let truncates = settings.parse("TruncateLogFile", report, value::flag) == Some(true);
    let mut logs = Vec::new();
    for setting in settings.take_all("Log") {
        let Some((log, has_domains)) = setting.parse(report, |text| log(text, &tag)) else {
            continue;
        };
        if has_domains {
            report.warn(&setting, "there are no log domains; ranges that name one are skipped");
        }
        if *log.severities.start() < Severity::Notice {
            report.warn(&setting, "below notice, a log can reveal who talks to whom and when");
        }
        logs.push(Log { truncates, ..log });
    }
    logs
}

pub fn take_time_granularity(settings: &mut Settings, report: &mut Report) -> Duration {
    let parse = |text: &str| match value::milliseconds(text)? {
        granularity if granularity.as_millis() == 0 => Err("it must be at least 1 msec".to_owned()),
        granularity => Ok(granularity),
    };
    settings.parse("LogTimeGranularity", report, parse).unwrap_or(Duration::from_secs(1))
}

/// Also says whether a range was skipped for naming domains. Widening such a range to everything
/// would log more than the user agreed to.
fn log(mut text: &str, tag: &Option<String>) -> Result<(Log, bool), String> {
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
            "syslog" => break Destination::Syslog(tag.clone()),
            "file" => break file(std::mem::take(&mut text))?,
            _ if domains != "*" => has_domains = range(word).map(|_| true)?,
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
    Ok((Log { severities, destination, truncates: false }, has_domains))
}

fn syslog_tag(text: &str) -> Result<String, String> {
    if !text.bytes().all(|byte| byte.is_ascii_graphic() && !b":[]".contains(&byte)) {
        return Err(format!("{} is not one word of ASCII without : [ or ]", quote(text)));
    }
    Ok(text.to_owned())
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

/// One `Log` line.
#[derive(Clone, Debug, PartialEq)]
pub struct Log {
    pub severities: RangeInclusive<Severity>,
    pub destination: Destination,
    /// Whether a file is emptied each time that it is opened.
    pub truncates: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Stdout,
    Stderr,
    /// With the `SyslogIdentityTag`.
    Syslog(Option<String>),
    File(PathBuf),
}
