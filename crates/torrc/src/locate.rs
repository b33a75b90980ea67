//! What a torrc tells the commands that run beside a daemon: where it keeps its files, where it can
//! be reached, and how its client behaves.
//!
//! Only the options in question are judged. The others may be overridden on the daemon's command
//! line, or name directories that only its user can read.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tearless_onion::HsId;
use tearless_onion::config::reach::TransportPlugin;
use tearless_onion::keys::ClientKey;
use tearless_onion::wallet::Storage;

use crate::config::control::Control;
use crate::config::{self, Config};
use crate::directories::{PRIVATE_MODE, make_private};
use crate::listen::granting_socket;
use crate::report::{Report, quote};
use crate::row::Scope;
use crate::settings::Settings;
use crate::sources::Sources;
use crate::table::types::{self, ValueType};
use crate::{syntax, table};

/// The `DataDirectory` of a daemon started with this `-f` and `--defaults-torrc`. A file that is
/// `None` is looked for where the daemon looks.
pub fn data_directory(torrc: Option<&Path>, defaults: Option<&Path>) -> anyhow::Result<PathBuf> {
    read(torrc, defaults, |settings, report| config::data_directory(settings, report))
}

/// The same, and whether one of the files states it. Otherwise it is only the default.
pub fn data_directory_and_source(
    torrc: Option<&Path>,
    defaults: Option<&Path>,
) -> anyhow::Result<(PathBuf, bool)> {
    read(torrc, defaults, |settings, report| {
        (config::data_directory(settings, report), settings.last("DataDirectory").is_some())
    })
}

/// One service as a torrc has it.
pub struct ServiceLines {
    /// Its `HiddenServiceDir`.
    pub directory: PathBuf,
    /// The lines below that, with any store's password.
    pub lines: Vec<String>,
}

/// The services in these files. Their options are not judged.
pub fn services(
    torrc: Option<&Path>,
    defaults: Option<&Path>,
) -> anyhow::Result<Vec<ServiceLines>> {
    read(torrc, defaults, |settings, _| service_lines(settings))
}

/// The services in `settings`.
pub fn service_lines(settings: &Settings) -> Vec<ServiceLines> {
    let mut services = Vec::new();
    for line in settings.lines("HiddenServiceDir") {
        if line.name() == "HiddenServiceDir" {
            let directory = types::Path::read(line, &mut Report::default()).unwrap_or_default();
            services.push(ServiceLines { directory, lines: Vec::new() });
        } else if let Some(service) = services.last_mut() {
            service.lines.push(syntax::write(line.name(), &line.value));
        }
    }
    services
}

/// Reads the [lines](ServiceLines::lines) of a service from a source that is not trusted, and writes
/// them anew. Whatever would reach beyond that one service is refused.
pub fn read_service_lines(text: &[u8]) -> anyhow::Result<Vec<String>> {
    let mut report = Report::default();
    let entries = syntax::parse(Path::new("torrc"), text, &mut report).ok();
    let entries = entries.filter(|_| report.error_count() == 0);
    let mut lines = Vec::new();
    for entry in entries.context("its torrc lines are damaged")? {
        let row = table::find(&entry.key);
        let row = row.filter(|row| row.scope == Scope::Service && row.name != "HiddenServiceDir");
        let row =
            row.with_context(|| format!("{} is no option of one service", quote(&entry.key)))?;
        lines.push(write_line(row.name, &entry.value));
    }
    Ok(lines)
}

/// A torrc's line, whatever `value` holds.
pub fn write_line(option: &str, value: &[u8]) -> String {
    syntax::write(option, value)
}

/// The lines of `settings` that [`WalletPlace::of`] takes.
pub fn wallet_lines(settings: &Settings) -> Vec<String> {
    let lines = settings.lines("OnionPassWallet").chain(settings.lines("OnionPassKeep"));
    lines.map(|line| syntax::write(line.name(), &line.value)).collect()
}

