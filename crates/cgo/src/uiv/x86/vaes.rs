//! The kernel for VAES and VPCLMULQDQ with AVX-512. A whole cell fits in eight registers, and so
//! never goes through the stack.

mod polyval;
mod schedule;

use std::arch::asm;
use std::arch::x86_64::*;

use zeroize::Zeroize;

use super::aes::{KeyBlocks, Schedules};
use super::{Kernel, load, store, zero};
use crate::uiv::{Block, COUNTER_MASK, RIGHT_LEN, Right, Tweak};
use polyval::{Factor, Powers};

const TWEAK_LEN: usize = 17;
const VECTOR_LEN: usize = 64;
const VECTORS: usize = RIGHT_LEN.div_ceil(VECTOR_LEN);
/// The bytes of the last vector that are inside the right part.
const TAIL: __mmask64 = (1 << (RIGHT_LEN % VECTOR_LEN)) - 1;

/// A right part, with zeros after its end.
type Vectors = [__m512i; VECTORS];

#[derive(Zeroize)]
pub(super) struct Vaes<const ROUND_KEYS: usize, const DECRYPT: bool> {
    /// From `KU`.
    tweak_hash_key: Powers,
    /// From `KP`.
    counter_hash_key: Factor,
    schedules: Schedules<ROUND_KEYS>,
    /// The rest of the last cell's stream. It costs little beside the cell's own blocks, and
    /// would otherwise head the long chain of an update.
    successor: KeyBlocks,
}

