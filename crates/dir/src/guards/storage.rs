//! Keeps `tor-guardmgr`'s state in the guard file, and converts tor's guards into that form
//! (<https://spec.torproject.org/guard-spec/appendices.html#persistent-state>).

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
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
/// The sample for all ordinary settings, and that for settings which rule most guards out.
const USUAL: &str = "default";
const RESTRICTED: &str = "restricted";

/// Holds the state in memory for the algorithm, so that it never waits for the disk.
///
/// The algorithm can filter guards only by lists of addresses. So it is always shown the sample in
/// use as its usual one, with the guards that the settings rule out marked as disabled. Neither
/// reaches the file.
#[derive(Clone)]
pub(super) struct Storage(Arc<Inner>);

struct Inner {
    file: StateFile,
    current: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the file holds.
    samples: Value,
    is_restricted: bool,
    barred: HashSet<[u8; 20]>,
}

/// One guard of a sample.
pub(super) struct Sampled {
    pub(super) rsa: [u8; 20],
    /// There are none until a view has described it.
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) is_confirmed: bool,
    pub(super) unlisted_since: Option<SystemTime>,
}

impl State {
    fn name_in_use(&self) -> &'static str {
        if self.is_restricted { RESTRICTED } else { USUAL }
    }

    /// The `guards` or the `confirmed` of the sample in use.
    fn list(&self, name: &str) -> impl Iterator<Item = &Value> {
        self.samples[self.name_in_use()][name].as_array().into_iter().flatten()
    }

    fn set_lists(&mut self, guards: Vec<Value>, confirmed: Vec<Value>) {
        // The algorithm cannot load a state without its usual sample.
        if self.samples[USUAL].is_null() {
            self.samples[USUAL] = empty_sample();
        }
        let name = self.name_in_use();
        self.samples[name] = json!({ "guards": guards, "confirmed": confirmed });
    }

    /// Turns the form of the file into that of the algorithm, or back.
    fn swap_samples(&self, samples: &mut Value) {
        if self.is_restricted {
            let mut take = |name: &str| match samples[name].take() {
                Value::Null => empty_sample(),
                sample => sample,
            };
            let usual = take(USUAL);
            let restricted = take(RESTRICTED);
            samples[USUAL] = restricted;
            samples[RESTRICTED] = usual;
        }
    }
}

impl Storage {
    pub(super) fn open(directory: &Path) -> Result<Self, GuardsError> {
        let interpret = |state: &Value| is_plausible(state).then(|| state.clone());
        let (file, samples) = StateFile::open(&directory.join(NAME), "guards", interpret)?;
        let state = State { samples: samples.unwrap_or_default(), ..State::default() };
        Ok(Self(Arc::new(Inner { file, current: state.into() })))
    }

    /// Whether the file in `directory` lists any guard. This changes nothing.
    pub(super) fn holds_guards(directory: &Path) -> Result<bool, GuardsError> {
        let whole = StateFile::read(&directory.join(NAME))?.unwrap_or_default();
        Ok(is_plausible(&whole["state"]) && all_guards(&whole["state"]).next().is_some())
    }

    pub(super) fn flush(&self) -> Result<(), GuardsError> {
        self.0.file.write(|| self.state().samples.clone())
    }

    /// The RSA identities of the guards of every sample, as last stored.
    pub(super) fn sampled(&self) -> Vec<[u8; 20]> {
        let state = self.state();
        all_guards(&state.samples).filter_map(|guard| rsa_identity(&guard["id"])).collect()
    }

    /// The sample in use, in its order.
    pub(super) fn sample_in_use(&self) -> Vec<Sampled> {
        let read = |guard: &Value| {
            let unlisted_since = guard["unlisted_since"].as_str();
            Some(Sampled {
                rsa: rsa_identity(&guard["id"])?,
                addresses: Vec::<SocketAddr>::deserialize(&guard["orports"]).unwrap_or_default(),
                is_confirmed: !guard["confirmed_at"].is_null(),
                unlisted_since: unlisted_since.and_then(|it| humantime::parse_rfc3339(it).ok()),
            })
        };
        self.state().list("guards").filter_map(read).collect()
    }

