//! Lists and reads a directory of small key files. An error says why, and where it can, the fix.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::data_directory::why_unreadable;

/// Many times the longest key file.
const MAX_BYTES: usize = 4096;

/// In name order. Nothing by the name of `directory` is an empty list, but a broken link is not.
pub(super) fn list(directory: &Path) -> Result<Vec<PathBuf>, String> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound && !directory.is_symlink() => {
            return Ok(Vec::new());
        }
        entries => entries.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()),
    };
    let mut paths: Vec<_> = entries.map_err(|error| explain(directory, &error))?;
    paths.sort();
    Ok(paths)
}

pub(super) fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>, String> {
    let read = || {
        // Opening a pipe would wait for ever.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a file"));
        }
        let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_BYTES + 1));
        if File::open(path)?.take(MAX_BYTES as u64).read_to_end(&mut bytes)? == MAX_BYTES {
            return Err(io::Error::other("it is too long for a key"));
        }
        Ok(bytes)
    };
    read().map_err(|error| explain(path, &error))
}

fn explain(path: &Path, error: &io::Error) -> String {
    why_unreadable(path).unwrap_or_else(|| format!("cannot read {path:?}: {error}"))
}

pub(super) fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
