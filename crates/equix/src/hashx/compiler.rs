//! Turns a program into x86-64 code, for the solver's 65,536 runs of it.
//!
//! The code is written to fresh pages, which become executable only as they stop being writable.
//! The seed chooses opcodes, registers and constants, but never an address or a jump's target.

#![allow(unsafe_code)]

mod avx512;
mod scalar;
#[cfg(test)]
mod tests;

use memmap2::{Mmap, MmapMut};

use super::Registers;
use super::program::Program;
use crate::CodePath;
use crate::code_path::Instructions;

/// Runs the program on every lane.
type Function = unsafe extern "sysv64" fn(&mut Registers);

/// Marks a function as one that may be called through a pointer, where the CPU checks that.
const ENDBR64: [u8; 4] = [0xF3, 0x0F, 0x1E, 0xFA];
const RET: u8 = 0xC3;

/// A compiled program.
pub(super) struct Code {
    pages: Mmap,
    entry: usize,
}

impl Code {
    /// Gives `None` on the portable path, and if the system refuses executable memory.
    pub(super) fn new(path: CodePath, program: &Program) -> Option<Self> {
        let (bytes, entry) = match path.instructions() {
            Instructions::Avx512 => (avx512::compile(program), avx512::ENTRY),
            // AVX2 lacks a 64-bit multiplication, and a third of a program is those.
            Instructions::Avx2 | Instructions::Sse2 => (scalar::compile(program), 0),
            Instructions::Portable => return None,
        };
        let mut pages = MmapMut::map_anon(bytes.len()).ok()?;
        pages.copy_from_slice(&bytes);
        Some(Self { pages: pages.make_exec().ok()?, entry })
    }

    pub(super) fn run(&self, batch: &mut [Registers]) {
        let entry = self.pages[self.entry..].as_ptr();
        // SAFETY: both back ends put a function of this type at `entry`, in pages that are
        // executable and outlive this call.
        let function = unsafe { std::mem::transmute::<*const u8, Function>(entry) };
        for registers in batch {
            // SAFETY: the function keeps the System V convention and writes only its argument and
            // its own stack. It uses AVX-512 only if a `CodePath` showed that this CPU has it.
            unsafe { function(registers) };
        }
    }
}

/// Ends an instruction with the 32-bit distance from its end to `target`.
fn end_with_distance(code: &mut Vec<u8>, target: usize) {
    let distance = target as i32 - (code.len() + 4) as i32;
    code.extend(distance.to_le_bytes());
}

fn jump_if_not_zero(code: &mut Vec<u8>, target: usize) {
    code.extend([0x0F, 0x85]);
    end_with_distance(code, target);
}

/// The ModR/M byte for two registers, or for an opcode extension and a register.
fn direct(reg: u8, rm: u8) -> u8 {
    0xC0 | (reg & 7) << 3 | rm & 7
}

/// The ModR/M byte and displacement for `reg` and the memory of HashX's register of that number,
/// in the [`Registers`] at which `rdi` points.
fn in_memory(reg: u8) -> [u8; 5] {
    let [a, b, c, d] = (u32::from(reg) * size_of::<super::Lanes>() as u32).to_le_bytes();
    [0x87 | reg << 3, a, b, c, d]
}
