//! The name of a key's log, which shows that the log is the original and is up to date
//! (`docs/reference/files.md`).
//!
//! A copy of a log lacks the passes that were spent after it was made, and would accept them again.
//! So the name holds the file's inode and time of birth, which no copy shares. A backup could still
//! be written over the original, and so the name also changes with every write. Restoring an older
//! state then has to make a new file. Unlike a check of the file's times, this is not disturbed by
//! `chown`.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tearless_host::file::birthmark;
use tearless_pass::KeyId;

pub(super) const PREFIX: &str = "spent-";

/// The present name of one log.
pub(super) struct LogName {
    path: PathBuf,
    /// The part that does not change.
    stem: String,
}

/// How the name of every log for `key` begins. It is the whole name of a log that is being made,
/// and of one from a release that did not check for copies.
pub(crate) fn bare(key: KeyId) -> String {
    format!("{PREFIX}{:016x}", u64::from_be_bytes(key.0))
}

fn stem(key: KeyId, metadata: &Metadata) -> String {
    format!("{}-{:032x}-", bare(key), u128::from_be_bytes(birthmark(metadata)))
}

fn copied() -> io::Error {
    io::Error::other("it was copied, or restored from a backup, and may be out of date")
}

/// The log of `key`. If there are two, one was restored, and it may have been copied over the
/// other.
pub(super) fn find(directory: &Path, key: KeyId) -> io::Result<PathBuf> {
    let start = bare(key);
    let mut found = None;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let is_for_key = entry.file_name().to_string_lossy().starts_with(&start);
        if is_for_key && found.replace(entry.path()).is_some() {
            return Err(copied());
        }
    }
    found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "it is missing"))
}

impl LogName {
    /// Checks that `file`, which is at `path`, is no copy.
    pub(super) fn verify(path: PathBuf, file: &File, key: KeyId) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_bare = name == bare(key);
        let is_original = match is_bare {
            // A copy that kept the file's times was born after its last write.
            true => metadata.created().ok() <= metadata.modified().ok(),
            false => name.starts_with(&stem(key, &metadata)),
        };
        // Under a second link, another daemon could use it too.
        if !is_original || metadata.nlink() != 1 {
            return Err(copied());
        }
        match is_bare {
            true => Self::give(path, file, key),
            false => Ok(Self { path, stem: stem(key, &metadata) }),
        }
    }

    /// Gives `file`, which is at `path`, its first full name.
    pub(super) fn give(path: PathBuf, file: &File, key: KeyId) -> io::Result<Self> {
        let mut name = Self { path, stem: stem(key, &file.metadata()?) };
        name.change().map(|()| name)
    }

    /// Fails if the file has been removed, or if another daemon has written to it.
    pub(super) fn change(&mut self) -> io::Result<()> {
        let next = self.path.with_file_name(format!("{}{:016x}", self.stem, rand::random::<u64>()));
        fs::rename(&self.path, &next).map_err(|error| match error.kind() {
            ErrorKind::NotFound => io::Error::other("it was removed, or another daemon uses it"),
            _ => error,
        })?;
        self.path = next;
        Ok(())
    }
}
