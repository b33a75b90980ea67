//! Opens the way to a first hop through a proxy or a pluggable transport, and tells the user when
//! that is at fault.
//!
//! A proxy's own failure is never held against a guard, or a proxy that is down would have us try
//! one guard after another. A transport's failure is held against its bridge, so that a bridge with
//! another transport gets its turn: the user has chosen them all.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use tearless_host::{OutboundAddresses, Watched, lock};
use tokio::time::timeout;

use super::connect::{DialFailure, Dialler, Setback};
use crate::Error;
use crate::events::{LinkEndReason, LinkReport, LinkStatus};
use crate::link::dial_rules::Provider;
use crate::link::handshake;
use crate::link::proxy::{Refusal, ask_proxy, ask_transport};
use crate::link::reach::{BridgeTransport, Proxy};

/// How long a transport may take to reach its bridge, and again for the handshake. Snowflake must
/// first find a volunteer.
pub(super) const TRANSPORT_PATIENCE: Duration = Duration::from_secs(120);

impl Dialler {
    pub(super) async fn through_proxy(
        &self,
        proxy: &Proxy,
        from: OutboundAddresses,
        relay: SocketAddr,
        report: &LinkReport,
    ) -> Result<Watched, Setback> {
        const MEANWHILE: &str = "No relay is dialled without it";
        let address = proxy.address;
        let (mut connection, socket) = self.dial_carrier(address, from).await.map_err(|error| {
            self.warn(format_args!(
                "The connection to the proxy server at {address} just failed: {error}. {MEANWHILE}. \
                 Make sure that the proxy server is up and running."
            ));
            setback(LinkEndReason::of(&error), format!("cannot reach the proxy: {error}"), false)
        })?;
        report.step(LinkStatus::ProxyReached);
        let asked = ask_proxy(&mut connection, &proxy.protocol, relay, handshake::TIMEOUT).await;
        let Err(refusal) = asked else { return Ok((connection, socket)) };
        let blames_relay = match refusal {
            Refusal::NoRoute => self.is_alone_unroutable(),
            _ => !refusal.is_the_proxys_fault(),
        };
        if refusal == Refusal::Forbidden {
            self.warn(format_args!(
                "The proxy at {address} {refusal}. If it allows only some ports, name them with \
                 ReachableAddresses."
            ));
        } else if !blames_relay {
            self.warn(format_args!(
                "The proxy at {address} {refusal}. {MEANWHILE}. Check the proxy, and its options here."
            ));
        }
        Err(setback(reason_for(refusal), format!("the proxy {refusal}"), blames_relay))
    }

    pub(super) async fn through_transport(
        &self,
        transport: &BridgeTransport,
        provider: &Provider,
        bridge: SocketAddr,
        report: &LinkReport,
    ) -> Result<Watched, Setback> {
        let name = transport.name();
        let context = &self.shared.context;
        let found = match provider {
            Provider::Nothing(why) => Err(*why),
            Provider::Unmanaged(version, address) => Ok((*version, *address)),
            Provider::Managed(launch) => {
                let programs = &self.shared.programs;
                let method = programs.find(launch, name, &context.events, &context.offline).await;
                method.map(|method| (method.version, method.address))
            }
        };
        let (version, address) = found.map_err(|why| {
            self.warn(format_args!("Cannot dial a bridge: its pluggable transport {name} {why}."));
            setback(LinkEndReason::TransportMissing, format!("the transport {name} {why}"), true)
        })?;
        let from = if address.ip().is_loopback() {
            OutboundAddresses::default()
        } else {
            context.rules().reach.outbound
        };
        let (mut connection, socket) = self.dial_carrier(address, from).await.map_err(|error| {
            self.warn(format_args!(
                "Cannot dial a bridge: its pluggable transport {name} is not at {address}: {error}. \
                 Make sure that it is running."
            ));
            let cause = format!("cannot reach the transport {name}: {error}");
            setback(LinkEndReason::of(&error), cause, true)
        })?;
        report.step(LinkStatus::ProxyReached);
        let arguments = transport.arguments.expose();
        let asked = ask_transport(&mut connection, version, arguments, bridge, TRANSPORT_PATIENCE);
        let Err(refusal) = asked.await else { return Ok((connection, socket)) };
        let cause = match refusal {
            Refusal::Login => format!("the transport {name} has refused the bridge's arguments"),
            _ => format!("the transport {name} {refusal}"),
        };
        self.warn(format_args!(
            "Cannot reach the bridge at {}: {cause}. If this goes on, check its Bridge line.",
            safelog::sensitive(bridge)
        ));
        Err(setback(reason_for(refusal), cause, true))
    }

    async fn dial_carrier(
        &self,
        address: SocketAddr,
        from: OutboundAddresses,
    ) -> io::Result<Watched> {
        let dial = self.shared.context.host.transport_from(from)?.dial_first_hop(address);
        timeout(handshake::TIMEOUT, dial).await.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))
    }

    fn warn(&self, text: std::fmt::Arguments<'_>) {
        if lock(&self.shared.carrier_warning).is_due() {
            tracing::warn!("{text}");
        }
    }
}

fn setback(reason: LinkEndReason, cause: String, blames_relay: bool) -> Setback {
    Setback { reason, failure: DialFailure::new(Error::Link(cause), blames_relay) }
}

fn reason_for(refusal: Refusal) -> LinkEndReason {
    match refusal {
        Refusal::Closed => LinkEndReason::Done,
        Refusal::Silent | Refusal::RelaySilent => LinkEndReason::Timeout,
        Refusal::NoRoute => LinkEndReason::NoRoute,
        Refusal::Login | Refusal::Forbidden | Refusal::RelayRefused => LinkEndReason::Refused,
        Refusal::Garbled | Refusal::RelayFailed => LinkEndReason::Misc,
    }
}