/// Where a daemon has its wallet, and whose passes it keeps there.
pub struct WalletPlace {
    /// The `DataDirectory`.
    pub directory: PathBuf,
    /// What `OnionPassWallet` and `OnionPassKeep` say.
    pub storage: Storage,
    switches_user: bool,
}

impl WalletPlace {
    /// Finds that of a daemon started with this `-f` and `--defaults-torrc`.
    pub fn find(torrc: Option<&Path>, defaults: Option<&Path>) -> anyhow::Result<Self> {
        read(torrc, defaults, |settings, report| Self {
            switches_user: settings.last("User").is_some(),
            directory: config::data_directory(settings, report),
            storage: config::pass_storage(settings, report),
        })
    }

    /// That of a daemon with this `DataDirectory` and these [`wallet_lines`].
    pub fn of(directory: &Path, lines: &[String]) -> anyhow::Result<Self> {
        let mut report = Report::default();
        let entries = syntax::parse(directory, lines.join("\n").as_bytes(), &mut report);
        let mut settings = Settings::default();
        settings.overlay(entries.map_err(anyhow::Error::msg)?, &mut report);
        let storage = config::pass_storage(&settings, &mut report);
        Ok(Self { directory: directory.to_owned(), storage, switches_user: false })
    }

    /// Makes the directory if the daemon has never run.
    pub fn prepare(&self) -> anyhow::Result<()> {
        if matches!(self.directory.try_exists(), Ok(false)) {
            ensure!(
                !self.switches_user,
                "{:?} does not exist, and must belong to the torrc's User. Start the daemon once, \
                 or add an OnionPassKeep line",
                self.directory
            );
            make_private(&self.directory, PRIVATE_MODE)?;
        }
        Ok(())
    }
}

/// The `HiddenServiceOnionPassSocket` of each service that has one.
pub fn granting_sockets(
    torrc: Option<&Path>,
    defaults: Option<&Path>,
) -> anyhow::Result<Vec<PathBuf>> {
    read(torrc, defaults, |settings, report| {
        let lines = settings.lines("HiddenServiceDir");
        let lines = lines.filter(|line| line.name() == "HiddenServiceOnionPassSocket");
        let sockets = lines.filter_map(|line| report.parse(line, granting_socket));
        sockets.map(|(path, _)| path).collect()
    })
}

/// Whether the daemon has a `ControlPort` or a `ControlSocket`.
pub fn has_control_port(torrc: Option<&Path>, defaults: Option<&Path>) -> anyhow::Result<bool> {
    control(torrc, defaults).map(|control| !control.ports.is_empty())
}

/// How a controller reaches the daemon and authenticates.
pub fn control(torrc: Option<&Path>, defaults: Option<&Path>) -> anyhow::Result<Control> {
    read(torrc, defaults, |settings, report| {
        let data = config::data_directory(settings, report);
        Control::read(settings, &data, report)
    })
}

/// What a client needs to behave like the daemon's own, as that of `tearless probe` does.
pub struct Visitor {
    /// The daemon's settings. Its directories must be replaced.
    pub config: tearless_onion::Config,
    /// The keys in `ClientOnionAuthDir`.
    pub keys: Vec<(HsId, ClientKey)>,
    /// What was wrong with that directory.
    pub key_warnings: Vec<String>,
}

