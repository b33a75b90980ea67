//! A private network of stock tor: three authorities and some relays, all on 127.0.0.1.

mod consensus;
mod launch;
mod node;
mod options;
mod plan;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use self::consensus::Consensus;
use self::launch::Nodes;
pub use self::plan::Plan;
use crate::{DelayedLinks, Ports, Scratch, StockTor, record};

/// A network in a temporary directory. It ends on drop, or when this process dies.
#[derive(Debug)]
pub struct Network {
    nodes: Nodes,
    _delayed_links: Option<DelayedLinks>,
    _ports: Ports,
    directory: Scratch,
}

impl Network {
    /// Returns once every node is in the consensus and can serve the directory.
    pub fn start(tor: &StockTor, plan: &Plan) -> Result<Self> {
        let ports = plan.claim_ports()?;
        let directory = Scratch::new()?;
        let mut nodes = Nodes::create(tor, plan, directory.path(), ports.first())?;
        let delayed_links = (!plan.delay.is_zero())
            .then(|| DelayedLinks::start(plan.delay, &nodes.or_ports()))
            .transpose()?;
        nodes.launch()?;
        Ok(Self { nodes, _delayed_links: delayed_links, _ports: ports, directory })
    }

    /// The torrc lines with which a client or service joins.
    pub fn torrc(&self) -> &str {
        self.nodes.network_torrc()
    }

    /// Holds `nodes/NICKNAME/`, with each node's `torrc`, `log` and data.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// The microdescriptor consensus that the first authority serves now.
    pub fn consensus(&self) -> Result<Consensus> {
        self.nodes.consensus()
    }
}

/// A network that [`up`] left running.
#[derive(Debug)]
pub struct Running {
    /// The file with which a client or service joins.
    pub torrc: PathBuf,
    /// Its lowest port.
    pub base_port: u16,
    /// How many authorities and relays it has.
    pub nodes: usize,
}

/// Starts a network in `root` that runs until [`down`](crate::down). If this fails or is
/// interrupted, nothing is left running.
///
/// A delay has to outlast this process too. If the plan has one, `delayer` is run with the delay
/// in milliseconds and the ports as further arguments, and must hold [`DelayedLinks`] for them.
pub fn up(tor: &StockTor, plan: &Plan, root: &Path, mut delayer: Command) -> Result<Running> {
    let root = &std::path::absolute(root)?;
    let torrc = root.join("network.torrc");
    let used_before = record::path(root).exists();
    if used_before {
        ensure!(
            record::survivors(root)?.is_empty(),
            "a network is running in {0}; end it with `tearless lab down {0}`",
            root.display()
        );
    }
    let ports = plan.claim_ports()?;
    for ours in [launch::nodes_directory(root), torrc.clone()].iter().filter(|path| path.exists()) {
        ensure!(used_before, "{} is in the way; choose another directory", ours.display());
        if ours.is_dir() { fs::remove_dir_all(ours) } else { fs::remove_file(ours) }
            .with_context(|| format!("cannot remove the old {}", ours.display()))?;
    }
    fs::create_dir_all(root).with_context(|| format!("cannot create {}", root.display()))?;
    record::write(root, [])?;

    let mut nodes = Nodes::create(tor, plan, root, ports.first())?;
    let or_ports = nodes.or_ports();
    if !plan.delay.is_zero() {
        delayer.arg(plan.delay.as_millis().to_string()).args(or_ports.iter().map(u16::to_string));
        nodes.accompany(&mut delayer, &launch::nodes_directory(root).join("delay.log"))?;
    }
    nodes.launch()?;
    fs::write(&torrc, nodes.network_torrc())
        .with_context(|| format!("cannot write {}", torrc.display()))?;
    record::write(root, nodes.process_ids())?;
    nodes.leave_running();
    Ok(Running { torrc, base_port: ports.first(), nodes: or_ports.len() })
}
