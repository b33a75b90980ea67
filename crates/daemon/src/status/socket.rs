//! The socket in the data directory through which `tearless status` finds a daemon.
//!
//! It takes no commands. Whoever connects gets a report as a line of JSON at once, and another each
//! second. Only the daemon's user can connect, as a report names the services.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::join_all;
use tearless_host::Connection;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{FORMAT, Report, report};
use crate::daemon::Daemon;
use crate::listen::{Kind, Socket};

const NAME: &str = "tearless-status";
/// The longest that every system takes for a socket.
const MAX_PATH_BYTES: usize = 103;
const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_REPORT_BYTES: u64 = 64 << 20;

pub(crate) fn open(data_directory: &Path) -> anyhow::Result<Socket> {
    let path = data_directory.join(NAME);
    let socket =
        with_short_path(data_directory, |alias| Socket::private(Kind::Status, &path, alias));
    socket.with_context(|| format!("cannot listen on {path:?}"))
}

/// Linux can name a deep directory by a descriptor.
fn with_short_path<T>(directory: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = directory.join(NAME);
    if path.as_os_str().len() <= MAX_PATH_BYTES || !cfg!(target_os = "linux") {
        return act(&path);
    }
    let directory = File::open(directory)?;
    act(&PathBuf::from(format!("/proc/self/fd/{}/{NAME}", directory.as_raw_fd())))
}

pub(crate) async fn serve(socket: Socket, daemon: Arc<Daemon>) {
    let answer = |stream, _| {
        let daemon = daemon.clone();
        Some(async move { drop(keep_reporting(stream, &daemon).await) })
    };
    socket.serve(daemon.network.budget(), answer).await;
}

async fn keep_reporting(mut stream: Connection, daemon: &Daemon) -> io::Result<()> {
    // A backend that works is tried once, as each try may leave a line in its log.
    let mut only_failed = false;
    loop {
        let services = daemon.services.all();
        join_all(services.iter().map(|entry| entry.service.check_backends(only_failed))).await;
        only_failed = true;
        let line = report(daemon).to_json() + "\n";
        timeout(PATIENCE, stream.write_all(line.as_bytes())).await??;
        if timeout(INTERVAL, stream.read_u8()).await.is_ok() {
            return Ok(());
        }
    }
}

/// A running daemon's reports. Its calls block.
pub struct Reports(BufReader<UnixStream>);

impl Reports {
    /// Connects to the daemon that has this `DataDirectory`.
    pub fn open(data_directory: &Path) -> io::Result<Self> {
        let stream = with_short_path(data_directory, |path| UnixStream::connect(path))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The first comes at once, and then one each second.
    pub fn receive(&mut self) -> anyhow::Result<Report> {
        let mut line = String::new();
        let read = self.0.by_ref().take(MAX_REPORT_BYTES).read_line(&mut line);
        ensure!(read.context("the daemon does not answer")? > 0, "the daemon has stopped");
        let report = serde_json::from_str(&line).ok().filter(|r: &Report| r.format == FORMAT);
        report.context("the daemon is of another version; restart it, or use its own executable")
    }
}
