//! Chooses among the configured bridges, and keeps their descriptors
//! (<https://spec.torproject.org/guard-spec/guard-selection/index.html>).
//!
//! The bridges have a random order that lasts across restarts, and circuits take the first few that
//! are not down. A bridge is down from a failed connection until one succeeds. No peer can cause
//! either, and so none can move us to another bridge.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tearless_host::lock;
use tearless_proto::{RelayIdentity, Target};
use tokio::sync::watch;
use tokio::time::Instant;

use super::bridge_descriptor::{BridgeDescriptor, BridgeDescriptorError};
use super::first_hop::FirstHop;
use crate::relay_set::RelayFacts;
use crate::rules::RelayRules;
use crate::state_file::{GuardsError, StateFile};
use crate::view::View;

pub(super) const NAME: &str = "tearless-bridges.json";

/// The most bridges that can be configured. Each of them is dialled at the start.
pub const MAX_BRIDGES: usize = 256;

/// What the choice of a bridge needs to know of its line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BridgeLine {
    /// Its address, which no other bridge has.
    pub address: SocketAddr,
    /// The identity that it must prove, if the line gives one.
    pub identity: Option<RelayIdentity>,
    /// Whether the firewall and the proxy let us dial it.
    pub is_dialable: bool,
}

/// What we know of one bridge.
#[derive(Clone)]
pub struct BridgeStatus {
    /// The address of its line.
    pub address: SocketAddr,
    /// Who it is, by its line or else by the first descriptor that it sent.
    pub identity: Option<RelayIdentity>,
    /// Its latest descriptor, which may have expired.
    pub descriptor: Option<Arc<BridgeDescriptor>>,
    /// Whether the settings let us use it.
    pub is_allowed: bool,
    /// Whether it is passed over until a connection to it succeeds.
    pub is_down: bool,
    line: BridgeLine,
    /// Whether the latest connection to it succeeded.
    is_up: bool,
    has_failed_as_directory: bool,
}

impl BridgeStatus {
    fn new(line: BridgeLine, kept: Option<Arc<BridgeDescriptor>>, now: SystemTime) -> Self {
        let descriptor = kept
            .filter(|kept| line.identity.is_none_or(|named| named.is_proven_by(&kept.identity)));
        // A bridge that is known only by its address may have new keys after a long absence.
        let learnt = descriptor.as_ref().filter(|it| it.is_valid_at(now)).map(|it| it.identity);
        Self {
            address: line.address,
            identity: line.identity.or(learnt),
            descriptor,
            is_allowed: false,
            is_down: false,
            line,
            is_up: false,
            has_failed_as_directory: false,
        }
    }

    /// The bridge as a first hop, if its descriptor is valid.
    pub fn target(&self, now: SystemTime) -> Option<Target> {
        Some(self.valid_descriptor(now)?.target(self.address))
    }

    pub(super) fn first_hop<'a>(&self, view: &'a View, now: SystemTime) -> Option<FirstHop<'a>> {
        let descriptor = self.valid_descriptor(now)?;
        let mut target = descriptor.target(self.address);
        target.kem_key = view.relay(&descriptor.identity).and_then(|listed| listed.kem_key);
        Some(FirstHop {
            target,
            listed: view.find(&descriptor.identity),
            addresses: descriptor.addresses.iter().copied().chain([self.address.ip()]).collect(),
        })
    }

    pub(super) fn rsa(&self) -> Option<[u8; 20]> {
        self.identity.map(|identity| identity.rsa)
    }

    fn valid_descriptor(&self, now: SystemTime) -> Option<&BridgeDescriptor> {
        self.descriptor.as_deref().filter(|descriptor| descriptor.is_valid_at(now))
    }

    fn judge(&mut self, rules: &RelayRules) {
        let nickname = self.descriptor.as_ref().map(|descriptor| descriptor.nickname.as_str());
        let is_excluded = rules.excludes(RelayFacts::new(self.rsa(), nickname, [self.address]));
        self.is_allowed = self.line.is_dialable && !is_excluded;
    }
}

/// One bridge in the file.
#[derive(Deserialize, Serialize)]
struct Stored {
    address: SocketAddr,
    descriptor: Option<String>,
}

pub(super) struct Bridges {
    file: StateFile,
    state: Mutex<State>,
    /// Signals that a bridge has become usable or unusable, or that the list has changed.
    pub(super) changed: watch::Sender<()>,
}

