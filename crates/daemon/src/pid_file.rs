//! `PidFile`: names this process for as long as it runs.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tearless_host::file;

/// Removes the file when dropped.
pub(crate) struct PidFile {
    path: PathBuf,
}

impl PidFile {
    pub(crate) fn write(path: &Path) -> anyhow::Result<Self> {
        let opened = file::open(path, File::options().write(true).create(true).truncate(true));
        opened.and_then(|mut file| file.write_all(contents().as_bytes())).with_context(|| {
            format!("Cannot write the PidFile {path:?}; its directory must exist and be writable")
        })?;
        Ok(Self { path: path.to_owned() })
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        // The path may since have been taken by another daemon, or be `/dev/null`.
        let ours = contents().into_bytes();
        let is_ours = file::read(&self.path, ours.len()).is_ok_and(|found| found == ours);
        if is_ours && let Err(error) = fs::remove_file(&self.path) {
            tracing::warn!("Cannot remove the PidFile {:?}: {error}", self.path);
        }
    }
}

fn contents() -> String {
    format!("{}\n", std::process::id())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_removed_only_while_it_names_this_process() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("pid");
        let file = PidFile::write(&path).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap().trim().parse(), Ok(std::process::id()));
        drop(file);
        assert!(!path.exists());

        let file = PidFile::write(&path).unwrap();
        fs::write(&path, "0\n").unwrap();
        drop(file);
        assert!(path.exists());
    }
}
