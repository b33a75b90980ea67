//! Microdescriptors, which the consensus authenticates by their digests, and the file that caches
//! them (<https://spec.torproject.org/dir-spec/client-operation.html#downloading-router-desc>).
//!
//! The public network's take over 30 MB, of which a new consensus changes very little. So new ones
//! are appended, single ones are read by their place, and the file is written anew only when a
//! third of it is of no more use. As in all the cache, whatever is read is verified again.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use aws_lc_rs::digest::SHA256;
use tearless_host::file;
use tor_netdir::{MdReceiver, PartialNetDir};
use tor_netdoc::doc::microdesc::{MdDigest, MicrodescAndHash};

use super::cache::{HEADER, MAX_BYTES};

const FIRST_KEYWORD: &str = "onion-key";

pub(super) fn digest_of(document: &[u8]) -> MdDigest {
    let mut hash = MdDigest::default();
    hash.copy_from_slice(aws_lc_rs::digest::digest(&SHA256, document).as_ref());
    hash
}

/// Cuts a run of microdescriptors apart, without the cost of parsing them.
pub(super) fn split(text: &str) -> impl Iterator<Item = (MdDigest, &str)> {
    let starts_a_line = |at: &usize| *at > 0 && text.as_bytes()[at - 1] == b'\n';
    let starts = text.match_indices(FIRST_KEYWORD).map(|found| found.0).filter(starts_a_line);
    starts.chain([text.len()]).scan(0, |start, end| {
        let document = &text[std::mem::replace(start, end)..end];
        Some((digest_of(document.as_bytes()), document))
    })
}

/// Gives `netdir` one microdescriptor, and returns whether it wanted that.
pub(super) fn add_one(netdir: &mut PartialNetDir, text: &str) -> bool {
    MicrodescAndHash::parse(text).is_ok_and(|parsed| netdir.add_microdesc(parsed))
}

/// Adds those in `text` that `netdir` lacks, and returns them.
pub(super) fn add<'a>(netdir: &mut PartialNetDir, text: &'a str) -> Vec<(MdDigest, &'a str)> {
    let mut missing: HashSet<MdDigest> = netdir.missing_microdescs().copied().collect();
    split(text).filter(|(hash, text)| missing.remove(hash) && add_one(netdir, text)).collect()
}

/// Where a microdescriptor is in the file.
#[derive(Clone, Copy)]
struct Place {
    offset: u64,
    length: usize,
}

/// The cached microdescriptors. Only their places in the file are kept in memory.
pub(super) struct MicrodescriptorFile {
    path: PathBuf,
    places: HashMap<MdDigest, Place>,
    /// The length of the file, if it is fit to be appended to.
    length: Option<u64>,
    /// The microdescriptors that could not be written. A relay must go on serving them.
    unwritten: HashMap<MdDigest, String>,
}

impl MicrodescriptorFile {
    /// Finds what is in the file at `path`, which may be missing or damaged.
    pub(super) fn open(path: PathBuf) -> Self {
        let mut store =
            Self { path, places: HashMap::new(), length: None, unwritten: HashMap::new() };
        if let Err(error) = store.scan() {
            tracing::debug!("No microdescriptors are cached: {error}.");
        }
        store
    }

    fn scan(&mut self) -> io::Result<()> {
        let file = file::open(&self.path, File::options().read(true))?;
        let mut reader = BufReader::with_capacity(1 << 16, file.take(MAX_BYTES as u64));
        let mut header = [0; HEADER.len()];
        reader.read_exact(&mut header)?;
        if header != HEADER {
            return Err(io::Error::other("the file is of another version"));
        }
        let mut offset = HEADER.len() as u64;
        let mut document = Vec::new();
        let mut line = Vec::new();
        loop {
            line.clear();
            let has_ended = reader.read_until(b'\n', &mut line)? == 0;
            if (has_ended || line.starts_with(FIRST_KEYWORD.as_bytes())) && !document.is_empty() {
                // A write was cut short. Whatever came next would not begin a line.
                if !document.ends_with(b"\n") {
                    return Ok(());
                }
                if document.starts_with(FIRST_KEYWORD.as_bytes()) {
                    let place = Place { offset, length: document.len() };
                    self.places.insert(digest_of(&document), place);
                }
                offset += document.len() as u64;
                document.clear();
            }
            if has_ended {
                self.length = Some(offset);
                return Ok(());
            }
            document.extend_from_slice(&line);
        }
    }

