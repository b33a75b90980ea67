//! The AArch64 instructions that CGO and Equi-X take, in our crates and in Arti's.
//!
//! An emulator's times mean nothing, so it counts instead. The program that it runs is
//! `xtask/ciphers`, which `cargo xtask bench` cross-builds.

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::report::{Report, Row};

/// Counts CGO on a CPU with the AES instructions and on one without, and then Equi-X.
pub fn run() -> Result<Report> {
    let directory = env::var_os("TEARLESS_COUNTERS")
        .context("nothing was built for ARM; `cargo xtask bench arm` builds it, or says why not")?;
    let count = |script: &str, task: &str| {
        let script = Path::new(&directory).join(script);
        let output = Command::new(&script).arg(task).stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run {}", script.display()))?;
        ensure!(output.status.success(), "counting {task} failed ({})", output.status);
        Ok(String::from_utf8(output.stdout)?)
    };
    let mut rows = read(&count("count-with-aes", "cgo")?, "", "a cell")?;
    rows.extend(read(&count("count-without-aes", "cgo-without-aes")?, "no-aes-", "a cell")?);
    rows.extend(read(&count("count-without-aes", "equix")?, "", "a solution")?);
    let method = "No ARM hardware was timed. These are the AArch64 instructions that one release \
        build with both implementations runs under `qemu-user`, and instructions differ in what \
        they cost. Each side chooses its code for the CPU. That is a Cortex-A76 for CGO, and for \
        the rows without AES and for Equi-X a Cortex-A72 without the cryptographic extension, as in \
        a Raspberry Pi 4. Arti's `equix` solves compiled, and checks interpreted or compiled, \
        whichever takes fewer. Both solve the same challenges.";
    Ok(Report { method: method.into(), rows })
}

/// Each measurement is three lines: the count before, the count after, and `SIDE NAME TIMES`. Ours
/// comes before the peer's, and of several for the peer the lowest counts.
fn read(output: &str, prefix: &str, each: &str) -> Result<Vec<Row>> {
    let mut rows: Vec<Row> = Vec::new();
    for measurement in Vec::from_iter(output.lines()).chunks(3) {
        let words = Vec::from_iter(measurement.iter().flat_map(|line| line.split(' ')));
        let &[before, after, side, name, times] = words.as_slice() else {
            bail!("the emulator gave no counts: {measurement:?}");
        };
        let cost = (after.parse::<f64>()? - before.parse::<f64>()?) / times.parse::<f64>()?;
        let name = format!("{prefix}{name}");
        if side == "ours" {
            rows.push(Row::new(name, cost, None, &format!("instructions {each}")));
        } else {
            let row = rows.iter_mut().find(|row| row.name == name);
            let row = row.with_context(|| format!("only the peer has {name}"))?;
            row.peer = Some(row.peer.map_or(cost, |other| other.min(cost)));
        }
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_is_the_difference_of_two_counts_and_the_peer_gets_its_best() {
        let output =
            "100\n500\nours verify 4\n600\n1400\npeer verify 2\n1500\n3500\npeer verify 2\n";
        let rows = read(output, "", "a solution").unwrap();
        let costs = Vec::from_iter(rows.iter().map(|row| (&*row.name, row.ours, row.peer)));
        assert_eq!(costs, [("verify", 100.0, Some(400.0))]);
    }

    #[test]
    fn output_without_counts_is_an_error() {
        assert!(read("ours solve 4\npeer solve 4\nours verify 4\n", "", "a solution").is_err());
    }
}
