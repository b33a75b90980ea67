//! The programs that the tests need: the machine's own if they will do, or else Debian's.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{debian, workspace_root};

const CONTROLLER_PACKAGES: [&str; 7] = [
    "python3-stem",
    "python3-txtorcon",
    "nyx",
    "onionshare-cli",
    "onionbalance",
    "torsocks",
    "prometheus",
];
/// Each with arguments that show that it runs, and start nothing.
const CONTROLLERS: [(&str, &[&str]); 6] = [
    (debian::PYTHON, &["-c", "import stem, txtorcon"]),
    ("nyx", &["--version"]),
    ("onionshare-cli", &["--help"]),
    ("onionbalance", &["--version"]),
    ("torsocks", &["true"]),
    ("promtool", &["--version"]),
];

/// The lab looks here too.
fn unpacked() -> PathBuf {
    workspace_root().join("target/stock-tor")
}

fn search_path() -> Vec<PathBuf> {
    let mut path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    path.push(unpacked().join("bin"));
    path
}

fn version_banner(program: &Path) -> Option<String> {
    let output = Command::new(program).arg("--version").output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

fn is_suitable_tor(tor: &Path) -> bool {
    let version = || -> Option<Vec<u32>> {
        // Installed in tor's place, Tearless answers as tor does.
        let banner = version_banner(tor).filter(|banner| !banner.contains("Tearless"))?;
        banner.strip_prefix("Tor version ")?.split('.').take(3).map(|n| n.parse().ok()).collect()
    };
    tor.with_file_name("tor-gencert").is_file() && version() >= Some(vec![0, 4, 9])
}

/// The path of a tor of version 0.4.9 or later, with `tor-gencert` beside it.
pub fn tor() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("TEARLESS_TOR") {
        let chosen = std::path::absolute(chosen)?;
        ensure!(
            is_suitable_tor(&chosen),
            "TEARLESS_TOR must name tor 0.4.9 or later, with tor-gencert beside it, and {} is not",
            chosen.display()
        );
        return Ok(chosen);
    }
    let mut candidates = search_path().into_iter().map(|directory| directory.join("tor"));
    if let Some(found) = candidates.find(|tor| is_suitable_tor(tor)) {
        return Ok(found);
    }
    let tor = unpacked().join("bin/tor");
    debian::unpack(&["tor"], &["tor", "tor-gencert"], &unpacked(), || is_suitable_tor(&tor))
        .context("cannot get tor 0.4.9 from apt; install it and set TEARLESS_TOR to its path")?;
    Ok(tor)
}

pub fn has_controllers() -> bool {
    let list = fs::read_to_string(workspace_root().join("target/controllers/unpacked"));
    list.is_ok_and(|list| list == CONTROLLER_PACKAGES.join(" "))
}

/// Unpacks the tools that people use with tor. They are always Debian's, and the tests find them by
/// their place.
pub fn controllers() -> Result<()> {
    if has_controllers() {
        return Ok(());
    }
    let root = workspace_root().join("target/controllers");
    let runs = |(program, arguments): &(&str, &[&str])| {
        let output = Command::new(root.join("bin").join(program))
            .args(*arguments)
            .env("HOME", &root)
            .output();
        output.is_ok_and(|output| output.status.success())
    };
    let programs = CONTROLLERS.map(|(program, _)| program);
    debian::unpack(&CONTROLLER_PACKAGES, &programs, &root, || CONTROLLERS.iter().all(runs))
        .context("cannot get the controllers from apt")?;
    Ok(fs::write(root.join("unpacked"), CONTROLLER_PACKAGES.join(" "))?)
}

/// Unpacks curl, if the machine has none.
pub fn curl() -> Result<()> {
    let found = || search_path().iter().any(|dir| version_banner(&dir.join("curl")).is_some());
    if !found() {
        debian::unpack(&["curl"], &["curl"], &unpacked(), found)
            .context("cannot get curl from apt; install it")?;
    }
    Ok(())
}

/// A value for `PATH` on which tor and curl are found, once they have been fetched.
pub fn path() -> Result<OsString> {
    Ok(env::join_paths(search_path())?)
}
