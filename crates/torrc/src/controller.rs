//! The options as a controller lists, reads, changes and saves them: GETCONF, SETCONF, RESETCONF,
//! SAVECONF, the arguments of ADD_ONION, and `GETINFO config/...`
//! (<https://spec.torproject.org/control-spec/commands.html#getconf>).

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tearless_host::file;

use crate::config::service::Service;
use crate::report::Report;
use crate::row::{Kind, Row, Scope};
use crate::setting::{Entry, Origin, Setting};
use crate::settings::Settings;
use crate::snapshot::{self, Reading, SERVICES, Snapshot};
use crate::{syntax, table, text};

const HEADER: &str =
    "# Written by Tearless for a controller. The next SAVECONF discards any edits.";
const MAX_BACKUPS: usize = 100;

/// What a key without a value asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BareKey {
    /// To SETCONF it is 0, or `auto`, for an option that can have that value.
    Zero,
    /// To RESETCONF it is the default.
    Default,
}

/// Why a command's assignments make no change.
#[derive(Debug)]
pub enum BadChange {
    /// No option has this name.
    UnknownOption(String),
    /// A service after the first has no directory.
    EmptyServiceDirectory,
}

/// A change to some options, which leaves the others as they are.
#[derive(Debug)]
pub struct Change {
    /// The slots that are forgotten before the entries are applied.
    forgotten: Vec<&'static str>,
    entries: Vec<Entry>,
}

/// Lays the entries over the settings, as one more source would.
impl From<Vec<Entry>> for Change {
    fn from(entries: Vec<Entry>) -> Self {
        Self { forgotten: Vec::new(), entries }
    }
}

impl Change {
    /// The change that SETCONF or RESETCONF asks for with these keys and values.
    pub fn new(assignments: Vec<(String, Vec<u8>)>, bare_key: BareKey) -> Result<Self, BadChange> {
        let mut change = Self::from(Vec::new());
        for (key, mut value) in assignments {
            let Some(row) = find(&key) else { return Err(BadChange::UnknownOption(key)) };
            // Skipping an empty HiddenServiceDir would give its ports to the service before.
            if row.name == "HiddenServiceDir"
                && value.is_empty()
                && change.entries.iter().any(|entry| entry.key == row.name)
            {
                return Err(BadChange::EmptyServiceDirectory);
            }
            change.forgotten.push(row.slot());
            if value.is_empty() && bare_key == BareKey::Zero && !row.is_list() {
                value = row.kind.zero().unwrap_or_default().into();
            }
            if !value.is_empty() {
                // The two underscores keep a listener out of a saved torrc.
                let key = if key.starts_with("__") { key } else { row.name.to_owned() };
                change.entries.push(Entry { key, value, origin: Origin::Controller });
            }
        }
        Ok(change)
    }

    /// Makes the change. The new values are judged when the settings are interpreted.
    pub fn apply(mut self, settings: &mut Settings, report: &mut Report) {
        // To change one service, a controller sets the lines of all as it has read them, which is
        // without their stores' passwords. Only the very same URL gets its password back.
        for line in settings.all().iter().filter(|line| line.store_url().is_some()) {
            let shown = line.shown_value();
            let is_same = |entry: &&mut Entry| entry.key == line.name() && entry.value == shown;
            self.entries.iter_mut().filter(is_same).for_each(|it| it.value.clone_from(&line.value));
        }
        self.forgotten.iter().for_each(|slot| settings.forget(slot));
        settings.overlay(self.entries, report);
    }
}

/// The lines with which GETCONF answers for `key`, or `None` if that is no option.
pub fn get(snapshot: &Snapshot, key: &str) -> Option<Vec<String>> {
    let row = find(key)?;
    if key.starts_with("__") && row.is_listener() {
        // All of a listener's lines are given under its plain name.
        return Some(vec![format!("__{}", row.name)]);
    }
    let is_group = key.eq_ignore_ascii_case(SERVICES);
    let readings = if is_group { snapshot.read_services() } else { snapshot.read(row) };
    Some(readings.iter().map(Reading::to_string).collect())
}

