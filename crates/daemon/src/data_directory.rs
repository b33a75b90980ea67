//! Keeps the data directory to one daemon at a time.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use tearless_host::file::Locked;

/// Holds a data directory until dropped, or until the process ends in any way.
#[derive(Debug)]
pub(crate) struct Lock {
    _file: Locked,
}

impl Lock {
    /// Uses `flock` on `lock`, as tor does, so that each excludes the other.
    pub(crate) fn take(directory: &Path) -> anyhow::Result<Self> {
        let path = directory.join("lock");
        let file = tearless_host::file::open(
            &path,
            OpenOptions::new().write(true).create(true).truncate(false).mode(0o600),
        );
        let file = file.with_context(|| format!("Cannot open {path:?}; check who owns it"))?;
        match Locked::take(file) {
            Ok(file) => Ok(Self { _file: file }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => bail!(
                "Another Tearless or tor is using the data directory {directory:?}. \
                 Stop it, or give this one its own DataDirectory."
            ),
            Err(error) => bail!("Cannot lock {path:?}: {error}. Use a local file system."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_lock_fails_until_the_first_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let first = Lock::take(dir.path()).unwrap();
        assert!(Lock::take(dir.path()).unwrap_err().to_string().contains("Another Tearless"));
        drop(first);
        assert!(Lock::take(dir.path()).is_ok());
    }
}
