//! Takes links on the ORPorts (<https://spec.torproject.org/tor-spec/negotiating-channels.html>),
//! and new circuits on those links, as far as the limits for each address allow.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tearless_channel::link::{CircuitPort, RelayCredentials, RelayHandler};
use tearless_host::Incoming;
use tearless_proto::cell::Cell;

use crate::addresses::{Counter, WorkLimit};
use crate::{RelayContext, circuit};

/// The link handshakes that may be in progress, from all addresses together.
const MAX_PENDING: usize = 4096;
/// Accepting fails when descriptors run out, and retrying at once would spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub(crate) async fn take_links(relay: &Arc<RelayContext>, listeners: Vec<Incoming>) {
    let per_address = Counter::new(relay.config.max_links_per_address);
    // By default this share is above the 51 connections that the public network lets an address have.
    let share = (relay.config.max_links_per_address / 4).max(8);
    let pending = WorkLimit::new(MAX_PENDING, share);
    let mut incoming = futures::stream::select_all(listeners);
    while let Some(accepted) = incoming.next().await {
        let Ok((connection, peer)) = accepted else {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            continue;
        };
        let Some(tracked) = relay.dos_mitigation.admit_connection(peer.ip()) else { continue };
        let Some(counted) = per_address.admit(peer.ip()) else { continue };
        let Some(pending) = pending.admit(peer.ip()) else { continue };
        let tasks = relay.network.tasks();
        let relay = relay.clone();
        tasks.spawn(async move {
            let accepted = Box::pin(relay.links.accept(connection, peer, relay.padding())).await;
            drop((relay, pending));
            match accepted {
                Ok(link) => link.closed().await,
                Err(error) => tracing::debug!("A link handshake failed: {error}."),
            }
            drop((counted, tracked));
        });
    }
}

impl RelayHandler for RelayContext {
    fn credentials(&self) -> Arc<RelayCredentials> {
        self.keys.credentials()
    }

    fn take_circuit(self: Arc<Self>, port: CircuitPort, create: Cell) {
        let peer = port.link().peer();
        let from_a_relay = peer.identity.is_some_and(|identity| self.is_listed(&identity));
        let circuits =
            if from_a_relay { &self.circuits_of_relays } else { &self.circuits_of_clients };
        let address = peer.address.ip();
        // Dropping the port destroys the circuit.
        if peer.identity.is_none() && !self.dos_mitigation.admit_circuit(address) {
            return;
        }
        let Some(counted) = circuits.admit(address) else { return };
        let Some(pending) = self.pending_handshakes.admit(address) else { return };
        tokio::spawn(circuit::run(self, port, Box::new(create), counted, pending));
    }
}
