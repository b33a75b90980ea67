//! Finds a service by its address or its directory, with the daemons that host it and its torrc lines.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use tearless_daemon::command::{Commands, HostedService};
use tearless_onion::HsId;
use tearless_onion::keys::{Delegation, read_key_file};
use tearless_onion::service::marks::{
    PRIVATE_MARKER, SECRET_KEY, address_in, holds, state_directory,
};
use tearless_torrc::clients::{self, Client, REVOKED};
use tearless_torrc::key_text::parse_address;
use tearless_torrc::locate::{self, ServiceLines};

use super::{WhichDaemon, resolve};

/// A service that has a directory with its keys.
pub struct Service {
    pub address: HsId,
    pub directory: PathBuf,
    /// The torrc lines below its `HiddenServiceDir`. There are none if no torrc was found to have it.
    pub lines: Vec<String>,
    /// The running daemons that host its address, from this directory or from another.
    pub hosts: Vec<Host>,
    /// The `DataDirectory` of each of those, or of a stopped daemon whose torrc has it.
    pub data_directories: Vec<PathBuf>,
}

/// A running daemon, and one service as it hosts that.
#[derive(Clone)]
pub struct Host {
    pub daemon: Commands,
    pub hosted: HostedService,
}

impl Host {
    fn directory(&self) -> Option<PathBuf> {
        self.hosted.directory.clone().map(|path| resolve(path.into()))
    }
}

/// All that is known of the services on this machine.
pub struct Services {
    hosts: Vec<Host>,
    /// The services of the torrcs, each with the `DataDirectory` of its torrc.
    configured: Vec<(ServiceLines, Option<PathBuf>)>,
    /// The `DataDirectory` that the command line names. Its daemon may be stopped.
    named_data_directory: Option<PathBuf>,
}

impl Services {
    /// Asks the daemons that `flags` may mean, and those whose directories hold any of `named`.
    pub fn survey(flags: &WhichDaemon, named: &[PathBuf]) -> Result<Self> {
        let mut places = flags.places()?;
        if !flags.is_named() {
            places.extend(named.iter().flat_map(|directory| daemons_above(directory)));
        }
        let mut daemons: Vec<_> = places.iter().filter_map(|it| Commands::open(it).ok()).collect();
        daemons.sort_by_key(|daemon| resolve(daemon.data_directory().into()));
        daemons.dedup_by_key(|daemon| resolve(daemon.data_directory().into()));
        let mut hosts = Vec::new();
        for daemon in daemons {
            // A frozen daemon must not keep a revocation from the disk.
            let hosted = daemon.services().unwrap_or_default().into_iter();
            hosts.extend(hosted.map(|hosted| Host { daemon: daemon.clone(), hosted }));
        }
        let mut configured = Vec::new();
        if flags.data_directory.is_none() {
            let files = flags.likeliest_files();
            let services = locate::services(files.torrc.as_deref(), files.defaults.as_deref());
            let services = if flags.is_named() { services? } else { services.unwrap_or_default() };
            let data_directory = files.data_directory().ok();
            configured.extend(services.into_iter().map(|it| (it, data_directory.clone())));
        }
        Ok(Self { hosts, configured, named_data_directory: flags.data_directory.clone() })
    }

    /// Every service of the running daemons that has a directory, or else of the torrc.
    pub fn all(&self) -> Result<Vec<Service>> {
        let mut directories: Vec<_> = self.hosts.iter().filter_map(Host::directory).collect();
        if directories.is_empty() {
            directories.extend(self.configured.iter().map(|(it, _)| it.directory.clone()));
        }
        ensure!(
            !directories.is_empty(),
            "found no service with a HiddenServiceDir. Name that directory, or the torrc with -f, \
             and run this as the daemon's user or as root"
        );
        directories.iter().map(|directory| self.in_directory(directory)).collect()
    }

    /// How many services controllers have added. They have no directory.
    pub fn count_of_controllers(&self) -> usize {
        self.hosts.iter().filter(|host| host.hosted.directory.is_none()).count()
    }

    /// `name` is an onion address or a `HiddenServiceDir`.
    pub fn named(&self, name: &Path) -> Result<Service> {
        let address = parse_address(&name.to_string_lossy());
        let Some(address) = address.filter(|_| !name.is_dir()) else {
            return self.in_directory(name);
        };
        let running = self.hosts_of(address).filter_map(Host::directory);
        let configured = self.configured.iter().map(|(it, _)| it.directory.clone());
        let mut found = running.chain(configured.filter(|it| address_in(it) == Some(address)));
        self.in_directory(&found.next().context(
            "found no HiddenServiceDir with that address. Name that directory, or the torrc with \
             -f, and run this as the daemon's user or as root",
        )?)
    }

