//! Using a Debian package without installing it. That needs no privileges and runs none of the
//! package's scripts: installing tor would start a daemon on the public network.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

/// As a program to unpack: Debian's interpreter, with the unpacked modules.
pub const PYTHON: &str = "debian-python3";

/// Unpacks `packages`, and the libraries for them that the machine lacks, under `root`. Each of
/// `programs` can then be run as `root/bin/NAME`, which `works` confirms.
pub fn unpack(
    packages: &[&str],
    programs: &[&str],
    root: &Path,
    works: impl Fn() -> bool,
) -> Result<()> {
    let package = packages.join(", ");
    eprintln!("xtask: unpacking Debian's {package} into {}", root.display());
    let attempt = |apt_options: &[String]| {
        extract(packages, root, apt_options)?;
        programs.iter().try_for_each(|program| write_launcher(program, root))?;
        ensure!(works(), "the {package} that apt offers is too old, or does not run");
        Ok(())
    };
    attempt(&[]).or_else(|_: anyhow::Error| {
        // The machine's package lists may be absent or stale, and may not be ours to refresh.
        attempt(&refresh_private_lists(root, &[])?)
    })
}

/// Downloads `package` and all that it depends on for another architecture, and returns the files.
pub fn download_foreign(package: &str, architecture: &str, scratch: &Path) -> Result<Vec<PathBuf>> {
    let as_on_a_new_machine = [
        format!("-oAPT::Architecture={architecture}"),
        format!("-oAPT::Architectures={architecture}"),
        "-oDir::State::status=/dev/null".into(),
    ];
    let options = refresh_private_lists(scratch, &as_on_a_new_machine)?;
    let apt = || {
        let mut command = Command::new("apt-get");
        command.args(&options).env("LC_ALL", "C").current_dir(scratch);
        command
    };
    let plan = output(apt().args(["install", "--simulate", "--no-install-recommends", package]))?;
    output(apt().arg("download").args(planned(&plan)))?;
    let files = fs::read_dir(scratch)?.flatten().map(|entry| entry.path());
    Ok(files.filter(|file| file.extension().is_some_and(|it| it == "deb")).collect())
}

/// Fetches package lists into `root`, and returns the options with which apt uses them.
fn refresh_private_lists(root: &Path, options: &[String]) -> Result<Vec<String>> {
    let lists = root.join("apt/lists");
    let cache = root.join("apt/cache");
    fs::create_dir_all(lists.join("partial"))?;
    fs::create_dir_all(cache.join("archives/partial"))?;
    let mut private = vec![
        format!("-oDir::State::Lists={}", lists.display()),
        format!("-oDir::Cache={}", cache.display()),
    ];
    private.extend_from_slice(options);
    // One unreachable source fails the update, though the others may be all that is needed.
    if let Err(error) = output(Command::new("apt-get").args(&private).arg("update")) {
        eprintln!("xtask: {error:#}");
    }
    Ok(private)
}

fn extract(packages: &[&str], root: &Path, apt_options: &[String]) -> Result<()> {
    let downloads = root.join("downloads");
    if downloads.exists() {
        fs::remove_dir_all(&downloads)?;
    }
    fs::create_dir_all(&downloads)?;
    let apt = || {
        let mut command = Command::new("apt-get");
        command.args(apt_options).env("LC_ALL", "C").current_dir(&downloads);
        command
    };
    let plan =
        output(apt().args(["install", "--simulate", "--no-install-recommends"]).args(packages))?;
    output(apt().arg("download").args(packages).args(missing_libraries(&plan)))?;
    for archive in fs::read_dir(&downloads)? {
        output(Command::new("dpkg").arg("-x").arg(archive?.path()).arg(root.join("files")))?;
    }
    Ok(fs::remove_dir_all(&downloads)?)
}

/// The packages in a simulated installation.
fn planned(plan: &str) -> impl Iterator<Item = &str> {
    plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
}

/// The libraries in a simulated installation, Python's and Go's parts among them, but no tor. The
/// C library must match the machine's loader, so it is never replaced.
fn missing_libraries(plan: &str) -> impl Iterator<Item = &str> {
    planned(plan)
        .filter(|name| ["lib", "zlib", "python3", "golang"].iter().any(|it| name.starts_with(it)))
        .filter(|name| !name.starts_with("libjs"))
        .filter(|name| !name.starts_with("libc6") && !name.starts_with("libc-"))
}

/// A script sets the search paths, so that they apply to this program alone. Python's modules are
/// built for Debian's interpreter, which need not be the first on the `PATH`. Ctrl-C must work
/// even if the tests run in the background.
fn write_launcher(program: &str, root: &Path) -> Result<()> {
    let places = ["usr/bin", "usr/sbin"].map(|directory| Path::new(directory).join(program));
    let place = places.iter().find(|place| root.join("files").join(place).exists());
    let start = match place {
        _ if program == PYTHON => r#""$python""#.to_owned(),
        None => bail!("the packages hold no {program}"),
        Some(place) => {
            let file = root.join("files").join(place);
            let path = place.display();
            let contents = fs::read(&file)?;
            if contents.starts_with(b"#!/bin/sh") {
                // torsocks looks for its library under the prefix that it was built for.
                let prefix = "\nprefix=$(cd \"${0%/*}/..\" && pwd)\n";
                fs::write(
                    &file,
                    String::from_utf8(contents.clone())?.replace("\nprefix=/usr\n", prefix),
                )?;
            }
            let is_python = contents.starts_with(b"#!/usr/bin/python3");
            format!(r#"{}"$files/{path}""#, if is_python { r#""$python" "# } else { "" })
        }
    };
    let script = format!(
        r#"#!/bin/sh
files="${{0%/*}}/../files"
for directory in "$files"/lib/*-linux-* "$files"/usr/lib/*-linux-*; do
    [ -d "$directory" ] && export LD_LIBRARY_PATH="$directory${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
    [ -d "$directory/ossl-modules" ] && export OPENSSL_MODULES="$directory/ossl-modules"
done
export PYTHONPATH="$files/usr/lib/python3/dist-packages:/usr/lib/python3/dist-packages"
python="$files/usr/bin/python3"
[ -x "$python" ] || python=/usr/bin/python3
exec env --default-signal=INT {start} "$@"
"#
    );
    let launcher = root.join("bin").join(program);
    fs::create_dir_all(root.join("bin"))?;
    fs::write(&launcher, script)?;
    Ok(fs::set_permissions(&launcher, Permissions::from_mode(0o755))?)
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed:\n{}", complaint.trim_end());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_libraries_other_than_libc_are_taken_from_a_plan() {
        let plan = "Reading package lists...\n\
                    Inst libc6 [2.36-8] (2.36-9 Debian:12/stable [amd64])\n\
                    Inst libevent-2.1-7 (2.1.12-stable-8 Debian:12/stable [amd64])\n\
                    Inst python3-stem (1.8.1-2.1 Debian:12/stable [all])\n\
                    Inst tor (0.4.9.11-0+deb12u1 Debian:12/stable [amd64])\n\
                    Inst runit-helper (2.15.2 Debian:12/stable [all])\n\
                    Conf libevent-2.1-7 (2.1.12-stable-8 Debian:12/stable [amd64])\n";
        assert_eq!(missing_libraries(plan).collect::<Vec<_>>(), ["libevent-2.1-7", "python3-stem"]);
    }
}
