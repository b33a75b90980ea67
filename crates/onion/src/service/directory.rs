//! Checks a service's directory against its [marks](super::marks) before it is opened, and says why a
//! service is refused.

use std::io;
use std::path::{Path, PathBuf};

use tearless_service::{KeyError, OpenError, StoreError};
use tor_hscrypto::pk::HsId;

use super::config::ServiceConfig;
use super::marks::{self, PRIVATE_MARKER, PUBLIC_MARKER, SINGLE_ONION_MARKER};
use crate::config::Config;
use crate::directory::create_private;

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
    /// This mark of a private service cannot be removed.
    #[error("Cannot remove {0:?}: {1}. Check its directory's owner and mode.")]
    Remove(PathBuf, io::Error),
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
    /// The service is private, and only [`Service::make_public`](crate::Service::make_public) opens it
    /// to everyone.
    #[error("The service is private. Give it its authorised clients, or call make_public.")]
    IsPrivate,
    /// The key in this directory is without the files that show who could visit its service.
    #[error(
        "The key in {0:?} is without the rest of its directory, and may be that of a private \
         service. Give it its authorised clients, or confirm that everyone may visit by leaving an \
         empty file {PUBLIC_MARKER} beside it."
    )]
    StrayKey(PathBuf),
    /// The key in this directory has served in the other mode: as a single onion service if the
    /// instance is anonymous, and anonymously if it is not.
    #[error(
        "The key in {0:?} cannot serve both an anonymous and a single onion service, since the \
         second gives away where the first is. Use a new directory."
    )]
    OtherAnonymity(PathBuf),
    /// The new settings have a cluster and the running ones have none, or the other way round.
    #[error("A running service cannot join or leave a cluster. Stop it, and host it again.")]
    JoinsOrLeaves,
    /// Another service of this instance has the same address, or runs in the same directory.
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

impl ServiceConfig {
    /// Says whether an instance with the settings `instance` could open this service with the files
    /// that it has now, and changes nothing. Returns its address, unless a key is yet to be made.
    /// Whether its directory can be created or written to is not checked.
    pub fn check(&self, instance: &Config) -> Result<Option<HsId>, HostError> {
        if let Some(field) = self.field_out_of_range() {
            return Err(HostError::OutOfRange(field));
        }
        let mut settings = self.for_service(instance.threads, None);
        if let Some(directory) = self.directory() {
            let state = marks::state_directory(&instance.data_directory, directory);
            check_marks(directory, state.as_deref(), self, instance.single_onion)?;
            settings.state_directory = state;
        }
        // A cluster's pass keys are in no file.
        settings.passes.take_if(|_| self.cluster.is_some());
        let found = tearless_service::Service::check(&settings).map_err(host_error)?;
        Ok(found.or_else(|| self.address()))
    }
}

fn check_marks(
    directory: &Path,
    state: Option<&Path>,
    config: &ServiceConfig,
    is_single_onion: bool,
) -> Result<(), HostError> {
    if config.authorized_clients.is_none() {
        if marks::holds(directory, PRIVATE_MARKER) || marks::may_list_clients(directory) {
            return Err(HostError::WasPrivate(directory.to_owned()));
        }
        if let Some(state) = state.filter(|state| marks::holds(state, PRIVATE_MARKER)) {
            return Err(HostError::WasPrivate(state.to_owned()));
        }
        if marks::holds_a_stray_key(directory) {
            return Err(HostError::StrayKey(directory.to_owned()));
        }
    }
    if marks::has_other_anonymity(directory, is_single_onion) {
        return Err(HostError::OtherAnonymity(directory.to_owned()));
    }
    Ok(())
}

/// Makes `directory` ready for the keys of the service that `config` describes, and returns its
/// [state directory](marks::state_directory) if it has one.
pub(super) fn prepare(
    directory: &Path,
    config: &ServiceConfig,
    instance: &Config,
) -> Result<Option<PathBuf>, HostError> {
    let create = |path: &Path| {
        create_private(path).map_err(|error| HostError::Create(path.to_owned(), error))
    };
    create(directory)?;
    let state = marks::state_directory(&instance.data_directory, directory);
    check_marks(directory, state.as_deref(), config, instance.single_onion)?;
    if let Some(state) = &state {
        state.parent().into_iter().chain([&**state]).try_for_each(create)?;
    }
    if instance.single_onion && !marks::is_read_only(directory) {
        let marked = marks::mark_as_single_onion(directory);
        marked.map_err(|error| HostError::Create(directory.join(SINGLE_ONION_MARKER), error))?;
    }
    if config.authorized_clients.is_none() {
        marks::confirm_a_new_key(directory);
    }
    mark_if_private(directory, state.as_deref(), config);
    Ok(state)
}

/// Notes in its directory, if it has one, who may visit the service that now runs with `config`.
pub(super) fn record_access(config: &ServiceConfig, state: Option<&Path>, address: HsId) {
    let Some(directory) = config.directory() else { return };
    mark_if_private(directory, state, config);
    marks::record_access(directory, address, config.authorized_clients.is_none());
}

fn mark_if_private(directory: &Path, state: Option<&Path>, config: &ServiceConfig) {
    if config.authorized_clients.as_ref().is_some_and(|keys| !keys.is_empty()) {
        marks::mark_as_private(directory, state);
    }
}

/// Lets the service in `directory` be opened as a public one from now on.
pub(super) fn unmark_as_private(directory: &Path, state: Option<&Path>) -> Result<(), HostError> {
    if marks::may_list_clients(directory) {
        return Err(HostError::WasPrivate(directory.to_owned()));
    }
    for marker in marks::private_markers(directory, state) {
        std::fs::remove_file(&marker).map_err(|error| HostError::Remove(marker, error))?;
    }
    Ok(())
}
