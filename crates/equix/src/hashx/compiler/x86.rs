//! Chooses between the two kinds of x86-64 code, and encodes what they share.

mod avx512;
mod scalar;

use crate::CodePath;
use crate::code_path::Instructions;
use crate::hashx::program::Program;
use crate::hashx::{Lanes, Registers};

/// Runs the program on every lane.
pub(super) type Function = unsafe extern "sysv64" fn(&mut Registers);

/// Marks a function as one that may be called through a pointer, where the CPU checks that.
const ENDBR64: [u8; 4] = [0xF3, 0x0F, 0x1E, 0xFA];
const RET: u8 = 0xC3;

/// The code, and where in it the [`Function`] starts.
pub(super) fn compile(path: CodePath, program: &Program) -> Option<(Vec<u8>, usize)> {
    match path.instructions() {
        Instructions::Avx512 => Some((avx512::compile(program), avx512::ENTRY)),
        // AVX2 lacks a 64-bit multiplication, and a third of a program is those.
        Instructions::Avx2 | Instructions::Sse2 => Some((scalar::compile(program), 0)),
        Instructions::Portable => None,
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
    let [a, b, c, d] = (u32::from(reg) * size_of::<Lanes>() as u32).to_le_bytes();
    [0x87 | reg << 3, a, b, c, d]
}