struct State {
    are_in_use: bool,
    /// In the order of our preference. While bridges are not in use, these are the last that were.
    all: Vec<BridgeStatus>,
    rules: Arc<RelayRules>,
    /// When those that were down were last given another try.
    retried_at: Option<Instant>,
}

impl Bridges {
    pub(super) fn open(directory: &Path, now: SystemTime) -> Result<Self, GuardsError> {
        let interpret = |state: &Value| Vec::<Stored>::deserialize(state).ok();
        let (file, stored) = StateFile::open(&directory.join(NAME), "bridges", interpret)?;
        let restore = |Stored { address, descriptor }| {
            let descriptor = descriptor.and_then(|text| BridgeDescriptor::verify(&text).ok());
            let line = BridgeLine { address, identity: None, is_dialable: false };
            BridgeStatus::new(line, descriptor.map(Arc::new), now)
        };
        let all = stored.into_iter().flatten().take(MAX_BRIDGES).map(restore).collect();
        let state = State { are_in_use: false, all, rules: Arc::default(), retried_at: None };
        Ok(Self { file, state: state.into(), changed: watch::Sender::new(()) })
    }

    /// Writes the order and the descriptors to disk. While bridges are not in use, each is kept only
    /// for as long as its descriptor is valid.
    pub(super) fn save(&self, now: SystemTime) -> Result<(), GuardsError> {
        let all = {
            let State { are_in_use, all, .. } = &mut *self.state();
            if all.is_empty() {
                return Ok(());
            }
            all.retain(|bridge| *are_in_use || bridge.valid_descriptor(now).is_some());
            all.clone()
        };
        let store = |bridge: &BridgeStatus| Stored {
            address: bridge.address,
            descriptor: bridge.descriptor.as_ref().map(|descriptor| descriptor.text.to_string()),
        };
        self.file.write(|| json!(Vec::from_iter(all.iter().map(store))))
    }

    /// Puts `lines` in use, or with `None` no bridges. Those that stay keep their order and their
    /// descriptors, and new ones go behind them.
    pub(super) fn configure(
        &self,
        lines: Option<&[BridgeLine]>,
        rules: Arc<RelayRules>,
        now: SystemTime,
    ) {
        self.change(|state| {
            let were_in_use = std::mem::replace(&mut state.are_in_use, lines.is_some());
            state.rules = rules;
            let Some(lines) = lines else { return };
            let mut new = lines.to_vec();
            new.shuffle(&mut rand::rng());
            let mut all = Vec::new();
            for bridge in std::mem::take(&mut state.all) {
                let Some(at) = new.iter().position(|it| it.address == bridge.address) else {
                    continue;
                };
                all.push(match new.remove(at) {
                    line if line == bridge.line && were_in_use => bridge,
                    line => BridgeStatus::new(line, bridge.descriptor, now),
                });
            }
            all.extend(new.into_iter().map(|line| BridgeStatus::new(line, None, now)));
            all.iter_mut().for_each(|bridge| bridge.judge(&state.rules));
            state.all = all;
        });
    }

    pub(super) fn are_in_use(&self) -> bool {
        self.state().are_in_use
    }

    /// The bridges in the order of our preference, if they are in use.
    pub(super) fn all(&self) -> Option<Vec<BridgeStatus>> {
        let state = self.state();
        state.are_in_use.then(|| state.all.clone())
    }

    pub(super) fn at(&self, address: SocketAddr) -> Option<BridgeStatus> {
        let state = self.state();
        state.all.iter().find(|bridge| state.are_in_use && bridge.address == address).cloned()
    }

    /// The identities of the bridges that are in use, or last were.
    pub(super) fn identities(&self) -> Vec<[u8; 20]> {
        self.state().all.iter().filter_map(BridgeStatus::rsa).collect()
    }

    /// The first `count` bridges that are not down, if bridges are in use. One whose descriptor is
    /// on its way keeps its place, or each start would send circuits through whichever is quickest.
    pub(super) fn leading(&self, count: usize) -> Option<Vec<BridgeStatus>> {
        let state = self.state();
        let mut seen = HashSet::new();
        let working = state.all.iter().filter(|bridge| bridge.is_allowed && !bridge.is_down);
        let distinct = working.filter(|bridge| bridge.rsa().is_none_or(|rsa| seen.insert(rsa)));
        state.are_in_use.then(|| distinct.take(count).cloned().collect())
    }

