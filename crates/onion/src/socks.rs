//! Letting other programs in: by SOCKS, an HTTP tunnel, a firewall's redirection or DNS.
//!
//! The caller listens, and decides who may connect and how many at once. A [`Listener`] holds the
//! flags of one such port, which are those of a `SocksPort` in tor's manual page.

use std::io;
use std::net::SocketAddr;

pub use tearless_client::{Entrance, Isolation, Listener, refuse_dns};
pub use tearless_proto::relay::IpPreference;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::tor::Tor;

impl Tor {
    /// Does what [`Self::serve_socks`] does, for an application that comes by any `entrance`.
    pub fn serve(
        &self,
        entrance: Entrance,
        socket: impl AsyncRead + AsyncWrite + Unpin,
        listener: &Listener,
        peer: Option<SocketAddr>,
    ) -> impl Future<Output = io::Result<()>> {
        self.0.client.serve_entrance(entrance, socket, listener, peer)
    }

    /// The response to a DNS query for an A, AAAA or PTR record, which an exit looks up unless the
    /// [`StreamRules`](crate::config::stream_rules::StreamRules) answer it. `None` means that the
    /// datagram is no query, and must get no response.
    pub async fn answer_dns(
        &self,
        query: &[u8],
        listener: &Listener,
        peer: Option<SocketAddr>,
    ) -> Option<Vec<u8>> {
        self.0.client.answer_dns(query, listener, peer).await
    }
}
