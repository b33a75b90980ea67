//! Starts everything that a flood needs: the network, the service, its visitors, and any hoard of
//! passes.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rand::CryptoRng;
use serde_json::Value;
use tearless_channel::{Circuit, TokenTiming};
use tearless_host::key_rng;
use tearless_pass::{Batch, MAX_BATCH, Pass, PublishedKeys, Reassembly, Reply, Request, ServiceId};
use tearless_proto::onion::Puzzle;
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use super::clients::Clients;
use super::cores::Cores;
use super::descriptors::DescriptorWatch;
use super::{Class, Experiment, Kind};
use crate::process::POLL_INTERVAL;
use crate::{
    Daemon, Endpoint, NetworkConfig, PrivateNetwork, Program, Rates, Scratch, Server, Software,
    Visitor, onion_address, public_rules, quote, web,
};

pub(super) const PAGE: &str = "<!doctype html>\n<title>Tearless</title>\n<h1>Still here</h1>\n";
/// The port of a larger page, which is fetched over one circuit that stays open.
pub(super) const DOWNLOAD_PORT: u16 = 81;
pub(super) const DOWNLOAD_BYTES: usize = 200_000;
const TIMEOUT: Duration = Duration::from_secs(120);
/// Enough for a service whose link is too narrow to add introduction points and keep its old ones.
const RELAYS_FOR_MANY_POINTS: u16 = 26;
/// Lets pass holders, and a hoarder, fill their wallets without a long wait. Spending is unchanged.
const FREE_PASSES: [&str; 4] = [
    "HiddenServiceOnionPass pow",
    "HiddenServiceOnionPassPrice 0",
    "HiddenServiceOnionPassPerCircuit 10000000",
    "HiddenServiceOnionPassPerHour 100000000",
];

/// The fields are dropped in order: clients first, and the network last.
pub(super) struct Testbed {
    pub(super) address: String,
    pub(super) hoard: Vec<Pass>,
    pub(super) descriptors: DescriptorWatch,
    pub(super) clients: Clients,
    _observer: Visitor,
    pub(super) service: Daemon,
    _sites: [Server; 2],
    pub(super) network: PrivateNetwork,
    pub(super) cores: Cores,
    service_home: PathBuf,
    _directory: Scratch,
}

impl Testbed {
    pub(super) fn start(experiment: &Experiment, progress: &dyn Fn(&str)) -> Result<Self> {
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
        let service_home = directory.path().join("service");
        let keys = directory.path().join("keys");
        let site = web::serve(Endpoint::Tcp(0), PAGE)?;
        let download = web::serve(Endpoint::Tcp(0), &"x".repeat(DOWNLOAD_BYTES))?;
        let lines = vec![
            format!("HiddenServiceDir {}", quote(&keys)),
            format!("HiddenServicePort 80 {}", site.endpoint()),
            format!("HiddenServicePort {} {}", DOWNLOAD_PORT, download.endpoint()),
        ];
        let service =
            cores.for_service(|| start_service(experiment, &network, &service_home, lines))?;
        let address = onion_address(&keys)?;

        let clients = Clients::start(experiment, network.torrc())?;
        let observer = Visitor::join(&network, directory.path().join("observer"))?;
        let descriptors = DescriptorWatch::start(&observer, &address, TIMEOUT)?;

        let mut hoard = Vec::new();
        if let Kind::HoardedPass(count) = experiment.kind {
            progress(&format!("Hoarding {count} passes"));
            let keys = &descriptors.current().descriptor.defences.pass_keys;
            hoard = buy_hoard(&observer, &address, keys, count as usize, &mut key_rng())?;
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
    let mut config = NetworkConfig {
        delay: experiment.delay,
        proxied: experiment.shapes_service_link(),
        public_rules: experiment.public_rules,
        ..NetworkConfig::default()
    };
    if guards.is_some() || experiment.service_link != Rates::default() {
        config.relays = RELAYS_FOR_MANY_POINTS;
    }
    let network = match guards {
        Some(tor) => PrivateNetwork::start_with_stock_guards(tor, &config)?,
        None => PrivateNetwork::start_on(&Software::Ours, &config)?,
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

/// Buys `count` passes from the lab's service, which gives them away.
pub(crate) fn buy_hoard(
    visitor: &Visitor,
    address: &str,
    keys: &PublishedKeys,
    count: usize,
    rng: &mut impl CryptoRng,
) -> Result<Vec<Pass>> {
    let _open = visitor.socks.connect_within(TIMEOUT, address, 80)?;
    let circuit = visitor.circuit()?;
    let service = ServiceId(*address.parse::<HsId>()?.as_ref());
    let ask =
        |request| visitor.block_on(async { timeout(TIMEOUT, exchange(&circuit, request)).await? });
    let mut passes = Vec::new();
    let solver = &mut tearless_equix::Solver::new();
    while passes.len() < count {
        let size = MAX_BATCH.min(count - passes.len());
        let batch = Batch::new(service, keys, size, SystemTime::now(), rng)?;
        let request = batch.request();
        let Reply::Price { effort, quote } = ask(Request::enquiry(request.key(), size))? else {
            bail!("the service named no price for passes");
        };
        let puzzle = Puzzle::for_passes(quote, request.digest(), effort);
        let work = (0..).find_map(|nonce| puzzle.attempt(solver, nonce));
        match ask(request.with_answer(work.map(|work| work.to_bytes()).unwrap_or_default()))? {
            Reply::Issued(evaluations) => passes.extend(batch.finish(&evaluations)?.passes),
            other => bail!("the service answered {other:?} after {} passes", passes.len()),
        }
    }
    Ok(passes)
}

/// Sends one request for passes, and puts the reply together from its cells.
async fn exchange(circuit: &Circuit, request: Request) -> Result<Reply> {
    circuit.request_passes(request.encode(), TokenTiming::AtOnce)?;
    let mut parts = Reassembly::default();
    loop {
        if let Some(reply) = parts.reply(&circuit.next_token().await?)? {
            return Ok(reply);
        }
    }
}
