//! Finds solutions by Wagner's algorithm.
//!
//! It hashes all 2^16 indices, lists the pairs of hashes that cancel in their low 15 bits, then the
//! quads (pairs of pairs) that cancel in the next 15, and looks for two quads that cancel in the
//! last 30. Each list has about 2^16 entries.

mod matcher;

use crate::solution::PAIR_BITS;
use crate::{CodePath, HashX, Solution};
use matcher::{CAPACITY, Matcher, POSITION_BITS};

const INDICES: usize = 1 << 16;
/// The bits of a quad's sum that are still to cancel. The positions of its pairs go above them.
const QUAD_BITS: u32 = 2 * PAIR_BITS;
/// Only a function that collides heavily has more.
const MAX_SOLUTIONS: usize = 16;

/// Solves challenges, one at a time, in under 2 MiB that it keeps between them.
///
/// On x86-64 and AArch64 it compiles each challenge's hash function. Elsewhere, and from the first
/// time that the system refuses it executable memory, it interprets them.
pub struct Solver {
    path: CodePath,
    may_compile: bool,
    matcher: Matcher,
    /// The hashes, and once those are paired, the quads.
    hashes_or_quads: Vec<u64>,
    /// Each pair's sum, without the bits that cancelled.
    pair_sums: Vec<u64>,
    pair_indices: Vec<[u16; 2]>,
    solutions: Vec<Solution>,
}

impl Solver {
    /// Makes a solver that works in the fastest way that this machine allows.
    pub fn new() -> Self {
        Self::on(CodePath::fastest())
    }

    /// Makes a solver that generates no machine code. It is slower on x86-64 and AArch64.
    pub fn interpreting() -> Self {
        Self { may_compile: false, ..Self::new() }
    }

    /// Makes a solver on a chosen path, for tests and benchmarks.
    pub fn on(path: CodePath) -> Self {
        Self {
            path,
            may_compile: true,
            matcher: Matcher::new(),
            hashes_or_quads: vec![0; CAPACITY],
            pair_sums: vec![0; CAPACITY],
            pair_indices: vec![[0; 2]; CAPACITY],
            solutions: Vec::with_capacity(MAX_SOLUTIONS),
        }
    }

    /// The solutions of `challenge`: two on average, and none if HashX refuses it.
    pub fn solve(&mut self, challenge: &[u8]) -> &[Solution] {
        self.solutions.clear();
        if let Ok(function) = HashX::on(self.path, challenge) {
            let (hashes, _) = self.hashes_or_quads[..INDICES].as_chunks_mut();
            function.hash_positions(hashes, &mut self.may_compile);
            self.search();
        }
        &self.solutions
    }

    fn search(&mut self) {
        let Self { matcher, hashes_or_quads, pair_sums, pair_indices, solutions, .. } = self;

        let hashes = &hashes_or_quads[..INDICES];
        let pair_count = matcher.for_each_match(hashes, |number, left, right| {
            pair_sums[number] = hashes[left].wrapping_add(hashes[right]) >> PAIR_BITS;
            pair_indices[number] = [left as u16, right as u16];
        });

        let pairs = &pair_sums[..pair_count];
        let quads = &mut hashes_or_quads[..];
        let quad_count = matcher.for_each_match(pairs, |number, left, right| {
            let sum = pairs[left].wrapping_add(pairs[right]) >> PAIR_BITS;
            let positions = (left as u64) << POSITION_BITS | right as u64;
            quads[number] = positions << QUAD_BITS | sum & ((1 << QUAD_BITS) - 1);
        });

        let quads = &quads[..quad_count];
        matcher.for_each_match(quads, |_, left, right| {
            let cancels = quads[left].wrapping_add(quads[right]).trailing_zeros() >= QUAD_BITS;
            if cancels && solutions.len() < MAX_SOLUTIONS {
                solutions.push(trace_back([quads[left], quads[right]], pair_indices));
            }
        });
    }
}

impl Default for Solver {
    fn default() -> Self {
        Self::new()
    }
}

#[cold]
fn trace_back(quads: [u64; 2], pair_indices: &[[u16; 2]]) -> Solution {
    let indices = quads.map(|quad| {
        let positions = quad >> QUAD_BITS;
        let pairs = [positions >> POSITION_BITS, positions & ((1 << POSITION_BITS) - 1)];
        pairs.map(|pair| pair_indices[pair as usize])
    });
    Solution::ordered(std::array::from_fn(|i| indices[i / 4][i / 2 % 2][i % 2]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_that_always_collides_overruns_no_list() {
        let mut solver = Solver::new();
        solver.hashes_or_quads.fill(0);
        solver.search();
        assert_eq!(solver.solutions.len(), MAX_SOLUTIONS);
    }
}
