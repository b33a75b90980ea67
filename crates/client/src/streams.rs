//! The requests that have not ended, as controllers list and steer them and events report them
//! (<https://spec.torproject.org/control-spec/replies.html#STREAM>).

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use tearless_channel::events::{
    EventBus, EventKind, StreamChange, StreamEnd, StreamOrigin, StreamStatus,
};
use tearless_channel::{Circuit, Stream};
use tearless_host::{Meter, Traffic, lock};
use tearless_proto::relay::EndReason;
use tokio::sync::Notify;

pub(crate) struct Streams {
    events: EventBus,
    open: Mutex<BTreeMap<u64, Arc<Entry>>>,
    last_id: AtomicU64,
    are_followed: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
}

/// One request, as its task and controllers share it.
pub(crate) struct Entry {
    /// It counts what is read from the application, and written to it.
    pub(crate) meter: Arc<Meter>,
    life: Mutex<Life>,
    has_order: Notify,
}

struct Life {
    latest: StreamChange,
    /// The host and the port before any mapping, from the application or else from a controller.
    target: (Arc<str>, u16),
    order: Option<Order>,
    /// The reason that is given when it is closed.
    end: StreamEnd,
    refusals: u32,
    reported: Traffic,
}

/// What a controller wants done with a request.
pub(crate) enum Order {
    /// It is to be sent on this circuit, or else on one of our choice.
    Attach(Option<Circuit>),
    Close(EndReason),
}

/// Keeps a request listed until it is dropped.
pub(crate) struct Listed {
    streams: Arc<Streams>,
    entry: Arc<Entry>,
    id: u64,
}

impl Streams {
    pub(crate) fn new(events: EventBus) -> Self {
        Self {
            events,
            open: Mutex::default(),
            last_id: AtomicU64::new(0),
            are_followed: OnceLock::new(),
        }
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(crate) fn all(&self) -> Vec<StreamChange> {
        lock(&self.open).values().map(|entry| lock(&entry.life).latest.clone()).collect()
    }

    pub(crate) fn find(&self, id: u64) -> Option<Arc<Entry>> {
        lock(&self.open).get(&id).cloned()
    }

    /// Lists a new request. One that `is_held` can be attached by whoever hears of it.
    pub(crate) fn list(self: &Arc<Self>, new: StreamChange, is_held: bool) -> Listed {
        let id = new.id;
        let life = Life {
            target: (new.host.clone(), new.port),
            latest: new,
            order: None,
            end: StreamEnd::DONE,
            refusals: 0,
            reported: Traffic::default(),
        };
        let entry = Entry { meter: Arc::default(), life: life.into(), has_order: Notify::new() };
        let entry = Arc::new(entry);
        lock(&self.open).insert(id, entry.clone());
        let listed = Listed { streams: self.clone(), entry, id };
        listed.change(|life| {
            self.report(life, StreamStatus::New);
            if is_held {
                self.report(life, StreamStatus::Held);
            }
        });
        listed
    }

    /// Ends a request, and says whether there was one. It is not listed from now on.
    pub(crate) fn close(&self, id: u64, reason: EndReason) -> bool {
        let Some(entry) = lock(&self.open).remove(&id) else { return false };
        lock(&entry.life).order = Some(Order::Close(reason));
        entry.has_order.notify_one();
        true
    }

    pub(crate) fn follow_while(&self, wanted: impl Fn() -> bool + Send + Sync + 'static) {
        self.are_followed.get_or_init(|| Box::new(wanted));
    }

    /// Starts a new count of each stream's traffic, and reports the old one if that `is_wanted`.
    pub(crate) fn restart_counts(&self, is_wanted: bool) {
        let entries: Vec<_> = lock(&self.open).values().cloned().collect();
        for entry in entries {
            self.restart_count(&entry.meter, &mut lock(&entry.life), is_wanted);
        }
    }

    fn restart_count(&self, meter: &Meter, life: &mut Life, is_wanted: bool) {
        let total = meter.traffic();
        let before = std::mem::replace(&mut life.reported, total);
        let new =
            Traffic { read: total.read - before.read, written: total.written - before.written };
        if is_wanted && (new.read > 0 || new.written > 0) {
            self.emit(|| EventKind::StreamTraffic(life.latest.id, new));
        }
    }

    fn report(&self, life: &mut Life, status: StreamStatus) {
        life.latest.status = status;
        self.emit(|| EventKind::Stream(life.latest.clone()));
    }

    fn emit(&self, kind: impl FnOnce() -> EventKind) {
        if self.are_followed.get().is_none_or(|wanted| wanted()) {
            self.events.emit(kind);
        }
    }
}

impl Entry {
    pub(crate) fn target(&self) -> (Arc<str>, u16) {
        lock(&self.life).target.clone()
    }

