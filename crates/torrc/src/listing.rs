//! What `--dump-config` and the `--list-` flags print, in the forms of tor's manual page.

use crate::row::{Kind, Row, Support};
use crate::settings::Settings;
use crate::snapshot::{self, Snapshot};
use crate::{controller, syntax, table};

/// The options that tor 0.4.9 warns of.
const DEPRECATED: [&str; 5] = [
    "HTTPProxy",
    "HTTPProxyAuthenticator",
    "ReachableDirAddresses",
    "ClientPreferIPv6DirPort",
    "ClientAutoIPv6ORPort",
];
const MODULES: [&str; 4] = ["relay: yes", "dirauth: no", "dircache: yes", "pow: yes"];

/// A list that no configuration changes.
#[derive(Clone, Copy, Debug)]
pub enum Listing {
    /// Every option that is not obsolete, whether or not it is obeyed.
    Options,
    /// The options that tor is about to drop.
    Deprecated,
    /// Which of tor's optional parts we have.
    Modules,
}

/// How much of a configuration is printed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dump {
    /// The options that differ from their defaults, and from the defaults file.
    Short,
    /// Every option that has a value.
    Full,
}

impl Listing {
    /// The list, an item to a line.
    pub fn lines(self) -> Vec<String> {
        let settable = |line: &String| {
            let (name, kind) = line.split_once(' ')?;
            (kind != "Virtual").then(|| name.to_owned())
        };
        match self {
            Self::Options => controller::names().iter().filter_map(settable).collect(),
            Self::Deprecated => DEPRECATED.map(String::from).into(),
            Self::Modules => MODULES.map(String::from).into(),
        }
    }
}

impl Snapshot {
    /// The options as lines of a torrc, in name order and in base units. Those whose names start with
    /// two underscores are left out, as they are for one run only.
    pub fn dump(&self, dump: Dump) -> Vec<String> {
        let is_shown = |row: &&Row| {
            row.name == row.slot() && row.kind != Kind::Obsolete && !row.name.starts_with("__")
        };
        let mut rows: Vec<_> = table::rows().filter(is_shown).collect();
        rows.sort_by_key(|row| row.name.to_ascii_lowercase());
        let inherited = self.settings.of_defaults_file();
        let mut dumped = Vec::new();
        for row in rows {
            let lines = self.lines_or_default(row, &self.settings);
            if dump == Dump::Full || lines != self.lines_or_default(row, &inherited) {
                let computed = self.computed_value(row.name);
                dumped
                    .extend(computed.map_or(lines, |value| vec![syntax::write(row.name, &value)]));
            }
        }
        dumped
    }

    fn lines_or_default(&self, row: &Row, settings: &Settings) -> Vec<String> {
        let shown = settings.lines(row.name).filter(|line| !line.is_hidden);
        let lines: Vec<_> = shown
            .map(|line| {
                syntax::write(line.name(), &snapshot::in_base_units(line.row, &line.shown_value()))
            })
            .collect();
        // An option without effect reads as 0, which tor might refuse.
        let has_no_default = matches!(row.support, Support::Ignored(_)) && row.default.is_none();
        if !lines.is_empty() || has_no_default {
            return lines;
        }
        let default = snapshot::default(row, self.config.options.testing_network);
        let default = default.filter(|value| !value.is_empty());
        Vec::from_iter(default.map(|value| syntax::write(row.name, &value)))
    }
}
