//! The configuration in force, and the way to the next one.
//!
//! A [`Candidate`] has passed every check but has changed nothing. The daemon applies it, and only
//! then commits it, so a mistake at any step leaves the old configuration whole.

#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tearless_host::{lock, off_reactor};
use tearless_torrc::controller::{Change, has_includes};
use tearless_torrc::{Config, Report, Settings, Severity, Snapshot, Sources};

use crate::logging::{self, Logs, Sink};

/// A handle on the configuration in force.
#[derive(Clone)]
pub(crate) struct RunningConfig(Arc<Shared>);

struct Shared {
    sources: Sources,
    logs: Logs,
    /// The configuration at the start, which decided what a sandbox allows.
    first: Arc<Config>,
    snapshot: Mutex<Arc<Snapshot>>,
    /// The warnings that were logged about it, which a controller's change does not repeat.
    notes: Mutex<Vec<(Severity, String)>>,
    /// Held while `SafeLogging` is off.
    unscrubbed: Mutex<Option<safelog::Guard>>,
    /// Why the last reload was refused, if it was.
    refused_reload: Mutex<Option<String>>,
    /// Held for the whole of a change.
    changing: Mutex<()>,
}

/// A configuration that may be applied next.
pub(crate) struct Candidate {
    snapshot: Snapshot,
    /// `None` if the `Log` lines are as they were.
    sinks: Option<Arc<[Sink]>>,
    notes: Vec<(Severity, String)>,
    is_reload: bool,
}

impl Candidate {
    pub(crate) fn config(&self) -> &Arc<Config> {
        &self.snapshot.config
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

impl RunningConfig {
    /// `logs` are open already, and what `report` says about `snapshot` has been logged.
    pub(crate) fn new(sources: Sources, snapshot: Snapshot, report: &Report, logs: Logs) -> Self {
        Self(Arc::new(Shared {
            sources,
            logs,
            first: snapshot.config.clone(),
            notes: Mutex::new(report.notes().to_vec()),
            unscrubbed: Mutex::new(unscrub(&snapshot.config)),
            snapshot: Mutex::new(Arc::new(snapshot)),
            refused_reload: Mutex::default(),
            changing: Mutex::default(),
        }))
    }

    /// From the torrc at `path` alone, with no log.
    #[cfg(test)]
    pub(crate) fn from_file(path: &Path) -> Self {
        let defaults = Some(path.with_extension("defaults"));
        let torrc = Some(path.to_owned());
        let sources = Sources { defaults, torrc, ..Sources::default() };
        let mut report = Report::default();
        let snapshot = Snapshot::new(sources.read(&mut report), &mut report);
        let snapshot = snapshot.unwrap_or_else(|| panic!("{:#?}", report.errors()));
        Self::new(sources, snapshot, &report, Logs::default())
    }

    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        lock(&self.0.snapshot).clone()
    }

    pub(crate) fn get(&self) -> Arc<Config> {
        self.snapshot().config.clone()
    }

    /// Runs `act`, which may wait for the disk, while no change of the configuration is under way.
    pub(crate) fn exclusively<T>(&self, act: impl FnOnce() -> T) -> T {
        off_reactor(|| {
            let _changing = lock(&self.0.changing);
            act()
        })
    }

    pub(crate) fn refused_reload(&self) -> Option<String> {
        lock(&self.0.refused_reload).clone()
    }

    pub(crate) fn set_refused_reload(&self, cause: Option<String>) {
        *lock(&self.0.refused_reload) = cause;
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
        self.torrc_path().is_some_and(|path| !has_includes(&path))
    }

    /// Makes every log take every severity until the next reload, as SIGUSR2 does in tor.
    pub(crate) fn log_everything(&self) {
        tracing::warn!(
            "Logging at debug until the next reload. Such a log can reveal who talks to whom and when."
        );
        self.0.logs.take_everything(true);
    }

    /// Reads the torrc and the key files again, and logs any mistakes. The logs are reopened even
    /// then, as that is what logrotate sends SIGHUP for.
    pub(crate) fn reload(&self) -> Result<Candidate, Refusal> {
        let running = self.snapshot();
        self.0.logs.take_everything(false);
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
    pub(crate) fn revoke_client_keys(&self) -> Arc<Config> {
        let mut snapshot = Snapshot::clone(&self.snapshot());
        snapshot.revoke_client_keys();
        let config = snapshot.config.clone();
        *lock(&self.0.snapshot) = snapshot.into();
        config
    }

    /// The same for one service, whose new clients are admitted too unless that fails.
    pub(crate) fn reread_client_keys(&self, directory: &Path) -> (Arc<Config>, anyhow::Result<()>) {
        let mut snapshot = Snapshot::clone(&self.snapshot());
        let outcome = snapshot.reread_client_keys(directory);
        let config = snapshot.config.clone();
        *lock(&self.0.snapshot) = snapshot.into();
        (config, outcome)
    }

    /// The running configuration with `change` made.
    pub(crate) fn change(&self, change: Change) -> Result<Candidate, Refusal> {
        let mut settings = self.snapshot().settings.clone();
        let mut report = Report::default();
        change.apply(&mut settings, &mut report);
        self.propose(settings, report, false)
    }

    /// The configuration that `torrc` would give in place of the file.
    pub(crate) fn load(&self, torrc: &str) -> Result<Candidate, Refusal> {
        let mut report = Report::default();
        let settings = self.0.sources.with_torrc(torrc, &self.snapshot().settings, &mut report);
        self.propose(settings, report, false)
    }

    fn propose(
        &self,
        settings: Settings,
        mut report: Report,
        is_reload: bool,
    ) -> Result<Candidate, Refusal> {
        let running = self.snapshot();
        let snapshot = Snapshot::new(settings, &mut report);
        let mut snapshot =
            snapshot.ok_or_else(|| Refusal::Invalid(report.errors_after_tors_words()))?;
        running.check_transition(&snapshot, &mut report);
        let mut mistakes = report.errors_after_tors_words();
        mistakes.extend(self.0.first.beyond_its_sandbox(&snapshot.config));
        if !mistakes.is_empty() {
            return Err(Refusal::NeedsRestart(mistakes));
        }
        running.keep_private(&mut snapshot, &mut report);
        let logs = Some(&snapshot.config.logs).filter(|logs| **logs != running.config.logs);
        let sinks = logs.map(|logs| self.0.logs.open(logs)).transpose();
        let sinks = sinks.map_err(|error| Refusal::Invalid(vec![format!("{error:#}")]))?;
        Ok(Candidate { snapshot, sinks, notes: report.notes().to_vec(), is_reload })
    }

    /// Puts `candidate` in force, and returns the lines of a CONF_CHANGED event.
    pub(crate) fn commit(&self, candidate: Candidate) -> Vec<String> {
        let Candidate { snapshot, sinks, notes, is_reload } = candidate;
        if let Some(sinks) = sinks {
            self.0.logs.switch_to(sinks);
        }
        logging::set_time_granularity(snapshot.config.options.log_time_granularity);
        *lock(&self.0.unscrubbed) = unscrub(&snapshot.config);
        let said = std::mem::replace(&mut *lock(&self.0.notes), notes.clone());
        for (severity, text) in notes.iter().filter(|note| is_reload || !said.contains(note)) {
            logging::write(*severity, text);
        }
        snapshot.mark_private_services();
        let changes = snapshot.changes_since(&self.snapshot());
        *lock(&self.0.snapshot) = snapshot.into();
        changes
    }
}

fn unscrub(config: &Config) -> Option<safelog::Guard> {
    if config.safe_logging { None } else { safelog::disable_safe_logging().ok() }
}
