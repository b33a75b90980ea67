//! Deals with whoever started the daemon: systemd (`sd_notify(3)`), the process that waits for
//! `RunAsDaemon`, a script that reads the `PidFile`, or a controller that owns it.

pub(crate) mod detach;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use nix::unistd::{Uid, User};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{SocketType, sockopt};
use rustix::process::{Pid, test_kill_process};
use sd_notify::NotifyState;
use tearless_host::file;
use tearless_torrc::directories::Rehearsal;

const OWNER_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The listeners are open, or a reload is over. The network may not be reachable yet.
pub(crate) fn ready() {
    notify(&[NotifyState::Ready]);
    detach::release_parent();
}

pub(crate) fn reloading() {
    let mut states = vec![NotifyState::Reloading];
    states.extend(NotifyState::monotonic_usec_now().ok());
    notify(&states);
}

pub(crate) fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Asks systemd not to kill the daemon during a drain that may last for `limit`.
pub(crate) fn draining(limit: Duration) {
    let allowance = limit.saturating_add(Duration::from_secs(10)).as_micros();
    // The library's own form of this message holds only 71 minutes.
    let extension = format!("EXTEND_TIMEOUT_USEC={}", allowance.min(i64::MAX as u128));
    notify(&[NotifyState::Custom(&extension)]);
}

/// Never ends. It runs among the daemon's other tasks, so it starves if they are stuck.
pub(crate) async fn feed_watchdog() {
    let mut microseconds = 0;
    if !sd_notify::watchdog_enabled(false, &mut microseconds) || microseconds == 0 {
        return std::future::pending().await;
    }
    loop {
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(Duration::from_micros(microseconds) / 3).await;
    }
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::warn!("Cannot reach systemd through NOTIFY_SOCKET: {error}.");
    }
}

/// Waits until `process` has ended. Not every system can report that of a stranger, so this asks.
pub(crate) async fn process_ended(process: u32) {
    let Some(pid) = i32::try_from(process).ok().and_then(Pid::from_raw) else { return };
    // Another user's process gives a different error: that we may not signal it.
    while test_kill_process(pid) != Err(Errno::SRCH) {
        tokio::time::sleep(OWNER_CHECK_INTERVAL).await;
    }
}

/// The socket that `__OwningControllerFD` names. No file may have been opened yet, or the number could
/// be that of one of ours.
pub(crate) fn inherited_socket(number: RawFd) -> anyhow::Result<UnixStream> {
    // SAFETY: Nothing in this process closes a descriptor that it has inherited. If there is none of
    // this number, the first call below fails.
    #[allow(unsafe_code)]
    let inherited = unsafe { BorrowedFd::borrow_raw(number) };
    let take = || -> io::Result<UnixStream> {
        if sockopt::socket_type(inherited)? != SocketType::STREAM {
            return Err(io::Error::other("it is not a stream"));
        }
        // A pluggable transport must not inherit control of the daemon.
        fcntl_setfd(inherited, FdFlags::CLOEXEC)?;
        let socket = UnixStream::from(inherited.try_clone_to_owned()?);
        socket.set_nonblocking(true)?;
        Ok(socket)
    };
    take().with_context(|| {
        format!(
            "Cannot use __OwningControllerFD {number}; it must be an inherited, connected socket"
        )
    })
}

/// The name of the user that we run as. It is looked up once, since a sandbox hides the list of users.
pub(crate) fn user_name() -> &'static str {
    static NAME: LazyLock<Option<User>> =
        LazyLock::new(|| User::from_uid(Uid::effective()).ok().flatten());
    NAME.as_ref().map_or("", |user| &user.name)
}

/// A file that names this process. It is removed when this is dropped.
pub(crate) struct PidFile {
    path: PathBuf,
}

impl PidFile {
    pub(crate) fn write(path: &Path) -> anyhow::Result<Self> {
        let opened = file::open(path, File::options().write(true).create(true).truncate(true));
        let written = opened.and_then(|mut file| file.write_all(pid_line().as_bytes()));
        written.with_context(|| Self::cannot_write(path))?;
        Ok(Self { path: path.to_owned() })
    }

    /// Fails where [`Self::write`] would, and changes nothing.
    pub(crate) fn rehearse(path: &Path, disk: &Rehearsal) -> anyhow::Result<()> {
        let has_room = |()| if path.exists() { Ok(()) } else { disk.check_space(path) };
        disk.open_for_writing(path).and_then(has_room).with_context(|| Self::cannot_write(path))
    }

    fn cannot_write(path: &Path) -> String {
        format!(
            "Cannot write the PidFile {path:?}; its directory must exist, and both must be writable"
        )
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        // The path may since have been taken by another daemon, or be `/dev/null`.
        let ours = pid_line().into_bytes();
        let is_ours = file::read(&self.path, ours.len()).is_ok_and(|found| found == ours);
        if is_ours && let Err(error) = file::remove(&self.path) {
            tracing::warn!("Cannot remove the PidFile {:?}: {error}", self.path);
        }
    }
}

fn pid_line() -> String {
    format!("{}\n", std::process::id())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_file_is_removed_only_while_it_names_this_process() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("pid");
        let file = PidFile::write(&path).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap().trim().parse(), Ok(std::process::id()));
        drop(file);
        assert!(!path.exists());

        let file = PidFile::write(&path).unwrap();
        fs::write(&path, "0\n").unwrap();
        drop(file);
        assert!(path.exists());
    }
}
