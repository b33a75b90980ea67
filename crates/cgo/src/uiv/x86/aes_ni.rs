//! The kernel for AES-NI and PCLMULQDQ, with one block in each register.

use std::arch::asm;
use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::aes::{KeyBlocks, Schedules};
use super::field::{SWAP_HALVES, multiply, reduce, square};
use super::{Kernel, load, store, zero};
use crate::uiv::{BLOCK_LEN, Block, COUNTER_MASK, Key, RIGHT_BLOCKS, RIGHT_LEN, Right, Tweak};

/// Blocks in flight at once. More would not fit the registers, and each power of `KU` has to be
/// computed afresh at every update.
pub(super) const GROUP: usize = 8;

#[derive(Zeroize)]
pub(super) struct AesNi<const ROUND_KEYS: usize, const DECRYPT: bool> {
    pub(super) schedules: Schedules<ROUND_KEYS>,
    /// `KP`.
    counter_hash_key: __m128i,
    /// The first counter block of the last cell's stream, with the first round key added. Its
    /// counter bits were zero, so XOR with a [`counter`] gives any later block in the same form.
    stream_start: __m128i,
    /// `KU^8` down to `KU^1`: the factor for each block of a group.
    pub(super) powers: [__m128i; GROUP],
    /// Each power's [`sum_halves`].
    pub(super) power_sums: [__m128i; GROUP],
}

// SAFETY: every field is plain integers.
unsafe impl<const ROUND_KEYS: usize, const DECRYPT: bool> Kernel for AesNi<ROUND_KEYS, DECRYPT> {
    #[inline(never)]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    unsafe fn load(&mut self, key: &[Block]) {
        self.set(&std::array::from_fn(|i| key.get(i).map_or(zero(), load)));
    }

    #[inline(never)]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    unsafe fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        let input = load(left);
        if DECRYPT {
            self.transform_right(input, right);
        }
        let mask = self.hash(tweak, right);
        let output = match DECRYPT {
            true => self.schedules.decrypt_left(input, mask),
            false => self.schedules.encrypt_left(input, mask),
        };
        store(left, output);
        if !DECRYPT {
            self.transform_right(output, right);
        }
    }

    #[inline(never)]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    unsafe fn update(&mut self, nonce: &mut Block) {
        let next: KeyBlocks = self.stream(RIGHT_BLOCKS);
        store(nonce, next[Schedules::<ROUND_KEYS>::NONCE]);
        self.set(&next);
    }

    #[inline(never)]
    fn export(&self, key: &mut Key) {
        self.schedules.export(self.powers[GROUP - 1], self.counter_hash_key, key);
    }

    #[inline(always)]
    unsafe fn wipe() {
        // SAFETY: it writes registers that the clobber list names, and stack that it has reserved.
        // Without `nostack` the compiler keeps nothing below the stack pointer.
        unsafe {
            asm!(
                "sub rsp, 768",
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "pxor xmm\\n, xmm\\n",
                "movups [rsp + 48 * \\n], xmm0",
                "movups [rsp + 48 * \\n + 16], xmm0",
                "movups [rsp + 48 * \\n + 32], xmm0",
                ".endr",
                "add rsp, 768",
                clobber_abi("sysv64"),
            );
        }
    }
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> AesNi<ROUND_KEYS, DECRYPT> {
    #[inline]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    fn set(&mut self, key: &KeyBlocks) {
        let h1 = key[Schedules::<ROUND_KEYS>::KU];
        let h2 = square(h1);
        let h3 = multiply(h1, h2);
        let h4 = square(h2);
        self.powers = [square(h4), multiply(h3, h4), square(h3), multiply(h1, h4), h4, h3, h2, h1];
        for (sum, &power) in self.power_sums.iter_mut().zip(&self.powers) {
            *sum = sum_halves(power);
        }
        self.schedules.expand(key);
        self.counter_hash_key = key[Schedules::<ROUND_KEYS>::KP];
        self.stream_start = zero();
    }

    /// POLYVAL over the tweak and the right part.
    #[inline]
    #[target_feature(enable = "pclmulqdq,sse4.1")]
    fn hash(&self, tweak: Tweak<'_>, right: &Right) -> __m128i {
        let mut first = hashed_blocks(right, 0);
        [first[0], first[1]] = first_hashed_blocks(tweak, right);
        let hash = self.absorb(zero(), first);
        let hash = self.absorb(hash, hashed_blocks(right, GROUP));
        let hash = self.absorb(hash, hashed_blocks(right, 2 * GROUP));
        let mut last = hashed_blocks(right, 3 * GROUP);
        last[GROUP - 1] = last_hashed_block(right);
        self.absorb(hash, last)
    }

    /// Three multiplications a block (Karatsuba), and one reduction for them all.
    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    fn absorb(&self, hash: __m128i, mut blocks: [__m128i; GROUP]) -> __m128i {
        blocks[0] = _mm_xor_si128(blocks[0], hash);
        let mut low = zero();
        let mut sums = zero();
        let mut high = zero();
        // Backwards, since only the first block has to wait for the previous group.
        for i in (0..GROUP).rev() {
            let block = blocks[i];
            let power = self.powers[i];
            let power_sum = self.power_sums[i];
            low = _mm_xor_si128(low, _mm_clmulepi64_si128::<0x00>(block, power));
            high = _mm_xor_si128(high, _mm_clmulepi64_si128::<0x11>(block, power));
            sums = _mm_xor_si128(sums, _mm_clmulepi64_si128::<0x00>(sum_halves(block), power_sum));
        }
        reduce(low, _mm_xor_si128(sums, _mm_xor_si128(low, high)), high)
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq,sse4.1")]
    pub(super) fn start_stream(&mut self, left: __m128i) -> __m128i {
        let hash = multiply(left, self.counter_hash_key);
        let start = _mm_andnot_si128(counter(usize::from(!COUNTER_MASK)), hash);
        self.stream_start = _mm_xor_si128(start, self.schedules.stream(0));
        self.stream_start
    }

    #[inline]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    fn transform_right(&mut self, left: __m128i, right: &mut Right) {
        self.start_stream(left);
        let (blocks, _) = right.as_chunks_mut();
        for first in [0, GROUP, 2 * GROUP] {
            xor_blocks(&mut blocks[first..], &self.stream::<GROUP>(first));
        }
        let [whole @ .., partial] = self.stream::<{ GROUP - 1 }>(3 * GROUP);
        // The 13-byte tail is handled as the last 16 bytes, which overlap the block before it. Both
        // are read before either is written, and agree on the three bytes that they share.
        let end = load(block_at(right, RIGHT_LEN - BLOCK_LEN));
        let end = _mm_xor_si128(end, _mm_alignr_epi8::<13>(partial, whole[GROUP - 3]));
        xor_blocks(&mut right.as_chunks_mut().0[3 * GROUP..], &whole);
        store(&mut right.as_rchunks_mut().1[RIGHT_BLOCKS - 2], end);
    }

    /// `COUNT` blocks of the stream, from block `first`.
    #[inline]
    #[target_feature(enable = "aes")]
    fn stream<const COUNT: usize>(&self, first: usize) -> [__m128i; COUNT] {
        let mut blocks = [self.stream_start; COUNT];
        for (i, block) in blocks.iter_mut().enumerate() {
            *block = _mm_xor_si128(*block, counter(first + i));
        }
        for round in 1..ROUND_KEYS - 1 {
            for block in &mut blocks {
                *block = _mm_aesenc_si128(*block, self.schedules.stream(round));
            }
        }
        for block in &mut blocks {
            *block = _mm_aesenclast_si128(*block, self.schedules.stream(ROUND_KEYS - 1));
        }
        blocks
    }
}

