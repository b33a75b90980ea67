//! The client's passes, in a file in the DataDirectory or in memory only.
//!
//! The file is the only copy: each use locks it, reads it and replaces it. So the daemon can neither
//! write back what `tearless pass forget` has erased, nor hand out a pass that is still on disk.
//! Everything here waits for the disk. No message names a service.

mod file;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tearless_host::lock;
use tearless_pass::{BadKeys, Earned, Pass, PublishedKeys, ServiceId, Wallet as Passes};
use tor_hscrypto::pk::HsId;
use tracing::warn;

use file::Locked;

/// After a failure, how long no more work is spent on earning, and no more is said in the log.
const QUIET: Duration = Duration::from_secs(3600);

/// Why the wallet file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum WalletError {
    /// The file system refused.
    #[error("Cannot use the wallet {0:?}: {1}. Check its owner, and the free space on its disk.")]
    Io(PathBuf, io::Error),
    /// It is not what was written.
    #[error("The wallet {0:?} is damaged. `tearless pass forget` erases it.")]
    Damaged(PathBuf),
    /// It was left as it is.
    #[error("The wallet {0:?} has format {1}, from a later Tearless, and is left as it is.")]
    Later(PathBuf, u32),
}

/// What the wallet holds for one service.
pub struct Entry {
    /// The service.
    pub address: HsId,
    /// Its unexpired passes.
    pub count: usize,
    /// When the last of them expires.
    pub expires: SystemTime,
}

/// What the wallet in a DataDirectory holds. Changes nothing, and needs no daemon.
pub fn list(data_directory: &Path, now: SystemTime) -> Result<Vec<Entry>, WalletError> {
    let balances = file::read(data_directory)?.list(now).into_iter();
    let entries = balances.map(|balance| Entry {
        address: balance.service.0.into(),
        count: balance.count,
        expires: balance.expires,
    });
    Ok(entries.collect())
}

/// Erases one service, or all, from the wallet in a DataDirectory, whether or not a daemon uses it.
/// Returns how many passes went. Damaged copies cannot be edited, so they go whole.
pub fn forget(data_directory: &Path, address: Option<HsId>) -> Result<usize, WalletError> {
    if matches!(data_directory.try_exists(), Ok(false)) {
        return Ok(0);
    }
    let file = Locked::new(data_directory)?;
    file.erase_copies()?;
    let mut passes = match file.read() {
        Err(WalletError::Damaged(_)) => Passes::default(),
        Err(_) if address.is_none() => Passes::default(),
        passes => passes?,
    };
    let count = passes.forget(address.map(service_id));
    file.write(&passes).map(|()| count)
}

/// The name of a service in `tearless_pass`.
pub(crate) fn service_id(address: HsId) -> ServiceId {
    ServiceId(*address.as_ref())
}

/// The daemon's wallet, shared by all threads and all isolation groups.
pub(crate) struct Wallet {
    place: Mutex<Place>,
    failed: Mutex<Option<SystemTime>>,
}

enum Place {
    Directory(PathBuf),
    Memory(Passes),
}

impl Wallet {
    /// The wallet in a DataDirectory. With `None` it stays in memory, and no file is touched.
    pub(crate) fn open(data_directory: Option<&Path>, now: SystemTime) -> Self {
        let on_disk = data_directory.map(|directory| Place::Directory(directory.into()));
        let place = on_disk.unwrap_or(Place::Memory(Passes::default())).into();
        let wallet = Self { place, failed: None.into() };
        wallet.prune(now);
        wallet
    }

    /// Removes a pass under one of `keys`. If that cannot be stored, there is no pass.
    pub(crate) fn take(
        &self,
        address: HsId,
        keys: &PublishedKeys,
        now: SystemTime,
    ) -> Option<Pass> {
        self.change(now, |passes| passes.take(service_id(address), keys, now))?
    }

    /// Whether it has any pass for the service.
    pub(crate) fn holds(&self, address: HsId, now: SystemTime) -> bool {
        let balances = self.change(now, |passes| passes.list(now)).unwrap_or_default();
        balances.iter().any(|balance| balance.service == service_id(address))
    }

    /// How many passes to earn now, or why this service's keys are not to be used.
    pub(crate) fn wanted(
        &self,
        address: HsId,
        keys: &PublishedKeys,
        now: SystemTime,
    ) -> Result<usize, BadKeys> {
        let wanted = self.change(now, |passes| passes.wanted(service_id(address), keys, now));
        wanted.filter(|_| !self.failed_lately(now)).unwrap_or(Ok(0))
    }

    /// Adds a batch, and returns whether it could be stored.
    pub(crate) fn deposit(&self, earned: Earned, now: SystemTime) -> bool {
        self.change(now, |passes| passes.deposit(earned, now)).is_some()
    }

    /// Removes what has expired, as every use does. Call it hourly, so that an idle wallet forgets.
    pub(crate) fn prune(&self, now: SystemTime) {
        self.change(now, |_| ());
    }

    /// Returns what `edit` does only once its effect is stored.
    fn change<T>(&self, now: SystemTime, edit: impl FnOnce(&mut Passes) -> T) -> Option<T> {
        let result = lock(&self.place).change(|passes| {
            passes.prune(now);
            edit(passes)
        });
        if let (Err(error), false) = (&result, self.failed_lately(now)) {
            *lock(&self.failed) = Some(now);
            warn!("{error} No pass can be stored or spent until then.");
        }
        result.ok()
    }

    fn failed_lately(&self, now: SystemTime) -> bool {
        let failed = *lock(&self.failed);
        failed.is_some_and(|failed| (failed..failed + QUIET).contains(&now))
    }
}

impl Place {
    fn change<T>(&mut self, edit: impl FnOnce(&mut Passes) -> T) -> Result<T, WalletError> {
        let file = match self {
            Self::Directory(directory) => Locked::new(directory)?,
            Self::Memory(passes) => return Ok(edit(passes)),
        };
        let mut passes = match file.read() {
            Err(WalletError::Damaged(_)) => {
                let aside = file.set_aside()?;
                warn!(
                    "The wallet is damaged and is now {aside:?}; new passes will be earned. That \
                     file may show which sites you visited, and `tearless pass forget` erases it."
                );
                Passes::default()
            }
            Err(error @ WalletError::Later(..)) => {
                warn!("{error} Passes are kept in memory only.");
                *self = Self::Memory(Passes::default());
                return self.change(edit);
            }
            passes => passes?,
        };
        let before = passes.encode();
        let result = edit(&mut passes);
        if passes.encode() != before {
            file.write(&passes)?;
        }
        Ok(result)
    }
}
