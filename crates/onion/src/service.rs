//! Hosting an onion service: its handle, its settings and how it is doing
//! (<https://spec.torproject.org/rend-spec/protocol-overview.html>).

mod config;
mod directory;
pub mod marks;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use safelog::DisplayRedacted;
use tearless_host::lock;
pub use tearless_pass::Policy;
pub use tearless_proto::onion::{MAX_EFFORT, RateLimit};
use tearless_service::Incoming;
pub use tearless_service::{
    Backend, Count, Earning, GrantError, Issuing, LaneCounts, LaunchRate, Limit, LimitKind,
    PassConfig, Requests, Status, StoreError, Streams, Term, TermStage, Timings,
};
use tokio::sync::watch;
use tor_hscrypto::pk::HsId;

use crate::cluster::CurrentStore;
use crate::events::{EventKind, Events, ServiceStep};
use crate::health::{Health, Monitor};
use crate::instance::{Instance, RunningService};
use crate::stream::{Circuit, Stream};
pub use config::{Identity, ServiceConfig, room_for_clients};
pub use directory::HostError;
use directory::host_error;

/// A handle on an onion service, from [`Tor::host`](crate::Tor::host).
///
/// Dropping the last clone [stops](Self::stop) the service. It does not keep its instance alive.
#[derive(Clone)]
pub struct Service(pub(crate) Arc<Hosted>);

pub(crate) struct Hosted {
    pub(crate) instance: Weak<Instance>,
    pub(crate) service: Arc<tearless_service::Service>,
    monitor: Arc<Monitor>,
    store: Option<Arc<CurrentStore>>,
    config: Mutex<ServiceConfig>,
    /// See [`marks::state_directory`].
    state_directory: Option<PathBuf>,
    phase: watch::Sender<Phase>,
    instance_has_stopped: watch::Receiver<bool>,
}

/// A service goes through these in order, and may leave out the second.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Opened,
    Started,
    Stopped,
}

/// The service, or its instance, has stopped. It will accept no more streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the onion service has stopped")]
pub struct Stopped;

impl Service {
    pub(crate) fn open(instance: &Arc<Instance>, config: ServiceConfig) -> Result<Self, HostError> {
        if let Some(field) = config.field_out_of_range() {
            return Err(HostError::OutOfRange(field));
        }
        if *instance.has_stopped.borrow() {
            return Err(HostError::Stopped);
        }
        let _inside = instance.runtime.enter();
        let network = instance.network.clone();
        let open = |choice| CurrentStore::new(choice, network.clone(), instance.client.clone());
        let store = config.cluster.as_ref().map(open).map(Arc::new);
        let mut settings = config.for_service(instance.threads(), store.as_ref());
        let mut state_directory = None;
        let service = match &config.identity {
            Identity::Directory(path) => {
                state_directory = directory::prepare(path, &config, &instance.first_config)?;
                settings.state_directory.clone_from(&state_directory);
                tearless_service::Service::open(settings, network)
            }
            Identity::Ephemeral(key) => {
                tearless_service::Service::ephemeral(key.expanded(), settings, network)
            }
        };
        let service = service.map_err(host_error)?;
        directory::record_access(&config, state_directory.as_deref(), service.address());
        Ok(Self(Arc::new(Hosted {
            instance: Arc::downgrade(instance),
            monitor: Arc::new(Monitor::new(service.clone(), instance.network.clone())),
            service: Arc::new(service),
            store,
            config: config.into(),
            state_directory,
            phase: watch::Sender::new(Phase::Opened),
            instance_has_stopped: instance.has_stopped.subscribe(),
        })))
    }

    /// Its address.
    pub fn address(&self) -> HsId {
        self.0.service.address()
    }

    /// Its address as text, with `.onion` at the end.
    pub fn hostname(&self) -> String {
        self.address().display_unredacted().to_string()
    }

    /// The text of the descriptor that visitors fetch now, once it has made one.
    pub fn descriptor(&self) -> Option<String> {
        self.0.service.descriptor()
    }

    /// Waits for a visitor's stream to one of the ports whose backend is [`Backend::Accept`].
    ///
    /// The visitor's connection succeeds at this moment. None is lost if the future is dropped, and
    /// several tasks may accept at once.
    ///
    /// At most 1,024 streams wait to be accepted, and circuits take turns. Beyond that, the circuit
    /// with most waiting loses one. [`Streams::unaccepted`] counts such losses.
    pub async fn accept(&self) -> Result<Stream, Stopped> {
        let Incoming { stream, port } = tokio::select! {
            biased;
            () = self.stopped() => return Err(Stopped),
            incoming = self.0.service.accept() => incoming,
        };
        let service = Arc::downgrade(&self.0.service);
        let circuit = Circuit::of_visitor(stream.circuit().clone(), service);
        Ok(Stream::new(stream, circuit, port))
    }

