//! The wallet: a file in the DataDirectory with the passes of the sites that the user keeps
//! (`docs/spec/onion-pass.md`).
//!
//! Each use locks the file, reads it and replaces it. So the daemon can neither write back what
//! `tearless pass forget` has erased, nor hand out a pass that is still on disk, and it sees at once
//! what `tearless pass keep` has added. Everything here waits for the disk. No message names a service.

mod file;
#[cfg(test)]
pub(crate) mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tearless_host::lock;
pub use tearless_pass::Reason;
use tearless_pass::{ServiceId, Wallet as Passes};
use tor_hscrypto::pk::HsId;
use tracing::{debug, info, warn};

use file::Locked;

/// How long no work is spent on earning after the file could not be used.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3600);

/// Why the wallet file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum WalletError {
    /// The file system refused.
    #[error("Cannot use the wallet {0:?}: {1}. Check its owner, and the free space on its disk.")]
    Io(PathBuf, io::Error),
    /// Its contents are not what was written.
    #[error("The wallet {0:?} is damaged. `tearless pass forget` erases it.")]
    Damaged(PathBuf),
    /// A later version wrote it, in this format. It was left as it is.
    #[error("The wallet {0:?} has format {1}, from a later Tearless, and is left as it is.")]
    Later(PathBuf, u32),
    /// No further site can be kept.
    #[error(
        "The wallet already keeps {} sites. Remove one with `tearless pass forget ADDRESS`.",
        Passes::MAX_SERVICES
    )]
    Full,
}

/// Which sites are kept: their passes are on disk, and all isolations share them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Storage {
    /// No site is kept, and the file is not touched.
    Memory,
    /// These sites are kept, and those that the file itself marks as kept.
    Kept(Vec<HsId>),
    /// Every site is kept.
    Disk,
}

impl Storage {
    /// Whether it keeps the site, which the file has for `reason`, if at all.
    pub fn keeps(&self, address: HsId, reason: Option<Reason>) -> bool {
        match self {
            Self::Memory => false,
            Self::Kept(listed) => {
                matches!(reason, Some(Reason::Chosen | Reason::Inherited))
                    || listed.contains(&address)
            }
            Self::Disk => true,
        }
    }
}

/// The sites that were kept at one moment.
pub(crate) struct KeptSites {
    storage: Storage,
    in_file: Vec<(ServiceId, Reason)>,
}

impl KeptSites {
    pub(crate) fn contains(&self, address: HsId) -> bool {
        let found = self.in_file.iter().find(|(service, _)| *service == service_id(address));
        self.storage.keeps(address, found.map(|(_, reason)| *reason))
    }
}

/// What the wallet holds for one service.
pub struct Entry {
    /// The service.
    pub address: HsId,
    /// Its unexpired passes.
    pub count: usize,
    /// When the last of them expires, if there are any.
    pub expires: Option<SystemTime>,
    /// Why it is there.
    pub reason: Reason,
}

/// What the wallet in a DataDirectory holds. Changes nothing, and needs no daemon.
pub fn list(data_directory: &Path, now: SystemTime) -> Result<Vec<Entry>, WalletError> {
    let mut passes = file::read(data_directory)?;
    passes.prune(now);
    let balances = passes.list(now);
    let entries = passes.services().map(|(service, reason)| {
        let balance = balances.iter().find(|balance| balance.service == service);
        Entry {
            address: service.0.into(),
            count: balance.map_or(0, |balance| balance.count),
            expires: balance.map(|balance| balance.expires),
            reason,
        }
    });
    Ok(entries.collect())
}

