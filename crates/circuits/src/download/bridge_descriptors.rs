//! Fetches each bridge's descriptor from that bridge, at tor's times
//! (<https://spec.torproject.org/dir-spec/general-use-http-urls.html>).
//!
//! Circuits pass over a bridge that is down, so these fetches are also what finds it working again.

use std::pin::pin;
use std::time::Duration;

use futures::future::{join, join_all, pending};
use tearless_channel::events::EventKind;
use tearless_channel::link::DialFailure;
use tearless_channel::link::reach::BridgeRoute;
use tearless_channel::{Error, http};
use tearless_dir::{BridgeDescriptor, BridgeDescriptorError, BridgeStatus, directory_server};
use tokio::time::{Instant, sleep_until, timeout};

use super::kept::KeptCircuits;
use crate::{Network, NetworkChange};

const PATH: &str = "/tor/server/authority.z";
const REFRESH_INTERVAL: Duration = Duration::from_secs(3 * 3600);
/// Ends a reply that trickles.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// For this long a bridge without a descriptor keeps others from carrying circuits in its place. A
/// transport can take minutes to give up.
const HEAD_START: Duration = Duration::from_secs(20);
const LONGEST_PAUSE_SECONDS: u64 = 3600;
/// While no bridge works, nothing does.
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{}", .0.error)]
    Dial(DialFailure),
    #[error(transparent)]
    Request(#[from] Error),
    #[error(transparent)]
    Document(#[from] BridgeDescriptorError),
}

/// Keeps the descriptors of whichever bridges are in use current, for ever. All start afresh when
/// the bridges change, or the way to them.
pub(super) async fn keep_current(network: &Network, circuits: &KeptCircuits) {
    let mut changes = network.entry_changes();
    loop {
        let routes = network.config().bridges.routes().unwrap_or_default();
        let fetchers = routes.iter().zip(1..).map(|(route, number)| {
            let fetcher = Fetcher { network, circuits, route, number };
            Box::pin(fetcher.run())
        });
        tokio::select! {
            biased;
            _ = changes.changed() => {}
            _ = join(join_all(fetchers), pending::<()>()) => {}
        }
    }
}

struct Fetcher<'a> {
    network: &'a Network,
    circuits: &'a KeptCircuits,
    route: &'a BridgeRoute,
    /// The log names a bridge by its place in the list, because logs get shared.
    number: usize,
}

impl Fetcher<'_> {
    /// Returns only if the bridge is ruled out.
    async fn run(self) {
        let mut failures = 0_u32;
        let mut pause_seconds = 0;
        let mut latest_failure = Instant::now();
        loop {
            self.network.awake().await;
            let Some(bridge) = self.status().filter(|bridge| bridge.is_allowed) else {
                return tracing::warn!(
                    "Not using bridge number {}: ExcludeNodes, ReachableAddresses or the proxy \
                     rules it out.",
                    self.number
                );
            };
            let began = Instant::now();
            // A bridge that has replaced its onion key can still be asked without it.
            let mut fetch = pin!(self.fetch(&bridge, failures.is_multiple_of(2)));
            let outcome = match timeout(HEAD_START, &mut fetch).await {
                Ok(outcome) => outcome,
                Err(_still_waiting) => {
                    if bridge.target(self.network.now()).is_none() {
                        self.network.guards().pass_over_bridge(self.route.address, began);
                    }
                    fetch.await
                }
            };
            let pause = match outcome {
                Ok(()) => {
                    self.network.guards().note_bridge_up(self.route.address);
                    (failures, pause_seconds) = (0, 0);
                    REFRESH_INTERVAL
                }
                Err(failure) => {
                    failures = failures.saturating_add(1);
                    self.note_failure(&bridge, &failure, failures, began);
                    // A pause that grew during an outage of ours says nothing about this bridge.
                    if self.network.guards().were_bridges_retried_since(latest_failure) {
                        pause_seconds = 0;
                    }
                    latest_failure = Instant::now();
                    let bound = (3 * pause_seconds).clamp(2, LONGEST_PAUSE_SECONDS);
                    pause_seconds = rand::random_range(1..=bound);
                    Duration::from_secs(pause_seconds)
                }
            };
            self.rest(pause).await;
        }
    }

    fn status(&self) -> Option<BridgeStatus> {
        self.network.guards().bridge_at(self.route.address)
    }

    async fn fetch(&self, bridge: &BridgeStatus, uses_onion_key: bool) -> Result<(), Failure> {
        let Self { network, circuits, route, .. } = *self;
        let link = network.link_to_bridge(route, bridge.identity.as_ref()).await;
        let proven = link.map_err(Failure::Dial)?.peer().identity.ok_or(Error::Closed)?;
        let described =
            bridge.target(network.now()).filter(|it| uses_onion_key && *it.identity() == proven);
        let target = described.unwrap_or_else(|| directory_server(&[route.address], proven));
        let circuit = circuits.to(target, None).await?.ok_or(Error::Closed)?;

        let headers = [("Accept-Encoding", http::ENCODINGS.to_owned())];
        let reply = http::get(&circuit, PATH, &headers, BridgeDescriptor::MAX_BYTES);
        let body = timeout(REQUEST_TIMEOUT, reply).await.map_err(Error::from)??;
        let news = network.guards().receive_bridge_descriptor(route.address, &proven, &body)?;
        if let Some(descriptor) = news {
            tracing::info!("new bridge descriptor '{}' (fresh)", descriptor.nickname);
            network.events().emit(|| EventKind::BridgeDescriptor(descriptor.identity));
        }
        Ok(())
    }

    /// A bridge whose descriptor we hold is judged only by its connections, because a flood on our
    /// link can make a request fail.
    fn note_failure(
        &self,
        bridge: &BridgeStatus,
        failure: &Failure,
        failures: u32,
        began: Instant,
    ) {
        let guards = self.network.guards();
        let is_described = bridge.target(self.network.now()).is_some();
        match failure {
            // We have gone offline, or the settings have changed.
            Failure::Dial(DialFailure { error: Error::Closed, .. }) => return,
            Failure::Dial(dial) if is_described && !dial.blames_relay => {}
            Failure::Request(_) | Failure::Document(_) if is_described => {
                guards.note_bridge_up(self.route.address);
            }
            Failure::Dial(dial) => guards.note_bridge_down(self.route.address, dial.began),
            _ => guards.note_bridge_down(self.route.address, began),
        }
        let number = self.number;
        if failures == 1 || (failures >= 8 && failures.is_power_of_two()) {
            tracing::warn!("Bridge number {number} does not work: {failure}. Trying again.");
        } else {
            tracing::debug!("Bridge number {number} does not work: {failure}.");
        }
    }

    /// Waits for `pause`, or until the bridge's state is changed by someone else.
    async fn rest(&self, pause: Duration) {
        let began = Instant::now();
        let guards = self.network.guards();
        let mut bridge_changes = guards.bridge_changes();
        let mut network_changes = self.network.changes();
        let is_down = || self.status().is_some_and(|bridge| bridge.is_down);
        let was_down = is_down();
        while is_down() == was_down {
            let longest =
                if guards.lacks_a_working_bridge() { LONGEST_OUTAGE_PAUSE } else { pause };
            tokio::select! {
                () = sleep_until(began + pause.min(longest)) => return,
                _ = bridge_changes.changed() => {}
                change = network_changes.next() => {
                    // After a long sleep the descriptor may have expired.
                    if change == NetworkChange::ClockJumped {
                        return;
                    }
                }
            }
        }
    }
}
