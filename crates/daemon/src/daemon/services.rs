//! The onion services that are hosted: those of the torrc, and those that controllers have added.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, ensure};
use tearless_circuits::Network;
use tearless_dir::key_file;
use tearless_host::{lock, off_reactor};
use tearless_service::{Passes, Service};
use tor_hscrypto::pk::HsId;

use super::tasks::{Task, Tasks};
use crate::control::Events;
use crate::roles;
use crate::status::History;
use tearless_torrc::Config;

pub(crate) struct Services {
    network: Network,
    events: Events,
    tasks: Tasks,
    hosted: Mutex<Vec<Hosted>>,
}

/// Who can remove a service.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    Torrc,
    /// The one on the connection with this number.
    Controller(u64),
    /// Any controller.
    Detached,
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub service: Service,
    pub owner: Owner,
    pub config: tearless_service::Config,
    pub history: History,
}

impl Entry {
    pub(crate) fn new(service: Service, owner: Owner, config: tearless_service::Config) -> Self {
        Self { service, owner, config, history: History::default() }
    }

    fn apply(&self) -> anyhow::Result<()> {
        let directory = self.config.directory.as_deref().unwrap_or(Path::new(""));
        let changed = self.service.reconfigure(self.config.clone());
        changed.with_context(|| format!("Cannot change the service in {directory:?}"))
    }
}

struct Hosted {
    entry: Entry,
    running: Option<Task>,
    reporting_passes: Option<Task>,
}

/// Another service has the address.
pub(crate) struct Collision;

impl Services {
    pub(super) fn new(network: Network, events: Events, tasks: Tasks) -> Self {
        Self { network, events, tasks, hosted: Mutex::default() }
    }

