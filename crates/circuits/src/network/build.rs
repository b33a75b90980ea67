//! Builds circuits: from a spare, or from a guard hop by hop.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::FutureExt;
use tearless_channel::Plan;
use tearless_channel::{Circuit, Error, Role};
use tearless_dir::{GuardAttempt, Path, PathError, Purpose, View};
use tearless_host::{Backoff, lock};
use tearless_proto::circuit::UsageError;
use tearless_proto::link::Padding;
use tearless_proto::{Params, Target};
use tokio::time::{Instant, timeout};

use super::{Network, RETRY};
use crate::{Pace, PostQuantum, Race, bootstrap};

/// The paths that one circuit may try while those before are overdue.
const MAX_PATHS: usize = 4;
/// TCP, TLS, the link handshake, and the first hop.
pub(super) const DIAL_HOPS: u32 = 4;

/// Whether a failed first hop shows that the relay is down.
#[derive(PartialEq)]
enum Blame {
    Relay,
    Nobody,
}

impl Network {
    /// Builds one circuit, for a test or a measurement.
    pub async fn circuit(&self, purpose: Purpose<'_>) -> Result<Circuit, Error> {
        self.circuit_for(Role::Test, purpose).await
    }

    /// Builds one circuit, over another path if the first is overdue.
    pub async fn circuit_for(&self, role: Role, purpose: Purpose<'_>) -> Result<Circuit, Error> {
        let attempt = |pace, _| async move { self.try_circuit(role, purpose, &pace).await };
        Race::new(self).first_success(MAX_PATHS, attempt).await
    }

    /// Builds one circuit over one path. It waits for as long as there is no directory or no guard,
    /// so an error is about the relays beyond the guard.
    pub async fn try_circuit(
        &self,
        role: Role,
        purpose: Purpose<'_>,
        pace: &Pace,
    ) -> Result<Circuit, Error> {
        self.try_circuit_in_steps(role, purpose, pace, true, || {}).await
    }

    /// The same, for a caller that paces its circuits. It may leave the spare circuits to others.
    /// `before_last_hop` is called once the hops that we chose ourselves are made, since a peer may
    /// have chosen the last, and so the time that it takes.
    pub async fn try_circuit_in_steps(
        &self,
        role: Role,
        purpose: Purpose<'_>,
        pace: &Pace,
        may_take_spare: bool,
        before_last_hop: impl FnOnce(),
    ) -> Result<Circuit, Error> {
        let _turn =
            if role.is_a_clients() { self.0.client_builds.acquire().await.ok() } else { None };
        let view = self.view().await;
        let spare = if may_take_spare { self.spare_for(role, purpose)? } else { None };
        let circuit = match spare {
            Some(spare) => spare,
            None => match purpose {
                Purpose::Onion(last) if self.may_dial(&view, role, last, pace) => {
                    let hop =
                        async { self.first_hop(role, vec![last.clone()]).await.map_err(|e| e.0) };
                    pace.step(DIAL_HOPS, hop).await?
                }
                _ => Box::pin(self.through_guard(role, purpose)).await?,
            },
        };
        self.0.bootstrap.reach(bootstrap::BUILDING);
        self.finish(&circuit, pace, before_last_hop).await?;
        self.0.bootstrap.reach(bootstrap::DONE);
        Ok(circuit)
    }

    /// Builds a circuit through the very relays of `earlier`, which shows us to no new relay. It
    /// fails if the link of `earlier` has ended, as its guard may no longer be the one to use.
    pub async fn rebuild(&self, earlier: &Circuit) -> Result<Circuit, Error> {
        if earlier.link().closed().now_or_never().is_some() {
            return Err(Error::Closed);
        }
        self.build_along(earlier.role(), earlier.path().to_vec()).await
    }

    /// The median time of the latest round trips to the first three hops of our circuits, for each
    /// relay on the way. It rises when we ask more of our link, or of those relays, than they carry.
    pub fn latest_hop_time(&self) -> Option<Duration> {
        lock(&self.0.round_trips).latest()
    }

