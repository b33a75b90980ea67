//! How every command finds the daemon that it is meant for (`docs/reference/commands.md`).
//!
//! A daemon is known by the sockets in its `DataDirectory`. A torrc often does not name that: Debian's
//! unit gives it in a defaults file that the operator never types. The usual places are then searched,
//! and each daemon there is asked which torrc it runs.

pub mod service;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tearless_daemon::command::Commands;
use tearless_daemon::status::Reports;
use tearless_torrc::locate::{self, WalletPlace};

use crate::serve;

/// Where our Debian package and tor's keep their data.
const SYSTEM_DIRECTORIES: [&str; 2] = ["/var/lib/tearless", "/var/lib/tor"];
/// Each of the further instances of Debian's tor has a directory in this one.
const DEBIAN_INSTANCES: &str = "/var/lib/tor-instances";
/// The defaults file that Debian's unit for tor names.
const DEBIAN_DEFAULTS: &str = "/usr/share/tor/tor-service-defaults-torrc";
/// The torrc of our own package, whose unit names no defaults.
const PACKAGE_TORRC: &str = "/etc/tearless/torrc";
const NO_FILE: &str = "/dev/null";
/// Tearless leaves this in each `DataDirectory` from which it has joined a network.
const GUARDS: &str = "tearless-guards.json";

/// The flags that pick a daemon.
#[derive(Clone, Debug, clap::Args)]
pub struct WhichDaemon {
    /// The daemon's torrc [default: look in the usual places]
    #[arg(short = 'f', long = "torrc-file", value_name = "TORRC", global = true)]
    pub torrc: Option<PathBuf>,
    /// The file that the daemon reads first [default: /etc/tor/torrc-defaults]
    #[arg(long, value_name = "FILE", global = true)]
    pub defaults_torrc: Option<PathBuf>,
    /// The daemon's DataDirectory, in place of its torrc
    #[arg(long, value_name = "DIR", global = true, conflicts_with_all = ["torrc", "defaults_torrc"])]
    pub data_directory: Option<PathBuf>,
}

/// A torrc and a defaults file with which a daemon may be started. One that is `None` is looked for
/// where the daemon looks.
#[derive(Clone)]
pub struct Files {
    pub torrc: Option<PathBuf>,
    pub defaults: Option<PathBuf>,
}

impl Files {
    pub fn data_directory(&self) -> Result<PathBuf> {
        locate::data_directory(self.torrc.as_deref(), self.defaults.as_deref())
    }
}

impl WhichDaemon {
    /// The reports of the one daemon that is meant.
    pub fn connect(&self) -> Result<Reports> {
        the_one(&self.places()?, Reports::open)
    }

    /// The one daemon that is meant, to command it.
    pub fn commands(&self) -> Result<Commands> {
        let daemon = the_one(&self.places()?, Commands::open)?;
        // A frozen daemon may be another torrc's, and would obey when it wakes.
        if let Some(torrc) = self.sought_torrc()? {
            ensure!(
                runs(&daemon, &torrc) == Some(true),
                "no daemon is running that says it has read {torrc:?}. The one in {:?} may be \
                 frozen; if you mean it, name it with --data-directory",
                daemon.data_directory()
            );
        }
        Ok(daemon)
    }

    /// The wallet of the daemon that is meant, whether or not that runs.
    pub fn wallet(&self) -> Result<WalletPlace> {
        // The daemon of `serve` visits nobody.
        let serving: Vec<_> = serve::directories().map(resolve).collect();
        let mut places = self.places()?;
        places.retain(|place| self.is_named() || !serving.contains(place));
        if let Ok(daemon) = the_one(&places, Commands::open)
            && let Ok(setup) = daemon.setup()
        {
            return WalletPlace::of(daemon.data_directory(), &setup.wallet_lines);
        }
        if let Some(directory) = &self.data_directory {
            return WalletPlace::of(directory, &[]);
        }
        let files = self.likeliest_files();
        WalletPlace::find(files.torrc.as_deref(), files.defaults.as_deref())
    }

    /// The files with which the daemon may be started, the plainest reading of the flags first.
    pub fn possible_files(&self) -> Vec<Files> {
        let given = Files { torrc: self.torrc.clone(), defaults: self.defaults_torrc.clone() };
        let mut all = vec![given.clone()];
        if given.defaults.is_none() && Path::new(DEBIAN_DEFAULTS).is_file() {
            all.push(Files { defaults: Some(DEBIAN_DEFAULTS.into()), ..given });
        }
        if !self.is_named() && Path::new(PACKAGE_TORRC).is_file() {
            all.push(Files { torrc: Some(PACKAGE_TORRC.into()), defaults: Some(NO_FILE.into()) });
        }
        all
    }

