//! The seeds of a service's puzzles, and the nonces that have been used with each, in this
//! process's memory (<https://spec.torproject.org/hspow-spec/v1-equix.html>).
//!
//! A new seed makes stockpiled proofs worthless, and lets the old one's nonces be forgotten.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rand::RngExt;
use tearless_host::{key_rng, lock};
use tearless_proto::onion::{Proof, Seed};

use super::{Confirmation, CurrentSeed, ProofRejection, SeedStore};

/// The least effort that counts, which is also where tor's clients start when they try again.
pub(crate) const MIN_EFFORT: u32 = 8;
/// How long a seed lasts. This is tor's range.
pub(crate) const LIFETIME_SECONDS: RangeInclusive<u64> = 105 * 60..=120 * 60;
/// How long a seed outlives its expiry, for slow solvers and slow clocks.
const OVERLAP: Duration = Duration::from_secs(10 * 60);
/// How long before its expiry a seed is replaced, so that clients who then ask find the next.
pub(crate) const LEAD: Duration = Duration::from_secs(2 * 60);
/// The most nonces under one seed. They fit a table of 2^20 places, at 9 bytes each.
pub(crate) const MAX_NONCES: usize = 900_000;

/// The [`SeedStore`] of a service that runs on one machine.
pub(crate) struct LocalSeeds {
    generations: Mutex<Generations>,
    /// Shortens nonces. It is keyed, so that nobody can make a nonce collide with another's.
    hasher: RandomState,
    max_nonces: usize,
}

struct Generations {
    current: Generation,
    previous: Option<Generation>,
}

/// One seed, and the shortened nonces that have been used with it.
pub(crate) struct Generation {
    pub(crate) seed: Seed,
    expires: SystemTime,
    pub(crate) nonces: HashSet<u64>,
}

impl Generation {
    fn new(now: SystemTime) -> Self {
        let mut rng = key_rng();
        let expires = now + Duration::from_secs(rng.random_range(LIFETIME_SECONDS));
        Self::with(Seed(rng.random()), expires)
    }

    pub(crate) fn with(seed: Seed, expires: SystemTime) -> Self {
        Self { seed, expires, nonces: HashSet::new() }
    }

    /// The shortened nonce of `proof`, if that could still count.
    pub(crate) fn screen(
        &self,
        proof: &Proof,
        hasher: &RandomState,
        max_nonces: usize,
    ) -> Result<u64, ProofRejection> {
        let nonce = hasher.hash_one(proof.work.nonce);
        if self.nonces.contains(&nonce) {
            return Err(ProofRejection::Replayed);
        }
        // Cheap proofs must not be able to fill the set, and so void everyone's work. Once it is
        // half full, the least effort that counts doubles with each further twentieth.
        let used = self.nonces.len();
        let least_effort = MIN_EFFORT << (20 * used / max_nonces).saturating_sub(10);
        if proof.effort < least_effort || used >= max_nonces {
            return Err(ProofRejection::Worthless);
        }
        Ok(nonce)
    }
}

impl LocalSeeds {
    pub(crate) fn new(now: SystemTime) -> Self {
        let generations = Generations { current: Generation::new(now), previous: None };
        Self { generations: generations.into(), hasher: RandomState::new(), max_nonces: MAX_NONCES }
    }

    /// The generation under which `proof` counts, and its shortened nonce.
    fn find<'a>(
        &self,
        generations: &'a mut Generations,
        proof: &Proof,
    ) -> Result<(&'a mut Generation, u64), ProofRejection> {
        let mut known = std::iter::once(&mut generations.current).chain(&mut generations.previous);
        let generation = known.find(|known| known.seed.head() == proof.seed_head);
        let generation = generation.ok_or(ProofRejection::Worthless)?;
        let nonce = generation.screen(proof, &self.hasher, self.max_nonces)?;
        Ok((generation, nonce))
    }
}

impl SeedStore for LocalSeeds {
    fn current(&self, now: SystemTime) -> CurrentSeed {
        let Generations { current, previous } = &mut *lock(&self.generations);
        let is_old = current.expires <= now + LEAD;
        let clock_went_back =
            now + Duration::from_secs(2 * LIFETIME_SECONDS.end()) < current.expires;
        // The other half of its room is for clients who hold the old descriptor.
        let is_filling_up = current.nonces.len() >= self.max_nonces / 2;
        if is_old || clock_went_back || is_filling_up {
            let mut next = Generation::new(now);
            // A proof names its seed by the first four bytes.
            while next.seed.head() == current.seed.head() {
                next = Generation::new(now);
            }
            *previous = Some(std::mem::replace(current, next));
        }
        previous.take_if(|previous| previous.expires + OVERLAP <= now);
        CurrentSeed { seed: current.seed, expires: current.expires }
    }

    fn screen(&self, proof: &Proof) -> Result<Seed, ProofRejection> {
        let mut generations = lock(&self.generations);
        let (generation, _) = self.find(&mut generations, proof)?;
        Ok(generation.seed)
    }

    fn spend(&self, proof: &Proof) -> Result<Confirmation, ProofRejection> {
        let mut generations = lock(&self.generations);
        let (generation, nonce) = self.find(&mut generations, proof)?;
        generation.nonces.insert(nonce);
        Ok(Confirmation::immediate())
    }
}

#[cfg(test)]
mod tests {
    use tearless_proto::onion::Work;

    use super::*;

    fn proof(seed: Seed, nonce: u128) -> Proof {
        let work = Work { nonce: nonce.to_le_bytes(), solution: [0; 16] };
        Proof { effort: MIN_EFFORT, seed_head: seed.head(), work }
    }

    #[test]
    fn a_stockpile_dies_with_its_seed_and_no_nonce_is_forgotten_before() {
        let start = SystemTime::now();
        let seeds = LocalSeeds::new(start);
        let CurrentSeed { seed: old, expires } = seeds.current(start);
        assert!(LIFETIME_SECONDS.contains(&expires.duration_since(start).unwrap().as_secs()));
        assert!(seeds.spend(&proof(old, 1)).is_ok());

        assert_eq!(seeds.current(expires - LEAD - Duration::from_secs(1)).seed, old);
        assert_ne!(seeds.current(expires - LEAD).seed, old);
        assert_eq!(seeds.spend(&proof(old, 1)).err(), Some(ProofRejection::Replayed));
        assert_eq!(seeds.screen(&proof(old, 2)), Ok(old));
        seeds.current(expires + OVERLAP);
        assert_eq!(seeds.screen(&proof(old, 2)), Err(ProofRejection::Worthless));
    }

    #[test]
    fn cheap_proofs_cannot_fill_the_set_and_a_full_one_credits_nothing() {
        let now = SystemTime::now();
        let seeds = LocalSeeds { max_nonces: 100, ..LocalSeeds::new(now) };
        let old = seeds.current(now).seed;
        let mut nonces = 0..;
        let credited = [7, 8, 64, 10_000, u32::MAX].map(|effort| {
            let proofs =
                nonces.by_ref().take(200).map(|nonce| Proof { effort, ..proof(old, nonce) });
            proofs.filter(|proof| seeds.spend(proof).is_ok()).count()
        });
        assert_eq!(credited, [0, 55, 15, 30, 0]);
        let new = seeds.current(now).seed;
        assert!(seeds.spend(&proof(new, 0)).is_ok());
        assert_eq!(seeds.spend(&proof(old, 200)).err(), Some(ProofRejection::Replayed));
    }
}
