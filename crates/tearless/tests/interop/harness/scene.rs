//! A network, and a directory for one test's daemons.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{env, fs, thread};

use tearless_lab::{
    Daemon, Endpoint, NetworkConfig, PrivateNetwork, Program, Scratch, Socks, Software, StockTor,
    log_tail, quote, web,
};

use super::{PATIENCE, dns};

pub const TEARLESS: &str = env!("CARGO_BIN_EXE_tearless");
const LOG_TAIL_LINES: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Implementation {
    Stock,
    Ours,
}

impl Implementation {
    pub fn program(self) -> Program {
        match self {
            Self::Stock => Program::Stock(stock_tor().clone()),
            // `cargo xtask arm` names a launcher of its build.
            Self::Ours => Program::Tearless(
                env::var_os("TEARLESS_UNDER_TEST").unwrap_or(TEARLESS.into()).into(),
            ),
        }
    }
}

pub fn stock_tor() -> &'static StockTor {
    static TOR: OnceLock<StockTor> = OnceLock::new();
    TOR.get_or_init(|| StockTor::find().unwrap())
}

/// A failure to start is kept too, so that the tests that wait do not each try again.
type Started = Result<Arc<PrivateNetwork>, String>;

fn start(plan: &NetworkConfig) -> Started {
    start_on(&Software::Stock(stock_tor().clone()), plan)
}

fn start_on(software: &Software, plan: &NetworkConfig) -> Started {
    let start = || PrivateNetwork::start_on(software, plan).map_err(|error| format!("{error:#}"));
    let mut network = start()?;
    for _ in 0..3 {
        if has_a_dissenter(&network) {
            drop(network);
            network = start()?;
        }
    }
    Ok(Arc::new(network))
}

/// On a busy machine a stock authority can miss a vote, and has then been seen to extend no circuit.
fn has_a_dissenter(network: &PrivateNetwork) -> bool {
    let nodes = fs::read_dir(network.directory().join("nodes")).into_iter().flatten().flatten();
    let mut logs = nodes.flat_map(|node| fs::read_to_string(node.path().join("log")));
    logs.any(|log| log.contains("Mismatched digest"))
}

/// Where one test takes place. If the test fails, this prints and saves its daemons' logs.
pub struct Scene {
    pub network: Arc<PrivateNetwork>,
    directory: Scratch,
}

impl Scene {
    /// On the network that most tests share: congestion control, and exits that ask [`dns`].
    pub fn shared() -> Self {
        static NETWORK: OnceLock<Started> = OnceLock::new();
        let plan = || NetworkConfig { resolver: Some(dns::start()), ..NetworkConfig::default() };
        Self::on(NETWORK.get_or_init(|| start(&plan())))
    }

    /// On a shared network whose consensus turns congestion control off. Stock clients and services
    /// obey that, so a connection with one of them has fixed windows. The relays go on granting it,
    /// as those of tor 0.4.9.12 and later do.
    pub fn fixed_windows() -> Self {
        static NETWORK: OnceLock<Started> = OnceLock::new();
        let plan = || NetworkConfig {
            consensus_params: vec!["cc_alg=0".into()],
            node_lines: vec!["__AlwaysCongestionControl 1".into()],
            ..NetworkConfig::default()
        };
        Self::on(NETWORK.get_or_init(|| start(&plan())))
    }

    /// On a shared network of our authority and our relays, with this congestion control.
    pub fn ours(congestion_control: bool) -> Self {
        static NETWORKS: [OnceLock<Started>; 2] = [const { OnceLock::new() }; 2];
        let consensus_params = Vec::from_iter((!congestion_control).then(|| "cc_alg=0".into()));
        let plan = NetworkConfig { consensus_params, ..NetworkConfig::default() };
        let network = &NETWORKS[usize::from(congestion_control)];
        Self::on(network.get_or_init(|| start_on(&Software::Ours, &plan)))
    }

    /// On a shared network of this implementation's relays, under the public network's rules.
    pub fn public_rules(relays: Implementation) -> Self {
        static NETWORKS: [OnceLock<Started>; 2] = [const { OnceLock::new() }; 2];
        let plan = NetworkConfig { public_rules: true, relays: 6, ..NetworkConfig::default() };
        Self::on(NETWORKS[relays as usize].get_or_init(|| match relays {
            Implementation::Stock => start(&plan),
            Implementation::Ours => start_on(&Software::Ours, &plan),
        }))
    }

    /// On the one mixed network, which `plan` describes.
    pub fn mixed(plan: fn() -> NetworkConfig) -> Self {
        static NETWORK: OnceLock<Started> = OnceLock::new();
        let software = Software::Mixed { tor: stock_tor().clone(), tearless: TEARLESS.into() };
        Self::on(NETWORK.get_or_init(|| start_on(&software, &plan())))
    }

    /// On a network of its own.
    pub fn private(plan: &NetworkConfig) -> Self {
        Self::on(&start(plan))
    }

    /// On a network that the caller shares among its tests.
    pub fn on_network(network: Arc<PrivateNetwork>) -> Self {
        Self::on(&Ok(network))
    }

    fn on(started: &Started) -> Self {
        let network = started.clone().unwrap_or_else(|error| panic!("no network: {error}"));
        Self { network, directory: Scratch::new().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A bootstrapped daemon. Starting the same `name` again keeps its DataDirectory.
    pub fn daemon(&self, implementation: Implementation, name: &str, lines: &[String]) -> Daemon {
        let mut lines = lines.to_vec();
        if let Ok(severity) = env::var("TEARLESS_TEST_LOG") {
            lines.push(format!("Log {severity} stdout"));
        }
        Daemon::start(&implementation.program(), self.network.torrc(), &self.path(name), &lines)
            .unwrap_or_else(|error| panic!("{name} ({implementation:?}) did not start: {error:#}"))
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        let test = thread::current().name().unwrap_or("unnamed").replace("::", "-");
        let saved = Path::new(env!("CARGO_TARGET_TMPDIR")).join("interop").join(test);
        let _ = fs::remove_dir_all(&saved);
        let _ = fs::create_dir_all(&saved);
        let parents = [self.directory.path().to_owned(), self.network.directory().join("nodes")];
        for home in parents.iter().flat_map(fs::read_dir).flatten().flatten() {
            for file in ["log.previous", "log"] {
                let log = home.path().join(file);
                let name = format!("{}.{file}", home.file_name().display());
                if fs::copy(&log, saved.join(&name)).is_ok() && log.starts_with(&parents[0]) {
                    eprintln!("---- {name} ends with:\n{}", log_tail(&log, LOG_TAIL_LINES));
                }
            }
        }
        eprintln!("---- whole logs, the relays' too, are in {}", saved.display());
    }
}

/// The torrc lines for an onion service that keeps its keys in `directory`.
pub fn host(directory: &Path, ports: &[(u16, &Endpoint)]) -> Vec<String> {
    let ports = ports.iter().map(|(port, target)| format!("HiddenServicePort {port} {target}"));
    [format!("HiddenServiceDir {}", quote(directory))].into_iter().chain(ports).collect()
}

/// The page at `host` and `port`, allowing time for a descriptor to be published.
#[track_caller]
pub fn fetch(socks: &Socks, host: &str, port: u16) -> String {
    web::get(socks.connect_within(PATIENCE, host, port).unwrap(), host, "/").unwrap()
}
