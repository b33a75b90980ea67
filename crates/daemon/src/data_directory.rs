//! Keeps the data directory and the services' directories private, and to one daemon at a time.

use std::fs::{self, DirBuilder, Metadata, OpenOptions, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rustix::io::Errno;
use tearless_host::file::{self, Locked};

use crate::config::service::Service;
use crate::config::{Config, authorized_clients, single_onion};

pub(crate) const PRIVATE_MODE: u32 = 0o700;
pub(crate) const GROUP_READABLE_MODE: u32 = 0o750;
pub(crate) const SECRET_KEY: &str = "hs_ed25519_secret_key";
/// What a backup that root restored most often leaves unreadable.
const NEEDED_FILES: [&str; 4] = [SECRET_KEY, "hs_ed25519_public_key", "hostname", "lock"];

/// What is wrong with each of the configuration's directories.
pub(crate) fn faults(config: &Config) -> Vec<String> {
    let cache = Some(&config.cache_directory).filter(|cache| **cache != config.data_directory);
    let services = config.services.iter().map(|service| &service.directory);
    let all = [&config.data_directory].into_iter().chain(cache).chain(services);
    all.filter_map(|directory| Some(check(directory).err()?.to_string())).collect()
}

/// Checks a directory without changing anything. One that does not exist yet passes.
pub(crate) fn check(path: &Path) -> anyhow::Result<Option<Metadata>> {
    let metadata = match fs::metadata(path) {
        Ok(metadata) => metadata,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => bail!("Cannot examine {path:?}: {error}. Check the directories above it."),
    };
    ensure!(metadata.is_dir(), "{path:?} is not a directory. Move it away, or use another path.");
    check_owner(path, metadata.uid(), rustix::process::geteuid().as_raw())?;
    for file in NEEDED_FILES.map(|name| path.join(name)) {
        if let Some(cause) = why_unreadable(&file) {
            bail!(cause);
        }
    }
    Ok(Some(metadata))
}

/// If it is the owner or the mode of `path` that keeps us from reading it, says so with the fix.
pub(crate) fn why_unreadable(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    let is_denied = rustix::fs::access(path, rustix::fs::Access::READ_OK) == Err(Errno::ACCESS);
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
    ensure!(
        owner == user,
        "{path:?} belongs to user {owner}, but Tearless runs as user {user}. \
         Run it as the owner, or run: chown -R {user} {}",
        shell_word(path)
    );
    Ok(())
}

/// Creates the directory, or gives an existing one the `wanted` mode and returns a warning.
pub(crate) fn make_private(path: &Path, wanted: u32) -> anyhow::Result<Option<String>> {
    let Some(metadata) = check(path)? else {
        // Parents are not created: a missing one is often a volume that is not mounted, and
        // starting afresh there would mean new guards.
        return match DirBuilder::new().mode(wanted).create(path) {
            Ok(()) => Ok(None),
            Err(error) => bail!(
                "Cannot create {path:?}: {error}. Check the path, or run: \
                 install -d -m {wanted:o} -o {} {}",
                rustix::process::geteuid().as_raw(),
                shell_word(path)
            ),
        };
    };
    let mode = metadata.mode() & 0o777;
    if mode == wanted {
        return Ok(None);
    }
    if let Err(error) = fs::set_permissions(path, Permissions::from_mode(wanted)) {
        let fix = format!("chmod {wanted:o} {}", shell_word(path));
        bail!("{path:?} has mode {mode:03o}, and changing it failed: {error}. Run: {fix}");
    }
    Ok(Some(format!("{path:?} had mode {mode:03o}; it is now {wanted:o}.")))
}

/// Makes a service's directory ready for its keys.
pub(crate) fn prepare_service(config: &Config, service: &Service) -> anyhow::Result<()> {
    let mode = if service.directory_group_readable { GROUP_READABLE_MODE } else { PRIVATE_MODE };
    if let Some(warning) = make_private(&service.directory, mode)? {
        tracing::warn!("{warning}");
    }
    let secret = service.directory.join(SECRET_KEY);
    if fs::metadata(&secret).is_ok_and(|found| found.mode() & 0o077 != 0) {
        let fix = format!("chmod 600 {}", shell_word(&secret));
        tracing::warn!("The mode of {secret:?} lets others read it. Run: {fix}");
    }
    authorized_clients::remember(service);
    authorized_clients::confirm_a_new_key(service);
    // The mark comes before the key, so that no crash leaves a key that passes for anonymous.
    let marker = service.directory.join(single_onion::MARKER);
    if config.single_onion && !marker.exists() {
        file::replace(&marker, b"", file::PRIVATE)
            .with_context(|| format!("Cannot write {marker:?}; check the free space"))?;
    }
    Ok(())
}

pub(crate) fn shell_word(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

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
    fn a_wrong_owner_is_reported_with_both_ids_and_the_fix() {
        let error = check_owner(Path::new("/it's here"), 107, 1000).unwrap_err().to_string();
        assert!(error.contains("user 107") && error.ends_with(r"chown -R 1000 '/it'\''s here'"));
    }

    #[test]
    fn a_second_lock_fails_until_the_first_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let first = Lock::take(dir.path()).unwrap();
        assert!(Lock::take(dir.path()).unwrap_err().to_string().contains("Another Tearless"));
        drop(first);
        assert!(Lock::take(dir.path()).is_ok());
    }
}
