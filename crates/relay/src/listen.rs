//! Takes links on the ORPorts.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tearless_host::Incoming;

use crate::Running;
use crate::addresses::{Counter, Pending};

/// The link handshakes that may be in progress, from all addresses together.
const MAX_PENDING: usize = 4096;
/// Accepting fails when descriptors run out, and retrying at once would spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub(crate) async fn take_links(relay: &Arc<Running>, listeners: Vec<Incoming>) {
    let per_address = Counter::new(relay.config.max_links_per_address);
    // By default this share is above the 51 connections that the public network lets an address have.
    let pending = Pending::new((MAX_PENDING, (relay.config.max_links_per_address / 4).max(8)));
    let mut incoming = futures::stream::select_all(listeners);
    while let Some(accepted) = incoming.next().await {
        let Ok((connection, peer)) = accepted else {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            continue;
        };
        let Some(tracked) = relay.punishments.admit_connection(peer.ip()) else { continue };
        let Some((counted, pending)) = per_address.admit(peer.ip()).zip(pending.admit(peer.ip()))
        else {
            continue;
        };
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
