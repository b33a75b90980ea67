//! What the lines mean together: a checked configuration, as plain data.
//!
//! The table reads every option that takes one value into [`Options`]. The modules below read the
//! lists, and check the options against each other. [`crate::library`] turns the result into the settings of
//! `tearless-onion`.

pub(crate) mod authorized_clients;
mod bandwidth;
pub(crate) mod bridges;
pub(crate) mod client_keys;
pub(crate) mod control;
mod defences;
pub(crate) mod directory;
pub(crate) mod entrances;
pub(crate) mod log;
pub(crate) mod metrics;
pub(crate) mod nodes;
mod outbound;
pub(crate) mod policy;
pub(crate) mod reach;
pub(crate) mod relay;
pub(crate) mod service;
pub(crate) mod socks;
pub(crate) mod steering;
mod unimplemented;

use std::path::{self, PathBuf};

use tearless_onion::config::{Bandwidth, PostQuantum};
use tearless_onion::wallet::{MAX_SITES, Spending, Storage};

use crate::key_text::parse_address;
use crate::report::{Report, quote};
use crate::settings::Settings;
use crate::table::types::{KeptSites, Optional, Path, Scrubbing, WalletMode};
use crate::table::{self, Options};
use crate::{directories, sandbox, value};
use bridges::BridgeSettings;
use client_keys::ClientKeys;
use control::Control;
use directory::Network;
use entrances::EntranceSettings;
use log::Log;
use metrics::Metrics;
use nodes::NodeSettings;
use policy::SocksPolicy;
use reach::ReachSettings;
use relay::Relay;
use service::Service;
use socks::{ClientPort, PortKind};
use steering::SteeringSettings;

/// Every option that is obeyed, with defaults filled in. All paths are absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The options that take one value.
    pub options: Options,
    /// Where the daemon keeps its state.
    pub data_directory: PathBuf,
    /// Where it keeps the documents of the directory.
    pub cache_directory: PathBuf,
    /// The `Log` lines. If there is none, the console is used.
    pub logs: Vec<Log>,
    /// Whether addresses are scrubbed from the log.
    pub safe_logging: bool,
    /// The Tor network to join.
    pub network: Network,
    /// The proxy, and the addresses that may be dialled.
    pub reach: ReachSettings,
    /// The bridges and their transports.
    pub bridges: BridgeSettings,
    /// The relays that paths may use.
    pub nodes: NodeSettings,
    /// The client's other listeners, and its address maps.
    pub entrances: EntranceSettings,
    /// What a controller may steer, and dormancy.
    pub steering: SteeringSettings,
    /// The limit on the traffic of all links together, if there is one.
    pub bandwidth: Option<Bandwidth>,
    /// The control port.
    pub control: Control,
    /// The metrics port.
    pub metrics: Metrics,
    /// The SOCKS listeners.
    pub socks_ports: Vec<ClientPort>,
    /// Who may use them.
    pub socks_policy: SocksPolicy,
    /// The sites whose passes the client keeps on disk.
    pub pass_storage: Storage,
    /// The client's keys to private services.
    pub client_keys: ClientKeys,
    /// The onion services.
    pub services: Vec<Service>,
    /// Whether the services give up their own anonymity for shorter circuits.
    pub single_onion: bool,
    /// The relay, if one is to run.
    pub relay: Option<Relay>,
}

