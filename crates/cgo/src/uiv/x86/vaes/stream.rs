//! One cell's key stream, in steps, so that other work can go between them.

use std::arch::x86_64::*;

use super::barrier::{opaque, pin};
use super::polyval::Sum;
use super::right::{TAIL, VECTORS, Vectors};
use super::{KeyBlocks, Schedules, lanes};
use crate::uiv::COUNTER_MASK;

/// The first counter block in all four lanes, with the first round key added.
#[inline]
#[target_feature(enable = "avx512f")]
pub(super) fn start<const ROUND_KEYS: usize>(keys: &Schedules<ROUND_KEYS>, hash: Sum) -> __m512i {
    let clear = |part| _mm512_andnot_si512(last_bytes([i64::from(!COUNTER_MASK); 4]), part);
    let key = _mm512_broadcast_i32x4(keys.stream(0).0);
    let early = opaque(_mm512_xor_si512(clear(opaque(hash.early)), key));
    opaque(_mm512_xor_si512(early, clear(hash.late)))
}

/// Counter blocks on their way through AES. Those past the right part hold the successor, and are
/// dead code unless it is used.
pub(super) struct Stream<'a, const ROUND_KEYS: usize> {
    keys: &'a Schedules<ROUND_KEYS>,
    vectors: [__m512i; VECTORS + 2],
    round: usize,
}

impl<'a, const ROUND_KEYS: usize> Stream<'a, ROUND_KEYS> {
    /// How many vectors reach the end of the successor.
    const WITH_SUCCESSOR: usize = VECTORS + Schedules::<ROUND_KEYS>::NONCE.div_ceil(4);

    #[inline]
    #[target_feature(enable = "avx512f")]
    pub(super) fn new(keys: &'a Schedules<ROUND_KEYS>, start: __m512i) -> Self {
        let mut vectors = [start; _];
        for (vector, first) in vectors.iter_mut().zip((0..).step_by(4)) {
            let counters = last_bytes([first, first + 1, first + 2, first + 3]);
            *vector = _mm512_xor_si512(*vector, counters);
        }
        Self { keys, vectors, round: 1 }
    }

    /// Runs some rounds at this very place in the code, the successor's included.
    ///
    /// # Safety
    /// See [the kernel](super#inlining).
    #[inline(always)]
    pub(super) unsafe fn advance(&mut self, rounds: usize) {
        // SAFETY: our caller has checked the CPU.
        unsafe {
            self.run_until(self.round + rounds);
            for vector in &mut self.vectors[..Self::WITH_SUCCESSOR] {
                *vector = pin(*vector);
            }
        }
    }

    /// Adds the stream to `right`, and returns the successor. The bytes after the end of `right`
    /// stay zero, as the hash needs them.
    ///
    /// # Safety
    /// See [the kernel](super#inlining).
    #[inline(always)]
    pub(super) unsafe fn finish(mut self, right: &mut Vectors) -> KeyBlocks {
        // SAFETY: our caller has checked the CPU.
        unsafe {
            self.run_until(ROUND_KEYS - 1);
            let key = _mm512_broadcast_i32x4(self.keys.stream(ROUND_KEYS - 1).0);
            // The last round ends in an XOR, so the data rides on its key.
            for (i, vector) in self.vectors.iter_mut().enumerate() {
                let data = right.get(i).copied().unwrap_or(_mm512_setzero_si512());
                *vector = _mm512_aesenclast_epi128(*vector, _mm512_xor_si512(key, data));
            }
            let [.., tail, next, after] = self.vectors;
            right.copy_from_slice(&self.vectors[..VECTORS]);
            right[VECTORS - 1] = _mm512_maskz_mov_epi8(TAIL, tail);

            // The last lane of the right part is past its end, and so holds bare stream: block 31.
            let [.., a] = lanes(tail);
            let [b, c, d, e] = lanes(next);
            let [f, g, ..] = lanes(after);
            [a, b, c, d, e, f, g]
        }
    }

    #[inline(always)]
    unsafe fn run_until(&mut self, end: usize) {
        for round in self.round..end {
            for vector in &mut self.vectors {
                // SAFETY: our caller has checked the CPU.
                *vector = unsafe {
                    _mm512_aesenc_epi128(*vector, _mm512_broadcast_i32x4(self.keys.stream(round).0))
                };
            }
        }
        self.round = end;
    }
}

/// Four blocks that are zero but for their last bytes.
#[inline]
#[target_feature(enable = "avx512f")]
fn last_bytes([a, b, c, d]: [i64; 4]) -> __m512i {
    _mm512_setr_epi64(0, a << 56, 0, b << 56, 0, c << 56, 0, d << 56)
}
