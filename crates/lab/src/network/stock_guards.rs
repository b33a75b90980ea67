//! The processes of stock tor that are the guards of a network of ours.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::NetworkConfig;
use super::config::PORTS_PER_NODE;
use super::launch::{STEP_TIMEOUT, nodes_directory};
use super::node::{Node, Role};
use super::node_torrc::{self, FirstVote};
use crate::process::{Group, POLL_INTERVAL, Process};
use crate::{Ports, StockTor, torrc};

/// A client keeps three primary guards, and uses two of them.
const GUARDS: u16 = 3;

#[derive(Debug)]
pub(super) struct StockGuards {
    tor: StockTor,
    nodes: Vec<Node>,
    processes: Vec<Process>,
    group: Group,
    _ports: Ports,
}

impl StockGuards {
    /// Takes their ports, and makes their directories.
    pub(super) fn create(tor: &StockTor, root: &Path) -> Result<Self> {
        let ports = Ports::anywhere(GUARDS * PORTS_PER_NODE)?;
        let node = |number| {
            let nickname = format!("guard{number}");
            let home = nodes_directory(root).join(&nickname);
            let or_port = ports.first() + number * PORTS_PER_NODE;
            Node { nickname, role: Role::Relay, home, or_port }
        };
        let nodes: Vec<_> = (0..GUARDS).map(node).collect();
        nodes.iter().try_for_each(|node| node.make_directories().map(drop))?;
        let group = Group::new()?;
        Ok(Self { tor: tor.clone(), nodes, processes: Vec::new(), group, _ports: ports })
    }

    pub(super) fn or_ports(&self) -> Vec<SocketAddrV4> {
        self.nodes.iter().map(|node| SocketAddrV4::new(Ipv4Addr::LOCALHOST, node.or_port)).collect()
    }

    pub(super) fn start(&mut self, config: &NetworkConfig, network: &str) -> Result<()> {
        node_torrc::write_resolv_conf(config, &self.nodes)?;
        for node in &self.nodes {
            node_torrc::write_torrc(config, node, network, FirstVote::postponed())?;
            let mut command = torrc::command(self.tor.tor(), &node.home);
            self.processes.push(self.group.spawn(&mut command, &node.home.join("log"))?);
        }
        Ok(())
    }

    /// Fails, quoting its log, if one has ended.
    pub(super) fn check_running(&mut self) -> Result<()> {
        self.processes.iter_mut().try_for_each(Process::check_running)
    }

    /// Waits until each can serve the directory, which lists `relays` besides them.
    pub(super) fn wait_for_directory(&mut self, relays: usize) -> Result<()> {
        let began = Instant::now();
        for (node, process) in self.nodes.iter().zip(&mut self.processes) {
            while node.microdescriptor_count() < relays + self.nodes.len() {
                process.check_running()?;
                ensure!(
                    began.elapsed() < STEP_TIMEOUT,
                    "a guard did not download the directory; {}",
                    process.log_excerpt()
                );
                thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(())
    }
}
