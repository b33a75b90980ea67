//! A Tor relay that is neither an exit nor a bridge.
//!
//! `listen` takes links, and `circuit` runs one task for each circuit on them. Such a task passes
//! cells on, or is an `introduction` point, a rendezvous point, or a way to the `directory`. `keys`
//! keeps the relay's identity, `publish` makes it known, and `dos` bans addresses as tor does.

mod addresses;
mod circuit;
mod directory;
mod dos;
mod introduction;
mod keys;
mod listen;
mod publish;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use tearless_channel::link::RelayLinks;
use tearless_circuits::{Network, PostQuantum};
use tearless_dir::key_file::KeyError;
use tearless_dir::{Documents, View};
use tearless_host::{Incoming, off_reactor};
use tearless_proto::link::{Padding, PaddingLevel};
use tearless_proto::{Capabilities, LinkSpecifiers, Params, RelayIdentity, Target};

#[cfg(feature = "back-doors")]
pub use dos::DosMitigation;
#[cfg(feature = "back-doors")]
pub use introduction::IntroductionPoints;

/// The circuit handshakes that may wait for a core.
const MAX_PENDING_HANDSHAKES: usize = 8192;
const MAX_PENDING_HANDSHAKES_PER_ADDRESS: usize = 1024;
/// A listed relay speaks for many clients, and may begin this many times the circuits of one.
const LISTED_RELAY_FACTOR: usize = 8;

/// A relay's part of the torrc.
#[derive(Clone)]
pub struct Config {
    /// One to 19 letters and digits.
    pub nickname: String,
    /// How to reach its operator.
    pub contact: Option<String>,
    /// Where it listens.
    pub listen: Vec<SocketAddr>,
    /// Where others reach it, an IPv4 address first. Port 0 stands for the one listened on.
    pub advertise: Vec<SocketAddr>,
    /// Holds `keys/` and the fingerprint files. It must exist.
    pub data_directory: PathBuf,
    /// Lets clients extend circuits to private addresses, and so probe the relay's own network.
    pub extend_to_private_addresses: bool,
    /// The links that one IP address may have to us.
    pub max_links_per_address: usize,
    /// The circuits that one IP address may have begun.
    pub max_circuits_per_address: usize,
    /// Replaces the consensus parameters of the same names, such as `DoSConnectionEnabled`.
    pub dos_options: Params,
    /// The size of the store of onion descriptors.
    pub descriptor_cache_bytes: usize,
    /// If this is set, the relay serves the documents of this directory authority, and neither
    /// fetches a directory nor publishes a descriptor.
    pub authority: Option<Arc<dyn Authority>>,
}

impl Config {
    /// The defaults for a relay at `address`.
    pub fn new(nickname: impl Into<String>, address: SocketAddr, data_directory: PathBuf) -> Self {
        Self {
            nickname: nickname.into(),
            contact: None,
            listen: vec![address],
            advertise: vec![address],
            data_directory,
            extend_to_private_addresses: false,
            max_links_per_address: 256,
            max_circuits_per_address: 32_768,
            dos_options: Params::default(),
            descriptor_cache_bytes: 64 << 20,
            authority: None,
        }
    }

    /// Fails if a relay could not start with these settings and its stored keys. It changes nothing,
    /// and opens no port.
    pub fn check(&self) -> Result<(), RelayError> {
        self.check_fields()?;
        Ok(keys::Keys::check(self)?)
    }

    fn check_fields(&self) -> Result<(), RelayError> {
        let name = self.nickname.as_bytes();
        if !(1..=19).contains(&name.len()) || !name.iter().all(u8::is_ascii_alphanumeric) {
            return Err(RelayError::Config("needs a nickname of 1 to 19 letters and digits"));
        }
        if !self.advertise.first().is_some_and(SocketAddr::is_ipv4) || self.listen.is_empty() {
            return Err(RelayError::Config("needs an IPv4 address and a port"));
        }
        Ok(())
    }
}

/// What a directory authority adds to a relay.
pub trait Authority: Send + Sync {
    /// The directory that it has made.
    fn documents(&self) -> Option<Arc<Documents>>;

    /// Takes a relay's descriptor, and says whether it is acceptable.
    fn receive_descriptor(&self, text: &str) -> bool;
}

