//! The clients and services on a testbed. Each has a host and a directory of its own.

use std::time::Duration;

use anyhow::{Context, Result};
use tearless_channel::events::{CircuitStatus, EventKind};
use tearless_channel::{Role, Stream};
use tearless_circuits::{Config, Network};
use tearless_client::{Client, PassConfig};
use tearless_service::{Backend, Service};
use tempfile::TempDir;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::Testbed;
use crate::latency::links::{State, Switch};
use crate::latency::{Setup, Shortcut, publication, shortcuts};
use crate::public_rules;

const PORT: u16 = 80;
const SERVICE_DIRECTORY: &str = "service";
/// Where in that directory a service keeps its introduction points (`docs/reference/files.md`).
const KEPT_POINTS: &str = "introduction_points";

/// The links, tasks and directory of one client or service. Dropping it is like `kill -9`: its links
/// are cut before it can send anything more.
struct Machine {
    _switch: Switch,
    tasks: JoinSet<()>,
    home: TempDir,
}

pub(in crate::latency) struct TestClient {
    pub(in crate::latency) network: Network,
    client: Client,
    _machine: Machine,
}

pub(in crate::latency) struct TestService {
    pub(in crate::latency) network: Network,
    pub(in crate::latency) service: Service,
    failing_uploads: f64,
    machine: Machine,
}

impl Testbed {
    fn machine(&self, setup: &Setup, home: Option<TempDir>) -> Result<(Machine, Network)> {
        let home = home.map_or_else(|| TempDir::new_in(self.directory.path()), Ok)?;
        let switch = Switch::new(State::Up);
        let network = Network::new(Config {
            host: self.links.host(public_rules::address_of(home.path()).into(), &switch),
            tuning: shortcuts::tuning(&setup.shortcuts),
            ..Config::new(self.embedded.authorities().clone(), home.path().to_owned())
        })?;
        Ok((Machine { _switch: switch, tasks: JoinSet::new(), home }, network))
    }

    /// A new client that has settled.
    pub(in crate::latency) async fn client(&self, setup: &Setup) -> Result<TestClient> {
        let (mut machine, network) = self.machine(setup, None)?;
        let passes = PassConfig::off();
        let config =
            tearless_client::Config { passes, timeout: setup.timeout, ..Default::default() };
        let client = Client::new(network.clone(), config);
        machine.tasks.spawn(network.clone().run());
        timeout(setup.timeout, network.directory().view())
            .await
            .context("a client got no directory in time")?;
        // It waits up to a second more, so that samples do not keep step with anything that ticks.
        sleep(setup.settle() + Duration::from_millis(rand::random_range(0..1000))).await;
        Ok(TestClient { network, client, _machine: machine })
    }

    /// A service that has its keys, new unless `home` holds some, and is yet to start.
    pub(in crate::latency) fn service(
        &self,
        setup: &Setup,
        home: Option<TempDir>,
    ) -> Result<TestService> {
        let (machine, network) = self.machine(setup, home)?;
        let keys = machine.home.path().join(SERVICE_DIRECTORY);
        std::fs::create_dir_all(&keys).with_context(|| format!("cannot create {keys:?}"))?;
        let config = tearless_service::Config::new(keys, vec![(PORT, Backend::Tcp(self.backend))]);
        let service = Service::open(config, network.clone())?;
        Ok(TestService { network, service, failing_uploads: setup.failing_uploads, machine })
    }

    /// A new service and a new client. If samples shared a service, its guard, vanguards and
    /// introduction points would tilt them all the same way.
    pub(in crate::latency) async fn pair(
        &self,
        setup: &Setup,
    ) -> Result<(TestService, TestClient)> {
        tokio::try_join!(self.running_service(setup), self.client(setup))
    }

    /// A new service that has published, and settled.
    pub(in crate::latency) async fn running_service(&self, setup: &Setup) -> Result<TestService> {
        let mut server = self.service(setup, None)?;
        let milestones = publication::start_and_follow(&mut server, setup.timeout).await;
        milestones.first_upload.context("the service published nothing in time")?;
        sleep(setup.settle()).await;
        Ok(server)
    }
}

impl TestClient {
    /// A stream on a new circuit.
    pub(in crate::latency) async fn connect(&self, service: &Service) -> Result<Stream, String> {
        self.client.visit(service.address(), PORT).await.map_err(|error| error.failure.to_string())
    }
}

impl TestService {
    /// Starts it, and says when.
    pub(in crate::latency) fn start(&mut self) -> Instant {
        let started = Instant::now();
        let tasks = &mut self.machine.tasks;
        if self.failing_uploads > 0.0 {
            tasks.spawn(break_uploads(self.network.clone(), self.failing_uploads));
        }
        tasks.spawn(self.network.clone().run());
        tasks.spawn(self.service.clone().run());
        started
    }

    /// Ends it at once, and returns its directory, in which the introduction points are kept
    /// only if `setup` takes that shortcut.
    pub(in crate::latency) async fn kill(self, setup: &Setup) -> Result<TempDir> {
        let Machine { _switch, mut tasks, home } = self.machine;
        drop(_switch);
        tasks.shutdown().await;
        if !setup.shortcuts.contains(&Shortcut::KeptPoints) {
            let kept = home.path().join(SERVICE_DIRECTORY).join(KEPT_POINTS);
            std::fs::remove_dir_all(&kept).with_context(|| format!("cannot remove {kept:?}"))?;
        }
        Ok(home)
    }
}

/// Closes `share` of the circuits to directories when they are half built.
fn break_uploads(network: Network, share: f64) -> impl Future<Output = ()> {
    let mut events = network.events().subscribe();
    async move {
        loop {
            let change = match events.recv().await.map(|event| event.kind) {
                Ok(EventKind::Circuit(change)) if change.role == Role::ServiceDirectory => change,
                Err(RecvError::Closed) => return,
                _ => continue,
            };
            let is_half_built = change.status == CircuitStatus::Extended && change.path.len() == 2;
            if is_half_built && rand::random_bool(share) {
                let found = network.circuits().into_iter().find(|(id, _)| *id == change.id);
                if let Some((_, circuit)) = found {
                    circuit.close();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the shortcut gains in time depends on the paths that are drawn, so this looks at the files.
    #[tokio::test(start_paused = true)]
    async fn a_killed_service_keeps_its_introduction_points_only_with_that_shortcut() {
        let mut setup = Setup { relays: 6, ..Setup::in_virtual_time() };
        let testbed = Testbed::start(&setup).await.unwrap();
        let kept_files = async |setup: &Setup| {
            let home = testbed.running_service(setup).await.unwrap().kill(setup).await.unwrap();
            let kept = home.path().join(SERVICE_DIRECTORY).join(KEPT_POINTS);
            kept.read_dir().map_or(0, Iterator::count)
        };
        assert!(kept_files(&setup).await >= 3);
        setup.shortcuts.remove(&Shortcut::KeptPoints);
        assert_eq!(kept_files(&setup).await, 0);
    }
}
