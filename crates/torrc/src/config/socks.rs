//! The lines of `SocksPort` and of the other ports for applications: where to listen, and how to
//! treat the streams that arrive there. The flags are those of tor's manual page.

use super::policy::SocksPolicy;
use crate::listen::{Access, Listen, split_negation};
use crate::report::Report;
use crate::settings::Settings;
use crate::table::{self, Options};
use crate::value;

/// What applications speak to a listener.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PortKind {
    /// SOCKS 4, 4a or 5.
    Socks,
    /// HTTP CONNECT.
    HttpTunnel,
    /// Nothing: the firewall redirects their connections.
    Transparent,
    /// DNS, over UDP.
    Dns,
}

impl PortKind {
    /// The option that asks for such a listener.
    pub fn option(self) -> &'static str {
        match self {
            Self::Socks => "SocksPort",
            Self::HttpTunnel => "HTTPTunnelPort",
            Self::Transparent => "TransPort",
            Self::Dns => "DNSPort",
        }
    }
}

/// One listener for applications.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientPort {
    /// What they speak to it.
    pub kind: PortKind,
    /// Where it listens.
    pub listen: Listen,
    /// Who may use it, if it is a Unix socket.
    pub access: Access,
    pub(crate) isolation: IsolationFlags,
    /// Listeners with the same number may share circuits. One with `None` shares with no other.
    pub(crate) session_group: Option<u32>,
    pub(crate) keep_alive_isolate_socks_auth: bool,
    pub(crate) extended_errors: bool,
    pub(crate) onion_traffic: bool,
    /// Whether host names other than onion addresses are accepted.
    pub(crate) dns_request: bool,
    pub(crate) ipv4_traffic: bool,
    pub(crate) ipv6_traffic: bool,
    pub(crate) prefer_ipv6: bool,
    pub(crate) prefer_ipv6_automap: bool,
}

/// Streams that differ in a property that is set here never share a circuit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct IsolationFlags {
    pub client_addr: bool,
    pub socks_auth: bool,
    pub client_protocol: bool,
    pub dest_port: bool,
    pub dest_addr: bool,
}

pub(super) fn read(
    kind: PortKind,
    settings: &Settings,
    options: &Options,
    report: &mut Report,
) -> Vec<ClientPort> {
    let option = kind.option();
    if settings.last(option).is_none() && !settings.was_cleared(option) {
        return Vec::from_iter(default_port(kind));
    }
    let mut ports: Vec<ClientPort> = Vec::new();
    let mut disabled_by = None;
    // Its mistakes are reported where it is read for use.
    let policy = SocksPolicy::read(settings, "SocksPolicy", &mut Report::default());
    for line in settings.lines(option) {
        let mut ignored_flags = Vec::new();
        let Some(parsed) = report.parse(line, |text| parse(kind, text, &mut ignored_flags)) else {
            continue;
        };
        for flag in ignored_flags {
            report.notice(line, format!("{flag} has no effect in Tearless"));
        }
        let Some(mut port) = parsed else {
            disabled_by = Some(line);
            continue;
        };
        if ports.iter().any(|other| other.listen.collides_with(&port.listen)) {
            report.refuse(line, format!("another {option} line has this address; remove one"));
        }
        if let Some(ip) = port.listen.exposed_ip().filter(|ip| policy.admits_strangers(*ip, true)) {
            let risk = "this port is neither authenticated nor encrypted";
            let fix = "listen on 127.0.0.1, or limit access with SocksPolicy";
            report.warn(line, format!("other machines may reach {ip}, and {risk}; {fix}"));
        }
        if options.unix_socks_group_writable && matches!(port.listen, Listen::Unix(_)) {
            port.access.group_writable = true;
        }
        ports.push(port);
    }
    if let Some(line) = disabled_by.filter(|_| !ports.is_empty()) {
        report.refuse(line, "0 turns the port off, but another line turns it on; remove one");
    }
    ports
}

fn default_port(kind: PortKind) -> Option<ClientPort> {
    let text = table::find(kind.option())?.default?;
    parse(kind, text, &mut Vec::new()).ok()?
}

/// The address 0 gives `None`.
fn parse(
    kind: PortKind,
    text: &str,
    ignored_flags: &mut Vec<String>,
) -> Result<Option<ClientPort>, String> {
    let Some((listen, flags)) = Listen::parse(text)? else { return Ok(None) };
    let mut port = ClientPort::new(kind, listen);
    for flag in flags.split_ascii_whitespace() {
        port.set(flag, ignored_flags)?;
    }
    port.check()?;
    Ok(Some(port))
}

impl ClientPort {
    fn new(kind: PortKind, listen: Listen) -> Self {
        Self {
            kind,
            listen,
            isolation: IsolationFlags {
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
            prefer_ipv6_automap: true,
            access: Access::default(),
        }
    }

    fn set(&mut self, flag: &str, ignored_flags: &mut Vec<String>) -> Result<(), String> {
        let lower = flag.to_ascii_lowercase();
        if let Some(group) = lower.strip_prefix("sessiongroup=") {
            let group = value::number(group, 0..=i32::MAX.unsigned_abs())?;
            return match self.session_group.replace(group) {
                Some(_) => Err("SessionGroup is given twice; remove one".into()),
                None => Ok(()),
            };
        }
        let (name, on) = split_negation(&lower);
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
            "preferipv6automap" => &mut self.prefer_ipv6_automap,
            "oniontrafficonly" if on => {
                self.dns_request = false;
                self.ipv4_traffic = false;
                self.ipv6_traffic = false;
                return Ok(());
            }
            "cachedns" | "cacheipv4dns" | "cacheipv6dns" | "usednscache" | "useipv4cache"
            | "useipv6cache" | "prefersocksnoauth" => {
                ignored_flags.push(flag.to_owned());
                return Ok(());
            }
            _ => return self.access.set(flag),
        };
        *field = on;
        Ok(())
    }

    fn check(&self) -> Result<(), &'static str> {
        let exit_traffic = self.ipv4_traffic || self.ipv6_traffic;
        if self.kind != PortKind::Socks && matches!(self.listen, Listen::Unix(_)) {
            Err("this cannot be a Unix socket; give a port")
        } else if self.kind == PortKind::Transparent && !cfg!(target_os = "linux") {
            Err("this works on Linux only; send its applications to a SocksPort")
        } else if self.kind == PortKind::Dns && !self.dns_request {
            Err("NoDNSRequest and OnionTrafficOnly leave a DNSPort nothing to answer; remove them")
        } else if !exit_traffic && !self.onion_traffic {
            Err("the flags forbid IPv4, IPv6 and onion traffic alike; allow one")
        } else if self.keep_alive_isolate_socks_auth && !self.isolation.socks_auth {
            Err("KeepAliveIsolateSOCKSAuth contradicts NoIsolateSOCKSAuth; remove one")
        } else {
            self.access.check(&self.listen)
        }
    }
}
