//! The name of every option, old spellings included, and the nearest name to a wrong one.

use std::fmt;
use std::sync::LazyLock;

use super::report::{quote, typing_hint};

/// The kind of value that an option takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Flag,
    AutoFlag,
    Number,
    Fraction,
    Interval,
    Milliseconds,
    Size,
    Text,
    Path,
    /// Items with commas between them.
    Commas,
    /// The same, where the items are relays.
    Relays,
    /// May be given many times.
    List,
    /// Belongs to the `HiddenServiceDir` above it. Together these options form one list.
    Service,
    /// tor itself no longer acts on it.
    Obsolete,
}

impl Kind {
    /// The name under which settings of the option `name` replace one another.
    pub fn slot(self, name: &'static str) -> &'static str {
        if self == Self::Service { "HiddenServiceDir" } else { name }
    }
}

static OPTIONS: LazyLock<Vec<(&str, Kind)>> = LazyLock::new(|| {
    use Kind::*;
    let numbers = [Flag, AutoFlag, Number, Fraction, Interval, Milliseconds, Size];
    let kinds = numbers.into_iter().chain([Text, Path, Commas, Relays, List, Service, Obsolete]);
    let section = |kind: Kind| {
        let heading = format!("[{kind:?}]");
        let words = include_str!("names.txt").split_whitespace();
        let names = words.skip_while(move |word| *word != heading).skip(1);
        names.take_while(|word| !word.starts_with('[')).map(move |name| (name, kind))
    };
    kinds.flat_map(section).collect()
});

const ALIASES: &[(&str, &str)] = &[
    ("__ControlPort", "ControlPort"),
    ("__DirPort", "DirPort"),
    ("__DNSPort", "DNSPort"),
    ("__ExtORPort", "ExtORPort"),
    ("__HTTPTunnelPort", "HTTPTunnelPort"),
    ("__MetricsPort", "MetricsPort"),
    ("__NATDPort", "NATDPort"),
    ("__ORPort", "ORPort"),
    ("__SocksPort", "SocksPort"),
    ("__TransPort", "TransPort"),
    ("_HSLayer2Nodes", "HSLayer2Nodes"),
    ("_HSLayer3Nodes", "HSLayer3Nodes"),
    ("AllowUnverifiedNodes", "AllowInvalidNodes"),
    ("AutomapHostOnResolve", "AutomapHostsOnResolve"),
    ("AutomapHostSuffixes", "AutomapHostsSuffixes"),
    ("BandwidthBurstBytes", "BandwidthBurst"),
    ("BandwidthRateBytes", "BandwidthRate"),
    ("BridgeAuthoritativeDirectory", "BridgeAuthoritativeDir"),
    ("DirBindAddress", "DirListenAddress"),
    ("DirServer", "DirAuthority"),
    ("l", "Log"),
    ("MaxConn", "ConnLimit"),
    ("MaxMemInCellQueues", "MaxMemInQueues"),
    ("NumEntryNodes", "NumEntryGuards"),
    ("NumHelperNodes", "NumEntryGuards"),
    ("ORBindAddress", "ORListenAddress"),
    ("PreferTunnelledDirConns", "PreferTunneledDirConns"),
    ("ResolvConf", "ServerDNSResolvConfFile"),
    ("SearchDomains", "ServerDNSSearchDomains"),
    ("ServerDNSAllowBrokenResolvConf", "ServerDNSAllowBrokenConfig"),
    ("SocksBindAddress", "SocksListenAddress"),
    ("SocksSocketsGroupWritable", "UnixSocksGroupWritable"),
    ("UseEntryNodes", "UseEntryGuards"),
    ("UseHelperNodes", "UseEntryGuards"),
    ("VirtualAddrNetwork", "VirtualAddrNetworkIPv4"),
];

pub fn all() -> impl Iterator<Item = (&'static str, Kind)> {
    OPTIONS.iter().copied()
}

/// Finds an option by its name or an alias, in any letter case.
pub fn find(key: &str) -> Option<(&'static str, Kind)> {
    let alias = ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(key));
    let key = alias.map_or(key, |(_, name)| name).to_ascii_lowercase();
    let key = match key.strip_suffix("downloadschedule") {
        Some(what) => format!("{what}downloadinitialdelay"),
        None => key,
    };
    OPTIONS.iter().copied().find(|(name, _)| name.eq_ignore_ascii_case(&key))
}

/// Finds the one option that starts with `key`. tor takes the first of several; we don't guess.
pub fn find_abbreviated(key: &str) -> Option<(&'static str, Kind)> {
    let mut matches = starting_with(key);
    matches.next().filter(|_| matches.next().is_none())
}

fn starting_with(key: &str) -> impl Iterator<Item = (&'static str, Kind)> {
    let starts =
        move |name: &str| name.get(..key.len()).is_some_and(|s| s.eq_ignore_ascii_case(key));
    OPTIONS.iter().copied().filter(move |(name, _)| starts(name))
}

/// A key that is no option. The search for a likely one is made only if the message is shown.
pub struct Unknown<'a>(pub &'a str);

impl fmt::Display for Unknown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&explain_unknown(self.0))
    }
}

fn explain_unknown(key: &str) -> String {
    let unknown = format!("unknown option {}", quote(key));
    if let Some(hint) = typing_hint(key) {
        return format!("{unknown}. It {hint}");
    }
    if let Some((name, _)) = key.split_once(['=', ':']).and_then(|(name, _)| find(name)) {
        return format!("{unknown}; put only a space between {name} and its value");
    }
    match nearest(key) {
        Some(name) => format!("{unknown}; did you mean {name}?"),
        None => format!("{unknown}; correct it, or start the line with # if it is a comment"),
    }
}

fn nearest(key: &str) -> Option<&'static str> {
    let current = || OPTIONS.iter().filter(|(_, kind)| *kind != Kind::Obsolete);
    // Comparing costs time for each character, and no option is nearly this long.
    let lower: String = key.to_ascii_lowercase().chars().take(80).collect();
    let distance = |name: &str| strsim::osa_distance(&lower, &name.to_ascii_lowercase());
    let (edits, name) = current().map(|(name, _)| (distance(name), *name)).min()?;
    (edits <= (lower.len() / 3).max(1)).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_is_found_once() {
        let listed = include_str!("names.txt").lines().filter(|line| !line.starts_with(['#', '[']));
        assert_eq!(listed.flat_map(str::split_whitespace).count(), OPTIONS.len());
        for &(name, kind) in OPTIONS.iter() {
            assert_eq!(find(&name.to_uppercase()), Some((name, kind)));
        }
        for &(alias, name) in ALIASES {
            assert_eq!(find(alias).unwrap().0, name);
        }
        assert!(find("TestingClientDownloadSchedule").unwrap().0.ends_with("InitialDelay"));
    }

    #[test]
    fn an_abbreviation_must_be_unambiguous() {
        assert_eq!(find_abbreviated("entrynode").unwrap().0, "EntryNodes");
        assert_eq!(find_abbreviated("Socks"), None);
        assert_eq!(find_abbreviated(""), None);
    }

    #[test]
    fn an_unknown_name_gets_the_likeliest_fix() {
        for (key, fix) in [
            ("SockPort", "did you mean SocksPort?"),
            ("hidden_service_dir", "did you mean HiddenServiceDir?"),
            ("SocksPort=9050", "only a space"),
            ("SocksPort\u{a0}9050", "no-break space"),
            ("Remember", "if it is a comment"),
        ] {
            assert!(explain_unknown(key).contains(fix), "{}", explain_unknown(key));
        }
    }
}
