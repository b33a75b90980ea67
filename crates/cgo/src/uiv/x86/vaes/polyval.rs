//! POLYVAL on four blocks at once. Carry-less multiplication is the scarcest instruction in the
//! kernel, so each choice here spends others to save it.

use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::{VECTORS, Vectors};
use crate::uiv::x86::field::{MODULUS_MIDDLE, SWAP_HALVES};

/// How many vectors of powers a new key gets.
const SHORT: usize = 2;

/// The key for hashing 32 blocks.
///
/// With all 32 powers a hash needs one reduction, but they cost more than they save on a key that
/// hashes once, as at the ends of a circuit. So a key starts with a short table, which grows when
/// the key is used a second time. That reveals only that no update came between.
#[derive(Zeroize)]
pub(super) struct Powers {
    /// `powers[i]` has the key to the powers `4i + 4` down to `4i + 1`.
    powers: Vectors,
    /// Each power's [`sum_halves`].
    sums: Vectors,
    /// How many hashes this key has made, up to two.
    uses: u8,
}

impl Powers {
    /// `key` is in all four lanes.
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub(super) fn set(&mut self, key: __m512i) {
        let low = _mm512_clmulepi64_epi128::<0x00>(key, key);
        let square = _mm512_xor_si512(_mm512_clmulepi64_epi128::<0x11>(key, key), fold(fold(low)));
        let two_two_one = _mm512_mask_mov_epi64(key, 0b1111, square);
        let two_one_one = _mm512_mask_mov_epi64(key, 0b11, square);
        let four_three_two = multiply(two_two_one, two_one_one);
        self.put(0, _mm512_mask_mov_epi64(key, 0b11_1111, four_three_two));
        self.double::<1>();
        if self.uses > 1 {
            self.powers[SHORT..].fill(_mm512_setzero_si512());
            self.sums[SHORT..].fill(_mm512_setzero_si512());
        }
        self.uses = 0;
    }

    /// Returns the hash in all four lanes.
    ///
    /// # Safety
    /// The CPU must have AVX-512F and VPCLMULQDQ. Declaring that would rule out `inline(always)`,
    /// and a real call would pass the whole cell through the stack.
    #[inline(always)]
    pub(super) unsafe fn hash(&mut self, data: &Vectors) -> __m512i {
        // SAFETY: these functions need only what our caller has checked.
        unsafe {
            if self.uses == 0 {
                self.uses = 1;
                return sum_lanes(self.horner::<SHORT>(data));
            }
            sum_lanes(self.horner::<VECTORS>(data))
        }
    }

    /// Must come before each [`hash`](Self::hash). It is apart so that it can run before the cell
    /// fills the registers.
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub(super) fn prepare(&mut self) {
        if self.uses == 1 {
            self.uses = 2;
            self.double::<2>();
            self.double::<4>();
        }
    }

    /// Each lane's share of the hash, from the first `KNOWN` vectors of the table.
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn horner<const KNOWN: usize>(&self, data: &Vectors) -> __m512i {
        let (step, step_sum) =
            (first_lane(self.powers[KNOWN - 1]), first_lane(self.sums[KNOWN - 1]));
        let (groups, _) = data.as_chunks::<KNOWN>();
        let mut hash = self.group(&groups[0]).reduce();
        for group in &groups[1..] {
            hash = self.group(group).add(Karatsuba::of(hash, step, step_sum)).reduce();
        }
        hash
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn group<const LEN: usize>(&self, data: &[__m512i; LEN]) -> Karatsuba {
        let term = |i: usize| Karatsuba::of(data[LEN - 1 - i], self.powers[i], self.sums[i]);
        // The first vector comes last, because the previous tag in it may still be on its way.
        let mut sum = term(0);
        for i in 1..LEN {
            sum = sum.add(term(i));
        }
        sum
    }

    /// The highest power so far, times all of them, doubles the table.
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn double<const KNOWN: usize>(&mut self) {
        let highest = first_lane(self.powers[KNOWN - 1]);
        for i in 0..KNOWN {
            self.put(KNOWN + i, multiply(self.powers[i], highest));
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn put(&mut self, index: usize, powers: __m512i) {
        self.powers[index] = powers;
        self.sums[index] = sum_halves(powers);
    }
}

/// The key for hashing one block, in all four lanes.
#[derive(Zeroize)]
pub(super) struct Factor {
    value: __m512i,
    /// `value / x^64`, which saves each product one of its two folds.
    folded: __m512i,
}

impl Factor {
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub(super) fn set(&mut self, value: __m512i) {
        self.value = value;
        self.folded = fold(value);
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub(super) fn times(&self, other: __m512i) -> __m512i {
        let low = _mm512_xor_si512(
            _mm512_clmulepi64_epi128::<0x00>(other, self.folded),
            _mm512_clmulepi64_epi128::<0x01>(other, self.value),
        );
        let high = _mm512_xor_si512(
            _mm512_clmulepi64_epi128::<0x10>(other, self.folded),
            _mm512_clmulepi64_epi128::<0x11>(other, self.value),
        );
        _mm512_xor_si512(high, fold(low))
    }
}

/// Unreduced products, from three multiplications each instead of four.
#[derive(Clone, Copy)]
struct Karatsuba {
    low: __m512i,
    sums: __m512i,
    high: __m512i,
}

impl Karatsuba {
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn of(a: __m512i, b: __m512i, b_sum: __m512i) -> Self {
        Self {
            low: _mm512_clmulepi64_epi128::<0x00>(a, b),
            high: _mm512_clmulepi64_epi128::<0x11>(a, b),
            sums: _mm512_clmulepi64_epi128::<0x00>(sum_halves(a), b_sum),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn add(self, other: Self) -> Self {
        Self {
            low: _mm512_xor_si512(self.low, other.low),
            sums: _mm512_xor_si512(self.sums, other.sums),
            high: _mm512_xor_si512(self.high, other.high),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn reduce(self) -> __m512i {
        let middle = _mm512_xor_si512(self.sums, _mm512_xor_si512(self.low, self.high));
        _mm512_xor_si512(self.high, fold(_mm512_xor_si512(middle, fold(self.low))))
    }
}

#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn multiply(a: __m512i, b: __m512i) -> __m512i {
    Karatsuba::of(a, b, sum_halves(b)).reduce()
}

/// Leaves the sum in every lane. Three shuffles side by side are quicker than two in turn.
#[inline]
#[target_feature(enable = "avx512f")]
fn sum_lanes(lanes: __m512i) -> __m512i {
    let others = _mm512_xor_si512(
        _mm512_shuffle_i64x2::<0b01_00_11_10>(lanes, lanes),
        _mm512_shuffle_i64x2::<0b00_01_10_11>(lanes, lanes),
    );
    let pair = _mm512_xor_si512(lanes, _mm512_shuffle_i64x2::<0b10_11_00_01>(lanes, lanes));
    _mm512_xor_si512(pair, others)
}

/// Divides each lane by x^64, as in the one-block code.
#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn fold(value: __m512i) -> __m512i {
    let multiple = _mm512_clmulepi64_epi128::<0x00>(value, _mm512_set1_epi64(MODULUS_MIDDLE));
    _mm512_xor_si512(_mm512_shuffle_epi32::<SWAP_HALVES>(value), multiple)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn sum_halves(value: __m512i) -> __m512i {
    _mm512_xor_si512(value, _mm512_shuffle_epi32::<SWAP_HALVES>(value))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn first_lane(value: __m512i) -> __m512i {
    _mm512_broadcast_i32x4(_mm512_castsi512_si128(value))
}
