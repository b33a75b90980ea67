//! Keeps `tor-guardmgr`'s state in the guard file, and converts tor's guards into that form
//! (<https://spec.torproject.org/guard-spec/appendices.html#persistent-state>).

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tearless_host::lock;
use tearless_proto::RelayIdentity;
use tor_linkspec::RelayIds;
use tor_llcrypto::pk::ed25519::Ed25519Identity;
use tor_llcrypto::pk::rsa::RsaIdentity;
use tor_persist::{LockStatus, StateMgr};

use super::GuardsError;
use super::tor_state::TorGuard;
use crate::state_file::StateFile;
use crate::view::View;

const NAME: &str = "tearless-guards.json";

/// Holds the state in memory for the algorithm, so that it never waits for the disk.
#[derive(Clone)]
pub(super) struct Storage(Arc<Inner>);

struct Inner {
    file: StateFile,
    current: Mutex<Value>,
}

impl Storage {
    pub(super) fn open(directory: &Path) -> Result<Self, GuardsError> {
        let interpret = |state: &Value| is_plausible(state).then(|| state.clone());
        let (file, state) = StateFile::open(&directory.join(NAME), "guards", interpret)?;
        Ok(Self(Arc::new(Inner { file, current: state.unwrap_or_default().into() })))
    }

    pub(super) fn flush(&self) -> Result<(), GuardsError> {
        self.0.file.write(|| lock(&self.0.current).clone())
    }

    /// The RSA identities of all guards, as last stored.
    pub(super) fn sampled(&self) -> Vec<[u8; 20]> {
        all_guards(&lock(&self.0.current)).filter_map(|guard| rsa_identity(&guard["id"])).collect()
    }

    /// The RSA identities of the usual sample: the confirmed guards first, and each in its order.
    pub(super) fn by_preference(&self) -> Vec<[u8; 20]> {
        let state = lock(&self.0.current);
        let list = |name| state["default"][name].as_array().into_iter().flatten();
        let confirmed: Vec<_> = list("confirmed").filter_map(rsa_identity).collect();
        let sampled = list("guards").filter_map(|guard| rsa_identity(&guard["id"]));
        confirmed.iter().copied().chain(sampled.filter(|id| !confirmed.contains(id))).collect()
    }

    /// Makes `guards` the sample, in their order. One without a date gets `now`.
    pub(super) fn adopt(&self, guards: &[TorGuard], now: SystemTime) {
        let date = |time| humantime::format_rfc3339_seconds(time).to_string();
        let id = |guard: &TorGuard| json!({ "rsa": RsaIdentity::from(guard.rsa) });
        let describe = |guard: &TorGuard| {
            let sampled_on = guard.sampled_on.unwrap_or(now);
            let confirmed_on = guard.is_confirmed.then(|| guard.confirmed_on.unwrap_or(sampled_on));
            json!({
                "id": id(guard),
                "orports": [],
                "added_at": date(sampled_on),
                "confirmed_at": confirmed_on.map(date),
                "unlisted_since": guard.unlisted_since.map(date),
            })
        };
        let sample: Vec<_> = guards.iter().map(describe).collect();
        let confirmed: Vec<_> = guards.iter().filter(|guard| guard.is_confirmed).map(id).collect();
        *lock(&self.0.current) = json!({ "default": { "guards": sample, "confirmed": confirmed } });
    }

    /// The confirmed guards that are known only by the RSA identity that tor kept, in their order.
    pub(super) fn incomplete_confirmed(&self) -> Vec<RelayIdentity> {
        let state = lock(&self.0.current);
        let confirmed = state["default"]["confirmed"].as_array().into_iter().flatten();
        confirmed.filter_map(incomplete_identity).collect()
    }

    /// Gives the guards that are known only by their RSA identities the Ed25519 identities that
    /// `view` has for them, and says whether anything changed. `tor-guardmgr` drops a guard whose
    /// second identity it finds out by itself.
    ///
    /// It also panics if such a guard is listed but has no usable microdescriptor. That guard gets a
    /// [stand-in](stand_in_identity), so the algorithm waits for its microdescriptor as for any other.
    pub(super) fn complete_identities(&self, view: &View) -> bool {
        let mut has_changed = false;
        let mut complete = |id: &mut Value| {
            let Some(known) = incomplete_identity(id) else { return };
            let completed = match view.find(&known) {
                Some(relay) => json!(RelayIds::from_relay_ids(&relay)),
                None if view.has_dropped(&known) => return,
                None => json!({ "rsa": id["rsa"], "ed25519": stand_in_identity(known.rsa) }),
            };
            has_changed |= *id != completed;
            *id = completed;
        };
        let mut state = lock(&self.0.current);
        if let Some(Value::Array(guards)) = state.pointer_mut("/default/guards") {
            guards.iter_mut().filter_map(|guard| guard.get_mut("id")).for_each(&mut complete);
        }
        if let Some(Value::Array(confirmed)) = state.pointer_mut("/default/confirmed") {
            confirmed.iter_mut().for_each(&mut complete);
        }
        has_changed
    }
}

fn all_guards(state: &Value) -> impl Iterator<Item = &Value> {
    let samples = state.as_object().into_iter().flat_map(|samples| samples.values());
    samples.filter_map(|sample| sample["guards"].as_array()).flatten()
}

/// `tor-guardmgr` can panic on a guard that has no RSA identity.
fn is_plausible(state: &Value) -> bool {
    let is_named = |guard: &Value| guard["id"]["rsa"].is_string();
    (state.is_null() || state.is_object()) && all_guards(state).all(is_named)
}

fn rsa_identity(id: &Value) -> Option<[u8; 20]> {
    Some(RsaIdentity::deserialize(&id["rsa"]).ok()?.to_bytes())
}

fn incomplete_identity(id: &Value) -> Option<RelayIdentity> {
    let rsa = rsa_identity(id)?;
    let is_incomplete = id["ed25519"].is_null() || id["ed25519"] == json!(stand_in_identity(rsa));
    is_incomplete.then_some(RelayIdentity { rsa, ed25519: None })
}

/// The RSA identity followed by zeros. Nobody has the key to it, and no two guards share one.
fn stand_in_identity(rsa: [u8; 20]) -> Ed25519Identity {
    let mut bytes = [0; 32];
    bytes[..rsa.len()].copy_from_slice(&rsa);
    bytes.into()
}

impl StateMgr for Storage {
    fn load<D: DeserializeOwned>(&self, _key: &str) -> Result<Option<D>, tor_persist::Error> {
        let state = Option::<D>::deserialize(&*lock(&self.0.current));
        Ok(state.inspect_err(|_| self.0.file.set_aside()).unwrap_or_default())
    }

    fn store<S: Serialize>(&self, _key: &str, state: &S) -> Result<(), tor_persist::Error> {
        *lock(&self.0.current) = serde_json::to_value(state).expect("the guard state is JSON");
        Ok(())
    }

    fn can_store(&self) -> bool {
        true
    }

    /// The daemon holds the data directory's lock.
    fn try_lock(&self) -> Result<LockStatus, tor_persist::Error> {
        Ok(LockStatus::AlreadyHeld)
    }

    fn unlock(&self) -> Result<(), tor_persist::Error> {
        Ok(())
    }
}
