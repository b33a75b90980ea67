//! A Tor network in memory, for the tests of programs that use `tearless-onion`.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use tearless_onion::{Config, Tor};
use tempfile::TempDir;

use crate::embedded::{Embedded, HostLink, Layout, Memory, NodeAddress, Settings};
use crate::public_rules;

const RELAYS: u8 = 10;
const AUTHORITY: u8 = 250;
const FIRST_INSTANCE: Ipv4Addr = Ipv4Addr::new(127, 2, 0, 1);

/// An authority and ten relays, as tasks of the current runtime, under the rules of the public network.
///
/// It opens no socket, and nor do the instances that it gives out, so a test cannot reach the public
/// network through it. It has no exits. On a runtime whose clock is paused, every wait is skipped.
/// Dropping it stops the relays, and deletes the directories of its instances.
///
/// ```no_run
/// use tearless_lab::TestNetwork;
/// use tearless_onion::keys::IdentityKey;
/// use tearless_onion::{IsolationToken, ServiceConfig};
///
/// # async fn example() -> anyhow::Result<()> {
/// let network = TestNetwork::start().await?;
/// let host = network.instance().await?;
/// let service = host.host(ServiceConfig::ephemeral(IdentityKey::generate()))?;
/// service.reachable().await;
///
/// let visitor = network.instance().await?;
/// let address = service.hostname();
/// let (opened, accepted) =
///     tokio::join!(visitor.connect(&address, 80, IsolationToken::new()), service.accept());
/// # Ok(())
/// # }
/// ```
pub struct TestNetwork {
    memory: Memory,
    embedded: Embedded,
    link: HostLink,
    instances: AtomicU32,
    directory: TempDir,
}

impl TestNetwork {
    /// Starts a network in which every link takes 25 ms each way.
    pub async fn start() -> Result<Self> {
        Self::with_delay(Duration::from_millis(25)).await
    }

    /// Starts a network in which every link takes `delay` each way.
    pub async fn with_delay(delay: Duration) -> Result<Self> {
        // The guard file is synced often, which on a disk would be most of the time taken.
        let directory = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new())?;
        let node = |number| {
            let address = SocketAddr::from(([127, 0, 1, number], 9001));
            NodeAddress { advertise: address, listen: address }
        };
        let layout = Layout {
            directory: directory.path().to_owned(),
            authority: node(AUTHORITY),
            relays: (0..RELAYS).map(node).collect(),
            absent_relays: 0,
            vote_interval: Duration::from_secs(3600),
            params: public_rules::PARAMS.map(|(name, value)| (name.into(), value)).into(),
        };
        let memory = Memory::default();
        let link = HostLink { delay, ..HostLink::default() };
        let authority = memory.host(layout.authority.listen.ip(), HostLink::default());
        let on_its_own_host = |settings: &mut Settings| {
            settings.network.host = memory.host(settings.relay.listen[0].ip(), link);
        };
        let embedded = Embedded::start_with(authority, &layout, on_its_own_host).await?;
        Ok(Self { memory, embedded, link, instances: AtomicU32::new(0), directory })
    }

    /// The settings for one more instance on this network, with an address and a data directory of
    /// its own. Change them as you like, and pass them to [`Tor::new`].
    pub fn config(&self) -> Config {
        let number = self.instances.fetch_add(1, Relaxed);
        let directory = self.directory.path().join(format!("instance{number}"));
        let address = Ipv4Addr::from_bits(FIRST_INSTANCE.to_bits() + number);
        let mut config = Config::private(directory, self.embedded.authorities().clone());
        config.host = self.memory.host(address.into(), self.link);
        config
    }

    /// A new instance with the default settings, once it has joined this network.
    pub async fn instance(&self) -> Result<Tor> {
        let tor = Tor::new(self.config())?;
        tor.bootstrapped().await;
        Ok(tor)
    }
}
