//! Writing torrc files.

use std::fs;
use std::path::Path;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_backslashes_are_escaped() {
        assert_eq!(quote(Path::new(r#"/a b/#"c"\d"#)), r#""/a b/#\"c\"\\d""#);
    }
}
