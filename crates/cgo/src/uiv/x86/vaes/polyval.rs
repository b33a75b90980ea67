//! POLYVAL on four blocks at once. Carry-less multiplication is the scarcest instruction in the
//! kernel, so each choice here spends others to save it. `H` is the hash key.

use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::barrier::{opaque, pin, pin_block};
use super::right::{VECTORS, Vectors};
use crate::uiv::vector::field::{self, MODULUS_MIDDLE};
use crate::uiv::x86::SWAP_HALVES;
use crate::uiv::x86::aes_ni::Xmm;

/// A result in all four lanes, short of its last addition. One three-way XOR can then both finish
/// it and add something else.
#[derive(Clone, Copy)]
pub(super) struct Sum {
    pub(super) early: __m512i,
    pub(super) late: __m512i,
}

impl Sum {
    #[inline]
    #[target_feature(enable = "avx512f")]
    pub(super) fn total(self) -> __m512i {
        _mm512_xor_si512(self.early, self.late)
    }
}

/// `H`, `H^2` and `H^4`. All other powers wait for these, so they are computed as soon as `H` is.
#[derive(Zeroize)]
pub(super) struct Squares([__m128i; 3]);

impl Squares {
    #[inline]
    #[target_feature(enable = "avx512f,pclmulqdq")]
    pub(super) fn new(key: __m128i) -> Self {
        let second = field::square(Xmm(key));
        Self([key, second.0, pin_block(field::square(second).0)])
    }

    #[inline(always)]
    pub(super) fn first(&self) -> __m128i {
        self.0[0]
    }

    /// Each in all four lanes.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn spread(&self) -> [__m512i; 3] {
        self.0.map(|power| pin(_mm512_broadcast_i32x4(power)))
    }
}

/// Enough powers of `H` to hash 32 blocks in three steps of Horner's rule. For a key that hashes
/// once, more would cost more than they save.
pub(super) struct FewPowers {
    /// `H^4` in all lanes, which moves a vector one place along.
    one_place: Multiplier,
    /// `H^8` in all lanes.
    two_places: Multiplier,
    /// `H^4` down to `H^1`: the factors of the last vector.
    last: Multiplier,
    /// `H^12` down to `H^9`.
    third_last: Multiplier,
}

impl FewPowers {
    /// Computes the powers. The products mostly wait for each other, so `meanwhile` is called three
    /// times between them, to give the CPU other work.
    ///
    /// # Safety
    /// See [the kernel](super#inlining).
    #[inline(always)]
    pub(super) unsafe fn new(squares: &Squares, mut meanwhile: impl FnMut()) -> Self {
        // SAFETY: our caller has checked the CPU.
        unsafe {
            let [key, second, fourth] = squares.spread();
            meanwhile();
            let eighth = pin(square(pin(fourth)));
            meanwhile();
            let last = pin(first_four(key, pin(second)));
            meanwhile();
            let two_places = Multiplier::new(eighth);
            let third_last = pin(two_places.times(pin(last)).reduce());
            Self {
                one_place: Multiplier::new(fourth),
                two_places,
                last: Multiplier::new(last),
                third_last: Multiplier::new(third_last),
            }
        }
    }

    /// `meanwhile` is called before the last step.
    ///
    /// # Safety
    /// See [the kernel](super#inlining).
    #[inline(always)]
    pub(super) unsafe fn hash(&self, data: &Vectors, meanwhile: impl FnOnce()) -> Sum {
        let Self { one_place, two_places, last, third_last } = *self;
        // SAFETY: our caller has checked the CPU.
        unsafe {
            let three_places = Multiplier::new(first_lane(third_last.value));
            let front = one_place.times(data[1]).add(two_places.times(data[0]));
            let front = pin(_mm512_xor_si512(front.reduce(), data[2]));
            let back = pin(_mm512_xor_si512(one_place.times(data[6]).reduce(), data[7]));
            let middle = one_place.times(data[4]).add(two_places.times(data[3]));
            let front = middle.add(three_places.times(front));
            let front = pin(_mm512_xor_si512(front.reduce(), data[5]));
            meanwhile();
            sum_lanes(last.times(back).add(third_last.times(front)).reduce())
        }
    }
}

/// All 32 powers of `H`, with which a hash needs one reduction. They are in the order of the
/// blocks that they multiply: `H^32` down to `H^1`.
#[derive(Zeroize)]
pub(super) struct AllPowers([Multiplier; VECTORS]);

impl AllPowers {
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub(super) fn set(&mut self, squares: &Squares) {
        let [key, second, _] = squares.spread();
        self.0[VECTORS - 1] = Multiplier::new(first_four(key, second));
        // The highest power so far, times all of them, doubles the table.
        for known in [1, 2, 4] {
            let highest = Multiplier::new(first_lane(self.0[VECTORS - known].value));
            for i in VECTORS - known..VECTORS {
                self.0[i - known] = Multiplier::new(highest.times(self.0[i].value).reduce());
            }
        }
    }

