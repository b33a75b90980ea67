//! The kernel for VAES and VPCLMULQDQ with AVX-512. A whole cell fits in eight registers, so it is
//! read once and written once.

use std::arch::asm;
use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::field::{self, MODULUS_MIDDLE, SWAP_HALVES};
use super::keys::{KeyBlocks, Keys};
use super::{Kernel, load};
use crate::CELL_LEN;
use crate::uiv::{Block, Cell, Tweak, left};

const VECTOR_LEN: usize = 64;
const VECTORS: usize = CELL_LEN.div_ceil(VECTOR_LEN);
/// The bytes of the last vector that are inside the cell.
const TAIL: __mmask64 = (1 << (CELL_LEN % VECTOR_LEN)) - 1;

/// A cell, with zeros after its end.
type Vectors = [__m512i; VECTORS];

#[derive(Zeroize)]
pub(super) struct Vaes<const ROUND_KEYS: usize, const DECRYPT: bool> {
    /// `KU^32` down to `KU^1`: the factor for each hashed block.
    powers: Vectors,
    keys: Keys<ROUND_KEYS, DECRYPT>,
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Kernel for Vaes<ROUND_KEYS, DECRYPT> {
    fn unkeyed() -> Self {
        // SAFETY: a vector is plain integers, for which zero is valid.
        Self { powers: unsafe { std::mem::zeroed() }, keys: Keys::unkeyed() }
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,vaes,vpclmulqdq")]
    unsafe fn load(&mut self, key: &[Block]) {
        self.set(&Keys::<ROUND_KEYS, DECRYPT>::read(key));
        clear_registers();
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,vaes,vpclmulqdq")]
    unsafe fn apply(&self, tweak: Tweak<'_>, cell: &mut Cell) {
        let input = load(left(cell));
        let mut vectors = load_cell(cell);
        if DECRYPT {
            self.transform_right(input, &mut vectors);
        }
        let output = self.keys.transform_left(input, self.hash(tweak, &vectors));
        if !DECRYPT {
            self.transform_right(output, &mut vectors);
        }
        vectors[0] = _mm512_inserti32x4::<0>(vectors[0], output);
        store_cell(cell, &vectors);
        clear_registers();
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,vaes,vpclmulqdq")]
    unsafe fn update(&mut self, input: &Block, nonce: &mut Block) {
        self.set(&self.keys.successor(input, nonce));
        clear_registers();
    }
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Vaes<ROUND_KEYS, DECRYPT> {
    #[inline]
    #[target_feature(enable = "avx512f,vaes,vpclmulqdq")]
    fn set(&mut self, key: &KeyBlocks) {
        let h1 = Keys::<ROUND_KEYS, DECRYPT>::tweak_hash_key(key);
        let h2 = field::square(h1);
        let (h3, h4) = (field::multiply(h1, h2), field::square(h2));
        let (low, high) = (_mm256_set_m128i(h3, h4), _mm256_set_m128i(h1, h2));
        self.powers[VECTORS - 1] = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high);

        // The highest power so far, times all of them, doubles the table.
        let mut highest = h4;
        for known in [1, 2, 4] {
            let factor = _mm512_broadcast_i32x4(highest);
            for i in VECTORS - known..VECTORS {
                self.powers[i - known] = Product::of(self.powers[i], factor).reduce();
            }
            highest = field::square(highest);
        }
        self.keys.set(key);
    }

    /// POLYVAL over the tweak and the right part. The command byte comes between them, so the
    /// cell moves up by one byte, and the tweak takes the place of its left part.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,vpclmulqdq")]
    fn hash(&self, tweak: Tweak<'_>, cell: &Vectors) -> __m128i {
        let first = shift_in(cell[0], cell[0]);
        let first = _mm512_mask_set1_epi8(first, 1 << 16, tweak.command.cast_signed());
        let first = _mm512_mask_broadcast_i32x4(first, 0b1111, load(tweak.previous_tag));
        let mut sum = Product::of(first, self.powers[0]);
        for i in 1..VECTORS {
            sum = sum.add(Product::of(shift_in(cell[i - 1], cell[i]), self.powers[i]));
        }
        let four = sum.reduce();
        let two =
            _mm256_xor_si256(_mm512_castsi512_si256(four), _mm512_extracti64x4_epi64::<1>(four));
        _mm_xor_si128(_mm256_castsi256_si128(two), _mm256_extracti128_si256::<1>(two))
    }

    /// Spoils the left part, which the caller replaces. The bytes after the cell's end stay zero.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,vaes,vpclmulqdq")]
    fn transform_right(&self, left: __m128i, cell: &mut Vectors) {
        let start = _mm512_broadcast_i32x4(self.keys.stream_start(left));
        let mut stream = [start; VECTORS];
        for (i, vector) in stream.iter_mut().enumerate() {
            // The cell's block 1 takes the stream's block 0.
            let [a, b, c, d] = [-1, 0, 1, 2].map(|lane| (4 * i as i64 + lane) << 56);
            *vector = _mm512_xor_si512(*vector, _mm512_set_epi64(d, 0, c, 0, b, 0, a, 0));
        }
        for &key in &self.keys.stream[1..ROUND_KEYS - 1] {
            let key = _mm512_broadcast_i32x4(key);
            for vector in &mut stream {
                *vector = _mm512_aesenc_epi128(*vector, key);
            }
        }
        // The last round ends in an XOR, so the data rides on its key.
        let last = _mm512_broadcast_i32x4(self.keys.stream[ROUND_KEYS - 1]);
        for (vector, &data) in stream.iter_mut().zip(&*cell) {
            *vector = _mm512_aesenclast_epi128(*vector, _mm512_xor_si512(last, data));
        }
        stream[VECTORS - 1] = _mm512_maskz_mov_epi8(TAIL, stream[VECTORS - 1]);
        *cell = stream;
    }
}

/// Four unreduced products, as in [`field::reduce`].
#[derive(Clone, Copy)]
struct Product {
    low: __m512i,
    middle: __m512i,
    high: __m512i,
}

impl Product {
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn of(a: __m512i, b: __m512i) -> Self {
        Self {
            low: _mm512_clmulepi64_epi128::<0x00>(a, b),
            middle: _mm512_xor_si512(
                _mm512_clmulepi64_epi128::<0x01>(a, b),
                _mm512_clmulepi64_epi128::<0x10>(a, b),
            ),
            high: _mm512_clmulepi64_epi128::<0x11>(a, b),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn add(self, other: Self) -> Self {
        Self {
            low: _mm512_xor_si512(self.low, other.low),
            middle: _mm512_xor_si512(self.middle, other.middle),
            high: _mm512_xor_si512(self.high, other.high),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn reduce(self) -> __m512i {
        _mm512_xor_si512(self.high, fold(_mm512_xor_si512(self.middle, fold(self.low))))
    }
}

#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn fold(value: __m512i) -> __m512i {
    let multiple = _mm512_clmulepi64_epi128::<0x00>(value, _mm512_set1_epi64(MODULUS_MIDDLE));
    _mm512_xor_si512(_mm512_shuffle_epi32::<SWAP_HALVES>(value), multiple)
}

/// The last byte of `previous`, then the first 63 of `current`.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn shift_in(previous: __m512i, current: __m512i) -> __m512i {
    _mm512_alignr_epi8::<15>(current, _mm512_alignr_epi64::<6>(current, previous))
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn load_cell(cell: &Cell) -> Vectors {
    let (whole, tail) = cell.as_chunks::<VECTOR_LEN>();
    // SAFETY: the mask selects exactly the bytes of `tail`, and the others are not touched.
    let mut vectors = [unsafe { _mm512_maskz_loadu_epi8(TAIL, tail.as_ptr().cast()) }; VECTORS];
    for (vector, bytes) in vectors.iter_mut().zip(whole) {
        // SAFETY: `bytes` is 64 readable bytes, and the load needs no alignment.
        *vector = unsafe { _mm512_loadu_si512(bytes.as_ptr().cast()) };
    }
    vectors
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn store_cell(cell: &mut Cell, vectors: &Vectors) {
    let (whole, tail) = cell.as_chunks_mut::<VECTOR_LEN>();
    for (&vector, bytes) in vectors.iter().zip(whole) {
        // SAFETY: `bytes` is 64 writable bytes, and the store needs no alignment.
        unsafe { _mm512_storeu_si512(bytes.as_mut_ptr().cast(), vector) };
    }
    // SAFETY: the mask selects exactly the bytes of `tail`, and the others are not touched.
    unsafe { _mm512_mask_storeu_epi8(tail.as_mut_ptr().cast(), TAIL, vectors[VECTORS - 1]) };
}

/// Otherwise the next signal or context switch would save old keys to memory. Little other code
/// uses the upper sixteen registers, so keys could stay there for long.
#[inline]
#[target_feature(enable = "avx512f,avx512vl")]
fn clear_registers() {
    // SAFETY: it writes only registers that the clobber list names, with instructions that this
    // function's features include. Writing an xmm register in these forms zeroes the whole zmm.
    unsafe {
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            "vpxor xmm\\n, xmm\\n, xmm\\n",
            ".endr",
            ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "vpxord xmm\\n, xmm\\n, xmm\\n",
            ".endr",
            clobber_abi("sysv64"),
            options(nostack, preserves_flags),
        );
    }
}
