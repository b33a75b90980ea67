//! Builds a circuit from a spare, or from a guard hop by hop
//! (<https://spec.torproject.org/tor-spec/create-created-cells.html>).

use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use tearless_channel::events::{CircuitEnding, Detail, EventKind};
use tearless_channel::{Circuit, Error, Role};
use tearless_dir::{Purpose, View};
use tearless_proto::Target;
use tokio::time::Instant;

use super::Network;
use super::path_bias::OWN_HOPS;
use crate::{AttemptTimer, HedgedAttempts, PostQuantum, bootstrap};

/// The paths that one circuit may try while those before are overdue.
pub(super) const MAX_PATHS: usize = 4;
/// The round trips that a new link takes: TCP, TLS, the link handshake, and the first hop.
pub(super) const DIAL_HOPS: u32 = 4;

impl Network {
    /// Builds one circuit, for a test or a measurement.
    pub async fn circuit(&self, purpose: Purpose<'_>) -> Result<Circuit, Error> {
        self.circuit_for(Role::Test, purpose).await
    }

    /// Builds one circuit, over another path if the first is overdue.
    pub async fn circuit_for(&self, role: Role, purpose: Purpose<'_>) -> Result<Circuit, Error> {
        let attempt = |timer, _| async move { self.try_circuit(role, purpose, &timer).await };
        HedgedAttempts::new(self).first_success(MAX_PATHS, attempt).await
    }

    /// Builds one circuit over one path. It waits for as long as there is no directory or no guard,
    /// so an error is about the relays beyond the guard.
    pub async fn try_circuit(
        &self,
        role: Role,
        purpose: Purpose<'_>,
        timer: &AttemptTimer,
    ) -> Result<Circuit, Error> {
        self.try_circuit_in_steps(role, purpose, timer, true, || {}).await
    }

    /// Like [`Self::try_circuit`], for a caller that paces its circuits and may leave spares to
    /// others. `before_last_hop` is called once the hops that we chose ourselves are made, since a
    /// peer may have chosen the last, and so the time that it takes.
    pub async fn try_circuit_in_steps(
        &self,
        role: Role,
        purpose: Purpose<'_>,
        timer: &AttemptTimer,
        may_take_spare: bool,
        before_last_hop: impl FnOnce(),
    ) -> Result<Circuit, Error> {
        // The pools build with no request behind them, and leave spares to others.
        if may_take_spare && (role.is_a_clients() || role == Role::Test) {
            self.note_activity();
        }
        // Thousands may wait here, so the state of building is allocated only afterwards.
        let _slot = self.0.build_slots.take(role).await;
        Box::pin(self.build(role, purpose, timer, may_take_spare, before_last_hop)).await
    }

    async fn build(
        &self,
        role: Role,
        purpose: Purpose<'_>,
        timer: &AttemptTimer,
        may_take_spare: bool,
        before_last_hop: impl FnOnce(),
    ) -> Result<Circuit, Error> {
        let mut callback = Some(before_last_hop);
        let mut before_last_hop = || {
            if let Some(callback) = callback.take() {
                callback();
            }
        };
        let view = self.directory().view().await;
        let rule_changes = self.rule_changes();
        self.check_last_hop(&view, role, purpose)?;
        let spare = if may_take_spare { self.take_spare(&view, role, purpose)? } else { None };
        let circuit = match spare {
            Some(spare) => spare,
            None => match purpose {
                Purpose::Onion(last) if self.may_dial(&view, role, last, timer) => {
                    before_last_hop();
                    timer.step(DIAL_HOPS, self.first_hop(role, vec![last.clone()])).await?
                }
                Purpose::Onion(last)
                    if matches!(role, Role::ServiceIntroduction | Role::ServiceDirectory) =>
                {
                    Box::pin(self.through_guard(role, Purpose::Hosting(last))).await?
                }
                _ => Box::pin(self.through_guard(role, purpose)).await?,
            },
        };
        if let Some(service) = timer.service() {
            circuit.assign_to(service);
        }
        self.0.bootstrap.reach(bootstrap::BUILDING);
        let finish = self.finish(&circuit, timer, before_last_hop);
        self.while_allowed(rule_changes, &circuit, finish).await?;
        self.0.bootstrap.reach(bootstrap::DONE);
        Ok(circuit)
    }

    /// Builds a circuit through the very relays of `earlier`, which shows us to no new relay. It
    /// fails if the link of `earlier` has ended, as its guard may no longer be the one to use, or if
    /// the rules no longer allow those relays.
    pub async fn rebuild(&self, earlier: &Circuit) -> Result<Circuit, Error> {
        if earlier.link().closed().now_or_never().is_some() || !self.obeys_rules(earlier) {
            return Err(Error::Closed);
        }
        self.build_along(earlier.role(), earlier.path().to_vec()).await
    }

