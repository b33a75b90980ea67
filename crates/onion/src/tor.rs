//! The handle on an instance, through which a program connects and hosts.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use tearless_channel::Failure;
use tearless_client::{ConnectError, IsolationToken, Listener};
use tearless_host::lock;
use tearless_proto::onion::ClientKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tor_hscrypto::pk::HsId;

use crate::config::{Config, ReconfigureError};
use crate::directory::{DirectoryLock, StartError, create_private};
use crate::events::Events;
use crate::inspect::Inspector;
use crate::instance::{Instance, TaskFailure};
use crate::relay::{RelayConfig, RelayError};
use crate::service::{HostError, Service, ServiceConfig};
use crate::stream::{Circuit, Stream};

/// One presence on a Tor network, with its own guards. Clones are handles on the same instance.
///
/// **Keep it for as long as you use its streams and services.** Dropping the last clone
/// [stops](Self::stop) them all.
#[derive(Clone)]
pub struct Tor(pub(crate) Arc<Instance>);

impl Tor {
    /// Starts an instance on the current tokio runtime. It joins the network in the background, and
    /// whatever needs the network waits for that.
    pub fn new(config: Config) -> Result<Self, StartError> {
        let directory = &config.data_directory;
        create_private(directory).map_err(|error| StartError::Create(directory.clone(), error))?;
        let lock = DirectoryLock::take(directory)?;
        Self::with_lock(config, lock)
    }

    /// Starts an instance whose data directory the caller has locked already.
    pub fn with_lock(config: Config, lock: DirectoryLock) -> Result<Self, StartError> {
        if let Some(field) = config.field_out_of_range() {
            return Err(StartError::OutOfRange(field));
        }
        if let Some(cache) = &config.cache_directory {
            create_private(cache).map_err(|error| StartError::Create(cache.clone(), error))?;
        }
        Ok(Self(Arc::new(Instance::start(config, lock)?)))
    }

    /// Waits until it has the network's directory, and has built a circuit. It also returns if the
    /// instance stops. A dormant instance is woken.
    ///
    /// An instance keeps trying for ever, so put a timeout around this if you would rather give up.
    pub async fn bootstrapped(&self) {
        let mut events = self.events();
        self.0.network.note_activity();
        while self.0.network.bootstrap_phase().percent < 100 {
            tokio::select! {
                _look_again = events.next() => {}
                () = self.0.stopped() => return,
            }
        }
    }

    /// Opens a stream to an onion service or, for any other `host`, through an exit.
    ///
    /// `host` is an onion address, a name or an IP address. Names are looked up by the exit, never on
    /// this machine. Streams share circuits and passes only if their `isolation` is equal.
    ///
    /// ```no_run
    /// # use tearless_onion::{IsolationToken, Tor};
    /// use tearless_onion::events::Failure;
    ///
    /// # async fn example(tor: Tor, address: &str) {
    /// let session = IsolationToken::new();
    /// match tor.connect(address, 80, session).await {
    ///     Ok(stream) => println!("on circuit {}", stream.circuit().id()),
    ///     Err(error) if error.failure == Failure::NoDescriptor => println!("it is not running"),
    ///     Err(error) => println!("{error}"),
    /// }
    /// # }
    /// ```
    pub async fn connect(
        &self,
        host: &str,
        port: u16,
        isolation: IsolationToken,
    ) -> Result<Stream, ConnectError> {
        let io = tokio::select! {
            biased;
            () = self.0.stopped() => Err(ConnectError::of_request(Failure::Stopped)),
            io = Box::pin(self.0.client.connect(host, port, isolation)) => io,
        }?;
        let circuit = Circuit::new(io.circuit().clone());
        Ok(Stream::new(io, circuit, port))
    }

    /// Starts an onion service. It is hosted until the last clone of the result is dropped.
    ///
    /// ```no_run
    /// # use tearless_onion::{ServiceConfig, Tor};
    /// # async fn example(tor: Tor) -> Result<(), Box<dyn std::error::Error>> {
    /// let service = tor.host(ServiceConfig::new("data/site"))?;
    /// println!("http://{}", service.hostname());
    /// while let Ok(stream) = service.accept().await {
    ///     tokio::spawn(async move {
    ///         let (mut reader, mut writer) = tokio::io::split(stream);
    ///         tokio::io::copy(&mut reader, &mut writer).await
    ///     });
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn host(&self, config: ServiceConfig) -> Result<Service, HostError> {
        if config.address().is_some_and(|address| self.is_hosting(address)) {
            return Err(HostError::AddressInUse);
        }
        let service = self.open_service(config)?;
        service.start()?;
        Ok(service)
    }

    /// Loads a service's keys, or makes them, but sends nothing until [`Service::start`]. This lets
    /// a program find out that all of several services can be hosted before it starts any.
    ///
    /// A running service's directory is refused, unless another key has been put there. Its key in
    /// another place is not, so that a successor can be opened before that service is stopped.
    pub fn open_service(&self, config: ServiceConfig) -> Result<Service, HostError> {
        // Opening a directory changes its files, which the running service is using.
        if self.is_hosting_from_directory_of(&config) {
            return Err(HostError::AddressInUse);
        }
        Service::open(&self.0, config)
    }

