//! The rendezvous point: pairs a client's circuit with a service's (rend-spec-v3, section 4).

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use tearless_host::lock;
use tokio::sync::oneshot;

use crate::circuit::Side;

/// A service's circuit, handed to the task of the client's, and the handshake that it brought.
pub(crate) type Arrival = (Box<Side>, Vec<u8>);

/// The clients that wait here, by cookie.
#[derive(Default)]
pub(crate) struct Waiting(Arc<Mutex<HashMap<[u8; 20], oneshot::Sender<Arrival>>>>);

/// One client's wait.
pub(crate) struct Appointment {
    pub(crate) arrival: oneshot::Receiver<Arrival>,
    cookie: [u8; 20],
    waiting: Waiting,
}

impl Waiting {
    /// `None` if the cookie is in use: a service, which knows it, must not displace its client.
    pub(crate) fn establish(&self, cookie: [u8; 20]) -> Option<Appointment> {
        let mut waiting = lock(&self.0);
        let Entry::Vacant(place) = waiting.entry(cookie) else { return None };
        let (sender, arrival) = oneshot::channel();
        place.insert(sender);
        Some(Appointment { arrival, cookie, waiting: Self(self.0.clone()) })
    }

    /// Takes the way to the client who waits with `cookie`. There is one for each wait.
    pub(crate) fn claim(&self, cookie: &[u8; 20]) -> Option<oneshot::Sender<Arrival>> {
        lock(&self.0).remove(cookie)
    }
}

impl Drop for Appointment {
    fn drop(&mut self) {
        self.arrival.close();
        let mut waiting = lock(&self.waiting.0);
        if waiting.get(&self.cookie).is_some_and(oneshot::Sender::is_closed) {
            waiting.remove(&self.cookie);
        }
    }
}
