//! The programs that the tests need: the machine's own if they will do, or else Debian's.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{debian, workspace_root};

const CONTROLLER_PACKAGES: [&str; 11] = [
    "python3-stem",
    "python3-txtorcon",
    "nyx",
    "onionshare-cli",
    "onionbalance",
    "torsocks",
    "prometheus",
    "vanguards",
    "obfs4proxy",
    "nftables",
    "tor-geoipdb",
];
/// Each with arguments that show that it runs, and start nothing.
const CONTROLLERS: [(&str, &[&str]); 10] = [
    (debian::PYTHON, &["-c", "import stem, txtorcon"]),
    ("nyx", &["--version"]),
    ("onionshare-cli", &["--help"]),
    ("onionbalance", &["--version"]),
    ("torsocks", &["true"]),
    ("prometheus", &["--version"]),
    ("promtool", &["--version"]),
    ("vanguards", &["--help"]),
    ("obfs4proxy", &["-version"]),
    ("nft", &["--version"]),
];
/// A program of ours around LND's `tor` module, whose `go.sum` pins what it downloads.
const LIGHTNING_NODE: &str = "crates/tearless/tests/interop/applications/lnd";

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

/// What is unpacked, so that a change to either list unpacks it all again.
fn controller_list() -> String {
    [&CONTROLLER_PACKAGES[..], &CONTROLLERS.map(|(program, _)| program)].concat().join(" ")
}

fn has_controllers() -> bool {
    let list = fs::read_to_string(workspace_root().join("target/controllers/unpacked"));
    list.is_ok_and(|list| list == controller_list())
}

/// Gets the programs that people use with tor. The tests find them by their place.
pub fn controllers() -> Result<()> {
    if !has_controllers() {
        unpack_controllers()?;
    }
    build_lightning_node()
}

/// They are always Debian's, whatever the machine has.
fn unpack_controllers() -> Result<()> {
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
    Ok(fs::write(root.join("unpacked"), controller_list())?)
}

/// Go's own cache makes this quick when nothing has changed.
fn build_lightning_node() -> Result<()> {
    let mut build = Command::new(go()?);
    build.args(["build", "-buildvcs=false", "-o"]);
    build.arg(workspace_root().join("target/controllers/bin/lnd-tor"));
    build.current_dir(workspace_root().join(LIGHTNING_NODE)).env("CGO_ENABLED", "0");
    let status = build.status().context("cannot run go")?;
    ensure!(
        status.success(),
        "cannot build {LIGHTNING_NODE} ({status}); it needs Go 1.19 or later"
    );
    Ok(())
}

/// The machine's Go, or else Debian's.
fn go() -> Result<PathBuf> {
    let runs = |go: &Path| {
        Command::new(go).arg("version").output().is_ok_and(|output| output.status.success())
    };
    let root = workspace_root().join("target/go");
    let debians = root.join("bin/go");
    if let Some(found) = [Path::new("go"), &debians].into_iter().find(|go| runs(go)) {
        return Ok(found.to_owned());
    }
    debian::unpack(&["golang-go"], &["go"], &root, || runs(&debians))
        .context("cannot get Go from apt; install it")?;
    Ok(debians)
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

/// The path of a Valkey or Redis server: the machine's, or else Debian's. The lab looks in the same
/// places.
pub fn store() -> Result<PathBuf> {
    let root = workspace_root().join("target/store");
    let debians = root.join("bin/redis-server");
    let runs = |server: &PathBuf| version_banner(server).is_some();
    let names = ["valkey-server", "redis-server"];
    let on_path = search_path().into_iter().flat_map(|it| names.map(|name| it.join(name)));
    if let Some(found) = on_path.chain([debians.clone()]).find(runs) {
        return Ok(found);
    }
    // The server is a link to a program among the tools.
    debian::unpack(&["redis-server", "redis-tools"], &["redis-server"], &root, || runs(&debians))
        .context("cannot get redis-server from apt; install it or valkey-server")?;
    Ok(debians)
}

/// A value for `PATH` on which tor and curl are found, once they have been fetched.
pub fn path() -> Result<OsString> {
    Ok(env::join_paths(search_path())?)
}
