//! Draws a program from the random stream.
//!
//! HashX defines this by simulating a CPU with three execution ports. In that model the ports never
//! delay an instruction, a source is always at hand, and a seed is refused exactly when an
//! instruction finds no destination in two attempts. What remains is a fixed schedule of cycles,
//! and the choice of registers, which is done here on bit masks, with few branches.

use super::REGISTERS;
use super::program::{Instruction, Opcode, Program, SEGMENTS, Segment};
use super::stream::{EMPTY_WINDOW, Stream, Window};

/// Register `i` is bit `i`.
type RegisterSet = u8;

/// Bit 0 of every byte.
const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// `fill` makes the stream's blocks from a given number on. Gives `None` if the seed is refused.
#[inline(always)]
pub(super) fn generate(fill: impl Fn(u64, &mut Window)) -> Option<Program> {
    let mut window = EMPTY_WINDOW;
    let mut generator = Generator {
        stream: Stream::new(fill, &mut window),
        busy: 0,
        by_family: 0,
        by_source: 0,
        wide_labels: &mut [0; REGISTERS],
        previous: Family::Multiply,
    };
    let mut program = [Segment::default(); SEGMENTS];
    for segment in &mut program {
        generator.segment(segment)?;
    }
    Some(program)
}

/// Two instructions of one family, with the same source, may not write a register in succession.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Multiply,
    UnsignedHigh,
    SignedHigh,
    AddOrSubtract,
    Xor,
    Rotate,
    AddConstant,
    XorConstant,
}

/// What is drawn for an opcode that is not a multiplication.
#[derive(Clone, Copy)]
struct Simple {
    opcode: Opcode,
    family: Family,
    has_source: bool,
    /// The bits of a word that make the constant, if there is one.
    constant_mask: u32,
    least_constant: u32,
    barred_destinations: RegisterSet,
}

/// A byte selects one of these. A retry selects among the first four, which have no source.
static SIMPLE: [Simple; 8] = {
    const fn with_constant(opcode: Opcode, family: Family, constant_mask: u32) -> Simple {
        let plain = with_source(opcode, family);
        Simple { has_source: false, constant_mask, least_constant: 1, ..plain }
    }
    const fn with_source(opcode: Opcode, family: Family) -> Simple {
        let constant_mask = 0;
        let least_constant = 0;
        let barred_destinations = 0;
        Simple {
            opcode,
            family,
            has_source: true,
            constant_mask,
            least_constant,
            barred_destinations,
        }
    }
    let add_constant = with_constant(Opcode::AddConstant, Family::AddConstant, u32::MAX);
    let xor_constant = with_constant(Opcode::XorConstant, Family::XorConstant, u32::MAX);
    let add = with_source(Opcode::AddShifted, Family::AddOrSubtract);
    [
        with_constant(Opcode::Rotate, Family::Rotate, 63),
        xor_constant,
        add_constant,
        add_constant,
        with_source(Opcode::Subtract, Family::AddOrSubtract),
        with_source(Opcode::Xor, Family::Xor),
        xor_constant,
        Simple { constant_mask: 3, barred_destinations: 1 << 5, ..add },
    ]
};

struct Generator<'a, F> {
    stream: Stream<'a, F>,
    /// Byte `n` is the registers whose values will still be in the making `n` cycles from now.
    busy: u32,
    /// Byte `n` is the registers last written by family `n`.
    by_family: u64,
    /// Byte `n` is the registers last written from source `n`. No source counts as 0.
    by_source: u64,
    /// A wide multiplication is told from others by a random label rather than by its source.
    wide_labels: &'a mut [u32; REGISTERS],
    /// The family of the latest attempt, even if that failed.
    previous: Family,
}

/// Makes a first attempt and, if that finds no destination, one retry.
macro_rules! attempt {
    ($generator:ident.$draw:ident) => {{
        let mut retry = false;
        loop {
            match $generator.$draw(retry) {
                Some(instruction) => break instruction,
                None if retry => return None,
                None => retry = true,
            }
        }
    }};
}

