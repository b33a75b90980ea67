//! One service's pass keys and spent passes, on disk.
//!
//! The keys are in one file, and each has a log of its spent passes. A log is made before its key
//! is stored, and a key is stored before it is published. So a key without a sound log has lost
//! records and is closed, and a log without a key can be deleted. A copy of a log is not sound: see
//! [`spent_log::name`].

#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rand::seq::IndexedRandom;
use tearless_host::{cover_pause, file, key_rng, lock};
use tearless_pass::{
    Claim, Evaluations, KeyId, KeyRing, Policy, PublishedKeys, Refusal, Rejection, Request,
    ServiceId, Unreadable, Verified,
};
use tokio::sync::watch;
use tracing::warn;
use zeroize::Zeroizing;

use crate::replay::spent_log::{self, SpentLog};
use crate::replay::{Confirmation, SpentPasses};

pub(crate) const DIRECTORY: &str = "onion_pass";
/// This is above the length of a file with the most keys, which is 255.
const MAX_KEYS_BYTES: usize = 64 * 1024;
const KEYS: &str = "keys";
/// The mean time between the writes that hide when a pass was last issued or spent.
const COVER_INTERVAL: Duration = Duration::from_secs(60);
/// The same with `AvoidDiskWrites`.
const SLOW_COVER_INTERVAL: Duration = Duration::from_secs(10 * 60);

/// Why the keys cannot be loaded or changed.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The file system refused.
    #[error("Cannot use {0:?}: {1}. Check its owner, and the free space on its disk.")]
    Io(PathBuf, io::Error),
    /// The files were left as they are.
    #[error("{0:?} has format {1}, from a later Tearless. Run that version again.")]
    Later(PathBuf, u32),
}

/// A handle on the store, for any number of threads. The methods that say so wait for the disk.
#[derive(Clone)]
pub(crate) struct PassStore(Arc<Inner>);

struct Inner {
    /// `None` in a store that is only in memory, which has no logs either.
    directory: Option<PathBuf>,
    /// Replaced as a whole, and never locked while the disk is busy.
    keys: Mutex<Arc<Keys>>,
    /// Held while the keys change. It says whether the last try at upkeep failed.
    changing: Mutex<bool>,
    published: watch::Sender<PublishedKeys>,
    /// Set if a cluster decides on the keys. It says whether the operator wants a new one.
    wants_rotation: Option<AtomicBool>,
}

struct Keys {
    ring: KeyRing,
    logs: Vec<Arc<SpentLog>>,
}

/// A pass that is spent in memory, and is yet to be on disk.
#[must_use = "after a crash the pass could be used again"]
struct Spend {
    store: PassStore,
    /// `None` in a store without files.
    record: Option<Record>,
    now: SystemTime,
}

/// Where a spent pass will be written.
struct Record {
    log: Arc<SpentLog>,
    position: u64,
}

impl PassStore {
    /// Loads the store in a HiddenServiceDir, or starts one. Waits for the disk.
    pub(crate) fn open(
        service_directory: &Path,
        service: ServiceId,
        policy: Policy,
        now: SystemTime,
    ) -> Result<Self, StoreError> {
        let directory = service_directory.join(DIRECTORY);
        (DirBuilder::new().recursive(true).mode(0o700).create(&directory))
            .and_then(|()| fs::set_permissions(&directory, Permissions::from_mode(0o700)))
            .and_then(|()| File::open(service_directory)?.sync_all())
            .map_err(|error| StoreError::Io(directory.clone(), error))?;
        let keys = Keys::load(&directory, service, policy)?;
        Ok(Self::with(Some(directory), keys, false, now))
    }

    /// Fails where [`Self::open`] would for the files that are there, and changes nothing.
    pub(crate) fn check(
        service_directory: &Path,
        service: ServiceId,
        policy: Policy,
    ) -> Result<(), StoreError> {
        let directory = service_directory.join(DIRECTORY);
        if directory.symlink_metadata().is_err() {
            return Ok(());
        }
        let user = rustix::process::geteuid();
        match directory.metadata() {
            Ok(found) if found.is_dir() && (user.is_root() || found.uid() == user.as_raw()) => {}
            Ok(found) if found.is_dir() => {
                return Err(StoreError::Io(directory, ErrorKind::PermissionDenied.into()));
            }
            _ => return Err(StoreError::Io(directory, ErrorKind::NotADirectory.into())),
        }
        let path = directory.join(KEYS);
        match read_keys(&path)?.map(|bytes| KeyRing::decode(service, policy, &bytes, |_| true)) {
            Some(Err(Unreadable::Later(version))) => Err(StoreError::Later(path, version)),
            _ => Ok(()),
        }
    }

    /// A store that ends with the process.
    pub(crate) fn in_memory(service: ServiceId, policy: Policy, now: SystemTime) -> Self {
        Self::with(None, Keys { ring: KeyRing::new(service, policy), logs: Vec::new() }, false, now)
    }

