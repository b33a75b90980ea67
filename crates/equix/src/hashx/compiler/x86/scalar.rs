//! Code for any x86-64, which takes the lanes one after another.
//!
//! | Register | Holds |
//! |---|---|
//! | `r8` to `r15` | HashX's registers |
//! | `rdi`, `rbx` | The lane in hand, and the end of the lanes |
//! | `rdx:rax` | The latest wide product. A segment's second comes only after its branch |
//! | `esi` | 0 until the lane takes its branch, then all ones |

use super::{ENDBR64, RET, direct, end_with_distance, in_memory, jump_if_not_zero};
use crate::hashx::program::{Instruction, Opcode, Program};
use crate::hashx::{Lanes, REGISTERS};

/// REX prefixes for 64-bit operands, by which of the fields name one of `r8` to `r15`.
const REX_RM: u8 = 0x49;
const REX_REG: u8 = 0x4C;
const REX_BOTH: u8 = 0x4D;
const REX_BOTH_AND_INDEX: u8 = 0x4F;

pub(super) fn compile(program: &Program) -> Vec<u8> {
    let mut code = Vec::with_capacity(4096);
    code.extend(ENDBR64);
    code.extend([0x53, 0x41, 0x54, 0x41, 0x55, 0x41, 0x56, 0x41, 0x57]); // push rbx, r12 to r15
    code.extend([0x48, 0x8D, 0x5F, size_of::<Lanes>() as u8]); // lea rbx, [rdi + lanes]

    let next_lane = code.len();
    transfer(&mut code, 0x8B); // mov register, memory
    code.extend([0x31, 0xF6]); // xor esi, esi
    for segment in program {
        emit(&mut code, segment.head());
        let target = code.len();
        emit(&mut code, segment.body());
        code.extend([0x09, 0xF2]); // or edx, esi
        code.extend([0xF7, 0xC2]); // test edx, mask
        code.extend(segment.branch_mask.to_le_bytes());
        code.extend([0x75, 7]); // jnz over the next two
        code.extend([0xF7, 0xD6]); // not esi
        code.push(0xE9); // jmp target
        end_with_distance(&mut code, target);
        emit(&mut code, segment.tail());
    }
    transfer(&mut code, 0x89); // mov memory, register
    code.extend([0x48, 0x83, 0xC7, 8]); // add rdi, 8
    code.extend([0x48, 0x39, 0xDF]); // cmp rdi, rbx
    jump_if_not_zero(&mut code, next_lane);

    code.extend([0x41, 0x5F, 0x41, 0x5E, 0x41, 0x5D, 0x41, 0x5C, 0x5B]); // pop r15 to r12, rbx
    code.push(RET);
    code
}

fn transfer(code: &mut Vec<u8>, opcode: u8) {
    for register in 0..REGISTERS as u8 {
        code.extend([REX_REG, opcode]);
        code.extend(in_memory(register));
    }
}

fn emit(code: &mut Vec<u8>, instructions: &[Instruction]) {
    for &Instruction { opcode, destination, source, constant } in instructions {
        let both = direct(destination, source);
        match opcode {
            Opcode::Multiply => code.extend([REX_BOTH, 0x0F, 0xAF, both]),
            Opcode::UnsignedHigh | Opcode::SignedHigh => {
                let extension = if opcode == Opcode::SignedHigh { 5 } else { 4 };
                code.extend([REX_RM, 0x8B, direct(0, destination)]); // mov rax, destination
                code.extend([REX_RM, 0xF7, direct(extension, source)]); // imul or mul source
                code.extend([REX_REG, 0x8B, direct(destination, 2)]); // mov destination, rdx
            }
            Opcode::Subtract => code.extend([REX_BOTH, 0x2B, both]),
            Opcode::Xor => code.extend([REX_BOTH, 0x33, both]),
            Opcode::AddShifted => {
                assert_ne!(destination, 5, "as a base, r13 would need a displacement");
                let address = (constant as u8) << 6 | source << 3 | destination;
                code.extend([REX_BOTH_AND_INDEX, 0x8D, destination << 3 | 4, address]); // lea
            }
            Opcode::Rotate => code.extend([REX_RM, 0xC1, direct(1, destination), constant as u8]),
            Opcode::AddConstant | Opcode::XorConstant => {
                let extension = if opcode == Opcode::XorConstant { 6 } else { 0 };
                code.extend([REX_RM, 0x81, direct(extension, destination)]);
                code.extend(constant.to_le_bytes());
            }
        }
    }
}
