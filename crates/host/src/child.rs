//! Another program that runs for as long as its owner does.
//!
//! Nothing here handles SIGCHLD, since a library must leave the process's signals alone.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tokio::net::unix::pipe::Receiver;

use crate::Backoff;

const FIRST_LOOK: Duration = Duration::from_millis(10);
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(10);

/// A running program. Dropping this kills it and the programs that it has started, and returns once
/// it is dead. Its standard input is open until then, so it can also tell when this process has died.
pub struct Child {
    /// It is `None` only while this is being dropped.
    process: Option<std::process::Child>,
    /// Its id, and that of its process group. It is not reaped before the drop, so nobody else gets it.
    id: Pid,
}

/// What a program writes.
pub struct ChildOutput {
    /// Its standard output.
    pub stdout: Receiver,
    /// Its standard error.
    pub stderr: Receiver,
}

impl Child {
    /// Starts `command` in a process group of its own. It must be called inside a tokio runtime.
    pub fn spawn(command: &mut Command) -> io::Result<(Self, ChildOutput)> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.process_group(0).spawn()?;
        let stdout = process.stdout.take().map(OwnedFd::from);
        let stderr = process.stderr.take().map(OwnedFd::from);
        let child = Self { id: Pid::from_child(&process), process: Some(process) };
        let open =
            |pipe: Option<OwnedFd>| Receiver::from_owned_fd(pipe.ok_or(io::ErrorKind::BrokenPipe)?);
        Ok((child, ChildOutput { stdout: open(stdout)?, stderr: open(stderr)? }))
    }

    /// Waits until it has ended, and says how, in words that can follow its name. It looks ever more
    /// seldom, so call it anew when there is a sign of the end.
    pub async fn ended(&self) -> String {
        let mut looks = Backoff::new(FIRST_LOOK, LONGEST_BETWEEN_LOOKS);
        loop {
            if let Some(how) = self.ending() {
                return how;
            }
            looks.wait().await;
        }
    }

    fn ending(&self) -> Option<String> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let Ok(status) = waitid(WaitId::Pid(self.id), peek) else {
            // The program that embeds us has reaped it.
            return Some("has ended".to_owned());
        };
        let status = status?;
        Some(match (status.exit_status(), status.terminating_signal()) {
            (Some(code), _) => format!("has exited with status {code}"),
            (_, Some(signal)) => format!("was killed by signal {signal}"),
            _ => "has ended".to_owned(),
        })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if waitid(WaitId::Pid(self.id), peek).is_err() {
            // Someone else has reaped it, so its id may no longer be its own.
            return;
        }
        let _group_is_empty = kill_process_group(self.id, Signal::KILL);
        if process.kill().is_ok() {
            let _status = process.wait();
        } else {
            // It runs as another user. Waiting closes its standard input, which tells it to exit.
            drop(std::thread::Builder::new().spawn(move || process.wait()));
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    fn shell(script: &str) -> (Child, ChildOutput) {
        Child::spawn(Command::new("/bin/sh").args(["-c", script])).unwrap()
    }

    #[tokio::test]
    async fn an_ending_is_told_even_if_another_program_keeps_the_pipes_open() {
        assert_eq!(shell("sleep 1000 & exit 3").0.ended().await, "has exited with status 3");
        assert_eq!(shell("kill -9 $$").0.ended().await, "was killed by signal 9");
    }

    #[tokio::test]
    async fn dropping_kills_a_stubborn_program_and_what_it_has_started() {
        let (child, mut output) = shell("trap '' TERM; sleep 1000 & echo; wait");
        assert_eq!(output.stdout.read_u8().await.unwrap(), b'\n');
        let id = child.id;
        drop(child);
        assert!(rustix::process::test_kill_process(id).is_err());
        // The pipe ends only when `sleep` has ended too.
        assert_eq!(output.stdout.read(&mut [0]).await.unwrap(), 0);
    }
}
