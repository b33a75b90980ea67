//! Hands the library what applications send to a `SocksPort`, an `HTTPTunnelPort`, a `TransPort` or
//! a `DNSPort`. As in tor, `SocksPolicy` says who may use any of them.

use std::net::SocketAddr;
use std::sync::Arc;

use tearless_onion::Tor;
use tearless_onion::socks::{self, Entrance, Listener};
use tearless_torrc::{Config, PortKind};

use crate::socket::{Peer, Socket};

/// A question needs no more than 271 bytes, and the rest of a query is not read.
const DNS_QUERY_BYTES: usize = 512;

/// Never returns.
pub(crate) async fn accept(
    kind: PortKind,
    socket: Arc<Socket>,
    tor: Tor,
    flags: Listener,
    config: Arc<Config>,
) {
    if kind == PortKind::Dns {
        return answer_queries(socket, tor, flags, config).await;
    }
    let answer = |connection, peer: Option<Peer>| {
        let address = peer.map(|peer| peer.address);
        if let Some(address) = address
            && !config.socks_policy.permits(address.ip())
        {
            tracing::info!("SocksPolicy refuses {}.", safelog::sensitive(address.ip()));
            return None;
        }
        let entrance = match (kind, peer.and_then(|peer| peer.redirected_from)) {
            (PortKind::Transparent, Some(original)) => Entrance::Transparent(original),
            (PortKind::Transparent, None) => {
                tracing::debug!(
                    "Closing a connection that no firewall redirected to the TransPort."
                );
                return None;
            }
            (PortKind::HttpTunnel, _) => Entrance::HttpTunnel,
            _ => Entrance::Socks,
        };
        let tor = tor.clone();
        Some(async move {
            if let Err(error) = tor.serve(entrance, connection, &flags, address).await {
                tracing::debug!(
                    "A connection to a {} ended early: {}.",
                    kind.option(),
                    error.kind()
                );
            }
        })
    };
    socket.serve(&tor.inspect(), answer).await;
}

async fn answer_queries(socket: Arc<Socket>, tor: Tor, flags: Listener, config: Arc<Config>) {
    let mut buffer = [0; DNS_QUERY_BYTES];
    loop {
        let (len, asker) = socket.receive(&mut buffer).await;
        let query = buffer[..len].to_vec();
        // A sender's address is easily forged, so a refusal is not logged.
        let is_allowed = config.socks_policy.permits(asker.ip());
        let Some(permit) = is_allowed.then(|| socket.claim_place()).flatten() else {
            send(&socket, socks::refuse_dns(&query), asker).await;
            continue;
        };
        let tor = tor.clone();
        // A lookup that is under way must not keep the port open once a reload has closed it.
        let socket = Arc::downgrade(&socket);
        tokio::spawn(async move {
            let response = tor.answer_dns(&query, &flags, Some(asker)).await;
            drop(permit);
            if let Some(socket) = socket.upgrade() {
                send(&socket, response, asker).await;
            }
        });
    }
}

async fn send(socket: &Socket, response: Option<Vec<u8>>, asker: SocketAddr) {
    if let Some(response) = response
        && let Err(error) = socket.send(&response, asker).await
    {
        tracing::debug!("Cannot send a DNS response: {}.", error.kind());
    }
}