/// `config/names`: each option with tor's name for its type.
pub fn names() -> Vec<String> {
    let mut lines = vec![format!("{SERVICES} Virtual")];
    for row in table::rows() {
        let name = row.name;
        let type_name = match row.kind {
            _ if row.scope == Scope::Service => "Dependent",
            Kind::Flag => "Boolean",
            Kind::AutoFlag => "Boolean+Auto",
            Kind::Number => "Integer",
            Kind::Fraction => "Float",
            Kind::Interval => "TimeInterval",
            Kind::Milliseconds => "TimeMsecInterval",
            Kind::Size => "DataSize",
            Kind::Text => "String",
            Kind::Path => "Filename",
            Kind::Commas => "CommaList",
            Kind::Relays => "RouterList",
            Kind::List if row.is_listener() => {
                lines.push(format!("{name}Lines Virtual"));
                lines.push(format!("__{name} Dependent"));
                "Dependent"
            }
            Kind::List => "LineList",
            Kind::Obsolete => continue,
        };
        lines.push(format!("{name} {type_name}"));
    }
    lines.sort_by_key(|line| line.to_ascii_lowercase());
    lines
}

/// `config/defaults`: each option that has a default, with that in quotes.
pub fn defaults() -> Vec<String> {
    let line = |row: &Row| {
        let value = snapshot::default(row, false)?;
        Some(format!("{} \"{}\"", row.name, value.escape_ascii()))
    };
    table::rows().filter_map(line).collect()
}

/// The kind of value that the option `key` takes.
pub fn kind(key: &str) -> Option<Kind> {
    table::find(key).map(|row| row.kind)
}

/// A controller's line for the option `key`, or `None` if that is no option.
pub fn setting(key: &str, value: Vec<u8>) -> Option<Setting> {
    let row = table::find(key)?;
    Some(Setting { row, value, origin: Origin::Controller, is_transient: true, is_hidden: false })
}

/// The service that ADD_ONION asks for with `lines`, or its first mistake. It has no directory.
pub fn service(lines: &[Setting]) -> Result<Service, String> {
    let mut report = Report::default();
    let service = Service::from_lines(PathBuf::new(), lines, &mut report);
    report.errors().into_iter().next().map_or(Ok(service), Err)
}

/// Finds an option, also by the names that tor gives to groups of lines.
fn find(key: &str) -> Option<&'static Row> {
    if key.eq_ignore_ascii_case(SERVICES) {
        return table::find("HiddenServiceDir");
    }
    let listener = key.to_ascii_lowercase().strip_suffix("lines").and_then(table::find);
    listener.filter(|row| row.is_listener()).or_else(|| table::find(key))
}

/// Whether writing `path` anew would cut it off from files that it includes.
pub fn has_includes(path: &Path) -> bool {
    let entries = syntax::read(path, &mut Report::default()).unwrap_or_default();
    entries.iter().any(|entry| entry.key.eq_ignore_ascii_case("%include"))
}

/// Replaces the torrc at `path` with `lines`, in one step and with the same mode.
pub fn save(path: &Path, lines: &[String]) -> io::Result<()> {
    // Writing to the target of a link leaves the link in place.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let mode = match fs::metadata(&path) {
        // Renaming over a device such as /dev/null would destroy it.
        Ok(found) if !found.is_file() => return Err(io::Error::other("it is not a file")),
        Ok(found) => {
            let mode = found.permissions().mode() & 0o777;
            back_up(&path, mode)?;
            mode
        }
        Err(error) if error.kind() == ErrorKind::NotFound => file::PRIVATE,
        Err(error) => return Err(error),
    };
    file::replace(&path, format!("{HEADER}\n\n{}\n", lines.join("\n")).as_bytes(), mode)
}

/// Every file that saving the torrc at `path` may write.
pub fn saved_files(path: &Path) -> Vec<PathBuf> {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    backups(&path).chain([path.clone()]).collect()
}

fn backups(path: &Path) -> impl Iterator<Item = PathBuf> {
    (1..=MAX_BACKUPS).map(move |n| path.with_added_extension(format!("orig.{n}")))
}

/// Copies a torrc that we did not write to the first free `torrc.orig.N`, as tor does.
fn back_up(path: &Path, mode: u32) -> io::Result<()> {
    let old = text::read_file(path)?;
    if old.starts_with(HEADER.as_bytes()) {
        return Ok(());
    }
    let free = backups(path).find(|name| name.symlink_metadata().is_err());
    let free = free.ok_or_else(|| io::Error::other("there are too many .orig copies of it"))?;
    file::replace(&free, &old, mode)
}