    /// Waits until visitors can find the service: most of the directories that they ask hold its
    /// descriptor. It also returns if the service stops.
    pub async fn reachable(&self) {
        let Some(instance) = self.0.instance.upgrade() else { return };
        let mut events = Events::new(instance.network.events());
        drop(instance);
        let is_published = |held: &Count| held.have > 0 && held.have * 4 >= held.want * 3;
        while !self.status().directories.first().is_some_and(is_published) {
            tokio::select! {
                _look_again = events.next() => {}
                () = self.stopped() => return,
            }
        }
    }

    async fn stopped(&self) {
        let mut phase = self.0.phase.subscribe();
        let mut instance = self.0.instance_has_stopped.clone();
        tokio::select! {
            _ = phase.wait_for(|&phase| phase == Phase::Stopped) => {}
            _ = instance.wait_for(|&has_stopped| has_stopped) => {}
        }
    }

    /// Starts a service that came from [`Tor::open_service`](crate::Tor::open_service). For one that
    /// is running, this does nothing.
    pub fn start(&self) -> Result<(), HostError> {
        let instance = self.0.instance.upgrade().ok_or(HostError::Stopped)?;
        let directory = lock(&self.0.config).directory().map(Path::to_owned);
        let mut running = lock(&instance.running);
        let services = &mut running.as_mut().ok_or(HostError::Stopped)?.services;
        match *self.0.phase.borrow() {
            Phase::Opened if services.contains_key(&self.address()) => {
                return Err(HostError::AddressInUse);
            }
            Phase::Opened => {}
            Phase::Started => return Ok(()),
            Phase::Stopped => return Err(HostError::Stopped),
        }
        let service = tearless_service::Service::clone(&self.0.service);
        // Unboxed, `work` would have room for this twice.
        let hosting = Box::pin(service.clone().run());
        let monitor = self.0.monitor.clone();
        let (store, member) = (self.0.store.clone(), service.clone());
        let connecting = async move {
            match store {
                Some(store) => Box::pin(store.run(&member)).await,
                None => std::future::pending().await,
            }
        };
        let work = async move {
            tokio::select! {
                () = hosting => {}
                () = monitor.run() => {}
                () = connecting => {}
            }
        };
        let task = instance.keep("onion service", work);
        services.insert(self.address(), RunningService { service, directory, _task: task });
        self.0.phase.send_replace(Phase::Started);
        Ok(())
    }

    /// Stops the service for good. Open streams go on, but no visitor can open another.
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Stops the service without cutting anyone short. It withdraws its introduction points at once,
    /// and serves each visitor's circuit until that has no stream left and all data has arrived.
    ///
    /// A visitor can keep a stream open for ever, so give this a timeout. If the future is dropped,
    /// the service stays withdrawn until it is stopped.
    pub async fn drain(&self) {
        tokio::select! {
            () = self.0.service.drain() => self.stop(),
            () = self.stopped() => {}
        }
    }

    /// Its settings.
    pub fn config(&self) -> ServiceConfig {
        lock(&self.0.config).clone()
    }

    /// Applies all of `config` but its identity, or on an error nothing. Open circuits stay, and their
    /// new streams follow the new ports and limits. A service that runs on a
    /// [delegation](crate::keys::Delegation) also reads that again.
    ///
    /// A private service stays private: settings without authorised clients are refused, so that a
    /// slip cannot do what only [`Self::make_public`] should.
    pub fn reconfigure(&self, mut config: ServiceConfig) -> Result<(), HostError> {
        if let Some(field) = config.field_out_of_range() {
            return Err(HostError::OutOfRange(field));
        }
        let mut current = lock(&self.0.config);
        if current.authorized_clients.is_some() && config.authorized_clients.is_none() {
            return Err(HostError::IsPrivate);
        }
        if config.cluster.is_some() != current.cluster.is_some() {
            return Err(HostError::JoinsOrLeaves);
        }
        config.identity = current.identity.clone();
        self.apply(config, &mut current)
    }

