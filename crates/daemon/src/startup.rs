//! From the command line to a running daemon: configuration, user, directories, logs and PID file.

mod detach;
pub(crate) mod supervisor;
mod user;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::control::Events;
use crate::current::Current;
use crate::data_directory::Lock;
use crate::logging::{self, Logs, Severity, Sink};
use crate::pid_file::PidFile;
use crate::run::{self, Handle, OnStart};
use tearless_torrc::CommandLine;
use tearless_torrc::Config;
use tearless_torrc::Snapshot;
use tearless_torrc::directories::{PRIVATE_MODE, make_private};
use tearless_torrc::{Report, Sources};

/// Runs the daemon with tor's command-line `arguments` (without the program's name) until it
/// shuts down. Any failure has been logged by the time this returns.
pub fn start(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    start_with(arguments, drop)
}

/// The same, and calls `on_start` once the daemon runs. That must not block.
pub fn start_with(
    arguments: impl IntoIterator<Item = OsString>,
    on_start: impl FnOnce(Handle) + 'static,
) -> ExitCode {
    let arguments: Vec<_> = arguments.into_iter().collect();
    let mut report = Report::default();
    let command_line = CommandLine::parse(arguments.iter().cloned(), &mut report);
    if let Some(hash) = command_line.hashed_password.as_ref().filter(|_| report.errors().is_empty())
    {
        return writeln!(io::stdout(), "{hash}").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let mut log = StartupLog::new(command_line.console);
    launch(command_line, &arguments, report, &mut log, Box::new(on_start)).unwrap_or_else(|error| {
        log.write(Severity::Err, &format!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn launch(
    CommandLine { sources, verify_config, .. }: CommandLine,
    arguments: &[OsString],
    mut report: Report,
    log: &mut StartupLog,
    on_start: OnStart,
) -> anyhow::Result<ExitCode> {
    // After a mistake on the command line we cannot be sure which files were meant.
    let settings = report.errors().is_empty().then(|| sources.read(&mut report));
    // Who runs the daemon decides which key files it can read, so they are read again below.
    let plan = settings.as_ref().and_then(|all| Config::interpret(all, &mut report.clone()));
    if let Some(plan) = &plan {
        logging::set_time_granularity(plan.options.log_time_granularity);
        if plan.options.run_as_daemon && !verify_config && !detach::resume() {
            ensure!(
                !sources.is_named_pipe(),
                "RunAsDaemon reads the torrc twice, and this one is a pipe. Send it to -f - instead."
            );
            ensure!(
                sources.piped_defaults.get().is_none_or(Vec::is_empty),
                "RunAsDaemon reads the defaults twice, and these are in a pipe. Put them in a file."
            );
            return detach::start_copy(arguments, sources.piped.get().map_or(&[], |text| text));
        }
        user::switch(plan)?;
    }
    let view = settings.and_then(|settings| Snapshot::new(settings, &mut report));

    log.write(Severity::Notice, &format!("Tearless {} is starting.", env!("CARGO_PKG_VERSION")));
    for (severity, text) in report.notes() {
        log.write(*severity, text);
    }
    let mut errors = report.errors();
    errors.extend(view.iter().flat_map(|view| view.config.directory_faults()));
    for error in &errors {
        log.write(Severity::Warn, error);
    }
    let view = plan.and(view).filter(|_| errors.is_empty());
    // stem looks for these last three words, and then shows the warning before them instead.
    let view = view.context("The configuration was refused; see warnings above.")?;
    if !verify_config {
        serve(sources, view, &report, log, on_start)?;
    } else if log.console_level.is_some() {
        // Scripts match tor's words. The exit code carries the verdict if stdout is closed.
        let _ = writeln!(io::stdout(), "Configuration was valid");
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(
    sources: Sources,
    view: Snapshot,
    report: &Report,
    log: &mut StartupLog,
    on_start: OnStart,
) -> anyhow::Result<()> {
    let config = view.config.clone();
    #[cfg(target_os = "linux")]
    if config.options.disable_debugger_attachment {
        use rustix::process::{DumpableBehavior, set_dumpable_behavior};
        set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .context("Cannot keep debuggers out; set DisableDebuggerAttachment 0 to run anyway")?;
    }
    for directory in [&config.data_directory, &config.cache_directory] {
        if let Some(warning) = make_private(directory, PRIVATE_MODE)? {
            log.write(Severity::Warn, &warning);
        }
    }
    // The lock comes first, so that a second daemon leaves the first one's files alone.
    let _lock = Lock::take(&config.data_directory)?;
    log.open(&config)?;
    let events = Events::default();
    tracing::subscriber::set_global_default(log.logs.clone().subscriber(Some(events.clone())))
        .context("Cannot start logging")?;
    log.logs.clone().record_panics();
    let _pid_file = config.options.pid_file.as_deref().map(PidFile::write).transpose()?;
    let current = Current::new(sources, view, report, log.logs.clone());
    run::run(current, events, on_start)
}

/// Messages about starting and failing go to the console, where the operator is looking, and to
/// the configured logs once those are open.
struct StartupLog {
    console_level: Option<Severity>,
    backlog: Vec<(Severity, String)>,
    logs: Logs,
}

impl StartupLog {
    fn new(console_level: Option<Severity>) -> Self {
        Self { console_level, backlog: Vec::new(), logs: Logs::new(console_level) }
    }

    fn write(&mut self, severity: Severity, text: &str) {
        if let Some(lowest) = self.console_level {
            Sink::stdout(lowest).write(severity, text);
        }
        self.write_to_sinks(severity, text);
        self.backlog.push((severity, text.to_owned()));
    }

    fn write_to_sinks(&self, severity: Severity, text: &str) {
        let shown = self.console_level.is_some_and(|lowest| severity >= lowest);
        for sink in self.logs.sinks().iter().filter(|sink| !(shown && sink.is_console())) {
            sink.write(severity, text);
        }
    }

    fn open(&mut self, config: &Config) -> anyhow::Result<()> {
        self.logs.switch_to(self.logs.open(&config.logs)?);
        for (severity, text) in std::mem::take(&mut self.backlog) {
            self.write_to_sinks(severity, &text);
        }
        Ok(())
    }
}
