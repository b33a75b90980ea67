//! A network of stock relays under the public rules, with our service, tor's, and their visitors.

use std::io::{self, Read};
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tearless_lab::{
    Daemon, Endpoint, Gateway, NetworkConfig, Ports, PrivateNetwork, Program, Rates, Scratch,
    Server, Socks, StockTor, onion_address, public_rules, quote, web,
};

use super::controller::Controller;

pub(super) const SMALL: Page = Page { port: 80, bytes: 2000 };
pub(super) const LARGE: Page = Page { port: 82, bytes: 20_000 };
/// How long a visitor waits for the page.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
/// Sends without end.
const DOWNLOAD_PORT: u16 = 81;
/// Most of the 16 that a start makes, so that a client is sure to find the descriptor.
const UPLOADS: usize = 12;
const TIMEOUT: Duration = Duration::from_secs(180);
/// Visits that come closer together would have our service build spare circuits for a burst.
const BETWEEN_FIRST_VISITS: Duration = Duration::from_millis(1500);

/// A value for each side of the comparison: first ours, and then tor's.
type Sides<T> = [T; 2];

/// A page that both services have.
#[derive(Clone, Copy)]
pub(super) struct Page {
    port: u16,
    pub(super) bytes: usize,
}

#[derive(Clone)]
pub(super) struct Plan {
    /// Runs the relays, and the clients that both services share.
    pub(super) tor: StockTor,
    pub(super) services: Sides<Program>,
    pub(super) has_own_clients: bool,
    /// How many clients visit each service.
    pub(super) clients: usize,
    pub(super) delay: Duration,
    /// The bytes a second that each service can send.
    pub(super) uplink: Option<NonZeroU64>,
}

/// The fields are dropped in order, the network last.
pub(super) struct Testbed {
    _clients: Vec<Daemon>,
    sites: Sides<Site>,
    _network: PrivateNetwork,
    _home: Scratch,
}

/// A service, and the clients that visit it.
pub(super) struct Site {
    address: String,
    clients: Vec<Socks>,
    control_port: Ports,
    _daemon: Daemon,
    _gateway: Option<Gateway>,
    _backends: [Server; 3],
}

impl Testbed {
    /// Returns once every client has visited its services.
    pub(super) fn start(plan: &Plan) -> Result<Self> {
        let config =
            NetworkConfig { delay: plan.delay, public_rules: true, ..NetworkConfig::default() };
        let network = PrivateNetwork::start(&plan.tor, &config)?;
        let home = Scratch::new()?;
        let mut sites = both([0, 1], |side| {
            Site::start(plan, side, &network, &home.path().join(format!("service{side}")))
        })?;

        let stock = [Program::Stock(plan.tor.clone())];
        let kinds = if plan.has_own_clients { &plan.services[..] } else { &stock };
        let programs = kinds.iter().flat_map(|kind| std::iter::repeat_n(kind, plan.clients));
        let clients = at_once(programs.enumerate(), |(number, program)| {
            // tor's client slows to a crawl with thousands of open circuits.
            let mut lines = vec!["MaxCircuitDirtiness 10".to_owned()];
            // Where all links take the same time, tor learns a timeout that leaves no margin, and
            // its own retries would hide what the services do.
            if matches!(program, Program::Stock(_)) {
                lines.push("LearnCircuitBuildTimeout 0".into());
            }
            let home = home.path().join(format!("client{number}"));
            Daemon::start(program, network.torrc(), &home, &lines)
        })?;
        for (site, clients) in sites.iter_mut().zip(clients.chunks(plan.clients).cycle()) {
            site.clients = clients.iter().map(Daemon::socks).collect();
        }
        both(sites.each_ref(), |site| {
            let visit = |client: &Socks| client.connect_within(TIMEOUT, &site.address, SMALL.port);
            at_once(site.clients.iter().zip(0..), |(client, number)| {
                thread::sleep(BETWEEN_FIRST_VISITS * number);
                web::get(visit(client)?, &site.address, "/")
            })
        })?;
        Ok(Self { _clients: clients, sites, _network: network, _home: home })
    }

