//! The files by which controllers find the daemon: its cookie, and the list of its ports.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, ensure};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use tearless_host::file;
use zeroize::Zeroizing;

use tearless_torrc::Listen;
use tearless_torrc::SharedFile;

const GROUP_READABLE: u32 = 0o640;

/// A file that is removed on drop, so that it never points to a daemon that has gone.
#[derive(Default)]
pub(super) struct Published(Option<SharedFile>);

impl Published {
    /// Writes `contents` to `file`, if there is one, in place of what was published before.
    pub(super) fn set(
        &mut self,
        option: &str,
        file: Option<&SharedFile>,
        contents: &[u8],
    ) -> anyhow::Result<()> {
        // So that a full disk does not stand in the way of every reload.
        let holds =
            |found: Vec<u8>| verify_slices_are_equal(&Zeroizing::new(found), contents).is_ok();
        if self.0.as_ref() == file
            && file.is_some_and(|file| file::read(&file.path, contents.len()).is_ok_and(holds))
        {
            return Ok(());
        }
        if let Some(SharedFile { path, group_readable }) = file {
            // Renaming over a device such as /dev/null would destroy it.
            ensure!(path.is_file() || !path.exists(), "{path:?} is not a file; change {option}");
            let mode = if *group_readable { GROUP_READABLE } else { file::PRIVATE };
            file::replace(path, contents, mode).with_context(|| {
                format!(
                    "Cannot write the {option} {path:?}; its directory must exist and be writable"
                )
            })?;
            self.0.take_if(|old| old.path.canonicalize().ok() == path.canonicalize().ok());
        }
        *self = Self(file.cloned());
        Ok(())
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        if let Some(SharedFile { path, .. }) = &self.0 {
            let _already_gone = fs::remove_file(path);
        }
    }
}

/// The contents of `ControlPortWriteToFile`.
pub(super) fn list_ports(listeners: &[Listen]) -> Vec<u8> {
    let line = |listener: &Listen| match listener {
        Listen::Tcp(address) => format!("PORT={address}\n").into_bytes(),
        Listen::Unix(path) => [b"UNIX_PORT=", path.as_os_str().as_bytes(), b"\n"].concat(),
    };
    listeners.iter().flat_map(line).collect()
}

/// The TCP ports in such a list.
pub(super) fn tcp_ports(list: &str) -> impl Iterator<Item = SocketAddr> {
    list.lines().filter_map(|line| line.strip_prefix("PORT=")?.parse().ok())
}
