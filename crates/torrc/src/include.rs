//! `%include`: puts the entries of other files in place of the line that names them.
//!
//! The rules are those of the `%include` paragraph in tor's manual page.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::report::{CURLY_QUOTES, Report, typing_hint};
use crate::setting::{Entry, Origin};
use crate::value::expand_home;
use crate::{syntax, text};

/// This is tor's limit too.
const MAX_DEPTH: usize = 31;
/// Files that each include the next one twice would otherwise take exponential time.
const MAX_FILES: usize = 10_000;

/// The entries of `bytes`, which were read from `file`, and of all that it includes. After a loop
/// or past a limit there are none, so that the refusal comes quickly and stands alone.
pub(crate) fn expand(file: &Path, bytes: &[u8], report: &mut Report) -> Vec<Entry> {
    let mut expansion =
        Expansion { entries: Vec::new(), open: Vec::new(), totals: Totals::default(), report };
    match expansion.add(file, bytes) {
        Ok(()) => expansion.entries,
        Err(Runaway { origin, cause }) => {
            report.error(&origin, cause);
            Vec::new()
        }
    }
}

struct Expansion<'a> {
    entries: Vec<Entry>,
    /// The chain of files being read, with links resolved.
    open: Vec<PathBuf>,
    totals: Totals,
    report: &'a mut Report,
}

/// What has been included so far. A file counts each time that it is included.
#[derive(Default)]
struct Totals {
    files: usize,
    bytes: usize,
    entries: usize,
}

/// Where reading was given up, and why.
struct Runaway {
    origin: Origin,
    cause: String,
}

impl Expansion<'_> {
    fn add(&mut self, file: &Path, bytes: &[u8]) -> Result<(), Runaway> {
        let entries = match syntax::parse(file, bytes, self.report) {
            Ok(entries) => entries,
            Err(cause) => {
                self.report.error(&Origin::File(file.into()), format!("the file {cause}"));
                return Ok(());
            }
        };
        self.open.push(resolved(file));
        for entry in entries {
            self.totals.entries += 1;
            if self.totals.entries > syntax::MAX_ENTRIES {
                return Err(Runaway { origin: entry.origin, cause: syntax::too_many_entries() });
            }
            if entry.key.eq_ignore_ascii_case("%include") {
                self.include(&entry)?;
            } else {
                self.entries.push(entry);
            }
        }
        self.open.pop();
        Ok(())
    }

    fn include(&mut self, line: &Entry) -> Result<(), Runaway> {
        let pattern = expand_home(Path::new(OsStr::from_bytes(&line.value)));
        let paths = matches(&pattern);
        self.report.note_include(pattern);
        for path in self.or_report(line, paths) {
            let files = files_at(&path).map_err(|error| unreadable(&path, &error));
            for file in self.or_report(line, files) {
                let bytes = text::read_file(&file);
                let cost = match &bytes {
                    Ok(bytes) => bytes.len(),
                    Err(error) if error.kind() == io::ErrorKind::FileTooLarge => usize::MAX,
                    Err(_) => 0,
                };
                let bytes = bytes.map_err(|error| unreadable(&file, &error));
                let bytes = self.or_report(line, bytes);
                self.admit(&file, cost).map_err(|cause| Runaway {
                    origin: line.origin.clone(),
                    cause: format!("%include: {cause}"),
                })?;
                self.add(&file, &bytes)?;
            }
        }
        Ok(())
    }

    fn admit(&mut self, file: &Path, bytes: usize) -> Result<(), String> {
        self.totals.files += 1;
        self.totals.bytes = self.totals.bytes.saturating_add(bytes);
        if self.open.contains(&resolved(file)) {
            Err(format!("{file:?} ends up including itself; break the loop"))
        } else if self.open.len() > MAX_DEPTH {
            Err(format!("includes nest more than {MAX_DEPTH} deep; flatten them"))
        } else if self.totals.files > MAX_FILES {
            Err(format!("over {MAX_FILES} files are included; merge some"))
        } else if self.totals.bytes > text::MAX_BYTES {
            Err(format!("over {} MB are included; check the path", text::MAX_BYTES >> 20))
        } else {
            Ok(())
        }
    }

    fn or_report<T>(&mut self, line: &Entry, found: Result<Vec<T>, String>) -> Vec<T> {
        found.unwrap_or_else(|cause| {
            let hint = typing_hint(&String::from_utf8_lossy(&line.value));
            let hint = hint.map(|hint| format!(". The path {hint}")).unwrap_or_default();
            self.report.error(&line.origin, format!("%include: {cause}{hint}"));
            Vec::new()
        })
    }
}

/// The files that `%include pattern` would read now, without those that they include in turn.
pub fn included_files(pattern: &Path) -> Vec<PathBuf> {
    matches(pattern).unwrap_or_default().iter().flat_map(|path| files_at(path)).flatten().collect()
}

fn resolved(file: &Path) -> PathBuf {
    file.canonicalize().unwrap_or_else(|_| file.to_owned())
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    let base = if path.is_relative() { ", which starts from the working directory" } else { "" };
    format!("cannot read {path:?}: {error}; check the path{base}")
}

