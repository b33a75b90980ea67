//! An open log destination, and the format of a line.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use chrono::{DateTime, Local, NaiveDateTime, Utc};
use tearless_torrc::directories::Rehearsal;
use tearless_torrc::{Destination, Log, Severity};

pub(crate) const LOG_FILE_MODE: u32 = 0o640;
const SYSLOG_SOCKET: &str = "/dev/log";
const SYSLOG_FACILITY_DAEMON: u8 = 3 << 3;

/// In milliseconds. Exact times would let a seized log be matched with recorded traffic.
/// Until the configuration has been read, times are whole seconds.
static TIME_GRANULARITY: AtomicU64 = AtomicU64::new(1000);

/// Applies `LogTimeGranularity` to every log of this process.
pub(crate) fn set_time_granularity(granularity: Duration) {
    TIME_GRANULARITY.store(granularity.as_millis().try_into().unwrap_or(u64::MAX), Relaxed);
}

fn round_down(time: DateTime<Utc>, milliseconds: u64) -> DateTime<Utc> {
    let exact = time.timestamp_millis();
    let step = milliseconds.try_into().unwrap_or(i64::MAX);
    DateTime::from_timestamp_millis(exact - exact % step.max(1)).unwrap_or_default()
}

pub(crate) struct Sink {
    severities: RangeInclusive<Severity>,
    output: Output,
    /// Whether it takes every severity for now, whatever its `Log` line says.
    takes_everything: AtomicBool,
}

enum Output {
    Stdout,
    Stderr,
    File(File),
    /// Unconnected, so that logging resumes when the syslog daemon restarts.
    Syslog {
        socket: UnixDatagram,
        path: PathBuf,
        tag: String,
    },
}

impl Sink {
    fn new(severities: RangeInclusive<Severity>, output: Output) -> Self {
        Self { severities, output, takes_everything: false.into() }
    }

    pub(crate) fn stdout(lowest: Severity) -> Self {
        Self::new(lowest..=Severity::Err, Output::Stdout)
    }

    pub(crate) fn open(log: &Log) -> anyhow::Result<Self> {
        let output = match &log.destination {
            Destination::Stdout => Output::Stdout,
            Destination::Stderr => Output::Stderr,
            Destination::Syslog(tag) => {
                syslog(SYSLOG_SOCKET.into(), tag.as_deref()).context("Cannot open syslog")?
            }
            Destination::File(path) => {
                let file = tearless_host::file::open_file_or_pipe(
                    path,
                    OpenOptions::new().append(true).create(true).mode(LOG_FILE_MODE),
                );
                let file = file.with_context(|| cannot_open(path))?;
                if log.truncates && file.metadata()?.is_file() {
                    file.set_len(0).with_context(|| format!("Cannot empty the log {path:?}"))?;
                }
                Output::File(file)
            }
        };
        Ok(Self::new(log.severities.clone(), output))
    }

    /// Fails where [`Self::open`] would, and changes nothing.
    pub(crate) fn rehearse(log: &Log, disk: &Rehearsal) -> anyhow::Result<()> {
        let Destination::File(path) = &log.destination else { return Ok(()) };
        disk.open_for_writing(path).with_context(|| cannot_open(path))
    }

    pub(crate) fn wants(&self, severity: Severity) -> bool {
        self.severities.contains(&severity) || self.takes_everything.load(Relaxed)
    }

    pub(super) fn take_everything(&self, takes: bool) {
        self.takes_everything.store(takes, Relaxed);
    }

    pub(crate) fn is_console(&self) -> bool {
        matches!(self.output, Output::Stdout | Output::Stderr)
    }

    /// Writes one line, if this sink wants its severity.
    pub(crate) fn write(&self, severity: Severity, text: &str) {
        if !self.wants(severity) {
            return;
        }
        let time = round_down(Utc::now(), TIME_GRANULARITY.load(Relaxed));
        let line = || line(time.with_timezone(&Local).naive_local(), severity, text);
        // Controllers close our stdout once we have started, and disks fill up. Neither is a
        // reason to take a service down.
        let _ = match &self.output {
            Output::Stdout => io::stdout().write_all(line().as_bytes()),
            Output::Stderr => io::stderr().write_all(line().as_bytes()),
            Output::File(file) => (&*file).write_all(line().as_bytes()),
            Output::Syslog { socket, path, tag } => {
                socket.send_to(syslog_record(tag, severity, text).as_bytes(), path).map(drop)
            }
        };
    }
}

fn cannot_open(path: &Path) -> String {
    format!("Cannot open the log {path:?}; its directory must exist, and both must be writable")
}

/// Has tor's tag, so that an operator's filters keep matching.
fn syslog(path: PathBuf, instance: Option<&str>) -> io::Result<Output> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    let tag = instance.map_or("Tor".to_owned(), |instance| format!("Tor-{instance}"));
    Ok(Output::Syslog { socket, path, tag })
}

fn line(time: NaiveDateTime, severity: Severity, text: &str) -> String {
    format!("{} [{}] {}\n", time.format("%b %d %H:%M:%S%.3f"), severity.name(), printable(text))
}

fn syslog_record(tag: &str, severity: Severity, text: &str) -> String {
    let level = match severity {
        Severity::Err => 3,
        Severity::Warn => 4,
        Severity::Notice => 5,
        Severity::Info => 6,
        Severity::Debug => 7,
    };
    format!(
        "<{}>{tag}[{}]: {}",
        SYSLOG_FACILITY_DAEMON | level,
        std::process::id(),
        printable(text)
    )
}

/// Text from a peer or a file must not forge a line, drive a terminal or reorder what is shown.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_tors_format_and_stays_one_line() {
        let time = "2026-03-05T09:06:01.007".parse().unwrap();
        assert_eq!(
            line(time, Severity::Notice, "caf\u{e9}\n\x1b[2J\u{202e}"),
            "Mar 05 09:06:01.007 [notice] caf\u{e9}\\n\\u{1b}[2J\\u{202e}\n"
        );
    }

    #[test]
    fn times_are_rounded_down_to_the_granularity() {
        let time = |clock: &str| format!("2026-03-05T{clock}Z").parse::<DateTime<Utc>>().unwrap();
        for (milliseconds, rounded) in
            [(1, "09:26:01.987"), (250, "09:26:01.750"), (1000, "09:26:01"), (900_000, "09:15:00")]
        {
            assert_eq!(round_down(time("09:26:01.987"), milliseconds), time(rounded));
        }
    }

    #[test]
    fn syslog_gets_the_priority_and_may_start_late() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        let output = syslog(path.clone(), Some("shop")).unwrap();
        let sink = Sink::new(Severity::Notice..=Severity::Err, output);
        sink.write(Severity::Err, "nobody is listening");
        let daemon = UnixDatagram::bind(path).unwrap();
        daemon.set_nonblocking(true).unwrap();
        sink.write(Severity::Warn, "hello");
        let mut record = [0; 64];
        let length = daemon.recv(&mut record).unwrap();
        assert_eq!(
            &record[..length],
            format!("<28>Tor-shop[{}]: hello", std::process::id()).as_bytes()
        );
    }
}
