//! Gives the service one core, and everything else the others.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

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

    /// What `start` starts stays on the service's core.
    pub(super) fn for_service<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        sched_setaffinity(None, &self.service)?;
        let started = start();
        sched_setaffinity(None, &self.others)?;
        started
    }
}
