//! Directory documents on disk. Nothing here is trusted: all of it is verified again when read.

use std::path::PathBuf;

use tearless_host::file;

/// The public network's microdescriptors take about an eighth of this.
pub(super) const MAX_BYTES: usize = 256 << 20;
/// The first line of each file of our own. A file with another is ignored, and downloaded again.
pub(super) const HEADER: &[u8] = b"tearless-cache 1\n";
/// The consensus of version 0.1, which begins with [`HEADER`].
const OLD_CONSENSUS: &str = "tearless-consensus";

/// One file of the cache. The consensus has tor's name and format, because tools read it there. The
/// others have names of their own, so that tor can use the same directory again.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Consensus,
    Certificates,
    Microdescriptors,
    KeyList,
}

impl Entry {
    fn header(self) -> &'static [u8] {
        if matches!(self, Self::Consensus) { &[] } else { HEADER }
    }
}

/// The directory that holds the files.
pub(super) struct Cache(pub(super) PathBuf);

impl Cache {
    pub(super) fn path(&self, entry: Entry) -> PathBuf {
        self.0.join(match entry {
            Entry::Consensus => "cached-microdesc-consensus",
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
        if !bytes.starts_with(entry.header()) {
            return Vec::new();
        }
        bytes.drain(..entry.header().len());
        bytes
    }

    /// Moves a consensus of version 0.1 to its present place, unless tor has left a later one there.
    pub(super) fn convert_consensus(&self) {
        let old_path = self.0.join(OLD_CONSENSUS);
        let Ok(old) = file::read(&old_path, MAX_BYTES) else { return };
        let old = old.strip_prefix(HEADER).and_then(|text| str::from_utf8(text).ok());
        let present = self.read(Entry::Consensus);
        self.share_certificates();
        if let Some(old) = old.filter(|old| valid_after(old) > valid_after(&present))
            && file::replace_hastily(&self.path(Entry::Consensus), old.as_bytes()).is_err()
        {
            return;
        }
        let _tried_again_at_the_next_start = std::fs::remove_file(old_path);
    }

    /// Copies our certificates to tor's file of them. A tor that finds a consensus without its
    /// certificates fetches them, but then never looks at that consensus again, and waits.
    fn share_certificates(&self) {
        let ours = self.read_bytes(Entry::Certificates);
        let path = self.0.join("cached-certs");
        if !ours.is_empty()
            && file::read(&path, MAX_BYTES).ok().as_ref() != Some(&ours)
            && let Err(error) = file::replace_hastily(&path, &ours)
        {
            tracing::debug!("Cannot write {path:?}: {error}.");
        }
    }

    /// Replaces the entry. A failure costs only a download at the next start, so it is merely
    /// logged. A power cut costs no more, so bootstrapping need not wait for the disk.
    pub(super) fn write(&self, entry: Entry, documents: impl IntoIterator<Item: AsRef<[u8]>>) {
        if matches!(entry, Entry::Consensus) {
            self.share_certificates();
        }
        let mut bytes = entry.header().to_vec();
        for document in documents {
            bytes.extend_from_slice(document.as_ref());
        }
        let path = self.path(entry);
        if let Err(error) = file::replace_hastily(&path, &bytes) {
            tracing::warn!("Cannot cache the directory in {path:?}: {error}.");
        }
    }
}

/// The start of a consensus's life, in a form that sorts by time.
fn valid_after(consensus: &str) -> Option<&str> {
    consensus.lines().find_map(|line| line.strip_prefix("valid-after "))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_later_of_an_old_consensus_and_tors_is_kept_in_tors_format() {
        let of =
            |year: u32| format!("network-status-version 3\nvalid-after {year}-01-01 00:00:00\n");
        for (tors, kept) in [(None, 2030), (Some(2029), 2030), (Some(2031), 2031)] {
            let home = tempfile::tempdir().unwrap();
            let old = home.path().join(OLD_CONSENSUS);
            let present = home.path().join("cached-microdesc-consensus");
            fs::write(&old, [HEADER, of(2030).as_bytes()].concat()).unwrap();
            if let Some(year) = tors {
                fs::write(&present, of(year)).unwrap();
            }
            let cache = Cache(home.path().to_owned());
            cache.convert_consensus();
            assert_eq!(cache.read(Entry::Consensus), of(kept));
            assert_eq!(fs::read_to_string(present).unwrap(), of(kept));
            assert!(!old.exists());
        }
    }
}
