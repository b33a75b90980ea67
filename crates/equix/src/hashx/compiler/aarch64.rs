//! AArch64 code, which takes the lanes one after another. NEON has no 64-bit multiplication, and a
//! third of a program is those. The encodings are in Arm's architecture manual (DDI 0487, C6.2).
//!
//! The program is compiled twice. A lane starts in the first copy, which has the branches. The one
//! that it takes leads into the second copy, which has none, so nothing need record that it was
//! taken. The constants precede the code and are loaded two at a time, where building each in a
//! register would take two instructions.

use std::arch::asm;

use crate::CodePath;
use crate::hashx::program::{Instruction, Opcode, Program, SEGMENTS, Segment};
use crate::hashx::{Lanes, REGISTERS, Registers};

/// Runs the program on every lane. It uses no stack, and only registers that its caller saves.
pub(super) type Function = unsafe extern "C" fn(&mut Registers);

/// Room for a segment's mask and a constant for each of its 18 simple instructions, in pairs.
const SEGMENT_CONSTANTS: usize = 20;
const SEGMENT_CONSTANTS_LEN: usize = SEGMENT_CONSTANTS * size_of::<u64>();
const ENTRY: usize = SEGMENTS * SEGMENT_CONSTANTS_LEN;

// Registers.
const LANE: u32 = 0;
const END_OF_LANES: u32 = 1;
const CONSTANTS: u32 = 2;
const LOADED_PAIR: [u32; 2] = [3, 4];
/// HashX's registers are `x8` to `x15`.
const FIRST_OF_HASHX: u32 = 8;
const ZERO: u32 = 31;

// Instructions, with 0 for every operand. All but `ANDS_32` work on 64 bits.
const ADD: u32 = 0x8B00_0000;
const ADD_IMMEDIATE: u32 = 0x9100_0000;
const ADR: u32 = 0x1000_0000;
const ANDS_32: u32 = 0x6A00_0000;
const B_ALWAYS: u32 = 0x5400_000E;
const B_EQ: u32 = 0x5400_0000;
const B_NE: u32 = 0x5400_0001;
const EOR: u32 = 0xCA00_0000;
const EXTR: u32 = 0x93C0_0000;
const LDP: u32 = 0xA940_0000;
const LDR: u32 = 0xF940_0000;
const MUL: u32 = 0x9B00_7C00;
const RET: u32 = 0xD65F_03C0;
const SMULH: u32 = 0x9B40_7C00;
const STR: u32 = 0xF900_0000;
const SUB: u32 = 0xCB00_0000;
const SUBS: u32 = 0xEB00_0000;
const UMULH: u32 = 0x9BC0_7C00;

/// The code, and where in it the [`Function`] starts.
pub(super) fn compile(path: CodePath, program: &Program) -> Option<(Vec<u8>, usize)> {
    if !path.has_neon() {
        return None;
    }
    let mut code = Assembler { bytes: Vec::with_capacity(8192), constants_used: 0, constants: 0 };
    code.bytes.resize(ENTRY, 0);
    code.emit(ADD_IMMEDIATE | operand(size_of::<Lanes>() as u32), END_OF_LANES, LANE, 0);

    let next_lane = code.here();
    code.transfer(LDR);
    let branches: [_; SEGMENTS] = std::array::from_fn(|number| {
        code.instructions(program[number].head());
        code.body(number, &program[number], true);
        let branch = code.here();
        code.push(B_EQ);
        code.instructions(program[number].tail());
        branch
    });
    let end_of_lane = code.here();
    code.transfer(STR);
    code.emit(ADD_IMMEDIATE | operand(size_of::<u64>() as u32), LANE, LANE, 0);
    code.emit(SUBS, ZERO, LANE, END_OF_LANES);
    code.push(B_NE | distance(code.here(), next_lane));
    code.push(RET);

    for (number, (segment, branch)) in program.iter().zip(branches).enumerate() {
        code.instructions(segment.head());
        let jump = B_EQ | distance(branch, code.here());
        code.bytes[branch..][..4].copy_from_slice(&jump.to_le_bytes());
        code.body(number, segment, false);
        code.instructions(segment.tail());
    }
    code.push(B_ALWAYS | distance(code.here(), end_of_lane));
    Some((code.bytes, ENTRY))
}

struct Assembler {
    bytes: Vec<u8>,
    /// How many constants the segment in hand has.
    constants: usize,
    constants_used: usize,
}

impl Assembler {
    fn here(&self) -> usize {
        self.bytes.len()
    }

    fn push(&mut self, instruction: u32) {
        self.bytes.extend(instruction.to_le_bytes());
    }

    fn emit(&mut self, instruction: u32, result: u32, left: u32, right: u32) {
        self.push(instruction | right << 16 | left << 5 | result);
    }

