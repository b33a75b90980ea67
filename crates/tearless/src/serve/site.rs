//! One served backend, its directory, and the options under which a daemon hosts it.

use std::ffi::OsString;
use std::fs;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tearless_torrc::{Entry, Sources};

use super::target::Target;
use crate::user_state;

/// Stands for a torrc with no options, so that none is looked for in the usual places.
pub(super) const NO_FILE: &str = "/dev/null";
pub(super) const STATUS_SOCKET: &str = "tearless-status";

/// One backend, and the directory that has its key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Site {
    /// This is no `PathBuf`, because that cannot be sent as JSON unless it is UTF-8.
    directory: OsString,
    pub(super) target: Target,
    pub(super) onion_port: NonZeroU16,
}

impl Site {
    pub(super) fn new(directory: PathBuf, target: Target, onion_port: NonZeroU16) -> Self {
        Self { directory: directory.into(), target, onion_port }
    }

    pub(super) fn directory(&self) -> &Path {
        Path::new(&self.directory)
    }

    pub(super) fn service_directory(&self) -> PathBuf {
        self.directory().join("service")
    }

    /// The options that host it.
    pub(super) fn options(&self) -> [Entry; 3] {
        [
            Entry::new("HiddenServiceDir", self.service_directory()),
            Entry::new(
                "HiddenServicePort",
                format!("{} {}", self.onion_port, self.target.in_torrc),
            ),
            Entry::new("HiddenServiceOnionPass", "pow"),
        ]
    }

    /// The configuration of a daemon in `data_directory` that hosts only this site, and otherwise
    /// follows `torrc`.
    pub(super) fn daemon_sources(&self, torrc: Option<&Path>, data_directory: &Path) -> Sources {
        let mut options =
            vec![Entry::new("DataDirectory", data_directory), Entry::new("SocksPort", "0")];
        options.extend(self.options());
        Sources {
            defaults: Some(NO_FILE.into()),
            torrc: Some(torrc.unwrap_or(Path::new(NO_FILE)).into()),
            command_line: options,
            ..Sources::default()
        }
    }
}

/// Every directory that the command has made by default: those of ports, and those of networks.
pub(super) fn all_directories() -> impl Iterator<Item = PathBuf> {
    let root = user_state::directory("serve");
    root.into_iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path())
}

/// Does what SIGTERM does, so that this command's site is withdrawn and its daemon saves its guards.
pub(super) fn stop_process() {
    if kill_process(getpid(), Signal::TERM).is_err() {
        std::process::exit(1);
    }
}
