//! Every row of the table does what it says.

use super::relay::private;
use super::{AUTHORITY, accepted, load};
use crate::row::{Kind, Row, Scope, Support};
use crate::{Entry, Report, Settings, Severity, Snapshot, table};

const SERVICE: &str = "HiddenServiceDir /s\nHiddenServicePort 80";
const RELAY: &str = "ORPort 127.0.0.1:1";

/// The errors and the notes about `row` when it has `value` in line 1, above `more`.
fn verdict(row: &Row, value: &str, more: &str) -> (String, Vec<(Severity, String)>) {
    let (_, report) = load(private(&format!("{} {value}\n{more}", row.name)));
    let notes = report.notes().iter().filter(|(_, text)| text.contains("line 1: "));
    (report.errors().concat(), notes.cloned().collect())
}

/// A well-formed value that asks for something.
fn demanding_value(row: &Row) -> &'static str {
    if row.harmless_values().contains(&"1") { "0" } else { "1" }
}

#[test]
fn every_obeyed_option_is_read() {
    for row in table::rows().filter(|row| row.support == Support::Obeyed) {
        // No type takes a terminal's colour code, so only an option that nothing reads accepts this.
        let (_, report) = load(format!("{AUTHORITY}\n{RELAY}\n{SERVICE}\n{} \x1b[0m", row.name));
        let errors = report.errors().concat();
        assert!(errors.contains(&format!("line 5: {}: ", row.name)), "{}: {errors}", row.name);
    }
}

#[test]
fn stating_a_default_changes_nothing() {
    let roles = format!("{AUTHORITY}\n{RELAY}\n{SERVICE}");
    let unstated = accepted(&roles);
    for row in table::rows().filter(|row| row.support == Support::Obeyed) {
        let Some(default) = row.default else { continue };
        let mut stated = accepted(format!("{roles}\n{} {default}", row.name));
        // Stating tor's gigabyte a second makes a limit of it.
        stated.bandwidth = None;
        assert_eq!(stated, unstated, "{}", row.name);
    }
}

#[test]
fn every_unimplemented_option_gets_its_verdict() {
    for row in table::rows() {
        let (severity, reason) = match row.support {
            Support::Obeyed => continue,
            Support::Refused(reason) | Support::RefusedInRelay(reason) => {
                let (errors, _) = verdict(row, demanding_value(row), RELAY);
                let expected = format!("line 1: {}: not implemented, so {reason};", row.name);
                assert!(errors.contains(&expected), "{}: {errors}", row.name);
                let (errors, _) = verdict(row, demanding_value(row), "");
                assert_eq!(errors.is_empty(), row.support == Support::RefusedInRelay(reason));
                continue;
            }
            Support::Warned(reason) => (Severity::Warn, reason),
            Support::Ignored(reason) if row.kind == Kind::Obsolete => (Severity::Warn, reason),
            Support::Ignored(reason) => (Severity::Notice, reason),
        };
        let (errors, notes) = verdict(row, demanding_value(row), "");
        let is_noted =
            matches!(&notes[..], [(level, text)] if *level == severity && text.contains(reason));
        assert!(errors.is_empty() && is_noted, "{}: {errors} {notes:?}", row.name);
    }
}

#[test]
fn a_value_that_asks_for_nothing_is_accepted_in_silence() {
    let is_judged = |row: &&Row| !matches!(row.support, Support::Obeyed | Support::Ignored(_));
    for row in table::rows().filter(is_judged) {
        for harmless in row.harmless_values() {
            assert_eq!(verdict(row, harmless, RELAY), (String::new(), Vec::new()), "{}", row.name);
        }
    }
    accepted("PathBiasWarnRate -1.000000\nAccountingMax 0 GB\nDirPort 0 NoListen\nExitRelay AUTO");
}

/// The other tests believe the table. This one holds it to what must not be ignored.
#[test]
fn options_that_bear_on_anonymity_are_refused() {
    for line in [
        "UseEntryGuards 0",
        "DirPort auto",
        "PathsNeededToBuildCircuits 0.9",
        "PathBiasDropGuards 1",
        "PathBiasCircThreshold 100",
        "PathBiasScaleThreshold 200",
        "PathBiasUseThreshold 10",
        "PathBiasScaleUseThreshold 50",
        "PathBiasNoticeRate 0.9",
        "PathBiasWarnRate 0.0",
        "PathBiasExtremeRate 0.5",
        "PathBiasNoticeUseRate 0.9",
        "PathBiasExtremeUseRate 0.7",
    ] {
        assert!(load(line).1.errors().concat().contains("not implemented"), "{line}");
    }
}

#[test]
fn an_ignored_value_is_checked_but_never_repeated() {
    let (config, report) = load("HTTPProxyAuthenticator me:hunter2");
    let notes = format!("{:?}", report.notes());
    assert!(config.is_some() && notes.contains("has no effect") && !notes.contains("hunter2"));
    assert!(load("HeartbeatPeriod often").1.errors().concat().contains("not a time"));
}

#[test]
fn a_flag_can_change_while_the_daemon_runs_unless_its_row_says_otherwise() {
    let snapshot = |entries| {
        let mut settings = Settings::default();
        settings.overlay(entries, &mut Report::default());
        Snapshot::new(settings, &mut Report::default())
    };
    let running = snapshot(Vec::new()).unwrap();
    let mut needing_restart = Vec::new();
    for row in table::rows().filter(|row| row.kind == Kind::Flag && row.support == Support::Obeyed)
    {
        let other = if row.default == Some("1") { "0" } else { "1" };
        // Some flags are refused on their own.
        let Some(next) = snapshot(vec![Entry::new(row.name, other)]) else { continue };
        assert_eq!(next.changes_since(&running), [format!("{}={other}", row.name)]);
        let mut report = Report::default();
        running.check_transition(&next, &mut report);
        let is_refused = !report.errors().is_empty();
        assert_eq!(is_refused, row.needs_restart && row.scope == Scope::Daemon, "{}", row.name);
        needing_restart.extend(is_refused.then_some(row.name));
    }
    assert!(needing_restart.contains(&"RunAsDaemon") && !needing_restart.contains(&"SafeSocks"));
}

#[test]
fn whatever_tor_can_change_in_a_client_or_service_needs_no_restart() {
    /// Those that tor 0.4.9 marks as immutable.
    const FIXED_IN_TOR: &str = "AccelDir AccelName CacheDirectory DataDirectory DisableAllSwap \
        DisableDebuggerAttachment FamilyKeyDirectory HardwareAccel HiddenServiceNonAnonymousMode \
        HiddenServiceSingleHopMode KeepBindCapabilities KeyDirectory NoExec PidFile RunAsDaemon \
        Sandbox SyslogIdentityTag TestingTorNetwork TokenBucketRefillInterval User \
        __DisableSignalHandlers __OwningControllerFD";
    let fixed = table::rows().filter(|row| row.needs_restart && row.scope != Scope::Relay);
    let only_here =
        fixed.map(|row| row.name).filter(|name| !FIXED_IN_TOR.split(' ').any(|it| it == *name));
    // Guards and services that moved to another network would link the two. The others are not tor's.
    assert_eq!(Vec::from_iter(only_here), ["DirAuthority", "PostQuantum", "PostQuantumRelays"]);
}
