//! What the handles on one instance share: its network and its client, and the tasks that run them.
//!
//! No task of an instance holds a [`Tor`](crate::Tor) or a [`Service`](crate::Service). So when the
//! program drops its last handle, nothing is left to keep the instance alive.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use tearless_circuits::Network;
use tearless_client::Client;
use tearless_host::{Task, lock};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tor_hscrypto::pk::HsId;

use crate::config::Config;
use crate::directory::{DirectoryLock, StartError};
use crate::events::announce_consensuses;

/// A task without which the instance is half dead has ended. Drop the instance, and start another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "The {task} task {}. This is a bug; please report it.",
    if *has_panicked { "panicked" } else { "ended" }
)]
pub struct TaskFailure {
    task: &'static str,
    has_panicked: bool,
}

pub(crate) struct Instance {
    /// The settings with which it was started. Only the fixed ones are still sure to be in force.
    pub(crate) first_config: Config,
    threads: AtomicUsize,
    pub(crate) network: Network,
    pub(crate) client: Client,
    pub(crate) runtime: Handle,
    pub(crate) failure: watch::Sender<Option<TaskFailure>>,
    pub(crate) has_stopped: watch::Sender<bool>,
    /// `None` once it has stopped.
    pub(crate) running: Mutex<Option<Running>>,
}

/// All that ends when the instance stops.
pub(crate) struct Running {
    /// It is started when the instance is first online.
    network: Option<Task>,
    pub(crate) others: Vec<Task>,
    pub(crate) services: HashMap<HsId, RunningService>,
    directory: DirectoryLock,
}

/// A service that has been started. Dropping this stops it.
pub(crate) struct RunningService {
    pub(crate) service: tearless_service::Service,
    pub(crate) directory: Option<PathBuf>,
    pub(crate) _task: Task,
}

impl Drop for RunningService {
    fn drop(&mut self) {
        self.service.stop_hosting();
    }
}

impl Instance {
    pub(crate) fn start(config: Config, directory: DirectoryLock) -> Result<Self, StartError> {
        let runtime = Handle::try_current().map_err(|_| StartError::NoRuntime)?;
        let network = Network::new(config.for_network());
        let network = network.map_err(|error| StartError::Guards(error.into()))?;
        let instance = Self {
            client: Client::new(network.clone(), config.for_client()),
            threads: config.threads.into(),
            first_config: config,
            network,
            runtime,
            failure: watch::Sender::new(None),
            has_stopped: watch::Sender::new(false),
            running: Mutex::new(None),
        };
        let others = vec![
            instance.keep("wallet", instance.client.clone().keep_wallet_pruned()),
            instance.keep("consensus", announce_consensuses(instance.network.clone())),
        ];
        *lock(&instance.running) =
            Some(Running { network: None, others, services: HashMap::new(), directory });
        instance.apply(&instance.first_config);
        Ok(instance)
    }

    /// Puts the settings that can change into force.
    pub(crate) fn apply(&self, config: &Config) {
        let mut running = lock(&self.running);
        let Some(running) = running.as_mut() else { return };
        // Going offline comes first and going online last, so that nothing is dialled under settings
        // that were never meant to be online.
        if config.offline {
            self.network.set_offline(true);
        }
        let mut network = config.for_network();
        network.host = self.first_config.host.clone();
        self.network.reconfigure(network);
        self.client.reconfigure(config.for_client());
        self.network.budget().set_limit(config.memory_limit);
        self.threads.store(config.threads, Relaxed);
        running.services.values().for_each(|hosted| hosted.service.set_threads(config.threads));
        self.network.set_avoids_disk_writes(config.avoid_disk_writes);
        self.network.set_offline(config.offline);
        if !config.offline && running.network.is_none() {
            running.network = Some(self.keep("network", self.network.clone().run()));
        }
    }

    /// The [`Config::threads`] in force.
    pub(crate) fn threads(&self) -> usize {
        self.threads.load(Relaxed)
    }

    /// Runs `work`, which should never end. If it ends or panics, the instance has failed.
    pub(crate) fn keep(
        &self,
        task: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Task {
        let failure = self.failure.clone();
        let _inside = self.runtime.enter();
        Task::spawn(AssertUnwindSafe(work).catch_unwind().map(move |outcome| {
            let has_panicked = outcome.is_err();
            failure.send_modify(|first| {
                first.get_or_insert(TaskFailure { task, has_panicked });
            });
        }))
    }

    /// Ends every task, saves what the next start needs, and only then lets the directory go.
    pub(crate) fn stop(&self) {
        let Some(Running { network, others, services, directory }) = lock(&self.running).take()
        else {
            return;
        };
        let _inside = self.runtime.enter();
        drop((services, others, network));
        // The record of links must be written while they are still open.
        self.network.save_for_exit();
        self.client.save_for_exit();
        self.network.stop();
        drop(directory);
        self.has_stopped.send_replace(true);
    }

    /// Waits until it has stopped.
    pub(crate) async fn stopped(&self) {
        drop(self.has_stopped.subscribe().wait_for(|&has_stopped| has_stopped).await);
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.stop();
    }
}
