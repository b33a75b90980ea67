//! `tearless lab flood`: measure who gets in while the lab floods a service of its own.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use clap::{ValueEnum, value_parser};
use tearless_lab::flood::{Experiment, Kind};
use tearless_lab::{Rates, StockTor};

use super::flags::{KILOBITS, bytes_per_second};

/// Buying so many takes two minutes.
const MAX_HOARD: u32 = 500_000;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// What the flood is made of
    #[arg(long, value_enum, default_value_t = Requests::Plain)]
    kind: Requests,
    /// Requests a second
    #[arg(long, value_name = "N", default_value_t = 5000)]
    rate: u32,
    /// The time over which visits begin; the flood goes on until the last has ended
    #[arg(long, value_name = "N", default_value_t = 20)]
    seconds: u32,
    /// What runs the service
    #[arg(long, value_enum, default_value_t = Service::Tearless)]
    service: Service,
    /// Whether the service has proof of work on, and with Tearless passes too
    #[arg(long, value_enum, default_value_t = Defence::On)]
    defence: Defence,
    /// Visits by each class of visitor
    #[arg(long, value_name = "N", default_value_t = 50)]
    #[arg(value_parser = value_parser!(u32).range(50..=1000))]
    visits: u32,
    /// How long stock visitors wait for a raised effort; tor needs about 300
    #[arg(long, value_name = "SECONDS", default_value_t = 15)]
    wait_for_raise: u64,
    /// With --kind paid, the share of one core that makes proofs
    #[arg(long, value_name = "SHARE", default_value_t = 0.5)]
    cores: f64,
    /// With --kind hoarded-pass, the passes bought beforehand [default: enough, up to 500000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_HOARD.into()))]
    hoard: Option<u32>,
    /// One-way latency of every link
    #[arg(long, value_name = "MS", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u64).range(..=200))]
    delay_ms: u64,
    /// Keep the public network's rules, with stock tor as the guards
    #[arg(long)]
    public_rules: bool,
    /// The most that the service can send, over all its connections [default: no cap]
    #[arg(long, value_name = "KBIT/S", value_parser = value_parser!(u64).range(KILOBITS))]
    uplink_kbit: Option<u64>,
    /// The most that the service can receive, over all its connections [default: no cap]
    #[arg(long, value_name = "KBIT/S", value_parser = value_parser!(u64).range(KILOBITS))]
    downlink_kbit: Option<u64>,
    /// After the visits, stall the service's link this long, and make them again
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..))]
    stall: Option<u64>,
    /// The tor processes that share the visits of each stock class, up to 50
    #[arg(long, value_name = "N", default_value_t = 10)]
    stock_clients: u32,
    /// Where to draw service over time
    #[arg(long, value_name = "FILE", default_value = "flood.svg")]
    svg: PathBuf,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Requests {
    /// Well-formed requests with no proof
    Plain,
    /// They decrypt, and fail only at Equi-X
    BadProof,
    /// Valid proofs, as many as --cores can make
    Paid,
    /// Passes that the service never issued
    ForgedPass,
    /// Real passes, and then spent ones
    HoardedPass,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Service {
    Tearless,
    Tor,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Defence {
    On,
    Off,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub fn run(args: Args) -> Result<()> {
    let progress = |line: &str| drop(writeln!(io::stderr(), "{line}"));
    let stock_service = args.service == Service::Tor;
    let tor = match StockTor::find() {
        Err(error) if stock_service => return Err(error),
        Err(error) if args.public_rules => {
            return Err(error.context("with --public-rules the guards are stock tor"));
        }
        found => found.inspect_err(|error| progress(&format!("No stock visitors: {error:#}"))).ok(),
    };
    let experiment = Experiment {
        kind: match args.kind {
            Requests::Plain => Kind::Plain,
            Requests::BadProof => Kind::BadProof,
            Requests::Paid => Kind::Paid(args.cores),
            Requests::ForgedPass => Kind::ForgedPass,
            Requests::HoardedPass => {
                // Stock visitors start late, and the last visit takes a while.
                let seconds =
                    u64::from(args.seconds).saturating_add(args.wait_for_raise.saturating_add(5));
                let enough = seconds.saturating_mul(args.rate.into()).min(MAX_HOARD.into());
                Kind::HoardedPass(args.hoard.unwrap_or(enough as u32))
            }
        },
        wait_for_raise: Duration::from_secs(args.wait_for_raise),
        defence: args.defence == Defence::On,
        delay: Duration::from_millis(args.delay_ms),
        public_rules: args.public_rules,
        service_link: Rates {
            up: args.uplink_kbit.and_then(bytes_per_second),
            down: args.downlink_kbit.and_then(bytes_per_second),
        },
        stall: args.stall.map(Duration::from_secs),
        stock_clients: args.stock_clients,
        tor,
        stock_service,
        ..Experiment::new(env::current_exe()?, args.rate, args.seconds, args.visits)
    };
    if stock_service && experiment.defence && args.wait_for_raise < 300 {
        progress(
            "tor raises its effort after 300 s. To count stock visitors from then on, add --wait-for-raise 330",
        );
    }
    let outcome = experiment.run(&progress)?;

    let kind = name(args.kind);
    let service = name(args.service);
    let defence = name(args.defence);
    let amount = match args.kind {
        Requests::Paid => format!("from {} of a core", args.cores),
        _ => format!("at {} a second", args.rate),
    };
    let title = format!("A {kind} flood {amount} against {service}, defence {defence}");
    if args.json {
        writeln!(io::stdout(), "{}", outcome.json())?;
    } else {
        write!(io::stdout(), "\n{title}:\n\n{outcome}\n")?;
    }
    let svg = args.svg.display();
    fs::write(&args.svg, outcome.plot(&title)?).with_context(|| format!("cannot write {svg}"))?;
    progress(&format!("Drew service over time in {svg}"));
    Ok(())
}