    /// Opens a private service to everyone, and removes the mark that keeps its directory private.
    /// This is refused while that directory's `authorized_clients` holds any key.
    pub fn make_public(&self) -> Result<(), HostError> {
        let mut current = lock(&self.0.config);
        let state = self.0.state_directory.as_deref();
        if let Some(path) = current.directory() {
            directory::unmark_as_private(path, state)?;
        }
        let config = ServiceConfig { authorized_clients: None, ..current.clone() };
        let outcome = self.apply(config, &mut current);
        outcome.inspect_err(|_| directory::record_access(&current, state, self.address()))
    }

    fn apply(&self, config: ServiceConfig, current: &mut ServiceConfig) -> Result<(), HostError> {
        let instance = self.0.instance.upgrade().ok_or(HostError::Stopped)?;
        let _inside = instance.runtime.enter();
        let settings = config.for_service(instance.threads(), self.0.store.as_ref());
        self.0.service.reconfigure(settings).map_err(host_error)?;
        if let (Some(store), Some(choice)) = (&self.0.store, &config.cluster)
            && config.cluster != current.cluster
        {
            store.replace(choice);
        }
        directory::record_access(&config, self.0.state_directory.as_deref(), self.address());
        *current = config;
        Ok(())
    }

    /// Whether it is reachable, degraded or down at this moment, and why. Each change is an
    /// [event](EventKind::Health) too.
    pub fn health(&self) -> Health {
        self.0.monitor.health()
    }

    /// Its counts at this moment: introduction points, directories, requests, streams and losses.
    pub fn status(&self) -> Status {
        self.0.service.status()
    }

    /// Connects to each backend that is a socket, or only to those that have failed or are new, so that
    /// [`Status::backends`] is up to date.
    pub async fn check_backends(&self, only_failed: bool) {
        self.0.service.check_backends(only_failed).await;
    }

    /// Closes every visitor's circuit, and returns how many there were. Whoever may visit can come
    /// back at once.
    pub fn disconnect_visitors(&self) -> usize {
        self.0.service.disconnect_visitors()
    }

    /// Grants passes like [`Circuit::grant_passes`], for a backend that knows a circuit only by the
    /// number in its PROXY line.
    pub fn grant_passes(&self, circuit: u32, count: u32) -> Result<(), GrantError> {
        self.0.service.passes().ok_or(GrantError::UnknownCircuit)?.grant(circuit, count)
    }

    /// Whether the visitor on that circuit has asked for passes. Only one who does can collect a
    /// grant. Stock tor never asks, nor does a visitor who holds enough.
    pub fn has_asked_for_passes(&self, circuit: u32) -> bool {
        self.0.service.passes().is_some_and(|passes| passes.has_asked(circuit))
    }

    /// Issues passes under a new key from now on. Those under the key that it replaces stay good, and
    /// older ones do not. If passes are off, this does nothing.
    pub fn rotate_pass_key(&self) -> Result<(), StoreError> {
        let Some(instance) = self.0.instance.upgrade() else { return Ok(()) };
        let _inside = instance.runtime.enter();
        self.0.service.passes().map_or(Ok(()), |passes| passes.rotate())
    }
}

impl Hosted {
    fn stop(&self) {
        let Some(instance) = self.instance.upgrade() else { return };
        let _inside = instance.runtime.enter();
        // The phase changes under the instance's lock, as it does in `start`.
        let mut running = lock(&instance.running);
        if self.phase.send_replace(Phase::Stopped) == Phase::Started
            && let Some(running) = running.as_mut()
        {
            let address = self.service.address();
            running.services.remove(&address);
            instance.network.events().emit(|| EventKind::Service(address, ServiceStep::Stopped));
        }
    }
}

impl Drop for Hosted {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Shows nothing of it. Its address must not reach a log by accident.
impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service").finish_non_exhaustive()
    }
}

#[cfg(feature = "axum")]
impl axum::serve::Listener for Service {
    type Io = Stream;
    type Addr = Circuit;

    /// axum has no way to hear that a listener has ended, so after a stop this waits for ever.
    async fn accept(&mut self) -> (Stream, Circuit) {
        let Ok(stream) = Service::accept(self).await else { return std::future::pending().await };
        let circuit = stream.circuit();
        (stream, circuit)
    }

    fn local_addr(&self) -> std::io::Result<Circuit> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

#[cfg(feature = "axum")]
impl axum::extract::connect_info::Connected<axum::serve::IncomingStream<'_, Service>> for Circuit {
    fn connect_info(stream: axum::serve::IncomingStream<'_, Service>) -> Self {
        stream.remote_addr().clone()
    }
}
