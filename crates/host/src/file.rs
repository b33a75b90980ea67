//! Reads and replaces files. Whatever a user has left at a path, reading it neither hangs nor fills
//! the memory. A crash or a full disk leaves either the old contents or the new.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Deref;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::OnceLock;
use std::time::UNIX_EPOCH;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

/// The mode of a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;

static DEPUTY: OnceLock<Box<dyn Deputy>> = OnceLock::new();

/// Acts on files for a process that has confined itself. This module turns to it whenever the system
/// denies access, and it decides by the path what is allowed.
pub trait Deputy: Send + Sync {
    /// Opens a file, in the one way that its path allows.
    fn open(&self, path: &Path) -> io::Result<File>;
    /// Does what [`replace`] does.
    fn replace(&self, path: &Path, contents: &[u8], mode: u32) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
}

/// Gives the whole process a deputy, unless it has one. That is for a program to do, never a library.
pub fn appoint(deputy: impl Deputy + 'static) {
    DEPUTY.get_or_init(|| Box::new(deputy));
}

fn or_by_deputy<T>(
    outcome: io::Result<T>,
    ask: impl FnOnce(&dyn Deputy) -> io::Result<T>,
) -> io::Result<T> {
    match (outcome, DEPUTY.get()) {
        (Err(error), Some(deputy)) if error.kind() == ErrorKind::PermissionDenied => ask(&**deputy),
        (outcome, _) => outcome,
    }
}

/// The contents of the regular file at `path`, unless it has more than `limit` bytes.
///
/// The buffer is allocated once, so a caller who wipes it leaves no copy of a secret.
pub fn read(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = open(path, File::options().read(true))?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a file"));
    }
    let too_large = || {
        io::Error::new(ErrorKind::FileTooLarge, format!("it is too long, at over {limit} bytes"))
    };
    if metadata.len() > limit as u64 {
        return Err(too_large());
    }
    // The file may have grown since, and those in `/proc` give no length.
    let mut bytes = Vec::with_capacity(metadata.len() as usize + 1);
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit { Err(too_large()) } else { Ok(bytes) }
}

/// Opens `path`, unless it is a named pipe, which could keep us waiting for ever.
pub fn open(path: &Path, options: &OpenOptions) -> io::Result<File> {
    let file = open_file_or_pipe(path, options)?;
    if file.metadata()?.file_type().is_fifo() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "it is a named pipe, not a file"));
    }
    Ok(file)
}

/// Opens `path` without waiting for the other end of a pipe. One that has no writer reads as empty,
/// and one that has no reader is an error.
pub fn open_file_or_pipe(path: &Path, options: &OpenOptions) -> io::Result<File> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
    let opened = options.clone().custom_flags(flags.bits() as i32).open(path);
    let file = or_by_deputy(opened, |deputy| deputy.open(path)).map_err(|error| {
        let is_pipe = path.metadata().is_ok_and(|found| found.file_type().is_fifo());
        if is_pipe && error.kind() != ErrorKind::PermissionDenied {
            io::Error::new(ErrorKind::InvalidInput, "it is a named pipe that nobody reads")
        } else {
            error
        }
    })?;
    fcntl_setfl(&file, fcntl_getfl(&file)? - OFlags::NONBLOCK)?;
    Ok(file)
}

/// A file on which we hold an exclusive `flock`, until this is dropped.
#[derive(Debug)]
pub struct Locked(File);

impl Locked {
    /// Fails with [`ErrorKind::WouldBlock`] if the file is locked already.
    pub fn take(file: File) -> io::Result<Self> {
        file.try_lock()?;
        Ok(Self(file))
    }
}

impl Deref for Locked {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for Locked {
    /// Closing is not enough: a child that another thread is starting holds a copy of the
    /// descriptor, and with it the lock, until it runs its program.
    fn drop(&mut self) {
        let _closing_unlocks_it_later = self.0.unlock();
    }
}

/// A file's inode number and time of birth, which tell it from any copy. An inode's number is
/// reused, but not with its time of birth.
pub fn birthmark(metadata: &Metadata) -> [u8; 16] {
    let born = metadata.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok());
    let nanoseconds = born.unwrap_or_default().as_nanos() as u64;
    (u128::from(metadata.ino()) << 64 | u128::from(nanoseconds)).to_be_bytes()
}

/// Writes `contents` to `path`, durably and in one step. One process writes a path at a time.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let settle_name = |()| File::open(parent.unwrap_or(Path::new(".")))?.sync_all();
    let replaced = swap(path, contents, mode, File::sync_all).and_then(settle_name);
    or_by_deputy(replaced, |deputy| deputy.replace(path, contents, mode))
}

/// Removes a file that may lie outside our own directories.
pub fn remove(path: &Path) -> io::Result<()> {
    or_by_deputy(fs::remove_file(path), |deputy| deputy.remove(path))
}

/// Writes a private file in one step, without waiting for the disk. A power cut may damage it.
pub fn replace_hastily(path: &Path, contents: &[u8]) -> io::Result<()> {
    swap(path, contents, PRIVATE, |_| Ok(()))
}

/// Writes a temporary file, lets `settle` put it on the disk, and renames it to `path`.
fn swap(
    path: &Path,
    contents: &[u8],
    mode: u32,
    settle: fn(&File) -> io::Result<()>,
) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    // A leftover may be a link, or open to others, so it is never reused.
    let _ = fs::remove_file(&temporary);
    let write = || {
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(PRIVATE).open(&temporary)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(contents)?;
        settle(&file)?;
        fs::rename(&temporary, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&temporary)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_ends_though_a_copy_of_its_descriptor_is_open() {
        let lock = || Locked::take(File::open(std::env::current_exe().unwrap()).unwrap());
        let first = lock().unwrap();
        let _in_a_child = first.try_clone().unwrap();
        assert_eq!(lock().unwrap_err().kind(), ErrorKind::WouldBlock);
        drop(first);
        assert!(lock().is_ok());
    }
}
