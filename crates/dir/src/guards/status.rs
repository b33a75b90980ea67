//! What a controller is told about guards and bridges
//! (<https://spec.torproject.org/control-spec/replies.html#GUARD>).

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

use tearless_host::lock;
use tearless_proto::RelayIdentity;

/// A guard or a bridge at one moment.
#[derive(Clone)]
#[non_exhaustive]
pub struct GuardInfo {
    /// Who it is. Only its RSA identity is given.
    pub relay: RelayIdentity,
    /// Whether it can be used.
    pub state: GuardState,
    /// Since when it has been down, or missing from the consensus.
    pub since: Option<SystemTime>,
}

impl GuardInfo {
    pub(super) fn new(rsa: [u8; 20], state: GuardState, since: Option<SystemTime>) -> Self {
        Self { relay: RelayIdentity { rsa, ed25519: None }, state, since }
    }
}

/// Whether a guard can be used, in tor's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuardState {
    /// It is in the sample, and has not been used.
    NeverConnected,
    /// The consensus no longer lists it as a guard, or the settings rule it out.
    Unusable,
    /// The latest attempt to reach it failed.
    Down,
    /// It has been used, and is not known to be down.
    Up,
}

/// What has become of a guard or a bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuardChange {
    /// It is now one of ours.
    New,
    /// It has been reached, for the first time or after it was down.
    Up,
    /// It could not be reached.
    Down,
    /// It has been forgotten.
    Dropped,
}

type Listener = Box<dyn Fn(RelayIdentity, GuardChange) + Send + Sync>;

/// Remembers what has been said of each guard, and tells the listener what is new.
#[derive(Default)]
pub(super) struct Statuses {
    listener: OnceLock<Listener>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    guards: HashSet<[u8; 20]>,
    /// For each that has been tried: since when it has been down, if it is.
    tried: HashMap<[u8; 20], Option<SystemTime>>,
}

impl Statuses {
    pub(super) fn listen(&self, listener: Listener) {
        self.listener.get_or_init(|| listener);
    }

    /// Takes in that `guards` are now all that we have.
    pub(super) fn note_all(&self, guards: &[[u8; 20]]) {
        let mut state = lock(&self.state);
        let before = std::mem::replace(&mut state.guards, guards.iter().copied().collect());
        for dropped in before.iter().filter(|guard| !guards.contains(guard)) {
            state.tried.remove(dropped);
            self.tell(*dropped, GuardChange::Dropped);
        }
        for new in guards.iter().filter(|guard| !before.contains(*guard)) {
            self.tell(*new, GuardChange::New);
        }
    }

    pub(super) fn note_up(&self, guard: [u8; 20]) {
        if lock(&self.state).tried.insert(guard, None) != Some(None) {
            self.tell(guard, GuardChange::Up);
        }
    }

    pub(super) fn note_down(&self, guard: [u8; 20], now: SystemTime) {
        lock(&self.state).tried.entry(guard).or_default().get_or_insert(now);
        self.tell(guard, GuardChange::Down);
    }

    /// The status of a guard that has been used, and that is still allowed.
    pub(super) fn of_used(&self, guard: [u8; 20]) -> GuardInfo {
        let since = lock(&self.state).tried.get(&guard).copied().flatten();
        let state = if since.is_some() { GuardState::Down } else { GuardState::Up };
        GuardInfo::new(guard, state, since)
    }

    fn tell(&self, rsa: [u8; 20], change: GuardChange) {
        if let Some(listener) = self.listener.get() {
            listener(RelayIdentity { rsa, ed25519: None }, change);
        }
    }
}
