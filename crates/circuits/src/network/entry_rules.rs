//! Gives the guards their settings, and ends what a change of those rules out
//! (<https://spec.torproject.org/guard-spec/guard-selection/index.html>).

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tearless_channel::events::{EventKind, GuardStatus};
use tearless_channel::link::DialRules;
use tearless_channel::link::reach::BridgeRoute;
use tearless_dir::{
    BridgeLine, BridgeStatus, GuardChange, GuardInfo, GuardLimits, GuardRules, RelayFacts,
    RelayRules, directory_server,
};
use tearless_host::{lock, off_reactor};
use tearless_proto::{RelayIdentity, Target};
use tokio::sync::watch;

use super::Network;

#[derive(Default)]
pub(super) struct EntryRules {
    applied: Mutex<Option<Applied>>,
    /// Signals that first hops which were picked before may no longer be allowed.
    changed: watch::Sender<()>,
}

/// The settings that the guards were last given.
struct Applied {
    relays: Arc<RelayRules>,
    dialling: DialRules,
    limits: GuardLimits,
}

impl Applied {
    fn for_guards(&self) -> GuardRules {
        let line = |route: &BridgeRoute| BridgeLine {
            address: route.address,
            identity: route.identity,
            is_dialable: self.dialling.allows_bridge(route),
        };
        let dialling = self.dialling.clone();
        GuardRules {
            limits: self.limits,
            relays: self.relays.clone(),
            is_dialable: Arc::new(move |address| dialling.allows_relay(address)),
            bridges: self.dialling.bridges.as_ref().map(|routes| routes.iter().map(line).collect()),
        }
    }
}

impl Network {
    /// Gives the guards their first settings, and has their changes reported.
    pub(super) fn set_up_guards(&self) {
        let events = self.events().clone();
        self.guards().listen(move |relay, change| {
            let status = match change {
                GuardChange::New => GuardStatus::New,
                GuardChange::Up => GuardStatus::Up,
                GuardChange::Down => GuardStatus::Down,
                GuardChange::Dropped => GuardStatus::Dropped,
            };
            events.emit(|| EventKind::Guard(relay, status));
        });
        self.apply_guard_rules();
    }

    /// Holds the guards to the settings that are now in force, and closes the links to first hops
    /// that a change of `EntryNodes` or `ExcludeNodes` has ruled out.
    pub(super) fn apply_guard_rules(&self) {
        let mut applied = lock(&self.0.entry_rules.applied);
        let config = self.config();
        let new = Applied {
            relays: self.relay_rules(),
            // Padding has no bearing on which first hops may be used.
            dialling: DialRules { padding: Default::default(), ..config.dial_rules() },
            limits: config.guard_limits,
        };
        let Some(old) = applied.take() else {
            self.guards().set_rules(new.for_guards());
            *applied = Some(new);
            return;
        };
        let do_relays_differ = old.relays.guard_rules_differ(&new.relays)
            || old.relays.is_strict() != new.relays.is_strict();
        let do_first_hops_differ = do_relays_differ || old.dialling != new.dialling;
        if do_first_hops_differ || old.limits != new.limits {
            self.guards().set_rules(new.for_guards());
        }
        if do_first_hops_differ {
            // What failed by the old way may well work by the new.
            self.guards().retry_all();
            self.0.entry_rules.changed.send_replace(());
            if do_relays_differ {
                self.close_links_ruled_out_by(&new.relays);
            }
            self.0.changes.announce_return();
            self.note_rules_changed();
        }
        *applied = Some(new);
    }

    fn close_links_ruled_out_by(&self, rules: &RelayRules) {
        let view = self.0.directory.latest();
        self.0.links.close_unless(|identity: Option<&RelayIdentity>, address: SocketAddr| {
            if let Some(bridge) = self.guards().bridge_at(address) {
                return bridge.is_allowed;
            }
            let Some(identity) = identity else { return false };
            let listed = view.as_ref().and_then(|view| view.relay(identity));
            let relay = listed.unwrap_or_else(|| directory_server(&[address], *identity));
            rules.allows_as_guard(RelayFacts::of_target(view.as_deref(), &relay))
        });
    }

    /// Signals each change in which first hops are allowed, or in how they are dialled.
    pub(crate) fn entry_changes(&self) -> watch::Receiver<()> {
        self.0.entry_rules.changed.subscribe()
    }

    /// `relay` as the first hop of a path that a controller has named, if it may be dialled. With
    /// bridges in use, only they may.
    pub fn permitted_first_hop(&self, relay: &RelayIdentity) -> Option<Target> {
        if let Some(bridges) = self.bridges() {
            let usable = bridges.iter().filter(|bridge| bridge.is_allowed && !bridge.is_down);
            let mut targets = usable.filter_map(|bridge| bridge.target(self.now()));
            return targets.find(|bridge| relay.is_proven_by(bridge.identity()));
        }
        let dialling = self.config().dial_rules();
        let listed = self.directory().usable_view()?.relay(relay)?;
        let is_dialable = listed.specifiers.addresses().iter().any(|it| dialling.allows_relay(*it));
        is_dialable.then_some(listed)
    }

    /// The guards of the sample in use, or the bridges.
    pub fn guard_list(&self) -> Vec<GuardInfo> {
        self.guards().list()
    }

    /// The bridges, if they are in use.
    pub fn bridges(&self) -> Option<Vec<BridgeStatus>> {
        self.guards().bridges()
    }

    /// Forgets the guards in use and draws others. Open circuits stay.
    pub fn drop_guards(&self) {
        self.guards().drop_all();
        off_reactor(|| self.save());
    }
}
