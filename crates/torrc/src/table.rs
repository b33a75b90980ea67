//! The table of options: a [`Row`] for every option of tor 0.4.9 and of Tearless.
//!
//! The table is the one place that gives an option's name, type and default, whether it can be
//! reloaded, whether it is obeyed, and its description. Its rows are in `obeyed` and `unimplemented`.
//! This module finds a row by its name, and the likeliest name for a wrong one.

pub(crate) mod obeyed;
#[cfg(test)]
mod reference;
pub(crate) mod types;
mod unimplemented;

use std::fmt;
use std::sync::LazyLock;

use crate::report::{quote, typing_hint};
use crate::row::{Kind, Row};
pub(crate) use obeyed::control::ControlOptions;
pub use obeyed::daemon::Options;
pub(crate) use obeyed::read;
pub(crate) use obeyed::relay::RelayOptions;
pub use obeyed::service::ServiceOptions;

/// Comparing names costs time for each character, and no option is nearly this long.
const MAX_COMPARED_CHARS: usize = 80;

static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
    let obeyed = obeyed::sections().flat_map(|section| section.rows);
    obeyed.copied().chain(unimplemented::rows()).collect()
});

/// tor's other spellings of an option, each with the option's name.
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

pub(crate) fn rows() -> impl Iterator<Item = &'static Row> {
    ROWS.iter()
}

/// Finds an option by its name or an alias, in any letter case.
pub(crate) fn find(key: &str) -> Option<&'static Row> {
    let alias = ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(key));
    let key = alias.map_or(key, |(_, name)| name).to_ascii_lowercase();
    // tor renamed a whole family of options in this way, and still accepts the old names.
    let key = match key.strip_suffix("downloadschedule") {
        Some(what) => format!("{what}downloadinitialdelay"),
        None => key,
    };
    rows().find(|row| row.name.eq_ignore_ascii_case(&key))
}

/// Finds the one option that starts with `key`. tor takes the first of several, which is a guess.
pub(crate) fn find_abbreviated(key: &str) -> Option<&'static Row> {
    let mut matches = rows().filter(|row| {
        row.name.get(..key.len()).is_some_and(|start| start.eq_ignore_ascii_case(key))
    });
    matches.next().filter(|_| matches.next().is_none())
}

/// Explains a key that is no option. The slow search for a likely name is made only if this is shown.
pub(crate) struct UnknownKey<'a>(pub &'a str);

impl fmt::Display for UnknownKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.0;
        write!(f, "unknown option {}", quote(key))?;
        if let Some(hint) = typing_hint(key) {
            write!(f, ". It {hint}")
        } else if let Some(row) = key.split_once(['=', ':']).and_then(|(name, _)| find(name)) {
            write!(f, "; put only a space between {} and its value", row.name)
        } else if let Some(name) = nearest(key) {
            write!(f, "; did you mean {name}?")
        } else {
            f.write_str("; correct it, or start the line with # if it is a comment")
        }
    }
}

fn nearest(key: &str) -> Option<&'static str> {
    let key: String = key.to_ascii_lowercase().chars().take(MAX_COMPARED_CHARS).collect();
    let distance = |name: &str| strsim::osa_distance(&key, &name.to_ascii_lowercase());
    let current = rows().filter(|row| row.kind != Kind::Obsolete);
    let (edits, name) = current.map(|row| (distance(row.name), row.name)).min()?;
    (edits <= (key.len() / 3).max(1)).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_has_one_row_which_its_name_and_aliases_find() {
        for row in rows() {
            let found = find(&row.name.to_uppercase()).unwrap();
            assert!(std::ptr::eq(found, row), "{} has two rows", row.name);
        }
        for &(alias, name) in ALIASES {
            assert_eq!(find(alias).unwrap().name, name);
        }
        assert!(find("TestingClientDownloadSchedule").unwrap().name.ends_with("InitialDelay"));
    }

    #[test]
    fn an_abbreviation_must_be_unambiguous() {
        assert_eq!(find_abbreviated("entrynode").unwrap().name, "EntryNodes");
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
            ("{\\rtf1\\ansi", "Rich Text"),
            ("Remember", "if it is a comment"),
        ] {
            let explanation = UnknownKey(key).to_string();
            assert!(explanation.contains(fix), "{explanation}");
        }
    }
}