    /// A store in memory that makes no key itself, but is given a cluster's.
    pub(crate) fn shared(service: ServiceId, policy: Policy, now: SystemTime) -> Self {
        Self::with(None, Keys { ring: KeyRing::new(service, policy), logs: Vec::new() }, true, now)
    }

    fn with(directory: Option<PathBuf>, keys: Keys, is_shared: bool, now: SystemTime) -> Self {
        let store = Self(Arc::new(Inner {
            directory,
            keys: Arc::new(keys).into(),
            changing: Mutex::default(),
            published: watch::Sender::default(),
            wants_rotation: is_shared.then(AtomicBool::default),
        }));
        store.maintain(now);
        store
    }

    /// Rotates by `policy` from now on. Waits for the disk.
    pub(crate) fn set_policy(&self, policy: Policy) {
        let _changing = lock(&self.0.changing);
        let old = self.keys();
        let mut ring = old.ring.clone();
        ring.set_policy(policy);
        *lock(&self.0.keys) = Arc::new(Keys { ring, logs: old.logs.clone() });
    }

    /// The keys for the descriptor, now and whenever they change.
    pub(crate) fn published(&self) -> watch::Receiver<PublishedKeys> {
        self.0.published.subscribe()
    }

    /// Rotates if that is due, and deletes dead keys. Call it every minute or so. Waits for the
    /// disk.
    pub(crate) fn maintain(&self, now: SystemTime) {
        let mut failing = lock(&self.0.changing);
        let is_own = self.0.wants_rotation.is_none();
        let result = self.change(now, |ring| is_own && ring.maintain(now, &mut key_rng()));
        if let (Err(error), false) = (&result, *failing) {
            warn!("{error} The onion service gets no new pass key until then.");
        }
        *failing = result.is_err();
    }

    /// Rewrites the logs at random times, so that no visit's time stays on the disk. A visit writes
    /// to one log, and so does each of these writes. Never returns.
    pub(crate) async fn keep_covered(&self, avoids_disk_writes: impl Fn() -> bool) {
        loop {
            let mean = if avoids_disk_writes() { SLOW_COVER_INTERVAL } else { COVER_INTERVAL };
            tokio::time::sleep(cover_pause(mean)).await;
            let chosen = self.keys().logs.choose(&mut rand::rng()).cloned();
            if let Some(log) = chosen {
                let _done = tokio::task::spawn_blocking(move || log.rewrite()).await;
            }
        }
    }

    /// Rotates now. Waits for the disk.
    pub(crate) fn rotate(&self, now: SystemTime) -> Result<(), StoreError> {
        if let Some(wants_rotation) = &self.0.wants_rotation {
            wants_rotation.store(true, Relaxed);
            return Ok(());
        }
        let _changing = lock(&self.0.changing);
        self.change(now, |ring| {
            ring.rotate(now, &mut key_rng());
            true
        })
    }

    /// Whether the operator waits for the cluster to make a new key.
    pub(crate) fn wants_rotation(&self) -> bool {
        self.0.wants_rotation.as_ref().is_some_and(|wants| wants.load(Relaxed))
    }

    pub(crate) fn note_rotated(&self) {
        self.0.wants_rotation.iter().for_each(|wants| wants.store(false, Relaxed));
    }

    /// A copy of the ring, which shares its keys.
    pub(crate) fn ring(&self) -> KeyRing {
        self.keys().ring.clone()
    }

    /// Takes a cluster's keys.
    pub(crate) fn install(&self, new: KeyRing, now: SystemTime) {
        let _changing = lock(&self.0.changing);
        let _memory_cannot_fail = self.change(now, |ring| {
            *ring = new;
            true
        });
    }

    /// Whether the key that `request` names still issues. Cheap.
    pub(crate) fn check_key(&self, request: &Request, now: SystemTime) -> Result<(), Refusal> {
        self.keys().ring.check_key(request, now)
    }

    /// Evaluates a request that has been paid for, and counts it on disk. Waits for the disk.
    pub(crate) fn issue(&self, request: &Request, now: SystemTime) -> Result<Evaluations, Refusal> {
        let keys = self.keys();
        let evaluations = keys.ring.issue(request, now, &mut key_rng())?;
        let counted =
            self.0.directory.is_none() || keys.log(request.key()).is_some_and(|log| log.commit());
        self.maintain(now);
        counted.then_some(evaluations).ok_or(Refusal::Unavailable)
    }

    /// Decides at once whether this is the pass's first use. It needs no runtime.
    fn record(&self, pass: Verified, now: SystemTime) -> Result<Spend, Rejection> {
        let keys = self.keys();
        let (key, fingerprint) = keys.ring.record(pass)?;
        let mut record = None;
        if self.0.directory.is_some() {
            let log = keys.log(key).ok_or(Rejection::DeadKey)?;
            record = Some(Record { log: log.clone(), position: log.append(fingerprint) });
        }
        Ok(Spend { store: self.clone(), record, now })
    }

