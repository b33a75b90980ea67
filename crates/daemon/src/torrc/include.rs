//! `%include`: puts the entries of other files in place of the line that names them.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::report::typing_hint;
use super::{Entry, Origin, Report, encoding, expand_home, syntax};

/// tor's limit.
const MAX_DEPTH: usize = 31;
/// Files that each include the next one twice would otherwise take exponential time.
const MAX_FILES: usize = 10_000;

/// The entries of `bytes`, which were read from `file`, and of all that it includes.
pub(super) fn expand(file: &Path, bytes: &[u8], report: &mut Report) -> Vec<Entry> {
    let mut expansion = Expansion { entries: Vec::new(), open: Vec::new(), files: 0, report };
    expansion.add(file, bytes);
    expansion.entries
}

struct Expansion<'a> {
    entries: Vec<Entry>,
    /// The chain of files being read, with links resolved.
    open: Vec<PathBuf>,
    files: usize,
    report: &'a mut Report,
}

impl Expansion<'_> {
    fn add(&mut self, file: &Path, bytes: &[u8]) {
        let text = match encoding::normalise(bytes) {
            Ok(text) => text,
            Err(cause) => {
                return self.report.error(&Origin::File(file.into()), format!("the file {cause}"));
            }
        };
        self.open.push(resolved(file));
        for entry in syntax::parse(file, &text, self.report) {
            if !entry.key.eq_ignore_ascii_case("%include") {
                self.entries.push(entry);
            } else if self.files <= MAX_FILES
                && let Err(cause) = self.include(&entry.value)
            {
                let hint = typing_hint(&String::from_utf8_lossy(&entry.value));
                let hint = hint.map(|hint| format!(". The path {hint}")).unwrap_or_default();
                self.report.error(&entry.origin, format!("%include: {cause}{hint}"));
            }
        }
        self.open.pop();
    }

    fn include(&mut self, pattern: &[u8]) -> Result<(), String> {
        if self.open.len() > MAX_DEPTH {
            return Err(format!("includes nest more than {MAX_DEPTH} deep; flatten them"));
        }
        for path in matches(&expand_home(Path::new(OsStr::from_bytes(pattern))))? {
            for file in files_at(&path).map_err(|error| unreadable(&path, &error))? {
                if self.open.contains(&resolved(&file)) {
                    return Err(format!("{file:?} ends up including itself; break the loop"));
                }
                self.files += 1;
                if self.files > MAX_FILES {
                    return Err(format!("over {MAX_FILES} files are included; merge some"));
                }
                let bytes = encoding::read_file(&file).map_err(|e| unreadable(&file, &e))?;
                self.add(&file, &bytes);
            }
        }
        Ok(())
    }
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
    if text.starts_with(syntax::CURLY_QUOTES) {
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
}
