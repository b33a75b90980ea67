//! The spent passes of one key, on disk: a header, then 8 bytes for each. `docs/reference/files.md`
//! gives the format.
//!
//! A commit appends records and syncs, then counts them in the header and syncs again. That tells a
//! crash from damage. Whatever lies past the count was never acknowledged and is overwritten, while
//! a record that is missing or wrong within the count closes the key.

pub(crate) mod name;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::mem;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tearless_host::{descriptors, file, lock};
use tearless_pass::{Fingerprint, Key};
use tracing::warn;

use name::LogName;

const FIRST_LINE: &[u8] = b"tearless-pass-spent 1\n";
/// The header lies within one disk sector, so it is rewritten whole or not at all.
const HEADER_LEN: usize = FIRST_LINE.len() + 32;
const RECORD_LEN: usize = 8;

/// The file of one key, and the records that wait to be written to it.
pub(crate) struct SpentLog {
    pub(crate) key: Arc<Key>,
    /// Tasks queue here, so that only one at a time takes up a thread.
    pub(crate) turn: Arc<tokio::sync::Mutex<()>>,
    /// Its file's bare name, for messages.
    path: PathBuf,
    pending: Mutex<Pending>,
    /// `None` once a write has failed: what a failed sync left on disk cannot be known.
    writer: Mutex<Option<Writer>>,
    committed: AtomicU64,
}

struct Pending {
    records: Vec<[u8; RECORD_LEN]>,
    /// How many records there are, counting those that have been written.
    total: u64,
}

struct Writer {
    file: File,
    name: LogName,
    header: Header,
    _descriptor: descriptors::HeldDescriptor,
}

#[derive(Clone, Copy, Default)]
struct Header {
    issued: u64,
    records: u64,
    /// The CRC-32 of those records.
    checksum: u32,
}

impl SpentLog {
    pub(crate) fn create(directory: &Path, key: &Arc<Key>) -> io::Result<Self> {
        let path = path(directory, key);
        file::replace(&path, &Header::default().encode(key), file::PRIVATE)?;
        let file = open(&path)?;
        let name = LogName::give(path, &file, key.id())?;
        Self::load(directory, file, name, key)
    }

    /// Restores the key's count and spent passes, or says in the log why it cannot.
    pub(crate) fn open(directory: &Path, key: &Arc<Key>) -> Option<Self> {
        let opened = name::find(directory, key.id()).and_then(|path| {
            let file = open(&path)?;
            let name = LogName::verify(path, &file, key.id())?;
            Self::load(directory, file, name, key)
        });
        opened.inspect_err(|error| report("use", &path(directory, key), error)).ok()
    }

    fn load(directory: &Path, mut file: File, name: LogName, key: &Arc<Key>) -> io::Result<Self> {
        let header = restore(&mut file, key).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("it is truncated"),
            _ => error,
        })?;
        let writer =
            Writer { file, name, header, _descriptor: descriptors::HeldDescriptor::count() };
        Ok(Self {
            key: key.clone(),
            turn: Arc::default(),
            path: path(directory, key),
            pending: Pending { records: Vec::new(), total: header.records }.into(),
            writer: Some(writer).into(),
            committed: header.records.into(),
        })
    }

    /// Queues a record for the next commit, and returns its position.
    pub(crate) fn append(&self, pass: Fingerprint) -> u64 {
        let mut pending = lock(&self.pending);
        pending.records.push(pass.0.to_be_bytes());
        pending.total += 1;
        pending.total
    }

    pub(crate) fn has_committed(&self, position: u64) -> bool {
        self.committed.load(SeqCst) >= position
    }

    /// Puts the queued records and the key's count on disk, or closes the key and returns false.
    pub(crate) fn commit(&self) -> bool {
        let mut slot = lock(&self.writer);
        let Some(mut writer) = slot.take() else { return false };
        let records = mem::take(&mut lock(&self.pending).records);
        if let Err(error) = writer.write(&self.key, &records) {
            self.key.close();
            report("write", &self.path, &error);
            return false;
        }
        self.committed.store(writer.header.records, SeqCst);
        *slot = Some(writer);
        true
    }

    /// Writes the header again, in the steps with which a commit ends, so that the file's times no
    /// longer tell when a pass was issued or spent. The bytes stay the same, so a failure loses
    /// nothing, and is left for the next commit to find.
    pub(crate) fn rewrite(&self) {
        if let Some(writer) = &mut *lock(&self.writer) {
            let _nothing_is_lost =
                writer.name.change().and_then(|()| writer.write_header(&self.key));
        }
    }

    /// Sends all further writes to a device that is always full.
    #[cfg(test)]
    pub(crate) fn fill_disk(&self) {
        let full = File::options().write(true).open("/dev/full").unwrap();
        self.writer.lock().unwrap().as_mut().unwrap().file = full;
    }
}

