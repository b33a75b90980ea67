//! Tells controllers what happens to circuits, links, guards and the directory
//! (<https://spec.torproject.org/control-spec/replies.html#asynchronous-events>).

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use tearless_onion::events::{Detail, EventKind, TransportEvent};
use tearless_onion::inspect::Inspector;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::events::EventType;
use super::relays::{self, Entry};
use super::reply::{Code, Line, Reply};
use super::subscribers::Subscribers;
use super::{circuits, descriptors, status};

const SECOND: Duration = Duration::from_secs(1);

pub(crate) struct Announcer {
    inspector: Inspector,
    subscribers: Subscribers,
    /// The `valid-after` time of the consensus that controllers were last told of.
    consensus: Option<SystemTime>,
    /// The hashes of that one's entries, while a controller wants to know which of them change.
    entries: Option<HashSet<u64>>,
    hasher: RandomState,
}

impl Announcer {
    /// From now on the library makes the events of each circuit only while a controller wants them.
    pub(crate) fn new(inspector: Inspector, subscribers: Subscribers) -> Self {
        let asked = subscribers.clone();
        inspector.follow_circuits_while(move || asked.want(EventType::Circ));
        let asked = subscribers.clone();
        inspector.follow_details_while(move |detail| match detail {
            Detail::Purposes => asked.want(EventType::CircMinor),
            Detail::Traffic => asked.want(EventType::CircBw),
            Detail::Timeouts => asked.want(EventType::BuildTimeoutSet),
            _ => false,
        });
        Self { inspector, subscribers, consensus: None, entries: None, hasher: RandomState::new() }
    }

    /// Passes `kind` on, if it is one of those that it knows.
    pub(crate) fn tell(&mut self, kind: &EventKind) {
        let inspector = &self.inspector;
        let subscribers = &self.subscribers;
        let say = |event_type, text: &dyn Fn() -> String| subscribers.emit_text(event_type, text);
        match kind {
            EventKind::Bootstrap(phase) => {
                say(EventType::StatusClient, &|| status::progress(*phase))
            }
            EventKind::BootstrapProblem(problem) => {
                say(EventType::StatusClient, &|| status::problem(problem));
            }
            EventKind::Status(change) => {
                for (event_type, text) in status::events(*change) {
                    subscribers.emit_text(event_type, || text);
                }
            }
            EventKind::Circuit(change) => {
                say(EventType::Circ, &|| circuits::change(change, inspector));
            }
            EventKind::CircuitPurpose(change) => {
                say(EventType::CircMinor, &|| circuits::purpose_change(change, inspector));
            }
            EventKind::CircuitTraffic(traffic) => {
                say(EventType::CircBw, &|| circuits::traffic(traffic));
            }
            EventKind::BuildTimes(times) => {
                say(EventType::BuildTimeoutSet, &|| status::build_times(times));
            }
            EventKind::Link(link) => {
                if let Some(state) = relays::link_state(&link.status) {
                    say(EventType::OrConn, &|| relays::link_change(link, &state, inspector));
                }
            }
            EventKind::Guard(relay, change) => {
                if let Some(state) = relays::guard_state(*change) {
                    let text = || format!("ENTRY {} {state}", relays::name(relay, inspector));
                    say(EventType::Guard, &text);
                }
            }
            EventKind::BridgeDescriptor(bridge) => {
                say(EventType::NewDesc, &|| relays::name(bridge, inspector));
            }
            EventKind::Transport(TransportEvent::Launched { name, address }) => {
                let text = || format!("client {name} {} {}", address.ip(), address.port());
                say(EventType::TransportLaunched, &text);
            }
            EventKind::Transport(TransportEvent::Log(message)) => {
                say(EventType::PtLog, &|| status::transport_message(message));
            }
            EventKind::Transport(TransportEvent::Status(message)) => {
                say(EventType::PtStatus, &|| status::transport_message(message));
            }
            EventKind::DescriptorCreated(address, id) => {
                say(EventType::HsDesc, &|| descriptors::created(*address, *id));
            }
            EventKind::Descriptor(transfer) => {
                say(EventType::HsDesc, &|| descriptors::step(transfer, inspector));
                if let Some(text) = descriptors::content(transfer) {
                    let heading = || descriptors::content_heading(transfer, inspector);
                    let lines = || text.lines().map(String::from).collect();
                    subscribers.emit_reply(EventType::HsDescContent, || long(heading(), lines()));
                }
            }
            EventKind::Consensus(valid_after) => self.announce_consensus(*valid_after),
            _ => {}
        }
    }

    /// Tells of the consensus that is valid after this time, unless that has been done.
    pub(crate) fn announce_consensus(&mut self, valid_after: SystemTime) {
        if self.consensus.replace(valid_after) == Some(valid_after) {
            return;
        }
        let subscribers = self.subscribers.clone();
        subscribers.emit_text(EventType::StatusClient, || "NOTICE CONSENSUS_ARRIVED".into());
        let all = || long("NEWCONSENSUS".into(), relays::entries(&self.inspector, |_| true));
        subscribers.emit_reply(EventType::NewConsensus, all);
        if !subscribers.want(EventType::Ns) {
            self.entries = None;
            return;
        }
        let changed = self.take_changed_entries();
        if !changed.is_empty() {
            subscribers.emit_reply(EventType::Ns, || long("NS".into(), changed));
        }
    }

    /// Once a controller asks for NS events, notes the entries with which the next consensus is to be
    /// compared. It does not return if they are noted already.
    pub(crate) async fn prepare_for_changes(&mut self) {
        if self.entries.is_some() {
            return std::future::pending().await;
        }
        self.subscribers.wanted(EventType::Ns).await;
        self.take_changed_entries();
    }

    /// The lines of the entries that are new or different since the last call.
    fn take_changed_entries(&mut self) -> Vec<String> {
        let known = self.entries.take().unwrap_or_default();
        let consensus = self.inspector.consensus().unwrap_or_default();
        let mut present = HashSet::new();
        let mut changed = Vec::new();
        for lines in Entry::all_in(&consensus).map(|entry| entry.lines()) {
            let hash = self.hasher.hash_one(&lines);
            present.insert(hash);
            if !known.contains(&hash) {
                changed.extend(lines);
            }
        }
        self.entries = Some(present);
        changed
    }
}

/// An event with lines of data.
fn long(heading: String, lines: Vec<String>) -> Reply {
    Reply::new(Code::Event, "OK").after([Line::Data(heading, lines)])
}

/// Has the circuits report their cells each second in which that is wanted. Never returns.
pub(crate) async fn report_circuit_traffic(inspector: Inspector, subscribers: Subscribers) {
    loop {
        subscribers.wanted(EventType::CircBw).await;
        inspector.forget_circuit_traffic();
        let mut ticks = interval_at(Instant::now() + SECOND, SECOND);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while subscribers.want(EventType::CircBw) {
            ticks.tick().await;
            inspector.report_circuit_traffic().await;
        }
    }
}
