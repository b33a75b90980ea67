//! `cargo xtask systemd`: runs the Debian package under a real systemd, in a container.
//!
//! The container has only loopback, so nothing in it can reach the public Tor network.
//! `systemd/check.sh` holds the steps, and runs inside.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

const USAGE: &str = "usage: cargo xtask systemd PACKAGE [OLDER_PACKAGE]";
const PACKAGES: &str = "systemd,dbus,adduser,procps,sudo,curl,iproute2,busybox,tor";
const CHECK: &str = include_str!("systemd/check.sh");
/// What the script prints last. A container that is shut down early exits with 0 too.
const PASSED: &str = "All steps passed.";
const UNIT: &str = "\
[Unit]
Requires=multi-user.target
After=multi-user.target
SuccessAction=exit
FailureAction=exit

[Service]
Type=oneshot
TimeoutStartSec=30min
ExecStart=/bin/bash -o pipefail -c 'bash /check/check.sh 2>&1 | tee /check/output'
StandardOutput=tty
TTYPath=/dev/console
";
/// The container's own filter of system calls is older than Landlock.
const LANDLOCK: &str = "landlock_create_ruleset landlock_add_rule landlock_restrict_self";

/// Installs this machine's release of Debian in a directory, unless that has been done, and returns it.
pub fn debian_root() -> Result<PathBuf> {
    let root = directory()?.join("debian");
    if root.exists() {
        return Ok(root);
    }
    let unfinished = root.with_extension("unfinished");
    remove(&unfinished)?;
    fs::create_dir_all(&unfinished)?;
    let system = fs::read_to_string("/etc/os-release")?;
    let release = system.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    // mmdebstrap lets no package start a service. The masks hold tor back at the container's boot.
    let mut bootstrap = Command::new("mmdebstrap");
    bootstrap.args(["--mode=root", "--variant=apt", "--include", PACKAGES]);
    run_tool(bootstrap.arg(release.context("this is not Debian")?).arg(&unfinished))?;
    for unit in ["tor.service", "tor@default.service"] {
        symlink("/dev/null", unfinished.join("etc/systemd/system").join(unit))?;
    }
    fs::rename(&unfinished, &root)?;
    Ok(root)
}

pub fn run(arguments: &[String]) -> Result<()> {
    let (package, older) = match arguments {
        [package] => (package, package),
        [package, older] => (package, older),
        _ => bail!(USAGE),
    };
    ensure!(rustix::process::geteuid().is_root(), "a container needs root");
    let machine = directory()?.join("machine");
    remove(&machine)?;
    run_tool(Command::new("cp").arg("-a").arg(debian_root()?).arg(&machine))?;
    let check = machine.join("check");
    fs::create_dir(&check)?;
    for (source, name) in [(package, "new.deb"), (older, "older.deb")] {
        fs::copy(source, check.join(name)).with_context(|| format!("cannot read {source}"))?;
    }
    fs::write(check.join("check.sh"), CHECK)?;
    fs::write(machine.join("etc/systemd/system/check.service"), UNIT)?;

    let mut container = Command::new("systemd-nspawn");
    container.args(["--quiet", "--boot", "--private-network", "--register=no", "--keep-unit"]);
    container.args(["--link-journal=no", "--console=read-only", "--system-call-filter", LANDLOCK]);
    container.arg("--directory").arg(&machine);
    // A login prompt would take the console from the script.
    container.args(["systemd.unit=check.service", "systemd.mask=console-getty.service"]);
    let ran = run_tool(container.arg("systemd.show_status=0"));
    let output = fs::read_to_string(check.join("output")).unwrap_or_default();
    if output.is_empty() {
        ran.context("the container did not start")?;
    }
    let has_passed = output.trim_end().ends_with(PASSED);
    ensure!(has_passed, "a step failed; the container's files are in {}", machine.display());
    remove(&machine)
}

fn directory() -> Result<PathBuf> {
    let target = crate::own_path()?.ancestors().nth(2);
    Ok(target.context("cannot find the target directory")?.join("systemd"))
}

fn remove(directory: &Path) -> Result<()> {
    if !directory.exists() {
        return Ok(());
    }
    // An interrupted bootstrap may have left the machine's own /dev mounted there.
    run_tool(Command::new("rm").args(["-rf", "--one-file-system"]).arg(directory))
}

fn run_tool(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let missing = || format!("cannot run {name}; install mmdebstrap and systemd-container");
    let status = command.status().with_context(missing)?;
    ensure!(status.success(), "{name} failed ({status})");
    Ok(())
}
