//! The rendezvous point: pairs a client's circuit with a service's by their cookie
//! (<https://spec.torproject.org/rend-spec/rendezvous-protocol.html>).

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use tearless_host::lock;
use tokio::sync::oneshot;

use super::HalfCircuit;

/// What the task of a service's circuit hands to that of the client which it has come to meet.
pub(super) struct Arrival {
    pub(super) service: Box<HalfCircuit>,
    /// What followed the cookie in RENDEZVOUS1, which becomes the body of RENDEZVOUS2.
    pub(super) handshake: Vec<u8>,
}

/// The clients that wait here, by cookie.
#[derive(Default)]
pub(crate) struct RendezvousPoints(Arc<Mutex<HashMap<[u8; 20], oneshot::Sender<Arrival>>>>);

/// One client's claim on its cookie, which ends when this is dropped.
pub(super) struct WaitingClient {
    pub(super) arrival: oneshot::Receiver<Arrival>,
    cookie: [u8; 20],
    waiting: RendezvousPoints,
}

impl RendezvousPoints {
    /// Lets a client wait under `cookie`. Returns `None` if that is in use, because a service knows
    /// the cookie too and must not displace its client.
    pub(super) fn establish(&self, cookie: [u8; 20]) -> Option<WaitingClient> {
        let mut waiting = lock(&self.0);
        let Entry::Vacant(place) = waiting.entry(cookie) else { return None };
        let (sender, arrival) = oneshot::channel();
        place.insert(sender);
        Some(WaitingClient { arrival, cookie, waiting: Self(self.0.clone()) })
    }

    /// Takes the sender that reaches the client who waits under `cookie`. Only one service gets it.
    pub(super) fn claim(&self, cookie: &[u8; 20]) -> Option<oneshot::Sender<Arrival>> {
        lock(&self.0).remove(cookie)
    }
}

impl Drop for WaitingClient {
    fn drop(&mut self) {
        self.arrival.close();
        let mut waiting = lock(&self.waiting.0);
        if waiting.get(&self.cookie).is_some_and(oneshot::Sender::is_closed) {
            waiting.remove(&self.cookie);
        }
    }
}
