//! A cluster's seeds (`docs/spec/cluster.md`, "Proofs of work").
//!
//! They follow from the epoch's secret and the time, so members go on agreeing while the store is
//! down. The seeds before and after the current one count too, which allows for skewed clocks.

use std::collections::BTreeMap;
use std::hash::RandomState;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tearless_proto::onion::{Proof, Seed};

use super::record::Epoch;
use super::seal::derive;
use crate::replay::seeds::{Generation, LEAD, LIFETIME_SECONDS, MAX_NONCES};
use crate::replay::{CurrentSeed, ProofRejection};

/// The seeds of one epoch that count now, and the nonces that this machine has seen under each.
#[derive(Default)]
pub(super) struct SeedWindow {
    generations: BTreeMap<u64, Generation>,
    hasher: RandomState,
}

impl SeedWindow {
    /// Moves the window to `now`, and further if a seed is filling up.
    pub(super) fn advance(&mut self, epoch: &mut Epoch, now: SystemTime) -> CurrentSeed {
        let (shortest, longest) = LIFETIME_SECONDS.into_inner();
        let chance = u64::from_be_bytes(derive(&epoch.secret[..], "lifetime", &[]));
        let lifetime = shortest + chance % (longest - shortest + 1);
        let slot = (now + LEAD).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / lifetime;
        let mut current = slot + u64::from(epoch.skipped_seeds);
        if self.generations.range(current..).any(|(_, it)| it.nonces.len() >= MAX_NONCES / 2) {
            epoch.skipped_seeds = epoch.skipped_seeds.saturating_add(1);
            current += 1;
        }
        let seed = |index: u64| Seed(derive(&epoch.secret[..], "seed", &index.to_be_bytes()));
        let expires = UNIX_EPOCH + Duration::from_secs((slot + 1) * lifetime);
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
