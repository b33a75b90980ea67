//! The requests that an introduction point has served in this run, in a file that never reaches a
//! disk.
//!
//! A write to a disk leaves its time in the file's inode, where no program can erase it, and that
//! would be the time of a visit. Shared memory outlasts `kill -9`, and goes with the power.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tearless_host::file;
use tearless_proto::onion::RequestId;

use super::{MAX_FILE_LEN, REQUEST_LEN};

const SHARED_MEMORY: &str = "/dev/shm";
const FILE: &str = "requests";

/// Random hexadecimal digits.
pub(super) type JournalName = [u8; 36];

/// Dropping it deletes its file.
pub(super) struct Journal {
    name: JournalName,
    /// `None` on a system without shared memory. A crash then costs the introduction point.
    directory: Option<PathBuf>,
    requests: Vec<RequestId>,
}

impl Journal {
    pub(super) fn new() -> Self {
        let name: JournalName =
            std::array::from_fn(|_| b"0123456789abcdef"[rand::random_range(0..16)]);
        // In a directory of its own, so that other users cannot see the file's size or times.
        let create = |directory: &PathBuf| {
            DirBuilder::new().mode(0o700).create(directory)?;
            let mut options = File::options();
            let created = options.write(true).create_new(true).mode(file::PRIVATE);
            created.open(directory.join(FILE)).inspect_err(|_| remove(directory))
        };
        let directory = directory_of(&name).filter(|directory| create(directory).is_ok());
        Self { name, directory, requests: Vec::new() }
    }

    pub(super) fn name(&self) -> JournalName {
        self.name
    }

    pub(super) fn requests(&self) -> &[RequestId] {
        &self.requests
    }

    /// After an error the file may lack the request.
    pub(super) fn record(&mut self, request: RequestId) -> io::Result<()> {
        self.requests.push(request);
        let Some(directory) = &self.directory else { return Ok(()) };
        // A cleaner may have deleted it, and another user put a directory in its place.
        check_is_ours(directory)?;
        file::open(&directory.join(FILE), File::options().append(true))?.write_all(&request.0)
    }

    /// The requests in a journal that an earlier run has left. The journal is deleted.
    pub(super) fn take_over(name: &JournalName) -> Option<Vec<RequestId>> {
        let directory = directory_of(name)?;
        check_is_ours(&directory).ok()?;
        let bytes = file::read(&directory.join(FILE), MAX_FILE_LEN as usize);
        remove(&directory);
        let bytes = bytes.ok()?;
        let (requests, rest) = bytes.as_chunks::<REQUEST_LEN>();
        rest.is_empty().then(|| requests.iter().copied().map(RequestId).collect())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if let Some(directory) = self.directory.as_ref().filter(|it| check_is_ours(it).is_ok()) {
            remove(directory);
        }
    }
}

pub(super) fn directory_of(name: &JournalName) -> Option<PathBuf> {
    let name = str::from_utf8(name).ok().filter(|_| name.iter().all(u8::is_ascii_hexdigit))?;
    Some(Path::new(SHARED_MEMORY).join(format!("tearless-{name}")))
}

/// Every user can see the name, and after a reboot could leave an empty journal under it.
fn check_is_ours(directory: &Path) -> io::Result<()> {
    let found = directory.symlink_metadata()?;
    let is_ours = found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0;
    if found.is_dir() && is_ours { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

fn remove(directory: &Path) {
    let _gone_at_the_next_reboot = fs::remove_dir_all(directory);
}
