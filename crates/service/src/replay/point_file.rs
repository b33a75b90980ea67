//! Keeps an introduction point across a restart, so that the descriptors which clients hold go on
//! working. `docs/reference/files.md` gives the format.
//!
//! The file has the introduction point's keys, and then the requests through it that earlier runs
//! have served. Those of this run are in a [`Journal`] until the run ends, so that no visit causes
//! a write to the disk.
//!
//! An introduction point that had forgotten a request would accept a replay of it. So a file counts
//! only if it must be complete: it is the one that we made, nothing has written to it since we did,
//! and either we closed it, or the journal that it names is still there. That holds after `kill
//! -9`. After a power cut the service takes new introduction points.
//!
//! The file is open only while it is written, so that many services need few file descriptors.
//! Whoever restores an introduction point renames its file, under a lock. A daemon that still runs
//! with the old name can then record no request, and so serves none: two daemons never share a
//! point.

mod journal;

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tearless_host::file::{self, Locked, birthmark};
use tearless_proto::LinkSpecifiers;
use tearless_proto::onion::{RequestId, ServiceCapabilities};
use zeroize::Zeroizing;

use journal::{Journal, JournalName};

pub(crate) const DIRECTORY: &str = "introduction_points";
const EXTENSION: &str = "point";
const FIRST_LINE: &[u8] = b"tearless-introduction-point 1\n";
/// Stands in place of a journal's name once every request is in the file itself.
const CLOSED: JournalName = *b"closed                              ";
/// The length of an encoded [`State`].
const STATE_LEN: usize = 36 + 8 + 4 + 4;
/// Where the part of the file that only grows begins.
const BODY_START: usize = FIRST_LINE.len() + STATE_LEN;
/// How far the file system's time of a write may be from ours.
const SAME_WRITE: Duration = Duration::from_secs(1);
const REQUEST_LEN: usize = 16;
/// This is above the length of a file with the most requests that an introduction point can serve.
const MAX_FILE_LEN: u64 = 32 << 20;

/// The seed of an introduction point's Ed25519 authentication key, `KS_hs_ipt_sid`.
#[derive(Clone)]
#[cfg_attr(test, derive(PartialEq))]
pub(crate) struct AuthKeySeed(pub(crate) Zeroizing<[u8; 32]>);

/// The X25519 key to which an introduction point's requests are encrypted, `KS_hss_ntor`.
#[derive(Clone)]
#[cfg_attr(test, derive(PartialEq))]
pub(crate) struct EncryptionSecret(pub(crate) Zeroizing<[u8; 32]>);

/// Everything that defines an introduction point, apart from its circuit.
#[derive(Clone)]
#[cfg_attr(test, derive(PartialEq))]
pub(crate) struct IntroPointParams {
    pub(crate) auth_seed: AuthKeySeed,
    pub(crate) encryption_secret: EncryptionSecret,
    pub(crate) relay: LinkSpecifiers,
    /// The relay's ntor key.
    pub(crate) onion_key: [u8; 32],
    /// What the descriptors that list it offer.
    pub(crate) offer: ServiceCapabilities,
    /// A digest of the clients who were told of it, and of the rate limit that it keeps to.
    pub(crate) purpose: [u8; 32],
    /// It is replaced once it has served this many requests.
    pub(crate) max_requests: u32,
    pub(crate) created: SystemTime,
    pub(crate) expires: SystemTime,
}

/// The file of one introduction point.
pub(crate) struct PointFile {
    path: PathBuf,
    journal: Journal,
    len: u64,
    /// How many requests are in the file itself.
    requests: u32,
    /// This has been fed the whole body.
    checksum: crc32fast::Hasher,
}

/// An introduction point that an earlier run has left.
pub(crate) struct Restored {
    pub(crate) params: IntroPointParams,
    pub(crate) served: Vec<RequestId>,
    pub(crate) file: PointFile,
}

