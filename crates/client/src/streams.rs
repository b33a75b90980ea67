//! The requests that have not ended, as controllers list them and events report them
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tearless_channel::events::{EventBus, EventKind, StreamChange, StreamStatus};
use tearless_host::lock;
use tearless_proto::relay::EndReason;

pub(crate) struct Streams {
    events: EventBus,
    open: Mutex<BTreeMap<u64, StreamChange>>,
    last_id: AtomicU64,
}

/// Keeps a request listed until it is dropped.
pub(crate) struct Listed {
    streams: Arc<Streams>,
    id: u64,
}

impl Streams {
    pub(crate) fn new(events: EventBus) -> Self {
        Self { events, open: Mutex::default(), last_id: AtomicU64::new(0) }
    }

    pub(crate) fn all(&self) -> Vec<StreamChange> {
        lock(&self.open).values().cloned().collect()
    }

    pub(crate) fn list(self: &Arc<Self>, host: &str, port: u16, is_lookup: bool) -> Listed {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let status = StreamStatus::New;
        let stream = StreamChange { id, host: host.into(), port, is_lookup, circuit: None, status };
        self.events.emit(|| EventKind::Stream(stream.clone()));
        lock(&self.open).insert(id, stream);
        Listed { streams: self.clone(), id }
    }
}

impl Listed {
    pub(crate) fn succeeded(&self, circuit: Option<u64>) {
        self.change(StreamStatus::Succeeded, circuit);
    }

    pub(crate) fn failed(&self, reason: EndReason) {
        self.change(StreamStatus::Failed(reason), None);
    }

    fn change(&self, status: StreamStatus, circuit: Option<u64>) {
        if let Some(stream) = lock(&self.streams.open).get_mut(&self.id) {
            stream.status = status;
            stream.circuit = stream.circuit.or(circuit);
            self.streams.events.emit(|| EventKind::Stream(stream.clone()));
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.change(StreamStatus::Closed, None);
        lock(&self.streams.open).remove(&self.id);
    }
}
