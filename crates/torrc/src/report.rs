//! What reading a configuration has to tell the user, and where each thing was found.

use std::fmt::Display;
use std::path::PathBuf;

use crate::setting::{Origin, Setting};

/// What word processors and web pages put in place of `"` and `'`.
pub(crate) const CURLY_QUOTES: [char; 7] = ['“', '”', '„', '‘', '’', '«', '»'];
const MAX_QUOTED_CHARS: usize = 80;
/// A file with more mistakes is not a torrc, and the rest would bury the first.
const MAX_ERRORS: usize = 100;

/// tor's levels of log messages, from the least to the most urgent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// For developers.
    Debug,
    /// Details of normal operation.
    Info,
    /// What an operator would want to know.
    Notice,
    /// Something is wrong, but the daemon goes on.
    Warn,
    /// The daemon cannot go on.
    Err,
}

impl Severity {
    /// Every level, from the least urgent.
    pub const ALL: [Self; 5] = [Self::Debug, Self::Info, Self::Notice, Self::Warn, Self::Err];

    /// The level's name in a `Log` line, and in the log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Debug => "debug",
            Self::Info => "info",
            Self::Notice => "notice",
            Self::Warn => "warn",
            Self::Err => "err",
        }
    }
}

/// The mistakes and remarks that were found. They are collected rather than logged, because only the
/// configuration says where the log goes.
#[derive(Clone, Debug, Default)]
pub struct Report {
    errors: Vec<(Origin, String)>,
    unlisted_errors: usize,
    notes: Vec<(Severity, String)>,
    tors_words: Option<String>,
    includes: Vec<PathBuf>,
}

impl Report {
    /// A sentence for each mistake, ordered by file and line.
    pub fn errors(&self) -> Vec<String> {
        let mut errors: Vec<_> = self.errors.iter().collect();
        errors.sort_by_key(|(origin, _)| origin);
        let mut sentences = Vec::new();
        for (origin, cause) in errors {
            sentences.push(with_full_stop(format!("In {origin}: {cause}")));
        }
        if self.unlisted_errors > 0 {
            sentences.push(format!("Further mistakes, not listed: {}.", self.unlisted_errors));
        }
        sentences
    }

    /// How tor would put one of the mistakes, if tools are known to look for that.
    pub fn tors_words(&self) -> Option<&str> {
        self.tors_words.as_deref()
    }

    /// tor's words, if there are any, and then all [`errors`](Self::errors).
    pub fn errors_after_tors_words(&self) -> Vec<String> {
        self.tors_words.iter().cloned().chain(self.errors()).collect()
    }

    /// The path or pattern of each `%include` line.
    pub fn includes(&self) -> &[PathBuf] {
        &self.includes
    }

    /// The messages that do not keep the daemon from starting.
    pub fn notes(&self) -> &[(Severity, String)] {
        &self.notes
    }

    pub(crate) fn error_count(&self) -> usize {
        self.errors.len() + self.unlisted_errors
    }

    pub(crate) fn error(&mut self, origin: &Origin, cause: impl Display) {
        if self.errors.len() < MAX_ERRORS {
            self.errors.push((origin.clone(), cause.to_string()));
        } else {
            self.unlisted_errors += 1;
        }
    }

    /// Gives tor's words for a mistake. Like tor's, they name only the first.
    pub(crate) fn as_tor_says(&mut self, words: impl Display) {
        self.tors_words.get_or_insert_with(|| words.to_string());
    }

    pub(crate) fn note_include(&mut self, pattern: PathBuf) {
        self.includes.push(pattern);
    }

    pub(crate) fn note(&mut self, severity: Severity, text: String) {
        self.notes.push((severity, text));
    }

    /// Parses the value of `line` as text, and records a failure as its mistake.
    pub(crate) fn parse<T>(
        &mut self,
        line: &Setting,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let text = str::from_utf8(&line.value).map_err(|_| "the value is not UTF-8".to_owned());
        let parsed = text.and_then(parse).map_err(|cause| self.refuse(line, cause)).ok();
        if parsed.is_none() && line.row.is_listener() {
            self.as_tor_says(format_args!("Invalid {} configuration.", line.name()));
        }
        parsed
    }

    pub(crate) fn refuse(&mut self, line: &Setting, cause: impl Display) {
        let hint = typing_hint(&String::from_utf8_lossy(&line.value));
        let hint = hint.map(|hint| format!(". The value {hint}")).unwrap_or_default();
        self.error(&line.origin, format!("{}: {cause}{hint}", line.name()));
    }

    pub(crate) fn warn(&mut self, line: &Setting, text: impl Display) {
        self.remark(Severity::Warn, line, text);
    }

    pub(crate) fn notice(&mut self, line: &Setting, text: impl Display) {
        self.remark(Severity::Notice, line, text);
    }

    fn remark(&mut self, severity: Severity, line: &Setting, text: impl Display) {
        self.note(severity, with_full_stop(format!("In {}: {}: {text}", line.origin, line.name())));
    }
}

/// A sentence that ends in a command's quoted path gets none, or that would be copied with the command.
fn with_full_stop(sentence: String) -> String {
    if sentence.ends_with(['?', '\'']) { sentence } else { sentence + "." }
}

/// Shows the user's text in a message: quoted, of bounded length, with invisible characters escaped.
pub fn quote(text: &str) -> String {
    let shown: String = text.chars().take(MAX_QUOTED_CHARS).collect();
    let ellipsis = if shown.len() < text.len() { "..." } else { "" };
    format!("{shown:?}{ellipsis}")
}

/// Names a mistake that is hard to see on screen, usually one made by pasting.
pub(crate) fn typing_hint(text: &str) -> Option<&'static str> {
    let is_invisible = |c: char| {
        (c.is_whitespace() && !c.is_ascii()) || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}')
    };
    if text.starts_with("{\\rtf") {
        Some("is the start of a Rich Text document; save the file as plain text")
    } else if text.contains(CURLY_QUOTES) {
        Some("has curly (smart) quotes; retype them as straight ones (\")")
    } else if text.contains('\x1b') {
        Some("has a terminal's colour codes; retype it")
    } else if text.contains(is_invisible) {
        Some("has a no-break space or an invisible character; retype it with plain spaces")
    } else if text.contains(['\u{2010}', '\u{2011}', '\u{2013}', '\u{2014}', '\u{2212}']) {
        Some("has a typographic dash; retype it with plain hyphens")
    } else if text.ends_with('\\') {
        Some("ends in a backslash, which continues a line only if no space follows it")
    } else {
        None
    }
}