/// Expands `*` and `?`, tor's only wildcards. A pattern may match nothing; a plain path must exist.
fn matches(pattern: &Path) -> Result<Vec<PathBuf>, String> {
    let Some(text) = pattern.to_str().filter(|text| text.contains(['*', '?'])) else {
        return Ok(vec![pattern.to_owned()]);
    };
    if text.starts_with(CURLY_QUOTES) {
        return Err("the pattern can match nothing".into());
    }
    let mut translated = String::new();
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            // To the glob crate `**` would mean any depth.
            '*' if chars.peek() == Some(&'*') => {}
            '*' | '?' => translated.push(c),
            _ => {
                let escaped = chars.next_if(|next| c == '\\' && matches!(next, '*' | '?'));
                translated += &glob::Pattern::escape(&escaped.unwrap_or(c).to_string());
            }
        }
    }
    let mut paths = glob::glob(&translated)
        .map_err(|error| error.to_string())?
        .map(|found| found.map_err(|error| unreadable(error.path(), error.error())))
        .collect::<Result<Vec<_>, _>>()?;
    // A name with a leading dot matches only where the pattern spells out the dot. The glob crate's
    // own option for this would hide such names from `.*` as well.
    let dotted = |name: &OsStr| name.as_bytes().starts_with(b".");
    paths.retain(|path| {
        let mut names = path.iter().rev().zip(pattern.iter().rev());
        names.all(|(name, wanted)| !dotted(name) || dotted(wanted))
    });
    paths.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

/// A file itself, or a directory's files in name order, without dot files and subdirectories.
fn files_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        // What cannot be examined stays in the list, so that reading it reports why.
        let is_file = fs::metadata(entry.path()).map_or(true, |found| found.is_file());
        if is_file && !entry.file_name().as_bytes().starts_with(b".") {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes the files, and returns the keys and errors that including `pattern` gives.
    fn include(pattern: &str, files: &[(impl AsRef<str>, impl AsRef<str>)]) -> (String, String) {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().to_str().unwrap();
        for (name, text) in files {
            let path = dir.path().join(name.as_ref());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.as_ref().replace('@', root)).unwrap();
        }
        let mut report = Report::default();
        let text = format!("<\n%include {root}/{pattern}\n>");
        let entries = expand(Path::new("torrc"), text.as_bytes(), &mut report);
        (entries.into_iter().map(|entry| entry.key).collect(), report.errors().join("\n"))
    }

    const TREE: [(&str, &str); 6] = [
        ("d/2.conf", "B"),
        ("d/10.conf", "A"),
        ("d/.0.conf", "Hidden"),
        ("d/[x]*.txt", "C"),
        ("d/sub/1.conf", "D"),
        ("e", "%include @/d/2.conf\n%include @/d/2.conf"),
    ];

    #[test]
    fn files_directories_and_patterns_are_read_in_place_and_in_name_order() {
        for (pattern, keys) in [
            ("d", "<ABC>"),
            ("d/*.conf", "<AB>"),
            ("d//*.conf", "<AB>"),
            ("./d/../d/*.conf", "<AB>"),
            ("d/?.conf", "<B>"),
            ("d/.*.conf", "<Hidden>"),
            ("d/**", "<ABCD>"),
            ("d/s*/", "<D>"),
            (r"d/[x]\*.txt", "<C>"),
            ("d/*.none", "<>"),
            ("e", "<BB>"),
        ] {
            assert_eq!(include(pattern, &TREE), (keys.into(), String::new()), "{pattern}");
        }
    }

    #[test]
    fn a_missing_file_is_reported_at_the_line_that_includes_it() {
        assert!(include("absent", &TREE).1.starts_with("In torrc line 2: %include: cannot read"));
    }

    #[test]
    fn a_loop_is_reported_where_it_closes() {
        let (_, errors) = include("a", &[("a", "%include @/b"), ("b", "\n%include @/./a")]);
        assert!(errors.contains("/b line 2") && errors.contains("itself"), "{errors}");
    }

    #[test]
    fn depth_and_breadth_are_bounded() {
        let chain = |length: usize, copies: usize| {
            let link = |n: usize| format!("%include @/{}\n", n + 1).repeat(copies);
            let mut files: Vec<_> = (1..length).map(|n| (n.to_string(), link(n))).collect();
            files.push((length.to_string(), "End".into()));
            include("1", &files)
        };
        assert_eq!(chain(31, 1), ("<End>".into(), String::new()));
        assert!(chain(32, 1).1.contains("31 deep"));
        assert!(chain(30, 2).1.contains("10000 files"));
    }

    #[test]
    fn a_runaway_gets_one_refusal_and_no_entries() {
        let each_includes_all: Vec<_> =
            (0..20).map(|n| (format!("d/{n}"), "%include @/d".into())).collect();
        let repeated =
            |text: String| vec![("d".to_owned(), "%include @/e\n".repeat(99)), ("e".into(), text)];
        for (files, cause) in [
            (each_includes_all, "itself"),
            (repeated("#".repeat(1 << 20)), "over 4 MB"),
            (repeated("A\n".repeat(1000)), "over 20000 options"),
        ] {
            let (keys, errors) = include("d", &files);
            assert!(keys.is_empty() && errors.contains(cause), "{errors}");
            assert_eq!(errors.lines().count(), 1, "{errors}");
        }
    }
}