/// The part of the file that changes. One write replaces all of it.
struct State {
    journal: JournalName,
    /// The time of that write, in milliseconds since 1970.
    written_at: u64,
    requests: u32,
    /// The CRC-32 of the body and then `written_at`.
    checksum: u32,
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

/// The introduction points in `directory` that can be trusted, oldest first. The other files are
/// deleted.
pub(crate) fn restore(directory: &Path) -> Vec<Restored> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    // The names are collected first, or a file could be met again under its new name.
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension() == Some(EXTENSION.as_ref()));
    let mut points = Vec::new();
    for path in paths {
        match PointFile::open(&path) {
            Some(restored) => points.push(restored),
            None => discard(&path),
        }
    }
    // This looks at the journals of all services, so once is enough for a process with many.
    static SWEEP: Once = Once::new();
    SWEEP.call_once(journal::remove_all_abandoned);
    points.sort_by_key(|point| point.params.created);
    points
}

/// Deletes a file that cannot be trusted, and its journal. A copy names the journal of its
/// original, which stays.
fn discard(path: &Path) {
    let bytes = Zeroizing::new(file::read(path, MAX_FILE_LEN as usize).unwrap_or_default());
    let _tried_again_at_the_next_start = fs::remove_file(path);
    if let Some(state) = bytes.strip_prefix(FIRST_LINE).and_then(|mut rest| State::take(&mut rest))
    {
        journal::remove_if_abandoned(&state.journal, SystemTime::now());
    }
}

impl PointFile {
    pub(crate) fn create(directory: &Path, params: &IntroPointParams) -> io::Result<Self> {
        let path = new_path(directory);
        let file = options().create_new(true).open(&path)?;
        let mut point = Self {
            journal: Journal::new(&path),
            path,
            len: BODY_START as u64,
            requests: 0,
            checksum: crc32fast::Hasher::new(),
        };
        let write = || {
            let file = Locked::take(file)?;
            file.write_all_at(FIRST_LINE, 0)?;
            point.append(&file, &params.encode(birthmark(&file.metadata()?)), 0)?;
            point.write_state(&file, point.journal.name())
        };
        write().inspect_err(|_| drop(point.delete()))?;
        Ok(point)
    }

    /// Takes over the file at `path`, if it is certain to be complete.
    fn open(path: &Path) -> Option<Restored> {
        let file = open_locked(path).ok()?;
        let metadata = file.metadata().ok()?;
        // Under a second name, another daemon could go on using it.
        if metadata.len() > MAX_FILE_LEN || metadata.nlink() != 1 {
            return None;
        }
        let mut bytes = Zeroizing::new(Vec::with_capacity(metadata.len() as usize + 1));
        (&*file).take(MAX_FILE_LEN).read_to_end(&mut bytes).ok()?;

        let mut rest = bytes.strip_prefix(FIRST_LINE)?;
        let state = State::take(&mut rest)?;
        if !state.is_last_write(&metadata) {
            return None;
        }
        let params = IntroPointParams::take(&mut rest, birthmark(&metadata))?;
        // A request beyond the count is from a write that did not finish.
        let (stored, _) = rest.as_chunks::<REQUEST_LEN>();
        let stored = stored.get(..state.requests as usize)?;
        let len = bytes.len() - rest.len() + stored.as_flattened().len();
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&bytes[BODY_START..len]);
        if seal(&checksum, state.written_at) != state.checksum {
            return None;
        }
        let was_closed = state.journal == CLOSED;
        let journalled = if was_closed { Vec::new() } else { Journal::take_over(&state.journal)? };