impl Config {
    /// Reads `settings` and the key files that they lead to. Returns `None` if the report then holds
    /// any error.
    pub fn interpret(settings: &Settings, report: &mut Report) -> Option<Self> {
        let options = Options::read(settings.all(), report);
        let data_directory = data_directory(settings, report);
        let network = Network::read(settings, &options, report);
        let relay = Relay::read(settings, &network, report);
        let socks_ports = socks::read(PortKind::Socks, settings, &options, report);
        let entrances = EntranceSettings::read(settings, &options, report);
        let is_client = !socks_ports.is_empty() || !entrances.ports.is_empty();
        let single_onion = single_onion(settings, &options, is_client, report);
        check_post_quantum(settings, &options, &network, report);
        check_address_families(settings, &options, report);
        if let Some(line) = settings.last("OnionPassKeep")
            && options.pass_spending == Spending::Never
        {
            report.warn(line, "no pass is earned or spent; remove this line, or OnionPass 0");
        }
        sandbox::check(settings, &options, report);
        for line in settings.all() {
            unimplemented::judge(line, relay.is_some(), report);
        }
        let config = Self {
            cache_directory: options
                .separate_cache_directory
                .clone()
                .unwrap_or_else(|| data_directory.clone()),
            logs: log::read(settings, &options, report),
            safe_logging: match options.scrubbing {
                Scrubbing::Never => false,
                Scrubbing::Always => true,
                // Scrubbing is one switch for the whole process.
                Scrubbing::InRelay => relay.is_some(),
            },
            reach: ReachSettings::read(settings, relay.is_some(), report),
            bridges: BridgeSettings::read(settings, report),
            nodes: NodeSettings::read(settings, report),
            steering: SteeringSettings::read(settings, report),
            bandwidth: bandwidth::read(settings, &options, relay.as_ref(), report),
            control: Control::read(settings, &data_directory, report),
            metrics: Metrics::read(settings, report),
            socks_policy: SocksPolicy::read(settings, "SocksPolicy", report),
            pass_storage: pass_storage(settings, report),
            client_keys: ClientKeys::read(settings, &options, report),
            services: service::read(settings, &data_directory, single_onion, report),
            options,
            data_directory,
            network,
            socks_ports,
            entrances,
            single_onion,
            relay,
        };
        config.bridges.check_against(settings, config.relay.is_some(), single_onion, report);
        let hides_its_links =
            config.reach.rules.proxy.is_some() || config.bridges.options.use_bridges;
        service::check_stores(settings, single_onion, hides_its_links, report);
        if config.control.ports.is_empty() && config.options.owning_descriptor.is_none() {
            defences::check_granting(settings, report);
        }
        (report.error_count() == 0).then_some(config)
    }

    /// The data directory, and those for the cache and a relay's keys if they are others, each with
    /// the mode that it is to have.
    pub fn state_directories(&self) -> Vec<(PathBuf, u32)> {
        let options = &self.options;
        let mode = |is_shared| match is_shared {
            true => directories::GROUP_READABLE_MODE,
            false => directories::PRIVATE_MODE,
        };
        let is_data_shared = options.data_directory_group_readable;
        let is_cache_shared = options.cache_directory_group_readable;
        let data = self.data_directory.clone();
        let mut all = if self.cache_directory == data {
            // As in tor, the cache's option has the last word on a directory that is both.
            vec![(data, mode(is_cache_shared.unwrap_or(is_data_shared)))]
        } else {
            let cache = (self.cache_directory.clone(), mode(is_cache_shared == Some(true)));
            vec![(data, mode(is_data_shared)), cache]
        };
        let are_keys_shared = options.key_directory_group_readable;
        if self.relay.is_some() || are_keys_shared.is_some() {
            all.push((self.data_directory.join("keys"), mode(are_keys_shared == Some(true))));
        }
        all
    }

    /// Every listener for applications.
    pub fn client_ports(&self) -> impl Iterator<Item = &ClientPort> {
        self.socks_ports.iter().chain(&self.entrances.ports)
    }

    /// Says what is wrong with each directory that the daemon would write to. Nothing is changed.
    pub fn directory_faults(&self) -> Vec<String> {
        let of_state = self.state_directories().into_iter().map(|(directory, _)| directory);
        let all = of_state.chain(self.services.iter().map(|service| service.directory.clone()));
        let faults = all.filter_map(|directory| directories::check(&directory).err());
        faults.map(|fault| fault.to_string()).collect()
    }
}

/// Reads `DataDirectory`, whose default depends on `User`, without judging any other option.
pub(crate) fn data_directory(settings: &Settings, report: &mut Report) -> PathBuf {
    if let Some(named) = table::read::<Optional<Path>>("DataDirectory", settings.all(), report) {
        return named;
    }
    let user = settings.last("User").map(|line| String::from_utf8_lossy(&line.value));
    let account = user.and_then(|name| value::account(&name).ok());
    match account.map(|account| account.dir).or_else(value::home) {
        Some(home) if home != path::Path::new("/") && home.is_absolute() => home.join(".tor"),
        _ => PathBuf::from("/var/lib/tor"),
    }
}

