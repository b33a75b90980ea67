//! `BandwidthRate`, `BandwidthBurst` and their `Relay` forms, which all limit one token bucket.

use super::value;
use crate::{Report, Setting, Settings};

/// tor's default for both the rate and the burst.
const GIGABYTE: u64 = 1 << 30;
/// tor's lowest rate for a relay. A slower one stalls every circuit that picks it.
const MIN_RELAY_RATE: u64 = 75 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidth {
    /// In bytes a second.
    pub rate: u64,
    /// In bytes, and never below the rate.
    pub burst: u64,
}

/// A number of bytes, and the line that gave it.
type Given = Option<(u64, Setting)>;

/// `None` is no limit.
pub fn take_from(
    settings: &mut Settings,
    report: &mut Report,
    is_relay: bool,
) -> Option<Bandwidth> {
    let mut take = |name, parse: fn(&str) -> Result<u64, String>| -> Given {
        let setting = settings.take_one(name)?;
        Some((setting.parse(report, parse)?, setting)).filter(|(bytes, _)| *bytes != 0)
    };
    let rate = take("BandwidthRate", positive);
    let burst = take("BandwidthBurst", positive);
    let mut relayed = |name| if is_relay { take(name, value::size) } else { None };
    let relay_rate = relayed("RelayBandwidthRate");
    let relay_burst = relayed("RelayBandwidthBurst");

    // As in tor, either of the relay's pair stands in for the other.
    let slowest = [&rate, if relay_rate.is_some() { &relay_rate } else { &relay_burst }];
    for (bytes, setting) in slowest.into_iter().flatten() {
        if is_relay && *bytes < MIN_RELAY_RATE {
            report.refuse(setting, "a relay needs at least 75 KB a second; raise it");
        }
    }
    let bytes = |given: &Given| given.as_ref().map(|(bytes, _)| *bytes);
    let general = bytes(&rate).or(bytes(&burst).map(|_| GIGABYTE));
    let general = general.map(|rate| bucket(rate, &burst, rate.max(GIGABYTE), report));
    let relayed = bytes(&relay_rate).or(bytes(&relay_burst));
    let relayed = relayed.map(|rate| bucket(rate, &relay_burst, rate, report));
    general
        .into_iter()
        .chain(relayed)
        .reduce(|a, b| Bandwidth { rate: a.rate.min(b.rate), burst: a.burst.min(b.burst) })
}

fn bucket(rate: u64, burst: &Given, default_burst: u64, report: &mut Report) -> Bandwidth {
    let Some((burst, setting)) = burst else { return Bandwidth { rate, burst: default_burst } };
    if *burst < rate {
        let other = setting.name.replace("Burst", "Rate");
        let cause = format!("this is below the {other} of {rate} bytes; raise it, or lower that");
        report.refuse(setting, cause);
    }
    Bandwidth { rate, burst: *burst }
}

fn positive(text: &str) -> Result<u64, String> {
    match value::size(text)? {
        0 => Err("0 would stop all traffic; remove the line to have no limit".into()),
        bytes => Ok(bytes),
    }
}
