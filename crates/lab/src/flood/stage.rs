//! Everything that is running before a flood begins.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tearless_pass::Pass;

use super::clients::Clients;
use super::cores::Cores;
use super::descriptors::Watch;
use super::{Class, Experiment, Kind, hoard};
use crate::process::POLL_INTERVAL;
use crate::{
    Daemon, Endpoint, NetworkConfig, PrivateNetwork, Program, Rates, Scratch, Server, Software,
    Visitor, onion_address, public_rules, quote, web,
};

pub(super) const PAGE: &str = "<!doctype html>\n<title>Tearless</title>\n<h1>Still here</h1>\n";
/// The port of a larger page, which is fetched over one circuit that stays open.
pub(super) const DOWNLOAD: (u16, usize) = (81, 200_000);
const TIMEOUT: Duration = Duration::from_secs(120);
/// Enough for a service whose link is too narrow to add introduction points and keep its old ones.
const RELAYS_FOR_MANY_POINTS: u16 = 26;
/// Lets pass holders, and a hoarder, fill their wallets without a long wait. Spending is as ever.
const FREE_PASSES: [&str; 4] = [
    "HiddenServiceOnionPass pow",
    "HiddenServiceOnionPassPrice 0",
    "HiddenServiceOnionPassPerCircuit 10000000",
    "HiddenServiceOnionPassPerHour 100000000",
];

/// The fields are dropped in order: clients first, and the network last.
pub(super) struct Stage {
    pub(super) address: String,
    pub(super) hoard: Vec<Pass>,
    pub(super) descriptors: Watch,
    pub(super) clients: Clients,
    _observer: Visitor,
    pub(super) service: Daemon,
    _sites: [Server; 2],
    pub(super) network: PrivateNetwork,
    pub(super) cores: Cores,
    service_home: PathBuf,
    _directory: Scratch,
}

impl Stage {
    pub(super) fn set(experiment: &Experiment, progress: &dyn Fn(&str)) -> Result<Self> {
        let cores = Cores::divide()?;
        if cores.are_shared() {
            progress("There is only one core, so the service shares it with the rest of the lab");
        }
        progress("Starting a private network");
        let network = start_network(experiment)?;

        progress("Starting a service and its visitors");
        let directory = Scratch::new()?;
        // The service syncs each spent pass, and must not wait behind a build that has just ended.
        rustix::fs::syncfs(File::open(directory.path())?)?;
        let [service_home, keys, observer_home] =
            ["service", "keys", "observer"].map(|name| directory.path().join(name));
        let site = web::serve(Endpoint::Tcp(0), PAGE)?;
        let download = web::serve(Endpoint::Tcp(0), &"x".repeat(DOWNLOAD.1))?;
        let lines = vec![
            format!("HiddenServiceDir {}", quote(&keys)),
            format!("HiddenServicePort 80 {}", site.endpoint()),
            format!("HiddenServicePort {} {}", DOWNLOAD.0, download.endpoint()),
        ];
        let service =
            cores.for_service(|| start_service(experiment, &network, &service_home, lines))?;
        let address = onion_address(&keys)?;

        let clients = Clients::start(experiment, network.torrc())?;
        let observer = Visitor::join(&network, observer_home)?;
        let descriptors = Watch::start(&observer, &address, TIMEOUT)?;

        let mut hoard = Vec::new();
        if let Kind::HoardedPass(count) = experiment.kind {
            progress(&format!("Hoarding {count} passes"));
            let keys = &descriptors.current().descriptor.defences.pass_keys;
            hoard = hoard::buy(&observer, &address, keys, count as usize)?;
        }
        if let Some(holder) = clients.all_of(Class::Pass).first() {
            progress("Earning passes");
            let _open = holder.connect_within(TIMEOUT, &address, 80)?;
            let deadline = Instant::now() + TIMEOUT;
            while clients.passes_held()? == 0 {
                ensure!(Instant::now() < deadline, "the pass holder earned no passes");
                thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(Self {
            address,
            hoard,
            descriptors,
            clients,
            _observer: observer,
            service,
            _sites: [site, download],
            network,
            cores,
            service_home,
            _directory: directory,
        })
    }

    /// What `tearless status --json` says of the service, if it answers.
    pub(super) fn service_status(&self, tearless: &Path) -> Option<Value> {
        let mut command = Command::new(tearless);
        command.args(["status", "--json", "--data-directory"]).arg(self.service_home.join("data"));
        serde_json::from_slice(&command.output().ok()?.stdout).ok()
    }
}

fn start_network(experiment: &Experiment) -> Result<PrivateNetwork> {
    let guards = experiment.tor.as_ref().filter(|_| experiment.public_rules);
    let mut plan = NetworkConfig {
        delay: experiment.delay,
        proxied: experiment.shapes_service_link(),
        public_rules: experiment.public_rules,
        ..NetworkConfig::default()
    };
    if guards.is_some() || experiment.service_link != Rates::default() {
        plan.relays = RELAYS_FOR_MANY_POINTS;
    }
    let network = match guards {
        Some(tor) => PrivateNetwork::start_with_stock_guards(tor, &plan)?,
        None => PrivateNetwork::start_on(&Software::Ours, &plan)?,
    };
    network.link_all_relays()?;
    Ok(network)
}

fn start_service(
    experiment: &Experiment,
    network: &PrivateNetwork,
    home: &Path,
    mut lines: Vec<String>,
) -> Result<Daemon> {
    // Proof of work is on by default in ours, and off in tor.
    if experiment.defence == experiment.stock_service {
        lines.push(format!("HiddenServicePoWDefensesEnabled {}", u8::from(experiment.defence)));
    }
    if experiment.has_passes() {
        lines.extend(FREE_PASSES.map(String::from));
    }
    if experiment.shapes_service_link() {
        let address = public_rules::address_of(home);
        lines.push(format!("OutboundBindAddress {address}"));
        network.access_link(address)?.narrow(experiment.service_link);
    }
    let program = match experiment.stock_service {
        true => Program::Stock(experiment.tor.clone().context("a stock service needs tor")?),
        false => Program::Tearless(experiment.tearless.clone()),
    };
    Daemon::start(&program, network.torrc(), home, &lines)
}
