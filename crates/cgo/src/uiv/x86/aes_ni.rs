//! One block in each register, on AES-NI, PCLMULQDQ and SSE4.1.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{BitAnd, BitXor};

use zeroize::Zeroize;

use super::SWAP_HALVES;
use crate::uiv::BLOCK_LEN;
use crate::uiv::vector::{Cpu, Single, Vector};

/// Only code that has checked the CPU for the instructions above may make one.
#[derive(Clone, Copy, Zeroize)]
#[repr(transparent)]
pub(super) struct Xmm(pub(super) __m128i);

impl BitXor for Xmm {
    type Output = Self;

    instructions! { fn bitxor(self, other) => _mm_xor_si128(self.0, other.0); }
}

impl BitAnd for Xmm {
    type Output = Self;

    instructions! { fn bitand(self, other) => _mm_and_si128(self.0, other.0); }
}

impl Vector for Xmm {
    type Single = Self;
    const LANES: usize = 1;

    #[inline(always)]
    fn enter<T>(_: Cpu<Self>, work: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "aes,pclmulqdq,sse4.1")]
        fn frame<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the token proves that the CPU has these features.
        unsafe { frame(work) }
    }

    #[inline(always)]
    fn wipe(_: Cpu<Self>) {
        // SAFETY: it writes registers that the clobber list names, and stack that it has reserved.
        // Without `nostack` the compiler keeps nothing below the stack pointer.
        unsafe {
            asm!(
                "sub rsp, 384",
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "pxor xmm\\n, xmm\\n",
                ".endr",
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11",
                "movups [rsp + 32 * \\n], xmm0",
                "movups [rsp + 32 * \\n + 16], xmm0",
                ".endr",
                "add rsp, 384",
                clobber_abi("sysv64"),
            );
        }
    }

    #[inline(always)]
    fn pin(mut self) -> Self {
        // SAFETY: the template is a comment.
        unsafe {
            asm!("/* {} */", inout(xmm_reg) self.0, options(nomem, nostack, preserves_flags))
        };
        self
    }

    #[inline(always)]
    fn load(_: Cpu<Self>, bytes: &[u8]) -> Self {
        // SAFETY: the slice is 16 readable bytes, and the load needs no alignment.
        Self(unsafe { bytes[..BLOCK_LEN].as_ptr().cast::<__m128i>().read_unaligned() })
    }

    #[inline(always)]
    fn store(self, bytes: &mut [u8]) {
        // SAFETY: the slice is 16 writable bytes, and the store needs no alignment.
        unsafe { _mm_storeu_si128(bytes[..BLOCK_LEN].as_mut_ptr().cast(), self.0) }
    }

    one_lane!();

    instructions! {
        fn swap_halves(self) => _mm_shuffle_epi32::<SWAP_HALVES>(self.0);
        fn multiply_low(self, other) => _mm_clmulepi64_si128::<0x00>(self.0, other.0);
        fn multiply_high(self, other) => _mm_clmulepi64_si128::<0x11>(self.0, other.0);
        fn aes_begin(self, key) => _mm_xor_si128(self.0, key.0);
        fn aes_round(self, key) => _mm_aesenc_si128(self.0, key.0);
        fn aes_end(self, key, last_key) => _mm_aesenclast_si128(self.aes_round(key).0, last_key.0);
    }
}

impl Single for Xmm {
    instructions! {
        fn inverse_begin(self, key) => _mm_xor_si128(self.0, key.0);
        fn inverse_round(self, key) => _mm_aesdec_si128(self.0, _mm_aesimc_si128(key.0));
        fn inverse_end(self, key, last_key) =>
            _mm_aesdeclast_si128(self.inverse_round(key).0, last_key.0);
        fn substitute(self, addend) => _mm_aesenclast_si128(self.0, addend.0);
        fn shuffle(self, indices) => _mm_shuffle_epi8(self.0, indices.0);
        fn low_halves(self, other) => _mm_unpacklo_epi64(self.0, other.0);
        fn high_halves(self, other) => _mm_unpackhi_epi64(self.0, other.0);
        fn odd_words(self) => _mm_srli_epi64::<32>(self.0);
    }

    #[inline(always)]
    fn window<const OFFSET: i32>(self, next: Self) -> Self {
        // SAFETY: a value of this type proves that the CPU has the instruction.
        Self(unsafe { _mm_alignr_epi8::<OFFSET>(next.0, self.0) })
    }

    #[inline(always)]
    fn is_zero(self) -> bool {
        // SAFETY: a value of this type proves that the CPU has the instruction.
        unsafe { _mm_testz_si128(self.0, self.0) == 1 }
    }
}
