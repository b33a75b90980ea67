//! `Sandbox 1`: confines the daemon, so that whoever takes it over gets little else.
//!
//! `files` limits what it can open with Landlock, and `system_calls` what it can ask of the kernel
//! with seccomp. Both hold for every thread, since they are applied before there is a second one, and
//! neither can be undone. The `deputy` reaches the few files that Landlock cannot name.

pub(crate) mod deputy;
mod files;
mod system_calls;
#[cfg(test)]
mod tests;

use std::fs;

use anyhow::{Context, ensure};
use tearless_torrc::{Config, Report, Sources};

use crate::supervisor;
use deputy::Deputy;
use files::Files;
use system_calls::Role;

/// Confines this process to what `config` needs. `report` is that of reading it from `sources`.
pub(super) fn confine(config: &Config, sources: &Sources, report: &Report) -> anyhow::Result<()> {
    // Landlock would leave out any thread that is already running.
    let threads = fs::read_dir("/proc/self/task").map_or(1, Iterator::count);
    ensure!(threads == 1, "this command runs other threads beside the daemon");
    confine_this_thread(config, sources, report)?;
    tracing::info!("The sandbox is on: seccomp and Landlock confine the daemon.");
    Ok(())
}

fn confine_this_thread(config: &Config, sources: &Sources, report: &Report) -> anyhow::Result<()> {
    // These remember what they have read.
    supervisor::user_name();
    config.threads();

    files::create_directories(config)?;
    let files = Files::of(config, sources, report);
    let deputy = Deputy::start(&files, config.options.disable_all_swap);
    let deputy = deputy.context("cannot start the process that opens its files")?;
    restrict(config, &files)?;
    tearless_host::file::appoint(deputy);
    Ok(())
}

/// Confines this process as [`confine`] does, but makes no directory and starts no deputy. Only the
/// kernel can say whether it will obey.
pub(super) fn rehearse(config: &Config, sources: &Sources, report: &Report) -> anyhow::Result<()> {
    restrict(config, &Files::of(config, sources, report))
}

fn restrict(config: &Config, files: &Files) -> anyhow::Result<()> {
    files.restrict().context("it needs Landlock, which is in Linux 5.13 and may be turned off")?;
    let role = Role::Daemon { compiles_puzzles: config.compiles_puzzles() };
    system_calls::restrict(role).context("it needs seccomp filters")
}
