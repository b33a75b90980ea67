//! The wallet file, and the lock that the daemon and the command line take to change it.

use std::fs::{self, File, FileTimes};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use tearless_host::file::{PRIVATE, open, replace};
use tearless_pass::{Unreadable, Wallet as Passes};
use zeroize::Zeroizing;

use super::WalletError;

pub(super) const NAME: &str = "tearless-wallet";
const SET_ASIDE: &str = "damaged";
/// What a crash in the middle of [`replace`] leaves behind.
const LEFT_OVER: &str = "tmp";

/// Reading needs no lock, since the file is only ever replaced whole.
pub(super) fn read(directory: &Path) -> Result<Passes, WalletError> {
    let path = directory.join(NAME);
    let bytes = open(&path, File::options().read(true)).and_then(|mut file| {
        leave_access_time(&file);
        let len = file.metadata()?.len().min(Passes::MAX_ENCODED_LEN as u64 + 1);
        let mut bytes = Zeroizing::new(vec![0; len as usize]);
        file.read_exact(&mut bytes).map(|()| bytes)
    });
    match bytes.map(|bytes| Passes::decode(&bytes)) {
        Ok(Ok(passes)) => Ok(passes),
        Ok(Err(Unreadable::Damaged)) => Err(WalletError::Damaged(path)),
        Ok(Err(Unreadable::Later(version))) => Err(WalletError::Later(path, version)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Passes::default()),
        Err(error) => Err(WalletError::Io(path, error)),
    }
}

/// The file is read at each visit to a site with passes, which its time of access must not show.
fn leave_access_time(file: &File) {
    #[cfg(target_os = "linux")]
    let _only_its_owner_may = rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::NOATIME);
}

/// The right to change the file. The lock is on the directory, which outlasts each replacement.
pub(super) struct Locked {
    directory: PathBuf,
    handle: File,
}

impl Locked {
    pub(super) fn new(directory: &Path) -> Result<Self, WalletError> {
        let handle = File::open(directory).and_then(|handle| handle.lock().map(|()| handle));
        let handle = handle.map_err(|error| WalletError::Io(directory.join(NAME), error))?;
        Ok(Self { directory: directory.into(), handle })
    }

    pub(super) fn read(&self) -> Result<Passes, WalletError> {
        read(&self.directory)
    }

    /// An empty wallet is no file at all.
    pub(super) fn write(&self, passes: &Passes) -> Result<(), WalletError> {
        self.with_path(|path| {
            if passes.is_empty() {
                return self.erase(path);
            }
            replace(path, &passes.encode(), PRIVATE)?;
            // Backups and copies would carry the time of a visit along.
            let times = FileTimes::new().set_accessed(UNIX_EPOCH).set_modified(UNIX_EPOCH);
            open(path, File::options().read(true))?.set_times(times)?;
            // Run by root, the command line must not lock the daemon out of its wallet.
            let owner = self.handle.metadata()?;
            if fs::symlink_metadata(path)?.uid() != owner.uid() {
                lchown(path, Some(owner.uid()), Some(owner.gid()))?;
            }
            Ok(())
        })
    }

    pub(super) fn set_aside(&self) -> Result<PathBuf, WalletError> {
        self.with_path(|path| {
            let aside = path.with_added_extension(SET_ASIDE);
            fs::rename(path, &aside).map(|()| aside)
        })
    }

    pub(super) fn erase_copies(&self) -> Result<(), WalletError> {
        self.with_path(|path| {
            self.erase(&path.with_added_extension(SET_ASIDE))?;
            self.erase(&path.with_added_extension(LEFT_OVER))
        })
    }

    fn erase(&self, path: &Path) -> io::Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| self.handle.sync_all()),
        }
    }

    fn with_path<T>(&self, act: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, WalletError> {
        let path = self.directory.join(NAME);
        act(&path).map_err(|error| WalletError::Io(path, error))
    }
}
