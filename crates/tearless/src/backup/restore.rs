//! `tearless restore`: makes a `HiddenServiceDir` for each service in a backup.
//!
//! The directories are written in a hidden one beside their place, and moved there when all are whole.
//! So a failure leaves nothing, and a crash never leaves a key without its clients.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tearless_host::file::PRIVATE;
use tearless_onion::service::marks::{AUTHORIZED_CLIENTS, address_in};
use tearless_torrc::clients::{self, REVOKED};
use tearless_torrc::{OwnedDirectory, is_private_service, locate};

use super::archive::{self, MAX_BYTES};
use super::encryption::{Unlock, read_whole};
use super::saved::{LINES, Saved};

/// The age format adds a header, and 16 bytes to every 64 KiB.
const MAX_SEALED_BYTES: usize = MAX_BYTES + (1 << 20);

/// Make the HiddenServiceDirs in a backup anew, and print their torrc lines
#[derive(clap::Args)]
#[command(
    after_help = "It never replaces a file. The torrc lines go to standard output. What root \
    restores belongs to the owner of DIRECTORY."
)]
pub struct Args {
    /// The backup, or - for standard input
    archive: PathBuf,
    /// The directory in which they go, such as the daemon's DataDirectory
    directory: PathBuf,
    /// The services to restore [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Check the backup and print the same, but write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    unlock: Unlock,
}

pub fn run(args: Args) -> Result<()> {
    let mut sealed = Vec::new();
    read_whole(&args.archive, MAX_SEALED_BYTES, &mut sealed)?;
    let opened = args.unlock.decrypt(&sealed).and_then(|plain| archive::unpack(&plain));
    let mut services = opened.with_context(|| format!("cannot restore {:?}", args.archive))?;
    let known: Vec<_> = services.iter().map(|service| service.name.clone()).collect();
    for name in &args.names {
        ensure!(known.contains(name), "the backup has no {name:?}, but: {}", known.join(" "));
    }
    services.retain(|service| args.names.is_empty() || args.names.contains(&service.name));

    let directory = std::path::absolute(&args.directory)?;
    let notes = keep_revocations(&mut services, &directory)?;
    if !args.dry_run {
        write_all(&services, &directory)?;
    }
    let verb = if args.dry_run { "The backup has" } else { "Restored" };
    for line in services.iter().map(|service| format!("{verb} {service}.")).chain(notes) {
        writeln!(io::stderr(), "{line}")?;
    }
    if !args.dry_run {
        writeln!(
            io::stderr(),
            "Add the printed lines to the torrc, and start or reload the daemon."
        )?;
    }
    for service in &services {
        write!(io::stdout(), "\n{}", torrc_lines(service, &directory))?;
    }
    Ok(())
}

/// Adds what `directory` knows of later revocations and privacy: as a `DataDirectory`, and in any copy of the
/// service that has been moved aside. Returns what to tell the user.
fn keep_revocations(services: &mut [Saved], directory: &Path) -> Result<Vec<String>> {
    let beside = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let beside: Vec<_> = beside
        .filter(|path| path.is_dir())
        .filter_map(|path| Some((address_in(&path)?, path)))
        .collect();
    let mut notes = Vec::new();
    for service in services {
        let address = service.address();
        let copies = || beside.iter().filter(|(other, _)| *other == address).map(|it| &it.1);
        let mut records: Vec<_> = copies().map(|copy| copy.join(REVOKED)).collect();
        records.push(clients::machine_record(directory, address));
        let was_private = service.is_private;
        service.is_private |= records.iter().any(|record| record.exists());
        service.is_private |= copies().any(|copy| is_private_service(copy));
        for client in service.revoke(clients::revoked(&records).map_err(anyhow::Error::msg)?) {
            notes.push(format!("{} has been revoked since, and is left out.", client.name));
        }
        if service.is_private && !was_private {
            notes.push(format!("{} has become private since, and stays so.", service.name));
        }
    }
    Ok(notes)
}

pub(super) fn write_all(services: &[Saved], directory: &Path) -> Result<()> {
    for path in services.iter().map(|service| directory.join(&service.name)) {
        ensure!(
            path.symlink_metadata().is_err(),
            "{path:?} exists, and nothing is ever replaced. Move it aside, or name only the \
             services that you want"
        );
    }
    let is_new = !directory.exists();
    if is_new {
        let created = DirBuilder::new().mode(0o700).create(directory);
        created.with_context(|| format!("cannot create {directory:?}"))?;
    }
    let hidden = format!(".tearless-restore-{}", std::process::id());
    let written = OwnedDirectory::open(directory).and_then(|target| {
        let staging = target.new_child(&hidden)?;
        let moved = stage_and_move(services, &staging, &target);
        let _what_is_left = fs::remove_dir_all(directory.join(&hidden));
        moved
    });
    if written.is_err() && is_new {
        let _only_if_empty = fs::remove_dir(directory);
    }
    written.with_context(|| format!("cannot write in {directory:?}, so nothing was restored"))
}

fn stage_and_move(
    services: &[Saved],
    staging: &OwnedDirectory,
    target: &OwnedDirectory,
) -> io::Result<()> {
    for service in services {
        let home = staging.new_child(&service.name)?;
        home.new_child(AUTHORIZED_CLIENTS)?;
        for (path, contents) in service.files().iter().filter(|(path, _)| *path != LINES) {
            match path.split_once('/') {
                Some((folder, name)) => home.child(folder)?.create(name, contents, PRIVATE)?,
                None => home.create(path, contents, PRIVATE)?,
            }
        }
    }
    for (count, service) in services.iter().enumerate() {
        if let Err(error) = staging.move_child(&service.name, target) {
            services[..count]
                .iter()
                .try_for_each(|moved| target.move_child(&moved.name, staging))?;
            return Err(error);
        }
    }
    Ok(())
}

/// Nothing that bears on the daemon's other services is more than a comment.
fn torrc_lines(service: &Saved, directory: &Path) -> String {
    let path = directory.join(&service.name);
    let mut lines = vec![locate::write_line("HiddenServiceDir", path.as_os_str().as_bytes())];
    lines.extend(service.lines.iter().cloned());
    if service.lines.is_empty() {
        lines.push("# The backup has no ports. Add a HiddenServicePort line.".into());
    }
    if service.is_single_onion {
        lines.push(
            "# This is a single onion service. Its daemon needs SocksPort 0, \
             HiddenServiceSingleHopMode 1 and HiddenServiceNonAnonymousMode 1."
                .into(),
        );
    }
    lines.join("\n") + "\n"
}
