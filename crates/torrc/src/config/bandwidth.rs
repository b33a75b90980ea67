//! `BandwidthRate`, `BandwidthBurst` and their `Relay` forms, which all limit one token bucket.

use tearless_onion::config::Bandwidth;

use super::relay::Relay;
use crate::report::Report;
use crate::settings::Settings;
use crate::table::Options;

/// This is tor's lowest rate for a relay. A slower one stalls every circuit that picks it.
const MIN_RELAY_RATE: u64 = 75 << 10;

/// The lower of the daemon's and the relay's limits, or `None` if no line sets one.
pub(super) fn read(
    settings: &Settings,
    options: &Options,
    relay: Option<&Relay>,
    report: &mut Report,
) -> Option<Bandwidth> {
    let general = general_limit(settings, options, report);
    let Some(relay) = relay else { return general };
    check_is_enough_for_a_relay("BandwidthRate", options.bandwidth_rate, settings, report);
    match (general, relay_limit(settings, relay, report)) {
        (Some(one), Some(other)) => {
            Some(Bandwidth { rate: one.rate.min(other.rate), burst: one.burst.min(other.burst) })
        }
        (one, other) => one.or(other),
    }
}

fn general_limit(settings: &Settings, options: &Options, report: &mut Report) -> Option<Bandwidth> {
    // tor's default of a gigabyte a second is not worth the cost of a bucket.
    settings.last("BandwidthRate").or(settings.last("BandwidthBurst"))?;
    let limit = Bandwidth { rate: options.bandwidth_rate, burst: options.bandwidth_burst };
    check_burst("BandwidthBurst", limit, settings, report);
    // A rate above the default burst raises that.
    Some(Bandwidth { burst: limit.burst.max(limit.rate), ..limit })
}

/// As in tor, either of the relay's two options stands in for the other.
fn relay_limit(settings: &Settings, relay: &Relay, report: &mut Report) -> Option<Bandwidth> {
    let (name, rate) = match relay.options.bandwidth_rate {
        Some(rate) => ("RelayBandwidthRate", rate),
        None => ("RelayBandwidthBurst", relay.options.bandwidth_burst?),
    };
    check_is_enough_for_a_relay(name, rate, settings, report);
    let limit = Bandwidth { rate, burst: relay.options.bandwidth_burst.unwrap_or(rate) };
    check_burst("RelayBandwidthBurst", limit, settings, report);
    Some(limit)
}

fn check_burst(name: &str, limit: Bandwidth, settings: &Settings, report: &mut Report) {
    if let Some(line) = settings.last(name).filter(|_| limit.burst < limit.rate) {
        let other = name.replace("Burst", "Rate");
        let rate = limit.rate;
        report.refuse(
            line,
            format!("this is below the {other} of {rate} bytes; raise it, or lower that"),
        );
    }
}

fn check_is_enough_for_a_relay(name: &str, rate: u64, settings: &Settings, report: &mut Report) {
    if let Some(line) = settings.last(name).filter(|_| rate < MIN_RELAY_RATE) {
        report.refuse(line, "a relay needs at least 75 KB a second; raise it");
    }
}
