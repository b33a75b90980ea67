//! AVX-512 code, which takes all eight lanes at once.
//!
//! HashX's registers are `zmm0` to `zmm7`. A segment's body runs under a mask: first on every lane,
//! and then, if any lanes take the branch, again on those alone. The constants precede the code.

use super::{ENDBR64, RET, direct, end_with_distance, in_memory, jump_if_not_zero};
use crate::hashx::REGISTERS;
use crate::hashx::program::{Instruction, Opcode, Program};

/// Leaves room for a constant for each of a program's 512 instructions. Multiplications have none.
pub(super) const ENTRY: usize = 512 * size_of::<u64>();

// Mask registers.
const ALL_LANES: u8 = 0;
const RUNNING: u8 = 1;
const TAKEN: u8 = 2;
const YET_TO_BRANCH: u8 = 3;

// Vector registers.
const SCRATCH: [u8; 5] = [8, 9, 10, 11, 12];
const LOW_HALVES: u8 = 15;

/// An instruction on 64-bit lanes.
#[derive(Clone, Copy)]
struct Evex {
    /// The number of its opcode map.
    map: u8,
    /// The number of its implied prefix.
    prefix: u8,
    opcode: u8,
}

const VMOVDQA64_LOAD: Evex = Evex { map: 1, prefix: 1, opcode: 0x6F };
const VMOVDQA64_STORE: Evex = Evex { map: 1, prefix: 1, opcode: 0x7F };
const VPADDQ: Evex = Evex { map: 1, prefix: 1, opcode: 0xD4 };
const VPANDQ: Evex = Evex { map: 1, prefix: 1, opcode: 0xDB };
const VPMULLQ: Evex = Evex { map: 2, prefix: 1, opcode: 0x40 };
const VPMULUDQ: Evex = Evex { map: 1, prefix: 1, opcode: 0xF4 };
const VPORQ: Evex = Evex { map: 1, prefix: 1, opcode: 0xEB };
const VPSUBQ: Evex = Evex { map: 1, prefix: 1, opcode: 0xFB };
const VPTESTNMQ: Evex = Evex { map: 2, prefix: 2, opcode: 0x27 };
const VPXORQ: Evex = Evex { map: 1, prefix: 1, opcode: 0xEF };

/// A shift by a constant: the instruction and its opcode extension.
type Shift = (Evex, u8);

const VPRORQ: Shift = (Evex { map: 1, prefix: 1, opcode: 0x72 }, 0);
const VPSLLQ: Shift = (Evex { map: 1, prefix: 1, opcode: 0x73 }, 6);
const VPSRAQ: Shift = (Evex { map: 1, prefix: 1, opcode: 0x72 }, 4);
const VPSRLQ: Shift = (Evex { map: 1, prefix: 1, opcode: 0x73 }, 2);

const KANDW: u8 = 0x41;
const KANDNW: u8 = 0x42;
const KXNORW: u8 = 0x46;
const VZEROUPPER: [u8; 3] = [0xC5, 0xF8, 0x77];

pub(super) fn compile(program: &Program) -> Vec<u8> {
    let mut code = Vec::with_capacity(3 * ENTRY);
    code.resize(ENTRY, 0);
    code.extend(ENDBR64);
    let mut asm = Assembler { code, constants_end: 0, mask: ALL_LANES };

    asm.transfer(VMOVDQA64_LOAD);
    asm.registers(VPXORQ, LOW_HALVES, LOW_HALVES, LOW_HALVES);
    asm.constant(VPORQ, LOW_HALVES, LOW_HALVES, u32::MAX.into());
    asm.masks(KXNORW, YET_TO_BRANCH, ALL_LANES, ALL_LANES);
    for segment in program {
        let (up_to_test, after_test) = segment.split_body();
        asm.emit(ALL_LANES, segment.head());
        asm.masks(KXNORW, RUNNING, ALL_LANES, ALL_LANES);

        let target = asm.code.len();
        asm.emit(RUNNING, up_to_test);
        // On a second pass the running lanes have all branched, so there is never a third.
        asm.masks(KANDW, TAKEN, RUNNING, YET_TO_BRANCH);
        asm.mask = TAKEN;
        asm.constant(VPTESTNMQ, TAKEN, segment.tested_register(), segment.branch_mask.into());
        asm.emit(RUNNING, after_test);
        asm.masks(KANDNW, YET_TO_BRANCH, TAKEN, YET_TO_BRANCH);
        asm.masks(KANDW, RUNNING, TAKEN, TAKEN);
        asm.code.extend([0xC5, 0xF8, 0x98, direct(TAKEN, TAKEN)]); // kortestw
        jump_if_not_zero(&mut asm.code, target);

        asm.emit(ALL_LANES, segment.tail());
    }
    asm.transfer(VMOVDQA64_STORE);
    asm.code.extend(VZEROUPPER);
    asm.code.push(RET);
    asm.code
}

struct Assembler {
    code: Vec<u8>,
    constants_end: usize,
    /// The lanes that vector instructions write.
    mask: u8,
}

