//! The kernel for VAES and VPCLMULQDQ without AVX-512, with two blocks in each register.
//!
//! Only the sweep over a cell is its own. The keys, and their update, are those of [`AesNi`].

use std::arch::asm;
use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::aes_ni::{AesNi, GROUP, block_at, first_hashed_blocks, last_hashed_block};
use super::field::{SWAP_HALVES, reduce};
use super::{Kernel, load, store, zero};
use crate::uiv::{BLOCK_LEN, Block, Key, RIGHT_BLOCKS, RIGHT_LEN, Right, Tweak};

const PAIR_LEN: usize = 2 * BLOCK_LEN;
/// The pairs that are hashed between two reductions.
const HASHED: usize = GROUP / 2;
/// The pairs of the stream that are in flight at once.
const STREAMED: usize = 8;

#[derive(Zeroize)]
pub(super) struct Avx2<const ROUND_KEYS: usize, const DECRYPT: bool>(AesNi<ROUND_KEYS, DECRYPT>);

// SAFETY: all zeros are a valid `AesNi`.
unsafe impl<const ROUND_KEYS: usize, const DECRYPT: bool> Kernel for Avx2<ROUND_KEYS, DECRYPT> {
    #[inline(always)]
    unsafe fn load(&mut self, key: &[Block]) {
        // SAFETY: a CPU that has our instructions has that kernel's.
        unsafe { self.0.load(key) }
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,vaes,vpclmulqdq")]
    unsafe fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        let input = load(left);
        if DECRYPT {
            self.transform_right(input, right);
        }
        let mask = self.hash(tweak, right);
        let output = match DECRYPT {
            true => self.0.schedules.decrypt_left(input, mask),
            false => self.0.schedules.encrypt_left(input, mask),
        };
        store(left, output);
        if !DECRYPT {
            self.transform_right(output, right);
        }
    }

    #[inline(always)]
    unsafe fn update(&mut self, nonce: &mut Block) {
        // SAFETY: a CPU that has our instructions has that kernel's.
        unsafe { self.0.update(nonce) }
    }

    #[inline(always)]
    fn export(&self, key: &mut Key) {
        self.0.export(key);
    }

