//! Where the probe keeps its guards and its cache. If every run chose new guards, a monitor would
//! sooner or later go through a hostile one.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tearless_dir::Authorities;
use tearless_lab::Scratch;

use crate::user_state;

pub(super) enum Home {
    /// Ours until the file is closed.
    Locked { path: PathBuf, _lock: tearless_host::file::Locked },
    /// Another probe has it, so this one works on a copy.
    Copy(Scratch),
}

impl Home {
    /// Makes `chosen`, or else the user's directory for the network of `authorities`, if need be.
    pub(super) fn enter(chosen: Option<&Path>, authorities: &Authorities) -> Result<Self> {
        let path =
            chosen.map(Path::to_owned).or_else(|| user_state::for_network("probe", authorities));
        let path = path.context("this user has no home; give the probe a --data-directory")?;
        let complaint = format!("cannot use {path:?}; give the probe another --data-directory");
        Self::lock_or_copy(path).context(complaint)
    }

    fn lock_or_copy(path: PathBuf) -> Result<Self> {
        if let Some(lock) = user_state::try_lock(&path, "lock")? {
            return Ok(Self::Locked { path, _lock: lock });
        }
        let copy = Scratch::new()?;
        copy_files(&path, copy.path())?;
        Ok(Self::Copy(copy))
    }

    pub(super) fn path(&self) -> &Path {
        match self {
            Self::Locked { path, .. } => path,
            Self::Copy(copy) => copy.path(),
        }
    }
}

fn copy_files(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"tearless-")
            && entry.path().is_file()
            && let Err(error) = fs::copy(entry.path(), to.join(entry.file_name()))
            // The other probe's temporary files come and go.
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_probe_gets_the_same_guards_in_a_directory_of_its_own() {
        let root = Scratch::new().unwrap();
        let enter = || Home::lock_or_copy(root.path().join("probe")).unwrap();
        let first = enter();
        fs::write(first.path().join("tearless-guards"), "kept").unwrap();
        let second = enter();
        assert_ne!(second.path(), first.path());
        assert_eq!(fs::read(second.path().join("tearless-guards")).unwrap(), b"kept");
    }
}
