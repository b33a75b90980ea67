//! The running daemon, and how it moves from one configuration to the next.
//!
//! A change does whatever can fail first, and closes nothing until all of that has worked. What
//! the new configuration leaves as it was is kept, with its connections. A change never waits, so
//! it cannot be cancelled half-way.

mod clients;
mod commands;

use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, anyhow, ensure};
use tearless_host::{Task, lock};
use tearless_onion::config::DirectoryLock;
use tearless_onion::{Service, Tor};
use tearless_torrc::controller::Change;
use tearless_torrc::directories::{PRIVATE_MODE, make_private};
use tearless_torrc::{Config, Entry};

use crate::control::{self, ChangeError, Event, Signal, Subscribers};
use crate::dispatch::Dispatcher;
use crate::keyring::Keyring;
use crate::listeners::{Listener, Listeners, Purpose};
use crate::metrics::Exporter;
use crate::running_config::{Candidate, RunningConfig};
use crate::services::Services;
use crate::socket::{ListenerKind, Socket};
use crate::status::{self, Reporter};
use crate::tasks::Tasks;
use crate::{applications, command, grant, metrics, supervisor};

/// tor's words for a listener that cannot be opened.
pub(crate) const BIND_FAILURE: &str = "Failed to bind one of the listener ports";

/// The parts of a daemon. Each is given those of the others that it needs, and never the whole.
pub(crate) struct Daemon {
    pub(crate) tor: Tor,
    pub(crate) config: RunningConfig,
    pub(crate) services: Services,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) listeners: Arc<Listeners>,
    pub(crate) subscribers: Subscribers,
    pub(crate) reporter: Reporter,
    pub(crate) control: Arc<control::Context>,
    pub(crate) tasks: Tasks,
    control_files: control::Files,
    exporter: Arc<Exporter>,
    background: Mutex<Background>,
    directories_in_use: Mutex<Vec<clients::InUse>>,
    this: Weak<Self>,
}

/// The tasks that belong to no listener.
#[derive(Default)]
struct Background {
    permanent: Vec<Task>,
    /// Runs only while `__OwningControllerProcess` is set.
    owner_watch: Option<Task>,
    /// Runs only while a service is in a cluster.
    revocation_watch: Option<Task>,
    has_stopped: bool,
}

impl Daemon {
    /// Nothing listens or dials until [`Self::start`] has succeeded.
    pub(crate) fn new(
        config: RunningConfig,
        directory_lock: DirectoryLock,
        subscribers: Subscribers,
    ) -> anyhow::Result<Arc<Self>> {
        let mut tor_config = config.get().tor_config();
        tor_config.offline = true;
        let tor = Tor::with_lock(tor_config, directory_lock)?;
        let tasks = Tasks::default();
        let services = Services::new(tor.clone(), tasks.clone());
        let keyring = Arc::new(Keyring::new(tor.clone()));
        let listeners = Arc::new(Listeners::default());
        let reporter = Reporter::new(tor.inspect(), services.clone(), config.clone());
        let exporter = Arc::new(Exporter::new(tor.inspect(), services.clone()));
        Ok(Arc::new_cyclic(|daemon: &Weak<Self>| {
            let control = Arc::new(control::Context {
                tor: tor.clone(),
                config: config.clone(),
                services: services.clone(),
                keyring: keyring.clone(),
                listeners: listeners.clone(),
                subscribers: subscribers.clone(),
                reporter: reporter.clone(),
                tasks: tasks.clone(),
                traffic: control::TrafficHistory::default(),
                reconfigurer: daemon.clone(),
            });
            Self {
                tor,
                config,
                services,
                keyring,
                listeners,
                subscribers,
                reporter,
                control,
                tasks,
                control_files: control::Files::default(),
                exporter,
                background: Mutex::default(),
                directories_in_use: Mutex::default(),
                this: daemon.clone(),
            }
        }))
    }

    /// Opens the listeners, hosts the services and joins the network.
    pub(crate) async fn start(self: &Arc<Self>) -> anyhow::Result<()> {
        let config = self.config.get();
        if let Some(relay) = &config.relay
            && !config.options.disable_network
        {
            self.tor.start_relay(relay.relay_config()?).await?;
        }
        let dispatcher = Dispatcher::new(
            &self.tor,
            self.services.clone(),
            self.subscribers.clone(),
            self.exporter.clone(),
        );
        let bandwidth =
            self.control.traffic.clone().record(self.tor.inspect(), self.subscribers.clone());
        let circuit_traffic =
            control::report_circuit_traffic(self.tor.inspect(), self.subscribers.clone());
        let stream_traffic = control::follow_streams(&self.tor.inspect(), self.subscribers.clone());
        let mut permanent = vec![
            self.tasks.keep("event dispatcher", dispatcher.run()),
            self.tasks.keep("bandwidth", bandwidth),
            self.tasks.keep("circuit traffic", circuit_traffic),
            self.tasks.keep("stream traffic", stream_traffic),
            self.tasks.keep("watchdog", supervisor::feed_watchdog()),
        ];
        match status::socket::open(&config.data_directory) {
            Ok(socket) => permanent.push(self.serve_status(socket)),
            Err(error) => tracing::warn!("tearless status will not find this daemon: {error:#}."),
        }
        match command::open(&config.data_directory) {
            Ok(socket) => permanent.push(self.serve_commands(socket)),
            Err(error) => tracing::warn!("No tearless command will reach this daemon: {error:#}."),
        }
        self.exclusively(|| {
            self.converge(&config)?;
            // Launchers wait for this line, even while the network is disabled.
            self.tor.inspect().announce_start();
            lock(&self.background).permanent = permanent;
            Ok(())
        })
    }

