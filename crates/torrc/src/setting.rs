//! One line of a configuration: as it was written, and once its option has been looked up.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use tearless_onion::cluster::StoreUrl;

use crate::row::Row;

/// Where something was written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// A file as a whole.
    File(Arc<Path>),
    /// A line of a file, counted from 1. A continued entry has the number of its first line.
    Line(Arc<Path>, usize),
    /// The command line.
    CommandLine,
    /// A command on the control port.
    Controller,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => write!(f, "{}", file.display()),
            Self::Line(file, line) => write!(f, "{} line {line}", file.display()),
            Self::CommandLine => f.write_str("the command line"),
            Self::Controller => f.write_str("a controller's command"),
        }
    }
}

/// A key and its value as they were written. The key need not be an option.
#[derive(Clone, PartialEq)]
pub struct Entry {
    /// The key, with its `+` or `/` if it has one.
    pub key: String,
    /// The value, without its quotes. It is not text, because a path may hold any bytes.
    pub value: Vec<u8>,
    /// Where it was written.
    pub origin: Origin,
}

impl Entry {
    /// An option as if it were given on the command line.
    pub fn new(key: &str, value: impl AsRef<OsStr>) -> Self {
        let value = value.as_ref().as_bytes().to_vec();
        Self { key: key.to_owned(), value, origin: Origin::CommandLine }
    }
}

/// A known option and its value.
#[derive(Clone)]
pub struct Setting {
    pub(crate) row: &'static Row,
    /// The value, without its quotes.
    pub value: Vec<u8>,
    pub(crate) origin: Origin,
    /// It is never saved to the torrc, because a launcher gives it again at each start.
    pub(crate) is_transient: bool,
    /// Its key began with two underscores, which keeps it out of a dump too.
    pub(crate) is_hidden: bool,
}

impl Setting {
    /// The option's name, as the manual spells it.
    pub fn name(&self) -> &'static str {
        self.row.name
    }

    /// The value without a store's password. Only a saved torrc has that.
    pub(crate) fn shown_value(&self) -> Vec<u8> {
        if self.name() != "HiddenServiceCluster" {
            return self.value.clone();
        }
        self.store_url().map(|url| url.to_string().into()).unwrap_or_default()
    }

    pub(crate) fn store_url(&self) -> Option<StoreUrl> {
        let text = str::from_utf8(&self.value).ok();
        text.filter(|_| self.name() == "HiddenServiceCluster")?.parse().ok()
    }
}

/// The value is left out, since it may be a password or a bridge's secret.
impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {}", self.key, self.origin)
    }
}

/// The value is left out here too.
impl fmt::Debug for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.name(), self.origin)
    }
}
