//! What the options mean: a checked configuration, as plain data.
//!
//! Names, defaults and limits are those of tor's manual page.

pub(crate) mod authorized_clients;
pub(crate) mod bandwidth;
pub(crate) mod client_keys;
pub(crate) mod control;
mod defences;
pub(crate) mod directory;
mod key_files;
pub mod key_text;
pub(crate) mod listen;
pub(crate) mod log;
pub(crate) mod metrics;
mod onionbalance;
mod outbound;
pub(crate) mod process;
pub(crate) mod relay;
pub(crate) mod service;
pub(crate) mod single_onion;
pub(crate) mod socks;
pub(crate) mod socks_policy;
#[cfg(test)]
mod tests;
pub(crate) mod transition;
mod unsupported;
pub(crate) mod value;

use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::User;
use tearless_circuits::PostQuantum;

use crate::{Report, Settings};
use bandwidth::Bandwidth;
use client_keys::ClientKeys;
use control::Control;
pub(crate) use defences::{granting_socket, take_storage};
use directory::Network;
use log::Log;
use metrics::Metrics;
use process::Process;
use relay::Relay;
use service::Service;
use socks::SocksPort;
use socks_policy::SocksPolicy;

const DEFAULT_LONG_LIVED_PORTS: [u16; 12] =
    [21, 22, 706, 1863, 5050, 5190, 5222, 5223, 6523, 6667, 6697, 8300];
const MAX_THREADS: usize = 1024;
const MIN_CIRCUIT_DIRTINESS: Duration = Duration::from_secs(10);
const MAX_CIRCUIT_DIRTINESS: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// Every implemented option, with defaults filled in. All paths are absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub data_directory: PathBuf,
    pub cache_directory: PathBuf,
    pub options: Options,
    /// Empty if there is no `Log` line: the console is used then.
    pub logs: Vec<Log>,
    /// Whether addresses are scrubbed from the log.
    pub safe_logging: bool,
    pub network: Network,
    pub bandwidth: Option<Bandwidth>,
    pub control: Control,
    pub metrics: Metrics,

    pub socks_ports: Vec<SocksPort>,
    pub socks_policy: SocksPolicy,
    pub passes: tearless_client::PassConfig,
    pub client_keys: ClientKeys,

    pub outbound: tearless_host::OutboundAddresses,

    pub services: Vec<Service>,
    /// Whether the services give up their own anonymity for shorter circuits.
    pub single_onion: bool,
    pub relay: Option<Relay>,
}

/// The options that take one plain value.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// The daemon exits when this process does.
    pub owning_process: Option<u32>,
    /// The times in the logs are multiples of this.
    pub log_time_granularity: Duration,
    pub avoid_disk_writes: bool,
    pub disable_network: bool,
    /// `None` is one for each core.
    pub worker_threads: Option<usize>,
    pub socks_timeout: Duration,
    /// Refuse requests that name an IP address: the application may have leaked a DNS query.
    pub safe_socks: bool,
    /// Log whether each request names an IP address.
    pub test_socks: bool,
    pub client_reject_internal_addresses: bool,
    pub client_dns_reject_internal_addresses: bool,
    pub parallel_introductions: bool,
    pub full_vanguards: bool,
    /// In bytes.
    pub max_mem_in_queues: Option<u64>,
    pub max_circuit_dirtiness: Duration,
    /// `None` is the default.
    pub circuit_build_timeout: Option<Duration>,
    pub learn_circuit_build_timeout: bool,
    pub disable_predicted_circuits: bool,
    pub long_lived_ports: Vec<u16>,
    pub post_quantum: PostQuantum,
    /// `None` is `auto`: upgrade relay hops if an authority's post-quantum key is pinned.
    pub post_quantum_relays: Option<bool>,
    pub enforce_distinct_subnets: bool,
    /// `None` is `auto`: pad when the relay supports it.
    pub connection_padding: Option<bool>,
    pub reduced_connection_padding: bool,
    pub circuit_padding: bool,
    pub reduced_circuit_padding: bool,
    pub client_use_ipv4: bool,
    pub client_use_ipv6: bool,
    pub user: Option<User>,
    /// Whether `user` may still listen on ports below 1024. `None` is only if one is configured.
    pub keep_bind_capabilities: Option<bool>,
    pub run_as_daemon: bool,
    pub pid_file: Option<PathBuf>,
    pub disable_debugger_attachment: bool,
    pub reload_torrc_on_sighup: bool,
}

