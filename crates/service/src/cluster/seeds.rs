//! A cluster's seeds (`docs/spec/cluster.md`, "Proofs of work").
//!
//! They follow from the epoch's secret and its age, so members go on agreeing while the store is
//! down, whatever their clocks say. The seeds before and after the current one count too.

use std::collections::BTreeMap;
use std::hash::RandomState;
use std::time::{Duration, SystemTime};

use tearless_proto::onion::{Proof, Seed};
use tokio::time::Instant;

use super::record::Epoch;
use super::seal::derive;
use crate::replay::seeds::{Generation, LEAD, LIFETIME_SECONDS, MAX_NONCES};
use crate::replay::{CurrentSeed, ProofRejection};

/// How far the published expiry may be from the true one. Each change costs an upload.
const EXPIRY_TOLERANCE: Duration = Duration::from_secs(60);
/// No member's word makes an epoch older than a century.
const MAX_AGE: u64 = 100 * 366 * 24 * 3600;

/// The seeds of one epoch that count now, and the nonces that this machine has seen under each.
pub(super) struct SeedWindow {
    generations: BTreeMap<u64, Generation>,
    hasher: RandomState,
    /// The epoch's age in seconds at the time `noted`.
    noted_age: u64,
    noted: Instant,
    /// When the current seed is said to expire.
    expires: Option<SystemTime>,
}

impl Default for SeedWindow {
    fn default() -> Self {
        Self {
            generations: BTreeMap::new(),
            hasher: RandomState::new(),
            noted_age: 0,
            noted: Instant::now(),
            expires: None,
        }
    }
}

impl SeedWindow {
    /// The epoch's age in seconds.
    pub(super) fn age(&self) -> u64 {
        self.noted_age + self.noted.elapsed().as_secs()
    }

    /// Takes another member's count of the age, if that is higher. A timer stops in a suspension.
    pub(super) fn catch_up(&mut self, age: u64) {
        if (self.age() + 1..MAX_AGE).contains(&age) {
            self.noted_age = age;
            self.noted = Instant::now();
        }
    }

    /// Moves the window to the epoch's age, and further if a seed is filling up. The time of day,
    /// `now`, serves only to state the expiry.
    pub(super) fn advance(&mut self, epoch: &mut Epoch, now: SystemTime) -> CurrentSeed {
        let (shortest, longest) = LIFETIME_SECONDS.into_inner();
        let chance = u64::from_be_bytes(derive(&epoch.secret[..], "lifetime", &[]));
        let lifetime = shortest + chance % (longest - shortest + 1);
        let age = self.age();
        let slot = (age + LEAD.as_secs()) / lifetime;
        let mut current = slot + u64::from(epoch.skipped_seeds);
        if self.generations.range(current..).any(|(_, it)| it.nonces.len() >= MAX_NONCES / 2) {
            epoch.skipped_seeds = epoch.skipped_seeds.saturating_add(1);
            current += 1;
        }
        let seed = |index: u64| Seed(derive(&epoch.secret[..], "seed", &index.to_be_bytes()));
        let due = now + Duration::from_secs((slot + 1) * lifetime - age);
        self.expires.take_if(|it| *it + EXPIRY_TOLERANCE < due || due + EXPIRY_TOLERANCE < *it);
        let expires = *self.expires.get_or_insert(due);
        let window = current.saturating_sub(1)..=current + 1;
        self.generations.retain(|index, _| window.contains(index));
        for index in window {
            self.generations.entry(index).or_insert_with(|| Generation::with(seed(index), expires));
        }
        CurrentSeed { seed: seed(current), expires }
    }

    /// The generation under which `proof` counts, and its shortened nonce.
    pub(super) fn find(&mut self, proof: &Proof) -> Result<(&mut Generation, u64), ProofRejection> {
        let generation = self.generations.values_mut().find(|it| it.seed.head() == proof.seed_head);
        let generation = generation.ok_or(ProofRejection::Worthless)?;
        let nonce = generation.screen(proof, &self.hasher, MAX_NONCES)?;
        Ok((generation, nonce))
    }
}
