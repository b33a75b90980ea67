//! Everything that is running before a flood begins.

use std::fs::File;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use tearless_pass::{MAX_BATCH, Pass};

use super::cores::Cores;
use super::descriptors::Watch;
use super::{Class, Experiment, Kind, hoard};
use crate::process::POLL_INTERVAL;
use crate::{
    Daemon, Endpoint, Network, Plan, Program, Scratch, Server, Socks, Software, Visitor,
    onion_address, quote, web,
};

pub(super) const PAGE: &str = "<!doctype html>\n<title>Tearless</title>\n<h1>Still here</h1>\n";
/// The port of a larger page, which is fetched over one circuit that stays open.
pub(super) const DOWNLOAD: (u16, usize) = (81, 200_000);
const PATIENCE: Duration = Duration::from_secs(120);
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
    clients: Vec<(Class, Daemon)>,
    _observer: Visitor,
    pub(super) service: Daemon,
    _sites: [Server; 2],
    pub(super) network: Network,
    _service_home: Scratch,
    client_homes: Scratch,
}

impl Stage {
    pub(super) fn set(experiment: &Experiment, progress: &dyn Fn(&str)) -> Result<Self> {
        let cores = Cores::divide()?;
        if cores.are_shared() {
            progress("There is only one core, so the service shares it with the rest of the lab");
        }
        progress("Starting a private network, a service and its visitors");
        let plan = Plan { delay: experiment.delay, ..Plan::default() };
        let (network, homes) = (Network::start_on(&Software::Ours, &plan)?, Scratch::new()?);
        // The service syncs each spent pass, and must not wait behind a build that has just ended.
        rustix::fs::syncfs(File::open(homes.path())?)?;
        let home = |name: &str| homes.path().join(name);
        let ours = Program::Tearless(experiment.tearless.clone());
        let stock = experiment.tor.clone().map(Program::Stock);

        let site = web::serve(Endpoint::Tcp(0), PAGE)?;
        let download = web::serve(Endpoint::Tcp(0), &"x".repeat(DOWNLOAD.1))?;
        let mut lines = vec![
            format!("HiddenServiceDir {}", quote(&home("keys"))),
            format!("HiddenServicePort 80 {}", site.endpoint()),
            format!("HiddenServicePort {} {}", DOWNLOAD.0, download.endpoint()),
            format!("HiddenServicePoWDefensesEnabled {}", u8::from(experiment.defence)),
        ];
        lines.extend(FREE_PASSES.map(String::from).into_iter().filter(|_| experiment.has_passes()));
        let program = match experiment.stock_service {
            true => stock.as_ref().context("a stock service needs tor")?,
            false => &ours,
        };
        let service = cores
            .for_service(|| Daemon::start(program, network.torrc(), &home("service"), &lines))?;
        let address = onion_address(&home("keys"))?;

        // Real visitors do not share a disk with the service, or with each other.
        let client_homes = Scratch::in_memory()?;
        let home = |name: &str| client_homes.path().join(name);
        let holder = ["OnionPass always".to_owned(), format!("OnionPassBatch {MAX_BATCH}")];
        let clients = [
            experiment.has_passes().then_some((Class::Pass, &ours, &holder[..])),
            Some((Class::Work, &ours, &["OnionPass 0".to_owned()][..])),
            stock.as_ref().map(|stock| (Class::Stock, stock, &[][..])),
        ]
        .map(|client| {
            let (class, program, lines) = client?;
            let daemon = Daemon::start(program, network.torrc(), &home(class.name()), lines);
            Some(daemon.map(|daemon| (class, daemon)))
        });
        let clients = clients.into_iter().flatten().collect::<Result<Vec<_>>>()?;
        let observer = Visitor::start(tearless_circuits::Config::new(
            network.authorities().clone(),
            home("observer"),
        ))?;
        let descriptors = Watch::start(&observer, &address, PATIENCE)?;

        let mut hoard = Vec::new();
        if let Kind::HoardedPass(count) = experiment.kind {
            progress(&format!("Hoarding {count} passes"));
            let keys = &descriptors.current().descriptor.defences.pass_keys;
            hoard = hoard::buy(&observer, &address, keys, count as usize)?;
        }
        let stage = Self {
            address,
            hoard,
            descriptors,
            clients,
            _observer: observer,
            service,
            _sites: [site, download],
            network,
            _service_home: homes,
            client_homes,
        };
        if let Some(holder) = stage.socks(Class::Pass) {
            progress("Earning passes");
            let _open = holder.connect_within(PATIENCE, &stage.address, 80)?;
            let deadline = Instant::now() + PATIENCE;
            while stage.passes_held()? == 0 {
                ensure!(Instant::now() < deadline, "the pass holder earned no passes");
                thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(stage)
    }

    /// By the visitors of that class.
    pub(super) fn passes_held(&self) -> Result<usize> {
        let data = self.client_homes.path().join(Class::Pass.name()).join("data");
        let entries = tearless_client::wallet::list(&data, SystemTime::now())?;
        Ok(entries.iter().map(|entry| entry.count).sum())
    }

    pub(super) fn classes(&self) -> impl Iterator<Item = Class> {
        self.clients.iter().map(|client| client.0)
    }

    pub(super) fn socks(&self, class: Class) -> Option<Socks> {
        self.clients.iter().find(|client| client.0 == class).map(|client| client.1.socks())
    }
}