impl Config {
    /// Reads the key files that `settings` lead to as well. Returns `None` if the report holds
    /// any error.
    pub fn interpret(settings: &Settings, report: &mut Report) -> Option<Self> {
        let mut settings = settings.clone();
        let config = Self::take_from(&mut settings, report);
        // An option that nothing took is one that nothing implements.
        for setting in settings.into_rest() {
            unsupported::judge(&setting, report);
        }
        report.errors().is_empty().then_some(config)
    }

    fn take_from(settings: &mut Settings, report: &mut Report) -> Self {
        let network = Network::take_from(settings, report);
        let public = !network.testing;
        let socks_ports = socks::take_from(settings, report);
        let socks_policy = SocksPolicy::take_from(settings, "SocksPolicy", report);
        let single_onion = single_onion::take_from(settings, report, !socks_ports.is_empty());
        let client_keys = ClientKeys::take_from(settings, report);
        let metrics = Metrics::take_from(settings, report);
        let post_quantum = settings
            .parse("PostQuantum", report, |text| post_quantum(text, &network))
            .unwrap_or_default();
        let post_quantum_relays = settings
            .parse("PostQuantumRelays", report, |text| post_quantum_relays(text, post_quantum))
            .flatten();
        let passes = defences::take_client_passes(settings, report);
        let services = service::take_from(settings, report, single_onion);
        let relay = Relay::take_from(settings, report, &network);
        let bandwidth = bandwidth::take_from(settings, report, relay.is_some());
        let logs = log::take_from(settings, report);
        let log_time_granularity = log::take_time_granularity(settings, report);
        let (client_use_ipv4, client_use_ipv6) = address_families(settings, report);
        let outbound = outbound::take_from(settings, report);
        let max_circuit_dirtiness = max_circuit_dirtiness(settings, report);

        let data_directory = data_directory(settings, report);
        let control = Control::take_from(settings, report, &data_directory);
        let cache = settings.take_one("CacheDirectory").and_then(|line| value::path(&line, report));
        let process = Process::take_from(settings, report);
        let owning_process = settings.parse("__OwningControllerProcess", report, process::id);

        let socks_timeout = settings.parse("SocksTimeout", report, value::positive_interval);
        let build_timeout = settings.parse("CircuitBuildTimeout", report, value::interval);
        let long_lived_ports = settings.parse("LongLivedPorts", report, value::ports);
        let connection_padding = settings.parse("ConnectionPadding", report, value::auto_flag);
        let max_mem_in_queues = settings.parse("MaxMemInQueues", report, value::size);
        let safe_logging =
            settings.parse("SafeLogging", report, |text| safe_logging(text, relay.is_some()));
        let threads =
            settings.parse("NumCPUs", report, |text| value::number(text, 0..=MAX_THREADS));
        let mut flag = |name, default| settings.parse(name, report, value::flag).unwrap_or(default);

        Self {
            cache_directory: cache.unwrap_or_else(|| data_directory.clone()),
            data_directory,
            options: Options {
                owning_process,
                log_time_granularity,
                avoid_disk_writes: flag("AvoidDiskWrites", false),
                disable_network: flag("DisableNetwork", false),
                worker_threads: threads.filter(|&threads| threads != 0),
                socks_timeout: socks_timeout.unwrap_or(Duration::from_secs(120)),
                safe_socks: flag("SafeSocks", false),
                test_socks: flag("TestSocks", false),
                client_reject_internal_addresses: flag("ClientRejectInternalAddresses", public),
                client_dns_reject_internal_addresses: flag(
                    "ClientDNSRejectInternalAddresses",
                    public,
                ),
                parallel_introductions: flag("ParallelIntroductions", false),
                full_vanguards: flag("FullVanguards", false),
                max_mem_in_queues: max_mem_in_queues.filter(|&bytes| bytes != 0),
                max_circuit_dirtiness,
                circuit_build_timeout: build_timeout.filter(|timeout| !timeout.is_zero()),
                learn_circuit_build_timeout: flag("LearnCircuitBuildTimeout", true),
                disable_predicted_circuits: flag("__DisablePredictedCircuits", false),
                long_lived_ports: long_lived_ports.unwrap_or(DEFAULT_LONG_LIVED_PORTS.to_vec()),
                post_quantum,
                post_quantum_relays,
                enforce_distinct_subnets: flag("EnforceDistinctSubnets", public),
                connection_padding: connection_padding.flatten(),
                reduced_connection_padding: flag("ReducedConnectionPadding", false),
                circuit_padding: flag("CircuitPadding", true),
                reduced_circuit_padding: flag("ReducedCircuitPadding", false),
                client_use_ipv4,
                client_use_ipv6,
                user: process.user,
                keep_bind_capabilities: process.keep_bind_capabilities,
                run_as_daemon: process.run_as_daemon,
                pid_file: process.pid_file,
                disable_debugger_attachment: process.disable_debugger_attachment,
                reload_torrc_on_sighup: process.reload_torrc_on_sighup,
            },
            logs,
            safe_logging: safe_logging.unwrap_or(true),
            network,
            bandwidth,
            control,
            metrics,
            socks_ports,
            socks_policy,
            passes,
            client_keys,
            outbound,
            services,
            single_onion,
            relay,
        }
    }
}

