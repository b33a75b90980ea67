//! The options that say how a first hop may be dialled: the proxy, the firewall and the transports.

mod proxy;
#[cfg(test)]
mod tests;
mod transports;

use std::ops::RangeInclusive;

use tearless_onion::config::reach::{AddressRule, Reach, TransportPlugin};

use super::{outbound, policy};
use crate::report::{Report, quote};
use crate::settings::Settings;
use crate::table::obeyed::reach::ReachOptions;
use crate::value;

/// The port that `FascistFirewall` allows unless `FirewallPorts` names others.
const HTTPS_PORT: u16 = 443;

/// What they say together.
#[derive(Clone, Debug, PartialEq)]
pub struct ReachSettings {
    /// Those that take one value.
    pub options: ReachOptions,
    /// All of them, as the library takes them.
    pub rules: Reach,
}

impl ReachSettings {
    pub(super) fn read(settings: &Settings, has_relay: bool, report: &mut Report) -> Self {
        let options = ReachOptions::read(settings.all(), report);
        let mut rules = Reach::default();
        rules.proxy = proxy::read(settings, report);
        rules.reachable = reachable(settings, &options, report);
        rules.prefer_ipv6 = options.prefer_ipv6 == Some(true);
        (rules.outbound, rules.transport_outbound) = outbound::read(settings, report);
        for line in settings.lines("ClientTransportPlugin") {
            match report.parse(line, transports::parse) {
                Some(TransportPlugin::Managed { .. }) if options.no_exec => {
                    report.warn(line, "has no effect: NoExec forbids running the program");
                }
                Some(TransportPlugin::Unmanaged { .. }) if rules.proxy.is_some() => report.refuse(
                    line,
                    "a transport that runs by itself would bypass your proxy; give it the proxy in \
                     its own settings and remove the proxy here, or run it with exec",
                ),
                plugin => rules.transports.extend(plugin),
            }
        }
        if has_relay {
            refuse_in_relay(settings, &options, report);
        }
        Self { options, rules }
    }

    /// Gives them to the library.
    pub(crate) fn apply(&self, tor: &mut tearless_onion::Config) {
        tor.reach = self.rules.clone();
    }
}

fn refuse_in_relay(settings: &Settings, options: &ReachOptions, report: &mut Report) {
    let firewall = options.fascist_firewall.then_some("FascistFirewall");
    let lists = ["ReachableAddresses", "ReachableORAddresses"];
    for name in proxy::OPTIONS.into_iter().chain(lists).chain(firewall) {
        if let Some(line) = settings.last(name) {
            let fix = "remove this, or run the relay as another daemon";
            report.refuse(line, format!("a relay must be free to dial every other relay; {fix}"));
        }
    }
}

/// The rules of the first of `ReachableORAddresses`, `ReachableAddresses` and `FascistFirewall` that
/// is set.
fn reachable(
    settings: &Settings,
    options: &ReachOptions,
    report: &mut Report,
) -> Option<Vec<AddressRule>> {
    let for_relays = address_rules("ReachableORAddresses", settings, report);
    let general = address_rules("ReachableAddresses", settings, report);
    if let Some(line) = settings.last("FirewallPorts").filter(|_| !options.fascist_firewall) {
        report.warn(line, "has no effect without FascistFirewall 1");
    }
    for_relays.or(general).or_else(|| {
        let named = &options.firewall_ports[..];
        let ports = if named.is_empty() { &[HTTPS_PORT][..] } else { named };
        let rules = ports.iter().filter_map(|port| address_rule(&format!("*:{port}")).ok());
        options.fascist_firewall.then(|| rules.flatten().collect())
    })
}

fn address_rules(name: &str, settings: &Settings, report: &mut Report) -> Option<Vec<AddressRule>> {
    let last = settings.last(name)?;
    let parse = |text: &str| value::items(text).map(address_rule).collect::<Result<Vec<_>, _>>();
    let lines = settings.lines(name).filter_map(|line| report.parse(line, parse));
    let rules: Vec<AddressRule> = lines.flatten().flatten().collect();
    if !rules.iter().any(|rule| rule.accept) {
        report.warn(last, "no address is accepted, so nothing can be dialled; end it with *:*");
    }
    Some(rules)
}

/// Reads one item, which has the syntax of an exit policy's, but may leave `accept` out.
fn address_rule(text: &str) -> Result<Vec<AddressRule>, String> {
    let has_verb = !value::first_word(text).1.is_empty();
    let text = if has_verb { text.to_owned() } else { format!("accept {text}") };
    let policy::Rule { accept, networks } = policy::rule(&text)?;
    let (_verb, pattern) = value::first_word(&text);
    let ports = match pattern[policy::without_ports(pattern).len()..].strip_prefix(':') {
        None | Some("*") => 1..=u16::MAX,
        Some(written) => port_range(written)?,
    };
    let rule = |network| AddressRule { accept, network, ports: ports.clone() };
    Ok(networks.into_iter().map(rule).collect())
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (low.parse(), high.parse()) {
        (Ok(low), Ok(high)) if low <= high => Ok(low..=high),
        _ => Err(format!("{} is not a port, or a range such as 80-90", quote(text))),
    }
}
