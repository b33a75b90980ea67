//! Two AES-128 key schedules at once, by the method of [the shared code](crate::uiv::vector::schedule).
//! With a lane for each, AVX-512's rotations and three-way logic take a quarter fewer instructions.

use std::arch::x86_64::*;

use super::{KeyBlocks, Schedules};
use crate::uiv::vector::schedule::ROUND_CONSTANTS;
use crate::uiv::x86::aes_ni::Xmm;

/// # Safety
/// See [the kernel](super#inlining).
#[inline(always)]
pub(super) unsafe fn expand<const ROUND_KEYS: usize>(
    schedules: &mut Schedules<ROUND_KEYS>,
    key: &KeyBlocks,
) {
    let left = key[Schedules::<ROUND_KEYS>::KB];
    let stream = key[Schedules::<ROUND_KEYS>::KS];
    // SAFETY: our caller has checked the CPU.
    unsafe {
        if Schedules::<ROUND_KEYS>::AES_KEY_BLOCKS == 1 {
            expand_128(schedules, left, stream);
        } else {
            schedules.expand(&key.map(Xmm));
        }
    }
}

#[inline(always)]
unsafe fn expand_128<const ROUND_KEYS: usize>(
    schedules: &mut Schedules<ROUND_KEYS>,
    left: __m128i,
    stream: __m128i,
) {
    // SAFETY: our caller has checked the CPU.
    unsafe {
        let keys = _mm256_set_m128i(stream, left);
        schedules.0[0] = halves(keys);

        // The second line, solved for the words of three imaginary rounds before the first.
        let d0 = _mm256_shuffle_epi32::<0xFF>(keys);
        let d1 = _mm256_xor_si256(d0, _mm256_shuffle_epi32::<0xAA>(keys));
        let b = _mm256_shuffle_epi32::<0x55>(keys);
        let d2 = _mm256_xor_si256(d0, b);
        let d3 = _mm256_xor_si256(d1, _mm256_xor_si256(b, _mm256_shuffle_epi32::<0x00>(keys)));

        let mut unrotated = [rotate(d3, 3), rotate(d2, 2), rotate(d1, 1), d0];
        let mut previous = d0;
        let mut pairs = [pair(d1, d2), pair(d0, d1)];
        macro_rules! rounds {
            ($($round:literal)*) => {$(
                let constant = ROUND_CONSTANTS[$round - 1].rotate_left(8 * $round).cast_signed();
                let addend = _mm256_xor_si256(unrotated[0], _mm256_set1_epi32(constant));
                let next = _mm256_aesenclast_epi128(unrotated[3], addend);
                unrotated = [unrotated[1], unrotated[2], unrotated[3], next];

                let word = rotate(next, $round);
                let newest = pair(word, previous);
                let keys = xor_masked(newest, pairs[0], _mm256_setr_epi64x(-1, 0, -1, 0));
                schedules.0[$round] = halves(keys);
                previous = word;
                pairs = [pairs[1], newest];
            )*};
        }
        rounds!(1 2 3 4 5 6 7 8 9 10);
        let _ = (unrotated, previous, pairs);
    }
}

/// `d[r]^d[r-1], d[r]`, twice. Those of rounds `r` and `r-2` add up to a round key.
#[inline]
#[target_feature(enable = "avx512f,avx512vl")]
fn pair(word: __m256i, previous: __m256i) -> __m256i {
    xor_masked(word, previous, _mm256_set1_epi64x(0xFFFF_FFFF))
}

/// `a ^ (b & mask)`, in one instruction.
#[inline]
#[target_feature(enable = "avx512f,avx512vl")]
fn xor_masked(a: __m256i, b: __m256i, mask: __m256i) -> __m256i {
    _mm256_ternarylogic_epi32::<0x78>(a, b, mask)
}

#[inline(always)]
fn halves(vector: __m256i) -> [Xmm; 2] {
    // SAFETY: both types are 32 bytes of plain integers.
    unsafe { std::mem::transmute(vector) }
}

/// RotWord, `times` times.
#[inline]
#[target_feature(enable = "avx512f,avx512vl")]
fn rotate(words: __m256i, times: i32) -> __m256i {
    _mm256_rorv_epi32(words, _mm256_set1_epi32(8 * (times % 4)))
}