pub fn data_directory(settings: &mut Settings, report: &mut Report) -> PathBuf {
    let named = settings.take_one("DataDirectory");
    named.and_then(|line| value::path(&line, report)).unwrap_or_else(|| default_directory(settings))
}

fn default_directory(settings: &Settings) -> PathBuf {
    let user = settings.lines("User").last().map(|line| String::from_utf8_lossy(&line.value));
    let account = user.and_then(|name| process::account(&name).ok());
    match account.map(|account| account.dir).or_else(std::env::home_dir) {
        Some(home) if home != Path::new("/") && home.is_absolute() => home.join(".tor"),
        _ => PathBuf::from("/var/lib/tor"),
    }
}

/// `relay` asks to scrub what a relay logs. Scrubbing is one switch for the whole process.
fn safe_logging(text: &str, is_relay: bool) -> Result<bool, String> {
    if text.eq_ignore_ascii_case("relay") {
        return Ok(is_relay);
    }
    value::flag(text).map_err(|_| format!("{} is not 0, 1 or relay", crate::quote(text)))
}

fn post_quantum(text: &str, network: &Network) -> Result<PostQuantum, String> {
    match &*text.to_ascii_lowercase() {
        "0" => Ok(PostQuantum::Off),
        "auto" => Ok(PostQuantum::Auto),
        "required" => Ok(PostQuantum::Required),
        "strict" if network.pin().is_none() => {
            Err("strict needs an authority that lists the relays' post-quantum keys, pinned with \
             mldsa= on its DirAuthority line, and the public Tor network has none; use required"
                .to_owned())
        }
        "strict" => Ok(PostQuantum::Strict),
        _ => Err(format!("{} is not auto, 0, required or strict", crate::quote(text))),
    }
}

fn post_quantum_relays(text: &str, level: PostQuantum) -> Result<Option<bool>, String> {
    match (value::auto_flag(text)?, level) {
        (Some(true), PostQuantum::Off) => {
            Err("PostQuantum 0 turns every upgrade off; remove one of the two".to_owned())
        }
        (Some(false), PostQuantum::Strict) => {
            Err("PostQuantum strict upgrades every relay hop; remove one of the two".to_owned())
        }
        (wanted, _) => Ok(wanted),
    }
}

fn address_families(settings: &mut Settings, report: &mut Report) -> (bool, bool) {
    let ipv4 = settings.parse("ClientUseIPv4", report, value::flag).unwrap_or(true);
    let Some(setting) = settings.take_one("ClientUseIPv6") else { return (ipv4, true) };
    let ipv6 = setting.parse(report, value::flag).unwrap_or(true);
    if !ipv4 && !ipv6 {
        report.refuse(&setting, "with ClientUseIPv4 also 0 no relay can be reached; set one to 1");
    }
    (ipv4, ipv6)
}

fn max_circuit_dirtiness(settings: &mut Settings, report: &mut Report) -> Duration {
    let configured = settings.take_one("MaxCircuitDirtiness").and_then(|setting| {
        let wanted = setting.parse(report, value::interval)?;
        let allowed = wanted.clamp(MIN_CIRCUIT_DIRTINESS, MAX_CIRCUIT_DIRTINESS);
        if allowed != wanted {
            report.warn(&setting, format!("out of range; using {} seconds", allowed.as_secs()));
        }
        Some(allowed)
    });
    configured.unwrap_or(Duration::from_secs(600))
}

impl Config {
    /// What is wrong with each of the configuration's directories.
    pub fn directory_faults(&self) -> Vec<String> {
        let cache = Some(&self.cache_directory).filter(|cache| **cache != self.data_directory);
        let services = self.services.iter().map(|service| &service.directory);
        let all = [&self.data_directory].into_iter().chain(cache).chain(services);
        all.filter_map(|directory| Some(crate::directories::check(directory).err()?.to_string()))
            .collect()
    }
}
