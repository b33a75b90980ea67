//! A network that outlasts the command that starts it.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::launch::{Nodes, nodes_directory};
use super::ours::InProcess;
use super::{Plan, Software};
use crate::process::{Group, POLL_INTERVAL};
use crate::{DelayedLinks, LinkShape, record};

const START_PATIENCE: Duration = Duration::from_secs(300);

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

/// What [`up`] hands to the process that stays behind.
#[derive(Deserialize, Serialize)]
enum Job {
    /// The proxies in front of nodes that are processes of their own.
    Links { shape: LinkShape, ports: Vec<u16> },
    /// A whole network of ours, in the working directory.
    Network { plan: Plan, base_port: u16 },
}

/// Starts a network in `root` that runs until [`down`](crate::down). If this fails or is
/// interrupted, nothing is left running.
///
/// Our nodes and the links' proxies need a process to live in. For that, `resident` is run with
/// one more argument, which it must pass to [`reside`].
pub fn up(software: &Software, plan: &Plan, root: &Path, mut resident: Command) -> Result<Running> {
    let root = &std::path::absolute(root)?;
    let used_before = record::path(root).exists();
    ensure!(
        !used_before || record::survivors(root)?.is_empty(),
        "a network is running in {0}; end it with `tearless lab down {0}`",
        root.display()
    );
    let ports = plan.claim_ports(software)?;
    let base_port = ports.first();
    clear(root, used_before)?;
    resident.current_dir(root);
    let log = nodes_directory(root).join("log");

    if let Some((tor, tearless)) = software.processes() {
        let mut nodes = Nodes::create(tor, tearless, plan, root, base_port)?;
        if let Some(shape) = plan.link() {
            let job = Job::Links { shape, ports: nodes.or_ports() };
            nodes.accompany(resident.arg(serde_json::to_string(&job)?), &log)?;
        }
        nodes.launch()?;
        announce(root, nodes.network_torrc())?;
        record::write(root, nodes.process_ids())?;
        nodes.leave_running();
    } else {
        let job = Job::Network { plan: plan.clone(), base_port };
        let group = Group::new()?;
        let mut process = group.spawn(resident.arg(serde_json::to_string(&job)?), &log)?;
        let began = Instant::now();
        while !torrc_path(root).exists() {
            process.check_running()?;
            ensure!(
                began.elapsed() < START_PATIENCE,
                "the network was not ready within {START_PATIENCE:?}; {}",
                process.last_words()
            );
            thread::sleep(POLL_INTERVAL / 10);
        }
        record::write(root, [process.id()])?;
        process.leave_running();
    }
    Ok(Running { torrc: torrc_path(root), base_port, nodes: plan.node_count(software).into() })
}

/// Does the `job` that [`up`] gave this process, until the process is ended.
pub fn reside(job: &str) -> Result<Infallible> {
    // This one process holds both ends of every link, more than the usual 1024 descriptors.
    let limit = getrlimit(Resource::Nofile);
    let _kept_as_it_was = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    match serde_json::from_str(job).context("only `lab up` can run this command")? {
        Job::Links { shape, ports } => hold(DelayedLinks::start(shape, &ports)?),
        Job::Network { plan, base_port } => {
            let root = std::env::current_dir()?;
            let network = InProcess::start(&plan, &root, base_port)?;
            announce(&root, network.embedded().torrc())?;
            hold(network)
        }
    }
}

fn hold<T>(_running: T) -> ! {
    loop {
        thread::park();
    }
}

fn torrc_path(root: &Path) -> PathBuf {
    root.join("network.torrc")
}

/// Makes `root` ready for a new network. Only what an earlier one left there is removed.
fn clear(root: &Path, used_before: bool) -> Result<()> {
    for old in [nodes_directory(root), torrc_path(root)].iter().filter(|path| path.exists()) {
        ensure!(used_before, "{} is in the way; choose another directory", old.display());
        if old.is_dir() { fs::remove_dir_all(old) } else { fs::remove_file(old) }
            .with_context(|| format!("cannot remove the old {}", old.display()))?;
    }
    fs::create_dir_all(root).with_context(|| format!("cannot create {}", root.display()))?;
    record::write(root, [])?;
    Ok(fs::create_dir(nodes_directory(root))?)
}

/// The file appears whole or not at all: without its last lines it would name the public network.
fn announce(root: &Path, torrc: &str) -> Result<()> {
    let (draft, path) = (nodes_directory(root).join("network.torrc"), torrc_path(root));
    fs::write(&draft, torrc)
        .and_then(|()| fs::rename(&draft, &path))
        .with_context(|| format!("cannot write {}", path.display()))
}
