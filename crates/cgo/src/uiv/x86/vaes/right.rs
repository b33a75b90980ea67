//! A cell's right part in eight registers, as the stream needs it and as the hash does.

use std::arch::x86_64::*;

use super::barrier::opaque;
use crate::uiv::{RIGHT_LEN, Right};

const TWEAK_LEN: usize = 17;
const VECTOR_LEN: usize = 64;
pub(super) const VECTORS: usize = RIGHT_LEN.div_ceil(VECTOR_LEN);
/// The bytes of the last vector that are inside the right part.
pub(super) const TAIL: __mmask64 = (1 << (RIGHT_LEN % VECTOR_LEN)) - 1;

/// Up to 512 bytes, with zeros after their end.
pub(super) type Vectors = [__m512i; VECTORS];

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub(super) fn load(right: &Right) -> Vectors {
    let (whole, tail) = right.as_chunks::<VECTOR_LEN>();
    // SAFETY: the mask selects exactly the bytes of `tail`, and the others are not touched.
    let mut vectors = [unsafe { _mm512_maskz_loadu_epi8(TAIL, tail.as_ptr().cast()) }; VECTORS];
    for (vector, bytes) in vectors.iter_mut().zip(whole) {
        *vector = load_vector(bytes);
    }
    vectors
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub(super) fn store(right: &mut Right, vectors: &Vectors) {
    let (whole, tail) = right.as_chunks_mut::<VECTOR_LEN>();
    for (&vector, bytes) in vectors.iter().zip(whole) {
        // SAFETY: `bytes` is 64 writable bytes, and the store needs no alignment.
        unsafe { _mm512_storeu_si512(bytes.as_mut_ptr().cast(), vector) };
    }
    // SAFETY: the mask selects exactly the bytes of `tail`, and the others are not touched.
    unsafe { _mm512_mask_storeu_epi8(tail.as_mut_ptr().cast(), TAIL, vectors[VECTORS - 1]) };
}

/// What the tweak hash reads: the previous tag, the command, then the right part.
#[inline]
#[target_feature(enable = "avx512f,avx512vbmi")]
pub(super) fn after_tweak(previous_tag: __m128i, command: u8, right: &Vectors) -> Vectors {
    let first = shift_in(_mm512_set1_epi8(command.cast_signed()), right[0]);
    let mut hashed = [opaque(_mm512_inserti32x4::<0>(first, previous_tag)); VECTORS];
    for i in 1..VECTORS {
        hashed[i] = shift_in(right[i - 1], right[i]);
    }
    hashed
}

/// [`after_tweak`] for a right part in memory, where loading is quicker than shifting.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
pub(super) fn load_after_tweak(previous_tag: __m128i, command: u8, right: &Right) -> Vectors {
    let mut hashed = after_tweak(previous_tag, command, &load(right));
    let (shifted, _) = right[VECTOR_LEN - TWEAK_LEN..].as_chunks();
    for (vector, bytes) in hashed[1..].iter_mut().zip(shifted) {
        *vector = load_vector(bytes);
    }
    hashed
}

/// The last 17 bytes of `previous`, then the first 47 of `current`.
#[inline]
#[target_feature(enable = "avx512f,avx512vbmi")]
fn shift_in(previous: __m512i, current: __m512i) -> __m512i {
    let [a, b, c, d, e, f, g, h] = [0, 1, 2, 3, 4, 5, 6, 7].map(|word| {
        0x0706_0504_0302_0100 + 0x0101_0101_0101_0101 * (8 * word + (VECTOR_LEN - TWEAK_LEN) as i64)
    });
    // Given the indices, the compiler would use three shuffles for this one.
    _mm512_permutex2var_epi8(previous, opaque(_mm512_setr_epi64(a, b, c, d, e, f, g, h)), current)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load_vector(bytes: &[u8; VECTOR_LEN]) -> __m512i {
    // SAFETY: `bytes` is 64 readable bytes, and the load needs no alignment.
    unsafe { _mm512_loadu_si512(bytes.as_ptr().cast()) }
}
