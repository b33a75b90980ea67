//! What a relay of ours cannot be asked for: to be an exit or a bridge, to stay unlisted, or to
//! declare a family.

use crate::config::value;
use crate::{Report, Settings, quote};

const NO_EXIT: &str = "a Tearless relay is never an exit";
const NO_BRIDGE: &str = "a Tearless relay is never a bridge, and would be listed publicly";

/// Options, separated by spaces, that may only be 0.
const FLAGS: [(&str, &str); 3] = [
    ("ReducedExitPolicy IPv6Exit", NO_EXIT),
    ("BridgeRelay", NO_BRIDGE),
    ("OfflineMasterKey", "not implemented, so the identity key would be made and kept here"),
];

/// Options that may not appear.
const LINES: [(&str, &str); 3] = [
    (
        "ServerTransportPlugin ServerTransportListenAddr ServerTransportOptions BridgeDistribution",
        NO_BRIDGE,
    ),
    (
        "MyFamily FamilyId",
        "not implemented, so clients could put several of your relays in one circuit",
    ),
    ("KeyDirectory", "not implemented, so the relay would use the keys in DataDirectory/keys"),
];

pub fn take_from(settings: &mut Settings, report: &mut Report) {
    for (names, why) in FLAGS {
        for setting in names.split(' ').filter_map(|name| settings.take_one(name)) {
            if setting.parse(report, value::flag) == Some(true) {
                report.refuse(&setting, format!("{why}; set it to 0, or run tor instead"));
            }
        }
    }
    for (names, why) in LINES {
        for setting in names.split(' ').flat_map(|name| settings.take_all(name)) {
            report.refuse(&setting, format!("{why}; remove the line, or run tor instead"));
        }
    }
    settings.parse("PublishServerDescriptor", report, publishes_to_authorities);

    let exit = settings.parse("ExitRelay", report, |text| match value::auto_flag(text)? {
        Some(true) => Err(format!("{NO_EXIT}; set it to 0, or run tor instead")),
        other => Ok(other),
    });
    check_exit_policy(settings, report, exit == Some(Some(false)));
}

fn publishes_to_authorities(text: &str) -> Result<(), String> {
    if text.split(',').all(|to| matches!(to.trim_ascii(), "1" | "v3" | "V3")) {
        return Ok(());
    }
    Err("not implemented, so the relay would be listed by the authorities; set it to 1 if you \
         accept that"
        .into())
}

fn check_exit_policy(settings: &mut Settings, report: &mut Report, exit_is_off: bool) {
    let lines = settings.take_all("ExitPolicy");
    for line in &lines {
        if line.parse(report, rejects_the_rest) != Some(false) {
            return;
        }
    }
    if let Some(last) = lines.last().filter(|_| !exit_is_off) {
        let why = "tor's default policy would accept what these rules leave";
        report.refuse(last, format!("{NO_EXIT}, but {why}; end them with reject *:*"));
    }
}

/// Whether one of the rules rejects everything. An earlier rule that accepts is an error.
fn rejects_the_rest(rules: &str) -> Result<bool, String> {
    for rule in rules.split(',').map(str::trim_ascii).filter(|rule| !rule.is_empty()) {
        let (action, pattern) = value::first_word(rule);
        let (addresses, ports) = pattern.split_once(':').unwrap_or((pattern, "*"));
        // Without IPv6Exit, all of IPv4 is everything.
        let everything =
            matches!(addresses, "*" | "*4" | "0.0.0.0/0") && matches!(ports, "*" | "1-65535");
        match action.to_ascii_lowercase().as_str() {
            "reject" if everything => return Ok(true),
            "reject" | "reject6" => {}
            "accept" | "accept6" => {
                let fix = "write ExitPolicy reject *:*, or run tor instead";
                return Err(format!("{NO_EXIT}, so it cannot {}; {fix}", quote(rule)));
            }
            _ => return Err(format!("{} does not start with accept or reject", quote(rule))),
        }
    }
    Ok(false)
}
