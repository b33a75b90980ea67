//! What happens to an option that Tearless does not implement.
//!
//! It is refused if running without it could harm the user, as when it bears on their anonymity or
//! could leak their traffic. It is warned about if they would only miss it, and otherwise noted.
//! Values are never repeated in these messages: some are passwords.

use super::value;
use crate::Severity;
use crate::{Kind, Report, Setting, quote};

struct Rule {
    /// Separated by spaces.
    options: &'static str,
    /// Values that ask for nothing beyond what Tearless does anyway.
    harmless: &'static [&'static str],
    /// What follows from ignoring any other value.
    consequence: &'static str,
}

const fn rule(
    options: &'static str,
    harmless: &'static [&'static str],
    consequence: &'static str,
) -> Rule {
    Rule { options, harmless, consequence }
}

const REFUSED: &[Rule] = &[
    rule("UseBridges", &["0"], "you would connect to public relays, in plain view"),
    rule(
        "EntryNodes MiddleNodes ExitNodes ExcludeNodes ExcludeExitNodes HSLayer2Nodes \
         HSLayer3Nodes NodeFamily",
        &[],
        "circuits could use relays that you ruled out",
    ),
    rule("GeoIPExcludeUnknown", &["0", "auto"], "circuits could use relays that you ruled out"),
    rule("PathBiasDropGuards", &["0", "auto"], "a guard that breaks circuits would be kept"),
    rule(
        "HTTPProxy HTTPSProxy Socks4Proxy Socks5Proxy TCPProxy",
        &[],
        "connections would bypass your proxy",
    ),
    rule(
        "FascistFirewall ReachableAddresses ReachableORAddresses",
        &["0"],
        "connections would go to addresses and ports that you ruled out",
    ),
    rule("UseEntryGuards", &["1"], "the same guards would see you wherever you go"),
    rule(
        "NumEntryGuards NumPrimaryGuards NumDirectoryGuards GuardLifetime",
        &["0"],
        "more guards could see you than you allowed",
    ),
    rule(
        "PathsNeededToBuildCircuits",
        &["-1"],
        "circuits could be built from less of the network than you asked for",
    ),
    rule("DormantClientTimeout", &["0"], "an idle daemon would go on using the network"),
    rule(
        "__OwningControllerFD",
        &["18446744073709551615"],
        "the daemon and its services would outlive their controller",
    ),
    rule(
        "CompiledProofOfWorkHash",
        &["1", "auto"],
        "puzzles that strangers choose would be compiled to machine code",
    ),
    rule("Sandbox", &["0"], "the daemon would run without a sandbox"),
    rule("DisableAllSwap", &["0"], "keys could be written to swap"),
    rule("BridgeRelay ExitRelay", &["0"], "the relay that you expect would not run"),
    rule("DirPort ExtORPort", &["0"], "nothing would answer on this port"),
    rule(
        "AuthoritativeDirectory V3AuthoritativeDirectory BridgeAuthoritativeDir",
        &["0"],
        "the authority that you expect would not run",
    ),
    rule("MapAddress", &[], "streams would go to the address that you meant to replace"),
    rule("RejectPlaintextPorts", &[], "exits could read what is sent to these ports"),
    rule("AlternateDirAuthority", &[], "you would join the public network"),
    rule("AccountingMax", &["0"], "traffic would go on past your quota"),
    rule("DormantOnFirstStartup", &["0"], "the daemon would use the network at once"),
    rule(
        "PublishHidServDescriptors FetchHidServDescriptors FetchServerDescriptors",
        &["1"],
        "directories would get requests that you turned off",
    ),
    rule("__AllDirActionsPrivate", &["0"], "directory requests would not be anonymous"),
    rule("__LeaveStreamsUnattached", &["0"], "streams would not wait for your controller"),
    rule("HiddenServiceAuthorizeClient", &[], "anyone could connect to the service"),
];

const WARNED: &[Rule] = &[
    // Refusing to start would leave these ports just as closed, and the others too.
    rule(
        "TransPort NATDPort DNSPort HTTPTunnelPort",
        &["0"],
        "nothing answers on this port; send its applications to a SocksPort",
    ),
    rule("WarnPlaintextPorts", &[], "connections to these ports are not reported"),
    rule("PerConnBWRate PerConnBWBurst", &["0"], "one link may use all the bandwidth"),
    rule("MaxAdvertisedBandwidth", &[], "a relay may advertise more"),
    rule("DirCache", &["1"], "a relay always serves the directory"),
    rule("DirPolicy", &[], "a relay serves the directory to everyone"),
    rule("AutomapHostsOnResolve", &["0"], "onion addresses cannot be resolved to virtual ones"),
    rule("TrackHostExits", &[], "a site may see you come from several exits"),
    rule(
        "DataDirectoryGroupReadable CacheDirectoryGroupReadable",
        &["0"],
        "only the owner can read the directory",
    ),
];

