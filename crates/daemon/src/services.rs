//! The onion services that are hosted: those of the torrc, and those that controllers have added.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, ensure};
use tearless_host::{lock, off_reactor};
use tearless_onion::keys::{Delegation, KeyError};
use tearless_onion::service::marks::{SECRET_KEY, address_in, holds};
use tearless_onion::service::room_for_clients;
use tearless_onion::{HostError, HsId, Service, ServiceConfig, Tor};
use tearless_torrc::Config;
use tearless_torrc::directories::Rehearsal;

use crate::tasks::Tasks;

/// A handle on the list of services. Those of the torrc come first, in its order.
#[derive(Clone)]
pub(crate) struct Services {
    tor: Tor,
    tasks: Tasks,
    hosted: Arc<Mutex<Vec<Hosted>>>,
}

#[derive(Clone)]
pub(crate) struct Hosted {
    pub(crate) service: Service,
    pub(crate) owner: Owner,
}

impl Hosted {
    /// Its name in the log, as a sentence begins. Its address must not go there.
    pub(crate) fn name(&self) -> String {
        let config = self.service.config();
        match (config.directory(), config.ports.first()) {
            (Some(directory), _) => format!("The onion service in {directory:?}"),
            (None, Some((port, backend))) => {
                format!("A controller's onion service (port {port} to {backend})")
            }
            (None, None) => "A controller's onion service".into(),
        }
    }
}

/// Who can remove a service.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    Torrc,
    /// The controller on the connection with this number.
    Controller(u64),
    /// Any controller.
    Detached,
}

/// One service of a configuration that is about to be applied.
struct Planned {
    service: Service,
    config: ServiceConfig,
    /// What it runs with now. A new service has been opened but not started, and has nothing here.
    old_config: Option<ServiceConfig>,
}

impl Services {
    pub(crate) fn new(tor: Tor, tasks: Tasks) -> Self {
        Self { tor, tasks, hosted: Arc::default() }
    }

