//! A whole network as tasks of one runtime: a small authority and relays of our own, on real
//! sockets or, with [`Memory`], in memory and in virtual time.

mod absent;
mod authority;
mod consensus;
mod memory;
mod outside_guards;
mod pins;

use std::fmt::Display;
use std::fs::DirBuilder;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use data_encoding::HEXUPPER;
use futures::future::{ready, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use tearless_circuits::Network;
use tearless_dir::{Authorities, Documents, directory_server};
use tearless_host::Host;
use tearless_proto::{RelayIdentity, Target};
use tearless_relay::{Authority as _, Relay};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::Server;
use authority::Authority;
pub(crate) use memory::carry;
pub use memory::{HostLink, Memory};
pub(crate) use outside_guards::OutsideGuards;

const START_TIMEOUT: Duration = Duration::from_secs(120);
const LINKS_AT_ONCE: usize = 100;

/// Where a node is. The two differ if a proxy stands in authority_relay of it.
#[derive(Clone, Copy, Debug)]
pub struct NodeAddress {
    /// The address in its descriptor, which others dial.
    pub advertise: SocketAddr,
    /// The address at which it listens.
    pub listen: SocketAddr,
}

/// The nodes of a network, and what its authority puts in the consensus.
#[derive(Clone, Debug)]
pub struct Layout {
    /// Where each node's data directory is made.
    pub directory: PathBuf,
    /// The authority, which carries no circuits but those to its directory.
    pub authority: NodeAddress,
    /// The relays.
    pub relays: Vec<NodeAddress>,
    /// How many more the consensus lists, though they do not exist and no path takes them.
    pub absent_relays: u16,
    /// The time between consensuses. A time period lasts 24 of them.
    pub vote_interval: Duration,
    /// Consensus parameters.
    pub params: Vec<(String, i32)>,
}

/// A running network. It stops taking links when dropped.
pub struct Embedded {
    authority: Arc<Authority>,
    authorities: Authorities,
    torrc: String,
    pub(crate) relays: Vec<Node>,
    _dir_port: Option<Server>,
    _tasks: JoinSet<()>,
}

/// A running relay. It stops taking links and publishing when dropped.
pub struct Node {
    /// How to make it a hop.
    pub target: Target,
    /// Its introduction points, which take requests as if circuits had brought them.
    pub introductions: tearless_relay::IntroductionPoints,
    /// Its bans, and the circuits that it has destroyed at a queue limit.
    pub punishments: tearless_relay::DosMitigation,
    pub(crate) network: Network,
    _tasks: JoinSet<()>,
}

/// All that a node is started with.
pub struct Settings {
    /// How it fetches the directory, and on which host it runs.
    pub network: tearless_circuits::Config,
    /// How it relays.
    pub relay: tearless_relay::Config,
}

impl Node {
    /// Starts a relay.
    pub async fn start(settings: Settings) -> Result<Self> {
        let network = Network::new(settings.network)?;
        let relay = Relay::open(settings.relay, network.clone()).await?;
        let target = relay.target();
        let introductions = relay.introductions();
        let mut tasks = JoinSet::new();
        let punishments = relay.dos_mitigation();
        tasks.spawn(relay.run());
        tasks.spawn(network.clone().run());
        Ok(Self { target, introductions, punishments, network, _tasks: tasks })
    }
}

impl Settings {
    /// The settings of a lab's node, which takes its nickname from `directory`.
    pub fn new(
        host: Host,
        authorities: Authorities,
        directory: &Path,
        address: NodeAddress,
    ) -> Result<Self> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        created.with_context(|| format!("cannot create {}", directory.display()))?;
        let nickname = directory.file_name().unwrap_or_default().to_string_lossy();
        let network = tearless_circuits::Config::new(authorities, directory.to_owned());
        let relay = tearless_relay::Config {
            listen: vec![address.listen],
            extend_to_private_addresses: true,
            // On loopback, every node and client has the same address.
            max_links_per_address: 10_000,
            ..tearless_relay::Config::new(nickname, address.advertise, directory.to_owned())
        };
        Ok(Self {
            network: tearless_circuits::Config { host, directory_cache: true, ..network },
            relay,
        })
    }
}

impl Embedded {
    /// Returns once every relay is in the consensus and serves the directory.
    pub async fn start(host: Host, layout: &Layout) -> Result<Self> {
        Self::start_with(host, layout, |_| {}).await
    }

    /// The same, but `adjust` may change each relay's settings first.
    pub async fn start_with(
        host: Host,
        layout: &Layout,
        adjust: impl Fn(&mut Settings),
    ) -> Result<Self> {
        Self::start_beside(host, layout, adjust, None).await
    }

