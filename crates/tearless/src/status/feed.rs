//! Reads a daemon's reports on a thread of its own. A frozen daemon can block even the attempt to
//! connect, and whoever waits for it must be able to give up.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Result, bail};
use tearless_daemon::status::Report;

use crate::find::WhichDaemon;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A report each second, or why there is none. It finds the daemon again if that comes back.
pub struct Feed(Receiver<Result<Report>>);

/// The daemon has sent nothing for this long.
#[derive(Debug)]
pub struct Silent(Duration);

impl Feed {
    pub fn start(daemon: WhichDaemon) -> Self {
        let (sender, receiver) = sync_channel(1);
        thread::spawn(move || {
            while let Err(error) = pass_on(&daemon, &sender)
                && sender.send(Err(error)).is_ok()
            {
                thread::sleep(RETRY_INTERVAL);
            }
        });
        Self(receiver)
    }

    /// The error is [`Silent`] if nothing comes within `patience`.
    pub fn next(&self, patience: Duration) -> Result<Report> {
        match self.0.recv_timeout(patience) {
            Ok(outcome) => outcome,
            Err(RecvTimeoutError::Timeout) => Err(Silent(patience).into()),
            Err(RecvTimeoutError::Disconnected) => bail!("cannot read the daemon's reports"),
        }
    }
}

/// Returns `Ok` once nobody wants more reports.
fn pass_on(daemon: &WhichDaemon, sender: &SyncSender<Result<Report>>) -> Result<()> {
    let mut reports = daemon.connect()?;
    while sender.send(Ok(reports.receive()?)).is_ok() {}
    Ok(())
}

impl fmt::Display for Silent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the daemon has not answered for {} seconds, so its services are down. It is frozen, \
             or starved of CPU time. If that lasts, kill it and start it again.",
            self.0.as_secs()
        )
    }
}

impl std::error::Error for Silent {}
