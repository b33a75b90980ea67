//! tor's log, fed by `tracing`.
//!
//! In our crates `error!`, `warn!`, `info!`, `debug!` and `trace!` are tor's err, warn, notice,
//! info and debug.

mod sink;

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tearless_host::lock;
use tearless_torrc::{Log, Severity};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub(crate) use sink::{LOG_FILE_MODE, Sink, printable, set_time_granularity};

/// Takes log messages besides the configured logs, as controllers do.
pub(crate) trait LogListener: Send + Sync {
    /// Whether it may want messages of this severity. `tracing` caches the answer, so call
    /// [`tracing::callsite::rebuild_interest_cache`] when it changes.
    fn wants(&self, severity: Severity) -> bool;

    /// Takes one message. It must not log.
    fn hear(&self, severity: Severity, text: &str);
}

/// Other people's crates rank lower: their messages are not meant for the operator, and their
/// errors are not fatal.
fn severity_of(metadata: &Metadata<'_>) -> Option<Severity> {
    match (metadata.target().starts_with("tearless"), *metadata.level()) {
        (true, Level::ERROR) => Some(Severity::Err),
        (true, Level::WARN) | (false, Level::ERROR) => Some(Severity::Warn),
        (true, Level::INFO) => Some(Severity::Notice),
        (true, Level::DEBUG) | (false, Level::WARN | Level::INFO) => Some(Severity::Info),
        (true, _) | (false, Level::DEBUG) => Some(Severity::Debug),
        (false, _) => None,
    }
}

/// The open logs, which can be exchanged while the daemon runs.
#[derive(Clone, Default)]
pub(crate) struct Logs {
    sinks: Arc<Mutex<Arc<[Sink]>>>,
    /// The lowest severity on standard output when there is no `Log` line. `None` is `--quiet`.
    console: Option<Severity>,
}

impl Logs {
    pub(crate) fn new(console: Option<Severity>) -> Self {
        Self { sinks: Arc::default(), console }
    }

    /// Opens `logs`, without using them yet.
    pub(crate) fn open(&self, logs: &[Log]) -> anyhow::Result<Arc<[Sink]>> {
        if logs.is_empty() {
            return Ok(self.console.map(Sink::stdout).into_iter().collect());
        }
        logs.iter().map(Sink::open).collect()
    }

    pub(crate) fn switch_to(&self, sinks: Arc<[Sink]>) {
        *lock(&self.sinks) = sinks;
        tracing::callsite::rebuild_interest_cache();
    }

    /// Makes the open logs take every severity, or only those of their `Log` lines again.
    pub(crate) fn take_everything(&self, takes: bool) {
        self.sinks().iter().for_each(|sink| sink.take_everything(takes));
        tracing::callsite::rebuild_interest_cache();
    }

    pub(crate) fn sinks(&self) -> Arc<[Sink]> {
        lock(&self.sinks).clone()
    }

    /// Makes panics show in the logs: under a supervisor or `RunAsDaemon`, nobody may be reading
    /// standard error. The message is left out, since it can quote what a visitor sent.
    pub(crate) fn record_panics(self) {
        let usual = std::panic::take_hook();
        let count = AtomicU64::new(0);
        std::panic::set_hook(Box::new(move |panic| {
            // A peer may be able to cause any number of them.
            let count = count.fetch_add(1, Relaxed) + 1;
            if count.is_power_of_two() {
                usual(panic);
                let place = panic.location().map(ToString::to_string).unwrap_or_default();
                let text = format!("Panic {count}, at {place}. This is a bug; please report it.");
                // `tracing` would take the controllers' locks, which this thread may hold.
                self.sinks().iter().for_each(|sink| sink.write(Severity::Warn, &text));
            }
        }));
    }

    /// A subscriber that writes each event to the logs and to `listener`, if they want it.
    pub(crate) fn subscriber(
        self,
        listener: Option<Arc<dyn LogListener>>,
    ) -> impl Subscriber + Send + Sync {
        tracing_subscriber::registry().with(TorLog { logs: self, listener })
    }
}

/// Logs at a severity that is known only at run time.
pub(crate) fn write(severity: Severity, text: &str) {
    match severity {
        Severity::Debug => tracing::trace!("{text}"),
        Severity::Info => tracing::debug!("{text}"),
        Severity::Notice => tracing::info!("{text}"),
        Severity::Warn => tracing::warn!("{text}"),
        Severity::Err => tracing::error!("{text}"),
    }
}