    /// The same, and with `guards` it waits for those to be listed too.
    pub(crate) async fn start_beside(
        host: Host,
        layout: &Layout,
        adjust: impl Fn(&mut Settings),
        guards: Option<OutsideGuards<'_>>,
    ) -> Result<Self> {
        let seconds = layout.vote_interval.as_secs();
        ensure!(
            seconds >= 20 && seconds.is_multiple_of(5),
            "the vote interval must be a multiple of 5 seconds, from 20"
        );
        let only_guards = guards.as_ref().map(|it| it.addresses.clone()).unwrap_or_default();
        let expected = layout.relays.len() + only_guards.len();
        let authority = Arc::new(Authority::new(layout, only_guards, host.clock)?);
        let mut authorities = Authorities {
            signers: vec![authority.signer()],
            pin: guards.is_none().then(|| authority.pin()),
            servers: Vec::new(),
            fallbacks: Vec::new(),
            testing: true,
        };

        let Settings { network, relay: mut authority_relay } = Settings::new(
            host.clone(),
            authorities.clone(),
            &layout.directory.join("auth0"),
            layout.authority,
        )?;
        authority_relay.authority = Some(authority.clone());
        let network = Network::new(network)?;
        let authority_relay = Relay::open(authority_relay, network.clone()).await?;
        let address = layout.authority.advertise;
        let rsa = authority_relay.identity().rsa;
        authorities
            .servers
            .push(directory_server(&[address], RelayIdentity { rsa, ed25519: None }));
        let pin = authorities.pin.map(|pin| format!(" mldsa={}", HEXUPPER.encode(&pin.0)));
        let torrc_with = |dir_port: &dyn Display| {
            format!(
                "TestingTorNetwork 1\nDirAuthority auth0 orport={} no-v2 v3ident={}{} {dir_port} {}\n",
                address.port(),
                HEXUPPER.encode(&authority.signer()),
                pin.as_deref().unwrap_or_default(),
                HEXUPPER.encode(&rsa),
            )
        };
        // The line must name a DirPort, though clients ask over the ORPort.
        let torrc = torrc_with(&address);
        let mut dir_port = None;
        if let Some(guards) = guards {
            let server = dir_port.insert(outside_guards::open_dir_port(authority.clone())?);
            (guards.start)(&torrc_with(server.endpoint()))?;
        }
        let mut tasks = JoinSet::new();
        tasks.spawn(authority_relay.run());
        tasks.spawn(authority.clone().keep_voting(network, expected));

        let mut starts = Vec::new();
        for (index, &address) in layout.relays.iter().enumerate() {
            let directory = layout.directory.join(format!("relay{index}"));
            let mut settings =
                Settings::new(host.clone(), authorities.clone(), &directory, address)?;
            adjust(&mut settings);
            starts.push(tokio::spawn(Node::start(settings)));
        }
        let relays: Vec<Node> = try_join_all(starts).await?.into_iter().collect::<Result<_>>()?;
        for relay in &relays {
            let view = timeout(START_TIMEOUT, relay.network.directory().view())
                .await
                .context("a relay got no consensus")?;
            ensure!(
                relays.iter().all(|other| !view.has_dropped(other.target.identity())),
                "the authority cannot reach every relay"
            );
        }
        Ok(Self { authority, authorities, torrc, relays, _dir_port: dir_port, _tasks: tasks })
    }

    /// Has each relay open its link to every other. On the public network few circuits wait for a
    /// new link between relays, and in a new lab most would.
    pub(crate) async fn link_all_relays(&self) -> Result<()> {
        let mut others = self.authority.targets();
        let mut links = Vec::new();
        for relay in &self.relays {
            others.retain(|other| other.identity() != relay.target.identity());
            let paths = others.iter().map(|other| vec![relay.target.clone(), other.clone()]);
            links.extend(paths.map(|path| relay.network.circuit_through(path)));
        }
        let all = stream::iter(links).buffer_unordered(LINKS_AT_ONCE);
        all.try_for_each(|_| ready(Ok(()))).await.context("two relays cannot link")
    }

    /// The torrc lines with which a client or service joins.
    pub fn torrc(&self) -> &str {
        &self.torrc
    }

    /// The same, for one in this process.
    pub fn authorities(&self) -> &Authorities {
        &self.authorities
    }

    /// All that the authority serves.
    pub fn documents(&self) -> Option<Arc<Documents>> {
        self.authority.documents()
    }

    /// The current consensus.
    pub fn consensus(&self) -> String {
        self.documents().map(|documents| documents.consensus.clone()).unwrap_or_default()
    }

    /// Whether any relay has banned `address`, now or earlier.
    pub fn has_banned(&self, address: IpAddr) -> bool {
        self.relays.iter().any(|relay| relay.punishments.has_banned(address))
    }

    /// How many circuits the relays have destroyed at a queue limit.
    pub fn overflowed_circuits(&self) -> u64 {
        self.relays.iter().map(|relay| relay.punishments.overflowed_circuits()).sum()
    }

    /// The relays, which a test may stop or add to.
    pub fn relays(&mut self) -> &mut Vec<Node> {
        &mut self.relays
    }
}
