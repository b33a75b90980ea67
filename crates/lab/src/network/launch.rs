//! Starts nodes that are processes, and leads their authorities to a first consensus
//! (<https://spec.torproject.org/dir-spec/computing-consensus.html>).

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use rustix::process::Signal;
use tearless_dir::Authorities;

use super::node::{Node, Role};
use super::node_torrc::{self, FirstVote};
use super::{Consensus, NetworkConfig};
use crate::process::{Group, POLL_INTERVAL, Process};
use crate::{StockTor, torrc};

pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(180);
const RELOAD_INTERVAL: Duration = Duration::from_secs(15);

pub(super) fn nodes_directory(root: &Path) -> PathBuf {
    root.join("nodes")
}

/// The nodes of one network and their processes.
#[derive(Debug)]
pub(super) struct Nodes {
    tor: StockTor,
    /// In a mixed network, what runs our relays.
    tearless: Option<PathBuf>,
    config: NetworkConfig,
    nodes: Vec<Node>,
    network_torrc: String,
    authorities: Authorities,
    /// The process of each node that has been started, at its index in `nodes`.
    processes: Vec<Option<Process>>,
    /// Other processes that end with the nodes, such as that of the proxies.
    companions: Vec<Process>,
    group: Group,
}

/// A relay that can be made to stall. A proxy could not do that: it cannot tell who has dialled
/// it, and so would miss the links that the relay made itself.
pub(crate) struct StockRelay<'a> {
    pub(crate) fingerprint: String,
    process: &'a Process,
}

impl StockRelay<'_> {
    /// The kernel still takes its connections and bytes, but nothing is answered or passed on.
    pub(crate) fn freeze(&self) -> Result<()> {
        self.process.signal_unreaped(Signal::STOP)
    }

    pub(crate) fn thaw(&self) {
        let _has_ended = self.process.signal_unreaped(Signal::CONT);
    }
}

impl Nodes {
    /// Makes the nodes' directories and keys.
    pub(super) fn create(
        tor: &StockTor,
        tearless: Option<&Path>,
        config: &NetworkConfig,
        root: &Path,
        base_port: u16,
    ) -> Result<Self> {
        let nodes = Node::all(config, &nodes_directory(root), base_port, tearless.is_some());
        let group = Group::new()?;
        thread::scope(|scope| {
            let makers: Vec<_> =
                nodes.iter().map(|node| scope.spawn(|| node.make_keys(tor, &group))).collect();
            makers.into_iter().try_for_each(|maker| {
                maker.join().unwrap_or_else(|_| Err(anyhow!("a key-making thread panicked")))
            })
        })?;
        node_torrc::write_resolv_conf(config, &nodes)?;

        let mut network_torrc = format!("{}TestingTorNetwork 1\n", config.notice());
        let mut signers = Vec::new();
        let mut servers = Vec::new();
        for authority in nodes.iter().filter(|node| is_authority(node)) {
            network_torrc += &(authority.authority_line()? + "\n");
            let (signer, server) = authority.signer_and_server()?;
            signers.push(signer);
            servers.push(server);
        }
        Ok(Self {
            tor: tor.clone(),
            tearless: tearless.map(Path::to_owned),
            config: config.clone(),
            processes: nodes.iter().map(|_| None).collect(),
            nodes,
            network_torrc,
            authorities: Authorities {
                signers,
                pin: None,
                servers,
                fallbacks: Vec::new(),
                testing: true,
            },
            companions: Vec::new(),
            group,
        })
    }

    /// Runs `command` for as long as the nodes run.
    pub(super) fn spawn_companion(&mut self, command: &mut Command, log: &Path) -> Result<()> {
        self.companions.push(self.group.spawn(command, log)?);
        Ok(())
    }

    pub(super) fn launch(&mut self) -> Result<()> {
        let count = self.nodes.len();
        let is_relay = |node: &Node| !is_authority(node);

        // The first consensus stands for a whole voting interval, so it must miss nobody.
        let postponed = FirstVote::postponed();
        self.seed_shared_random()?;
        self.start(is_authority, postponed)?;
        self.wait("start", |node| is_relay(node) || node.fetch("/tor/keys/authority").is_ok())?;
        self.start(is_relay, postponed)?;
        self.wait("learn of every node", |node| {
            let descriptors = || node.fetch("/tor/server/all").unwrap_or_default();
            is_relay(node) || descriptors().matches("\nrouter-signature\n").count() == count
        })?;
        node_torrc::write_bandwidths(&self.nodes)?;

        let listed = self.nodes.iter().filter(|node| node.role != Role::Stray);
        let listed = listed.map(Node::fingerprint).collect::<Result<Vec<_>>>()?;
        if self.config.test_reachability {
            self.wait("reach every node", |node| is_relay(node) || node.has_reached(&listed))?;
            self.reload_to_vote()?;
        } else {
            self.restart_to_vote()?;
        }
        let is_ready = |node: &Node| node.role == Role::Stray || node.has_directory(listed.len());
        self.wait("agree on a consensus", |node| is_relay(node) || is_ready(node))?;

        self.reload(is_relay)?;
        self.wait("download the directory", is_ready)
    }

