//! The command line. Anything that is not one of our commands is tor's syntax, for the daemon.

mod backup;
mod client;
#[cfg(feature = "lab")]
mod demo;
mod equix;
mod find;
#[cfg(test)]
mod fuzz;
mod key;
#[cfg(feature = "lab")]
mod lab;
#[cfg(not(feature = "lab"))]
mod lab_absent;
#[cfg(test)]
mod layers;
mod manual;
mod pass;
mod probe;
mod serve;
mod status;
mod stop;
mod top;
mod user_state;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tearless_daemon::VERSION;

#[cfg(not(feature = "lab"))]
use crate::{lab_absent as demo, lab_absent as lab};

const USAGE: &str = "\
tearless [-f FILE] [--defaults-torrc FILE] [--OPTION VALUE]... [--verify-config]
       tearless COMMAND";

/// Hosts and reaches Tor onion services
#[derive(Parser)]
#[command(name = "tearless", override_usage = USAGE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Backup(backup::Args),
    Client(client::Args),
    Completions(manual::Completions),
    Demo(demo::Args),
    Disconnect(stop::Disconnect),
    Drain(stop::Drain),
    Equix(equix::Args),
    Key(key::Args),
    Lab(lab::Args),
    Manual(manual::Pages),
    Pass(pass::Args),
    Probe(probe::Args),
    Restore(backup::restore::Args),
    Serve(serve::Args),
    Status(status::Args),
    Top(top::Args),
}

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    // A password may look like a flag.
    let flags = || arguments.iter().take_while(|argument| *argument != "--hash-password");
    let has = |flag: &str| flags().any(|argument| argument == flag);
    let first = arguments.first().and_then(|first| first.to_str());

    let outcome = if first.is_some_and(|name| name == "help" || Command::has_subcommand(name)) {
        let command = match described().try_get_matches().and_then(|it| Cli::from_arg_matches(&it))
        {
            Ok(cli) => cli.command,
            Err(error) if first == Some("probe") => return probe::refuse(&error),
            Err(error) => error.exit(),
        };
        match command {
            Command::Backup(args) => backup::run(args),
            Command::Client(args) => client::run(args),
            Command::Completions(args) => manual::print_completions(args, described()),
            Command::Demo(args) => demo::run(args),
            Command::Disconnect(args) => stop::disconnect(args),
            Command::Drain(args) => stop::drain(args),
            Command::Equix(args) => equix::run(args),
            Command::Key(args) => key::run(args),
            Command::Lab(args) => lab::run(args),
            Command::Manual(args) => manual::write_pages(args, described()),
            Command::Pass(args) => pass::run(args),
            Command::Probe(args) => return probe::run(args),
            Command::Restore(args) => backup::restore::run(args),
            Command::Serve(args) => return serve::run(args),
            Command::Status(args) => return status::run(args),
            Command::Top(args) => top::run(args),
        }
    } else if has("--help") || has("-h") {
        described().print_help().map_err(Into::into)
    } else if has("--version") {
        print_version().map_err(Into::into)
    } else {
        return tearless_daemon::start(arguments);
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "tearless: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn described() -> clap::Command {
    manual::with_daemon_flags(Cli::command())
}

/// stem parses the first line.
fn print_version() -> io::Result<()> {
    let ours = env!("CARGO_PKG_VERSION");
    writeln!(
        io::stdout(),
        "Tor version {VERSION}.\n\
         This is Tearless {ours}, an independent implementation, not the Tor Project's tor."
    )
}