    /// # Safety
    /// See [the kernel](super#inlining).
    #[inline(always)]
    pub(super) unsafe fn hash(&self, data: &Vectors) -> Sum {
        // SAFETY: our caller has checked the CPU.
        unsafe {
            // The low products come first, so that their fold is done by the time the others are.
            let zero = _mm512_setzero_si512();
            let low = self.accumulate(zero, data, |term| term.low);
            let from_low = pin(_mm512_xor_si512(low, fold(low)));
            let high = self.accumulate(zero, data, |term| term.high);
            let middle = self.accumulate(_mm512_xor_si512(from_low, high), data, |term| term.sums);
            sum_lanes(_mm512_xor_si512(high, fold(middle)))
        }
    }

    /// Adds one part of each vector's product to `sum`. The other parts are dead code.
    #[inline(always)]
    unsafe fn accumulate(
        &self,
        mut sum: __m512i,
        data: &Vectors,
        part: impl Fn(Karatsuba) -> __m512i,
    ) -> __m512i {
        // The first vector comes last, because the previous tag in it may still be on its way.
        for (i, j) in [(1, 2), (3, 4), (5, 6), (7, 0)] {
            // SAFETY: our caller has checked the CPU.
            unsafe {
                let a = self.0[i].times(data[i]);
                let b = self.0[j].times(data[j]);
                sum = pin(add3(sum, part(a), part(b)));
            }
        }
        sum
    }
}

/// The key for hashing one block.
#[derive(Zeroize)]
pub(super) struct Factor {
    pub(super) value: __m128i,
    /// `value / x^64`, which saves each product one of its two folds.
    folded: __m128i,
}

impl Factor {
    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    pub(super) fn new(value: __m128i) -> Self {
        Self { value, folded: field::fold(Xmm(value)).0 }
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub(super) fn times(&self, other: __m512i) -> Sum {
        let value = opaque(_mm512_broadcast_i32x4(self.value));
        let folded = opaque(_mm512_broadcast_i32x4(self.folded));
        let low = _mm512_xor_si512(
            _mm512_clmulepi64_epi128::<0x01>(other, value),
            _mm512_clmulepi64_epi128::<0x00>(other, folded),
        );
        let early = add3(
            _mm512_clmulepi64_epi128::<0x11>(other, value),
            _mm512_clmulepi64_epi128::<0x10>(other, folded),
            _mm512_shuffle_epi32::<SWAP_HALVES>(low),
        );
        Sum { early, late: modulus_multiple(low) }
    }
}

/// An element in each lane, ready to multiply others.
#[derive(Clone, Copy, Zeroize)]
struct Multiplier {
    value: __m512i,
    /// The [`sum_halves`] of `value`.
    sum: __m512i,
}

impl Multiplier {
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn new(value: __m512i) -> Self {
        Self { value, sum: sum_halves(value) }
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn times(self, other: __m512i) -> Karatsuba {
        Karatsuba {
            low: _mm512_clmulepi64_epi128::<0x00>(other, self.value),
            high: _mm512_clmulepi64_epi128::<0x11>(other, self.value),
            sums: _mm512_clmulepi64_epi128::<0x00>(sum_halves(other), self.sum),
        }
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

/// In characteristic 2 the middle terms of a square cancel.
#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn square(value: __m512i) -> __m512i {
    let low = _mm512_clmulepi64_epi128::<0x00>(value, value);
    _mm512_xor_si512(_mm512_clmulepi64_epi128::<0x11>(value, value), fold(fold(low)))
}

/// `H^4` down to `H^1`, from `H` and `H^2` in all lanes.
#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn first_four(key: __m512i, square: __m512i) -> __m512i {
    let two_two_one = _mm512_mask_mov_epi64(key, 0b1111, square);
    let two_one_one = _mm512_mask_mov_epi64(key, 0b11, square);
    _mm512_mask_mov_epi64(key, 0b11_1111, Multiplier::new(two_one_one).times(two_two_one).reduce())
}

/// Adds up the four lanes. Three shuffles side by side are quicker than two in turn.
#[inline]
#[target_feature(enable = "avx512f")]
fn sum_lanes(lanes: __m512i) -> Sum {
    Sum {
        early: _mm512_xor_si512(lanes, _mm512_shuffle_i64x2::<0b10_11_00_01>(lanes, lanes)),
        late: _mm512_xor_si512(
            _mm512_shuffle_i64x2::<0b01_00_11_10>(lanes, lanes),
            _mm512_shuffle_i64x2::<0b00_01_10_11>(lanes, lanes),
        ),
    }
}

/// Divides each lane by x^64, as in the one-block code.
#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn fold(value: __m512i) -> __m512i {
    _mm512_xor_si512(_mm512_shuffle_epi32::<SWAP_HALVES>(value), modulus_multiple(value))
}

#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn modulus_multiple(value: __m512i) -> __m512i {
    _mm512_clmulepi64_epi128::<0x00>(value, _mm512_set1_epi64(MODULUS_MIDDLE.cast_signed()))
}

#[inline]
#[target_feature(enable = "avx512f")]
pub(super) fn add3(a: __m512i, b: __m512i, c: __m512i) -> __m512i {
    _mm512_ternarylogic_epi64::<0x96>(a, b, c)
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
