//! Keeps the directories that a torrc names private to the daemon's user, and reads the key files
//! in them. An error says why, and gives the command that mends it if there is one.

mod mounted;
mod rehearsal;

use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use rustix::io::Errno;
use tearless_host::file;
use tearless_onion::keys::Delegation;
use tearless_onion::service::marks::{SECRET_KEY, is_read_only};
use zeroize::Zeroizing;

pub(crate) use mounted::{advise, check_exposure};
pub use rehearsal::Rehearsal;

/// The mode of a directory that only its owner may enter.
pub const PRIVATE_MODE: u32 = 0o700;
pub(crate) const GROUP_READABLE_MODE: u32 = 0o750;
/// A backup that root has restored often leaves files unreadable. One of each group is needed: the
/// public key and the address each show that the secret key is the right one.
const NEEDED_FILES: [&[&str]; 3] =
    [&[SECRET_KEY, Delegation::FILE], &["hs_ed25519_public_key", "hostname"], &["lock"]];
/// This is many times the longest file of a client's key.
const MAX_KEY_FILE_BYTES: usize = 4096;

/// Checks a directory without changing anything. One that does not exist yet passes.
pub(crate) fn check(path: &Path) -> anyhow::Result<Option<Metadata>> {
    let metadata = match fs::metadata(path) {
        Ok(metadata) => metadata,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => bail!("Cannot examine {path:?}: {error}. Check the directories above it."),
    };
    ensure!(metadata.is_dir(), "{path:?} is not a directory. Move it away, or use another path.");
    // Root could replace the keys wherever they were.
    if metadata.uid() != 0 || !is_read_only(path) {
        check_owner(path, metadata.uid(), rustix::process::geteuid().as_raw())?;
    }
    if let Some(cause) = why_unreadable(path).filter(|_| is_read_only(path)) {
        bail!(cause);
    }
    for group in NEEDED_FILES {
        let present = group.iter().map(|name| path.join(name)).filter(|file| file.exists());
        let causes: Option<Vec<_>> = present.map(|file| why_unreadable(&file)).collect();
        if let Some(cause) = causes.into_iter().flatten().next() {
            bail!(cause);
        }
    }
    Ok(Some(metadata))
}

/// If it is the owner or the mode of `path` that keeps us from reading it, says so with the fix.
fn why_unreadable(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    let is_denied = rustix::fs::access(path, rustix::fs::Access::READ_OK) == Err(Errno::ACCESS);
    if is_denied && is_read_only(path) {
        return Some(mounted::why_unreadable(path, &metadata));
    }
    let user = rustix::process::geteuid().as_raw();
    is_denied.then(|| match check_owner(path, metadata.uid(), user) {
        Err(error) => error.to_string(),
        Ok(()) => format!(
            "{path:?} has mode {:03o}, so its owner, user {user}, cannot read it. Run: chmod u+rX {}",
            metadata.mode() & 0o777,
            shell_word(path)
        ),
    })
}

fn check_owner(path: &Path, owner: u32, user: u32) -> anyhow::Result<()> {
    if owner == user {
        return Ok(());
    }
    let fix = match is_read_only(path) {
        true => "Give it to root where it is mounted from.".to_owned(),
        // Giving the files to root would stop the daemon that runs as their owner.
        false if user == 0 => format!("Run it as the owner, as with: sudo -u '#{owner}'"),
        false => format!("Run it as the owner, or run: chown -R {user} {}", shell_word(path)),
    };
    bail!("{path:?} belongs to user {owner}, but Tearless runs as user {user}. {fix}")
}

/// Creates the directory, or gives an existing one the `wanted` mode, and returns any warning. As in
/// tor, a mode that cannot be changed is an error only if it lets more users in.
pub fn make_private(path: &Path, wanted: u32) -> anyhow::Result<Option<String>> {
    let Some(metadata) = check(path)? else {
        // Parents are not created: a missing one is often a volume that is not mounted, and
        // starting afresh there would mean new guards.
        let created = DirBuilder::new().mode(wanted).create(path);
        // The umask may have taken the group's share.
        return match created.and_then(|()| set_mode(path, wanted)) {
            Ok(()) => Ok(None),
            Err(error) => bail!(cannot_create(path, wanted, &error)),
        };
    };
    let mode = metadata.mode() & 0o777;
    if mode == wanted {
        return Ok(None);
    }
    let was_too_open = mode & !wanted != 0;
    let Err(error) = set_mode(path, wanted) else {
        let warning = format!("{path:?} had mode {mode:03o}; it is now {wanted:o}.");
        return Ok(was_too_open.then_some(warning));
    };
    let failure = cannot_change(path, mode, wanted, &error);
    ensure!(!was_too_open, "{failure}");
    let shuts_out_the_group = wanted & !mode & 0o070 != 0;
    Ok(shuts_out_the_group.then_some(failure))
}

