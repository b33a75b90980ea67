//! `tearless disconnect` ends the circuits of one service's visitors, and `tearless drain` stops a
//! daemon once its visitors have finished.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use crate::find::WhichDaemon;
use crate::key;

/// End the open circuits of one service's visitors, as after deleting a client's key
#[derive(clap::Args)]
#[command(
    after_help = "Client keys that have been deleted are revoked first. Every other visitor \
                        can come back at once. Run it as the daemon's user, or as root."
)]
pub struct Disconnect {
    /// The service's onion address, or its HiddenServiceDir
    service: PathBuf,
    #[command(flatten)]
    daemon: WhichDaemon,
}

/// Have a running daemon take no new visitors, and exit once open streams have finished
#[derive(clap::Args)]
#[command(
    after_help = "It returns when the daemon has exited. Run it as the daemon's user, or as root."
)]
pub struct Drain {
    /// Cut the streams that are still open after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    wait: u32,
    #[command(flatten)]
    daemon: WhichDaemon,
}

/// A circuit names no client, so after a revocation this is the only way to end that client's.
pub fn disconnect(Disconnect { service, daemon }: Disconnect) -> Result<()> {
    let address = key::address_of(&service)?;
    let count = daemon.commands()?.disconnect_visitors(address)?;
    let noun = if count == 1 { "circuit" } else { "circuits" };
    Ok(writeln!(io::stdout(), "Ended {count} {noun}.")?)
}

pub fn drain(Drain { wait, daemon }: Drain) -> Result<()> {
    let daemon = daemon.commands()?;
    writeln!(io::stdout(), "Waiting up to {wait} seconds for open streams to finish.")?;
    daemon.drain(wait)?;
    Ok(writeln!(io::stdout(), "The daemon has exited.")?)
}
