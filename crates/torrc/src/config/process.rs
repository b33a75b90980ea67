//! Options about the process itself: whose it is, and how it is supervised.

use std::path::PathBuf;

use nix::unistd::User;

use super::value;
use crate::{Report, Settings, quote};

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub user: Option<User>,
    /// Whether `user` may still listen on ports below 1024. `None` is only if one is configured.
    pub keep_bind_capabilities: Option<bool>,
    pub run_as_daemon: bool,
    pub pid_file: Option<PathBuf>,
    pub disable_debugger_attachment: bool,
    pub reload_torrc_on_sighup: bool,
}

impl Process {
    pub fn take_from(settings: &mut Settings, report: &mut Report) -> Self {
        let user = settings.parse("User", report, account);
        let keep = settings.parse("KeepBindCapabilities", report, value::auto_flag);
        let pid_file = settings.take_one("PidFile").and_then(|line| value::path(&line, report));
        let mut flag = |name, default| settings.parse(name, report, value::flag).unwrap_or(default);
        Self {
            user,
            keep_bind_capabilities: keep.flatten(),
            run_as_daemon: flag("RunAsDaemon", false),
            pid_file,
            disable_debugger_attachment: flag("DisableDebuggerAttachment", true),
            reload_torrc_on_sighup: flag("__ReloadTorrcOnSIGHUP", true),
        }
    }
}

pub fn account(name: &str) -> Result<User, String> {
    match User::from_name(name) {
        Ok(Some(user)) => Ok(user),
        Ok(None) => Err(format!("there is no user {}; create it, or name another", quote(name))),
        Err(error) => Err(format!("cannot look up the user {}: {error}", quote(name))),
    }
}

/// A process id. tor lets a description follow it, after a space or a colon.
pub fn id(text: &str) -> Result<u32, String> {
    value::number(text.split([' ', ':']).next().unwrap_or(text), 1..=i32::MAX.unsigned_abs())
}
