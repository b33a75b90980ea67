//! Ways to keep the compiler from rearranging the kernel. None emits an instruction.

use std::arch::asm;
use std::arch::x86_64::{__m128i, __m512i};

/// Hides where `vector` came from, so that the code on either side is not merged.
#[inline]
#[target_feature(enable = "avx512f")]
pub(super) fn opaque(mut vector: __m512i) -> __m512i {
    // SAFETY: the template is a comment.
    unsafe {
        asm!("/* {} */", inout(zmm_reg) vector, options(pure, nomem, nostack, preserves_flags));
    }
    vector
}

/// Like [`opaque`], and keeps its place among other pins: what computes `vector` stays above, and
/// what uses the result stays below.
///
/// The CPU looks only about 40 waiting instructions ahead for each kind of unit. So two chains of
/// work overlap only if the code alternates between them, and the compiler would sort them apart.
#[inline]
#[target_feature(enable = "avx512f")]
pub(super) fn pin(mut vector: __m512i) -> __m512i {
    // SAFETY: the template is a comment.
    unsafe { asm!("/* {} */", inout(zmm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

/// [`pin`] for one block.
#[inline]
#[target_feature(enable = "avx512f")]
pub(super) fn pin_block(mut block: __m128i) -> __m128i {
    // SAFETY: the template is a comment.
    unsafe { asm!("/* {} */", inout(xmm_reg) block, options(nomem, nostack, preserves_flags)) };
    block
}

/// [`pin`] for everything that has been written to memory.
#[inline(always)]
pub(super) fn pin_stores() {
    // SAFETY: the template is empty.
    unsafe { asm!("", options(nostack, preserves_flags)) };
}