struct TorLog {
    logs: Logs,
    listener: Option<Arc<dyn LogListener>>,
}

impl TorLog {
    fn wants(&self, severity: Severity) -> bool {
        self.logs.sinks().iter().any(|sink| sink.wants(severity))
            || self.listener.as_ref().is_some_and(|listener| listener.wants(severity))
    }
}

impl<S: Subscriber> Layer<S> for TorLog {
    // `tracing` caches this answer for each call site.
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        !metadata.is_span() && severity_of(metadata).is_some_and(|severity| self.wants(severity))
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(match Severity::ALL.into_iter().find(|&severity| self.wants(severity)) {
            Some(Severity::Debug) => LevelFilter::TRACE,
            Some(Severity::Info) => LevelFilter::DEBUG,
            Some(Severity::Notice) => LevelFilter::INFO,
            Some(Severity::Warn) => LevelFilter::WARN,
            Some(Severity::Err) => LevelFilter::ERROR,
            None => LevelFilter::OFF,
        })
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Some(severity) = severity_of(event.metadata()) else { return };
        let mut text = EventText::default();
        event.record(&mut text);
        let text = text.message + &text.fields;
        for sink in self.logs.sinks().iter() {
            sink.write(severity, text.trim_start());
        }
        if let Some(listener) = &self.listener {
            listener.hear(severity, text.trim_start());
        }
    }
}

#[derive(Default)]
struct EventText {
    message: String,
    fields: String,
}

impl Visit for EventText {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // A value that fails to format leaves the rest of the line worth having.
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::ops::RangeInclusive;

    use tearless_torrc::Destination;
    use tracing::{debug, error, info, trace, warn};

    use super::*;

    /// The lines that `events` logs, without their times.
    fn logged(severities: RangeInclusive<Severity>, events: impl FnOnce()) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        let logs = Logs::default();
        let destination = Destination::File(path.clone());
        logs.switch_to(logs.open(&[Log { severities, destination, truncates: false }]).unwrap());
        tracing::subscriber::with_default(logs.subscriber(None), events);
        let text = std::fs::read_to_string(path).unwrap();
        text.lines().map(|line| line["Dec 25 09:56:01.123 ".len()..].to_owned()).collect()
    }

    /// In a process of its own, since that has one hook for all threads.
    #[test]
    fn panics_are_logged_ever_more_rarely_and_without_their_messages() {
        const LOG: &str = "TEARLESS_TEST_PANIC_LOG";
        if let Some(path) = std::env::var_os(LOG) {
            let logs = Logs::default();
            let destination = Destination::File(path.into());
            let severities = Severity::Notice..=Severity::Err;
            logs.switch_to(
                logs.open(&[Log { severities, destination, truncates: false }]).unwrap(),
            );
            logs.record_panics();
            return (0..9).for_each(|_| drop(std::panic::catch_unwind(|| panic!("secret"))));
        }
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap()]);
        assert!(command.env(LOG, log.path()).output().unwrap().status.success());
        let text = std::fs::read_to_string(log.path()).unwrap();
        assert!(text.lines().count() == 4 && !text.contains("secret"), "{text}");
        assert!(text.contains("[warn] Panic 8, at crates/daemon/src/logging.rs:"), "{text}");
    }

    // One test, because `tracing` keeps its maximum level and call-site cache for the process.
    #[test]
    fn events_map_to_tors_severities_and_unwanted_ones_are_not_evaluated() {
        let everything = logged(Severity::Debug..=Severity::Err, || {
            error!("a");
            warn!("b");
            info!(port = 80, "c");
            debug!("d");
            trace!("e");
            error!(target: "tor_guardmgr", "f");
            warn!(target: "tor_guardmgr", "g");
            info!(target: "tor_guardmgr", "h");
            debug!(target: "tor_guardmgr", "i");
            trace!(target: "tor_guardmgr", "j");
        });
        assert_eq!(
            everything.join(" "),
            "[err] a [warn] b [notice] c port=80 [info] d [debug] e \
             [warn] f [info] g [info] h [debug] i"
        );

        let mut evaluated = 0;
        let mut count = || {
            evaluated += 1;
            evaluated
        };
        let some = logged(Severity::Notice..=Severity::Warn, || {
            error!("{}", count());
            debug!("{}", count());
            info!(target: "rustls", "{}", count());
            info!("{}", count());
        });
        assert_eq!(some, ["[notice] 1"]);
    }
}
