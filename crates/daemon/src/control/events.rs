//! Asynchronous events, and who has asked for them (control-spec, sections 3.4 and 4.1).

use std::sync::{Arc, Mutex, Weak};

use tearless_net::lock;
use tokio::sync::{Notify, mpsc};

use super::reply::{Code, Reply, unrecognized};
use crate::logging::Severity;

/// A controller that falls this many events behind is disconnected.
pub(super) const MAX_QUEUED: usize = 1024;
const MAX_LOG_CHARS: usize = 4096;

/// stem needs the last two. Neither ever occurs: the configuration does not change while the daemon
/// runs, and a relay neither discovers its address nor tests its reachability.
pub(super) const NAMES: [&str; 7] =
    ["NOTICE", "WARN", "ERR", "SIGNAL", "ONIONPASS", "CONF_CHANGED", "STATUS_SERVER"];

/// Sends events to the controllers that want them. It never waits, and works from any thread.
#[derive(Clone, Default)]
pub(crate) struct Events(Arc<Mutex<Vec<Weak<Subscription>>>>);

/// One controller's choice of events.
pub(super) struct Subscription {
    names: Mutex<Vec<&'static str>>,
    queue: mpsc::Sender<Arc<str>>,
    overflow: Notify,
}

impl Events {
    /// A subscription to nothing as yet, and the events that it will bring.
    pub(super) fn subscribe(&self) -> (Arc<Subscription>, mpsc::Receiver<Arc<str>>) {
        let (queue, received) = mpsc::channel(MAX_QUEUED);
        let subscription =
            Arc::new(Subscription { names: Mutex::default(), queue, overflow: Notify::new() });
        let mut all = lock(&self.0);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&subscription));
        (subscription, received)
    }

    /// The log calls this, so it must not log.
    pub(super) fn emit(&self, name: &str, text: &str) {
        debug_assert!(NAMES.contains(&name));
        let mut line: Option<Arc<str>> = None;
        for subscription in lock(&self.0).iter().filter_map(Weak::upgrade) {
            if !lock(&subscription.names).contains(&name) {
                continue;
            }
            let encode = || Reply::new(Code::Event, format!("{name} {text}")).to_string().into();
            if subscription.queue.try_send(line.get_or_insert_with(encode).clone()).is_err() {
                subscription.overflow.notify_one();
            }
        }
    }

    /// Whether log messages of this severity are events.
    pub(crate) fn carries(severity: Severity) -> bool {
        severity >= Severity::Notice
    }

    pub(crate) fn log(&self, severity: Severity, text: &str) {
        if Self::carries(severity) {
            let text: String = text.chars().take(MAX_LOG_CHARS).collect();
            self.emit(&severity.name().to_ascii_uppercase(), &text);
        }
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
        let names = names.collect::<Result<_, _>>()?;
        *lock(&self.names) = names;
        Ok(Reply::ok())
    }

    /// Waits until an event has been lost for want of room.
    pub(super) async fn overflowed(&self) {
        self.overflow.notified().await;
    }
}