    /// Starts answering the controller at the other end of `__OwningControllerFD`.
    pub(crate) fn answer_owner(&self, socket: tokio::net::UnixStream) {
        let credentials = self.control_files.credentials(&self.config.get().control);
        tokio::spawn(control::serve_owner(socket, self.control.clone(), credentials));
    }

    /// Closes the listeners, removes their files and saves the guards and the wallet.
    pub(crate) fn stop(&self) {
        self.exclusively(|| {
            *lock(&self.background) = Background { has_stopped: true, ..Background::default() };
            self.listeners.close();
            self.services.remove("the daemon is exiting", |_| true);
            self.control_files.withdraw();
            self.tor.stop();
        });
    }

    /// Waits until the daemon is to exit, and returns the error that made it, if one did.
    pub(crate) async fn ending(&self) -> anyhow::Result<()> {
        tokio::select! {
            outcome = self.tasks.ending() => outcome,
            failure = self.tor.failed() => Err(anyhow!("{failure}")),
        }
    }

    /// Runs `change` while no other change does, so that each configuration is made from the one
    /// that it replaces.
    fn exclusively<T>(&self, change: impl FnOnce() -> T) -> T {
        let _fatal = self.tasks.fail_on_panic("change of configuration");
        self.config.exclusively(|| {
            let before = self.delegated_audiences();
            let outcome = change();
            self.settle_clients(before);
            outcome
        })
    }

    /// Shuts out the clients whose keys have been deleted, and changes nothing else.
    fn revoke_client_keys(&self) {
        self.services.follow_revocations(&self.config.revoke_client_keys());
    }

    fn reread_torrc(&self) -> Result<(), String> {
        let candidate = self.config.reload().map_err(|refusal| refusal.to_string())?;
        let applied = self.apply(candidate).map_err(|error| format!("{error:#}"));
        applied.inspect_err(|cause| tracing::warn!("{cause}"))
    }

    /// After an error the old configuration is still in force.
    fn apply(&self, candidate: Candidate) -> anyhow::Result<()> {
        let old = self.config.get();
        let new = candidate.config();
        ensure!(!lock(&self.background).has_stopped, "The daemon is stopping.");
        ensure!(
            old.relay.is_none() || old.options.disable_network == new.options.disable_network,
            "DisableNetwork cannot change while a relay runs; undo that, or restart."
        );
        if let Err(error) = set_directory_modes(&old, new).and_then(|()| self.converge(new)) {
            let _they_were_set_before = set_directory_modes(new, &old);
            if let Err(cause) = self.restore(&old) {
                self.tasks.fail(cause.context("Cannot go back to the old configuration"));
            }
            return Err(error);
        }
        let changes = self.config.commit(candidate);
        if !changes.is_empty() {
            self.subscribers.emit(Event::ConfChanged(&changes));
        }
        Ok(())
    }

    /// Makes every part of the daemon follow `config`.
    fn converge(&self, config: &Arc<Config>) -> anyhow::Result<()> {
        let tor_config = config.tor_config();
        self.tor.can_reconfigure(&tor_config)?;
        // Listeners come next, so that a second daemon leaves the first one's cookie alone.
        let opened = self.listeners.open(config).context(BIND_FAILURE)?;
        let control_ports = opened.addresses(ListenerKind::Control);
        let publish_files = || self.control_files.publish(&config.control, &control_ports);
        self.services.follow(config, publish_files)?;

        // Nothing fails from here on, so a change that is refused never takes us online.
        self.tor.reconfigure(&tor_config)?;
        self.keyring.follow(&config.client_keys);
        self.listeners.serve(opened, |listener| self.answer_on(listener, config));
        let owner = config.options.owning_process;
        lock(&self.background).owner_watch = owner.map(|process| self.exit_with(process));
        let is_clustered = config.services.iter().any(|it| it.options.cluster.is_some());
        let watch =
            || self.tasks.keep("revocations", Self::follow_cluster_revocations(self.this.clone()));
        lock(&self.background).revocation_watch = is_clustered.then(watch);
        if config.options.disable_network {
            tracing::info!("DisableNetwork is set: only controllers can connect.");
        }
        Ok(())
    }

