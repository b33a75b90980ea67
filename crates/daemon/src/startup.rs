//! From the command line to a running daemon: configuration, directories, logs and the PID file.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, bail};

use crate::command_line::CommandLine;
use crate::config::Config;
use crate::control::Events;
use crate::data_directory::{self, Lock, PRIVATE_MODE};
use crate::logging::{self, Severity, Sink};
use crate::pid_file::PidFile;
use crate::run;
use crate::torrc::Report;

/// Runs the daemon with tor's command-line `arguments` (without the program's name) until it
/// shuts down. Any failure has been logged by the time this returns.
pub fn start(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let mut report = Report::default();
    let command_line = CommandLine::parse(arguments, &mut report);
    if let Some(hash) = command_line.hashed_password.as_ref().filter(|_| report.errors().is_empty())
    {
        return writeln!(io::stdout(), "{hash}").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let mut log = StartupLog::new(command_line.console);
    log.write(Severity::Notice, &format!("Tearless {} is starting.", env!("CARGO_PKG_VERSION")));

    let outcome = configure(&command_line, report, &mut log).and_then(|config| {
        if command_line.verify_config {
            verify(&config, &log)
        } else {
            serve(config, command_line.sources.torrc_path(), &mut log)
        }
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log.write(Severity::Err, &format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn configure(
    command_line: &CommandLine,
    mut report: Report,
    log: &mut StartupLog,
) -> anyhow::Result<Config> {
    // After a mistake on the command line we cannot be sure which files were meant.
    let understood = report.errors().is_empty();
    let config = understood.then(|| Config::load(&command_line.sources, &mut report)).flatten();
    for (severity, text) in report.notes() {
        log.write(*severity, text);
    }
    for error in report.errors() {
        log.write(Severity::Warn, &error);
    }
    // stem looks for these last three words, and then shows the warning before them instead.
    let Some(config) = config else { bail!("The configuration was refused; see warnings above.") };
    Ok(config)
}

fn verify(config: &Config, log: &StartupLog) -> anyhow::Result<()> {
    data_directory::check(&config.data_directory)?;
    data_directory::check(&config.cache_directory)?;
    if log.console_level.is_some() {
        // Scripts match tor's words. The exit code carries the verdict if stdout is closed.
        let _ = writeln!(io::stdout(), "Configuration was valid");
    }
    Ok(())
}

fn serve(config: Config, torrc: Option<PathBuf>, log: &mut StartupLog) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    if config.disable_debugger_attachment {
        use rustix::process::{DumpableBehavior, set_dumpable_behavior};
        set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .context("Cannot keep debuggers out; set DisableDebuggerAttachment 0 to run anyway")?;
    }
    for directory in [&config.data_directory, &config.cache_directory] {
        if let Some(warning) = data_directory::make_private(directory, PRIVATE_MODE)? {
            log.write(Severity::Warn, &warning);
        }
    }
    // The lock comes first, so that a second daemon leaves the first one's files alone.
    let _lock = Lock::take(&config.data_directory)?;
    let sinks = log.open(&config)?;
    let events = Events::default();
    let for_controllers = (!config.control.ports.is_empty()).then(|| events.clone());
    tracing::subscriber::set_global_default(logging::subscriber(sinks, for_controllers))
        .context("Cannot start logging")?;
    let _pid_file = config.pid_file.as_deref().map(PidFile::write).transpose()?;
    run::run(config, torrc, events)
}

/// Messages about starting and failing go to the console, where the operator is looking, and to
/// the configured logs once those are open.
struct StartupLog {
    console_level: Option<Severity>,
    backlog: Vec<(Severity, String)>,
    sinks: Arc<[Sink]>,
}

impl StartupLog {
    fn new(console_level: Option<Severity>) -> Self {
        Self { console_level, backlog: Vec::new(), sinks: Arc::new([]) }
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
        for sink in self.sinks.iter().filter(|sink| !(shown && sink.is_console())) {
            sink.write(severity, text);
        }
    }

    fn open(&mut self, config: &Config) -> anyhow::Result<Arc<[Sink]>> {
        self.sinks = if config.logs.is_empty() {
            self.console_level.map(Sink::stdout).into_iter().collect()
        } else {
            config.logs.iter().map(Sink::open).collect::<Result<_, _>>()?
        };
        for (severity, text) in std::mem::take(&mut self.backlog) {
            self.write_to_sinks(severity, &text);
        }
        Ok(self.sinks.clone())
    }
}
