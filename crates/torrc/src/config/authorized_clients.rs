//! Who may visit a service: the `authorized_clients` in its directory.
//!
//! tor serves everyone when it finds no usable key, so one slip opens a private service. Here any
//! sign that it was meant to be private keeps it private. A bad file is skipped rather than refused,
//! or it would hold up the reload that revokes another key.
//!
//! A secret key does not say whose service it was. So one that has been parted from its directory,
//! as by a backup of that file alone, serves nobody until the operator says that it is public.
//!
//! <https://spec.torproject.org/rend-spec/restricted-discovery.html>

use std::path::Path;

use safelog::DisplayRedacted;
use tearless_host::file;
use tearless_onion::HsId;
use tearless_onion::keys::{ClientPublicKey, IdentityKey, read_key_file};

use crate::directories::{self, SECRET_KEY, file_name, shell_word};
use crate::key_text;

const DIRECTORY: &str = "authorized_clients";
/// This file shows that the service has been private, so deleting the last key does not open it.
const MARKER: &str = "tearless-private";
/// This file holds the address that is public, so that a key which is copied over the old one does not
/// inherit that. While it is empty, it is the operator's word for whichever key is there.
const CONFIRMATION: &str = "tearless-public";
/// A name within this many edits of [`DIRECTORY`] counts as a mistyping of it.
const MAX_EDITS: usize = 4;

/// The keys of those who may visit the service in this directory, or `None` if everyone may.
pub(super) fn read(service: &Path, warn: &mut dyn FnMut(String)) -> Option<Vec<ClientPublicKey>> {
    let mut keys = Vec::new();
    let mut faults = misplaced(service);
    let files = directories::list(&service.join(DIRECTORY)).unwrap_or_else(|cause| {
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
        // Only a service that has never been private is public.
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

/// Refuses to serve everyone from `directory` with a key that may be that of a private service.
pub(super) fn check_is_meant_to_be_public(directory: &Path) -> Result<(), String> {
    if !holds_a_stray_key(directory) {
        return Ok(());
    }
    Err(format!(
        "this key is without the rest of its directory, and may be that of a private service; put \
         its clients' keys in {DIRECTORY}, or confirm that everyone may visit with: truncate -s 0 {}",
        shell_word(&directory.join(CONFIRMATION))
    ))
}

/// Whether `directory` holds a service's secret key, but does not show who could visit that service.
///
/// tor and Tearless write the address and make `authorized_clients` wherever they serve a key.
pub fn holds_a_stray_key(directory: &Path) -> bool {
    let read = |name| read_key_file(&directory.join(name)).transpose();
    // A key that cannot be used is reported when the service is opened.
    let secret = read(SECRET_KEY).and_then(Result::ok);
    let Some(key) = secret.and_then(|file| IdentityKey::from_file(&file)) else {
        return false;
    };
    let address = key.address().display_unredacted().to_string();
    if let Some(Ok(confirmed)) = read(CONFIRMATION) {
        return ![b"", address.as_bytes()].contains(&confirmed.trim_ascii());
    }
    let was_served_here = match (read("hostname"), read("hs_ed25519_public_key")) {
        (Some(Err(_)), _) | (_, Some(Err(_))) => return false,
        (Some(Ok(hostname)), _) if !hostname.trim_ascii().is_empty() => {
            address.as_bytes().starts_with(hostname.trim_ascii())
        }
        // A public key that is another's is refused when the service is opened.
        (_, public_key) => public_key.is_some(),
    };
    !(was_served_here && directory.join(DIRECTORY).is_dir())
}

/// Confirms a public service's key before it is made, so that a crash cannot leave a stray one.
pub(super) fn confirm_a_new_key(service: &Path) {
    if service.join(SECRET_KEY).symlink_metadata().is_err() {
        // If this fails, so does writing the key, which is reported.
        let _ = file::replace(&service.join(CONFIRMATION), b"", file::PRIVATE);
    }
}

/// Notes in the service's directory whether `address` is public.
pub(super) fn record_access(service: &Path, address: HsId, is_public: bool) {
    let path = service.join(CONFIRMATION);
    let line = format!("{}\n", address.display_unredacted());
    // The directory may be mounted read-only, so a failure is no fault.
    if !is_public {
        let _ = std::fs::remove_file(path);
    } else if !file::read(&path, line.len()).is_ok_and(|found| found == line.as_bytes()) {
        let _ = file::replace(&path, line.as_bytes(), file::PRIVATE);
    }
}

/// Leaves the marker of a private service. A failure must not stop a key from taking effect.
pub(super) fn mark_as_private(service: &Path) {
    let marker = service.join(MARKER);
    if !marker.exists()
        && let Err(error) = file::replace(&marker, b"", file::PRIVATE)
    {
        tracing::warn!(
            "Cannot write {marker:?}: {error}. Without it, a start with no client key would open \
             the service to everyone."
        );
    }
}

/// Whether the file is one such as `.gitkeep`, which says nothing about who may visit.
fn is_clutter(file: &Path) -> bool {
    let name = file_name(file).to_ascii_lowercase();
    name.starts_with('.') && !name.contains("auth")
}

fn key(file: &Path, warn: &mut dyn FnMut(String)) -> Result<ClientPublicKey, String> {
    if !file_name(file).ends_with(".auth") {
        return Err(format!("skipping {file:?}: a client key's name must end in .auth"));
    }
    let contents = directories::read_small_file(file)?;
    let key =
        key_text::parse_public(&contents).map_err(|cause| format!("skipping {file:?}: {cause}"))?;
    if !contents.trim_ascii().eq_ignore_ascii_case(key_text::public_line(&key).as_bytes()) {
        warn(format!("tor would skip {file:?}; save it as plain ASCII, with no = after the key"));
    }
    Ok(key)
}

/// Complains of keys beside the directory in which they belong, or in one with nearly its name.
fn misplaced(service: &Path) -> Vec<String> {
    let is_misplaced = |path: &Path| {
        let name = file_name(path);
        let lower = name.to_ascii_lowercase();
        let is_near = name != DIRECTORY && strsim::osa_distance(&lower, DIRECTORY) <= MAX_EDITS;
        lower.ends_with(".auth") || (is_near && directories::list(path) != Ok(Vec::new()))
    };
    // If this cannot be listed, the check of the directory's owner says why.
    let found = directories::list(service).unwrap_or_default();
    let fault = |path| format!("skipping {path:?}: client keys belong in {DIRECTORY}/NAME.auth");
    found.into_iter().filter(|path| is_misplaced(path)).map(fault).collect()
}