    /// The RSA identities of that sample: the confirmed guards first, and each in its order.
    pub(super) fn by_preference(&self) -> Vec<[u8; 20]> {
        let state = self.state();
        let confirmed: Vec<_> = state.list("confirmed").filter_map(rsa_identity).collect();
        let sampled = state.list("guards").filter_map(|guard| rsa_identity(&guard["id"]));
        confirmed.iter().copied().chain(sampled.filter(|id| !confirmed.contains(id))).collect()
    }

    pub(super) fn is_restricted(&self) -> bool {
        self.state().is_restricted
    }

    /// Chooses the sample in use. After a change, the algorithm must load before it next stores.
    pub(super) fn set_restricted(&self, is_restricted: bool) {
        self.state().is_restricted = is_restricted;
    }

    /// Has the algorithm pass over `barred` once it has loaded again. Says whether that is a change.
    pub(super) fn bar(&self, barred: HashSet<[u8; 20]>) -> bool {
        let mut state = self.state();
        let has_changed = state.barred != barred;
        state.barred = barred;
        has_changed
    }

    /// Adds `guards` to the end of the sample in use. One without a date gets `now`.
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
        let mut state = self.state();
        let sample = state.list("guards").cloned().chain(guards.iter().map(describe)).collect();
        let newly_confirmed = guards.iter().filter(|guard| guard.is_confirmed).map(id);
        let confirmed = state.list("confirmed").cloned().chain(newly_confirmed).collect();
        state.set_lists(sample, confirmed);
    }

    /// Forgets the guards of the sample in use that are not to be `kept`.
    pub(super) fn retain(&self, kept: impl Fn(&[u8; 20]) -> bool) {
        let is_kept = |id: &Value| rsa_identity(id).is_some_and(|rsa| kept(&rsa));
        let mut state = self.state();
        let sample = state.list("guards").filter(|guard| is_kept(&guard["id"])).cloned().collect();
        let confirmed = state.list("confirmed").filter(|id| is_kept(id)).cloned().collect();
        state.set_lists(sample, confirmed);
    }

    /// The confirmed guards that are known only by the RSA identity that tor kept, in their order.
    /// Those that are barred are left out.
    pub(super) fn incomplete_confirmed(&self) -> Vec<RelayIdentity> {
        let state = self.state();
        let incomplete = state.list("confirmed").filter_map(incomplete_identity);
        incomplete.filter(|guard| !state.barred.contains(&guard.rsa)).collect()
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
        let mut state = self.state();
        for name in [USUAL, RESTRICTED] {
            let Some(sample) = state.samples.get_mut(name) else { continue };
            guards_of(sample).filter_map(|guard| guard.get_mut("id")).for_each(&mut complete);
            if let Some(Value::Array(confirmed)) = sample.get_mut("confirmed") {
                confirmed.iter_mut().for_each(&mut complete);
            }
        }
        has_changed
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.current)
    }
}

fn empty_sample() -> Value {
    json!({ "guards": [], "confirmed": [] })
}

/// What stands in the field `disabled` of a guard that the settings rule out.
fn barred_mark() -> Value {
    json!({ "type": "RuledOutBySettings" })
}

fn guards_of(sample: &mut Value) -> impl Iterator<Item = &mut Value> {
    sample.get_mut("guards").and_then(Value::as_array_mut).into_iter().flatten()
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
        let state = self.state();
        let mut samples = state.samples.clone();
        state.swap_samples(&mut samples);
        for guard in samples.get_mut(USUAL).into_iter().flat_map(guards_of) {
            let is_barred =
                rsa_identity(&guard["id"]).is_some_and(|rsa| state.barred.contains(&rsa));
            if is_barred && guard["disabled"].is_null() {
                guard["disabled"] = barred_mark();
            }
        }
        let loaded = Option::<D>::deserialize(&samples);
        Ok(loaded.inspect_err(|_| self.0.file.set_aside()).unwrap_or_default())
    }

    fn store<S: Serialize>(&self, _key: &str, state: &S) -> Result<(), tor_persist::Error> {
        let mut samples = serde_json::to_value(state).expect("the guard state is JSON");
        let mark = barred_mark();
        for guard in samples.get_mut(USUAL).into_iter().flat_map(guards_of) {
            if guard["disabled"] == mark {
                guard["disabled"] = Value::Null;
            }
        }
        let mut current = self.state();
        current.swap_samples(&mut samples);
        current.samples = samples;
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
