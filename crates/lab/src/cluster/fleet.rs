//! Three daemons that serve one address, each with a backend that says which of them it is.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;

use super::SETUP_TIMEOUT;
use crate::{
    Daemon, Endpoint, PrivateNetwork, Program, Scratch, Server, onion_address, quote, web,
};

/// How many machines a fleet has.
pub const MACHINES: usize = 3;
/// The port whose page is the number of the machine.
pub(super) const PAGE_PORT: u16 = 80;
/// The port that sends back what it gets, so that its visitor decides how long a download lasts.
pub(super) const ECHO_PORT: u16 = 7;

/// The machines. They are killed on drop.
pub struct Fleet {
    daemons: [Option<Daemon>; MACHINES],
    program: Program,
    network: String,
    lines: Vec<Vec<String>>,
    address: String,
    backends: Vec<Server>,
    directory: Scratch,
}

impl Fleet {
    /// Starts a cluster of `tearless` daemons on the store at `url`. Its passes cost nothing.
    pub fn cluster(tearless: &Path, network: &PrivateNetwork, url: &str) -> Result<Self> {
        let lines = [
            &format!("HiddenServiceCluster {url}"),
            "HiddenServiceOnionPass pow",
            "HiddenServiceOnionPassPrice 0",
            "ShutdownWaitLength 140",
        ];
        let mut fleet = Self::new(Program::Tearless(tearless.into()), network, &lines)?;
        fleet.start_machine(0)?;
        fleet.address = onion_address(&fleet.keys(0))?;
        // It is stopped so that its files hold still while they are copied.
        fleet.kill(0);
        for machine in 1..MACHINES {
            let mut copy = Command::new("cp");
            copy.arg("-a").arg(fleet.keys(0).join(".")).arg(fleet.keys(machine));
            ensure!(copy.status()?.success(), "cannot copy the service's directory");
        }
        (0..MACHINES).try_for_each(|machine| fleet.start_machine(machine))?;
        Ok(fleet)
    }

    /// Starts Onionbalance instances for the frontend at `address`, which the caller runs.
    pub fn instances(program: Program, network: &PrivateNetwork, address: &str) -> Result<Self> {
        let mut fleet = Self::new(program, network, &["HiddenServiceOnionbalanceInstance 1"])?;
        fleet.address = address.into();
        for machine in 0..MACHINES {
            let config = format!("MasterOnionAddress {address}\n");
            fs::write(fleet.keys(machine).join("ob_config"), config)?;
            fleet.start_machine(machine)?;
        }
        Ok(fleet)
    }

    fn new(program: Program, network: &PrivateNetwork, options: &[&str]) -> Result<Self> {
        let mut fleet = Self {
            daemons: Default::default(),
            program,
            network: network.torrc().into(),
            lines: Vec::new(),
            address: String::new(),
            backends: Vec::new(),
            directory: Scratch::new()?,
        };
        for machine in 0..MACHINES {
            let keys = fleet.keys(machine);
            DirBuilder::new().recursive(true).mode(0o700).create(&keys)?;
            let page = web::serve(Endpoint::Tcp(0), &machine.to_string())?;
            let echo = Server::start(Endpoint::Tcp(0), |it| drop(io::copy(&mut &it, &mut &it)))?;
            let mut lines = vec![
                format!("HiddenServiceDir {}", quote(&keys)),
                format!("HiddenServicePort {PAGE_PORT} {}", page.endpoint()),
                format!("HiddenServicePort {ECHO_PORT} {}", echo.endpoint()),
            ];
            lines.extend(options.iter().map(|&line| line.to_owned()));
            if let Ok(severity) = std::env::var("TEARLESS_TEST_LOG") {
                lines.push(format!("Log {severity} stdout"));
            }
            fleet.lines.push(lines);
            fleet.backends.extend([page, echo]);
        }
        Ok(fleet)
    }

    /// The address that they serve.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// A machine's `HiddenServiceDir`.
    pub fn keys(&self, machine: usize) -> PathBuf {
        self.home(machine).join("keys")
    }

    fn home(&self, machine: usize) -> PathBuf {
        self.directory.path().join(format!("machine{machine}"))
    }

    /// Starts a machine with the files that it had, and kills it first if it runs.
    pub fn start_machine(&mut self, machine: usize) -> Result<()> {
        self.kill(machine);
        let home = self.home(machine);
        let daemon = Daemon::start(&self.program, &self.network, &home, &self.lines[machine])?;
        self.daemons[machine] = Some(daemon);
        Ok(())
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self, machine: usize) {
        self.daemons[machine] = None;
    }

    /// Sends SIGSTOP.
    pub fn freeze(&mut self, machine: usize) -> Result<()> {
        self.daemon(machine)?.signal(Signal::STOP)
    }

    /// Sends SIGTERM, and does not wait.
    pub fn terminate(&mut self, machine: usize) -> Result<()> {
        self.daemon(machine)?.signal(Signal::TERM)
    }

    /// Waits for a machine to end by itself.
    pub fn wait_for_exit(&mut self, machine: usize) -> Result<()> {
        self.daemon(machine)?.wait(SETUP_TIMEOUT)?;
        self.kill(machine);
        Ok(())
    }

    fn daemon(&mut self, machine: usize) -> Result<&mut Daemon> {
        self.daemons[machine].as_mut().with_context(|| format!("machine {machine} is not running"))
    }

    /// What `tearless status --json` says of a machine's service, if it answers.
    pub fn status(&self, machine: usize) -> Option<Value> {
        let Program::Tearless(tearless) = &self.program else { return None };
        let mut command = Command::new(tearless);
        command.args(["status", "--json", "--data-directory"]).arg(self.home(machine).join("data"));
        let mut report: Value = serde_json::from_slice(&command.output().ok()?.stdout).ok()?;
        report.pointer_mut("/services/0").map(Value::take)
    }

    /// The machine that says that it holds the publisher's lease.
    pub fn publisher(&self) -> Option<usize> {
        let publishes = |status: Value| {
            let mut members = status["cluster"]["members"].as_array().into_iter().flatten();
            members.any(|member| member["is_self"] == true && member["is_publisher"] == true)
        };
        (0..MACHINES).find(|&machine| self.status(machine).is_some_and(publishes))
    }

    /// The end of each machine's log.
    pub fn log_tails(&self) -> String {
        let tail = |machine| {
            let tail = crate::log_tail(&self.home(machine).join("log"), 25);
            format!("---- machine {machine} logged:\n{tail}\n")
        };
        (0..MACHINES).map(tail).collect()
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = io::stderr().write_all(self.log_tails().as_bytes());
        }
    }
}