impl Visitor {
    /// Reads the files that `-f` and `--defaults-torrc` name. An option that the daemon refuses, such
    /// as `UseEntryGuards 0`, is refused here too.
    pub fn read(torrc: Option<&Path>, defaults: Option<&Path>) -> anyhow::Result<Self> {
        let (daemon, notes) = read(torrc, defaults, |settings, report| {
            // Only the daemon's user can read the services' directories.
            settings.forget("HiddenServiceDir");
            (Config::interpret(settings, report), report.notes().to_vec())
        })?;
        let daemon = daemon.context("the configuration has mistakes")?;
        ensure!(!daemon.options.disable_network, "the configuration has DisableNetwork 1");
        check_may_run_transports(&daemon, rustix::process::geteuid().as_raw())?;
        let mut config = daemon.tor_config();
        config.directory_cache = false;
        config.single_onion = false;
        let keys = daemon.client_keys.keys.iter();
        let notes = notes.into_iter().map(|(_, text)| text);
        Ok(Self {
            config,
            keys: keys.map(|key| (key.address, ClientKey::from_bytes(&key.secret))).collect(),
            key_warnings: notes.filter(|text| text.contains("ClientOnionAuthDir")).collect(),
        })
    }
}

/// The daemon's user, or its controllers, can choose the program of a transport. So nobody else runs
/// that, least of all root.
fn check_may_run_transports(daemon: &Config, running_as: u32) -> anyhow::Result<()> {
    let mut plugins = daemon.reach.rules.transports.iter();
    let runs_a_program = daemon.bridges.options.use_bridges
        && plugins.any(|plugin| matches!(plugin, TransportPlugin::Managed { .. }));
    let named = daemon.options.user.as_ref().map(|user| user.uid.as_raw());
    let owner = daemon.data_directory.metadata().ok().map(|found| found.uid());
    if let Some(other) = named.into_iter().chain(owner).find(|user| *user != running_as) {
        ensure!(
            !runs_a_program,
            "the configuration starts a pluggable transport for user {other}; run this as that user"
        );
    }
    Ok(())
}

/// Reads the sources, and fails if they or what `take` looks at have mistakes.
fn read<T>(
    torrc: Option<&Path>,
    defaults: Option<&Path>,
    take: impl FnOnce(&mut Settings, &mut Report) -> T,
) -> anyhow::Result<T> {
    let torrc = torrc.map(Into::into);
    let defaults = defaults.map(Into::into);
    let sources = Sources { torrc, defaults, ..Sources::default() };
    if let Some(path) = sources.torrc_path().filter(|_| sources.torrc.is_some()) {
        ensure!(path.try_exists().unwrap_or(true), "{path:?} does not exist; correct the path");
    }
    let mut report = Report::default();
    let taken = take(&mut sources.read(&mut report), &mut report);
    let errors = report.errors();
    ensure!(errors.is_empty(), "the configuration has mistakes:\n{}", errors.join("\n"));
    Ok(taken)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::tests::accepted;

    #[test]
    fn only_the_daemons_user_starts_its_transports() {
        let home = tempfile::tempdir().unwrap();
        let us = rustix::process::geteuid().as_raw();
        let daemon = |uses_bridges: u8| {
            accepted(format!(
                "DataDirectory {}\nUseBridges {uses_bridges}\nBridge obfs4 192.0.2.1:1\n\
                 ClientTransportPlugin obfs4 exec /bin/true",
                home.path().display()
            ))
        };
        assert!(check_may_run_transports(&daemon(1), us + 1).is_err());
        assert!(check_may_run_transports(&daemon(1), us).is_ok());
        assert!(check_may_run_transports(&daemon(0), us + 1).is_ok());
    }

    #[test]
    fn the_torrc_overrides_the_defaults_and_other_options_are_not_judged() {
        let dir = tempfile::tempdir().unwrap();
        let torrc = dir.path().join("torrc");
        let defaults = dir.path().join("defaults");
        let found = || data_directory(Some(&torrc), Some(&defaults)).map_err(|e| e.to_string());
        fs::write(&defaults, "DataDirectory /first\nUser tor").unwrap();
        assert!(found().unwrap_err().contains("does not exist"));
        fs::write(&torrc, "").unwrap();
        assert_eq!(found(), Ok("/first".into()));
        fs::write(&torrc, "DataDirectory /second").unwrap();
        assert_eq!(found(), Ok("/second".into()));
    }
}
