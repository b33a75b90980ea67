//! Lists and reads a directory of small key files. An error says why, and where it can, the fix.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tearless_host::file;
use zeroize::Zeroizing;

use crate::directories::why_unreadable;

/// Many times the longest key file.
const MAX_BYTES: usize = 4096;

/// In name order. Nothing by the name of `directory` is an empty list, but a broken link is not.
pub fn list(directory: &Path) -> Result<Vec<PathBuf>, String> {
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

pub fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>, String> {
    file::read(path, MAX_BYTES).map(Zeroizing::new).map_err(|error| explain(path, &error))
}

fn explain(path: &Path, error: &io::Error) -> String {
    why_unreadable(path).unwrap_or_else(|| format!("cannot read {path:?}: {error}"))
}

pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
