//! The lines that are in force once each source has been laid over the one before.
//!
//! A source that mentions a list replaces it, `+Option` adds to it, and `/Option` empties it, as
//! tor's manual page describes. Lines replace one another by their slot, which is the option's name,
//! except that all lines of all services share the slot `HiddenServiceDir`.

use std::collections::{BTreeSet, HashSet};

use crate::report::{Report, Severity, quote};
use crate::row::{Row, Scope};
use crate::setting::{Entry, Origin, Setting};
use crate::{syntax, table};

/// Lines with known options, in the order in which they were written.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    lines: Vec<Setting>,
    /// What the defaults file alone says.
    inherited: Vec<Setting>,
    /// The slots for which a source had `/Option`.
    cleared: HashSet<&'static str>,
    /// Those of them that the defaults file had.
    inherited_as_cleared: HashSet<&'static str>,
}

impl Settings {
    /// Applies the entries of one source.
    pub fn overlay(&mut self, entries: Vec<Entry>, report: &mut Report) {
        let mut seen = HashSet::new();
        for entry in entries {
            let clears = entry.key.starts_with('/');
            let appends = entry.key.starts_with('+');
            let Some(line) = resolve(entry, report) else { continue };
            let slot = line.row.slot();
            if clears {
                self.remove(slot);
                self.cleared.insert(slot);
            } else if line.value.is_empty() {
                self.apply_empty(&line, report);
            } else {
                let is_first = seen.insert(slot);
                if !line.row.is_list() && !is_first {
                    report.warn(&line, "given more than once; the last value is used");
                }
                if !line.row.is_list() || (is_first && !appends) {
                    self.remove(slot);
                }
                self.push(line);
            }
        }
    }

    fn apply_empty(&mut self, line: &Setting, report: &mut Report) {
        if line.row.scope == Scope::Service {
            // Skipping an empty HiddenServiceDir would give its ports to the service above.
            report.refuse(line, "there is no value; add one, or remove the line");
        } else if line.row.is_list() {
            report.warn(line, "there is no value; skipping the line");
        } else {
            // Messengers that bring no GeoIP files say so in this way.
            if !matches!(line.name(), "GeoIPFile" | "GeoIPv6File") {
                report.warn(line, "there is no value; using the default");
            }
            self.remove(line.row.slot());
        }
    }

    fn push(&mut self, mut line: Setting) {
        // Saved without their directory, a service's lines would join the service above.
        if line.row.scope == Scope::Service && line.name() != "HiddenServiceDir" {
            line.is_transient |= self.last("HiddenServiceDir").is_some_and(|it| it.is_transient);
        }
        self.lines.push(line);
    }

    fn remove(&mut self, slot: &str) {
        self.lines.retain(|line| line.row.slot() != slot);
    }

    /// Notes that all lines so far are from the defaults file.
    pub(crate) fn mark_inherited(&mut self) {
        self.inherited = self.lines.clone();
        self.inherited_as_cleared = self.cleared.clone();
    }

    /// The settings as they were after the defaults file.
    pub(crate) fn of_defaults_file(&self) -> Self {
        let cleared = self.inherited_as_cleared.clone();
        Self { lines: self.inherited.clone(), cleared, ..self.clone() }
    }

    /// Makes it as if no source had mentioned `slot`.
    pub fn forget(&mut self, slot: &str) {
        self.remove(slot);
        self.cleared.remove(slot);
    }

    pub(crate) fn all(&self) -> &[Setting] {
        &self.lines
    }

    /// The lines of `slot`.
    pub fn lines(&self, slot: &str) -> impl Iterator<Item = &Setting> {
        debug_assert_eq!(table::find(slot).map(Row::slot), Some(slot));
        self.lines.iter().filter(move |line| line.row.slot() == slot)
    }

    /// The last line of the option `name`.
    pub(crate) fn last(&self, name: &str) -> Option<&Setting> {
        debug_assert_eq!(table::find(name).map(|row| row.name), Some(name));
        self.lines.iter().rfind(|line| line.name() == name)
    }

    /// Whether any source had `/slot`.
    pub(crate) fn was_cleared(&self, slot: &str) -> bool {
        self.cleared.contains(slot)
    }

    /// The lines of a torrc that, with the same defaults file, gives these settings.
    pub fn to_torrc(&self) -> Vec<String> {
        self.write(|line| line.value.clone())
    }

    /// The same lines, with `***` for the password of each cluster's store.
    pub fn to_torrc_without_passwords(&self) -> Vec<String> {
        self.write(Setting::shown_value)
    }

    fn write(&self, value: fn(&Setting) -> Vec<u8>) -> Vec<String> {
        let mentioned = self.lines.iter().chain(&self.inherited).map(|line| line.row.slot());
        let slots: BTreeSet<_> = mentioned.chain(self.cleared.iter().copied()).collect();
        let mut torrc = Vec::new();
        for slot in slots {
            let lines = saved_lines(&self.lines, slot, value);
            if self.lines(slot).next().is_none() {
                torrc.push(format!("/{slot}"));
            } else if lines != saved_lines(&self.inherited, slot, value) {
                torrc.extend(lines);
            }
        }
        torrc
    }
}

fn saved_lines(lines: &[Setting], slot: &str, value: fn(&Setting) -> Vec<u8>) -> Vec<String> {
    let saved = lines.iter().filter(|line| line.row.slot() == slot && !line.is_transient);
    saved.map(|line| syntax::write(line.name(), &value(line))).collect()
}

/// Looks up the option that `entry` names.
fn resolve(Entry { key, value, origin }: Entry, report: &mut Report) -> Option<Setting> {
    let name = key.strip_prefix(['+', '/']).unwrap_or(&key);
    let mut row = find_in_full_or_abbreviated(name, &origin, report)?;
    let is_argument = origin == Origin::CommandLine;
    let is_hidden = name.starts_with("__");
    let mut is_transient = is_hidden || (is_argument && key.starts_with('+'));
    // A launcher's password is for one run. As in tor, it is added to those of the torrc.
    if row.name == "HashedControlPassword" && is_argument && !value.is_empty() {
        row = table::find("__HashedControlSessionPassword").expect("the option has a row");
        is_transient = true;
    }
    Some(Setting { row, value, origin, is_transient, is_hidden })
}

fn find_in_full_or_abbreviated(
    key: &str,
    origin: &Origin,
    report: &mut Report,
) -> Option<&'static Row> {
    if let Some(row) = table::find(key) {
        return Some(row);
    }
    let Some(row) = table::find_abbreviated(key) else {
        // A store's URL may have slipped into the key, with its password.
        let key = key.split_inclusive("://").next().unwrap_or(key);
        report.error(origin, table::UnknownKey(key));
        report.as_tor_says(format_args!("Unknown option '{key:.80}'.  Failing."));
        return None;
    };
    let text =
        format!("In {origin}: reading {} as {}; write the name in full.", quote(key), row.name);
    report.note(Severity::Warn, text);
    Some(row)
}