    /// A reload holds this while it waits for the disk, which circuits must not.
    fn hosted(&self) -> MutexGuard<'_, Vec<Hosted>> {
        self.hosted.try_lock().ok().unwrap_or_else(|| off_reactor(|| lock(&self.hosted)))
    }

    pub(crate) fn all(&self) -> Vec<Entry> {
        self.hosted().iter().map(|hosted| hosted.entry.clone()).collect()
    }

    pub(crate) fn issuers(&self) -> Vec<Passes> {
        self.hosted().iter().filter_map(|hosted| hosted.entry.service.passes()).collect()
    }

    pub(crate) fn add(&self, entry: Entry) -> Result<(), Collision> {
        let mut hosted = self.hosted();
        if hosted.iter().any(|other| other.entry.service.address() == entry.service.address()) {
            return Err(Collision);
        }
        hosted.push(self.host(entry));
        Ok(())
    }

    /// Returns whether there was such a service.
    pub(crate) fn remove(&self, is_meant: impl Fn(Owner, HsId) -> bool) -> bool {
        let mut hosted = self.hosted();
        let before = hosted.len();
        hosted.retain(|Hosted { entry, .. }| !is_meant(entry.owner, entry.service.address()));
        hosted.len() < before
    }

    pub(super) fn clear(&self) {
        self.remove(|_, _| true);
    }

    /// Makes the torrc's services those of `config`. None changes unless `last_step` works, and
    /// after an error all are as they were.
    pub(super) fn follow(
        &self,
        config: &Config,
        last_step: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut hosted = self.hosted();
        let is_listed = |hosted: &Hosted| hosted.entry.owner == Owner::Torrc;
        let directories: Vec<_> = hosted
            .iter()
            .map(|hosted| hosted.entry.config.directory.as_deref().map(resolve))
            .collect();
        let mut addresses: Vec<_> = hosted
            .iter()
            .filter(|old| !is_listed(old))
            .map(|old| old.entry.service.address())
            .collect();
        let mut plan = Vec::new();
        for wanted in &config.services {
            wanted.prepare_directory(config.single_onion)?;
            let settings = roles::service(config, wanted);
            let directory = resolve(&wanted.directory);
            let index = directories.iter().position(|old| old.as_ref() == Some(&directory));
            let index = index.filter(|&index| !has_another_key(&directory, &hosted[index].entry));
            let service = match index {
                Some(index) => hosted[index].entry.service.clone(),
                None => Service::open(settings.clone(), self.network.clone())?,
            };
            ensure!(
                !addresses.contains(&service.address()),
                "{directory:?} holds the key of another service here. Remove one of the two."
            );
            wanted.record_access(service.address());
            addresses.push(service.address());
            plan.push((index, Entry::new(service, Owner::Torrc, settings)));
        }
        last_step()?;
        let staying = plan.iter().filter(|(index, _)| index.is_some());
        if let Err(error) = staying.map(|(_, entry)| entry).try_for_each(Entry::apply) {
            if let Err(cause) = hosted.iter().try_for_each(|old| old.entry.apply()) {
                self.tasks.fail(cause.context("Cannot go back to the old configuration"));
            }
            return Err(error);
        }

        let mut old: Vec<_> = hosted.drain(..).map(Some).collect();
        let kept: Vec<_> = plan.iter().map(|(index, _)| old[(*index)?].take()).collect();
        let added: Vec<_> = old.into_iter().flatten().filter(|old| !is_listed(old)).collect();
        hosted.extend(kept.into_iter().zip(plan).map(|(kept, (_, entry))| {
            let Some(mut kept) = kept else { return self.host(entry) };
            kept.entry.config = entry.config;
            self.report_passes(&mut kept);
            kept
        }));
        hosted.extend(added);
        Ok(())
    }

    /// Gives the torrc's services the authorised clients that they have in `config`, which is the
    /// running configuration in all else.
    pub(super) fn follow_revocations(&self, config: &Config) {
        for Hosted { entry, .. } in self.hosted().iter_mut() {
            let directory = entry.config.directory.as_ref();
            let Some(wanted) = config.services.iter().find(|it| Some(&it.directory) == directory)
            else {
                continue;
            };
            if entry.config.authorized_clients == wanted.authorized_clients {
                continue;
            }
            entry.config.authorized_clients.clone_from(&wanted.authorized_clients);
            match entry.apply() {
                Ok(()) => tracing::info!(
                    "The onion service in {:?} now admits only clients whose keys it still lists.",
                    wanted.directory
                ),
                // To go on would be to serve a client who has been shut out.
                Err(cause) => self.tasks.fail(cause),
            }
        }
    }

    fn host(&self, entry: Entry) -> Hosted {
        let running = Some(self.tasks.keep("onion service", entry.service.clone().run()));
        let mut hosted = Hosted { entry, running, reporting_passes: None };
        self.report_passes(&mut hosted);
        hosted
    }

    fn report_passes(&self, hosted: &mut Hosted) {
        if let (None, Some(passes)) = (&hosted.reporting_passes, hosted.entry.service.passes()) {
            let report = self.events.clone().follow_passes(passes.address(), passes.events());
            hosted.reporting_passes = Some(self.tasks.keep("pass reporter", report));
        }
    }
}

/// Open streams go on, but a visitor who is still there can open no more: the backend's port may
/// soon be another program's.
impl Drop for Hosted {
    fn drop(&mut self) {
        self.running = None;
        self.reporting_passes = None;
        self.entry.service.stop_hosting();
    }
}

/// A key that has gone may only be out of reach for now, so its service goes on.
fn has_another_key(directory: &Path, running: &Entry) -> bool {
    let path = directory.join(tearless_torrc::directories::SECRET_KEY);
    let found =
        key_file::read(&path).ok().flatten().and_then(|file| key_file::parse_ed25519(&file));
    let Some(keypair) = found else {
        tracing::warn!(
            "{path:?} is missing or unusable. Its service keeps its address until the daemon stops; \
             restore the key, or remove the service from the torrc."
        );
        return false;
    };
    running.service.address() != HsId::from(*keypair.public().as_bytes())
}

fn resolve(directory: &Path) -> PathBuf {
    directory.canonicalize().unwrap_or_else(|_| directory.to_owned())
}