    fn keys(&self) -> Arc<Keys> {
        lock(&self.0.keys).clone()
    }

    /// Edits a copy of the ring, which takes over once it is stored. The caller holds `changing`.
    fn change(
        &self,
        now: SystemTime,
        edit: impl FnOnce(&mut KeyRing) -> bool,
    ) -> Result<(), StoreError> {
        let directory = self.0.directory.as_deref();
        let old = self.keys();
        let delete_all_but =
            |kept: &[_]| directory.into_iter().for_each(|it| spent_log::delete_all_but(it, kept));
        // This takes along spends that nobody waited for. A broken log's file goes first, which
        // keeps its key closed after a restart even if the ring cannot be stored.
        let sound: Vec<_> = old.logs.iter().filter(|log| log.commit()).cloned().collect();
        delete_all_but(&sound);

        let mut ring = old.ring.clone();
        let mut result = Ok(());
        if edit(&mut ring) {
            result = old.replace(directory, ring).map(|new| {
                delete_all_but(&new.logs);
                *lock(&self.0.keys) = Arc::new(new);
            });
        }
        let listed = self.keys().ring.published(now);
        if *self.0.published.borrow() != listed {
            self.0.published.send_replace(listed);
        }
        result
    }
}

impl SpentPasses for PassStore {
    fn screen(&self, extension: &[u8], now: SystemTime) -> Result<Claim, Rejection> {
        self.keys().ring.screen(extension, now)
    }

    fn spend(&self, pass: Verified, now: SystemTime) -> Result<Confirmation, Rejection> {
        let spend = self.record(pass, now)?;
        Ok(Confirmation::after(async { spend.stored().await.is_ok() }))
    }
}

impl Spend {
    /// Waits until the spend is on disk, and only then may the visitor be answered. Writing starts
    /// at the first poll, so join this with building the circuit. All who wait share one write.
    async fn stored(self) -> Result<(), Rejection> {
        let Self { store, record: Some(Record { log, position }), now } = self else {
            return Ok(());
        };
        let turn = log.turn.clone().lock_owned().await;
        if !log.has_committed(position) {
            let log = log.clone();
            // Unlike a thread of our own, a blocking task holds a paused clock still.
            let write = tokio::task::spawn_blocking(move || {
                if !log.commit() {
                    store.maintain(now);
                }
                drop(turn);
            });
            write.await.map_err(|_| Rejection::DeadKey)?;
        }
        log.has_committed(position).then_some(()).ok_or(Rejection::DeadKey)
    }
}

fn read_keys(path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, StoreError> {
    match file::read(path, MAX_KEYS_BYTES) {
        Ok(bytes) => Ok(Some(Zeroizing::new(bytes))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(StoreError::Io(path.to_owned(), error)),
    }
}

impl Keys {
    fn load(directory: &Path, service: ServiceId, policy: Policy) -> Result<Self, StoreError> {
        let path = directory.join(KEYS);
        let none = Self { ring: KeyRing::new(service, policy), logs: Vec::new() };
        let Some(bytes) = read_keys(&path)? else { return Ok(none) };
        let mut logs = Vec::new();
        let ring = KeyRing::decode(service, policy, &bytes, |key| {
            SpentLog::open(directory, key).map(|log| logs.push(Arc::new(log))).is_some()
        });
        match ring {
            Ok(ring) => Ok(Self { ring, logs }),
            Err(Unreadable::Later(version)) => Err(StoreError::Later(path, version)),
            Err(Unreadable::Damaged) => {
                warn!(
                    "{path:?} is damaged, or belongs to another address. Making a new pass key; \
                     visitors will have to earn new passes."
                );
                Ok(none)
            }
        }
    }

    /// Stores `ring`, after giving its new key a log.
    fn replace(&self, directory: Option<&Path>, ring: KeyRing) -> Result<Self, StoreError> {
        let Some(directory) = directory else { return Ok(Self { ring, logs: Vec::new() }) };
        let logs = ring.keys().map(|key| match self.log(key.id()) {
            Some(log) => Ok(log.clone()),
            None => SpentLog::create(directory, key).map(Arc::new),
        });
        let logs = logs.collect::<io::Result<_>>();
        let logs = logs.map_err(|error| StoreError::Io(directory.into(), error))?;
        let path = directory.join(KEYS);
        let stored = file::replace(&path, &ring.encode(), file::PRIVATE);
        stored.map(|()| Self { ring, logs }).map_err(|error| StoreError::Io(path, error))
    }

    fn log(&self, key: KeyId) -> Option<&Arc<SpentLog>> {
        self.logs.iter().find(|log| log.key.id() == key)
    }
}
