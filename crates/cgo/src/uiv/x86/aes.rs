//! The AES round keys that all kernels hold, and where each key lies in `KB | KU | KS | KP`.

use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::store;
use crate::uiv::Key;

pub(super) const ROUND_CONSTANTS: [i32; 10] = [1, 2, 4, 8, 16, 32, 64, 128, 0x1B, 0x36];

/// `ROUND_KEYS` is 11 for AES-128 and 15 for AES-256.
#[derive(Zeroize)]
#[repr(align(32))]
pub(super) struct Schedules<const ROUND_KEYS: usize>(
    /// Each round's key from `KB`, then from `KS`. They are computed, and so stored, in pairs.
    pub(super) [[__m128i; 2]; ROUND_KEYS],
);

/// The blocks of a key and a nonce, in room enough for AES-256.
pub(super) type KeyBlocks = [__m128i; 7];

impl<const ROUND_KEYS: usize> Schedules<ROUND_KEYS> {
    pub(super) const AES_KEY_BLOCKS: usize = if ROUND_KEYS == 11 { 1 } else { 2 };

    // Indices into `KeyBlocks`.
    pub(super) const KB: usize = 0;
    pub(super) const KU: usize = Self::AES_KEY_BLOCKS;
    pub(super) const KS: usize = Self::KU + 1;
    pub(super) const KP: usize = Self::KS + Self::AES_KEY_BLOCKS;
    pub(super) const NONCE: usize = Self::KP + 1;

    #[inline(always)]
    pub(super) fn left(&self, round: usize) -> __m128i {
        self.0[round][0]
    }

    #[inline(always)]
    pub(super) fn stream(&self, round: usize) -> __m128i {
        self.0[round][1]
    }

    /// Puts the key together again. An AES key is the start of its schedule.
    #[inline(always)]
    pub(super) fn export(&self, tweak_hash_key: __m128i, counter_hash_key: __m128i, key: &mut Key) {
        for round in 0..Self::AES_KEY_BLOCKS {
            store(&mut key[Self::KB + round], self.left(round));
            store(&mut key[Self::KS + round], self.stream(round));
        }
        store(&mut key[Self::KU], tweak_hash_key);
        store(&mut key[Self::KP], counter_hash_key);
    }

    /// `AES(KB, left ^ mask) ^ mask`.
    #[inline]
    #[target_feature(enable = "aes")]
    pub(super) fn encrypt_left(&self, left: __m128i, mask: __m128i) -> __m128i {
        let mut state = _mm_xor_si128(_mm_xor_si128(left, self.left(0)), mask);
        for round in 1..ROUND_KEYS - 1 {
            state = _mm_aesenc_si128(state, self.left(round));
        }
        // The last round ends in an XOR, so the second mask rides on its key.
        _mm_aesenclast_si128(state, _mm_xor_si128(self.left(ROUND_KEYS - 1), mask))
    }

    /// The inverse of [`encrypt_left`](Self::encrypt_left). The CPU inverts the round keys while
    /// it waits for the mask, so a stored inverse schedule would gain nothing.
    #[inline]
    #[target_feature(enable = "aes")]
    pub(super) fn decrypt_left(&self, left: __m128i, mask: __m128i) -> __m128i {
        let mut state = _mm_xor_si128(_mm_xor_si128(left, self.left(ROUND_KEYS - 1)), mask);
        for round in (1..ROUND_KEYS - 1).rev() {
            state = _mm_aesdec_si128(state, _mm_aesimc_si128(self.left(round)));
        }
        _mm_aesdeclast_si128(state, _mm_xor_si128(self.left(0), mask))
    }

    /// Each schedule is one long chain of dependent instructions, so the two advance together.
    #[inline]
    #[target_feature(enable = "aes,sse4.1")]
    pub(super) fn expand(&mut self, key: &KeyBlocks) {
        let width = Self::AES_KEY_BLOCKS;
        // The oldest and newest round keys that the next depends on: the same one in AES-128.
        let [mut left, mut stream] =
            [Self::KB, Self::KS].map(|first| (key[first], key[first + width - 1]));
        self.0[0] = [left.0, stream.0];
        self.0[width - 1] = [left.1, stream.1];
        // Written out, because each round needs constants that the compiler must see.
        macro_rules! rounds {
            ($($round:literal)*) => {$(
                if (width..ROUND_KEYS).contains(&$round) {
                    left = Self::advance($round, left);
                    stream = Self::advance($round, stream);
                    self.0[$round] = [left.1, stream.1];
                }
            )*};
        }
        rounds!(1 2 3 4 5 6 7 8 9 10 11 12 13 14);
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
}
