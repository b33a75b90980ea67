//! The guard file: `{"version": 1, "state": ...}`, where the state is `tor-guardmgr`'s.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tearless_host::file;
use tor_persist::{LockStatus, StateMgr};

use super::GuardsError;

const NAME: &str = "tearless-guards.json";
const VERSION: u64 = 1;
/// A full sample of guards takes some tens of kilobytes.
const MAX_BYTES: usize = 16 << 20;

/// Holds the state in memory for the algorithm, so that it never waits for the disk.
#[derive(Clone)]
pub(super) struct Storage(Arc<Inner>);

struct Inner {
    path: PathBuf,
    current: Mutex<Value>,
    /// Locked while writing.
    on_disk: Mutex<Value>,
}

impl Storage {
    pub(super) fn open(directory: &Path) -> Result<Self, GuardsError> {
        let path = directory.join(NAME);
        let state = match file::read(&path, MAX_BYTES) {
            Ok(bytes) => read(&path, &bytes)?,
            Err(error) if error.kind() == ErrorKind::NotFound => Value::Null,
            Err(error) => {
                return Err(GuardsError(format!(
                    "Cannot read {path:?}: {error}. Check the file and its owner."
                )));
            }
        };
        Ok(Self(Arc::new(Inner { path, current: state.clone().into(), on_disk: state.into() })))
    }

    pub(super) fn flush(&self) -> Result<(), GuardsError> {
        let Inner { path, current, on_disk } = &*self.0;
        let mut on_disk = lock(on_disk);
        let state = lock(current).clone();
        if state != *on_disk {
            let text = json!({ "version": VERSION, "state": state }).to_string();
            file::replace(path, text.as_bytes(), file::PRIVATE).map_err(|error| {
                GuardsError(format!("Cannot save the guards in {path:?}: {error}."))
            })?;
            *on_disk = state;
        }
        Ok(())
    }
}

fn read(path: &Path, bytes: &[u8]) -> Result<Value, GuardsError> {
    let mut file: Value = serde_json::from_slice(bytes).unwrap_or_default();
    match file["version"].as_u64() {
        Some(VERSION) if names_every_guard(&file["state"]) => Ok(file["state"].take()),
        Some(other) if other != VERSION => Err(GuardsError(format!(
            "{path:?} has format {other}, from a later Tearless. Run that version again."
        ))),
        _ => {
            set_aside(path);
            Ok(Value::Null)
        }
    }
}

/// `tor-guardmgr` panics on a guard that has no identity.
fn names_every_guard(state: &Value) -> bool {
    let samples = state.as_object().into_iter().flat_map(|samples| samples.values());
    let mut guards = samples.filter_map(|sample| sample["guards"].as_array()).flatten();
    guards.all(|guard| guard["id"]["ed25519"].is_string() || guard["id"]["rsa"].is_string())
}

fn set_aside(path: &Path) {
    let aside = path.with_added_extension("damaged");
    match fs::rename(path, &aside) {
        Ok(()) => {
            tracing::warn!("The guard file is damaged and is now {aside:?}. Choosing new guards.")
        }
        Err(error) => tracing::warn!("{path:?} is damaged and cannot be set aside: {error}."),
    }
}

fn lock(value: &Mutex<Value>) -> MutexGuard<'_, Value> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}

impl StateMgr for Storage {
    fn load<D: DeserializeOwned>(&self, _key: &str) -> Result<Option<D>, tor_persist::Error> {
        let state = Option::<D>::deserialize(&*lock(&self.0.current));
        Ok(state.inspect_err(|_| set_aside(&self.0.path)).unwrap_or_default())
    }

    fn store<S: Serialize>(&self, _key: &str, state: &S) -> Result<(), tor_persist::Error> {
        *lock(&self.0.current) = serde_json::to_value(state).expect("the guard state is JSON");
        Ok(())
    }

    fn can_store(&self) -> bool {
        true
    }

    /// The daemon holds the data directory's lock.
    fn try_lock(&self) -> Result<LockStatus, tor_persist::Error> {
        Ok(LockStatus::AlreadyHeld)
    }

    fn unlock(&self) -> Result<(), tor_persist::Error> {
        Ok(())
    }
}
