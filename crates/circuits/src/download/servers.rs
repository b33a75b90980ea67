//! Chooses whom to ask for the directory, and keeps the circuits to them
//! (<https://spec.torproject.org/dir-spec/client-operation.html>).

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rand::seq::IndexedRandom;
use tearless_channel::{Circuit, Role};
use tearless_dir::{Authorities, GuardAttempt, GuardCandidates};
use tearless_host::{lock, off_reactor};
use tearless_proto::Target;
use tokio::time::{Instant, sleep_until, timeout};

use super::Failure;
use crate::{Config, Network, bootstrap};

/// As in tor, a client with no directory dials up to this many fallbacks at once, each this long
/// after the one before.
const RACED_FALLBACKS: usize = 3;
const FALLBACK_HEAD_START: Duration = Duration::from_secs(1);

/// A server's RSA identity. Its Ed25519 identity is not always known.
pub(super) type ServerId = [u8; 20];

/// Whom to ask for the directory.
pub(super) enum Source {
    /// A guard is never raced: whoever could slow one down would be shown the next. There is no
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
    authorities: Authorities,
    /// Our primary guards, as far as a first consensus tells. One that fails goes last.
    first_guards: Vec<Target>,
    guards_in_use: usize,
    /// The circuits that a client keeps for its next requests.
    kept: Mutex<HashMap<ServerId, KeptCircuit>>,
}

#[derive(Clone)]
struct KeptCircuit {
    circuit: Circuit,
    expires: Instant,
}

impl Servers {
    pub(super) fn new(network: Network, authorities: Authorities) -> Self {
        Self {
            network,
            authorities,
            first_guards: Vec::new(),
            guards_in_use: 1,
            kept: Mutex::default(),
        }
    }

    /// Finds the guards to ask until there is a view.
    pub(super) fn find_first_guards(&mut self, candidates: &GuardCandidates) {
        let guards = self.network.guards();
        let now = self.network.now();
        let families = self.network.config().families;
        let found = guards.primary_among(candidates, families, now, &mut rand::rng());
        // They are about to see us, so a restart must not draw others.
        let saved = found.and_then(|found| {
            self.first_guards = found;
            off_reactor(|| guards.save())
        });
        if let Err(error) = saved {
            tracing::warn!("{error}");
        }
        self.guards_in_use = candidates.in_use();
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
        let Config { families, directory_cache, .. } = *self.network.config();
        let view = self.network.directory().usable_view();
        let rng = &mut rand::rng();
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
            return Source::FirstOf(Vec::from_iter(self.authorities.servers.choose(rng).cloned()));
        }
        let count = if view.is_some() || self.are_refusing() { 1 } else { RACED_FALLBACKS };
        Source::FirstOf(self.authorities.pick_sources(count, failures, families, rng))
    }

    /// Whether a client has no directory, and its latest dial was refused.
    pub(super) fn are_refusing(&self) -> bool {
        let network = &self.network;
        network.last_dial_was_refused()
            && network.directory().usable_view().is_none()
            && !network.config().directory_cache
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

    /// Closes each kept circuit at the end of its life, for ever.
    pub(super) async fn expire_circuits(&self) {
        loop {
            let soonest = lock(&self.kept).values().map(|kept| kept.expires).min();
            let Some(soonest) = soonest else { return std::future::pending().await };
            sleep_until(soonest).await;
            lock(&self.kept).retain(|_, kept| kept.expires > soonest);
        }
    }

    async fn enter(&self, server: Target, guard: Option<GuardAttempt>) -> Result<Circuit, Failure> {
        let id = server.identity().rsa;
        let kept = lock(&self.kept).get(&id).cloned();
        if let Some(KeptCircuit { circuit, expires }) = kept
            && !circuit.is_closed()
            && Instant::now() < expires
        {
            let is_usable = match guard {
                Some(guard) => guard.succeeded().await,
                None => true,
            };
            return if is_usable { Ok(circuit) } else { Err(Failure::Superseded) };
        }
        self.network.bootstrap().reach(bootstrap::CONNECTING);
        let circuit = self.network.enter(Role::Directory, vec![server], guard).await?;
        let circuit = circuit.ok_or(Failure::Superseded)?;
        circuit.note_built();
        self.network.bootstrap().reach(bootstrap::CONNECTED);
        if !self.network.config().directory_cache {
            // tor goes on using a circuit for this long, and only then closes it.
            let expires = Instant::now() + self.network.max_dirtiness();
            lock(&self.kept).insert(id, KeptCircuit { circuit: circuit.clone(), expires });
        }
        Ok(circuit)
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
