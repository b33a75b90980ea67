//! `RunAsDaemon`: the program starts a copy of itself in a new session, and exits once that copy is
//! ready. Until then the copy writes to the console, and a failure gives its exit code.
//!
//! The copy's standard input is a socket. It carries a piped torrc one way, and one byte back.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::process::{self, Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};

/// Holds the id of the process that waits.
const PARENT: &str = "TEARLESS_WAITING_PARENT";

static PARENT_WAITS: AtomicBool = AtomicBool::new(false);

/// If this is the copy, leaves the terminal's session and returns true.
pub(crate) fn resume() -> bool {
    let is_copy = std::env::var(PARENT).is_ok_and(|id| id == parent_id().to_string());
    if is_copy {
        let _only_a_group_leader_fails = rustix::process::setsid();
        PARENT_WAITS.store(true, Ordering::Relaxed);
    }
    is_copy
}

/// Starts the copy, and returns the exit code for this process.
pub(crate) fn start_copy(arguments: &[OsString], piped_torrc: &[u8]) -> anyhow::Result<ExitCode> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut copy = Command::new(std::env::current_exe()?)
        .args(arguments)
        .env(PARENT, process::id().to_string())
        .stdin(OwnedFd::from(theirs))
        .spawn()
        .context("Cannot start in the background; set RunAsDaemon 0")?;
    let sent = ours.write_all(piped_torrc).and_then(|()| ours.shutdown(Shutdown::Write));
    if sent.and_then(|()| ours.read_exact(&mut [0])).is_ok() {
        return Ok(ExitCode::SUCCESS);
    }
    match copy.wait()? {
        status if status.code().is_none() => {
            bail!("The daemon ended before it was ready: {status}")
        }
        status => Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}

/// Lets the process that waits exit, if there is one.
pub(super) fn release_parent() {
    if !PARENT_WAITS.swap(false, Ordering::Relaxed) {
        return;
    }
    let release = || -> io::Result<()> {
        // A script that captures our output goes on only once nobody holds it open.
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdout(&null)?;
        dup2_stderr(&null)?;
        rustix::io::write(io::stdin(), b"\n")?;
        Ok(dup2_stdin(&null)?)
    };
    if let Err(error) = release() {
        tracing::warn!("Cannot tell the process that started us to exit: {error}.");
    }
}
