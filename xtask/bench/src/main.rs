//! Runs one benchmark and prints its rows, or runs them all and writes the page.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::{Parser, Subcommand};
use tearless_bench::{
    arm, cgo, crowds, directory, equix, junk, kem, pass, relay, service, store, suite,
};

/// Measure Tearless beside its peers.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// Print the rows as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Every benchmark, into docs/benchmarks.md and the README; it takes about an hour
    All(suite::Options),
    /// AArch64 instructions for CGO and Equi-X under an emulator, beside Arti's
    Arm,
    /// Relay cell encryption, per cell, beside Arti's tor-proto
    Cgo,
    /// A service's circuits and its visitors' waits under load, beside stock tor's
    Crowds {
        #[command(flatten)]
        options: crowds::Options,
        #[command(flatten)]
        executable: Executable,
    },
    /// Paths and memory with a consensus of 9,000 relays
    Directory(Executable),
    /// Checking and solving the proof of work, beside Arti's equix
    Equix,
    /// Refusing junk requests, on one core and on two, beside their bare curve operations
    Junk,
    /// Key encapsulation and three-layer onions, beside the QSOR paper
    Kem {
        /// Also draw the cost of each scheme, as SVG
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
    },
    /// Issuing and checking passes, beside the Onion Pass paper and the bare VOPRF
    Pass {
        /// Also draw the cost of each batch size, as SVG
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
    },
    /// One middle relay's CPU, memory and throughput, beside stock tor's
    Relay(Executable),
    /// An onion service's CPU and memory, beside stock tor's
    Service {
        /// Make this many times 1,000 circuits and 10 services; above 1, tor is left out
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=10))]
        scale: u8,
        #[command(flatten)]
        executable: Executable,
    },
    /// The memory of a daemon with hundreds of services, beside stock tor's
    Services {
        /// How many
        #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u16).range(1..=1000))]
        count: u16,
        #[command(flatten)]
        executable: Executable,
    },
    /// An onion service's memory and file descriptors through rounds of visits and floods
    Soak {
        /// For how long
        #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u16).range(10..=1440))]
        minutes: u16,
        #[command(flatten)]
        executable: Executable,
    },
    /// What 30 machines and a million spent passes cost a cluster's store
    Store,
}

/// The program that a benchmark of a whole process measures.
#[derive(clap::Args)]
struct Executable {
    /// Measure this executable [default: the one that was built beside this program]
    #[arg(long, value_name = "FILE")]
    tearless: Option<PathBuf>,
}

impl Executable {
    fn path(self) -> anyhow::Result<PathBuf> {
        let Some(path) = self.tearless else { return built_tearless() };
        path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
    }
}

fn built_tearless() -> anyhow::Result<PathBuf> {
    let path = env::current_exe()?.with_file_name("tearless");
    anyhow::ensure!(
        path.is_file(),
        "there is no {}; run this through `cargo xtask bench`, which builds it",
        path.display()
    );
    Ok(path)
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    if cfg!(debug_assertions) {
        eprintln!("warning: this is a debug build, so the figures mean little; add --release");
    }
    let report = match arguments.benchmark {
        Benchmark::All(options) => return suite::run(&options, built_tearless),
        Benchmark::Arm => arm::run()?,
        Benchmark::Cgo => cgo::run(),
        Benchmark::Crowds { options, executable } => crowds::run(&executable.path()?, &options)?,
        Benchmark::Directory(executable) => directory::run(&executable.path()?)?,
        Benchmark::Equix => equix::run(),
        Benchmark::Junk => junk::run()?,
        Benchmark::Kem { plot } => kem::run(plot.as_deref())?,
        Benchmark::Pass { plot } => pass::run(plot.as_deref())?,
        Benchmark::Relay(executable) => relay::run(&executable.path()?)?,
        Benchmark::Service { scale, executable } => {
            service::run(&executable.path()?, scale.into())?
        }
        Benchmark::Services { count, executable } => {
            service::many::run(&executable.path()?, count.into())?
        }
        Benchmark::Soak { minutes, executable } => service::soak(&executable.path()?, minutes)?,
        Benchmark::Store => store::run()?,
    };
    if arguments.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(())
}
