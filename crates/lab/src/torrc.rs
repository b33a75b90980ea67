//! Writes torrc files, and runs either implementation on one.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

/// `path` as a quoted torrc value, so that spaces and `#` in it survive.
pub fn quote(path: &Path) -> String {
    let text = path.to_string_lossy();
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

pub(crate) fn write(path: &Path, lines: &[String]) -> Result<()> {
    fs::write(path, lines.join("\n") + "\n")
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Runs `executable` on `home/torrc` alone, whatever defaults the machine has.
pub(crate) fn command(executable: &Path, home: &Path) -> Command {
    let mut command = Command::new(executable);
    command.args(["--defaults-torrc", "/dev/null", "-f"]).arg(home.join("torrc"));
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_backslashes_are_escaped() {
        assert_eq!(quote(Path::new(r#"/a b/#"c"\d"#)), r#""/a b/#\"c\"\\d""#);
    }
}
