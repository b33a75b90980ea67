//! Finding an unmodified tor.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

/// The first release with Counter Galois Onion.
const OLDEST_VERSION: [u32; 3] = [0, 4, 9];
const UNPACKED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/stock-tor/bin/tor");

/// A tor executable of version 0.4.9 or later, with `tor-gencert` beside it.
#[derive(Clone, Debug)]
pub struct StockTor {
    tor: PathBuf,
}

impl StockTor {
    /// Takes `$TEARLESS_TOR` if that is set. Otherwise takes the first suitable tor on `$PATH`,
    /// or else the one that `cargo xtask stock-tor` unpacks.
    pub fn find() -> Result<Self> {
        if let Some(chosen) = env::var_os("TEARLESS_TOR") {
            return Self::at(Path::new(&chosen)).context("TEARLESS_TOR names no usable tor");
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path).map(|directory| directory.join("tor"));
        let mut passed_over = String::new();
        for candidate in on_path.chain([UNPACKED.into()]).filter(|file| file.is_file()) {
            match Self::at(&candidate) {
                Ok(found) => return Ok(found),
                Err(error) => passed_over += &format!("\n  passed over: {error:#}"),
            }
        }
        bail!(
            "cannot find tor 0.4.9 or later. Install it, set TEARLESS_TOR to its path, or run \
             `cargo xtask stock-tor` in the source tree{passed_over}"
        )
    }

    fn at(tor: &Path) -> Result<Self> {
        let found = Self { tor: std::path::absolute(tor)? };
        let name = tor.display();
        let output = Command::new(&found.tor).arg("--version").output();
        let output = output.with_context(|| format!("cannot run {name}"))?;
        let banner = String::from_utf8_lossy(&output.stdout);
        // Installed in tor's place, we answer as tor does.
        ensure!(!banner.contains("Tearless"), "{name} is Tearless, not tor");
        let version = parse_version(&banner)
            .with_context(|| format!("{name} does not report a version as tor does"))?;
        ensure!(version >= OLDEST_VERSION, "{name} is older than 0.4.9");
        ensure!(found.gencert().is_file(), "there is no tor-gencert beside {name}");
        Ok(found)
    }

    /// The executable.
    pub fn tor(&self) -> &Path {
        &self.tor
    }

    pub(crate) fn gencert(&self) -> PathBuf {
        self.tor.with_file_name("tor-gencert")
    }
}

fn parse_version(banner: &str) -> Option<[u32; 3]> {
    let mut parts = banner.strip_prefix("Tor version ")?.split('.').map(|part| part.parse().ok());
    Some([parts.next()??, parts.next()??, parts.next()??])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        assert!(parse_version("Tor version 0.4.10.1-alpha.\n").unwrap() > OLDEST_VERSION);
        assert!(parse_version("Tor version 0.4.8.16.\n").unwrap() < OLDEST_VERSION);
        assert_eq!(parse_version("bash 5.2.15"), None);
    }
}
