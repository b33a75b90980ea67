//! Who may visit a service: the `authorized_clients` in its directory.
//!
//! tor serves everyone when it finds no usable key, so one slip opens a private service. Here any
//! sign that it was meant to be private keeps it private. A bad file is skipped rather than refused,
//! or it would hold up the reload that revokes another key.

use std::path::Path;

use tearless_host::file;
use tearless_proto::onion::ClientPublicKey;

use super::service::Service;
use super::{key_files, key_text};
use crate::data_directory::shell_word;

const DIRECTORY: &str = "authorized_clients";
/// Beside it: the service has been private, so deleting the last key does not open it.
const MARKER: &str = "tearless-private";
/// How many slips of the finger still count as an attempt at that name.
const MAX_EDITS: usize = 4;

/// `None` if the service is public.
pub(super) fn read(service: &Path, warn: &mut dyn FnMut(String)) -> Option<Vec<ClientPublicKey>> {
    let (mut keys, mut faults) = (Vec::new(), misplaced(service));
    let files = key_files::list(&service.join(DIRECTORY)).unwrap_or_else(|cause| {
        faults.push(cause);
        Vec::new()
    });
    for file in files.iter().filter(|file| !is_clutter(file)) {
        match key(file, warn) {
            Ok(key) if keys.contains(&key) => {}
            Ok(key) => keys.push(key),
            Err(cause) => faults.push(cause),
        }
    }
    if keys.is_empty() && faults.is_empty() {
        let marker = service.join(MARKER);
        marker.symlink_metadata().ok()?;
        warn(format!(
            "there is no client key left, so nobody can connect; to open the service to everyone, \
             stop the daemon and run: rm {}",
            shell_word(&marker)
        ));
        return Some(keys);
    }
    faults.into_iter().for_each(&mut *warn);
    if keys.is_empty() {
        warn("no client key is usable, so nobody can connect until that is put right".into());
    }
    Some(keys)
}

/// Leaves the marker, if the service has a key. A failure must not stop a key from taking effect.
pub(crate) fn remember(service: &Service) {
    let marker = service.directory.join(MARKER);
    let has_key = service.authorized_clients.as_ref().is_some_and(|keys| !keys.is_empty());
    if has_key
        && !marker.exists()
        && let Err(error) = file::replace(&marker, b"", file::PRIVATE)
    {
        tracing::warn!(
            "Cannot write {marker:?}: {error}. Without it, a start with no client key would open \
             the service to everyone."
        );
    }
}

/// Such as `.gitkeep`.
fn is_clutter(file: &Path) -> bool {
    let name = key_files::name(file).to_ascii_lowercase();
    name.starts_with('.') && !name.contains("auth")
}

fn key(file: &Path, warn: &mut dyn FnMut(String)) -> Result<ClientPublicKey, String> {
    if !key_files::name(file).ends_with(".auth") {
        return Err(format!("skipping {file:?}: a client key's name must end in .auth"));
    }
    let contents = key_files::read(file)?;
    let key =
        key_text::parse_public(&contents).map_err(|cause| format!("skipping {file:?}: {cause}"))?;
    if !contents.trim_ascii().eq_ignore_ascii_case(key_text::public_line(&key).as_bytes()) {
        warn(format!("tor would skip {file:?}; save it as plain ASCII, with no = after the key"));
    }
    Ok(key)
}

/// Keys beside the directory in which they belong, or in one with nearly its name.
fn misplaced(service: &Path) -> Vec<String> {
    let is_misplaced = |path: &Path| {
        let name = key_files::name(path);
        let lower = name.to_ascii_lowercase();
        let is_near = name != DIRECTORY && strsim::osa_distance(&lower, DIRECTORY) <= MAX_EDITS;
        lower.ends_with(".auth") || (is_near && key_files::list(path) != Ok(Vec::new()))
    };
    // If this cannot be listed, the check of the directory's owner says why.
    let found = key_files::list(service).unwrap_or_default();
    let fault = |path| format!("skipping {path:?}: client keys belong in {DIRECTORY}/NAME.auth");
    found.into_iter().filter(|path| is_misplaced(path)).map(fault).collect()
}
