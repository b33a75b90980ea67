//! The SOCKS requests that have not ended, for controllers.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use tearless_channel::events::{EventKind, StreamChange, StreamStatus};
use tearless_circuits::Network;
use tearless_host::lock;
use tearless_proto::relay::EndReason;
use tor_socksproto::{SocksCmd, SocksRequest};

#[derive(Default)]
pub(crate) struct Streams {
    open: Mutex<BTreeMap<u64, StreamChange>>,
    last_id: AtomicU64,
}

/// Keeps a request listed.
pub(crate) struct Listed<'a> {
    streams: &'a Streams,
    network: &'a Network,
    id: u64,
}

impl Streams {
    pub(crate) fn all(&self) -> Vec<StreamChange> {
        lock(&self.open).values().cloned().collect()
    }

    pub(crate) fn list<'a>(&'a self, network: &'a Network, request: &SocksRequest) -> Listed<'a> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let stream = StreamChange {
            id,
            host: request.addr().to_string().into(),
            port: request.port(),
            is_lookup: request.command() != SocksCmd::CONNECT,
            circuit: None,
            status: StreamStatus::New,
        };
        network.events().emit(|| EventKind::Stream(stream.clone()));
        lock(&self.open).insert(id, stream);
        Listed { streams: self, network, id }
    }
}

impl Listed<'_> {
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
            self.network.events().emit(|| EventKind::Stream(stream.clone()));
        }
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.change(StreamStatus::Closed, None);
        lock(&self.streams.open).remove(&self.id);
    }
}
