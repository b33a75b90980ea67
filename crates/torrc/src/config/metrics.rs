//! `MetricsPort` and `MetricsPortPolicy`. Metrics name each service and show its traffic as it
//! happens, which would let a watcher find the service.

use std::net::IpAddr;

use super::policy::SocksPolicy;
use crate::listen::{Access, Listen};
use crate::report::{Report, quote};
use crate::settings::Settings;

/// Where metrics are served, and to whom.
#[derive(Clone, Debug, PartialEq)]
pub struct Metrics {
    /// The listeners.
    pub ports: Vec<(Listen, Access)>,
    policy: SocksPolicy,
}

impl Metrics {
    pub(super) fn read(settings: &Settings, report: &mut Report) -> Self {
        let policy = SocksPolicy::read(settings, "MetricsPortPolicy", report);
        let mut ports: Vec<(Listen, Access)> = Vec::new();
        for line in settings.lines("MetricsPort") {
            let Some((listen, access)) = report.parse(line, parse).flatten() else { continue };
            if ports.iter().any(|(other, _)| other.collides_with(&listen)) {
                report.refuse(line, "another MetricsPort line has this address; remove one");
            }
            let is_limited =
                |ip| policy != SocksPolicy::default() && !policy.admits_strangers(ip, false);
            if let Some(ip) = listen.exposed_ip().filter(|ip| !is_limited(*ip)) {
                let risk = "metrics name your services and show their traffic";
                let fix = "listen on 127.0.0.1, or accept only your collector in MetricsPortPolicy";
                report.warn(line, format!("other machines may reach {ip}, and {risk}; {fix}"));
            }
            ports.push((listen, access));
        }
        Self { ports, policy }
    }

    /// Whether `peer` may ask. The first rule that matches decides. With no policy at all, only this
    /// machine may.
    pub fn permits(&self, peer: IpAddr) -> bool {
        let is_local = self.policy == SocksPolicy::default() && peer.to_canonical().is_loopback();
        self.policy.verdict(peer).unwrap_or(is_local)
    }
}

/// The address 0 gives `None`.
fn parse(text: &str) -> Result<Option<(Listen, Access)>, String> {
    let Some((listen, flags)) = Listen::parse(text)? else { return Ok(None) };
    let mut access = Access::default();
    for flag in flags.split_ascii_whitespace().filter(|f| !f.eq_ignore_ascii_case("prometheus")) {
        let wrong =
            |_| format!("{} is neither a flag nor prometheus, the only format", quote(flag));
        access.set(flag).map_err(wrong)?;
    }
    access.check(&listen)?;
    Ok(Some((listen, access)))
}

#[cfg(test)]
mod tests {
    use crate::tests::accepted;

    #[test]
    fn metrics_go_only_to_this_machine_or_to_whom_the_policy_accepts() {
        let permits = |policy: &str, peer: &str| {
            let torrc = format!("MetricsPort 9035 prometheus\n{policy}");
            accepted(torrc).metrics.permits(peer.parse().unwrap())
        };
        assert!(permits("", "127.0.0.1") && !permits("", "192.0.2.1"));
        let policy = "MetricsPortPolicy accept 192.0.2.1";
        assert!(permits(policy, "192.0.2.1"));
        assert!(!permits(policy, "192.0.2.2") && !permits(policy, "127.0.0.1"));
    }
}
