//! Running a command in a network namespace that has only loopback, so that no test can reach
//! the public Tor network or collide with the machine's own ports.

mod loopback;

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::own_path;

/// The task by which xtask calls itself once it is inside the namespace.
pub const ENTER: &str = "enter-namespace";

/// A command that runs its further arguments in a new namespace, if this user may make one.
pub fn wrapper() -> Result<Option<Command>> {
    let xtask = own_path()?;
    let wrapper = |flags: &[&str]| {
        let mut command = Command::new("unshare");
        command.args(flags).arg(xtask).arg(ENTER);
        command
    };
    let ways = [&["--net"][..], &["--net", "--user", "--map-root-user"]];
    let works =
        |flags: &&[&str]| wrapper(flags).arg("true").output().is_ok_and(|o| o.status.success());
    Ok(ways.into_iter().find(works).map(wrapper))
}

/// Brings loopback up and becomes `command`.
pub fn enter(command: &[String]) -> Result<()> {
    let (program, arguments) = command.split_first().context("no command to run")?;
    loopback::raise().context("cannot bring the loopback interface up")?;
    Err(Command::new(program).args(arguments).exec()).context(format!("cannot run {program}"))
}