    /// The texts of those among `wanted` that it has.
    pub(super) fn texts(
        &self,
        wanted: impl IntoIterator<Item = MdDigest>,
    ) -> impl Iterator<Item = (MdDigest, String)> {
        let file = file::open(&self.path, File::options().read(true)).ok();
        let read = move |digest: &MdDigest| {
            let place = self.places.get(digest)?;
            let mut bytes = vec![0; place.length];
            file.as_ref()?.read_exact_at(&mut bytes, place.offset).ok()?;
            String::from_utf8(bytes).ok().filter(|text| digest_of(text.as_bytes()) == *digest)
        };
        wanted.into_iter().filter_map(move |digest| {
            Some((digest, self.unwritten.get(&digest).cloned().or_else(|| read(&digest))?))
        })
    }

    /// Stores `documents`, which the consensus has vouched for.
    pub(super) fn add(&mut self, documents: &[(MdDigest, &str)]) {
        if documents.is_empty() {
            return;
        }
        self.unwritten.extend(documents.iter().map(|&(digest, text)| (digest, text.to_owned())));
        if self.append().is_err() {
            self.rewrite(|_| true);
        }
    }

    /// Frees the space of those that are not `wanted`, if that is worth a new file. Until then they
    /// stay, for a relay that leaves the consensus often comes back.
    pub(super) fn prune(&mut self, wanted: impl Fn(&MdDigest) -> bool) {
        self.unwritten.retain(|digest, _| wanted(digest));
        let useful = self.places.iter().filter(|(digest, _)| wanted(digest));
        let useful: u64 = useful.map(|(_, place)| place.length as u64).sum();
        if self.length.is_some_and(|length| 2 * (length - HEADER.len() as u64) > 3 * useful) {
            self.rewrite(wanted);
        }
    }

    fn append(&mut self) -> io::Result<()> {
        // Something else may have been put at the path. A link is replaced, and never followed.
        let found = fs::symlink_metadata(&self.path)?;
        let expected = self.length.take().filter(|&length| length == found.len());
        let start = expected.filter(|_| found.is_file()).ok_or(io::ErrorKind::InvalidData)?;
        let mut bytes = Vec::new();
        let places = lay_out(start, &mut bytes, &self.unwritten);
        file::open(&self.path, File::options().append(true))?.write_all(&bytes)?;
        self.places.extend(places);
        self.length = Some(start + bytes.len() as u64);
        self.unwritten = HashMap::new();
        Ok(())
    }

    /// A failure costs only a download at the next start, so it is logged and no more.
    fn rewrite(&mut self, wanted: impl Fn(&MdDigest) -> bool) {
        let written = self.places.keys().filter(|digest| !self.unwritten.contains_key(*digest));
        let kept = written.chain(self.unwritten.keys()).copied().filter(wanted);
        let mut bytes = HEADER.to_vec();
        let places = lay_out(0, &mut bytes, self.texts(kept));
        match file::replace_hastily(&self.path, &bytes) {
            Ok(()) => {
                self.places = places;
                self.length = Some(bytes.len() as u64);
                self.unwritten = HashMap::new();
            }
            Err(error) => {
                tracing::warn!("Cannot cache the directory in {:?}: {error}.", self.path);
            }
        }
    }
}

