//! Finds out whether the daemon could make its directories and write its files, without doing so.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use rustix::fs::{Access, access, statvfs};
use rustix::io::Errno;
use rustix::process::geteuid;
use tearless_onion::service::marks::is_read_only;

use super::{PRIVATE_MODE, cannot_change, cannot_create, check, resolve};

/// The steps of a start so far. A later step counts on the directories that earlier ones would make.
#[derive(Default)]
pub struct Rehearsal {
    /// The directories that would be the daemon's own by now, each with its mode.
    own: Vec<(PathBuf, u32)>,
}

impl Rehearsal {
    /// Fails where [`make_private`](super::make_private) would, and in its words.
    pub fn make_private(&mut self, path: &Path, wanted: u32) -> anyhow::Result<()> {
        match check(path)? {
            Some(found) if is_read_only(path) => {
                let mode = found.mode() & 0o777;
                let refusal = io::Error::from(Errno::ROFS);
                ensure!(mode & !wanted == 0, cannot_change(path, mode, wanted, &refusal));
            }
            None if self.owner_and_mode(path).is_none() => {
                let created = self.create_directory(path, wanted);
                created.map_err(|error| anyhow!(cannot_create(path, wanted, &error)))?;
            }
            _ => self.own.push((resolve(path), wanted)),
        }
        Ok(())
    }

    /// Fails where making the directory would. It counts as made either way, so that one fault does
    /// not look like many.
    pub fn create_directory(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        let outcome = if path.is_symlink() { Err(Errno::EXIST.into()) } else { self.create(path) };
        self.own.push((resolve(path), mode));
        outcome
    }

    /// Fails unless `path` would be a directory that can be entered, or could be made one.
    pub(crate) fn ensure_directory(&mut self, path: &Path) -> io::Result<()> {
        match self.planned_mode(path) {
            Some(_) => Ok(()),
            None if path.is_dir() => Ok(access(path, Access::EXEC_OK)?),
            None if path.exists() => Err(Errno::EXIST.into()),
            None => self.create_directory(path, PRIVATE_MODE),
        }
    }

    /// The owner and the mode that the directory would have by now, if it would exist.
    pub fn owner_and_mode(&self, directory: &Path) -> Option<(u32, u32)> {
        let planned = self.planned_mode(directory).map(|mode| (geteuid().as_raw(), mode));
        planned.or_else(|| fs::metadata(directory).ok().map(|it| (it.uid(), it.mode() & 0o777)))
    }

    fn planned_mode(&self, directory: &Path) -> Option<u32> {
        let directory = resolve(directory);
        self.own.iter().rfind(|(own, _)| *own == directory).map(|(_, mode)| *mode)
    }

    /// Fails unless a new file could be given the name `path`.
    pub fn create(&self, path: &Path) -> io::Result<()> {
        if self.planned_mode(path).is_some() {
            return Err(Errno::ISDIR.into());
        }
        let parent = path.parent().unwrap_or(path);
        if self.planned_mode(parent).is_none() {
            if !parent.metadata()?.is_dir() {
                return Err(Errno::NOTDIR.into());
            }
            access(parent, Access::WRITE_OK | Access::EXEC_OK)?;
        }
        Ok(())
    }

    /// Fails unless the file at `path` could be opened for writing, or else be created.
    pub fn open_for_writing(&self, path: &Path) -> io::Result<()> {
        match fs::metadata(path) {
            Ok(found) if found.is_dir() => Err(Errno::ISDIR.into()),
            Ok(_) => Ok(access(path, Access::WRITE_OK)?),
            Err(error) if error.kind() == ErrorKind::NotFound => self.create(path),
            Err(error) => Err(error),
        }
    }

    /// Fails if the disk on which `path` is or would be has no room for its contents.
    pub fn check_space(&self, path: &Path) -> io::Result<()> {
        let Some(disk) = path.ancestors().find_map(|known| statvfs(known).ok()) else {
            return Ok(());
        };
        let free = if geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
        // Some file systems count no blocks at all.
        if disk.f_blocks > 0 && free == 0 { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }
}
