//! `tearless backup` and `tearless restore`: all that defines a service, in a tar file that is
//! encrypted in the age format (<https://age-encryption.org/v1>, `docs/guide/backups.md`).
//!
//! `saved` says what a backup holds of a service, `archive` packs and checks that, `encryption` seals
//! it, and `restore` puts it back.

mod archive;
mod encryption;
#[cfg(test)]
pub mod fuzz;
pub mod restore;
mod saved;

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tearless_host::file::PRIVATE;

use crate::find::WhichDaemon;
use crate::find::service::Services;
use saved::Saved;

/// Save services in an encrypted file: their keys, their clients and their torrc lines
#[derive(clap::Args)]
#[command(
    after_help = "It asks for a passphrase unless you give one or a recipient. The daemon may \
    be running. Run it as the daemon's user, or as root."
)]
pub struct Args {
    /// The file to create, or - for standard output
    archive: PathBuf,
    /// Each service's onion address or HiddenServiceDir [default: all of the daemon's]
    #[arg(value_name = "SERVICE")]
    services: Vec<PathBuf>,
    #[command(flatten)]
    lock: encryption::Lock,
    #[command(flatten)]
    daemon: WhichDaemon,
}

pub fn run(args: Args) -> Result<()> {
    let path = &args.archive;
    let is_piped = path == Path::new("-");
    ensure!(
        !is_piped || !io::stdout().is_terminal(),
        "a backup is no text; name a file, or pipe it"
    );
    let taken = || format!("{path:?} exists, and no backup is ever replaced; choose another name");
    ensure!(is_piped || path.symlink_metadata().is_err(), taken());

    let mut notes = Vec::new();
    let saved = gather(&args, &mut notes)?;
    let plain = archive::pack(&saved)?;
    // A backup that cannot be restored must fail today.
    archive::unpack(&plain).context("these services cannot be saved")?;
    let sealed = args.lock.encrypt(&plain)?;
    if is_piped {
        io::stdout().write_all(&sealed).and_then(|()| io::stdout().flush())?;
    } else {
        create(path, &sealed).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => anyhow::Error::msg(taken()),
            _ => anyhow::Error::new(error).context(format!("cannot write {path:?}")),
        })?;
    }
    for line in saved.iter().map(|it| format!("Saved {it}.")).chain(notes) {
        writeln!(io::stderr(), "{line}")?;
    }
    Ok(())
}

fn gather(args: &Args, notes: &mut Vec<String>) -> Result<Vec<Saved>> {
    let known = Services::survey(&args.daemon, &args.services)?;
    let services = if args.services.is_empty() {
        let count = known.count_of_controllers();
        if count > 0 {
            notes.push(format!("Services that controllers added are theirs to save: {count}."));
        }
        known.all()?
    } else {
        args.services.iter().map(|name| known.named(name)).collect::<Result<_>>()?
    };
    let mut saved: Vec<Saved> = Vec::new();
    for (index, service) in services.iter().enumerate() {
        if services[..index].iter().any(|other| other.directory == service.directory) {
            continue;
        }
        let name = saved::free_name(&service.directory, &saved);
        let gathered = Saved::gather(name, service, notes);
        saved.push(gathered.with_context(|| format!("cannot save {:?}", service.directory))?);
    }
    Ok(saved)
}

fn create(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(PRIVATE).open(path)?;
    let written = file.write_all(contents).and_then(|()| file.sync_all());
    written.inspect_err(|_| drop(fs::remove_file(path)))
}
