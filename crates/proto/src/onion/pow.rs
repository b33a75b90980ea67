//! tor's proof of work, version 1 (<https://spec.torproject.org/hspow-spec/v1-equix.html>). The
//! same puzzle is the price of passes (`docs/spec/onion-pass.md`).

use std::time::SystemTime;

use tearless_equix::{Solution, Solver};
use tor_hscrypto::pk::HsBlindId;

use crate::Violation;
use crate::violation::parse;

const INTRODUCTION_LABEL: &[u8; 16] = b"Tor hs intro v1\0";
const PASS_LABEL: &[u8; 16] = b"Tearless pass v1";
const VERSION: u8 = 1;
const CHALLENGE_LEN: usize = 100;

/// The most effort that tor's clients make, and so the most that is worth suggesting.
pub const MAX_EFFORT: u32 = 10_000;

/// What a service's puzzles are made from, until it is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seed(pub [u8; 32]);

impl Seed {
    /// The first bytes, by which a proof names the seed.
    pub fn head(&self) -> [u8; 4] {
        std::array::from_fn(|index| self.0[index])
    }
}

/// A descriptor's `pow-params` line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PowParams {
    /// The current seed.
    pub seed: Seed,
    /// The effort that should get a request served. It is 0 when the service is calm.
    pub suggested_effort: u32,
    /// When the seed will be replaced.
    pub expires: SystemTime,
}

/// An answer to a [`Puzzle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// The client's part of the Equi-X challenge.
    pub nonce: [u8; 16],
    /// Eight little-endian indices.
    pub solution: [u8; 16],
}

impl Work {
    /// The nonce and then the solution, as they answer a price in a request for passes.
    pub fn to_bytes(&self) -> [u8; 32] {
        let halves = [self.nonce, self.solution];
        std::array::from_fn(|index| halves.as_flattened()[index])
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (nonce, solution) = bytes.split_first_chunk()?;
        Some(Self { nonce: *nonce, solution: solution.try_into().ok()? })
    }
}

/// Why [`Work`] does not answer a puzzle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadWork {
    /// It fails the effort test, which costs one hash.
    #[error("the work is short of the effort that it claims")]
    Effort,
    /// It passes that test, but not Equi-X.
    #[error(transparent)]
    Solution(#[from] tearless_equix::Error),
}

/// A challenge that takes, on average, as many Equi-X solutions to answer as its effort.
#[derive(Clone, Copy)]
pub struct Puzzle {
    label: &'static [u8; 16],
    /// The service's part of the challenge: its blinded key and then its seed, or for passes its
    /// quote and then the digest of the batch.
    context: [[u8; 32]; 2],
    effort: u32,
}

impl Puzzle {
    /// The puzzle for one introduction to the service whose descriptor is filed under `blinded`.
    pub fn for_introduction(blinded: &HsBlindId, seed: &Seed, effort: u32) -> Self {
        Self { label: INTRODUCTION_LABEL, context: [*blinded.as_ref(), seed.0], effort }
    }

    /// The puzzle for the batch of passes with this `digest`, at the price that came with `quote`.
    pub fn for_passes(quote: [u8; 32], digest: [u8; 32], effort: u32) -> Self {
        Self { label: PASS_LABEL, context: [quote, digest], effort }
    }

    /// How hard it is.
    pub fn effort(&self) -> u32 {
        self.effort
    }

    /// Verifies an answer, the cheaper half first.
    pub fn check(&self, work: &Work) -> Result<(), BadWork> {
        let challenge = self.challenge(&work.nonce);
        if !self.is_enough(&challenge, &work.solution) {
            return Err(BadWork::Effort);
        }
        Ok(tearless_equix::verify(&challenge, &Solution::from_bytes(work.solution))?)
    }

    /// Tries one nonce, which takes some milliseconds. Start at a random one, and count up.
    pub fn attempt(&self, solver: &mut Solver, nonce: u128) -> Option<Work> {
        let nonce = nonce.to_le_bytes();
        let challenge = self.challenge(&nonce);
        let mut solutions = solver.solve(&challenge).iter().map(Solution::to_bytes);
        let solution = solutions.find(|solution| self.is_enough(&challenge, solution))?;
        Some(Work { nonce, solution })
    }

    fn challenge(&self, nonce: &[u8; 16]) -> [u8; CHALLENGE_LEN] {
        let mut challenge = [0; CHALLENGE_LEN];
        challenge[..16].copy_from_slice(self.label);
        challenge[16..80].copy_from_slice(self.context.as_flattened());
        challenge[80..96].copy_from_slice(nonce);
        challenge[96..].copy_from_slice(&self.effort.to_be_bytes());
        challenge
    }

    /// The effort test, which one solution in `effort` passes.
    fn is_enough(&self, challenge: &[u8], solution: &[u8; 16]) -> bool {
        let mut hash = blake2b_simd::Params::new().hash_length(4).to_state();
        let hash = hash.update(challenge).update(solution).finalize();
        let draw = u32::from_be_bytes(std::array::from_fn(|index| hash.as_bytes()[index]));
        draw.checked_mul(self.effort).is_some()
    }
}

/// The proof of work in an introduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proof {
    /// The effort that it claims.
    pub effort: u32,
    /// Names the seed.
    pub seed_head: [u8; 4],
    /// The answer.
    pub work: Work,
}

impl Proof {
    /// The body of its extension.
    pub fn encode(&self) -> Vec<u8> {
        let Self { effort, seed_head, work } = self;
        [&[VERSION][..], &work.nonce, &effort.to_be_bytes(), seed_head, &work.solution].concat()
    }

    /// Reads the body of the extension. A proof of another version counts as none.
    pub fn parse(body: &[u8]) -> Result<Option<Self>, Violation> {
        parse("proof of work", body, |r| {
            if r.take_u8()? != VERSION {
                return Ok(None);
            }
            let nonce = r.extract()?;
            let effort = r.take_u32()?;
            let seed_head = r.extract()?;
            Ok(Some(Self { effort, seed_head, work: Work { nonce, solution: r.extract()? } }))
        })
    }
}