// SAFETY: every field is plain integers.
unsafe impl<const ROUND_KEYS: usize, const DECRYPT: bool> Kernel for Vaes<ROUND_KEYS, DECRYPT> {
    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    unsafe fn load(&mut self, key: &[Block]) {
        for (slot, block) in self.successor.iter_mut().zip(key) {
            *slot = load(block);
        }
        // SAFETY: `update` asks no more of the CPU than this function does.
        unsafe { self.update(&mut Block::default()) };
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    unsafe fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        self.tweak_hash_key.prepare();
        let input = load(left);
        let mut vectors = load_right(right);
        if DECRYPT {
            self.transform_right(_mm512_broadcast_i32x4(input), &mut vectors);
        }
        let mut hashed = prepend(tweak, &vectors);
        if !DECRYPT {
            // Loading again is quicker than shifting, while memory still holds what is hashed.
            let (shifted, _) = right[VECTOR_LEN - TWEAK_LEN..].as_chunks();
            for (vector, bytes) in hashed[1..].iter_mut().zip(shifted) {
                *vector = load_vector(bytes);
            }
        }
        // SAFETY: this function's features include those that `hash` needs.
        let mask = unsafe { self.tweak_hash_key.hash(&hashed) };
        if DECRYPT {
            store(left, self.schedules.decrypt_left(input, lanes(mask)[0]));
        } else {
            let output = self.encrypt_left(_mm512_broadcast_i32x4(input), mask);
            store(left, lanes(output)[0]);
            self.transform_right(output, &mut vectors);
        }
        store_right(right, &vectors);
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    unsafe fn update(&mut self, nonce: &mut Block) {
        let key = &self.successor;
        store(nonce, key[Schedules::<ROUND_KEYS>::NONCE]);
        self.tweak_hash_key.set(_mm512_broadcast_i32x4(key[Schedules::<ROUND_KEYS>::KU]));
        self.counter_hash_key.set(_mm512_broadcast_i32x4(key[Schedules::<ROUND_KEYS>::KP]));
        if Schedules::<ROUND_KEYS>::AES_KEY_BLOCKS == 1 {
            let (kb, ks) = (key[Schedules::<ROUND_KEYS>::KB], key[Schedules::<ROUND_KEYS>::KS]);
            schedule::expand_128(&mut self.schedules, kb, ks);
        } else {
            self.schedules.expand(key);
        }
        self.successor = [zero(); _];
    }

    #[inline(always)]
    unsafe fn wipe() {
        // SAFETY: it writes registers that the clobber list names, and stack that it has reserved.
        // Without `nostack` the compiler keeps nothing below the stack pointer. These forms zero
        // a whole zmm register, and our caller has checked that the CPU has them.
        unsafe {
            asm!(
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "vpxor xmm\\n, xmm\\n, xmm\\n",
                ".endr",
                ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                "vpxord xmm\\n, xmm\\n, xmm\\n",
                ".endr",
                // One store reaches the alignment that makes the others cheap.
                "mov rax, rsp",
                "sub rsp, 64",
                "vmovdqu64 [rsp], zmm16",
                "and rsp, -64",
                "vmovdqa64 [rsp], zmm16",
                "sub rsp, 256",
                ".irp n, 0,1,2,3",
                "vmovdqa64 [rsp + 64 * \\n], zmm16",
                ".endr",
                "mov rsp, rax",
                clobber_abi("sysv64"),
            );
        }
    }
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Vaes<ROUND_KEYS, DECRYPT> {
    /// [`Schedules::encrypt_left`] in all four lanes, so that the result can start the stream.
    #[inline]
    #[target_feature(enable = "avx512f,vaes")]
    fn encrypt_left(&self, left: __m512i, mask: __m512i) -> __m512i {
        let key = |round| _mm512_broadcast_i32x4(self.schedules.left(round));
        let mut state = _mm512_xor_si512(_mm512_xor_si512(left, key(0)), mask);
        for round in 1..ROUND_KEYS - 1 {
            state = _mm512_aesenc_epi128(state, key(round));
        }
        _mm512_aesenclast_epi128(state, _mm512_xor_si512(key(ROUND_KEYS - 1), mask))
    }

    /// The bytes after the end stay zero, as the hash needs them.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,vaes,vpclmulqdq")]
    fn transform_right(&mut self, left: __m512i, right: &mut Vectors) {
        let key = |round: usize| _mm512_broadcast_i32x4(self.schedules.stream(round));
        let counter_bits = last_bytes([i64::from(!COUNTER_MASK); 4]);
        let start = _mm512_andnot_si512(counter_bits, self.counter_hash_key.times(left));

        // The tenth vector reaches the end of an AES-256 successor. For AES-128 it is dead code.
        let mut stream = [_mm512_xor_si512(start, key(0)); VECTORS + 2];
        for (vector, first) in stream.iter_mut().zip((0..).step_by(4)) {
            let counters = last_bytes([first, first + 1, first + 2, first + 3]);
            *vector = _mm512_xor_si512(*vector, counters);
        }
        for round in 1..ROUND_KEYS - 1 {
            for vector in &mut stream {
                *vector = _mm512_aesenc_epi128(*vector, key(round));
            }
        }
        // The last round ends in an XOR, so the data rides on its key.
        for (i, vector) in stream.iter_mut().enumerate() {
            let data = right.get(i).copied().unwrap_or(_mm512_setzero_si512());
            *vector =
                _mm512_aesenclast_epi128(*vector, _mm512_xor_si512(key(ROUND_KEYS - 1), data));
        }

        // The last lane of the right part is past its end, and so holds bare stream: block 31.
        let [.., tail, next, after] = stream;
        self.successor[0] = _mm512_extracti32x4_epi32::<3>(tail);
        self.successor[1..5].copy_from_slice(&lanes(next));
        if Schedules::<ROUND_KEYS>::NONCE >= 5 {
            self.successor[5..].copy_from_slice(&lanes(after)[..2]);
        }
        right.copy_from_slice(&stream[..VECTORS]);
        right[VECTORS - 1] = _mm512_maskz_mov_epi8(TAIL, tail);
    }
}

/// Four blocks that are zero but for their last bytes.
#[inline]
#[target_feature(enable = "avx512f")]
fn last_bytes([a, b, c, d]: [i64; 4]) -> __m512i {
    _mm512_setr_epi64(0, a << 56, 0, b << 56, 0, c << 56, 0, d << 56)
}

#[inline(always)]
fn lanes(vector: __m512i) -> [__m128i; 4] {
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { std::mem::transmute(vector) }
}

/// What the tweak hash reads: the tweak, then the right part.
#[inline]
#[target_feature(enable = "avx512f,avx512vbmi")]
fn prepend(tweak: Tweak<'_>, right: &Vectors) -> Vectors {
    let first = shift_in(_mm512_set1_epi8(tweak.command.cast_signed()), right[0]);
    let mut hashed = [_mm512_inserti32x4::<0>(first, load(tweak.previous_tag)); VECTORS];
    for i in 1..VECTORS {
        hashed[i] = shift_in(right[i - 1], right[i]);
    }
    hashed
}

/// The last 17 bytes of `previous`, then the first 47 of `current`: the tweak comes first in the
/// hash, and moves the right part up by its length.
#[inline]
#[target_feature(enable = "avx512f,avx512vbmi")]
fn shift_in(previous: __m512i, current: __m512i) -> __m512i {
    let [a, b, c, d, e, f, g, h] = [0, 1, 2, 3, 4, 5, 6, 7].map(|word| {
        0x0706_0504_0302_0100 + 0x0101_0101_0101_0101 * (8 * word + (VECTOR_LEN - TWEAK_LEN) as i64)
    });
    _mm512_permutex2var_epi8(previous, _mm512_setr_epi64(a, b, c, d, e, f, g, h), current)
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn load_right(right: &Right) -> Vectors {
    let (whole, tail) = right.as_chunks::<VECTOR_LEN>();
    // SAFETY: the mask selects exactly the bytes of `tail`, and the others are not touched.
    let mut vectors = [unsafe { _mm512_maskz_loadu_epi8(TAIL, tail.as_ptr().cast()) }; VECTORS];
    for (vector, bytes) in vectors.iter_mut().zip(whole) {
        *vector = load_vector(bytes);
    }
    vectors
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load_vector(bytes: &[u8; VECTOR_LEN]) -> __m512i {
    // SAFETY: `bytes` is 64 readable bytes, and the load needs no alignment.
    unsafe { _mm512_loadu_si512(bytes.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn store_right(right: &mut Right, vectors: &Vectors) {
    let (whole, tail) = right.as_chunks_mut::<VECTOR_LEN>();
    for (&vector, bytes) in vectors.iter().zip(whole) {
        // SAFETY: `bytes` is 64 writable bytes, and the store needs no alignment.
        unsafe { _mm512_storeu_si512(bytes.as_mut_ptr().cast(), vector) };
    }
    // SAFETY: the mask selects exactly the bytes of `tail`, and the others are not touched.
    unsafe { _mm512_mask_storeu_epi8(tail.as_mut_ptr().cast(), TAIL, vectors[VECTORS - 1]) };
}