    /// A reload holds this lock while it waits for the disk. Whoever has to wait for it first
    /// leaves the runtime's worker, so that circuits are not held up.
    fn lock(&self) -> MutexGuard<'_, Vec<Hosted>> {
        self.hosted.try_lock().ok().unwrap_or_else(|| off_reactor(|| lock(&self.hosted)))
    }

    pub(crate) fn all(&self) -> Vec<Hosted> {
        self.lock().clone()
    }

    pub(crate) fn with_address(&self, address: HsId) -> Option<Service> {
        self.find(|service| service.address() == address)
    }

    pub(crate) fn name_of(&self, address: HsId) -> Option<String> {
        self.lock().iter().find(|hosted| hosted.service.address() == address).map(Hosted::name)
    }

    pub(crate) fn in_directory(&self, directory: &Path) -> Option<Service> {
        self.find(|service| service.config().directory() == Some(directory))
    }

    fn find(&self, is_wanted: impl Fn(&Service) -> bool) -> Option<Service> {
        self.lock().iter().map(|hosted| &hosted.service).find(|it| is_wanted(it)).cloned()
    }

    /// Hosts a controller's service, and returns its address.
    pub(crate) fn add(&self, config: ServiceConfig, owner: Owner) -> Result<HsId, HostError> {
        let mut hosted = self.lock();
        let service = self.tor.host(config)?;
        let address = service.address();
        hosted.push(Hosted { service, owner });
        Ok(address)
    }

    /// Stops the services that `is_meant` picks, and returns whether there were any. Their open
    /// streams go on, but a visitor can open no more: the backend's port may soon be another
    /// program's. The log is told `why`.
    pub(crate) fn remove(&self, why: &str, is_meant: impl Fn(&Hosted) -> bool) -> bool {
        stop_where(&mut self.lock(), why, is_meant) > 0
    }

    /// Makes the torrc's services those of `config`. None changes unless `last_step` works, and
    /// after an error all are as they were, except that one which has become private stays so.
    pub(crate) fn follow(
        &self,
        config: &Config,
        last_step: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut hosted = self.lock();
        let mut plan = self.plan(config, &hosted)?;
        last_step()?;
        self.reconfigure_all_or_none(&plan)?;
        plan.iter_mut().for_each(|planned| self.join_or_leave_cluster(planned));

        let staying = plan.iter().filter(|planned| planned.old_config.is_some());
        let staying: Vec<_> = staying.map(|planned| planned.service.address()).collect();
        stop_where(&mut hosted, "the configuration no longer has its key", |old| {
            old.owner == Owner::Torrc && !staying.contains(&old.service.address())
        });
        for new in plan.iter().filter(|planned| planned.old_config.is_none()) {
            // The plan has ruled out a second service with the same address.
            if let Err(error) = new.service.start() {
                self.tasks.fail(error.into());
            }
        }
        hosted.retain(|other| other.owner != Owner::Torrc);
        let of_torrc =
            plan.into_iter().map(|it| Hosted { service: it.service, owner: Owner::Torrc });
        hosted.splice(..0, of_torrc);
        Ok(())
    }

    /// Finds the running service for each of `config`'s, or else opens its keys.
    fn plan(&self, config: &Config, hosted: &[Hosted]) -> anyhow::Result<Vec<Planned>> {
        let mut running = Vec::new();
        let mut addresses = Vec::new();
        for Hosted { service, .. } in hosted {
            match service.config().directory() {
                Some(directory) => running.push((resolve(directory), service)),
                None => addresses.push(service.address()),
            }
        }
        let mut plan = Vec::new();
        for wanted in &config.services {
            wanted.prepare_directory(config.single_onion)?;
            let config = wanted.service_config();
            let directory = resolve(&wanted.directory);
            let planned = match running.iter().find(|(other, _)| *other == directory) {
                Some((_, service)) if !has_another_key(&directory, service) => {
                    let old_config = Some(service.config());
                    Planned { service: (*service).clone(), config, old_config }
                }
                _ => {
                    let had_key = address_in(&directory).is_some();
                    let service = self.tor.open_service(config.clone())?;
                    if !had_key {
                        tracing::info!(
                            "The onion service in {:?} had no key, so it has a new one and a new \
                             address.",
                            wanted.directory
                        );
                    }
                    Planned { service, config, old_config: None }
                }
            };
            let address = planned.service.address();
            claim_address(&mut addresses, address, &directory)?;
            wanted.record_access(address);
            plan.push(planned);
        }
        Ok(plan)
    }

    fn reconfigure_all_or_none(&self, plan: &[Planned]) -> anyhow::Result<()> {
        let mut changed: Vec<(&Service, &ServiceConfig)> = Vec::new();
        for Planned { service, config, old_config } in plan {
            let Some(old_config) = old_config else { continue };
            if let Err(error) = reconfigure(service, config) {
                for (service, old_config) in changed {
                    if let Err(cause) = roll_back(service, old_config) {
                        self.tasks.fail(cause.context("Cannot go back to the old configuration"));
                    }
                }
                return Err(error);
            }
            changed.push((service, old_config));
        }
        for (service, old_config) in changed {
            let config = service.config();
            if let (Some(directory), Some(clients)) =
                (config.directory(), &config.authorized_clients)
                && config.authorized_clients != old_config.authorized_clients
            {
                tracing::info!(
                    "The onion service in {directory:?} has a new list of clients, with {} on it.",
                    clients.len()
                );
            }
        }
        Ok(())
    }

    /// A running service can do neither, so it is stopped and hosted again. Its open streams go on.
    fn join_or_leave_cluster(&self, Planned { service, config, .. }: &mut Planned) {
        let running = service.config();
        if running.cluster.is_some() == config.cluster.is_some() || service.status().is_draining {
            return;
        }
        // The running settings are those of `config` already, but keep a private service private.
        let mut wanted = running.clone();
        wanted.cluster = config.cluster.clone();
        service.stop();
        let hosted = self.tor.host(wanted).or_else(|cause| {
            let directory = running.directory().unwrap_or(Path::new(""));
            tracing::warn!("The service in {directory:?} cannot join or leave a cluster: {cause}");
            self.tor.host(running.clone())
        });
        match hosted {
            Ok(successor) => *service = successor,
            Err(error) => self.tasks.fail(error.into()),
        }
    }

    /// Gives the torrc's services the authorised clients that they have in `config`, which is the
    /// running configuration in all else.
    pub(crate) fn follow_revocations(&self, config: &Config) {
        for Hosted { service, .. } in self.all() {
            let mut running = service.config();
            let Some(directory) = running.directory().map(resolve) else { continue };
            let wanted = config.services.iter().find(|it| resolve(&it.directory) == directory);
            let Some(wanted) = wanted else { continue };
            if running.authorized_clients == wanted.authorized_clients
                && wanted.revoked_clients.iter().all(|key| running.revoked_clients.contains(key))
            {
                continue;
            }
            running.revoked_clients.clone_from(&wanted.revoked_clients);
            running.authorized_clients.clone_from(&wanted.authorized_clients);
            match reconfigure(&service, &running) {
                Ok(()) => tracing::info!(
                    "The onion service in {:?} now admits only clients whose keys it still lists.",
                    wanted.directory
                ),
                // To go on would be to serve a client who has been shut out.
                Err(cause) => self.tasks.fail(cause),
            }
        }
    }
}