    fn hosts_of(&self, address: HsId) -> impl Iterator<Item = &Host> {
        let is_meant = move |host: &&Host| HsId::from(host.hosted.identity) == address;
        self.hosts.iter().filter(is_meant).filter(|host| host.hosted.directory.is_some())
    }

    fn in_directory(&self, directory: &Path) -> Result<Service> {
        let address = address_in(directory).ok_or_else(|| why_no_key(directory))?;
        let directory = resolve(directory.to_owned());
        let hosts: Vec<_> = self.hosts_of(address).cloned().collect();
        let running = hosts.iter().find(|host| host.directory().as_ref() == Some(&directory));
        let configured =
            self.configured.iter().find(|(it, _)| resolve(it.directory.clone()) == directory);
        let lines = running.map(|it| &it.hosted.lines).or(configured.map(|(it, _)| &it.lines));
        let lines = lines.cloned().unwrap_or_default();
        let mut data_directories: Vec<PathBuf> =
            hosts.iter().map(|host| host.daemon.data_directory().into()).collect();
        if running.is_none() {
            data_directories.extend(configured.and_then(|(_, data)| data.clone()));
            data_directories.extend(self.named_data_directory.clone());
        }
        Ok(Service { address, directory, lines, hosts, data_directories })
    }
}

impl Service {
    /// Finds the one whose address or directory is `name`.
    pub fn find(flags: &WhichDaemon, name: &Path) -> Result<Self> {
        Services::survey(flags, &[name.to_owned()])?.named(name)
    }

    /// The daemon that hosts it from this very directory.
    pub fn host(&self) -> Option<&Host> {
        self.hosts.iter().find(|host| host.directory().as_ref() == Some(&self.directory))
    }

    /// Whether any process hosts it as a private service, found or not.
    pub fn is_in_use(&self) -> bool {
        let locked = File::open(&self.directory).map(|directory| directory.try_lock());
        matches!(locked, Ok(Err(TryLockError::WouldBlock)))
    }

    /// Whether it is one machine's part in a cluster.
    pub fn is_clustered(&self) -> bool {
        self.option("HiddenServiceCluster").is_some()
    }

    /// The value of one of its options, as it is written.
    pub fn option(&self, name: &str) -> Option<&str> {
        self.lines.iter().rev().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
    }

    /// Whether only authorised clients may visit it.
    pub fn is_private(&self) -> bool {
        let is_marked_in = |data: &PathBuf| {
            state_directory(data, &self.directory).is_some_and(|it| holds(&it, PRIVATE_MARKER))
        };
        tearless_torrc::is_private_service(&self.directory)
            || self.data_directories.iter().any(is_marked_in)
            || self.machine_records().any(|record| record.exists())
            || self.host().is_some_and(|host| host.hosted.clients.is_some())
    }

    /// The clients that its directory or this machine has revoked.
    pub fn revoked(&self) -> Result<Vec<Client>> {
        let records = self.machine_records().chain([self.directory.join(REVOKED)]);
        clients::revoked(&records.collect::<Vec<_>>()).map_err(anyhow::Error::msg)
    }

    fn machine_records(&self) -> impl Iterator<Item = PathBuf> {
        let holders = self.data_directories.iter().map(PathBuf::as_path);
        // A stopped daemon's torrc may be unknown, but a service's directory is usually in its own.
        let parent = self.directory.parent().filter(|_| self.data_directories.is_empty());
        let parent = parent.filter(|it| clients::machine_record(it, self.address).exists());
        holders.chain(parent).map(|data| clients::machine_record(data, self.address))
    }
}

/// The directories above a service's in which its owner has a daemon. Anyone can leave a socket in
/// one such as `/tmp`.
fn daemons_above(directory: &Path) -> Vec<PathBuf> {
    let Ok(owner) = directory.metadata().map(|found| found.uid()) else { return Vec::new() };
    let has_socket = |above: &&Path| {
        above.join(Commands::SOCKET).symlink_metadata().is_ok_and(|found| found.uid() == owner)
    };
    resolve(directory.to_owned()).ancestors().filter(has_socket).map(Path::to_owned).collect()
}

fn why_no_key(directory: &Path) -> anyhow::Error {
    if let Err(error) = directory.read_dir() {
        return anyhow!(
            "cannot read {directory:?}: {error}. Give an onion address or a HiddenServiceDir, and \
             run this as its owner or as root"
        );
    }
    match (read_key_file(&directory.join(SECRET_KEY)), Delegation::read(directory)) {
        (Err(error), _) | (_, Err(error)) => error.into(),
        (Ok(Some(_)), _) => {
            anyhow!("the key in {directory:?} is damaged; restore it from a backup")
        }
        _ => anyhow!(
            "{directory:?} holds no service's key. Name a HiddenServiceDir, or make one with \
             tearless key new"
        ),
    }
}
