//! A file of lasting state: `{"version": 1, "state": ...}`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde_json::{Value, json};
use tearless_host::{file, lock};

const VERSION: u64 = 1;
/// The largest is a full sample of guards, which takes some tens of kilobytes.
const MAX_BYTES: usize = 16 << 20;

/// Why the guards could not be loaded or saved.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct GuardsError(pub(crate) String);

/// One such file.
pub(crate) struct StateFile {
    path: PathBuf,
    /// What it holds, in words for the log.
    contents: &'static str,
    writing: Mutex<()>,
}

impl StateFile {
    /// Opens the file, and returns what `interpret` makes of its state. There is none if the file
    /// is missing or damaged. A file that cannot be read is an error, since starting afresh would
    /// show us to new relays.
    pub(crate) fn open<T>(
        path: &Path,
        contents: &'static str,
        interpret: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<(Self, Option<T>), GuardsError> {
        let opened = Self { path: path.to_owned(), contents, writing: Mutex::default() };
        let Some(whole) = Self::read(path)? else { return Ok((opened, None)) };
        let state = if whole["version"] == VERSION { interpret(&whole["state"]) } else { None };
        if state.is_none() {
            opened.set_aside();
        }
        Ok((opened, state))
    }

    /// All that the file holds, if it exists. This fails where [`Self::open`] does, and changes
    /// nothing.
    pub(crate) fn read(path: &Path) -> Result<Option<Value>, GuardsError> {
        let whole: Value = match file::read(path, MAX_BYTES) {
            Ok(bytes) => serde_json::from_slice(&bytes).unwrap_or_default(),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => {
                return Err(GuardsError(format!(
                    "Cannot read {path:?}: {error}. Check the file and its owner."
                )));
            }
        };
        match whole["version"].as_u64() {
            Some(VERSION) | None => Ok(Some(whole)),
            Some(other) => Err(GuardsError(format!(
                "{path:?} has format {other}, from a later Tearless. Run that version again."
            ))),
        }
    }

    /// Writes what `current` returns, even if that has not changed. A visit can change the state,
    /// so the time of the last change must not stay on the disk.
    pub(crate) fn write(&self, current: impl FnOnce() -> Value) -> Result<(), GuardsError> {
        let Self { path, contents, writing } = self;
        let _writing = lock(writing);
        let text = json!({ "version": VERSION, "state": current() }).to_string();
        file::replace(path, text.as_bytes(), file::PRIVATE).map_err(|error| {
            GuardsError(format!("Cannot save the {contents} in {path:?}: {error}."))
        })
    }

    /// Moves a damaged file out of the way.
    pub(crate) fn set_aside(&self) {
        let Self { path, contents, .. } = self;
        let aside = path.with_added_extension("damaged");
        match fs::rename(path, &aside) {
            Ok(()) => tracing::warn!(
                "The file of {contents} is damaged and is now {aside:?}. Starting without it."
            ),
            Err(error) => tracing::warn!("{path:?} is damaged and cannot be set aside: {error}."),
        }
    }
}
