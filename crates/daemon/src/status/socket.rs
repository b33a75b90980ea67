//! The socket in the data directory through which `tearless status` finds a daemon.
//!
//! Whoever connects gets a report as a line of JSON at once, and another each second that it stays,
//! since a report holds running counts. Only the daemon's user can connect, as it names the services.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use tearless_host::Connection;
use tearless_onion::inspect::Inspector;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::report::{FORMAT, Report};
use super::reporter::Reporter;
use crate::socket::{ListenerKind, Socket};

pub(crate) const NAME: &str = "tearless-status";
/// The longest path that every system accepts for a socket.
const MAX_PATH_BYTES: usize = 103;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const IO_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPORT_BYTES: u64 = 64 << 20;

pub(crate) fn open(data_directory: &Path) -> anyhow::Result<Socket> {
    let path = data_directory.join(NAME);
    let socket = with_short_path(data_directory, NAME, |alias| {
        Socket::private(ListenerKind::Status, &path, alias)
    });
    socket.with_context(|| format!("cannot listen on {path:?}"))
}

/// Calls `act` with a path to the socket `name` that is short enough. On Linux, an open directory has a
/// short name however deep it lies.
pub(crate) fn with_short_path<T>(
    directory: &Path,
    name: &str,
    act: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let path = directory.join(name);
    if path.as_os_str().len() <= MAX_PATH_BYTES || !cfg!(target_os = "linux") {
        return act(&path);
    }
    let directory = File::open(directory)?;
    act(&PathBuf::from(format!("/proc/self/fd/{}/{name}", directory.as_raw_fd())))
}

/// Answers on `socket` for ever.
pub(crate) async fn accept(socket: Socket, inspector: Inspector, reporter: Reporter) {
    let answer = |stream, _| {
        let reporter = reporter.clone();
        Some(async move { drop(keep_reporting(stream, &reporter).await) })
    };
    socket.serve(&inspector, answer).await;
}

async fn keep_reporting(mut stream: Connection, reporter: &Reporter) -> io::Result<()> {
    // A backend that works is tried once, as each attempt may leave a line in its log.
    let mut only_failed = false;
    loop {
        reporter.check_backends(only_failed).await;
        only_failed = true;
        let line = reporter.report().to_json() + "\n";
        timeout(IO_TIMEOUT, stream.write_all(line.as_bytes())).await??;
        // The reader sends nothing, so any read that ends means that it has gone.
        if timeout(REPORT_INTERVAL, stream.read_u8()).await.is_ok() {
            return Ok(());
        }
    }
}

/// A running daemon's reports. Its calls block.
pub struct Reports(BufReader<UnixStream>);

impl Reports {
    /// Connects to the daemon that has this `DataDirectory`.
    pub fn open(data_directory: &Path) -> io::Result<Self> {
        let stream = with_short_path(data_directory, NAME, |path| UnixStream::connect(path))?;
        stream.set_read_timeout(Some(IO_TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The first comes at once, and then one each second.
    pub fn receive(&mut self) -> anyhow::Result<Report> {
        let line = self.read_line()?;
        let report = serde_json::from_str(&line).ok().filter(|r: &Report| r.format == FORMAT);
        report.context("the daemon is of another version; restart it, or use its own executable")
    }

    fn read_line(&mut self) -> anyhow::Result<String> {
        let mut line = String::new();
        let read = self.0.by_ref().take(MAX_REPORT_BYTES).read_line(&mut line);
        ensure!(read.context("the daemon does not answer")? > 0, "the daemon has stopped");
        Ok(line)
    }
}
