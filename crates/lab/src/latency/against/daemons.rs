//! Clients and services of either implementation, seen from outside.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::controller::Controller;
use super::{at_once, both};
use crate::report::Sample;
use crate::{
    Daemon, Endpoint, Ports, PrivateNetwork, Program, Server, Socks, SocksError, onion_address,
    quote,
};

const PORT: u16 = 80;
const POLL: Duration = Duration::from_millis(2);
/// The pause between a refusal and the next request.
const RETRY: Duration = Duration::from_millis(250);
/// The limit on what must work before anything can be measured.
const START_TIMEOUT: Duration = Duration::from_secs(180);
const WARM_UP_LANES: usize = 10;

/// What all daemons share: the network, and a backend that sends back what it gets.
pub(super) struct Testbed<'a> {
    network: &'a PrivateNetwork,
    echo: Server,
    timeout: Duration,
}

/// A daemon with a home of its own. It is killed on drop.
pub(super) struct ControlledDaemon<'a> {
    /// The moment just before its process was started.
    pub(super) started: Instant,
    daemon: Daemon,
    controller: Controller,
    config: DaemonConfig<'a>,
}

/// All that it takes to start a daemon, or to start it again.
struct DaemonConfig<'a> {
    testbed: &'a Testbed<'a>,
    program: Program,
    is_service: bool,
    control_port: Ports,
    home: TempDir,
}

/// A bootstrapped client, and a service that has published.
pub(super) struct Pair<'a> {
    client: ControlledDaemon<'a>,
    service: ControlledDaemon<'a>,
    address: String,
}

impl<'a> Testbed<'a> {
    pub(super) fn new(network: &'a PrivateNetwork, timeout: Duration) -> Result<Self> {
        let echo = Server::start(Endpoint::Tcp(0), |socket| {
            let _ended = io::copy(&mut &socket, &mut &socket);
        })?;
        Ok(Self { network, echo, timeout })
    }

    pub(super) fn client(&self, program: &Program) -> Result<ControlledDaemon<'_>> {
        self.daemon(program, false)
    }

    pub(super) fn service(&self, program: &Program) -> Result<ControlledDaemon<'_>> {
        self.daemon(program, true)
    }

    fn daemon(&self, program: &Program, is_service: bool) -> Result<ControlledDaemon<'_>> {
        let control_port = Ports::anywhere(1)?;
        let home = TempDir::new_in(self.network.directory())?;
        DaemonConfig { testbed: self, program: program.clone(), is_service, control_port, home }
            .start()
    }

    pub(super) fn pair(&self, program: &Program) -> Result<Pair<'_>> {
        let [mut client, mut service] =
            both([false, true], |is_service| self.daemon(program, is_service))?;
        client.bootstrapped()?;
        Ok(Pair { address: service.published()?, client, service })
    }
}

impl<'a> DaemonConfig<'a> {
    fn start(self) -> Result<ControlledDaemon<'a>> {
        let home = self.home.path();
        let control_port = Endpoint::Tcp(self.control_port.first());
        let mut lines = vec![format!("ControlPort {control_port}")];
        if self.is_service {
            lines.push(format!("HiddenServiceDir {}", quote(&home.join("keys"))));
            lines.push(format!("HiddenServicePort {PORT} {}", self.testbed.echo.endpoint()));
        }
        let started = Instant::now();
        let mut daemon = Daemon::spawn(&self.program, self.testbed.network.torrc(), home, &lines)?;
        let socket = loop {
            daemon.check_running()?;
            match control_port.connect() {
                Ok(socket) => break socket,
                Err(_) if started.elapsed() < START_TIMEOUT => thread::sleep(POLL),
                Err(error) => bail!("a daemon's control port stayed shut: {error}"),
            }
        };
        let mut controller = Controller::open(socket, START_TIMEOUT)?;
        if self.is_service {
            controller.watch_uploads()?;
        }
        Ok(ControlledDaemon { started, daemon, controller, config: self })
    }
}

impl ControlledDaemon<'_> {
    pub(super) fn bootstrapped(&mut self) -> Result<()> {
        while !self.controller.is_bootstrapped()? {
            ensure!(self.started.elapsed() < START_TIMEOUT, "a client did not bootstrap");
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Its address, once a directory has taken its descriptor.
    pub(super) fn published(&mut self) -> Result<String> {
        self.controller.wait_for_upload()?;
        onion_address(&self.config.home.path().join("keys"))
    }

    pub(super) fn kill_and_restart(self) -> Result<Self> {
        drop(self.daemon);
        self.config.start()
    }

    /// The time from `since` until a byte has come back from `address`, over a new circuit. Like
    /// a user, it asks again when it is refused.
    pub(super) fn reply(&self, address: &str, since: Instant) -> Sample {
        let socks = self.daemon.socks().with_credentials(&rand::random::<u64>().to_string(), "-");
        let mut refusal = None;
        while let Some(left) = self.config.testbed.timeout.checked_sub(since.elapsed()) {
            match echo(&socks.clone().with_timeout(left.max(POLL)), address) {
                Ok(()) => return Ok(since.elapsed()),
                Err(SocksError::Refused(code)) => refusal = Some(code),
                Err(_) => {}
            }
            thread::sleep(RETRY);
        }
        Err(match refusal {
            Some(code) => format!("no reply in time, and the last refusal was {code:#04x}"),
            None => "no reply in time".into(),
        })
    }
}

/// Sends a byte to the service at `address`, and waits for it to come back.
fn echo(socks: &Socks, address: &str) -> Result<(), SocksError> {
    let mut stream = socks.connect(address, PORT)?;
    stream.write_all(b"?")?;
    Ok(stream.read_exact(&mut [0])?)
}

impl Pair<'_> {
    pub(super) fn visit(&self) -> Sample {
        self.client.reply(&self.address, Instant::now())
    }

    /// Makes `count` visits that nobody times.
    pub(super) fn warm_up(&self, count: usize) -> Result<()> {
        let visits = at_once(0..WARM_UP_LANES, |lane| {
            let mut visits = (lane..count).step_by(WARM_UP_LANES);
            visits.try_for_each(|_| self.visit().map(drop)).map_err(anyhow::Error::msg)
        });
        visits.map(drop).context("a service is out of reach on a network with no faults")
    }

    /// The fingerprints of the `count` relays at which most of each one's circuits begin.
    pub(super) fn guards(&mut self, count: usize) -> Result<Vec<String>> {
        let mut guards = Vec::new();
        for daemon in [&mut self.client, &mut self.service] {
            let hops = daemon.controller.first_hops()?;
            ensure!(!hops.is_empty(), "a daemon has no circuit");
            let mut relays = Vec::from_iter(BTreeSet::from_iter(&hops));
            relays.sort_by_key(|&relay| hops.iter().filter(|&hop| hop == relay).count());
            guards.extend(relays.into_iter().rev().take(count).cloned());
        }
        Ok(guards)
    }
}