    /// Up to `count` bridges that can be asked for the directory, if bridges are in use.
    pub(super) fn directories(&self, count: usize, now: SystemTime) -> Option<Vec<Target>> {
        let mut described = self.leading(usize::MAX)?;
        described.retain(|bridge| bridge.valid_descriptor(now).is_some());
        if described.iter().any(|bridge| !bridge.has_failed_as_directory) {
            described.retain(|bridge| !bridge.has_failed_as_directory);
        }
        Some(described.iter().filter_map(|bridge| bridge.target(now)).take(count).collect())
    }

    pub(super) fn note_directory_result(&self, rsa: [u8; 20], useful: bool) {
        for bridge in self.state().all.iter_mut().filter(|bridge| bridge.rsa() == Some(rsa)) {
            bridge.has_failed_as_directory = !useful;
        }
    }

    /// Takes in the `descriptor` that came from `address`, on a link to `proven`. Returns it unless
    /// we had it already, or a later one.
    pub(super) fn receive(
        &self,
        address: SocketAddr,
        proven: &RelayIdentity,
        descriptor: BridgeDescriptor,
        now: SystemTime,
    ) -> Result<Option<Arc<BridgeDescriptor>>, BridgeDescriptorError> {
        if !descriptor.is_valid_at(now) {
            return Err(BridgeDescriptorError::Untimely);
        }
        self.change(|State { all, rules, .. }| {
            let Some(bridge) = all.iter_mut().find(|bridge| bridge.address == address) else {
                return Ok(None);
            };
            let is_expected =
                bridge.identity.is_none_or(|known| known.is_proven_by(&descriptor.identity));
            if descriptor.identity != *proven || !is_expected {
                return Err(BridgeDescriptorError::WrongIdentity);
            }
            bridge.has_failed_as_directory = false;
            bridge.identity.get_or_insert(descriptor.identity);
            let is_known = bridge.valid_descriptor(now).is_some_and(|held| {
                held.digest == descriptor.digest || descriptor.published < held.published
            });
            if is_known {
                return Ok(None);
            }
            bridge.descriptor = Some(descriptor.into());
            bridge.judge(rules);
            Ok(bridge.descriptor.clone())
        })
    }

    /// Notes that the bridge at `address` has been reached. If all were down, the fault was most
    /// likely ours, so the others get another try before this one takes their place.
    pub(super) fn note_up(&self, address: SocketAddr) {
        if self.at(address).is_none_or(|bridge| bridge.is_up) {
            return;
        }
        self.change(|State { all, retried_at, .. }| {
            let was_outage = all.iter().all(|bridge| bridge.is_down || !bridge.is_allowed);
            if was_outage {
                *retried_at = Some(Instant::now());
            }
            for bridge in all {
                bridge.is_up |= bridge.address == address;
                bridge.is_down &= !(bridge.is_up || was_outage && bridge.descriptor.is_some());
            }
        });
    }

    /// Notes that a try at the bridge at `address`, which `began` at that time, has failed. A bridge
    /// that has never worked goes last, so that the next start does not wait for it.
    pub(super) fn note_down(&self, address: SocketAddr, began: Instant) {
        self.change(|State { all, retried_at, .. }| {
            let Some(at) = all.iter().position(|bridge| bridge.address == address) else { return };
            // A dial from an outage can outlast it, and must not use up the bridge's new try.
            if all[at].descriptor.is_some() && Some(began) < *retried_at {
                return;
            }
            all[at].is_up = false;
            all[at].is_down = true;
            if all[at].descriptor.is_none() {
                all[at..].rotate_left(1);
            }
        });
    }

    /// Gives the bridges that have worked before another try.
    pub(super) fn retry_all(&self) {
        self.change(|State { all, retried_at, .. }| {
            *retried_at = Some(Instant::now());
            all.iter_mut().for_each(|bridge| bridge.is_down &= bridge.descriptor.is_none());
        });
    }

    pub(super) fn were_retried_since(&self, time: Instant) -> bool {
        Some(time) < self.state().retried_at
    }

    /// Draws a new order.
    pub(super) fn shuffle(&self) {
        self.change(|State { all, .. }| all.shuffle(&mut rand::rng()));
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.send_replace(());
        result
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

#[cfg(test)]
mod tests;
