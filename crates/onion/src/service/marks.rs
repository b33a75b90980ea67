//! The marks in a service's directory that keep a slip from undoing its protection.
//! `docs/reference/files.md` describes that directory.
//!
//! A key that has been served without anonymity must never pass for anonymous, nor the other way
//! round. A private service must not open to everyone because its clients were left out. And a secret
//! key does not say whose service it was, so one that has been parted from its directory, as by a
//! backup of that file alone, is not served to everyone until the operator says that it is public.
//!
//! [`Tor::host`](crate::Tor::host) writes and checks the marks by itself. They are exported for
//! programs that check or prepare a directory beforehand, as the daemon does.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use safelog::DisplayRedacted;
use tearless_host::file;
pub use tearless_service::is_read_only;
use tor_hscrypto::pk::HsId;

use crate::keys::{Delegation, IdentityKey, KeyError, read_key_file};

/// The file that holds the service's identity key.
pub const SECRET_KEY: &str = "hs_ed25519_secret_key";
/// The directory in which tor and the daemon look for the keys of a private service's clients.
pub const AUTHORIZED_CLIENTS: &str = "authorized_clients";
/// The file which says that relays have seen where the key is served from.
pub const SINGLE_ONION_MARKER: &str = "onion_service_non_anonymous";
/// The file which says that the service has been private, so that losing its last client does not
/// open it.
pub const PRIVATE_MARKER: &str = "tearless-private";
/// The file that holds the address that is public, so that a key which is copied over the old one does
/// not inherit that. While it is empty, it is the operator's word for whichever key is there.
pub const PUBLIC_MARKER: &str = "tearless-public";
/// The directory, in a data directory, that holds each [`state_directory`].
const STATE_DIRECTORIES: &str = "tearless-services";

/// Where the state and the marks of the service in `directory` go, if that [is read-only](is_read_only)
/// or has been. Its name is a hash of the address, so that it follows the key to another mount.
pub fn state_directory(data_directory: &Path, directory: &Path) -> Option<PathBuf> {
    let all = data_directory.join(STATE_DIRECTORIES);
    let is_needed = is_read_only(directory);
    if !is_needed && !all.exists() {
        return None;
    }
    let own = all.join(tearless_service::state_name(address_in(directory)?));
    (is_needed || own.exists()).then_some(own)
}

/// Each [`PRIVATE_MARKER`] that the service in `directory` has, there or in its [`state_directory`].
pub fn private_markers(directory: &Path, state: Option<&Path>) -> Vec<PathBuf> {
    let marked = [directory].into_iter().chain(state).filter(|home| holds(home, PRIVATE_MARKER));
    marked.map(|home| home.join(PRIVATE_MARKER)).collect()
}

/// Whether `directory` has an entry of this name, even if that is a link to nothing.
pub fn holds(directory: &Path, name: &str) -> bool {
    directory.join(name).symlink_metadata().is_ok()
}

/// The address of the key in `directory`, or else of its delegation, if that is usable.
pub fn address_in(directory: &Path) -> Option<HsId> {
    match read_key_file(&directory.join(SECRET_KEY)).ok()?.filter(|file| !file.is_empty()) {
        Some(file) => Some(IdentityKey::from_file(&file)?.address()),
        None => Some(Delegation::read(directory).ok()??.address()),
    }
}

fn holds_keys(directory: &Path) -> bool {
    holds(directory, SECRET_KEY) || holds(directory, Delegation::FILE)
}

/// Whether the key in `directory` has served anonymously and is now to serve a single onion service,
/// or the other way round. Relays see where a single onion service is, which would locate both.
pub fn has_other_anonymity(directory: &Path, is_single_onion: bool) -> bool {
    if holds(directory, SINGLE_ONION_MARKER) {
        !is_single_onion
    } else {
        is_single_onion && holds_keys(directory)
    }
}

/// Leaves the marker of a single onion service. It must come before the key, so that no crash leaves
/// a key that passes for anonymous.
pub fn mark_as_single_onion(directory: &Path) -> io::Result<()> {
    if holds(directory, SINGLE_ONION_MARKER) {
        return Ok(());
    }
    file::replace(&directory.join(SINGLE_ONION_MARKER), b"", file::PRIVATE)
}

/// Whether [`AUTHORIZED_CLIENTS`] holds anything, or cannot be read and so might.
pub(super) fn may_list_clients(directory: &Path) -> bool {
    match directory.join(AUTHORIZED_CLIENTS).read_dir() {
        Ok(mut files) => files.any(|file| !file.is_ok_and(|file| is_clutter(&file.path()))),
        Err(_) => holds(directory, AUTHORIZED_CLIENTS),
    }
}

/// Whether a file in [`AUTHORIZED_CLIENTS`] is one such as `.gitkeep`, which says nothing about who
/// may visit.
pub fn is_clutter(file: &Path) -> bool {
    let name = file.file_name().map(OsStr::to_string_lossy).unwrap_or_default();
    name.starts_with('.') && !name.to_ascii_lowercase().contains("auth")
}

/// Whether `directory` holds a service's secret key or a delegation, but does not show who could visit that service.
///
/// tor and Tearless write the address and make `authorized_clients` wherever they serve a key.
pub fn holds_a_stray_key(directory: &Path) -> bool {
    // Another user's file shows nothing, and is written anew if it follows from the key.
    let read = |name| match read_key_file(&directory.join(name)) {
        Err(KeyError::Read(_, error)) if error.kind() == io::ErrorKind::PermissionDenied => None,
        found => found.transpose(),
    };
    // A key that cannot be used is reported when the service is opened.
    let Some(address) = address_in(directory) else { return false };
    let address = address.display_unredacted().to_string();
    // Root may have left the operator's word unreadable, and then its length tells as much.
    if directory.join(PUBLIC_MARKER).metadata().is_ok_and(|it| it.is_file() && it.len() == 0) {
        return false;
    }
    if let Some(Ok(confirmed)) = read(PUBLIC_MARKER) {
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
    !(was_served_here && directory.join(AUTHORIZED_CLIENTS).is_dir())
}

/// Confirms a public service's key before it is made, so that a crash cannot leave a stray one.
pub fn confirm_a_new_key(directory: &Path) {
    if !holds_keys(directory) {
        // If this fails, so does writing the key, which is reported.
        let _ = file::replace(&directory.join(PUBLIC_MARKER), b"", file::PRIVATE);
    }
}

/// Notes in the service's directory whether `address` is public.
pub fn record_access(directory: &Path, address: HsId, is_public: bool) {
    let path = directory.join(PUBLIC_MARKER);
    let line = format!("{}\n", address.display_unredacted());
    // The directory may be mounted read-only, so a failure is no fault.
    if !is_public {
        let _ = std::fs::remove_file(path);
    } else if !file::read(&path, line.len()).is_ok_and(|found| found == line.as_bytes()) {
        let _ = file::replace(&path, line.as_bytes(), file::PRIVATE);
    }
}

/// Leaves the marker of a private service in `directory` or, if that is read-only, in its
/// [`state_directory`]. A failure must not stop a key from taking effect.
pub fn mark_as_private(directory: &Path, state: Option<&Path>) {
    let home = state.filter(|_| is_read_only(directory)).unwrap_or(directory);
    let marker = home.join(PRIVATE_MARKER);
    if !marker.exists()
        && let Err(error) = file::replace(&marker, b"", file::PRIVATE)
    {
        tracing::warn!(
            "Cannot write {marker:?}: {error}. Without it, a start with no client key would open \
             the service to everyone."
        );
    }
}
