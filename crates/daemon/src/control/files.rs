//! The files by which controllers find their way in: `CookieAuthFile` and `ControlPortWriteToFile`
//! (<https://spec.torproject.org/control-spec/implementation-notes.html>).

use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use tearless_host::{file, lock};
use tearless_torrc::directories::Rehearsal;
use tearless_torrc::{Control, Listen, SharedFile};
use zeroize::Zeroizing;

use super::authentication::{Cookie, Credentials};

const GROUP_READABLE: u32 = 0o640;

/// The two files, and the cookie, which outlasts every reload.
pub(crate) struct Files {
    cookie: Arc<Cookie>,
    cookie_file: Mutex<Published>,
    port_file: Mutex<Published>,
}

impl Default for Files {
    fn default() -> Self {
        Self {
            cookie: Arc::new(Cookie::generate()),
            cookie_file: Mutex::default(),
            port_file: Mutex::default(),
        }
    }
}

impl Files {
    /// Writes the files that `config` names, and removes any others. Without `listeners` there is
    /// no way in to describe.
    pub(crate) fn publish(&self, config: &Control, listeners: &[Listen]) -> anyhow::Result<()> {
        let cookie_file = config.cookie_file.as_ref().filter(|_| !listeners.is_empty());
        let port_file = config.port_file.as_ref().filter(|_| !listeners.is_empty());
        lock(&self.cookie_file).set("CookieAuthFile", cookie_file, self.cookie.as_bytes())?;
        // Launchers wait for this file, so it comes last.
        lock(&self.port_file).set("ControlPortWriteToFile", port_file, &list_ports(listeners))
    }

    /// Fails where [`Self::publish`] would, and changes nothing.
    pub(crate) fn rehearse(config: &Control, disk: &Rehearsal) -> anyhow::Result<()> {
        let files = [
            ("CookieAuthFile", &config.cookie_file),
            ("ControlPortWriteToFile", &config.port_file),
        ];
        for (option, file) in files {
            if let Some(SharedFile { path, .. }) =
                file.as_ref().filter(|_| !config.ports.is_empty())
            {
                write(option, path, || disk.create(path).and_then(|()| disk.check_space(path)))?;
            }
        }
        Ok(())
    }

    pub(crate) fn withdraw(&self) {
        *lock(&self.cookie_file) = Published::default();
        *lock(&self.port_file) = Published::default();
    }

    /// What a controller must show under `config`.
    pub(crate) fn credentials(&self, config: &Control) -> Credentials {
        let cookie = |file: &SharedFile| (self.cookie.clone(), file.path.clone());
        Credentials {
            cookie: config.cookie_file.as_ref().map(cookie),
            passwords: config.passwords.clone(),
        }
    }
}

/// A file that is removed on drop, so that it never points to a daemon that has gone.
#[derive(Default)]
struct Published(Option<SharedFile>);

impl Published {
    /// Writes `contents` to `file`, if there is one, in place of what was published before.
    fn set(
        &mut self,
        option: &str,
        file: Option<&SharedFile>,
        contents: &[u8],
    ) -> anyhow::Result<()> {
        // A file that is right already is left alone, so that a full disk stops no reload.
        if self.0.as_ref() == file && file.is_some_and(|file| holds(&file.path, contents)) {
            return Ok(());
        }
        if let Some(SharedFile { path, group_readable }) = file {
            let mode = if *group_readable { GROUP_READABLE } else { file::PRIVATE };
            write(option, path, || file::replace(path, contents, mode))?;
            // If the old name was another spelling of this one, the file must not be removed.
            self.0.take_if(|old| old.path.canonicalize().ok() == path.canonicalize().ok());
        }
        *self = Self(file.cloned());
        Ok(())
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        if let Some(SharedFile { path, .. }) = &self.0 {
            let _already_gone = file::remove(path);
        }
    }
}

/// Has `replace` write the file that `option` names.
fn write(
    option: &str,
    path: &Path,
    replace: impl FnOnce() -> io::Result<()>,
) -> anyhow::Result<()> {
    // Renaming over a device such as /dev/null would destroy it.
    ensure!(path.is_file() || !path.exists(), "{path:?} is not a file; change {option}");
    replace().with_context(|| {
        format!("Cannot write the {option} {path:?}; its directory must exist and be writable")
    })
}

fn holds(path: &Path, contents: &[u8]) -> bool {
    let found = file::read(path, contents.len()).map(Zeroizing::new);
    found.is_ok_and(|found| verify_slices_are_equal(&found, contents).is_ok())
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
