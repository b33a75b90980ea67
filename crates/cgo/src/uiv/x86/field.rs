//! POLYVAL's field (<https://www.rfc-editor.org/rfc/rfc8452#section-3>), one element at a time. A
//! product is `a * b / x^128`.

use std::arch::x86_64::*;

/// The terms x^127 + x^126 + x^121 of the modulus, divided by x^64.
pub(super) const MODULUS_MIDDLE: i64 = 0xC2 << 56;

/// Exchanges the 64-bit halves of an element, as an operand of the 32-bit shuffles.
pub(super) const SWAP_HALVES: i32 = 0b01_00_11_10;

/// Divides by x^64, by first adding the multiple of the modulus that clears the low half.
#[inline]
#[target_feature(enable = "pclmulqdq")]
pub(super) fn fold(value: __m128i) -> __m128i {
    let multiple = _mm_clmulepi64_si128::<0x00>(value, _mm_set1_epi64x(MODULUS_MIDDLE));
    _mm_xor_si128(_mm_shuffle_epi32::<SWAP_HALVES>(value), multiple)
}

/// Reduces `(low + middle * x^64 + high * x^128) / x^128`.
#[inline]
#[target_feature(enable = "pclmulqdq")]
pub(super) fn reduce(low: __m128i, middle: __m128i, high: __m128i) -> __m128i {
    _mm_xor_si128(high, fold(_mm_xor_si128(middle, fold(low))))
}

#[inline]
#[target_feature(enable = "pclmulqdq")]
pub(super) fn multiply(a: __m128i, b: __m128i) -> __m128i {
    let middle =
        _mm_xor_si128(_mm_clmulepi64_si128::<0x01>(a, b), _mm_clmulepi64_si128::<0x10>(a, b));
    reduce(_mm_clmulepi64_si128::<0x00>(a, b), middle, _mm_clmulepi64_si128::<0x11>(a, b))
}

/// In characteristic 2 the middle terms of a square cancel.
#[inline]
#[target_feature(enable = "pclmulqdq")]
pub(super) fn square(a: __m128i) -> __m128i {
    let low = _mm_clmulepi64_si128::<0x00>(a, a);
    let high = _mm_clmulepi64_si128::<0x11>(a, a);
    reduce(low, _mm_setzero_si128(), high)
}