impl<F: Fn(u64, &mut Window)> Generator<'_, F> {
    /// Each of the twelve cycles starts with a multiplication, and has three slots. A wide
    /// multiplication, the branch and its target take two.
    #[inline(always)]
    fn segment(&mut self, segment: &mut Segment) -> Option<()> {
        let mut slots = segment.instructions.iter_mut();
        for cycle in 0..12 {
            match cycle {
                0 => *slots.next()? = attempt!(self.multiply),
                6 => {
                    *slots.next()? = attempt!(self.multiply);
                    segment.branch_mask = self.branch_mask();
                }
                4 | 8 => {
                    *slots.next()? = attempt!(self.wide);
                    *slots.next()? = attempt!(self.simple);
                }
                _ => {
                    *slots.next()? = attempt!(self.multiply);
                    *slots.next()? = attempt!(self.simple);
                    *slots.next()? = attempt!(self.simple);
                }
            }
            self.busy >>= 8;
        }
        Some(())
    }

    #[inline(always)]
    fn multiply(&mut self, retry: bool) -> Option<Instruction> {
        self.previous = Family::Multiply;
        let source = pick(self.available(), self.stream.word());
        let multiplied = self.written_by(Family::Multiply);
        let barred = if retry { multiplied & self.written_from(source) } else { multiplied };
        let destination = self.write(barred | 1 << source, source, 3)?;
        Some(Instruction { opcode: Opcode::Multiply, destination, source, constant: 0 })
    }

    #[inline(always)]
    fn wide(&mut self, _retry: bool) -> Option<Instruction> {
        let opcode;
        (opcode, self.previous) = match self.stream.byte() % 2 {
            0 => (Opcode::SignedHigh, Family::SignedHigh),
            _ => (Opcode::UnsignedHigh, Family::UnsignedHigh),
        };
        let label = self.stream.word();
        let source = pick(self.available(), self.stream.word());
        let mut same_label = 0;
        for (register, &other) in self.wide_labels.iter().enumerate() {
            same_label |= u8::from(other == label) << register;
        }
        let destination = self.write(self.written_by(self.previous) & same_label, source, 4)?;
        self.wide_labels[usize::from(destination)] = label;
        Some(Instruction { opcode, destination, source, constant: 0 })
    }

    #[inline(always)]
    fn simple(&mut self, retry: bool) -> Option<Instruction> {
        let choices = if retry { 3 } else { 7 };
        let simple = loop {
            let simple = &SIMPLE[usize::from(self.stream.byte() & choices)];
            if simple.family != self.previous {
                break simple;
            }
        };
        self.previous = simple.family;
        let constant = loop {
            let constant = self.stream.word_if(simple.constant_mask != 0) & simple.constant_mask;
            if constant >= simple.least_constant {
                break constant;
            }
        };
        let has_source = u8::from(simple.has_source);
        let word = self.stream.word_if(simple.has_source);
        let source = pick(self.available(), word) & has_source.wrapping_neg();
        let repeats = self.written_by(simple.family) & self.written_from(source);
        let barred = repeats | has_source << source | simple.barred_destinations;
        let destination = self.write(barred, source, 1)?;
        Some(Instruction { opcode: simple.opcode, destination, source, constant })
    }

    #[inline(always)]
    fn branch_mask(&mut self) -> u32 {
        let mut mask = 0;
        let mut bits = 0;
        while bits < 4 {
            let bit = 1 << (self.stream.byte() % 32);
            bits += u32::from(mask & bit == 0);
            mask |= bit;
        }
        mask
    }

    /// Picks the destination of the attempt in hand, and records the write.
    #[inline(always)]
    fn write(&mut self, barred: RegisterSet, source: u8, latency: u32) -> Option<u8> {
        let candidates = self.available() & !barred;
        if candidates == 0 {
            return None;
        }
        let several = candidates & (candidates - 1) != 0;
        let destination = pick(candidates, self.stream.word_if(several));

        self.busy |= (EACH_BYTE as u32 >> (32 - 8 * latency)) << destination;
        let others = !(EACH_BYTE << destination);
        self.by_family = self.by_family & others | (1 << (8 * self.previous as u8)) << destination;
        self.by_source = self.by_source & others | (1 << (8 * source)) << destination;
        Some(destination)
    }

    #[inline(always)]
    fn available(&self) -> RegisterSet {
        !self.busy as u8
    }

    #[inline(always)]
    fn written_by(&self, family: Family) -> RegisterSet {
        (self.by_family >> (8 * family as u8)) as u8
    }

    #[inline(always)]
    fn written_from(&self, source: u8) -> RegisterSet {
        (self.by_source >> (8 * source)) as u8
    }
}

/// The member of `set` whose rank is `word` modulo the size of `set`.
#[inline(always)]
fn pick(set: RegisterSet, word: u32) -> u8 {
    let Members { reciprocal, count, list } = MEMBERS[usize::from(set)];
    // Lemire, Kaser and Kurz's remainder: the fractional part of the quotient, times the divisor.
    let fraction = reciprocal.wrapping_mul(u64::from(word));
    let rank = ((u128::from(fraction) * u128::from(count)) >> 64) as u32;
    (list.wrapping_shr(4 * rank) & 7) as u8
}

#[derive(Clone, Copy)]
struct Members {
    /// 2^64 / `count`, rounded up.
    reciprocal: u64,
    count: u32,
    /// The register numbers in ascending order, four bits each.
    list: u32,
}

static MEMBERS: [Members; 256] = {
    let mut table = [Members { reciprocal: 0, count: 0, list: 0 }; 256];
    let mut set = 1;
    while set < table.len() {
        let rest = table[set & (set - 1)];
        let count = rest.count + 1;
        let reciprocal = (u64::MAX / count as u64).wrapping_add(1);
        table[set] = Members { reciprocal, count, list: rest.list << 4 | set.trailing_zeros() };
        set += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picking_agrees_with_division_for_every_set() {
        for set in 1..=RegisterSet::MAX {
            let members: Vec<u8> = (0..8).filter(|register| set >> register & 1 == 1).collect();
            for word in (0..840).chain(u32::MAX - 840..=u32::MAX) {
                assert_eq!(pick(set, word), members[word as usize % members.len()]);
            }
        }
    }
}
