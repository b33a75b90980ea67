//! `ORPort` and `Address`: where a relay listens, and where it tells others to find it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use tearless_onion::config::is_internal;

use crate::listen::{MISSING_PORT, port_or_auto};
use crate::report::{Report, quote};
use crate::setting::Setting;
use crate::settings::Settings;
use crate::value;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    fn any_address(self) -> IpAddr {
        match self {
            Self::Ipv4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::Ipv6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }
}

struct OrPort {
    ip: Option<IpAddr>,
    /// Port 0 stands for `auto`.
    port: u16,
    only: Option<Family>,
    listen: bool,
    advertise: bool,
}

pub(super) struct Addresses {
    pub listen: Vec<SocketAddr>,
    /// The IPv4 address comes first.
    pub advertise: Vec<SocketAddr>,
}

/// The `ORPort` lines that ask for a relay.
pub(super) fn enabled_lines<'a>(settings: &'a Settings, report: &mut Report) -> Vec<&'a Setting> {
    let is_off =
        |line: &&Setting| value::first_word(&String::from_utf8_lossy(&line.value)).0 == "0";
    let (off, on): (Vec<_>, Vec<_>) = settings.lines("ORPort").partition(is_off);
    if let Some(line) = off.first().filter(|_| !on.is_empty()) {
        report.refuse(line, "0 turns the relay off, but another line turns it on; remove one");
    }
    on
}

/// Works out from the `ORPort` `lines` where to listen, and what to advertise.
pub(super) fn addresses(
    lines: &[&Setting],
    settings: &Settings,
    is_public: bool,
    report: &mut Report,
) -> Addresses {
    let errors_before = report.error_count();
    let own = own_addresses(settings, is_public, report);
    let own = |family| own.iter().copied().find(|ip| Family::of(*ip) == family);
    let mut listen = Vec::<SocketAddr>::new();
    let mut advertise = Vec::<SocketAddr>::new();

    for line in lines {
        let Some(port) = report.parse(line, parse) else { continue };
        let families = match port.ip.map(Family::of).or(port.only) {
            Some(family) => vec![family],
            // Nobody would be told of an IPv6 listener, and the machine may have no IPv6.
            None if own(Family::Ipv6).is_none() => vec![Family::Ipv4],
            None => vec![Family::Ipv4, Family::Ipv6],
        };
        for family in families {
            let bound = SocketAddr::new(port.ip.unwrap_or(family.any_address()), port.port);
            if port.listen && listen.iter().any(|other| overlap(*other, bound)) {
                report.refuse(line, "another ORPort line listens on this address; remove one");
            } else if port.listen {
                listen.push(bound);
            }
            if !port.advertise {
                continue;
            }
            if advertise.iter().any(|other| Family::of(other.ip()) == family) {
                let why = "a descriptor holds one address of each family, and this is a second";
                report.warn(line, format!("not advertised: {why}; add NoAdvertise"));
                continue;
            }
            if port.port == 0 {
                // The relay advertises the port of the family's first listener.
                listen.rotate_right(1);
            }
            let ip = own(family).unwrap_or(bound.ip());
            match why_unreachable(ip, is_public) {
                None => advertise.push((ip, port.port).into()),
                Some(why) => report.refuse(
                    line,
                    format!(
                        "{why}, and Tearless does not discover its own address; add an Address \
                         line with the {} address at which others reach this machine",
                        if family == Family::Ipv4 { "IPv4" } else { "IPv6" }
                    ),
                ),
            }
        }
    }
    advertise.sort_by_key(SocketAddr::is_ipv6);

    // After another mistake, these would only repeat it.
    if let Some(first) = lines.first().filter(|_| report.error_count() == errors_before) {
        if listen.is_empty() {
            report.refuse(first, "every line has NoListen; add one that listens");
        } else if !advertise.first().is_some_and(SocketAddr::is_ipv4) {
            report.refuse(first, "a relay must advertise an IPv4 port; add an ORPort that does");
        }
    }
    Addresses { listen, advertise }
}

/// Whether both cannot be bound at once.
fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let wildcard = a.ip().is_unspecified() || b.ip().is_unspecified();
    let same_port = a.port() == b.port() && a.port() != 0;
    same_port && a.is_ipv4() == b.is_ipv4() && (wildcard || a.ip() == b.ip())
}

fn why_unreachable(ip: IpAddr, is_public: bool) -> Option<String> {
    if ip.is_unspecified() || ip.is_multicast() {
        Some("this gives no address to advertise".into())
    } else if is_public && is_internal(ip) {
        Some(format!("the public network cannot reach {ip}"))
    } else {
        None
    }
}

/// The `Address` lines: at most one of each family.
fn own_addresses(settings: &Settings, is_public: bool, report: &mut Report) -> Vec<IpAddr> {
    let mut own: Vec<IpAddr> = Vec::new();
    for line in settings.lines("Address") {
        let ip = report.parse(line, |text| {
            let ip = match value::host_and_port(text) {
                (host, None) => ip_address(host)?,
                _ => return Err("the port belongs on the ORPort line; remove it here".into()),
            };
            if own.iter().any(|other| Family::of(*other) == Family::of(ip)) {
                return Err("another Address line has the same family; remove one".into());
            }
            match why_unreachable(ip, is_public) {
                Some(why) => Err(format!("{why}; write the one at which others reach you")),
                None => Ok(ip),
            }
        });
        own.extend(ip);
    }
    own
}

fn ip_address(host: &str) -> Result<IpAddr, String> {
    if host.eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let wrong = |_| format!("{} is not an IP address, and names are not looked up", quote(host));
    host.parse().map(|ip: IpAddr| ip.to_canonical()).map_err(wrong)
}

/// `[address:]PORT|auto [flags]`
fn parse(text: &str) -> Result<OrPort, String> {
    let (address, flags) = value::first_word(text);
    let (ip, port) = match value::host_and_port(address) {
        (host, Some(port)) => (Some(ip_address(host)?), port),
        (host, None) if host.parse::<IpAddr>().is_ok() => {
            return Err(MISSING_PORT.into());
        }
        (port, None) => (None, port),
    };
    let port = port_or_auto(port)?;
    let mut or_port = OrPort { ip, port, only: None, listen: true, advertise: true };
    for flag in flags.split_ascii_whitespace() {
        match flag.to_ascii_lowercase().as_str() {
            "nolisten" => or_port.listen = false,
            "noadvertise" => or_port.advertise = false,
            "ipv4only" => or_port.restrict(Family::Ipv4, flag)?,
            "ipv6only" => or_port.restrict(Family::Ipv6, flag)?,
            _ => return Err(format!("unknown flag {}; correct or remove it", quote(flag))),
        }
    }
    if !or_port.listen && !or_port.advertise {
        return Err("NoListen with NoAdvertise leaves nothing to do; remove one".into());
    }
    if !or_port.listen && port == 0 {
        return Err("auto with NoListen has no port to advertise; write the port".into());
    }
    Ok(or_port)
}

impl OrPort {
    fn restrict(&mut self, family: Family, flag: &str) -> Result<(), String> {
        if self.ip.map(Family::of).or(self.only).is_some_and(|other| other != family) {
            return Err(format!("{flag} contradicts the rest of the line; remove it"));
        }
        self.only = Some(family);
        Ok(())
    }
}