    pub(super) fn sites(&self) -> Sides<&Site> {
        self.sites.each_ref()
    }
}

impl Site {
    fn start(plan: &Plan, side: usize, network: &PrivateNetwork, home: &Path) -> Result<Self> {
        let serve = |page: Page| web::serve(Endpoint::Tcp(0), &"x".repeat(page.bytes));
        let small = serve(SMALL)?;
        let large = serve(LARGE)?;
        let download = Server::start(Endpoint::Tcp(0), |mut socket| {
            let _visitor_has_left = io::copy(&mut io::repeat(7), &mut socket);
        })?;
        let control_port = Ports::anywhere(1)?;
        let control = Endpoint::Tcp(control_port.first());
        let keys = home.join("keys");
        let mut lines = vec![
            format!("ControlPort {control}"),
            format!("HiddenServiceDir {}", quote(&keys)),
            format!("HiddenServicePort {} {}", SMALL.port, small.endpoint()),
            format!("HiddenServicePort {} {}", LARGE.port, large.endpoint()),
            format!("HiddenServicePort {DOWNLOAD_PORT} {}", download.endpoint()),
        ];
        let program = &plan.services[side];
        let source = public_rules::address_of(home);
        if plan.uplink.is_some() {
            network.access_link(source)?.narrow(Rates { up: plan.uplink, down: None });
        }
        // tor has to dial through a gateway, whose buffers lengthen its queue. So ours does too.
        let is_ours = matches!(program, Program::Tearless(_));
        let gateway = is_ours.then(|| Gateway::start(&[source], 0)).transpose()?;
        lines.extend(gateway.as_ref().map(Gateway::torrc_line));
        let daemon = Daemon::spawn(program, network.torrc(), home, &lines)?;
        Controller::follow(&control, "HS_DESC")?.wait_for_uploads(UPLOADS)?;
        Ok(Self {
            address: onion_address(&keys)?,
            clients: Vec::new(),
            control_port,
            _daemon: daemon,
            _gateway: gateway,
            _backends: [small, large, download],
        })
    }

    pub(super) fn control_port(&self) -> Endpoint {
        Endpoint::Tcp(self.control_port.first())
    }

    /// Makes requests on a new circuit. The clients take turns by `number`.
    fn client(&self, number: usize) -> Socks {
        let client = &self.clients[number % self.clients.len()];
        client.with_credentials("-", &rand::random::<u64>().to_string())
    }

    /// The time until the page has arrived, or else [`PATIENCE`]. Like a user, it asks again if it
    /// is refused.
    pub(super) fn visit(&self, number: usize, page: Page) -> Duration {
        let began = Instant::now();
        let client = self.client(number).with_timeout(PATIENCE);
        let stream = client.connect_within(PATIENCE, &self.address, page.port).ok();
        let body = stream.and_then(|stream| web::get(stream, &self.address, "/").ok());
        let is_whole = body.is_some_and(|body| body.len() == page.bytes);
        if is_whole { began.elapsed().min(PATIENCE) } else { PATIENCE }
    }

    /// Adds the bytes of a download to `received`, until it `is_over`.
    pub(super) fn download(
        &self,
        number: usize,
        received: &AtomicU64,
        is_over: &AtomicBool,
    ) -> Result<()> {
        let mut stream =
            self.client(number).connect_within(TIMEOUT, &self.address, DOWNLOAD_PORT)?;
        let mut buffer = [0; 16 << 10];
        while !is_over.load(Relaxed) {
            let length = stream.read(&mut buffer)?;
            ensure!(length > 0, "a download was cut short");
            received.fetch_add(length as u64, Relaxed);
        }
        Ok(())
    }
}

/// Works on each item on a thread of its own.
pub(super) fn at_once<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().expect("none panics")).collect()
    })
}

pub(super) fn both<I: Send, T: Send>(
    items: [I; 2],
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<[T; 2]> {
    at_once(items, work)?.try_into().ok().context("two items have two results")
}
