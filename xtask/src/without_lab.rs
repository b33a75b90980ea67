//! `cargo xtask without-lab`: checks that the program without its `lab` feature, and the library as
//! it comes, hold no flood code, plotting, test clock, or way round the guards or admission.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cargo;

const WITH_LAB: &[&str] = &["--package=tearless"];
const WITHOUT_LAB: &[&str] =
    &["--package=tearless", "--no-default-features", "--features=vendored-openssl"];
const LIBRARY: &[&str] = &["--package=tearless-onion"];

/// The crates and the features that only the lab may bring in.
const LAB_ONLY: [&str; 4] = ["tearless-lab", "plotters", "test-util", "back-doors"];

/// What the `back-doors` features give: each crate, and an expression that names an item of it.
const BACK_DOORS: [(&str, &str); 7] = [
    ("tearless_circuits", "Network::circuit_through"),
    ("tearless_circuits", "Network::links"),
    ("tearless_proto", "onion::IntroduceSealer::seal"),
    ("tearless_relay", "Relay::introductions"),
    ("tearless_relay", "Relay::dos_mitigation"),
    ("tearless_service", "BareAdmission::new"),
    ("tearless_service", "Inbox::<()>::default"),
];

pub fn check() -> Result<()> {
    let in_lab = lab_only_parts(&tree(WITH_LAB)?);
    ensure!(in_lab.len() == LAB_ONLY.len(), "the lab has only {in_lab:?}; update LAB_ONLY");
    for build in [WITHOUT_LAB, LIBRARY] {
        let found = lab_only_parts(&tree(build)?);
        ensure!(found.is_empty(), "`cargo build {}` includes {found:?}", build.join(" "));
    }

    // A feature that is off proves nothing unless the items are really behind it.
    let libraries = check_without_lab()?;
    let complaint = try_to_name(&libraries, "tearless_circuits", "Network::new")?;
    ensure!(complaint.is_empty(), "rustc cannot use the checked crates:\n{complaint}");
    for (name, item) in BACK_DOORS {
        let complaint = try_to_name(&libraries, name, item)?;
        // These are rustc's codes for a path that leads nowhere, and for a method that is not there.
        let is_absent = complaint.contains("E0433") || complaint.contains("E0599");
        ensure!(is_absent, "{name}::{item} is there without the lab\n{complaint}");
    }
    Ok(())
}

/// A line for each crate of `build`, with its features and then its name.
fn tree(build: &[&str]) -> Result<String> {
    let flags = ["tree", "--locked", "--edges=normal", "--prefix=none", "--format={f} {p}"];
    stdout_of(cargo(None).args(flags).args(build))
}

fn lab_only_parts(tree: &str) -> BTreeSet<&'static str> {
    let words: BTreeSet<_> = tree.split([' ', ',', '\n']).collect();
    LAB_ONLY.into_iter().filter(|part| words.contains(part)).collect()
}

/// Lints the program without the lab, and returns the metadata file of each of its libraries.
fn check_without_lab() -> Result<Vec<PathBuf>> {
    let flags = ["clippy", "--locked", "--message-format=json-render-diagnostics"];
    let messages = stdout_of(cargo(None).args(flags).args(WITHOUT_LAB).args(["--", "-Dwarnings"]))?;
    let mut libraries = Vec::new();
    for line in messages.lines() {
        let message: Value = serde_json::from_str(line)?;
        let files = message["filenames"].as_array().into_iter().flatten().filter_map(Value::as_str);
        libraries.extend(files.filter(|file| file.ends_with(".rmeta")).map(PathBuf::from));
    }
    Ok(libraries)
}

/// What rustc says of code that names `item` of the crate `name`. It says nothing if that compiles.
fn try_to_name(libraries: &[PathBuf], name: &str, item: &str) -> Result<String> {
    let prefix = format!("/lib{name}-");
    let library = libraries.iter().find(|file| file.to_string_lossy().contains(&prefix));
    let library = library.with_context(|| format!("the program does not use {name}"))?;
    let directory = library.parent().unwrap_or(Path::new("."));
    let mut rustc = Command::new("rustc")
        .args(["-", "--edition=2024", "--crate-type=lib", "--emit=metadata", "--out-dir"])
        .arg(directory)
        .arg(format!("-Ldependency={}", directory.display()))
        .arg(format!("--extern={name}={}", library.display()))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot run rustc")?;
    let source = format!("pub fn name_it() {{ let _ = {name}::{item}; }}");
    rustc.stdin.take().context("rustc has no input")?.write_all(source.as_bytes())?;
    Ok(String::from_utf8_lossy(&rustc.wait_with_output()?.stderr).into_owned())
}

fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "cargo failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crates_and_features_are_found_only_by_their_whole_names() {
        let tree =
            "rt,test-util,time tokio v1.0.0\n plotters-svg v0.3.0\n tearless-lab v0.1.0 (/x)";
        assert_eq!(lab_only_parts(tree), ["tearless-lab", "test-util"].into());
    }
}
