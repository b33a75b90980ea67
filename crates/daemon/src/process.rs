//! The life of the process, from its options to its exit: the user, the directories, the logs, the
//! PID file and the signals.

mod runtime;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) mod sandbox;
mod startup_log;
mod user;
mod verify;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tearless_onion::config::DirectoryLock;
use tearless_torrc::directories::make_private;
use tearless_torrc::{Action, CommandLine, Config, Dump, Report, Severity, Snapshot, Sources};
use tokio::signal::unix::{SignalKind, signal};

use crate::control::{Event, Reconfigure, Signal, Subscribers};
use crate::daemon::{BIND_FAILURE, Daemon, Handle};
use crate::running_config::RunningConfig;
use crate::supervisor::{self, PidFile, detach};
use crate::{drain, logging};
use startup_log::StartupLog;

/// How long a thread that still waits for the disk may hold up the exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const NO_SANDBOX: &str = "Cannot obey Sandbox 1; set it to 0 to run without a sandbox";

/// What the process was asked to do.
struct Invocation {
    sources: Sources,
    /// The mistakes and warnings so far.
    report: Report,
    /// Whether only to check the configuration.
    verify_config: bool,
    /// The command line, with which `RunAsDaemon` starts a copy. An embedded daemon has none, and
    /// stays in the foreground.
    arguments: Option<Vec<OsString>>,
    on_start: OnStart,
}

/// See [`start_embedded`].
type OnStart = Box<dyn FnOnce(Handle) -> LocalBoxFuture<'static, ()>>;

/// Runs the daemon with tor's command-line `arguments` (without the program's name) until it
/// shuts down. Any failure has been logged by the time this returns.
pub fn start(arguments: Vec<OsString>) -> ExitCode {
    let mut report = Report::default();
    let command_line = CommandLine::parse(arguments.iter().cloned(), &mut report);
    if report.errors().is_empty() {
        match &command_line.action {
            Action::HashPassword(hash) => return print(&[hash.to_string()]),
            Action::List(listing) => return print(&listing.lines()),
            Action::DumpConfig(dump) => return dump_config(&command_line.sources, *dump),
            Action::Run | Action::VerifyConfig => {}
        }
    }
    let invocation = Invocation {
        sources: command_line.sources,
        report,
        verify_config: matches!(command_line.action, Action::VerifyConfig),
        arguments: Some(arguments),
        on_start: Box::new(|_| async {}.boxed_local()),
    };
    invocation.run(command_line.console)
}

/// Scripts read the output, so mistakes go to standard error and remarks nowhere.
fn dump_config(sources: &Sources, dump: Dump) -> ExitCode {
    let mut report = Report::default();
    if let Some(snapshot) = Snapshot::new(sources.read(&mut report), &mut report) {
        return print(&snapshot.dump(dump));
    }
    for error in report.errors() {
        let _unread = writeln!(io::stderr(), "tearless: {}", logging::printable(&error));
    }
    ExitCode::FAILURE
}

fn print(lines: &[String]) -> ExitCode {
    let printed = lines.iter().try_for_each(|line| writeln!(io::stdout(), "{line}"));
    printed.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Runs the daemon for another command of this program, with only warnings on the console.
/// `on_start` is called on the daemon's runtime once its services are hosted, and must not block.
///
/// The future that it returns is first polled on SIGINT or SIGTERM. The daemon then goes on until
/// that future ends, or until a second such signal.
pub fn start_embedded<F: Future<Output = ()> + 'static>(
    sources: Sources,
    on_start: impl FnOnce(Handle) -> F + 'static,
) -> ExitCode {
    let invocation = Invocation {
        sources,
        report: Report::default(),
        verify_config: false,
        arguments: None,
        on_start: Box::new(|daemon| on_start(daemon).boxed_local()),
    };
    invocation.run(Some(Severity::Warn))
}