impl Writer {
    fn write(&mut self, key: &Key, records: &[[u8; RECORD_LEN]]) -> io::Result<()> {
        let Self { file, name, header, .. } = self;
        let issued = key.issued();
        if records.is_empty() && header.issued == issued {
            return Ok(());
        }
        // Of two daemons that have the file open, only one gets past this.
        name.change()?;
        if !records.is_empty() {
            let end = HEADER_LEN as u64 + header.records * RECORD_LEN as u64;
            file.write_all_at(records.as_flattened(), end)?;
            file.sync_data()?;
            header.records += records.len() as u64;
            header.checksum = extend(header.checksum, records);
        }
        header.issued = issued;
        self.write_header(key)
    }

    fn write_header(&mut self, key: &Key) -> io::Result<()> {
        self.file.write_all_at(&self.header.encode(key), 0)?;
        // A backup that was made just now has the old header under the present name.
        self.name.change()?;
        self.file.sync_data()
    }
}

impl Header {
    fn encode(&self, key: &Key) -> Vec<u8> {
        let mut bytes = [
            FIRST_LINE,
            &key.id().0,
            &self.issued.to_be_bytes(),
            &self.records.to_be_bytes(),
            &self.checksum.to_be_bytes(),
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    fn parse(bytes: &[u8], key: &Key) -> Option<Self> {
        let (issued, rest) = bytes.get(FIRST_LINE.len() + 8..)?.split_first_chunk()?;
        let (records, rest) = rest.split_first_chunk()?;
        let header = Self {
            issued: u64::from_be_bytes(*issued),
            records: u64::from_be_bytes(*records),
            checksum: u32::from_be_bytes(*rest.first_chunk()?),
        };
        // Encoding it again checks the first line, the key and the header's own checksum.
        (header.encode(key) == bytes && header.records <= Key::MAX_SPENT as u64).then_some(header)
    }
}

/// Reads a piece at a time, so that starting takes no more memory than running.
fn restore(file: &mut File, key: &Key) -> io::Result<Header> {
    let damaged = || io::Error::other("it is damaged");
    let mut bytes = [0; HEADER_LEN];
    file.read_exact(&mut bytes)?;
    let header = Header::parse(&bytes, key).ok_or_else(damaged)?;
    let mut piece = Vec::new();
    let mut left = header.records as usize;
    let mut checksum = 0;
    while left > 0 {
        piece.resize(left.min(8192), [0; RECORD_LEN]);
        file.read_exact(piece.as_flattened_mut())?;
        for &record in &piece {
            key.restore_spent(Fingerprint(u64::from_be_bytes(record)));
        }
        left -= piece.len();
        checksum = extend(checksum, &piece);
    }
    key.restore_issued(header.issued);
    (checksum == header.checksum).then_some(header).ok_or_else(damaged)
}

fn extend(checksum: u32, records: &[[u8; RECORD_LEN]]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
    hasher.update(records.as_flattened());
    hasher.finalize()
}

fn open(path: &Path) -> io::Result<File> {
    file::open(path, File::options().read(true).write(true))
}

fn path(directory: &Path, key: &Key) -> PathBuf {
    directory.join(name::bare(key.id()))
}

fn report(action: &str, path: &Path, error: &io::Error) {
    warn!(
        "Cannot {action} the record of spent passes {path:?}: {error}. So that none is used twice, \
         that key's passes are refused, and visitors will earn new ones under a new key. Unless you \
         have just moved or restored the service, check the disk."
    );
}

/// Deletes the logs in `directory` that are not `kept`. One that cannot be deleted is harmless, and
/// is tried again the next time.
pub(crate) fn delete_all_but(directory: &Path, kept: &[Arc<SpentLog>]) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let found = entry.file_name().to_string_lossy().into_owned();
        let is_kept = kept.iter().any(|log| found.starts_with(&name::bare(log.key.id())));
        if found.starts_with(name::PREFIX) && !is_kept {
            let _ = fs::remove_file(entry.path());
        }
    }
}
