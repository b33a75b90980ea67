//! What the daemon does for each request on its command socket.

use std::ffi::OsString;
use std::path::{self, Path};
use std::sync::Weak;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, to_value};
use tearless_onion::Service;
use tearless_onion::keys::ClientPublicKey;
use tearless_onion::service::GrantError;
use tearless_onion::wallet::MAX_BATCH;
use tearless_torrc::clients::Client;
use tearless_torrc::directories::is_same;
use tearless_torrc::locate;

use super::Daemon;
use crate::command::{HostedService, Obey, Request, Setup};
use crate::drain;
use crate::grant::{Grant, Granted};

impl Obey for Weak<Daemon> {
    fn obey(&self, request: Request) -> Result<Value> {
        let daemon = self.upgrade().context("the daemon is stopping")?;
        Ok(match request {
            Request::Setup => to_value(daemon.setup())?,
            Request::Services => to_value(daemon.hosted_services())?,
            Request::Ports => daemon.exclusively(|| daemon.ports()).into(),
            Request::Disconnect { service } => daemon.disconnect_visitors(service)?.into(),
            Request::Drain { .. } => Value::Null,
            Request::FollowClients { service } => {
                daemon.follow_clients(&daemon.service(service)?).map(Value::from)?
            }
            Request::RevokeClient { service, name, key } => {
                let key = ClientPublicKey::from_bytes(key).context("that is no client's key")?;
                daemon.revoke_client(&daemon.service(service)?, &Client::new(&name, key))?.into()
            }
            Request::RotatePassKey { service } => {
                daemon.rotate_pass_key(service).map(Value::from)?
            }
            Request::GrantPasses { circuit, count } => {
                to_value(daemon.grant_passes(Grant { circuit, count })?)?
            }
        })
    }

    fn drain(&self, limit: Duration) {
        if let Some(daemon) = self.upgrade() {
            drain::then_exit(&daemon.services, &daemon.tasks, limit, "Drained as asked");
        }
    }
}

impl Daemon {
    fn setup(&self) -> Setup {
        Setup {
            torrc: self.config.torrc_path().as_deref().map(absolute),
            wallet_lines: locate::wallet_lines(&self.config.snapshot().settings),
        }
    }

    fn ports(&self) -> Vec<u16> {
        let config = self.config.get();
        let or_ports = config.relay.iter().flat_map(|relay| &relay.listen);
        or_ports.map(|address| address.port()).chain(self.listeners.ports()).collect()
    }

    fn hosted_services(&self) -> Vec<HostedService> {
        let blocks = locate::service_lines(&self.config.snapshot().settings);
        let describe = |service: &Service| {
            let config = service.config();
            let block = config.directory().and_then(|directory| {
                let spelt_alike = blocks.iter().find(|it| it.directory == directory);
                spelt_alike.or_else(|| blocks.iter().find(|it| is_same(&it.directory, directory)))
            });
            let clients = config.authorized_clients.as_ref();
            HostedService {
                identity: *service.address().as_ref(),
                directory: config.directory().map(absolute),
                lines: block.map(|it| it.lines.clone()).unwrap_or_default(),
                clients: clients.map(|all| all.iter().map(|key| *key.as_bytes()).collect()),
            }
        };
        self.services.all().iter().map(|hosted| describe(&hosted.service)).collect()
    }

    fn service(&self, identity: [u8; 32]) -> Result<Service> {
        let found = self.services.with_address(identity.into());
        found.context("this daemon hosts no such service; tearless status lists those that it does")
    }

    /// Returns how many circuits were ended. Revocations come first, or a client could come back
    /// before a reload shuts it out.
    fn disconnect_visitors(&self, identity: [u8; 32]) -> Result<usize> {
        let service = self.service(identity)?;
        self.exclusively(|| self.revoke_client_keys());
        let count = service.disconnect_visitors();
        tracing::info!("Ended {count} circuits of an onion service's visitors, as asked.");
        Ok(count)
    }

    fn rotate_pass_key(&self, identity: [u8; 32]) -> Result<()> {
        let service = self.service(identity)?;
        ensure!(
            service.config().passes.is_some(),
            "that service has no passes; set HiddenServiceOnionPass to pow or application"
        );
        Ok(service.rotate_pass_key()?)
    }

    /// A circuit's number does not name its service, so each is tried.
    fn grant_passes(&self, grant: Grant) -> Result<Granted> {
        ensure!(
            (1..=MAX_BATCH as u32).contains(&grant.count),
            "the count is from 1 to {MAX_BATCH}"
        );
        let all = self.services.all();
        ensure!(
            all.iter().any(|hosted| hosted.service.config().passes.is_some()),
            "no service has passes; set HiddenServiceOnionPass to application"
        );
        for hosted in all {
            match grant.make_at(&hosted.service) {
                Err(GrantError::UnknownCircuit) => {}
                outcome => return outcome.context("Not granted"),
            }
        }
        bail!("No visitor has that circuit")
    }
}

fn absolute(path: &Path) -> OsString {
    path::absolute(path).unwrap_or_else(|_| path.to_owned()).into()
}
