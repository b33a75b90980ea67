//! An instance's data directory, which is private and has one user at a time.
//!
//! Two users would overwrite each other's guards, and each would open its own link to them.

use std::fs::{DirBuilder, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tearless_host::file::{self, Locked};

/// How often a start tries for the lock while others are only asking about it, and the pause between.
const LOCK_TRIES: u32 = 500;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Why an instance cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The caller is not inside a tokio runtime.
    #[error("Tearless must be started inside a tokio runtime.")]
    NoRuntime,
    /// The field of the [`Config`](crate::Config) with this name has a value that cannot work.
    #[error("The setting {0} is out of range.")]
    OutOfRange(&'static str),
    /// The data directory or the cache directory cannot be created.
    #[error("Cannot create {0:?}: {1}. Check the path, and who owns the directory above it.")]
    Create(PathBuf, io::Error),
    /// Another instance, or tor, has this data directory.
    #[error(
        "Another Tearless or tor is using the data directory {0:?}. Stop it, or give this one its \
         own DataDirectory."
    )]
    InUse(PathBuf),
    /// This lock file cannot be opened or locked.
    #[error("Cannot lock {0:?}: {1}. Check who owns it, and that it is on a local file system.")]
    Lock(PathBuf, io::Error),
    /// The guards or vanguards in the data directory cannot be read. No new ones are drawn.
    #[error(transparent)]
    Guards(Box<dyn std::error::Error + Send + Sync>),
}

/// Holds a data directory until every clone is dropped, or until the process ends in any way.
///
/// [`Tor::new`](crate::Tor::new) takes one by itself. This is for a program that must hold the
/// directory before it has a runtime, and then calls [`Tor::with_lock`](crate::Tor::with_lock).
#[derive(Clone, Debug)]
pub struct DirectoryLock {
    _file: Arc<Locked>,
}

impl DirectoryLock {
    /// The name of the file that is locked.
    pub const FILE: &str = "lock";

    /// Whether an instance, or tor, holds `directory` now. This creates no file.
    pub fn is_taken(directory: &Path) -> bool {
        let file = file::open(&directory.join(Self::FILE), OpenOptions::new().read(true));
        // A shared lock tells a start, and another question, that nobody is using the directory.
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Locks `directory`, which must exist. It uses `flock` on the file `lock`, as tor does, so
    /// that each excludes the other.
    pub fn take(directory: &Path) -> Result<Self, StartError> {
        let path = directory.join(Self::FILE);
        for _ in 0..LOCK_TRIES {
            let file = file::open(&path, OpenOptions::new().write(true).create(true).mode(0o600));
            match file.and_then(Locked::take) {
                Ok(file) => return Ok(Self { _file: file.into() }),
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    return Err(StartError::Lock(path, error));
                }
                Err(_) if Self::is_taken(directory) => break,
                Err(_) => std::thread::sleep(LOCK_PAUSE),
            }
        }
        Err(StartError::InUse(directory.to_owned()))
    }
}

/// Creates `directory` for this user alone, unless it exists.
///
/// Parents are not created. A missing one is often a volume that is not mounted, and starting afresh
/// there would mean new guards, or a new address.
pub(crate) fn create_private(directory: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(directory) {
        Err(_) if directory.is_dir() => Ok(()),
        created => created,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_outwaits_whoever_only_asks_whether_the_directory_is_taken() {
        let home = tempfile::tempdir().unwrap();
        let asker = std::fs::File::create(home.path().join(DirectoryLock::FILE)).unwrap();
        asker.lock_shared().unwrap();
        assert!(!DirectoryLock::is_taken(home.path()));
        std::thread::spawn(move || {
            std::thread::sleep(5 * LOCK_PAUSE);
            asker.unlock().unwrap();
        });
        let _lock = DirectoryLock::take(home.path()).unwrap();
        assert!(DirectoryLock::is_taken(home.path()));
        assert!(matches!(DirectoryLock::take(home.path()), Err(StartError::InUse(_))));
    }
}
