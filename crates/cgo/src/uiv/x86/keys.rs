//! The keys that both kernels hold alike (`KB`, `KS` and `KP`), and their work on single blocks.

use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::{field, load, store, zero};
use crate::uiv::{BLOCK_LEN, Block, COUNTER_MASK, RIGHT_BLOCKS, key_len};

/// The blocks of `KB | KU | KS | KP`, and of what follows, in room enough for AES-256.
pub(super) type KeyBlocks = [__m128i; key_len(32) / BLOCK_LEN + 1];

const ROUND_CONSTANTS: [i32; 10] = [1, 2, 4, 8, 16, 32, 64, 128, 0x1B, 0x36];

/// `ROUND_KEYS` is 11 for AES-128 and 15 for AES-256.
#[derive(Zeroize)]
pub(super) struct Keys<const ROUND_KEYS: usize, const DECRYPT: bool> {
    /// From `KB`, in the order of use: when decrypting, that of the equivalent inverse cipher.
    left: [__m128i; ROUND_KEYS],
    /// From `KS`.
    pub(super) stream: [__m128i; ROUND_KEYS],
    /// `KP`.
    counter_hash_key: __m128i,
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Keys<ROUND_KEYS, DECRYPT> {
    const AES_KEY_BLOCKS: usize = if ROUND_KEYS == 11 { 1 } else { 2 };
    const KEY_BLOCKS: usize = key_len(Self::AES_KEY_BLOCKS * BLOCK_LEN) / BLOCK_LEN;

    pub(super) fn unkeyed() -> Self {
        Self { left: [zero(); ROUND_KEYS], stream: [zero(); ROUND_KEYS], counter_hash_key: zero() }
    }

    #[inline(always)]
    pub(super) fn read(key: &[Block]) -> KeyBlocks {
        let key = &key[..Self::KEY_BLOCKS];
        std::array::from_fn(|i| key.get(i).map_or(zero(), load))
    }

    /// `KU`, which each kernel keeps in its own form.
    #[inline(always)]
    pub(super) fn tweak_hash_key(key: &KeyBlocks) -> __m128i {
        key[Self::AES_KEY_BLOCKS]
    }

    /// Overwrites every field. Each AES schedule is one long chain of dependent instructions, so
    /// the two advance together and cost the time of one.
    #[inline]
    #[target_feature(enable = "aes,sse4.1")]
    pub(super) fn set(&mut self, key: &KeyBlocks) {
        let width = Self::AES_KEY_BLOCKS;
        self.counter_hash_key = key[2 * width + 1];
        // The oldest and the newest round key that the next depends on; one and the same in AES-128.
        let mut left = (key[0], key[width - 1]);
        let mut stream = (key[width + 1], key[2 * width]);
        self.set_round(0, left.0, stream.0);
        self.set_round(width - 1, left.1, stream.1);
        for round in width..ROUND_KEYS {
            left = Self::advance(round, left);
            stream = Self::advance(round, stream);
            self.set_round(round, left.1, stream.1);
        }
    }

    #[inline]
    #[target_feature(enable = "aes")]
    fn set_round(&mut self, round: usize, left: __m128i, stream: __m128i) {
        self.stream[round] = stream;
        if DECRYPT {
            let outer = round == 0 || round == ROUND_KEYS - 1;
            self.left[ROUND_KEYS - 1 - round] = if outer { left } else { _mm_aesimc_si128(left) };
        } else {
            self.left[round] = left;
        }
    }

    /// One step of FIPS 197, section 5.2. With the last word in all four columns ShiftRows has no
    /// effect, so AESENCLAST is SubWord plus the round constant, and quicker than AESKEYGENASSIST.
    #[inline]
    #[target_feature(enable = "aes,sse4.1")]
    fn advance(round: usize, (oldest, newest): (__m128i, __m128i)) -> (__m128i, __m128i) {
        let width = Self::AES_KEY_BLOCKS;
        let (last_word, constant) = if round.is_multiple_of(width) {
            (0x0C0F_0E0D, ROUND_CONSTANTS[round / width - 1])
        } else {
            (0x0F0E_0D0C, 0)
        };
        let columns = _mm_shuffle_epi8(newest, _mm_set1_epi32(last_word));
        let substituted = _mm_aesenclast_si128(columns, _mm_set1_epi32(constant));
        let pairs = _mm_xor_si128(oldest, _mm_slli_si128::<4>(oldest));
        let prefix_sums = _mm_xor_si128(pairs, _mm_slli_si128::<8>(pairs));
        let next = _mm_xor_si128(prefix_sums, substituted);
        (if width == 1 { next } else { newest }, next)
    }

    /// The tweakable block cipher on the left part, given the hash of its tweak.
    #[inline]
    #[target_feature(enable = "aes")]
    pub(super) fn transform_left(&self, block: __m128i, mask: __m128i) -> __m128i {
        let mut state = _mm_xor_si128(_mm_xor_si128(block, self.left[0]), mask);
        for &key in &self.left[1..ROUND_KEYS - 1] {
            state =
                if DECRYPT { _mm_aesdec_si128(state, key) } else { _mm_aesenc_si128(state, key) };
        }
        // The last round ends in an XOR, so the second mask rides on its key.
        let last = _mm_xor_si128(self.left[ROUND_KEYS - 1], mask);
        if DECRYPT { _mm_aesdeclast_si128(state, last) } else { _mm_aesenclast_si128(state, last) }
    }

    /// The first counter block of `input`'s stream, with the first round key already added. Its
    /// counter bits were zero, so XOR with a [`counter`] gives any later block in the same form.
    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    pub(super) fn stream_start(&self, input: __m128i) -> __m128i {
        let hash = field::multiply(input, self.counter_hash_key);
        _mm_xor_si128(_mm_andnot_si128(counter(usize::from(!COUNTER_MASK)), hash), self.stream[0])
    }

    /// `COUNT` blocks of a stream, from block `first`.
    #[inline]
    #[target_feature(enable = "aes")]
    pub(super) fn stream_blocks<const COUNT: usize>(
        &self,
        start: __m128i,
        first: usize,
    ) -> [__m128i; COUNT] {
        let mut blocks = [start; COUNT];
        for (i, block) in blocks.iter_mut().enumerate() {
            *block = _mm_xor_si128(*block, counter(first + i));
        }
        for &key in &self.stream[1..ROUND_KEYS - 1] {
            for block in &mut blocks {
                *block = _mm_aesenc_si128(*block, key);
            }
        }
        for block in &mut blocks {
            *block = _mm_aesenclast_si128(*block, self.stream[ROUND_KEYS - 1]);
        }
        blocks
    }

    /// Writes the next nonce and returns the next key.
    #[inline]
    #[target_feature(enable = "aes,pclmulqdq")]
    pub(super) fn successor(&self, input: &Block, nonce: &mut Block) -> KeyBlocks {
        let next: KeyBlocks = self.stream_blocks(self.stream_start(load(input)), RIGHT_BLOCKS);
        store(nonce, next[Self::KEY_BLOCKS]);
        next
    }
}

/// A block that is zero but for its last byte.
#[inline]
#[target_feature(enable = "sse2")]
fn counter(value: usize) -> __m128i {
    _mm_set_epi64x((value as i64) << 56, 0)
}