    /// Changes where the request leads from its next attachment on.
    pub(crate) fn redirect(&self, host: &str, port: Option<u16>) {
        let life = &mut *lock(&self.life);
        life.target = (host.into(), port.unwrap_or(life.target.1));
        if life.latest.status == StreamStatus::Held {
            (life.latest.host, life.latest.port) = life.target.clone();
        }
    }

    /// Has the request start again, if it is held or has had no answer. Says whether it will.
    pub(crate) fn attach(&self, circuit: Option<Circuit>) -> bool {
        let mut life = lock(&self.life);
        let is_waiting = matches!(life.latest.status, StreamStatus::Held | StreamStatus::Sent);
        if !is_waiting || life.order.is_some() {
            return false;
        }
        life.order = Some(Order::Attach(circuit));
        self.has_order.notify_one();
        true
    }
}

impl Listed {
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn entry(&self) -> &Entry {
        &self.entry
    }

    pub(crate) fn origin(&self) -> Arc<StreamOrigin> {
        self.change(|life| life.latest.origin.clone())
    }

    pub(crate) fn is_held(&self) -> bool {
        self.change(|life| life.latest.status == StreamStatus::Held)
    }

    /// Waits for a controller's order. None is lost if the future is dropped.
    pub(crate) async fn next_order(&self) -> Order {
        loop {
            if let Some(order) = self.change(Life::take_order) {
                return order;
            }
            self.entry.has_order.notified().await;
        }
    }

    /// Waits until a controller closes the stream, which is open.
    pub(crate) async fn closed(&self) {
        // An order to attach can cross with the answer that opened the stream, and is too late then.
        loop {
            if let Some(Order::Close(reason)) = self.change(|life| life.order.take()) {
                return self.change(|life| life.end = StreamEnd::Local(reason));
            }
            self.entry.has_order.notified().await;
        }
    }

    /// Reports that `host` has taken the place of the one before, for the reason that `status` gives.
    pub(crate) fn remapped(&self, host: &str, status: StreamStatus) {
        self.change(|life| {
            life.latest.host = host.into();
            self.streams.report(life, status);
        });
    }

    /// Reports that the request is being sent on `circuit`.
    pub(crate) fn sent(&self, circuit: &Circuit) {
        // Tor Browser answers the event by looking for its credentials among the circuits.
        let origin = self.origin();
        if !origin.username.is_empty() || !origin.password.is_empty() {
            circuit.set_socks_login(&origin.username, &origin.password);
        }
        self.change(|life| {
            life.latest.circuit = Some(circuit.id());
            self.streams.report(life, StreamStatus::Sent);
        });
    }

    /// Reports that the request has left its circuit, and waits until it may have another. If it
    /// `is_held` that is never: a controller's order starts it again instead.
    pub(crate) async fn detached(&self, end: StreamEnd, is_held: bool) {
        self.change(|life| {
            self.streams.report(life, StreamStatus::Detached(end));
            life.latest.circuit = None;
            if is_held {
                self.streams.report(life, StreamStatus::Held);
            }
        });
        if is_held {
            std::future::pending::<()>().await;
        }
    }

    /// Counts one more refusal by an exit, and returns how many there have been.
    pub(crate) fn count_refusal(&self) -> u32 {
        self.change(|life| {
            life.refusals += 1;
            life.refusals
        })
    }

    pub(crate) fn succeeded(&self) {
        self.change(|life| self.streams.report(life, StreamStatus::Succeeded));
    }

    /// As in tor, a lookup that fails is only closed.
    pub(crate) fn failed(&self, end: StreamEnd) {
        self.change(|life| {
            life.end = end;
            if !life.latest.is_lookup {
                self.streams.report(life, StreamStatus::Failed(end));
            }
        });
    }

    /// Notes how `stream` came to its end.
    pub(crate) fn ended(&self, stream: &Stream) {
        let end = match stream.end_reason() {
            // A client gives no other reason, and exits and services seldom give this one.
            Some(EndReason::MISC) => StreamEnd::DONE,
            Some(reason) => StreamEnd::Remote(reason),
            None if stream.circuit().is_closed() => StreamEnd::DESTROYED,
            None => StreamEnd::DONE,
        };
        self.change(|life| life.end = end);
    }

    fn change<T>(&self, change: impl FnOnce(&mut Life) -> T) -> T {
        change(&mut lock(&self.entry.life))
    }
}

impl Life {
    /// An order to attach makes the request new again, so that a second one is refused.
    fn take_order(&mut self) -> Option<Order> {
        let order = self.order.take();
        if matches!(order, Some(Order::Attach(_))) {
            self.latest.status = StreamStatus::New;
            self.latest.circuit = None;
            (self.latest.host, self.latest.port) = self.target.clone();
        }
        order
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&self.streams.open).remove(&self.id);
        self.change(|life| {
            self.streams.restart_count(&self.entry.meter, life, true);
            let end = life.end;
            self.streams.report(life, StreamStatus::Closed(end));
        });
    }
}
