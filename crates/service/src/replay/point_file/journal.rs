//! The requests that an introduction point has served in this run, in a file that never reaches a
//! disk.
//!
//! A write to a disk leaves its time in the file's inode, where no program can erase it, and that
//! would be the time of a visit. Shared memory outlasts `kill -9`, and goes with the power.
//!
//! A journal is a directory with two entries: the requests, 16 bytes each, and a link to the file
//! of its introduction point. A daemon that is killed leaves its journals for the next run. The
//! link lets any later run see that one is of no more use, and remove it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tearless_host::file;
use tearless_proto::onion::RequestId;

use super::{MAX_FILE_LEN, REQUEST_LEN};

const SHARED_MEMORY: &str = "/dev/shm";
const PREFIX: &str = "tearless-";
pub(super) const REQUESTS: &str = "requests";
const POINT_LINK: &str = "point";
/// An introduction point is listed for a day at most, and closed three hours later. A journal that
/// is this old belongs to none that a client could still use.
const MAX_AGE: Duration = Duration::from_secs(3 * 24 * 3600);

/// Random hexadecimal digits.
pub(super) type JournalName = [u8; 36];

/// The journal of one introduction point. Dropping it deletes its files.
pub(super) struct Journal {
    name: JournalName,
    /// `None` on a system without shared memory. A crash then costs the introduction point.
    directory: Option<PathBuf>,
    requests: Vec<RequestId>,
}

impl Journal {
    /// An empty journal for the file at `point`, which must exist.
    pub(super) fn new(point: &Path) -> Self {
        let name = std::array::from_fn(|_| b"0123456789abcdef"[rand::random_range(0..16)]);
        let directory = directory_of(&name).filter(|directory| create(directory, point).is_ok());
        Self { name, directory, requests: Vec::new() }
    }

    pub(super) fn name(&self) -> JournalName {
        self.name
    }

    pub(super) fn requests(&self) -> &[RequestId] {
        &self.requests
    }

    /// Adds `request`. After an error the file may lack it.
    pub(super) fn record(&mut self, request: RequestId) -> io::Result<()> {
        self.requests.push(request);
        let Some(directory) = &self.directory else { return Ok(()) };
        // A cleaner may have deleted it, and another user put a directory in its place.
        check_is_ours(directory)?;
        file::open(&directory.join(REQUESTS), File::options().append(true))?.write_all(&request.0)
    }

    /// The requests in a journal that an earlier run has left. The journal is deleted.
    pub(super) fn take_over(name: &JournalName) -> Option<Vec<RequestId>> {
        let directory = directory_of(name)?;
        check_is_ours(&directory).ok()?;
        let bytes = file::read(&directory.join(REQUESTS), MAX_FILE_LEN as usize);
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

/// A journal has a directory of its own, so that other users cannot see its size or its times.
fn create(directory: &Path, point: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(directory)?;
    let fill = || {
        let mut options = File::options();
        options.write(true).create_new(true).mode(file::PRIVATE).open(directory.join(REQUESTS))?;
        symlink(point.canonicalize()?, directory.join(POINT_LINK))
    };
    fill().inspect_err(|_| remove(directory))
}

/// Where the journal with this name is. A name comes from a file, so it must not be able to lead
/// anywhere else.
pub(super) fn directory_of(name: &JournalName) -> Option<PathBuf> {
    let name = str::from_utf8(name).ok().filter(|_| name.iter().all(u8::is_ascii_hexdigit))?;
    Some(Path::new(SHARED_MEMORY).join(format!("{PREFIX}{name}")))
}

/// Removes the journals that this user's daemons have left, and that no run can take over.
pub(super) fn remove_all_abandoned() {
    for entry in fs::read_dir(SHARED_MEMORY).into_iter().flatten().flatten() {
        let file_name = entry.file_name();
        let name = file_name.as_encoded_bytes().strip_prefix(PREFIX.as_bytes());
        if let Some(name) = name.and_then(|name| name.try_into().ok()) {
            remove_if_abandoned(name, SystemTime::now());
        }
    }
}

/// Removes a journal if the file of its introduction point is gone, or if it is too old to be of
/// use.
///
/// A mistake here cannot let a replay through. Without its journal an introduction point is not
/// restored, and a daemon that still uses it deletes its file.
pub(super) fn remove_if_abandoned(name: &JournalName, now: SystemTime) {
    let Some(directory) = directory_of(name).filter(|it| check_is_ours(it).is_ok()) else { return };
    let link = directory.join(POINT_LINK);
    let is_orphaned = link.is_symlink()
        && link.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let created = directory.metadata().and_then(|found| found.modified());
    if is_orphaned || created.is_ok_and(|created| created + MAX_AGE < now) {
        remove(&directory);
    }
}

/// Every user can see the name, and after a reboot could leave an empty journal under it.
fn check_is_ours(directory: &Path) -> io::Result<()> {
    let found = directory.symlink_metadata()?;
    let is_ours = found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0;
    if found.is_dir() && is_ours { Ok(()) } else { Err(ErrorKind::PermissionDenied.into()) }
}

fn remove(directory: &Path) {
    let _gone_at_the_next_reboot = fs::remove_dir_all(directory);
}
