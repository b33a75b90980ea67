//! Replaces files so that a crash or a full disk leaves either the old contents or the new.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// The mode of a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;

/// Writes `contents` to `path`, durably and in one step. One process writes a path at a time.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    swap(path, contents, mode, File::sync_all)?;
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

/// The same for a private file that a power cut may be allowed to damage.
pub fn replace_hastily(path: &Path, contents: &[u8]) -> io::Result<()> {
    swap(path, contents, PRIVATE, |_| Ok(()))
}

fn swap(
    path: &Path,
    contents: &[u8],
    mode: u32,
    settle: fn(&File) -> io::Result<()>,
) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    // A leftover may be a link, or open to others, so it is never reused.
    let _ = fs::remove_file(&temporary);
    let write = || {
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(PRIVATE).open(&temporary)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(contents)?;
        settle(&file)?;
        fs::rename(&temporary, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&temporary)))
}