/// Reads `OnionPassWallet` and `OnionPassKeep`, without judging any other option.
pub(crate) fn pass_storage(settings: &Settings, report: &mut Report) -> Storage {
    let address = |text: &str| {
        parse_address(text).ok_or_else(|| format!("{} is not an onion address", quote(text)))
    };
    let lines: Vec<_> = settings.lines("OnionPassKeep").collect();
    let named = lines.iter().filter_map(|line| report.parse(line, address)).collect();
    if let Some(excess) = lines.get(MAX_SITES) {
        report.refuse(excess, format!("a wallet keeps at most {MAX_SITES} sites"));
    }
    match table::read::<WalletMode>("OnionPassWallet", settings.all(), report) {
        KeptSites::Named => Storage::Kept(named),
        KeptSites::All => Storage::Disk,
        KeptSites::None => {
            if let Some(line) = settings.last("OnionPassWallet").filter(|_| !lines.is_empty()) {
                report.refuse(line, "this contradicts OnionPassKeep; remove one of them");
            }
            Storage::Memory
        }
    }
}

/// Whether the services are single onion services. As in tor, giving up their anonymity takes two
/// options, so that it cannot happen by accident.
fn single_onion(
    settings: &Settings,
    options: &Options,
    is_client: bool,
    report: &mut Report,
) -> bool {
    const SINGLE_HOP: &str = "HiddenServiceSingleHopMode";
    const NON_ANONYMOUS: &str = "HiddenServiceNonAnonymousMode";
    let single_hop = settings.last(SINGLE_HOP).filter(|_| options.single_hop_mode);
    let non_anonymous = settings.last(NON_ANONYMOUS).filter(|_| options.non_anonymous_mode);
    match (single_hop, non_anonymous) {
        (None, None) => return false,
        (Some(line), None) | (None, Some(line)) => {
            let fix = format!(
                "set both {SINGLE_HOP} and {NON_ANONYMOUS} to 1 and SocksPort to 0 if you accept \
                 that, or else neither"
            );
            report.refuse(line, format!("this reveals where every service here is; {fix}"));
            let given = line.name();
            let missing = if given == SINGLE_HOP { NON_ANONYMOUS } else { SINGLE_HOP };
            report.as_tor_says(format_args!(
                "{given} does not provide any server anonymity. It must be used with {missing} set \
                 to 1."
            ));
        }
        (Some(_), Some(line)) if is_client => {
            let fix = "set SocksPort 0, remove any other port for applications, and run \
                       another daemon as the client";
            report
                .refuse(line, format!("a daemon that is not anonymous cannot be a client; {fix}"));
        }
        (Some(_), Some(line)) => {
            report.warn(line, "the services here are not anonymous; their visitors still are");
        }
    }
    true
}

fn check_post_quantum(
    settings: &Settings,
    options: &Options,
    network: &Network,
    report: &mut Report,
) {
    if let Some(line) = settings.last("PostQuantum")
        && options.post_quantum == PostQuantum::Strict
        && network.pin().is_none()
    {
        let cause = "strict needs an authority that lists the relays' post-quantum keys, pinned with \
                     mldsa= on its DirAuthority line, and the public Tor network has none; use required";
        report.refuse(line, cause);
    }
    let contradiction = match (options.post_quantum, options.post_quantum_relays) {
        (PostQuantum::Off, Some(true)) => "PostQuantum 0 turns every upgrade off",
        (PostQuantum::Strict, Some(false)) => "PostQuantum strict upgrades every relay hop",
        _ => return,
    };
    if let Some(line) = settings.last("PostQuantumRelays") {
        report.refuse(line, format!("{contradiction}; remove one of the two"));
    }
}

fn check_address_families(settings: &Settings, options: &Options, report: &mut Report) {
    if let Some(line) = settings.last("ClientUseIPv6")
        && !options.client_use_ipv4
        && !options.client_use_ipv6
    {
        // Briar passes through this on its way from one family to the other.
        report.warn(line, "has no effect: with ClientUseIPv4 0, relays are dialled over IPv6");
    }
}
