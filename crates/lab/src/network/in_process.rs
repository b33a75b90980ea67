//! Our authority and relays on loopback, as tasks of this process.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tearless_circuits::PostQuantum;
use tearless_host::Host;
use tokio::runtime::Runtime;

use super::config::{NetworkConfig, PORTS_PER_NODE};
use super::launch::nodes_directory;
use super::stock_guards::StockGuards;
use crate::embedded::{Embedded, Layout, NodeAddress, OutsideGuards, Settings};
use crate::{DelayedLinks, public_rules};

/// A running network and the threads that it runs on. They end on drop.
pub(super) struct InProcess {
    embedded: Embedded,
    torrc: String,
    pub(super) links: Option<DelayedLinks>,
    _guards: Option<StockGuards>,
    runtime: Runtime,
}

impl InProcess {
    pub(super) fn start(
        config: &NetworkConfig,
        root: &Path,
        base_port: u16,
        mut guards: Option<StockGuards>,
    ) -> Result<Self> {
        let or_port = |index: u16| {
            // Under the public rules relays count each other's links by address, as they do clients'.
            let address = match config.public_rules {
                true => public_rules::address_of_node(index),
                false => Ipv4Addr::LOCALHOST,
            };
            SocketAddrV4::new(address, base_port + index * PORTS_PER_NODE)
        };
        let ours: Vec<_> = (0..=config.relays).map(or_port).collect();
        let stock = guards.as_ref().map(StockGuards::or_ports).unwrap_or_default();
        let all = [&ours[..], &stock].concat();
        let links = config.link().map(|link| DelayedLinks::start(link, &all)).transpose()?;
        let address_of = |&or_port: &SocketAddrV4| NodeAddress {
            advertise: or_port.into(),
            listen: SocketAddr::from((*or_port.ip(), or_port.port() + u16::from(links.is_some()))),
        };
        let layout = Layout {
            directory: nodes_directory(root),
            authority: address_of(&ours[0]),
            relays: ours.iter().skip(1).map(address_of).collect(),
            absent_relays: config.absent_relays,
            vote_interval: Duration::from_secs(config.vote_interval.into()),
            params: config.params()?.into_iter().collect(),
        };
        let adjust = |settings: &mut Settings| {
            if config.public_rules {
                settings.network.host = Host::bound_to(settings.relay.advertise[0].ip().into());
            }
            if !stock.is_empty() {
                // These relays stand in for stock ones, whose hops cost no upgrade.
                settings.network.post_quantum = PostQuantum::Off;
            }
        };

        let runtime = Runtime::new()?;
        let embedded = match &mut guards {
            None => runtime.block_on(Embedded::start_with(Host::default(), &layout, adjust))?,
            Some(guards) => {
                let outside = OutsideGuards {
                    addresses: stock.iter().map(|&address| address.into()).collect(),
                    start: &mut |network| guards.start(config, network),
                };
                let start = Embedded::start_beside(Host::default(), &layout, adjust, Some(outside));
                let started = runtime.block_on(start);
                guards.check_running()?;
                let embedded = started?;
                guards.wait_for_directory(layout.relays.len())?;
                embedded
            }
        };
        let torrc = format!("{}{}", config.notice(), embedded.torrc());
        Ok(Self { embedded, torrc, links, _guards: guards, runtime })
    }

    pub(super) fn torrc(&self) -> &str {
        &self.torrc
    }

    pub(super) fn embedded(&self) -> &Embedded {
        &self.embedded
    }

    pub(super) fn link_all_relays(&self) -> Result<()> {
        self.runtime.block_on(self.embedded.link_all_relays())
    }
}

impl fmt::Debug for InProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InProcess").field("torrc", &self.torrc).finish_non_exhaustive()
    }
}
