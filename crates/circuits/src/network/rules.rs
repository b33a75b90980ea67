//! Keeps circuits within the options that choose relays as those change, and says when they leave
//! no path (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).
//!
//! tor gives up all its circuits at each change. We give up only those that break the new rules,
//! since a controller may set the same layers of vanguards again and again, and each new circuit is
//! another chance for a hostile relay.

use std::sync::Arc;
use std::time::Duration;

use tearless_channel::events::{EventBus, EventKind, GuardStatus};
use tearless_channel::{Circuit, Error, Role};
use tearless_dir::{
    ExitNeed, Guards, GuardsError, PathError, Paths, Purpose, RelayFacts, RelayRules,
    VanguardChange, View, directory_server,
};
use tearless_proto::{LinkSpecifiers, RelayIdentity, Target};
use tokio::sync::watch;
use tokio::time::sleep;

use super::Network;
use crate::Config;

/// How soon the rules are judged again if no guard could be had, or no path.
const RECHECK: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct RuleState {
    /// Counts the changes since the start.
    version: watch::Sender<u64>,
    /// Why the rules left no path for onion circuits when they were last judged.
    obstacle: watch::Sender<Option<&'static str>>,
}

/// One task's subscription to changes of the rules. Several in a row arrive as one.
#[derive(Clone)]
pub struct RuleChanges(watch::Receiver<u64>);

