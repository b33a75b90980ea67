//! Messages about starting and failing. They go to the console, where the operator is looking, and to
//! the configured logs once those are open.

use tearless_torrc::{Config, Severity};

use crate::logging::{Logs, Sink};

pub(super) struct StartupLog {
    pub(super) console_level: Option<Severity>,
    pub(super) logs: Logs,
    backlog: Vec<(Severity, String)>,
}

impl StartupLog {
    pub(super) fn new(console_level: Option<Severity>) -> Self {
        Self { console_level, backlog: Vec::new(), logs: Logs::new(console_level) }
    }

    pub(super) fn write(&mut self, severity: Severity, text: &str) {
        if let Some(lowest) = self.console_level {
            Sink::stdout(lowest).write(severity, text);
        }
        self.write_to_sinks(severity, text);
        self.backlog.push((severity, text.to_owned()));
    }

    /// Lists the `mistakes` of a configuration, and ends with the two lines that launchers know from
    /// tor. stem reports the last line that does not say "see warnings above", so tor's words must
    /// come after ours.
    pub(super) fn refuse(&mut self, mistakes: &[String], tors_words: Option<&str>) {
        for mistake in mistakes {
            self.write(Severity::Warn, mistake);
        }
        let cause = tors_words.unwrap_or("see warnings above.");
        self.write(Severity::Warn, &format!("Failed to parse/validate config: {cause}"));
        self.write(Severity::Err, "Reading config failed--see warnings above.");
    }

    fn write_to_sinks(&self, severity: Severity, text: &str) {
        let shown = self.console_level.is_some_and(|lowest| severity >= lowest);
        for sink in self.logs.sinks().iter().filter(|sink| !(shown && sink.is_console())) {
            sink.write(severity, text);
        }
    }

    pub(super) fn open(&mut self, config: &Config) -> anyhow::Result<()> {
        self.logs.switch_to(self.logs.open(&config.logs)?);
        for (severity, text) in std::mem::take(&mut self.backlog) {
            self.write_to_sinks(severity, &text);
        }
        Ok(())
    }
}
