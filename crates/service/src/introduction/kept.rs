//! Keeps an introduction point across a restart, so that the descriptors which clients hold go on
//! working. Its file has its keys, and then the requests through it that earlier runs have served.
//! Those of this run are in a [`Journal`] until it ends, so that no visit causes a write to the disk.
//!
//! A point that had forgotten a request would accept a replay of it. So a file counts only if it
//! must be complete: it is the one that we made, nothing has written to it since we did, and either
//! we closed it, or the journal that it names is still there. That holds after `kill -9`. After a
//! power cut the service takes new points.
//!
//! The file is open only while it is written, so that many services need few descriptors. Whoever
//! restores a point renames its file, under a lock. A daemon that still runs with the old name can then
//! record no request, and so serves none: two never share a point.

mod journal;

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tearless_host::file::{self, Locked, birthmark};
use tearless_proto::LinkSpecifiers;
use tearless_proto::onion::{RequestId, ServiceCapabilities};
use zeroize::Zeroizing;

use journal::{Journal, Name};

const DIRECTORY: &str = "introduction_points";
const EXTENSION: &str = "point";
const FIRST_LINE: &[u8] = b"tearless-introduction-point 1\n";
/// In place of a journal's name, once the file is on disk for good.
const CLOSED: Name = *b"closed                              ";
/// A journal's name, the time, the count of requests, and the CRC-32 of the time and the rest of the file. One
/// write replaces them.
const STATE_LEN: usize = 36 + 8 + 4 + 4;
/// How far the file system's time of a write may be from ours.
const SAME_WRITE: Duration = Duration::from_secs(1);
const REQUEST_LEN: usize = 16;
/// Above the most requests that a point can serve.
const MAX_FILE_LEN: u64 = 32 << 20;

/// All that a point is, besides its circuit.
#[derive(Clone, PartialEq)]
pub(crate) struct Terms {
    /// The seed of its authentication key, and then its encryption key.
    pub(crate) secrets: Zeroizing<[[u8; 32]; 2]>,
    pub(crate) relay: LinkSpecifiers,
    pub(crate) onion_key: [u8; 32],
    pub(crate) offer: ServiceCapabilities,
    /// A digest of the clients who were told of it, and of the limit that it keeps to.
    pub(crate) purpose: [u8; 32],
    pub(crate) max_requests: u32,
    pub(crate) created: SystemTime,
    pub(crate) expires: SystemTime,
}

/// The file of one point.
pub(crate) struct Kept {
    path: PathBuf,
    journal: Journal,
    len: u64,
    requests: u32,
    checksum: crc32fast::Hasher,
}

/// Where a service keeps such files. It is made if need be.
pub(crate) fn directory(service_directory: &Path) -> Option<PathBuf> {
    let directory = service_directory.join(DIRECTORY);
    let made = DirBuilder::new().mode(0o700).create(&directory);
    (made.is_ok() || directory.is_dir()).then_some(directory)
}

fn options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(file::PRIVATE);
    options
}

fn new_path(directory: &Path) -> PathBuf {
    directory.join(format!("{:016x}.{EXTENSION}", rand::random::<u64>()))
}

/// Opens the file at `path`, which keeps that name for as long as it is open.
fn open_locked(path: &Path) -> io::Result<Locked> {
    let file = Locked::take(file::open(path, &options())?)?;
    // Another daemon may have taken it between those two steps.
    path.symlink_metadata()?;
    Ok(file)
}

/// The points in `directory` that can be trusted, oldest first. The other files are deleted.
pub(crate) fn restore(directory: &Path) -> Vec<(Terms, Vec<RequestId>, Kept)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    // Listed first, or a file could be met again under its new name.
    let paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    let open = |path: PathBuf| {
        let opened = Kept::open(&path);
        if opened.is_none() {
            let _tried_again_at_the_next_start = fs::remove_file(&path);
        }
        opened
    };
    let mut points: Vec<_> = paths
        .into_iter()
        .filter(|path| path.extension() == Some(EXTENSION.as_ref()))
        .filter_map(open)
        .collect();
    points.sort_by_key(|point| point.0.created);
    points
}

impl Kept {
    pub(crate) fn create(directory: &Path, terms: &Terms) -> io::Result<Self> {
        let path = new_path(directory);
        let file = options().create_new(true).open(&path)?;
        let len = (FIRST_LINE.len() + STATE_LEN) as u64;
        let checksum = Default::default();
        let mut kept = Self { path, journal: Journal::new(), len, requests: 0, checksum };
        let write = || {
            let file = Locked::take(file)?;
            file.write_all_at(FIRST_LINE, 0)?;
            kept.append(&file, &terms.encode(birthmark(&file.metadata()?)), 0)?;
            kept.write_state(&file, kept.journal.name())
        };
        write().inspect_err(|_| drop(kept.delete()))?;
        Ok(kept)
    }