    /// Undoes what a failed change may have done: closed a port that was in its way, or replaced
    /// the controllers' files.
    fn restore(&self, config: &Arc<Config>) -> anyhow::Result<()> {
        let opened = self.listeners.open(config)?;
        let control_ports = opened.addresses(ListenerKind::Control);
        if let Err(error) = self.control_files.publish(&config.control, &control_ports) {
            tracing::warn!("{error:#}");
        }
        self.listeners.serve(opened, |listener| self.answer_on(listener, config));
        Ok(())
    }

    /// Starts the task that answers a listener's connections.
    fn answer_on(&self, listener: &Listener, config: &Arc<Config>) -> Task {
        let socket = listener.socket.clone();
        let inspector = self.tor.inspect();
        match &listener.purpose {
            Purpose::Applications(port) => {
                let flags = port.listener(listener.number);
                let tor = self.tor.clone();
                let accept = applications::accept(port.kind, socket, tor, flags, config.clone());
                self.tasks.keep(port.kind.option(), accept)
            }
            Purpose::Control => {
                let credentials = self.control_files.credentials(&config.control);
                let accept = control::accept(socket, self.control.clone(), credentials);
                self.tasks.keep("ControlPort", accept)
            }
            Purpose::Metrics => {
                let accept =
                    metrics::accept(socket, inspector, self.exporter.clone(), config.clone());
                self.tasks.keep("MetricsPort", accept)
            }
            Purpose::Granting { service_directory } => {
                let service = self.services.in_directory(service_directory);
                self.tasks.keep("granting socket", grant::accept(socket, inspector, service))
            }
        }
    }

    fn serve_status(&self, socket: Socket) -> Task {
        let accept = status::socket::accept(socket, self.tor.inspect(), self.reporter.clone());
        self.tasks.keep("status socket", accept)
    }

    fn serve_commands(self: &Arc<Self>, socket: Socket) -> Task {
        let accept = command::accept(socket, self.tor.inspect(), Arc::downgrade(self));
        self.tasks.keep("command socket", accept)
    }

    /// Starts a task that makes the daemon exit once `process` has.
    fn exit_with(&self, process: u32) -> Task {
        let tasks = self.tasks.clone();
        Task::spawn(async move {
            supervisor::process_ended(process).await;
            tasks.finish("Owning controller process has vanished");
        })
    }
}

impl control::Reconfigure for Daemon {
    fn reload(&self) -> Result<(), String> {
        tracing::info!("Received reload signal (hup). Reloading config.");
        supervisor::reloading();
        let outcome = self.exclusively(|| {
            let outcome = self.reread_torrc();
            if outcome.is_err() {
                self.revoke_client_keys();
                tracing::warn!(
                    "Keeping the old configuration. Correct the above, and reload again."
                );
            }
            self.config.set_refused_reload(outcome.clone().err());
            outcome
        });
        supervisor::ready();
        self.subscribers.emit(Event::Signal(Signal::Reload));
        outcome
    }

    fn change(&self, change: Change) -> Result<(), ChangeError> {
        self.exclusively(|| {
            let candidate = self.config.change(change).map_err(ChangeError::Refused)?;
            self.apply(candidate).map_err(ChangeError::Failed)
        })
    }

    fn load(&self, torrc: &str) -> Result<(), ChangeError> {
        self.exclusively(|| {
            let candidate = self.config.load(torrc).map_err(ChangeError::Refused)?;
            self.apply(candidate).map_err(ChangeError::Failed)
        })
    }
}

/// Opens directories to their group, or closes them, where `new` differs from `old` in that.
fn set_directory_modes(old: &Config, new: &Config) -> anyhow::Result<()> {
    let before = old.state_directories();
    let mut after = new.state_directories();
    // A client has no directory of keys once no option speaks of it.
    let dropped = before.iter().skip(after.len());
    after.extend(dropped.map(|(directory, _)| (directory.clone(), PRIVATE_MODE)));
    for (directory, mode) in after.iter().filter(|it| !before.contains(it)) {
        if let Some(warning) = make_private(directory, *mode)? {
            tracing::warn!("{warning}");
        }
    }
    Ok(())
}

/// A running daemon, for the program that has embedded it. Use it only on the daemon's runtime.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Daemon>);

impl Handle {
    /// The library instance on which the daemon runs.
    pub fn tor(&self) -> &Tor {
        &self.0.tor
    }

    /// The service whose `HiddenServiceDir` is `directory`.
    pub fn service_in(&self, directory: &Path) -> Option<Service> {
        self.0.services.in_directory(directory)
    }

    /// Lays `options` over those in force, so that services among them replace all services. After
    /// an error nothing has changed.
    pub fn set_options(&self, options: Vec<Entry>) -> anyhow::Result<()> {
        control::Reconfigure::change(&*self.0, options.into()).map_err(|error| match error {
            ChangeError::Refused(refusal) => anyhow!("{refusal}"),
            ChangeError::Failed(error) => error,
        })
    }
}
