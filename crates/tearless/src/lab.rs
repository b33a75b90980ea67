//! `tearless lab`: start and end a private network.

use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};
use serde_json::json;
use tearless_lab::{DelayedLinks, Plan, StockTor};

/// Run a private Tor network on loopback
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Start a network, wait until it is usable, and leave it running
    Up(Up),
    /// End the processes that `up` started
    Down {
        /// The directory that was given to `up`
        dir: PathBuf,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// The process that `up` leaves in front of the nodes' ports
    #[command(hide = true)]
    Delay { milliseconds: u64, ports: Vec<u16> },
}

#[derive(Debug, clap::Args)]
struct Up {
    /// Where to keep network.torrc, and the nodes' keys and logs
    dir: PathBuf,
    /// Run the authorities and relays on unmodified tor
    #[arg(long)]
    tor: bool,
    /// The lowest port, of three for each node [default: any that are free]
    #[arg(long, value_name = "PORT")]
    base_port: Option<u16>,
    /// Relays besides the three authorities; two of them are exits
    #[arg(long, value_name = "N", default_value_t = Plan::default().relays)]
    relays: u16,
    /// One-way latency of every link
    #[arg(long, value_name = "MS", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u64).range(..=2000))]
    delay_ms: u64,
    /// Seconds between consensuses; an onion service time period is 24 of these
    #[arg(long, value_name = "SECONDS", default_value_t = Plan::default().vote_interval)]
    vote_interval: u32,
    /// The loopback DNS server that exits ask [default: none, so lookups fail]
    #[arg(long, value_name = "ADDRESS:PORT")]
    resolver: Option<SocketAddrV4>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// Carries out the subcommand.
pub fn run(args: Args) -> Result<()> {
    match args.action {
        Action::Up(args) => up(args),
        Action::Down { dir, json } => {
            let ended = tearless_lab::down(&dir)?;
            if json {
                println!("{}", json!({ "ended": ended }));
            } else {
                println!("Ended {ended} processes.");
            }
            Ok(())
        }
        Action::Delay { milliseconds, ports } => {
            let _links = DelayedLinks::start(Duration::from_millis(milliseconds), &ports)?;
            loop {
                thread::park();
            }
        }
    }
}

fn up(args: Up) -> Result<()> {
    ensure!(args.tor, "only networks of stock tor exist so far; add --tor");
    let plan = Plan {
        relays: args.relays,
        base_port: args.base_port,
        delay: Duration::from_millis(args.delay_ms),
        vote_interval: args.vote_interval,
        resolver: args.resolver,
        ..Plan::default()
    };
    let mut delayer = Command::new(env::current_exe()?);
    delayer.args(["lab", "delay"]);

    let began = Instant::now();
    let running = tearless_lab::up(&StockTor::find()?, &plan, &args.dir, delayer)?;
    let seconds = began.elapsed().as_secs_f64();
    if args.json {
        let report = json!({
            "torrc": running.torrc.to_string_lossy(),
            "nodes": running.nodes,
            "base_port": running.base_port,
            "seconds": seconds,
        });
        println!("{report}");
    } else {
        println!("{} nodes are running, after {seconds:.0} s.", running.nodes);
        println!("To join, add to a torrc:  %include {}", tearless_lab::quote(&running.torrc));
        println!("To end them:              tearless lab down {}", args.dir.display());
    }
    Ok(())
}