    fn open(path: &Path) -> Option<(Terms, Vec<RequestId>, Self)> {
        let file = open_locked(path).ok()?;
        // Under a second name, another daemon could go on using it.
        let is_plausible = |it: &Metadata| it.len() <= MAX_FILE_LEN && it.nlink() == 1;
        let metadata = file.metadata().ok().filter(is_plausible)?;
        let mut bytes = Zeroizing::new(Vec::with_capacity(metadata.len() as usize + 1));
        (&*file).take(MAX_FILE_LEN).read_to_end(&mut bytes).ok()?;

        let mut rest = bytes.strip_prefix(FIRST_LINE)?;
        let (journal, written_at): (Name, _) = (take(&mut rest)?, take(&mut rest)?);
        let requests = u32::from_be_bytes(take(&mut rest)?);
        let expected = take(&mut rest)?;
        // A backup may have been copied over it. No program can set this time back.
        let changed =
            Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
        (changed.abs_diff(Duration::from_millis(u64::from_be_bytes(written_at))) <= SAME_WRITE)
            .then_some(())?;
        let start = bytes.len() - rest.len();
        let terms = Terms::take(&mut rest, birthmark(&metadata))?;
        // A request beyond the count was never served.
        let served = rest.as_chunks::<REQUEST_LEN>().0.get(..requests as usize)?;
        let len = bytes.len() - rest.len() + served.as_flattened().len();
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&bytes[start..len]);
        (seal(&checksum, written_at) == expected).then_some(())?;
        let later = if journal == CLOSED { Vec::new() } else { Journal::take_over(&journal)? };

        let old_path = path;
        let path = new_path(path.parent()?);
        let mut kept = Self { path, journal: Journal::new(), len: len as u64, requests, checksum };
        fs::rename(old_path, &kept.path).ok()?;
        let mut mark_in_use = || {
            kept.append_requests(&file, &later)?;
            kept.write_state(&file, kept.journal.name())?;
            // Otherwise a power cut could leave it looking closed, without its later requests.
            if journal == CLOSED { file.sync_data() } else { Ok(()) }
        };
        mark_in_use().inspect_err(|_| drop(kept.delete())).ok()?;
        Some((terms, served.iter().copied().map(RequestId).chain(later).collect(), kept))
    }

    /// After an error the next run may not learn of the request.
    pub(crate) fn record(&mut self, request: RequestId) -> io::Result<()> {
        let _still_ours = open_locked(&self.path)?;
        self.journal.record(request)
    }

    fn append_requests(&mut self, file: &File, requests: &[RequestId]) -> io::Result<()> {
        let bytes: Vec<_> = requests.iter().flat_map(|request| request.0).collect();
        self.append(file, &bytes, requests.len() as u32)
    }

    /// What is appended counts once the state has been written.
    fn append(&mut self, file: &File, bytes: &[u8], requests: u32) -> io::Result<()> {
        file.write_all_at(bytes, self.len)?;
        self.checksum.update(bytes);
        self.len += bytes.len() as u64;
        self.requests += requests;
        Ok(())
    }

    fn write_state(&self, file: &File, journal: Name) -> io::Result<()> {
        let now = milliseconds(SystemTime::now());
        let state = [&journal[..], &now, &self.requests.to_be_bytes(), &seal(&self.checksum, now)];
        file.write_all_at(&state.concat(), FIRST_LINE.len() as u64)
    }

    /// Leaves the file fit to outlast a reboot. Waits for the disk.
    pub(crate) fn close(mut self) -> io::Result<()> {
        let file = open_locked(&self.path)?;
        let requests = self.journal.requests().to_vec();
        self.append_requests(&file, &requests)?;
        file.sync_data()?;
        self.write_state(&file, CLOSED)
    }

    /// Fails if another daemon has taken the point.
    pub(crate) fn delete(&self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

fn seal(checksum: &crc32fast::Hasher, time: [u8; 8]) -> [u8; 4] {
    let mut checksum = checksum.clone();
    checksum.update(&time);
    checksum.finalize().to_be_bytes()
}

fn milliseconds(time: SystemTime) -> [u8; 8] {
    (time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64).to_be_bytes()
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

impl Terms {
    fn encode(&self, birthmark: [u8; 16]) -> Zeroizing<Vec<u8>> {
        let ServiceCapabilities { sendme_increment, cgo, post_quantum } = self.offer;
        let times = [self.created, self.expires].map(milliseconds);
        Zeroizing::new(
            [
                &birthmark[..],
                self.secrets.as_flattened(),
                &self.onion_key,
                &[sendme_increment.unwrap_or(0), cgo.into(), post_quantum.into()],
                &self.purpose,
                &self.max_requests.to_be_bytes(),
                times.as_flattened(),
                self.relay.as_bytes(),
            ]
            .concat(),
        )
    }

    fn take(bytes: &mut &[u8], birthmark: [u8; 16]) -> Option<Self> {
        take(bytes).filter(|mark| *mark == birthmark)?;
        let secrets = Zeroizing::new([take(bytes)?, take(bytes)?]);
        let onion_key = take(bytes)?;
        let [increment, cgo, post_quantum] = take(bytes)?;
        let sendme_increment = (increment != 0).then_some(increment);
        let offer = ServiceCapabilities {
            sendme_increment,
            cgo: cgo != 0,
            post_quantum: post_quantum != 0,
        };
        let purpose = take(bytes)?;
        let max_requests = u32::from_be_bytes(take(bytes)?);
        let mut time =
            || UNIX_EPOCH.checked_add(Duration::from_millis(u64::from_be_bytes(take(bytes)?)));
        let created = time()?;
        let expires = time()?;
        let relay = LinkSpecifiers::parse(bytes).ok()?;
        bytes.split_off(..relay.as_bytes().len())?;
        Some(Self { secrets, relay, onion_key, offer, purpose, max_requests, created, expires })
    }
}

#[cfg(test)]
pub(crate) mod fuzz;
#[cfg(test)]
pub(crate) mod tests;