fn cannot_create(path: &Path, wanted: u32, error: &io::Error) -> String {
    let user = rustix::process::geteuid().as_raw();
    let fix = match error.kind() {
        ErrorKind::ReadOnlyFilesystem => {
            "Mount it there, or use a path that can be written.".into()
        }
        ErrorKind::StorageFull => "Free some space on its disk.".into(),
        ErrorKind::AlreadyExists => "Mount what it links to, or remove the link.".into(),
        _ => format!(
            "Check the path, or run: install -d -m {wanted:o} -o {user} {}",
            shell_word(path)
        ),
    };
    format!("Cannot create {path:?}: {error}. {fix}")
}

fn cannot_change(path: &Path, mode: u32, wanted: u32, error: &io::Error) -> String {
    let fix = match error.kind() {
        ErrorKind::ReadOnlyFilesystem => "Use a path that can be written.".into(),
        _ => format!("Run: chmod {wanted:o} {}", shell_word(path)),
    };
    format!("{path:?} has mode {mode:03o}, and changing it failed: {error}. {fix}")
}

/// Keeps the set-group-id bit, by which an operator chooses the group of new files.
fn set_mode(directory: &Path, wanted: u32) -> io::Result<()> {
    let mode = fs::metadata(directory)?.mode();
    if mode & 0o777 == wanted {
        return Ok(());
    }
    fs::set_permissions(directory, Permissions::from_mode(mode & 0o2000 | wanted))
}

/// The paths in `directory`, in name order. A missing directory is empty, but a broken link is an
/// error: its target may be on a volume that is not mounted yet.
pub(crate) fn list(directory: &Path) -> Result<Vec<PathBuf>, String> {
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

pub(crate) fn read_small_file(path: &Path) -> Result<Zeroizing<Vec<u8>>, String> {
    file::read(path, MAX_KEY_FILE_BYTES).map(Zeroizing::new).map_err(|error| explain(path, &error))
}

fn explain(path: &Path, error: &io::Error) -> String {
    why_unreadable(path).unwrap_or_else(|| format!("cannot read {path:?}: {error}"))
}

/// Follows the links in as much of `path` as exists.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    let resolved =
        |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned())
}

/// Whether two paths name one directory. A running service keeps the path under which it was opened,
/// though a reload may spell that otherwise.
pub fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    one == other || identity(one).is_some_and(|found| Some(found) == identity(other))
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Quotes `path` for a command that a message suggests.
pub(crate) fn shell_word(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_created_private_and_an_open_one_is_closed() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("data");
        let mode = || fs::metadata(&path).unwrap().mode() & 0o777;
        assert!(check(&path).unwrap().is_none() && !path.exists());
        assert_eq!((make_private(&path, PRIVATE_MODE).unwrap(), mode()), (None, 0o700));

        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        assert!(make_private(&path, PRIVATE_MODE).unwrap().unwrap().contains("755"));
        assert_eq!(mode(), 0o700);
    }

    #[test]
    fn a_directory_is_opened_to_its_group_in_silence_and_keeps_its_setgid_bit() {
        let root = tempfile::tempdir().unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o2700)).unwrap();
        assert_eq!(make_private(root.path(), GROUP_READABLE_MODE).unwrap(), None);
        assert_eq!(fs::metadata(&root).unwrap().mode() & 0o7777, 0o2750);
    }

    #[test]
    fn a_wrong_owner_is_reported_with_both_ids_and_the_fix() {
        let error = check_owner(Path::new("/it's here"), 107, 1000).unwrap_err().to_string();
        assert!(error.contains("user 107") && error.ends_with(r"chown -R 1000 '/it'\''s here'"));
    }
}
