//! Changes a running service's authorised clients, and makes each revocation last
//! (`docs/guide/private-services.md`).

use std::fs::File;
use std::path::Path;
use std::sync::Weak;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tearless_host::descriptors::HeldDescriptor;
use tearless_host::lock;
use tearless_onion::keys::ClientPublicKey;
use tearless_onion::service::marks::AUTHORIZED_CLIENTS;
use tearless_onion::{Service, ServiceConfig};
use tearless_torrc::clients::{self, Client, Listed, REVOKED};

use super::Daemon;
use crate::services;

/// How often the news from the other members of a cluster is looked at.
const CLUSTER_INTERVAL: Duration = Duration::from_secs(1);

/// A shared lock on the directory of a private service. By it a command that revokes a client can
/// tell that there is a daemon which it has failed to find.
pub(super) struct InUse {
    _locked: File,
    _counted: HeldDescriptor,
}

impl InUse {
    fn mark(directory: &Path) -> Option<Self> {
        let file = File::open(directory).ok()?;
        file.try_lock_shared().ok()?;
        Some(Self { _locked: file, _counted: HeldDescriptor::count() })
    }
}

/// Whom a private service on a delegation admits before a change.
pub(super) struct Audience {
    service: Service,
    clients: Vec<ClientPublicKey>,
    delegation_ends: SystemTime,
}

impl Daemon {
    /// Has a service admit those whom its directory now lists. The torrc is not read.
    pub(super) fn follow_clients(&self, service: &Service) -> Result<()> {
        let config = service.config();
        let directory = config.directory().context("a controller's service has no directory")?;
        self.exclusively(|| {
            let (config, outcome) = self.config.reread_client_keys(directory);
            self.services.follow_revocations(&config);
            outcome
        })
    }

    /// Shuts `client` out for good. A circuit names no client, so all of the service's are ended,
    /// even if a reload has dropped the key already, since that ends none. Returns their number.
    pub(super) fn revoke_client(&self, service: &Service, client: &Client) -> Result<usize> {
        self.exclusively(|| {
            let recorded = self.record_revocation(service, client);
            self.revoke_client_keys();
            let count = service.disconnect_visitors();
            recorded.map(|()| count)
        })
    }

    /// The service shuts the client out even if no record can be written.
    fn record_revocation(&self, service: &Service, client: &Client) -> Result<()> {
        let mut config = service.config();
        let directory = config.directory().context("a controller's service has no directory")?;
        let data = &self.config.get().data_directory;
        let on_machine =
            clients::revoke_on_machine(data, service.address(), std::slice::from_ref(client));
        // The directory may be mounted read-only, so one record is enough.
        let recorded = clients::revoke(directory, client).or(on_machine);
        tracing::info!("A client of the onion service in {directory:?} is revoked.");
        config.revoked_clients.retain(|key| *key != client.key);
        config.revoked_clients.insert(0, client.key);
        if let Err(cause) = services::reconfigure(service, &config) {
            // To go on would be to serve a client who has been shut out.
            self.tasks.fail(cause);
        }
        recorded.context("the client is shut out only until the daemon stops")
    }

    /// The private services that have a directory, with their settings.
    fn private_services(&self) -> impl Iterator<Item = (Service, ServiceConfig)> {
        let all =
            self.services.all().into_iter().map(|it| (it.service.clone(), it.service.config()));
        all.filter(|(_, config)| {
            config.authorized_clients.is_some() && config.directory().is_some()
        })
    }

    pub(super) fn delegated_audiences(&self) -> Vec<Audience> {
        let audience = |(service, config): (Service, ServiceConfig)| {
            let delegation_ends = service.status().delegation?.ends;
            Some(Audience { service, clients: config.authorized_clients?, delegation_ends })
        };
        self.private_services().filter_map(audience).collect()
    }

    /// Brings the records up to date after any change of the configuration.
    pub(super) fn settle_clients(&self, before: Vec<Audience>) {
        before.iter().for_each(|audience| self.revoke_deleted_keys(audience));
        let data = &self.config.get().data_directory;
        let mut in_use = Vec::new();
        for (service, config) in self.private_services() {
            let Some(directory) = config.directory() else { continue };
            in_use.extend(InUse::mark(directory));
            let revoked = clients::revoked(&[directory.join(REVOKED)]).unwrap_or_default();
            // A delegation from the time when the service was public must not open it again.
            if (!revoked.is_empty() || service.status().delegation.is_some())
                && let Err(error) = clients::revoke_on_machine(data, service.address(), &revoked)
            {
                tracing::warn!("An older copy of {directory:?} could undo revocations: {error:#}.");
            }
        }
        *lock(&self.directories_in_use) = in_use;
    }

    /// The machine that delegates still lists a key that is deleted here, and would bring it back. A
    /// key that goes as a new delegation comes was not deleted, but left out of that.
    fn revoke_deleted_keys(&self, Audience { service, clients, delegation_ends }: &Audience) {
        let config = service.config();
        let (Some(directory), Some(admitted)) = (config.directory(), &config.authorized_clients)
        else {
            return;
        };
        let is_known = |key| admitted.contains(key) || config.revoked_clients.contains(key);
        let gone: Vec<_> = clients.iter().filter(|key| !is_known(*key)).collect();
        if gone.is_empty() {
            return;
        }
        let listed = Listed::read(directory);
        // A directory that is being replaced, or has been misnamed, revokes nobody.
        let is_whole = directory.join(AUTHORIZED_CLIENTS).is_dir()
            && listed.skipped.is_empty()
            && listed.unreadable.is_empty();
        let on_disk = tearless_onion::keys::Delegation::read(directory).ok().flatten();
        if !is_whole || on_disk.is_none_or(|it| it.ends() != *delegation_ends) {
            return;
        }
        for key in gone.into_iter().filter(|key| listed.clients.iter().all(|it| it.key != **key)) {
            if let Err(error) = self.record_revocation(service, &Client::new("", *key)) {
                tracing::warn!("In {directory:?}, {error:#}.");
            }
        }
    }

    /// Revokes each client whom another member of a cluster has revoked. Never returns.
    pub(super) async fn follow_cluster_revocations(daemon: Weak<Self>) {
        loop {
            tokio::time::sleep(CLUSTER_INTERVAL).await;
            let Some(daemon) = daemon.upgrade() else { continue };
            let clustered = daemon.private_services().filter(|(_, it)| it.cluster.is_some());
            clustered.for_each(|(service, config)| daemon.heed_cluster(&service, &config));
        }
    }

    fn heed_cluster(&self, service: &Service, config: &ServiceConfig) {
        let (Some(directory), Some(cluster)) = (config.directory(), service.status().cluster)
        else {
            return;
        };
        for key in cluster.revoked_elsewhere {
            if config.revoked_clients.contains(&key) {
                continue;
            }
            let listed = Listed::read(directory).clients.into_iter().find(|it| it.key == key);
            let client = listed.unwrap_or_else(|| Client::new("", key));
            if let Err(error) = self.revoke_client(service, &client) {
                tracing::warn!("In {directory:?}, {error:#}.");
            }
        }
    }
}