    /// Extends an introduction circuit that was refused to the `next` introduction point, as tor
    /// does. Ask [`Circuit::can_extend_to`] first.
    pub async fn extend_refused(
        &self,
        circuit: &Circuit,
        next: &Target,
        timer: &AttemptTimer,
    ) -> Result<(), Error> {
        let mut path = circuit.path().to_vec();
        path.push(next.clone());
        // The introduction point that refused becomes a middle hop.
        if self.relay_rules().are_narrowed() && !self.allows(circuit.role(), &path) {
            return Err(Error::Closed);
        }
        self.config().apply_post_quantum(&mut path)?;
        circuit.repurpose(circuit.role(), path);
        self.finish(circuit, timer, || {}).await
    }

    /// A single onion service goes straight to its introduction and rendezvous points, if they are
    /// listed relays: a visitor must not be able to have it dial any address. A lone hop does not
    /// prove a post-quantum key. A hedged attempt takes a full path, in case our way there is
    /// blocked.
    fn may_dial(&self, view: &View, role: Role, relay: &Target, timer: &AttemptTimer) -> bool {
        let config = self.config();
        let is_listed = |listed: Target| {
            let mut named = relay.specifiers.addresses().iter();
            named.all(|address| listed.specifiers.addresses().contains(address))
        };
        config.single_onion
            && matches!(role, Role::ServiceIntroduction | Role::ServiceRendezvous)
            && config.post_quantum != PostQuantum::Strict
            && timer.is_first()
            && self.may_go_straight_to(view, relay)
            && view.relay(relay.identity()).is_some_and(is_listed)
            && self.0.context.rules().may_dial(relay.specifiers.addresses())
    }

    /// Makes the hops that `circuit` lacks, and learns from the time that each takes.
    pub(super) async fn finish(
        &self,
        circuit: &Circuit,
        timer: &AttemptTimer,
        before_last_hop: impl FnOnce(),
    ) -> Result<(), Error> {
        let deadline = Instant::now() + self.timeouts().configured();
        let mut before_last_hop = Some(before_last_hop);
        let mut counted = (circuit.hops().len() == 1).then(|| self.count_building(circuit));
        for (index, next) in circuit.path().iter().enumerate().skip(circuit.hops().len()) {
            if let Some(call) = before_last_hop.take_if(|_| index + 1 == circuit.path().len()) {
                call();
            }
            let began = Instant::now();
            let hops = index as u32 + 1;
            let extend = circuit.extend(next);
            let made = tokio::time::timeout_at(deadline, timer.step(hops, extend)).await;
            let made = made.unwrap_or(Err(Error::Timeout));
            if let Some(step) = counted.take_if(|_| made.is_err() || hops == OWN_HOPS) {
                step.end(made.as_ref().err());
            }
            if made == Err(Error::Timeout) {
                circuit.note_ending(CircuitEnding::TimedOut);
                self.0.timeouts.count_circuit(false);
            }
            made?;
            // Beyond the third hop, a stranger may have chosen the relay, and so the time.
            if hops <= OWN_HOPS && !circuit.is_steered() {
                self.0.timeouts.record(began.elapsed(), hops);
            }
        }
        circuit.note_built();
        self.pad_and_keep(circuit);
        self.0.timeouts.count_circuit(true);
        if self.events().follows(Detail::Timeouts) && self.0.timeouts.has_learned() {
            self.events().emit(|| EventKind::BuildTimes(self.0.timeouts.summary(false)));
        }
        Ok(())
    }

    /// Warns once for each view. A peer names the last hop of an onion circuit, and a page the port
    /// that an exit must allow, so either could use a warning about those to mark our log.
    pub(super) fn warn_once(&self, purpose: Purpose<'_>, error: &Error) {
        let is_ours_alone = matches!(purpose, Purpose::Rendezvous | Purpose::Hosting(_));
        if is_ours_alone && !self.0.has_warned.swap(true, Relaxed) {
            tracing::warn!("Cannot build a circuit: {error}.");
        }
    }

    /// Builds the one-hop circuit over which a relay gives its descriptor to `authority`. A relay's
    /// address is public, but this would give away that of a client or service, so they are refused.
    pub async fn circuit_to_authority(&self, authority: &Target) -> Result<Circuit, Error> {
        let config = self.config();
        if !config.directory_cache || !config.authorities.servers.contains(authority) {
            return Err(Error::Local("only a relay may bypass its guards, to an authority".into()));
        }
        self.build_along(Role::Test, vec![authority.clone()]).await
    }

    /// Builds a circuit through exactly these relays, bypassing guards and path rules. That gives
    /// up anonymity: it is for testing and measuring relays.
    #[cfg(feature = "back-doors")]
    pub async fn circuit_through(&self, hops: Vec<Target>) -> Result<Circuit, Error> {
        self.build_along(Role::Test, hops).await
    }

    async fn build_along(&self, role: Role, hops: Vec<Target>) -> Result<Circuit, Error> {
        let circuit = &self.first_hop(role, hops).await?;
        let rest = |timer, _| async move { self.finish(circuit, &timer, || {}).await };
        HedgedAttempts::new(self).first_success(1, rest).await?;
        Ok(circuit.clone())
    }
}
