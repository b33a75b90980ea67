//! Tracks how far bootstrapping is, and writes the `Bootstrapped N%` lines that tools wait for
//! (<https://spec.torproject.org/control-spec/replies.html>). The numbers and words are tor's.

use std::sync::Mutex;

use tearless_channel::events::{EventBus, EventKind, Phase};
use tearless_host::lock;

pub(crate) const STARTING: Phase = Phase { percent: 0, tag: "starting", summary: "Starting" };
pub(crate) const CONNECTING: Phase =
    Phase { percent: 5, tag: "conn", summary: "Connecting to a relay" };
pub(crate) const CONNECTED: Phase =
    Phase { percent: 15, tag: "handshake_done", summary: "Handshake with a relay done" };
pub(crate) const ENOUGH_DIRECTORY: Phase = Phase {
    percent: 75,
    tag: "enough_dirinfo",
    summary: "Loaded enough directory info to build circuits",
};
pub(crate) const BUILDING: Phase =
    Phase { percent: 95, tag: "circuit_create", summary: "Establishing a Tor circuit" };
pub(crate) const DONE: Phase = Phase { percent: 100, tag: "done", summary: "Done" };

pub(crate) struct Bootstrap {
    furthest: Mutex<Option<Phase>>,
    events: EventBus,
}

impl Bootstrap {
    pub(crate) fn new(events: EventBus) -> Self {
        Self { furthest: Mutex::default(), events }
    }

    /// Reports `phase`, unless we have been that far before.
    pub(crate) fn reach(&self, phase: Phase) {
        let mut furthest = lock(&self.furthest);
        if furthest.is_none_or(|furthest| furthest.percent < phase.percent) {
            *furthest = Some(phase);
            let Phase { percent, tag, summary } = phase;
            tracing::info!("Bootstrapped {percent}% ({tag}): {summary}");
            self.events.emit(|| EventKind::Bootstrap(phase));
        }
    }

    pub(crate) fn phase(&self) -> Phase {
        lock(&self.furthest).unwrap_or(STARTING)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.phase() == DONE
    }
}
