//! Directory documents on disk. Nothing here is trusted: all of it is verified again when read.

use std::path::PathBuf;

use tearless_host::file;

/// The public network's microdescriptors take about an eighth of this.
pub(super) const MAX_BYTES: usize = 256 << 20;
/// The first line of every file. A file with another is ignored, and downloaded again.
pub(super) const HEADER: &[u8] = b"tearless-cache 1\n";

/// One file of the cache. The files have names of their own, so that tor can use the same directory
/// again.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Consensus,
    Certificates,
    Microdescriptors,
    KeyList,
}

/// The directory that holds the files.
pub(super) struct Cache(pub(super) PathBuf);

impl Cache {
    pub(super) fn path(&self, entry: Entry) -> PathBuf {
        self.0.join(match entry {
            Entry::Consensus => "tearless-consensus",
            Entry::Certificates => "tearless-certs",
            Entry::Microdescriptors => "tearless-microdescs",
            Entry::KeyList => "tearless-key-list",
        })
    }

    /// The entry's text, which is empty if there is none that can be read.
    pub(super) fn read(&self, entry: Entry) -> String {
        String::from_utf8(self.read_bytes(entry)).unwrap_or_default()
    }

    pub(super) fn read_bytes(&self, entry: Entry) -> Vec<u8> {
        let mut bytes = file::read(&self.path(entry), MAX_BYTES).unwrap_or_default();
        if !bytes.starts_with(HEADER) {
            return Vec::new();
        }
        bytes.drain(..HEADER.len());
        bytes
    }

    /// Replaces the entry. A failure costs only a download at the next start, so it is merely
    /// logged. A power cut costs no more, so bootstrapping need not wait for the disk.
    pub(super) fn write(&self, entry: Entry, documents: impl IntoIterator<Item: AsRef<[u8]>>) {
        let mut bytes = HEADER.to_vec();
        for document in documents {
            bytes.extend_from_slice(document.as_ref());
        }
        let path = self.path(entry);
        if let Err(error) = file::replace_hastily(&path, &bytes) {
            tracing::warn!("Cannot cache the directory in {path:?}: {error}.");
        }
    }
}
