//! Turns a program into machine code, for the solver's 65,536 runs of it.
//!
//! The code is written to fresh pages, which become executable only as they stop being writable.
//! The seed chooses opcodes, registers and constants, but never an address or a jump's target.

#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use memmap2::{Mmap, MmapMut};

use super::Registers;
use super::program::Program;
use crate::CodePath;
#[cfg(target_arch = "aarch64")]
use aarch64::{Function, compile};
#[cfg(target_arch = "x86_64")]
use x86::{Function, compile};

/// A compiled program.
pub(super) struct Code {
    pages: Mmap,
    entry: usize,
}

impl Code {
    /// Gives `None` on the portable path, and if the system refuses executable memory.
    pub(super) fn new(path: CodePath, program: &Program) -> Option<Self> {
        let (bytes, entry) = compile(path, program)?;
        let mut pages = MmapMut::map_anon(bytes.len()).ok()?;
        pages.copy_from_slice(&bytes);
        let pages = pages.make_exec().ok()?;
        #[cfg(target_arch = "aarch64")]
        aarch64::synchronize_caches(&pages[entry..]);
        Some(Self { pages, entry })
    }

    pub(super) fn run(&self, batch: &mut [Registers]) {
        let entry = self.pages[self.entry..].as_ptr();
        // SAFETY: every back end puts a function of this type at `entry`, in pages that are
        // executable and outlive this call.
        let function = unsafe { std::mem::transmute::<*const u8, Function>(entry) };
        for registers in batch {
            // SAFETY: the function keeps its calling convention and writes only its argument and
            // its own stack. It uses AVX-512 only if a `CodePath` showed that this CPU has it.
            unsafe { function(registers) };
        }
    }
}
