//! The `Bootstrapped N%` lines that tools wait for (control-spec, section 5).

use std::sync::atomic::{AtomicU8, Ordering};

/// tor's percentage, tag and summary of a step.
pub(crate) type Step = (u8, &'static str, &'static str);

pub(crate) const STARTING: Step = (0, "starting", "Starting");
pub(crate) const CONNECTING: Step = (5, "conn", "Connecting to a relay");
pub(crate) const CONNECTED: Step = (15, "handshake_done", "Handshake with a relay done");
pub(crate) const ENOUGH_DIRECTORY: Step =
    (75, "enough_dirinfo", "Loaded enough directory info to build circuits");
pub(crate) const BUILDING: Step = (95, "circuit_create", "Establishing a Tor circuit");
pub(crate) const DONE: Step = (100, "done", "Done");

/// One more than the highest percentage reported.
#[derive(Default)]
pub(crate) struct Bootstrap(AtomicU8);

impl Bootstrap {
    /// Logs `step`, unless we have been that far before.
    pub(crate) fn reach(&self, (percent, tag, summary): Step) {
        if self.0.fetch_max(percent + 1, Ordering::Relaxed) <= percent {
            tracing::info!("Bootstrapped {percent}% ({tag}): {summary}");
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.0.load(Ordering::Relaxed) > DONE.0
    }
}
