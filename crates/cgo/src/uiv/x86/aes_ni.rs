//! The kernel for AES-NI and PCLMULQDQ, with one block in each register.

use std::arch::asm;
use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::field::{SWAP_HALVES, multiply, reduce, square};
use super::keys::{KeyBlocks, Keys};
use super::{Kernel, load, store, zero};
use crate::CELL_LEN;
use crate::uiv::{BLOCK_LEN, Block, Cell, Tweak, left};

/// Blocks in flight at once. More would not fit the registers, and each power of `KU` has to be
/// computed afresh at every update.
const GROUP: usize = 8;

#[derive(Zeroize)]
pub(super) struct AesNi<const ROUND_KEYS: usize, const DECRYPT: bool> {
    keys: Keys<ROUND_KEYS, DECRYPT>,
    /// `KU^8` down to `KU^1`: the factor for each block of a group.
    powers: [__m128i; GROUP],
    /// Each power's [`sum_halves`].
    power_sums: [__m128i; GROUP],
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Kernel for AesNi<ROUND_KEYS, DECRYPT> {
    fn unkeyed() -> Self {
        Self { keys: Keys::unkeyed(), powers: [zero(); GROUP], power_sums: [zero(); GROUP] }
    }

    #[inline(never)]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    unsafe fn load(&mut self, key: &[Block]) {
        self.set(&Keys::<ROUND_KEYS, DECRYPT>::read(key));
        clear_registers();
    }

    #[inline(never)]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    unsafe fn apply(&self, tweak: Tweak<'_>, cell: &mut Cell) {
        let input = load(left(cell));
        if DECRYPT {
            self.transform_right(input, cell);
        }
        let output = self.keys.transform_left(input, self.hash(tweak, cell));
        store(block_at_mut(cell, 0), output);
        if !DECRYPT {
            self.transform_right(output, cell);
        }
        clear_registers();
    }

    #[inline(never)]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    unsafe fn update(&mut self, input: &Block, nonce: &mut Block) {
        self.set(&self.keys.successor(input, nonce));
        clear_registers();
    }
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> AesNi<ROUND_KEYS, DECRYPT> {
    #[inline]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    fn set(&mut self, key: &KeyBlocks) {
        let h1 = Keys::<ROUND_KEYS, DECRYPT>::tweak_hash_key(key);
        let h2 = square(h1);
        let (h3, h4) = (multiply(h1, h2), square(h2));
        self.powers = [square(h4), multiply(h3, h4), square(h3), multiply(h1, h4), h4, h3, h2, h1];
        for (sum, &power) in self.power_sums.iter_mut().zip(&self.powers) {
            *sum = sum_halves(power);
        }
        self.keys.set(key);
    }

    /// POLYVAL over the tweak and the right part. The command byte comes between them, so every
    /// hashed block starts one byte before a block of the cell.
    #[inline]
    #[target_feature(enable = "pclmulqdq,sse4.1")]
    fn hash(&self, tweak: Tweak<'_>, cell: &Cell) -> __m128i {
        let mut first = hashed_blocks(cell, 0);
        first[0] = load(tweak.previous_tag);
        first[1] = _mm_insert_epi8::<0>(first[1], tweak.command.into());
        let hash = self.absorb(zero(), first);
        let hash = self.absorb(hash, hashed_blocks(cell, GROUP));
        let hash = self.absorb(hash, hashed_blocks(cell, 2 * GROUP));
        let mut last = hashed_blocks(cell, 3 * GROUP);
        last[GROUP - 1] = _mm_srli_si128::<2>(last[GROUP - 1]);
        self.absorb(hash, last)
    }

    /// Three multiplications a block (Karatsuba), and one reduction for them all.
    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    fn absorb(&self, hash: __m128i, mut blocks: [__m128i; GROUP]) -> __m128i {
        blocks[0] = _mm_xor_si128(blocks[0], hash);
        let (mut low, mut sums, mut high) = (zero(), zero(), zero());
        // Backwards, since only the first block has to wait for the previous group.
        for i in (0..GROUP).rev() {
            let (block, power, power_sum) = (blocks[i], self.powers[i], self.power_sums[i]);
            low = _mm_xor_si128(low, _mm_clmulepi64_si128::<0x00>(block, power));
            high = _mm_xor_si128(high, _mm_clmulepi64_si128::<0x11>(block, power));
            sums = _mm_xor_si128(sums, _mm_clmulepi64_si128::<0x00>(sum_halves(block), power_sum));
        }
        reduce(low, _mm_xor_si128(sums, _mm_xor_si128(low, high)), high)
    }

    #[inline]
    #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
    fn transform_right(&self, left: __m128i, cell: &mut Cell) {
        let start = self.keys.stream_start(left);
        // The 13-byte tail is handled as the cell's last 16 bytes. Its first three overlap the
        // block before, whose store comes later and so wins.
        let tail = load(block_at(cell, CELL_LEN - BLOCK_LEN));
        for first in [0, GROUP, 2 * GROUP] {
            xor_blocks(cell, first + 1, &self.keys.stream_blocks::<GROUP>(start, first));
        }
        let [whole @ .., partial] = self.keys.stream_blocks::<{ GROUP - 1 }>(start, 3 * GROUP);
        let overlapped = _mm_xor_si128(load(block_at(cell, 30 * BLOCK_LEN)), whole[GROUP - 3]);
        xor_blocks(cell, 3 * GROUP + 1, &whole[..GROUP - 3]);
        let tail = _mm_xor_si128(tail, _mm_slli_si128::<3>(partial));
        store(block_at_mut(cell, CELL_LEN - BLOCK_LEN), tail);
        store(block_at_mut(cell, 30 * BLOCK_LEN), overlapped);
    }
}

/// The hashed blocks from `first` on. Those at either end would lie outside the cell, so they are
/// moved inside it, for the caller to correct.
#[inline(always)]
fn hashed_blocks(cell: &Cell, first: usize) -> [__m128i; GROUP] {
    let mut blocks = [zero(); GROUP];
    for (i, block) in blocks.iter_mut().enumerate() {
        let offset = ((first + i) * BLOCK_LEN).saturating_sub(1).min(CELL_LEN - BLOCK_LEN);
        *block = load(block_at(cell, offset));
    }
    blocks
}

#[inline]
#[target_feature(enable = "sse2")]
fn xor_blocks(cell: &mut Cell, first: usize, stream: &[__m128i]) {
    for (block, &stream) in cell.as_chunks_mut().0[first..].iter_mut().zip(stream) {
        store(block, _mm_xor_si128(load(block), stream));
    }
}

#[inline]
#[target_feature(enable = "sse2")]
fn sum_halves(value: __m128i) -> __m128i {
    _mm_xor_si128(value, _mm_shuffle_epi32::<SWAP_HALVES>(value))
}

#[inline(always)]
fn block_at(cell: &Cell, offset: usize) -> &Block {
    &cell[offset..].as_chunks().0[0]
}

#[inline(always)]
fn block_at_mut(cell: &mut Cell, offset: usize) -> &mut Block {
    &mut cell[offset..].as_chunks_mut().0[0]
}

/// Otherwise the next signal or context switch would save old keys to memory.
#[inline(always)]
fn clear_registers() {
    // SAFETY: it writes only registers that the clobber list names.
    unsafe {
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            "pxor xmm\\n, xmm\\n",
            ".endr",
            clobber_abi("sysv64"),
            options(nostack, preserves_flags),
        );
    }
}
