//! Where a listener listens, in the syntax that `SocksPort` and `ControlPort` share.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use super::value;
use crate::quote;

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(Clone, Debug, PartialEq)]
pub enum Listen {
    /// Port 0 is `auto`: the system picks one.
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// Who may use a Unix socket besides its owner.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Access {
    pub group_writable: bool,
    pub world_writable: bool,
    pub relax_dir_mode_check: bool,
}

impl Listen {
    /// Reads the address that `text` starts with, and returns the flags after it too. `None` is 0.
    pub fn parse(text: &str) -> Result<Option<(Self, &str)>, String> {
        let (address, flags) = value::first_word(text);
        Ok(Some(match text.strip_prefix("unix:") {
            _ if address == "0" || address == "unix:0" => return Ok(None),
            Some(path) => {
                value::socket_path(path).map(|(path, flags)| (Self::Unix(path), flags))?
            }
            None => (Self::Tcp(tcp_address(address)?), flags),
        }))
    }

    pub fn is_auto(&self) -> bool {
        matches!(self, Self::Tcp(address) if address.port() == 0)
    }

    /// Its IP address, if other machines may reach that.
    pub fn exposed_ip(&self) -> Option<IpAddr> {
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
    pub fn set(&mut self, flag: &str) -> Result<(), String> {
        let lower = flag.to_ascii_lowercase();
        let (name, on) = lower.strip_prefix("no").map_or((&*lower, true), |name| (name, false));
        match name {
            "groupwritable" => self.group_writable = on,
            "worldwritable" => self.world_writable = on,
            "relaxdirmodecheck" => self.relax_dir_mode_check = on,
            // tor only warns, but a misspelt isolation flag would link what should be apart.
            _ => return Err(format!("unknown flag {}; correct or remove it", quote(flag))),
        }
        Ok(())
    }

    pub fn check(self, listen: &Listen) -> Result<(), &'static str> {
        if self != Self::default() && matches!(listen, Listen::Tcp(_)) {
            return Err("GroupWritable, WorldWritable and RelaxDirModeCheck need a unix: address");
        }
        Ok(())
    }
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
