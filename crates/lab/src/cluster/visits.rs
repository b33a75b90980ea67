//! Real clients that keep fetching the page, each time on a new circuit.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::fleet::PAGE_PORT;
use super::outcome::Served;
use super::{Experiment, SETUP_TIMEOUT};
use crate::flood::{build_timeout, join, remember_build_times};
use crate::{Daemon, PrivateNetwork, Program, Scratch, web};

pub(super) struct Visitors<'a> {
    experiment: &'a Experiment,
    address: String,
    clients: Vec<Daemon>,
    _homes: Scratch,
}

impl<'a> Visitors<'a> {
    /// Returns once every client has been to `address`, and so holds its descriptor.
    pub(super) fn start(
        experiment: &'a Experiment,
        network: &PrivateNetwork,
        address: &str,
    ) -> Result<Self> {
        let homes = Scratch::in_memory()?;
        let torrc = network.torrc();
        let start = |number: u32| {
            let home = homes.path().join(format!("visitor{number}"));
            let mut lines = Vec::new();
            if let Program::Stock(_) = experiment.visitor {
                let quantile = (f64::from(number) + 0.5) / f64::from(experiment.clients);
                remember_build_times(&home.join("data"), build_timeout(Duration::ZERO, quantile))?;
            } else {
                lines.push("OnionPass 0".to_owned());
            }
            let client = Daemon::start(&experiment.visitor, torrc, &home, &lines)?;
            client.socks().connect_within(SETUP_TIMEOUT, address, PAGE_PORT)?;
            anyhow::Ok(client)
        };
        let clients = thread::scope(|scope| {
            let all = (0..experiment.clients).map(|number| scope.spawn(move || start(number)));
            all.collect::<Vec<_>>().into_iter().map(|client| join(client)?).collect::<Result<_>>()
        })?;
        Ok(Self { experiment, address: address.into(), clients, _homes: homes })
    }

    /// Begins visits at even steps, whatever becomes of those before, until `span` has passed and
    /// `meanwhile` has returned. Then it waits for them all.
    pub(super) fn during<T>(
        &self,
        span: Duration,
        meanwhile: impl FnOnce() -> Result<T>,
    ) -> Result<(Vec<Option<Served>>, T)> {
        let is_over = &AtomicBool::new(false);
        let began = Instant::now();
        thread::scope(|scope| {
            let schedule = scope.spawn(move || {
                let mut visits = Vec::new();
                for client in self.clients.iter().cycle() {
                    if is_over.load(Relaxed) && began.elapsed() >= span {
                        break;
                    }
                    visits.push(scope.spawn(move || self.visit(client)));
                    thread::sleep(self.experiment.step);
                }
                visits.into_iter().map(join).collect::<Result<Vec<_>>>()
            });
            let outcome = meanwhile();
            is_over.store(true, Relaxed);
            Ok((join(schedule)??, outcome?))
        })
    }

    /// There is one SOCKS request, and no reload.
    fn visit(&self, client: &Daemon) -> Option<Served> {
        let patience = self.experiment.patience;
        // Streams with other credentials get another circuit.
        let name = format!("{:x}", rand::random::<u128>());
        let socks = client.socks().with_credentials(&name, "-").with_timeout(patience);
        let began = Instant::now();
        let connection = socks.connect(&self.address, PAGE_PORT).ok()?;
        let machine = web::get(connection, &self.address, "/").ok()?.parse().ok()?;
        Some(Served { machine, took: began.elapsed() }).filter(|served| served.took <= patience)
    }
}
