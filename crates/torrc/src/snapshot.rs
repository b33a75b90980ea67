//! The options as a controller reads them: defaults filled in, times in seconds, sizes in bytes.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use crate::config::{Config, authorized_clients, transition, value};
use crate::{Kind, Report, Setting, Settings, names};

/// An option's name, and its value if it has one.
pub type Pair = (&'static str, Option<Vec<u8>>);

/// Stands for all the lines of all services.
pub const SERVICES: &str = "HiddenServiceOptions";

/// A configuration, and the settings from which it was made.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub config: Arc<Config>,
    pub settings: Settings,
}

impl Snapshot {
    pub fn new(settings: Settings, report: &mut Report) -> Option<Self> {
        Some(Self { config: Config::interpret(&settings, report)?.into(), settings })
    }

    /// At least one pair.
    pub fn option(&self, name: &'static str, kind: Kind) -> Vec<Pair> {
        let lines = self.settings.lines(kind.slot(name)).filter(|line| line.name == name);
        match (self.derived(name), lines.map(pair).collect::<Vec<_>>()) {
            (Some(value), _) => vec![(name, Some(value))],
            (None, pairs) if pairs.is_empty() => vec![(name, default(name, kind).map(Into::into))],
            (None, pairs) => pairs,
        }
    }

    pub fn services(&self) -> Vec<Pair> {
        let pairs: Vec<_> = self.settings.lines("HiddenServiceDir").map(pair).collect();
        if pairs.is_empty() { vec![(SERVICES, None)] } else { pairs }
    }

    /// The values that depend on more than the option's own line.
    fn derived(&self, name: &str) -> Option<Vec<u8>> {
        let config = &self.config;
        let flag = match name {
            "DataDirectory" => return Some(config.data_directory.as_os_str().as_bytes().into()),
            "MaxCircuitDirtiness" => {
                return Some(config.options.max_circuit_dirtiness.as_secs().to_string().into());
            }
            "ClientRejectInternalAddresses" => config.options.client_reject_internal_addresses,
            "ClientDNSRejectInternalAddresses" => {
                config.options.client_dns_reject_internal_addresses
            }
            "EnforceDistinctSubnets" => config.options.enforce_distinct_subnets,
            "ExtendAllowPrivateAddresses" => config.relay.as_ref()?.extend_to_private_addresses,
            _ => return None,
        };
        Some(vec![b'0' + u8::from(flag)])
    }

    /// What reads differently here than in `earlier`.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        self.changed_pairs(earlier).iter().map(crate::controller::reply_line).collect()
    }

    pub fn check_transition(&self, next: &Self, report: &mut Report) {
        transition::check(self, next, report);
    }

    pub fn keep_private(&self, next: &mut Self, report: &mut Report) {
        transition::keep_private(self, next, report);
    }

    pub fn revoke_client_keys(&mut self) {
        Arc::make_mut(&mut self.config).services.iter_mut().for_each(authorized_clients::revoke);
    }

    pub fn mark_private_services(&self) {
        self.config.services.iter().for_each(authorized_clients::remember);
    }

    pub fn changed_pairs(&self, earlier: &Self) -> Vec<Pair> {
        let options = names::all().filter(|(_, kind)| *kind != Kind::Service);
        let both = |(name, kind)| (self.option(name, kind), earlier.option(name, kind));
        let all = options.map(both).chain([(self.services(), earlier.services())]);
        all.filter(|(now, before)| now != before).flat_map(|(now, _)| now).collect()
    }
}

fn pair(setting: &Setting) -> Pair {
    let text = String::from_utf8_lossy(&setting.value);
    let number = match setting.kind {
        Kind::Interval => value::interval(&text).ok().map(|time| time.as_secs().to_string()),
        Kind::Milliseconds => value::milliseconds(&text).ok().map(|t| t.as_millis().to_string()),
        Kind::Size => value::size(&text).ok().map(|bytes| bytes.to_string()),
        Kind::AutoFlag => Some(text.to_ascii_lowercase()),
        _ => None,
    };
    (setting.name, Some(number.map_or_else(|| setting.value.clone(), Into::into)))
}

pub fn default(name: &str, kind: Kind) -> Option<&'static str> {
    let mut lines = include_str!("config/defaults.txt").lines();
    lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).or(zero(kind))
}

/// What a controller means by an option with no value, where that is not "unset".
pub fn zero(kind: Kind) -> Option<&'static str> {
    use Kind::*;
    match kind {
        AutoFlag => Some("auto"),
        Flag | Number | Fraction | Interval | Milliseconds | Size => Some("0"),
        Text | Path | Commas | Relays | List | Service | Obsolete => None,
    }
}