impl RuleChanges {
    /// Waits for a change since the last call.
    pub async fn next(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

/// Sets up the choice of paths as `config` asks.
pub(super) fn open_paths(
    config: &Config,
    guards: Guards,
    events: EventBus,
) -> Result<Paths, GuardsError> {
    let mut paths = Paths::new(config.rules.clone(), guards);
    paths.set_vanguards(config.full_vanguards, &config.data_directory)?;
    paths.watch_vanguards(move |relay, change| {
        let status = match change {
            VanguardChange::Added => GuardStatus::VanguardAdded,
            VanguardChange::Removed => GuardStatus::VanguardRemoved,
        };
        events.emit(|| EventKind::Guard(relay, status));
    });
    Ok(paths)
}

impl Network {
    /// The options that choose relays, as they are in force.
    pub fn relay_rules(&self) -> Arc<RelayRules> {
        self.0.paths.rules()
    }

    /// Puts the rules of the present settings into force, in place of the `earlier` ones.
    pub(super) fn apply_path_rules(&self, earlier: &Config) {
        let config = self.config();
        let paths = &self.0.paths;
        let obstacle = paths.obstacle();
        let have_changed = paths.set_rules(&config.rules);
        if let Err(error) = paths.set_vanguards(config.full_vanguards, &config.data_directory) {
            tracing::warn!("{error}");
        }
        for pool in self.pools() {
            pool.set_least_interest(config.spare_timeout);
        }
        if have_changed
            || obstacle != paths.obstacle()
            || config.full_vanguards != earlier.full_vanguards
            || config.conflux != earlier.conflux
        {
            self.note_rules_changed();
        }
    }

    /// Drops the spares that break the rules, and has every other holder of a circuit check it.
    pub(crate) fn note_rules_changed(&self) {
        self.0.rules.version.send_modify(|version| *version += 1);
        for pool in self.pools() {
            pool.keep_only(|spare| self.obeys_rules(spare));
        }
        self.0.link_trouble.send_replace(());
    }

    /// A number that rises with each change of the rules.
    pub fn rules_version(&self) -> u64 {
        *self.0.rules.version.borrow()
    }

    /// The changes of the rules from now on.
    pub fn rule_changes(&self) -> RuleChanges {
        RuleChanges(self.0.rules.version.subscribe())
    }

    /// Whether `circuit` may be put to new use under the rules that are in force.
    pub fn obeys_rules(&self, circuit: &Circuit) -> bool {
        let allows_leg = |leg: &Circuit| {
            self.config().conflux != Some(false) && self.allows(leg.role(), leg.path())
        };
        self.rules_version() == 0
            || (self.allows(circuit.role(), circuit.path())
                && circuit.other_leg().is_none_or(allows_leg))
    }

    /// Waits until one of `changes` has ruled `circuit` out.
    pub async fn until_ruled_out(&self, changes: &mut RuleChanges, circuit: &Circuit) {
        changes.next().await;
        while self.obeys_rules(circuit) {
            changes.next().await;
        }
    }

    /// Does the `work` of building `circuit`, unless one of `changes` rules it out first. They must
    /// have been subscribed to before its path was chosen.
    pub(super) async fn while_allowed(
        &self,
        mut changes: RuleChanges,
        circuit: &Circuit,
        work: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        tokio::select! {
            biased;
            () = self.until_ruled_out(&mut changes, circuit) => Err(Error::Closed),
            outcome = work => outcome,
        }
    }

    /// Whether a circuit for `role` may have `path`.
    pub(super) fn allows(&self, role: Role, path: &[Target]) -> bool {
        let (Some(view), Some(first), Some(last)) =
            (self.0.directory.latest(), path.first(), path.last())
        else {
            return true;
        };
        let purpose = match role {
            Role::Exit => Purpose::Exit(ExitNeed::Lookup),
            Role::Spare | Role::ClientRendezvous => Purpose::Rendezvous,
            Role::ClientDirectory | Role::ClientIntroduction | Role::ServiceRendezvous => {
                Purpose::Onion(last)
            }
            Role::ServiceDirectory | Role::ServiceIntroduction => Purpose::Hosting(last),
            // Controllers choose their own paths, and the guards see to directory circuits.
            _ => return true,
        };
        if path.len() == 1 {
            return self.may_go_straight_to(&view, last);
        }
        self.guards().permits(&view, first)
            && self.check_last_hop(&view, role, purpose).is_ok()
            && self.0.paths.allow(&view, purpose, path, self.now(), &mut rand::rng())
    }

    /// Whether a single onion service may make `relay` a first hop.
    pub(super) fn may_go_straight_to(&self, view: &View, relay: &Target) -> bool {
        let rules = self.relay_rules();
        rules.allows_as_guard(RelayFacts::of_target(Some(view), relay))
    }

    /// Refuses a last hop that `ExcludeNodes` rules out. As in tor, a service goes to any rendezvous
    /// point, even under `StrictNodes`. Its refusals would let a visitor read the whole list, and so
    /// learn which relays can be its guards and vanguards.
    pub(super) fn check_last_hop(
        &self,
        view: &View,
        role: Role,
        purpose: Purpose<'_>,
    ) -> Result<(), PathError> {
        let (Purpose::Onion(last) | Purpose::Hosting(last)) = purpose else { return Ok(()) };
        let rules = self.relay_rules();
        let cause = match role {
            Role::ServiceRendezvous => return Ok(()),
            Role::ServiceIntroduction => "the introduction point is in ExcludeNodes",
            _ if rules.is_strict() => "the last hop is in ExcludeNodes, and StrictNodes is set",
            _ => return Ok(()),
        };
        match rules.excludes_named(view, &last.specifiers) {
            true => Err(PathError::RuledOut(cause)),
            false => Ok(()),
        }
    }

    /// Whether `ExcludeNodes` has the relay that a peer, or the hash ring, has named.
    pub fn excludes(&self, relay: &LinkSpecifiers) -> bool {
        let view = self.0.directory.latest();
        view.is_some_and(|view| self.relay_rules().excludes_named(&view, relay))
    }

    /// Fails if the rules leave no path for onion circuits, wherever those lead.
    pub fn check_onion_paths(&self, view: &View) -> Result<(), Error> {
        match self.try_onion_path(view) {
            Err(error @ PathError::RuledOut(_)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn try_onion_path(&self, view: &View) -> Result<(), PathError> {
        let nowhere = directory_server(&[], RelayIdentity { rsa: [0; 20], ed25519: None });
        self.try_path(view, Purpose::Onion(&nowhere))
    }

    fn try_path(&self, view: &View, purpose: Purpose<'_>) -> Result<(), PathError> {
        let paths = &self.0.paths;
        if !paths.rules().are_narrowed() && paths.obstacle().is_none() {
            return Ok(());
        }
        paths.pick(view, purpose, self.now(), &mut rand::rng()).map(drop)
    }

    /// Waits for a change of the rules or of the view, or until it is time to try a path again.
    pub async fn until_paths_may_differ(&self, changes: &mut RuleChanges, view: &Arc<View>) {
        tokio::select! {
            () = changes.next() => {}
            _ = self.directory().view_after(view) => {}
            () = sleep(RECHECK) => {}
        }
    }

    /// Why the options leave no path for onion circuits, if that is so.
    /// [`LinkState::changed`](crate::LinkState::changed) tells of a change.
    pub fn obstacle(&self) -> Option<&'static str> {
        self.0.paths.obstacle().or(*self.0.rules.obstacle.borrow())
    }

    /// Tries the rules on each view, and warns when they stop leaving a path. No request has a part
    /// in that, so neither a peer nor a page can mark the log. Never returns.
    pub(super) async fn keep_rules_judged(&self) {
        let mut changes = self.rule_changes();
        let mut causes = [None; 2];
        loop {
            let view = self.directory().view().await;
            let outcomes =
                [self.try_onion_path(&view), self.try_path(&view, Purpose::Exit(ExitNeed::Lookup))];
            for ((known, outcome), kind) in causes.iter_mut().zip(outcomes).zip(["onion", "exit"]) {
                let cause = match outcome {
                    Err(PathError::RuledOut(cause)) => Some(cause),
                    _ => None,
                };
                if let Some(cause) = cause.filter(|&cause| *known != Some(cause)) {
                    tracing::warn!("No {kind} circuit can be built: {cause}. Allow more relays.");
                }
                *known = cause;
            }
            if self.0.rules.obstacle.send_replace(causes[0]) != causes[0] {
                self.0.link_trouble.send_replace(());
            }
            if causes[0].is_some() || outcomes.contains(&Err(PathError::NoGuard)) {
                self.until_paths_may_differ(&mut changes, &view).await;
                continue;
            }
            tokio::select! {
                () = changes.next() => {}
                _ = self.directory().view_after(&view) => {}
            }
        }
    }
}