    fn is_hosting_from_directory_of(&self, config: &ServiceConfig) -> bool {
        let Some(Ok(wanted)) = config.directory().map(Path::canonicalize) else { return false };
        let address = config.address();
        let in_use: Vec<_> = lock(&self.0.running)
            .iter()
            .flat_map(|running| &running.services)
            .filter(|(other, _)| address.is_none_or(|address| address == **other))
            .filter_map(|(_, service)| service.directory.clone())
            .collect();
        in_use.iter().any(|directory| directory.canonicalize().is_ok_and(|found| found == wanted))
    }

    fn is_hosting(&self, address: HsId) -> bool {
        let running = lock(&self.0.running);
        running.as_ref().is_some_and(|running| running.services.contains_key(&address))
    }

    /// All that happens in this instance from now on.
    pub fn events(&self) -> Events {
        Events::new(self.0.network.events())
    }

    /// A look at its circuits, streams, traffic and directory.
    pub fn inspect(&self) -> Inspector {
        Inspector { network: self.0.network.clone(), client: self.0.client.clone() }
    }

    /// Applies the settings that can change while the instance runs. Open streams stay.
    ///
    /// A change to any other is refused. [`Config::host`] is not compared, and stays as it was.
    pub fn reconfigure(&self, config: &Config) -> Result<(), ReconfigureError> {
        self.can_reconfigure(config)?;
        self.0.apply(config);
        Ok(())
    }

    /// Says whether [`Self::reconfigure`] would accept `config`, and changes nothing.
    pub fn can_reconfigure(&self, config: &Config) -> Result<(), ReconfigureError> {
        if let Some(field) = config.field_out_of_range() {
            return Err(ReconfigureError::OutOfRange(field));
        }
        if let Some(field) = self.0.first_config.fixed_field_changed_in(config) {
            return Err(ReconfigureError::Fixed(field));
        }
        Ok(())
    }

    /// Lets no new stream share a circuit, a descriptor or a pass with an earlier one, whatever its
    /// isolation token. This is tor's NEWNYM. Only the passes of [kept](crate::wallet) sites stay.
    pub fn new_identity(&self) {
        let _inside = self.0.runtime.enter();
        if !*self.0.has_stopped.borrow() {
            self.0.client.new_identity();
        }
    }

    /// Sets or removes our key to a service that admits only authorised clients.
    pub fn set_client_key(&self, address: HsId, key: Option<ClientKey>) {
        self.0.client.set_key(address, key);
    }

    /// Speaks SOCKS 4, 4a or 5 on `socket`, and carries its stream until either side is done.
    ///
    /// `peer` is the address that the socket's other end has, if any. The caller listens, and decides
    /// who may connect.
    ///
    /// ```no_run
    /// # async fn example(tor: tearless_onion::Tor) -> std::io::Result<()> {
    /// let listener = tokio::net::TcpListener::bind("127.0.0.1:9050").await?;
    /// loop {
    ///     let (socket, peer) = listener.accept().await?;
    ///     let tor = tor.clone();
    ///     tokio::spawn(async move {
    ///         tor.serve_socks(socket, &Default::default(), Some(peer.ip())).await
    ///     });
    /// }
    /// # }
    /// ```
    pub fn serve_socks(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin,
        listener: &Listener,
        peer: Option<IpAddr>,
    ) -> impl Future<Output = io::Result<()>> {
        self.0.client.serve(socket, listener, peer)
    }

    /// Makes the instance a relay too, until it stops. It needs [`Config::directory_cache`].
    pub async fn start_relay(&self, config: RelayConfig) -> Result<(), RelayError> {
        let instance = &self.0;
        if !instance.first_config.directory_cache {
            return Err(RelayError::Config("needs an instance that is a directory cache"));
        }
        let config = config.in_directory(instance.first_config.data_directory.clone());
        let stopped = || RelayError::Config("needs an instance that has not stopped");
        if *instance.has_stopped.borrow() {
            return Err(stopped());
        }
        let relay = tearless_relay::Relay::open(config, instance.network.clone()).await?;
        let task = instance.keep("relay", relay.run());
        lock(&instance.running).as_mut().ok_or_else(stopped)?.others.push(task);
        Ok(())
    }

    /// Waits until a task that the instance cannot do without has ended, which only a bug causes. A
    /// server should then exit, so that its supervisor starts it again.
    pub async fn failed(&self) -> TaskFailure {
        let mut failures = self.0.failure.subscribe();
        loop {
            if let Some(failure) = *failures.borrow_and_update() {
                return failure;
            }
            let _the_sender_is_ours = failures.changed().await;
        }
    }

    /// Stops the instance now, although clones of it remain. Dropping the last clone does the same.
    ///
    /// Its services and streams end, with whatever they have not sent yet. Its tasks end and its links
    /// close. It saves its guards, which waits for the disk, and unlocks its data directory.
    pub fn stop(&self) {
        self.0.stop();
    }
}

impl fmt::Debug for Tor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let directory = &self.0.first_config.data_directory;
        f.debug_struct("Tor").field("data_directory", directory).finish_non_exhaustive()
    }
}
