//! `tearless pass`: manage a service's passes in a running daemon, and a client's wallet.

use std::io::{self, Write};
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use safelog::DisplayRedacted;
use serde_json::json;
use tearless_client::wallet;
use tearless_daemon::Controller;
use tor_hscrypto::pk::HsId;

/// The first half of every source address that `HiddenServiceExportCircuitID haproxy` makes up.
const CIRCUIT_PREFIX: [u16; 4] = [0xfc00, 0xdead, 0xbeef, 0x4dad];

/// Manage Onion Pass
#[derive(Debug, clap::Args)]
#[command(
    after_help = "If the control port wants a password, put it in TEARLESS_CONTROL_PASSWORD."
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The daemon's torrc [default: /etc/tor/torrc, ~/.torrc]
    #[arg(short = 'f', long = "torrc-file", value_name = "TORRC", global = true)]
    torrc: Option<PathBuf>,
    /// The file that the daemon reads first [default: /etc/tor/torrc-defaults]
    #[arg(long, value_name = "FILE", global = true)]
    defaults_torrc: Option<PathBuf>,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Let the visitor on a circuit have passes
    Grant {
        /// The circuit's number, or the source address from its PROXY line
        #[arg(value_parser = circuit)]
        circuit: u32,
        /// How many passes, from 1 to 100
        count: u32,
    },
    /// Make a service issue its passes under a new key
    Rotate {
        /// The service's onion address
        address: String,
    },
    /// Show the passes in the wallet; no daemon needs to run
    List {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Erase the wallet, which is a record of the sites that gave you passes
    Forget {
        /// Erase only this service
        #[arg(value_parser = onion_address)]
        address: Option<HsId>,
    },
}

pub fn run(args: Args) -> Result<()> {
    let connect = || Controller::connect(args.torrc.as_deref(), args.defaults_torrc.as_deref());
    let data =
        || tearless_daemon::data_directory(args.torrc.as_deref(), args.defaults_torrc.as_deref());
    match &args.action {
        Action::Grant { circuit, count } => {
            connect()?.grant_passes(*circuit, *count)?;
            writeln!(io::stdout(), "Granted {} to circuit {circuit}.", passes(*count as usize))?;
        }
        Action::Rotate { address } => {
            connect()?.rotate_pass_key(address)?;
            writeln!(io::stdout(), "Rotated the pass key of {address}.")?;
        }
        Action::List { json } => list(&data()?, *json)?,
        Action::Forget { address } => {
            let count = wallet::forget(&data()?, *address)?;
            writeln!(
                io::stdout(),
                "Erased {} from the disk. A wallet in memory lasts until its daemon stops.",
                passes(count)
            )?;
        }
    }
    Ok(())
}

fn passes(count: usize) -> String {
    format!("{count} pass{}", if count == 1 { "" } else { "es" })
}

fn list(data_directory: &Path, as_json: bool) -> Result<()> {
    let entries = wallet::list(data_directory, SystemTime::now())?;
    let rows = entries.iter().map(|entry| {
        let expires = humantime::format_rfc3339_seconds(entry.expires).to_string();
        (entry.address.display_unredacted().to_string(), entry.count, expires)
    });
    let mut out = io::stdout();
    if as_json {
        let row = |(address, count, expires)| json!({ "address": address, "count": count, "expires": expires });
        writeln!(out, "{}", rows.map(row).collect::<serde_json::Value>())?;
    } else if entries.is_empty() {
        writeln!(out, "The wallet in {} holds no passes.", data_directory.display())?;
    } else {
        writeln!(out, "{:<62}  {:>5}  EXPIRES", "ADDRESS", "COUNT")?;
        for (address, count, expires) in rows {
            writeln!(out, "{address}  {count:>5}  {expires}")?;
        }
    }
    Ok(())
}

fn onion_address(text: &str) -> Result<HsId, &'static str> {
    tearless_daemon::parse_address(text).ok_or("that is not an onion address")
}

fn circuit(text: &str) -> Result<u32, &'static str> {
    let from_address = || {
        let address: Ipv6Addr = text.parse().ok()?;
        address.segments().starts_with(&CIRCUIT_PREFIX).then(|| address.to_bits() as u32)
    };
    let circuit = text.parse().ok().or_else(from_address);
    circuit.ok_or("give a number, or an address that starts with fc00:dead:beef:4dad:")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::circuit;

    #[test]
    fn an_address_that_names_no_circuit_is_refused() {
        for text in ["::1", "2001:db8::d3", "127.0.0.1", "4294967296", "d3", ""] {
            assert!(circuit(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_number_and_its_source_address_name_the_same_circuit(id: u32) {
            let address = format!("fc00:dead:beef:4dad::{:x}:{:x}", id >> 16, id & 0xffff);
            prop_assert_eq!((circuit(&address), circuit(&id.to_string())), (Ok(id), Ok(id)));
        }
    }
}