/// Why a relay cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RelayError {
    /// Its keys are unusable.
    #[error(transparent)]
    Keys(#[from] KeyError),
    /// An ORPort cannot be opened.
    #[error("Cannot listen on {0}: {1}. Stop what uses that port, or choose another ORPort.")]
    Listen(SocketAddr, io::Error),
    /// The configuration cannot work.
    #[error("The relay {0}.")]
    Config(&'static str),
}

/// A relay whose keys are loaded and whose ports are open.
pub struct Relay {
    context: Arc<RelayContext>,
    listeners: Vec<Incoming>,
}

/// What the tasks of a relay share.
struct RelayContext {
    config: Config,
    network: Network,
    keys: keys::Keys,
    links: RelayLinks,
    pending_handshakes: addresses::WorkLimit,
    circuits_of_clients: addresses::Counter,
    circuits_of_relays: addresses::Counter,
    dos_mitigation: dos::DosMitigation,
    introductions: introduction::IntroductionPoints,
    rendezvous: circuit::RendezvousPoints,
    directory: directory::Directory,
}

impl Relay {
    /// Loads or makes the keys, and opens the ports.
    pub async fn open(mut config: Config, network: Network) -> Result<Self, RelayError> {
        config.check_fields()?;
        let mut listeners = Vec::new();
        for &address in &config.listen {
            let opened = network.config().host.transport.listen(address).await;
            let (incoming, bound) = opened.map_err(|error| RelayError::Listen(address, error))?;
            tracing::info!("Opened OR listener connection (ready) on {bound}");
            for advertised in &mut config.advertise {
                if advertised.port() == 0 && advertised.is_ipv4() == bound.is_ipv4() {
                    advertised.set_port(bound.port());
                }
            }
            listeners.push(incoming);
        }
        let keys = off_reactor(|| keys::Keys::open(&config, network.now()))?;
        let context = Arc::new_cyclic(|me: &Weak<RelayContext>| RelayContext {
            links: network.links_for(me.clone()),
            pending_handshakes: addresses::WorkLimit::new(
                MAX_PENDING_HANDSHAKES,
                MAX_PENDING_HANDSHAKES_PER_ADDRESS,
            ),
            circuits_of_clients: addresses::Counter::new(config.max_circuits_per_address),
            circuits_of_relays: addresses::Counter::new(
                config.max_circuits_per_address.saturating_mul(LISTED_RELAY_FACTOR),
            ),
            dos_mitigation: dos::DosMitigation::new(
                dos::Rules::new(&Params::default(), &config.dos_options),
                network.config().host.clock,
            ),
            introductions: introduction::IntroductionPoints::new(),
            rendezvous: Default::default(),
            directory: directory::Directory::new(config.descriptor_cache_bytes),
            config,
            network,
            keys,
        });
        Ok(Self { context, listeners })
    }

    /// Who the relay is.
    pub fn identity(&self) -> RelayIdentity {
        self.context.keys.identity.public
    }

    /// How to make it a hop, until its onion key rotates.
    pub fn target(&self) -> Target {
        let onion = self.context.keys.onion();
        Target {
            specifiers: LinkSpecifiers::new(&self.context.config.advertise, self.identity()),
            onion_key: Some(*onion.current_ntor().public()),
            kem_key: self.context.upgrades().then(|| onion.current_kem().clone()),
            capabilities: Capabilities {
                post_quantum: self.context.upgrades(),
                ..Capabilities::ALL
            },
        }
    }

    /// Its introduction points, for a lab that runs the relay in its own process.
    #[cfg(feature = "back-doors")]
    pub fn introductions(&self) -> IntroductionPoints {
        self.context.introductions.clone()
    }

    /// Its bans, for a lab that runs the relay in its own process.
    #[cfg(feature = "back-doors")]
    pub fn dos_mitigation(&self) -> DosMitigation {
        self.context.dos_mitigation.clone()
    }

    /// Runs the relay. This never returns.
    pub async fn run(self) {
        let Self { context, listeners } = self;
        tokio::join!(
            context.follow_consensus(),
            listen::take_links(&context, listeners),
            publish::keep_current(&context)
        );
    }
}

impl RelayContext {
    /// Reads the consensus parameters, or the defaults while there is no consensus.
    fn with_params<T>(&self, read: impl FnOnce(&Params) -> T) -> T {
        let view = self.network.directory().usable_view();
        read(view.as_deref().map_or(&Params::default(), View::params))
    }

    fn is_listed(&self, relay: &RelayIdentity) -> bool {
        self.network.directory().usable_view().is_some_and(|view| view.relay(relay).is_some())
    }

    /// Applies the limits of each new consensus. Never returns.
    async fn follow_consensus(&self) {
        let mut view = self.network.directory().view().await;
        let mut reported = String::new();
        loop {
            let missing = view.relay_protocols_beyond(publish::PROTOCOLS);
            if missing != reported && !missing.is_empty() {
                tracing::warn!(
                    "The network asks relays for {missing}, which this version lacks. Upgrade \
                     Tearless, or the authorities may stop listing this relay."
                );
            }
            reported = missing;
            self.dos_mitigation.set_rules(dos::Rules::new(view.params(), &self.config.dos_options));
            self.introductions.follow_consensus(view.params());
            view = self.network.directory().view_after(&view).await;
        }
    }

    /// Whether the relay advertises the post-quantum upgrade.
    fn upgrades(&self) -> bool {
        self.network.config().post_quantum != PostQuantum::Off
    }

    fn padding(&self) -> Padding {
        self.with_params(|params| Padding::new(PaddingLevel::Normal, params))
    }
}
