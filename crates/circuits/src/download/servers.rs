//! Chooses whom to ask for the directory
//! (<https://spec.torproject.org/dir-spec/client-operation.html>).

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rand::seq::IndexedRandom;
use tearless_channel::Circuit;
use tearless_dir::{GuardAttempt, RelayFacts, View};
use tearless_host::off_reactor;
use tearless_proto::Target;
use tokio::time::timeout;

use super::Failure;
use super::kept::KeptCircuits;
use crate::Network;

/// As in tor, a client with no directory dials up to this many fallbacks at once, each this long
/// after the one before.
const RACED_FALLBACKS: usize = 3;
const FALLBACK_HEAD_START: Duration = Duration::from_secs(1);

/// A server's RSA identity. Its Ed25519 identity is not always known.
pub(super) type ServerId = [u8; 20];

/// Whom to ask for the directory.
pub(super) enum Source {
    /// A guard or a bridge is never raced: whoever could slow one down would be shown the next. There is no
    /// attempt while the guard algorithm has yet to see a directory.
    Guard(Box<Target>, Option<GuardAttempt>),
    /// Whichever of these fallbacks or authorities answers first.
    FirstOf(Vec<Target>),
    /// The server at the end of this circuit.
    Open(Circuit),
}

impl Source {
    /// Requests whose sources are alike in this share a circuit.
    pub(super) fn guard(&self) -> Option<ServerId> {
        match self {
            Self::Guard(guard, _) => Some(guard.identity().rsa),
            Self::FirstOf(_) | Self::Open(_) => None,
        }
    }
}

pub(super) struct Servers {
    network: Network,
    pub(super) circuits: Arc<KeptCircuits>,
    /// Our primary guards, as far as a first consensus tells. One that fails goes last.
    first_guards: Vec<Target>,
    guards_in_use: usize,
}

impl Servers {
    pub(super) fn new(network: Network) -> Self {
        let circuits = Arc::new(KeptCircuits::new(network.clone()));
        Self { network, circuits, first_guards: Vec::new(), guards_in_use: 0 }
    }

    /// Finds the guards to ask until there is a view, under the settings that are now in force.
    pub(super) fn find_first_guards(&mut self) {
        let guards = self.network.guards();
        let (found, in_use) = guards.primary_before_view();
        self.guards_in_use = in_use;
        self.first_guards.retain(|guard| found.contains(guard));
        if self.first_guards.len() < found.len() {
            self.first_guards = found;
            // They are about to see us, so a restart must not draw others.
            if let Err(error) = off_reactor(|| guards.save()) {
                tracing::warn!("{error}");
            }
        }
    }

    /// The source for one request, after this many attempts in a row have failed. Rather than choose
    /// a new fallback or authority, it stays with the `latest` that has served us.
    ///
    /// tor finds its guards only through a consensus. So unless we hold one, however old, no guard
    /// is asked: it would be getting a request that it never gets from tor.
    pub(super) fn pick(
        &self,
        holds_consensus: bool,
        failures: u32,
        latest: Option<&Circuit>,
    ) -> Source {
        let config = self.network.config();
        let directory_cache = config.directory_cache;
        let view = self.network.directory().usable_view();
        let rng = &mut rand::rng();
        if config.bridges.are_in_use() {
            return match self.network.guards().pick_for_directory(view.as_deref()) {
                Some((bridge, attempt)) => Source::Guard(bridge.into(), Some(attempt)),
                None => Source::FirstOf(Vec::new()),
            };
        }
        // Guards remembered from long ago may all be gone, so they take turns with the fallbacks.
        let guards_turn = view.is_some() || failures < 3 || failures.is_multiple_of(3);
        if holds_consensus && guards_turn && !directory_cache {
            if let Some((guard, attempt)) =
                self.network.guards().pick_for_directory(view.as_deref())
            {
                return Source::Guard(guard.into(), Some(attempt));
            }
            let in_use = &self.first_guards[..self.guards_in_use.min(self.first_guards.len())];
            if let Some(guard) = in_use.choose(rng).filter(|_| view.is_none()) {
                return Source::Guard(guard.clone().into(), None);
            }
        }
        if let Some(circuit) = latest {
            return Source::Open(circuit.clone());
        }
        // A relay has no need to hide, and other caches have nothing newer than the authorities.
        if directory_cache {
            return Source::FirstOf(Vec::from_iter(
                config.authorities.servers.choose(rng).cloned(),
            ));
        }
        let count = if view.is_some() || self.are_refusing() { 1 } else { RACED_FALLBACKS };
        Source::FirstOf(self.pick_fallbacks(count, failures, view.as_deref()))
    }

    /// As in tor, `EntryNodes` has no say here, since a consensus is needed to find those relays.
    /// An excluded server is asked only if there is no other, and never under `StrictNodes` or
    /// for want of the countries.
    fn pick_fallbacks(&self, count: usize, failures: u32, view: Option<&View>) -> Vec<Target> {
        let config = self.network.config();
        let dialling = config.dial_rules();
        let rules = self.network.relay_rules();
        let pick = |heeds_exclusions: bool| {
            let allowed = |server: &Target| {
                server.specifiers.addresses().iter().any(|address| dialling.allows_relay(*address))
                    && !(heeds_exclusions && rules.excludes(RelayFacts::of_target(view, server)))
            };
            config.authorities.pick_sources(count, failures, allowed, &mut rand::rng())
        };
        let preferred = pick(true);
        let may_relent = !rules.is_strict() && !rules.lacks_countries();
        if preferred.is_empty() && may_relent { pick(false) } else { preferred }
    }

    /// Whether a client has no directory, and its latest dial was refused.
    pub(super) fn are_refusing(&self) -> bool {
        let network = &self.network;
        network.last_dial_was_refused()
            && network.directory().usable_view().is_none()
            && !network.config().directory_cache
            && !network.config().bridges.are_in_use()
    }

    /// A circuit to `source`.
    pub(super) async fn connect(&self, source: Source) -> Result<Circuit, Failure> {
        match source {
            Source::Guard(guard, attempt) => self.enter(*guard, attempt).await,
            Source::FirstOf(servers) => self.race(servers).await,
            Source::Open(circuit) => Ok(circuit),
        }
    }

    /// Notes that `server` could not be reached, or did not give what it should have.
    pub(super) fn note_failure(&mut self, server: ServerId) {
        self.first_guards.sort_by_key(|guard| guard.identity().rsa == server);
    }

    async fn enter(&self, server: Target, guard: Option<GuardAttempt>) -> Result<Circuit, Failure> {
        self.circuits.to(server, guard).await?.ok_or(Failure::Superseded)
    }

    /// A circuit to the first of `servers` that answers. The list of fallbacks is as old as the
    /// release, so many of them are gone, and some without refusing the connection.
    async fn race(&self, mut servers: Vec<Target>) -> Result<Circuit, Failure> {
        let mut attempts = FuturesUnordered::new();
        let mut last_failure = Failure::NoServer;
        loop {
            attempts.extend(servers.pop().map(|server| self.enter(server, None)));
            let head_start = if servers.is_empty() { Duration::MAX } else { FALLBACK_HEAD_START };
            match timeout(head_start, attempts.next()).await {
                Ok(Some(Ok(circuit))) => return Ok(circuit),
                Ok(Some(Err(failure))) => last_failure = failure,
                Ok(None) => return Err(last_failure),
                Err(_still_waiting) => {}
            }
        }
    }
}
