//! A small process that opens, replaces and removes single files for a confined daemon.
//!
//! Landlock knows a file by its inode. An editor saves the torrc as a new one, and logrotate wants a new
//! log, so the daemon would need a right to their whole directories, which may be a home or `/tmp`.
//! The deputy goes by name instead, from a list that it has had since before the first packet came.
//! It takes the daemon for hostile, has no network, and ends when the daemon does.

#[cfg(test)]
pub(crate) mod fuzz;
mod messages;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{self, Path, PathBuf};
use std::sync::Mutex;

use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork};
use tearless_host::{file, lock};
use tearless_torrc::sandbox::{Usage, included_files};
use zeroize::Zeroizing;

use super::files::Files;
use super::system_calls::{self, Role};
use crate::logging::LOG_FILE_MODE;
use crate::process::runtime;
use messages::{Action, Request};

/// The daemon's way to its deputy.
pub(super) struct Deputy(Mutex<UnixStream>);

impl Deputy {
    /// Starts the process. No other thread may be running.
    #[allow(unsafe_code)]
    pub(super) fn start(files: &Files, locks_memory: bool) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: With one thread, no lock is held that the child would wait for.
        if let ForkResult::Parent { .. } = unsafe { fork() }? {
            return Ok(Self(ours.into()));
        }
        drop(ours);
        let _the_daemon_notices = catch_unwind(AssertUnwindSafe(|| -> anyhow::Result<()> {
            let socket = leave_daemon(theirs)?;
            if locks_memory {
                runtime::lock_memory()?;
            }
            system_calls::restrict(Role::Deputy)?;
            let mut office = Office { files, included: HashSet::new() };
            loop {
                let outcome = office.carry_out(&Request::read(&mut &socket)?);
                messages::send_outcome(&socket, outcome)?;
            }
        }));
        // SAFETY: It ends the process at once. No destructor may run, or it would undo the daemon's work.
        unsafe { libc::_exit(0) }
    }

    fn ask(&self, path: &Path, action: Action) -> io::Result<Option<File>> {
        let request = Request { path: path::absolute(path)?, action }.encode()?;
        let socket = lock(&self.0);
        let outcome = messages::send_request(&socket, &request)
            .and_then(|()| messages::receive_outcome(&socket));
        outcome.map_err(|_| io::Error::other("the sandbox's second process has ended; restart"))?
    }
}

impl file::Deputy for Deputy {
    fn open(&self, path: &Path) -> io::Result<File> {
        self.ask(path, Action::Open)?.ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))
    }

    fn replace(&self, path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
        self.ask(path, Action::Replace { mode, contents: Zeroizing::new(contents.into()) })
            .map(drop)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.ask(path, Action::Remove).map(drop)
    }
}

/// Lets go of all that the daemon has open, such as its lock and its launcher's pipes, and returns the
/// socket. Signals that are sent to all of the daemon's processes are for the daemon.
#[allow(unsafe_code)]
fn leave_daemon(socket: UnixStream) -> io::Result<UnixStream> {
    let null = File::options().write(true).open("/dev/null")?;
    dup2_stdin(&socket)?;
    dup2_stdout(&null)?;
    dup2_stderr(&null)?;
    drop((socket, null));
    // SAFETY: This process never returns to the code that owns those descriptors, and ignoring a
    // signal runs no code.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0);
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
            libc::signal(signal, libc::SIG_IGN);
        }
    }
    rustix::thread::set_name(c"tearless-files")?;
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// What the deputy knows.
struct Office<'a> {
    files: &'a Files,
    /// What the `%include` patterns stood for when last they were expanded.
    included: HashSet<PathBuf>,
}

impl Office<'_> {
    /// `None` is a refusal.
    fn carry_out(
        &mut self,
        Request { path, action }: &Request,
    ) -> Option<io::Result<Option<File>>> {
        let files = self.files;
        let is_for = |is_meant: fn(&Usage) -> bool| {
            files.0.iter().any(|(listed, usage)| listed == path && is_meant(usage))
        };
        let is_published = is_for(|usage| *usage == Usage::Publish);
        // A configuration may name a device such as /dev/null, which must not be destroyed.
        let kind = fs::symlink_metadata(path).map(|found| found.file_type());
        let is_device = kind.as_ref().is_ok_and(|it| it.is_char_device() || it.is_block_device());
        let is_socket = kind.is_ok_and(|it| it.is_socket());
        match action {
            Action::Open if is_for(|usage| *usage == Usage::Log) => {
                let mut options = File::options();
                options.append(true).create(true).mode(LOG_FILE_MODE);
                Some(file::open_file_or_pipe(path, &options).map(Some))
            }
            Action::Open
                if is_published
                    || is_for(|usage| *usage == Usage::Read)
                    || self.is_included(path) =>
            {
                Some(file::open(path, File::options().read(true)).map(Some))
            }
            Action::Replace { mode, contents } if is_published && !is_device => {
                Some(file::replace(path, contents, mode & 0o666).map(|()| None))
            }
            Action::Remove
                if (is_published && !is_device)
                    || (is_socket && is_for(|usage| matches!(usage, Usage::Listen(_)))) =>
            {
                Some(fs::remove_file(path).map(|()| None))
            }
            _ => None,
        }
    }

    fn is_included(&mut self, path: &Path) -> bool {
        if !self.included.contains(path) {
            let patterns = self.files.0.iter().filter(|(_, usage)| *usage == Usage::Include);
            self.included = patterns.flat_map(|(pattern, _)| included_files(pattern)).collect();
        }
        self.included.contains(path)
    }
}