    #[inline(always)]
    unsafe fn wipe() {
        // SAFETY: it writes registers that the clobber list names, and stack that it has reserved.
        // Without `nostack` the compiler keeps nothing below the stack pointer.
        unsafe {
            asm!(
                "sub rsp, 1024",
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "vpxor xmm\\n, xmm\\n, xmm\\n",
                "vmovups [rsp + 64 * \\n], ymm0",
                "vmovups [rsp + 64 * \\n + 32], ymm0",
                ".endr",
                "add rsp, 1024",
                "vzeroupper",
                clobber_abi("sysv64"),
            );
        }
    }
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Avx2<ROUND_KEYS, DECRYPT> {
    /// POLYVAL over the tweak and the right part.
    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    fn hash(&self, tweak: Tweak<'_>, right: &Right) -> __m128i {
        const LAST: usize = 4 * HASHED - 1;
        let mut hash = zero();
        for first in [0, HASHED, 2 * HASHED, 3 * HASHED] {
            let mut pairs = [_mm256_setzero_si256(); HASHED];
            for (i, pair) in pairs.iter_mut().enumerate() {
                // The tweak has moved the right part up by its length.
                let offset = ((first + i) * PAIR_LEN).saturating_sub(BLOCK_LEN + 1);
                *pair = match first + i {
                    0 => join(first_hashed_blocks(tweak, right)),
                    LAST => join([load(block_at(right, offset)), last_hashed_block(right)]),
                    _ => load_pair(&right[offset..].as_chunks().0[0]),
                };
            }
            hash = self.absorb(hash, pairs);
        }
        hash
    }

    /// Three multiplications a pair (Karatsuba), and one reduction for them all.
    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    fn absorb(&self, hash: __m128i, mut pairs: [__m256i; HASHED]) -> __m128i {
        pairs[0] = _mm256_xor_si256(pairs[0], _mm256_zextsi128_si256(hash));
        let [mut low, mut sums, mut high] = [_mm256_setzero_si256(); 3];
        // Backwards, since only the first pair has to wait for the previous group.
        for i in (0..HASHED).rev() {
            let pair = pairs[i];
            let powers = join(self.0.powers.as_chunks().0[i]);
            let power_sums = join(self.0.power_sums.as_chunks().0[i]);
            let pair_sums = _mm256_xor_si256(pair, _mm256_shuffle_epi32::<SWAP_HALVES>(pair));
            low = _mm256_xor_si256(low, _mm256_clmulepi64_epi128::<0x00>(pair, powers));
            high = _mm256_xor_si256(high, _mm256_clmulepi64_epi128::<0x11>(pair, powers));
            sums = _mm256_xor_si256(sums, _mm256_clmulepi64_epi128::<0x00>(pair_sums, power_sums));
        }
        let middle = _mm256_xor_si256(sums, _mm256_xor_si256(low, high));
        reduce(sum_blocks(low), sum_blocks(middle), sum_blocks(high))
    }

    #[inline]
    #[target_feature(enable = "avx2,vaes,vpclmulqdq")]
    fn transform_right(&mut self, left: __m128i, right: &mut Right) {
        let start = _mm256_broadcastsi128_si256(self.0.start_stream(left));
        xor_pairs(right.as_chunks_mut().0, &self.stream(start, 0));
        let [whole @ .., partial] = self.stream(start, STREAMED);
        // The 13-byte tail is handled as in `AesNi`.
        let before = _mm256_extracti128_si256::<1>(whole[STREAMED - 2]);
        let tail = _mm_alignr_epi8::<13>(_mm256_castsi256_si128(partial), before);
        let end = _mm_xor_si128(load(block_at(right, RIGHT_LEN - BLOCK_LEN)), tail);
        xor_pairs(&mut right.as_chunks_mut().0[STREAMED..], &whole);
        store(&mut right.as_rchunks_mut().1[RIGHT_BLOCKS - 2], end);
    }

    /// The stream from pair `first` on.
    #[inline]
    #[target_feature(enable = "avx2,vaes")]
    fn stream(&self, start: __m256i, first: usize) -> [__m256i; STREAMED] {
        let key = |round| _mm256_broadcastsi128_si256(self.0.schedules.stream(round));
        let mut pairs = [start; STREAMED];
        for (i, pair) in pairs.iter_mut().enumerate() {
            let block = 2 * (first + i) as i64;
            *pair =
                _mm256_xor_si256(*pair, _mm256_set_epi64x((block + 1) << 56, 0, block << 56, 0));
        }
        for round in 1..ROUND_KEYS - 1 {
            for pair in &mut pairs {
                *pair = _mm256_aesenc_epi128(*pair, key(round));
            }
        }
        for pair in &mut pairs {
            *pair = _mm256_aesenclast_epi128(*pair, key(ROUND_KEYS - 1));
        }
        pairs
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn join([first, second]: [__m128i; 2]) -> __m256i {
    _mm256_set_m128i(second, first)
}

#[inline]
#[target_feature(enable = "avx2")]
fn sum_blocks(pair: __m256i) -> __m128i {
    _mm_xor_si128(_mm256_castsi256_si128(pair), _mm256_extracti128_si256::<1>(pair))
}

#[inline]
#[target_feature(enable = "avx2")]
fn load_pair(pair: &[u8; PAIR_LEN]) -> __m256i {
    // SAFETY: a pair is 32 readable bytes, and the load needs no alignment.
    unsafe { _mm256_loadu_si256(pair.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn xor_pairs(pairs: &mut [[u8; PAIR_LEN]], stream: &[__m256i]) {
    for (pair, &stream) in pairs.iter_mut().zip(stream) {
        let sum = _mm256_xor_si256(load_pair(pair), stream);
        // SAFETY: a pair is 32 writable bytes, and the store needs no alignment.
        unsafe { _mm256_storeu_si256(pair.as_mut_ptr().cast(), sum) }
    }
}
