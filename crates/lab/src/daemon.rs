//! A client or onion service on a private network, run by either implementation.

use std::fs::{self, DirBuilder};
use std::net::Ipv4Addr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::gateway::Gateway;
use crate::process::{Group, POLL_INTERVAL, Process};
use crate::{Endpoint, Ports, Socks, StockTor, public_rules, torrc};

const BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(180);

/// What runs a daemon. Both take the same flags and torrc.
#[derive(Clone, Debug)]
pub enum Program {
    /// Unmodified tor.
    Stock(StockTor),
    /// The `tearless` executable at this path.
    Tearless(PathBuf),
}

/// A running daemon. It is killed on drop, or when this process dies.
#[derive(Debug)]
pub struct Daemon {
    process: Process,
    socks_port: Ports,
    address: Ipv4Addr,
    _gateway: Option<Gateway>,
    _group: Group,
}

impl Daemon {
    /// [`spawn`](Self::spawn)s a daemon and waits until it has bootstrapped.
    pub fn start(program: &Program, network: &str, home: &Path, lines: &[String]) -> Result<Self> {
        let mut daemon = Self::spawn(program, network, home, lines)?;
        daemon.wait_for_log("Bootstrapped 100%", BOOTSTRAP_TIMEOUT)?;
        Ok(daemon)
    }

    /// Starts a daemon whose torrc is `network` (see [`PrivateNetwork::torrc`](crate::PrivateNetwork::torrc)),
    /// a free SocksPort with extended errors, and `lines`.
    ///
    /// `home` holds `torrc`, `log` and, unless `lines` name another, the DataDirectory `data`.
    /// Using a home again keeps the data and moves the log to `log.previous`.
    ///
    /// Under the public rules it dials from the [address of its home](public_rules::address_of),
    /// unless `lines` have an `OutboundBindAddress`.
    pub fn spawn(program: &Program, network: &str, home: &Path, lines: &[String]) -> Result<Self> {
        ensure!(
            network.lines().any(|line| line.starts_with("DirAuthority ")),
            "without DirAuthority lines a daemon would join the public Tor network"
        );
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(home)
            .with_context(|| format!("cannot create {}", home.display()))?;
        let socks_port = Ports::anywhere(1)?;
        let mut all = vec![
            network.trim_end().to_owned(),
            format!("SocksPort {} ExtendedErrors", Endpoint::Tcp(socks_port.first())),
        ];
        if !lines.iter().any(|line| line.starts_with("DataDirectory ")) {
            all.push(format!("DataDirectory {}", torrc::quote(&home.join("data"))));
        }
        all.extend_from_slice(lines);
        let chosen = lines.iter().find_map(|line| line.strip_prefix("OutboundBindAddress "));
        let chosen = chosen.and_then(|address| address.parse().ok());
        let has_public_rules = network.contains(public_rules::NOTICE.trim_end());
        let address = chosen.or_else(|| has_public_rules.then(|| public_rules::address_of(home)));
        let mut gateway = None;
        match (program, address) {
            (Program::Stock(_), Some(address)) => {
                all.push(gateway.insert(Gateway::start(&[address], 0)?).torrc_line());
            }
            (Program::Tearless(_), Some(address)) if chosen.is_none() => {
                all.push(format!("OutboundBindAddress {address}"));
            }
            _ => {}
        }
        torrc::write(&home.join("torrc"), &all)?;

        let log = home.join("log");
        if log.exists() {
            fs::rename(&log, home.join("log.previous"))?;
        }
        let executable = match program {
            Program::Stock(stock) => stock.tor(),
            Program::Tearless(path) => path,
        };
        let group = Group::new()?;
        let process = group.spawn(&mut torrc::command(executable, home), &log)?;
        let address = address.unwrap_or(Ipv4Addr::LOCALHOST);
        Ok(Self { process, socks_port, address, _gateway: gateway, _group: group })
    }

    /// The address that relays see it at.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// Its SocksPort.
    pub fn socks(&self) -> Socks {
        Socks::new(Endpoint::Tcp(self.socks_port.first()))
    }

    /// All that it has written to standard output and standard error.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.process.log()).unwrap_or_default()).into_owned()
    }

    /// Fails, quoting the log, if it has ended.
    pub(crate) fn check_running(&mut self) -> Result<()> {
        self.process.check_running()
    }

    /// Waits for `text` to appear in the log. Fails early if the daemon ends.
    pub fn wait_for_log(&mut self, text: &str, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        while !self.log().contains(text) {
            self.process.check_running()?;
            ensure!(
                Instant::now() < deadline,
                "no {text:?} within {timeout:?}; {}",
                self.process.log_excerpt()
            );
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Its resident memory, less the pages of mapped files, which come and go with the page cache.
    pub fn resident_bytes(&self) -> Result<u64> {
        self.memory("RssAnon:")
    }

    /// Its resident memory, mapped files included.
    pub fn all_resident_bytes(&self) -> Result<u64> {
        self.memory("VmRSS:")
    }

    /// The most memory that it has had resident, mapped files included.
    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.memory("VmHWM:")
    }

    pub(crate) fn open_descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.process.id()))?.count())
    }

    fn memory(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let field = status.lines().find_map(|line| line.strip_prefix(field));
        let kibibytes = field.context("the daemon has ended")?.trim_end_matches("kB").trim();
        Ok(kibibytes.parse::<u64>()? << 10)
    }

    /// The bytes that it has passed to `write`, which are those for its files and its log.
    pub fn written_bytes(&self) -> Result<u64> {
        let counts = fs::read_to_string(format!("/proc/{}/io", self.process.id()))?;
        let count = counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok());
        count.context("cannot read how much the daemon has written")
    }

    /// The user and system time of all its threads, including those that have ended.
    pub fn cpu_time(&self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        let ticks = cpu_ticks(&stat).context("cannot read the daemon's CPU time")?;
        Ok(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
    }

    /// Waits for it to end by itself.
    pub fn wait(&mut self, timeout: Duration) -> Result<ExitStatus> {
        self.process.wait(timeout)
    }

    pub(crate) fn signal(&mut self, signal: Signal) -> Result<()> {
        self.process.signal(signal)
    }

    /// Sends SIGTERM and waits for it to end.
    pub fn stop(mut self) -> Result<ExitStatus> {
        self.process.terminate()
    }
}

/// `utime` plus `stime`: fields 14 and 15 in proc_pid_stat(5), where the name is field 2.
fn cpu_ticks(stat: &str) -> Option<u64> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    Some(fields.next()?.parse::<u64>().ok()? + fields.next()?.parse::<u64>().ok()?)
}

/// The `.onion` name that a daemon has written in a HiddenServiceDir.
pub fn onion_address(service_directory: &Path) -> Result<String> {
    let file = service_directory.join("hostname");
    let name = fs::read_to_string(&file);
    Ok(name.with_context(|| format!("cannot read {}", file.display()))?.trim_end().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_is_user_plus_system_whatever_the_name() {
        let stat = "7 (a) b) S 1 7 7 0 -1 4194560 900 0 3 0 120 45 8 9 20 0 3";
        assert_eq!(cpu_ticks(stat), Some(165));
    }

    #[test]
    fn no_daemon_starts_without_private_authorities() {
        let home = tempfile::tempdir().unwrap();
        let program = Program::Tearless("/bin/true".into());
        let error = Daemon::spawn(&program, "TestingTorNetwork 1", home.path(), &[]).unwrap_err();
        assert!(error.to_string().contains("public Tor network"));
    }
}
