//! A configuration together with the lines that gave it, and what may differ in the next one.
//!
//! Two snapshots are compared as a controller reads them: with defaults filled in, times in seconds
//! and sizes in bytes. Writing the same value in another way is therefore no change.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use crate::config::Config;
use crate::report::{Report, Severity};
use crate::row::{Kind, Row, Scope};
use crate::setting::Setting;
use crate::settings::Settings;
use crate::{directories, syntax, table, value};

/// To a controller, this name stands for all the lines of all services.
pub(crate) const SERVICES: &str = "HiddenServiceOptions";

/// A configuration, and the lines from which it was made.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// What the lines mean.
    pub config: Arc<Config>,
    /// The lines.
    pub settings: Settings,
}

/// An option as a controller reads it. It displays as `Key=value`, or as `Key` if it is unset.
#[derive(PartialEq)]
pub(crate) struct Reading {
    name: &'static str,
    value: Option<Vec<u8>>,
}

impl Snapshot {
    /// Interprets `settings`. Returns `None` if the report then holds any error.
    pub fn new(settings: Settings, report: &mut Report) -> Option<Self> {
        Some(Self { config: Config::interpret(&settings, report)?.into(), settings })
    }

    /// The lines of a CONF_CHANGED event for the step from `earlier` to this.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for row in self.changed_rows(earlier) {
            changes.extend(self.read(row));
        }
        if self.read_services() != earlier.read_services() {
            changes.extend(self.read_services());
        }
        changes.iter().map(Reading::to_string).collect()
    }

    /// Reports each change from this to `next` that needs a restart.
    pub fn check_transition(&self, next: &Self, report: &mut Report) {
        let has_relay = self.config.relay.is_some() || next.config.relay.is_some();
        for row in next.changed_rows(self) {
            if !row.needs_restart || (row.scope == Scope::Relay && !has_relay) {
                continue;
            }
            // An option with no line before or after only follows another, which is reported.
            if let Some(line) =
                next.settings.lines(row.name).chain(self.settings.lines(row.name)).next()
            {
                let name = row.name;
                report.as_tor_says(format_args!(
                    "While Tor is running, changing {name} is not allowed."
                ));
                report.refuse(
                    line,
                    "this cannot change while the daemon runs; undo that, or restart",
                );
            }
        }
    }

    /// Keeps each service that is private here private in `next`. Revoking its last key must not let
    /// everyone in, even if its directory could not be marked as private.
    pub fn keep_private(&self, next: &mut Self, report: &mut Report) {
        for service in &mut Arc::make_mut(&mut next.config).services {
            let before = self.config.services.iter().find(|old| old.directory == service.directory);
            let was_private = before.is_some_and(|old| old.authorized_clients.is_some());
            if was_private && service.authorized_clients.is_none() {
                service.authorized_clients = Some(Vec::new());
                let text = format!(
                    "{:?} has no client key left, so nobody can connect. A restart would open it to \
                     everyone; to prevent that, put an empty file in its authorized_clients.",
                    service.directory
                );
                report.note(Severity::Warn, text);
            }
        }
    }

    /// Takes out the client keys whose files are gone. This does not read the torrc, so no mistake
    /// there can hold up a revocation.
    pub fn revoke_client_keys(&mut self) {
        for service in &mut Arc::make_mut(&mut self.config).services {
            service.revoke_client_keys();
        }
    }

    /// Gives the service in `directory` the clients that are listed there now, new ones too.
    pub fn reread_client_keys(&mut self, directory: &Path) -> anyhow::Result<()> {
        let services = Arc::make_mut(&mut self.config).services.iter_mut();
        let mut meant = services.filter(|it| directories::is_same(&it.directory, directory));
        meant.try_for_each(|it| it.reread_client_keys())
    }

    /// Marks the directory of each service that has client keys, so that it stays private without them.
    pub fn mark_private_services(&self) {
        self.config.services.iter().for_each(|service| service.mark_if_private());
    }

    /// The options, other than those of services, that read differently in `other`.
    fn changed_rows(&self, other: &Self) -> Vec<&'static Row> {
        let rows = table::rows().filter(|row| row.scope != Scope::Service);
        rows.filter(|row| self.read(row) != other.read(row)).collect()
    }

    /// A reading for each line of the option, or else one for its default.
    pub(crate) fn read(&self, row: &Row) -> Vec<Reading> {
        let name = row.name;
        if let Some(value) = self.computed_value(name) {
            return vec![Reading { name, value: Some(value) }];
        }
        let lines = self.settings.all().iter().filter(|line| line.name() == name);
        let mut readings: Vec<_> = lines.map(Reading::of).collect();
        // tor reads the lines of a set of relays as one.
        if row.kind == Kind::Relays && !readings.is_empty() {
            let lines: Vec<_> = readings.into_iter().filter_map(|line| line.value).collect();
            let entries = lines.iter().flat_map(|line| line.split(|&byte| byte == b','));
            let entries = entries.map(<[u8]>::trim_ascii).filter(|entry| !entry.is_empty());
            return vec![Reading { name, value: Some(Vec::from_iter(entries).join(&b',')) }];
        }
        if readings.is_empty() {
            readings
                .push(Reading { name, value: default(row, self.config.options.testing_network) });
        }
        readings
    }

    /// A reading for each line of each service, or else one that says that there is none.
    pub(crate) fn read_services(&self) -> Vec<Reading> {
        let readings: Vec<_> = self.settings.lines("HiddenServiceDir").map(Reading::of).collect();
        if readings.is_empty() { vec![Reading { name: SERVICES, value: None }] } else { readings }
    }

    /// The value of an option that may differ from both its line and its default.
    pub(crate) fn computed_value(&self, name: &str) -> Option<Vec<u8>> {
        match name {
            "DataDirectory" => Some(self.config.data_directory.as_os_str().as_bytes().into()),
            "MaxCircuitDirtiness" => {
                Some(self.config.options.max_circuit_dirtiness.as_secs().to_string().into())
            }
            _ => None,
        }
    }
}

impl Reading {
    fn of(line: &Setting) -> Self {
        Self { name: line.name(), value: Some(in_base_units(line.row, &line.shown_value())) }
    }
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        match &self.value {
            Some(value) if syntax::needs_quotes(value) => {
                write!(f, "=\"{}\"", value.escape_ascii())
            }
            Some(value) => write!(f, "={}", String::from_utf8_lossy(value)),
            None => Ok(()),
        }
    }
}

/// What a controller reads when no line sets the option. As in tor, a list then reads as unset.
pub(crate) fn default(row: &Row, is_testing_network: bool) -> Option<Vec<u8>> {
    if row.is_list() {
        return None;
    }
    let text = row.default_on(is_testing_network).or(row.kind.zero())?;
    Some(in_base_units(row, text.as_bytes()))
}

pub(crate) fn in_base_units(row: &Row, written: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(written);
    let converted = match row.kind {
        // tor gives the lines of a service as they were written.
        _ if row.scope == Scope::Service => None,
        Kind::Interval => value::interval(&text).ok().map(|time| time.as_secs().to_string()),
        Kind::Milliseconds => {
            value::milliseconds(&text).ok().map(|time| time.as_millis().to_string())
        }
        Kind::Size => value::size(&text).ok().map(|bytes| bytes.to_string()),
        Kind::AutoFlag => Some(text.to_ascii_lowercase()),
        _ => None,
    };
    converted.map_or_else(|| written.to_vec(), String::into_bytes)
}
