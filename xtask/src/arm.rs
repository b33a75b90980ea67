//! `cargo xtask arm`: checks the AArch64 build under an emulator. It also builds the program whose
//! instructions `cargo xtask bench arm` counts.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cross::{Cross, Machine};
use crate::debian::output;
use crate::{package, run, tests};

/// The crates that have code of their own for AArch64.
const CIPHERS: [&str; 2] = ["--package=tearless-cgo", "--package=tearless-equix"];
/// The tests in `interop` that run with the ARM program: a visit to its service from stock tor, and
/// a proof of work that it solves for stock tor's service.
const VISITS: [&str; 2] = ["transfers::a_first_visit", "proof_of_work::silence_makes_our_client"];

pub fn check() -> Result<()> {
    let cross = Cross::prepare()?;
    run(cross.cargo("clippy").args(CIPHERS).args(["--all-targets", "--", "-Dwarnings"]))?;
    run(cross.cargo_test(Machine::WithAes)?.args(CIPHERS).arg("--tests"))?;
    run(cross.cargo_test(Machine::WithoutAes)?.args(CIPHERS).arg("--test=known_answers"))?;
    // The CGO that ships is unrolled, and wipes far less of the stack than a debug build's.
    let as_shipped = ["--release", CIPHERS[0], "--lib", "--test=circuits"];
    run(cross.cargo_test(Machine::WithAes)?.args(as_shipped))?;
    run(cross.cargo_test(Machine::WithoutAes)?.args(&as_shipped[..3]))?;

    run(cross.cargo("build").args(package::BUILD))?;
    let package = package::assemble(&cross.built("debug", "tearless"), Some(&cross))?;
    let installed = tempfile::tempdir()?;
    output(Command::new("dpkg-deb").arg("--extract").arg(&package).arg(installed.path()))?;
    let mut words = cross.emulator(Machine::WithAes)?;
    words.push(installed.path().join(package::PROGRAM).display().to_string());

    // The tests would pass with this machine's own program too, so the launcher leaves a trace.
    let launcher = cross.launcher("tearless", r#": >"$0.started""#, &words)?;
    let trace = launcher.with_extension("started");
    let _ = fs::remove_file(&trace);
    tests::run_on(&launcher, &VISITS)?;
    ensure!(trace.exists(), "the tests did not start {}", launcher.display());
    Ok(())
}

/// Returns a directory with the scripts `count-with-aes` and `count-without-aes`.
pub fn counters() -> Result<PathBuf> {
    let cross = Cross::prepare()?;
    run(cross.cargo("build").args(["--release", "--package=tearless-ciphers"]))?;
    let machines =
        [("count-with-aes", Machine::WithAes), ("count-without-aes", Machine::WithoutAes)];
    for (name, machine) in machines {
        let mut words = cross.emulator(machine)?;
        words.extend(cross.counting()?);
        words.push(cross.built("release", "tearless-ciphers").display().to_string());
        cross.launcher(name, "", &words)?;
    }
    Ok(cross.directory)
}
