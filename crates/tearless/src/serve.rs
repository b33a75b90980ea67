//! `tearless serve`: the daemon, with one service and its defences on, and no torrc to write.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::num::NonZeroU16;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use rustix::process::{Signal, getpid, kill_process};
use tearless_daemon::status::{Cause, Reports, ServiceReport, State};
use tokio::signal::unix::{SignalKind, signal};

/// Starting takes a while, and what it waits for is worth a line only after this long.
const QUIET_START: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(100);

/// Host a local port as an onion service, with proof of work and Onion Pass on
#[derive(clap::Args)]
#[command(after_help = "The address goes to standard output once visitors can reach it. It stays \
                        the same for as long as the directory is kept.")]
pub struct Args {
    /// The port on 127.0.0.1 that is served
    port: NonZeroU16,
    /// The port that visitors connect to
    #[arg(long, value_name = "PORT", default_value = "80")]
    onion_port: NonZeroU16,
    /// Where the key and the guards are kept [default: ~/.local/state/tearless/serve/PORT]
    #[arg(long, value_name = "DIR")]
    data_directory: Option<PathBuf>,
    /// A torrc with more options, such as a private network's [default: none]
    #[arg(short = 'f', long = "torrc-file", value_name = "TORRC")]
    torrc: Option<PathBuf>,
}

pub fn run(args: Args) -> ExitCode {
    let (directory, output) = match prepare(&args) {
        Ok(prepared) => prepared,
        Err(error) => {
            tell(&format!("tearless: {error:#}"));
            return ExitCode::FAILURE;
        }
    };
    let arguments = daemon_arguments(&args, &directory);
    if !ignores_hangups() {
        thread::spawn(stop_on_hangup);
    }
    thread::spawn(move || {
        loop {
            let _not_up_yet = follow(&args, &directory, &output);
            thread::sleep(RETRY);
        }
    });
    tearless_daemon::start(arguments)
}

/// Whether `nohup` or the like has started us.
fn ignores_hangups() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    ignored
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 == 1)
}

/// To the daemon SIGHUP means a reload, but closing the terminal must not leave the port published.
fn stop_on_hangup() {
    let wait = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        runtime.block_on(async { io::Result::Ok(signal(SignalKind::hangup())?.recv().await) })
    };
    if let Err(error) = wait() {
        tell(&format!("tearless: cannot watch the terminal: {error}"));
    }
    if kill_process(getpid(), Signal::TERM).is_err() {
        std::process::exit(1);
    }
}

/// Those that the command has used by default.
pub fn directories() -> impl Iterator<Item = PathBuf> {
    let entries = root().into_iter().flat_map(fs::read_dir).flatten().flatten();
    entries.map(|entry| entry.path())
}

fn root() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("tearless/serve"))
}

/// Gives the directory, and standard output, which is kept for the address: the daemon's console
/// becomes standard error.
fn prepare(args: &Args) -> Result<(PathBuf, File)> {
    let chosen = args.data_directory.clone().or_else(|| Some(root()?.join(args.port.to_string())));
    let chosen = chosen.context("there is no home directory; give --data-directory")?;
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&chosen);
    created.with_context(|| format!("cannot create {chosen:?}; give another --data-directory"))?;
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdout(io::stderr())?;
    Ok((std::path::absolute(chosen)?, output.into()))
}

fn daemon_arguments(args: &Args, directory: &Path) -> Vec<OsString> {
    let (keys, ports) = (directory.join("service"), format!("{} {}", args.onion_port, args.port));
    let options: [(&str, OsString); 8] = [
        ("--defaults-torrc", "/dev/null".into()),
        ("-f", args.torrc.clone().unwrap_or("/dev/null".into()).into()),
        ("DataDirectory", directory.into()),
        ("SocksPort", "0".into()),
        ("RunAsDaemon", "0".into()),
        ("HiddenServiceDir", keys.into()),
        ("HiddenServicePort", ports.into()),
        ("HiddenServiceOnionPass", "pow".into()),
    ];
    let options = options.into_iter().flat_map(|(name, value)| [name.into(), value]);
    options.chain(["--hush".into()]).collect()
}

/// Prints the address when it first works, and tells of each change of health.
fn follow(args: &Args, directory: &Path, mut output: &File) -> Result<()> {
    let (mut reports, began) = (Reports::open(directory)?, Instant::now());
    let (mut is_announced, mut told) = (false, None);
    // If another daemon has the directory, ours is about to say so and exit.
    if reports.receive()?.pid != std::process::id() {
        return Ok(());
    }
    tell(&format!("Publishing 127.0.0.1:{}. Its key is in {directory:?}.", args.port));
    loop {
        let report = reports.receive()?;
        let service = report.services.first().context("there is no service yet")?;
        let causes: Vec<_> = service.problems.iter().map(|problem| problem.cause).collect();
        let verdict = Some((service.state, causes.clone()));
        if !is_announced && service.state != State::Down && !is_half_published(service) {
            let port = if args.onion_port.get() == 80 {
                "".into()
            } else {
                format!(":{}", args.onion_port)
            };
            let _unread = output.write_all(format!("{}{port}\n", service.address).as_bytes());
            (is_announced, told) = (true, verdict);
        } else if told != verdict
            && (is_announced || causes == [Cause::Backend] || began.elapsed() > QUIET_START)
        {
            let colon = if causes.is_empty() { "" } else { ": " };
            tell(&format!("The service is {}{colon}{}.", service.state, service.summary()));
            told = verdict;
        }
    }
}

/// A visitor who asks only directories that lack the descriptor gives up for a while.
fn is_half_published(service: &ServiceReport) -> bool {
    service.directories.first().is_none_or(|held| held.have * 2 <= held.want)
}

fn tell(text: &str) {
    let _unread = writeln!(io::stderr(), "{text}");
}