pub fn judge(setting: &Setting, report: &mut Report) {
    if !is_well_formed(setting, report) {
        return;
    }
    let text = String::from_utf8_lossy(&setting.value);
    // Flags or a unit may follow a 0. Where `auto` is no port, it leaves the choice to the daemon.
    let word = value::first_word(&text).0;
    let leaves_choice = setting.kind == Kind::AutoFlag && word.eq_ignore_ascii_case("auto");
    let applies = |rule: &&Rule| {
        rule.options.split_whitespace().any(|name| name == setting.name)
            && !rule.harmless.iter().any(|harmless| harmless.eq_ignore_ascii_case(word))
            && !leaves_choice
    };
    if let Some(Rule { consequence, .. }) = REFUSED.iter().find(applies) {
        let cause = format!("not implemented, so {consequence}; remove it if you accept that");
        report.refuse(setting, cause);
    } else if let Some(Rule { consequence, .. }) = WARNED.iter().find(applies) {
        report.warn(setting, format!("not implemented, so {consequence}"));
    } else if setting.kind == Kind::Obsolete {
        report.warn(setting, "obsolete, and has no effect; remove it");
    } else {
        report.remark(Severity::Notice, setting, "has no effect in Tearless");
    }
}

/// A malformed value is a mistake even where it has no effect, and tor would not start with it.
pub fn is_well_formed(setting: &Setting, report: &mut Report) -> bool {
    let verdict = check_form(setting.kind, &String::from_utf8_lossy(&setting.value));
    verdict.map_err(|cause| report.refuse(setting, cause)).is_ok()
}

fn check_form(kind: Kind, text: &str) -> Result<(), String> {
    match kind {
        Kind::Flag => value::flag(text).map(drop),
        Kind::AutoFlag => value::auto_flag(text).map(drop),
        Kind::Interval => value::interval(text).map(drop),
        Kind::Milliseconds => value::milliseconds(text).map(drop),
        Kind::Size => value::size(text).map(drop),
        Kind::Number | Kind::Fraction => {
            text.parse::<f64>().map(drop).map_err(|_| format!("{} is not a number", quote(text)))
        }
        Kind::Text | Kind::Path | Kind::Commas | Kind::Relays => Ok(()),
        Kind::List | Kind::Service | Kind::Obsolete => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::load;

    /// The errors and notes for `line`, placed inside a service.
    fn verdict(line: &str) -> (String, String) {
        let (_, report) = load(format!("HiddenServiceDir /s\nHiddenServicePort 80\n{line}"));
        let notes = report.notes().iter().map(|(severity, text)| format!("{severity:?} {text}\n"));
        (report.errors().concat(), notes.collect())
    }

    fn cases(rules: &[Rule]) -> impl Iterator<Item = (&'static str, &Rule, &'static str)> {
        rules.iter().flat_map(|rule| {
            let harmful = if rule.harmless.contains(&"1") { "0" } else { "1" };
            rule.options.split_whitespace().map(move |name| (name, rule, harmful))
        })
    }

    #[test]
    fn each_refused_option_is_refused_unless_its_value_is_harmless() {
        for (name, rule, harmful) in cases(REFUSED) {
            let (errors, _) = verdict(&format!("{name} {harmful}"));
            assert!(errors.contains(&format!("line 3: {name}: not implemented")), "{errors}");
            for harmless in rule.harmless {
                assert_eq!(verdict(&format!("{name} {harmless}")).0, "");
            }
        }
        assert!(verdict("DirPort auto").0.contains("not implemented"));
        assert_eq!(verdict("ExitRelay auto").0, "");
    }

    #[test]
    fn each_warned_option_is_accepted_with_its_consequence() {
        for (name, rule, harmful) in cases(WARNED) {
            let (errors, notes) = verdict(&format!("{name} {harmful}"));
            assert_eq!(errors, "");
            let warning = notes.lines().find(|note| note.contains(rule.consequence));
            assert!(warning.is_some_and(|note| note.starts_with("Warn")), "{name}: {notes}");
        }
    }

    #[test]
    fn other_options_are_noted_without_their_values() {
        let (errors, notes) = verdict("Socks5ProxyPassword hunter2");
        assert_eq!(errors, "");
        assert!(notes.contains("Socks5ProxyPassword: has no effect") && !notes.contains("hunter2"));
    }

    #[test]
    fn the_reference_lists_every_refused_and_warned_option() {
        let reference = include_str!("../../../../docs/reference/options.md");
        for (name, ..) in cases(REFUSED).chain(cases(WARNED)) {
            assert!(reference.contains(&format!("`{name}")), "{name}");
        }
    }
}
