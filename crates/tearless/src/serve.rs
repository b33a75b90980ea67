//! `tearless serve`: hosts one local server with every defence on, and with no torrc to write.
//!
//! It embeds the daemon, so that `tearless status`, `tearless disconnect` and the options of `-f`
//! work as they do anywhere else.

mod progress;
mod shared;
mod site;
mod target;

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::num::NonZeroU16;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::user_state;
use progress::Announcer;
use shared::SharedDaemon;
use site::{STATUS_SOCKET, Site, all_directories, stop_process};
use target::Target;

/// Host a local server as an onion service, with proof of work and Onion Pass on
#[derive(clap::Args)]
#[command(after_help = "The address goes to standard output once visitors can reach it. It stays \
                        the same for as long as the directory is kept.")]
pub struct Args {
    /// What is served: a PORT on 127.0.0.1, HOST:PORT, or unix:PATH. It is reached without Tor
    target: Target,
    /// The port that visitors connect to
    #[arg(long, value_name = "PORT", default_value = "80")]
    onion_port: NonZeroU16,
    /// Keep the key and separate guards here [default: the key in ~/.local/state/tearless/serve/TARGET,
    /// and one set of guards for all ports]
    #[arg(long, value_name = "DIR")]
    data_directory: Option<PathBuf>,
    /// A torrc with more options, such as a private network's [default: none]
    #[arg(short = 'f', long = "torrc-file", value_name = "TORRC")]
    torrc: Option<PathBuf>,
}

pub fn run(args: Args) -> ExitCode {
    serve(&args).unwrap_or_else(|error| {
        let _unread = writeln!(io::stderr(), "tearless: {error:#}");
        ExitCode::FAILURE
    })
}

fn serve(args: &Args) -> Result<ExitCode> {
    let site = make_site(args)?;
    let directory = site.directory();
    let lock = user_state::try_lock(directory, "lock");
    let lock = lock.with_context(|| format!("cannot lock {directory:?}"))?;
    let lock = lock.with_context(|| {
        format!("{directory:?} is already being served. Stop the Tearless that uses it.")
    })?;
    if !ignores_hangups() {
        thread::spawn(stop_on_hangup);
    }
    let announcer = Announcer::start(site.clone(), take_stdout()?);
    let torrc = args.torrc.as_deref();
    if args.data_directory.is_none() || is_a_ports_usual_directory(directory) {
        return SharedDaemon::find(torrc)?.serve(&site, lock, announcer);
    }
    // The daemon takes the lock itself, and its socket takes the place of any link to a shared one.
    let _none_there = fs::remove_file(directory.join(STATUS_SOCKET));
    drop(lock);
    let sources = site.daemon_sources(torrc, directory);
    Ok(tearless_daemon::start_embedded(sources, move |daemon| {
        tokio::spawn(announcer.follow(daemon, site));
        std::future::ready(())
    }))
}

fn make_site(args: &Args) -> Result<Site> {
    let usual = || Some(user_state::directory("serve")?.join(&args.target.directory_name));
    let chosen = args.data_directory.clone().or_else(usual);
    let chosen = chosen.context("there is no home directory; give --data-directory")?;
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&chosen);
    created.with_context(|| format!("cannot create {chosen:?}; give another --data-directory"))?;
    Ok(Site::new(std::path::absolute(chosen)?, args.target.clone(), args.onion_port))
}

/// Keeps standard output for the address. The daemon's console goes to standard error instead.
fn take_stdout() -> Result<File> {
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdout(io::stderr())?;
    Ok(output.into())
}

/// Such a directory may hold a copy of the shared guards, so however it was named it must not have
/// a daemon of its own.
fn is_a_ports_usual_directory(directory: &Path) -> bool {
    let root = user_state::directory("serve").and_then(|root| root.canonicalize().ok());
    let Ok(directory) = directory.canonicalize() else { return false };
    root.is_some_and(|root| directory.parent() == Some(&root))
}

/// Whether `nohup` or the like has started us.
fn ignores_hangups() -> bool {
    const SIGHUP_BIT: u64 = 1;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & SIGHUP_BIT != 0)
}

/// To the daemon SIGHUP means a reload, but closing the terminal must not leave the port published.
fn stop_on_hangup() {
    let wait = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        runtime.block_on(async { io::Result::Ok(signal(SignalKind::hangup())?.recv().await) })
    };
    if let Err(error) = wait() {
        let _unread = writeln!(io::stderr(), "tearless: cannot watch the terminal: {error}");
    }
    stop_process();
}

/// The directories in which the command's daemons run by default, or once ran.
pub fn directories() -> impl Iterator<Item = PathBuf> {
    all_directories().filter(|directory| !directory.join(STATUS_SOCKET).is_symlink())
}