        let renamed = new_path(path.parent()?);
        fs::rename(path, &renamed).ok()?;
        let mut point = Self {
            journal: Journal::new(&renamed),
            path: renamed,
            len: len as u64,
            requests: state.requests,
            checksum,
        };
        let mut mark_in_use = || {
            point.append_requests(&file, &journalled)?;
            point.write_state(&file, point.journal.name())?;
            // Otherwise a power cut could leave it looking closed, without its later requests.
            if was_closed { file.sync_data() } else { Ok(()) }
        };
        mark_in_use().inspect_err(|_| drop(point.delete())).ok()?;
        let served = stored.iter().copied().map(RequestId).chain(journalled).collect();
        Some(Restored { params, served, file: point })
    }

    /// Stores a request that is about to be served. After an error the next run may not learn of
    /// it.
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

    fn write_state(&self, file: &File, journal: JournalName) -> io::Result<()> {
        let written_at = milliseconds(SystemTime::now());
        let checksum = seal(&self.checksum, written_at);
        let state = State { journal, written_at, requests: self.requests, checksum };
        file.write_all_at(&state.encode(), FIRST_LINE.len() as u64)
    }

    /// Leaves the file fit to outlast a reboot. Waits for the disk.
    pub(crate) fn close(mut self) -> io::Result<()> {
        let file = open_locked(&self.path)?;
        let requests = self.journal.requests().to_vec();
        self.append_requests(&file, &requests)?;
        file.sync_data()?;
        self.write_state(&file, CLOSED)
    }

    /// Deletes the file. That fails if another daemon has taken the introduction point over.
    pub(crate) fn delete(&self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

impl State {
    fn encode(&self) -> Vec<u8> {
        [
            &self.journal[..],
            &self.written_at.to_be_bytes(),
            &self.requests.to_be_bytes(),
            &self.checksum.to_be_bytes(),
        ]
        .concat()
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self {
            journal: take(bytes)?,
            written_at: u64::from_be_bytes(take(bytes)?),
            requests: u32::from_be_bytes(take(bytes)?),
            checksum: u32::from_be_bytes(take(bytes)?),
        })
    }

    /// Whether nothing has changed the file since this was written. A backup that is copied over it
    /// changes its ctime, which no program can set back.
    fn is_last_write(&self, metadata: &Metadata) -> bool {
        let Ok(seconds) = metadata.ctime().try_into() else { return false };
        let changed = Duration::new(seconds, metadata.ctime_nsec() as u32);
        changed.abs_diff(Duration::from_millis(self.written_at)) <= SAME_WRITE
    }
}

impl IntroPointParams {
    fn encode(&self, birthmark: [u8; 16]) -> Zeroizing<Vec<u8>> {
        let ServiceCapabilities { sendme_increment, cgo, post_quantum } = self.offer;
        Zeroizing::new(
            [
                &birthmark[..],
                &self.auth_seed.0[..],
                &self.encryption_secret.0[..],
                &self.onion_key,
                &[sendme_increment.unwrap_or(0), cgo.into(), post_quantum.into()],
                &self.purpose,
                &self.max_requests.to_be_bytes(),
                &milliseconds(self.created).to_be_bytes(),
                &milliseconds(self.expires).to_be_bytes(),
                self.relay.as_bytes(),
            ]
            .concat(),
        )
    }

    /// Fails if they were written to a file with another `birthmark`, of which this is a copy.
    fn take(bytes: &mut &[u8], birthmark: [u8; 16]) -> Option<Self> {
        if take::<16>(bytes)? != birthmark {
            return None;
        }
        let auth_seed = AuthKeySeed(Zeroizing::new(take(bytes)?));
        let encryption_secret = EncryptionSecret(Zeroizing::new(take(bytes)?));
        let onion_key = take(bytes)?;
        let [increment, cgo, post_quantum] = take(bytes)?;
        let offer = ServiceCapabilities {
            sendme_increment: (increment != 0).then_some(increment),
            cgo: cgo != 0,
            post_quantum: post_quantum != 0,
        };
        let purpose = take(bytes)?;
        let max_requests = u32::from_be_bytes(take(bytes)?);
        let created = take_time(bytes)?;
        let expires = take_time(bytes)?;
        let relay = LinkSpecifiers::parse(bytes).ok()?;
        bytes.split_off(..relay.as_bytes().len())?;
        Some(Self {
            auth_seed,
            encryption_secret,
            relay,
            onion_key,
            offer,
            purpose,
            max_requests,
            created,
            expires,
        })
    }
}

/// The checksum of a body and the time at which it was written.
fn seal(body: &crc32fast::Hasher, written_at: u64) -> u32 {
    let mut checksum = body.clone();
    checksum.update(&written_at.to_be_bytes());
    checksum.finalize()
}

fn milliseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_time(bytes: &mut &[u8]) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(u64::from_be_bytes(take(bytes)?)))
}

#[cfg(test)]
pub(crate) mod fuzz;
#[cfg(test)]
pub(crate) mod tests;
