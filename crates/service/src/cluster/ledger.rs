//! Makes a proof or a pass count once in the whole cluster (`docs/spec/cluster.md`, "Epochs").
//!
//! Each machine keeps its own record in memory, which is all that junk ever meets. The store is
//! asked only when a request is launched, and its answer counts only from the incarnation for which
//! the seed or the key was made.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rand::RngExt;
use tearless_host::{key_rng, lock};
use tearless_pass::{Claim, KeyId, KeyRing, Rejection, Verified};
use tearless_proto::onion::{Proof, Seed};
use tokio::time::timeout;
use zeroize::Zeroizing;

use super::record::{Epoch, EpochId, Incarnation, MemberId, Record};
use super::seal::derive;
use super::seeds::SeedWindow;
use super::store::{Exchanged, Store, StoreFailure, StoreName};
use crate::passes::store::PassStore;
use crate::replay::{Confirmation, CurrentSeed, ProofRejection, SeedStore, SpentPasses};

/// How long the store keeps a member's record.
const RECORD_LIFETIME: Duration = Duration::from_secs(20);
/// How long it keeps a seed's proofs: the three lifetimes for which a seed counts, and one to spare.
const PROOFS_LIFETIME: Duration = Duration::from_secs(8 * 3600);
/// How long it keeps a key's spent passes beyond the key's expiry, for skewed clocks.
const PASSES_MARGIN: Duration = Duration::from_secs(24 * 3600);
/// How long a launch waits for the store.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_VOIDED: usize = 8;

pub(crate) struct Ledger {
    store: Arc<dyn Store>,
    table: StoreName,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    epoch: Epoch,
    voided: Vec<EpochId>,
    seeds: SeedWindow,
    /// The store's incarnation at the last exchange.
    incarnation: Option<Incarnation>,
    is_reachable: bool,
    own_effort: u32,
    others_effort: u32,
    losses: u64,
}

/// A set in the store, and the epoch that it belongs to.
struct Set {
    name: StoreName,
    epoch: EpochId,
    incarnation: Incarnation,
}

impl State {
    fn is_void(&self) -> bool {
        self.voided.contains(&self.epoch.id)
    }

    /// The incarnation that has all records of the current epoch, as far as we know.
    fn recorder(&self) -> Option<Incarnation> {
        self.epoch.incarnation.filter(|_| !self.is_void())
    }

    fn set(&self, label: &str, of: &[u8]) -> Option<Set> {
        let name = derive(&self.epoch.secret[..], label, of);
        Some(Set { name, epoch: self.epoch.id, incarnation: self.recorder()? })
    }

    /// Gives `epoch` up for good, since the store has lost some of its records.
    fn void(&mut self, epoch: EpochId) {
        if self.epoch.id == epoch && !self.is_void() {
            self.voided.insert(0, epoch);
            self.voided.truncate(MAX_VOIDED);
            self.epoch.ring = Zeroizing::default();
            self.losses += 1;
        }
    }

    fn begin(&mut self, epoch: Epoch, now: SystemTime) {
        self.epoch = epoch;
        self.seeds = SeedWindow::default();
        self.seeds.catch_up(self.epoch.age);
        self.seeds.advance(&mut self.epoch, now);
    }

    /// Takes in what another member knows of the current epoch.
    fn merge(&mut self, other: &Epoch) {
        self.seeds.catch_up(other.age);
        let own = &mut self.epoch;
        own.skipped_seeds = own.skipped_seeds.max(other.skipped_seeds);
        if (other.version, &other.ring[..]) > (own.version, &own.ring[..]) {
            own.version = other.version;
            own.ring = other.ring.clone();
            own.issued = other.issued;
        }
        other.spent.iter().for_each(|&(key, count)| self.note_spent(key, count));
    }

    fn note_spent(&mut self, key: KeyId, count: u64) {
        if let Some((_, most)) = self.epoch.spent.iter_mut().find(|(known, _)| *known == key) {
            *most = count.max(*most);
        }
    }

    /// Gives `passes` the epoch's keys. This and spending both hold the lock, so a pass is never
    /// looked for among the sets of another epoch.
    fn install_keys(&mut self, passes: &PassStore, now: SystemTime) {
        let epoch = &mut self.epoch;
        let mut ring = passes.ring();
        if ring.adopt(&epoch.ring) {
            ring.keys().take(1).for_each(|newest| newest.restore_issued(epoch.issued));
            passes.install(ring.clone(), now);
        }
        epoch.issued = ring.keys().next().map_or(0, |newest| newest.issued());
        let known = |key| epoch.spent.iter().copied().find(|(known, _)| *known == key);
        epoch.spent = ring.keys().map(|key| known(key.id()).unwrap_or((key.id(), 0))).collect();
    }
}

fn new_epoch(incarnation: Option<Incarnation>, now: SystemTime) -> Epoch {
    Epoch {
        id: rand::random(),
        secret: Zeroizing::new(key_rng().random()),
        created: now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        incarnation,
        ..Epoch::default()
    }
}

