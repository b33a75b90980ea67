//! `Socks4Proxy`, `Socks5Proxy`, `HTTPSProxy` and `TCPProxy`, with their logins.
//!
//! No message here repeats a login.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use tearless_onion::config::reach::{Login, MAX_SOCKS_FIELD_BYTES, Proxy, ProxyProtocol, Secret};

use crate::report::{Report, quote};
use crate::settings::Settings;
use crate::value;

pub(super) const OPTIONS: [&str; 4] = ["Socks4Proxy", "Socks5Proxy", "HTTPSProxy", "TCPProxy"];
const SOCKS_PORT: u16 = 1080;
const HTTPS_PORT: u16 = 443;
/// This is tor's limit.
const MAX_AUTHENTICATOR_BYTES: usize = 511;
const HOSTS_FILE: &str = "/etc/hosts";
/// Lists that block advertisers make the file this large.
const MAX_HOSTS_BYTES: usize = 32 << 20;

pub(super) fn read(settings: &Settings, report: &mut Report) -> Option<Proxy> {
    let login = socks5_login(settings, report);
    let authenticator =
        secret("HTTPSProxyAuthenticator", MAX_AUTHENTICATOR_BYTES, settings, report);
    let mut lines = OPTIONS.into_iter().filter_map(|name| settings.last(name));
    let line = lines.next()?;
    for second in lines {
        report.refuse(second, format!("{} is set too, and there can be one proxy", line.name()));
    }
    report.parse(line, |text| {
        let (protocol, address) = match line.name() {
            "Socks4Proxy" => (ProxyProtocol::Socks4, address(text, Some(SOCKS_PORT))?),
            "Socks5Proxy" => (ProxyProtocol::Socks5(login), address(text, Some(SOCKS_PORT))?),
            "HTTPSProxy" => {
                (ProxyProtocol::Connect(authenticator), address(text, Some(HTTPS_PORT))?)
            }
            _ => match value::first_word(text) {
                (word, place) if word.eq_ignore_ascii_case("haproxy") && !place.is_empty() => {
                    (ProxyProtocol::Haproxy, address(place, None)?)
                }
                _ => return Err("write haproxy, and then the proxy's address and port".into()),
            },
        };
        Ok(Proxy { address, protocol })
    })
}

fn socks5_login(settings: &Settings, report: &mut Report) -> Option<Login> {
    const USERNAME: &str = "Socks5ProxyUsername";
    const PASSWORD: &str = "Socks5ProxyPassword";
    if let (Some(line), None) | (None, Some(line)) =
        (settings.last(USERNAME), settings.last(PASSWORD))
    {
        report.refuse(line, format!("set both {USERNAME} and {PASSWORD}, or neither"));
    }
    let username = secret(USERNAME, MAX_SOCKS_FIELD_BYTES, settings, report);
    let password = secret(PASSWORD, MAX_SOCKS_FIELD_BYTES, settings, report);
    Some(Login { username: username?, password: password? })
}

fn secret(name: &str, limit: usize, settings: &Settings, report: &mut Report) -> Option<Secret> {
    let line = settings.last(name)?;
    if line.value.len() > limit {
        report.refuse(line, format!("the value is over {limit} bytes; shorten it"));
    } else if line.value.iter().any(u8::is_ascii_control) {
        report.refuse(line, "the value has a control character; remove that");
    }
    Some(Secret::new(&line.value[..]))
}

/// Reads `HOST[:PORT]`. tor asks a resolver for a name, outside the proxy, which shows the local
/// network where we are going, and lets it send us elsewhere. So only this machine's file is asked.
pub(super) fn address(text: &str, default_port: Option<u16>) -> Result<SocketAddr, String> {
    if text.contains(['@', '/']) {
        return Err("write only the host and the port; a login has options of its own".into());
    }
    let (host, port) = value::host_and_port(text);
    let port = match port {
        Some(port) => value::port(port)?,
        None => default_port.ok_or_else(|| format!("{} has no port; add one", quote(text)))?,
    };
    let from_file = || {
        let hosts = tearless_host::file::read(Path::new(HOSTS_FILE), MAX_HOSTS_BYTES).ok()?;
        look_up(host, &String::from_utf8_lossy(&hosts))
    };
    let loopback = host.eq_ignore_ascii_case("localhost").then_some(Ipv4Addr::LOCALHOST.into());
    let ip: Option<IpAddr> = host.parse().ok().or(loopback).or_else(from_file);
    ip.map(|ip| SocketAddr::new(ip, port)).ok_or_else(|| {
        format!(
            "{} is not an IP address or a name in {HOSTS_FILE}, and asking a resolver would bypass \
             the proxy; write its IP address",
            quote(host)
        )
    })
}

/// The address of `name` in a file of hosts(5). As in tor, an IPv4 address is preferred.
pub(super) fn look_up(name: &str, hosts: &str) -> Option<IpAddr> {
    let address_in = |line: &str| {
        let mut words = line.split('#').next()?.split_ascii_whitespace();
        let address: IpAddr = words.next()?.parse().ok()?;
        words.any(|word| word.eq_ignore_ascii_case(name)).then_some(address)
    };
    hosts.lines().filter_map(address_in).min_by_key(IpAddr::is_ipv6)
}
