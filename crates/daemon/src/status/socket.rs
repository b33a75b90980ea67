//! The socket in the data directory through which `tearless status` finds a daemon.
//!
//! Whoever connects gets a report as a line of JSON at once, and another each second that it stays,
//! since a report holds running counts. Only the daemon's user can connect, as it names the services.
//!
//! It takes one request, after which it hangs up: `disconnect ` and the 32 bytes of a service's
//! identity. The answer is a line of `ended ` and the number of circuits, or of `unknown`.
//!
//! The other request is `drain for: ` and four bytes of seconds. The answer is a line of `draining`,
//! and the connection then lasts as long as the process.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tearless_host::{Connection, Duplex};
use tearless_onion::HsId;
use tearless_onion::inspect::Inspector;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::report::{FORMAT, Report};
use super::reporter::Reporter;
use crate::socket::{ListenerKind, Socket};

const NAME: &str = "tearless-status";
/// The longest path that every system accepts for a socket.
const MAX_PATH_BYTES: usize = 103;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const IO_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPORT_BYTES: u64 = 64 << 20;
const DISCONNECT: &[u8; 11] = b"disconnect ";
const DRAIN: &[u8; 11] = b"drain for: ";
const DRAINING: &str = "draining\n";

pub(crate) fn open(data_directory: &Path) -> anyhow::Result<Socket> {
    let path = data_directory.join(NAME);
    let socket = with_short_path(data_directory, |alias| {
        Socket::private(ListenerKind::Status, &path, alias)
    });
    socket.with_context(|| format!("cannot listen on {path:?}"))
}

/// Calls `act` with a path to the socket that is short enough. On Linux, an open directory has a
/// short name however deep it lies.
fn with_short_path<T>(directory: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = directory.join(NAME);
    if path.as_os_str().len() <= MAX_PATH_BYTES || !cfg!(target_os = "linux") {
        return act(&path);
    }
    let directory = File::open(directory)?;
    act(&PathBuf::from(format!("/proc/self/fd/{}/{NAME}", directory.as_raw_fd())))
}

/// Answers on `socket` for ever. `disconnect` ends the circuits of one service's visitors and returns
/// their number, if there is such a service. `drain` has the daemon exit within a time.
pub(crate) async fn accept(
    socket: Socket,
    inspector: Inspector,
    reporter: Reporter,
    disconnect: impl Fn(HsId) -> Option<usize> + Clone + Send + Sync + 'static,
    drain: impl Fn(Duration) + Clone + Send + Sync + 'static,
) {
    let answer = |stream, _| {
        let reporter = reporter.clone();
        let disconnect = disconnect.clone();
        let drain = drain.clone();
        Some(async move { drop(keep_reporting(stream, &reporter, disconnect, drain).await) })
    };
    socket.serve(&inspector, answer).await;
}

async fn keep_reporting(
    mut stream: Connection,
    reporter: &Reporter,
    disconnect: impl Fn(HsId) -> Option<usize>,
    drain: impl Fn(Duration),
) -> io::Result<()> {
    // A backend that works is tried once, as each attempt may leave a line in its log.
    let mut only_failed = false;
    loop {
        reporter.check_backends(only_failed).await;
        only_failed = true;
        let line = reporter.report().to_json() + "\n";
        timeout(IO_TIMEOUT, stream.write_all(line.as_bytes())).await??;
        if let Ok(first_byte) = timeout(REPORT_INTERVAL, stream.read_u8()).await {
            let request = take_request(first_byte?, &mut stream, disconnect);
            if let Some(limit) = timeout(IO_TIMEOUT, request).await?? {
                timeout(IO_TIMEOUT, stream.write_all(DRAINING.as_bytes())).await??;
                // The exit closes it. Whoever waits for that finds the data directory free.
                std::mem::forget(stream);
                drain(limit);
            }
            return Ok(());
        }
    }
}

/// Returns the time for a drain, if that is what is asked.
async fn take_request(
    first_byte: u8,
    stream: &mut impl Duplex,
    disconnect: impl Fn(HsId) -> Option<usize>,
) -> io::Result<Option<Duration>> {
    let mut word = [first_byte; DISCONNECT.len()];
    let mut identity = [0; 32];
    stream.read_exact(&mut word[1..]).await?;
    if word == *DRAIN {
        return Ok(Some(Duration::from_secs(stream.read_u32().await?.into())));
    }
    if word != *DISCONNECT {
        return Ok(None);
    }
    stream.read_exact(&mut identity).await?;
    let answer = match disconnect(identity.into()) {
        Some(count) => format!("ended {count}\n"),
        None => "unknown\n".to_owned(),
    };
    stream.write_all(answer.as_bytes()).await.map(|()| None)
}

/// A running daemon's reports. Its calls block.
pub struct Reports(BufReader<UnixStream>);

impl Reports {
    /// Connects to the daemon that has this `DataDirectory`.
    pub fn open(data_directory: &Path) -> io::Result<Self> {
        let stream = with_short_path(data_directory, |path| UnixStream::connect(path))?;
        stream.set_read_timeout(Some(IO_TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The first comes at once, and then one each second.
    pub fn receive(&mut self) -> anyhow::Result<Report> {
        let line = self.read_line()?;
        let report = serde_json::from_str(&line).ok().filter(|r: &Report| r.format == FORMAT);
        report.context("the daemon is of another version; restart it, or use its own executable")
    }

    /// Has the daemon end the circuits of one service's visitors, and returns how many there were.
    pub fn disconnect_visitors(mut self, address: HsId) -> anyhow::Result<usize> {
        let request = [&DISCONNECT[..], address.as_ref()].concat();
        self.0.get_mut().write_all(&request).context("the daemon has stopped")?;
        loop {
            // Reports may come first.
            let line = self.read_line().context("the circuits may still be open")?;
            if let Some(count) = line.strip_prefix("ended ") {
                return Ok(count.trim_end().parse()?);
            } else if line == "unknown\n" {
                bail!(
                    "this daemon hosts no such service; tearless status lists those that it does"
                );
            }
        }
    }

    /// Has the daemon let its visitors finish for up to `seconds`, and waits until it has exited.
    pub fn drain(mut self, seconds: u32) -> anyhow::Result<()> {
        let request = [&DRAIN[..], &seconds.to_be_bytes()].concat();
        self.0.get_mut().write_all(&request).context("the daemon has stopped")?;
        // Reports may come first.
        while self.read_line().context("the daemon has not agreed to drain")? != DRAINING {}
        let limit = Duration::from_secs(seconds.into()) + IO_TIMEOUT;
        self.0.get_ref().set_read_timeout(Some(limit))?;
        self.0.fill_buf().context("the daemon has not exited in time; see its log")?;
        Ok(())
    }

    fn read_line(&mut self) -> anyhow::Result<String> {
        let mut line = String::new();
        let read = self.0.by_ref().take(MAX_REPORT_BYTES).read_line(&mut line);
        ensure!(read.context("the daemon does not answer")? > 0, "the daemon has stopped");
        Ok(line)
    }
}

#[cfg(test)]
pub(crate) mod fuzz;