    /// Spares are for circuits on which a visitor waits. A service's other circuits come in bursts
    /// that would empty the pool just before visitors arrive.
    fn spare_for(&self, role: Role, purpose: Purpose<'_>) -> Result<Option<Circuit>, Error> {
        let config = &self.0.config;
        let last = match purpose {
            _ if !role.is_awaited() || !config.tuning.pool || config.single_onion => {
                return Ok(None);
            }
            Purpose::Exit(_) => return Ok(None),
            Purpose::Rendezvous => None,
            Purpose::Onion(last) => Some(last),
        };
        let Some(spare) = self.0.pool.take(last.map(Target::identity)) else { return Ok(None) };
        let mut path: Vec<_> = spare.path().iter().chain(last).cloned().collect();
        config.post_quantum.apply(&mut path).inspect_err(|error| self.complain(error))?;
        spare.repurpose(role, path);
        Ok(Some(spare))
    }

    /// A single onion service goes straight to its introduction and rendezvous points, if they are
    /// listed relays: a visitor must not be able to have it dial any address. A lone hop does not
    /// prove a post-quantum key. A rival try takes a full path, in case our way there is blocked.
    fn may_dial(&self, view: &View, role: Role, relay: &Target, pace: &Pace) -> bool {
        let config = &self.0.config;
        let is_listed = |listed: Target| {
            let mut named = relay.specifiers.addresses().iter();
            named.all(|address| listed.specifiers.addresses().contains(address))
        };
        config.single_onion
            && matches!(role, Role::ServiceIntroduction | Role::ServiceRendezvous)
            && config.post_quantum != PostQuantum::Strict
            && pace.is_first()
            && view.relay(relay.identity()).is_some_and(is_listed)
    }

    async fn through_guard(&self, role: Role, purpose: Purpose<'_>) -> Result<Circuit, Error> {
        let (mut backoff, mut scouting) = (Backoff::new(RETRY.0, RETRY.1), None);
        loop {
            let view = self.view().await;
            let path = self.0.paths.pick(&view, purpose, self.now(), &mut rand::rng());
            match path {
                Ok(Path { mut hops, guard }) => {
                    // Here, so that the guard is not blamed.
                    let allowed = self.0.config.post_quantum.apply(&mut hops);
                    allowed.inspect_err(|error| self.complain(error))?;
                    match self.enter(role, hops, Some(guard)).await {
                        Ok(Some(circuit)) => return Ok(circuit),
                        Ok(None) => {}
                        Err(error) => tracing::debug!("A guard failed: {error}."),
                    }
                }
                Err(PathError::NoGuard) => {}
                Err(error) => return Err(error.into()),
            }
            backoff.wait().await;
            // In an outage one circuit keeps trying, and the others wait for it to get through.
            scouting = scouting.or_else(|| self.0.scout.try_lock().ok());
            if scouting.is_none() {
                drop(self.0.scout.lock().await);
            }
        }
    }

    /// Makes the hops that `circuit` lacks, and learns from the time that each takes.
    async fn finish(
        &self,
        circuit: &Circuit,
        pace: &Pace,
        before_last_hop: impl FnOnce(),
    ) -> Result<(), Error> {
        let deadline = Instant::now() + self.build_timeout();
        let mut before_last_hop = Some(before_last_hop);
        for (index, next) in circuit.path().iter().enumerate().skip(circuit.hops().len()) {
            if let Some(call) = before_last_hop.take_if(|_| index + 1 == circuit.path().len()) {
                call();
            }
            let (began, hops) = (Instant::now(), index as u32 + 1);
            let extend = circuit.unless_stranded(circuit.extend(next));
            tokio::time::timeout_at(deadline, pace.step(hops, extend)).await??;
            // Beyond the third hop, a stranger may have chosen the relay, and so the time.
            if hops <= 3 {
                self.note_round_trip(began.elapsed(), hops);
            }
        }
        circuit.note_built();
        Ok(())
    }

