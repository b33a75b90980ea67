//! Replies and events as they go on the wire
//! (<https://spec.torproject.org/control-spec/replies.html>).
//!
//! All text is escaped here, so nothing that a user or a peer wrote can start a line of its own.

use std::fmt;

use zeroize::Zeroize;

use crate::logging::printable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Code {
    Ok = 250,
    /// The command was carried out, but what it adds was there already, or what it removes was not.
    Unneeded = 251,
    Exhausted = 451,
    Protocol = 500,
    UnknownCommand = 510,
    Syntax = 512,
    BadArgument = 513,
    AuthenticationRequired = 514,
    BadAuthentication = 515,
    Unspecified = 550,
    Failed = 551,
    UnknownEntity = 552,
    Impossible = 553,
    InvalidDescriptor = 554,
    Unmanaged = 555,
    Event = 650,
}

#[derive(Debug)]
pub(super) struct Reply {
    code: Code,
    leading: Vec<Line>,
    last: String,
}

#[derive(Debug)]
pub(super) enum Line {
    Text(String),
    /// A heading, and the lines of data under it.
    Data(String, Vec<String>),
}

impl Reply {
    pub(super) fn new(code: Code, text: impl Into<String>) -> Self {
        Self { code, leading: Vec::new(), last: text.into() }
    }

    pub(super) fn ok() -> Self {
        Self::new(Code::Ok, "OK")
    }

    /// Puts `lines` in front of the last.
    pub(super) fn after(mut self, lines: impl IntoIterator<Item = Line>) -> Self {
        self.leading.extend(lines);
        self
    }
}

/// Bounds a reply to a command that may name one long value any number of times.
///
/// The longest value is not counted. It is no longer than what the daemon holds anyway, and there
/// would be no other way to get it.
#[derive(Default)]
pub(super) struct SizeLimit {
    total: usize,
    longest: usize,
}

impl SizeLimit {
    const MAX_BYTES: usize = 16 << 20;

    /// Counts the lines of one more value, and refuses the command if they are too much.
    pub(super) fn add(&mut self, lines: &[String]) -> Result<(), Reply> {
        let bytes = lines.iter().map(|line| size_of::<String>() + line.len()).sum();
        self.total += bytes;
        self.longest = self.longest.max(bytes);
        if self.total - self.longest > Self::MAX_BYTES {
            return Err(Reply::new(Code::Failed, "The reply would be too long"));
        }
        Ok(())
    }
}

/// tor's words for a name that it does not know.
pub(super) fn unrecognized(what: &str, name: &str) -> String {
    format!("Unrecognized {what} {}", tearless_torrc::quote(name))
}

/// A reply may hold a secret key.
impl Drop for Reply {
    fn drop(&mut self) {
        for line in &mut self.leading {
            if let Line::Text(text) = line {
                text.zeroize();
            }
        }
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code = self.code as u16;
        for line in &self.leading {
            match line {
                Line::Text(text) => write!(f, "{code}-{}\r\n", printable(text))?,
                Line::Data(heading, data) => {
                    write!(f, "{code}+{}\r\n", printable(heading))?;
                    for text in data {
                        let stuffing = if text.starts_with('.') { "." } else { "" };
                        write!(f, "{stuffing}{}\r\n", printable(text))?;
                    }
                    f.write_str(".\r\n")?;
                }
            }
        }
        write!(f, "{code} {}\r\n", printable(&self.last))
    }
}