    /// Has the authorities vote soon. A restart keeps the descriptors, and resets the shared random
    /// protocol, which would otherwise stand still until the postponed time.
    fn restart_to_vote(&mut self) -> Result<()> {
        for process in self.processes_of(is_authority) {
            process.terminate()?;
        }
        self.seed_shared_random()?;
        self.start(is_authority, FirstVote::soon())
    }

    /// Has the authorities vote soon, without a restart. After one they would forget which nodes
    /// they had reached, and take 20 minutes to test them again.
    fn reload_to_vote(&mut self) -> Result<()> {
        let vote = FirstVote::soon();
        for authority in self.nodes.iter().filter(|node| is_authority(node)) {
            node_torrc::write_torrc(&self.config, authority, &self.network_torrc, vote)?;
        }
        self.reload(is_authority)
    }

    fn seed_shared_random(&self) -> Result<()> {
        node_torrc::seed_shared_random(self.nodes.iter().filter(|node| is_authority(node)))
    }

    fn start(&mut self, which: impl Fn(&Node) -> bool, vote: FirstVote) -> Result<()> {
        for (node, slot) in self.nodes.iter().zip(&mut self.processes) {
            if which(node) {
                node_torrc::write_torrc(&self.config, node, &self.network_torrc, vote)?;
                let ours = self.tearless.as_deref().filter(|_| !node.is_stock());
                let mut command = torrc::command(ours.unwrap_or(self.tor.tor()), &node.home);
                *slot = Some(self.group.spawn(&mut command, &node.home.join("log"))?);
            }
        }
        Ok(())
    }

    /// tor retries failed downloads at ever longer intervals. A reload retries them now.
    fn reload(&mut self, which: impl Fn(&Node) -> bool) -> Result<()> {
        self.processes_of(|node| node.is_stock() && which(node))
            .try_for_each(|process| process.signal(Signal::HUP))
    }

    fn processes_of(
        &mut self,
        which: impl Fn(&Node) -> bool,
    ) -> impl Iterator<Item = &mut Process> {
        let pairs = self.nodes.iter().zip(&mut self.processes);
        pairs.filter(move |(node, _)| which(node)).filter_map(|(_, slot)| slot.as_mut())
    }

    fn wait(&mut self, goal: &str, reached: impl Fn(&Node) -> bool) -> Result<()> {
        let began = Instant::now();
        let mut reloaded = began;
        loop {
            for process in self.processes.iter_mut().flatten().chain(&mut self.companions) {
                process.check_running()?;
            }
            let Some(late) = self.nodes.iter().find(|node| !reached(node)) else { return Ok(()) };
            if began.elapsed() > STEP_TIMEOUT {
                let log = late.home.join("log");
                bail!(
                    "{} did not {goal} within {STEP_TIMEOUT:?}; {} ends with:\n{}",
                    late.nickname,
                    log.display(),
                    crate::log_tail(&log, 12)
                );
            }
            if reloaded.elapsed() > RELOAD_INTERVAL {
                // An authority that has not yet set up its signal handlers would die of SIGHUP.
                self.reload(|node| !reached(node) && is_listening(node))?;
                reloaded = Instant::now();
            }
            thread::sleep(2 * POLL_INTERVAL);
        }
    }

    pub(super) fn network_torrc(&self) -> &str {
        &self.network_torrc
    }

    pub(super) fn authorities(&self) -> &Authorities {
        &self.authorities
    }

    pub(super) fn stock_relays(&self) -> Result<Vec<StockRelay<'_>>> {
        let running = self.nodes.iter().zip(&self.processes);
        running
            .filter(|(node, _)| node.is_stock() && !is_authority(node))
            .filter_map(|(node, process)| Some((node, process.as_ref()?)))
            .map(|(node, process)| Ok(StockRelay { fingerprint: node.fingerprint()?, process }))
            .collect()
    }

    pub(super) fn or_ports(&self) -> Vec<SocketAddrV4> {
        self.nodes.iter().map(|node| SocketAddrV4::new(Ipv4Addr::LOCALHOST, node.or_port)).collect()
    }

    pub(super) fn consensus(&self) -> Result<Consensus> {
        self.nodes[0].fetch("/tor/status-vote/current/consensus-microdesc").map(Consensus::from)
    }

    pub(super) fn votes(&self) -> Result<Vec<Consensus>> {
        let authorities = self.nodes.iter().filter(|node| is_authority(node));
        authorities
            .map(|node| Ok(node.fetch("/tor/status-vote/current/authority")?.into()))
            .collect()
    }

    pub(super) fn process_ids(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().flatten().chain(&self.companions).map(Process::id)
    }

    pub(super) fn leave_running(self) {
        self.processes
            .into_iter()
            .flatten()
            .chain(self.companions)
            .for_each(Process::leave_running);
    }
}

fn is_authority(node: &Node) -> bool {
    node.role == Role::Authority
}

fn is_listening(node: &Node) -> bool {
    !is_authority(node) || node.fetch("/tor/keys/authority").is_ok()
}
