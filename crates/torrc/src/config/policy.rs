//! `SocksPolicy`: which addresses may use the SOCKS listeners. `MetricsPortPolicy` has its syntax.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::report::{Report, quote};
use crate::settings::Settings;
use crate::value::{self, network};

/// What `private` stands for in tor's policies.
const PRIVATE: &str = "0.0.0.0/8 10.0.0.0/8 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 \
                       192.168.0.0/16 ::/8 fc00::/7 fe80::/10 fec0::/10 ff00::/8";

/// Rules that accept or reject the addresses from which connections come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SocksPolicy {
    rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rule {
    pub(super) accept: bool,
    pub(super) networks: Vec<IpNet>,
}

impl SocksPolicy {
    /// Reads the lines of the option `name`.
    pub(super) fn read(settings: &Settings, name: &str, report: &mut Report) -> Self {
        let parse = |text: &str| value::items(text).map(rule).collect::<Result<Vec<_>, _>>();
        let lines = settings.lines(name).filter_map(|line| report.parse(line, parse));
        Self { rules: lines.flatten().collect() }
    }

    /// Whether `address` may connect. The first rule that matches decides, and no match accepts.
    pub fn permits(&self, address: IpAddr) -> bool {
        self.verdict(address).unwrap_or(true)
    }

    /// Whether a stranger on the internet could connect to a listener at `ip`, where one whom no
    /// rule matches is let in only `by_default`.
    pub(super) fn admits_strangers(&self, ip: IpAddr, by_default: bool) -> bool {
        let of_ipv4 = IpAddr::from([198, 51, 100, 1]);
        let of_ipv6 = IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1]);
        let admits = |stranger| self.verdict(stranger).unwrap_or(by_default);
        admits(of_ipv4) || (ip.is_ipv6() && admits(of_ipv6))
    }

    /// Whether the first rule that matches `address` accepts it.
    pub(super) fn verdict(&self, address: IpAddr) -> Option<bool> {
        // A listener on `[::]` sees IPv4 peers as mapped addresses.
        let address = address.to_canonical();
        let matches = |rule: &&Rule| rule.networks.iter().any(|net| net.contains(&address));
        self.rules.iter().find(matches).map(|rule| rule.accept)
    }
}

pub(super) fn rule(text: &str) -> Result<Rule, String> {
    let (verb, pattern) = value::first_word(text);
    let (accept, only_ipv6) = match verb.to_ascii_lowercase().as_str() {
        "accept" => (true, false),
        "reject" => (false, false),
        "accept6" => (true, true),
        "reject6" => (false, true),
        _ => return Err(format!("{} is not accept or reject", quote(verb))),
    };
    let mut networks = networks(without_ports(pattern)).ok_or_else(|| {
        format!("{} is not *, private or an address such as 10.0.0.0/8", quote(pattern))
    })?;
    networks.retain(|network| !only_ipv6 || network.addr().is_ipv6());
    if networks.is_empty() {
        return Err(format!("{verb} takes IPv6 addresses only; drop the 6"));
    }
    Ok(Rule { accept, networks })
}

/// The syntax is that of exit policies, but tor disregards the ports here.
pub(super) fn without_ports(pattern: &str) -> &str {
    let is_ports = |text: &str| text.bytes().all(|b| b.is_ascii_digit() || b == b'-' || b == b'*');
    match pattern.rsplit_once(':') {
        Some((address, ports))
            if is_ports(ports) && (!address.contains(':') || address.contains(']')) =>
        {
            address
        }
        _ => pattern,
    }
}

fn networks(pattern: &str) -> Option<Vec<IpNet>> {
    let named = match pattern.to_ascii_lowercase().as_str() {
        "*" => "0.0.0.0/0 ::/0",
        "*4" => "0.0.0.0/0",
        "*6" => "::/0",
        "private" => PRIVATE,
        _ => return network(pattern).map(|network| vec![network]),
    };
    named.split_whitespace().map(network).collect()
}
