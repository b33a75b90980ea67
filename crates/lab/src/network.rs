//! A private network on loopback: ours, stock tor's, or a mixture.
//!
//! Our nodes run `in_process`. Stock ones are processes, which `launch` starts and brings to a
//! consensus (<https://spec.torproject.org/dir-spec/index.html>). `background` leaves a network
//! of either kind running.

mod background;
mod config;
mod consensus;
mod in_process;
mod launch;
mod node;
mod node_torrc;
mod stock_guards;

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tearless_dir::Authorities;
use tearless_host::Host;

pub use self::background::{Running, reside, up};
pub use self::config::{NetworkConfig, Software};
pub use self::consensus::Consensus;
use self::in_process::InProcess;
use self::launch::Nodes;
pub(crate) use self::launch::StockRelay;
use self::stock_guards::StockGuards;
use crate::{AccessLink, DelayedLinks, Ports, Scratch, StockTor, public_rules};

/// A network in a temporary directory. It ends on drop, or when this process dies.
#[derive(Debug)]
pub struct PrivateNetwork {
    running: RunningNodes,
    _ports: Ports,
    directory: Scratch,
}

#[derive(Debug)]
enum RunningNodes {
    Tasks(Box<InProcess>),
    Processes { nodes: Box<Nodes>, links: Option<DelayedLinks> },
}

impl PrivateNetwork {
    /// Starts a network of stock tor alone, as [`start_on`](Self::start_on) does.
    pub fn start(tor: &StockTor, config: &NetworkConfig) -> Result<Self> {
        Self::start_on(&Software::Stock(tor.clone()), config)
    }

    /// Returns once every node is in the consensus and can serve the directory. It blocks, and so
    /// does dropping the network: do neither in a tokio task.
    pub fn start_on(software: &Software, config: &NetworkConfig) -> Result<Self> {
        allow_many_descriptors();
        let ports = config.claim_ports(software)?;
        let directory = Scratch::new()?;
        let root = directory.path();
        let base_port = ports.first();
        let running = match software.processes() {
            None => RunningNodes::Tasks(InProcess::start(config, root, base_port, None)?.into()),
            Some((tor, tearless)) => {
                let mut nodes = Nodes::create(tor, tearless, config, root, base_port)?;
                let links = config.link().map(|link| DelayedLinks::start(link, &nodes.or_ports()));
                let links = links.transpose()?;
                nodes.launch()?;
                RunningNodes::Processes { nodes: nodes.into(), links }
            }
        };
        Ok(Self { running, _ports: ports, directory })
    }

    /// Starts our authority and relays, and three relays of stock tor. Those are the only guards,
    /// and take no other place in a path. Our relays offer no post-quantum hops there.
    pub fn start_with_stock_guards(tor: &StockTor, config: &NetworkConfig) -> Result<Self> {
        allow_many_descriptors();
        let ports = config.claim_ports(&Software::Ours)?;
        let directory = Scratch::new()?;
        let guards = StockGuards::create(tor, directory.path())?;
        let tasks = InProcess::start(config, directory.path(), ports.first(), Some(guards))?;
        Ok(Self { running: RunningNodes::Tasks(tasks.into()), _ports: ports, directory })
    }

    /// Has the relays that are tasks of this process open their links to all others.
    pub(crate) fn link_all_relays(&self) -> Result<()> {
        match &self.running {
            RunningNodes::Tasks(tasks) => tasks.link_all_relays(),
            RunningNodes::Processes { .. } => Ok(()),
        }
    }

    /// The torrc lines with which a client or service joins.
    pub fn torrc(&self) -> &str {
        match &self.running {
            RunningNodes::Tasks(tasks) => tasks.torrc(),
            RunningNodes::Processes { nodes, .. } => nodes.network_torrc(),
        }
    }

    /// The same, for a client or service in this process.
    pub fn authorities(&self) -> &Authorities {
        match &self.running {
            RunningNodes::Tasks(tasks) => tasks.embedded().authorities(),
            RunningNodes::Processes { nodes, .. } => nodes.authorities(),
        }
    }

    /// The default settings of a client or service in this process, which has an address of its own.
    pub fn member_config(&self, home: PathBuf) -> tearless_circuits::Config {
        let host = Host::bound_to(IpAddr::from(public_rules::address_of(&home)).into());
        let config = tearless_circuits::Config::new(self.authorities().clone(), home);
        tearless_circuits::Config { host, ..config }
    }

    /// The link that all connections from `address` share, which can be narrowed or stalled.
    pub fn access_link(&self, address: Ipv4Addr) -> Result<AccessLink> {
        let links = match &self.running {
            RunningNodes::Tasks(tasks) => &tasks.links,
            RunningNodes::Processes { links, .. } => links,
        };
        let links = links
            .as_ref()
            .context("the network has no proxies, as it has neither a delay nor `proxied`")?;
        Ok(links.access_link(address))
    }

    /// The relays that are tasks of this process.
    pub(crate) fn embedded_relays(&self) -> &[crate::embedded::Node] {
        match &self.running {
            RunningNodes::Tasks(tasks) => &tasks.embedded().relays,
            RunningNodes::Processes { .. } => &[],
        }
    }

    /// The relays that are processes of stock tor.
    pub(crate) fn stock_relays(&self) -> Result<Vec<StockRelay<'_>>> {
        match &self.running {
            RunningNodes::Tasks(_) => Ok(Vec::new()),
            RunningNodes::Processes { nodes, .. } => nodes.stock_relays(),
        }
    }

    /// Holds `nodes/NICKNAME/`. A node that is a process has its `torrc` and `log` there.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// The microdescriptor consensus that the first authority serves now.
    pub fn consensus(&self) -> Result<Consensus> {
        match &self.running {
            RunningNodes::Tasks(tasks) => Ok(tasks.embedded().consensus().into()),
            RunningNodes::Processes { nodes, .. } => nodes.consensus(),
        }
    }

    /// Each stock authority's vote for that consensus. Our authority is alone and takes no vote.
    pub fn votes(&self) -> Result<Vec<Consensus>> {
        match &self.running {
            RunningNodes::Tasks(_) => Ok(Vec::new()),
            RunningNodes::Processes { nodes, .. } => nodes.votes(),
        }
    }
}

/// One process holds both ends of every link, which is more than the usual 1024 descriptors.
fn allow_many_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    let _kept_as_it_was = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
