//! `tearless serve`: the daemon, with one service and its defences on, and no torrc to write.

mod shared;

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::num::NonZeroU16;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tearless_daemon::status::{Cause, Reports, ServiceReport, State};
use tokio::signal::unix::{SignalKind, signal};

use crate::user_state;
use shared::SharedDaemon;

const NO_FILE: &str = "/dev/null";
const STATUS_SOCKET: &str = "tearless-status";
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
    /// Keep the key and separate guards here [default: the key in ~/.local/state/tearless/serve/PORT,
    /// and one set of guards for all ports]
    #[arg(long, value_name = "DIR")]
    data_directory: Option<PathBuf>,
    /// A torrc with more options, such as a private network's [default: none]
    #[arg(short = 'f', long = "torrc-file", value_name = "TORRC")]
    torrc: Option<PathBuf>,
}

/// One port, and the directory that has its key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Site {
    directory: OsString,
    port: NonZeroU16,
    onion_port: NonZeroU16,
}

impl Site {
    fn directory(&self) -> &Path {
        Path::new(&self.directory)
    }

    fn keys(&self) -> PathBuf {
        self.directory().join("service")
    }

    fn options(&self) -> [(&'static str, OsString); 3] {
        [
            ("HiddenServiceDir", self.keys().into()),
            ("HiddenServicePort", format!("{} {}", self.onion_port, self.port).into()),
            ("HiddenServiceOnionPass", "pow".into()),
        ]
    }
}

pub fn run(args: Args) -> ExitCode {
    serve(&args).unwrap_or_else(|error| {
        tell(&format!("tearless: {error:#}"));
        ExitCode::FAILURE
    })
}

fn serve(args: &Args) -> Result<ExitCode> {
    let (site, output) = prepare(args)?;
    let directory = site.directory();
    let lock = user_state::try_lock(directory, "lock");
    let lock = lock.with_context(|| format!("cannot lock {directory:?}"))?;
    let lock = lock.with_context(|| {
        format!("{directory:?} is already being served. Stop the Tearless that uses it.")
    })?;
    if !ignores_hangups() {
        thread::spawn(stop_on_hangup);
    }
    // A port's usual directory may hold a copy of the shared guards, however it is named.
    let parent = |directory: &Path| Some(directory.canonicalize().ok()?.parent()?.to_owned());
    let root = user_state::directory("serve").and_then(|root| root.canonicalize().ok());
    if args.data_directory.is_none() || (root.is_some() && parent(directory) == root) {
        let daemon = SharedDaemon::find(args.torrc.as_deref())?;
        Announcer::start(site.clone(), daemon.directory.clone(), output);
        return daemon.serve(&site);
    }
    // The daemon takes the lock itself, and needs the place of any link to a shared one.
    let _none_there = fs::remove_file(directory.join(STATUS_SOCKET));
    drop(lock);
    Announcer::start(site.clone(), directory.to_owned(), output);
    Ok(tearless_daemon::start(daemon_arguments(args.torrc.as_deref(), directory, &site)))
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
    stop();
}

fn stop() {
    if kill_process(getpid(), Signal::TERM).is_err() {
        std::process::exit(1);
    }
}

/// The directories in which the command's daemons run by default, or once ran.
pub fn directories() -> impl Iterator<Item = PathBuf> {
    all_directories().filter(|directory| !directory.join(STATUS_SOCKET).is_symlink())
}

fn all_directories() -> impl Iterator<Item = PathBuf> {
    let root = user_state::directory("serve");
    root.into_iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path())
}

/// Gives the site, and standard output, which is kept for the address: the daemon's console
/// becomes standard error.
fn prepare(args: &Args) -> Result<(Site, File)> {
    let usual = || Some(user_state::directory("serve")?.join(args.port.to_string()));
    let chosen = args.data_directory.clone().or_else(usual);
    let chosen = chosen.context("there is no home directory; give --data-directory")?;
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&chosen);
    created.with_context(|| format!("cannot create {chosen:?}; give another --data-directory"))?;
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdout(io::stderr())?;
    let directory = std::path::absolute(chosen)?.into();
    Ok((Site { directory, port: args.port, onion_port: args.onion_port }, output.into()))
}

fn daemon_arguments(torrc: Option<&Path>, directory: &Path, site: &Site) -> Vec<OsString> {
    let options: [(&str, OsString); 5] = [
        ("--defaults-torrc", NO_FILE.into()),
        ("-f", torrc.unwrap_or(Path::new(NO_FILE)).into()),
        ("DataDirectory", directory.into()),
        ("SocksPort", "0".into()),
        ("RunAsDaemon", "0".into()),
    ];
    let options = options.into_iter().chain(site.options());
    options.flat_map(|(name, value)| [name.into(), value]).chain(["--hush".into()]).collect()
}

/// Prints the address when it first works, and tells of each change of health.
struct Announcer {
    site: Site,
    output: File,
    /// When the daemon first reported the site.
    began: Option<Instant>,
    is_announced: bool,
    told: Option<(State, Vec<Cause>)>,
}

impl Announcer {
    /// Follows whichever daemon runs in `data_directory`, now or later.
    fn start(site: Site, data_directory: PathBuf, output: File) {
        let mut announcer = Self { site, output, began: None, is_announced: false, told: None };
        thread::spawn(move || {
            loop {
                let _not_running = announcer.follow(&data_directory);
                thread::sleep(RETRY);
            }
        });
    }

    fn follow(&mut self, data_directory: &Path) -> Result<()> {
        let mut reports = Reports::open(data_directory)?;
        loop {
            let report = reports.receive()?;
            // The file is written when the service is opened.
            let hostname = fs::read_to_string(self.site.keys().join("hostname"))?;
            if let Some(service) = report.services.iter().find(|it| it.address == hostname.trim()) {
                self.take_in(service);
            }
        }
    }

    fn take_in(&mut self, service: &ServiceReport) {
        let Site { directory, port, onion_port } = &self.site;
        let began = *self.began.get_or_insert_with(|| {
            tell(&format!("Publishing 127.0.0.1:{port}. Its key is in {directory:?}."));
            Instant::now()
        });
        let causes: Vec<_> = service.problems.iter().map(|problem| problem.cause).collect();
        let verdict = Some((service.state, causes.clone()));
        if !self.is_announced && service.state != State::Down && !is_half_published(service) {
            let port = if onion_port.get() == 80 { "".into() } else { format!(":{onion_port}") };
            let _unread = self.output.write_all(format!("{}{port}\n", service.address).as_bytes());
            self.is_announced = true;
            self.told = verdict;
        } else if self.told != verdict
            && (self.is_announced || causes == [Cause::Backend] || began.elapsed() > QUIET_START)
        {
            let colon = if causes.is_empty() { "" } else { ": " };
            tell(&format!("The service is {}{colon}{}.", service.state, service.summary()));
            self.told = verdict;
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
