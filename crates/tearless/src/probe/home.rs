//! Where the probe keeps its guards and its cache. If every run chose new guards, a monitor would
//! sooner or later go through a hostile one.

use std::fs::{self, DirBuilder, DirEntry};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tearless_onion::StartError;
use tearless_onion::config::{Authorities, DirectoryLock};

use crate::user_state;

/// A directory that no other probe uses until this is dropped.
pub(super) struct Home {
    path: PathBuf,
    /// Whether another probe has the real directory, so that this one works on a copy.
    is_copy: bool,
    lock: DirectoryLock,
}

impl Home {
    /// Makes `chosen`, or else the user's directory for the network of `authorities`, if need be.
    pub(super) fn enter(chosen: Option<&Path>, authorities: &Authorities) -> Result<Self> {
        let path =
            chosen.map(Path::to_owned).or_else(|| user_state::for_network("probe", authorities));
        let path = path.context("this user has no home; give the probe a --data-directory")?;
        let complaint = format!("cannot use {path:?}; give the probe another --data-directory");
        Self::lock_or_copy(path).context(complaint)
    }

    /// Copies are kept inside the directory, so that a probe which is killed leaves no list of its
    /// guards anywhere else. The next probe that needs a copy takes its place.
    fn lock_or_copy(original: PathBuf) -> Result<Self> {
        let mut path = original.clone();
        let mut copies = 0;
        let lock = loop {
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            match DirectoryLock::take(&path) {
                Err(StartError::InUse(_)) => {}
                outcome => break outcome?,
            }
            copies += 1;
            path = original.join(format!("copy{copies}"));
        };
        let home = Self { path, is_copy: copies > 0, lock };
        if home.is_copy {
            remove_files(&home.path)?;
            copy_files(&original, &home.path)?;
        }
        Ok(home)
    }

    pub(super) fn lock(&self) -> DirectoryLock {
        self.lock.clone()
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if self.is_copy {
            let _removed_by_its_next_user = remove_files(&self.path);
        }
    }
}

/// The guards, the cache and the other state in `directory`.
fn state_files(directory: &Path) -> io::Result<Vec<DirEntry>> {
    let mut entries = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| {
        entry.file_name().as_encoded_bytes().starts_with(b"tearless-") && entry.path().is_file()
    });
    Ok(entries)
}

fn remove_files(directory: &Path) -> io::Result<()> {
    state_files(directory)?.iter().try_for_each(|entry| fs::remove_file(entry.path()))
}

fn copy_files(from: &Path, to: &Path) -> io::Result<()> {
    for entry in state_files(from)? {
        if let Err(error) = fs::copy(entry.path(), to.join(entry.file_name()))
            // The other probe's temporary files come and go.
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_probe_gets_the_same_guards_in_a_directory_of_its_own() {
        let root = tempfile::tempdir().unwrap();
        let enter = || Home::lock_or_copy(root.path().join("probe")).unwrap();
        let first = enter();
        fs::write(first.path().join("tearless-guards"), "kept").unwrap();
        let second = enter();
        assert_ne!(second.path(), first.path());
        assert_eq!(fs::read(second.path().join("tearless-guards")).unwrap(), b"kept");
        assert_ne!(enter().path(), second.path());

        let copied = second.path().join("tearless-guards");
        drop(second);
        assert!(!copied.exists());
        assert!(first.path().join("tearless-guards").exists());
    }
}
