//! The interpreter's instructions on NEON, which takes eight lanes in four vectors.
//!
//! NEON has no 64-bit multiplication, so those stay scalar. Left to itself, the compiler loads
//! their operands into vectors too and then moves each lane out. The SipHash rounds need no code
//! here: it turns those into NEON well.

#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::mem::transmute;

use super::interpreter::{self, signed_high, unsigned_high};
use super::program::{Instruction, Opcode, Program};
use super::{LANES, Lanes, REGISTERS, Registers};
use crate::CodePath;

type Vectors = [uint64x2_t; LANES / 2];

/// Runs `program` on every lane. It does nothing, and returns `false`, unless `path` is NEON's.
pub(super) fn run(path: CodePath, program: &Program, registers: &mut Registers) -> bool {
    if path.has_neon() {
        // SAFETY: such a path exists only once NEON has been detected.
        unsafe { run_on_neon(program, registers) };
    }
    path.has_neon()
}

#[target_feature(enable = "neon")]
fn run_on_neon(program: &Program, registers: &mut Registers) {
    interpreter::run_by(program, registers, |instructions, registers| {
        execute(instructions, registers)
    });
}

#[inline]
#[target_feature(enable = "neon")]
fn execute(instructions: &[Instruction], registers: &mut Registers) {
    for instruction in instructions {
        let operands = Operands {
            registers,
            destination: usize::from(instruction.destination) % REGISTERS,
            source: usize::from(instruction.source) % REGISTERS,
        };
        let bits = i64::from(instruction.constant);
        let constant = || vdupq_n_u64(instruction.extended_constant());
        // A shift by a negative number goes to the right.
        let shift = |vector, bits| vshlq_u64(vector, vdupq_n_s64(bits));
        match instruction.opcode {
            Opcode::Multiply => operands.scalar(u64::wrapping_mul),
            Opcode::UnsignedHigh => operands.scalar(unsigned_high),
            Opcode::SignedHigh => operands.scalar(signed_high),
            Opcode::Subtract => operands.vector(|d, s| vsubq_u64(d, s)),
            Opcode::AddShifted => operands.vector(|d, s| vaddq_u64(d, shift(s, bits))),
            Opcode::Xor => operands.vector(|d, s| veorq_u64(d, s)),
            Opcode::Rotate => {
                operands.vector(|d, _| vorrq_u64(shift(d, -bits), shift(d, 64 - bits)))
            }
            Opcode::AddConstant => operands.vector(|d, _| vaddq_u64(d, constant())),
            Opcode::XorConstant => operands.vector(|d, _| veorq_u64(d, constant())),
        }
    }
}

struct Operands<'a> {
    registers: &'a mut Registers,
    destination: usize,
    source: usize,
}

impl Operands<'_> {
    #[inline(always)]
    fn scalar(self, operation: impl Fn(u64, u64) -> u64) {
        let Self { registers: Registers(registers), destination, source } = self;
        for first in (0..LANES).step_by(2) {
            let result =
                |lane: usize| operation(registers[destination][lane], registers[source][lane]);
            let pair = [result(first), result(first + 1)];
            registers[destination][first..first + 2].copy_from_slice(&pair);
        }
    }

    #[inline(always)]
    fn vector(self, operation: impl Fn(uint64x2_t, uint64x2_t) -> uint64x2_t) {
        let Self { registers: Registers(registers), destination, source } = self;
        // SAFETY: eight integers and four vectors of two are the same plain bytes.
        let load = |lanes| unsafe { transmute::<Lanes, Vectors>(lanes) };
        let (d, s) = (load(registers[destination]), load(registers[source]));
        let result = std::array::from_fn(|i| operation(d[i], s[i]));
        // SAFETY: as above.
        registers[destination] = unsafe { transmute::<Vectors, Lanes>(result) };
    }
}