/// Adds `documents` to `bytes`, which will be at `start` in the file, and returns their places.
fn lay_out(
    start: u64,
    bytes: &mut Vec<u8>,
    documents: impl IntoIterator<Item = (impl Borrow<MdDigest>, impl AsRef<str>)>,
) -> HashMap<MdDigest, Place> {
    let mut places = HashMap::new();
    for (digest, text) in documents {
        let text = text.as_ref();
        let place = Place { offset: start + bytes.len() as u64, length: text.len() };
        places.insert(*digest.borrow(), place);
        bytes.extend_from_slice(text.as_bytes());
    }
    places
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::os::unix::fs::MetadataExt;

    use tempfile::TempDir;

    use super::*;

    fn text(number: u32) -> String {
        format!("onion-key\nntor-onion-key {number:04}\n")
    }

    fn digest(number: u32) -> MdDigest {
        digest_of(text(number).as_bytes())
    }

    fn add(store: &mut MicrodescriptorFile, numbers: Range<u32>) {
        let texts: Vec<_> = numbers.map(|number| (digest(number), text(number))).collect();
        store.add(&Vec::from_iter(texts.iter().map(|(digest, text)| (*digest, text.as_str()))));
    }

    fn held(store: &MicrodescriptorFile) -> Vec<u32> {
        let has = |&number: &u32| store.texts([digest(number)]).any(|it| it.1 == text(number));
        (0..200).filter(has).collect()
    }

    /// A file as the first release wrote it.
    fn released_file(home: &TempDir, numbers: Range<u32>) -> PathBuf {
        let path = home.path().join("tearless-microdescs");
        let documents: String = numbers.map(text).collect();
        fs::write(&path, format!("tearless-cache 1\n{documents}")).unwrap();
        path
    }

    #[test]
    fn a_refresh_appends_and_the_file_is_rewritten_only_when_a_third_is_useless() {
        let home = TempDir::new().unwrap();
        let path = released_file(&home, 0..100);
        // Held open, so that its number cannot go to a new file.
        let original = File::open(&path).unwrap();
        let mut store = MicrodescriptorFile::open(path.clone());
        for refresh in 1..=51 {
            assert_eq!(path.metadata().unwrap().ino(), original.metadata().unwrap().ino());
            add(&mut store, 99 + refresh..100 + refresh);
            let listed: Vec<_> = (refresh..100 + refresh).map(digest).collect();
            store.prune(|digest| listed.contains(digest));
            if refresh == 50 {
                assert_eq!(held(&MicrodescriptorFile::open(path.clone())), Vec::from_iter(0..150));
            }
        }
        add(&mut store, 151..152);
        assert_eq!(held(&store), Vec::from_iter(51..152));
        assert_eq!(held(&MicrodescriptorFile::open(path)), Vec::from_iter(51..152));
    }

    #[test]
    fn a_file_cut_short_anywhere_loses_only_what_was_cut() {
        let home = TempDir::new().unwrap();
        for length in 0..HEADER.len() + 3 * text(0).len() {
            let path = released_file(&home, 0..3);
            File::options().write(true).open(&path).unwrap().set_len(length as u64).unwrap();
            add(&mut MicrodescriptorFile::open(path.clone()), 3..5);
            // The start of a keyword, left behind a document, spoils that one too.
            let spoilt = |number: &u32| {
                let end = HEADER.len() + (*number as usize + 1) * text(0).len();
                length < end || (end + 1..end + FIRST_KEYWORD.len()).contains(&length)
            };
            let expected = (0..3).filter(|number| !spoilt(number)).chain(3..5);
            assert_eq!(
                held(&MicrodescriptorFile::open(path)),
                Vec::from_iter(expected),
                "cut at {length}"
            );
        }
    }

    #[test]
    fn a_file_that_changes_meanwhile_is_neither_believed_nor_appended_to() {
        let home = TempDir::new().unwrap();
        let path = released_file(&home, 0..3);
        let mut store = MicrodescriptorFile::open(path.clone());
        let elsewhere = home.path().join("elsewhere");
        fs::rename(released_file(&home, 10..13), &elsewhere).unwrap();
        std::os::unix::fs::symlink(&elsewhere, &path).unwrap();
        assert_eq!(store.texts((0..3).map(digest)).count(), 0);
        add(&mut store, 0..2);
        assert_eq!(held(&MicrodescriptorFile::open(path)), [0, 1]);
        assert_eq!(held(&MicrodescriptorFile::open(elsewhere)), [10, 11, 12]);
    }

    #[test]
    fn what_the_disk_refuses_is_kept_and_written_later() {
        let home = TempDir::new().unwrap();
        let path = home.path().join("later/tearless-microdescs");
        let mut store = MicrodescriptorFile::open(path.clone());
        add(&mut store, 0..2);
        assert_eq!(held(&store), [0, 1]);
        fs::create_dir(home.path().join("later")).unwrap();
        add(&mut store, 2..3);
        assert_eq!(held(&MicrodescriptorFile::open(path)), [0, 1, 2]);
    }
}
