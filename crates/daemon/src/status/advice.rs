//! Puts a service's present limit into words, with the one thing to do about it
//! (`docs/guide/floods.md`).

use tearless_onion::ServiceConfig;
use tearless_onion::service::{LaunchRate, Limit};

use super::report::LimitReport;

/// The cores that the daemon may use, and those that it has.
#[derive(Clone, Copy)]
pub(super) struct Cores {
    pub(super) allowed: usize,
    pub(super) present: usize,
}

pub(super) fn describe(limit: Limit, config: &ServiceConfig, cores: Cores) -> LimitReport {
    LimitReport {
        kind: limit.kind().name().into(),
        reason: reason(limit),
        remedy: remedy(limit, config, cores),
    }
}

fn reason(limit: Limit) -> String {
    match limit {
        Limit::BackendFails(port) => format!("a backend of port {port} takes no connections"),
        Limit::BackendSlow(port) => format!("a backend of port {port} takes over 3 s to reply"),
        Limit::Room => "its streams have used up the sockets or the memory".into(),
        Limit::BandwidthRate => "cells wait for BandwidthRate".into(),
        Limit::Downlink(rate) => format!("its downlink carries about {rate} requests a second"),
        Limit::Uplink => "it has more to send than the way to its guards carries".into(),
        Limit::SlowCircuits => "visitors wait, as its guards slow down under more circuits".into(),
        Limit::Checking => "requests come faster than it can check them".into(),
        Limit::Forwarding => "visitors wait, as it has no time to build circuits".into(),
        Limit::GuardRefuses => "a guard refuses its circuits, and may have banned it".into(),
        Limit::GuardPaced => "circuits are paced while a guard may count an old link".into(),
        Limit::LaunchRate => "visitors wait for HiddenServicePoWQueueRate".into(),
        Limit::Unpaid => "a flood without work or passes fills the queue".into(),
        Limit::NoProofs => "a flood fills the queue, and visitors cannot overtake it".into(),
    }
}

fn remedy(limit: Limit, config: &ServiceConfig, cores: Cores) -> String {
    match limit {
        Limit::BackendFails(_) => "Start that backend.".into(),
        Limit::BackendSlow(port) => {
            format!("Add a backend with another HiddenServicePort {port} line, and reload.")
        }
        Limit::Room => "Raise the limit on open files and MaxMemInQueues, and restart.".into(),
        Limit::BandwidthRate => "Raise BandwidthRate and BandwidthBurst, and reload.".into(),
        Limit::Downlink(_) => "Move to a faster downlink.".into(),
        Limit::Uplink => "Move to a faster uplink.".into(),
        Limit::SlowCircuits => "Add a machine to a cluster, which brings its own guards.".into(),
        Limit::Checking | Limit::Forwarding if cores.allowed < cores.present => {
            format!("Set NumCPUs {}, and restart.", cores.present)
        }
        Limit::Checking | Limit::Forwarding => "Give it more cores, and restart.".into(),
        Limit::GuardRefuses => {
            "Stop any other Tor program at this IP address. A ban ends within 90 minutes.".into()
        }
        Limit::GuardPaced => "Wait, and do not restart. It ends within 21 minutes.".into(),
        Limit::LaunchRate => {
            let LaunchRate { per_second, burst } = config.proof_of_work.unwrap_or_default();
            let rate = per_second.saturating_mul(2);
            let burst = match burst < rate {
                true => format!(" and HiddenServicePoWQueueBurst {rate}"),
                false => String::new(),
            };
            format!("Set HiddenServicePoWQueueRate {rate}{burst}, and reload.")
        }
        Limit::Unpaid => "Nothing. Visitors who work or hold a pass go first.".into(),
        // A frontend's descriptor asks for no work, so its visitors would bring none.
        Limit::NoProofs if !config.frontends.is_empty() => {
            "Replace Onionbalance by a cluster, whose visitors can work.".into()
        }
        Limit::NoProofs => "Set HiddenServicePoWDefensesEnabled 1, and reload.".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubled_rate_comes_with_the_burst_that_it_needs_and_idle_cores_are_used_first() {
        let advise = |limit, burst, allowed| {
            let mut config = ServiceConfig::new("site");
            config.proof_of_work = Some(LaunchRate { per_second: 250, burst });
            remedy(limit, &config, Cores { allowed, present: 4 })
        };
        let rate = "Set HiddenServicePoWQueueRate 500";
        assert_eq!(advise(Limit::LaunchRate, 500, 4), format!("{rate}, and reload."));
        let both = format!("{rate} and HiddenServicePoWQueueBurst 500, and reload.");
        assert_eq!(advise(Limit::LaunchRate, 499, 4), both);
        assert_eq!(advise(Limit::Checking, 500, 1), "Set NumCPUs 4, and restart.");
        assert!(advise(Limit::Checking, 500, 4).contains("more cores"));
    }
}
