//! A network that outlasts the command that starts it.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::in_process::InProcess;
use super::launch::{Nodes, nodes_directory};
use super::{NetworkConfig, Software, allow_many_descriptors};
use crate::gateway::Gateway;
use crate::process::{Group, POLL_INTERVAL};
use crate::{DelayedLinks, LinkShape, record};

const START_TIMEOUT: Duration = Duration::from_secs(300);

/// A network that [`up`] left running.
#[derive(Debug)]
pub struct Running {
    /// The file with which a client or service joins.
    pub torrc: PathBuf,
    /// Its lowest port.
    pub base_port: u16,
    /// How many authorities and relays it has.
    pub nodes: usize,
    /// Under the public rules, the port of the gateway through which stock tor dials from an
    /// address of its own. It is open at 127.0.0.2 to 127.0.0.254.
    pub gateway_port: Option<u16>,
}

/// What [`up`] hands to the process that stays behind.
#[derive(Deserialize, Serialize)]
struct Job {
    task: Task,
    gateway_port: Option<u16>,
}

#[derive(Deserialize, Serialize)]
enum Task {
    /// The proxies, if there are any, in front of nodes that are processes of their own.
    Links { shape: Option<LinkShape>, ports: Vec<SocketAddrV4> },
    /// A whole network of ours, in the working directory.
    Network { config: NetworkConfig, base_port: u16 },
}

/// Starts a network in `root` that runs until [`down`](crate::down). If this fails or is
/// interrupted, nothing is left running.
///
/// Our nodes and the links' proxies need a process to live in. For that, `resident` is run with
/// one more argument, which it must pass to [`reside`].
pub fn up(
    software: &Software,
    config: &NetworkConfig,
    root: &Path,
    mut resident: Command,
) -> Result<Running> {
    let root = &std::path::absolute(root)?;
    let used_before = record::path(root).exists();
    ensure!(
        !used_before || record::survivors(root)?.is_empty(),
        "a network is running in {0}; end it with `tearless lab down {0}`",
        root.display()
    );
    let ports = config.claim_ports(software)?;
    let base_port = ports.first();
    prepare_directory(root, used_before)?;
    resident.current_dir(root);
    let log = nodes_directory(root).join("log");
    // The first node leaves its port free at every address but its own.
    let gateway_port = config.public_rules.then_some(base_port);
    let job = |task| serde_json::to_string(&Job { task, gateway_port });

    if let Some((tor, tearless)) = software.processes() {
        let mut nodes = Nodes::create(tor, tearless, config, root, base_port)?;
        if config.link().is_some() || gateway_port.is_some() {
            let task = Task::Links { shape: config.link(), ports: nodes.or_ports() };
            nodes.spawn_companion(resident.arg(job(task)?), &log)?;
        }
        nodes.launch()?;
        write_network_torrc(root, nodes.network_torrc())?;
        record::write(root, nodes.process_ids())?;
        nodes.leave_running();
    } else {
        let task = Task::Network { config: config.clone(), base_port };
        let group = Group::new()?;
        let mut process = group.spawn(resident.arg(job(task)?), &log)?;
        let began = Instant::now();
        while !torrc_path(root).exists() {
            process.check_running()?;
            ensure!(
                began.elapsed() < START_TIMEOUT,
                "the network was not ready within {START_TIMEOUT:?}; {}",
                process.log_excerpt()
            );
            thread::sleep(POLL_INTERVAL / 10);
        }
        record::write(root, [process.id()])?;
        process.leave_running();
    }
    let nodes = config.node_count(software).into();
    Ok(Running { torrc: torrc_path(root), base_port, nodes, gateway_port })
}

/// Does the `job` that [`up`] gave this process, until the process is ended.
pub fn reside(job: &str) -> Result<Infallible> {
    let job: Job = serde_json::from_str(job).context("only `lab up` can run this command")?;
    allow_many_descriptors();
    let addresses: Vec<_> = (2..=254).map(|host| Ipv4Addr::new(127, 0, 0, host)).collect();
    let _gateway = job.gateway_port.map(|port| Gateway::start(&addresses, port)).transpose()?;
    match job.task {
        Task::Links { shape, ports } => {
            keep_forever(shape.map(|shape| DelayedLinks::start(shape, &ports)).transpose()?)
        }
        Task::Network { config, base_port } => {
            let root = std::env::current_dir()?;
            let network = InProcess::start(&config, &root, base_port, None)?;
            write_network_torrc(&root, network.torrc())?;
            keep_forever(network)
        }
    }
}

fn keep_forever<T>(_running: T) -> ! {
    loop {
        thread::park();
    }
}

fn torrc_path(root: &Path) -> PathBuf {
    root.join("network.torrc")
}

/// Makes `root` ready for a new network. Only what an earlier one left there is removed.
fn prepare_directory(root: &Path, used_before: bool) -> Result<()> {
    for old in [nodes_directory(root), torrc_path(root)].iter().filter(|path| path.exists()) {
        ensure!(used_before, "{} is in the way; choose another directory", old.display());
        if old.is_dir() { fs::remove_dir_all(old) } else { fs::remove_file(old) }
            .with_context(|| format!("cannot remove the old {}", old.display()))?;
    }
    fs::create_dir_all(root).with_context(|| format!("cannot create {}", root.display()))?;
    record::write(root, [])?;
    Ok(fs::create_dir(nodes_directory(root))?)
}

/// Writes the file with which daemons join. It appears whole or not at all, because without its
/// last lines it would name the public network.
fn write_network_torrc(root: &Path, torrc: &str) -> Result<()> {
    let draft = nodes_directory(root).join("network.torrc");
    let path = torrc_path(root);
    fs::write(&draft, torrc)
        .and_then(|()| fs::rename(&draft, &path))
        .with_context(|| format!("cannot write {}", path.display()))
}
