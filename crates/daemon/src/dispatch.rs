//! Reads the library's one stream of events, and passes each on to the controllers, the metrics and
//! the log.

use std::collections::HashMap;
use std::sync::Arc;

use tearless_onion::events::{self, EventKind, PassEvent, ServiceStep};
use tearless_onion::health::{Cause, Health, State};
use tearless_onion::inspect::Inspector;
use tearless_onion::{HsId, Tor};

use crate::control::{self, Announcer, Event, Subscribers};
use crate::metrics::Exporter;
use crate::notices::{self, Notices};
use crate::services::Services;

/// More than the stream holds. The bound keeps a flood from putting off the catching up for ever.
const MAX_STALE_EVENTS: usize = 8192;

pub(crate) struct Dispatcher {
    events: events::Events,
    inspector: Inspector,
    services: Services,
    subscribers: Subscribers,
    exporter: Arc<Exporter>,
    /// What controllers were last told of each service. They hear of a new state or cause, but not
    /// of a new figure in a problem's text.
    verdicts: HashMap<HsId, (State, Vec<Cause>)>,
    announcer: Announcer,
    notices: Notices,
}

impl Dispatcher {
    /// It will pass on every event from now on.
    pub(crate) fn new(
        tor: &Tor,
        services: Services,
        subscribers: Subscribers,
        exporter: Arc<Exporter>,
    ) -> Self {
        Self {
            events: tor.events(),
            inspector: tor.inspect(),
            announcer: Announcer::new(tor.inspect(), subscribers.clone()),
            notices: Notices::new(services.clone()),
            services,
            subscribers,
            exporter,
            verdicts: HashMap::new(),
        }
    }

    /// Never returns.
    pub(crate) async fn run(self) {
        let outages = notices::tell_of_outages(self.inspector.clone());
        tokio::join!(self.pass_on_events(), outages);
    }

    async fn pass_on_events(mut self) {
        loop {
            let next = tokio::select! {
                biased;
                () = self.announcer.prepare_for_changes() => continue,
                () = self.notices.write_next() => continue,
                next = self.events.next() => next,
            };
            match next {
                Ok(event) => self.pass_on(&event),
                Err(events::Missed(count)) => {
                    tracing::debug!("Controllers and metrics have missed {count} events.");
                    self.catch_up();
                }
            }
        }
    }

    fn pass_on(&mut self, event: &events::Event) {
        self.exporter.observe(event);
        self.tell_controllers(&event.kind);
        match &event.kind {
            EventKind::Health(address, health) => self.notices.note_health(*address, health),
            EventKind::Pass(address, PassEvent::Rotated) => {
                self.notices.note_new_pass_key(*address)
            }
            EventKind::Service(stopped, ServiceStep::Stopped) => {
                self.notices.retain(|address| address != stopped);
            }
            _ => {}
        }
    }

    fn tell_controllers(&mut self, kind: &EventKind) {
        let subscribers = &self.subscribers;
        match kind {
            EventKind::Stream(change) => subscribers.emit(Event::Stream(change)),
            EventKind::StreamTraffic(id, traffic) => {
                control::announce_traffic(subscribers, *id, *traffic)
            }
            EventKind::AddressMapped(mapped) => control::announce_mapping(subscribers, mapped),
            EventKind::RequestWarning(warning) => control::announce_warning(subscribers, warning),
            EventKind::Pass(address, event) => subscribers.emit(Event::OnionPass(*address, event)),
            EventKind::Health(address, health) => self.announce_health(*address, health),
            EventKind::Service(address, ServiceStep::Stopped) => {
                self.verdicts.remove(address);
            }
            other => self.announcer.tell(other),
        }
    }

    fn announce_health(&mut self, address: HsId, health: &Health) {
        let verdict = (health.state, health.causes());
        if self.verdicts.insert(address, verdict.clone()) != Some(verdict) {
            self.subscribers.emit(Event::OnionStatus(address, health));
        }
    }

    /// A flood can push events out of the stream, and is just when a controller needs to hear of a
    /// service's health. So whatever describes a lasting state is read afresh.
    fn catch_up(&mut self) {
        // The events that are still waiting are older than what is about to be read.
        for _ in 0..MAX_STALE_EVENTS {
            let Some(event) = self.events.try_next() else { break };
            self.pass_on(&event);
        }
        self.exporter.forget_stopped_services();
        let told = std::mem::take(&mut self.verdicts);
        for hosted in self.services.all() {
            let address = hosted.service.address();
            self.verdicts.extend(told.get(&address).map(|verdict| (address, verdict.clone())));
            let health = hosted.service.health();
            self.announce_health(address, &health);
            self.notices.note_health(address, &health);
        }
        self.notices.retain(|address| self.verdicts.contains_key(address));
        if let Some(valid_after) = self.inspector.consensus_valid_after() {
            self.announcer.announce_consensus(valid_after);
        }
    }
}
