//! The local server that `tearless serve` publishes.

use std::fmt;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tearless_onion::service::Backend;

/// A backend, in each of the forms in which it is needed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Target {
    /// As a user reads it.
    shown: String,
    /// As `HiddenServicePort` takes it.
    pub(super) in_torrc: String,
    /// The name of the directory that has its key, so that it gets the same address each time. Only
    /// that of a port on 127.0.0.1 has no colon, and so none is the name of a network's directory.
    pub(super) directory_name: String,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = text.strip_prefix("unix:").or(text.starts_with(['/', '.']).then_some(text));
        let in_torrc = match path {
            Some(path) => {
                let path = std::path::absolute(path).map_err(|error| error.to_string())?;
                format!("unix:\"{}\"", path.as_os_str().as_bytes().escape_ascii())
            }
            None => {
                let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
                let is_bare_ipv6 = host.contains(':') && !host.ends_with(']');
                if port.parse::<u16>().is_err() || is_bare_ipv6 || text.contains('/') {
                    return Err("give PORT, HOST:PORT, [IPV6]:PORT or unix:PATH".into());
                }
                text.to_ascii_lowercase()
            }
        };
        let backend = tearless_torrc::parse_backend(&in_torrc)?;
        let shown = backend.to_string().replace(char::is_control, "?");
        let directory_name = match backend {
            Backend::Tcp(address) if address.ip() == Ipv4Addr::LOCALHOST => {
                address.port().to_string()
            }
            Backend::Host(name, _) if name.trim_end_matches('.').ends_with(".onion") => {
                return Err("a backend is not reached through Tor, so it cannot be an onion".into());
            }
            Backend::Unix(path) => {
                let escaped = path.as_os_str().as_bytes().escape_ascii().to_string();
                format!("unix:{}", escaped.replace('%', "%25").replace('/', "%2F"))
            }
            _ => shown.clone(),
        };
        Ok(Self { shown, in_torrc, directory_name })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_backend_has_a_directory_of_its_own_and_a_port_keeps_the_one_that_it_had() {
        for (text, shown, directory) in [
            ("8080", "127.0.0.1:8080", "8080"),
            ("127.0.0.1:8080", "127.0.0.1:8080", "8080"),
            ("10.0.0.5:8080", "10.0.0.5:8080", "10.0.0.5:8080"),
            ("[0::1]:80", "[::1]:80", "[::1]:80"),
            ("Web:80", "web:80", "web:80"),
            ("unix:/run/a \"b\".sock", "unix:/run/a \"b\".sock", "unix:%2Frun%2Fa \\\"b\\\".sock"),
            ("/run/%2F", "unix:/run/%2F", "unix:%2Frun%2F%252F"),
        ] {
            let target: Target = text.parse().unwrap();
            assert_eq!((&*target.shown, &*target.directory_name), (shown, directory));
        }
        let long = format!("/{}", "a".repeat(200));
        for text in [
            "",
            "0",
            "65536",
            "web",
            ":80",
            "::1",
            "a b:80",
            "http://web:80",
            "unix:",
            "a.onion:80",
            &long,
        ] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
