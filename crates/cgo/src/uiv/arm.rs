//! UIV+ on the AES and PMULL instructions of ARMv8, with one block in each register.

#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::ops::{BitAnd, BitXor};

use zeroize::Zeroize;

use super::vector::{Cpu, Single, Vector, kernel};
use super::{BLOCK_LEN, Operation, Uiv};
use crate::KeySize;

/// Holding one proves that this CPU has the instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Instructions(());

impl Instructions {
    pub(super) fn detect() -> impl Iterator<Item = Self> {
        let present = is_aarch64_feature_detected!("aes") && is_aarch64_feature_detected!("pmull");
        present.then_some(Self(())).into_iter()
    }

    pub(super) fn name(self) -> &'static str {
        "armv8-aes"
    }

    pub(super) fn cipher(self, size: KeySize, operation: Operation, key: &[u8]) -> Box<dyn Uiv> {
        // SAFETY: `detect` made `self` only after finding the instructions.
        kernel::new(unsafe { Cpu::<Neon>::assume() }, size, operation, key)
    }
}

/// Only code that has checked the CPU may make one.
#[derive(Clone, Copy, Zeroize)]
struct Neon(uint8x16_t);

impl Neon {
    #[inline(always)]
    fn halves(self) -> uint64x2_t {
        // SAFETY: a value of this type proves that the CPU has NEON.
        unsafe { vreinterpretq_u64_u8(self.0) }
    }
}

impl BitXor for Neon {
    type Output = Self;

    instructions! { fn bitxor(self, other) => veorq_u8(self.0, other.0); }
}

impl BitAnd for Neon {
    type Output = Self;

    instructions! { fn bitand(self, other) => vandq_u8(self.0, other.0); }
}

impl Vector for Neon {
    type Single = Self;
    const LANES: usize = 1;
    const MANY_REGISTERS: bool = true;
    const RUN: usize = 4;

