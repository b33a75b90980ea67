//! The `Bootstrapped N%` lines that tools wait for (control-spec, section 5).

use std::sync::Mutex;

use tearless_channel::events::{EventBus, EventKind, Phase};
use tearless_host::lock;

/// tor's percentage, tag and summary of a step.
pub(crate) type Step = (u8, &'static str, &'static str);

pub(crate) const STARTING: Step = (0, "starting", "Starting");
pub(crate) const CONNECTING: Step = (5, "conn", "Connecting to a relay");
pub(crate) const CONNECTED: Step = (15, "handshake_done", "Handshake with a relay done");
pub(crate) const ENOUGH_DIRECTORY: Step =
    (75, "enough_dirinfo", "Loaded enough directory info to build circuits");
pub(crate) const BUILDING: Step = (95, "circuit_create", "Establishing a Tor circuit");
pub(crate) const DONE: Step = (100, "done", "Done");

pub(crate) struct Bootstrap {
    furthest: Mutex<Option<Step>>,
    events: EventBus,
}

impl Bootstrap {
    pub(crate) fn new(events: EventBus) -> Self {
        Self { furthest: Mutex::default(), events }
    }

    /// Reports `step`, unless we have been that far before.
    pub(crate) fn reach(&self, step @ (percent, tag, summary): Step) {
        let mut furthest = lock(&self.furthest);
        if furthest.is_none_or(|furthest| furthest.0 < percent) {
            *furthest = Some(step);
            tracing::info!("Bootstrapped {percent}% ({tag}): {summary}");
            self.events.emit(|| EventKind::Bootstrap(Phase { percent, tag, summary }));
        }
    }

    pub(crate) fn phase(&self) -> Phase {
        let (percent, tag, summary) = lock(&self.furthest).unwrap_or(STARTING);
        Phase { percent, tag, summary }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.phase().percent == DONE.0
    }
}
