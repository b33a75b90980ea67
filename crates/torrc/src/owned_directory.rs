//! Writes into a directory on behalf of its owner.
//!
//! What root leaves in the daemon's directory must be the daemon's to read. But the daemon's user may
//! have been broken into, and can put links there. So every step goes by an open descriptor, no file
//! is opened that exists already, and only what was just created changes hands.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// An open directory, whose owner gets whatever root creates in it.
pub struct OwnedDirectory {
    handle: File,
    metadata: Metadata,
}

impl OwnedDirectory {
    /// Opens a directory that exists.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::of(rustix::fs::open(path, DIRECTORY, Mode::empty())?.into())
    }

    fn of(handle: File) -> io::Result<Self> {
        Ok(Self { metadata: handle.metadata()?, handle })
    }

    /// The directory `name` in this one, which is created if it is missing. A link is followed only
    /// to a directory of the same owner.
    pub fn child(&self, name: &str) -> io::Result<Self> {
        match self.new_child(name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => return created,
        }
        let open = |flags| openat(&self.handle, name, DIRECTORY | flags, Mode::empty());
        if let Ok(plain) = open(OFlags::NOFOLLOW) {
            return Self::of(plain.into());
        }
        let linked = Self::of(open(OFlags::empty())?.into())?;
        if linked.metadata.uid() != self.metadata.uid() {
            return Err(io::Error::other(format!("{name} is a link to another user's directory")));
        }
        Ok(linked)
    }

    /// Creates the directory `name` in this one.
    pub fn new_child(&self, name: &str) -> io::Result<Self> {
        mkdirat(&self.handle, name, Mode::RWXU)?;
        let handle =
            openat(&self.handle, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?.into();
        self.hand_over(&handle)?;
        self.handle.sync_all()?;
        Self::of(handle)
    }

    /// Lets those who may read `other` read this too, if root owns both. A daemon reads such
    /// directories as a member of their group, or as anyone.
    pub fn share_like(&self, other: &Self) -> io::Result<()> {
        let wanted = self.metadata.mode() | other.metadata.mode() & 0o055;
        if self.metadata.uid() != 0 || other.metadata.uid() != 0 || wanted == self.metadata.mode() {
            return Ok(());
        }
        self.handle.set_permissions(Permissions::from_mode(wanted))
    }

    /// Creates a file, durably. If one has that name, this fails with [`ErrorKind::AlreadyExists`].
    pub fn create(&self, name: &str, contents: &[u8], mode: u32) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(openat(&self.handle, name, flags, Mode::RUSR | Mode::WUSR)?);
        let mut fill = || {
            file.write_all(contents)?;
            file.set_permissions(Permissions::from_mode(mode))?;
            self.hand_over(&file)?;
            file.sync_all()?;
            self.handle.sync_all()
        };
        fill().inspect_err(|_| drop(self.remove(name)))
    }

    /// Removes a file, durably, if it is there.
    pub fn remove(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        match unlinkat(&self.handle, name.as_ref(), AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            removed => removed.map_err(io::Error::from).and_then(|()| self.handle.sync_all()),
        }
    }

    /// Moves the directory `name` from here into `other`. The system lets that replace nothing but an
    /// empty directory.
    pub fn move_child(&self, name: &str, other: &Self) -> io::Result<()> {
        renameat(&self.handle, name, &other.handle, name)?;
        other.handle.sync_all()
    }

    fn hand_over(&self, created: &File) -> io::Result<()> {
        let wanted = (self.metadata.uid(), self.metadata.gid());
        let found = created.metadata()?;
        if !rustix::process::geteuid().is_root() || (found.uid(), found.gid()) == wanted {
            return Ok(());
        }
        fchown(created, Some(wanted.0), Some(wanted.1))
    }
}
