//! Asynchronous events, and who has asked for them (control-spec, sections 3.4 and 4.1).

use std::sync::{Arc, Mutex, Weak};

use tearless_host::lock;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};

use super::reply::{Code, Line, Reply, unrecognized};
use crate::logging::Severity;

/// A controller that falls this many events behind is disconnected.
pub(super) const MAX_QUEUED: usize = 1024;
/// The same in bytes, since one event may hold a whole configuration or consensus.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// A stranger can cause these in any number. So they fill only half of a queue and are then left out,
/// or a flood would cut off the controller that owns the services.
const EXPENDABLE: [&str; 9] =
    ["CIRC", "STREAM", "BW", "DEBUG", "INFO", "NOTICE", "WARN", "ERR", "ONIONPASS"];
const MAX_LOG_CHARS: usize = 4096;

/// The last three never occur, but stem and txtorcon ask for them: a relay neither discovers its
/// address nor tests its reachability, and the client maps no addresses.
pub(super) const NAMES: [&str; 19] = [
    "CIRC",
    "STREAM",
    "BW",
    "DEBUG",
    "INFO",
    "NOTICE",
    "WARN",
    "ERR",
    "SIGNAL",
    "CONF_CHANGED",
    "STATUS_CLIENT",
    "NEWCONSENSUS",
    "HS_DESC",
    "HS_DESC_CONTENT",
    "ONIONPASS",
    "ONION_STATUS",
    "STATUS_GENERAL",
    "STATUS_SERVER",
    "ADDRMAP",
];

/// Sends events to the controllers that want them. It never waits, and works from any thread.
#[derive(Clone, Default)]
pub(crate) struct Events(Arc<Mutex<Vec<Weak<Subscription>>>>);

/// One controller's choice of events.
pub(super) struct Subscription {
    names: Mutex<Vec<&'static str>>,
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

impl Events {
    /// A subscription to nothing as yet, and the events that it will bring.
    pub(super) fn subscribe(&self) -> (Arc<Subscription>, mpsc::Receiver<Queued>) {
        let (queue, received) = mpsc::channel(MAX_QUEUED);
        let room = Semaphore::new(MAX_QUEUED_BYTES).into();
        let subscription = Arc::new(Subscription {
            names: Mutex::default(),
            queue,
            room,
            overflow: Notify::new(),
        });
        let mut all = lock(&self.0);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&subscription));
        (subscription, received)
    }

    /// The log calls this, so it must not log.
    pub(crate) fn emit(&self, name: &str, text: &str) {
        self.emit_with(name, || text.to_owned());
    }

    /// The same, if the text is worth making only when it is wanted.
    pub(super) fn emit_with(&self, name: &str, text: impl FnOnce() -> String) {
        self.send(name, || Reply::new(Code::Event, format!("{name} {}", text())));
    }

    /// An event of several lines, which ends with `OK`.
    pub(super) fn emit_lines(&self, name: &str, lines: impl FnOnce() -> Vec<Line>) {
        self.send(name, || Reply::new(Code::Event, "OK").after(lines()));
    }

    fn send(&self, name: &str, event: impl FnOnce() -> Reply) {
        debug_assert!(NAMES.contains(&name));
        let mut subscribers = self.subscribers(name);
        if EXPENDABLE.contains(&name) {
            subscribers.retain(|subscription| subscription.queue.capacity() > MAX_QUEUED / 2);
        }
        if subscribers.is_empty() {
            return;
        }
        let text: Arc<str> = event().to_string().into();
        for subscription in subscribers {
            if subscription.enqueue(text.clone()).is_none() {
                subscription.overflow.notify_one();
            }
        }
    }

    fn subscribers(&self, name: &str) -> Vec<Arc<Subscription>> {
        let wants = |subscription: &Arc<Subscription>| lock(&subscription.names).contains(&name);
        lock(&self.0).iter().filter_map(Weak::upgrade).filter(wants).collect()
    }

    pub(crate) fn is_wanted(&self, name: &str) -> bool {
        !self.subscribers(name).is_empty()
    }

    /// Whether log messages of this severity may be events.
    pub(crate) fn carries(&self, severity: Severity) -> bool {
        severity >= Severity::Notice || self.is_wanted(log_event(severity))
    }

    pub(crate) fn log(&self, severity: Severity, text: &str) {
        self.emit_with(log_event(severity), || text.chars().take(MAX_LOG_CHARS).collect());
    }

    /// `changes` are the lines that GETCONF now answers differently.
    pub(crate) fn configuration_changed(&self, changes: Vec<String>) {
        if !changes.is_empty() {
            let lines = std::iter::once("CONF_CHANGED".into()).chain(changes);
            self.emit_lines("CONF_CHANGED", || lines.map(Line::Text).collect());
        }
    }
}

fn log_event(severity: Severity) -> &'static str {
    match severity {
        Severity::Debug => "DEBUG",
        Severity::Info => "INFO",
        Severity::Notice => "NOTICE",
        Severity::Warn => "WARN",
        Severity::Err => "ERR",
    }
}

impl Subscription {
    /// SETEVENTS. An unknown name changes nothing.
    pub(super) fn choose(&self, words: &[&str]) -> Result<Reply, Reply> {
        let find = |word: &&str| {
            let name = NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(word));
            name.ok_or_else(|| Reply::new(Code::UnknownEntity, unrecognized("event", word)))
        };
        let names = words.iter().filter(|word| !word.eq_ignore_ascii_case("EXTENDED")).map(find);
        self.replace(names.collect::<Result<_, _>>()?);
        Ok(Reply::ok())
    }

    pub(super) fn replace(&self, names: Vec<&'static str>) {
        let detail = |names: &[&str]| ["DEBUG", "INFO"].map(|name| names.contains(&name));
        let wanted = detail(&names);
        let earlier = std::mem::replace(&mut *lock(&self.names), names);
        // `tracing` remembers which messages nobody wants.
        if detail(&earlier) != wanted {
            tracing::callsite::rebuild_interest_cache();
        }
    }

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
