//! The configuration in force, and the way to the next one.
//!
//! A [`Candidate`] has passed every check but has changed nothing. The daemon applies it, and only
//! then commits it, so a mistake at any step leaves the old configuration whole.

#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tearless_host::lock;
use tearless_torrc::controller::Change;
use tearless_torrc::{Config, Report, Settings, Snapshot, Sources, save};

use crate::logging::{self, Logs, Severity, Sink};

#[derive(Clone)]
pub(crate) struct Current(Arc<Shared>);

struct Shared {
    sources: Sources,
    logs: Logs,
    view: Mutex<Arc<Snapshot>>,
    /// What was said about the configuration in force. A controller's change repeats none of it.
    notes: Mutex<Vec<(Severity, String)>>,
    /// Held while `SafeLogging` is off.
    unscrubbed: Mutex<Option<safelog::Guard>>,
}

pub(crate) struct Candidate {
    view: Snapshot,
    /// `None` if the `Log` lines are as they were.
    sinks: Option<Arc<[Sink]>>,
    notes: Vec<(Severity, String)>,
    is_reload: bool,
}

impl Candidate {
    pub(crate) fn config(&self) -> &Arc<Config> {
        &self.view.config
    }
}

/// Why there is no candidate: a sentence for each mistake.
#[derive(Debug)]
pub(crate) enum Refusal {
    Invalid(Vec<String>),
    NeedsRestart(Vec<String>),
}

impl Refusal {
    fn mistakes(&self) -> &[String] {
        let (Self::Invalid(mistakes) | Self::NeedsRestart(mistakes)) = self;
        mistakes
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.mistakes().join(" "))
    }
}

impl Current {
    /// `logs` are open already, and what `report` says about `view` has been logged.
    pub(crate) fn new(sources: Sources, view: Snapshot, report: &Report, logs: Logs) -> Self {
        let unscrubbed = unscrub(&view.config).into();
        let view = Arc::new(view).into();
        let notes = report.notes().to_vec().into();
        Self(Arc::new(Shared { sources, logs, view, notes, unscrubbed }))
    }

    /// From the torrc at `path` alone, with no log.
    #[cfg(test)]
    pub(crate) fn from_file(path: &std::path::Path) -> Self {
        let defaults = Some(path.with_extension("defaults"));
        let torrc = Some(path.to_owned());
        let sources = Sources { defaults, torrc, ..Sources::default() };
        let mut report = Report::default();
        let view = Snapshot::new(sources.read(&mut report), &mut report);
        let view = view.unwrap_or_else(|| panic!("{:#?}", report.errors()));
        Self::new(sources, view, &report, Logs::default())
    }

    pub(crate) fn view(&self) -> Arc<Snapshot> {
        lock(&self.0.view).clone()
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.view().config.clone()
    }

    /// `None` if it came from standard input or another pipe.
    pub(crate) fn torrc_path(&self) -> Option<PathBuf> {
        self.0.sources.torrc_path().filter(|_| !self.0.sources.is_named_pipe())
    }

    pub(crate) fn defaults_path(&self) -> PathBuf {
        self.0.sources.defaults_path()
    }

    /// Whether the torrc can be written anew without losing what it includes.
    pub(crate) fn can_save(&self) -> bool {
        self.torrc_path().is_some_and(|path| !save::has_includes(&path))
    }

    /// Reads the torrc and the key files again, and logs any mistakes. The logs are reopened even
    /// then, as that is what logrotate sends SIGHUP for.
    pub(crate) fn reload(&self) -> Result<Candidate, Refusal> {
        let running = self.view();
        match self.0.logs.open(&running.config.logs) {
            Ok(sinks) => self.0.logs.switch_to(sinks),
            Err(error) => tracing::warn!("Keeping the logs that are open: {error:#}"),
        }
        let mut report = Report::default();
        let rereads = running.config.options.reload_torrc_on_sighup && self.torrc_path().is_some();
        let settings =
            if rereads { self.0.sources.read(&mut report) } else { running.settings.clone() };
        self.propose(settings, report, true).inspect_err(|refusal| {
            refusal.mistakes().iter().for_each(|mistake| tracing::warn!("{mistake}"));
        })
    }

    /// Takes out of the running configuration the client keys whose files are gone, and returns it.
    /// That depends on nothing in the torrc, so no mistake there can hold it up.
    pub(crate) fn revoke(&self) -> Arc<Config> {
        let mut view = Snapshot::clone(&self.view());
        view.revoke_client_keys();
        let config = view.config.clone();
        *lock(&self.0.view) = view.into();
        config
    }

    /// The running configuration with `change` made.
    pub(crate) fn change(&self, change: Change) -> Result<Candidate, Refusal> {
        let mut settings = self.view().settings.clone();
        let mut report = Report::default();
        change.apply(&mut settings, &mut report);
        self.propose(settings, report, false)
    }

    fn propose(
        &self,
        settings: Settings,
        mut report: Report,
        is_reload: bool,
    ) -> Result<Candidate, Refusal> {
        let running = self.view();
        let view = Snapshot::new(settings, &mut report);
        let mut view = view.ok_or_else(|| Refusal::Invalid(report.errors()))?;
        running.check_transition(&view, &mut report);
        if !report.errors().is_empty() {
            return Err(Refusal::NeedsRestart(report.errors()));
        }
        running.keep_private(&mut view, &mut report);
        let logs = Some(&view.config.logs).filter(|logs| **logs != running.config.logs);
        let sinks = logs.map(|logs| self.0.logs.open(logs)).transpose();
        let sinks = sinks.map_err(|error| Refusal::Invalid(vec![format!("{error:#}")]))?;
        Ok(Candidate { view, sinks, notes: report.notes().to_vec(), is_reload })
    }

    /// Returns the lines of a CONF_CHANGED event.
    pub(crate) fn commit(&self, candidate: Candidate) -> Vec<String> {
        let Candidate { view, sinks, notes, is_reload } = candidate;
        if let Some(sinks) = sinks {
            self.0.logs.switch_to(sinks);
        }
        logging::set_time_granularity(view.config.options.log_time_granularity);
        *lock(&self.0.unscrubbed) = unscrub(&view.config);
        let said = std::mem::replace(&mut *lock(&self.0.notes), notes.clone());
        for (severity, text) in notes.iter().filter(|note| is_reload || !said.contains(note)) {
            logging::write(*severity, text);
        }
        view.mark_private_services();
        let changes = view.changes_since(&self.view());
        *lock(&self.0.view) = view.into();
        changes
    }
}

fn unscrub(config: &Config) -> Option<safelog::Guard> {
    (!config.safe_logging).then(safelog::disable_safe_logging)?.ok()
}
