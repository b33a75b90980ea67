//! What reading a configuration has to tell the user, and where each thing was found.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use super::{CURLY_QUOTES, Setting};

const MAX_QUOTED_CHARS: usize = 80;
/// A file with more is not a torrc, and the rest would bury the first.
const MAX_ERRORS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    File(Arc<Path>),
    /// Physical lines count from 1. A continued entry has the number of its first line.
    Line(Arc<Path>, usize),
    CommandLine,
    Controller,
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => write!(f, "{}", file.display()),
            Self::Line(file, line) => write!(f, "{} line {line}", file.display()),
            Self::CommandLine => f.write_str("the command line"),
            Self::Controller => f.write_str("a controller's command"),
        }
    }
}

/// Messages are collected rather than logged, as the configuration says where the log goes.
#[derive(Clone, Debug, Default)]
pub struct Report {
    errors: Vec<(Origin, String)>,
    unlisted_errors: usize,
    notes: Vec<(Severity, String)>,
}

impl Report {
    pub fn error(&mut self, origin: &Origin, cause: impl Display) {
        if self.errors.len() < MAX_ERRORS {
            self.errors.push((origin.clone(), cause.to_string()));
        } else {
            self.unlisted_errors += 1;
        }
    }

    pub fn note(&mut self, severity: Severity, text: String) {
        self.notes.push((severity, text));
    }

    pub fn refuse(&mut self, setting: &Setting, cause: impl Display) {
        let hint = typing_hint(&String::from_utf8_lossy(&setting.value));
        let hint = hint.map(|hint| format!(". The value {hint}")).unwrap_or_default();
        self.error(&setting.origin, format!("{}: {cause}{hint}", setting.name));
    }

    pub fn warn(&mut self, setting: &Setting, text: impl Display) {
        self.remark(Severity::Warn, setting, text);
    }

    pub fn remark(&mut self, severity: Severity, setting: &Setting, text: impl Display) {
        self.note(severity, format!("In {}: {}: {text}.", setting.origin, setting.name));
    }

    /// Ordered by file and line.
    pub fn errors(&self) -> Vec<String> {
        let mut errors: Vec<_> = self.errors.iter().collect();
        errors.sort_by_key(|(origin, _)| origin);
        let sentence = |(origin, cause): &(Origin, String)| {
            format!("In {origin}: {cause}{}", if cause.ends_with('?') { "" } else { "." })
        };
        let more = self.unlisted_errors;
        let more = (more > 0).then(|| format!("Further mistakes, not listed: {more}."));
        errors.into_iter().map(sentence).chain(more).collect()
    }

    pub fn notes(&self) -> &[(Severity, String)] {
        &self.notes
    }
}

/// Shows the user's text in a message: quoted, of bounded length, invisible characters escaped.
pub fn quote(text: &str) -> String {
    let shown: String = text.chars().take(MAX_QUOTED_CHARS).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}

/// Names a mistake that is hard to see on screen, usually one made by pasting.
pub fn typing_hint(text: &str) -> Option<&'static str> {
    let invisible = |c: char| {
        (c.is_whitespace() && !c.is_ascii()) || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}')
    };
    if text.contains(CURLY_QUOTES) {
        Some("has curly (smart) quotes; retype them as straight ones (\")")
    } else if text.contains('\x1b') {
        Some("has a terminal's colour codes; retype it")
    } else if text.contains(invisible) {
        Some("has a no-break space or an invisible character; retype it with plain spaces")
    } else if text.contains(['\u{2010}', '\u{2011}', '\u{2013}', '\u{2014}', '\u{2212}']) {
        Some("has a typographic dash; retype it with plain hyphens")
    } else if text.ends_with('\\') {
        Some("ends in a backslash, which continues a line only if no space follows it")
    } else {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Debug,
    Info,
    Notice,
    Warn,
    Err,
}

impl Severity {
    pub const ALL: [Self; 5] = [Self::Debug, Self::Info, Self::Notice, Self::Warn, Self::Err];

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
