//! Keys on a read-only mount, as container platforms hand them out (`docs/guide/containers.md`).
//!
//! Their owner and mode cannot be changed from here, so advice about them is for the mount's source.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{getegid, geteuid};
use tearless_onion::service::marks::is_read_only;

/// Says to run `command` on a file in `directory`, or to do as `in_words` says where that is read-only.
pub(crate) fn advise(directory: &Path, command: &str, in_words: &str) -> String {
    match is_read_only(directory) {
        true => format!(" by {in_words} where it is mounted from"),
        false => format!(" with: {command}"),
    }
}

pub(super) fn why_unreadable(path: &Path, found: &Metadata) -> String {
    let wanted = if found.is_dir() { "0750" } else { "0440" };
    format!(
        "{path:?} has mode {:03o} and group {}, so user {} cannot read it. Give it mode {wanted} and \
         group {} where it is mounted from",
        found.mode() & 0o777,
        found.gid(),
        geteuid().as_raw(),
        getegid().as_raw(),
    )
}

/// Judges a secret `file` on a read-only mount, and returns any warning.
///
/// In a container, a mode that lets everyone read it lets in only that container. But systemd shows
/// the machine's own disk read-only too, and there every other user really can read the file.
pub(crate) fn check_exposure(file: &Path) -> Result<Option<String>, String> {
    let lets_others = |path: &Path, bit| path.metadata().is_ok_and(|found| found.mode() & bit != 0);
    let Ok(file) = file.canonicalize() else { return Ok(None) };
    if !lets_others(&file, 0o004) || !file.ancestors().skip(1).all(|it| lets_others(it, 0o001)) {
        return Ok(None);
    }
    let fix = format!("give it mode 0440 and group {}", getegid().as_raw());
    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    let root = Path::new("/");
    if is_read_only(root) && device(&file) == device(root) {
        return Err(format!("every user of this machine can read the secret key; {fix}"));
    }
    Ok(Some(format!(
        "every user who sees this mount can read the secret key; {fix} where it is mounted from"
    )))
}