impl Assembler {
    fn emit(&mut self, mask: u8, instructions: &[Instruction]) {
        self.mask = mask;
        for instruction in instructions {
            let Instruction { opcode, destination: d, source: s, constant } = *instruction;
            match opcode {
                Opcode::Multiply => self.registers(VPMULLQ, d, d, s),
                Opcode::UnsignedHigh => self.multiply_high(d, s, false),
                Opcode::SignedHigh => self.multiply_high(d, s, true),
                Opcode::Subtract => self.registers(VPSUBQ, d, d, s),
                Opcode::AddShifted if constant == 0 => self.registers(VPADDQ, d, d, s),
                Opcode::AddShifted => {
                    self.unmasked(|asm| asm.shift(VPSLLQ, SCRATCH[0], s, constant as u8));
                    self.registers(VPADDQ, d, d, SCRATCH[0]);
                }
                Opcode::Xor => self.registers(VPXORQ, d, d, s),
                Opcode::Rotate => self.shift(VPRORQ, d, d, constant as u8),
                Opcode::AddConstant => self.constant(VPADDQ, d, d, instruction.extended_constant()),
                Opcode::XorConstant => self.constant(VPXORQ, d, d, instruction.extended_constant()),
            }
        }
    }

    /// Sets `a` to the high half of `a * b`, by long multiplication in 32-bit digits.
    fn multiply_high(&mut self, a: u8, b: u8, signed: bool) {
        let [a_high, b_high, high, middle, carry] = SCRATCH;
        self.unmasked(|asm| {
            asm.shift(VPSRLQ, a_high, a, 32);
            asm.shift(VPSRLQ, b_high, b, 32);
            asm.registers(VPMULUDQ, carry, a, b);
            asm.registers(VPMULUDQ, middle, a_high, b);
            asm.registers(VPMULUDQ, high, a_high, b_high);
            asm.registers(VPMULUDQ, b_high, a, b_high);
            let other_middle = b_high;
            let spare = a_high;
            if signed {
                // Read as unsigned, a negative factor is 2^64 too large.
                for (factor, other) in [(a, b), (b, a)] {
                    asm.shift(VPSRAQ, spare, factor, 63);
                    asm.registers(VPANDQ, spare, spare, other);
                    asm.registers(VPSUBQ, high, high, spare);
                }
            }
            asm.shift(VPSRLQ, carry, carry, 32);
            asm.registers(VPADDQ, middle, middle, carry);
            asm.registers(VPANDQ, carry, middle, LOW_HALVES);
            asm.shift(VPSRLQ, middle, middle, 32);
            asm.registers(VPADDQ, carry, carry, other_middle);
            asm.registers(VPADDQ, high, high, middle);
            asm.shift(VPSRLQ, carry, carry, 32);
        });
        self.registers(VPADDQ, a, high, carry);
    }

    /// Emits code that writes every lane, for scratch values. Under a mask, a write would wait for
    /// the old contents of the register.
    fn unmasked(&mut self, emit: impl FnOnce(&mut Self)) {
        let mask = std::mem::replace(&mut self.mask, ALL_LANES);
        emit(self);
        self.mask = mask;
    }

    fn transfer(&mut self, operation: Evex) {
        for register in 0..REGISTERS as u8 {
            self.opcode(operation, [register, 0, 0], false);
            self.code.extend(in_memory(register));
        }
    }

    fn registers(&mut self, operation: Evex, result: u8, left: u8, right: u8) {
        self.opcode(operation, [result, left, right], false);
        self.code.push(direct(result, right));
    }

    fn shift(&mut self, (operation, extension): Shift, result: u8, operand: u8, bits: u8) {
        self.registers(operation, extension, result, operand);
        self.code.push(bits);
    }

    fn constant(&mut self, operation: Evex, result: u8, left: u8, right: u64) {
        let place = self.constants_end;
        self.constants_end += size_of::<u64>();
        self.code[..ENTRY][place..self.constants_end].copy_from_slice(&right.to_le_bytes());
        self.opcode(operation, [result, left, 0], true);
        self.code.push((result & 7) << 3 | 5); // Relative to rip.
        end_with_distance(&mut self.code, place);
    }

    /// The EVEX prefix for 512 bits and registers below 16, then the opcode.
    fn opcode(&mut self, operation: Evex, [reg, v, rm]: [u8; 3], broadcast: bool) {
        let Evex { map, prefix, opcode } = operation;
        self.code.extend([
            0x62,
            (!reg & 8) << 4 | (!rm & 8) << 2 | 0x50 | map,
            (!v & 15) << 3 | 0x84 | prefix,
            u8::from(broadcast) << 4 | 0x48 | self.mask,
            opcode,
        ]);
    }

    fn masks(&mut self, opcode: u8, result: u8, left: u8, right: u8) {
        self.code.extend([0xC5, (!left & 15) << 3 | 0x84, opcode, direct(result, right)]);
    }
}
