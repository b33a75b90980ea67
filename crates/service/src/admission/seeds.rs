//! The seeds of a service's puzzles, and the nonces that have been used with each.
//!
//! A new seed makes stockpiled proofs worthless, and lets the old one's nonces be forgotten.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use rand::{CryptoRng, RngExt};
use tearless_proto::onion::{Proof, Seed};

use super::effort::FLOOR;

/// As in tor.
const LIFETIME_SECONDS: RangeInclusive<u64> = 105 * 60..=120 * 60;
/// How long a seed outlives its expiry, for slow solvers and slow clocks.
const OVERLAP: Duration = Duration::from_secs(10 * 60);
/// How long before its expiry a seed is replaced, so that clients who then ask find the next.
const LEAD: Duration = Duration::from_secs(2 * 60);
/// What fits a table of 2^20 places, at 9 bytes each.
const MAX_NONCES: usize = 900_000;

struct Generation {
    seed: Seed,
    expires: SystemTime,
    nonces: HashSet<u64>,
}

pub(super) struct Seeds {
    current: Generation,
    previous: Option<Generation>,
    /// Keyed, so that nobody can make a nonce collide with another's.
    shorten: RandomState,
    max_nonces: usize,
}

/// What a proof's seed and nonce allow.
#[derive(Debug, PartialEq)]
pub(super) enum Standing {
    Fresh(Seed),
    Replayed,
    /// Its seed is unknown or too old, or has no room for so little effort.
    Worthless,
}

impl Generation {
    fn new(now: SystemTime, rng: &mut impl CryptoRng) -> Self {
        let expires = now + Duration::from_secs(rng.random_range(LIFETIME_SECONDS));
        Self { seed: Seed(rng.random()), expires, nonces: HashSet::new() }
    }
}

impl Seeds {
    pub(super) fn new(now: SystemTime, rng: &mut impl CryptoRng) -> Self {
        let current = Generation::new(now, rng);
        Self { current, previous: None, shorten: RandomState::new(), max_nonces: MAX_NONCES }
    }

    /// The seed to publish, and when it expires.
    pub(super) fn current(&self) -> (Seed, SystemTime) {
        (self.current.seed, self.current.expires)
    }

    /// Replaces a seed that is old or is filling up. The rest of its room is for clients who hold
    /// the old descriptor.
    pub(super) fn rotate_if_due(&mut self, now: SystemTime, rng: &mut impl CryptoRng) {
        let Generation { seed, expires, ref nonces } = self.current;
        let clock_went_back = now + Duration::from_secs(2 * LIFETIME_SECONDS.end()) < expires;
        if expires <= now + LEAD || clock_went_back || nonces.len() >= self.max_nonces / 2 {
            let mut next = Generation::new(now, rng);
            while next.seed.head() == seed.head() {
                next.seed = Seed(rng.random());
            }
            self.previous = Some(std::mem::replace(&mut self.current, next));
        }
        self.previous.take_if(|previous| previous.expires + OVERLAP <= now);
    }

    /// With `record`, a fresh proof is fresh for the last time. Record only what has been verified,
    /// or junk could fill the set for nothing.
    pub(super) fn standing(&mut self, proof: &Proof, record: bool) -> Standing {
        let mut known = std::iter::once(&mut self.current).chain(&mut self.previous);
        let Some(generation) = known.find(|known| known.seed.head() == proof.seed_head) else {
            return Standing::Worthless;
        };
        let nonce = self.shorten.hash_one(proof.work.nonce);
        if generation.nonces.contains(&nonce) {
            return Standing::Replayed;
        }
        // Cheap proofs must not be able to fill the set, and so void everyone's work. Past half, the
        // least effort that counts doubles with each twentieth.
        let len = generation.nonces.len();
        let least = FLOOR << (20 * len / self.max_nonces).saturating_sub(10);
        if proof.effort < least || len >= self.max_nonces {
            return Standing::Worthless;
        }
        if record {
            generation.nonces.insert(nonce);
        }
        Standing::Fresh(generation.seed)
    }
}

#[cfg(test)]
mod tests {
    use tearless_proto::onion::Work;

    use super::*;

    fn proof(seed: Seed, nonce: u128) -> Proof {
        let work = Work { nonce: nonce.to_le_bytes(), solution: [0; 16] };
        Proof { effort: FLOOR, seed_head: seed.head(), work }
    }

    #[test]
    fn a_stockpile_dies_with_its_seed_and_no_nonce_is_forgotten_before() {
        let start = SystemTime::now();
        let rng = &mut rand::rng();
        let mut seeds = Seeds::new(start, rng);
        let (old, expires) = seeds.current();
        assert!(LIFETIME_SECONDS.contains(&expires.duration_since(start).unwrap().as_secs()));
        assert_eq!(seeds.standing(&proof(old, 1), true), Standing::Fresh(old));

        seeds.rotate_if_due(expires - LEAD - Duration::from_secs(1), rng);
        assert_eq!(seeds.current().0, old);
        seeds.rotate_if_due(expires - LEAD, rng);
        assert_ne!(seeds.current().0, old);
        assert_eq!(seeds.standing(&proof(old, 1), true), Standing::Replayed);
        assert_eq!(seeds.standing(&proof(old, 2), false), Standing::Fresh(old));
        seeds.rotate_if_due(expires + OVERLAP, rng);
        assert_eq!(seeds.standing(&proof(old, 2), false), Standing::Worthless);
    }

    #[test]
    fn cheap_proofs_cannot_fill_the_set_and_a_full_one_credits_nothing() {
        let now = SystemTime::now();
        let rng = &mut rand::rng();
        let mut seeds = Seeds { max_nonces: 100, ..Seeds::new(now, rng) };
        let old = seeds.current().0;
        let mut nonces = 0..;
        let credited = [7, 8, 64, 10_000, u32::MAX].map(|effort| {
            let proofs =
                nonces.by_ref().take(200).map(|nonce| Proof { effort, ..proof(old, nonce) });
            proofs.filter(|proof| seeds.standing(proof, true) == Standing::Fresh(old)).count()
        });
        assert_eq!(credited, [0, 55, 15, 30, 0]);
        seeds.rotate_if_due(now, rng);
        let new = seeds.current().0;
        assert_eq!(seeds.standing(&proof(new, 0), true), Standing::Fresh(new));
        assert_eq!(seeds.standing(&proof(old, 200), true), Standing::Replayed);
    }
}
