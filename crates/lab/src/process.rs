//! Child processes and temporary directories that cannot outlive this process by accident.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(100);
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// A shell that runs a script once this process has gone, unless it is dismissed first.
///
/// It waits on a pipe, which the kernel closes however we end. That covers what destructors and
/// signal handlers cannot: SIGKILL, aborts, and values held in statics.
#[derive(Debug)]
struct Watchdog(Child);

impl Watchdog {
    /// `script` sees `argument` as `$1`.
    fn start(script: &str, argument: &Path) -> Result<Self> {
        let shell = Command::new("/bin/sh")
            .args(["-c", &format!("read -r _ || {{ {script}; }}"), "lab-watchdog"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // It leaves the terminal's foreground group, or Ctrl-C would end it along with us.
            .process_group(0)
            .spawn();
        Ok(Self(shell.context("cannot run /bin/sh")?))
    }

    fn dismiss(&mut self) {
        if let Some(mut pipe) = self.0.stdin.take() {
            let _ = pipe.write_all(b"\n");
        }
        let _ = self.0.wait();
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.dismiss();
    }
}

/// A private temporary directory, removed on drop or soon after this process dies.
#[derive(Debug)]
pub struct Scratch {
    directory: TempDir,
    _watchdog: Watchdog,
}

impl Scratch {
    /// Creates one under the system's temporary directory.
    pub fn new() -> Result<Self> {
        Self::under(&std::env::temp_dir())
    }

    /// Creates one whose files stay in memory, if the system has such a place.
    pub(crate) fn in_memory() -> Result<Self> {
        Self::under(Path::new("/dev/shm")).or_else(|_| Self::new())
    }

    fn under(parent: &Path) -> Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("tearless-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .context("cannot create a temporary directory")?;
        // The pause lets other watchdogs end the processes that still write here.
        let watchdog = Watchdog::start(r#"sleep 1; rm -rf -- "$1""#, directory.path())?;
        Ok(Self { directory, _watchdog: watchdog })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

/// A process group that is killed if this process ends while the value is alive.
#[derive(Debug)]
pub(crate) struct Group(Watchdog);

impl Group {
    pub(crate) fn new() -> Result<Self> {
        // The watchdog leads the group and signals it as "my own", so no stale id is ever used.
        Watchdog::start("kill -s KILL 0", Path::new("")).map(Self)
    }

    /// Starts `command` in the group, appending all its output to `log`.
    pub(crate) fn spawn(&self, command: &mut Command, log: &Path) -> Result<Process> {
        let output = File::options().create(true).append(true).open(log);
        let output = output.with_context(|| format!("cannot write {}", log.display()))?;
        let child = command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .process_group(Pid::from_child(&self.0.0).as_raw_pid())
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Process { child, log: log.to_owned(), kill_on_drop: true })
    }
}

/// A child that is killed and reaped on drop.
#[derive(Debug)]
pub(crate) struct Process {
    child: Child,
    log: PathBuf,
    kill_on_drop: bool,
}

impl Process {
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn log(&self) -> &Path {
        &self.log
    }

    /// Fails, quoting the log, if the process has ended.
    pub(crate) fn check_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            None => Ok(()),
            Some(status) => bail!("a process ended ({status}); {}", self.log_excerpt()),
        }
    }

    pub(crate) fn log_excerpt(&self) -> String {
        format!("{} ends with:\n{}", self.log.display(), log_tail(&self.log, 12))
    }

    pub(crate) fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once reaped, the id may be someone else's.
        if self.child.try_wait()?.is_none() {
            self.signal_unreaped(signal)?;
        }
        Ok(())
    }

    /// Signals a process that has never been seen to end, so that its id is still its own.
    pub(crate) fn signal_unreaped(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub(crate) fn wait(&mut self, timeout: Duration) -> Result<ExitStatus> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            if Instant::now() > deadline {
                bail!("a process did not end within {timeout:?}; {}", self.log_excerpt());
            }
            thread::sleep(POLL_INTERVAL / 10);
        }
    }

    /// Asks the process to save its state and end, and waits for that.
    pub(crate) fn terminate(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        self.wait(EXIT_TIMEOUT)
    }

    pub(crate) fn leave_running(mut self) {
        self.kill_on_drop = false;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.kill_on_drop {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

/// The last `count` lines of a log file, or nothing if it cannot be read.
pub fn log_tail(log: &Path, count: usize) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_group_is_killed_when_its_owners_pipe_closes() {
        let directory = tempfile::tempdir().unwrap();
        let mut group = Group::new().unwrap();
        let mut sleeper =
            group.spawn(Command::new("sleep").arg("600"), &directory.path().join("log")).unwrap();
        drop(group.0.0.stdin.take());
        assert_eq!(sleeper.wait(EXIT_TIMEOUT).unwrap().signal(), Some(Signal::KILL.as_raw()));
    }

    #[test]
    fn an_early_exit_is_reported_with_the_log() {
        let directory = tempfile::tempdir().unwrap();
        let group = Group::new().unwrap();
        let mut failing = group
            .spawn(Command::new("sh").args(["-c", "echo bad >&2"]), &directory.path().join("log"))
            .unwrap();
        failing.wait(EXIT_TIMEOUT).unwrap();
        assert!(failing.check_running().unwrap_err().to_string().ends_with("\nbad"));
    }
}