impl Invocation {
    fn run(self, console_level: Option<Severity>) -> ExitCode {
        let mut log = StartupLog::new(console_level);
        self.launch(&mut log).unwrap_or_else(|error| {
            if error.downcast_ref::<&str>() == Some(&BIND_FAILURE) {
                let causes: Vec<_> = error.chain().skip(1).map(ToString::to_string).collect();
                log.refuse(&[causes.join(": ")], Some(&format!("{BIND_FAILURE}.")));
            } else {
                log.write(Severity::Err, &format!("{error:#}"));
            }
            ExitCode::FAILURE
        })
    }

    fn launch(mut self, log: &mut StartupLog) -> anyhow::Result<ExitCode> {
        let report = &mut self.report;
        // After a mistake on the command line we cannot be sure which files were meant.
        let settings = report.errors().is_empty().then(|| self.sources.read(report));
        // Who runs the daemon decides which key files it can read, so they are read again below.
        let draft = settings.as_ref().and_then(|all| Config::interpret(all, &mut report.clone()));
        if let Some(draft) = &draft {
            logging::set_time_granularity(draft.options.log_time_granularity);
            if let Some(arguments) = &self.arguments
                && draft.options.run_as_daemon
                && !detach::resume()
            {
                check_can_be_read_twice(&self.sources)?;
                if !self.verify_config {
                    let piped = self.sources.piped.get().map_or(&[][..], |text| text);
                    return detach::start_copy(arguments, piped);
                }
            }
            if draft.options.disable_all_swap {
                runtime::lock_memory().context(
                    "Cannot keep memory out of swap; start as root, or set DisableAllSwap 0",
                )?;
            }
            user::switch(draft)?;
        }
        let snapshot = settings.and_then(|settings| Snapshot::new(settings, report));

        let version = env!("CARGO_PKG_VERSION");
        log.write(Severity::Notice, &format!("Tearless {version} is starting."));
        for (severity, text) in report.notes() {
            log.write(*severity, text);
        }
        let mut errors = report.errors();
        errors.extend(snapshot.iter().flat_map(|snapshot| snapshot.config.directory_faults()));
        let Some(snapshot) = snapshot.filter(|_| draft.is_some() && errors.is_empty()) else {
            log.refuse(&errors, report.tors_words());
            return Ok(ExitCode::FAILURE);
        };
        if !self.verify_config {
            self.run_daemon(snapshot, log)?;
            return Ok(ExitCode::SUCCESS);
        }
        let config = &snapshot.config;
        let mut faults = verify::faults(config);
        // This comes last, since it cannot be undone.
        if config.options.sandbox {
            let obeyed = sandbox::rehearse(config, &self.sources, &self.report).context(NO_SANDBOX);
            faults.extend(obeyed.err().map(|error| format!("{error:#}")));
        }
        if !faults.is_empty() {
            log.refuse(&faults, None);
            return Ok(ExitCode::FAILURE);
        }
        if log.console_level.is_some() {
            // Scripts match tor's words. The exit code carries the verdict if stdout is closed.
            let _ = writeln!(io::stdout(), "Configuration was valid");
        }
        Ok(ExitCode::SUCCESS)
    }

