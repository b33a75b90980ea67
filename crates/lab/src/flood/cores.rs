//! Gives the service one core, and everything else the others.

use std::fs;

use anyhow::{Context, Result};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Clock ticks since the machine started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct CoreTime {
    pub(super) busy: u64,
    pub(super) all: u64,
}

pub(super) struct Cores {
    service: CpuSet,
    others: CpuSet,
}

impl Cores {
    /// Moves this thread, and so all that it starts from now on, off the service's core.
    pub(super) fn divide() -> Result<Self> {
        let mut others = sched_getaffinity(None)?;
        let last = (0..CpuSet::MAX_CPU).rfind(|&core| others.is_set(core)).context("no core")?;
        let mut service = CpuSet::new();
        service.set(last);
        if others.count() > 1 {
            others.unset(last);
        }
        sched_setaffinity(None, &others)?;
        Ok(Self { service, others })
    }

    pub(super) fn are_shared(&self) -> bool {
        self.service == self.others
    }

    /// Calls `start`, and all that it starts stays on the service's core.
    pub(super) fn for_service<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        sched_setaffinity(None, &self.service)?;
        let started = start();
        sched_setaffinity(None, &self.others)?;
        // A stock service's gateway is a thread of this process, and no part of the service.
        for thread in fs::read_dir("/proc/self/task")?.flatten() {
            let id = thread.file_name().to_str().and_then(|id| Pid::from_raw(id.parse().ok()?));
            if sched_getaffinity(id).is_ok_and(|cores| cores == self.service) {
                let _has_ended = sched_setaffinity(id, &self.others);
            }
        }
        started
    }

    /// The time of the lab's cores, whichever process used it.
    pub(super) fn time_of_lab(&self) -> Result<CoreTime> {
        Ok(core_time(&fs::read_to_string("/proc/stat")?, &self.others))
    }
}

/// Sums the lines of proc_stat(5) for `cores`. The fourth and fifth figures are idle time, and those
/// after the eighth are counted twice.
fn core_time(stat: &str, cores: &CpuSet) -> CoreTime {
    let mut time = CoreTime::default();
    for (name, figures) in stat.lines().filter_map(|line| line.split_once(' ')) {
        let core = name.strip_prefix("cpu").and_then(|number| number.parse().ok());
        if core.is_some_and(|core| core < CpuSet::MAX_CPU && cores.is_set(core)) {
            for (index, ticks) in figures.split(' ').take(8).enumerate() {
                let ticks: u64 = ticks.parse().unwrap_or(0);
                time.all += ticks;
                time.busy += if matches!(index, 3 | 4) { 0 } else { ticks };
            }
        }
    }
    time
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_labs_cores_count_and_waiting_for_a_disk_is_idle() {
        let stat =
            "cpu  9 9 9 9 9 9 9 9 9 9\ncpu0 1 2 3 40 50 4 5 6 7 8\ncpu1 9 9 9 9 9 9 9 9 9 9\n";
        let mut cores = CpuSet::new();
        cores.set(0);
        assert_eq!(core_time(stat, &cores), CoreTime { busy: 21, all: 111 });
    }
}
