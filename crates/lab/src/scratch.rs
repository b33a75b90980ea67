//! Temporary directories that go away however this process ends.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::Watchdog;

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