    fn run_daemon(self, snapshot: Snapshot, log: &mut StartupLog) -> anyhow::Result<()> {
        let config = snapshot.config.clone();
        let owner =
            config.options.owning_descriptor.map(supervisor::inherited_socket).transpose()?;
        #[cfg(target_os = "linux")]
        if config.options.disable_debugger_attachment {
            use rustix::process::{DumpableBehavior, set_dumpable_behavior};
            set_dumpable_behavior(DumpableBehavior::NotDumpable).context(
                "Cannot keep debuggers out; set DisableDebuggerAttachment 0 to run anyway",
            )?;
        }
        for (directory, mode) in config.state_directories() {
            if let Some(warning) = make_private(&directory, mode)? {
                log.write(Severity::Warn, &warning);
            }
        }
        // The lock comes first and goes last, so that two daemons leave each other's files alone.
        let directory_lock = DirectoryLock::take(&config.data_directory)?;
        log.open(&config)?;
        let subscribers = Subscribers::default();
        let subscriber = log.logs.clone().subscriber(Some(Arc::new(subscribers.clone())));
        tracing::subscriber::set_global_default(subscriber).context("Cannot start logging")?;
        log.logs.clone().record_panics();
        let _pid_file = config.options.pid_file.as_deref().map(PidFile::write).transpose()?;

        // Every stream takes a file descriptor, and the usual soft limit is 1024.
        let limit = getrlimit(Resource::Nofile);
        let raised = Rlimit { current: limit.maximum, ..limit };
        let _kept_as_it_was = setrlimit(Resource::Nofile, raised);

        if config.options.sandbox {
            sandbox::confine(&config, &self.sources, &self.report).context(NO_SANDBOX)?;
        }
        let running = RunningConfig::new(self.sources, snapshot, &self.report, log.logs.clone());
        let runtime = runtime::start(&config).context("Cannot start threads")?;
        let outcome = runtime.block_on(async {
            let signals = Signals::catch()?;
            let daemon = Daemon::new(running, directory_lock.clone(), subscribers)?;
            let outcome = serve(&daemon, signals, owner, self.on_start).await;
            supervisor::stopping();
            daemon.stop();
            outcome
        });
        runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
        outcome
    }
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod sandbox {
    use tearless_torrc::{Config, Report, Sources};

    pub(super) use self::confine as rehearse;

    pub(super) fn confine(_: &Config, _: &Sources, _: &Report) -> anyhow::Result<()> {
        anyhow::bail!("there is one only for Linux on x86-64 and AArch64")
    }
}

fn check_can_be_read_twice(sources: &Sources) -> anyhow::Result<()> {
    ensure!(
        !sources.is_named_pipe(),
        "RunAsDaemon reads the torrc twice, and this one is a pipe. Send it to -f - instead."
    );
    ensure!(
        sources.piped_defaults.get().is_none_or(Vec::is_empty),
        "RunAsDaemon reads the defaults twice, and these are in a pipe. Put them in a file."
    );
    Ok(())
}

/// The signals that tor obeys.
struct Signals {
    interrupt: tokio::signal::unix::Signal,
    terminate: tokio::signal::unix::Signal,
    hangup: tokio::signal::unix::Signal,
    dump: tokio::signal::unix::Signal,
    debug: tokio::signal::unix::Signal,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
            dump: signal(SignalKind::user_defined1())?,
            debug: signal(SignalKind::user_defined2())?,
        })
    }
}

/// Starts the daemon, and obeys signals until it is to exit.
async fn serve(
    daemon: &Arc<Daemon>,
    mut signals: Signals,
    owner: Option<UnixStream>,
    on_start: OnStart,
) -> anyhow::Result<()> {
    daemon.start().await?;
    if let Some(socket) = owner {
        daemon.answer_owner(tokio::net::UnixStream::from_std(socket)?);
    }
    let embedder = on_start(Handle(daemon.clone()));
    let mut winding_down = std::pin::pin!(async {
        embedder.await;
        let limit = drain::shutdown_wait(&daemon.config.get());
        drain::run(&daemon.services, limit).await;
    });
    let mut stop_signals = 0;
    supervisor::ready();
    while stop_signals < 2 {
        tokio::select! {
            _ = signals.interrupt.recv() => stop_signals += 1,
            _ = signals.terminate.recv() => stop_signals += 1,
            () = &mut winding_down, if stop_signals > 0 => break,
            ending = daemon.ending() => return ending,
            _ = signals.hangup.recv() => {
                let _already_logged = daemon.reload();
            }
            _ = signals.dump.recv() => {
                daemon.reporter.log();
                daemon.subscribers.emit(Event::Signal(Signal::Dump));
            }
            _ = signals.debug.recv() => {
                daemon.config.log_everything();
                daemon.subscribers.emit(Event::Signal(Signal::Debug));
            }
        }
    }
    tracing::info!("Caught a signal; exiting cleanly.");
    Ok(())
}
