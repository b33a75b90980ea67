//! Finds and reads the three sources of options: the defaults file, the torrc and the command line.
//!
//! Each overrides the one before, as tor's manual page describes.

use std::fmt;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::report::{Report, Severity};
use crate::setting::{Entry, Origin};
use crate::settings::Settings;
use crate::value::expand_home;
use crate::{include, text};

const SYSTEM_TORRC: &str = "/etc/tor/torrc";
const SYSTEM_DEFAULTS: &str = "/etc/tor/torrc-defaults";

/// Where the options come from. A file that is `None` is looked for where tor looks.
#[derive(Default)]
pub struct Sources {
    /// The defaults file.
    pub defaults: Option<PathBuf>,
    /// The torrc. `-` is standard input.
    pub torrc: Option<PathBuf>,
    /// Whether a torrc that is named may be missing.
    pub ignore_missing_torrc: bool,
    /// The options on the command line.
    pub command_line: Vec<Entry>,
    /// What standard input held, once it has been read.
    pub piped: OnceLock<Vec<u8>>,
    /// The same for defaults that are not in a regular file, and so can be read only once.
    pub piped_defaults: OnceLock<Vec<u8>>,
    /// This is decided at the first reading. A pipe that takes the file's place later is refused,
    /// since waiting for its writer would hang the running daemon.
    pub is_torrc_a_pipe: OnceLock<bool>,
    /// The same for the defaults file.
    pub are_defaults_a_pipe: OnceLock<bool>,
}

/// What came through a pipe is left out, since it may hold a password.
impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Sources");
        shown.field("defaults", &self.defaults).field("torrc", &self.torrc).finish_non_exhaustive()
    }
}

impl Sources {
    /// Reads as much as can be read, so that the report lists every mistake at once.
    pub fn read(&self, report: &mut Report) -> Settings {
        let mut settings = Settings::default();
        settings.overlay(read_defaults(self, report), report);
        settings.mark_inherited();
        settings.overlay(read_torrc(self, report), report);
        settings.overlay(self.command_line.clone(), report);
        settings
    }

    /// The `running` settings with `text` in place of the torrc and of all changes since, as a
    /// controller's LOADCONF asks. Unlike in tor the defaults file still counts, since it may hold
    /// protections that the controller knows nothing of.
    pub fn with_torrc(&self, text: &str, running: &Settings, report: &mut Report) -> Settings {
        let mut settings = running.of_defaults_file();
        settings.overlay(include::expand(Path::new("<LOADCONF>"), text.as_bytes(), report), report);
        settings.overlay(self.command_line.clone(), report);
        settings
    }

    /// Where the defaults file is looked for.
    pub fn defaults_path(&self) -> PathBuf {
        expand_home(self.defaults.as_deref().unwrap_or(Path::new(SYSTEM_DEFAULTS)))
    }

    /// Whether the torrc is a named pipe, as from a shell's `<(...)`, which can be read only once.
    pub fn is_named_pipe(&self) -> bool {
        *self.is_torrc_a_pipe.get_or_init(|| {
            let found = self.torrc_path().and_then(|path| path.metadata().ok());
            found.is_some_and(|found| found.file_type().is_fifo())
        })
    }

    /// Where the torrc is looked for. `None` is standard input.
    pub fn torrc_path(&self) -> Option<PathBuf> {
        Some(match &self.torrc {
            Some(path) if path == Path::new("-") => return None,
            Some(path) => expand_home(path),
            None => [PathBuf::from(SYSTEM_TORRC), expand_home(Path::new("~/.torrc"))]
                .into_iter()
                .find(|path| path.is_file())
                .unwrap_or_else(|| SYSTEM_TORRC.into()),
        })
    }
}

fn read_defaults(sources: &Sources, report: &mut Report) -> Vec<Entry> {
    let path = sources.defaults_path();
    let kept = &sources.piped_defaults;
    let is_pipe = || path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
    if kept.get().is_none() && *sources.are_defaults_a_pipe.get_or_init(is_pipe) {
        match text::read_pipe(&path) {
            Ok(bytes) => drop(kept.set(bytes)),
            Err(error) => {
                report_unreadable(&path, &error, report);
                return Vec::new();
            }
        }
    }
    if let Some(bytes) = kept.get() {
        return include::expand(&path, bytes, report);
    }
    read_if_present(&path, text::read_file(&path), report).unwrap_or_else(|| {
        if sources.defaults.is_some() {
            report.note(Severity::Warn, format!("The defaults file {path:?} does not exist."));
        }
        Vec::new()
    })
}

fn read_torrc(sources: &Sources, report: &mut Report) -> Vec<Entry> {
    let Some(path) = sources.torrc_path() else { return read_standard_input(sources, report) };
    let read = if sources.is_named_pipe() { text::read_pipe } else { text::read_file };
    read_if_present(&path, read(&path), report).unwrap_or_else(|| {
        if sources.torrc.is_none() || sources.ignore_missing_torrc {
            let text =
                format!("Configuration file {path:?} not present, using reasonable defaults.");
            report.note(Severity::Notice, text);
        } else {
            report.note(Severity::Warn, format!("Unable to open configuration file {path:?}."));
            let fix = "correct the path, or add --ignore-missing-torrc";
            report.error(&Origin::CommandLine, format!("{path:?} does not exist; {fix}"));
        }
        Vec::new()
    })
}

/// A file that exists but cannot be read is an error even where a missing one is not: running
/// without it would drop whatever protection it asks for.
fn read_if_present(
    path: &Path,
    contents: io::Result<Vec<u8>>,
    report: &mut Report,
) -> Option<Vec<Entry>> {
    match contents {
        Ok(bytes) => {
            report.note(Severity::Notice, format!("Read configuration file {path:?}."));
            Some(include::expand(path, &bytes, report))
        }
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            None
        }
        Err(error) => {
            report_unreadable(path, &error, report);
            Some(Vec::new())
        }
    }
}

fn read_standard_input(sources: &Sources, report: &mut Report) -> Vec<Entry> {
    let name = Path::new("<stdin>");
    match text::read_all(io::stdin().lock()) {
        Ok(bytes) => include::expand(name, sources.piped.get_or_init(|| bytes), report),
        Err(error) => {
            report_unreadable(name, &error, report);
            Vec::new()
        }
    }
}

fn report_unreadable(file: &Path, error: &io::Error, report: &mut Report) {
    report.error(&Origin::File(file.into()), format!("cannot be read: {error}"));
}
