//! `tearless demo`: host a page on a private network, fetch it, and show the way that it came.
//! Then flood a service, without its defences and with them. With `--cluster` it shows a
//! machine of a cluster dying instead.

use std::io::{self, Write};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use tearless_channel::Circuit;
use tearless_lab::cluster::{self, Fault, Fleet};
use tearless_lab::flood::Experiment;
use tearless_lab::{
    Consensus, Daemon, Endpoint, NetworkConfig, PrivateNetwork, Program, Scratch, Software,
    StoreServer, Visitor, log_tail, onion_address, quote, web,
};

use crate::lab::cluster::RELAYS;
use crate::lab::flags::SoftwareFlags;

const PAGE: &str =
    "<!doctype html>\n<title>Tearless</title>\n<h1>Hello from an onion service</h1>\n";
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(120);
const FLOOD_RATE: u32 = 10_000;
const FLOOD_TIMEOUT: Duration = Duration::from_secs(8);

/// Host a page as an onion service on a private network, fetch it, and show who gets in during a flood
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    software: SoftwareFlags,
    /// Stay up until Ctrl-C, and print a curl line that fetches the page
    #[arg(long)]
    keep: bool,
    /// Leave out the floods
    #[arg(long)]
    no_flood: bool,
    /// Instead, serve one address from three machines, and kill one; needs valkey-server or redis-server
    #[arg(long, conflicts_with_all = ["keep", "no_flood"])]
    cluster: bool,
}

/// Runs the demonstration. Its processes and files go away however it ends.
pub fn run(args: Args) -> Result<()> {
    let software = args.software.find()?;
    if args.cluster {
        return show_cluster(&software);
    }
    let ourselves = Program::Tearless(env::current_exe()?);
    let scratch = Scratch::new()?;
    let service_home = scratch.path().join("service");
    let client_home = scratch.path().join("client");
    let keys = scratch.path().join("keys");

    let nodes = match software {
        Software::Ours => "Tearless relays",
        Software::Stock(_) => "stock tor",
        Software::Mixed { .. } => "stock tor and Tearless relays",
    };
    let network = step(&format!("Starting a private network of {nodes} on loopback"), || {
        PrivateNetwork::start_on(
            &software,
            &NetworkConfig { public_rules: true, ..NetworkConfig::default() },
        )
    })?;
    let site = web::serve(Endpoint::Tcp(0), PAGE)?;
    let _service = step(&format!("Hosting {} as an onion service", site.endpoint()), || {
        let lines = [
            format!("HiddenServiceDir {}", quote(&keys)),
            format!("HiddenServicePort 80 {}", site.endpoint()),
        ];
        Daemon::start(&ourselves, network.torrc(), &service_home, &lines)
    })?;
    let address = onion_address(&keys)?;
    let visitor = step("Starting a client", || Visitor::join(&network, client_home))?;
    let page = step(&format!("Fetching http://{address}/"), || {
        web::get(visitor.socks.connect_within(PUBLISH_TIMEOUT, &address, 80)?, &address, "/")
    })
    .with_context(|| {
        let log = log_tail(&service_home.join("log"), 10);
        format!("cannot fetch the page. The service logged:\n{log}\nThe client was told")
    })?;
    ensure!(page == PAGE, "the page arrived changed: {page:?}");
    print!("\n{page}\n{}", describe(&visitor.circuit()?, &network.consensus()?));

    if !args.no_flood {
        show_floods()?;
    }
    if args.keep {
        println!("\nEverything stays up until Ctrl-C. In another terminal, try:\n");
        println!("  curl --socks5-hostname {} http://{address}/", visitor.socks.proxy());
        loop {
            thread::park();
        }
    }
    Ok(())
}

fn show_cluster(software: &Software) -> Result<()> {
    let ourselves = env::current_exe()?;
    let store = step("Starting a store", StoreServer::start)?;
    let config = NetworkConfig { relays: RELAYS, public_rules: true, ..NetworkConfig::default() };
    let network = step("Starting a private network on loopback", || {
        PrivateNetwork::start_on(software, &config)
    })?;
    let mut fleet = step("Starting three machines with one key", || {
        Fleet::cluster(&ourselves, &network, &store.url())
    })?;
    println!("They all serve http://{}/", fleet.address());
    let experiment = cluster::Experiment {
        faults: vec![Fault::KillPublisher],
        clients: 2,
        span: Duration::from_secs(10),
        ..cluster::Experiment::new(Program::Tearless(ourselves))
    };
    let outcome = experiment.run(&network, &mut fleet, &|line| println!("{line}"));
    let outcome = outcome.inspect_err(|_| eprint!("{}", fleet.log_tails()))?;
    println!(
        "\n{}\nMENDED is the time until no directory listed the dead machine.",
        outcome.table()
    );
    Ok(())
}

/// Each flood has a network and a service of its own.
fn show_floods() -> Result<()> {
    println!(
        "\nNow a service on one core gets {FLOOD_RATE} junk requests a second. Visitors wait {} s for \
         the page.\n`work` visitors have no passes, and `pass` visitors have been there before.",
        FLOOD_TIMEOUT.as_secs()
    );
    for (defence, title) in [(false, "defence off"), (true, "proof of work and Onion Pass on")] {
        let experiment = Experiment {
            timeout: FLOOD_TIMEOUT,
            times_recovery: false,
            defence,
            ..Experiment::new(env::current_exe()?, FLOOD_RATE, 5, 20)
        };
        let outcome = step(&format!("\nFlooding, with {title}"), || experiment.run(&|_| {}))?;
        print!("\n{}", outcome.visitors_table());
    }
    Ok(())
}

/// A table of the hops of a client's circuit to an onion service.
fn describe(circuit: &Circuit, consensus: &Consensus) -> String {
    let row = |[role, name, address, handshake, cipher]: [&str; 5]| {
        format!("  {role:<12}{name:<10}{address:<17}{handshake:<16}{cipher}\n")
    };
    let mut table = "It came over this circuit:\n\n".to_owned();
    table += &row(["HOP", "RELAY", "ADDRESS", "HANDSHAKE", "CIPHER"]);
    let path = circuit.path();
    for (index, hop) in circuit.hops().iter().enumerate() {
        let relay = path.get(index);
        let role = match relay {
            None => "service",
            Some(_) if index == 0 => "guard",
            Some(_) if index + 1 == path.len() => "rendezvous",
            Some(_) => "middle",
        };
        let name = relay.and_then(|relay| consensus.nickname(&relay.identity().rsa));
        let address = relay.and_then(|relay| relay.specifiers.addresses().first());
        let address = address.map_or("hidden".to_owned(), ToString::to_string);
        let handshake = hop.key_exchange();
        let cipher = hop.suite.to_string();
        table += &row([role, name.unwrap_or("-"), &address, &handshake, &cipher]);
    }
    table
}

fn step<T>(title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    print!("{title} ... ");
    io::stdout().flush()?;
    let began = Instant::now();
    let outcome = work();
    match outcome {
        Ok(_) => println!("{:.1} s", began.elapsed().as_secs_f64()),
        Err(_) => println!("failed"),
    }
    outcome
}
