//! Writes a torrc anew for SAVECONF, keeping a copy of one that a person wrote
//! (<https://spec.torproject.org/control-spec/commands.html#saveconf>).

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tearless_host::file;

use crate::report::Report;
use crate::{syntax, text};

const HEADER: &str =
    "# Written by Tearless for a controller. The next SAVECONF discards any edits.";
const MAX_BACKUPS: usize = 100;

/// Whether writing `path` anew would cut it off from files that it includes.
pub fn has_includes(path: &Path) -> bool {
    let entries = syntax::read(path, &mut Report::default()).unwrap_or_default();
    entries.iter().any(|entry| entry.key.eq_ignore_ascii_case("%include"))
}

/// Replaces the torrc at `path` with `lines`, in one step and with the same mode.
pub fn write(path: &Path, lines: &[String]) -> io::Result<()> {
    // Writing to the target of a link leaves the link in place.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let mode = match fs::metadata(&path) {
        // Renaming over a device such as /dev/null would destroy it.
        Ok(found) if !found.is_file() => return Err(io::Error::other("it is not a file")),
        Ok(found) => {
            let mode = found.permissions().mode() & 0o777;
            back_up(&path, mode)?;
            mode
        }
        Err(error) if error.kind() == ErrorKind::NotFound => file::PRIVATE,
        Err(error) => return Err(error),
    };
    file::replace(&path, format!("{HEADER}\n\n{}\n", lines.join("\n")).as_bytes(), mode)
}

/// Copies a torrc that we did not write to the first free `torrc.orig.N`, as tor does.
fn back_up(path: &Path, mode: u32) -> io::Result<()> {
    let old = text::read_file(path)?;
    if old.starts_with(HEADER.as_bytes()) {
        return Ok(());
    }
    let mut names = (1..=MAX_BACKUPS).map(|n| path.with_added_extension(format!("orig.{n}")));
    let free = names.find(|name| name.symlink_metadata().is_err());
    let free = free.ok_or_else(|| io::Error::other("there are too many .orig copies of it"))?;
    file::replace(&free, &old, mode)
}
