//! `MetricsPort` and `MetricsPortPolicy`. Metrics name each service and show its traffic as it
//! happens, which would let a watcher find the service.

use std::net::IpAddr;

use super::listen::{Access, Listen};
use super::socks_policy::SocksPolicy;
use crate::{Report, Settings, quote};

#[derive(Clone, Debug, PartialEq)]
pub struct Metrics {
    pub ports: Vec<(Listen, Access)>,
    policy: SocksPolicy,
}

impl Metrics {
    pub fn take_from(settings: &mut Settings, report: &mut Report) -> Self {
        let policy = SocksPolicy::take_from(settings, "MetricsPortPolicy", report);
        let mut ports: Vec<(Listen, Access)> = Vec::new();
        for line in settings.take_all("MetricsPort") {
            let Some((listen, access)) = line.parse(report, parse).flatten() else { continue };
            if !listen.is_auto() && ports.iter().any(|(other, _)| *other == listen) {
                report.refuse(&line, "another MetricsPort line has this address; remove one");
            }
            if let Some(ip) = listen.exposed_ip() {
                let risk = "metrics name your services and show their traffic";
                let fix = "listen on 127.0.0.1, or accept only your collector in MetricsPortPolicy";
                report.warn(&line, format!("other machines may reach {ip}, and {risk}; {fix}"));
            }
            ports.push((listen, access));
        }
        Self { ports, policy }
    }

    /// The first rule that matches decides. With no policy at all, only this machine may ask.
    pub fn permits(&self, peer: IpAddr) -> bool {
        let is_local = self.policy == SocksPolicy::default() && peer.to_canonical().is_loopback();
        self.policy.verdict(peer).unwrap_or(is_local)
    }
}

/// `None` is 0.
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