impl Ledger {
    pub(crate) fn new(store: Arc<dyn Store>, cluster_secret: &[u8; 32], now: SystemTime) -> Self {
        let mut state = State::default();
        state.begin(new_epoch(None, now), now);
        Self { store, table: derive(cluster_secret, "members", &[]), state: state.into() }
    }

    /// The current epoch and the void ones, for our record.
    pub(crate) fn epochs(&self) -> (Epoch, Vec<EpochId>) {
        let state = lock(&self.state);
        (Epoch { age: state.seeds.age(), ..state.epoch.clone() }, state.voided.clone())
    }

    /// The effort that this machine's own load calls for.
    pub(crate) fn own_effort(&self) -> u32 {
        lock(&self.state).own_effort
    }

    pub(crate) fn set_others_effort(&self, effort: u32) {
        lock(&self.state).others_effort = effort;
    }

    pub(crate) fn losses(&self) -> u64 {
        lock(&self.state).losses
    }

    /// A digest of `settings` that says nothing to anyone outside the cluster.
    pub(crate) fn digest(&self, settings: &[u8]) -> [u8; 16] {
        derive(&self.table, "terms", settings)
    }

    /// Writes our sealed record. Returns everyone's, and whether the store has restarted.
    pub(crate) async fn exchange(
        &self,
        member: MemberId,
        record: Vec<u8>,
    ) -> Result<(Vec<Vec<u8>>, bool), StoreFailure> {
        let answer = self.store.exchange(self.table, member, record, RECORD_LIFETIME).await;
        let state = &mut *lock(&self.state);
        state.is_reachable = answer.is_ok();
        let Exchanged { incarnation, records } = answer?;
        let incarnation = self.shorten(&incarnation);
        if state.recorder().is_some_and(|recorder| recorder != incarnation) {
            state.void(state.epoch.id);
        }
        let before = state.incarnation.replace(incarnation);
        Ok((records, before.is_some_and(|before| before != incarnation)))
    }

    fn shorten(&self, incarnation: &[u8]) -> Incarnation {
        derive(&self.table, "incarnation", incarnation)
    }

    /// Moves to the oldest sound epoch that any of the living `others` has. If there is none, the
    /// holder of the lease begins one.
    pub(crate) fn agree<'a>(
        &self,
        others: impl Iterator<Item = &'a Record> + Clone,
        holds_lease: bool,
        passes: Option<&PassStore>,
        now: SystemTime,
    ) {
        let state = &mut *lock(&self.state);
        let is_denounced = |id| others.clone().any(|other| other.voided.contains(&id));
        if is_denounced(state.epoch.id) {
            state.void(state.epoch.id);
        }
        let rank = |epoch: &Epoch| Reverse((epoch.created, epoch.id));
        let own = state.recorder().map(|_| rank(&state.epoch));
        let epochs = others.clone().map(|other| &other.epoch);
        let better = epochs.clone().filter(|epoch| {
            Some(rank(epoch)) > own
                && epoch.incarnation.is_some()
                && epoch.incarnation == state.incarnation
                && !state.voided.contains(&epoch.id)
                && !is_denounced(epoch.id)
        });
        match better.max_by_key(|epoch| rank(epoch)) {
            Some(better) => state.begin(better.clone(), now),
            None if own.is_none() && holds_lease => {
                state.begin(new_epoch(state.incarnation, now), now);
            }
            None => {}
        }
        if !state.is_void() {
            let current = state.epoch.id;
            epochs.filter(|epoch| epoch.id == current).for_each(|epoch| state.merge(epoch));
        }
        if let Some(passes) = passes {
            state.install_keys(passes, now);
        }
    }

    /// Makes a new pass key if the operator has asked for one, or if one is due and we hold the
    /// lease. Its set is made first, so that a set which is missing later has been lost.
    pub(crate) async fn rotate(&self, passes: &PassStore, holds_lease: bool, now: SystemTime) {
        let is_asked = passes.wants_rotation();
        let mut ring = passes.ring();
        let newest = |ring: &KeyRing| ring.keys().next().map(|key| key.id());
        let before = newest(&ring);
        if is_asked {
            ring.rotate(now, &mut key_rng());
        } else if !holds_lease || !ring.maintain(now, &mut key_rng()) {
            return;
        }
        let Ok(key) = ring.published(now).current(now).copied() else { return };
        let Some(set) = lock(&self.state).set("passes", &key.id().0) else { return };
        let is_new = before != Some(key.id());
        let lifetime = key.expires().duration_since(now).unwrap_or_default() + PASSES_MARGIN;
        if is_new && self.add(&set, [0; 8], Some(lifetime), 0).await.is_err() {
            return;
        }
        let state = &mut *lock(&self.state);
        if state.epoch.id == set.epoch && !state.is_void() {
            state.epoch.version = state.epoch.version.saturating_add(1);
            state.epoch.ring = ring.encode();
            state.epoch.issued = if is_new { 0 } else { state.epoch.issued };
            state.install_keys(passes, now);
            if is_asked {
                passes.note_rotated();
            }
        }
    }

    /// Adds `item` to a set that is known to have held `least` items. Returns the set's length if
    /// the item is new.
    async fn add(
        &self,
        set: &Set,
        item: [u8; 8],
        create: Option<Duration>,
        least: u64,
    ) -> Result<Option<u64>, NoRecord> {
        let adding = self.store.add(self.table, set.name, item, create);
        let answer = timeout(CLAIM_TIMEOUT, adding).await.map_err(|_| NoRecord::NoAnswer)?;
        let state = &mut *lock(&self.state);
        let Ok(added) = answer else {
            state.is_reachable = false;
            return Err(NoRecord::NoAnswer);
        };
        let has_shrunk = added.len < least.saturating_add(added.is_new.into());
        if has_shrunk || self.shorten(&added.incarnation) != set.incarnation {
            state.void(set.epoch);
        }
        if state.epoch.id != set.epoch || state.is_void() {
            return Err(NoRecord::Lost);
        }
        Ok(added.is_new.then_some(added.len))
    }

    /// Whether a proof may be served. Without the store, this machine's own record has to do.
    async fn claim_proof(&self, set: Set, item: [u8; 8]) -> bool {
        if !lock(&self.state).is_reachable {
            return true;
        }
        match self.add(&set, item, Some(PROOFS_LIFETIME), 0).await {
            Ok(added) => added.is_some(),
            Err(no_record) => no_record == NoRecord::NoAnswer,
        }
    }

    /// Whether a pass may be served, which takes the store's word.
    async fn claim_pass(&self, set: Set, key: KeyId, item: [u8; 8]) -> bool {
        let known = lock(&self.state).epoch.spent.iter().copied().find(|(known, _)| *known == key);
        let Some((_, least)) = known else { return false };
        // A set is made with one item.
        let Ok(Some(len)) = self.add(&set, item, None, least.max(1)).await else { return false };
        lock(&self.state).note_spent(key, len);
        true
    }
}

