//! The settings in force once each source has been laid over the one before.

use std::collections::{BTreeSet, HashSet};

use super::{Entry, Kind, Origin, Report, names, quote, syntax};
use crate::Severity;

/// A known option and its value, which is never empty.
#[derive(Clone, Debug)]
pub struct Setting {
    pub name: &'static str,
    pub kind: Kind,
    pub value: Vec<u8>,
    pub origin: Origin,
    /// Never saved to the torrc: a launcher gives it again at each start.
    pub transient: bool,
}

impl Setting {
    /// Parses the value as text. A failure goes to the report.
    pub fn parse<T>(
        &self,
        report: &mut Report,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let text = str::from_utf8(&self.value);
        let text = text.map_err(|_| "the value is not UTF-8; save the file as UTF-8".to_owned());
        text.and_then(parse).map_err(|cause| report.refuse(self, cause)).ok()
    }

    /// The name under which settings replace one another.
    pub fn slot(&self) -> &'static str {
        self.kind.slot(self.name)
    }
}

/// Settings in the order written. Each is handed out once.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    settings: Vec<Setting>,
    /// What the defaults file alone says.
    inherited: Vec<Setting>,
    cleared: HashSet<&'static str>,
}

impl Settings {
    /// Applies one source. Its first line for a list replaces the list so far, unless it has `+`.
    pub fn overlay(&mut self, entries: Vec<Entry>, report: &mut Report) {
        let mut seen = HashSet::new();
        for Entry { key, value, origin } in entries {
            let bare_key = key.strip_prefix(['+', '/']).unwrap_or(&key);
            let Some((name, kind)) = resolve(bare_key, &origin, report) else { continue };
            // A launcher's password is for one run. As in tor, it is added to those of the torrc.
            let is_session_password = name == "HashedControlPassword"
                && origin == Origin::CommandLine
                && !value.is_empty();
            let name = if is_session_password { "__HashedControlSessionPassword" } else { name };
            let transient = bare_key.starts_with("__")
                || is_session_password
                || (origin == Origin::CommandLine && key.starts_with('+'));
            let setting = Setting { name, kind, value, origin, transient };
            let slot = setting.slot();
            let is_list = matches!(kind, Kind::List | Kind::Service | Kind::Obsolete);

            if key.starts_with('/') {
                self.remove(slot);
                self.cleared.insert(slot);
            } else if setting.value.is_empty() {
                if kind == Kind::Service {
                    // Skipping an empty HiddenServiceDir would give its ports to the service above.
                    report.refuse(&setting, "there is no value; add one, or remove the line");
                } else if is_list {
                    report.warn(&setting, "there is no value; skipping the line");
                } else {
                    report.warn(&setting, "there is no value; using the default");
                    self.remove(slot);
                }
            } else {
                let first = seen.insert(slot);
                if !is_list && !first {
                    report.warn(&setting, "given more than once; the last value is used");
                }
                if !is_list || (first && !key.starts_with('+')) {
                    self.remove(slot);
                }
                // Saved without their directory, a service's lines would join the service above.
                let mut heads = self.settings.iter().filter(|line| line.name == "HiddenServiceDir");
                let follows = kind == Kind::Service && name != "HiddenServiceDir";
                let transient =
                    transient || (follows && heads.next_back().is_some_and(|head| head.transient));
                self.settings.push(Setting { transient, ..setting });
            }
        }
    }

    /// Notes that all settings so far are from the defaults file.
    pub fn mark_inherited(&mut self) {
        self.inherited = self.settings.clone();
    }

    /// Makes it as if no source had mentioned `slot`.
    pub fn forget(&mut self, slot: &str) {
        self.remove(slot);
        self.cleared.remove(slot);
    }

    /// The lines of `slot`, which stay where they are.
    pub fn lines(&self, slot: &str) -> impl Iterator<Item = &Setting> {
        self.settings.iter().filter(move |setting| setting.slot() == slot)
    }

    /// The lines of a torrc that, with the same defaults file, gives these settings.
    pub fn to_torrc(&self) -> Vec<String> {
        let mentioned = self.settings.iter().chain(&self.inherited).map(Setting::slot);
        let slots: BTreeSet<_> = mentioned.chain(self.cleared.iter().copied()).collect();
        let mut torrc = Vec::new();
        for slot in slots {
            let written = |settings: &[Setting]| -> Vec<String> {
                let kept = settings.iter().filter(|s| s.slot() == slot && !s.transient);
                kept.map(|setting| syntax::write(setting.name, &setting.value)).collect()
            };
            let lines = written(&self.settings);
            if lines.is_empty() && self.lines(slot).next().is_none() {
                torrc.push(format!("/{slot}"));
            } else if lines != written(&self.inherited) {
                torrc.extend(lines);
            }
        }
        torrc
    }

    fn remove(&mut self, slot: &str) {
        self.settings.retain(|setting| setting.slot() != slot);
    }

    /// Every line of a list. `HiddenServiceDir` gives the options of the services too.
    pub fn take_all(&mut self, name: &str) -> Vec<Setting> {
        debug_assert_eq!(names::find(name).map(|(name, _)| name), Some(name));
        self.settings.extract_if(.., |setting| setting.slot() == name).collect()
    }

    pub fn take_one(&mut self, name: &str) -> Option<Setting> {
        self.take_all(name).pop()
    }

    /// Takes and parses an option that has one value.
    pub fn parse<T>(
        &mut self,
        name: &str,
        report: &mut Report,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        self.take_one(name)?.parse(report, parse)
    }

    /// Whether any source had `/name`.
    pub fn was_cleared(&self, name: &str) -> bool {
        self.cleared.contains(name)
    }

    pub fn into_rest(self) -> Vec<Setting> {
        self.settings
    }
}

fn resolve(key: &str, origin: &Origin, report: &mut Report) -> Option<(&'static str, Kind)> {
    if let Some(option) = names::find(key) {
        return Some(option);
    }
    let option = names::find_abbreviated(key);
    match option {
        Some((name, _)) => report.note(
            Severity::Warn,
            format!("In {origin}: reading {} as {name}; write the name in full.", quote(key)),
        ),
        None => report.error(origin, names::Unknown(key)),
    }
    option
}
