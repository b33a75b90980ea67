//! `tearless disconnect`: has a running daemon end the circuits of one service's visitors.
//!
//! A circuit names no client, so after a revocation this is the only way to end that client's.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use crate::key;
use crate::status::WhichDaemon;

/// End the open circuits of one service's visitors, as after deleting a client's key
#[derive(clap::Args)]
#[command(
    after_help = "Client keys that have been deleted are revoked first. Every other visitor \
                        can come back at once. Run it as the daemon's user, or as root."
)]
pub struct Args {
    /// The service's onion address, or its HiddenServiceDir
    service: PathBuf,
    #[command(flatten)]
    daemon: WhichDaemon,
}

pub fn run(Args { service, daemon }: Args) -> Result<()> {
    let address = key::address_of(&service)?;
    let count = daemon.connect()?.disconnect_visitors(address)?;
    let noun = if count == 1 { "circuit" } else { "circuits" };
    Ok(writeln!(io::stdout(), "Ended {count} {noun}.")?)
}
