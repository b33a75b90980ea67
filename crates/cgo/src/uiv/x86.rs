//! UIV+ on x86-64 vector instructions.
//!
//! [`aes_ni`] has one block in a register and [`avx2`] two, and both run the shared kernel. With
//! four, a whole cell fits in registers, so [`vaes`] has a kernel of its own.

#![allow(unsafe_code)]

mod aes_ni;
mod avx2;
mod vaes;

use super::vector::{Cpu, kernel};
use super::{Operation, Uiv};
use crate::KeySize;

/// Exchanges the 64-bit halves of a block, as an operand of the 32-bit shuffles.
const SWAP_HALVES: i32 = 0b01_00_11_10;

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
        // SAFETY: `detect` made `self` only after finding every feature of the matching kernel.
        unsafe {
            match self.0 {
                Width::OneBlock => kernel::new(Cpu::<aes_ni::Xmm>::assume(), size, operation, key),
                Width::TwoBlocks => kernel::new(Cpu::<avx2::Ymm>::assume(), size, operation, key),
                Width::FourBlocks => vaes::new(size, operation, key),
            }
        }
    }
}
