//! Two blocks in each register, on VAES, VPCLMULQDQ and AVX2.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{BitAnd, BitXor};

use super::SWAP_HALVES;
use super::aes_ni::Xmm;
use crate::uiv::vector::{Cpu, Vector};

/// Only code that has checked the CPU for the instructions above, and those of [`Xmm`], may make one.
#[derive(Clone, Copy)]
pub(super) struct Ymm(__m256i);

impl BitXor for Ymm {
    type Output = Self;

    instructions! { fn bitxor(self, other) => _mm256_xor_si256(self.0, other.0); }
}

impl BitAnd for Ymm {
    type Output = Self;

    instructions! { fn bitand(self, other) => _mm256_and_si256(self.0, other.0); }
}

impl Vector for Ymm {
    type Single = Xmm;
    const LANES: usize = 2;

    #[inline(always)]
    fn enter<T>(_: Cpu<Self>, work: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,vaes,vpclmulqdq")]
        fn frame<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the token proves that the CPU has these features.
        unsafe { frame(work) }
    }

    #[inline(always)]
    fn wipe(_: Cpu<Self>) {
        // SAFETY: it writes registers that the clobber list names, and stack that it has reserved.
        // Without `nostack` the compiler keeps nothing below the stack pointer. The token proves
        // that the CPU has AVX.
        unsafe {
            asm!(
                "sub rsp, 384",
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "vpxor xmm\\n, xmm\\n, xmm\\n",
                ".endr",
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11",
                "vmovups [rsp + 32 * \\n], ymm0",
                ".endr",
                "add rsp, 384",
                "vzeroupper",
                clobber_abi("sysv64"),
            );
        }
    }

    #[inline(always)]
    fn pin(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx")]
        fn pin(mut value: __m256i) -> __m256i {
            // SAFETY: the template is a comment.
            unsafe {
                asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags));
            }
            value
        }
        // SAFETY: a value of this type proves that the CPU has AVX.
        Self(unsafe { pin(self.0) })
    }

    #[inline(always)]
    fn load(_: Cpu<Self>, bytes: &[u8]) -> Self {
        // SAFETY: the slice is 32 readable bytes, and the load needs no alignment.
        Self(unsafe { bytes[..Self::LEN].as_ptr().cast::<__m256i>().read_unaligned() })
    }

    #[inline(always)]
    fn store(self, bytes: &mut [u8]) {
        // SAFETY: the slice is 32 writable bytes, and the store needs no alignment.
        unsafe { bytes[..Self::LEN].as_mut_ptr().cast::<__m256i>().write_unaligned(self.0) }
    }

    #[inline(always)]
    fn from_lanes(_: Cpu<Self>, lane: impl Fn(usize) -> Xmm) -> Self {
        // SAFETY: the token proves that the CPU has the instruction.
        Self(unsafe { _mm256_setr_m128i(lane(0).0, lane(1).0) })
    }

    #[inline(always)]
    fn lane(self, index: usize) -> Xmm {
        // SAFETY: both types are 32 bytes of plain integers.
        Xmm(unsafe { std::mem::transmute::<__m256i, [__m128i; 2]>(self.0) }[index])
    }

    #[inline(always)]
    fn store_lanes(self, blocks: &mut [Xmm]) {
        // SAFETY: the slice is 32 writable bytes of plain integers, and the store needs no alignment.
        unsafe { blocks[..Self::LANES].as_mut_ptr().cast::<__m256i>().write_unaligned(self.0) }
    }

    #[inline(always)]
    fn sum_lanes(self) -> Self {
        // Without the pin the compiler would choose VPERMQ, which is slower on AMD's CPUs.
        // SAFETY: a value of this type proves that the CPU has the instruction.
        self ^ Self(unsafe { _mm256_permute2x128_si256::<0x21>(self.0, self.pin().0) })
    }

    instructions! {
        fn swap_halves(self) => _mm256_shuffle_epi32::<SWAP_HALVES>(self.0);
        fn multiply_low(self, other) => _mm256_clmulepi64_epi128::<0x00>(self.0, other.0);
        fn multiply_high(self, other) => _mm256_clmulepi64_epi128::<0x11>(self.0, other.0);
        fn aes_begin(self, key) => _mm256_xor_si256(self.0, key.0);
        fn aes_round(self, key) => _mm256_aesenc_epi128(self.0, key.0);
        fn aes_end(self, key, last_key) =>
            _mm256_aesenclast_epi128(self.aes_round(key).0, last_key.0);
    }
}
