//! Checks that everything linked into `tearless` may be shipped under its own licences.

use anyhow::{Context, Result, ensure};
use spdx::{Expression, ParseMode};

use crate::cargo;

/// None of these asks more than a notice, or for MPL-2.0 the source of that crate's own files.
const ALLOWED: [&str; 13] = [
    "0BSD",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CC0-1.0",
    "ISC",
    "MIT",
    "MIT-0",
    "MPL-2.0",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
];

pub fn check() -> Result<()> {
    let mut tree = cargo(None);
    tree.args([
        "tree",
        "--locked",
        "--package",
        "tearless",
        "--edges",
        "normal",
        "--prefix",
        "none",
    ]);
    let output = tree.args(["--format", "{l}|{p}"]).output().context("cannot run cargo")?;
    let crates = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let refused: Vec<_> = crates.lines().filter(|line| !is_allowed(line)).collect();
    ensure!(refused.is_empty(), "these may not be in the binary:\n{}", refused.join("\n"));
    Ok(())
}

fn is_allowed(line: &str) -> bool {
    let licence = line.split('|').next().unwrap_or_default();
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| {
        expression.evaluate(|term| term.license.id().is_some_and(|id| ALLOWED.contains(&id.name)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lgpl_is_refused_unless_it_is_only_one_choice() {
        for allowed in ["MIT/Apache-2.0", "MIT OR LGPL-2.1-or-later", "ISC AND (Apache-2.0 OR ISC)"]
        {
            assert!(is_allowed(&format!("{allowed}|a v1.0.0")), "{allowed}");
        }
        for refused in ["LGPL-3.0-only", "MIT AND LGPL-3.0-only", "GPL-2.0", "", "Ours"] {
            assert!(!is_allowed(&format!("{refused}|a v1.0.0")), "{refused}");
        }
    }
}
