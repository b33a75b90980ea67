//! Tells the log when a service's health, its pass key or the way to the network changes
//! (`docs/reference/monitoring.md`).
//!
//! The lines name no onion address, no relay and nothing of any visit.

mod pacing;

use std::collections::HashMap;
use std::pin::Pin;
use std::time::Duration;

use tearless_onion::HsId;
use tearless_onion::health::Health;
use tearless_onion::inspect::Inspector;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::services::Services;
use pacing::{Allowance, HealthLines};

/// A guard that is down is no outage if the next one answers within this time.
const LEAST_OUTAGE: Duration = Duration::from_secs(5);

/// The lines about services that are still to be written.
pub(crate) struct Notices {
    services: Services,
    subjects: HashMap<HsId, Subject>,
    /// Set to the time at which the next line may be due, while there is one.
    timer: Option<Pin<Box<Sleep>>>,
}

/// What is still to be said of one service.
struct Subject {
    health: HealthLines,
    has_new_pass_key: bool,
    pass_key_lines: Allowance,
}

impl Subject {
    fn pass_key_due(&self) -> Option<Instant> {
        self.has_new_pass_key.then(|| self.pass_key_lines.next())
    }

    fn due(&self) -> Option<Instant> {
        self.health.due().into_iter().chain(self.pass_key_due()).min()
    }

    fn write(&mut self, name: &str) {
        if let Some(line) = self.health.take_line() {
            tracing::info!("{name} is {line}.");
        }
        if self.pass_key_due().is_some_and(|due| due <= Instant::now()) {
            self.has_new_pass_key = false;
            self.pass_key_lines.spend();
            tracing::info!("{name} issues passes under a new key.");
        }
    }
}

impl Notices {
    pub(crate) fn new(services: Services) -> Self {
        Self { services, subjects: HashMap::new(), timer: None }
    }

    pub(crate) fn note_health(&mut self, address: HsId, health: &Health) {
        self.change(address, |subject| subject.health.note(health));
    }

    pub(crate) fn note_new_pass_key(&mut self, address: HsId) {
        self.change(address, |subject| subject.has_new_pass_key = true);
    }

    /// Forgets the services that `is_hosted` does not pick.
    pub(crate) fn retain(&mut self, is_hosted: impl Fn(&HsId) -> bool) {
        self.subjects.retain(|address, _| is_hosted(address));
    }

    fn change(&mut self, address: HsId, change: impl FnOnce(&mut Subject)) {
        let subject = self.subjects.entry(address).or_insert_with(|| Subject {
            health: HealthLines::new(),
            has_new_pass_key: false,
            pass_key_lines: Allowance::new(),
        });
        change(subject);
        let Some(due) = subject.due() else { return };
        if self.timer.as_ref().is_none_or(|timer| due < timer.deadline()) {
            self.timer = Some(Box::pin(sleep_until(due)));
        }
    }

    /// Waits until lines are due, and writes them. None is lost if the future is dropped.
    pub(crate) async fn write_next(&mut self) {
        match &mut self.timer {
            Some(timer) => timer.await,
            None => std::future::pending().await,
        }
        let now = Instant::now();
        let services = &self.services;
        self.subjects.retain(|address, subject| {
            if subject.due().is_none_or(|due| now < due) {
                return true;
            }
            let name = services.name_of(*address);
            name.inspect(|name| subject.write(name)).is_some()
        });
        let due = self.subjects.values().filter_map(Subject::due).min();
        self.timer = due.map(|due| Box::pin(sleep_until(due)));
    }
}

/// Says when no relay can be reached any more, and when one can again. Never returns.
pub(crate) async fn tell_of_outages(inspector: Inspector) {
    let mut lines = Allowance::new();
    loop {
        inspector.until_outage_is(true).await;
        tokio::select! {
            () = inspector.until_outage_is(false) => continue,
            () = sleep_until(lines.next().max(Instant::now() + LEAST_OUTAGE)) => {}
        }
        let Some(cause) = inspector.outage() else { continue };
        lines.spend();
        tracing::info!(
            "No relay can be reached: {cause}. Check this machine's connection, and any firewall, \
             proxy or bridge. Trying again."
        );
        inspector.until_outage_is(false).await;
        tracing::info!("A relay can be reached again.");
    }
}
