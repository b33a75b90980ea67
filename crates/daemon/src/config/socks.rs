//! `SocksPort` lines: where to listen, and how to treat the streams that arrive there.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use super::value;
use crate::logging::Severity;
use crate::torrc::{Report, Settings, quote};

const DEFAULT_PORT: u16 = 9050;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SocksPort {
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
    /// This and the next two are set only for Unix sockets.
    pub group_writable: bool,
    pub world_writable: bool,
    pub relax_dir_mode_check: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Listen {
    /// Port 0 is `auto`: the system picks one.
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// Streams that differ in a property that is set here never share a circuit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Isolation {
    pub client_addr: bool,
    pub socks_auth: bool,
    pub client_protocol: bool,
    pub dest_port: bool,
    pub dest_addr: bool,
}

pub(super) fn take_from(settings: &mut Settings, report: &mut Report) -> Vec<SocksPort> {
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
        let is_auto = matches!(port.listen, Listen::Tcp(address) if address.port() == 0);
        if !is_auto && ports.iter().any(|other| other.listen == port.listen) {
            report.refuse(setting, "another SocksPort line has this address; remove one");
        }
        match port.listen {
            Listen::Tcp(address) if !address.ip().to_canonical().is_loopback() => report.warn(
                setting,
                format!(
                    "other machines may reach {}, and SOCKS is neither authenticated nor \
                     encrypted; listen on 127.0.0.1, or limit access with SocksPolicy",
                    address.ip()
                ),
            ),
            Listen::Tcp(_) => {}
            Listen::Unix(_) => port.group_writable |= group_writable,
        }
        ports.push(port);
    }
    if let Some(setting) = disabled_by.filter(|_| !ports.is_empty()) {
        report.refuse(setting, "0 turns SOCKS off, but another line turns it on; remove one");
    }
    ports
}

/// `None` is `SocksPort 0`.
fn parse(text: &str, idle_flags: &mut Vec<String>) -> Result<Option<SocksPort>, String> {
    let (address, flags) = value::first_word(text);
    let (listen, flags) = match text.strip_prefix("unix:") {
        _ if address == "0" || address == "unix:0" => return Ok(None),
        Some(path) => value::socket_path(path).map(|(path, flags)| (Listen::Unix(path), flags))?,
        None => (Listen::Tcp(tcp_address(address)?), flags),
    };
    let mut port = SocksPort::new(listen);
    for flag in flags.split_ascii_whitespace() {
        port.set(flag, idle_flags)?;
    }
    port.check()?;
    Ok(Some(port))
}

fn tcp_address(text: &str) -> Result<SocketAddr, String> {
    let (ip, port) = match value::host_and_port(text) {
        (host, Some(port)) if host.eq_ignore_ascii_case("localhost") => (LOOPBACK, port),
        (host, Some(port)) => {
            (host.parse().map_err(|_| format!("{} is not an IP address", quote(host)))?, port)
        }
        (host, None) if host.parse::<IpAddr>().is_ok() => {
            return Err(
                "the port is missing; write ADDRESS:PORT, or [ADDRESS]:PORT for IPv6".into()
            );
        }
        (port, None) => (LOOPBACK, port),
    };
    let port = if port.eq_ignore_ascii_case("auto") { 0 } else { value::port(port)? };
    Ok((ip, port).into())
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
            group_writable: false,
            world_writable: false,
            relax_dir_mode_check: false,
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
            "groupwritable" => &mut self.group_writable,
            "worldwritable" => &mut self.world_writable,
            "relaxdirmodecheck" => &mut self.relax_dir_mode_check,
            "oniontrafficonly" if on => {
                (self.dns_request, self.ipv4_traffic, self.ipv6_traffic) = (false, false, false);
                return Ok(());
            }
            "cachedns" | "cacheipv4dns" | "cacheipv6dns" | "usednscache" | "useipv4cache"
            | "useipv6cache" | "preferipv6automap" | "prefersocksnoauth" => {
                idle_flags.push(flag.to_owned());
                return Ok(());
            }
            // tor only warns, but a misspelt isolation flag would link what should be apart.
            _ => return Err(format!("unknown flag {}; correct or remove it", quote(flag))),
        };
        *field = on;
        Ok(())
    }

    fn check(&self) -> Result<(), &'static str> {
        let exit_traffic = self.ipv4_traffic || self.ipv6_traffic;
        let socket_flags = self.group_writable || self.world_writable || self.relax_dir_mode_check;
        if !exit_traffic && !self.onion_traffic {
            Err("the flags forbid IPv4, IPv6 and onion traffic alike; allow one")
        } else if socket_flags && matches!(self.listen, Listen::Tcp(_)) {
            Err("GroupWritable, WorldWritable and RelaxDirModeCheck need a unix: address")
        } else if self.keep_alive_isolate_socks_auth && !self.isolation.socks_auth {
            Err("KeepAliveIsolateSOCKSAuth contradicts NoIsolateSOCKSAuth; remove one")
        } else {
            Ok(())
        }
    }
}