    /// The first of those whose `DataDirectory` holds one of its own services, or else the first
    /// under which a daemon has run, or else the first.
    pub fn likeliest_files(&self) -> Files {
        let mut all = self.possible_files();
        let holds_a_service = |files: &Files| {
            let services = locate::services(files.torrc.as_deref(), files.defaults.as_deref());
            let (Ok(data), Ok(services)) = (files.data_directory(), services) else { return false };
            services.iter().any(|it| it.directory.starts_with(&data) && it.directory.exists())
        };
        let has_run = |it: &Files| it.data_directory().is_ok_and(|it| it.join(GUARDS).exists());
        let choose =
            || all.iter().position(holds_a_service).or_else(|| all.iter().position(has_run));
        let chosen = if all.len() > 1 { choose() } else { None };
        all.swap_remove(chosen.unwrap_or(0))
    }

    /// Whether any flag says which daemon is meant.
    pub fn is_named(&self) -> bool {
        self.torrc.is_some() || self.defaults_torrc.is_some() || self.data_directory.is_some()
    }

    /// The data directories that may be the daemon's.
    pub fn places(&self) -> Result<Vec<PathBuf>> {
        if let Some(directory) = &self.data_directory {
            return Ok(vec![directory.clone()]);
        }
        if !self.is_named() {
            return Ok(self.usual_places(serve::directories()));
        }
        let Some(torrc) = self.sought_torrc()? else {
            let (torrc, defaults) = (self.torrc.as_deref(), self.defaults_torrc.as_deref());
            return Ok(vec![locate::data_directory_and_source(torrc, defaults)?.0]);
        };
        // A daemon that does not say, being frozen or of an older version, may still be the one.
        let runs_it = |place: &PathBuf| runs(&Commands::open(place).ok()?, &torrc);
        let verdicts = self.usual_places([]).into_iter().map(|place| (runs_it(&place), place));
        let verdicts: Vec<_> = verdicts.collect();
        let wanted = verdicts.iter().any(|(runs, _)| *runs == Some(true)).then_some(true);
        Ok(verdicts.into_iter().filter(|(runs, _)| *runs == wanted).map(|it| it.1).collect())
    }

    /// The named torrc, if the flags leave its data directory open, so that daemons must be asked.
    fn sought_torrc(&self) -> Result<Option<PathBuf>> {
        let is_alone = self.data_directory.is_none() && self.defaults_torrc.is_none();
        let Some(torrc) = self.torrc.as_deref().filter(|_| is_alone) else { return Ok(None) };
        let (_, is_stated) = locate::data_directory_and_source(Some(torrc), None)?;
        Ok((!is_stated).then(|| resolve(torrc.to_owned())))
    }

    fn usual_places(&self, others: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
        let files = self.possible_files();
        let configured = files.iter().filter_map(|files| files.data_directory().ok());
        let instances = fs::read_dir(DEBIAN_INSTANCES).into_iter().flatten().flatten();
        let system = SYSTEM_DIRECTORIES.map(PathBuf::from).into_iter();
        let system = system.chain(instances.map(|entry| entry.path()));
        let mut all: Vec<_> = configured.chain(system).chain(others).map(resolve).collect();
        all.sort();
        all.dedup();
        all
    }
}

/// Whether `daemon` has read this `torrc`, if it answers.
fn runs(daemon: &Commands, torrc: &Path) -> Option<bool> {
    Some(daemon.setup().ok()?.torrc.is_some_and(|path| resolve(path.into()) == torrc))
}

/// The one name of a path, if it exists.
pub fn resolve(path: PathBuf) -> PathBuf {
    path.canonicalize().unwrap_or(path)
}

/// What `open` gives in the only one of `places` in which a daemon runs.
fn the_one<T>(places: &[PathBuf], open: impl Fn(&Path) -> io::Result<T>) -> Result<T> {
    let mut found = Vec::new();
    let mut barred = None;
    for place in places {
        match open(place) {
            Ok(daemon) => found.push((place.as_path(), daemon)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => barred = Some(place),
            Err(_) => {}
        }
    }
    let list =
        |places: Vec<&Path>| places.iter().map(|path| format!("\n  {path:?}")).collect::<String>();
    if found.len() > 1 {
        let running = list(found.iter().map(|(place, _)| *place).collect());
        bail!("several daemons are running; choose one with --data-directory:{running}");
    }
    if let Some((_, daemon)) = found.pop() {
        return Ok(daemon);
    }
    if let Some(place) = barred {
        bail!("cannot look in {place:?}; run this as its owner, or as root");
    }
    if let Some(place) = places.iter().find(|place| Reports::open(place).is_ok()) {
        bail!("the daemon in {place:?} is of an older version; restart it");
    }
    bail!(
        "no daemon is running. Start it, or name it with -f or --data-directory. Looked in:{}",
        list(places.iter().map(PathBuf::as_path).collect())
    )
}