    fn note_round_trip(&self, took: Duration, hops: u32) {
        lock(&self.0.round_trips).record(took, hops);
    }

    /// Warns once for each view.
    fn complain(&self, error: &Error) {
        if !self.0.has_complained.swap(true, Relaxed) {
            tracing::warn!("Cannot build a circuit: {error}.");
        }
    }

    /// Builds a circuit through exactly these relays, bypassing guards and path rules. That gives
    /// up anonymity: it is for testing and measuring relays.
    pub async fn circuit_through(&self, hops: Vec<Target>) -> Result<Circuit, Error> {
        self.build_along(Role::Test, hops).await
    }

    async fn build_along(&self, role: Role, hops: Vec<Target>) -> Result<Circuit, Error> {
        let circuit = &self.first_hop(role, hops).await.map_err(|(error, _)| error)?;
        let rest = |pace, _| async move { self.finish(circuit, &pace, || {}).await };
        Race::new(self).first_success(1, rest).await?;
        Ok(circuit.clone())
    }

    /// Makes the first hop, and tells `guard` how that went. `None` means that it worked but may
    /// not be used.
    pub(crate) async fn enter(
        &self,
        role: Role,
        hops: Vec<Target>,
        guard: Option<GuardAttempt>,
    ) -> Result<Option<Circuit>, Error> {
        let began = Instant::now();
        let result = self.first_hop(role, hops).await;
        let Some(guard) = guard else { return result.map(Some).map_err(|(error, _)| error) };
        self.0.guards_changed.notify_one();
        match result {
            Ok(circuit) => {
                self.0.upsets.note_guard_answered();
                if self.returns_to_guard_left(&circuit, began) {
                    return Ok(None);
                }
                Ok(guard.succeeded().await.then_some(circuit))
            }
            Err((error, blame)) => {
                if blame == Blame::Relay && !*self.0.context.offline.borrow() {
                    guard.failed();
                    self.0.upsets.note_guard_failed();
                }
                Err(error)
            }
        }
    }

    async fn first_hop(
        &self,
        role: Role,
        mut path: Vec<Target>,
    ) -> Result<Circuit, (Error, Blame)> {
        self.0.config.post_quantum.apply(&mut path).map_err(|error| (error, Blame::Nobody))?;
        let view = self.0.view.borrow().clone();
        let defaults = Params::default();
        let padding =
            Padding::new(self.0.config.padding, view.as_deref().map_or(&defaults, View::params));
        let first = path.first().ok_or((UsageError::WrongState.into(), Blame::Nobody))?;
        let began = Instant::now();
        let link = tokio::select! {
            biased;
            link = self.0.links.get(&first.specifiers, padding) => link,
            () = self.stays_silent(first) => Err(Error::Timeout),
        };
        let link = link.map_err(|error| (error, Blame::Relay))?;

        let (flow, sent) =
            (view.map(|view| view.flow().clone()).unwrap_or_default(), Instant::now());
        let plan = Plan { role, path, journal: self.0.journal.clone() };
        let create = Circuit::create(&link, plan, flow, self.0.context.budget.clone());
        let created = tokio::select! {
            biased;
            created = timeout(self.build_timeout(), create) => created.unwrap_or(Err(Error::Timeout)),
            () = link.retired() => Err(Error::Timeout),
        };
        match created {
            Ok(circuit) => {
                self.note_round_trip(sent.elapsed(), 1);
                lock(&self.0.circuits).add(&circuit);
                Ok(circuit)
            }
            Err(error) => {
                if error == Error::Timeout {
                    link.retire();
                }
                let blame = match error {
                    // A busy guard turns circuits away, and strangers can make us keep it busy.
                    Error::Destroyed => Blame::Nobody,
                    // An old link can die at our end, of a new address for one. The next dial decides.
                    Error::Timeout | Error::Link(_) | Error::Closed if link.opened < began => {
                        Blame::Nobody
                    }
                    _ => Blame::Relay,
                };
                Err((error, blame))
            }
        }
    }
}
