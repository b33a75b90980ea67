//! `tearless pass`: manage a service's passes in a running daemon, and a client's wallet.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use safelog::DisplayRedacted;
use serde_json::json;
use tearless_daemon::{Controller, Grant, Granted, parse_circuit};
use tearless_onion::HsId;
use tearless_onion::wallet::{self, Entry, Reason, Storage};
use tearless_torrc::key_text::parse_address;
use tearless_torrc::locate::{WalletPlace, granting_sockets, has_control_port};

use crate::find::WhichDaemon;

const NO_VISITOR: &str = "No visitor has that circuit";

/// Manage Onion Pass
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Run it as the daemon's user, or as root. Another user needs a granting socket, or \
    the control port with its cookie or with the password in TEARLESS_CONTROL_PASSWORD."
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    daemon: WhichDaemon,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Let the visitor on a circuit have passes
    Grant {
        /// The circuit's number, or the source address from its PROXY line
        #[arg(value_parser = parse_circuit)]
        circuit: u32,
        /// How many passes, from 1 to 100
        count: u32,
        /// The service's HiddenServiceOnionPassSocket [default: ask the daemon]
        #[arg(long, value_name = "PATH")]
        socket: Option<PathBuf>,
    },
    /// Make a service issue its passes under a new key
    Rotate {
        /// The service's onion address
        #[arg(value_parser = onion_address)]
        address: HsId,
    },
    /// Keep a site's passes on disk, for all isolations; that site can then recognise you
    Keep {
        /// The site's onion address
        #[arg(value_parser = onion_address)]
        address: HsId,
    },
    /// Show the sites in the wallet, and their passes; no daemon needs to run
    List {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop keeping sites, and erase their passes from the disk
    Forget {
        /// Erase only this service
        #[arg(value_parser = onion_address)]
        address: Option<HsId>,
    },
}

pub fn run(args: Args) -> Result<()> {
    let place = || args.daemon.wallet();
    match &args.action {
        Action::Grant { circuit, count, socket } => {
            let wanted = Grant { circuit: *circuit, count: *count };
            let passes = passes(*count as usize);
            let text = match grant(&args.daemon, wanted, socket.as_deref())? {
                Some(Granted::Asked) => format!("Granted {passes} to circuit {circuit}."),
                None => {
                    format!("Granted {passes} to circuit {circuit}, if its visitor asks for any.")
                }
                Some(Granted::Unasked) => format!(
                    "The visitor on circuit {circuit} cannot take passes, since it has asked for \
                     none: it runs stock tor, has passes off, or holds enough. The grant of {passes} \
                     stands in case it asks."
                ),
            };
            writeln!(io::stdout(), "{text}")?;
        }
        Action::Rotate { address } => {
            rotate(&args.daemon, *address)?;
            writeln!(io::stdout(), "Rotated the pass key of {}.", address.display_unredacted())?;
        }
        Action::Keep { address } => keep(&place()?, *address)?,
        Action::List { json } => list(&place()?, *json)?,
        Action::Forget { address } => forget(&place()?, *address)?,
    }
    Ok(())
}

/// The control port is for a user who may not enter the daemon's directory.
fn rotate(daemon: &WhichDaemon, address: HsId) -> Result<()> {
    let unreachable = match daemon.commands() {
        Ok(daemon) => return daemon.rotate_pass_key(address),
        Err(error) => error,
    };
    let torrc = daemon.torrc.as_deref();
    let defaults = daemon.defaults_torrc.as_deref();
    if daemon.data_directory.is_some() || !has_control_port(torrc, defaults).unwrap_or(false) {
        return Err(unreachable);
    }
    Controller::connect(torrc, defaults)?.rotate_pass_key(&address.display_unredacted().to_string())
}