/// The hashed blocks from `first` on, which the tweak has moved up by its length. Those at the ends
/// would reach outside the right part, so they are read from inside it, for the caller to replace.
#[inline(always)]
fn hashed_blocks(right: &Right, first: usize) -> [__m128i; GROUP] {
    let mut blocks = [zero(); GROUP];
    for (i, block) in blocks.iter_mut().enumerate() {
        let offset = ((first + i) * BLOCK_LEN).saturating_sub(BLOCK_LEN + 1);
        *block = load(block_at(right, offset.min(RIGHT_LEN - BLOCK_LEN)));
    }
    blocks
}

/// The tweak, and the first 15 bytes of the right part.
#[inline]
#[target_feature(enable = "sse4.1")]
pub(super) fn first_hashed_blocks(tweak: Tweak<'_>, right: &Right) -> [__m128i; 2] {
    let moved_up = _mm_slli_si128::<1>(load(block_at(right, 0)));
    [load(tweak.previous_tag), _mm_insert_epi8::<0>(moved_up, tweak.command.into())]
}

/// The last 14 bytes of the right part, padded.
#[inline]
#[target_feature(enable = "sse2")]
pub(super) fn last_hashed_block(right: &Right) -> __m128i {
    _mm_srli_si128::<2>(load(block_at(right, RIGHT_LEN - BLOCK_LEN)))
}

/// A block that is zero but for its last byte.
#[inline]
#[target_feature(enable = "sse2")]
fn counter(value: usize) -> __m128i {
    _mm_set_epi64x((value as i64) << 56, 0)
}

#[inline]
#[target_feature(enable = "sse2")]
fn xor_blocks(blocks: &mut [Block], stream: &[__m128i]) {
    for (block, &stream) in blocks.iter_mut().zip(stream) {
        store(block, _mm_xor_si128(load(block), stream));
    }
}

#[inline]
#[target_feature(enable = "sse2")]
fn sum_halves(value: __m128i) -> __m128i {
    _mm_xor_si128(value, _mm_shuffle_epi32::<SWAP_HALVES>(value))
}

#[inline(always)]
pub(super) fn block_at(right: &Right, offset: usize) -> &Block {
    &right[offset..].as_chunks().0[0]
}
