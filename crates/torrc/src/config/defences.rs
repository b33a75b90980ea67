//! Checks a service's defences against floods (<https://spec.torproject.org/dos-spec/index.html>)
//! for options that cannot work, or that defeat each other.

use tearless_onion::service::{Earning, LaunchRate};

use crate::report::Report;
use crate::setting::Setting;
use crate::settings::Settings;
use crate::table::ServiceOptions;
use crate::table::types::{EarningMode, ValueType};

const PASSES: &str = "HiddenServiceOnionPass";
const SOCKET: &str = "HiddenServiceOnionPassSocket";
const WORK: &str = "HiddenServicePoWDefensesEnabled";
const LIMIT: &str = "HiddenServiceEnableIntroDoSDefense";

/// Judges the `lines` of one service, from which `options` were read. As in tor, a limit counts only
/// while its defence is on.
pub(super) fn check(options: &ServiceOptions, lines: &[Setting], report: &mut Report) {
    // Proof of work is on unasked. A torrc that does not ask for it starts tor whatever its rate and
    // burst are, so it must start us too.
    let asks_for_work = options.wants_proof_of_work.unwrap_or(options.earning.is_some());
    if let Some(line) = last_starting_with("HiddenServicePoWQueue", lines) {
        if asks_for_work {
            check_burst(line, options.launch_rate.into(), options.launch_burst.into(), report);
        } else if options.wants_proof_of_work == Some(false) {
            report.warn(line, format!("proof of work is off; set {WORK} 1, or remove this line"));
        }
    }
    if let Some(line) = last_starting_with("HiddenServiceEnableIntroDoS", lines) {
        if options.limits_introductions {
            check_burst(line, options.introduction_rate, options.introduction_burst, report);
            if asks_for_work || options.earning.is_some() {
                check_limit_leaves_a_choice(options, line, report);
            }
        } else if let Some(line) = last_of_the_limits_numbers(lines) {
            report.warn(line, format!("this limit is off; set {LIMIT} 1, or remove this line"));
        }
    }
    if let Some(line) = last("HiddenServiceMaxStreamsCloseCircuit", lines)
        && options.max_streams_close_circuit
        && options.max_streams.is_none()
    {
        report
            .warn(line, "streams have no limit; set HiddenServiceMaxStreams, or remove this line");
    }
    check_passes(options, lines, report);
}

fn check_burst(line: &Setting, rate: u64, burst: u64, report: &mut Report) {
    if burst < rate {
        let fix = "raise the burst, or lower the rate";
        report.refuse(line, format!("the burst, {burst}, is below the rate, {rate}; {fix}"));
    }
}

/// An introduction point drops requests unseen. Below the rate at which the service launches circuits,
/// it does so before work or a pass can make any difference.
fn check_limit_leaves_a_choice(options: &ServiceOptions, line: &Setting, report: &mut Report) {
    let rate = options.introduction_rate;
    let needed = match options.launch_rate {
        0 => LaunchRate::default().per_second,
        per_second => per_second,
    };
    if (1..u64::from(needed)).contains(&rate) {
        let defeated = if options.earning.is_some() { "passes" } else { "proof of work" };
        report.warn(
            line,
            format!(
                "a limit of {rate} defeats {defeated}: whoever sends each introduction point more \
                 than {rate} requests a second shuts out the visitors who have earned their turn \
                 too; set {LIMIT} 0 and remove its rate and burst, or raise both to {needed} or more"
            ),
        );
    }
}

fn check_passes(options: &ServiceOptions, lines: &[Setting], report: &mut Report) {
    const CIRCUIT_ID: &str = "HiddenServiceExportCircuitID haproxy";
    let site_grants = options.earning == Some(Earning::Application);
    if let Some(socket) = last(SOCKET, lines).filter(|_| !site_grants) {
        let fix = format!("set {PASSES} application and {CIRCUIT_ID}, or remove this line");
        return report.refuse(socket, format!("this service's site grants no passes; {fix}"));
    }
    let Some(mode) = last(PASSES, lines) else {
        if let Some(line) = last_starting_with(PASSES, lines) {
            report.warn(line, format!("passes are off; add {PASSES} pow, or remove this line"));
        }
        return;
    };
    if site_grants && !options.export_circuit_id {
        let cause = format!("the site could not tell whom to grant passes; add {CIRCUIT_ID}");
        report.refuse(mode, cause);
    }
    if options.earning.is_none() {
        return;
    }
    if let Some(line) = last(WORK, lines).filter(|_| options.wants_proof_of_work == Some(false)) {
        let cause = "in a flood, a new visitor could not get in to earn passes";
        report.warn(line, format!("{cause}; remove this line"));
    }
    if let Some(line) = last("HiddenServiceOnionPassPrice", lines) {
        if site_grants {
            report.warn(line, "the passes that a site grants have no price; remove this line");
        } else if options.pass_price == 0 {
            let cause = "an attacker can hoard passes for nothing before a flood";
            report.warn(line, format!("{cause}; raise this, or remove the line"));
        }
    }
    if let Some(line) = last_starting_with("HiddenServiceOnionPassPer", lines)
        && options.passes_per_key < u64::from(options.passes_per_hour)
    {
        let cause = "a buyer can use up a key within the hour, and two such keys void every pass";
        let fix = "raise HiddenServiceOnionPassPerKey above HiddenServiceOnionPassPerHour";
        report.warn(line, format!("{cause}; {fix}"));
    }
}

/// Refuses each service whose site is to grant passes, and has no socket to do that through. It is for
/// a daemon that no controller can reach either.
pub(super) fn check_granting(settings: &Settings, report: &mut Report) {
    let lines: Vec<_> = settings.lines("HiddenServiceDir").cloned().collect();
    for block in lines.chunk_by(|_, next| next.name() != "HiddenServiceDir") {
        if let Some(mode) = last(PASSES, block).filter(|_| last(SOCKET, block).is_none())
            && EarningMode::read(mode, &mut Report::default()) == Some(Some(Earning::Application))
        {
            let fix = format!("add {SOCKET} PATH, or set {PASSES} pow");
            report.refuse(
                mode,
                format!("the site has no socket through which to grant passes; {fix}"),
            );
        }
    }
}

fn last_of_the_limits_numbers(lines: &[Setting]) -> Option<&Setting> {
    last("HiddenServiceEnableIntroDoSRatePerSec", lines)
        .or_else(|| last("HiddenServiceEnableIntroDoSBurstPerSec", lines))
}

fn last<'a>(name: &str, lines: &'a [Setting]) -> Option<&'a Setting> {
    lines.iter().rfind(|line| line.name() == name)
}

pub(super) fn last_starting_with<'a>(prefix: &str, lines: &'a [Setting]) -> Option<&'a Setting> {
    lines.iter().rfind(|line| line.name().starts_with(prefix))
}
