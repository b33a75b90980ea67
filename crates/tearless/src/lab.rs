//! `tearless lab`: start and end a private network, or run an experiment on one.

pub mod cluster;
pub mod flags;
mod flood;
mod latency;

use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::Result;
use serde_json::json;
use tearless_lab::NetworkConfig;
use tracing_subscriber::filter::LevelFilter;

use flags::{LinkFlags, SoftwareFlags};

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
    /// Flood a service on a network of its own, and count the visitors who still get in
    Flood(flood::Args),
    /// Kill and restart the machines of a cluster, and count the stock visitors who still get in
    Cluster(cluster::Args),
    /// Time every step of publishing a service and connecting to it, on a network of its own
    Latency(Box<latency::Args>),
    /// The process that `up` leaves behind, for our nodes and the links' proxies
    #[command(hide = true)]
    Reside { log: LevelFilter, job: String },
}

#[derive(Debug, clap::Args)]
struct Up {
    /// Where to keep network.torrc, and the nodes' keys and logs
    dir: PathBuf,
    #[command(flatten)]
    software: SoftwareFlags,
    /// The lowest port, of three for each node [default: any that are free]
    #[arg(long, value_name = "PORT")]
    base_port: Option<u16>,
    /// Relays besides the authorities; with --tor or --mixed, two are exits
    #[arg(long, value_name = "N", default_value_t = NetworkConfig::default().relays)]
    relays: u16,
    #[command(flatten)]
    links: LinkFlags,
    /// Vote the public network's parameters; each daemon that joins then needs its own address
    #[arg(long)]
    public_rules: bool,
    /// Seconds between consensuses; an onion service time period is 24 of these
    #[arg(long, value_name = "SECONDS", default_value_t = NetworkConfig::default().vote_interval)]
    vote_interval: u32,
    /// The loopback DNS server that exits ask [default: none, so lookups fail]
    #[arg(long, value_name = "ADDRESS:PORT")]
    resolver: Option<SocketAddrV4>,
    /// What a network of ours writes to DIR/nodes/log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value_t = LevelFilter::WARN)]
    #[arg(conflicts_with_all = ["tor", "mixed"])]
    log: LevelFilter,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// Carries out the subcommand.
pub fn run(args: Args) -> Result<()> {
    match args.action {
        Action::Up(args) => up(args),
        Action::Flood(args) => flood::run(args),
        Action::Cluster(args) => cluster::run(args),
        Action::Latency(args) => latency::run(*args),
        Action::Down { dir, json } => {
            let ended = tearless_lab::down(&dir)?;
            if json {
                println!("{}", json!({ "ended": ended }));
            } else {
                println!("Ended {ended} process{}.", if ended == 1 { "" } else { "es" });
            }
            Ok(())
        }
        Action::Reside { log, job } => {
            let lines = tracing_subscriber::fmt().with_ansi(false).with_writer(io::stderr);
            lines.with_max_level(log).init();
            match tearless_lab::reside(&job)? {}
        }
    }
}

fn up(args: Up) -> Result<()> {
    let config = NetworkConfig {
        relays: args.relays,
        base_port: args.base_port,
        vote_interval: args.vote_interval,
        resolver: args.resolver,
        public_rules: args.public_rules,
        ..NetworkConfig::with_links(args.links.shape(Duration::ZERO))
    };
    let mut resident = Command::new(env::current_exe()?);
    resident.args(["lab", "reside", &args.log.to_string()]);

    let began = Instant::now();
    let running = tearless_lab::up(&args.software.find()?, &config, &args.dir, resident)?;
    let seconds = began.elapsed().as_secs_f64();
    if args.json {
        let report = json!({
            "torrc": running.torrc.to_string_lossy(),
            "nodes": running.nodes,
            "base_port": running.base_port,
            "gateway_port": running.gateway_port,
            "seconds": seconds,
        });
        println!("{report}");
    } else {
        println!("{} nodes are running, after {seconds:.1} s.", running.nodes);
        println!("To join, add to a torrc:  %include {}", tearless_lab::quote(&running.torrc));
        if let Some(port) = running.gateway_port {
            println!("Relays limit each address, so give every daemon its own N, from 2 to 254.");
            println!("  For tearless, add:      OutboundBindAddress 127.0.0.N");
            println!("  For tor, add:           TCPProxy haproxy 127.0.0.N:{port}");
        }
        println!("To end them:              tearless lab down {}", args.dir.display());
    }
    Ok(())
}
