//! `tearless key delegate`: writes a `HiddenServiceDir` that serves an address for a while, without
//! its identity key (`docs/guide/offline-key.md`).
//!
//! Whatever restricts the service is written before the keys, so that no interruption leaves a
//! directory that would serve more people than it should.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tearless_host::file::{self, PRIVATE};
use tearless_onion::keys::{Delegation, IdentityKey, read_key_file};
use tearless_onion::service::marks::{
    AUTHORIZED_CLIENTS, PRIVATE_MARKER, SECRET_KEY, SINGLE_ONION_MARKER, holds, holds_a_stray_key,
    is_clutter, record_access,
};
use tearless_torrc::clients::{self, REVOKED};
use tearless_torrc::is_private_service;

use super::{MAX_KEY_BYTES, PUBLIC, home_of, name_of, print, read_secret};

const HOSTNAME: &str = "hostname";
/// An Onionbalance instance's list of frontends.
const FRONTENDS: &str = "ob_config";

/// Make or renew a HiddenServiceDir that serves an address for a while, without its secret key
#[derive(clap::Args)]
pub struct Args {
    key: PathBuf,
    directory: PathBuf,
    /// For how many days from now, at least
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=366))]
    days: u32,
    /// The length of a private network's time period, which is 24 voting intervals
    #[arg(long, value_name = "N", default_value_t = Delegation::PUBLIC_PERIOD_MINUTES)]
    period_minutes: u32,
    /// Everyone may visit the service
    #[arg(long)]
    public: bool,
    /// Nobody may visit it but those whose keys are in its authorized_clients
    #[arg(long, conflicts_with = "public")]
    private: bool,
}

pub fn run(args: &Args, json: bool) -> Result<()> {
    let directory = &args.directory;
    let key = read_secret(&args.key)?;
    let home = home_of(&args.key);
    check_is_free_for(&key, directory)?;
    let is_renewal = holds(directory, Delegation::FILE);
    let was_private = directory.is_dir() && is_private_service(directory);
    let is_private = args.private || was_private || home.as_deref().is_some_and(is_private_service);
    ensure!(
        !(is_private && args.public),
        "the service is private, and a delegation never opens it; leave out --public"
    );
    let is_known_public = (is_renewal && !holds_a_stray_key(directory))
        || home.as_deref().is_some_and(|home| !holds_a_stray_key(home));
    ensure!(
        is_private || args.public || is_known_public,
        "a key does not say who may visit its service; give --public or --private"
    );
    let now = SystemTime::now();
    let until = now + args.days * Duration::from_secs(86_400);
    let delegation = Delegation::new(key.expanded(), args.period_minutes, now, until)?;

    create_directory(directory)?;
    let records: Vec<_> = home.iter().chain([directory]).map(|it| it.join(REVOKED)).collect();
    let revoked = clients::revoked(&records).map_err(anyhow::Error::msg)?;
    if is_private {
        write(directory, PRIVATE_MARKER, b"")?;
    }
    let clients = directory.join(AUTHORIZED_CLIENTS);
    if !holds(directory, AUTHORIZED_CLIENTS) {
        create_directory(&clients)?;
        give_to_owner_of(directory, &clients)?;
    }
    // A client whose key has been deleted from a directory in use must not come back.
    let keeps_clients = is_renewal && was_private;
    if let Some(home) = &home {
        if is_private && !keeps_clients {
            copy_clients(&home.join(AUTHORIZED_CLIENTS), &clients)?;
        }
        for name in [SINGLE_ONION_MARKER, FRONTENDS] {
            if holds(home, name) && !holds(directory, name) {
                copy(&home.join(name), directory)?;
            }
        }
    }
    for client in revoked.iter().rev() {
        clients::revoke(directory, client)?;
    }
    let name = name_of(key.address());
    // With the public key in place, tor refuses the directory and makes no new address in it.
    for (file, contents) in [(PUBLIC, key.public_file()), (HOSTNAME, format!("{name}\n").into())] {
        if read_key_file(&directory.join(file))?.is_none_or(|found| *found != contents) {
            write(directory, file, &contents)?;
        }
    }
    write(directory, Delegation::FILE, &delegation.to_file())?;
    if !is_renewal || is_private {
        record_access(directory, key.address(), !is_private);
    }

    let ends = humantime::format_rfc3339_seconds(delegation.ends()).to_string();
    let access = if is_private { "private" } else { "public" };
    let mut text = format!("{directory:?} can serve {name}, which is {access}, until {ends}.");
    if keeps_clients {
        text += "\nIt has no new client, and none that either directory has revoked.";
    }
    if is_private && home.as_deref().is_some_and(|home| !is_private_service(home)) {
        text += "\nThe key's own directory is public. Put the clients' keys there too, or the next \
                 delegation that is made from it will serve everyone.";
    }
    if is_renewal && is_private && !was_private {
        text += "\nIt was public. A server stays so unless you copy the whole directory to it.";
    }
    if is_renewal {
        text += "\nReload the service to take that up.";
    }
    let report =
        json!({ "address": name, "ends": ends, "private": is_private, "renewed": is_renewal });
    print(json, &report, &text)
}