/// For a user who may not enter the daemon's directory, this tries each granting socket, since a
/// circuit's number does not name its service, and then the control port. That does not say
/// whether the visitor has asked, and gives `None`.
fn grant(daemon: &WhichDaemon, grant: Grant, socket: Option<&Path>) -> Result<Option<Granted>> {
    if let Some(socket) = socket {
        return grant.send_to(socket)?.context(NO_VISITOR).map(Some);
    }
    let unreachable = match daemon.commands() {
        Ok(daemon) => return daemon.grant_passes(grant).map(Some),
        Err(error) if daemon.data_directory.is_some() => return Err(error),
        Err(error) => error,
    };
    let torrc = daemon.torrc.as_deref();
    let defaults = daemon.defaults_torrc.as_deref();
    let sockets = granting_sockets(torrc, defaults)?;
    // One site's user may be unable to reach another site's socket.
    let mut failure = None;
    for socket in &sockets {
        match grant.send_to(socket) {
            Ok(Some(granted)) => return Ok(Some(granted)),
            Ok(None) => {}
            Err(error) if error.is::<io::Error>() => failure = Some(error),
            Err(refusal) => return Err(refusal),
        }
    }
    if has_control_port(torrc, defaults)? {
        let control = Controller::connect(torrc, defaults);
        if control.is_ok() || sockets.is_empty() {
            return control?.grant_passes(grant.circuit, grant.count).map(|()| None);
        }
    }
    match failure {
        Some(error) => Err(error),
        None if sockets.is_empty() => Err(unreachable),
        None => bail!("{NO_VISITOR}"),
    }
}

fn passes(count: usize) -> String {
    format!("{count} pass{}", if count == 1 { "" } else { "es" })
}

fn keep(place: &WalletPlace, address: HsId) -> Result<()> {
    ensure!(
        place.storage != Storage::Memory,
        "the torrc has OnionPassWallet memory, which keeps no site; remove that line"
    );
    place.prepare()?;
    wallet::keep(&place.directory, address)?;
    Ok(writeln!(
        io::stdout(),
        "Keeping the passes of {} in {}. That site can now recognise you across isolation and \
         NEWNYM. `tearless pass forget ADDRESS` undoes this.",
        address.display_unredacted(),
        place.directory.display()
    )?)
}

fn forget(place: &WalletPlace, address: Option<HsId>) -> Result<()> {
    let mut out = io::stdout();
    let count = wallet::forget(&place.directory, address)?;
    let erased = passes(count);
    writeln!(out, "Erased {erased} from the disk. Those in memory go at NEWNYM, or at exit.")?;
    let option = match &place.storage {
        Storage::Kept(listed) if listed.iter().any(|&it| address.is_none_or(|one| one == it)) => {
            "OnionPassKeep"
        }
        Storage::Disk => "OnionPassWallet disk",
        _ => return Ok(()),
    };
    Ok(writeln!(out, "The torrc has {option}, so new passes will be kept. Remove that too.")?)
}

fn list(place: &WalletPlace, as_json: bool) -> Result<()> {
    let entries = wallet::list(&place.directory, SystemTime::now())?;
    let rows = entries.iter().map(|entry| {
        let expires = entry.expires.map(|it| humantime::format_rfc3339_seconds(it).to_string());
        let address = entry.address.display_unredacted().to_string();
        (address, entry.count, expires, kept_by(entry, &place.storage))
    });
    let mut out = io::stdout();
    if as_json {
        let rows = rows.map(|(address, count, expires, kept_by)| {
            json!({ "address": address, "count": count, "expires": expires, "kept_by": kept_by })
        });
        writeln!(out, "{}", rows.collect::<serde_json::Value>())?;
    } else if entries.is_empty() {
        writeln!(out, "The wallet in {} holds no passes.", place.directory.display())?;
    } else {
        writeln!(out, "{:<62}  {:>5}  {:<20}  KEPT BY", "ADDRESS", "COUNT", "EXPIRES")?;
        for (address, count, expires, kept_by) in rows {
            let [expires, kept_by] = [expires.as_deref(), kept_by].map(|it| it.unwrap_or("-"));
            writeln!(out, "{address}  {count:>5}  {expires:<20}  {kept_by}")?;
        }
    }
    Ok(())
}

/// `None` for passes that the daemon does not use, and that only wait to expire.
fn kept_by(entry: &Entry, storage: &Storage) -> Option<&'static str> {
    storage.keeps(entry.address, Some(entry.reason)).then_some(match entry.reason {
        Reason::Chosen => "command",
        Reason::Inherited => "upgrade",
        Reason::Deposited => "torrc",
    })
}

fn onion_address(text: &str) -> Result<HsId, &'static str> {
    parse_address(text).ok_or("that is not an onion address")
}
