//! What a solution of Equi-X is (<https://github.com/tevador/equix>), and how it is checked.
//!
//! Its eight indices are the leaves of a binary tree. At each node the left half may not exceed the
//! right, read as little-endian integers, and the hashes below must sum to zero in their low bits.

use std::array;

use crate::{CodePath, Error, HashX};

/// How many low bits are zero in the sum of two hashes. Four clear twice as many, and eight four
/// times as many.
pub(crate) const PAIR_BITS: u32 = 15;

/// Eight indices that may solve a challenge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Solution([u16; 8]);

impl Solution {
    /// Reads eight little-endian indices, and checks nothing.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(array::from_fn(|i| u16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]])))
    }

    /// The form in which a solution is sent.
    pub fn to_bytes(&self) -> [u8; 16] {
        array::from_fn(|i| self.0[i / 2].to_le_bytes()[i % 2])
    }

    /// Swaps the halves of each node that is out of order, which changes none of the sums.
    pub(crate) fn ordered(mut indices: [u16; 8]) -> Self {
        for half in [1, 2, 4] {
            for node in indices.chunks_exact_mut(2 * half) {
                let (left, right) = node.split_at_mut(half);
                if left.iter().rev().gt(right.iter().rev()) {
                    left.swap_with_slice(right);
                }
            }
        }
        Self(indices)
    }
}

/// Checks that `solution` solves `challenge`. It allocates nothing and generates no machine code.
pub fn verify(challenge: &[u8], solution: &Solution) -> Result<(), Error> {
    verify_on(CodePath::fastest(), challenge, solution)
}

/// [`verify`] on a chosen path, for tests and benchmarks.
pub fn verify_on(path: CodePath, challenge: &[u8], solution: &Solution) -> Result<(), Error> {
    if Solution::ordered(solution.0) != *solution {
        return Err(Error::Order);
    }
    let hashes = HashX::on(path, challenge)?.hash_lanes(&solution.0.map(u64::from));
    let sums_vanish = |leaves: usize, bits: u32| {
        let sum = |node: &[u64]| node.iter().copied().fold(0, u64::wrapping_add);
        hashes.chunks_exact(leaves).all(|node| sum(node).trailing_zeros() >= bits)
    };
    if !sums_vanish(2, PAIR_BITS) || !sums_vanish(4, 2 * PAIR_BITS) {
        return Err(Error::PartialSum);
    }
    if !sums_vanish(8, 4 * PAIR_BITS) {
        return Err(Error::FinalSum);
    }
    Ok(())
}
