//! UIV+ on x86-64 vector instructions. All of the crate's `unsafe` is in this module.
//!
//! The kernels differ in how they sweep a cell's 32 blocks: [`aes_ni`] one at a time, [`avx2`] two,
//! [`vaes`] four. They share the round keys in [`aes`]. No branch or address depends on a secret.

#![allow(unsafe_code)]

mod aes;
mod aes_ni;
mod avx2;
mod field;
mod vaes;

use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_setzero_si128, _mm_storeu_si128};

use zeroize::{Zeroize, zeroize_stack};

use super::{Block, Cell, Key, Operation, Right, Tweak, UNOPTIMISED_STACK_LEN, Uiv};
use crate::KeySize;

/// A set of instructions. Holding one proves that this CPU has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Instructions(Width);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Width {
    OneBlock,
    TwoBlocks,
    FourBlocks,
}

impl Instructions {
    /// Fastest first.
    pub(super) fn detect() -> impl Iterator<Item = Self> {
        let one = is_x86_feature_detected!("aes")
            && is_x86_feature_detected!("pclmulqdq")
            && is_x86_feature_detected!("sse4.1");
        let two = one
            && is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("vaes")
            && is_x86_feature_detected!("vpclmulqdq");
        let four = two
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi");
        [(four, Width::FourBlocks), (two, Width::TwoBlocks), (one, Width::OneBlock)]
            .into_iter()
            .filter_map(|(present, width)| present.then_some(Self(width)))
    }

    pub(super) fn name(self) -> &'static str {
        match self.0 {
            Width::OneBlock => "aes-ni",
            Width::TwoBlocks => "vaes-avx2",
            Width::FourBlocks => "vaes",
        }
    }

    pub(super) fn cipher(self, size: KeySize, operation: Operation, key: &[u8]) -> Box<dyn Uiv> {
        match (size, operation) {
            (KeySize::Aes128, Operation::Encrypt) => self.sized::<11, false>(key),
            (KeySize::Aes128, Operation::Decrypt) => self.sized::<11, true>(key),
            (KeySize::Aes256, Operation::Encrypt) => self.sized::<15, false>(key),
            (KeySize::Aes256, Operation::Decrypt) => self.sized::<15, true>(key),
        }
    }

    fn sized<const ROUND_KEYS: usize, const DECRYPT: bool>(self, key: &[u8]) -> Box<dyn Uiv> {
        // SAFETY: `detect` made `self` only after finding every feature of the matching kernel.
        unsafe {
            match self.0 {
                Width::OneBlock => Checked::<aes_ni::AesNi<ROUND_KEYS, DECRYPT>>::boxed(key),
                Width::TwoBlocks => Checked::<avx2::Avx2<ROUND_KEYS, DECRYPT>>::boxed(key),
                Width::FourBlocks => Checked::<vaes::Vaes<ROUND_KEYS, DECRYPT>>::boxed(key),
            }
        }
    }
}

/// The cipher on one set of instructions.
///
/// Each `unsafe` method requires that the CPU has them. Those that touch keys are never inlined,
/// so that what they spill lies below the caller's frame.
///
/// # Safety
/// All zeros must be a valid value of the type.
unsafe trait Kernel: Zeroize + Send + Sync + 'static {
    unsafe fn load(&mut self, key: &[Block]);
    unsafe fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right);
    unsafe fn update(&mut self, nonce: &mut Block);
    fn export(&self, key: &mut Key);

    /// Whether [`pipeline`](Self::pipeline) may be called now.
    fn can_pipeline(&self) -> bool {
        false
    }

    unsafe fn pipeline(
        &mut self,
        _: &mut Block,
        _: Option<&Block>,
        _: &mut [(u8, &mut Cell)],
    ) -> usize {
        0
    }

    /// Clears the vector registers, which the next signal would save to memory, and the stack
    /// below the caller's frame.
    unsafe fn wipe();
}

/// A kernel that this CPU can run.
struct Checked<K: Kernel>(K);

impl<K: Kernel> Checked<K> {
    /// # Safety
    /// The CPU must have `K`'s instructions.
    unsafe fn boxed(key: &[u8]) -> Box<dyn Uiv> {
        // SAFETY: `Kernel` promises that all zeros are valid.
        let mut cipher = Box::new(Self(unsafe { std::mem::zeroed::<K>() }));
        // SAFETY: our caller has checked the CPU.
        unsafe { cipher.0.load(key.as_chunks().0) };
        cipher.wipe_traces();
        cipher
    }
}

impl<K: Kernel> Uiv for Checked<K> {
    fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        // SAFETY: `boxed` is the only constructor, and its caller checked the CPU.
        unsafe { self.0.apply(tweak, left, right) };
    }

    fn pipeline(
        &mut self,
        previous_tag: &mut Block,
        stop_at: Option<&Block>,
        cells: &mut [(u8, &mut Cell)],
    ) -> usize {
        if !self.0.can_pipeline() {
            return 0;
        }
        // SAFETY: `boxed` is the only constructor, and its caller checked the CPU.
        let done = unsafe { self.0.pipeline(previous_tag, stop_at, cells) };
        self.wipe_traces();
        done
    }

    fn update(&mut self, nonce: &mut Block) {
        // SAFETY: `boxed` is the only constructor, and its caller checked the CPU.
        unsafe { self.0.update(nonce) };
    }

    fn export(&self, key: &mut Key) -> bool {
        self.0.export(key);
        self.wipe_traces();
        true
    }

    fn wipe_traces(&self) {
        // SAFETY: `boxed` is the only constructor, and its caller checked the CPU.
        unsafe { K::wipe() };
        if cfg!(debug_assertions) {
            zeroize_stack::<UNOPTIMISED_STACK_LEN>();
        }
    }
}

impl<K: Kernel> Drop for Checked<K> {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

#[inline(always)]
fn zero() -> __m128i {
    // SAFETY: every x86-64 CPU has SSE2.
    unsafe { _mm_setzero_si128() }
}

#[inline(always)]
fn load(block: &Block) -> __m128i {
    // SAFETY: a block is 16 readable bytes, and the load needs no alignment.
    unsafe { _mm_loadu_si128(block.as_ptr().cast()) }
}

#[inline(always)]
fn store(block: &mut Block, value: __m128i) {
    // SAFETY: a block is 16 writable bytes, and the store needs no alignment.
    unsafe { _mm_storeu_si128(block.as_mut_ptr().cast(), value) }
}
