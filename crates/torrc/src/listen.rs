//! Where a listener listens, in the syntax that tor's manual page gives for `SocksPort`,
//! `ControlPort` and `MetricsPort`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use crate::report::quote;
use crate::value;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub(crate) const MISSING_PORT: &str =
    "the port is missing; write ADDRESS:PORT, or [ADDRESS]:PORT for IPv6";

/// The address of a listener.
#[derive(Clone, Debug, PartialEq)]
pub enum Listen {
    /// A TCP port, or the UDP port of a `DNSPort`. Port 0 is `auto`, which lets the system pick one.
    Tcp(SocketAddr),
    /// A Unix socket.
    Unix(PathBuf),
}

/// Who may use a Unix socket besides its owner.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Access {
    /// The socket's group may.
    pub group_writable: bool,
    /// Every local user may.
    pub world_writable: bool,
    /// The socket's directory may be open to others.
    pub relax_dir_mode_check: bool,
}

impl Listen {
    /// Reads the address that `text` starts with, and returns the flags after it too. The address 0,
    /// which turns the listener off, gives `None`.
    pub(crate) fn parse(text: &str) -> Result<Option<(Self, &str)>, String> {
        let (address, flags) = value::first_word(text);
        if address == "0" || address == "unix:0" {
            return Ok(None);
        }
        if let Some(rest) = text.strip_prefix("unix:") {
            let (path, flags) = value::socket_path(rest)?;
            return Ok(Some((Self::Unix(path), flags)));
        }
        Ok(Some((Self::Tcp(tcp_address(address)?), flags)))
    }

    /// Whether the system picks the port.
    pub fn is_auto(&self) -> bool {
        matches!(self, Self::Tcp(address) if address.port() == 0)
    }

    /// Whether both cannot be opened at once.
    pub(crate) fn collides_with(&self, other: &Self) -> bool {
        self == other && !self.is_auto()
    }

    /// Its IP address, if other machines may reach that.
    pub(crate) fn exposed_ip(&self) -> Option<IpAddr> {
        let Self::Tcp(address) = self else { return None };
        Some(address.ip()).filter(|ip| !ip.to_canonical().is_loopback())
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

impl Access {
    /// Sets one flag, or clears it if it starts with `No`.
    pub(crate) fn set(&mut self, flag: &str) -> Result<(), String> {
        let lower = flag.to_ascii_lowercase();
        let (name, on) = split_negation(&lower);
        match name {
            "groupwritable" => self.group_writable = on,
            "worldwritable" => self.world_writable = on,
            "relaxdirmodecheck" => self.relax_dir_mode_check = on,
            // tor only warns, but a misspelt isolation flag would link what should be apart.
            _ => return Err(format!("unknown flag {}; correct or remove it", quote(flag))),
        }
        Ok(())
    }

    pub(crate) fn check(self, listen: &Listen) -> Result<(), &'static str> {
        if self != Self::default() && matches!(listen, Listen::Tcp(_)) {
            return Err("GroupWritable, WorldWritable and RelaxDirModeCheck need a unix: address");
        }
        Ok(())
    }
}

/// Splits a flag in lower case into its name, and whether it lacks the `no` that turns it off.
pub(crate) fn split_negation(flag: &str) -> (&str, bool) {
    flag.strip_prefix("no").map_or((flag, true), |name| (name, false))
}

/// Reads `PORT` or `auto`, which gives 0.
pub(crate) fn port_or_auto(text: &str) -> Result<u16, String> {
    if text.eq_ignore_ascii_case("auto") { Ok(0) } else { value::port(text) }
}

/// Reads `[unix:]PATH [FLAGS]`, where a site grants passes.
///
/// It cannot be a TCP port, which every local user and any web page could reach.
pub(crate) fn granting_socket(text: &str) -> Result<(PathBuf, Access), String> {
    let (word, _) = value::first_word(text);
    let port = word.rsplit(':').next().unwrap_or(word);
    if !word.starts_with("unix:") && (port == "auto" || port.parse::<u16>().is_ok()) {
        return Err("this is the path of a Unix socket, not a port".into());
    }
    let (path, flags) = value::socket_path(text.strip_prefix("unix:").unwrap_or(text))?;
    let mut access = Access::default();
    flags.split_ascii_whitespace().try_for_each(|flag| access.set(flag))?;
    Ok((path, access))
}

fn tcp_address(text: &str) -> Result<SocketAddr, String> {
    let (ip, port) = match value::host_and_port(text) {
        (host, Some(port)) if host.eq_ignore_ascii_case("localhost") => (LOOPBACK, port),
        (host, Some(port)) => {
            (host.parse().map_err(|_| format!("{} is not an IP address", quote(host)))?, port)
        }
        (host, None) if host.parse::<IpAddr>().is_ok() => {
            return Err(MISSING_PORT.into());
        }
        (port, None) => (LOOPBACK, port),
    };
    Ok((ip, port_or_auto(port)?).into())
}