/// Keeps a site's passes in the wallet in a DataDirectory, whether or not a daemon uses it.
pub fn keep(data_directory: &Path, address: HsId) -> Result<(), WalletError> {
    let file = Locked::new(data_directory)?;
    let mut passes = file.read()?;
    if !passes.keep(service_id(address)) {
        return Err(WalletError::Full);
    }
    file.write(&passes)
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

/// A running client's use of the file.
pub(crate) struct Wallet {
    directory: PathBuf,
    storage: Mutex<Storage>,
    /// What we last left in the file. Unlike the file it knows when each key was first seen, so it is
    /// used for as long as nobody else has changed that.
    last_stored: Mutex<Passes>,
    failed: Mutex<Option<SystemTime>>,
}

impl Wallet {
    /// Brings the file, if there is one, into the current format.
    pub(crate) fn open(data_directory: &Path, storage: Storage, now: SystemTime) -> Self {
        let is_selective = matches!(storage, Storage::Kept(_));
        let wallet = Self {
            directory: data_directory.into(),
            storage: storage.into(),
            last_stored: Mutex::default(),
            failed: Mutex::default(),
        };
        wallet.tidy(now, true);
        let inherited = |(_, reason): &(_, Reason)| *reason == Reason::Inherited;
        let count = lock(&wallet.last_stored).services().filter(inherited).count();
        if is_selective && count > 0 {
            info!(
                "The wallet has passes from an earlier Tearless for {count} site(s). These stay on \
                 disk, and each such site can recognise you across isolation and NEWNYM. `tearless \
                 pass list` shows them, `tearless pass forget [ADDRESS]` erases one or all, and \
                 `tearless pass keep ADDRESS` keeps one without this notice."
            );
        }
        wallet
    }

    pub(crate) fn set_storage(&self, storage: Storage) {
        *lock(&self.storage) = storage;
    }

    /// It takes no lock on the file, so a write for one site never delays a visit to another.
    pub(crate) fn kept_sites(&self) -> KeptSites {
        let storage = lock(&self.storage).clone();
        if storage == Storage::Memory {
            return KeptSites { storage, in_file: Vec::new() };
        }
        match file::read(&self.directory) {
            Ok(passes) => KeptSites { storage, in_file: passes.services().collect() },
            Err(WalletError::Later(..)) => {
                KeptSites { storage: Storage::Memory, in_file: Vec::new() }
            }
            Err(_) => KeptSites { storage, in_file: Vec::new() },
        }
    }

    /// Edits the passes on behalf of a site, unless that is no longer kept. Returns what `edit` does
    /// only once its effect is stored.
    pub(crate) fn change<T>(
        &self,
        address: HsId,
        now: SystemTime,
        edit: impl FnOnce(&mut Passes) -> T,
    ) -> Option<T> {
        let result =
            self.update(now, false, |passes| self.keeps(passes, address).then(|| edit(passes)));
        // A warning would give the time of a visit. The next `tidy` meets the same fault, and warns.
        result.inspect_err(|error| debug!("{error}")).ok()?
    }

    /// Removes what has expired, as every use does.
    ///
    /// A pass must be struck from the disk before it is sent, and the file system notes the time of
    /// that where no program can change it. To `rewrite` the file on a schedule erases that note.
    pub(crate) fn tidy(&self, now: SystemTime, rewrite: bool) {
        if *lock(&self.storage) == Storage::Memory {
            return;
        }
        match self.update(now, rewrite || self.failed_lately(now), |_| ()) {
            Ok(()) => {}
            Err(error @ WalletError::Later(..)) => warn!("{error} All passes stay in memory."),
            Err(error) => {
                warn!("{error} Until then, kept sites' passes cannot be stored or spent.")
            }
        }
    }

    /// Whether work for passes would probably be wasted.
    pub(crate) fn failed_lately(&self, now: SystemTime) -> bool {
        let failed = *lock(&self.failed);
        failed.is_some_and(|failed| (failed..failed + PAUSE_AFTER_FAILURE).contains(&now))
    }

    fn keeps(&self, passes: &Passes, address: HsId) -> bool {
        let storage = lock(&self.storage).clone();
        KeptSites { storage, in_file: passes.services().collect() }.contains(address)
    }

    fn update<T>(
        &self,
        now: SystemTime,
        rewrite: bool,
        edit: impl FnOnce(&mut Passes) -> T,
    ) -> Result<T, WalletError> {
        let result = self.update_file(rewrite, |passes| {
            passes.prune(now);
            edit(passes)
        });
        if result.is_err() {
            *lock(&self.failed) = Some(now);
        }
        result
    }

    fn update_file<T>(
        &self,
        rewrite: bool,
        edit: impl FnOnce(&mut Passes) -> T,
    ) -> Result<T, WalletError> {
        let mut last_stored = lock(&self.last_stored);
        let file = Locked::new(&self.directory)?;
        let found = match file.read() {
            Err(WalletError::Damaged(_)) => {
                let aside = file.set_aside()?;
                warn!(
                    "The wallet is damaged and is now {aside:?}. Run `tearless pass keep` again for \
                     the sites that it kept. That file may show which sites you visited, and \
                     `tearless pass forget` erases it."
                );
                Passes::default()
            }
            passes => passes?,
        };
        let before = found.encode();
        let remembered = std::mem::take(&mut *last_stored);
        let mut passes = if remembered.encode() == before { remembered } else { found };
        let result = edit(&mut passes);
        if rewrite || passes.encode() != before {
            file.write(&passes)?;
        }
        *last_stored = passes;
        Ok(result)
    }
}