    #[inline(always)]
    fn enter<T>(_: Cpu<Self>, work: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "aes")]
        fn frame<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the token proves that the CPU has this feature, which includes PMULL.
        unsafe { frame(work) }
    }

    /// Registers 8 to 15 need nothing: a function that uses them restores its caller's low halves,
    /// which clears the high ones.
    #[inline(always)]
    fn wipe(_: Cpu<Self>) {
        // SAFETY: it writes registers that the clobber list names, and stack that it has reserved.
        // Without `nostack` the compiler keeps nothing below the stack pointer.
        unsafe {
            asm!(
                ".irp n, 0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                "movi v\\n\\().2d, #0",
                ".endr",
                "sub sp, sp, #640",
                ".rept 10",
                "st1 {{v0.16b-v3.16b}}, [sp], #64",
                ".endr",
                out("v0") _, out("v1") _, out("v2") _, out("v3") _, out("v4") _, out("v5") _,
                out("v6") _, out("v7") _, out("v16") _, out("v17") _, out("v18") _, out("v19") _,
                out("v20") _, out("v21") _, out("v22") _, out("v23") _, out("v24") _, out("v25") _,
                out("v26") _, out("v27") _, out("v28") _, out("v29") _, out("v30") _, out("v31") _,
            );
        }
    }

    #[inline(always)]
    fn pin(mut self) -> Self {
        // SAFETY: the template is a comment.
        unsafe { asm!("/* {:v} */", inout(vreg) self.0, options(nomem, nostack, preserves_flags)) };
        self
    }

    #[inline(always)]
    fn load(_: Cpu<Self>, bytes: &[u8]) -> Self {
        // SAFETY: the slice is 16 readable bytes, and the load needs no alignment.
        Self(unsafe { vld1q_u8(bytes[..BLOCK_LEN].as_ptr()) })
    }

    #[inline(always)]
    fn store(self, bytes: &mut [u8]) {
        // SAFETY: the slice is 16 writable bytes, and the store needs no alignment.
        unsafe { vst1q_u8(bytes[..BLOCK_LEN].as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    fn load_run(cpu: Cpu<Self>, bytes: &[u8], run: &mut [Self]) {
        let from = bytes[..run.len() * BLOCK_LEN].as_ptr();
        // SAFETY: there are 16 readable bytes for each register, and no load needs alignment.
        unsafe {
            match run {
                [a] => *a = Self::load(cpu, bytes),
                [a, b] => uint8x16x2_t(a.0, b.0) = vld1q_u8_x2(from),
                [a, b, c] => uint8x16x3_t(a.0, b.0, c.0) = vld1q_u8_x3(from),
                [a, b, c, d] => uint8x16x4_t(a.0, b.0, c.0, d.0) = vld1q_u8_x4(from),
                _ => unreachable!("a run has one to four vectors"),
            }
        }
    }

    #[inline(always)]
    fn store_run(run: &[Self], bytes: &mut [u8]) {
        let to = bytes[..run.len() * BLOCK_LEN].as_mut_ptr();
        // SAFETY: there are 16 writable bytes for each register, and no store needs alignment.
        unsafe {
            match run {
                [a] => vst1q_u8(to, a.0),
                [a, b] => vst1q_u8_x2(to, uint8x16x2_t(a.0, b.0)),
                [a, b, c] => vst1q_u8_x3(to, uint8x16x3_t(a.0, b.0, c.0)),
                [a, b, c, d] => vst1q_u8_x4(to, uint8x16x4_t(a.0, b.0, c.0, d.0)),
                _ => unreachable!("a run has one to four vectors"),
            }
        }
    }

    #[inline(always)]
    fn load_halves(_: Cpu<Self>, bytes: &[u8]) -> [Self; 2] {
        // SAFETY: the slice is 32 readable bytes, and the load needs no alignment.
        unsafe {
            let uint64x2x2_t(lows, highs) = vld2q_u64(bytes[..2 * BLOCK_LEN].as_ptr().cast());
            [Self(vreinterpretq_u8_u64(lows)), Self(vreinterpretq_u8_u64(highs))]
        }
    }

    one_lane!();

    // AESE adds its key first, where x86 adds it last.
    instructions! {
        fn swap_halves(self) => vextq_u8::<8>(self.0, self.0);
        fn multiply_low(self, other) => pmull(self.0, other.0);
        fn multiply_high(self, other) => pmull2(self.0, other.0);
        fn aes_begin(self, key) => self.aes_round(key).0;
        fn aes_round(self, key) => aesmc(aese(self.0, key.0));
        fn aes_end(self, key, last_key) => veorq_u8(aese(self.0, key.0), last_key.0);
    }
}

impl Single for Neon {
    instructions! {
        fn inverse_begin(self, key) => aesimc(aesd(self.0, key.0));
        fn inverse_round(self, key) => aesimc(aesd(self.0, aesimc(key.0)));
        fn inverse_end(self, key, last_key) =>
            veorq_u8(aesd(self.0, aesimc(key.0)), last_key.0);
        fn substitute(self, addend) => veorq_u8(aese(vdupq_n_u8(0), self.0), addend.0);
        fn shuffle(self, indices) => vqtbl1q_u8(self.0, indices.0);
        fn low_halves(self, other) =>
            vreinterpretq_u8_u64(vzip1q_u64(self.halves(), other.halves()));
        fn high_halves(self, other) =>
            vreinterpretq_u8_u64(vzip2q_u64(self.halves(), other.halves()));
        fn odd_words(self) => vreinterpretq_u8_u64(vshrq_n_u64::<32>(self.halves()));
    }

    #[inline(always)]
    fn window<const OFFSET: i32>(self, next: Self) -> Self {
        // SAFETY: a value of this type proves that the CPU has the instruction.
        Self(unsafe { vextq_u8::<OFFSET>(self.0, next.0) })
    }

    #[inline(always)]
    fn is_zero(self) -> bool {
        // SAFETY: a value of this type proves that the CPU has the instruction.
        unsafe { vmaxvq_u32(vreinterpretq_u32_u8(self.0)) == 0 }
    }
}

/// The intrinsics for these instructions insist on being inlined at once, which the compiler allows
/// only into a function that declares their feature. These wrappers are inlined later.
macro_rules! wrappers {
    ($(fn $name:ident($($register:ident),*) => $intrinsics:expr;)*) => {$(
        #[inline]
        #[target_feature(enable = "aes")]
        fn $name($($register: uint8x16_t),*) -> uint8x16_t {
            $intrinsics
        }
    )*};
}

wrappers! {
    fn aese(state, key) => vaeseq_u8(state, key);
    fn aesd(state, key) => vaesdq_u8(state, key);
    fn aesmc(state) => vaesmcq_u8(state);
    fn aesimc(state) => vaesimcq_u8(state);
}

/// Given the intrinsics, the compiler would load each half of a factor by itself.
macro_rules! multiplications {
    ($(fn $name:ident => $template:literal;)*) => {$(
        #[inline]
        #[target_feature(enable = "aes")]
        fn $name(a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
            let product;
            // SAFETY: this function has the instruction's feature, and it touches only registers.
            unsafe {
                asm!(
                    $template, lateout(vreg) product, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            product
        }
    )*};
}

multiplications! {
    fn pmull => "pmull {:v}.1q, {:v}.1d, {:v}.1d";
    fn pmull2 => "pmull2 {:v}.1q, {:v}.2d, {:v}.2d";
}