/// For each service of `config`, fails where opening it would, and changes nothing.
pub(crate) fn rehearse(
    config: &Config,
    instance: &tearless_onion::Config,
    disk: &mut Rehearsal,
) -> Vec<anyhow::Result<()>> {
    let mut addresses = Vec::new();
    let rehearse = |wanted: &tearless_torrc::Service| {
        let directory = &wanted.directory;
        wanted.rehearse_directory(disk)?;
        match wanted.service_config().check(instance)? {
            Some(address) => claim_address(&mut addresses, address, &resolve(directory)),
            None => disk
                .check_space(directory)
                .map_err(|error| KeyError::Write(directory.join(SECRET_KEY), error).into()),
        }
    };
    config.services.iter().map(rehearse).collect()
}

fn claim_address(taken: &mut Vec<HsId>, address: HsId, directory: &Path) -> anyhow::Result<()> {
    ensure!(
        !taken.contains(&address),
        "{directory:?} holds the key of another service here. Remove one of the two."
    );
    taken.push(address);
    Ok(())
}

/// Returns how many were stopped.
fn stop_where(hosted: &mut Vec<Hosted>, why: &str, is_meant: impl Fn(&Hosted) -> bool) -> usize {
    let mut count = 0;
    for removed in hosted.extract_if(.., |hosted| is_meant(hosted)) {
        removed.service.stop();
        tracing::info!("{} has stopped, because {why}.", removed.name());
        count += 1;
    }
    count
}

/// A service that was public and has just been given clients keeps them.
fn roll_back(service: &Service, old_config: &ServiceConfig) -> anyhow::Result<()> {
    let mut config = old_config.clone();
    if config.authorized_clients.is_none() {
        let room = room_for_clients(config.introduction_points);
        let clients = service.config().authorized_clients;
        config.authorized_clients =
            clients.map(|all| if all.len() <= room { all } else { Vec::new() });
    }
    reconfigure(service, &config)
}

/// Only a restart opens a private service. After a rollback one may be private though the running
/// configuration says that it is public, and then no clients means nobody. Nor does a running
/// service forget a revocation, though its record may be out of reach.
pub(crate) fn reconfigure(service: &Service, config: &ServiceConfig) -> anyhow::Result<()> {
    let directory = config.directory().unwrap_or(Path::new(""));
    let mut kept_private = config.clone();
    if config.authorized_clients.is_none() && service.config().authorized_clients.is_some() {
        tracing::warn!(
            "The service in {directory:?} has become private and has no client key, so nobody can \
             connect. Add a key, or restart to open it to everyone."
        );
        kept_private.authorized_clients = Some(Vec::new());
    }
    let mut earlier = service.config().revoked_clients;
    earlier.retain(|key| !config.revoked_clients.contains(key));
    kept_private.revoked_clients.extend(earlier);
    let revoked = &kept_private.revoked_clients;
    if !revoked.is_empty() {
        kept_private
            .authorized_clients
            .get_or_insert_default()
            .retain(|key| !revoked.contains(key));
    }
    let cluster = service.config().cluster;
    if cluster.is_some() != config.cluster.is_some() {
        kept_private.cluster = cluster;
    }
    let outcome = service.reconfigure(kept_private);
    outcome.with_context(|| format!("Cannot change the service in {directory:?}"))
}

/// A key that has gone may only be out of reach for now, so its service goes on.
fn has_another_key(directory: &Path, running: &Service) -> bool {
    let is_delegated = running.status().delegation.is_some();
    let Some(address) = address_in(directory) else {
        let path = directory.join(if is_delegated { Delegation::FILE } else { SECRET_KEY });
        tracing::warn!(
            "{path:?} is missing or unusable. Its service keeps its address until the daemon stops; \
             restore the key, or remove the service from the torrc."
        );
        return false;
    };
    if running.address() == address && !is_delegated && !holds(directory, SECRET_KEY) {
        tracing::warn!(
            "The service in {directory:?} still has its identity key in memory. Restart the daemon \
             to run it on the delegation."
        );
    }
    running.address() != address
}

fn resolve(directory: &Path) -> PathBuf {
    directory.canonicalize().unwrap_or_else(|_| directory.to_owned())
}
