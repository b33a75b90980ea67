//! Where commands that read no `DataDirectory` keep their state
//! (<https://specifications.freedesktop.org/basedir-spec/latest/>).

use std::env;
use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use data_encoding::HEXLOWER;
use tearless_host::file::{self, Locked};
use tearless_onion::config::Authorities;

/// This user's directory for `command`, if the user has a home.
pub fn directory(command: &str) -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(env::home_dir()?.join(".local/state")))?;
    Some(state.join("tearless").join(command))
}

/// The directory within it for one network. Each network has its own guards.
pub fn for_network(command: &str, authorities: &Authorities) -> Option<PathBuf> {
    let network = if authorities.signers == Authorities::public().signers {
        "public".to_owned()
    } else {
        HEXLOWER.encode(&authorities.signers.iter().min()?[..8])
    };
    Some(directory(command)?.join(network))
}

/// Makes `directory` if need be, and locks the file `name` in it until the result is dropped. `None`
/// means that another process has it.
pub fn try_lock(directory: &Path, name: &str) -> io::Result<Option<Locked>> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let path = directory.join(name);
    let lock = file::open(&path, File::options().append(true).create(true).mode(0o600))?;
    match Locked::take(lock) {
        Ok(lock) => Ok(Some(lock)),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}