/// Why the store has not settled whether an item is new.
#[derive(PartialEq)]
enum NoRecord {
    NoAnswer,
    /// It has lost records of that epoch.
    Lost,
}

/// The [`SeedStore`] of a member.
pub(crate) struct SharedSeeds(pub(crate) Arc<Ledger>);

impl SeedStore for SharedSeeds {
    fn current(&self, now: SystemTime) -> CurrentSeed {
        let State { seeds, epoch, .. } = &mut *lock(&self.0.state);
        seeds.advance(epoch, now)
    }

    fn suggest(&self, own_effort: u32) -> u32 {
        let mut state = lock(&self.0.state);
        state.own_effort = own_effort;
        own_effort.max(state.others_effort)
    }

    fn screen(&self, proof: &Proof) -> Result<Seed, ProofRejection> {
        let mut state = lock(&self.0.state);
        let (generation, _) = state.seeds.find(proof)?;
        Ok(generation.seed)
    }

    fn spend(&self, proof: &Proof) -> Result<Confirmation, ProofRejection> {
        let mut state = lock(&self.0.state);
        // The next epoch is seconds away, unless the store has gone again.
        let is_over = state.is_void() && state.is_reachable;
        let (generation, nonce) = state.seeds.find(proof)?;
        if is_over {
            return Err(ProofRejection::Worthless);
        }
        generation.nonces.insert(nonce);
        let seed = generation.seed;
        let Some(set) = state.set("proofs", &seed.0) else { return Ok(Confirmation::immediate()) };
        let item = derive(&state.epoch.secret[..], "proof", &proof.work.nonce);
        let ledger = self.0.clone();
        Ok(Confirmation::after(async move { ledger.claim_proof(set, item).await }))
    }
}

/// The [`SpentPasses`] of a member.
pub(crate) struct SharedPasses {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) keys: PassStore,
}

impl SpentPasses for SharedPasses {
    fn is_available(&self) -> bool {
        lock(&self.ledger.state).is_reachable
    }

    fn screen(&self, extension: &[u8], now: SystemTime) -> Result<Claim, Rejection> {
        self.keys.screen(extension, now)
    }

    fn spend(&self, pass: Verified, _: SystemTime) -> Result<Confirmation, Rejection> {
        let state = lock(&self.ledger.state);
        let (key, fingerprint) = self.keys.ring().record(pass)?;
        let set = state.set("passes", &key.0).ok_or(Rejection::DeadKey)?;
        let item = fingerprint.0.to_be_bytes();
        let ledger = self.ledger.clone();
        Ok(Confirmation::after(async move { ledger.claim_pass(set, key, item).await }))
    }
}
