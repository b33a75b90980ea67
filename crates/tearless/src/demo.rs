//! `tearless demo`: host a page on a private network and fetch it.

use std::env;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tearless_lab::{
    Daemon, Endpoint, Network, Plan, Program, Scratch, StockTor, log_tail, onion_address, quote,
    web,
};

const PAGE: &str =
    "<!doctype html>\n<title>Tearless</title>\n<h1>Hello from an onion service</h1>\n";
const PUBLISH_PATIENCE: Duration = Duration::from_secs(120);

/// Host a page as an onion service on a private network, and fetch it
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run the network's authorities and relays on unmodified tor
    #[arg(long)]
    tor: bool,
}

/// Runs the demonstration. Its processes and files go away however it ends.
pub fn run(args: Args) -> Result<()> {
    ensure!(args.tor, "only networks of stock tor exist so far; add --tor");
    let tor = StockTor::find()?;
    let ourselves = Program::Tearless(env::current_exe()?);
    let scratch = Scratch::new()?;
    let [service_home, client_home, keys] =
        ["service", "client", "keys"].map(|name| scratch.path().join(name));

    let network = step("Starting a private network of stock tor on loopback", || {
        Network::start(&tor, &Plan::default())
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
    let client = step("Starting a client", || {
        Daemon::start(&ourselves, network.torrc(), &client_home, &[])
    })?;
    let page = step(&format!("Fetching http://{address}/"), || {
        web::get(client.socks().connect_within(PUBLISH_PATIENCE, &address, 80)?, &address, "/")
    })
    .with_context(|| {
        let [service, client] =
            [&service_home, &client_home].map(|home| log_tail(&home.join("log"), 10));
        format!("cannot fetch the page.\nThe service logged:\n{service}\nThe client:\n{client}")
    })?;
    ensure!(page == PAGE, "the page arrived changed: {page:?}");
    print!("\n{page}");
    Ok(())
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
