//! The list of a network's processes, by which a later command finds and ends them.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use crate::process::POLL_INTERVAL;

const TIMEOUT_PER_SIGNAL: Duration = Duration::from_secs(5);

pub(crate) fn path(root: &Path) -> PathBuf {
    root.join("processes")
}

/// Names a running process by its id, its start time and the boot, since ids alone are reused.
fn identity(pid: Pid) -> Option<String> {
    let pid = pid.as_raw_pid();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // These are fields 3, 20 and 22 of proc_pid_stat(5). The name before them may hold anything,
    // so they are counted from its end.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let state = fields.next()?;
    let threads = fields.nth(16)?;
    let start_time = fields.nth(1)?;
    // The state is the first thread's, and the sockets stay open until the last has gone.
    (state != "Z" || threads != "1").then(|| format!("{pid} {start_time} {}", boot.trim()))
}

pub(crate) fn write(root: &Path, ids: impl IntoIterator<Item = u32>) -> Result<()> {
    let pids = ids.into_iter().filter_map(|id| Pid::from_raw(id.try_into().ok()?));
    let lines: String = pids.filter_map(identity).map(|line| line + "\n").collect();
    fs::write(path(root), lines).with_context(|| format!("cannot write in {}", root.display()))
}

/// The recorded processes that still run.
pub(crate) fn survivors(root: &Path) -> Result<Vec<Pid>> {
    let record = fs::read_to_string(path(root))
        .with_context(|| format!("`lab up` has started no network in {}", root.display()))?;
    let surviving = |line: &str| {
        let id = line.split(' ').next()?.parse().ok().filter(|id| *id > 0)?;
        Pid::from_raw(id).filter(|pid| identity(*pid).as_deref() == Some(line))
    };
    Ok(record.lines().filter_map(surviving).collect())
}

/// Ends the processes that [`up`](crate::up) left running in `root`, and says how many there were.
pub fn down(root: &Path) -> Result<usize> {
    let count = survivors(root)?.len();
    for signal in [Signal::TERM, Signal::KILL] {
        for pid in survivors(root)? {
            // One that resists, or is not ours to signal, is reported below.
            let _ = kill_process(pid, signal);
        }
        let deadline = Instant::now() + TIMEOUT_PER_SIGNAL;
        while Instant::now() < deadline {
            if survivors(root)?.is_empty() {
                return Ok(count);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
    let left: Vec<_> = survivors(root)?.iter().map(|pid| pid.as_raw_pid()).collect();
    bail!("cannot end processes {left:?}; run this as the user who started them")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::process::Group;

    #[test]
    fn down_ends_a_recorded_process_but_not_a_later_one_with_the_same_id() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        let group = Group::new().unwrap();
        let mut sleeper = group.spawn(Command::new("sleep").arg("600"), &root.join("log")).unwrap();

        write(root, [sleeper.id()]).unwrap();
        let record = fs::read_to_string(path(root)).unwrap();
        fs::write(path(root), record.replacen(' ', " 1", 1)).unwrap();
        assert_eq!(down(root).unwrap(), 0);
        assert!(sleeper.check_running().is_ok());

        fs::write(path(root), record).unwrap();
        assert_eq!(down(root).unwrap(), 1);
        assert!(sleeper.check_running().is_err());
    }
}