    /// Loads or stores the lane's registers.
    fn transfer(&mut self, instruction: u32) {
        for number in 0..REGISTERS as u8 {
            let words = u32::from(number) * (size_of::<Lanes>() / size_of::<u64>()) as u32;
            self.emit(instruction | operand(words), register(number), LANE, 0);
        }
    }

    /// Starts at the branch's target. If it `tests`, the zero flag then says whether to branch,
    /// since no other instruction of a program sets the flags.
    fn body(&mut self, number: usize, segment: &Segment, tests: bool) {
        let (up_to_test, after_test) = segment.split_body();
        let in_order_of_use = constants(up_to_test)
            .chain([segment.branch_mask.into()])
            .chain(constants(after_test))
            .chain(constants(segment.tail()));
        let start = number * SEGMENT_CONSTANTS_LEN;
        let (slots, _) = self.bytes[start..][..SEGMENT_CONSTANTS_LEN].as_chunks_mut();
        self.constants = 0;
        self.constants_used = 0;
        for constant in in_order_of_use {
            slots[self.constants] = constant.to_le_bytes();
            self.constants += 1;
        }
        self.push(ADR | distance(self.here(), start) | CONSTANTS);
        self.load_constants_if_spent();

        self.instructions(up_to_test);
        let mask = self.next_constant();
        if tests {
            self.emit(ANDS_32, ZERO, register(segment.tested_register()), mask);
        }
        self.load_constants_if_spent();
        self.instructions(after_test);
    }

    fn instructions(&mut self, instructions: &[Instruction]) {
        for instruction in instructions {
            let destination = register(instruction.destination);
            let source = register(instruction.source);
            let (operation, right) = match instruction.opcode {
                Opcode::Multiply => (MUL, source),
                Opcode::UnsignedHigh => (UMULH, source),
                Opcode::SignedHigh => (SMULH, source),
                Opcode::Subtract => (SUB, source),
                Opcode::AddShifted => (ADD | operand(instruction.constant % 4), source),
                Opcode::Xor => (EOR, source),
                Opcode::Rotate => (EXTR | operand(instruction.constant % 64), destination),
                Opcode::AddConstant => (ADD, self.next_constant()),
                Opcode::XorConstant => (EOR, self.next_constant()),
            };
            self.emit(operation, destination, destination, right);
            if loads_constant(instruction) {
                self.load_constants_if_spent();
            }
        }
    }

    /// The register that holds the segment's next constant.
    fn next_constant(&mut self) -> u32 {
        let register = LOADED_PAIR[self.constants_used % 2];
        self.constants_used += 1;
        register
    }

    /// Loads the next pair as early as possible, so that a CPU that runs in order seldom waits.
    fn load_constants_if_spent(&mut self) {
        if self.constants_used.is_multiple_of(2) && self.constants_used < self.constants {
            let [first, second] = LOADED_PAIR;
            let offset = (self.constants_used as u32) << 15;
            self.emit(LDP | offset | operand(second), first, CONSTANTS, 0);
        }
    }
}

fn loads_constant(instruction: &Instruction) -> bool {
    matches!(instruction.opcode, Opcode::AddConstant | Opcode::XorConstant)
}

fn constants(instructions: &[Instruction]) -> impl Iterator<Item = u64> {
    instructions.iter().filter(|it| loads_constant(it)).map(Instruction::extended_constant)
}

fn register(number: u8) -> u32 {
    FIRST_OF_HASHX + u32::from(number) % REGISTERS as u32
}

/// The field for a shift, an offset, an immediate, or the second register of a pair.
fn operand(value: u32) -> u32 {
    value << 10
}

/// The field in which a conditional branch or `adr` at `from` names `to`. It reaches a megabyte, and
/// the code takes under 10 KiB.
fn distance(from: usize, to: usize) -> u32 {
    ((to.wrapping_sub(from) / 4) as u32 & 0x7_FFFF) << 5
}

/// Makes this thread fetch `code` as it was written. The instruction cache does not follow stores,
/// and may still hold the last program, which was usually at the same address.
pub(super) fn synchronize_caches(code: &[u8]) {
    let cache_type: usize;
    // SAFETY: Linux lets a program read this register, and gives the smallest lines of any core.
    unsafe { asm!("mrs {}, ctr_el0", out(reg) cache_type, options(nomem, nostack)) };
    let lines = |field: u32| {
        let line_len = 4 << (cache_type >> field & 15);
        let bytes = code.as_ptr_range();
        (bytes.start.addr() / line_len * line_len..bytes.end.addr()).step_by(line_len)
    };
    // SAFETY: these change no memory, and each line is in a readable page of `code`.
    unsafe {
        for data_line in lines(16) {
            asm!("dc cvau, {}", in(reg) data_line, options(nostack));
        }
        asm!("dsb ish", options(nostack));
        for instruction_line in lines(0) {
            asm!("ic ivau, {}", in(reg) instruction_line, options(nostack));
        }
        asm!("dsb ish", "isb", options(nostack));
    }
}
