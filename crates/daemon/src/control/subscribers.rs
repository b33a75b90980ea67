//! Which controllers have asked for which events, their queues, and the BW event that runs for them
//! (<https://spec.torproject.org/control-spec/commands.html#setevents>).

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tearless_host::{Traffic, lock};
use tearless_onion::inspect::Inspector;
use tearless_torrc::Severity;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::events::{Event, EventType};
use super::reply::{Code, Reply};
use crate::logging::LogListener;

/// A controller that falls this many events behind is disconnected.
pub(super) const MAX_QUEUED: usize = 1024;
/// So is one that falls this many bytes behind, since one event may hold a whole consensus.
const MAX_QUEUED_BYTES: usize = 32 << 20;
const SECOND: Duration = Duration::from_secs(1);
/// As many BW events as tor remembers.
const REMEMBERED_SECONDS: usize = 300;

/// Sends events to the controllers that want them. It never waits, and works from any thread.
#[derive(Clone, Default)]
pub(crate) struct Subscribers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    subscriptions: Mutex<Vec<Weak<Subscription>>>,
    /// The types that any controller wants. Every circuit asks, so reading it takes no lock.
    wanted: AtomicU64,
    /// Notified whenever a controller chooses other events.
    changed: Notify,
}

/// One controller's choice of events.
pub(super) struct Subscription {
    types: Mutex<Vec<EventType>>,
    queue: mpsc::Sender<Queued>,
    /// The bytes that the queue still has room for.
    room: Arc<Semaphore>,
    overflow: Notify,
}

/// An event on its way to one controller.
pub(super) struct Queued {
    pub(super) text: Arc<str>,
    _room: OwnedSemaphorePermit,
}

impl Subscribers {
    /// A subscription to nothing as yet, and the events that it will bring.
    pub(super) fn subscribe(&self) -> (Arc<Subscription>, mpsc::Receiver<Queued>) {
        let (queue, received) = mpsc::channel(MAX_QUEUED);
        let subscription = Arc::new(Subscription {
            types: Mutex::default(),
            queue,
            room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            overflow: Notify::new(),
        });
        let mut all = lock(&self.0.subscriptions);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&subscription));
        (subscription, received)
    }

    /// Makes `types` the events that `subscription` brings.
    pub(super) fn set(&self, subscription: &Subscription, types: Vec<EventType>) {
        let verbose_logs = |types: &[EventType]| {
            [Severity::Debug, Severity::Info].map(|it| types.contains(&EventType::Log(it)))
        };
        let wanted = verbose_logs(&types);
        let earlier = std::mem::replace(&mut *lock(&subscription.types), types);
        self.gather_wishes();
        if verbose_logs(&earlier) != wanted {
            tracing::callsite::rebuild_interest_cache();
        }
        self.0.changed.notify_waiters();
    }

    fn gather_wishes(&self) {
        let all = lock(&self.0.subscriptions);
        let mut wanted = 0;
        for subscription in all.iter().filter_map(Weak::upgrade) {
            lock(&subscription.types).iter().for_each(|event_type| wanted |= event_type.bit());
        }
        self.0.wanted.store(wanted, Relaxed);
    }

    /// The log calls this, so it must not log.
    pub(crate) fn emit(&self, event: Event<'_>) {
        self.emit_reply(event.event_type(), || event.to_reply());
    }

    /// Sends an event of one line. `text` is what follows its name, and is made only if it is wanted.
    pub(crate) fn emit_text(&self, event_type: EventType, text: impl FnOnce() -> String) {
        let reply = || Reply::new(Code::Event, format!("{} {}", event_type.name(), text()));
        self.emit_reply(event_type, reply);
    }

    pub(super) fn emit_reply(&self, event_type: EventType, reply: impl FnOnce() -> Reply) {
        self.emit_floodable(event_type, event_type.can_flood(), reply);
    }

    /// `can_flood` says whether a stranger can cause any number of events like this one.
    pub(super) fn emit_floodable(
        &self,
        event_type: EventType,
        can_flood: bool,
        reply: impl FnOnce() -> Reply,
    ) {
        if !self.want(event_type) {
            return;
        }
        let mut receivers = self.of(event_type);
        // Such events fill only half of a queue, and are then left out. Otherwise a flood would cut
        // off the controller that owns the services.
        if can_flood {
            receivers.retain(|subscription| subscription.queue.capacity() > MAX_QUEUED / 2);
        }
        if receivers.is_empty() {
            return;
        }
        let text: Arc<str> = reply().to_string().into();
        for subscription in receivers {
            if subscription.enqueue(text.clone()).is_none() {
                subscription.overflow.notify_one();
            }
        }
    }

    /// Whether any controller wants events of this type.
    pub(crate) fn want(&self, event_type: EventType) -> bool {
        self.0.wanted.load(Relaxed) & event_type.bit() != 0
    }

    /// Waits until one does.
    pub(crate) async fn wanted(&self, event_type: EventType) {
        loop {
            let changed = self.0.changed.notified();
            if self.want(event_type) {
                return;
            }
            changed.await;
        }
    }

    fn of(&self, event_type: EventType) -> Vec<Arc<Subscription>> {
        let all = lock(&self.0.subscriptions);
        let open = all.iter().filter_map(Weak::upgrade);
        open.filter(|subscription| lock(&subscription.types).contains(&event_type)).collect()
    }
}

impl LogListener for Subscribers {
    fn wants(&self, severity: Severity) -> bool {
        severity >= Severity::Notice || self.want(EventType::Log(severity))
    }

    fn hear(&self, severity: Severity, text: &str) {
        self.emit(Event::Log(severity, text));
    }
}

impl Subscription {
    /// Returns `None` if there is no room.
    fn enqueue(&self, text: Arc<str>) -> Option<()> {
        let room = self.room.clone().try_acquire_many_owned(text.len().try_into().ok()?).ok()?;
        self.queue.try_send(Queued { text, _room: room }).ok()
    }

    /// Waits until an event has been lost for want of room.
    pub(super) async fn overflowed(&self) {
        self.overflow.notified().await;
    }
}

/// The traffic in the latest BW events, for `bw-event-cache`. As in tor, it is sampled only while a
/// controller has asked for that event.
#[derive(Clone, Default)]
pub(crate) struct TrafficHistory(Arc<Mutex<VecDeque<Traffic>>>);

impl TrafficHistory {
    /// Oldest first.
    pub(super) fn recent(&self) -> Vec<Traffic> {
        lock(&self.0).iter().copied().collect()
    }

    /// Sends and remembers the traffic of each second in which it is wanted. Never returns.
    pub(crate) async fn record(self, inspector: Inspector, subscribers: Subscribers) {
        loop {
            subscribers.wanted(EventType::Bw).await;
            let mut ticks = interval_at(Instant::now() + SECOND, SECOND);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            let mut before = inspector.traffic();
            while subscribers.want(EventType::Bw) {
                ticks.tick().await;
                let now = inspector.traffic();
                let second =
                    Traffic { read: now.read - before.read, written: now.written - before.written };
                before = now;
                self.remember(second);
                subscribers.emit(Event::Bw(second));
            }
        }
    }

    fn remember(&self, second: Traffic) {
        let mut seconds = lock(&self.0);
        if seconds.len() == REMEMBERED_SECONDS {
            seconds.pop_front();
        }
        seconds.push_back(second);
    }
}
