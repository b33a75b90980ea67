//! Checks a service's defences against floods of introductions for options that contradict each
//! other (<https://spec.torproject.org/dos-spec/index.html>, `docs/reference/admission.md`).
//!
//! As in tor, a limit counts only while its defence is on.

use tearless_onion::service::Earning;

use crate::report::Report;
use crate::setting::Setting;
use crate::table::ServiceOptions;

/// `options` were read from `lines`.
pub(super) fn check(options: &ServiceOptions, lines: &[Setting], report: &mut Report) {
    if options.limits_introductions
        && let Some(line) = last_starting_with("HiddenServiceEnableIntroDoS", lines)
    {
        check_burst(line, options.introduction_rate, options.introduction_burst, report);
    }
    // Proof of work is on unasked. A torrc that does not ask for it starts tor whatever its rate and
    // burst are, so it must start us too.
    if options.wants_proof_of_work.unwrap_or(options.earning.is_some())
        && let Some(line) = last_starting_with("HiddenServicePoWQueue", lines)
    {
        check_burst(line, options.launch_rate.into(), options.launch_burst.into(), report);
    }
    check_passes(options, lines, report);
}

fn check_burst(line: &Setting, rate: u64, burst: u64, report: &mut Report) {
    if burst < rate {
        report.refuse(line, format!("the burst, {burst}, is below the rate, {rate}; raise it"));
    }
}

fn check_passes(options: &ServiceOptions, lines: &[Setting], report: &mut Report) {
    let site_grants = options.earning == Some(Earning::Application);
    let mode = lines.iter().rfind(|line| line.name() == "HiddenServiceOnionPass");
    if let Some(socket) = last_starting_with("HiddenServiceOnionPassSocket", lines)
        && !site_grants
    {
        let fix = "set HiddenServiceOnionPass application, or remove this line";
        report.refuse(socket, format!("this service's site grants no passes; {fix}"));
    } else if let Some(mode) = mode {
        if site_grants && !options.export_circuit_id {
            let fix = "add HiddenServiceExportCircuitID haproxy";
            report.refuse(mode, format!("the site could not tell whom to grant passes; {fix}"));
        }
    } else if let Some(line) = last_starting_with("HiddenServiceOnionPass", lines) {
        report.warn(line, "passes are off; add HiddenServiceOnionPass pow or application");
    }
}

fn last_starting_with<'a>(prefix: &str, lines: &'a [Setting]) -> Option<&'a Setting> {
    lines.iter().rfind(|line| line.name().starts_with(prefix))
}
