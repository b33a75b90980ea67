//! The marks in a service's directory that keep a slip from undoing its protection.
//!
//! A key that has been served without anonymity must never pass for anonymous, nor the other way
//! round. And a private service must not open to everyone because a program left out its clients.
//! The daemon keeps the same marks, so a directory can move between it and any other program.

use std::io;
use std::path::{Path, PathBuf};

use tearless_host::file;
use tearless_service::{KeyError, OpenError, StoreError};

use super::config::{SECRET_KEY, ServiceConfig};
use crate::directory::create_private;

/// The file in a service's directory which says that relays have seen where its key is served from.
pub const SINGLE_ONION_MARKER: &str = "onion_service_non_anonymous";
/// The file in a service's directory which says that the service has been private.
pub const PRIVATE_MARKER: &str = "tearless-private";

/// Why a service cannot be hosted, or its settings cannot change.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HostError {
    /// The field of the [`ServiceConfig`] with this name has a value that cannot work.
    #[error("The service's setting {0} is out of range.")]
    OutOfRange(&'static str),
    /// Its directory, or a mark in it, cannot be created.
    #[error("Cannot create {0:?}: {1}. Check the path, its owner and the free space.")]
    Create(PathBuf, io::Error),
    /// Its identity key is unusable. No file has been replaced.
    #[error(transparent)]
    Identity(KeyError),
    /// Its pass keys, or its record of spent passes, are unusable.
    #[error(transparent)]
    Passes(StoreError),
    /// Its descriptor has room for only this many authorised clients.
    #[error("{}", OpenError::TooManyClients(*.0))]
    TooManyClients(usize),
    /// The service in this directory has been private, and the settings would open it to everyone.
    #[error(
        "The service in {0:?} has been private. Give it its authorised clients, or open it to \
         everyone by removing {PRIVATE_MARKER} and the keys in authorized_clients."
    )]
    WasPrivate(PathBuf),
    /// The key in this directory has served in the other mode: as a single onion service if the
    /// instance is anonymous, and anonymously if it is not.
    #[error(
        "The key in {0:?} cannot serve both an anonymous and a single onion service, since the \
         second gives away where the first is. Use a new directory."
    )]
    OtherAnonymity(PathBuf),
    /// Another service of this instance has the same address.
    #[error("Another service of this instance has the same address.")]
    AddressInUse,
    /// The service, or its instance, has been stopped.
    #[error("The service or its instance has stopped.")]
    Stopped,
}

pub(super) fn host_error(error: OpenError) -> HostError {
    match error {
        OpenError::Identity(error) => HostError::Identity(error),
        OpenError::Passes(error) => HostError::Passes(error),
        OpenError::TooManyClients(room) => HostError::TooManyClients(room),
        _ => HostError::OutOfRange("identity"),
    }
}

/// Makes `directory` ready for the keys of the service that `config` describes.
pub(super) fn prepare(
    directory: &Path,
    config: &ServiceConfig,
    is_single_onion: bool,
) -> Result<(), HostError> {
    create_private(directory).map_err(|error| HostError::Create(directory.to_owned(), error))?;
    let holds = |name| directory.join(name).symlink_metadata().is_ok();
    if config.authorized_clients.is_none() && (holds(PRIVATE_MARKER) || lists_clients(directory)) {
        return Err(HostError::WasPrivate(directory.to_owned()));
    }
    if is_single_onion != holds(SINGLE_ONION_MARKER) {
        if !is_single_onion || holds(SECRET_KEY) {
            return Err(HostError::OtherAnonymity(directory.to_owned()));
        }
        // The mark comes before the key, so that no crash leaves a key that passes for anonymous.
        let marker = directory.join(SINGLE_ONION_MARKER);
        let written = file::replace(&marker, b"", file::PRIVATE);
        written.map_err(|error| HostError::Create(marker, error))?;
    }
    mark_if_private(config);
    Ok(())
}

/// A failure is only logged, since it must not stop a list of clients from taking effect.
pub(super) fn mark_if_private(config: &ServiceConfig) {
    let has_clients = config.authorized_clients.as_ref().is_some_and(|keys| !keys.is_empty());
    if let Some(marker) = config.directory().map(|directory| directory.join(PRIVATE_MARKER))
        && has_clients
        && !marker.exists()
        && let Err(error) = file::replace(&marker, b"", file::PRIVATE)
    {
        tracing::warn!(
            "Cannot write {marker:?}: {error}. Without it, a start with no client key would open \
             the service to everyone."
        );
    }
}

/// Whether tor would take the service in `directory` to be private.
fn lists_clients(directory: &Path) -> bool {
    let files = directory.join("authorized_clients").read_dir().into_iter().flatten();
    files.flatten().any(|file| file.path().extension().is_some_and(|ending| ending == "auth"))
}
