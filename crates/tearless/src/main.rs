//! The command line. Anything that is not one of our commands is tor's syntax, for the daemon.

mod demo;
mod equix;
mod key;
mod lab;
mod pass;
mod probe;
mod serve;
mod software;
mod status;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tearless_daemon::VERSION;

const USAGE: &str = "\
tearless [-f FILE] [--defaults-torrc FILE] [--OPTION VALUE]... [--verify-config]
       tearless COMMAND";

const DAEMON_HELP: &str = "\
Without a command, Tearless runs as a daemon and takes tor's flags:
  -f, --torrc-file FILE   Read this torrc; - is standard input [default: /etc/tor/torrc, ~/.torrc]
  --defaults-torrc FILE   Read this file first [default: /etc/tor/torrc-defaults]
  --ignore-missing-torrc  Carry on if the torrc does not exist
  --OPTION VALUE          Set any torrc option; the dashes are optional
  +OPTION VALUE           Add to an option's list rather than replace it
  /OPTION                 Remove an option
  --verify-config         Check the configuration and exit
  --hash-password WORD    Print a value for HashedControlPassword and exit
  --hush, --quiet         Show only warnings, or nothing, unless a Log line says otherwise
  --version               Print the version";

/// Hosts and reaches Tor onion services
#[derive(Parser)]
#[command(name = "tearless", override_usage = USAGE, after_help = DAEMON_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Equix(equix::Args),
    Key(key::Args),
    Lab(lab::Args),
    Pass(pass::Args),
    Probe(probe::Args),
    Serve(serve::Args),
    Status(status::Args),
}

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
    let first = arguments.first().and_then(|first| first.to_str());

    let outcome = if first.is_some_and(|name| name == "help" || Command::has_subcommand(name)) {
        match Cli::parse().command {
            Command::Demo(args) => demo::run(args),
            Command::Equix(args) => equix::run(args),
            Command::Key(args) => key::run(args),
            Command::Lab(args) => lab::run(args),
            Command::Pass(args) => pass::run(args),
            Command::Probe(args) => return probe::run(args),
            Command::Serve(args) => return serve::run(args),
            Command::Status(args) => return status::run(args),
        }
    } else if has("--help") || has("-h") {
        Cli::command().print_help().map_err(Into::into)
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

/// stem parses the first line.
fn print_version() -> io::Result<()> {
    let ours = env!("CARGO_PKG_VERSION");
    writeln!(
        io::stdout(),
        "Tor version {VERSION}.\n\
         This is Tearless {ours}, an independent implementation, not the Tor Project's tor."
    )
}
