//! Directory documents on disk. Nothing here is trusted: all of it is verified again when read.

use std::fs;
use std::path::PathBuf;

use crate::file;

/// The first line of every file. A file with another is ignored, and downloaded again.
const HEADER: &str = "tearless-cache 1\n";

/// The files have their own names, so that tor can use the same directory again.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Consensus,
    Certificates,
    Microdescriptors,
}

pub(super) struct Cache(pub(super) PathBuf);

impl Cache {
    fn path(&self, entry: Entry) -> PathBuf {
        self.0.join(match entry {
            Entry::Consensus => "tearless-consensus",
            Entry::Certificates => "tearless-certs",
            Entry::Microdescriptors => "tearless-microdescs",
        })
    }

    /// The entry's text, which is empty if there is none that can be read.
    pub(super) fn read(&self, entry: Entry) -> String {
        let mut text = fs::read_to_string(self.path(entry)).unwrap_or_default();
        text.drain(..if text.starts_with(HEADER) { HEADER.len() } else { text.len() });
        text
    }

    /// A failure costs only a download at the next start, so it is logged and no more.
    pub(super) fn write<'a>(&self, entry: Entry, documents: impl IntoIterator<Item = &'a str>) {
        let text: String = [HEADER].into_iter().chain(documents).collect();
        let path = self.path(entry);
        if let Err(error) = file::replace(&path, text.as_bytes(), file::PRIVATE) {
            tracing::warn!("Cannot cache the directory in {path:?}: {error}.");
        }
    }
}
