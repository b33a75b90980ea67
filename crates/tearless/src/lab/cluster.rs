//! `tearless lab cluster`: measure who gets in while the machines of a cluster die and restart.

use std::env;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use tearless_lab::cluster::{Experiment, Fault, Fleet};
use tearless_lab::{NetworkConfig, PrivateNetwork, Program, StockTor, StoreServer};

/// With fewer, the machines' introduction points would often share a relay, as they hardly do on the
/// public network.
pub const RELAYS: u16 = 16;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// What happens to the machines; give it again for more [default: each in turn]
    #[arg(long, value_parser = PossibleValuesParser::new(Fault::ALL.map(Fault::name)))]
    fault: Vec<String>,
    /// The time over which visits begin, from each fault
    #[arg(long, value_name = "N", default_value_t = 30)]
    #[arg(value_parser = value_parser!(u64).range(1..=900))]
    seconds: u64,
    /// The tor processes that share the visits
    #[arg(long, value_name = "N", default_value_t = 6)]
    #[arg(value_parser = value_parser!(u32).range(1..=50))]
    stock_clients: u32,
    /// One-way latency of every link
    #[arg(long, value_name = "MS", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u64).range(..=25))]
    delay_ms: u64,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let progress = |line: &str| drop(writeln!(io::stderr(), "{line}"));
    let tor = StockTor::find().context("the relays and the visitors are stock tor")?;
    let store = StoreServer::start()?;
    let mut experiment = Experiment {
        span: Duration::from_secs(args.seconds),
        clients: args.stock_clients,
        ..Experiment::new(Program::Stock(tor.clone()))
    };
    if !args.fault.is_empty() {
        let named = |name: &String| Fault::ALL.into_iter().find(|fault| fault.name() == name);
        experiment.faults = args.fault.iter().filter_map(named).collect();
    }

    progress("Starting a private network of stock tor, under the public network's rules");
    let config = NetworkConfig {
        relays: RELAYS,
        delay: Duration::from_millis(args.delay_ms),
        public_rules: true,
        ..NetworkConfig::default()
    };
    let network = PrivateNetwork::start(&tor, &config)?;
    progress("Starting three machines");
    let mut fleet = Fleet::cluster(&env::current_exe()?, &network, &store.url())?;
    let outcome = experiment.run(&network, &mut fleet, &progress);
    let outcome = outcome.inspect_err(|_| progress(&fleet.log_tails()))?;
    if args.json {
        println!("{}", outcome.to_json());
    } else {
        print!("{}", outcome.table());
    }
    Ok(())
}
