//! Runs a program on eight inputs at once, so that each instruction is decoded only once.

use super::program::{Instruction, Opcode, Program};
use super::{LANES, Lanes, REGISTERS, Registers};

#[inline(always)]
#[allow(clippy::redundant_closure, reason = "only a closure is sure to be inlined")]
pub(super) fn run(program: &Program, registers: &mut Registers) {
    run_by(
        program,
        registers,
        #[inline(always)]
        |instructions, registers| execute(instructions, registers),
    );
}

/// Takes the branches, and leaves the instructions between them to `execute`.
#[inline(always)]
pub(super) fn run_by(
    program: &Program,
    registers: &mut Registers,
    execute: impl Fn(&[Instruction], &mut Registers),
) {
    // All ones in a lane that has had its one branch, which then fails every test.
    let mut branched = Lanes::default();
    for segment in program {
        let (up_to_test, after_test) = segment.split_body();
        execute(segment.head(), registers);
        execute(up_to_test, registers);
        let tested = registers.0[usize::from(segment.tested_register())];
        execute(after_test, registers);

        let mask = u64::from(segment.branch_mask);
        let mut taken = tested;
        update(&mut taken, &branched, |tested, branched| {
            u64::from((tested | branched) & mask == 0).wrapping_neg()
        });
        if taken != [0; LANES] {
            let mut repeated = *registers;
            execute(segment.body(), &mut repeated);
            for (register, repeated) in registers.0.iter_mut().zip(&repeated.0) {
                for lane in 0..LANES {
                    register[lane] ^= (register[lane] ^ repeated[lane]) & taken[lane];
                }
            }
            update(&mut branched, &taken, |branched, taken| branched | taken);
        }
        execute(segment.tail(), registers);
    }
}

#[inline(always)]
fn execute(instructions: &[Instruction], registers: &mut Registers) {
    for instruction in instructions {
        let source = &{ registers.0[usize::from(instruction.source) % REGISTERS] };
        let lanes = &mut registers.0[usize::from(instruction.destination) % REGISTERS];
        let bits = instruction.constant;
        let constant = instruction.extended_constant();
        match instruction.opcode {
            Opcode::Multiply => update(lanes, source, u64::wrapping_mul),
            Opcode::UnsignedHigh => update(lanes, source, unsigned_high),
            Opcode::SignedHigh => update(lanes, source, signed_high),
            Opcode::Subtract => update(lanes, source, u64::wrapping_sub),
            Opcode::AddShifted => update(lanes, source, |d, s| d.wrapping_add(s << (bits % 4))),
            Opcode::Xor => update(lanes, source, |d, s| d ^ s),
            Opcode::Rotate => update(lanes, source, |d, _| d.rotate_right(bits)),
            Opcode::AddConstant => update(lanes, source, |d, _| d.wrapping_add(constant)),
            Opcode::XorConstant => update(lanes, source, |d, _| d ^ constant),
        }
    }
}

#[inline(always)]
fn update(lanes: &mut Lanes, source: &Lanes, operation: impl Fn(u64, u64) -> u64) {
    for lane in 0..LANES {
        lanes[lane] = operation(lanes[lane], source[lane]);
    }
}

#[inline(always)]
pub(super) fn unsigned_high(a: u64, b: u64) -> u64 {
    ((u128::from(a) * u128::from(b)) >> 64) as u64
}

#[inline(always)]
pub(super) fn signed_high(a: u64, b: u64) -> u64 {
    ((i128::from(a as i64) * i128::from(b as i64)) >> 64) as u64
}