/// Refuses a directory that holds an identity key, or shows another address than that of `key`.
fn check_is_free_for(key: &IdentityKey, directory: &Path) -> Result<()> {
    ensure!(
        !holds(directory, SECRET_KEY) && !holds(directory, &format!("{SECRET_KEY}_encrypted")),
        "{directory:?} holds an identity key, and no key is ever replaced; choose another place"
    );
    let public = read_key_file(&directory.join(PUBLIC))?;
    let hostname = read_key_file(&directory.join(HOSTNAME))?;
    let is_same_service = match Delegation::read(directory) {
        Ok(found) => found.is_none_or(|old| old.address() == key.address()),
        // A damaged delegation is replaced, if the public key shows whose it was.
        Err(_) if public.is_some() => true,
        Err(error) => return Err(error.into()),
    };
    ensure!(
        is_same_service
            && public.is_none_or(|found| *found == key.public_file())
            && hostname.is_none_or(|found| found.trim_ascii() == name_of(key.address()).as_bytes()),
        "{directory:?} belongs to another address; choose another place"
    );
    Ok(())
}

fn copy_clients(from: &Path, to: &Path) -> Result<()> {
    if from.symlink_metadata().is_err() {
        return Ok(());
    }
    for entry in fs::read_dir(from).with_context(|| format!("cannot list {from:?}"))? {
        let path = entry.with_context(|| format!("cannot list {from:?}"))?.path();
        // The daemon reads no other files, and these might be the visitors' secret keys.
        if !is_clutter(&path) && path.extension().is_some_and(|it| it == "auth") {
            copy(&path, to)?;
        }
    }
    Ok(())
}

fn copy(path: &Path, directory: &Path) -> Result<()> {
    let contents =
        file::read(path, MAX_KEY_BYTES).with_context(|| format!("cannot read {path:?}"))?;
    write(directory, path.file_name().unwrap_or_default(), &contents)
}

fn create_directory(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new().mode(0o700).create(path).with_context(|| format!("cannot create {path:?}"))
}

fn write(directory: &Path, name: impl AsRef<Path>, contents: &[u8]) -> Result<()> {
    let path = directory.join(name);
    file::replace(&path, contents, PRIVATE).with_context(|| format!("cannot write {path:?}"))?;
    give_to_owner_of(directory, &path)
}

/// What root writes into the daemon's directory must be the daemon's to read.
fn give_to_owner_of(directory: &Path, path: &Path) -> Result<()> {
    let give = || {
        let owner = directory.metadata()?;
        if path.symlink_metadata()?.uid() == owner.uid() {
            return Ok(());
        }
        lchown(path, Some(owner.uid()), Some(owner.gid()))
    };
    give().with_context(|| format!("cannot give {path:?} to its directory's owner"))
}
