//! `SocksPort` lines: where to listen, and how to treat the streams that arrive there.

use super::listen::{Access, LOOPBACK, Listen};
use super::value;
use crate::Severity;
use crate::{Report, Settings};

const DEFAULT_PORT: u16 = 9050;

#[derive(Clone, Debug, PartialEq)]
pub struct SocksPort {
    pub listen: Listen,
    pub isolation: Isolation,
    /// Listeners with the same number may share circuits. One with `None` shares with no other.
    pub session_group: Option<u32>,
    pub keep_alive_isolate_socks_auth: bool,
    pub extended_errors: bool,
    pub onion_traffic: bool,
    /// Whether host names other than onion addresses are accepted.
    pub dns_request: bool,
    pub ipv4_traffic: bool,
    pub ipv6_traffic: bool,
    pub prefer_ipv6: bool,
    pub access: Access,
}

/// Streams that differ in a property that is set here never share a circuit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Isolation {
    pub client_addr: bool,
    pub socks_auth: bool,
    pub client_protocol: bool,
    pub dest_port: bool,
    pub dest_addr: bool,
}

pub fn take_from(settings: &mut Settings, report: &mut Report) -> Vec<SocksPort> {
    let group_writable =
        settings.parse("UnixSocksGroupWritable", report, value::flag) == Some(true);
    let lines = settings.take_all("SocksPort");
    if lines.is_empty() && !settings.was_cleared("SocksPort") {
        return vec![SocksPort::new(Listen::Tcp((LOOPBACK, DEFAULT_PORT).into()))];
    }
    let mut ports: Vec<SocksPort> = Vec::new();
    let mut disabled_by = None;
    for setting in &lines {
        let mut idle_flags = Vec::new();
        let Some(parsed) = setting.parse(report, |text| parse(text, &mut idle_flags)) else {
            continue;
        };
        for flag in idle_flags {
            report.remark(Severity::Notice, setting, format!("{flag} has no effect in Tearless"));
        }
        let Some(mut port) = parsed else {
            disabled_by = Some(setting);
            continue;
        };
        if !port.listen.is_auto() && ports.iter().any(|other| other.listen == port.listen) {
            report.refuse(setting, "another SocksPort line has this address; remove one");
        }
        if let Some(ip) = port.listen.exposed_ip() {
            report.warn(
                setting,
                format!(
                    "other machines may reach {ip}, and SOCKS is neither authenticated nor \
                     encrypted; listen on 127.0.0.1, or limit access with SocksPolicy"
                ),
            );
        }
        port.access.group_writable |= group_writable && matches!(port.listen, Listen::Unix(_));
        ports.push(port);
    }
    if let Some(setting) = disabled_by.filter(|_| !ports.is_empty()) {
        report.refuse(setting, "0 turns SOCKS off, but another line turns it on; remove one");
    }
    ports
}

/// `None` is `SocksPort 0`.
fn parse(text: &str, idle_flags: &mut Vec<String>) -> Result<Option<SocksPort>, String> {
    let Some((listen, flags)) = Listen::parse(text)? else { return Ok(None) };
    let mut port = SocksPort::new(listen);
    for flag in flags.split_ascii_whitespace() {
        port.set(flag, idle_flags)?;
    }
    port.check()?;
    Ok(Some(port))
}

impl SocksPort {
    fn new(listen: Listen) -> Self {
        Self {
            listen,
            isolation: Isolation {
                client_addr: true,
                socks_auth: true,
                client_protocol: false,
                dest_port: false,
                dest_addr: false,
            },
            session_group: None,
            keep_alive_isolate_socks_auth: false,
            extended_errors: false,
            onion_traffic: true,
            dns_request: true,
            ipv4_traffic: true,
            ipv6_traffic: true,
            prefer_ipv6: false,
            access: Access::default(),
        }
    }

    fn set(&mut self, flag: &str, idle_flags: &mut Vec<String>) -> Result<(), String> {
        let lower = flag.to_ascii_lowercase();
        if let Some(group) = lower.strip_prefix("sessiongroup=") {
            let group = value::number(group, 0..=i32::MAX.unsigned_abs())?;
            return match self.session_group.replace(group) {
                Some(_) => Err("SessionGroup is given twice; remove one".into()),
                None => Ok(()),
            };
        }
        let (name, on) = lower.strip_prefix("no").map_or((&*lower, true), |name| (name, false));
        let field = match name {
            "isolateclientaddr" | "isolateclientaddrs" => &mut self.isolation.client_addr,
            "isolatesocksauth" | "isolatesocksauths" => &mut self.isolation.socks_auth,
            "isolateclientprotocol" | "isolateclientprotocols" => {
                &mut self.isolation.client_protocol
            }
            "isolatedestport" | "isolatedestports" => &mut self.isolation.dest_port,
            "isolatedestaddr" | "isolatedestaddrs" => &mut self.isolation.dest_addr,
            "keepaliveisolatesocksauth" => &mut self.keep_alive_isolate_socks_auth,
            "extendederrors" => &mut self.extended_errors,
            "oniontraffic" => &mut self.onion_traffic,
            "dnsrequest" => &mut self.dns_request,
            "ipv4traffic" => &mut self.ipv4_traffic,
            "ipv6traffic" => &mut self.ipv6_traffic,
            "preferipv6" => &mut self.prefer_ipv6,
            "oniontrafficonly" if on => {
                self.dns_request = false;
                self.ipv4_traffic = false;
                self.ipv6_traffic = false;
                return Ok(());
            }
            "cachedns" | "cacheipv4dns" | "cacheipv6dns" | "usednscache" | "useipv4cache"
            | "useipv6cache" | "preferipv6automap" | "prefersocksnoauth" => {
                idle_flags.push(flag.to_owned());
                return Ok(());
            }
            _ => return self.access.set(flag),
        };
        *field = on;
        Ok(())
    }

    fn check(&self) -> Result<(), &'static str> {
        let exit_traffic = self.ipv4_traffic || self.ipv6_traffic;
        if !exit_traffic && !self.onion_traffic {
            Err("the flags forbid IPv4, IPv6 and onion traffic alike; allow one")
        } else if self.keep_alive_isolate_socks_auth && !self.isolation.socks_auth {
            Err("KeepAliveIsolateSOCKSAuth contradicts NoIsolateSOCKSAuth; remove one")
        } else {
            self.access.check(&self.listen)
        }
    }
}
